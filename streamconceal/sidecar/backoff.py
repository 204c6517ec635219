"""Exponential backoff for connections and channels that are retried indefinitely."""

import threading

from streamconceal.runtime.logs import log_warning

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 8.0


class RetryBackoff:
    def __init__(self, event_name: str, **fields: object) -> None:
        """Each retry logs the warning `event_name` with `fields`."""
        self._event_name, self._fields = event_name, fields
        self._delay = _MIN_RETRY_SECONDS
        self.has_succeeded = False

    def record_success(self) -> None:
        self._delay, self.has_succeeded = _MIN_RETRY_SECONDS, True

    def wait_for_retry(self, stop: threading.Event, cause: object) -> None:
        if stop.is_set():
            return
        log_warning(self._event_name, **self._fields, cause=cause, seconds=self._delay)
        stop.wait(self._delay)
        self._delay = min(2 * self._delay, _MAX_RETRY_SECONDS)
