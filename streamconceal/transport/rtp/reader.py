"""Demultiplex an RTP session: a transport stream, or video with separate audio streams."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from streamconceal.errors import InputError
from streamconceal.runtime.logs import log_warning
from streamconceal.transport.model import Datagram, Loss, LossCause
from streamconceal.transport.rtp.audio import AacDepacketizer, RtpAudioTranscoder
from streamconceal.transport.rtp.lip_sync import LipSync, TimestampPair
from streamconceal.transport.rtp.nal_units import PAYLOAD_FORMATS, parse_payload
from streamconceal.transport.rtp.packets import OrderedPacket, RtpPacket
from streamconceal.transport.rtp.protection import RecoveryDelay
from streamconceal.transport.rtp.receiver import RtpReceiver, StreamPacket
from streamconceal.transport.rtp.sdp import MediaDescription, SessionDescription
from streamconceal.transport.rtp.video import MPEG_TS, VIDEO_PID, VideoDepacketizer, probe_encoding
from streamconceal.transport.timestamps import TimestampUnwrapper
from streamconceal.transport.ts.packetizer import build_pes_packet
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme
from streamconceal.transport.ts.reader import BatchObserver, ReaderEvent, SenderChange, TsReader

_ADTS_STREAM_TYPE, _AUDIO_STREAM_ID = 0x0F, 0xC0
_PROBE_TIMEOUT_SECONDS = 20.0
# Delayed packets are output in batches, because the demuxer's cost is mostly per call.
_MAX_OUTPUT_INTERVAL_SECONDS, _MAX_CHUNK_SIZE = 0.08, 1 << 18
_FIRST_DYNAMIC_PAYLOAD_TYPE = 96


class RtpReader:
    """A reader that selects a payload handler from the SDP or, without one, by probing the payloads."""

    def __init__(
        self,
        session: SessionDescription,
        programme_number: int | None,
        reorder_timeout: float,
        recovery_delay: float | None = None,
        on_batch: BatchObserver | None = None,
    ) -> None:
        """`recovery_delay` applies to a session with protection. None selects it automatically."""
        self._media, self._programme_number = session.media, programme_number
        self._on_batch = on_batch
        self._is_protected = session.protection is not None
        self.channel_count, self.max_delay, recovery = 2 * (len(self._media) or 1), 0.0, None
        if protection := session.protection:
            delay = RecoveryDelay.from_live_option(recovery_delay, protection)
            self.max_delay, recovery = delay.seconds + delay.fec_wait_seconds, (protection, delay)
        self._receiver = RtpReceiver(
            reorder_timeout,
            stream_count=self.channel_count // 2,
            is_usable=self._is_usable,
            recovery=recovery,
        )
        self._output_interval = min(_MAX_OUTPUT_INTERVAL_SECONDS, self.max_delay / 6)
        self._last_output_time = -math.inf
        self._video_payload_type = 0
        self._handler: _TsPayloadHandler | _ElementaryPayloadHandler | None = None
        self._first_arrival_time: float | None = None

    @property
    def is_backup_merged(self) -> bool:
        return self._receiver.is_backup_merged

    def pop_requests(self, now: float) -> Iterator[Datagram]:
        return self._receiver.pop_requests(now)

    def feed(self, datagrams: Sequence[Datagram], now: float) -> Iterator[ReaderEvent]:
        for arrival_time, batch in groupby(datagrams, attrgetter("arrival_time")):
            yield from self._dispatch_packets(self._receiver.push_batch(batch), arrival_time)
        if 0 <= now - self._last_output_time < self._output_interval:
            return
        self._last_output_time = now
        yield from self._dispatch_packets(self._receiver.expire(now), now)
        if self._handler:
            yield from self._handler.flush(now)
        elif datagrams:
            if self._first_arrival_time is None:
                self._first_arrival_time = now
            if now - self._first_arrival_time > _PROBE_TIMEOUT_SECONDS:
                raise InputError("the input is not RTP with MPEG-TS, H.264 or HEVC, or it needs its SDP file")

    def finish(self, now: float) -> Iterator[ReaderEvent]:
        yield from self._dispatch_packets(self._receiver.flush(), now)
        if self._handler:
            yield from self._handler.finish(now)

    def _dispatch_packets(self, stream_packets: Iterable[StreamPacket], now: float) -> Iterator[ReaderEvent]:
        for stream_index, ordered_packet in stream_packets:
            if ordered_packet.is_restart and stream_index == 0 and self._handler:
                yield from self._handler.finish(now)
                yield SenderChange.NEW_SENDER
                self._handler = self._first_arrival_time = None
                self._receiver.sender_reports.clear()
            if ordered_packet.recovery_source:
                yield ordered_packet.recovery_source
            if not self._handler and stream_index == 0:
                yield from self._create_handler(ordered_packet.packet)
            if self._handler:
                if stream_index == 0:
                    ordered_packet = ordered_packet.filter_payload([self._video_payload_type])
                yield from self._handler.add_packet(stream_index, ordered_packet, now)

    def _is_usable(self, stream_index: int, packet: RtpPacket) -> bool:
        if self._media and self._media[stream_index].find_format(packet.payload_type):
            return True
        if stream_index:
            return False
        # The first parameter sets may be lost, and their recovery needs the packets that follow them.
        return probe_encoding(packet.payload) is not None or (
            self._is_protected
            and packet.payload_type >= _FIRST_DYNAMIC_PAYLOAD_TYPE
            and any(parse_payload(packet.payload, item) for item in PAYLOAD_FORMATS.values())
        )

    def _create_handler(self, packet: RtpPacket) -> Iterator[Programme]:
        description = self._media[0].find_format(packet.payload_type) if self._media else None
        codec = description.codec if description else probe_encoding(packet.payload)
        self._video_payload_type = packet.payload_type
        if codec == MPEG_TS:
            self._handler = _TsPayloadHandler(self._programme_number, self._on_batch)
        elif codec:
            parameter_sets = description.parameter_sets if description else []
            self._handler = _ElementaryPayloadHandler(
                codec, parameter_sets, self._media[1:], self._receiver.sender_reports
            )
            yield self._handler.programme


class _TsPayloadHandler:
    """A handler for MPEG-TS (RFC 2250). It batches payloads, as the demuxer's cost is mostly per call."""

    def __init__(self, programme_number: int | None, on_batch: BatchObserver | None) -> None:
        self._reader = TsReader(programme_number, _MAX_CHUNK_SIZE, on_batch=on_batch)
        self._payloads: list[bytes] = []
        self._payload_size = 0

    def add_packet(
        self, _stream_index: int, ordered_packet: OrderedPacket, now: float
    ) -> Iterator[ReaderEvent]:
        self._payload_size = len(ordered_packet.packet.payload) or self._payload_size
        if ordered_packet.missing_count:
            yield from self.flush(now)
            yield from self._reader.report_gap(ordered_packet.missing_count, self._payload_size)
        self._payloads.append(ordered_packet.packet.payload)

    def flush(self, now: float) -> Iterator[ReaderEvent]:
        data, self._payloads = b"".join(self._payloads), []
        return self._reader.read_chunk(data, now)

    def finish(self, now: float) -> Iterator[ReaderEvent]:
        yield from self.flush(now)
        yield from self._reader.finish(now)


class _ElementaryPayloadHandler:
    def __init__(
        self,
        codec: str,
        parameter_sets: Sequence[bytes],
        audio_media: Sequence[MediaDescription],
        sender_reports: dict[int, TimestampPair],
    ) -> None:
        self._unwrapper, self._sender_reports = TimestampUnwrapper(), sender_reports
        self._video_depacketizer = VideoDepacketizer(codec, parameter_sets, self._unwrapper)
        self._latest_video: TimestampPair | None = None
        self._audio_formats: dict[tuple[int, int], tuple[AacDepacketizer | RtpAudioTranscoder, LipSync]] = {}
        """The depacketizers by stream index and payload type."""
        for stream_index, media in enumerate(audio_media, 1):
            for description in (media, *media.alternatives):
                try:
                    self._audio_formats[stream_index, description.payload_type] = (
                        (AacDepacketizer if description.codec == "aac" else RtpAudioTranscoder)(description),
                        LipSync(description.clock_rate),
                    )
                except ValueError as error:
                    log_warning("stream_left_out", encoding=description.encoding, cause=error)
        audio_stream_types = {
            VIDEO_PID + stream_index: _ADTS_STREAM_TYPE for stream_index, _ in self._audio_formats
        }
        self.programme = Programme(1, {VIDEO_PID: STREAM_TYPES[codec]} | audio_stream_types)

    def add_packet(
        self, stream_index: int, ordered_packet: OrderedPacket, now: float
    ) -> Iterator[ReaderEvent]:
        if stream_index:
            yield from self._add_audio_packet(stream_index, ordered_packet, now)
            return
        yield from self._video_depacketizer.feed(ordered_packet)
        timestamp, latest = self._video_depacketizer.timestamp, self._latest_video
        if timestamp is not None and (latest is None or timestamp != latest.timestamp):
            self._latest_video = TimestampPair(timestamp, now)

    def _add_audio_packet(
        self, stream_index: int, ordered_packet: OrderedPacket, now: float
    ) -> Iterator[ReaderEvent]:
        packet, pid = ordered_packet.packet, VIDEO_PID + stream_index
        if ordered_packet.missing_count:
            yield Loss(LossCause.RTP_SEQUENCE, 0, pid=pid, packets=ordered_packet.missing_count)
        # Comfort noise and telephone events use the same stream with other payload types.
        audio_format = self._audio_formats.get((stream_index, packet.payload_type))
        if audio_format is None or self._latest_video is None:
            return
        depacketizer, lip_sync = audio_format
        sender_reports = self._sender_reports.get(stream_index), self._sender_reports.get(0)
        ticks = lip_sync.map_to_video_clock(
            TimestampPair(packet.timestamp, now), self._latest_video, sender_reports
        )
        for frame, pts in depacketizer.read_frames(packet.payload, self._unwrapper.unwrap(pid, ticks)):
            yield PayloadUnit(pid, PayloadUnitType.AUDIO, build_pes_packet(_AUDIO_STREAM_ID, frame, pts), pts)

    def flush(self, now: float) -> Iterator[ReaderEvent]:
        return iter(())

    def finish(self, now: float) -> Iterator[ReaderEvent]:
        return self._video_depacketizer.flush()
