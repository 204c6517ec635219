"""Writes a sentinel into each block of a new buffer. A block that retains it was not decoded."""

from functools import lru_cache

import cv2
import numpy as np

from streamconceal.bitstream.geometry import BLOCK_SIZE

# This row and the next cover both fields, outside the three pixels that deblocking of an adjacent block can
# modify.
_SENTINEL_ROW = 6
_SENTINEL = np.array([231, 24, 189, 66, 21, 212, 107, 238], np.uint8)
# HEVC can apply SAO to a block that was not decoded.
_TOLERANCE = 7
_ALL_TRUE = int.from_bytes(bytes([1] * len(_SENTINEL)))


def _get_sentinel_view(luma: np.ndarray) -> np.ndarray:
    """Return a view of the sentinels as 64-bit words, indexed by field parity, block row and column."""
    rows = luma[_SENTINEL_ROW + 1 :: BLOCK_SIZE]
    return np.lib.stride_tricks.as_strided(
        luma[_SENTINEL_ROW:],
        (2, len(rows), -(-luma.shape[1] // BLOCK_SIZE), len(_SENTINEL)),
        (luma.strides[0], rows.strides[0], BLOCK_SIZE * luma.itemsize, luma.itemsize),
    ).view(np.uint64)


@lru_cache(maxsize=8)
def _tile_sentinel(sample_size: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return the expected content of a sentinel view of `shape`, for samples of `sample_size` bytes."""
    # Scale the sentinel to 10 bits for 16-bit sample types.
    sentinel = _SENTINEL if sample_size == 1 else _SENTINEL.astype(np.uint16) << 2
    return np.ascontiguousarray(np.broadcast_to(sentinel.view(np.uint64), shape))


def write_sentinels(luma: np.ndarray) -> None:
    view = _get_sentinel_view(luma)
    view[:] = _tile_sentinel(luma.itemsize, view.shape)


def find_sentinels(luma: np.ndarray) -> np.ndarray:
    """Return for each field parity a mask of the frame's blocks that still contain the sentinel."""
    view = _get_sentinel_view(luma)
    samples, expected = (
        words.reshape(2, -1).view(luma.dtype)
        for words in (view.copy(), _tile_sentinel(luma.itemsize, view.shape))
    )
    is_close = cv2.absdiff(samples, expected) <= _TOLERANCE * luma.itemsize**2
    return (is_close.view(np.uint64) == _ALL_TRUE).reshape(view.shape[:3])
