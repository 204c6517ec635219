"""The packets that wait for output, and the recent output that a repair needs as context."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from streamconceal.files.window.messages import Patch, TimedPackets
from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.packetizer import (
    NULL_PID,
    PID_COUNT,
    build_pcr_packet,
    read_pcrs,
    shift_continuity_counters,
)
from streamconceal.transport.ts.packets import read_pids

NO_PACKETS = TimedPackets(np.empty((0, TS_PACKET_SIZE), np.uint8), np.empty(0))
# A multiplex that has too few null packets for its backlog exceeds its rate once instead.
_MAX_BACKLOG_SECONDS = 20.0


def join_packets(blocks: Iterable[TimedPackets]) -> TimedPackets:
    return TimedPackets(*map(np.concatenate, zip(NO_PACKETS, *blocks, strict=True)))


class _Backlog:
    """Packets that exceeded a constant rate. Their PIDs stay late until null packets have made up for it."""

    def __init__(self, patch: Patch) -> None:
        self.packets, self._packet_ticks = patch.backlog.copy(), patch.packet_ticks
        self.expiry_time = patch.content.times.max(initial=0) + _MAX_BACKLOG_SECONDS
        self._pids = np.unique(read_pids(patch.backlog))
        self._slots = np.arange(len(patch.backlog))
        """The slot that the PCR of each packet describes, relative to the next one."""

    def insert_into(self, packets: np.ndarray) -> np.ndarray:
        """Return as many packets as `packets`, in which only the delayed PIDs and null packets move."""
        pids = read_pids(packets)
        null_slots = np.flatnonzero(pids == NULL_PID)
        stop = null_slots[len(self.packets) - 1] + 1 if len(null_slots) >= len(self.packets) else len(packets)
        delayed_slots = np.flatnonzero(np.isin(pids[:stop], self._pids))
        slots = np.union1d(delayed_slots, null_slots[null_slots < stop])
        self.packets = np.concatenate([self.packets, packets[delayed_slots]])
        self._slots = np.concatenate([self._slots, delayed_slots])
        packets = packets.copy()
        packets[slots] = self.pop_packets(slots)
        self._slots -= len(packets)
        return packets

    def pop_packets(self, slots: np.ndarray) -> np.ndarray:
        """Remove one packet for each of `slots`, and correct its PCR for that slot."""
        packets, self.packets = np.split(self.packets, [len(slots)])
        delay_ticks = (slots - self._slots[: len(slots)]) * self._packet_ticks
        self._slots = self._slots[len(slots) :]
        for index, pcr in zip(*read_pcrs(packets), strict=True):
            packets[index, 6:12] = build_pcr_packet(0, int(pcr) + round(delay_ticks[index]))[0, 6:12]
        return packets


class DelayBuffer:
    """A packet's index counts from the start of the output. Only a patch changes it."""

    def __init__(self) -> None:
        self._history, self._pending = deque[TimedPackets](), deque[TimedPackets]()
        self.output_index, self.output_time = 0, -math.inf
        """The index of the next packet to output, and the arrival time up to which the output is complete."""
        self.last_time = -math.inf
        self._counter_offsets = np.zeros(PID_COUNT, np.uint8)
        self._has_patch = False
        self._backlogs: list[_Backlog] = []
        """The backlogs in the order in which they apply to new packets."""

    def append(self, block: TimedPackets) -> None:
        if not len(block.times):
            return
        packets, self.last_time = block.packets, float(block.times[-1])
        if self._has_patch:
            packets = shift_continuity_counters(packets, self._counter_offsets)
        for backlog in self._backlogs:
            packets = backlog.insert_into(packets)
        self._backlogs = [backlog for backlog in self._backlogs if len(backlog.packets)]
        self._pending.append(TimedPackets(packets, block.times))
        if self._backlogs and self._backlogs[0].expiry_time < self.last_time:
            self._flush_backlogs()

    def _flush_backlogs(self) -> None:
        """Insert the backlogs between the last slot and the next one, so that the PCRs keep increasing."""
        while self._backlogs:
            backlog = self._backlogs.pop()
            fractions = np.linspace(0.5, 1, len(backlog.packets), endpoint=False)
            packets = backlog.pop_packets(fractions / 2 ** len(self._backlogs) - 1)
            self._pending.append(TimedPackets(packets, np.full(len(packets), self.last_time)))

    def pop_until(self, time: float) -> TimedPackets:
        """Remove and return the packets that arrived up to `time`."""
        self.output_time, blocks = max(self.output_time, time), []
        if time >= self.last_time:
            self._flush_backlogs()
        while self._pending and self._pending[0].times[0] <= time:
            block = self._pending.popleft()
            count = int(np.searchsorted(block.times, time, "right"))
            blocks.append(block.select_range(0, count))
            if count < len(block.times):
                self._pending.appendleft(block.select_range(count))
            self.output_index += count
        self._history += blocks
        return join_packets(blocks)

    def trim_history(self, time: float) -> None:
        while self._history and self._history[0].times[-1] < time:
            self._history.popleft()

    def read_range(self, start_time: float, end_time: float) -> tuple[int, TimedPackets]:
        """Return the index of the first packet from `start_time` on, and the packets before `end_time`."""
        content = join_packets([*self._history, *self._pending])
        start, stop = np.searchsorted(content.times, [start_time, end_time]).tolist()
        first_index = self.output_index - sum(len(block.times) for block in self._history)
        return first_index + start, content.select_range(start, stop)

    def apply_patch(self, window_indices: range, patch: Patch) -> bool:
        """Apply `patch` to the window that `read_range` returned. Return False if its start was output."""
        start = window_indices.start + patch.start_index - self.output_index
        if start < 0 or (patch.content.times[:1] < self.output_time).any():
            return False
        pending = join_packets(self._pending)
        later_packets, later_times = pending.select_range(window_indices.stop - self.output_index)
        later_packets = shift_continuity_counters(later_packets, patch.counter_offsets)
        for backlog in self._backlogs:
            backlog.packets = shift_continuity_counters(backlog.packets, patch.counter_offsets)
        if len(patch.backlog):
            self._backlogs.append(_Backlog(patch))
            later_packets = self._backlogs[-1].insert_into(later_packets)
            self._backlogs = [backlog for backlog in self._backlogs if len(backlog.packets)]
        blocks = pending.select_range(0, start), patch.content, TimedPackets(later_packets, later_times)
        self._pending = deque(block for block in blocks if len(block.times))
        self._counter_offsets += patch.counter_offsets
        self._has_patch = True
        return True
