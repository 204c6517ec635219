"""The output clock, which maps monotonic time in seconds to output timestamps in 90 kHz ticks."""

import math

from streamconceal.transport.model import TICKS_PER_SECOND

_WINDOW_SECONDS = 10
# An offset is corrected over this interval, so that network jitter does not affect the PCRs.
_SETTLING_SECONDS = 1000
_MAX_SLEW = 100e-6


class PlayoutClock:
    """A clock whose position is the output PTS that reaches its deadline at the time `now`."""

    def __init__(self) -> None:
        self._state = (0.0, 0.0, 1.0)
        """A reference position, its time, and the rate. One tuple, so that other threads read atomically."""
        self._window_end_time, self._max_excess_ticks = 0.0, -math.inf

    def get_position(self, now: float) -> float:
        ticks, reference_time, rate = self._state
        return ticks + (now - reference_time) * rate * TICKS_PER_SECOND

    def set_position(self, ticks: float, now: float) -> None:
        self._state = ticks, now, 1.0
        self._window_end_time = now + _WINDOW_SECONDS

    def adjust_rate(self, excess_ticks: float, now: float) -> None:
        """Track the sender's clock, given that the input lead exceeds the target delay by `excess_ticks`."""
        self._max_excess_ticks = max(self._max_excess_ticks, excess_ticks)
        if now >= self._window_end_time:
            slew = self._max_excess_ticks / TICKS_PER_SECOND / _SETTLING_SECONDS
            self._state = self.get_position(now), now, 1 + min(max(slew, -_MAX_SLEW), _MAX_SLEW)
            self._window_end_time, self._max_excess_ticks = now + _WINDOW_SECONDS, -math.inf
