"""A limit on the CPU time that one live track spends on interpolation."""

_COST_SECONDS_PER_CHANNEL = 1 / 16
_MAX_CREDIT_SECONDS = 2.0


class InterpolationBudget:
    """A token bucket that is refilled by the track's own time, so that the output is reproducible."""

    def __init__(self) -> None:
        self._credit_seconds = _MAX_CREDIT_SECONDS

    def add_time(self, seconds: float) -> None:
        self._credit_seconds = min(self._credit_seconds + seconds, _MAX_CREDIT_SECONDS)

    def try_acquire(self, channel_count: int) -> bool:
        """Return whether one more gap may be interpolated."""
        cost = _COST_SECONDS_PER_CHANNEL * channel_count
        has_credit = self._credit_seconds >= cost
        self._credit_seconds -= cost * has_credit
        return has_credit
