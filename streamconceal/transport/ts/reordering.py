"""Detect TS packets that the network reordered or duplicated, and restore the transmission order.

Continuity counter gaps split the packets of a PID into runs. Runs are reordered only if that closes every gap
between them, or if their DTS values require it. A PID keeps its packet positions in the multiplex, so other
PIDs are not affected.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE, Loss, LossCause
from streamconceal.transport.random_access import (
    NULL_PACKET_SOURCE,
    PacketRemapping,
    RandomAccessInput,
    apply_remapping,
)
from streamconceal.transport.timestamps import compute_pts_delta
from streamconceal.transport.ts.continuity import ContinuityChecker, has_discontinuity_indicator
from streamconceal.transport.ts.demuxer import drop_declared_packets
from streamconceal.transport.ts.packetizer import NULL_PID
from streamconceal.transport.ts.packets import (
    PACKETS_PER_DATAGRAM,
    PacketBatch,
    PacketFramer,
    read_payload_offsets,
    read_pids,
)
from streamconceal.transport.ts.pes import NO_TIMESTAMP, read_dts_values

_MAX_DISPLACEMENT = 16 * PACKETS_PER_DATAGRAM
"""The maximum displacement of a packet, in packets of the multiplex."""
_MAX_OVERTAKEN_RUNS = 8
_MAX_DUPLICATE_PACKETS = 4 * PACKETS_PER_DATAGRAM
_CONTEXT_PACKETS = 2048
"""The number of packets read on each side of a gap. Packets of a low-rate PID are far apart."""


@dataclass(eq=False)
class _PacketRun:
    indices: np.ndarray
    previous_counter: int
    """The expected continuity counter of the packet before the run."""
    last_counter: int
    dts_values: list[int]

    @property
    def is_short(self) -> bool:
        return bool(self.indices[-1] - self.indices[0] < _MAX_DISPLACEMENT)


def _is_continuous(previous_run: _PacketRun, next_run: _PacketRun) -> bool:
    return previous_run.last_counter == next_run.previous_counter


def _is_earlier(dts: int, other_dts: int) -> bool:
    """Return whether `dts` precedes `other_dts` by at most 1 s. A larger step is a discontinuity."""
    return 0 < compute_pts_delta(other_dts, dts) <= TICKS_PER_SECOND


def _count_dts_inversions(runs: Iterable[_PacketRun]) -> int:
    return sum(
        _is_earlier(dts, previous_dts)
        for previous_dts, dts in pairwise(dts for run in runs for dts in run.dts_values)
    )


def _sort_by_counter(runs: list[_PacketRun]) -> list[_PacketRun] | None:
    """Return the order of `runs` that closes every gap, or None. The first and last runs are fixed."""
    ordered_runs, pending_runs = runs[:1], runs[1:-1]
    while pending_runs:
        candidates = (
            run
            for run in pending_runs[:_MAX_OVERTAKEN_RUNS]
            if run.indices[0] - pending_runs[0].indices[0] <= _MAX_DISPLACEMENT
        )
        next_run = next((run for run in candidates if _is_continuous(ordered_runs[-1], run)), None)
        if next_run is None:
            return None
        ordered_runs.append(next_run)
        pending_runs.remove(next_run)
    ordered_runs.append(runs[-1])
    if not _is_continuous(*ordered_runs[-2:]):
        return None
    return ordered_runs if _count_dts_inversions(ordered_runs) <= _count_dts_inversions(runs) else None


def _sort_by_dts(runs: list[_PacketRun]) -> list[_PacketRun]:
    """Reorder `runs` that include real losses. A move must close a gap and improve the DTS order."""
    ordered_runs = runs[:1]
    for run in runs[1:]:
        best_score, insert_index = (0, 2), len(ordered_runs)
        stop_index = max(len(ordered_runs) - _MAX_OVERTAKEN_RUNS, 0)
        for index in range(len(ordered_runs) - 1, stop_index, -1) if run.is_short else ():
            previous_run, *overtaken_runs = ordered_runs[index - 1 :]
            closed_gap_count = (
                _is_continuous(previous_run, run)
                + _is_continuous(run, overtaken_runs[0])
                - _is_continuous(previous_run, overtaken_runs[0])
            )
            if closed_gap_count > 0 and run.indices[0] - overtaken_runs[0].indices[0] <= _MAX_DISPLACEMENT:
                preceding_runs = ordered_runs[max(index - _MAX_OVERTAKEN_RUNS, 0) : index]
                old_inversion_count = _count_dts_inversions([*preceding_runs, *overtaken_runs, run])
                new_inversion_count = _count_dts_inversions([*preceding_runs, run, *overtaken_runs])
                fixed_inversion_count = old_inversion_count - new_inversion_count
                if (fixed_inversion_count, closed_gap_count) > best_score:
                    best_score, insert_index = (fixed_inversion_count, closed_gap_count), index
        ordered_runs.insert(insert_index, run)
    return ordered_runs


class _PidPackets:
    """The packets of one PID, selected by `indices` from a segment of the multiplex."""

    def __init__(self, packets: np.ndarray, indices: np.ndarray) -> None:
        self._packets, self.indices = packets, indices
        headers = packets[indices, :6]
        self._counters = headers[:, 3].astype(int) & 0x0F
        self._previous_counters = (self._counters - (headers[:, 3] >> 4 & 1)) & 0x0F
        is_gap = (self._previous_counters[1:] != self._counters[:-1]) & ~has_discontinuity_indicator(
            headers[1:]
        )
        self.gaps = np.flatnonzero(is_gap) + 1

    def _count_gaps(self, retained_indices: np.ndarray) -> int:
        return int(
            np.count_nonzero(
                self._previous_counters[retained_indices[1:]] != self._counters[retained_indices[:-1]]
            )
        )

    def find_duplicates(self, checksums: np.ndarray) -> Iterator[range]:
        """Yield the index ranges of duplicates that cause counter gaps, given a checksum per packet."""
        for index in self.indices[np.union1d(self.gaps - 1, self.gaps)].tolist():
            start = max(index - _MAX_DISPLACEMENT, 0)
            if len(matches := np.flatnonzero(checksums[start:index] == checksums[index])):
                duplicate_range = _find_duplicate_range(
                    self._packets, index, index - start - int(matches[-1])
                )
                first, stop = np.searchsorted(
                    self.indices, [duplicate_range.start, duplicate_range.stop]
                ).tolist()
                neighbors = np.arange(max(first - 1, 0), min(stop + 1, len(self.indices)))
                remaining = neighbors[(neighbors < first) | (neighbors >= stop)]
                if self._count_gaps(remaining) < self._count_gaps(neighbors) and _has_unique_payload(
                    self._packets, duplicate_range
                ):
                    yield duplicate_range

    @cached_property
    def _dts_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `indices` of the packets that carry a DTS, and the DTS values."""
        pes_starts = np.flatnonzero(self._packets[self.indices, 1] & 0x40)
        dts_values = read_dts_values(self._packets[self.indices[pes_starts]])
        pes_starts = pes_starts[dts_values != NO_TIMESTAMP]
        dts_values = dts_values[dts_values != NO_TIMESTAMP]
        # Some streams carry only PTS values, which are not monotonic even without reordering.
        is_same_run = np.diff(np.searchsorted(self.gaps, pes_starts, side="right")) == 0
        is_monotonic = np.count_nonzero(is_same_run & (np.diff(dts_values) < 0)) <= len(dts_values) // 16
        return (pes_starts, dts_values) if is_monotonic else (pes_starts[:0], dts_values[:0])

    def _build_run(self, start: int, stop: int) -> _PacketRun:
        pes_starts, dts_values = self._dts_table
        run_dts_values = dts_values[slice(*np.searchsorted(pes_starts, [start, stop]))].tolist()
        return _PacketRun(
            self.indices[start:stop],
            int(self._previous_counters[start]),
            int(self._counters[stop - 1]),
            run_dts_values,
        )

    def _find_hidden_boundaries(self) -> Iterator[int]:
        """Yield the run boundaries that the counter misses when a datagram is swapped with 16 packets."""
        boundaries = [0, *self.gaps.tolist(), len(self.indices)]
        for previous_start, start, stop, next_stop in zip(
            boundaries, boundaries[1:], boundaries[2:], boundaries[3:], strict=False
        ):
            if self._previous_counters[start] == self._counters[stop - 1]:
                run = self._build_run(start, stop)
                late_boundary = stop + (run.previous_counter - int(self._counters[start - 1])) % 16
                early_boundary = start - (int(self._previous_counters[stop]) - run.last_counter) % 16
                if late_boundary < next_stop and _count_dts_inversions(
                    [run, self._build_run(stop, late_boundary)]
                ):
                    yield late_boundary
                elif early_boundary > previous_start and _count_dts_inversions(
                    [self._build_run(early_boundary, start), run]
                ):
                    yield early_boundary

    def compute_send_order(self) -> np.ndarray:
        """Return the packet indices in transmission order."""
        boundaries = sorted({0, *self.gaps.tolist(), *self._find_hidden_boundaries(), len(self.indices)})
        runs = [self._build_run(*bounds) for bounds in pairwise(boundaries)]
        long_run_indices = [index for index, run in enumerate(runs[1:-1], 1) if not run.is_short]
        for first, last in pairwise([0, *long_run_indices, len(runs) - 1]):
            if len(group := runs[first : last + 1]) > 2:
                runs[first : last + 1] = _sort_by_counter(group) or _sort_by_dts(group)
        return np.concatenate([run.indices for run in runs])


def _find_duplicate_range(packets: np.ndarray, index: int, distance: int) -> range:
    """Return the range around `index` whose packets equal those `distance` packets earlier."""
    start = max(index - _MAX_DUPLICATE_PACKETS, distance)
    stop = min(index + _MAX_DUPLICATE_PACKETS, len(packets))
    mismatches = (
        np.flatnonzero((packets[start:stop] != packets[start - distance : stop - distance]).any(axis=1))
        + start
    )
    first = int(mismatches[mismatches <= index].max(initial=start - 1)) + 1
    return range(first, int(mismatches[mismatches > index].min(initial=stop)))


def _has_unique_payload(packets: np.ndarray, duplicate_range: range) -> bool:
    """Return whether a payload in the range occurs exactly twice. PSI, silence and filler repeat normally."""
    context = packets[
        max(duplicate_range.start - _CONTEXT_PACKETS, 0) : duplicate_range.stop + _CONTEXT_PACKETS
    ]
    payload_offsets = read_payload_offsets(packets[duplicate_range]).tolist()
    non_null_count = int(np.count_nonzero(read_pids(packets[duplicate_range]) != NULL_PID))
    return non_null_count <= _MAX_DUPLICATE_PACKETS and any(
        start < TS_PACKET_SIZE - 32
        and np.count_nonzero((context[:, start:] == packet[start:]).all(axis=1)) == 2
        for packet, start in zip(packets[duplicate_range], payload_offsets, strict=True)
    )


def _iter_discontinuous_pids(
    packets: np.ndarray, offsets: np.ndarray, is_valid: np.ndarray
) -> Iterator[_PidPackets]:
    pids = np.where(is_valid, read_pids(packets), NULL_PID)
    for pid in np.flatnonzero(np.bincount(pids)[:NULL_PID] > 2).tolist():
        indices = np.flatnonzero(pids == pid)
        if len(_PidPackets(packets, indices).gaps) and len(
            payload_indices := indices[packets[indices, 3] & 0x10 != 0]
        ):
            # The demuxer already drops duplicates that closely follow the original.
            continuity = ContinuityChecker().check(
                packets, payload_indices, packets[payload_indices, :6], offsets[payload_indices]
            )
            if continuity.missing_counts.any():
                yield _PidPackets(
                    packets,
                    np.setdiff1d(indices, payload_indices[continuity.is_duplicate], assume_unique=True),
                )


def _compute_remapping(
    data: bytes, offset: int, stride: int, declared_losses: DeclaredLosses
) -> PacketRemapping:
    framer = PacketFramer(stride, offset)
    events = drop_declared_packets(declared_losses, [*framer.feed(data), *framer.finish()], stride)
    batches = [event for event in events if isinstance(event, PacketBatch) and len(event.packets)]
    if not batches:
        return {}
    packets = np.concatenate([batch.packets for batch in batches])
    offsets = np.concatenate([batch.offsets for batch in batches])
    is_valid, sources = packets[:, 1] < 0x80, offsets.copy()
    is_valid[np.cumsum([len(batch.packets) for batch in batches]) - 1] &= [
        batch.zero_fill_offset == TS_PACKET_SIZE for batch in batches
    ]
    if not (discontinuous_pids := list(_iter_discontinuous_pids(packets, offsets, is_valid))):
        return {}
    checksums = np.bitwise_xor.reduce(packets.view(np.uint32), axis=1)
    if duplicates := [
        index
        for pid_packets in discontinuous_pids
        for duplicate_range in pid_packets.find_duplicates(checksums)
        for index in duplicate_range
    ]:
        is_valid[duplicates], sources[duplicates] = False, NULL_PACKET_SOURCE
        discontinuous_pids = list(_iter_discontinuous_pids(packets, offsets, is_valid))
    for pid_packets in discontinuous_pids:
        sources[pid_packets.indices] = offsets[pid_packets.compute_send_order()]
    changed = sources != offsets
    return dict(zip(offsets[changed].tolist(), sources[changed].tolist(), strict=True))


def _iter_reordering_losses(offsets: Iterable[int], stride: int) -> Iterator[Loss]:
    """Yield one loss per group of nearby `offsets`."""
    ordered = np.array(sorted(offsets))
    for group in np.split(ordered, np.flatnonzero(np.diff(ordered) > _MAX_DISPLACEMENT * stride) + 1):
        if len(group):
            yield Loss(LossCause.DISORDER, int(group[0]))


def restore_packet_order(recording: RandomAccessInput, stride: int, gaps: Iterable[int]) -> list[Loss]:
    """Remap `recording` to transmission order around the offsets `gaps`. Return the changes as losses."""
    context, scanned_end = _CONTEXT_PACKETS * stride, -1
    for gap in sorted(gaps):
        if gap > scanned_end:
            start, scanned_end = max(gap - context, 0), gap + context
            data = recording.read(start, scanned_end + context - start)
            recording.add_remapping(_compute_remapping(data, start, stride, recording.declared_losses))
    return list(_iter_reordering_losses(recording.remapped_offsets, stride))


def reorder_chunks(
    chunks: Iterable[bytes], stride: int, declared_losses: DeclaredLosses
) -> Iterator[bytes | Loss]:
    """Yield `chunks` in transmission order, with one loss per changed group, in a single pass."""
    buffer, offset = b"", 0
    for chunk in chunks:
        buffer += chunk
        if remapping := _compute_remapping(buffer, offset, stride, declared_losses):
            packets = {
                source_offset: buffer[source_offset - offset : source_offset - offset + TS_PACKET_SIZE]
                for source_offset in remapping.values()
            }
            buffer = apply_remapping(buffer, offset, remapping, packets.__getitem__)
            yield from _iter_reordering_losses(remapping, stride)
        if (ready_size := len(buffer) - 2 * _CONTEXT_PACKETS * stride) > 0:
            yield buffer[:ready_size]
            buffer, offset = buffer[ready_size:], offset + ready_size
    yield buffer
