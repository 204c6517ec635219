"""Write the first recording with the packets that it lacks, reading both through windows of fixed size."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import BinaryIO, NamedTuple

import numpy as np

from streamconceal.transport.merge.alignment import SequenceAligner
from streamconceal.transport.merge.correspondence import Correspondence, RecordingSummary
from streamconceal.transport.merge.outages import SyncPoint, count_earlier_packets, count_untimed_packets
from streamconceal.transport.merge.packet_table import PID_COUNT, PacketTable
from streamconceal.transport.merge.run_order import PidState
from streamconceal.transport.merge.selection import PacketSelector, WindowBounds, advance_state
from streamconceal.transport.model import TS_PACKET_SIZE, Loss, LossCause
from streamconceal.transport.ts.index import scan_packets

WINDOW_PACKET_COUNT = 1 << 15
_MAX_CONFLICT_BYTES = 16 << 20


class Conflict(NamedTuple):
    """Packets of the merged stream for which only decoding can tell whether an alternative is right."""

    pid: int
    offsets: np.ndarray
    alternatives: list[np.ndarray]
    """Each is an array of packets, which can be longer than `offsets`."""


@dataclass
class MergeResult:
    recovered_count: int = 0
    losses: list[Loss] = field(default_factory=list)
    """The unrecovered losses other than continuity gaps, with offsets in the merged stream."""
    conflicts: list[Conflict] = field(default_factory=list)


class _PacketWindow:
    """The next usable packets of a recording. With a `correspondence`, they get the first one's headers."""

    def __init__(self, summary: RecordingSummary, correspondence: Correspondence | None = None) -> None:
        self._summary, self._correspondence = summary, correspondence
        self.losses: deque[Loss] = deque()
        self._tables = self._iter_tables()
        self._buffer = PacketTable.from_tables([])

    def _iter_tables(self) -> Iterator[PacketTable]:
        is_clear, correspondence = self._summary.is_clear, self._correspondence
        for event in scan_packets(self._summary.recording, self._summary.stride):
            if isinstance(event, Loss):
                self.losses += [] if correspondence or event.cause == LossCause.CONTINUITY else [event]
                continue
            packets, offsets, pids, headers, is_duplicate = event
            # After a loss, filler data looks like a duplicate, because it repeats every 16 packets.
            is_duplicate[is_duplicate] = np.ptp(packets[is_duplicate, 4:], axis=1) > 0
            is_usable = ~is_duplicate & ~(is_clear[pids] & (headers[:, 3] >= 0x80))
            if correspondence:
                is_usable &= correspondence.pid_map[pids] >= 0
            if not is_usable.all():
                packets, offsets, pids = packets[is_usable], offsets[is_usable], pids[is_usable]
            if correspondence:
                new_pids, shifts = correspondence.pid_map[pids], correspondence.counter_shifts[pids]
                if shifts.any() or (new_pids != pids).any():
                    packets = np.array(packets)
                    packets[:, 1], packets[:, 2] = packets[:, 1] & 0xE0 | new_pids >> 8, new_pids & 0xFF
                    packets[:, 3] = packets[:, 3] & 0xF0 | (packets[:, 3] + shifts) & 0x0F
            yield PacketTable.from_packets(packets, offsets)

    def peek_packets(self) -> PacketTable:
        tables, count = [self._buffer], len(self._buffer)
        while count < WINDOW_PACKET_COUNT and (table := next(self._tables, None)) is not None:
            tables.append(table)
            count += len(table)
        self._buffer = PacketTable.from_tables(tables) if len(tables) > 1 else self._buffer
        return self._buffer[:WINDOW_PACKET_COUNT]

    def skip_packets(self, count: int) -> None:
        self._buffer = self._buffer[count:]


class RecordingMerger:
    def __init__(
        self,
        first: RecordingSummary,
        second: RecordingSummary,
        correspondence: Correspondence,
        file: BinaryIO,
    ) -> None:
        self._first, self._second = _PacketWindow(first), _PacketWindow(second, correspondence)
        self._sync_points, self._file = correspondence.sync_points, file
        self._is_common_pid = np.isin(np.arange(PID_COUNT), correspondence.pid_map)
        self._states: dict[int, PidState] = {}
        self._has_started = self._is_aligned = False
        self._result, self._conflict_bytes = MergeResult(), 0

    def merge(self, progress: Callable[[int], None]) -> MergeResult:
        while len(first := self._first.peek_packets()):
            progress(int(first.offsets[0]))
            self._merge_window(first, self._second.peek_packets())
        self._result.losses += (
            replace(loss, offset=self._file.tell(), size=0) for loss in self._first.losses
        )
        return self._result

    def _find_sync_point(self, first: PacketTable, second: PacketTable) -> SyncPoint | None:
        if not len(second):
            return None
        points = self._sync_points
        points = points[(points[:, 0] >= first.offsets[0]) & (points[:, 1] >= second.offsets[0])]
        return SyncPoint(*points[0].tolist()) if len(points) else None

    def _align_packets(self, first: PacketTable, second: PacketTable, *, includes_end: bool) -> np.ndarray:
        aligner = SequenceAligner(first, np.flatnonzero(self._is_common_pid[first.pids]), second)
        return aligner.align(is_start_aligned=self._is_aligned, includes_end=includes_end)

    def _merge_window(self, first: PacketTable, second: PacketTable) -> None:
        matches = self._align_packets(first, second, includes_end=False)
        sync_point = None if matches.size else self._find_sync_point(first, second)
        if self._is_aligned and not matches.size:
            # An outage or the end follows. The current picture may still have packets in common.
            heads = (table[: count_untimed_packets(table)] for table in (first, second))
            matches = self._align_packets(next(heads), next(heads), includes_end=True)
        was_aligned, self._is_aligned = self._is_aligned, bool(matches.size)
        if matches.size:
            self._write_packets(first, second, matches, *(matches[:, -1] + 1).tolist())
            self._has_started = True
        elif sync_point is None:
            self._write_packets(first, second, matches, len(first), len(second) * was_aligned, is_end=True)
        else:
            counts = count_earlier_packets((first, second), sync_point, self._states.get(sync_point.pid))
            # Half of the window remains, so that the next one includes the packets just before a match.
            first_count, second_count = (min(count, WINDOW_PACKET_COUNT // 2) for count in counts)
            if first_count or self._has_started:
                self._write_packets(first, second, matches, first_count, second_count)
            else:
                self._second.skip_packets(second_count)

    def _write_packets(
        self,
        first: PacketTable,
        second: PacketTable,
        matches: np.ndarray,
        first_count: int,
        second_count: int,
        *,
        is_end: bool = False,
    ) -> None:
        """Write the merge of the first `first_count` and `second_count` packets, and advance the windows."""
        losses = []
        while (
            first_count
            and self._first.losses
            and self._first.losses[0].offset <= first.offsets[first_count - 1]
        ):
            losses.append(self._first.losses.popleft())
        loss_indices = np.searchsorted(first.offsets, [loss.offset for loss in losses])
        loss_regions = np.searchsorted(matches[0], loss_indices)
        table = PacketTable.from_tables([first, second[:second_count]])
        bounds = WindowBounds(len(first), first_count, second_count, not self._has_started, is_end)
        order, ambiguities, filled_regions = PacketSelector(table, matches, bounds).select(
            self._states, loss_regions
        )
        offsets = np.full(len(table), self._file.tell())
        offsets[order] += TS_PACKET_SIZE * np.arange(len(order))
        self._file.write(table.packets.take(order, axis=0).data)
        self._result.recovered_count += int(np.count_nonzero(order >= len(first)))
        self._result.losses += (
            replace(loss, offset=int(offsets[index]), size=0)
            for loss, index, region in zip(losses, loss_indices, loss_regions, strict=True)
            if region not in filled_regions
        )
        for indices, alternatives in ambiguities:
            self._conflict_bytes += TS_PACKET_SIZE * sum(map(len, alternatives))
            if self._conflict_bytes <= _MAX_CONFLICT_BYTES:
                packets = [table.packets[alternative] for alternative in alternatives]
                self._result.conflicts.append(
                    Conflict(int(table.pids[indices[0]]), offsets[indices], packets)
                )
        counted = order[(table.counters[order] >= 0) & self._is_common_pid[table.pids[order]]]
        pids = table.pids[counted]
        for pid in np.flatnonzero(np.bincount(pids)).tolist():
            self._states[pid] = advance_state(self._states.get(pid, PidState()), table, counted[pids == pid])
        self._first.skip_packets(first_count)
        self._second.skip_packets(second_count)
