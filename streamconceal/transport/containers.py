"""Read the packets of an MP4 or Matroska file. `resync` corrects a damaged file before FFmpeg reads it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import av
from av.container import InputContainer

from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.geometry import MAX_PIXELS
from streamconceal.bitstream.nal_splitter import MAX_PICTURE_BYTES
from streamconceal.bitstream.picture_headers import PictureHeaderParser
from streamconceal.errors import InputError
from streamconceal.transport.composition_times import CompositionTimeDeriver
from streamconceal.transport.model import MAX_PROBE_BYTES
from streamconceal.transport.mp4_boxes import SAMPLE_TOO_LARGE_MESSAGE, ByteSource
from streamconceal.transport.mp4_edits import has_cuts
from streamconceal.transport.mp4_tree import read_movie_box
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.psi import TOO_MANY_STREAMS, VIDEO_CODECS

_LONG_START_CODE = b"\0\0\0\1"
_HAS_CUTS: WeakKeyDictionary[RandomAccessInput, bool] = WeakKeyDictionary()


class _SeekableReader(io.RawIOBase):
    """A file object with an independent position. FFmpeg gets no file name, so it cannot open other files."""

    def __init__(self, recording: RandomAccessInput) -> None:
        self._recording, self._position = recording, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._recording.read_corrected(self._position, size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._recording.corrected_size)[whence], 0)
        return self._position


def has_edit_list_cuts(recording: RandomAccessInput) -> bool:
    if recording not in _HAS_CUTS:
        _HAS_CUTS[recording] = has_cuts(
            read_movie_box(ByteSource(recording.read_corrected, recording.corrected_size))
        )
    return _HAS_CUTS[recording]


def open_container(recording: RandomAccessInput, demuxer: str, **demuxer_options: str) -> InputContainer:
    options = demuxer_options | {"protocol_whitelist": "none", "probesize": str(MAX_PROBE_BYTES)}
    # FFmpeg uses the full duration only for a stream whose parameters are still unknown.
    options |= {"analyzeduration": "30000000", "scan_all_pmts": "1"} if demuxer == "mpegts" else {}
    # FFmpeg would repeat or skip samples to apply a cut, so the media is read as it is stored.
    if demuxer == "mp4" and "ignore_editlist" not in options and has_edit_list_cuts(recording):
        options["ignore_editlist"] = "1"
    try:
        # FFmpeg decodes one picture per video stream while probing, so its decoders need the pixel limit.
        return av.open(
            _SeekableReader(recording),
            "r",
            demuxer,
            options={"max_pixels": str(2 * MAX_PIXELS)},
            container_options=options,
        )
    except av.FFmpegError as error:
        # FFmpeg also reports ENOMEM when it reaches its own, higher stream limit.
        hint = f"; perhaps {TOO_MANY_STREAMS}" if isinstance(error, MemoryError) else ""
        raise InputError(f"the container cannot be read ({error.strerror}){hint}") from error


def _list_moving_picture_streams(container: InputContainer) -> list[av.VideoStream]:
    return [
        stream
        for stream in container.streams.video
        if not stream.disposition & av.stream.Disposition.attached_pic
    ]


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams that have a supported codec."""
    return [
        video
        for video in _list_moving_picture_streams(container)
        if video.codec_context and video.codec_context.name in VIDEO_CODECS.values()
    ]


def select_video_stream(container: InputContainer) -> av.VideoStream:
    if supported := list_video_streams(container):
        return supported[0]
    videos = _list_moving_picture_streams(container)
    if not videos:
        raise InputError("the file has no video stream")
    name = videos[0].codec_context.codec.canonical_name if videos[0].codec_context else "unknown"
    raise InputError(f"{name} video is not supported; H.264, HEVC and MPEG-2 are")


def _count_samples_beyond_end(container: InputContainer) -> int:
    size = container.size or 0
    return sum(
        entry.pos + entry.size > size
        for stream in container.streams
        if (entries := stream.index_entries) and entries[-1].pos + entries[-1].size > size
        for entry in entries
    )


def _create_time_deriver(video: av.VideoStream) -> CompositionTimeDeriver:
    configuration = parse_decoder_configuration(video)
    parser = PictureHeaderParser(video.codec_context.name, configuration.parameter_sets)
    return CompositionTimeDeriver(
        lambda packet: parser.parse(convert_to_annex_b(bytes(packet), configuration.length_size)[0]),
        video.codec_context.reorder_depth,
    )


def iter_packets(container: InputContainer, *streams: av.stream.Stream) -> Iterator[av.Packet]:
    """Yield the non-empty packets of `streams` until the end of the file.

    If the file ends inside an MP4 sample, only a video sample is yielded, since its first part is decodable.
    """
    derivers = {
        video.index: _create_time_deriver(video)
        for video in (container.streams.video if "mp4" in container.format.name else ())
        if video.codec_context and video.codec_context.name in SYNTAXES and video.codec_context.reorder_depth
    }
    for packet in _demux_packets(container, streams):
        yield from (
            derivers[packet.stream_index].feed(packet) if packet.stream_index in derivers else (packet,)
        )
    for deriver in derivers.values():
        yield from deriver.flush()


@contextmanager
def _reject_oversized_samples(container: InputContainer) -> Iterator[None]:
    """FFmpeg's index has 30-bit sample sizes, and reading a sample whose size overflows fails with ENOMEM."""
    try:
        yield
    except MemoryError as error:
        if any(entry.size < 0 for stream in container.streams for entry in stream.index_entries):
            raise InputError(SAMPLE_TOO_LARGE_MESSAGE) from error
        raise


def _demux_packets(container: InputContainer, streams: tuple[av.stream.Stream, ...]) -> Iterator[av.Packet]:
    is_mp4 = "mp4" in container.format.name
    # FFmpeg stops at each sample beyond the end of a truncated MP4 file, although other tracks may have more.
    for _ in range(1 + (_count_samples_beyond_end(container) if is_mp4 else 0)):
        # At the end of the file, PyAV raises IndexError for a stream that appeared after probing.
        with _reject_oversized_samples(container), suppress(av.InvalidDataError, av.EOFError, IndexError):
            for packet in container.demux(*streams):
                is_partial = is_mp4 and packet.is_corrupt and not isinstance(packet.stream, av.VideoStream)
                if packet.size and not is_partial:
                    yield packet


class DecoderConfiguration(NamedTuple):
    length_size: int
    """The size of the NAL unit length field in bytes, or 0 for Annex B start codes."""
    parameter_sets: bytes
    is_corrupt: bool = False
    """True if the record is inconsistent, and must therefore not be passed to a muxer."""


def parse_decoder_configuration(video: av.VideoStream, record: bytes | None = None) -> DecoderConfiguration:
    """Parse a decoder configuration record of `video`, by default the first one."""
    return parse_configuration_record(
        video.codec_context.name, record or video.codec_context.extradata or b""
    )


def parse_configuration_record(codec: str, record: bytes) -> DecoderConfiguration:
    """Parse the decoder configuration `record` (ISO/IEC 14496-15)."""
    layout = SYNTAXES[codec]().configuration_layout
    if layout is None or len(record) < 7 or record.startswith((b"\0\0\1", _LONG_START_CODE)):
        return DecoderConfiguration(0, record)
    is_corrupt = record[0] not in layout.versions
    offset, nal_units = layout.length_size_offset, list[bytes]()

    def read_bytes(size: int) -> bytes:
        nonlocal offset
        offset += size
        return record[offset - size : offset]

    length_size = (int.from_bytes(read_bytes(1)) & 3) + 1
    for array_index in range(int.from_bytes(read_bytes(1)) if layout.array_nal_types else 2):
        if layout.array_nal_types:
            is_corrupt |= int.from_bytes(read_bytes(1)) & 0x3F not in layout.array_nal_types
            nal_count = int.from_bytes(read_bytes(2))
        else:
            nal_count = int.from_bytes(read_bytes(1)) & (0xFF if array_index else 0x1F)
        for _ in range(min(nal_count, len(record))):
            nal_units.append(read_bytes(int.from_bytes(read_bytes(2))))
    parameter_sets = b"".join(_LONG_START_CODE + nal_unit for nal_unit in nal_units if nal_unit)
    return DecoderConfiguration(
        length_size, parameter_sets, is_corrupt or offset > len(record) or not all(nal_units)
    )


def update_decoder_configuration(
    configuration: DecoderConfiguration, packet: av.Packet
) -> DecoderConfiguration:
    """Return the configuration of `packet`, which replaces `configuration` at a new sample description."""
    if not packet.has_sidedata("new_extradata"):
        return configuration
    record = bytes(packet.get_sidedata("new_extradata"))
    return parse_decoder_configuration(cast(av.VideoStream, packet.stream), record)


def convert_to_annex_b(data: bytes, length_size: int) -> tuple[bytes, bool]:
    """Convert NAL units up to the first invalid length. Return them and whether all lengths were valid."""
    if not length_size:
        return data, True
    parts, offset, is_complete = [], 0, True
    while is_complete and offset < len(data):
        size, offset = int.from_bytes(data[offset : offset + length_size]), offset + length_size
        is_complete = 0 < size <= len(data) - offset
        # Unless one bit of it is wrong, an impossible length shows that the data is not a NAL unit.
        is_nal_unit = 0 < size <= MAX_PICTURE_BYTES or (size ^ len(data) - offset).bit_count() == 1
        parts.append(_LONG_START_CODE + data[offset : offset + size] if size and is_nal_unit else b"")
        offset += size
    return b"".join(parts), is_complete
