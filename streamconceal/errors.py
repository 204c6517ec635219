"""Public exceptions. Each message is one line that states the cause."""


class StreamconcealError(Exception):
    """The base class of all streamconceal exceptions."""


class InputError(StreamconcealError, ValueError):
    """The input or an option is invalid or unsupported."""


class OutputError(StreamconcealError, OSError):
    """The output cannot be written."""


class DecoderError(StreamconcealError, RuntimeError):
    """The decoder crashed, or the FFmpeg build is unsupported."""
