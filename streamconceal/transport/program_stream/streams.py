"""Identify the elementary streams of a program stream, which has no table of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from streamconceal.errors import InputError
from streamconceal.runtime.tasks import WarningCallback
from streamconceal.transport.audio_headers import MAX_HEADER_SIZE, parse_sync_header
from streamconceal.transport.format_probe import probe_elementary_codec
from streamconceal.transport.model import Loss
from streamconceal.transport.program_stream.parser import (
    PRIVATE_STREAM_1,
    VIDEO_STREAM_IDS,
    PackHeader,
    PesPacket,
    ProgramStreamParser,
)
from streamconceal.transport.random_access import RandomAccessInput

LPCM, SUBPICTURE = "pcm_dvd", "dvd_subtitle"
_AC3_SYNC, _MPEG_SEQUENCE_HEADER = b"\x0b\x77", b"\0\0\1\xb3"
_AUDIO_PROBE_SIZE, _VIDEO_PROBE_OVERLAP = 1 << 15, 256
_MAX_SCRAMBLED_FRACTION = 0.1


class _SubstreamFormat(NamedTuple):
    codec: str
    header_size: int
    """The number of payload bytes to remove. LPCM keeps its header, which has the format."""


_SUBSTREAM_FORMATS = {
    substream_id: _SubstreamFormat(codec, header_size)
    for first, stop, codec, header_size in (
        (0x20, 0x40, SUBPICTURE, 1),
        (0x80, 0x88, "ac3", 4),
        (0x88, 0x90, "dca", 4),
        (0xA0, 0xA8, LPCM, 0),
        (0xC0, 0xD0, "eac3", 4),
    )
    for substream_id in range(first, stop)
}


def iter_stream_events(recording: RandomAccessInput) -> Iterator[PackHeader | PesPacket | Loss]:
    """Yield the events of `recording`. A DVD substream gets the stream ID 0xBD00 plus its substream ID."""
    has_substreams: bool | None = None
    for event in ProgramStreamParser(recording).iter_events():
        if isinstance(event, PesPacket) and event.stream_id == PRIVATE_STREAM_1 and event.payload:
            if has_substreams is None:
                # DVB recorders store AC-3 without a substream header.
                has_substreams = not event.payload.startswith(_AC3_SYNC)
            if has_substreams:
                _, header_size = _SUBSTREAM_FORMATS.get(event.payload[0], ("", 0))
                yield event._replace(
                    stream_id=PRIVATE_STREAM_1 << 8 | event.payload[0], payload=event.payload[header_size:]
                )
                continue
        yield event


def _probe_audio_codec(data: bytes) -> str | None:
    """Return the codec of the first three consecutive frame headers in `data`."""
    for start in range(len(data)):
        offset, codecs = start, list[str]()
        while len(codecs) < 3 and (header := parse_sync_header(data[offset : offset + MAX_HEADER_SIZE])):
            offset += header.size
            codecs.append(header.codec)
        if len(set(codecs)) == 1 and (len(codecs) == 3 or (start, offset) == (0, len(data))):
            return codecs[0]
    return None


@dataclass
class _StreamProbe:
    packet_count: int = 0
    scrambled_count: int = 0
    data: bytes = b""
    video_codec: str | None = None
    has_mpeg_sequence_header: bool = False

    def add_packet(self, packet: PesPacket) -> None:
        self.packet_count += 1
        self.scrambled_count += packet.is_scrambled
        if packet.stream_id not in VIDEO_STREAM_IDS:
            self.data += packet.payload if len(self.data) < _AUDIO_PROBE_SIZE else b""
        elif self.video_codec is None:
            self.data = self.data[-_VIDEO_PROBE_OVERLAP:] + packet.payload
            self.video_codec = probe_elementary_codec(self.data)
            self.has_mpeg_sequence_header |= _MPEG_SEQUENCE_HEADER in self.data

    def detect_codec(self, stream_id: int) -> str | None:
        if stream_id in VIDEO_STREAM_IDS:
            return self.video_codec
        if stream_id >> 8:
            return (
                _SUBSTREAM_FORMATS[stream_id & 0xFF].codec if stream_id & 0xFF in _SUBSTREAM_FORMATS else None
            )
        return _probe_audio_codec(self.data)


def probe_streams(recording: RandomAccessInput, on_warning: WarningCallback) -> dict[int, str]:
    """Return the codec of each supported stream by stream ID, with the video first."""
    probes: defaultdict[int, _StreamProbe] = defaultdict(_StreamProbe)
    for event in iter_stream_events(recording):
        if isinstance(event, PesPacket):
            probes[event.stream_id].add_packet(event)
    videos = [probe for stream_id, probe in probes.items() if stream_id in VIDEO_STREAM_IDS]
    if not videos:
        raise InputError("the program stream has no video")
    main_video = max(videos, key=lambda probe: probe.packet_count)
    if main_video.scrambled_count > _MAX_SCRAMBLED_FRACTION * main_video.packet_count:
        raise InputError("the video is scrambled")
    if main_video.video_codec is None:
        name = "MPEG-1 video" if main_video.has_mpeg_sequence_header else "the program stream's video codec"
        raise InputError(f"{name} is not supported; H.264, HEVC and MPEG-2 are")
    codecs = {}
    for stream_id in sorted(probes, key=lambda stream_id: (stream_id not in VIDEO_STREAM_IDS, stream_id)):
        probe = probes[stream_id]
        codec = probe.detect_codec(stream_id)
        # A corrupt stream ID creates a stream of one packet.
        is_spurious = probe.packet_count == 1 and any(
            other_id >> 3 == stream_id >> 3 and other.packet_count > 1 for other_id, other in probes.items()
        )
        if codec and (codec == SUBPICTURE or not is_spurious):
            codecs[stream_id] = codec
        else:
            on_warning(f"Omitting stream 0x{stream_id:X} of the program stream: its codec is not supported.")
    return codecs
