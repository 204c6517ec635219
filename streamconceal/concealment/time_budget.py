"""Divides the time limit of a repair job among the pictures that need a network."""

import time

# The remaining duration is only an estimate, and no estimate exists before the first frames.
_SAFETY_FACTOR = 1.25
_MAX_FRACTION_PER_PICTURE = 0.5


class TimeBudget:
    def __init__(self, seconds: float | None) -> None:
        self._start_time = time.monotonic()
        self.deadline = None if seconds is None else self._start_time + seconds
        self._progress = 0.0
        self._request_count = 0
        self._request_time: float | None = None
        self._concealment_seconds = 0.0

    def update_progress(self, progress: float) -> None:
        """Record `progress`, the fraction of the input that has been repaired."""
        self._progress = progress
        self._finish_request()

    def _finish_request(self) -> None:
        request_time, self._request_time = self._request_time, None
        if request_time is not None:
            self._concealment_seconds += time.monotonic() - request_time

    def has_slack(self) -> bool:
        """Return whether the job will finish before the deadline at its average speed so far."""
        if self.deadline is None:
            return True
        now = time.monotonic()
        remaining_ratio = (1 - self._progress) / self._progress if self._progress else 1.0
        return now + _SAFETY_FACTOR * (now - self._start_time) * remaining_ratio < self.deadline

    def __call__(self) -> float | None:
        """Return the seconds available for the next picture, or None if there is no deadline."""
        if self.deadline is None:
            return None
        self._finish_request()
        now = self._request_time = time.monotonic()
        remaining_ratio = (1 - self._progress) / self._progress if self._progress else 0.0
        other_seconds = now - self._start_time - self._concealment_seconds
        slack = self.deadline - now - _SAFETY_FACTOR * other_seconds * remaining_ratio
        self._request_count += 1
        return max(slack, 0) * min(_MAX_FRACTION_PER_PICTURE, 1 / (1 + self._request_count * remaining_ratio))
