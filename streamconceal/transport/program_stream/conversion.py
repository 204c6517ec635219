"""Convert a program stream to a transport stream with the same payloads and timestamps.

FFmpeg's demuxer joins the bytes around damage and gives its frames no unique offsets, so it is not used.
"""

from typing import BinaryIO

import numpy as np

from streamconceal.runtime.tasks import WarningCallback
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TICKS_PER_SECOND, TS_PACKET_SIZE, Loss
from streamconceal.transport.program_stream.parser import (
    PRIVATE_STREAM_1,
    VIDEO_STREAM_IDS,
    PackHeader,
    PesPacket,
)
from streamconceal.transport.program_stream.payloads import (
    LpcmConverter,
    PayloadConverter,
    SubpictureAssembler,
)
from streamconceal.transport.program_stream.streams import (
    LPCM,
    SUBPICTURE,
    iter_stream_events,
    probe_streams,
)
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.timestamps import compute_pts_delta
from streamconceal.transport.ts.descriptors import PRIVATE_DATA, SUBPICTURE_DESCRIPTOR
from streamconceal.transport.ts.packetizer import (
    PCR_PER_TICK,
    ContinuityCounterWriter,
    build_pcr_packet,
    build_pes_packet,
    build_psi_packets,
    packetize_pes,
)
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme

_FIRST_PID = 0x100
_PCR_INTERVAL_TICKS = TICKS_PER_SECOND // 25
_PCRS_PER_PSI = 3
_BATCH_PACKET_COUNT = 4096
_MIN_VIDEO_LOSS_SIZE = 4096
_PMT_ENTRIES = {
    **{codec: (stream_type, b"") for codec, stream_type in STREAM_TYPES.items()},
    **dict.fromkeys(("mp1", "mp2", "mp3"), (0x03, b"")),
    "aac": (0x0F, b""),
    "aac_latm": (0x11, b""),
    "ac3": (0x81, b"\x05\x04AC-3"),
    "eac3": (0x87, b"\x05\x04EAC3"),
    "dca": (PRIVATE_DATA, b"\x7b\x00"),
    LPCM: (0x80, b""),
    SUBPICTURE: (PRIVATE_DATA, SUBPICTURE_DESCRIPTOR),
}
"""The stream type and the descriptors of each codec."""
_BLU_RAY_REGISTRATION = b"\x05\x04HDMV"
_CONVERTERS = {LPCM: LpcmConverter, SUBPICTURE: SubpictureAssembler}


class _TsWriter:
    def __init__(self, file: BinaryIO, codecs: dict[int, str]) -> None:
        self._file, self._counter_writer = file, ContinuityCounterWriter()
        self._pids = {stream_id: pid for pid, stream_id in enumerate(codecs, _FIRST_PID)}
        self._converters = {
            stream_id: _CONVERTERS.get(codec, PayloadConverter)() for stream_id, codec in codecs.items()
        }
        entries = {self._pids[stream_id]: _PMT_ENTRIES[codec] for stream_id, codec in codecs.items()}
        descriptors: dict[int | None, bytes] = {pid: entry[1] for pid, entry in entries.items()}
        descriptors[None] = _BLU_RAY_REGISTRATION if LPCM in codecs.values() else b""
        programme = Programme(1, {pid: entry[0] for pid, entry in entries.items()}, descriptors)
        self._psi_packets = build_psi_packets(programme, _FIRST_PID)
        self._batch: list[np.ndarray] = []
        self._packet_count = self._written_count = self._pcr_count = 0
        self._last_pcr_base: int | None = None
        self._started_ids: set[int] = set()
        self._truncated_pid: int | None = None
        self._other_size = self._max_other_size = 0
        """The number of payload bytes since the last video packet, and its maximum."""
        self.losses: list[Loss] = []
        self._add_packets(self._psi_packets)

    def _add_packets(self, packets: np.ndarray) -> None:
        self._batch.append(packets)
        self._packet_count += len(packets)
        if self._packet_count - self._written_count >= _BATCH_PACKET_COUNT:
            self._write_batch()

    def _write_batch(self) -> None:
        if self._batch:
            self._file.write(self._counter_writer.write_counters(np.concatenate(self._batch)).data)
        self._batch, self._written_count = [], self._packet_count

    def _add_pcr(self, base: int) -> None:
        self._pcr_count, self._last_pcr_base = self._pcr_count + 1, base
        self._add_packets(build_pcr_packet(_FIRST_PID, base * PCR_PER_TICK))
        if not self._pcr_count % _PCRS_PER_PSI:
            self._add_packets(self._psi_packets)

    def add_pack_header(self, header: PackHeader) -> None:
        last_base = self._last_pcr_base
        step = -1 if last_base is None else compute_pts_delta(header.scr, last_base)
        if last_base is None or not 0 <= step <= MAX_OUTAGE_SECONDS * TICKS_PER_SECOND:
            self._add_pcr(header.scr)
            return
        for base in range(last_base + _PCR_INTERVAL_TICKS, last_base + step + 1, _PCR_INTERVAL_TICKS):
            self._add_pcr(base)

    def _add_converted_packet(self, packet: PesPacket) -> None:
        stream_id, pts, dts, payload, _, _ = packet
        pid = self._pids[stream_id]
        if stream_id in VIDEO_STREAM_IDS and pts is None and stream_id in self._started_ids:
            # A video PES packet has no size limit, so the previous one continues.
            packets = packetize_pes(pid, payload)
            packets[0, 1] &= 0xBF
        else:
            self._started_ids.add(stream_id)
            packets = packetize_pes(
                pid, build_pes_packet(PRIVATE_STREAM_1 if stream_id >> 8 else stream_id, payload, pts, dts)
            )
        self._add_packets(packets)

    def add_pes_packet(self, packet: PesPacket) -> None:
        is_main_video = self._pids.get(packet.stream_id) == _FIRST_PID
        self._other_size = 0 if is_main_video else self._other_size + len(packet.payload)
        self._max_other_size = max(self._max_other_size, self._other_size)
        self._truncated_pid = self._pids.get(packet.stream_id) if packet.is_truncated else None
        if packet.stream_id in self._converters and packet.payload:
            for converted_packet in self._converters[packet.stream_id].convert(packet):
                self._add_converted_packet(converted_packet)

    def add_loss(self, loss: Loss) -> None:
        """Record `loss` for each PID that it certainly affects. Decoding finds its effect on the others."""
        affects_video = loss.size > _MIN_VIDEO_LOSS_SIZE + 2 * self._max_other_size
        pids = [pid for pid in {self._truncated_pid, _FIRST_PID if affects_video else None} if pid]
        offset, self._truncated_pid = self._packet_count * TS_PACKET_SIZE, None
        self.losses += [Loss(loss.cause, offset, pid=pid) for pid in sorted(pids)] or [
            Loss(loss.cause, offset)
        ]

    def finish(self) -> None:
        for converter in self._converters.values():
            for packet in converter.flush():
                self._add_converted_packet(packet)
        # A reader reports a loss at the packet that follows it.
        self._add_packets(self._psi_packets)
        self._write_batch()
        self._file.flush()


def convert_program_stream(
    recording: RandomAccessInput, file: BinaryIO, on_warning: WarningCallback
) -> list[Loss]:
    """Write `recording` to `file` as a transport stream, and return its losses with offsets in `file`."""
    writer = _TsWriter(file, probe_streams(recording, on_warning))
    for event in iter_stream_events(recording):
        if isinstance(event, PackHeader):
            writer.add_pack_header(event)
        elif isinstance(event, PesPacket):
            writer.add_pes_packet(event)
        else:
            writer.add_loss(event)
    writer.finish()
    return writer.losses
