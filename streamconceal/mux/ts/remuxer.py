"""Copy a transport stream packet by packet, apply edits, and write valid continuity counters and PCRs."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from typing import BinaryIO

import numpy as np

from streamconceal.mux.ts.cbr_writer import CbrWriter
from streamconceal.mux.ts.edits import PacketEdit, ScheduledPackets
from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.transport.model import Loss
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.demuxer import ValidPackets
from streamconceal.transport.ts.index import scan_packets
from streamconceal.transport.ts.packetizer import (
    NULL_PID,
    ContinuityCounterWriter,
    build_pcr_packet,
    read_pcrs,
)
from streamconceal.transport.ts.packets import read_pids


class _ActiveEdit:
    """An edit whose packets are being written."""

    def __init__(self, edit: PacketEdit) -> None:
        self.edit = edit
        self._next_packets = next(edit.packets, None)

    @property
    def is_exhausted(self) -> bool:
        return self._next_packets is None

    def pop_packets_before(self, position: float) -> Iterable[ScheduledPackets]:
        while self._next_packets is not None:
            packets, positions = self._next_packets
            ready_count = int(np.searchsorted(positions, position))
            yield ScheduledPackets(packets[:ready_count], positions[:ready_count])
            if ready_count < len(packets):
                self._next_packets = ScheduledPackets(packets[ready_count:], positions[ready_count:])
                return
            self._next_packets = next(self.edit.packets, None)


def _extract_pcr_packets(packets: np.ndarray, positions: np.ndarray) -> Iterable[ScheduledPackets]:
    """Yield an adaptation-field-only packet for each PCR in the dropped `packets`."""
    for index, pcr in zip(*(array.tolist() for array in read_pcrs(packets)), strict=True):
        packet = build_pcr_packet(int(read_pids(packets[index : index + 1])[0]), pcr)
        packet[0, 5] |= packets[index, 5] & 0x80
        yield ScheduledPackets(packet, positions[index : index + 1])


class _CounterGaps:
    """The continuity gaps that stay in the output, because their losses were not repaired."""

    def __init__(self, losses: Iterable[Loss]) -> None:
        self._losses_by_pid: defaultdict[int | None, deque[Loss]] = defaultdict(deque)
        for loss in losses:
            self._losses_by_pid[loss.pid].append(loss)

    def mark_packets(self, packets: np.ndarray, offsets: np.ndarray, pids: np.ndarray) -> None:
        """Replace each continuity counter with the number of counter values to skip before its packet."""
        packets[:, 3] &= 0xF0
        for pid, losses in self._losses_by_pid.items():
            indices = np.flatnonzero((pids == pid) & (packets[:, 3] & 0x10 != 0))
            pid_offsets = offsets[indices]
            while losses and len(indices) and losses[0].offset <= pid_offsets[-1]:
                loss = losses.popleft()
                packets[indices[np.searchsorted(pid_offsets, loss.offset)], 3] |= (loss.packets or 0) & 0x0F


class TsRemuxer:
    """Apply `edits` while copying. `unrepaired_losses` remain continuity gaps, so that they stay detectable.

    At a constant bit rate, `deferred_pids` yield their slots to the other PIDs.
    """

    def __init__(
        self,
        file: BinaryIO,
        schedule: PacketSchedule,
        edits: Iterable[PacketEdit],
        unrepaired_losses: Iterable[Loss],
        deferred_pids: Collection[int],
        modify_packets: Callable[[np.ndarray, np.ndarray], None],
    ) -> None:
        self._file, self._schedule, self._modify_packets = file, schedule, modify_packets
        self._edits = deque(sorted(edits, key=lambda edit: edit.start))
        self._active_edits: list[_ActiveEdit] = []
        self._counter_gaps, self._counter_writer = _CounterGaps(unrepaired_losses), ContinuityCounterWriter()
        self._deferred_pids = deferred_pids
        self._cbr_writer: CbrWriter | None = None

    def _write_packets(self, packets: np.ndarray) -> None:
        self._file.write(self._counter_writer.write_counters(packets, packets[:, 3] & 0x0F).data)

    def remux(self, recording: RandomAccessInput, progress: Callable[[int], None], start: int = 0) -> int:
        """Write the input from the offset `start`. Return the number of packets beyond the last CBR slot."""
        last_position, index, packet_ticks = 0.0, self._schedule.index, self._schedule.packet_ticks
        for event in scan_packets(recording, index.stride, start):
            if isinstance(event, ValidPackets):
                positions = self._schedule.to_positions(event.offsets)
                if packet_ticks and not self._cbr_writer:
                    self._cbr_writer = CbrWriter(
                        packet_ticks, positions[0], self._write_packets, index.psi_pids, self._deferred_pids
                    )
                self._write_in_order(self._apply_edits(event, positions))
                last_position = float(positions[-1])
                progress(int(event.offsets[-1]))
        self._active_edits += map(_ActiveEdit, self._edits)
        self._write_in_order(
            [
                scheduled
                for active_edit in self._active_edits
                for scheduled in active_edit.pop_packets_before(np.inf)
            ]
        )
        return self._cbr_writer.finish(last_position) if self._cbr_writer else 0

    def _apply_edits(self, valid_packets: ValidPackets, positions: np.ndarray) -> list[ScheduledPackets]:
        packets, offsets, pids, _, is_duplicate = valid_packets
        while self._edits and self._edits[0].start <= offsets[-1]:
            self._active_edits.append(_ActiveEdit(self._edits.popleft()))
        is_dropped = np.zeros(len(packets), bool)
        for active_edit in self._active_edits:
            is_dropped |= (
                (pids == active_edit.edit.pid)
                & (offsets >= active_edit.edit.start)
                & (offsets < active_edit.edit.end)
            )
        is_retained = ~(is_dropped | is_duplicate | ((pids == NULL_PID) & bool(self._cbr_writer)))
        retained_packets = np.array(packets) if is_retained.all() else packets[is_retained]
        self._counter_gaps.mark_packets(retained_packets, offsets[is_retained], pids[is_retained])
        batches = [ScheduledPackets(retained_packets, positions[is_retained])]
        batches += _extract_pcr_packets(
            packets[is_dropped & ~is_duplicate], positions[is_dropped & ~is_duplicate]
        )
        batches += [
            scheduled
            for active_edit in self._active_edits
            for scheduled in active_edit.pop_packets_before(positions[-1])
        ]
        self._active_edits = [
            active_edit
            for active_edit in self._active_edits
            if not active_edit.is_exhausted or active_edit.edit.end > offsets[-1]
        ]
        return batches

    def _write_in_order(self, batches: list[ScheduledPackets]) -> None:
        batches = [batch for batch in batches if len(batch.packets)]
        if not batches:
            return
        packets, positions = batches[0]
        if len(batches) > 1:
            positions = np.concatenate([batch.positions for batch in batches])
            order = np.argsort(positions, kind="stable")
            packets, positions = np.concatenate([batch.packets for batch in batches])[order], positions[order]
        packets = np.require(packets, requirements=("C", "W"))
        self._modify_packets(packets, positions)
        if self._cbr_writer:
            self._cbr_writer.write_packets(packets, positions)
        else:
            self._write_packets(packets)
