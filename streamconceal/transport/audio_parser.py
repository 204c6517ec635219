"""Split the fragments of an audio PID into timestamped frames, and skip corrupt frames."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import av

from streamconceal.libav.packets import create_padded_packet
from streamconceal.transport.audio_decoding import STRICT_DECODER_OPTIONS, decode_intact_packet
from streamconceal.transport.audio_headers import (
    MAX_HEADER_SIZE,
    MPEG_AUDIO_CODECS,
    FrameHeader,
    has_stream_mux_config,
    select_framing,
)
from streamconceal.transport.model import TICKS_PER_SECOND, Fragment

AAC_SAMPLE_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
AAC_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1", 8: "7.1"}
"""Channel layouts by channel count, in the order of the ADTS channel configurations 1 to 7."""
AAC_BITS_PER_CHANNEL = 96_000
_MAX_UNTIMED_FRAMES = 256
_MAX_PADDING_BYTES = 4
"""At 44.1 kHz, the sizes of frames with the same bit rate differ by up to this many bytes."""
_UNVERIFIED_CODECS = (*MPEG_AUDIO_CODECS, "dca", "opus", "s302m", "pcm_bluray")
"""The decoders of these codecs accept most corrupt frames, so only the next header confirms a frame."""


class PayloadPosition(NamedTuple):
    """A position in the received payload of a PES packet."""

    pes_offset: int
    """The input offset of the PES packet."""
    byte_index: int


_NO_POSITION = PayloadPosition(0, 0)


@dataclass(slots=True)
class SkippedData:
    """The unusable data between two intact frames."""

    size: int = 0
    corrupt_frame_count: int = 0
    has_gap: bool = False
    has_unconfirmed_frame: bool = False
    """The data starts with a frame of full size that directly follows an intact frame."""

    @property
    def is_damage(self) -> bool:
        """False for data without a frame header, which may be padding or a recording's partial frame."""
        return self.has_gap or self.has_unconfirmed_frame or self.corrupt_frame_count > 0

    def estimate_frame_count(self, frame_size: int) -> int:
        return max(self.corrupt_frame_count, self.has_gap, round(self.size / frame_size))


@dataclass(slots=True)
class AudioFrame:
    data: bytes
    decoded: list[av.AudioFrame]
    codec: str
    configuration: bytes = b""
    """A container's codec extradata or, for LATM, the last frame that has a StreamMuxConfig."""
    pts: float = 0.0
    """The PTS and the duration are in 90 kHz ticks."""
    duration: float = 0.0
    skipped: SkippedData | None = None
    """The unusable data that precedes the frame."""
    start: PayloadPosition = _NO_POSITION
    end: PayloadPosition = _NO_POSITION

    def __post_init__(self) -> None:
        self.duration = sum(frame.samples * TICKS_PER_SECOND / frame.sample_rate for frame in self.decoded)

    @property
    def sample_count(self) -> int:
        return sum(frame.samples for frame in self.decoded)


def create_strict_decoder(codec: str) -> av.AudioCodecContext:
    # The floating-point MPEG audio decoders are the faster ones.
    name = f"{codec}float" if codec in MPEG_AUDIO_CODECS else codec
    decoder = cast(av.AudioCodecContext, av.CodecContext.create(name, "r"))
    decoder.options = dict(STRICT_DECODER_OPTIONS)
    return decoder


def try_decode(decoder: av.AudioCodecContext, data: bytes) -> list[av.AudioFrame]:
    """Return the decoded frames of `data`, or an empty list if it is corrupt."""
    frames = decode_intact_packet(decoder, create_padded_packet(data))
    return [frame for frame in frames or () if frame.sample_rate]


class Resampler:
    """A resampler that accepts input format changes, which occur in broadcasts and which PyAV rejects."""

    def __init__(self, format: str, layout: av.AudioLayout, rate: int) -> None:
        self._create_resampler = partial(av.AudioResampler, format, layout, rate)
        self._current: tuple[object, av.AudioResampler] | None = None

    def __call__(self, frame: av.AudioFrame) -> list[av.AudioFrame]:
        input_format = frame.format.name, frame.layout.name, frame.sample_rate
        if self._current is None or self._current[0] != input_format:
            self._current = input_format, self._create_resampler()
        return self._current[1].resample(frame)


@dataclass(slots=True)
class _PesPacket:
    offset: int
    start_index: int
    """The index of its first payload byte among all fed bytes."""
    pts: int | None


class _FrameTimer:
    """Assigns a PTS to each frame. Frames after skipped data are buffered until the next timestamp."""

    def __init__(self) -> None:
        self._next_pts: float | None = None
        self._untimed_frames: list[AudioFrame] = []

    def add_frame(self, frame: AudioFrame, pts: int | None) -> Iterator[AudioFrame]:
        self._untimed_frames.append(frame)
        if pts is not None:
            yield from self.flush(pts + frame.duration)
        elif len(self._untimed_frames) > _MAX_UNTIMED_FRAMES or not (
            self._next_pts is None or self._untimed_frames[0].skipped
        ):
            yield from self.flush()

    def flush(self, end_pts: float | None = None) -> Iterator[AudioFrame]:
        """Yield the buffered frames. `end_pts` is the time at which the last one ends, if it is known."""
        frames, self._untimed_frames = self._untimed_frames, []
        gaps = [
            frame.skipped.estimate_frame_count(len(frame.data)) * frame.duration if frame.skipped else 0
            for frame in frames
        ]
        pts = self._next_pts
        if end_pts is not None:
            # The first gap gets the missing time that the estimates of the later gaps leave.
            latest_start = end_pts - sum(frame.duration for frame in frames)
            while pts is not None and any(gaps[1:]) and latest_start - sum(gaps[1:]) < pts - 1:
                index = max(range(1, len(gaps)), key=gaps.__getitem__)
                gaps[index] = max(gaps[index] - frames[index].duration, 0)
            pts = latest_start - sum(gaps)
        if pts is None:
            return
        self._next_pts = pts
        for frame, gap in zip(frames, gaps, strict=True):
            frame.pts = pts + gap
            self._next_pts = pts = frame.pts + frame.duration
            yield frame


class AudioParser:
    """Yields the frames that decode. After damage, parsing resumes at the next confirmed frame header."""

    def __init__(self, codec: str) -> None:
        self._parse_header, self._sync_pattern = select_framing(codec)
        self._buffer, self._buffer_start = bytearray(), 0
        self._pes_packets: deque[_PesPacket] = deque()
        """The PES packets that have bytes in the buffer."""
        self._timer = _FrameTimer()
        self._decoder: tuple[str, av.AudioCodecContext] | None = None
        self._configuration = b""
        self._last_header: FrameHeader | None = None
        self._is_synchronized = False
        self.skipped: SkippedData | None = None
        """The unusable data after the last intact frame."""
        self.corrupt_frame_count = 0

    def feed(self, fragment: Fragment) -> Iterator[AudioFrame]:
        if fragment.follows_gap:
            yield from self._read_frames(is_final=True)
            self._skip_bytes(0).has_gap = True
        if fragment.payload_unit_start or not self._pes_packets:
            start_index = self._buffer_start + len(self._buffer)
            self._pes_packets.append(_PesPacket(fragment.offset, start_index, fragment.pts))
        self._buffer += fragment.data
        yield from self._read_frames(is_final=False)

    def finish(self) -> Iterator[AudioFrame]:
        yield from self._read_frames(is_final=True)
        yield from self._timer.flush()

    def _read_header(self, index: int) -> FrameHeader | None:
        return self._parse_header(bytes(self._buffer[index : index + MAX_HEADER_SIZE]))

    def _find_sync(self, start: int) -> int:
        """Return the next buffer index at which a frame may start, or the buffer size."""
        if self._sync_pattern is None:
            indices = (packet.start_index - self._buffer_start for packet in self._pes_packets)
            return next((index for index in indices if index >= start), len(self._buffer))
        match = self._sync_pattern.search(self._buffer, start)
        return match.start() if match else len(self._buffer)

    def _is_pes_start(self, index: int) -> bool:
        return any(packet.start_index == self._buffer_start + index for packet in self._pes_packets)

    def _consume_bytes(self, size: int) -> PayloadPosition:
        """Remove `size` bytes from the buffer, and return the position after the last one."""
        del self._buffer[:size]
        self._buffer_start += size
        return self._locate_buffer_start(self._buffer_start - 1)

    def _locate_buffer_start(self, byte_index: int) -> PayloadPosition:
        """Return the position of the buffer relative to the PES packet that contains `byte_index`."""
        while len(self._pes_packets) > 1 and self._pes_packets[1].start_index <= byte_index:
            self._pes_packets.popleft()
        packet = self._pes_packets[0]
        return PayloadPosition(packet.offset, self._buffer_start - packet.start_index)

    def _skip_bytes(self, size: int) -> SkippedData:
        if size:
            self._consume_bytes(size)
        self.skipped, self._is_synchronized = self.skipped or SkippedData(), False
        self.skipped.size += size
        return self.skipped

    def _read_frames(self, *, is_final: bool) -> Iterator[AudioFrame]:
        while len(self._buffer) >= (1 if is_final else MAX_HEADER_SIZE):
            header = self._read_header(0) if self._sync_pattern or self._is_pes_start(0) else None
            is_unconfirmed = False
            if header and not header.is_extension:
                size, next_header = self._measure_frame(header)
                # Without a header after the frame, `_is_confirmed` examines the frame after that.
                lookahead = MAX_HEADER_SIZE + (0 if next_header else size + _MAX_PADDING_BYTES)
                if not is_final and len(self._buffer) < size + lookahead:
                    return
                if size <= len(self._buffer) and self._is_confirmed(header, size, next_header):
                    yield from self._read_frame(header, size, has_next_header=next_header is not None)
                    continue
                is_unconfirmed = self._is_synchronized and size <= len(self._buffer)
            yield from self._apply_timestamp_of_damaged_frame()
            # The end of the buffer may contain the start of a sync word.
            max_size = len(self._buffer) if is_final else len(self._buffer) - MAX_HEADER_SIZE + 1
            self._skip_bytes(min(self._find_sync(1), max_size)).has_unconfirmed_frame |= is_unconfirmed
            if not is_final and len(self._buffer) < MAX_HEADER_SIZE:
                return

    def _apply_timestamp_of_damaged_frame(self) -> Iterator[AudioFrame]:
        """If the frame at the start of the buffer has a PTS, use it as the end of the preceding frames."""
        is_frame_start = self._is_synchronized and not self.skipped and self._read_header(0)
        if is_frame_start and (pts := self._pop_timestamp()) is not None:
            yield from self._timer.flush(pts)

    def _pop_timestamp(self) -> int | None:
        self._locate_buffer_start(self._buffer_start)
        pts, self._pes_packets[0].pts = self._pes_packets[0].pts, None
        return pts

    def _measure_frame(self, header: FrameHeader) -> tuple[int, FrameHeader | None]:
        """Return the size of the first frame with its extension substreams, and the header after it."""
        size = header.size
        while (next_header := self._read_header(size)) and next_header.is_extension:
            if size + next_header.size > len(self._buffer):
                return size + next_header.size, None
            size += next_header.size
        return size, next_header if self._sync_pattern or self._is_pes_start(size) else None

    def _is_confirmed(self, header: FrameHeader, size: int, next_header: FrameHeader | None) -> bool:
        """Return whether the context shows that the first `size` bytes are a complete frame."""
        if header.has_same_format(next_header):
            return True
        is_last = len(self._buffer) < size + MAX_HEADER_SIZE
        has_known_format = header.has_same_format(self._last_header)
        if not (self._is_synchronized and has_known_format):
            if not self._is_pes_start(0):
                return has_known_format and is_last
            if not has_known_format and self._last_header:
                return False
        if next_header or is_last or header.codec not in _UNVERIFIED_CODECS or self._is_pes_start(size):
            return True
        next_sync = self._find_sync(size)
        if next_sync < 2 * size and not self._buffer[size:next_sync].strip(b"\0\xff"):
            return next_sync > size and (next_sync == len(self._buffer) or self._is_pes_start(next_sync))
        if self._last_header and abs(header.size - self._last_header.size) > _MAX_PADDING_BYTES:
            # A bit error that halves the frame size would pass the check below.
            return False
        # If the second next frame is in position, only the next frame's header is corrupt.
        indices = range(2 * size - _MAX_PADDING_BYTES, 2 * size + _MAX_PADDING_BYTES + 1)
        return any(header.has_same_format(self._read_header(index)) for index in indices)

    def _decode_frame(self, header: FrameHeader, data: bytes) -> list[av.AudioFrame]:
        if self._decoder is None or self._decoder[0] != header.codec:
            self._decoder = header.codec, create_strict_decoder(header.codec)
            if header.codec == "aac_latm" and self._configuration:
                try_decode(self._decoder[1], self._configuration)
        decoded = try_decode(self._decoder[1], data[header.payload_offset :])
        if not decoded:
            # A corrupt frame can leave the decoder in a configuration that rejects intact frames.
            self._decoder = None
        elif header.codec != "aac_latm":
            self._configuration = b""
        elif has_stream_mux_config(data):
            self._configuration = data
        return decoded

    def _read_frame(self, header: FrameHeader, size: int, *, has_next_header: bool) -> Iterator[AudioFrame]:
        data, start = bytes(self._buffer[:size]), self._locate_buffer_start(self._buffer_start)
        if not (decoded := self._decode_frame(header, data)):
            yield from self._apply_timestamp_of_damaged_frame()
            self._pop_timestamp()
            # LATM cannot be decoded before its first StreamMuxConfig.
            is_corrupt = header.codec != "aac_latm" or bool(self._configuration)
            self._skip_bytes(size if has_next_header else 1).corrupt_frame_count += is_corrupt
            self._is_synchronized = has_next_header
            self.corrupt_frame_count += is_corrupt
            return
        skipped, self.skipped, pts = self.skipped, None, self._pop_timestamp()
        if skipped and start.byte_index and self._last_header:
            # The timestamp may belong to a frame in the skipped data.
            pts = None
        end = self._consume_bytes(size)
        self._last_header, self._is_synchronized = header, True
        frame = AudioFrame(
            data, decoded, header.codec, self._configuration, skipped=skipped, start=start, end=end
        )
        yield from self._timer.add_frame(frame, pts)
