"""Pitch repetition, for voiced speech, which changes too quickly for a long-term spectrum."""

from typing import NamedTuple

import numpy as np

_MIN_PITCH_HZ, _MAX_PITCH_HZ = 60, 400
_TEMPLATE_SECONDS = 0.008
_MIN_CORRELATION = 0.8
_MAX_PITCH_RATIO = 1.35
"""Periods that differ by more than this factor do not belong to one pitch contour."""
_LONGER_PERIOD_PENALTY = 0.15
_MAX_LEVEL_RATIO = 20
_PHASE_COUNT = 256


class PitchCycle(NamedTuple):
    samples: np.ndarray
    """One period, which loops without a discontinuity."""
    correlation: float

    @property
    def period(self) -> int:
        return self.samples.shape[1]

    def interpolate(self, phases: np.ndarray) -> np.ndarray:
        """Return the values at `phases`, which are in periods."""
        indices = np.arange(self.period)
        return np.array(
            [np.interp(phases * self.period, indices, row, period=self.period) for row in self.samples]
        )


def _find_last_cycle(samples: np.ndarray, sample_rate: int) -> PitchCycle | None:
    template_size, min_period = round(_TEMPLATE_SECONDS * sample_rate), sample_rate // _MAX_PITCH_HZ
    max_period = min(sample_rate // _MIN_PITCH_HZ, samples.shape[1] - template_size)
    if max_period <= min_period:
        return None
    recent = samples[:, -max_period - template_size :].astype(float)
    products = sum(np.correlate(row, row[-template_size:])[::-1] for row in recent)
    energies = np.convolve((recent**2).sum(0), np.ones(template_size), "valid")[::-1]
    correlations = products / np.sqrt(energies * energies[0] + 1e-30)
    scores = correlations * (1 - _LONGER_PERIOD_PENALTY * np.linspace(0, 1, max_period + 1))
    period = min_period + int(scores[min_period:].argmax())
    cycle, overlap = recent[:, -period:].copy(), min(period // 4, template_size)
    # The end of the cycle fades into the samples that preceded its start.
    cycle[:, -overlap:] += np.linspace(0, 1, overlap) * (
        recent[:, -period - overlap : -period] - cycle[:, -overlap:]
    )
    return PitchCycle(cycle, float(correlations[period]))


def _compute_phases(first: PitchCycle, last: PitchCycle, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the phases of both cycles along one pitch contour, on which their pulses coincide."""
    grid = np.arange(_PHASE_COUNT) / _PHASE_COUNT
    spectra = [np.fft.rfft(cycle.interpolate(grid)) for cycle in (first, last)]
    alignment = np.fft.irfft((spectra[0] * spectra[1].conj()).sum(0)).argmax() / _PHASE_COUNT
    frequencies = np.linspace(1 / first.period, 1 / last.period, sample_count)
    phases, total_phase = np.cumsum(frequencies) - frequencies, frequencies.sum()
    correction = (alignment - total_phase + 0.5) % 1 - 0.5
    phases += correction * np.linspace(0, 1, sample_count)
    return phases, phases - alignment


def repeat_pitch(
    before: np.ndarray, after: np.ndarray, sample_count: int, sample_rate: int
) -> np.ndarray | None:
    """Return `sample_count` samples that lead from `before` to `after`, or None if neither is voiced."""
    first, last = _find_last_cycle(before, sample_rate), _find_last_cycle(after[:, ::-1], sample_rate)
    last = last and last._replace(samples=last.samples[:, ::-1])
    if not any(cycle and cycle.correlation >= _MIN_CORRELATION for cycle in (first, last)):
        return None
    indices = np.arange(sample_count)
    if not (first and last):
        cycle = first or last
        assert cycle
        return cycle.interpolate((indices - (0 if first else sample_count)) / cycle.period)
    first_phases, last_phases = indices / first.period, (indices - sample_count) / last.period
    if 1 / _MAX_PITCH_RATIO < first.period / last.period < _MAX_PITCH_RATIO:
        first_phases, last_phases = _compute_phases(first, last, sample_count)
    weights = np.linspace(0, 1, sample_count)
    mixture = (1 - weights) * first.interpolate(first_phases) + weights * last.interpolate(last_phases)
    # Syllables start and end quickly, so the level changes exponentially, and not linearly.
    ratio = np.clip(
        (last.samples.std() + 1e-30) / (first.samples.std() + 1e-30), 1 / _MAX_LEVEL_RATIO, _MAX_LEVEL_RATIO
    )
    return mixture * ratio**weights / (1 + (ratio - 1) * weights)
