"""Reconstructs the first picture of a scene from the next key frame.

No earlier picture predicts it, but the later pictures copy its pixels along the stream's motion vectors. The
key frame shows what those pixels should be, so their error is added at their origins. The pictures are then
decoded again, which places the result exactly where the residuals expect it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamconceal.concealment.job import ConcealmentJob, Planes
from streamconceal.concealment.smooth_fill import fill_smoothly, interpolate_push_pull
from streamconceal.concealment.temporal import motion, scene_evidence
from streamconceal.concealment.temporal.blending import warp_plane
from streamconceal.concealment.temporal.error_backprojection import Anchor, estimate_motion_to_key_frame
from streamconceal.concealment.temporal.pixel_origins import PixelOrigins, measure_origins
from streamconceal.concealment.temporal.scale import resize_array

_ITERATION_COUNT = 2
"""More iterations amplify the error of the motion between the last anchor and the key frame."""
_FULL_COVERAGE_WEIGHT = 1 / 3
_NEIGHBOR_WEIGHT, _NEIGHBOR_SIGMA = 0.3, 1.2
_CHROMA_SIGMA = 2.0
_DENSITY_SIGMA, _FULL_DENSITY = 4.0, 0.5


class Reconstruction(NamedTuple):
    planes: Planes
    coverage: np.ndarray
    """Per luma pixel, 1 if it was received or reaches the key frame, and 0 if it was interpolated."""


def _back_project(
    error: np.ndarray, origins: PixelOrigins, lost: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the correction of the `lost` origins of `error`, and its coverage."""
    total_error, total_weight = (
        total + _NEIGHBOR_WEIGHT * motion.blur_gaussian(total, _NEIGHBOR_SIGMA)
        for total in (origins.accumulate(error), origins.accumulate(1))
    )
    coverage = np.where(lost, np.minimum(total_weight / _FULL_COVERAGE_WEIGHT, 1), 1)
    # Isolated origins are mostly mismatches, and interpolation would enlarge each to a visible spot.
    density = motion.blur_gaussian(coverage, _DENSITY_SIGMA) / _FULL_DENSITY
    coverage = np.where(lost, coverage * np.minimum(density, 1) ** 3, 1)
    return lost * interpolate_push_pull(lost * total_error / (total_weight + 1e-6), coverage), coverage


class PictureReconstructor:
    """Reconstructs `anchors[0]`, which has lost pixels. `key_frame` and `next_anchor` follow `anchors[-1]`.

    `decode` returns the last two of `anchors`, decoded with the given planes in the first.
    """

    def __init__(
        self,
        anchors: Sequence[Anchor],
        key_frame: Anchor,
        next_anchor: Anchor | None,
        decode: Callable[[Planes], Sequence[Planes]],
    ) -> None:
        self._anchors, self._decode, self._is_combed = anchors, decode, key_frame.by_field
        self._aligned_key_frame = motion.warp(key_frame.downscaled, anchors[-1].get_flow_to(key_frame))
        self._key_frame = self._create_fine_anchor(key_frame, key_frame.planes)
        self._next_anchor = next_anchor and self._create_fine_anchor(next_anchor, next_anchor.planes)
        first = anchors[0]
        assert first.lost is not None
        job = ConcealmentJob(first.planes, first.lost, interlaced=first.interlaced)
        self._masks = [job.get_plane_mask(index) for index in range(len(first.planes))]

    def reconstruct(self) -> Reconstruction | None:
        """Return None if the key frame shows another scene, or does not refute a temporal concealment."""
        first, last = self._anchors[0], self._anchors[-1]
        lost_fraction = resize_array(first.lost_fraction, last.downscaled.shape)
        if first.is_temporally_concealed and not scene_evidence.has_large_error(
            last.downscaled, self._aligned_key_frame, lost_fraction
        ):
            return None
        planes = self._fill_spatially()
        decoded = self._decode_last_anchors(planes)[-1]
        neutral, expected = (
            last.scale.downscale_luma(picture[0])
            for picture in (decoded.planes, self._warp_key_frame([decoded])[0])
        )
        if first.is_temporally_concealed and not scene_evidence.is_concealment_refuted(
            last.downscaled, neutral, expected
        ):
            return None
        if not scene_evidence.has_matching_detail(neutral, expected, lost_fraction):
            return None
        if first.is_temporally_concealed:
            return self._iterate(planes, decoded)
        # A spatial concealment has kept the overlays, which a damaged key frame may lack.
        return self._iterate(first.planes, self._create_fine_anchor(last, last.planes))

    def _iterate(self, planes: Planes, decoded: Anchor) -> Reconstruction:
        first = self._anchors[0]
        origins = measure_origins(lambda pattern: self._decode(pattern)[-1], first.planes, first.bit_depth)
        for iteration in range(_ITERATION_COUNT):
            # The spatial fill has no texture, so the motion before the last anchor is unknown at first.
            last_anchors = self._decode_last_anchors(planes) if iteration else [decoded]
            expected_planes, validity = self._warp_key_frame(last_anchors)
            valid_origins = replace(
                origins, weights=origins.weights * resize_array(validity, origins.weights.shape)
            )
            results = []
            for index, (expected, lost) in enumerate(zip(expected_planes, self._masks, strict=True)):
                error = expected.astype(np.float32) - last_anchors[-1].planes[index]
                # Chroma prediction removes fine detail, so iterating on that detail only adds noise.
                if index and iteration:
                    error = motion.blur_gaussian(error, _CHROMA_SIGMA)
                results.append(_back_project(error, valid_origins.resize(lost.shape), lost))
            planes = [plane + correction for plane, (correction, _) in zip(planes, results, strict=True)]
        return Reconstruction(self._quantize(planes), coverage=results[0][1])

    def _create_fine_anchor(self, anchor: Anchor, planes: Planes) -> Anchor:
        """Return `anchor` with `planes`, and with motion at the full working size."""
        return replace(
            anchor, planes=planes, interlaced=self._is_combed, flow_to_next=None, uses_full_working_size=True
        )

    def _quantize(self, planes: Planes) -> Planes:
        first = self._anchors[0]
        max_value, dtype = (1 << first.bit_depth) - 1, first.planes[0].dtype
        return [np.rint(plane).clip(0, max_value).astype(dtype) for plane in planes]

    def _fill_spatially(self) -> Planes:
        first = self._anchors[0]
        gray = 1 << first.bit_depth - 1
        return [
            np.full(plane.shape, gray, np.float32) if lost.all() else fill_smoothly(plane, lost)
            for plane, lost in zip(first.planes, self._masks, strict=True)
        ]

    def _decode_last_anchors(self, planes: Planes) -> list[Anchor]:
        return list(map(self._create_fine_anchor, self._anchors[-2:], self._decode(self._quantize(planes))))

    def _warp_key_frame(self, last_anchors: Sequence[Anchor]) -> tuple[Planes, np.ndarray]:
        """Return the expected planes of the last anchor, and where they are valid."""
        key_frame = self._key_frame
        flow, _ = estimate_motion_to_key_frame(
            last_anchors[0] if len(last_anchors) > 1 else None, last_anchors[-1], key_frame, self._next_anchor
        )
        validity = motion.warp_with_zero_border(1 - key_frame.lost_fraction, flow)[..., 0]
        return [warp_plane(plane, flow, key_frame.by_field) for plane in key_frame.planes], validity
