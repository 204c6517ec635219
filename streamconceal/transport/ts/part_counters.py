"""Make the continuity counters of joined segments continuous, without hiding the losses in them."""

import os
from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.packetizer import NULL_PID
from streamconceal.transport.ts.packets import PacketBatch, iter_batches, read_pids


class PartBoundary(NamedTuple):
    offset: int
    interrupted_pid: int | None
    """The video PID, if its timestamps show that pictures are missing at the boundary."""


class _PidCounter:
    def __init__(self, initial_counter: int, part_index: int) -> None:
        self._initial_counter, self._part_index = initial_counter, part_index
        self._last_counter = self._shift = 0

    def compute_shift(self, packets: np.ndarray, part_index: int, *, is_interrupted: bool) -> int:
        """Return the value to add to the counters of `packets`, which are the next ones of the PID."""
        first_counter = int(packets[0, 3]) & 0x0F
        if part_index != self._part_index:
            self._part_index = part_index
            # Some segmenters restart the counters in each segment.
            if packets[0, 1] & 0x40 and first_counter in (0, self._initial_counter):
                self._shift = self._last_counter + 1 - first_counter
            if is_interrupted and (first_counter + self._shift - self._last_counter) & 0x0F == 1:
                self._shift += 1
        self._last_counter = (int(packets[-1, 3]) + self._shift) & 0x0F
        return self._shift & 0x0F


def _compute_shifts(
    packets: np.ndarray,
    counters: dict[int, _PidCounter],
    part_index: int,
    interrupted_pids: Mapping[int, int | None],
) -> np.ndarray:
    pids, shifts = read_pids(packets), np.zeros(len(packets), np.uint8)
    is_counted = (packets[:, 3] & 0x10 != 0) & (packets[:, 1] < 0x80) & (pids != NULL_PID)
    for pid in np.unique(pids[is_counted]).tolist():
        ends = packets[np.flatnonzero(is_counted & (pids == pid))[[0, -1]]]
        counter = counters.setdefault(pid, _PidCounter(int(ends[0, 3]) & 0x0F, part_index))
        shifts[pids == pid] = counter.compute_shift(
            ends, part_index, is_interrupted=interrupted_pids.get(part_index) == pid
        )
    return shifts


def _add_to_counters(file: BinaryIO, batch: PacketBatch, shifts: np.ndarray) -> None:
    start, positions = int(batch.offsets[0]), batch.offsets - batch.offsets[0] + 3
    data = np.frombuffer(bytearray(os.pread(file.fileno(), int(positions[-1]) + 1, start)), np.uint8)
    data[positions] = data[positions] & 0xF0 | (data[positions] + shifts) & 0x0F
    os.pwrite(file.fileno(), data.data, start)


def renumber_counters(file: BinaryIO, stride: int, boundaries: Sequence[PartBoundary]) -> None:
    """Modify `file` in place. `boundaries` has the start of each part but the first."""
    counters: dict[int, _PidCounter] = {}
    offsets = np.array([boundary.offset for boundary in boundaries], np.int64)
    interrupted_pids = {index: boundary.interrupted_pid for index, boundary in enumerate(boundaries, 1)}
    for batch in iter_batches(RandomAccessInput(file, DeclaredLosses()).iter_chunks(), stride):
        part_indices = np.searchsorted(offsets, batch.offsets, "right")
        shifts = np.concatenate(
            [
                _compute_shifts(batch.packets[part_indices == index], counters, index, interrupted_pids)
                for index in np.unique(part_indices).tolist()
            ]
        )
        if shifts.any():
            _add_to_counters(file, batch, shifts)
