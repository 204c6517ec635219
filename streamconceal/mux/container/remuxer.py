"""Remux an input into a container, with re-encoded video in place of the damaged spans."""

import io
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import av
from av.container import InputContainer
from av.stream import Stream

from streamconceal.audio.container_scan import PacketRange
from streamconceal.audio.gaps import AudioScan
from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.mpeg2.frame_trimming import trim_frame
from streamconceal.encode.presets import EncoderConfig
from streamconceal.errors import InputError
from streamconceal.mux.container.audio_repair import repair_audio_packets
from streamconceal.mux.container.cuts import apply_edit_lists
from streamconceal.mux.container.mp4_header import complete_mp4
from streamconceal.mux.container.packets import apply_splices, create_video_packet, renumber_packet
from streamconceal.mux.container.parameter_sets import ParameterSetRenumberer
from streamconceal.mux.container.stream_plan import plan_streams
from streamconceal.mux.container.stream_selection import (
    CONTAINER_NAMES,
    MP4_MUXERS,
    get_codec_name,
    is_supported_video,
)
from streamconceal.mux.container.ts_packets import normalize_ts_packets
from streamconceal.mux.container.writer import ContainerWriter
from streamconceal.splice.dts import derive_dts
from streamconceal.splice.segment_scan import ScannedSegment
from streamconceal.splice.spool import Splice, SpooledFrame
from streamconceal.transport.containers import (
    has_edit_list_cuts,
    iter_packets,
    list_video_streams,
    open_container,
    parse_decoder_configuration,
    select_video_stream,
)
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.random_access import RandomAccessInput

RAW_DEMUXERS = {"h264": "h264", "hevc": "hevc", "mpeg2video": "mpegvideo"}


class RawFrameLocation(NamedTuple):
    """A frame of an elementary stream. The stream has no timestamps, so `pts` comes from the damage scan."""

    offset: int
    size: int
    pts: int
    is_key_frame: bool
    is_field_pair: bool


def locate_raw_frames(segment: ScannedSegment, recording: RandomAccessInput) -> list[RawFrameLocation]:
    ends = [*(info.offset for info in segment.coded_frames[1:]), recording.size]
    return [
        RawFrameLocation(
            info.offset,
            end - info.offset,
            segment.frames[info.display_index].pts,
            info.header.recovery_frame_count == 0,
            info.header.parity is not None,
        )
        for info, end in zip(segment.coded_frames, ends, strict=True)
        if info.display_index is not None
    ]


class ReplacementVideo(NamedTuple):
    splices: Mapping[int, list[Splice]]
    """The splices of each video stream, by stream index."""
    full_reencode_config: EncoderConfig | None
    """The configuration with which the entire main video was re-encoded, if it was."""
    raw_frames: list[RawFrameLocation]


class RemuxInput(NamedTuple):
    recording: RandomAccessInput
    demuxer: str
    programme_by_pid: Mapping[int, int]
    selected_programme: int | None
    """The number of the only programme to keep, or None to keep all."""
    original: RandomAccessInput
    """The unrepaired input. It differs from `recording` if that is a repaired transport stream."""
    work_directory: Path
    audio_scans: Sequence[AudioScan[PacketRange]] = ()
    """The audio damage of an MP4, Matroska or FLV input."""
    subpicture_pids: Collection[int] = ()
    """The PIDs with DVD subtitles, which FFmpeg does not recognize in a transport stream."""

    def select_streams(self, source: InputContainer) -> list[Stream]:
        return [
            stream
            for stream in source.streams
            if self.selected_programme in (None, self.programme_by_pid.get(stream.id))
            and stream.id not in self.subpicture_pids
        ]

    def select_main_video(self, source: InputContainer) -> av.VideoStream:
        """Return the first video of the selected programme, or of the input if none is selected."""
        streams = self.select_streams(source)
        videos = [video for video in list_video_streams(source) if video in streams]
        return videos[0] if videos else select_video_stream(source)


def _iter_raw_packets(
    recording: RandomAccessInput, demuxer: str, video: ReplacementVideo
) -> Iterator[tuple[int, av.Packet]]:
    splices = video.splices[0]
    frames_by_offset: list[tuple[int, SpooledFrame | RawFrameLocation]]
    frames_by_offset = [(splice.start, frame) for splice in splices for frame in splice.coded_frames]
    starts = [splice.start for splice in splices]
    for raw_frame in video.raw_frames:
        splice_count = bisect_right(starts, raw_frame.offset)
        if not (splice_count and raw_frame.offset < (splices[splice_count - 1].end or recording.size)):
            frames_by_offset.append((raw_frame.offset, raw_frame))
    frames_by_offset.sort(key=lambda pair: pair[0])
    frames = [frame for _, frame in frames_by_offset]
    for frame, dts in zip(frames, derive_dts([frame.pts for frame in frames]), strict=True):
        if isinstance(frame, SpooledFrame):
            data = frame.read()
        else:
            data = b"\0" + recording.read(frame.offset, frame.size)
            if demuxer == RAW_DEMUXERS["mpeg2video"]:
                data = trim_frame(data, is_field_pair=frame.is_field_pair)
        yield 0, create_video_packet(data, frame.pts, dts, frame.is_key_frame)


def _read_first_key_frame(recording: RandomAccessInput, demuxer: str, video: ReplacementVideo) -> bytes:
    with open_container(recording, demuxer) as source:
        video_stream = select_video_stream(source)
        packets = apply_splices(
            ((video_stream.index, packet) for packet in iter_packets(source, video_stream)),
            video_stream,
            video.splices[video_stream.index],
            keeps_framing=False,
        )
        return next((bytes(packet) for _, packet in packets if packet.is_keyframe), b"")


def _open_template_stream(
    remux_input: RemuxInput, video_stream: av.VideoStream, video: ReplacementVideo, stack: ExitStack
) -> av.VideoStream | None:
    """Return a stream with the output's video codec parameters, or None to use those of `video_stream`."""
    recording, demuxer = remux_input.recording, remux_input.demuxer
    if video.full_reencode_config:
        first_frame = video.splices[video_stream.index][0].coded_frames[0].read()
        demuxer = RAW_DEMUXERS[video.full_reencode_config.codec]
    elif demuxer in RAW_DEMUXERS.values() and (not video.raw_frames or video.raw_frames[0].offset):
        # The start of the input is dropped, and its parameter sets may be corrupt.
        first_frame = bytes(next(_iter_raw_packets(recording, demuxer, video))[1])
    elif parse_decoder_configuration(video_stream).is_corrupt:
        first_frame, demuxer = (
            _read_first_key_frame(recording, demuxer, video),
            RAW_DEMUXERS[video_stream.codec_context.name],
        )
    else:
        return None
    stream = stack.enter_context(av.open(io.BytesIO(first_frame), "r", demuxer)).streams.video[0]
    return stream if stream.codec_context.width else None


def warn_about_unsupported_streams(
    remux_input: RemuxInput, muxer: str, on_warning: Callable[[str], None]
) -> None:
    """Call `on_warning` for each stream or record that `muxer` cannot copy, before the repair starts."""
    if remux_input.subpicture_pids and muxer != "matroska":
        on_warning(f"{CONTAINER_NAMES[muxer]} does not support DVD subtitles; omitting them.")
    with open_container(remux_input.recording, remux_input.demuxer) as source:
        # An input without decodable video fails later, and that error should be the only message.
        if any(video.codec_context and video.codec_context.width for video in source.streams.video):
            plan_streams(remux_input.recording, source, remux_input.select_streams(source), muxer, on_warning)


def _iter_repaired_packets(
    remux_input: RemuxInput, source: InputContainer, video: ReplacementVideo, annex_b_stream: Stream | None
) -> Iterator[tuple[int, av.Packet]]:
    if remux_input.demuxer in RAW_DEMUXERS.values():
        return _iter_raw_packets(remux_input.recording, remux_input.demuxer, video)
    packets: Iterator[tuple[int, av.Packet]]
    packets = (
        (packet.stream_index, packet)
        for packet in repair_audio_packets(iter_packets(source), remux_input.audio_scans)
    )
    for stream in filter(is_supported_video, source.streams.video):
        splices = video.splices.get(stream.index, [])
        packets = apply_splices(packets, stream, splices, keeps_framing=stream is not annex_b_stream)
    return packets


def _read_original_parameter_sets(remux_input: RemuxInput, stream: av.VideoStream) -> bytes:
    """Return the parameter sets of the unrepaired `stream`. Those of the repaired one may be a span's."""
    if remux_input.original is remux_input.recording or remux_input.demuxer != "mpegts":
        return parse_decoder_configuration(stream).parameter_sets
    with suppress(InputError), open_container(remux_input.original, remux_input.demuxer) as original:
        for candidate in original.streams.video:
            if (candidate.id, get_codec_name(candidate)) == (stream.id, get_codec_name(stream)):
                return parse_decoder_configuration(candidate).parameter_sets
    return b""


class _Remuxer:
    """One pass from the container `source` to a file."""

    def __init__(
        self,
        remux_input: RemuxInput,
        source: InputContainer,
        muxer: str,
        on_warning: Callable[[str], None],
        template: av.VideoStream | None = None,
    ) -> None:
        """`template` has the codec parameters of the main video, if they are not those in `source`."""
        self._input, self._source, self._muxer = remux_input, source, muxer
        self._video_stream = video_stream = remux_input.select_main_video(source)
        if not template and (
            not video_stream.codec_context.width or parse_decoder_configuration(video_stream).is_corrupt
        ):
            raise InputError("cannot copy the video: its initial parameter sets are corrupt; use --reencode")
        self._templates = {video_stream.index: template} if template else {}
        self.plan = plan_streams(
            remux_input.recording,
            source,
            remux_input.select_streams(source),
            muxer,
            on_warning,
            self._templates,
        )

    def _create_renumberer(self, stream: av.VideoStream) -> ParameterSetRenumberer | None:
        template = self._templates.get(stream.index)
        codec, configuration = (
            get_codec_name(template or stream),
            parse_decoder_configuration(template or stream),
        )
        # Video with start codes repeats its parameter sets, which is sufficient for Matroska.
        if codec == "mpeg2video" or self._muxer not in (
            (*MP4_MUXERS, "matroska") if configuration.length_size else MP4_MUXERS
        ):
            return None
        parameter_sets = (
            configuration.parameter_sets if template else _read_original_parameter_sets(self._input, stream)
        )
        entry_type = self.plan.mp4_source.get_entry_type(stream.id) if self.plan.mp4_source else None
        return ParameterSetRenumberer(
            codec,
            parameter_sets.split(START_CODE)[1:],
            length_size=configuration.length_size,
            # Apple's players accept only hvc1 and dvh1, which forbid in-band parameter sets.
            removes_in_band_sets=self._muxer in MP4_MUXERS
            and codec == "hevc"
            and bool(configuration.parameter_sets)
            and entry_type not in (b"hev1", b"dvhe"),
        )

    def write(self, file: BinaryIO, packets: Iterable[tuple[int, av.Packet]]) -> None:
        plan, options = self.plan, {}
        if self._muxer in MP4_MUXERS:
            # Without this, FFmpeg omits Dolby Vision, stereo 3D and spherical records.
            options["strict"] = "unofficial"
        if plan.mp4_source:
            options |= {"movie_timescale": str(plan.mp4_source.timescale), "write_tmcd": "0"}
        renumberers = {
            stream.index: renumberer
            for stream in self._source.streams.video
            if stream in plan.copied
            and (is_supported_video(stream) and (renumberer := self._create_renumberer(stream)))
        }
        with closing(ContainerWriter(file, self._muxer, options)) as writer:
            if not plan.mp4_source:
                writer.container.metadata.update(self._source.metadata)
                writer.container.set_chapters(self._source.chapters())
            for stream in self._source.streams:
                if stream in plan.transcoded:
                    writer.add_transcoded_stream(cast(av.AudioStream, stream))
                elif stream in plan.copied:
                    writer.add_copied_stream(stream, self._templates.get(stream.index))
                elif stream.id in self._input.subpicture_pids and self._muxer == "matroska":
                    writer.add_subpicture_stream(stream)
            writer.write_packets(
                (index, renumber_packet(packet, renumberers[index]) if index in renumberers else packet)
                for index, packet in packets
            )
        if self._video_stream.index not in writer.first_dts:
            raise InputError(
                "cannot copy the video: it has no frame at which a player can start; use --reencode"
            )
        if self._muxer in MP4_MUXERS:
            complete_mp4(file, self._source, plan, writer.first_dts, renumberers)


def remux(
    remux_input: RemuxInput,
    file: BinaryIO,
    muxer: str,
    on_warning: Callable[[str], None],
    video: ReplacementVideo | None = None,
) -> None:
    """Write `remux_input` to `file`, which must also be readable. A transport stream input must already be
    repaired, and `video` must then be None.
    """
    if (
        video
        and remux_input.demuxer == "mp4"
        and muxer not in MP4_MUXERS
        and has_edit_list_cuts(remux_input.recording)
    ):
        _remux_presented_frames(remux_input, file, muxer, on_warning, video)
        return
    with ExitStack() as stack:
        source = stack.enter_context(open_container(remux_input.recording, remux_input.demuxer))
        video_stream = remux_input.select_main_video(source)
        template = video and _open_template_stream(remux_input, video_stream, video, stack)
        remuxer = _Remuxer(remux_input, source, muxer, on_warning, template)
        if video is None:
            streams = remuxer.plan.copied + remuxer.plan.transcoded
            packets = normalize_ts_packets(iter_packets(source), streams, remux_input.programme_by_pid)
        else:
            packets = _iter_repaired_packets(remux_input, source, video, template and video_stream)
            if (
                video_stream.disposition & av.stream.Disposition.multilayer
                and video.splices[video_stream.index]
            ):
                on_warning("The video is multi-layer HEVC; the re-encoded frames have only the base layer.")
        remuxer.write(file, packets)


def _remux_presented_frames(
    remux_input: RemuxInput,
    file: BinaryIO,
    muxer: str,
    on_warning: Callable[[str], None],
    video: ReplacementVideo,
) -> None:
    """Repair an MP4 input into a temporary MP4 file, and write the parts that its edit lists present."""
    on_warning(
        "Only the frames that the input's edit list presents are kept; those next to a cut may be re-encoded."
    )
    with (
        tempfile.TemporaryDirectory(dir=remux_input.work_directory) as directory,
        Path(directory, "repaired").open("w+b") as repaired_file,
    ):
        remux(remux_input, repaired_file, "mp4", on_warning, video)
        repaired_file.flush()
        recording = RandomAccessInput(repaired_file, DeclaredLosses())
        with open_container(recording, "mp4", ignore_editlist="1") as source:
            remuxer = _Remuxer(remux_input._replace(recording=recording), source, muxer, on_warning)
            streams = remuxer.plan.copied + remuxer.plan.transcoded
            remuxer.write(
                file,
                apply_edit_lists(recording, source, streams, Path(directory), video.full_reencode_config),
            )
