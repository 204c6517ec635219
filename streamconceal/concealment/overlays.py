"""Keeps captions and logos: sharp, static graphics near the top or the bottom of the picture."""

import cv2
import numpy as np

from streamconceal.concealment.job import ConcealmentJob, Planes
from streamconceal.concealment.temporal.scale import WorkingScale, resize_array

_WINDOW = (5, 5)
_MIN_GRAPHIC_GRADIENT, _MIN_SCENE_GRADIENT = 12, 2
"""Mean differences between adjacent working pixels, on both axes: motion along an edge is invisible."""
_NOISE_LEVEL, _MAX_CHANGE_PER_GRADIENT = 1.0, 0.1
_TOP_FRACTION, _BOTTOM_FRACTION = 0.2, 0.3
_MIN_MOVING_FRACTION = 0.5
_SEED_KERNEL, _GROWTH_KERNEL = np.ones((3, 7), np.uint8), np.ones((11, 21), np.uint8)


def _find_overlay_mask(job: ConcealmentJob, lumas: list[np.ndarray]) -> np.ndarray | None:
    """Return the graphics that `lumas` share, at the working size, or None if there are none."""
    scale = WorkingScale.from_shape(job.lost.shape, job.bit_depth)
    nearest = scale.downscale_luma(lumas[0])
    gradient = cv2.min(
        *(cv2.blur(cv2.absdiff(nearest, np.roll(nearest, 1, axis)), _WINDOW) for axis in (0, 1))
    )
    is_graphic = gradient >= _MIN_GRAPHIC_GRADIENT
    is_graphic[round(_TOP_FRACTION * len(nearest)) : -round(_BOTTOM_FRACTION * len(nearest))] = False
    if not _find_seeds(is_graphic).any():
        return None

    def measure_change(luma: np.ndarray) -> np.ndarray:
        return cv2.blur(cv2.absdiff(nearest, scale.downscale_luma(luma)), _WINDOW)

    changes = [measure_change(luma) for luma in lumas[1:]] or [np.zeros_like(nearest)]
    tolerance = cv2.convertScaleAbs(gradient, alpha=_MAX_CHANGE_PER_GRADIENT, beta=_NOISE_LEVEL)
    # One matching reference suffices, because another may be damaged.
    is_static = np.min(changes, 0) <= tolerance
    seeds = _find_seeds(is_graphic & is_static)
    if not seeds.any():
        return None
    # A static scene resembles graphics, so it needs a received graphic that has remained in position.
    if np.mean((np.max(changes, 0) > gradient)[gradient >= _MIN_SCENE_GRADIENT]) < _MIN_MOVING_FRACTION:
        is_received = scale.downscale_mask(job.lost) == 0
        # The picture may be a key frame, whose coding noise is independent.
        if not (seeds & is_received & (measure_change(job.planes[0]) / 2 <= tolerance)).any():
            return None
    return cv2.dilate(seeds, _GROWTH_KERNEL) & is_static


def _find_seeds(is_graphic: np.ndarray) -> np.ndarray:
    return cv2.erode(is_graphic.view(np.uint8), _SEED_KERNEL, borderValue=(0,))


def restore_overlays(job: ConcealmentJob, planes: Planes) -> Planes:
    """Return `planes`, the result of `job`, with the overlays of the references in the lost region."""
    pictures = [
        reference.image for reference in sorted(job.references, key=lambda reference: abs(reference.time))
    ]
    if not pictures or (mask := _find_overlay_mask(job, [picture[0] for picture in pictures])) is None:
        return planes
    return [
        cv2.copyTo(source, resize_array(mask, plane.shape) & job.get_plane_mask(index), plane.copy())
        for index, (plane, source) in enumerate(zip(planes, pictures[0], strict=True))
    ]
