"""Tests whether a key frame shows the scene of the damaged anchor before it.

The arguments are downscaled luma. `expected` is the key frame. `neutral` is the anchor as it decodes from a
smooth fill, so its lost regions contain only the residuals that were received after the loss.
"""

import numpy as np

from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.scale import resize_array

_THUMBNAIL_SHAPE = (9, 12)
_VARIANCE_FLOOR = 10
"""A picture with a lower variance has no layout to compare."""
_MIN_ERROR_PER_CONTRAST = 0.3
_MIN_RESIDUAL_SIMILARITY, _MIN_RECEIVED_SIMILARITY = 0.04, 0.1
_CELL_GRID_SHAPE = (5, 5)
_SHAPE_GRID_WIDTH, _SHAPE_SIGMA = 48, 4.0
_MIN_CONCEALMENT_AMPLITUDE, _MAX_REFUTED_GAIN = 4.0, 0.25


def _compute_correlation(first: np.ndarray, second: np.ndarray, floor: np.ndarray | float) -> float:
    covariance = np.cov(first.ravel(), second.ravel()) + floor
    return float(covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]))


def measure_layout_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Correlate thumbnails. Detail is unreliable here: loss corrupts it, and flow can align any detail."""
    return _compute_correlation(
        resize_array(first, _THUMBNAIL_SHAPE), resize_array(second, _THUMBNAIL_SHAPE), _VARIANCE_FLOOR
    )


def _extract_detail(picture: np.ndarray) -> np.ndarray:
    """Return the high-pass detail, saturated so that faint detail counts as much as strong edges."""
    return np.tanh((picture - motion.blur_gaussian(picture.astype(np.float32), 1)) / 2)


def measure_detail_similarity(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray | float = 1
) -> float:
    return _compute_correlation(
        _extract_detail(first) * weights,
        _extract_detail(second) * weights,
        1e-3 * np.eye(2) * np.mean(weights) + 1e-12,
    )


def has_large_error(anchor: np.ndarray, expected: np.ndarray, lost_fraction: np.ndarray) -> bool:
    """Return whether `anchor` differs from `expected` enough for its lost regions to show another scene."""
    error, contrast = (np.abs(expected - values).mean() for values in (anchor.astype(float), expected.mean()))
    return bool(error > _MIN_ERROR_PER_CONTRAST * contrast * lost_fraction.mean())


def is_concealment_refuted(anchor: np.ndarray, neutral: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether the shapes that a temporal concealment added to `anchor` are absent from `expected`."""
    grid_shape = max(_SHAPE_GRID_WIDTH * len(anchor) // anchor.shape[1], 1), _SHAPE_GRID_WIDTH
    added, missing = (
        difference - motion.blur_gaussian(difference, _SHAPE_SIGMA)
        for difference in (
            resize_array(picture - neutral.astype(np.float32), grid_shape) for picture in (anchor, expected)
        )
    )
    energy = np.square(added).mean()
    return bool(
        energy > _MIN_CONCEALMENT_AMPLITUDE**2 and (added * missing).mean() < _MAX_REFUTED_GAIN * energy
    )


def has_matching_detail(neutral: np.ndarray, expected: np.ndarray, lost_fraction: np.ndarray) -> bool:
    """Return whether the residuals in the lost regions, or most of the received regions, match `expected`.

    Logos and bars match across a scene cut, but they have no residuals and cover few cells.
    """
    similarity = measure_detail_similarity(neutral, expected, lost_fraction)
    if similarity * lost_fraction.mean() ** 0.5 > _MIN_RESIDUAL_SIMILARITY:
        return True
    cells = (
        [
            cell
            for row in np.array_split(values, _CELL_GRID_SHAPE[0])
            for cell in np.array_split(row, _CELL_GRID_SHAPE[1], 1)
        ]
        for values in (neutral, expected, lost_fraction)
    )
    similarities = [
        measure_detail_similarity(first, second)
        for first, second, lost in zip(*cells, strict=True)
        if lost.mean() < 0.5
    ]
    return bool(similarities and np.median(similarities) > _MIN_RECEIVED_SIMILARITY)
