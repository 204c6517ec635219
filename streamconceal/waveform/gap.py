"""The part of a signal that is missing. Signals are float32 arrays with one row per channel."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np


def build_ramp(sample_count: int) -> np.ndarray:
    """Return the rising half of a sine window. Its square and that of its reverse add up to 1."""
    return np.sin(np.pi / 2 * (np.arange(sample_count, dtype=np.float32) + 0.5) / max(sample_count, 1))


def build_taper(sample_count: int, ramp_size: int) -> np.ndarray:
    """Return a Tukey window."""
    taper, ramp = np.ones(sample_count, np.float32), build_ramp(min(ramp_size, sample_count // 2)) ** 2
    taper[: len(ramp)], taper[sample_count - len(ramp) :] = ramp, ramp[::-1]
    return taper


def extract_center(before: np.ndarray, estimate: np.ndarray, after: np.ndarray, size: int) -> np.ndarray:
    """Return `size` samples around the center of `estimate`, extended into its context if it is shorter."""
    signal = np.hstack([before, estimate, after])
    start = min(before.shape[1] + (estimate.shape[1] - size) // 2, signal.shape[1] - size)
    return signal[:, max(start, 0) :][:, :size]


def fold_boundary(samples: np.ndarray, index: int, slope: np.ndarray, direction: int = 1) -> None:
    """Apply the MDCT's time-domain aliasing around `index` in place, or undo it if `direction` is -1.

    `slope` is the rising half of the window. After this rotation, the samples on each side of `index`
    depend only on the transform block on that side.
    """
    if size := slope.shape[-1] // 2:
        before, after = samples[..., index - size : index][..., ::-1], samples[..., index : index + size]
        cosine, sine = slope[..., size:], direction * slope[..., :size][..., ::-1]
        before[...], after[...] = cosine * before + sine * after, cosine * after - sine * before


@dataclass(frozen=True)
class SampleGap:
    """The samples from `start` to `stop` are missing after `fold` has been applied.

    A slope is the overlap of a transform codec's windows at that end, optionally with one row per channel.
    It is empty if the samples are simply absent.
    """

    start: int
    stop: int
    start_slope: np.ndarray = field(default_factory=partial(build_ramp, 0))
    stop_slope: np.ndarray = field(default_factory=partial(build_ramp, 0))

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def extent(self) -> slice:
        """All samples that the loss affects."""
        return slice(self.start - self.start_slope.shape[-1] // 2, self.stop + self.stop_slope.shape[-1] // 2)

    def shift(self, offset: int) -> "SampleGap":
        return replace(self, start=self.start + offset, stop=self.stop + offset)

    def fold(self, samples: np.ndarray, direction: int = 1) -> np.ndarray:
        folded = samples.copy()
        fold_boundary(folded, self.start, self.start_slope, direction)
        fold_boundary(folded, self.stop, self.stop_slope, direction)
        return folded

    def unfold(self, folded: np.ndarray) -> np.ndarray:
        return self.fold(folded, -1)

    def attenuate(self, samples: np.ndarray, gain: float) -> np.ndarray:
        """Scale the values in the gap by `gain`, with a ramp at each end."""
        folded = self.fold(samples)
        folded[:, self.start : self.stop] *= 1 - (1 - gain) * build_taper(self.size, self.size // 8)
        return self.unfold(folded)
