"""Noise that restores the energy of the unpredictable part of a gap, such as cymbals or fricatives."""

import numpy as np
from numpy.fft import irfft, rfft

from streamconceal.waveform.gap import build_taper, extract_center
from streamconceal.waveform.spectral import get_fft_size

_BAND_EDGES_HZ = np.array(
    [0, 200, 400, 700, 1100, 1600, 2300, 3200, 4500, 6300, 8000, 11000, 14000, 17000, 20000]
)
_TARGET_POWER_RATIOS = np.where(_BAND_EDGES_HZ < 2000, 0.3, 1)
"""A band is filled up to this fraction of its power on the quieter side. Noise would roughen low tones."""
_LEVEL_SECONDS = 0.03


def _compute_spectrum(samples: np.ndarray, fft_size: int) -> np.ndarray:
    taper = build_taper(samples.shape[1], samples.shape[1] // 2)
    return rfft(samples * (taper / np.linalg.norm(taper)), fft_size)


def generate_missing_noise(
    before: np.ndarray, estimate: np.ndarray, after: np.ndarray, sample_rate: int
) -> np.ndarray:
    """Return the noise to add to `estimate`. It has the fine spectrum and the stereo image of the context."""
    context = max(before, after, key=np.size)
    # With equal windows, a tone leaks equally into the adjacent bands of all three measurements.
    level_size = min(round(_LEVEL_SECONDS * sample_rate), context.shape[1])
    sides = [side for side in (before[:, -level_size:], after[:, :level_size]) if side.shape[1] == level_size]
    center = extract_center(before, estimate, after, level_size)
    fft_size = get_fft_size(max(context.shape[1], estimate.shape[1], sample_rate // 50))
    edges = _BAND_EDGES_HZ[sample_rate / 2 > _BAND_EDGES_HZ] * fft_size // sample_rate

    def measure_bands(spectrum: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.abs(spectrum) ** 2, edges, axis=1)

    target = np.min([measure_bands(_compute_spectrum(side, fft_size)) for side in sides], axis=0)
    deficit = np.maximum(
        _TARGET_POWER_RATIOS[: len(edges)] * target - measure_bands(_compute_spectrum(center, fft_size)), 0
    )
    spectrum = _compute_spectrum(context, fft_size)
    gains = np.sqrt(fft_size * deficit / (measure_bands(spectrum).astype(float) + 1e-30))
    # A fixed seed makes the output reproducible.
    phases = np.exp(2j * np.pi * np.random.default_rng(0).random(spectrum.shape[1]))
    bin_gains = gains.repeat(np.diff(edges, append=spectrum.shape[1]), axis=1)
    return irfft(spectrum * bin_gains * phases)[:, : estimate.shape[1]]
