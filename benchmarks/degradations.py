"""Loss patterns and noise for the still image benchmarks."""

import numpy as np

BLOCK_SIZE = 16
PATTERNS = ("isolated", "checkerboard", "random")


def make_loss_pattern(name: str, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = shape[0] // BLOCK_SIZE, shape[1] // BLOCK_SIZE
    row, column = np.indices((rows, columns))
    if name == "isolated":
        blocks = (row % 2 == 1) & (column % 2 == 1) & (row < rows - 1) & (column < columns - 1)
    elif name == "checkerboard":
        blocks = (row + column) % 2 == 1
    else:
        lost_indices = np.random.default_rng(0).choice(row.size, row.size // 4, replace=False)
        blocks = np.isin(row * columns + column, lost_indices)
    return np.kron(blocks, np.ones((BLOCK_SIZE, BLOCK_SIZE), bool))


def add_noise(image: np.ndarray, sigma: float, rate: float, extreme: bool) -> np.ndarray:
    rng = np.random.default_rng(0)
    impulses = 255 * rng.integers(2, size=image.shape) if extreme else rng.integers(256, size=image.shape)
    noisy = np.where(rng.random(image.shape) < rate, impulses, image + rng.normal(0, sigma, image.shape))
    return noisy.round().clip(0, 255).astype(np.uint8)
