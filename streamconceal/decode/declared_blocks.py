"""Matches the macroblocks that a `--loss-map` file declares lost to coded frames."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from streamconceal.bitstream.model import CodedFrame
from streamconceal.errors import InputError
from streamconceal.transport.declared_loss import BlockRun, DeclaredLosses
from streamconceal.transport.model import PTS_PERIOD


class DeclaredBlocks:
    """Declared macroblocks by frame. The first pass must read the entire stream; later ones need not."""

    def __init__(self, declared_losses: DeclaredLosses) -> None:
        self._runs_by_pts = dict(declared_losses.by_pts)
        self._runs_by_picture_index = dict(declared_losses.by_picture)
        self._runs_by_offset: dict[int, list[BlockRun]] = {}
        self._picture_count = 0

    def __bool__(self) -> bool:
        return bool(self._runs_by_pts or self._runs_by_picture_index or self._runs_by_offset)

    def match_frame(self, coded_frame: CodedFrame[Any]) -> np.ndarray | None:
        if not self or all(picture.is_placeholder for picture in coded_frame.pictures):
            return None
        offset, geometry = coded_frame.pictures[0].offset, coded_frame.header.geometry
        runs = self._runs_by_picture_index.pop(self._picture_count, [])
        runs += self._runs_by_pts.pop(-1 if coded_frame.pts is None else coded_frame.pts % PTS_PERIOD, [])
        self._picture_count += 1
        if runs:
            self._runs_by_offset[offset] = runs
        if offset not in self._runs_by_offset:
            return None
        blocks = np.zeros(geometry.row_count * geometry.column_count, bool)
        for first_block, block_count in self._runs_by_offset[offset]:
            if first_block + block_count > len(blocks):
                raise InputError(
                    f"the loss map lists macroblock {first_block + block_count - 1};"
                    f" a picture has {len(blocks)} (0 to {len(blocks) - 1})"
                )
            blocks[first_block : first_block + block_count] = True
        return blocks.reshape(geometry.row_count, geometry.column_count)

    def select_offsets(self, offsets: Iterable[int]) -> "DeclaredBlocks":
        """Return the subset for the pictures at byte `offsets`. The first pass must be complete."""
        subset = DeclaredBlocks(DeclaredLosses())
        subset._runs_by_offset = {
            offset: self._runs_by_offset[offset] for offset in offsets if offset in self._runs_by_offset
        }
        return subset

    def check_all_matched(self) -> None:
        if unmatched_count := len(self._runs_by_pts) + len(self._runs_by_picture_index):
            raise InputError(
                f"the loss map lists macroblocks of {unmatched_count} picture(s) that are not in the video"
            )
