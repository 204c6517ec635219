"""A full-reference measure of visible error, which labels the examples of the error estimator."""

from collections.abc import Sequence

import cv2
import numpy as np

from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.scale import resize_array, resize_flow

_WINDOW = (5, 5)
_MASKING_FLOOR = 36.0
"""The band-pass energy below which an error is not visible even on a flat background."""
_MAX_MASKED_ERROR = 0.34
_MAX_LEVEL_ERRORS = (32.0, 13.0, 13.0)
"""The largest invisible mean difference of Y, Cb and Cr."""
_MAX_SHIFT_CELLS = 0.75


def _extract_band(luma: np.ndarray) -> np.ndarray:
    values = luma.astype(np.float32)
    return values - cv2.blur(values, _WINDOW)


def _compute_visibility(
    planes: Sequence[np.ndarray], expected_planes: Sequence[np.ndarray], grid_shape: tuple[int, int]
) -> np.ndarray:
    """Return each cell's error as a multiple of the visibility threshold."""
    band, expected_band = _extract_band(planes[0]), _extract_band(expected_planes[0])
    error_energy = cv2.blur(np.square(band - expected_band), _WINDOW)
    masking_energy = cv2.blur(np.square(band) + np.square(expected_band), _WINDOW) + _MASKING_FLOOR
    level_errors = (
        resize_array(cv2.absdiff(plane, expected_plane), grid_shape) / limit
        for plane, expected_plane, limit in zip(planes, expected_planes, _MAX_LEVEL_ERRORS, strict=True)
    )
    return np.max(
        [resize_array(error_energy / masking_energy, grid_shape) / _MAX_MASKED_ERROR, *level_errors], 0
    )


def measure_visibility(
    planes: Sequence[np.ndarray], expected_planes: Sequence[np.ndarray], grid_shape: tuple[int, int]
) -> np.ndarray:
    """Return a value per cell, which exceeds 1 where the 8-bit `planes` are visibly wrong.

    Texture masks an error, and a small, smooth displacement is not an error.
    """
    visibility = _compute_visibility(planes, expected_planes, grid_shape)
    if visibility.max() < 1:
        return visibility
    half_shape = motion.compute_half_shape(planes[0].shape)
    flow = motion.estimate_flow(*(resize_array(luma, half_shape) for luma in (planes[0], expected_planes[0])))
    cell_size = half_shape[0] / grid_shape[0]
    flow = motion.blur_gaussian(flow, cell_size / 6).clip(
        -_MAX_SHIFT_CELLS * cell_size, _MAX_SHIFT_CELLS * cell_size
    )
    aligned_planes = [
        cv2.remap(
            plane, resize_flow(flow, plane.shape), None, motion.RELATIVE_CUBIC, None, cv2.BORDER_REPLICATE
        )
        for plane in expected_planes
    ]
    return np.minimum(visibility, _compute_visibility(planes, aligned_planes, grid_shape))
