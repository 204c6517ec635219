"""Select and combine the methods that fill a gap."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from streamconceal.waveform.gap import SampleGap, build_ramp, build_taper, extract_center
from streamconceal.waveform.noise import generate_missing_noise
from streamconceal.waveform.pitch import repeat_pitch
from streamconceal.waveform.spectral import CONTEXT_SECONDS, interpolate_spectrally

SAMPLE_RATE_RANGE = range(4000, 192_001)
FADE_SECONDS = 0.08
"""A gap of more than twice this duration fades out and in, with silence between."""
_MIN_PREDICTED_POWER_RATIO = 0.4
"""If spectral interpolation restores less of the surrounding power, the signal is not stationary."""
_RAMP_SECONDS = 0.003
_LEVEL_SECONDS, _PREDICTION_SECONDS = 0.02, 0.015
_INTACT_SLOPE_FRACTION = 0.25


class ConcealmentMethod(StrEnum):
    INTERPOLATION = "interpolation"
    PITCH_REPETITION = "pitch_repetition"
    FADE = "fade"
    SILENCE = "silence"


def measure_peak_level(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return each channel's highest RMS value over 20 ms."""
    size = max(min(round(_LEVEL_SECONDS * sample_rate), samples.shape[1]), 1)
    energies = np.cumsum(np.pad(samples, ((0, 0), (1, 0))).astype(float) ** 2, axis=1)
    return np.sqrt((energies[:, size:] - energies[:, :-size]).max(1, initial=0) / size)


def _limit_level(before: np.ndarray, estimate: np.ndarray, after: np.ndarray, sample_rate: int) -> np.ndarray:
    """Attenuate `estimate` until its RMS and its peak do not exceed those of the context."""
    max_level = np.maximum(*(measure_peak_level(side, sample_rate) for side in (before, after)))
    max_peak = np.abs(np.hstack([before, after])).max(1)
    size = max(estimate.shape[1], round(_LEVEL_SECONDS * sample_rate))
    level = measure_peak_level(extract_center(before, estimate, after, size), sample_rate)
    gains = np.minimum(max_level / (level + 1e-30), max_peak / (np.abs(estimate).max(1) + 1e-30)).clip(max=1)
    taper = build_taper(estimate.shape[1], round(_RAMP_SECONDS * sample_rate))
    return (estimate * (1 - (1 - gains[:, None]) * taper)).clip(-max_peak[:, None], max_peak[:, None])


def _is_predictable(before: np.ndarray, estimate: np.ndarray, after: np.ndarray, sample_rate: int) -> bool:
    """Return whether `estimate` retains the power of the context at some distance from it."""
    size = round(_LEVEL_SECONDS * sample_rate)
    distance = max(min(estimate.shape[1] // 4, round(_PREDICTION_SECONDS * sample_rate)), 1)
    side_power = predicted_power = 0.0
    for side, prediction in (before[:, -size:], estimate), (after[:, :size], estimate[:, ::-1]):
        if side.size:
            side_power += np.mean(side**2)
            predicted_power += np.mean(prediction[:, distance - 1 : 2 * distance] ** 2)
    return bool(predicted_power >= _MIN_PREDICTED_POWER_RATIO * side_power)


def _estimate_values(
    samples: np.ndarray, gap: SampleGap, sample_rate: int
) -> tuple[np.ndarray, ConcealmentMethod]:
    """Return the missing values of the folded signal."""
    extent, context_size = gap.extent, round(CONTEXT_SECONDS * sample_rate)
    before, after = samples[:, : extent.start][:, -context_size:], samples[:, extent.stop :][:, :context_size]
    if not (before.any() or after.any()):
        return np.zeros((len(samples), gap.size), np.float32), ConcealmentMethod.INTERPOLATION
    signal, method = interpolate_spectrally(samples, gap, sample_rate), ConcealmentMethod.INTERPOLATION
    if not _is_predictable(before, signal[:, gap.start : gap.stop], after, sample_rate):
        # The outer part of a window's slope is almost intact.
        start = extent.start + round(_INTACT_SLOPE_FRACTION * gap.start_slope.shape[-1])
        stop = extent.stop - round(_INTACT_SLOPE_FRACTION * gap.stop_slope.shape[-1])
        voiced = repeat_pitch(signal[:, :start], signal[:, stop:], stop - start, sample_rate)
        if voiced is not None:
            taper = build_taper(stop - start, round(_RAMP_SECONDS * sample_rate))
            signal[:, start:stop] += taper * (voiced - signal[:, start:stop])
            method = ConcealmentMethod.PITCH_REPETITION
    estimate = signal[:, extent]
    noise = generate_missing_noise(before, estimate, after, sample_rate)
    estimate += noise * build_taper(estimate.shape[1], estimate.shape[1] // 4)
    signal[:, extent] = _limit_level(before, estimate, after, sample_rate)
    return gap.fold(signal)[:, gap.start : gap.stop], method


def interpolate_gap(
    samples: np.ndarray, gap: SampleGap, sample_rate: int
) -> tuple[np.ndarray, ConcealmentMethod]:
    """Return `samples` with `gap` filled. The gap may be at either end of `samples`."""
    folded, fade_size = gap.fold(samples), round(FADE_SECONDS * sample_rate)
    folded[:, gap.start : gap.stop] = 0
    samples, values = gap.unfold(folded), folded[:, gap.start : gap.stop]
    if gap.size <= 2 * fade_size:
        values[:], method = _estimate_values(samples, gap, sample_rate)
        return gap.unfold(folded), method
    fade_in, no_slope = build_ramp(fade_size), build_ramp(0)
    head_gap = replace(gap, stop=gap.start + fade_size, stop_slope=no_slope)
    tail_gap = replace(gap, start=0, stop=fade_size, start_slope=no_slope)
    values[:, :fade_size] = (
        fade_in[::-1] * _estimate_values(samples[:, : head_gap.stop], head_gap, sample_rate)[0]
    )
    values[:, -fade_size:] = (
        fade_in * _estimate_values(samples[:, gap.stop - fade_size :], tail_gap, sample_rate)[0]
    )
    return gap.unfold(folded), ConcealmentMethod.FADE
