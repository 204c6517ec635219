"""Derive packet times from the PCRs, for a pipe, which can be read at any speed."""

import numpy as np

from streamconceal.files.window.messages import TimedPackets
from streamconceal.sidecar.pass_through.delay_buffer import NO_PACKETS
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TS_PACKET_SIZE
from streamconceal.transport.ts.packetizer import SYSTEM_CLOCK_RATE, compute_pcr_delta, read_pcrs
from streamconceal.transport.ts.packets import read_pids

_PACKET_BITS = 8 * TS_PACKET_SIZE
_DEFAULT_PACKET_SECONDS = _PACKET_BITS / 8e6
# The highest bit rate bounds the memory of a stream whose PCRs hardly advance.
_MIN_PACKET_SECONDS = _PACKET_BITS / 400e6
_MAX_UNTIMED_COUNT = 1 << 14


class PcrClock:
    def __init__(self) -> None:
        self.time = 0.0
        """The time of the last packet that `feed` returned."""
        self._untimed_packets, self._packet_seconds = NO_PACKETS.packets, _DEFAULT_PACKET_SECONDS
        self._pid: int | None = None
        self._pcr: int | None = None

    def feed(self, packets: np.ndarray, *, is_last: bool = False) -> TimedPackets:
        """Return the packets up to the last PCR. The others wait for the next one, unless `is_last`."""
        packets = np.concatenate([self._untimed_packets, packets])
        indices, pcrs = read_pcrs(packets)
        points = [(-1, self.time)]
        for index, pcr, pid in zip(indices.tolist(), pcrs.tolist(), read_pids(packets[indices]), strict=True):
            if self._pid in (None, pid) and packets[index, 1] < 0x80:
                self._pid, self.time = pid, self.time + self._measure_interval(pcr, index - points[-1][0])
                points.append((index, self.time))
        untimed_count = len(packets) - 1 - points[-1][0]
        if is_last or untimed_count > _MAX_UNTIMED_COUNT:
            self._pid, self._pcr, self.time = None, None, self.time + untimed_count * self._packet_seconds
            points.append((len(packets) - 1, self.time))
        packets, self._untimed_packets = np.split(packets, [points[-1][0] + 1])
        return TimedPackets(packets, np.interp(np.arange(len(packets)), *np.array(points).T))

    def _measure_interval(self, pcr: int, packet_count: int) -> float:
        seconds = 0 if self._pcr is None else compute_pcr_delta(pcr, self._pcr) / SYSTEM_CLOCK_RATE
        self._pcr = pcr
        if not packet_count * _MIN_PACKET_SECONDS <= seconds <= MAX_OUTAGE_SECONDS:
            return packet_count * self._packet_seconds
        self._packet_seconds = min(seconds / packet_count, _DEFAULT_PACKET_SECONDS * 10)
        return seconds
