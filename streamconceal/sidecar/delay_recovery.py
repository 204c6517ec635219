"""Decides when a paced output skips frames to remove the delay that an input stall added."""

import math

_MIN_WINDOW_SECONDS = 1.0
_RECURRENCE_SECONDS = 60
# Recovery ends when no frame has been early for this long.
_RECOVERY_TIMEOUT_SECONDS = 1.0


class DelayRecovery:
    """Starts recovery once all frames of a time window were early, which shows that the input has a backlog.

    A sender that transmits in bursts needs the added delay. A stall soon after a recovery therefore doubles
    the window, until it is longer than the interval between bursts.
    """

    def __init__(self, min_early_ticks: float) -> None:
        """A frame counts toward the window only if it is more than `min_early_ticks` early."""
        self._min_early_ticks = min_early_ticks
        self._added_ticks, self._window_seconds = 0.0, _MIN_WINDOW_SECONDS
        self._window_start_time: float | None = None
        self._last_skip_time = -math.inf

    @property
    def has_added_delay(self) -> bool:
        return self._added_ticks > 0

    def record_stall(self, added_ticks: float, now: float) -> None:
        if self._last_skip_time > -math.inf:
            is_recurrence = now - self._last_skip_time < _RECURRENCE_SECONDS
            self._window_seconds = 2 * self._window_seconds if is_recurrence else _MIN_WINDOW_SECONDS
        self._added_ticks += added_ticks
        self._window_start_time, self._last_skip_time = None, -math.inf

    def reset(self) -> None:
        self._added_ticks = 0.0

    def should_skip(self, early_ticks: float, frame_period: float, now: float) -> bool:
        """Return whether to skip a frame that is `early_ticks` early, and if so, deduct `frame_period`."""
        is_recovering = now - self._last_skip_time < _RECOVERY_TIMEOUT_SECONDS
        threshold = max(frame_period / 4, 0 if is_recovering else self._min_early_ticks)
        if early_ticks <= threshold or not self.has_added_delay:
            self._window_start_time = None
            return False
        if self._window_start_time is None:
            self._window_start_time = now
        if not is_recovering and now - self._window_start_time < self._window_seconds:
            return False
        remaining_ticks = self._added_ticks - frame_period
        self._added_ticks = remaining_ticks if remaining_ticks >= frame_period / 2 else 0.0
        self._last_skip_time = now
        return True
