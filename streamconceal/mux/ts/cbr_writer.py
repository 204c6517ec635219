"""Assign packets to the slots of a constant-bit-rate multiplex."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection
from itertools import count
from typing import NamedTuple

import numpy as np

from streamconceal.transport.ts.packetizer import build_null_packets, build_pcr_packet, read_pcrs
from streamconceal.transport.ts.packets import read_pids

_MAX_NULL_PACKETS_PER_WRITE = 1 << 16
_PCR_PRIORITY, _PSI_PRIORITY, _DEFAULT_PRIORITY, _VIDEO_PRIORITY = range(4)
# A smaller difference between a position and its slot is the rounding error of the input's PCRs.
_SLOT_TOLERANCE = 0.01


class _QueuedPacket(NamedTuple):
    priority: int
    sequence_number: int
    packet: np.ndarray
    pid: int
    position: float
    pcr: int | None


class CbrWriter:
    """Write each packet in its target slot or a later one, and fill the unused slots with null packets.

    Re-encoded video can exceed the capacity for a while. The PIDs in `deferred_pids` then wait, so that the
    PCRs, the tables and the other streams keep their timing. `origin` is the position of the first slot.
    """

    def __init__(
        self,
        packet_ticks: float,
        origin: float,
        write: Callable[[np.ndarray], None],
        psi_pids: Collection[int],
        deferred_pids: Collection[int],
    ) -> None:
        self._packet_ticks, self._write = packet_ticks, write
        self._priorities = dict.fromkeys(psi_pids, _PSI_PRIORITY)
        self._priorities |= dict.fromkeys(deferred_pids, _VIDEO_PRIORITY)
        self._origin = origin
        self._next_slot = 0
        self._queue: list[_QueuedPacket] = []
        self._queued_counts: Counter[int] = Counter()
        self._sequence_numbers = count()

    def write_packets(self, packets: np.ndarray, positions: np.ndarray) -> None:
        """Write `packets`, which are sorted by position."""
        positions = positions - self._origin
        slots = np.rint(positions).astype(np.int64)
        pcrs = dict(zip(*(array.tolist() for array in read_pcrs(packets)), strict=True))
        if not self._queue and (np.diff(slots, prepend=self._next_slot - 1) > 0).all():
            for index, pcr in pcrs.items():
                self._correct_pcr(packets[index], pcr, slots[index] - positions[index])
            self._write_slots(packets, slots)
            return
        scheduled: dict[int, np.ndarray] = {}
        free_slot = self._next_slot
        for index, (pid, slot, position) in enumerate(
            zip(read_pids(packets).tolist(), slots.tolist(), positions.tolist(), strict=True)
        ):
            self._dequeue_packets(range(free_slot, slot), scheduled)
            free_slot = max(free_slot, slot)
            self._enqueue_packet(packets[index], pid, position, pcrs.get(index))
        self._dequeue_packets(range(free_slot, free_slot + 1), scheduled)
        self._write_slots(np.array(list(scheduled.values())), np.array(list(scheduled)))

    def finish(self, last_position: float) -> int:
        """Write the queued packets, pad up to `last_position`, and return the packet count beyond it."""
        scheduled: dict[int, np.ndarray] = {}
        self._dequeue_packets(range(self._next_slot, self._next_slot + len(self._queue)), scheduled)
        if scheduled:
            self._write_slots(np.array(list(scheduled.values())), np.array(list(scheduled)))
        stop_slot = round(last_position - self._origin) + 1
        self._pad_to_slot(stop_slot)
        return self._next_slot - stop_slot

    def _enqueue_packet(self, packet: np.ndarray, pid: int, position: float, pcr: int | None) -> None:
        has_payload, priority = packet[3] & 0x10, self._priorities.get(pid, _DEFAULT_PRIORITY)
        if pcr is not None and has_payload and self._queued_counts[pid]:
            # The payload must follow the earlier packets of its PID, so a new packet carries the PCR.
            pcr_packet = build_pcr_packet(pid, pcr)[0]
            pcr_packet[5] |= packet[5] & 0x80
            packet[5] &= 0x7F
            self._enqueue_packet(pcr_packet, pid, position, pcr)
        elif pcr is not None:
            priority = _PCR_PRIORITY
        self._queued_counts[pid] += 1
        heapq.heappush(
            self._queue, _QueuedPacket(priority, next(self._sequence_numbers), packet, pid, position, pcr)
        )

    def _dequeue_packets(self, slots: range, scheduled: dict[int, np.ndarray]) -> None:
        for slot in slots[: len(self._queue)]:
            _, _, scheduled[slot], pid, position, pcr = heapq.heappop(self._queue)
            self._queued_counts[pid] -= 1
            if pcr is not None:
                self._correct_pcr(scheduled[slot], pcr, slot - position)

    def _correct_pcr(self, packet: np.ndarray, pcr: int, delay_slots: float) -> None:
        if abs(delay_slots) > _SLOT_TOLERANCE:
            packet[6:12] = build_pcr_packet(0, pcr + round(delay_slots * self._packet_ticks))[0, 6:12]

    def _write_slots(self, packets: np.ndarray, slots: np.ndarray) -> None:
        self._pad_to_slot(int(slots[0]))
        padded_packets = build_null_packets(int(slots[-1]) + 1 - self._next_slot)
        padded_packets[slots - self._next_slot] = packets
        self._write(padded_packets)
        self._next_slot = int(slots[-1]) + 1

    def _pad_to_slot(self, slot: int) -> None:
        while self._next_slot < slot:
            packet_count = min(slot - self._next_slot, _MAX_NULL_PACKETS_PER_WRITE)
            self._write(build_null_packets(packet_count))
            self._next_slot += packet_count
