"""Interpolation of a gap under a model of the signal's power spectrum.

As in Janssen's autoregressive method, two steps alternate: estimate the spectrum, and find the missing
values that are the most probable under it. The model is a smoothed periodogram, and the solver is the
preconditioned conjugate gradient method, so each step takes only a few FFTs.
"""

import numpy as np
from numpy.fft import irfft, rfft

from streamconceal.waveform.gap import SampleGap, build_ramp

CONTEXT_SECONDS = 0.11
_LAG_SECONDS = 0.042
"""The standard deviation of the Gaussian lag window that smooths the periodogram."""
_EDGE_SECONDS = 0.004
_SPECTRUM_FLOOR = 1e-5
_MODEL_UPDATE_COUNT, _SOLVER_STEP_COUNT = 3, 10
_EPSILON = 1e-30


def get_fft_size(min_size: int) -> int:
    """Return an even size of at least `min_size` that has only small prime factors."""
    return min(factor << max((-(-min_size // factor) - 1).bit_length(), 1) for factor in (1, 3, 5, 9))


def _estimate_spectrum(windowed: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return one spectrum for all channels, so that their phase differences are preserved."""
    size = windowed.shape[1]
    power = np.abs(rfft(windowed)) ** 2
    power = (power / (power.max(1, keepdims=True) + _EPSILON)).sum(0)
    lags = np.arange(size, dtype=np.float32) / (_LAG_SECONDS * sample_rate)
    lag_window = np.exp(-(lags**2) / 2) + np.exp(-((lags[-1] + lags[1] - lags) ** 2) / 2)
    spectrum = np.maximum(rfft(irfft(power) * lag_window).real, 0)
    return spectrum / (spectrum.max() + _EPSILON) + _SPECTRUM_FLOOR


def _shorten_filter(response: np.ndarray, size: int) -> np.ndarray:
    """Return the frequency response for an FFT of `size`, which is exact for lags below half of it."""
    kernel = irfft(response)
    return rfft(np.concatenate([kernel[: size // 2], kernel[-size // 2 :]])).real


class _Solver:
    """Minimizes the power of `window * signal`, divided by a spectrum, over the values in `is_missing`."""

    def __init__(self, gap: SampleGap, is_missing: np.ndarray, window: np.ndarray) -> None:
        indices, extent = np.flatnonzero(is_missing), gap.extent
        self._range = slice(min(indices[0], extent.start), max(indices[-1] + 1, extent.stop))
        self._gap, self._mask = gap.shift(-self._range.start), is_missing[self._range]
        self._window = window[self._range]
        self._fft_size = min(get_fft_size(2 * len(self._mask)), len(window))

    def _filter_values(self, values: np.ndarray, response: np.ndarray, window: np.ndarray) -> np.ndarray:
        filtered = irfft(rfft(self._gap.unfold(values) * window, self._fft_size) * response)
        return self._gap.fold(filtered[:, : len(window)] * window) * self._mask

    def update_signal(self, windowed: np.ndarray, spectrum: np.ndarray) -> None:
        precision, covariance = (_shorten_filter(item, self._fft_size) for item in (1 / spectrum, spectrum))
        gradient = irfft(rfft(windowed) / spectrum)[:, self._range]
        residual, inverse_window = -self._gap.fold(gradient * self._window) * self._mask, 1 / self._window
        values, direction, previous_norm = np.zeros_like(residual), np.zeros_like(residual), np.float32(1)
        for _ in range(_SOLVER_STEP_COUNT):
            preconditioned = self._filter_values(residual, covariance, inverse_window)
            norm = np.vecdot(residual, preconditioned)[:, None] + _EPSILON
            direction, previous_norm = preconditioned + norm / previous_norm * direction, norm
            product = self._filter_values(direction, precision, self._window)
            step = norm / (np.abs(np.vecdot(direction, product))[:, None] + _EPSILON)
            values += step * direction
            residual -= step * product
        windowed[:, self._range] += self._gap.unfold(values) * self._window


def interpolate_spectrally(samples: np.ndarray, gap: SampleGap, sample_rate: int) -> np.ndarray:
    """Return `samples`, whose missing values must be 0, with the predictable part of the gap added."""
    extent, sample_count = gap.extent, samples.shape[1]
    size = get_fft_size(
        max(gap.size + round(2 * CONTEXT_SECONDS * sample_rate), 2 * (extent.stop - extent.start))
    )
    offset = (size - gap.start - gap.stop) // 2
    first, stop, centered_gap = max(offset, 0), min(offset + sample_count, size), gap.shift(offset)
    signal, is_missing = np.zeros((len(samples), size), np.float32), np.ones(size, bool)
    signal[:, first:stop] = samples[:, first - offset : stop - offset]
    # Samples outside the input are also unknown, which makes extrapolation a special case.
    is_missing[first : centered_gap.start] = is_missing[centered_gap.stop : stop] = False
    window = np.concatenate([build_ramp(size // 2), build_ramp(size // 2)[::-1]])
    # Abrupt edges would leak into the first estimate of the spectrum.
    edge = np.hanning(2 * round(_EDGE_SECONDS * sample_rate / 2) + 3)
    edge_taper = np.maximum(1 - 2 * np.convolve(is_missing, edge / edge.sum(), "same"), 0).astype(np.float32)
    windowed, solver = signal * window, _Solver(centered_gap, is_missing, window)
    for index in range(_MODEL_UPDATE_COUNT):
        solver.update_signal(
            windowed, _estimate_spectrum(windowed if index else windowed * edge_taper, sample_rate)
        )
    estimate = samples.copy()
    estimate[:, extent] = windowed[:, centered_gap.extent] / window[centered_gap.extent]
    return estimate
