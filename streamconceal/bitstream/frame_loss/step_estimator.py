"""Estimation of the typical step of a series, and of whether it is steady enough for counting frames."""

import math
from collections import deque
from itertools import accumulate, pairwise
from statistics import fmean, median_low

_HISTORY_LENGTH = 48
_TOLERANCE = 0.2
_MIN_INLIER_FRACTION = 0.75
_PULLDOWN_RATIO = 1.5
# Matroska rounds timestamps to milliseconds.
_PULLDOWN_TOLERANCE = 0.07


class StepEstimator:
    def __init__(self) -> None:
        self._steps: deque[float] = deque(maxlen=_HISTORY_LENGTH)

    def __len__(self) -> int:
        return len(self._steps)

    def add_step(self, step: float) -> None:
        self._steps.append(step)

    def remove_last_step(self) -> None:
        self._steps.pop()

    @property
    def is_constant(self) -> bool:
        return bool(self._steps) and self._steps.count(self._steps[0]) == len(self._steps)

    def is_single_step(self, step: float) -> bool:
        """Return whether `step` is at most 20% above the minimum step, as nearly all steady steps are."""
        limit = (1 + _TOLERANCE) * min(self._steps, default=-math.inf)
        return step <= limit or (step <= _PULLDOWN_RATIO * limit and self.field_period is not None)

    @property
    def field_period(self) -> float | None:
        """The period of one field if the steps last two and three fields in turn, or else None."""
        pair_sums = [
            step + next_step
            for step, next_step in pairwise(self._steps)
            if step != next_step
            and abs(max(step, next_step) - _PULLDOWN_RATIO * min(step, next_step))
            < _PULLDOWN_TOLERANCE * step
        ]
        if len(pair_sums) < max(_MIN_INLIER_FRACTION * (len(self._steps) - 1), 2):
            return None
        return fmean(pair_sums) / 5

    @property
    def steady_step(self) -> float | None:
        """The mean of the steps near the median or of a 3:2 cadence, or None if too many are outliers."""
        if not self._steps:
            return None
        if self.is_constant and self._steps[0] > 0:
            return float(self._steps[0])
        median_step = median_low(self._steps)
        inliers = [step for step in self._steps if abs(step - median_step) <= _TOLERANCE * median_step]
        if median_step > 0 and len(inliers) >= _MIN_INLIER_FRACTION * len(self._steps):
            return fmean(inliers)
        return (field_period := self.field_period) and 2.5 * field_period

    @property
    def typical_step(self) -> float | None:
        if not self.steady_step and min(self._steps, default=0) < 0:
            # Without a DTS, as in RTP, reordered pictures have evenly spaced timestamps only after sorting.
            return median_low(
                later - earlier for earlier, later in pairwise(sorted({0, *accumulate(self._steps)}))
            )
        return self.steady_step or (max(fmean(self._steps), 0) if self._steps else None) or None
