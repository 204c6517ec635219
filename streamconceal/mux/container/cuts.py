"""Apply the edit lists of an intact MP4 file to its packets, for a container that has no edit lists."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Stream

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.h264.header_rewriter import set_max_num_reorder_frames
from streamconceal.bitstream.hevc.slices import CRA
from streamconceal.bitstream.model import PictureHeader, to_annex_b
from streamconceal.bitstream.picture_headers import PictureHeaderParser
from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.decode.pipeline import Pipeline
from streamconceal.encode.encoder import TIME_BASE
from streamconceal.encode.metadata import MetadataCopier
from streamconceal.encode.presets import EncoderConfig, build_span_config
from streamconceal.errors import InputError
from streamconceal.libav.packets import create_padded_packet
from streamconceal.libav.rationals import to_fraction
from streamconceal.mux.container.mp4_source import Mp4Source
from streamconceal.mux.container.packets import create_video_packet, to_length_prefixed
from streamconceal.mux.container.stream_selection import is_supported_video
from streamconceal.runtime.prefetch import prefetch
from streamconceal.splice.dts import derive_dts
from streamconceal.splice.reencode import encode_frames
from streamconceal.splice.splicers.hevc import convert_cra_to_bla
from streamconceal.splice.spool import Spool
from streamconceal.transport.containers import (
    convert_to_annex_b,
    iter_packets,
    parse_decoder_configuration,
)
from streamconceal.transport.model import Fragment
from streamconceal.transport.mp4_edits import Edit, read_edit_list
from streamconceal.transport.random_access import RandomAccessInput

_END_OF_MEDIA = 1 << 62


class _EditListSample(NamedTuple):
    offset: int
    size: int
    pts: int
    duration: int
    is_key_frame: bool


class _Range(NamedTuple):
    """The media times from `start` to `end` are presented `shift` later."""

    start: int
    end: int
    shift: int


class _OutputFrame(NamedTuple):
    read: Callable[[], bytes]
    """A function that returns the frame in Annex B format."""
    pts: int
    is_key_frame: bool


def _iter_ranges(edits: Iterable[Edit], time_base: Fraction) -> Iterator[_Range]:
    presentation_time = Fraction(0)
    for duration, media_time, _ in edits:
        if media_time is not None:
            end = round((media_time + duration) / time_base) if duration else _END_OF_MEDIA
            yield _Range(
                round(media_time / time_base), end, round((presentation_time - media_time) / time_base)
            )
        presentation_time += duration


class _VideoCutter:
    """Copy the visible frames, and re-encode those that need a hidden frame. Times are in 90 kHz ticks."""

    def __init__(
        self,
        recording: RandomAccessInput,
        stream: av.VideoStream,
        samples: list[_EditListSample],
        spool_directory: Path,
        config: EncoderConfig | None,
    ) -> None:
        self._recording, self._stream, self._samples = recording, stream, samples
        self._spool_directory, self._config, self._codec = spool_directory, config, stream.codec_context.name
        self._configuration = parse_decoder_configuration(stream)
        self._key_indices = [index for index, sample in enumerate(samples) if sample.is_key_frame]
        self._frames: list[_OutputFrame] = []

    def _read_sample(self, sample: _EditListSample) -> bytes:
        data = self._recording.read(sample.offset, sample.size)
        return convert_to_annex_b(data, self._configuration.length_size)[0]

    def _read_resume_frame(self, sample: _EditListSample) -> bytes:
        """Return a key frame that restores the original parameter sets and starts a new sequence."""
        nal_units = self._read_sample(sample).split(START_CODE)[1:]
        if self._codec == "hevc":
            nal_units = [
                convert_cra_to_bla(unit) if unit[:2] == bytes([CRA << 1, 1]) else unit for unit in nal_units
            ]
        return self._configuration.parameter_sets + b"\0" + to_annex_b(nal_units)

    def _parse_header(self, index: int) -> PictureHeader | None:
        parser = PictureHeaderParser(self._codec, self._configuration.parameter_sets)
        return parser.parse(self._read_sample(self._samples[index]))

    def _can_resume_at(self, index: int) -> bool:
        """Return whether the key frame at `index` can follow unrelated frames."""
        return self._codec != "h264" or bool((header := self._parse_header(index)) and header.resets_poc)

    def _reencode(self, start: int, end: int, shift: int) -> None:
        """Append the frames with a PTS from `start` to `end`."""
        indices = [index for index, sample in enumerate(self._samples) if start <= sample.pts < end]
        if not indices:
            return
        first_pts = min(self._samples[index].pts for index in indices)
        key_index = max(
            (index for index in self._key_indices if self._samples[index].pts <= first_pts), default=0
        )

        def iter_fragments() -> Iterator[Fragment]:
            yield Fragment(0, self._codec, self._configuration.parameter_sets, 0)
            samples = self._samples[key_index : indices[-1] + 1]
            for sample, dts in zip(samples, derive_dts([sample.pts for sample in samples]), strict=True):
                yield Fragment(
                    0, self._codec, self._read_sample(sample), sample.offset, sample.pts, dts, True
                )

        def postprocess(nal_units: list[bytes], display_index: int) -> list[bytes]:
            reorder_depth = self._stream.codec_context.reorder_depth
            return (
                set_max_num_reorder_frames(nal_units, reorder_depth) if self._codec == "h264" else nal_units
            )

        if (header := self._parse_header(key_index)) is None:
            raise InputError("cannot apply the edit list: a key frame is corrupt; use --reencode")
        config = self._config or build_span_config(self._codec, header, len(indices))
        with (
            closing(prefetch(Pipeline(copy_nearest_reference).iter_frames(iter_fragments()), 4)) as frames,
            Spool(self._spool_directory / f"cut-{self._stream.index}-{len(self._frames)}") as spool,
        ):
            visible_frames = (frame for frame in frames if start <= frame.pts < end)
            self._frames += (
                _OutputFrame(frame.read, frame.pts + shift, frame.is_key_frame)
                for frame in encode_frames(
                    visible_frames, config, MetadataCopier(self._codec, self._codec), spool, postprocess
                )
            )

    def add_range(self, media_range: _Range) -> None:
        (start, end, shift), samples = media_range, self._samples
        first_pts = min((sample.pts for sample in samples if sample.pts >= start), default=end)
        key_index = next(
            (
                index
                for index in self._key_indices
                if start <= samples[index].pts < end
                and ((samples[index].pts == first_pts and not self._frames) or self._can_resume_at(index))
            ),
            None,
        )
        if key_index is None:
            self._reencode(start, end, shift)
            return
        key_frame = samples[key_index]
        # This includes the leading pictures of the key frame.
        self._reencode(start, key_frame.pts, shift)
        self._frames.append(
            _OutputFrame(partial(self._read_resume_frame, key_frame), key_frame.pts + shift, True)
        )
        last_pts = key_frame.pts
        for sample in takewhile(lambda sample: sample.pts < end, samples[key_index + 1 :]):
            if sample.pts > key_frame.pts:
                read = partial(self._read_sample, sample)
                self._frames.append(_OutputFrame(read, sample.pts + shift, sample.is_key_frame))
                last_pts = max(last_pts, sample.pts)
        self._reencode(last_pts + 1, end, shift)

    def iter_packets(self) -> Iterator[av.Packet]:
        dts_values = derive_dts([frame.pts for frame in self._frames]) if self._frames else []
        for frame, dts in zip(self._frames, dts_values, strict=True):
            data = to_length_prefixed(frame.read(), self._configuration.length_size)
            yield create_video_packet(data, frame.pts, dts, frame.is_key_frame)


def _iter_cut_packets(
    recording: RandomAccessInput,
    samples: list[_EditListSample],
    ranges: Iterable[_Range],
    time_base: Fraction,
) -> Iterator[av.Packet]:
    """Yield the independently coded `samples` of which at least half is presented."""
    for start, end, shift in ranges:
        for sample in samples:
            if start <= sample.pts + sample.duration // 2 < end:
                packet = create_padded_packet(recording.read(sample.offset, sample.size))
                packet.pts = packet.dts = sample.pts + shift
                packet.duration, packet.time_base = sample.duration, time_base
                packet.is_keyframe = sample.is_key_frame
                yield packet


def apply_edit_lists(
    recording: RandomAccessInput,
    container: InputContainer,
    streams: list[Stream],
    spool_directory: Path,
    config: EncoderConfig | None,
) -> Iterator[tuple[int, av.Packet]]:
    """Yield (stream index, packet) pairs for the presented parts of `streams`.

    `container` must ignore edit lists. `config` replaces the default encoder configuration of a span.
    """
    time_bases = {
        stream.index: TIME_BASE if is_supported_video(stream) else to_fraction(stream.time_base) or TIME_BASE
        for stream in streams
    }
    samples: dict[int, list[_EditListSample]] = {stream.index: [] for stream in streams}
    for packet in iter_packets(container, *streams):
        if packet.pos is None:
            yield packet.stream_index, packet  # Cover art.
        elif packet.pts is not None:
            scale = (to_fraction(packet.time_base) or TIME_BASE) / time_bases[packet.stream_index]
            pts, duration = (round(value * scale) for value in (packet.pts, packet.duration or 0))
            samples[packet.stream_index].append(
                _EditListSample(packet.pos, packet.size, pts, duration, packet.is_keyframe)
            )
    source = Mp4Source(recording)

    def iter_stream_packets(stream: Stream) -> Iterator[tuple[int, av.Packet]]:
        time_base = time_bases[stream.index]
        ranges = _iter_ranges(read_edit_list(source.movie, source.tracks[stream.id]), time_base)
        if isinstance(stream, av.VideoStream) and is_supported_video(stream):
            cutter = _VideoCutter(recording, stream, samples[stream.index], spool_directory, config)
            for media_range in ranges:
                cutter.add_range(media_range)
            packets = cutter.iter_packets()
        else:
            packets = _iter_cut_packets(recording, samples[stream.index], ranges, time_base)
        return ((stream.index, packet) for packet in packets)

    yield from heapq.merge(
        *(iter_stream_packets(stream) for stream in streams if samples[stream.index]),
        key=lambda pair: (pair[1].dts or 0) * time_bases[pair[0]],
    )
