"""Refines a motion prediction with the received pixels of the damaged picture."""

from dataclasses import replace

import cv2
import numpy as np

from streamconceal.concealment.smooth_fill import interpolate_push_pull, multiply_channels
from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.prediction import MotionPrediction, shows_other_scene

# Decay distances from the boundary of a lost region, in picture heights.
_MOTION_DECAY_DISTANCE = 0.25
_CERTAINTY_DECAY_DISTANCE = 0.06
_BRIGHTNESS_DECAY_DISTANCE = 0.1
_SPEED_CORRECTION_GAIN = 0.7
_RETAINED_UNCERTAINTY = 0.5
_UNCERTAINTY_PER_SCATTER = 0.3
_LOCAL_BRIGHTNESS_GAIN = 0.7
_MIN_SAMPLE_COUNT = 6


class MotionRefiner:
    def __init__(self, downscaled: np.ndarray, known: np.ndarray) -> None:
        self.downscaled, self.known = downscaled, known
        # Flow at the boundary of a lost region depends partly on predicted pixels, so it is excluded.
        self._eroded_mask = cv2.erode(known.view(np.uint8), np.ones((5, 5), np.uint8))
        self._received_fraction = float(known.mean())
        self.boundary_distance = cv2.distanceTransform(1 - self._eroded_mask, cv2.DIST_L2, 3) / len(
            downscaled
        )

    def refine_prediction(self, prediction: MotionPrediction) -> MotionPrediction | None:
        """Return the refined `prediction`, or None if its source shows a different scene."""
        if not self._eroded_mask.any():
            return prediction
        source = prediction.source.downscaled
        composite = np.where(self.known, self.downscaled, motion.warp(source, prediction.flow))
        measured = motion.estimate_flow(composite, source, prediction.flow)
        aligned = motion.warp(source, measured)
        if shows_other_scene(composite, aligned, self.known):
            return None
        texture = motion.measure_texture(composite, 5)
        reliability = (
            self._eroded_mask * texture / (texture + motion.compute_local_mad(composite, aligned, 5) + 1)
        )
        return replace(
            self._refine_flow(prediction, measured, reliability),
            brightness_offset=self._estimate_brightness_offset(composite, aligned),
        )

    def _refine_flow(
        self, prediction: MotionPrediction, measured: np.ndarray, reliability: np.ndarray
    ) -> MotionPrediction:
        samples = reliability[::4, ::4] > 0.1
        if np.count_nonzero(samples) < _MIN_SAMPLE_COUNT:
            return prediction
        evidence_weight = self._received_fraction / (self._received_fraction + 0.03)
        observed, predicted = measured[::4, ::4][samples], prediction.flow[::4, ::4][samples]
        # Correct the overall speed first, and then a global shift such as camera shake.
        prior = 0.3 * len(observed)
        speed_ratio = np.clip(((observed * predicted).sum() + prior) / ((predicted**2).sum() + prior), 0, 1.5)
        scale = np.float32(1 + (speed_ratio - 1) * _SPEED_CORRECTION_GAIN * evidence_weight)
        residual = observed - predicted * scale
        global_shift = np.median(residual, axis=0)
        shift_magnitude, scatter = np.hypot(*global_shift), np.median(np.hypot(*(residual - global_shift).T))
        shift_weight = evidence_weight * shift_magnitude / (shift_magnitude + 0.3 * scatter + 1e-6)
        flow = cv2.add(prediction.flow * scale, (*(global_shift * shift_weight).tolist(), 0, 0))
        flow += multiply_channels(
            interpolate_push_pull(measured - flow, reliability),
            np.exp(-self.boundary_distance / _MOTION_DECAY_DISTANCE),
        )
        distance_weight = 1 - np.exp(-self.boundary_distance / _CERTAINTY_DECAY_DISTANCE)
        uncertainty = prediction.uncertainty * _RETAINED_UNCERTAINTY**evidence_weight + np.float32(
            _UNCERTAINTY_PER_SCATTER * (scatter + 0.3 * shift_magnitude)
        )
        return replace(
            prediction,
            flow=flow,
            uncertainty=uncertainty * distance_weight,
            static_probability=prediction.static_probability * distance_weight * 0.5**evidence_weight,
        )

    def _estimate_brightness_offset(self, composite: np.ndarray, aligned: np.ndarray) -> np.ndarray:
        difference = composite.astype(np.float32) - aligned
        global_offset = (
            0.7
            * cv2.mean(difference, self._eroded_mask)[0]
            * self._received_fraction
            / (self._received_fraction + 0.1)
        )
        local_offset = motion.blur_gaussian(
            interpolate_push_pull(difference - global_offset, self._eroded_mask.astype(np.float32)), 2
        )
        return global_offset + _LOCAL_BRIGHTNESS_GAIN * local_offset * np.exp(
            -self.boundary_distance / _BRIGHTNESS_DECAY_DISTANCE
        )
