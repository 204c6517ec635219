"""The samples that an MP4 index lists, and tests of whether a sample's data is at a given file offset."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from streamconceal.bitstream.nal_splitter import MAX_PICTURE_BYTES
from streamconceal.libav.packets import create_padded_packet
from streamconceal.transport.audio_headers import MPEG_AUDIO_CODECS, find_complete_frames
from streamconceal.transport.audio_parser import create_strict_decoder
from streamconceal.transport.containers import list_video_streams, parse_decoder_configuration
from streamconceal.transport.nal_lengths import find_length_fields, find_valid_suffix
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.search import WINDOW_SIZE, iter_matches

_SAMPLE_TYPE = np.dtype([("offset", np.int64), ("size", np.int32), ("stream", np.int16)])
_START_CODE = re.compile(rb"\x00{2,}\x01")
# An MPEG-2 picture, sequence or GOP header. In a sample, zero stuffing may precede it.
_PICTURE_START = re.compile(rb"\x00\x00\x01[\x00\xb3\xb8]")
_SAMPLE_START = re.compile(rb"\x00*" + _PICTURE_START.pattern)
# A sequence extension or a GOP header, which belongs to the sample of the next picture.
_TRAILING_HEADER = re.compile(rb"\x00\x00\x01(?:\xb5[\x10-\x1f].{5}|\xb8.{4})\Z", re.DOTALL)
_NAL_TYPES = {
    "h264": (0, 0x1F, (6, 7, 8, 9), (10, 11, 12)),
    "hevc": (1, 0x3F, (32, 33, 34, 35, 39), (36, 37, 38, 40, 62, 63)),
}
"""The shift and mask of nal_unit_type, and the types that precede and that follow the slices of a picture."""
_MAX_NAL_UNITS = 1024
_MAX_AUDIO_BYTES = 1 << 20


class NalExtent(NamedTuple):
    header: int
    """The first byte of the NAL unit."""
    end: int
    """The end of the NAL unit, relative to the start of the first one."""


def iter_nal_units(
    recording: RandomAccessInput, offset: int, length_size: int, max_size: int
) -> Iterator[NalExtent]:
    """Yield the consecutive valid NAL units that start at the file offset `offset`."""
    size = 0
    while offset >= 0 and size < max_size:
        header = recording.read(offset + size, length_size + 1)
        length = int.from_bytes(header[:-1])
        size += length_size + length
        if len(header) <= length_size or not length or header[-1] >= 0x80 or size > max_size:
            return
        yield NalExtent(header[-1], size)


def iter_start_candidates(
    recording: RandomAccessInput, file_range: range, length_size: int, max_size: int
) -> Iterator[int]:
    """Yield the file offsets in `file_range` at which a video sample may start."""
    start, end = file_range.start, file_range.stop
    if not length_size:
        yield from iter_matches(recording, _PICTURE_START, start, end)
        return
    for offset in range(start, end, WINDOW_SIZE):
        window = recording.read(offset, min(WINDOW_SIZE + length_size, end - offset))
        yield from (offset + find_length_fields(window, length_size, max_size)[0]).tolist()


def is_prefix_unit(codec: str, header: int) -> bool:
    """Return whether a NAL unit that starts with the byte `header` precedes the slices of its picture."""
    type_shift, type_mask, prefix_types, _ = _NAL_TYPES[codec]
    return header >> type_shift & type_mask in prefix_types


def _is_suffix_unit(codec: str, header: int) -> bool:
    type_shift, type_mask, _, suffix_types = _NAL_TYPES[codec]
    return header >> type_shift & type_mask in suffix_types


class Mp4SampleIndex:
    """All samples in the order of their offsets. `video_indices` selects those of supported video tracks."""

    def __init__(self, recording: RandomAccessInput, container: InputContainer) -> None:
        self.recording = recording
        entries = (
            (entry.pos, entry.size, stream.index)
            for stream in container.streams
            for entry in stream.index_entries
            if entry.size > 0
        )
        samples = np.fromiter(entries, _SAMPLE_TYPE)
        samples = samples[np.unique(samples["offset"], return_index=True)[1]]
        self.offsets, self.sizes, self._streams = (
            samples[name].copy() for name in ("offset", "size", "stream")
        )
        self._length_sizes = {
            video.index: parse_decoder_configuration(video).length_size
            for video in list_video_streams(container)
        }
        self._codecs = {
            stream.index: stream.codec_context.codec.canonical_name
            for stream in container.streams
            if stream.codec_context
        }
        self.video_indices = np.flatnonzero(np.isin(self._streams, list(self._length_sizes)))
        self._audio_formats = {
            stream.index: (context.name, context.extradata, context.sample_rate, context.layout)
            for stream in container.streams.audio
            if (context := stream.codec_context) and not context.name.startswith("pcm_")
        }
        self._pcm_frame_sizes = {
            stream.index: stream.codec_context.channels * int(match[1]) // 8
            for stream in container.streams.audio
            if (match := re.match(r"pcm_[suf](\d+)", self._codecs.get(stream.index, "")))
        }
        self._decoders: dict[int, av.AudioCodecContext] = {}

    def get_range(self, index: int) -> tuple[int, int]:
        return int(self.offsets[index]), int(self.offsets[index]) + int(self.sizes[index])

    def read(self, index: int, shift: int) -> bytes:
        start, end = self.get_range(index)
        return self.recording.read(start - shift, end - start) if start >= shift else b""

    def get_length_size(self, index: int) -> int | None:
        """Return the size of the sample's NAL unit lengths, 0 for start codes, or None if it is not video."""
        return self._length_sizes.get(int(self._streams[index]))

    def is_mpeg_audio(self, index: int) -> bool:
        """Return whether the sample is MPEG audio, whose decoders accept any data after a valid header."""
        return self._codecs.get(int(self._streams[index])) in MPEG_AUDIO_CODECS

    def has_valid_start(self, index: int, shift: int) -> bool:
        """Return whether the video sample `index` appears to start `shift` bytes before its offset."""
        offset, length_size = int(self.offsets[index]) - shift, self.get_length_size(index)
        if length_size:
            return any(iter_nal_units(self.recording, offset, length_size, int(self.sizes[index])))
        return offset >= 0 and bool(_START_CODE.match(self.recording.read(offset, 8)))

    def is_valid_video(self, index: int, shift: int, *, check_order: bool = True) -> bool:
        """Return whether the NAL units at the shifted offset add up to the size of the sample `index`.

        If each sample starts with a delimiter, they also do so from a slice to the next sample's first
        slice. `check_order` excludes that, and an MPEG-2 sample that starts after its first header.
        """
        offset, size = int(self.offsets[index]) - shift, int(self.sizes[index])
        if not (length_size := self.get_length_size(index)):
            if offset < 0 or not _SAMPLE_START.match(self.recording.read(offset, 8)):
                return False
            preceding_data = self.recording.read(max(offset - 10, 0), min(offset, 10))
            return not (check_order and _TRAILING_HEADER.search(preceding_data))
        nal_units = list(islice(iter_nal_units(self.recording, offset, length_size, size), _MAX_NAL_UNITS))
        if not nal_units or nal_units[-1].end != size:
            return False
        codec = self._codecs[int(self._streams[index])]
        return not check_order or not (
            _is_suffix_unit(codec, nal_units[0].header) or is_prefix_unit(codec, nal_units[-1].header)
        )

    def is_valid_audio(self, index: int, shift: int) -> bool | None:
        """Return whether the sample `index` decodes with `shift`, or None if that cannot be tested."""
        stream, size = int(self._streams[index]), int(self.sizes[index])
        if stream not in self._audio_formats or size > _MAX_AUDIO_BYTES:
            return None
        data = self.read(index, shift)
        # These decoders search for a header, and accept most of what follows it.
        if (
            self._codecs[stream] in ("ac3", "eac3", *MPEG_AUDIO_CODECS)
            and len(find_complete_frames(data)) < size
        ):
            return False
        try:
            if stream not in self._decoders:
                codec, extradata, sample_rate, layout = self._audio_formats[stream]
                decoder = self._decoders[stream] = create_strict_decoder(codec)
                decoder.extradata, decoder.sample_rate, decoder.layout = extradata, sample_rate, layout
            return len(data) == size and bool(self._decoders[stream].decode(create_padded_packet(data)))
        except av.FFmpegError:
            # A decoder can retain state from the invalid frame.
            self._decoders.pop(stream, None)
            return False

    def find_pcm_end(self, indices: range, removed_size: int) -> int:
        """Return the offset up to which the leading `indices` hold PCM audio, wherever bytes were removed.

        PCM does not show that position. If whole frames were removed, the remainder is still valid audio.
        """
        end = 0
        for index in indices:
            frame_size = self._pcm_frame_sizes.get(int(self._streams[index]))
            if not frame_size or removed_size % frame_size:
                break
            end = self.get_range(index)[1] - max(removed_size, 0)
        return end

    def find_intact_suffix(self, index: int, shift: int, min_offset: int) -> int:
        """Return the offset, at least `min_offset`, from which the NAL units of a sample are valid."""
        (start, end), length_size = self.get_range(index), self.get_length_size(index)
        start = max(start, min_offset, end - MAX_PICTURE_BYTES)
        if not length_size or start >= end:
            return end
        data = self.recording.read(start - shift, end - start)
        return start + find_valid_suffix(data, length_size) if len(data) == end - start else end
