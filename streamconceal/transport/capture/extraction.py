"""Extract a transport stream from a pcap or pcapng capture of RTP or UDP."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO

import numpy as np

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.model import to_annex_b
from streamconceal.runtime.tasks import WarningCallback, ignore_warning
from streamconceal.transport.capture.datagrams import DatagramExtractor, UdpDatagram
from streamconceal.transport.capture.flows import FlowSelection, select_video_flow
from streamconceal.transport.capture.records import iter_records
from streamconceal.transport.capture.redundancy import SourceKey
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import (
    TICKS_PER_SECOND,
    TS_PACKET_SIZE,
    Datagram,
    Fragment,
    Loss,
    LossCause,
    RecoverySource,
)
from streamconceal.transport.rtp.packets import OrderedPacket, parse_rtp
from streamconceal.transport.rtp.protection import RecoveryDelay
from streamconceal.transport.rtp.receiver import RtpReceiver
from streamconceal.transport.rtp.video import MPEG_TS, VIDEO_PID, VideoDepacketizer
from streamconceal.transport.ts.packetizer import (
    PCR_PER_TICK,
    VIDEO_STREAM_ID,
    ContinuityCounterWriter,
    build_pcr_packet,
    build_pes_packet,
    build_psi_packets,
    packetize_pes,
)
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme

# A capture has no latency constraint, so the timeout is much longer than for live input.
_REORDER_TIMEOUT_SECONDS, _RECOVERY_DELAY_SECONDS = 0.5, 5.0
_INITIAL_SORT_COUNT = 32
_PCR_LEAD_TICKS = TICKS_PER_SECOND // 2
_PCR_INTERVAL_TICKS = TICKS_PER_SECOND // 25


def _select_datagrams(datagrams: Iterable[UdpDatagram], selection: FlowSelection) -> Iterator[Datagram]:
    for sender, destination, payload, arrival_time in datagrams:
        if (path := selection.fec_paths.get((sender, destination))) is not None:
            yield Datagram(0, payload, arrival_time, sender, path, is_fec=True)
        elif (packet := parse_rtp(payload)) and (
            key := SourceKey(sender, destination, packet.ssrc)
        ) in selection.paths:
            yield Datagram(0, payload, arrival_time, sender, selection.paths[key])


def _reorder_packets(
    datagrams: Iterable[UdpDatagram], selection: FlowSelection, recovered_counts: Counter[RecoverySource]
) -> Iterator[OrderedPacket]:
    """Yield the RTP packets of the selected sources. Payloads other than the video are removed."""
    recovery = None
    if protection := selection.protection:
        recovery = protection, RecoveryDelay(_RECOVERY_DELAY_SECONDS, math.inf if protection.has_fec else 0)
    # The selected sources of a path are not concurrent, so each takes over immediately.
    receiver = RtpReceiver(
        _REORDER_TIMEOUT_SECONDS,
        initial_sort_count=_INITIAL_SORT_COUNT,
        takeover_timeout=0,
        recovery=recovery,
    )
    stream_packets = chain.from_iterable(map(receiver.push, _select_datagrams(datagrams, selection)))
    for _, ordered_packet in chain(stream_packets, receiver.flush()):
        if ordered_packet.recovery_source:
            recovered_counts[ordered_packet.recovery_source] += 1
        yield ordered_packet.filter_payload(selection.payload_types)


class _TsVideoWriter:
    """A muxer for RTP video as a single-programme TS. A loss becomes a continuity counter gap."""

    def __init__(self, output_file: BinaryIO, codec: str) -> None:
        self._output_file, self._counter_writer = output_file, ContinuityCounterWriter()
        self._psi_packets = build_psi_packets(Programme(1, {VIDEO_PID: STREAM_TYPES[codec]}), VIDEO_PID)
        self._syntax = SYNTAXES[codec]()
        self._fragments: list[Fragment] = []
        self._last_pcr_base: int | None = None

    def add_fragment(self, fragment: Fragment) -> None:
        if fragment.payload_unit_start or fragment.follows_gap:
            self.flush()
        self._fragments.append(fragment)

    def _write_packets(self, packets: np.ndarray) -> None:
        self._output_file.write(self._counter_writer.write_counters(packets).tobytes())

    def _write_pcrs(self, pts: int) -> None:
        """Write the PCRs that are due before the picture at `pts`, and the PSI before every fifth one."""
        first_pcr_base = target_pcr_base = pts - _PCR_LEAD_TICKS
        is_continuous = False
        if self._last_pcr_base is not None and target_pcr_base - self._last_pcr_base < 10 * TICKS_PER_SECOND:
            first_pcr_base, is_continuous = self._last_pcr_base + _PCR_INTERVAL_TICKS, True
        for pcr_base in range(first_pcr_base, target_pcr_base + 1, _PCR_INTERVAL_TICKS):
            if not is_continuous or pcr_base // _PCR_INTERVAL_TICKS % 5 == 0:
                self._write_packets(self._psi_packets)
            self._write_packets(build_pcr_packet(VIDEO_PID, pcr_base * PCR_PER_TICK))
            self._last_pcr_base = pcr_base

    def flush(self) -> None:
        fragments, self._fragments = self._fragments, []
        if not fragments:
            return
        # Remove the extra start codes and delimiters that the depacketizer inserts to reduce live latency.
        first, nal_units = fragments[0], b"".join(fragment.data for fragment in fragments).split(START_CODE)
        retained_nal_units = [
            nal_unit
            for index, nal_unit in enumerate(nal_units[1:])
            if nal_unit and not (index and self._syntax.is_delimiter(nal_unit))
        ]
        data = to_annex_b(retained_nal_units) or bytes(1)
        if first.payload_unit_start and first.pts is not None:
            self._write_pcrs(first.pts)
        packets = packetize_pes(
            VIDEO_PID,
            build_pes_packet(VIDEO_STREAM_ID, data, first.pts) if first.payload_unit_start else data,
        )
        packets[0, 1] &= 0xFF if first.payload_unit_start else 0xBF
        if first.follows_gap:
            self._counter_writer.write_counters(packets[:1].copy())
        self._write_packets(packets)


def extract_transport_stream(
    capture: BinaryIO, output_file: BinaryIO, on_warning: WarningCallback
) -> DeclaredLosses:
    """Write the video flow of `capture` as TS.

    Return the losses that the continuity counters can miss, and the numbers of recovered packets.
    """
    selection = select_video_flow(iter_records(capture, ignore_warning))
    on_warning("Byte offsets refer to the stream that was extracted from the capture.")
    if selection.ignored_count:
        on_warning(
            f"The capture contains {selection.ignored_count} more RTP or MPEG-TS flows, which were ignored."
        )
    datagrams = DatagramExtractor().iter_datagrams(iter_records(capture, on_warning))
    losses, recovered_counts = [], Counter[RecoverySource]()
    packets = _reorder_packets(datagrams, selection, recovered_counts)
    if not selection.is_rtp:
        output_file.writelines(
            payload
            for sender, destination, payload, _ in datagrams
            if SourceKey(sender, destination, None) in selection.paths
        )
    elif selection.encoding == MPEG_TS:
        payload_size = 0
        for ordered_packet in packets:
            payload_size = len(ordered_packet.packet.payload) or payload_size
            if ordered_packet.missing_count * payload_size >= 16 * TS_PACKET_SIZE:
                losses.append(
                    Loss(LossCause.RTP_SEQUENCE, output_file.tell(), packets=ordered_packet.missing_count)
                )
            output_file.write(ordered_packet.packet.payload)
    else:
        depacketizer = VideoDepacketizer(selection.encoding)
        writer = _TsVideoWriter(output_file, selection.encoding)
        events = chain.from_iterable(map(depacketizer.feed, packets))
        for event in chain(events, depacketizer.flush()):
            if isinstance(event, Fragment):
                writer.add_fragment(event)
        writer.flush()
    output_file.flush()
    return DeclaredLosses(losses, recovered_packets=dict(sorted(recovered_counts.items())))
