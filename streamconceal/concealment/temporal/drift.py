"""Corrects drift in a received picture that was predicted from a concealed reference."""

from typing import NamedTuple

import numpy as np

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult
from streamconceal.concealment.temporal import fusion, motion
from streamconceal.concealment.temporal.blending import BlendCandidate, Blender
from streamconceal.concealment.temporal.lookahead_channels import MAX_LOOKAHEAD_PICTURES, LookaheadChannel
from streamconceal.concealment.temporal.prediction import ScaledReference, interpolate_motion
from streamconceal.concealment.temporal.reference_selection import (
    MAX_REFERENCE_DISTANCE,
    select_references_by_direction,
)
from streamconceal.concealment.temporal.scale import WorkingScale, is_combed, resize_array, resize_flow

NETWORK_NAME = "drift"
CANDIDATE_COUNT = 8
"""The candidates: the decoded picture, the four lookahead pictures, the nearest reference unwarped, and the
warped reference of each direction.
"""
FEATURE_COUNT = 59
_COMPARED_PAIRS = ((1, 2), (1, 3), (2, 3), (3, 4), (4, 5), (1, 5), (3, 5), (5, 6), (6, 7))


class DriftFeatures(NamedTuple):
    scale: WorkingScale
    values: np.ndarray
    candidates: list[BlendCandidate | None]

    @property
    def candidate_mask(self) -> np.ndarray:
        return np.array([candidate is not None for candidate in self.candidates], np.float32)


def _interpolate_candidates(job: ConcealmentJob, scale: WorkingScale) -> list[BlendCandidate]:
    """Interpolate the picture assuming constant motion. Mispredicted blocks differ from the result."""
    nearest = sorted(
        (direction[0] for direction in select_references_by_direction(job.references)),
        key=lambda reference: abs(reference.time),
    )
    if len(nearest) < 2 or abs(nearest[1].time) > MAX_REFERENCE_DISTANCE:
        return []
    half_scale = scale.half
    predictions = interpolate_motion(
        *(
            ScaledReference(
                list(reference.image), half_scale.downscale_luma(reference.image[0]), reference.time
            )
            for reference in nearest
        )
    )
    return [
        BlendCandidate(prediction.source.planes, resize_flow(prediction.flow, scale.working_shape))
        for prediction in predictions or ()
    ]


def extract_features(job: ConcealmentJob) -> DriftFeatures:
    assert job.lookahead_data is not None
    luma = job.planes[0]
    by_field = job.interlaced and is_combed(luma, job.bit_depth)
    scale = WorkingScale.from_shape(luma.shape, job.bit_depth, by_field=by_field)
    maps = resize_array(job.lookahead_data.maps, scale.grid_shape)
    nearest = min(job.references, key=lambda reference: abs(reference.time), default=None)
    lookahead_candidates = [
        *map(BlendCandidate, job.lookahead_data.pictures),
        *[None] * MAX_LOOKAHEAD_PICTURES,
    ]
    candidates = [
        BlendCandidate(job.planes),
        *lookahead_candidates[:MAX_LOOKAHEAD_PICTURES],
        nearest and BlendCandidate(list(nearest.image)),
        *[*_interpolate_candidates(job, scale), None, None][:2],
    ]
    downscaled_lumas = {
        index: _downscale_candidate(candidate, scale)
        for index, candidate in enumerate(candidates)
        if candidate is not None
    }
    cell_means = {
        index: scale.compute_cell_means(downscaled) for index, downscaled in downscaled_lumas.items()
    }
    features: list[np.ndarray | float] = [
        np.log(scale.factor),
        float(by_field),
        np.log1p(abs(nearest.time)) if nearest else 0.0,
        scale.measure_detail(downscaled_lumas[0]),
        scale.measure_detail(downscaled_lumas[0], 9),
        *maps[..., LookaheadChannel.LOST :].transpose(2, 0, 1),
    ]
    for index in range(1, CANDIDATE_COUNT):
        if index not in downscaled_lumas:
            features += [0.0] * 4
            continue
        mean_difference = np.log1p(np.abs(cell_means[index] - cell_means[0]))
        features += [
            1.0,
            scale.measure_difference(downscaled_lumas[index], downscaled_lumas[0]),
            mean_difference,
            scale.measure_detail(downscaled_lumas[index]),
        ]
    for first, second in _COMPARED_PAIRS:
        features.append(
            scale.measure_difference(downscaled_lumas[first], downscaled_lumas[second])
            if {first, second} <= downscaled_lumas.keys()
            else 0.0
        )
    return DriftFeatures(scale, scale.pack_features(features), candidates)


def _downscale_candidate(candidate: BlendCandidate, scale: WorkingScale) -> np.ndarray:
    downscaled = scale.downscale_luma(candidate.planes[0])
    return downscaled if candidate.flow is None else motion.warp(downscaled, candidate.flow)


def correct_drift(job: ConcealmentJob, features: DriftFeatures) -> ConcealmentResult:
    blend_weights = fusion.compute_blend_weights(
        fusion.compute_scores(NETWORK_NAME, features.values), features.candidate_mask, features.candidate_mask
    )
    blender = Blender(features.candidates, blend_weights, features.scale)
    planes = [
        blender.blend_rows(job.planes, index, range(len(plane))) for index, plane in enumerate(job.planes)
    ]
    return ConcealmentResult(planes, "corrected")
