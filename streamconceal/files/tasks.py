"""The worker-side implementation of the tasks in `task_messages`."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from streamconceal.decode.crash_guard import CrashGuard, PositionCallback
from streamconceal.files.accounting.verifier import verify_output
from streamconceal.files.indexed_input import IndexedInput
from streamconceal.files.input_fingerprint import compute_sha256
from streamconceal.files.output_paths import Y4M_MUXER
from streamconceal.files.preparation import prepare_input
from streamconceal.files.single_pass import write_y4m
from streamconceal.files.smart_render import EncodedSpan, OutputPlan, SmartRenderer
from streamconceal.files.task_context import (
    JobResources,
    RepairContext,
    TaskContext,
    make_unique_path,
    open_source,
)
from streamconceal.files.task_messages import (
    FormatReportTask,
    InspectTask,
    PlanRepairTask,
    PlanResult,
    PrepareInputTask,
    ProbeFileTask,
    ProbePrefixTask,
    RepairSpanTask,
    ReportResult,
    SpanResult,
    SpanTaskSpec,
    TaskSummary,
    WriteOutputTask,
    WriteResult,
)
from streamconceal.files.task_specs import FileTaskSpec
from streamconceal.files.window.messages import RepairWindowTask, WarmUpTask
from streamconceal.files.window.repair import prepare_process, repair_window
from streamconceal.report.model import Report
from streamconceal.report.serialization import serialize_report
from streamconceal.report.thumbnails import merge_thumbnails, render_baseline
from streamconceal.runtime.progress import ProgressCallback, ignore_progress
from streamconceal.runtime.tasks import (
    ResultT,
    Serialized,
    StreamRange,
    Task,
    WarningCallback,
    ignore_warning,
)
from streamconceal.splice.reencode import SpanTask, reencode_span
from streamconceal.splice.spool import Spool
from streamconceal.transport.declared_loss import DeclaredLosses, read_loss_map
from streamconceal.transport.format_probe import SEEKABLE_FORMATS
from streamconceal.transport.inputs import open_input, probe_file_format
from streamconceal.transport.sequential_reader import SequentialReader, open_file


class WorkerContext:
    """Runs the tasks of one worker."""

    def __init__(self) -> None:
        self._job_resources = JobResources()

    def run_task(
        self,
        task: Task[ResultT],
        progress: ProgressCallback,
        on_warning: WarningCallback,
        on_position: PositionCallback = lambda stream_range: None,
    ) -> ResultT:
        context = TaskContext(
            self._job_resources, CrashGuard(task.skipped_ranges, on_position), progress, on_warning
        )
        return _HANDLERS[type(task)](context, task)

    def close(self) -> None:
        self._job_resources.close()


def _probe_file(context: TaskContext, task: ProbeFileTask) -> None:
    with open_input(
        str(task.path), None, DeclaredLosses(), ignore_warning, temp_directory=task.work_directory
    ):
        pass


def _probe_prefix(context: TaskContext, task: ProbePrefixTask) -> None:
    with open_file(task.path) as file:
        # Containers and captures can be validated only when they are complete.
        if probe_file_format(file) not in SEEKABLE_FORMATS:
            SequentialReader(file)


def _inspect_file(context: TaskContext, task: InspectTask) -> Report:
    settings = task.settings
    declared_losses = read_loss_map(settings.loss_map)
    with open_input(str(task.path), settings.programme, declared_losses, context.add_note) as source:
        indexed_input = IndexedInput(source, settings.programme, context.progress)
        scan_results = indexed_input.scan_tracks(settings, context.guard, context.progress)
        indexed_input.scan_audio(settings, context.progress, conceal=False)
        report = indexed_input.combine_reports(
            {
                scan_result.track: scan_result.collect_report_frames().build_report(context.guard)
                for scan_result in scan_results
            }
        )
    report.notes += context.notes
    return report


def _build_write_result(
    video_path: Path, report: Report, summaries: list[TaskSummary], skipped_ranges: tuple[StreamRange, ...]
) -> WriteResult:
    remote_count = sum(summary.remote_count for summary in summaries)
    fallback_count = sum(summary.fallback_count for summary in summaries)
    if remote_count or fallback_count:
        report.add_note(
            f"Workers concealed {remote_count:,} pictures; {fallback_count:,} were concealed locally."
        )
    for text in (text for summary in summaries for text in summary.notes):
        report.add_note(text)
    thumbnails = merge_thumbnails(
        summary.thumbnail_collector for summary in summaries if summary.thumbnail_collector
    )
    return WriteResult(video_path, report, Serialized(thumbnails), skipped_ranges)


def _write_and_verify(
    context: TaskContext,
    indexed_input: IndexedInput,
    spec: FileTaskSpec,
    plan: OutputPlan,
    encoded_spans: list[EncodedSpan],
    summaries: list[TaskSummary],
    skipped_ranges: tuple[StreamRange, ...],
) -> WriteResult:
    video_path = make_unique_path(spec.work_directory, "video")
    renderer = SmartRenderer(indexed_input, spec, context.guard, context.progress, context.add_note)
    report = renderer.write(plan, encoded_spans, video_path)
    result = _build_write_result(video_path, report, summaries, skipped_ranges)
    verify_output(indexed_input, spec, result.report, video_path)
    return result


def _store_span_task(task: SpanTask) -> SpanTaskSpec:
    input_path = task.input_file.path
    return SpanTaskSpec(
        len(task.scanned_frames), input_path, Serialized(task, input_path.with_suffix(".task"))
    )


def _plan_repair(context: TaskContext, task: PlanRepairTask) -> PlanResult | WriteResult:
    spec, repair_context = task.spec, RepairContext(context, task.spec)
    with open_source(context, spec) as source:
        if spec.muxer == Y4M_MUXER:
            video_path = repair_context.make_temp_path("video")
            report = write_y4m(context, repair_context, source, spec.job.settings, video_path)
            return _build_write_result(
                video_path, report, [repair_context.build_summary()], task.skipped_ranges
            )
        progress = repair_context.report_progress
        indexed_input = IndexedInput(source, spec.job.settings.programme, progress)
        renderer = SmartRenderer(indexed_input, spec, context.guard, progress, context.add_note)
        plan, span_tasks = renderer.plan(repair_context.build_pipeline, repair_context.make_temp_path)
        spans = list(map(_store_span_task, span_tasks))
        if not spans:
            summaries = [repair_context.build_summary()]
            return _write_and_verify(context, indexed_input, spec, plan, [], summaries, task.skipped_ranges)
    return PlanResult(
        spans, Serialized(plan), Serialized(repair_context.build_summary()), task.skipped_ranges
    )


def _repair_span(context: TaskContext, task: RepairSpanTask) -> SpanResult:
    span_task = task.span_task.load()
    repair_context = RepairContext(context, replace(task.spec, with_thumbnails=span_task.collect_thumbnails))
    with Spool(repair_context.make_temp_path("span")) as spool:
        pipeline = repair_context.build_pipeline(span_task.declared_blocks)
        splice, frames = reencode_span(
            span_task, pipeline, context.guard, spool, repair_context.report_progress
        )
    encoded_span = EncodedSpan(splice, frames, task.skipped_ranges)
    return SpanResult(
        Serialized(encoded_span, repair_context.make_temp_path("result")),
        Serialized(repair_context.build_summary()),
    )


def _write_output(context: TaskContext, task: WriteOutputTask) -> WriteResult:
    spec, plan, plan_summary = task.spec, task.output_plan.load(), task.plan_summary.load()
    encoded_spans = [result.encoded_span.load() for result in task.span_results]
    summaries = [plan_summary, *(result.summary.load() for result in task.span_results)]
    # Extend the planning task's notes, so that a warning is not repeated.
    context.notes = plan_summary.notes
    skipped_ranges = tuple({stream_range for span in encoded_spans for stream_range in span.skipped_ranges})
    with open_source(context, spec) as source:
        indexed_input = IndexedInput(source, spec.job.settings.programme, context.progress, plan.snapshot)
        return _write_and_verify(context, indexed_input, spec, plan, encoded_spans, summaries, skipped_ranges)


def _format_report(context: TaskContext, task: FormatReportTask) -> ReportResult:
    spec, result = task.spec, task.write_result
    with ExitStack() as stack:
        baseline_renderer = None
        if spec.with_thumbnails:
            source = stack.enter_context(open_source(context, spec))
            main_video = IndexedInput(source, spec.job.settings.programme, ignore_progress).videos[0]
            baseline_renderer = partial(render_baseline, main_video, context.guard)
        result.report.input_sha256 = spec.source.sha256
        result.report.output_sha256 = compute_sha256(result.video_path)
        text = serialize_report(result.report, task.names, result.thumbnails.load(), baseline_renderer)
    return ReportResult(result.report, text)


_HANDLERS = dict(
    [
        ProbeFileTask.bind_handler(_probe_file),
        ProbePrefixTask.bind_handler(_probe_prefix),
        PrepareInputTask.bind_handler(prepare_input),
        InspectTask.bind_handler(_inspect_file),
        PlanRepairTask.bind_handler(_plan_repair),
        RepairSpanTask.bind_handler(_repair_span),
        WriteOutputTask.bind_handler(_write_output),
        FormatReportTask.bind_handler(_format_report),
        RepairWindowTask.bind_handler(repair_window),
        WarmUpTask.bind_handler(prepare_process),
    ]
)
