"""Predicts the flow from a lost picture to its references, and the uncertainty of that flow.

All computations use downscaled luma. The constants were fitted on clips that are not in the benchmark.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from streamconceal.concealment.job import Planes
from streamconceal.concealment.smooth_fill import multiply_channels
from streamconceal.concealment.temporal import motion

_FILTER_SIZE = 9
_VELOCITY_DAMPING = 0.95
_LONG_BASELINE_WEIGHT = 0.3
_ACCELERATION_PENALTY = 0.3
_NOISE_SPEED = 0.1
_VELOCITY_DECAY = 0.3
_RESIDUAL_PENALTY = 0.5
_UNCERTAINTY_PER_ACCELERATION = 0.3
_UNCERTAINTY_PER_SPEED = 0.05
_STATIC_PROBABILITY_GAIN, _MIN_STATIC_PROBABILITY = 0.9, 0.03
_FLOW_BLUR_SIGMA = 0.8
_CACHED_ESTIMATE_COUNT = 2
_MIN_FRACTION_FOR_SCENE_TEST = 0.03


class ScaledReference(NamedTuple):
    planes: Planes
    downscaled: np.ndarray
    time: float


@dataclass
class MotionPrediction:
    source: ScaledReference
    flow: np.ndarray
    uncertainty: np.ndarray
    """The expected error of `flow`, in working pixels."""
    static_probability: np.ndarray
    """The probability that there was no motion."""
    brightness_offset: np.ndarray | None = None
    """The offset in 8-bit levels."""
    alternative_flows: Sequence[np.ndarray] = ()
    """The flows extrapolated from the short-term motion and from the long-term motion."""
    residuals: Sequence[np.ndarray] = ()
    brightness_trends: Sequence[np.ndarray] = ()
    """For each of `alternative_flows`: the matching residual, and the extrapolated brightness change."""


def is_scene_change(picture: np.ndarray, aligned: np.ndarray, mask: np.ndarray | None = None) -> bool:
    """Return whether `aligned`, plus an offset, predicts `picture` barely better than a constant."""
    # Neither test below can succeed at a mean absolute difference this small.
    if mask is None and cv2.norm(picture[::2, ::2], aligned[::2, ::2], cv2.NORM_L1) < 5 * (picture.size // 4):
        return False
    current, reference = (
        image[::2, ::2] if mask is None else image[::2, ::2][mask[::2, ::2]] for image in (picture, aligned)
    )
    difference = current.astype(np.float32) - reference
    contrast = max(np.abs(current - current.mean()).mean(), np.abs(reference - reference.mean()).mean() / 2)
    residual = np.abs(difference - difference.mean()).mean()
    # Flow estimation also fails on fast motion, but fast motion preserves the histogram.
    histograms = [np.bincount(image.ravel(), minlength=256) for image in (current, reference)]
    histogram_distance = np.abs(np.cumsum(histograms[0] - histograms[1])).sum() / current.size
    is_dissimilar = residual > max(10, 0.8 * contrast) and (
        histogram_distance > 0.2 * contrast or residual > 25
    )
    return bool(is_dissimilar or abs(difference.mean()) > 30 + 2 * contrast)


def shows_other_scene(picture: np.ndarray, aligned: np.ndarray, known: np.ndarray) -> bool:
    """Return whether the `known` pixels of a damaged `picture` prove a scene change from `aligned`."""
    has_enough_pixels = np.count_nonzero(known) >= _MIN_FRACTION_FOR_SCENE_TEST * known.size
    return bool(has_enough_pixels) and is_scene_change(picture, aligned, known)


class _MotionEstimate(NamedTuple):
    velocity: np.ndarray
    residual: np.ndarray
    """The matching error, relative to the local texture."""
    brightness_rate: np.ndarray
    """The brightness change per frame."""


def _estimate_motion(
    nearest: ScaledReference, distant: ScaledReference, initial_velocity: np.ndarray | None
) -> _MotionEstimate | None:
    interval = np.float32(distant.time - nearest.time)
    flow, aligned = motion.estimate_gated_flow(
        nearest.downscaled,
        distant.downscaled,
        _FILTER_SIZE,
        None if initial_velocity is None else initial_velocity * interval,
    )
    if is_scene_change(nearest.downscaled, aligned):
        return None
    residual = motion.compute_local_mad(nearest.downscaled, aligned, _FILTER_SIZE) / (
        motion.measure_texture(nearest.downscaled, _FILTER_SIZE) + 2
    )
    return _MotionEstimate(
        flow / interval, residual, cv2.subtract(aligned, nearest.downscaled, dtype=cv2.CV_32F) / interval
    )


class MotionCache:
    """Retains the latest motion estimates, because consecutive lost pictures have the same references."""

    def __init__(self) -> None:
        self._estimates: dict[tuple[object, ...], _MotionEstimate | None] = {}

    def estimate_motion(
        self, nearest: ScaledReference, distant: ScaledReference, initial_velocity: np.ndarray | None
    ) -> _MotionEstimate | None:
        arrays = nearest.downscaled, distant.downscaled, initial_velocity
        key = (
            np.float32(distant.time - nearest.time),
            *(None if array is None else (array.shape, array.tobytes()) for array in arrays),
        )
        if key not in self._estimates:
            if len(self._estimates) == _CACHED_ESTIMATE_COUNT:
                del self._estimates[next(iter(self._estimates))]
            self._estimates[key] = _estimate_motion(nearest, distant, initial_velocity)
        return self._estimates[key]


def predict_zero_motion(source: ScaledReference) -> MotionPrediction:
    zeros = np.zeros(source.downscaled.shape, np.float32)
    return MotionPrediction(source, np.dstack([zeros, zeros]), zeros, zeros)


def extrapolate_motion(references: Sequence[ScaledReference], cache: MotionCache) -> MotionPrediction:
    """Extrapolate the motion from up to three `references` in one direction, ordered nearest first."""
    nearest = references[0]
    short_term = cache.estimate_motion(nearest, references[1], None) if len(references) > 1 else None
    if short_term is None:
        return predict_zero_motion(nearest)
    velocity, residual, _ = short_term
    long_term = cache.estimate_motion(nearest, references[2], velocity) if len(references) > 2 else None
    long_term = long_term or short_term._replace(velocity=velocity * np.float32(0.75))
    long_term_velocity, long_term_residual, _ = long_term
    acceleration = motion.blur_gaussian(motion.compute_magnitude(velocity - long_term_velocity), 3)
    velocity = velocity + multiply_channels(
        long_term_velocity - velocity, _LONG_BASELINE_WEIGHT / (1 + _RESIDUAL_PENALTY * long_term_residual**2)
    )
    speed, distance = motion.blur_gaussian(motion.compute_magnitude(velocity), 3), abs(nearest.time)
    # Erratic or poorly matched motion tends to overshoot, so it is damped toward zero motion.
    noise = (
        _ACCELERATION_PENALTY * distance**0.5 * acceleration**2
        + _RESIDUAL_PENALTY * (motion.blur_gaussian(residual, 3) * speed) ** 2
    )
    confidence = speed**2 / (speed**2 + noise + 1e-6)
    # Coding noise resembles slow motion, and erratic motion rarely persists.
    noise_gate = speed**2 / (speed**2 + _NOISE_SPEED**2)
    persistence = 1 / (1 + _VELOCITY_DECAY * (distance - 1) * (1 - confidence))
    velocity = motion.blur_gaussian(
        multiply_channels(velocity, _VELOCITY_DAMPING * confidence**0.3 * noise_gate * persistence),
        _FLOW_BLUR_SIGMA,
    )
    flow, time = motion.invert_flow(velocity * np.float32(-nearest.time)), np.float32(nearest.time)
    return MotionPrediction(
        nearest,
        flow,
        (_UNCERTAINTY_PER_ACCELERATION * acceleration + _UNCERTAINTY_PER_SPEED * speed) * distance,
        _STATIC_PROBABILITY_GAIN * (1 - confidence) + _MIN_STATIC_PROBABILITY,
        alternative_flows=[
            motion.warp(estimate.velocity, flow) * time for estimate in (short_term, long_term)
        ],
        residuals=[residual, long_term_residual],
        brightness_trends=[estimate.brightness_rate * -time for estimate in (short_term, long_term)],
    )


def interpolate_motion(
    before: ScaledReference, after: ScaledReference, *, cache: MotionCache | None = None
) -> list[MotionPrediction] | None:
    """Return predictions from `before` and `after`, in that order, or None if a scene cut separates them."""
    estimate_motion = cache.estimate_motion if cache else _estimate_motion
    forward, backward = estimate_motion(before, after, None), estimate_motion(after, before, None)
    if forward is None or backward is None:
        return None
    interval = abs(after.time - before.time)
    # Project both velocities to the time of the lost picture. Where they agree, the warped pictures agree.
    projected = [
        motion.warp(velocity, motion.invert_flow(velocity * np.float32(-reference.time)))
        for reference, (velocity, _, _) in ((before, forward), (after, backward))
    ]
    velocity = (projected[0] + projected[1]) / 2
    uncertainty = motion.blur_gaussian(motion.compute_magnitude(projected[0] - projected[1]), 3) * (
        0.3 * -before.time * after.time / interval
    )
    static_probability = np.zeros_like(uncertainty)
    return [
        MotionPrediction(reference, velocity * np.float32(reference.time), uncertainty, static_probability)
        for reference in (before, after)
    ]
