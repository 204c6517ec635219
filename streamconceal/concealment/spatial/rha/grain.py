"""Estimation and removal of dense noise (grain), which the sparse component cannot represent."""

import cv2
import numpy as np

from streamconceal.concealment.matmul import compute_matmul

MIN_NOISE_SIGMA = 4 / 255
"""Weaker grain is treated as picture content."""
MAX_SPECTRAL_RATIO = 1.6
"""Limit on the ratio of low-band to high-band power. White noise is near 1, and texture exceeds the limit."""
MAX_EQUAL_FRACTION = 0.5
"""Limit on the fraction of adjacent pixels within one level. Text has a white spectrum, but exceeds it."""
FILTER_SIZE, BLOCK_SIZE, MIN_BLOCK_COUNT = 7, 8, 8

_DCT = cv2.dct(np.eye(BLOCK_SIZE, dtype=np.float32), flags=cv2.DCT_ROWS)
_FREQUENCY = np.add.outer(np.arange(BLOCK_SIZE), np.arange(BLOCK_SIZE)).ravel()
_BANDS = [np.kron(_DCT, _DCT)[:, band] for band in ((_FREQUENCY > 1) & (_FREQUENCY < 7), _FREQUENCY > 8)]
"""Matrices that map the pixels of a block to its low-band and high-band DCT coefficients."""


def estimate_noise_variance(plane: np.ndarray, lost: np.ndarray) -> float:
    """Return the white noise variance in the flattest blocks, or 0 if they contain texture or negligible
    noise.
    """
    blocks = (
        _split_into_blocks(plane)[~_split_into_blocks(lost).any(1)]
        if lost.any()
        else _split_into_blocks(plane)
    )
    low_band_power = _compute_band_power(blocks, _BANDS[0])
    # Borders and clipped highlights are noise-free even in a noisy picture.
    valid_indices = np.flatnonzero(low_band_power > 1e-7)
    if len(valid_indices) < MIN_BLOCK_COUNT:
        return 0
    flattest = valid_indices[
        np.argsort(low_band_power[valid_indices])[: max(MIN_BLOCK_COUNT, len(valid_indices) // 25)]
    ]
    noise_variance = float(_compute_band_power(blocks[flattest], _BANDS[1]).mean())
    is_white = low_band_power[flattest].mean() < MAX_SPECTRAL_RATIO * noise_variance
    is_dense = np.mean(np.abs(np.diff(blocks[flattest])) < 1.5 / 255) < MAX_EQUAL_FRACTION
    return noise_variance if noise_variance > MIN_NOISE_SIGMA**2 and is_white and is_dense else 0


def _compute_band_power(blocks: np.ndarray, band: np.ndarray) -> np.ndarray:
    coefficients = compute_matmul(blocks, band)
    return np.einsum("ij,ij->i", coefficients, coefficients) / band.shape[1]


def _split_into_blocks(plane: np.ndarray) -> np.ndarray:
    rows, columns = (side // BLOCK_SIZE for side in plane.shape)
    cropped = plane[: rows * BLOCK_SIZE, : columns * BLOCK_SIZE]
    return (
        cropped.reshape(rows, BLOCK_SIZE, columns, BLOCK_SIZE)
        .swapaxes(1, 2)
        .reshape(-1, BLOCK_SIZE * BLOCK_SIZE)
    )


def remove_grain(
    plane: np.ndarray, prediction: np.ndarray, lost: np.ndarray, noise_variance: float
) -> np.ndarray:
    """Apply a Wiener filter: blend `plane` toward `prediction` by the noise fraction of their difference."""
    weight = cv2.blur((~lost).astype(np.float32), (FILTER_SIZE, FILTER_SIZE))
    power = cv2.blur((plane - prediction) ** 2 * ~lost, (FILTER_SIZE, FILTER_SIZE)) / np.maximum(weight, 1e-3)
    return plane + noise_variance / np.maximum(power, noise_variance) * (prediction - plane)
