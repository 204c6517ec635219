"""Captures the log of selected codec contexts, without enabling FFmpeg's log for other contexts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import av.logging

from streamconceal.libav.frame_buffers import remove_log_callback

_LEVEL_OFFSET = av.logging.PANIC - av.logging.INFO
CAPTURE_OPTIONS = {"log_level_offset": str(_LEVEL_OFFSET)}
"""Codec options that raise a context's messages, down to INFO, above the lowest log threshold."""
ERROR_LEVEL = av.logging.ERROR + _LEVEL_OFFSET
"""The level of an error that a context with CAPTURE_OPTIONS logs."""
LogRecord = tuple[int, str, str]
"""The level, the codec name and the message."""

_lock = threading.Lock()
_capture_count = 0
_saved_settings: tuple[int | None, bool] = (None, True)


@contextmanager
def capture_log() -> Iterator[list[LogRecord]]:
    """Yield a list that receives the messages that this thread logs."""
    global _capture_count, _saved_settings
    # PyAV's settings are global, so the first capture changes them and the last one restores them.
    with _lock:
        if not _capture_count:
            _saved_settings = av.logging.get_level(), av.logging.get_skip_repeated()
            av.logging.set_level(_saved_settings[0] or av.logging.PANIC)
            av.logging.set_skip_repeated(False)
        _capture_count += 1
    try:
        with av.logging.Capture() as records:
            yield records
    finally:
        with _lock:
            _capture_count -= 1
            if not _capture_count:
                if not _saved_settings[0]:
                    remove_log_callback()
                av.logging.set_skip_repeated(_saved_settings[1])
