"""Conceals lost regions from reference pictures and from the motion in the lookahead data."""

from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, Reference
from streamconceal.concealment.smooth_fill import interpolate_push_pull
from streamconceal.concealment.temporal import fusion, motion
from streamconceal.concealment.temporal.blending import BlendCandidate, Blender
from streamconceal.concealment.temporal.lookahead_channels import (
    CORRECTED_PICTURE_COUNT,
    LOOKAHEAD_CHANNEL_COUNT,
    VELOCITY_CHANNELS,
    LookaheadChannel,
)
from streamconceal.concealment.temporal.motion_refinement import MotionRefiner
from streamconceal.concealment.temporal.prediction import (
    MotionCache,
    MotionPrediction,
    ScaledReference,
    extrapolate_motion,
    interpolate_motion,
    predict_zero_motion,
)
from streamconceal.concealment.temporal.reference_selection import (
    MAX_REFERENCE_DISTANCE,
    can_interpolate,
    sort_directions,
)
from streamconceal.concealment.temporal.scale import (
    WorkingScale,
    find_lost_rows,
    have_different_field_losses,
    resize_array,
    select_working_scale,
)

NETWORK_NAME = "holes"
CANDIDATE_COUNT = 4
"""The candidates: the nearest reference warped, the opposite reference warped, the nearest reference
unwarped, and a spatial fill.
"""
FLOW_COUNT, CAUSAL_FLOW_COUNT = 10, 5
FEATURE_COUNT, LOOKAHEAD_FEATURE_COUNT = 79, 47
"""The lookahead features come last. They are 0 in live mode."""


class ConcealmentFeatures(NamedTuple):
    """The input of the fusion network for one picture, and the data to which its scores apply."""

    scale: WorkingScale
    method: str
    values: np.ndarray
    candidates: list[BlendCandidate | None]
    flow_deltas: np.ndarray
    """Per cell, the difference between each alternative flow and the flow of the first candidate."""
    flow_mask: np.ndarray
    brightness_trend: np.ndarray
    """Per cell, the brightness change if a fade continues."""

    @property
    def candidate_mask(self) -> np.ndarray:
        return np.array([candidate is not None for candidate in self.candidates], np.float32)


FINE_BAND_MASK = np.array([1, 1, 1, 0], np.float32)


def compute_adjustments(
    scores: fusion.Array, flow_deltas: fusion.Array, flow_mask: fusion.Array, brightness_trend: fusion.Array
) -> tuple[fusion.Array, fusion.Array]:
    """Return the flow delta and the brightness offset to add to the first candidate."""
    flow_weights = fusion.compute_masked_softmax(scores[..., -1 - FLOW_COUNT : -1], flow_mask)
    flow_delta = (flow_weights[..., None] * flow_deltas).sum(-2)
    return flow_delta, fusion.compute_sigmoid(scores[..., -1]) * brightness_trend


class _FeatureExtractor:
    def __init__(self, job: ConcealmentJob, coarse: bool, motion_cache: MotionCache) -> None:
        self._job, self._motion_cache = job, motion_cache
        self._scale = select_working_scale(job, coarse=coarse)
        self._lost_fraction = self._scale.downscale_mask(job.lost)
        self._refiner = None if job.lost.all() else self._create_refiner()

    def _create_refiner(self) -> MotionRefiner:
        luma, lost, lost_fraction = self._job.planes[0], self._job.lost, self._lost_fraction
        if have_different_field_losses(self._job):
            luma, lost, paired_row_count = luma.copy(), lost.copy(), len(luma) // 2 * 2
            for field_rows, opposite_rows in (
                (slice(0, paired_row_count, 2), slice(1, paired_row_count, 2)),
                (slice(1, paired_row_count, 2), slice(0, paired_row_count, 2)),
            ):
                np.copyto(luma[field_rows], luma[opposite_rows], where=lost[field_rows])
                lost[field_rows] &= lost[opposite_rows]
            lost_fraction = self._scale.downscale_mask(lost)
        return MotionRefiner(self._scale.downscale_luma(luma), lost_fraction == 0)

    def _downscale_reference(self, reference: Reference) -> ScaledReference:
        return ScaledReference(
            list(reference.image), self._scale.downscale_luma(reference.image[0]), reference.time
        )

    def _refine_prediction(self, estimate: MotionPrediction) -> MotionPrediction | None:
        return self._refiner.refine_prediction(estimate) if self._refiner else estimate

    def _predict_motion(self) -> list[MotionPrediction]:
        """Return one prediction per usable direction, nearest reference first."""
        directions = sort_directions(self._job.references)
        nearest = [self._downscale_reference(direction[0]) for direction in directions]
        if can_interpolate(directions):
            refined = [
                self._refine_prediction(estimate)
                for estimate in interpolate_motion(*nearest, cache=self._motion_cache) or ()
            ]
            if refined and all(refined):
                return [prediction for prediction in refined if prediction]
        # Blending across a scene cut causes ghosting, so use only the nearest reference that matches.
        for scaled_reference, direction in zip(nearest, directions, strict=True):
            can_extrapolate = abs(scaled_reference.time) <= MAX_REFERENCE_DISTANCE
            estimate = (
                extrapolate_motion(
                    [scaled_reference, *map(self._downscale_reference, direction[1:])], self._motion_cache
                )
                if can_extrapolate
                else predict_zero_motion(scaled_reference)
            )
            if prediction := self._refine_prediction(estimate):
                return [prediction]
        return []

    def _build_spatial_candidate(self) -> BlendCandidate | None:
        size = self._scale.half.working_shape
        known = (resize_array(self._lost_fraction, size) == 0).astype(np.float32)
        if not known.any():
            return None
        downscaled = np.dstack([resize_array(plane, size) for plane in self._job.planes]).astype(np.float32)
        return BlendCandidate(list(cv2.split(interpolate_push_pull(downscaled, known))))

    def _estimate_lookahead_flows(self, first: MotionPrediction, maps: np.ndarray) -> list[np.ndarray | None]:
        """Return the per-cell flows derived from the lookahead data, with None for each unavailable flow."""
        scale, source, lookahead_data = self._scale, first.source, self._job.lookahead_data
        flows: list[np.ndarray | None] = [
            maps[..., channel : channel + 2] * np.float32(source.time / scale.factor)
            if maps[..., channel + 2].any()
            else None
            for channel in VELOCITY_CHANNELS
        ]
        for picture in lookahead_data.pictures[:CORRECTED_PICTURE_COUNT] if lookahead_data else ():
            flows.append(
                scale.compute_cell_means(
                    motion.estimate_flow(scale.downscale_luma(picture[0]), source.downscaled, first.flow)
                )
            )
        return flows + [None] * (FLOW_COUNT - CAUSAL_FLOW_COUNT - len(flows))

    def extract(self) -> ConcealmentFeatures | None:
        if not (predictions := self._predict_motion()):
            return None
        scale, lookahead_data, first = self._scale, self._job.lookahead_data, predictions[0]
        maps = (
            resize_array(lookahead_data.maps, scale.grid_shape)
            if lookahead_data
            else np.zeros((*scale.grid_shape, LOOKAHEAD_CHANNEL_COUNT), np.float32)
        )
        base_flow, fill = scale.compute_cell_means(first.flow), self._build_spatial_candidate()
        causal_flows = [base_flow, np.zeros_like(base_flow), cv2.medianBlur(cv2.medianBlur(base_flow, 5), 5)]
        alternative_flows = [scale.compute_cell_means(flow) for flow in first.alternative_flows]
        causal_flows += alternative_flows or [base_flow, base_flow]
        flows = [*causal_flows, *self._estimate_lookahead_flows(first, maps)]
        flow_deltas = np.stack([(base_flow if flow is None else flow) - base_flow for flow in flows], axis=2)
        flow_mask = np.array([flow is not None for flow in flows], np.float32)
        trends = [scale.compute_cell_means(trend) for trend in first.brightness_trends]
        trends = trends or [np.zeros(scale.grid_shape, np.float32)]
        brightness_offsets = [
            None
            if prediction.brightness_offset is None
            else scale.compute_cell_means(prediction.brightness_offset)
            for prediction in predictions
        ]
        warped_candidates = [
            BlendCandidate(prediction.source.planes, prediction.flow, brightness_offset)
            for prediction, brightness_offset in zip(predictions, brightness_offsets, strict=True)
        ]
        features = [
            *self._compute_picture_features(predictions, fill),
            *(np.log1p(np.abs(trend)) for trend in (trends[0], trends[-1], trends[0] - trends[-1])),
            *_compute_motion_features(base_flow, flow_deltas[:, :, 1:CAUSAL_FLOW_COUNT]),
            *(
                _compute_lookahead_features(base_flow, flow_deltas, flow_mask, maps)
                if lookahead_data
                else [0.0] * LOOKAHEAD_FEATURE_COUNT
            ),
        ]
        return ConcealmentFeatures(
            scale,
            "interpolated" if len(warped_candidates) == 2 else "extrapolated",
            scale.pack_features(features),
            [
                *[*warped_candidates, None][:2],
                BlendCandidate(first.source.planes, None, brightness_offsets[0]),
                fill,
            ],
            flow_deltas,
            flow_mask,
            motion.blur_gaussian((trends[0] + trends[-1]) / 2, 1),
        )

    def _compute_picture_features(
        self, predictions: list[MotionPrediction], fill: BlendCandidate | None
    ) -> list[np.ndarray | float]:
        scale, first, refiner = self._scale, predictions[0], self._refiner
        warped = [motion.warp(prediction.source.downscaled, prediction.flow) for prediction in predictions]
        distances = [abs(prediction.source.time) for prediction in predictions]
        features: list[np.ndarray | float] = [
            np.log(scale.factor),
            float(scale.by_field),
            np.log1p(distances[0]),
            (len(predictions) - 1) * distances[0] / sum(distances),
            len(predictions) - 1,
            len(first.alternative_flows) / 2,
            scale.measure_detail(warped[0]),
            scale.measure_detail(warped[0], 9),
            scale.measure_difference(warped[0], first.source.downscaled),
            scale.measure_difference(warped[0], warped[-1]),
            np.log1p(scale.compute_cell_means(first.uncertainty)),
            scale.compute_cell_means(first.static_probability),
            *([np.log1p(scale.compute_cell_means(residual)) for residual in first.residuals] or [0.0, 0.0]),
        ]
        if refiner is None:
            return [*features, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]
        known = scale.compute_cell_means(refiner.known)
        composite = np.where(refiner.known, refiner.downscaled, warped[0])
        filled = warped[0] if fill is None else scale.downscale_luma(fill.planes[0])
        return [
            *features,
            known,
            np.exp(-10 * scale.compute_cell_means(refiner.boundary_distance)),
            scale.measure_difference(composite, warped[0]),
            scale.measure_difference(composite, first.source.downscaled) * known,
            scale.measure_difference(filled, warped[0]),
            0.0
            if first.brightness_offset is None
            else np.log1p(np.abs(scale.compute_cell_means(first.brightness_offset))),
        ]


def _compute_log_magnitude(flow: np.ndarray) -> np.ndarray:
    return np.log1p(2 * np.hypot(flow[..., 0], flow[..., 1]))


def _compute_motion_features(base_flow: np.ndarray, flow_deltas: np.ndarray) -> list[np.ndarray]:
    """Return the magnitudes of `base_flow` and `flow_deltas`, and the deltas' projections on `base_flow`."""
    projection = (flow_deltas * base_flow[:, :, None]).sum(-1) / (
        (base_flow**2).sum(-1, keepdims=True) + 0.25
    )
    return [
        _compute_log_magnitude(base_flow),
        *_compute_log_magnitude(flow_deltas).transpose(2, 0, 1),
        *projection.clip(-2, 2).transpose(2, 0, 1),
    ]


def _compute_lookahead_features(
    base_flow: np.ndarray, flow_deltas: np.ndarray, flow_mask: np.ndarray, maps: np.ndarray
) -> list[np.ndarray | float]:
    lookahead_indices = range(CAUSAL_FLOW_COUNT, FLOW_COUNT)
    flows = [base_flow + flow_deltas[:, :, index] for index in lookahead_indices]
    return [
        *_compute_motion_features(base_flow, flow_deltas[:, :, CAUSAL_FLOW_COUNT:])[1:],
        *(
            _compute_log_magnitude(flow - motion.blur_gaussian(flow, 1.5)) * is_present
            for flow, is_present in zip(flows, flow_mask[CAUSAL_FLOW_COUNT:], strict=True)
        ),
        *(
            _compute_log_magnitude(flow_deltas[:, :, first_index] - flow_deltas[:, :, second_index])
            * flow_mask[first_index]
            * flow_mask[second_index]
            for first_index, second_index in combinations((CAUSAL_FLOW_COUNT - 2, *lookahead_indices), 2)
        ),
        *(maps[..., channel + 2] for channel in VELOCITY_CHANNELS),
        flow_mask[-1],
        maps[..., LookaheadChannel.CONCEALED_DURATION],
        *maps[..., LookaheadChannel.MISPREDICTED_VECTORS :].transpose(2, 0, 1),
    ]


def extract_features(
    job: ConcealmentJob, *, coarse: bool = False, motion_cache: MotionCache | None = None
) -> ConcealmentFeatures | None:
    """Return the features of `job`, or None if no reference shows the same scene."""
    return _FeatureExtractor(job, coarse, motion_cache or MotionCache()).extract() if job.references else None


def conceal_lost_regions(job: ConcealmentJob, features: ConcealmentFeatures) -> ConcealmentResult:
    scores, scale = fusion.compute_scores(NETWORK_NAME, features.values), features.scale
    flow_delta, brightness_offset = compute_adjustments(
        scores, features.flow_deltas, features.flow_mask, features.brightness_trend
    )
    first, *others = features.candidates
    assert first is not None and first.flow is not None
    brightness_offset += 0 if first.brightness_offset is None else first.brightness_offset
    adjusted = BlendCandidate(
        first.planes, first.flow + resize_array(flow_delta, scale.working_shape), brightness_offset
    )
    blender = Blender(
        [adjusted, *others],
        fusion.compute_blend_weights(
            scores, features.candidate_mask, features.candidate_mask * FINE_BAND_MASK
        ),
        scale,
    )
    planes = []
    for index, plane in enumerate(job.planes):
        if index < 2:
            lost = job.get_plane_mask(index)
            rows = find_lost_rows(lost)
        planes.append(result := plane.copy())
        row_slice = slice(rows.start, rows.stop)
        cv2.copyTo(
            blender.blend_rows(job.planes, index, rows), lost[row_slice].view(np.uint8), result[row_slice]
        )
    return ConcealmentResult(planes, features.method, is_temporal=True)
