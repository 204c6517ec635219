"""Repair a window like a file, but change only what is complete in it and can still meet its deadline."""

import io
import math
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamconceal.concealment.time_budget import TimeBudget
from streamconceal.encode.presets import select_faster_preset
from streamconceal.files.damage_scan import TrackScanResult
from streamconceal.files.indexed_input import IndexedInput
from streamconceal.files.span_encoding import EncoderConfigurator
from streamconceal.files.task_context import TaskContext, make_unique_path
from streamconceal.files.ts_writer import TrackOutput, TsEditPlan, plan_ts_edits
from streamconceal.files.window.effort import CostModel
from streamconceal.files.window.messages import Patch, RepairWindowTask, WarmUpTask, WindowResult
from streamconceal.files.window.patch import build_patch
from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.mux.ts.remuxer import TsRemuxer
from streamconceal.options import Mode
from streamconceal.pipeline_factory import PipelineFactory
from streamconceal.report.model import Report
from streamconceal.runtime.progress import ignore_progress
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.settings import Settings
from streamconceal.splice.reencode import create_span_task, reencode_span
from streamconceal.splice.span import Span
from streamconceal.splice.splicers.factory import create_splicer
from streamconceal.splice.spool import Splice, Spool
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.inputs import open_input
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE, LossCause
from streamconceal.transport.tracks import Track

# An audio gap needs context after it, and the last PES packets of a window are truncated.
_END_MARGIN_SECONDS = 0.25
# The remultiplexing takes time, and the audio edits of a loss can start before its span.
_WRITE_MARGIN_SECONDS = 0.3
# Lookahead does most of its work before the first frame, so frames do not measure the progress. With this
# constant value, it stops when about a quarter of the time remains.
_BUDGET_FRACTION = 0.8


class _DeadlineError(Exception):
    pass


class _TrackRange(NamedTuple):
    """A byte range of one PID."""

    pid: int
    start: int
    end: int


class _SpanGroup(NamedTuple):
    track_range: _TrackRange
    scan_result: TrackScanResult
    spans: list[Span]


def _is_complete(span: Span) -> bool:
    """Return whether the window has the frames that the span needs, and the original resumes after it."""
    if not span.has_key_frame or span.lookahead_end_index + 1 >= len(span.segment.coded_frames):
        return False
    # A span that follows closely ends the header rewriting early, so both are spliced or neither.
    splicer, next_frame = create_splicer(span), span.segment.coded_frames[span.end_index]
    assert splicer is not None
    return next_frame.header.resets_poc or not splicer.needs_header_rewrite(span, span.end_index)


def _locate_spans(pid: int, first: Span, last: Span, size: int) -> _TrackRange:
    start = first.segment.coded_frames[first.first_index].offset if first.first_index else 0
    return _TrackRange(pid, start, last.get_offset(last.end_index) or size)


class _WindowRepairer:
    def __init__(
        self, context: TaskContext, task: RepairWindowTask, indexed_input: IndexedInput, directory: Path
    ) -> None:
        assert indexed_input.index
        self._context, self._task, self._input, self._directory = context, task, indexed_input, directory
        self._window, self._size = task.window, indexed_input.recording.size
        self._schedule = PacketSchedule(indexed_input.recording, indexed_input.index)
        times = self._window.content.times
        # An edit at offset 0 would remove the partial frames with which the window starts.
        self._start = max(self._window.editable_index, 1) * TS_PACKET_SIZE
        end_time = math.inf if self._window.is_final else times[-1] - _END_MARGIN_SECONDS
        self._end = self._pending_offset = int(np.searchsorted(times, end_time)) * TS_PACKET_SIZE
        self._skipped_ranges: list[_TrackRange] = []
        self._late_ranges: list[tuple[float, float]] = []
        self._cost_model = CostModel(task.cost_factor, is_pool_shared=task.is_pool_shared)
        self._reduced_span_count = 0
        self._remote_counts = np.zeros(2, int)

    def _get_time(self, offset: int) -> float:
        return float(self._window.content.times.take(offset // TS_PACKET_SIZE, mode="clip"))

    def repair(self) -> WindowResult:
        settings = replace(self._task.settings, quick=not self._window.needs_integrity_check)
        other_tracks = [track for track in self._input.tracks if track.pid not in self._window.video_pids]
        scan_results = self._input.scan_tracks(settings, self._context.guard, ignore_progress, other_tracks)
        self._input.scan_audio(settings, ignore_progress)
        outputs = self._repair_videos(scan_results)
        plan = self._filter_plan(plan_ts_edits(self._input, self._schedule, outputs, Report()))
        concealed_audio = tuple(
            (gap.replacement.method, gap.duration / TICKS_PER_SECOND)
            for scan in self._input.audio_scans
            for gap in scan.gaps
            if gap.replacement.method
            and any(
                edit.pid == scan.pid and edit.start <= gap.location.read_offset < edit.end
                for edit in plan.edits
            )
        )
        return WindowResult(
            self._remux(plan),
            math.inf if self._window.is_final else self._get_time(self._pending_offset),
            tuple(self._late_ranges),
            concealed_audio,
            tuple(self._remote_counts.tolist()),
            self._reduced_span_count,
            self._cost_model.factor,
        )

    def _iter_span_groups(self, scan_result: TrackScanResult) -> Iterator[_SpanGroup]:
        """Yield the complete runs of spans that cannot be spliced separately."""
        for _, segment in scan_result.segments:
            # Receivers are already decoding, so a splice must not treat offset 0 as the stream's start.
            segment.start = max(segment.start, 1)
        pid, spans = scan_result.track.pid, list[Span]()
        for _, span in scan_result.select_spans(trim_start=False):
            track_range = _locate_spans(pid, [*spans, span][0], span, self._size)
            if track_range.start >= self._start:
                spans.append(span)
                if _is_complete(span):
                    yield _SpanGroup(track_range, scan_result, spans)
                    spans = []
            # A span without frames would only trim the start of the window.
            elif span.display_range:
                self._skip_late_range(track_range)
        if spans:
            track_range = _locate_spans(pid, spans[0], spans[-1], self._size)
            if self._window.is_final:
                yield _SpanGroup(track_range, scan_result, spans)
            else:
                self._mark_pending_range(track_range)

    def _repair_videos(self, scan_results: list[TrackScanResult]) -> dict[Track, TrackOutput]:
        outputs = {result.track: TrackOutput([], result.track.codec) for result in scan_results}
        groups = [group for result in scan_results for group in self._iter_span_groups(result)]
        groups.sort(key=lambda group: group.track_range.start)
        patch_deadline = math.inf
        for index, (track_range, result, spans) in enumerate(groups):
            # All spans are in one patch, which is needed when its first span is output.
            deadline = self._get_time(track_range.start) + self._task.deadline_offset - _WRITE_MARGIN_SECONDS
            deadline = min(deadline, patch_deadline)
            remaining_spans = (span for group in groups[index:] for span in group.spans)
            is_reduced = deadline < math.inf and (
                self._task.is_pool_busy
                or not self._cost_model.can_finish(remaining_spans, deadline - time.time())
            )
            try:
                splices = [self._measure_repair(result, span, deadline, is_reduced) for span in spans]
            except _DeadlineError:
                self._skip_late_range(track_range)
            else:
                outputs[result.track].splices.extend(splices)
                patch_deadline = deadline
        return outputs

    def _skip_late_range(self, track_range: _TrackRange) -> None:
        self._skipped_ranges.append(track_range)
        self._late_ranges.append((self._get_time(track_range.start), self._get_time(track_range.end)))

    def _mark_pending_range(self, track_range: _TrackRange) -> None:
        self._skipped_ranges.append(track_range)
        self._pending_offset = min(self._pending_offset, track_range.start)

    def _measure_repair(
        self, scan_result: TrackScanResult, span: Span, deadline: float, is_reduced: bool
    ) -> Splice:
        start_time, splice = time.monotonic(), None
        try:
            splice = self._repair_span(scan_result, span, deadline, is_reduced)
        finally:
            if not is_reduced:
                self._cost_model.record_duration(
                    span, time.monotonic() - start_time, is_complete=bool(splice)
                )
        if is_reduced:
            self._cost_model.record_reduced_repair()
            self._reduced_span_count += 1
        return splice

    def _repair_span(
        self, scan_result: TrackScanResult, span: Span, deadline: float, is_reduced: bool
    ) -> Splice:
        """Raise _DeadlineError at `deadline`, a `time.time()` value."""

        def check_deadline(*_: object) -> None:
            if time.time() > deadline:
                raise _DeadlineError

        check_deadline()
        budget = TimeBudget(None if deadline == math.inf else deadline - time.time())
        budget.update_progress(_BUDGET_FRACTION)
        track, settings = scan_result.track, self._task.settings
        config = EncoderConfigurator(self._schedule, len(self._input.videos)).build_span_config(track, span)
        if is_reduced:
            settings, config = replace(settings, mode=Mode.LIVE), select_faster_preset(config)
        span_task = create_span_task(
            track,
            span,
            config,
            scan_result.declared_blocks,
            make_unique_path(self._directory, "span-input"),
            collect_thumbnails=False,
        )
        with (
            PipelineFactory(settings, budget) as factory,
            Spool(make_unique_path(self._directory, "span")) as spool,
        ):
            pipeline = factory.create_pipeline(span_task.declared_blocks)
            splice, _ = reencode_span(
                span_task, pipeline, self._context.guard, spool, check_deadline, check_deadline
            )
            self._remote_counts += factory.remote_job_counts
        return splice

    def _filter_plan(self, plan: TsEditPlan) -> TsEditPlan:
        """Keep the edits inside the editable range. Other losses remain gaps, for a later window to find."""
        edits = []
        for edit in plan.edits:
            track_range = _TrackRange(edit.pid, edit.start, edit.end)
            if edit.start < self._start:
                self._skipped_ranges.append(track_range)
            elif edit.end > self._end and not (edit.pid in plan.reencoded_pids and edit.start < edit.end):
                self._mark_pending_range(track_range)
            else:
                edits.append(edit)
        unrepaired_losses = set(plan.unrepaired_losses)
        remaining_losses = [
            loss
            for loss in self._schedule.index.losses
            if loss.cause == LossCause.CONTINUITY
            and loss.offset >= self._start
            and (
                loss in unrepaired_losses
                or loss.offset >= self._end
                or any(
                    pid == loss.pid and start <= loss.offset <= end
                    for pid, start, end in self._skipped_ranges
                )
            )
        ]
        return plan._replace(edits=edits, unrepaired_losses=remaining_losses)

    def _remux(self, plan: TsEditPlan) -> Patch | None:
        file = io.BytesIO()
        remuxer = TsRemuxer(file, self._schedule, *plan)
        backlog_count = remuxer.remux(self._input.recording, lambda offset: None, self._start)
        output = np.frombuffer(file.getbuffer(), np.uint8).reshape(-1, TS_PACKET_SIZE)
        content, packet_ticks = self._window.content, self._schedule.packet_ticks or 0
        return build_patch(content, self._start // TS_PACKET_SIZE, output, backlog_count, packet_ticks)


def repair_window(context: TaskContext, task: RepairWindowTask) -> WindowResult:
    programme = task.settings.programme
    with tempfile.TemporaryDirectory(prefix="streamconceal-", dir=task.work_directory) as directory:
        path = Path(directory, "window.ts")
        path.write_bytes(task.window.content.packets.data)
        with open_input(str(path), programme, DeclaredLosses(), ignore_warning) as source:
            indexed_input = IndexedInput(source, programme, ignore_progress)
            return _WindowRepairer(context, task, indexed_input, Path(directory)).repair()


def prepare_process(context: TaskContext, task: WarmUpTask) -> int:
    from streamconceal.remote.concealer_cache import make_warmup_job

    with PipelineFactory(Settings(), TimeBudget(None)) as factory:
        factory.warm_up(make_warmup_job())
    return os.getpid()
