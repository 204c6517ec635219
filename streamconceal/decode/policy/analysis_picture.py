"""A downscaled luma picture, and its measurements on the cell grid of the error estimate.

Each measurement is a float32 array of (rows, columns, channels).
"""

from functools import cached_property
from typing import Self

import cv2
import numpy as np

from streamconceal.concealment.temporal.scale import resize_array
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.frame import crop_plane

_ROW_COUNT = 12
_MIN_COLUMN_COUNT, _MAX_COLUMN_COUNT = 6, 28
_MIN_CELL_SIZE, MAX_CELL_SIZE = 4, 12
_MAX_FINE_PIXELS = 260_000
_FILTER_SIZE = (3, 3)


def compute_grid_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the (rows, columns) of the approximately square cells of a picture of `shape`."""
    column_count = round(_ROW_COUNT * shape[1] / shape[0])
    return _ROW_COUNT, min(max(column_count, _MIN_COLUMN_COUNT), _MAX_COLUMN_COUNT)


def resize_channels(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize `values` to `shape`, as a float32 array that always has a channel axis."""
    return resize_array(values.astype(np.float32, copy=False), shape).reshape(*shape[:2], -1)


def stack_channels(shape: tuple[int, ...], *channels: np.ndarray | float) -> np.ndarray:
    """Concatenate measurements. A scalar becomes a constant channel."""
    arrays = [
        channel if isinstance(channel, np.ndarray) else np.full((*shape, 1), channel, np.float32)
        for channel in channels
    ]
    return np.concatenate(arrays, 2)


def measure_lost_fraction(frame: DecodedFrame, shape: tuple[int, ...]) -> np.ndarray:
    if frame.loss_map is None:
        return np.zeros((*shape, 1), np.float32)
    geometry, blocks = frame.header.geometry, frame.loss_map.blocks.mean(0)
    visible_fraction = 1 - geometry.crop[3] / geometry.height
    return resize_channels(blocks[: int(np.ceil(visible_fraction * len(blocks)))], shape)


def _extract_detail(luma: np.ndarray) -> np.ndarray:
    return cv2.subtract(luma, cv2.blur(luma, _FILTER_SIZE), dtype=cv2.CV_32F)


class AnalysisPicture:
    def __init__(self, luma: np.ndarray, bit_depth: int) -> None:
        self.grid_shape = rows, columns = compute_grid_shape(luma.shape)
        # Halving is many times faster than any other downscaling.
        while luma.size > _MAX_FINE_PIXELS and min(luma.shape) > 1:
            row_count, column_count = luma.shape[0] // 2, luma.shape[1] // 2
            luma = resize_array(luma[: 2 * row_count, : 2 * column_count], (row_count, column_count))
        if bit_depth > 8:
            luma = cv2.convertScaleAbs(luma, alpha=2.0 ** (8 - bit_depth))
        self.cell_size = min(max(len(luma) // (2 * rows), _MIN_CELL_SIZE), MAX_CELL_SIZE)
        """The side of a cell in `self.luma`."""
        self._fine_luma = cv2.resize(luma, (2 * self.cell_size * columns, 2 * self.cell_size * rows))
        self.luma = resize_array(self._fine_luma, (self.cell_size * rows, self.cell_size * columns))

    @classmethod
    def from_frame(cls, frame: DecodedFrame) -> Self:
        frame.finish_correction()
        return cls(crop_plane(frame.buffer.planes[0], frame.header.geometry), frame.bit_depth)

    def compute_cell_means(self, *maps: np.ndarray) -> np.ndarray:
        return np.concatenate([resize_channels(values, self.grid_shape) for values in maps], 2)

    @cached_property
    def _detail(self) -> np.ndarray:
        return _extract_detail(self.luma)

    @cached_property
    def texture(self) -> np.ndarray:
        """The mean magnitudes of the fine and the coarse detail."""
        fine_detail = cv2.absdiff(self._fine_luma, cv2.blur(self._fine_luma, _FILTER_SIZE))
        return self.compute_cell_means(resize_array(fine_detail, self.luma.shape), np.abs(self._detail))

    def compare_luma(self, other_luma: np.ndarray) -> np.ndarray:
        """Return the mean absolute differences of the pixels and of their detail."""
        return self.compute_cell_means(
            cv2.absdiff(self.luma, other_luma), cv2.absdiff(self._detail, _extract_detail(other_luma))
        )
