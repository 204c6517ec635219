"""Decide which recording to advance when their windows have no packet in common.

Either one recording starts earlier, or the other has an outage that is longer than the window.
"""

from typing import NamedTuple

import numpy as np

from streamconceal.transport.merge.packet_table import COUNTER_PERIOD, PacketTable
from streamconceal.transport.merge.run_order import PidState
from streamconceal.transport.model import PTS_PERIOD
from streamconceal.transport.ts.pes import NO_TIMESTAMP


class SyncPoint(NamedTuple):
    """A video packet that both recordings have."""

    first_offset: int
    second_offset: int
    pid: int
    dts: int


def count_untimed_packets(table: PacketTable) -> int:
    """Return the number of packets before the first video timestamp."""
    return int(min(np.flatnonzero(table.starts_picture), default=len(table)))


class _Approach:
    """The packets of one window before a sync point."""

    def __init__(self, table: PacketTable, offset: int, point: SyncPoint, state: PidState | None) -> None:
        self.count = int(np.searchsorted(table.offsets, offset))
        indices = np.flatnonzero(
            (table.pids[: self.count] == point.pid) & (table.counters[: self.count] >= 0)
        )
        counters = table.counters[indices]
        steps = np.diff(counters, prepend=state.counter if state else counters[:1])
        self._gap_indices = indices[steps % COUNTER_PERIOD != 1]
        self._timed_indices = indices[table.dts_values[indices] != NO_TIMESTAMP]
        self._distances = (point.dts - table.dts_values[self._timed_indices]) % PTS_PERIOD
        self.distance = (
            int(self._distances[0]) if len(self._distances) else PTS_PERIOD * (self.count == len(table))
        )
        """The time to the sync point. Without a timestamp, it is the maximum unless the window reaches it."""
        self.is_continuous = len(indices) > 0 and indices[0] not in self._gap_indices[:1]

    def count_continuing_packets(self) -> int:
        """Return the number of packets that continue the current picture."""
        return int(min([self.count, *self._gap_indices[:1], *self._timed_indices[:1]])) * self.is_continuous

    def count_packets_before(self, distance: int) -> int:
        """Return the number of packets that precede the time `distance` before the sync point."""
        position = int(min(np.flatnonzero(self._distances[1:] < distance) + 1, default=0))
        if not position:
            return self.count
        start, stop = self._timed_indices[position - 1 : position + 1]
        return int(
            max(self._gap_indices[(start < self._gap_indices) & (self._gap_indices <= stop)], default=stop)
        )


def count_earlier_packets(
    tables: tuple[PacketTable, PacketTable], point: SyncPoint, state: PidState | None
) -> tuple[int, int]:
    """Return the number of packets of each window that precede all of the other. Exactly one is positive."""
    first, second = (
        _Approach(table, offset, point, state) for table, offset in zip(tables, point[:2], strict=True)
    )
    counts = first.count_continuing_packets(), second.count_continuing_packets()
    if first.is_continuous != second.is_continuous and any(counts):
        return counts
    if (first.distance, first.count) >= (second.distance, second.count):
        return max(first.count_packets_before(second.distance), 1), 0
    return 0, max(second.count_packets_before(first.distance), 1)
