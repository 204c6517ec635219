"""Blends candidate pictures in three frequency bands. Only the fine band is computed at full resolution."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from streamconceal.concealment.job import Planes
from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.fusion import BlendWeights
from streamconceal.concealment.temporal.scale import WorkingScale, resize_array, resize_flow

# Smaller weights do not justify the cost of a warp, and would alter intact pixels.
_MIN_WEIGHT = 0.02
_STRIP_PIXELS = 1 << 17
_OPENCV_DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "int16": cv2.CV_16S, "float32": cv2.CV_32F}


class BlendCandidate(NamedTuple):
    planes: Planes
    """Full-size planes, or smaller planes if the candidate has no fine band."""
    flow: np.ndarray | None = None
    brightness_offset: np.ndarray | None = None
    """The offset in 8-bit levels."""


def get_band_sigmas(scale: WorkingScale) -> tuple[float, float]:
    """Return the Gaussian sigmas that separate the bands, in working pixels.

    The first is smaller for a downscaled picture, because downscaling also blurs.
    """
    return 1.0 if scale.factor < 1.5 else 0.6, 3.5


def _upscale_rows(values: np.ndarray, shape: tuple[int, ...], rows: range) -> np.ndarray:
    """Return `rows` of `values` resized to `shape`. With an integer ratio, other rows are not computed."""
    ratio, remainder = divmod(shape[0], len(values))
    if remainder:
        return resize_array(values, shape)[rows.start : rows.stop]
    first, last = max(rows.start // ratio - 1, 0), min(rows.stop // ratio + 2, len(values))
    part = resize_array(values[first:last], ((last - first) * ratio, shape[1]))
    return part[rows.start - first * ratio : rows.stop - first * ratio]


def _warp_to_float(
    source: np.ndarray, flow: np.ndarray, by_field: bool, rows: range, *, bilinear: bool = False
) -> np.ndarray:
    field_count = 1 + by_field
    scale_x, scale_y = motion.compute_flow_scale(source.shape, flow.shape)
    # The map is relative to the output pixel, so it includes the index of the first row.
    flow_x, flow_y = (
        _upscale_rows(component, source.shape, rows)
        for component in (flow[..., 0] * scale_x, (flow[..., 1] * scale_y + rows.start) / field_count)
    )
    result = np.empty((len(rows), source.shape[1]), np.float32)
    for parity in range(field_count):
        field_rows = slice(parity, None, field_count)
        # OpenCV's float32 kernel is the fastest: 1.5 times as fast as uint8, and 4 times as fast as int16.
        cv2.remap(
            source[field_rows].astype(np.float32),
            flow_x[field_rows],
            flow_y[field_rows],
            motion.RELATIVE_LINEAR if bilinear else motion.RELATIVE_CUBIC,
            result[field_rows],
            cv2.BORDER_REPLICATE,
        )
    return result


def warp_plane(source: np.ndarray, flow: np.ndarray, by_field: bool, *, bilinear: bool = False) -> np.ndarray:
    """Return `source` warped by a `flow` of any size. `bilinear` is twice as fast as bicubic, but blurs."""
    warped = _warp_to_float(source, flow, by_field, range(len(source)), bilinear=bilinear)
    return cv2.add(warped, 0, dtype=_OPENCV_DEPTHS[source.dtype.name])


def _accumulate_weighted_rows(
    total: np.ndarray, values: np.ndarray, weight: np.ndarray, shape: tuple[int, ...], rows: range
) -> None:
    """Add `values` times `weight` to `total`. Both have `rows` of `shape`, to which `weight` is upscaled.

    Strips stay in the CPU cache, and most candidates have no weight in most of them.
    """
    ratio, remainder = divmod(shape[0], len(weight))
    strip_height = len(rows) if remainder else max(_STRIP_PIXELS // shape[1], 1)
    for start in range(0, len(rows), strip_height):
        strip = slice(start, start + strip_height)
        strip_rows = rows[strip]
        if remainder or weight[max(strip_rows.start // ratio - 1, 0) : strip_rows.stop // ratio + 2].any():
            cv2.accumulateProduct(
                values[strip].astype(np.float32, copy=False),
                _upscale_rows(weight, shape, strip_rows),
                total[strip],
            )


def _remove_negligible_weights(weights: np.ndarray) -> np.ndarray:
    retained = np.maximum(np.ascontiguousarray(weights.transpose(2, 0, 1)) - _MIN_WEIGHT, 0)
    return retained / retained.sum(0)


class Blender:
    def __init__(
        self, candidates: Sequence[BlendCandidate | None], weights: BlendWeights, scale: WorkingScale
    ) -> None:
        bands = [_remove_negligible_weights(band) for band in (weights.fine, weights.middle, weights.coarse)]
        self._weighted_candidates = [
            (candidate, band_weights)
            for candidate, *band_weights in zip(candidates, *bands, strict=True)
            if candidate is not None and any(band.any() for band in band_weights)
        ]
        self._gains, self._scale = cv2.split(weights.gains), scale

    def blend_rows(self, template: Planes, plane_index: int, rows: range) -> np.ndarray:
        """Return `rows` of the blended plane `plane_index`. `rows` must start at an even row."""
        plane, scale = template[plane_index], self._scale
        subsampling = scale.full_shape[1] / plane.shape[1]
        size = tuple(
            min(round(working_side / subsampling), side)
            for working_side, side in zip(scale.working_shape, plane.shape, strict=True)
        )
        # Equal-sized planes may be RGB, for which an offset measured on the first plane is not valid.
        is_luma = plane_index == 0 and (len(template) == 1 or template[1].shape != plane.shape)
        fine_gain, middle_gain = (resize_array(gain, size) for gain in self._gains)
        fine, middle, coarse = accumulators = np.zeros((3, *size), np.float32)
        total = np.zeros((len(rows), plane.shape[1]), np.float32)
        for candidate, band_weights in self._weighted_candidates:
            source = candidate.planes[plane_index]
            downscaled = resize_array(source, size).astype(np.float32)
            if candidate.flow is not None:
                downscaled = motion.warp(downscaled, resize_flow(candidate.flow, size))
            resized_weights = [resize_array(band, size) for band in band_weights]
            for accumulator, band_weight in zip(accumulators, resized_weights, strict=True):
                cv2.accumulateProduct(downscaled, band_weight, accumulator)
            if is_luma and candidate.brightness_offset is not None:
                offset = resize_array(candidate.brightness_offset * band_weights[2], size)
                coarse += offset * 2.0 ** (scale.bit_depth - 8)
            if band_weights[0].any():
                full_size_rows = (
                    source[rows.start : rows.stop]
                    if candidate.flow is None
                    else _warp_to_float(source, candidate.flow, scale.by_field, rows)
                )
                _accumulate_weighted_rows(
                    total, full_size_rows, resized_weights[0] * fine_gain, plane.shape, rows
                )
        fine_sigma, coarse_sigma = (sigma / subsampling for sigma in get_band_sigmas(scale))
        low_bands = motion.blur_gaussian(coarse, coarse_sigma) - fine_gain * motion.blur_gaussian(
            fine, fine_sigma
        )
        low_bands += middle_gain * (
            motion.blur_gaussian(middle, fine_sigma) - motion.blur_gaussian(middle, coarse_sigma)
        )
        blended = cv2.add(
            total, _upscale_rows(low_bands, plane.shape, rows), dtype=_OPENCV_DEPTHS[plane.dtype.name]
        )
        return blended if scale.bit_depth in (8, 16) else np.minimum(blended, (1 << scale.bit_depth) - 1)
