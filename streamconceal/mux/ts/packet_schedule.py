"""Map between input byte offsets, output positions and PCR times of a multiplex.

A position is measured in packets. At a constant bit rate, it includes the lost packets.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from streamconceal.transport.model import MAX_OUTAGE_SECONDS
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.demuxer import ValidPackets
from streamconceal.transport.ts.index import TsIndex, scan_packets, unwrap_pcrs
from streamconceal.transport.ts.packetizer import NULL_PID, PCR_PER_TICK, SYSTEM_CLOCK_RATE

_PAYLOAD_BITS = 184 * 8
_MIN_CBR_FRACTION = 0.9
# PES headers and the stuffing in the last packet of each frame use the remaining capacity.
_PAYLOAD_FRACTION = 0.92


class PacketSchedule:
    def __init__(self, recording: RandomAccessInput, index: TsIndex) -> None:
        self._recording, self.index = recording, index
        self._loss_offsets = np.array([loss.offset for loss in index.losses], np.int64)
        self._pcrs = index.clock
        self.packet_ticks: float | None = None
        """The duration of one packet in 27 MHz ticks, or None if the bit rate is variable."""
        self._gap_offsets, self._cumulative_lost_packets = np.zeros(0), np.zeros(1)
        self._surplus_curve = np.zeros(1), np.zeros(1)
        """The PCR offsets, and the number of packets before each that exceed the constant rate."""
        if self._pcrs is not None:
            self._pcr_times = unwrap_pcrs(self._pcrs)
            self._detect_constant_rate(self._pcrs.offsets)

    def disable_constant_rate(self) -> None:
        self.packet_ticks = None

    def has_loss_between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        loss_offsets = np.sort(self._loss_offsets)
        return np.searchsorted(loss_offsets, ends, side="right") > np.searchsorted(
            loss_offsets, starts, side="right"
        )

    def _detect_constant_rate(self, offsets: np.ndarray) -> None:
        packet_counts = np.diff(self.index.remove_replays(offsets)) / self.index.stride
        ticks = np.diff(self._pcr_times)
        median_packet_ticks = float(np.median(ticks / packet_counts))
        excess_packets = ticks / max(median_packet_ticks, 1) - packet_counts
        is_nominal = np.abs(excess_packets) < 0.5
        has_loss = self.has_loss_between(offsets[:-1], offsets[1:])
        # A still picture at a variable bit rate has equal intervals too, but they all have one size.
        is_padded = self.index.packet_counts[NULL_PID] or len(np.unique(packet_counts[is_nominal])) > 2
        if not is_padded or (is_nominal | has_loss).mean() < _MIN_CBR_FRACTION or is_nominal.sum() < 2:
            return
        self.packet_ticks = float(ticks[is_nominal].sum() / packet_counts[is_nominal].sum())
        gap_indices = np.flatnonzero(~is_nominal & (ticks < MAX_OUTAGE_SECONDS * SYSTEM_CLOCK_RATE))
        loss_offsets = np.append(np.sort(self._loss_offsets), self._recording.size)
        # A continuity counter shows a gap only at the next packet of its PID, so the earliest loss is the
        # nearest.
        self._gap_offsets = np.minimum(
            loss_offsets[np.searchsorted(loss_offsets[:-1], offsets[gap_indices], side="right")],
            offsets[gap_indices + 1],
        )
        lost_counts = np.zeros(len(ticks))
        lost_counts[gap_indices] = ticks[gap_indices] / self.packet_ticks - packet_counts[gap_indices]
        self._cumulative_lost_packets = np.concatenate([[0], np.cumsum(lost_counts[gap_indices].clip(0))])
        # Positions determine the output order, so duplicate or reordered packets compress their interval
        # instead of stepping back. Adjacent packets stay half a position apart, which edits require.
        surplus_counts = (-lost_counts).clip(0, packet_counts / 2)
        self._surplus_curve = offsets, np.concatenate([[0], np.cumsum(surplus_counts)])

    def to_positions(self, offsets: np.ndarray) -> np.ndarray:
        return (
            self.index.remove_replays(offsets) / self.index.stride
            + self._cumulative_lost_packets[np.searchsorted(self._gap_offsets, offsets, side="right")]
            - np.interp(offsets, *self._surplus_curve)
        )

    @cached_property
    def _time_axis(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the PCRs and their times in 90 kHz ticks, extrapolated at both ends."""
        if self._pcrs is None:
            return np.array([-1e12, 1e12]), np.array([-1e12, 1e12])
        positions = self.to_positions(self._pcrs.offsets)
        times = self._pcr_times / PCR_PER_TICK + positions * 1e-6
        extrapolated_ticks = 1e9 * (times[-1] - times[0]) / (positions[-1] - positions[0])
        return np.array([positions[0] - 1e9, *positions, positions[-1] + 1e9]), np.array(
            [times[0] - extrapolated_ticks, *times, times[-1] + extrapolated_ticks]
        )

    def get_times_at(self, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, *self._time_axis)

    def get_positions_at(self, times: np.ndarray) -> np.ndarray:
        return np.interp(times, *reversed(self._time_axis))

    def compute_available_bit_rate(
        self, pids: Collection[int], start: int, end: int | None, video_count: int
    ) -> float | None:
        """Return the bits per second available to `pids` from offset `start` to `end`, or None at a
        variable bit rate.

        The null packets are divided equally among `video_count` video streams.
        """
        if self.packet_ticks is None:
            return None
        end = self._recording.size if end is None else end
        pid_count = null_count = total_count = 0
        for event in scan_packets(self._recording, self.index.stride, start, end):
            if isinstance(event, ValidPackets):
                pid_count += int(np.isin(event.pids, list(pids)).sum())
                null_count += int(np.sum(event.pids == NULL_PID))
                total_count += len(event.pids)
        fraction = (pid_count + null_count / video_count) / max(total_count, 1)
        return fraction * _PAYLOAD_FRACTION * _PAYLOAD_BITS * SYSTEM_CLOCK_RATE / self.packet_ticks or None
