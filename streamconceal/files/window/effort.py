"""Decide whether the time until a deadline suffices for a full repair."""

from collections.abc import Iterable

from streamconceal.splice.span import Span

# H.264 with lookahead takes this long on a server core. A span costs these frames in addition to its own.
_NOMINAL_SECONDS_PER_PIXEL, _OVERHEAD_FRAME_COUNT = 0.08 / (1920 * 1080), 15
# In a shared pool, a repair that starts later competes for the cores.
_SAFETY_FACTOR, _SHARED_SAFETY_FACTOR = 1.15, 1.75
_TIMEOUT_FACTOR = 1.5


def _compute_nominal_seconds(spans: Iterable[Span]) -> float:
    seconds = 0.0
    for span in spans:
        geometry = span.segment.coded_frames[span.first_index].header.geometry
        frame_count = len(span.display_range) + _OVERHEAD_FRAME_COUNT
        seconds += _NOMINAL_SECONDS_PER_PIXEL * geometry.width * geometry.height * frame_count
    return seconds


class CostModel:
    def __init__(self, factor: float, *, is_pool_shared: bool) -> None:
        self.factor = factor
        self._safety_factor = _SHARED_SAFETY_FACTOR if is_pool_shared else _SAFETY_FACTOR

    def can_finish(self, spans: Iterable[Span], seconds: float) -> bool:
        return self._safety_factor * self.factor * _compute_nominal_seconds(spans) <= seconds

    def record_duration(self, span: Span, seconds: float, *, is_complete: bool) -> None:
        factor = seconds / _compute_nominal_seconds([span])
        self.factor = (
            (self.factor + factor) / 2 if is_complete else max(self.factor, _TIMEOUT_FACTOR * factor)
        )

    def record_reduced_repair(self) -> None:
        """Reduce a high estimate gradually, because only a full repair can correct it."""
        self.factor = min(self.factor, max(0.9 * self.factor, 1))
