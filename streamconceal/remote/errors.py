"""Exceptions that remote concealment raises in addition to those of a local call."""

from streamconceal.errors import StreamconcealError


class RemoteError(StreamconcealError, RuntimeError):
    """The broker or a worker failed."""


class UnavailableError(RemoteError, ConnectionError):
    """No broker or worker is available, or the queue is full. A later request may succeed."""


class RefusedError(RemoteError, PermissionError):
    """The broker refused the key or the protocol version."""


class DeadlineError(RemoteError, TimeoutError):
    """The response did not arrive, or could not have arrived, within `deadline_ms`."""
