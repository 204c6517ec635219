"""Removes references lit by a flash, whose brightness would propagate until the next key frame."""

from collections.abc import Sequence

import cv2
import numpy as np

from streamconceal.concealment.job import ConcealmentJob, Reference

_MIN_BRIGHTNESS_STEP = 2.0
_MIN_CORRELATION = 0.6
_THUMBNAIL_SIZE = (32, 24)


def _downscale_luma(luma: np.ndarray) -> np.ndarray:
    return luma[::8, ::8]


def _is_same_scene(first: Reference, second: Reference) -> bool:
    thumbnails = [
        cv2.resize(
            _downscale_luma(reference.image[0]).astype(np.float32),
            _THUMBNAIL_SIZE,
            interpolation=cv2.INTER_AREA,
        )
        for reference in (first, second)
    ]
    return bool(
        cv2.matchTemplate(thumbnails[0], thumbnails[1], cv2.TM_CCOEFF_NORMED)[0, 0] > _MIN_CORRELATION
    )


def remove_flash_references(job: ConcealmentJob) -> Sequence[Reference]:
    ordered = sorted(job.references, key=lambda reference: reference.time)
    if len(ordered) < 3:
        return ordered
    known = ~_downscale_luma(job.lost)
    has_received_pixels = known.mean() > 0.03

    def measure_brightness(luma: np.ndarray) -> float:
        return float(
            _downscale_luma(luma)[known].mean() if has_received_pixels else _downscale_luma(luma).mean()
        ) / 2 ** (job.bit_depth - 8)

    levels = np.array([measure_brightness(reference.image[0]) for reference in ordered])
    median_index = int(np.argsort(levels)[(len(levels) - 1) // 2])
    # A fade changes the brightness in every frame, so it raises the threshold.
    threshold = (
        levels[median_index]
        + _MIN_BRIGHTNESS_STEP
        + len(levels) / 2 * np.quantile(np.abs(np.diff(levels)), 0.4)
    )
    bright = levels > threshold
    if has_received_pixels:
        # The current picture may be part of the flash, or show that the brightness change is permanent.
        current_level = measure_brightness(job.planes[0])
        bright &= np.abs(levels - current_level) > abs(levels[median_index] - current_level)
    if len(ordered) >= 5 and bright[-3:].all():
        return ordered
    return [
        reference
        for reference, is_bright in zip(ordered, bright, strict=True)
        if not (is_bright and _is_same_scene(reference, ordered[median_index]))
    ]
