"""Smart rendering: copy the input, and replace only its damaged video and audio."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av

from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.frame import FrameInfo
from streamconceal.decode.pipeline import Pipeline
from streamconceal.encode import presets
from streamconceal.encode.presets import EncoderConfig
from streamconceal.errors import InputError, OutputError
from streamconceal.files.damage_scan import ReportFrames, TrackScanResult
from streamconceal.files.frame_reporting import add_frames_to_report
from streamconceal.files.full_reencode import FullReencode, encode_tracks, select_reencoded_tracks
from streamconceal.files.indexed_input import IndexedInput, InputSnapshot
from streamconceal.files.integrity_check import add_integrity_check
from streamconceal.files.span_encoding import EncoderConfigurator
from streamconceal.files.task_specs import FileTaskSpec
from streamconceal.files.ts_writer import TrackOutput, write_transport_stream
from streamconceal.mux.container.remuxer import (
    RAW_DEMUXERS,
    RawFrameLocation,
    RemuxInput,
    ReplacementVideo,
    locate_raw_frames,
    remux,
    warn_about_unsupported_streams,
)
from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.mux.ts.pid_rewriter import select_output_pid
from streamconceal.mux.ts.splice_edits import generate_pes_splits, merge_pes_splits
from streamconceal.report.model import ReencodedSpan, Report
from streamconceal.report.summary import CODEC_NAMES, format_count
from streamconceal.report.thumbnails import MAX_THUMBNAILS
from streamconceal.runtime.prefetch import prefetch
from streamconceal.runtime.progress import ProgressCallback
from streamconceal.runtime.tasks import StreamRange
from streamconceal.splice.reencode import SpanTask, create_span_task
from streamconceal.splice.spool import Splice, Spool
from streamconceal.transport.container_tracks import ContainerTrack
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.mp4_boxes import is_quicktime
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.tracks import Track, TsTrack
from streamconceal.transport.ts.descriptors import SUBPICTURE_DESCRIPTOR
from streamconceal.transport.video_tracks import iter_video_fragments

_PREFETCH_FRAME_COUNT = 4

TempPathFactory = Callable[[str], Path]
PipelineBuilder = Callable[[DeclaredBlocks], Pipeline]


class EncodedSpan(NamedTuple):
    """The result of repairing and re-encoding one span."""

    splice: Splice
    frames: Sequence[FrameInfo]
    skipped_ranges: tuple[StreamRange, ...]


class _SpanLocation(NamedTuple):
    """The track and the frame range of a span."""

    report_frames: ReportFrames
    frame_indices: range
    is_extended: bool


@dataclass
class OutputPlan:
    """The state that `SmartRenderer.write` needs in addition to the encoded spans."""

    snapshot: InputSnapshot
    report_frames: dict[int, ReportFrames]
    """The scan results by index in `IndexedInput.tracks`."""
    is_unchanged: bool = False
    full_reencodes: list[FullReencode] = field(default_factory=list)
    span_locations: list[_SpanLocation] = field(default_factory=list)
    raw_frame_locations: list[RawFrameLocation] = field(default_factory=list)
    pes_splits: dict[int, list[Splice]] = field(default_factory=dict)
    """By track index, the pictures that need a separate PES packet, because a container needs their PTS."""


def get_demuxer_name(track: Track) -> str:
    if isinstance(track, ContainerTrack):
        return track.demuxer
    return "mpegts" if isinstance(track, TsTrack) else RAW_DEMUXERS[track.codec]


class SmartRenderer:
    """Plans and writes the output. `plan` and `write` can run in different processes."""

    def __init__(
        self,
        indexed_input: IndexedInput,
        spec: FileTaskSpec,
        guard: CrashGuard,
        progress: ProgressCallback,
        add_note: Callable[[str], None],
    ) -> None:
        self._input, self._spec, self._muxer = indexed_input, spec, spec.muxer
        self._guard, self._progress, self._add_note = guard, progress, add_note
        self._settings = settings = spec.job.settings
        self._main_track, self._demuxer = indexed_input.tracks[0], get_demuxer_name(indexed_input.tracks[0])
        self._is_same_format = self._demuxer == self._muxer or (
            (self._demuxer, self._muxer) == ("mp4", "mov") and is_quicktime(indexed_input.recording)
        )
        self._schedule = (
            PacketSchedule(indexed_input.recording, indexed_input.index) if indexed_input.index else None
        )
        self._configurator = EncoderConfigurator(self._schedule, len(indexed_input.videos))
        self._reencoded_runs = [
            (tracks, presets.build_full_reencode_config(codec, settings.quality, lossless=settings.lossless))
            for tracks, codec in select_reencoded_tracks(
                indexed_input.videos, settings, allows_codec_changes=self._muxer == "mpegts"
            )
        ]
        if self._schedule and (self._muxer != "mpegts" or settings.lossless or settings.quality is not None):
            self._schedule.disable_constant_rate()

    def _build_remux_input(self, recording: RandomAccessInput) -> RemuxInput:
        index, selected_number = self._input.index, self._settings.programme
        # Sort the selected programme last, so that it owns the PIDs that it shares with others.
        programmes = sorted(
            index.programmes if index else (), key=lambda programme: programme.number == selected_number
        )
        programme_by_pid = {
            pid: programme.number for programme in programmes for pid in programme.stream_types
        }
        for video in self._input.ts_videos:
            if (output_pid := select_output_pid(video)) and video[0].programme is not None:
                programme_by_pid.setdefault(output_pid, video[0].programme)
        return RemuxInput(
            recording,
            self._demuxer,
            programme_by_pid,
            selected_number,
            self._input.recording,
            self._spec.work_directory,
            () if index else self._input.audio_scans,
            {
                pid
                for programme in programmes
                for pid in programme.stream_types
                if programme.descriptors[pid] == SUBPICTURE_DESCRIPTOR
            },
        )

    def plan(
        self, build_pipeline: PipelineBuilder, make_temp_path: TempPathFactory
    ) -> tuple[OutputPlan, Iterator[SpanTask]]:
        """Scan the input, and return the plan and the span tasks. A full re-encode also runs here.

        The plan is complete when the span tasks have been consumed.
        """
        indexed_input, is_same_format = self._input, self._is_same_format
        remux_input = self._build_remux_input(indexed_input.recording)
        if not is_same_format:
            warn_about_unsupported_streams(remux_input, self._muxer, self._add_note)
        reencoded_tracks = [track for tracks, _ in self._reencoded_runs for track in tracks]
        scan_results = indexed_input.scan_tracks(
            self._settings, self._guard, self._progress, reencoded_tracks
        )
        indexed_input.scan_audio(self._settings, self._progress)
        plan = OutputPlan(
            indexed_input.create_snapshot(),
            {
                indexed_input.tracks.index(result.track): result.collect_report_frames()
                for result in scan_results
            },
        )
        # Duplicates are not a loss, but FFmpeg's demuxer passes them to the decoders.
        if duplicate_count := indexed_input.index.duplicate_count if indexed_input.index else 0:
            self._add_note(f"Removing {format_count(duplicate_count, 'duplicate TS packet')}.")
        if is_same_format and not (
            reencoded_tracks
            or duplicate_count
            or indexed_input.is_damaged
            or any(result.is_damaged for result in scan_results)
        ):
            plan.is_unchanged = True
            return plan, iter(())
        if self._demuxer == "mp4" and any(result.has_invalid_offsets for result in scan_results):
            raise InputError("cannot copy the video: the MP4 index has invalid frame offsets; use --reencode")
        if is_same_format and not self._schedule:
            warn_about_unsupported_streams(remux_input, self._muxer, self._add_note)
        plan.full_reencodes = [
            self._reencode_all(tracks, config, build_pipeline, make_temp_path(f"full-reencode{index}"))
            for index, (tracks, config) in enumerate(self._reencoded_runs)
        ]
        if not reencoded_tracks and self._demuxer in RAW_DEMUXERS.values():
            plan.raw_frame_locations = locate_raw_frames(
                scan_results[0].segments[0][1], indexed_input.recording
            )
        for track_index, result in zip(plan.report_frames, scan_results, strict=True):
            if isinstance(result.track, TsTrack) and not is_same_format:
                segments = (segment for _, segment in result.segments)
                plan.pes_splits[track_index] = list(generate_pes_splits(result.track, segments))
        return plan, self._create_span_tasks(scan_results, plan, make_temp_path)

    def _create_span_tasks(
        self, scan_results: list[TrackScanResult], plan: OutputPlan, make_temp_path: TempPathFactory
    ) -> Iterator[SpanTask]:
        for scan_result, report_frames in zip(scan_results, plan.report_frames.values(), strict=True):
            track = scan_result.track
            for base_index, span in scan_result.select_spans(trim_start=not self._is_same_format):
                span_index, positions = len(plan.span_locations), span.display_range
                frame_indices = range(base_index + positions.start, base_index + positions.stop)
                plan.span_locations.append(_SpanLocation(report_frames, frame_indices, span.is_extended))
                yield create_span_task(
                    track,
                    span,
                    self._configurator.build_span_config(track, span),
                    scan_result.declared_blocks,
                    make_temp_path(f"span-input{span_index}"),
                    collect_thumbnails=self._spec.with_thumbnails
                    and track in self._input.videos[0]
                    and span_index < MAX_THUMBNAILS,
                )

    def _reencode_all(
        self, tracks: list[Track], config: EncoderConfig, build_pipeline: PipelineBuilder, spool_path: Path
    ) -> FullReencode:
        track = tracks[0]
        if not self._settings.needs_full_reencode:
            self._add_note(
                f"The video changes its codec; re-encoding its {CODEC_NAMES[track.codec]} part"
                f" to {CODEC_NAMES[config.codec]}, because the output allows one codec per track."
            )
        declared_blocks = DeclaredBlocks(
            self._input.recording.declared_losses if track is self._main_track else DeclaredLosses()
        )
        pipeline, report = build_pipeline(declared_blocks), Report(track.codec, track.programme)
        frame_source = add_integrity_check(pipeline, tracks, self._settings, self._guard, self._progress)
        decoded_frames = self._guard.iter_frames(frame_source, track.pid, iter_video_fragments(tracks))
        with (
            Spool(spool_path) as spool,
            closing(prefetch(decoded_frames, _PREFETCH_FRAME_COUNT)) as prefetched_frames,
        ):
            frames = add_frames_to_report(
                prefetched_frames,
                report,
                declared_blocks=declared_blocks,
                guard=self._guard,
                pid=track.pid,
                progress=self._progress,
                input_size=track.recording.size,
            )
            splices = encode_tracks(tracks, frames, partial(self._configurator.limit_bit_rate, config), spool)
        report.spans = [ReencodedSpan(0, report.pictures - 1, 0.0, report.duration, extended=False)]
        return FullReencode(splices, report)

    def write(self, plan: OutputPlan, spans: Sequence[EncodedSpan], target: Path) -> Report:
        outputs: dict[Track, TrackOutput] = {}
        reports: dict[Track, Report] = {}
        for (tracks, config), reencode in zip(self._reencoded_runs, plan.full_reencodes, strict=True):
            reports[tracks[0]] = reencode.report
            for track, splice in zip(tracks, reencode.splices, strict=True):
                outputs[track] = TrackOutput([splice], config.codec)
        for track_index, report_frames in plan.report_frames.items():
            track = self._input.tracks[track_index]
            track_spans = [
                pair
                for pair in zip(plan.span_locations, spans, strict=True)
                if pair[0].report_frames is report_frames
            ]
            splices = [span.splice for _, span in track_spans]
            outputs[track] = TrackOutput(
                merge_pes_splits(splices, plan.pes_splits.get(track_index, ())), track.codec
            )
            reports[track] = self._build_report(report_frames, track_spans)
        report = self._input.combine_reports(reports, is_repaired=True)
        try:
            with target.open("w+b") as file:
                if plan.is_unchanged:
                    file.writelines(self._input.recording.iter_chunks())
                    for track_report in (report, *report.others):
                        track_report.mark_truncated_frame_copied()
                elif self._schedule:
                    self._write_from_ts(file, outputs, report)
                else:
                    video = ReplacementVideo(
                        {track.pid: output.splices for track, output in outputs.items()},
                        self._reencoded_runs[0][1] if self._settings.needs_full_reencode else None,
                        plan.raw_frame_locations,
                    )
                    remux(
                        self._build_remux_input(self._input.recording),
                        file,
                        self._muxer,
                        self._add_note,
                        video,
                    )
        except av.FFmpegError as error:
            raise OutputError(f"cannot write the output: {error.strerror}") from error
        return report

    def _build_report(
        self, report_frames: ReportFrames, spans: list[tuple[_SpanLocation, EncodedSpan]]
    ) -> Report:
        """Build a track's report, with the scanned frames in `spans` replaced by the repaired frames."""
        repaired_frames = (
            pair for location, span in spans for pair in zip(location.frame_indices, span.frames, strict=True)
        )
        report = report_frames.build_report(self._guard, repaired_frames)
        for location, span in spans:
            if span.frames:
                report.add_span(location.frame_indices.start, span.frames, extended=location.is_extended)
            if span.skipped_ranges != self._guard.skipped_ranges:
                report.mark_crashed_frames(location.frame_indices)
        return report

    def _write_from_ts(self, file: BinaryIO, outputs: dict[Track, TrackOutput], report: Report) -> None:
        assert self._schedule is not None
        write = partial(write_transport_stream, self._input, self._schedule, outputs, report, self._progress)
        if self._muxer == "mpegts":
            write(file)
            return
        with tempfile.TemporaryFile(dir=self._spec.work_directory) as temp_file:
            write(temp_file, is_for_container=True)
            temp_file.flush()
            remux(
                self._build_remux_input(RandomAccessInput(temp_file, DeclaredLosses())),
                file,
                self._muxer,
                self._add_note,
            )
