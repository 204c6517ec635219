"""Finds the lost blocks of a decoded picture."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from streamconceal.bitstream.geometry import BLOCK_SIZE, Geometry
from streamconceal.bitstream.model import CodedPicture
from streamconceal.decode import sentinels

CorruptionLocator = Callable[[range, bool], int]
"""Maps a slice's decoded block range, and whether decoding then failed, to the first corrupt block."""


def find_unwritten_blocks(picture: CodedPicture[Any], luma: np.ndarray) -> np.ndarray:
    parity, masks = picture.header.parity, sentinels.find_sentinels(luma)
    # A block of a field picture covers two block rows of the frame.
    return masks[0] | masks[1] if parity is None else masks[parity, ::2]


def find_first_lost_indices(
    picture: CodedPicture[Any], uncertain_blocks: np.ndarray | None
) -> list[int | None]:
    """Return the coding order index of each slice's first uncertain block, or None if it has none."""
    uncertain_indices = (
        [] if uncertain_blocks is None else np.unique(picture.header.coding_order[uncertain_blocks]).tolist()
    )
    candidates = (
        uncertain_indices[bisect_left(uncertain_indices, coded_slice.first_block) :][:1]
        for coded_slice in picture.slices
    )
    return [
        candidate[0] if candidate and candidate[0] < end else None
        for candidate, end in zip(candidates, picture.slice_ends, strict=True)
    ]


def find_lost_blocks(
    picture: CodedPicture[Any],
    luma: np.ndarray,
    uncertain_blocks: np.ndarray | None,
    locate_corruption: CorruptionLocator,
    *,
    has_suspected_gap: bool,
) -> np.ndarray:
    """Return a mask of the blocks from each slice's first invalid block to the start of the next slice.

    `uncertain_blocks` depend on bits after a truncation. `has_suspected_gap` means that the picture may have
    a gap at an unknown position.
    """
    coding_order = picture.header.coding_order
    if picture.is_placeholder:
        return np.ones(coding_order.shape, bool)
    lost = find_unwritten_blocks(picture, luma)
    corrupt_starts = {
        coded_slice.first_block
        for coded_slice in picture.slices
        if coded_slice.is_incomplete or coded_slice.is_corrupt
    }
    if not (has_suspected_gap or uncertain_blocks is not None or corrupt_starts or lost.any()):
        return lost
    invalid_indices = np.unique(
        coding_order[lost if uncertain_blocks is None else lost | uncertain_blocks]
    ).tolist()
    slices_by_start = {coded_slice.first_block: coded_slice for coded_slice in picture.slices}
    bounds = [*sorted(slices_by_start), picture.header.block_count]
    lost_in_coding_order = np.zeros(bounds[-1], bool)
    lost_in_coding_order[: bounds[0]] = True
    for start, end in pairwise(bounds):
        index = bisect_left(invalid_indices, start)
        first_lost_index = min(invalid_indices[index], end) if index < len(invalid_indices) else end
        has_decode_error = first_lost_index < end or start in corrupt_starts
        if not slices_by_start[start].is_truncated and (
            has_decode_error or (has_suspected_gap and end == bounds[-1])
        ):
            first_lost_index = locate_corruption(range(start, first_lost_index), has_decode_error)
        lost_in_coding_order[first_lost_index:end] = True
    return lost_in_coding_order[coding_order]


class LossMap:
    """The lost blocks of a frame. Each field has its own mask, because fields can be lost independently."""

    def __init__(self, geometry: Geometry, *, is_completely_lost: bool = False) -> None:
        self._geometry = geometry
        self.blocks = np.full((2, geometry.row_count, geometry.column_count), is_completely_lost)
        """The mask, indexed by field parity, block row and block column of the coded picture."""

    def add(self, blocks: np.ndarray, parity: int | None) -> None:
        if parity is None:
            self.blocks |= blocks
        else:
            self.blocks[parity] |= blocks.repeat(2, axis=0)

    @property
    def lost_fraction(self) -> float:
        return float(self.blocks.mean())

    def to_pixel_mask(self) -> np.ndarray:
        """Return a mask that is True for each lost luma pixel of the coded picture."""
        geometry = self._geometry
        by_field = self.blocks.repeat(BLOCK_SIZE, axis=2).transpose(1, 0, 2)
        rows = np.broadcast_to(by_field[:, None], (geometry.row_count, BLOCK_SIZE // 2, *by_field.shape[1:]))
        return rows.reshape(geometry.row_count * BLOCK_SIZE, -1)[: geometry.height, : geometry.width]
