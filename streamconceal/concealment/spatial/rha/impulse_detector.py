"""A fast impulse prefilter, which lets the network skip most clean planes and most pixels of noisy planes."""

import cv2
import numpy as np

IMPULSE_THRESHOLD = 16
"""Deviation in 8-bit levels. Seven in eight random-valued impulses exceed it."""
FILTER_SIZE = 7
MIN_MEDIAN_DEVIATION = 4
"""A pixel within this many levels of its neighborhood median is barely distinguishable from an inlier."""
MAX_ISOLATED_RATIO = 0.05
"""The ratio of the isolated to the apparent impulse rate is near 1 for noise, and below this for text."""
MAX_ISOLATED_RATIO_ON_UNIFORM = 0.6
"""The limit on a uniform background, which a photo's texture cannot have. Small fonts have one-pixel dots."""
UNIFORM_RANGE = 2
MIN_EXPECTED_COUNT = 10
_RING = np.array([[0, 1, 1, 1, 0], [1, 0, 0, 0, 1], [0, 1, 1, 1, 0]], np.uint8)
"""The neighbors that must be flat around an isolated impulse, which may be two pixels wide."""


def measure_impulse_rate(plane: np.ndarray, lost: np.ndarray) -> float:
    """Return the fraction of pixels that deviate from their 3x3 median, in the flatter part of `plane`."""
    levels = cv2.convertScaleAbs(plane, alpha=255)
    median = cv2.medianBlur(levels, 3)
    gradient = cv2.morphologyEx(median, cv2.MORPH_GRADIENT, np.ones((FILTER_SIZE, FILTER_SIZE), np.uint8))
    received = ~lost
    flat_mask = received & (gradient <= int(cv2.mean(gradient, received.view(np.uint8))[0]))
    impulses = flat_mask & (cv2.absdiff(levels, median) > IMPULSE_THRESHOLD)
    return int(np.count_nonzero(impulses)) / max(int(np.count_nonzero(flat_mask)), 1)


def is_fine_detail(plane: np.ndarray, lost: np.ndarray) -> bool:
    """Return whether the apparent impulses are strokes and dots of text or line art, and not noise.

    Impulse noise is independent of its surroundings, so it is as frequent among the pixels whose neighbors
    are flat as elsewhere. Strokes and most dots consist of several pixels.
    """
    levels = cv2.convertScaleAbs(plane, alpha=255)
    deviates = (cv2.absdiff(levels, cv2.medianBlur(levels, 3)) > IMPULSE_THRESHOLD) & ~lost
    if not deviates.any():
        return False
    # Borders that were added after the noise are flat and clean, so they must not count.
    left, top, width, height = cv2.boundingRect(deviates.view(np.uint8))
    region = np.s_[top : top + height, left : left + width]
    neighbor_range = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, _RING)[region]
    is_sample = (neighbor_range <= IMPULSE_THRESHOLD) & ~lost[region]
    expected_count = int(np.count_nonzero(is_sample)) * measure_impulse_rate(plane[region], lost[region])
    isolated_count = int(np.count_nonzero(is_sample & deviates[region]))
    if expected_count < MIN_EXPECTED_COUNT:
        return False
    is_uniform = np.mean(neighbor_range[is_sample] <= UNIFORM_RANGE) > 0.5
    max_ratio = MAX_ISOLATED_RATIO_ON_UNIFORM if is_uniform else MAX_ISOLATED_RATIO
    return isolated_count < max_ratio * expected_count


def find_impulse_candidates(plane: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Return the mask of the received pixels that may be impulses."""
    levels = cv2.convertScaleAbs(plane, alpha=255)
    kernel = np.ones((3, 3), np.uint8)
    # In a cluster, or next to a lost region, an impulse can equal its neighborhood median.
    deviation_3x3, deviation_5x5 = (
        cv2.absdiff(levels, cv2.medianBlur(levels, filter_size)) for filter_size in (3, 5)
    )
    high_gradient = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, kernel) > IMPULSE_THRESHOLD
    extreme = high_gradient & ((levels == 0) | (levels == 255))
    adjacent_to_loss = cv2.dilate(lost.view(np.uint8), kernel).view(bool)
    return (
        (cv2.max(deviation_3x3, deviation_5x5) > MIN_MEDIAN_DEVIATION) | extreme | adjacent_to_loss
    ) & ~lost
