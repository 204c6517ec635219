"""Random loss masks for self-supervised training."""

import cv2
import numpy as np


def generate_training_mask(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a square loss mask of side `size`: usually blocks or slices, sometimes strokes or pixels."""
    pattern_selector = rng.random()
    if pattern_selector < 0.04:
        return rng.random((size, size)) < rng.uniform(0.05, 0.8)
    if pattern_selector < 0.1:
        return _generate_stroke_mask(size, rng)
    block_size = int(rng.choice([8, 16, 32], p=[0.08, 0.86, 0.06]))
    lost = _generate_block_mask(size // block_size + 2, rng).repeat(block_size, 0).repeat(block_size, 1)
    top, left = (
        rng.integers(block_size, size=2) if rng.random() < 0.12 else 8 * rng.integers(block_size // 8, size=2)
    )
    return lost[top : top + size, left : left + size]


def _generate_block_mask(block_count: int, rng: np.random.Generator) -> np.ndarray:
    row, column = np.indices((block_count, block_count)) + rng.integers(2, size=(2, 1, 1))
    pattern_selector = rng.random()
    if pattern_selector < 0.2:
        return (row % 2 == 0) & (column % 2 == 0)
    if pattern_selector < 0.45:
        return (row + column) % 2 == 0
    if pattern_selector < 0.87:
        return rng.random((block_count, block_count)) < rng.uniform(0.2, 0.45)
    start = rng.integers(block_count, block_count * block_count // 2)
    raster_index = np.arange(block_count * block_count).reshape(block_count, block_count)
    run = (raster_index >= start) & (raster_index < start + block_count * rng.choice([1, 2, block_count]))
    return np.rot90(run, rng.choice([0, 0, 1, 2, 3]))


def _generate_stroke_mask(size: int, rng: np.random.Generator) -> np.ndarray:
    mask = np.zeros((size, size), np.uint8)
    for _ in range(rng.integers(2, 7)):
        start, end = rng.integers(size, size=(2, 2)).tolist()
        cv2.line(mask, start, end, 1, int(rng.integers(1, size // 5)))
    return mask > 0
