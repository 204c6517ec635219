"""Decide when a silent sender or input may be replaced by another one."""

import math

PRIMARY, BACKUP = 0, 1
# An input that fails repeatedly must not interrupt the backup each time that it resumes.
RETURN_SECONDS = 5.0
TAKEOVER_TIMEOUT_SECONDS = 0.5
MAX_TAKEOVER_TIMEOUT_SECONDS = 5.0


class TakeoverTimer:
    """A timeout that grows to twice the longest pause, because a low frame rate has long pauses."""

    def __init__(
        self, timeout: float = TAKEOVER_TIMEOUT_SECONDS, max_timeout: float = MAX_TAKEOVER_TIMEOUT_SECONDS
    ) -> None:
        self._timeout, self._max_timeout = timeout, min(max_timeout, MAX_TAKEOVER_TIMEOUT_SECONDS)
        self._last_activity_time = -math.inf

    def record_activity(self, now: float) -> None:
        if self._timeout and self._last_activity_time > -math.inf:
            self._timeout = max(self._timeout, min(2 * (now - self._last_activity_time), self._max_timeout))
        self._last_activity_time = now

    def restart(self, now: float) -> None:
        """Start the timeout at `now`, without counting the preceding time as a pause."""
        self._last_activity_time = now

    def has_expired(self, now: float) -> bool:
        return now - self._last_activity_time >= self._timeout
