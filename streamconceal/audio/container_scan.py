"""Check the audio tracks of an MP4 or Matroska file by decoding them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import av

from streamconceal.audio.gaps import AudioScan, GapDetector
from streamconceal.libav.packets import create_padded_packet
from streamconceal.libav.rationals import to_fraction
from streamconceal.transport.audio_decoding import (
    STRICT_DECODER_OPTIONS,
    SYNC_FRAME_CODECS,
    decode_intact_packet,
)
from streamconceal.transport.audio_headers import find_complete_frames, parse_sync_header
from streamconceal.transport.audio_parser import AudioFrame
from streamconceal.transport.containers import iter_packets, open_container
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.random_access import RandomAccessInput

PacketKey = tuple[int, int]
"""The offset of a packet, and its index among the laced packets that share that offset."""


class PacketRange(NamedTuple):
    adjacent_key: PacketKey
    """The intact packet before the gap, or after it if `is_at_start`."""
    is_at_start: bool
    corrupt_keys: tuple[PacketKey, ...]


def get_packet_key(packet: av.Packet, previous_key: PacketKey | None) -> PacketKey:
    offset = packet.pos or 0
    return offset, previous_key[1] + 1 if previous_key and previous_key[0] == offset else 0


def trim_packet(packet: av.Packet) -> av.Packet:
    """Remove the corrupt samples that FFmpeg's AC-3 and MPEG audio parsers attach to an intact one."""
    codec = packet.stream.codec_context.codec.canonical_name if packet.stream else None
    if codec not in SYNC_FRAME_CODECS:
        return packet
    data = bytes(packet)
    byte_range = find_complete_frames(data)
    if len(byte_range) in (0, len(data)):
        return packet
    trimmed = create_padded_packet(data[byte_range.start : byte_range.stop])
    trimmed.stream, trimmed.time_base = packet.stream, packet.time_base
    trimmed.duration, trimmed.is_keyframe = packet.duration, True
    if packet.pts is not None:
        trimmed.pts = trimmed.dts = packet.pts + round(byte_range.start / len(byte_range)) * (
            packet.duration or 0
        )
    return trimmed


class _ContainerAudioScanner:
    def __init__(self, recording: RandomAccessInput, stream: av.AudioStream, *, conceal: bool) -> None:
        self._recording, self._stream, self._decoder = recording, stream, stream.codec_context
        # Frames must keep their coded duration, which an edit list or a codec delay would shorten.
        self._decoder.options = {**STRICT_DECODER_OPTIONS, "flags2": "+skip_manual"}
        self._codec = self._decoder.codec.canonical_name.replace("dts", "dca")
        self._configuration = self._decoder.extradata or b""
        self._ticks_per_unit = float((to_fraction(stream.time_base) or 0) * TICKS_PER_SECOND)
        self._detector = GapDetector[PacketRange](conceal=conceal)
        self._key: PacketKey | None = None
        self._intact_key: PacketKey = (0, 0)
        self._corrupt_keys: list[PacketKey] = []
        self._corrupt_count = 0
        self._first_pts: float | None = None
        self._ends_with_zeros = self._has_reliable_step = self._is_trimmed = False

    def check_packet(self, packet: av.Packet) -> None:
        self._key = key = get_packet_key(packet, self._key)
        size, packet_pts, packet = packet.size, packet.pts, trim_packet(packet)
        data, detector = bytes(packet), self._detector
        follows_trimmed_packet, self._is_trimmed = self._is_trimmed, len(data) < size
        if self._first_pts is None and packet_pts is not None:
            self._first_pts = packet_pts * self._ticks_per_unit
        if self._is_false_sync(data) or (frames := decode_intact_packet(self._decoder, packet)) is None:
            self._corrupt_keys.append(key)
            self._corrupt_count, self._ends_with_zeros = self._corrupt_count + 1, data.endswith(bytes(4))
            return
        if not (decoded := [frame for frame in frames if frame.sample_rate and frame.samples]):
            self._has_reliable_step = False
            return
        frame, previous = AudioFrame(data, decoded, self._codec, self._configuration), detector.previous
        if packet.pts is not None:
            frame.pts = packet.pts * self._ticks_per_unit
        elif previous:
            frame.pts = previous.pts + previous.duration * (1 + len(self._corrupt_keys))
        if previous is None:
            self._add_end_gap(key, frame)
        elif self._corrupt_keys or (self._has_reliable_step and not packet.is_discard):
            location = PacketRange(self._intact_key, False, tuple(self._corrupt_keys))
            has_loss = (
                follows_trimmed_packet
                or self._is_trimmed
                or self._recording.has_gap(self._intact_key[0], key[0])
            )
            detector.check_step(location, frame, len(self._corrupt_keys), has_loss=has_loss)
        detector.add_frame(frame)
        self._intact_key, self._corrupt_keys, self._has_reliable_step = key, [], not packet.is_discard

    def _is_false_sync(self, data: bytes) -> bool:
        """Return whether `data` was cut from corrupt samples, and has another format than the last frame."""
        previous = self._detector.previous
        if not (self._is_trimmed and previous and (header := parse_sync_header(data))):
            return False
        return not header.has_same_format(parse_sync_header(previous.data))

    def _add_end_gap(self, adjacent_key: PacketKey, next_frame: AudioFrame | None) -> None:
        """Record the corrupt packets at one end of the track. A single one is a recording's partial frame."""
        count = len(self._corrupt_keys)
        if next_frame and self._first_pts is not None and (count or self._is_trimmed):
            # FFmpeg's parser joins corrupt samples with each other and with the next intact one.
            count = max(count, round((next_frame.pts - self._first_pts) / next_frame.duration))
        if count:
            count = count if count > 1 or self._ends_with_zeros else 0
            location = PacketRange(adjacent_key, next_frame is not None, tuple(self._corrupt_keys))
            self._detector.add_gap(location, next_frame, count, corrupt_frame_count=count)

    def finish(self) -> AudioScan[PacketRange] | None:
        if self._detector.previous:
            self._add_end_gap(self._intact_key, None)
        elif not self._corrupt_count:
            return None
        language = self._stream.metadata.get("language", "")
        return self._detector.build_scan(
            self._stream.index, language, self._corrupt_count, has_loss=self._recording.view is not None
        )


def scan_container_audio(
    recording: RandomAccessInput, demuxer: str, progress: Callable[[int], None], *, conceal: bool
) -> Iterator[AudioScan[PacketRange]]:
    """Yield a result for each audio track that has packets and a decoder."""
    with open_container(recording, demuxer) as container:
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        scanners = {
            stream.index: _ContainerAudioScanner(recording, stream, conceal=conceal) for stream in streams
        }
        for stream in container.streams:
            if stream.index not in scanners:
                stream.discard = av.stream.Discard.all
        for packet in iter_packets(container, *streams) if streams else ():
            scanners[packet.stream_index].check_packet(packet)
            progress(packet.pos or 0)
        yield from filter(None, (scanner.finish() for scanner in scanners.values()))
