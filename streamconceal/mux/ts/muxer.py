"""Multiplex one programme against a clock (ISO/IEC 13818-1), without I/O.

Time is divided into slots of one datagram each, so every PCR is exact for its position in the stream.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamconceal.mux.ts.pid_map import PidMap, find_unused_pid
from streamconceal.transport.model import NULL_PACKET, TICKS_PER_SECOND, TS_PACKET_SIZE
from streamconceal.transport.ts.descriptors import parse_descriptors
from streamconceal.transport.ts.packetizer import (
    PCR_PER_TICK,
    VIDEO_STREAM_ID,
    ContinuityCounterWriter,
    build_pcr_packet,
    build_pes_packet,
    build_psi_packets,
    packetize_pes,
    packetize_section,
)
from streamconceal.transport.ts.packets import PACKETS_PER_DATAGRAM
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType
from streamconceal.transport.ts.psi import PAT_PID, Programme

DATAGRAM_SIZE = PACKETS_PER_DATAGRAM * TS_PACKET_SIZE
_MILLISECOND = TICKS_PER_SECOND // 1000
_PCR_INTERVAL, _TABLE_INTERVAL = 20 * _MILLISECOND, 100 * _MILLISECOND
# Each stream type is sent this long before its timestamp. Receivers have a small audio buffer and a smaller
# teletext buffer.
_VIDEO_LEAD_TIME = 950 * _MILLISECOND
_LEAD_TIMES = {
    PayloadUnitType.AUDIO: 100 * _MILLISECOND,
    PayloadUnitType.TELETEXT: 35 * _MILLISECOND,
    PayloadUnitType.OTHER: 400 * _MILLISECOND,
    PayloadUnitType.SECTION: 400 * _MILLISECOND,
}
_MIN_REPLACEMENT_LEAD_TIME = 10 * _MILLISECOND
_AUDIO_PACKET_TICKS = 68
"""The duration of one packet at 2 Mbit/s, the leak rate of the T-STD audio transport buffer."""
_MAX_PACKETS_PER_CHUNK = 4096
_MAX_QUEUED_SECONDS = 10
_CA_DESCRIPTOR = 0x09
# Stream identifier, ATSC caption service and SCTE 35 cue identifier. Other descriptors describe the input's
# encoding.
_RETAINED_VIDEO_DESCRIPTORS = (0x52, 0x86, 0x8A)


def _filter_descriptors(data: bytes, *, is_video: bool = False) -> bytes:
    return b"".join(
        bytes([tag, len(body)]) + body
        for tag, body in parse_descriptors(data)
        if tag != _CA_DESCRIPTOR and (not is_video or tag in _RETAINED_VIDEO_DESCRIPTORS)
    )


def _split_packets(packets: np.ndarray) -> list[bytes]:
    data = packets.tobytes()
    return [data[offset : offset + TS_PACKET_SIZE] for offset in range(0, len(data), TS_PACKET_SIZE)]


class TsMuxer:
    """A single-programme multiplexer.

    `is_constant_rate` fills every slot with null packets. `pad_datagrams` fills only the slots that are not
    empty.
    """

    def __init__(
        self, video_stream_type: int, bit_rate: int, *, is_constant_rate: bool, pad_datagrams: bool
    ) -> None:
        self._video_stream_type, self._bit_rate = video_stream_type, bit_rate
        self._is_constant_rate = is_constant_rate
        self._pads_datagrams = pad_datagrams or is_constant_rate
        self._queues: defaultdict[int, deque[tuple[float, bytes]]] = defaultdict(deque)
        """(earliest send time, packet) queues by PID, for all streams except the video."""
        self._video_queue: deque[tuple[float, bytes]] = deque()
        self._counter_writer = ContinuityCounterWriter()
        self._programme: Programme | None = None
        self._table_packets: list[bytes] = []
        self._table_version = -1
        self._pid_map = PidMap()
        self._output_pids: dict[int, int] = {}
        """The output PID by input PID. It retains removed streams, whose units may still be queued."""
        self._video_pid = 0
        self._first_pcr: int | None = None
        self._slot = 0
        self._pcr_deadline = self._table_deadline = -math.inf
        self._last_pts: dict[int, int] = {}

    @property
    def queued_packet_count(self) -> int:
        return len(self._video_queue) + sum(map(len, self._queues.values()))

    def set_programme(self, programme: Programme) -> None:
        previous, self._programme = self._programme, programme
        if previous is not None and vars(previous) == vars(programme):
            return
        assert programme.video
        output_pids = self._pid_map.update(programme)
        self._output_pids |= output_pids
        self._video_pid = output_pids[programme.video[0]]
        pmt_pid = find_unused_pid(programme.pmt_pid, {PAT_PID, *output_pids.values()})
        self._table_version = (self._table_version + 1) % 32
        output_programme = self._build_output_programme(programme)
        psi_packets = build_psi_packets(output_programme, self._video_pid, pmt_pid, self._table_version)
        self._table_packets = _split_packets(psi_packets)
        self._table_deadline = -math.inf

    def _build_output_programme(self, programme: Programme) -> Programme:
        """Return `programme` with the output's PIDs and video stream type, and with filtered descriptors."""
        programme_descriptors = _filter_descriptors(programme.descriptors.get(None, b""))
        output = replace(programme, stream_types={}, descriptors={None: programme_descriptors})
        for pid, stream_type in programme.stream_types.items():
            output_pid = self._output_pids[pid]
            is_video = output_pid == self._video_pid
            output.stream_types[output_pid] = self._video_stream_type if is_video else stream_type
            output.descriptors[output_pid] = _filter_descriptors(
                programme.descriptors.get(pid, b""), is_video=is_video
            )
        return output

    def add_video(self, data: bytes, pts: int, dts: int, *, is_key_frame: bool) -> None:
        packets = packetize_pes(
            self._video_pid, build_pes_packet(VIDEO_STREAM_ID, data, pts, dts), random_access=is_key_frame
        )
        self._video_queue.extend((dts - _VIDEO_LEAD_TIME, packet) for packet in _split_packets(packets))

    def add_payload_unit(self, payload_unit: PayloadUnit) -> None:
        payload_unit = payload_unit._replace(pid=self._output_pids.get(payload_unit.pid, payload_unit.pid))
        if payload_unit.unit_type == PayloadUnitType.AUDIO and payload_unit.pts is not None:
            if payload_unit.pts <= self._last_pts.get(payload_unit.pid, -1):
                return
            # A gap shows only at its end, when it may be too late to send the first replacement frames.
            min_pts = self._compute_pcr(self._slot) / PCR_PER_TICK + _MIN_REPLACEMENT_LEAD_TIME
            if payload_unit.is_replacement and payload_unit.pts < min_pts:
                return
            self._last_pts[payload_unit.pid] = payload_unit.pts
        is_section = payload_unit.unit_type == PayloadUnitType.SECTION
        packets = (
            packetize_section(payload_unit.pid, payload_unit.data[:-4])
            if is_section
            else packetize_pes(payload_unit.pid, payload_unit.data)
        )
        send_time = (
            -math.inf if payload_unit.pts is None else payload_unit.pts - _LEAD_TIMES[payload_unit.unit_type]
        )
        step = _AUDIO_PACKET_TICKS if payload_unit.unit_type == PayloadUnitType.AUDIO else 0
        self._queues[payload_unit.pid].extend(
            (send_time + step * index, packet) for index, packet in enumerate(_split_packets(packets))
        )

    def drop_backlog(self) -> bool:
        """Clear the queues and return True if they hold more than _MAX_QUEUED_SECONDS of data at the bit
        rate.
        """
        if self.queued_packet_count * TS_PACKET_SIZE * 8 <= _MAX_QUEUED_SECONDS * self._bit_rate:
            return False
        self._queues.clear()
        self._video_queue.clear()
        return True

    def advance(self, ticks: float) -> Iterator[bytes]:
        """Yield the packets of all slots up to the time `ticks`. The first call starts the clock."""
        self._first_pcr = round(ticks * PCR_PER_TICK) if self._first_pcr is None else self._first_pcr
        end = self._get_slot_after(ticks)
        while self._slot < end:
            packets: list[bytes] = []
            while self._slot < end and len(packets) < _MAX_PACKETS_PER_CHUNK:
                packets += (filled := self._fill_slot())
                if not filled:
                    self._slot = max(self._slot, min(self._get_slot_after(self._get_next_deadline()), end))
            yield self._serialize_packets(packets)

    def _get_next_deadline(self) -> float:
        heads = (queue[0][0] for queue in (*self._queues.values(), self._video_queue) if queue)
        return min(self._pcr_deadline, self._table_deadline, *heads)

    def _get_slot_after(self, ticks: float) -> int:
        seconds = (ticks - (self._first_pcr or 0) / PCR_PER_TICK) / TICKS_PER_SECOND
        return math.floor(seconds * self._bit_rate / (8 * DATAGRAM_SIZE)) + 1

    def emit_next_slot(self) -> bytes:
        """Return the packets of the next slot, regardless of the current time."""
        return self._serialize_packets(self._fill_slot())

    def _serialize_packets(self, packets: list[bytes]) -> bytes:
        packet_array = np.frombuffer(bytearray(b"".join(packets)), np.uint8).reshape(-1, TS_PACKET_SIZE)
        return self._counter_writer.write_counters(packet_array).tobytes() if packets else b""

    def _compute_pcr(self, slot: int) -> int:
        elapsed = slot * DATAGRAM_SIZE * 8 * PCR_PER_TICK * TICKS_PER_SECOND // self._bit_rate
        return (self._first_pcr or 0) + elapsed

    def _fill_slot(self) -> list[bytes]:
        pcr, self._slot = self._compute_pcr(self._slot), self._slot + 1
        now, packets = pcr / PCR_PER_TICK, []
        if now >= self._pcr_deadline:
            packets.append(build_pcr_packet(self._video_pid, pcr).tobytes())
            self._pcr_deadline = now + _PCR_INTERVAL - (self._compute_pcr(self._slot) - pcr) / PCR_PER_TICK
        tables = self._queues[PAT_PID]
        if now >= self._table_deadline and not tables:
            tables.extend((now, packet) for packet in self._table_packets)
            self._table_deadline = now + _TABLE_INTERVAL
        for queue in (tables, *self._queues.values(), self._video_queue):
            while queue and queue[0][0] <= now and len(packets) < PACKETS_PER_DATAGRAM:
                packets.append(queue.popleft()[1])
        if self._is_constant_rate or (self._pads_datagrams and packets):
            packets += [NULL_PACKET] * (PACKETS_PER_DATAGRAM - len(packets))
        return packets
