"""Splits a picture into tiles, so that memory is bounded and time is proportional to the damage."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from streamconceal.concealment.smooth_fill import fill_smoothly

ALIGNMENT = 8
"""Windows start at multiples of this value, like the codec blocks in the training data."""
PREDICTOR_MAX_DISTANCE = 24
"""Beyond this distance from a received pixel, the predictor is no better than the smooth fill."""

Region = tuple[slice, slice]


class Tile(NamedTuple):
    window: Region
    """The input region."""
    core: Region
    """The output region. Cores do not overlap."""

    @property
    def inner(self) -> Region:
        """The core in window coordinates."""
        rows, columns = (
            slice(core.start - window.start, core.stop - window.start)
            for core, window in zip(self.core, self.window, strict=True)
        )
        return rows, columns


def iter_tiles(mask: np.ndarray, tile_size: int, margin: int) -> Iterator[Tile]:
    """Yield a tile for the bounding box of `mask` in each grid cell of `tile_size` pixels."""
    height, width = mask.shape
    for top, left in product(range(0, height, tile_size), range(0, width, tile_size)):
        cell = np.ascontiguousarray(mask[top : top + tile_size, left : left + tile_size])
        x, y, box_width, box_height = cv2.boundingRect(cell.view(np.uint8))
        if box_width:
            rows, columns = slice(top + y, top + y + box_height), slice(left + x, left + x + box_width)
            yield Tile(
                (_extend_interval(rows, margin, height), _extend_interval(columns, margin, width)),
                (rows, columns),
            )


def iter_batches(shapes: Sequence[tuple[int, ...]], max_pixels: int) -> Iterator[list[int]]:
    """Yield batches of indices into `shapes`, with equal shapes and up to `max_pixels` in total.

    A batch has at least one item. Different shapes are not batched, because padding would change the results.
    """
    indices_by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        indices_by_shape[shape].append(index)
    for shape, indices in indices_by_shape.items():
        batch_size = max(1, max_pixels // math.prod(shape))
        yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))


def _extend_interval(interval: slice, margin: int, limit: int) -> slice:
    return slice(
        max(0, interval.start - margin) // ALIGNMENT * ALIGNMENT,
        min(limit, -(-(interval.stop + margin) // ALIGNMENT) * ALIGNMENT),
    )


def find_boundary_pixels(lost: np.ndarray, max_distance: int) -> np.ndarray:
    """Return the mask of the lost pixels within `max_distance` of a received pixel."""
    kernel = np.ones((2 * max_distance + 1, 2 * max_distance + 1), np.uint8)
    return lost & (cv2.dilate((~lost).astype(np.uint8), kernel) > 0)


def plan_predictor_tiles(lost: np.ndarray) -> tuple[np.ndarray, list[Tile]]:
    """Return the mask of the pixels that the predictor fills, and its tiles.

    The method selector needs both before torch is imported.
    """
    boundary_mask = find_boundary_pixels(lost, PREDICTOR_MAX_DISTANCE)
    return boundary_mask, list(iter_tiles(boundary_mask, tile_size=512, margin=32))


def fill_tiles(
    planes: Sequence[np.ndarray],
    masks: Sequence[np.ndarray],
    predict_batch: Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], np.ndarray],
    batch_pixels: int,
) -> list[np.ndarray]:
    """Fill the pixels of `masks`: by `predict_batch(windows, masks)` near received pixels, else smoothly."""
    boundary_masks, tilings = zip(*map(plan_predictor_tiles, masks), strict=True)
    plane_tiles = [(plane_index, tile) for plane_index, tiles in enumerate(tilings) for tile in tiles]
    filled = [plane.copy() for plane in planes]
    for batch in iter_batches(
        [masks[plane_index][tile.window].shape for plane_index, tile in plane_tiles], batch_pixels
    ):
        batch_tiles = [plane_tiles[index] for index in batch]
        windows, window_masks = (
            [arrays[plane_index][tile.window] for plane_index, tile in batch_tiles]
            for arrays in (planes, masks)
        )
        predictions = predict_batch(windows, window_masks)
        for (plane_index, tile), prediction in zip(batch_tiles, predictions, strict=True):
            np.copyto(
                filled[plane_index][tile.core],
                prediction[tile.inner],
                where=boundary_masks[plane_index][tile.core],
            )
    interior_masks = (
        lost & ~boundary_mask for lost, boundary_mask in zip(masks, boundary_masks, strict=True)
    )
    return [
        fill_smoothly(plane, interior_mask) if interior_mask.any() else plane
        for plane, interior_mask in zip(filled, interior_masks, strict=True)
    ]
