"""Detect the payload format of each UDP flow in a capture, and select the video to extract.

Formats are detected per flow, because a single datagram of a transport stream can parse as RTP.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from streamconceal.errors import InputError
from streamconceal.transport.capture.datagrams import Address, DatagramExtractor, UdpDatagram
from streamconceal.transport.capture.records import Record
from streamconceal.transport.capture.redundancy import Flow, RedundancyProbe, SourceKey
from streamconceal.transport.rtp.nal_units import PAYLOAD_FORMATS, parse_payload
from streamconceal.transport.rtp.packets import RtpPacket, parse_rtp
from streamconceal.transport.rtp.protection import BACKUP_PATH, Protection
from streamconceal.transport.rtp.video import MPEG_TS, probe_encoding
from streamconceal.transport.ts.packets import detect_stride

_TS_SAMPLE_SIZE, _MAX_TS_SAMPLES = 4096, 8
_MAX_VALIDATED_PACKETS, _MIN_VALID_FRACTION = 256, 0.75
_MAX_UNCONFIRMED_SOURCES = 64
_IDLE_SECONDS = 5.0
_SRT_HEADER_SIZE = 16
_START_KEY = attrgetter("start")


class _TsDetector:
    """A detector for TS packets in concatenated payloads, whose sizes need not be multiples of 188."""

    def __init__(self) -> None:
        self._sample, self._sample_count, self._is_detected = b"", 0, False

    def add_payload(self, payload: bytes) -> None:
        if not self._is_detected and self._sample_count < _MAX_TS_SAMPLES:
            self._sample += payload
            if len(self._sample) >= _TS_SAMPLE_SIZE:
                self._is_detected = detect_stride(self._sample) is not None
                self._sample, self._sample_count = b"", self._sample_count + 1

    @property
    def is_ts(self) -> bool:
        return self._is_detected or (not self._sample_count and detect_stride(self._sample) is not None)


class _PayloadTypeProbe:
    def __init__(self) -> None:
        self._ts_detector = _TsDetector()
        self._probed_encoding: str | None = None
        self._packet_count, self._valid_counts = 0, Counter[str]()

    def add_payload(self, payload: bytes) -> None:
        self._ts_detector.add_payload(payload)
        if self._probed_encoding not in PAYLOAD_FORMATS:
            self._probed_encoding = probe_encoding(payload)
        if payload and self._packet_count < _MAX_VALIDATED_PACKETS:
            self._packet_count += 1
            self._valid_counts.update(
                codec for codec, format in PAYLOAD_FORMATS.items() if parse_payload(payload, format)
            )

    @property
    def encoding(self) -> str | None:
        if self._ts_detector.is_ts:
            return MPEG_TS
        # In audio or encrypted payloads, a few resemble a parameter set by coincidence.
        valid_count = self._valid_counts[self._probed_encoding or ""]
        return self._probed_encoding if valid_count > _MIN_VALID_FRACTION * self._packet_count else None


@dataclass
class _Activity:
    size: int = 0
    packet_count: int = 0
    index_ranges: list[range] = field(default_factory=list)
    """The ranges of datagram indices in which the sender was not idle."""
    last_arrival_time: float = 0.0

    def add_datagram(self, index: int, datagram: UdpDatagram) -> None:
        is_continuous = self.index_ranges and datagram.arrival_time - self.last_arrival_time < _IDLE_SECONDS
        self.index_ranges.append(range(self.index_ranges.pop().start if is_continuous else index, index + 1))
        self.size, self.packet_count = self.size + len(datagram.payload), self.packet_count + 1
        self.last_arrival_time = datagram.arrival_time

    def is_concurrent(self, sorted_ranges: list[range]) -> bool:
        """Return whether the sender is active in one of the disjoint `sorted_ranges`."""
        for index_range in self.index_ranges:
            position = bisect_left(sorted_ranges, index_range.stop, key=_START_KEY)
            if position and sorted_ranges[position - 1].stop > index_range.start:
                return True
        return False


class _RtpSourceProbe:
    def __init__(self) -> None:
        self.activity = _Activity()
        self.payload_types = defaultdict[int, _PayloadTypeProbe](_PayloadTypeProbe)


class _Stream(NamedTuple):
    """A flow of plain MPEG-TS, or one RTP source of a flow."""

    key: SourceKey
    encoding: str | None
    payload_types: frozenset[int]
    activity: _Activity


class _FlowProbe:
    def __init__(self) -> None:
        self._activity, self._ts_detector = _Activity(), _TsDetector()
        self._unconfirmed_sources: dict[int, _RtpSourceProbe] = {}
        self._rtp_sources: dict[int, _RtpSourceProbe] = {}
        self._last_srt_header, self._srt_packet_count = bytes(_SRT_HEADER_SIZE), 0

    def add_datagram(self, index: int, datagram: UdpDatagram) -> None:
        self._activity.add_datagram(index, datagram)
        self._ts_detector.add_payload(datagram.payload)
        if packet := parse_rtp(datagram.payload):
            source = self._find_rtp_source(packet)
            source.activity.add_datagram(index, datagram)
            source.payload_types[packet.payload_type].add_payload(packet.payload)
        # An SRT data packet starts with a 31-bit sequence number, and its header ends with the socket ID.
        header = datagram.payload[:_SRT_HEADER_SIZE]
        if len(header) == _SRT_HEADER_SIZE and header[0] < 0x80:
            sequence_step = int.from_bytes(header[:4]) - int.from_bytes(self._last_srt_header[:4])
            self._srt_packet_count += sequence_step == 1 and header[12:] == self._last_srt_header[12:]
            self._last_srt_header = header

    def _find_rtp_source(self, packet: RtpPacket) -> _RtpSourceProbe:
        """Confirm a source at its second packet, because a quarter of all random data parses as RTP."""
        if source := self._rtp_sources.get(packet.ssrc) or self._unconfirmed_sources.pop(packet.ssrc, None):
            return self._rtp_sources.setdefault(packet.ssrc, source)
        if len(self._unconfirmed_sources) == _MAX_UNCONFIRMED_SOURCES:
            del self._unconfirmed_sources[next(iter(self._unconfirmed_sources))]
        return self._unconfirmed_sources.setdefault(packet.ssrc, _RtpSourceProbe())

    @property
    def datagram_count(self) -> int:
        return self._activity.packet_count

    @property
    def is_srt(self) -> bool:
        return 4 * self._srt_packet_count > self._activity.packet_count

    def list_streams(self, sender: Address, destination: Address) -> list[_Stream]:
        if self.is_srt:
            return []
        if 2 * sum(source.activity.size for source in self._rtp_sources.values()) <= self._activity.size:
            stream = _Stream(SourceKey(sender, destination, None), MPEG_TS, frozenset(), self._activity)
            return [stream] if self._ts_detector.is_ts else []
        streams = []
        for ssrc, source in self._rtp_sources.items():
            encodings = {payload_type: probe.encoding for payload_type, probe in source.payload_types.items()}
            encoding = next(filter(None, encodings.values()), None)
            payload_types = frozenset(key for key, value in encodings.items() if value == encoding)
            streams.append(
                _Stream(SourceKey(sender, destination, ssrc), encoding, payload_types, source.activity)
            )
        return streams


class FlowSelection(NamedTuple):
    encoding: str
    is_rtp: bool
    payload_types: frozenset[int]
    paths: dict[SourceKey, int]
    """The path of each source of the video and of its retransmissions."""
    fec_paths: dict[Flow, int]
    protection: Protection | None
    ignored_count: int
    """The number of other RTP or MPEG-TS flows."""


def _add_unless_concurrent(stream: _Stream, sorted_ranges: list[range]) -> bool:
    if stream.activity.is_concurrent(sorted_ranges):
        return False
    for index_range in stream.activity.index_ranges:
        insort(sorted_ranges, index_range, key=_START_KEY)
    return True


def _assign_paths(streams: list[_Stream], largest: _Stream, probe: RedundancyProbe) -> dict[SourceKey, int]:
    """Give path 0 to `largest` and its replacements, and higher paths to the sources that duplicate them."""
    ranges_by_path: list[list[range]] = [[] for _ in range(BACKUP_PATH)]
    paths = {
        stream.key: 0
        for stream in streams
        if (stream.key.destination, stream.encoding) == (largest.key.destination, largest.encoding)
        and (stream.key.ssrc is None) == (largest.key.ssrc is None)
        and _add_unless_concurrent(stream, ranges_by_path[0])
    }
    for stream in streams:
        if stream.key not in paths and any(probe.is_duplicate(stream.key, key) for key in paths):
            for path in range(1, BACKUP_PATH):
                if _add_unless_concurrent(stream, ranges_by_path[path]):
                    paths[stream.key] = path
                    break
    return paths


def select_video_flow(records: Iterable[Record]) -> FlowSelection:
    """Select the largest video stream, its replacements after sender restarts, and their redundant flows."""
    extractor, flows = DatagramExtractor(), defaultdict[Flow, _FlowProbe](_FlowProbe)
    probe = RedundancyProbe()
    for index, datagram in enumerate(extractor.iter_datagrams(records)):
        flows[datagram.sender, datagram.destination].add_datagram(index, datagram)
        probe.add_datagram(datagram)
    fec_flows = {key for key, flow in flows.items() if probe.is_fec_flow(key, flow.datagram_count)}
    streams = [
        stream for key, flow in flows.items() if key not in fec_flows for stream in flow.list_streams(*key)
    ]
    streams.sort(key=lambda stream: stream.activity.size, reverse=True)
    videos = [stream for stream in streams if stream.encoding]
    if not videos or not (encoding := videos[0].encoding):
        cause = _describe_contents(extractor, flows.values(), has_rtp=bool(streams))
        raise InputError(f"the capture holds no usable video: {cause}")
    largest = videos[0]
    paths = _assign_paths(streams, largest, probe)
    selected = [stream for stream in videos if stream.key in paths]
    fec_paths = {}
    for flow in fec_flows:
        protected_keys = probe.find_protected_sources(flow, [stream.key for stream in videos])
        if protected_paths := [paths[key] for key in protected_keys if key in paths]:
            fec_paths[flow] = min(protected_paths)
    has_duplicates = any(paths.values()) or probe.is_duplicate(largest.key, largest.key)
    payload_types = frozenset[int]().union(*(stream.payload_types for stream in selected))
    retransmission_types = {}
    for stream in selected:
        for key, payload_type in probe.find_retransmissions(stream.key).items():
            if payload_type not in payload_types:
                paths.setdefault(key, paths[stream.key])
                retransmission_types[0, payload_type] = min(stream.payload_types)
    is_protected = has_duplicates or fec_paths or retransmission_types
    return FlowSelection(
        encoding,
        largest.key.ssrc is not None,
        payload_types,
        paths,
        fec_paths,
        Protection(bool(fec_paths), retransmission_types) if is_protected else None,
        sum(stream.key not in paths for stream in streams) + len(fec_flows) - len(fec_paths),
    )


def _describe_contents(extractor: DatagramExtractor, flows: Iterable[_FlowProbe], *, has_rtp: bool) -> str:
    if any(flow.is_srt for flow in flows):
        return "it contains SRT (Secure Reliable Transport), which is not supported"
    if extractor.snapshot_length:
        return f"its packets are truncated to {extractor.snapshot_length} bytes; capture with `tcpdump -s 0`"
    if has_rtp:
        return "its RTP is encrypted, or is not MPEG-TS, H.264 or HEVC, or lacks in-band parameter sets"
    if extractor.unsupported_link_types:
        return f"link type {min(extractor.unsupported_link_types)} is not supported"
    tcp_note = ", and video over TCP is not supported" if extractor.has_tcp else ""
    return f"it contains no MPEG-TS or RTP over UDP{tcp_note}"
