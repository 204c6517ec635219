"""Sequential repair of the main video without span selection, for Y4M output and `frames`."""

from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from streamconceal.concealment.time_budget import TimeBudget
from streamconceal.decode.crash_guard import CrashGuard, FrameSource
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.frame import Frame
from streamconceal.encode.format_converter import FormatConverter
from streamconceal.encode.y4m import Y4mWriter
from streamconceal.files.accounting.verifier import verify_y4m_output
from streamconceal.files.frame_reporting import add_frames_to_report
from streamconceal.files.indexed_input import IndexedInput
from streamconceal.files.integrity_check import add_incremental_check, add_integrity_check
from streamconceal.files.task_context import RepairContext, TaskContext
from streamconceal.pipeline_factory import PipelineFactory
from streamconceal.report.model import Report
from streamconceal.runtime.atomic_write import start_writeback
from streamconceal.runtime.prefetch import prefetch
from streamconceal.runtime.progress import ProgressCallback, ignore_progress
from streamconceal.runtime.tasks import (
    ignore_warning,
)
from streamconceal.settings import Settings
from streamconceal.transport.declared_loss import read_loss_map
from streamconceal.transport.inputs import ProbedInput, open_input
from streamconceal.transport.model import Fragment, Loss
from streamconceal.transport.sequential_reader import SequentialReader
from streamconceal.transport.video_tracks import iter_video_fragments

_PREFETCH_FRAME_COUNT = 8
_WRITEBACK_BYTES = 16 << 20


def _iter_video_events(source: ProbedInput, indexed_input: IndexedInput | None) -> Iterator[Fragment | Loss]:
    """Yield the events of the main video. The index of a TS file provides its replays and codec changes."""
    if not (indexed_input and indexed_input.index):
        yield from source.iter_events()
        return
    yield from indexed_input.index.losses
    yield from iter_video_fragments(indexed_input.videos[0])


def _repair_in_one_pass(
    source: ProbedInput,
    indexed_input: IndexedInput | None,
    frame_source: FrameSource[Frame],
    declared_blocks: DeclaredBlocks,
    guard: CrashGuard,
    report: Report,
    progress: ProgressCallback,
) -> Generator[Frame, None, None]:
    def iter_fragments() -> Iterator[Fragment]:
        for event in _iter_video_events(source, indexed_input):
            if isinstance(event, Loss):
                report.transport_losses.append(event)
            else:
                yield event

    pid = _get_main_pid(source)
    frames = guard.iter_frames(frame_source, pid, iter_fragments())
    return add_frames_to_report(
        frames,
        report,
        declared_blocks=declared_blocks,
        guard=guard,
        pid=pid,
        progress=progress,
        input_size=source.size,
    )


def _get_main_pid(source: ProbedInput) -> int:
    return source.reader.selection.pid if isinstance(source.reader, SequentialReader) else source.reader.pid


def iter_repaired_frames(path: str, settings: Settings) -> Iterator[Frame]:
    with (
        open_input(path, settings.programme, read_loss_map(settings.loss_map), ignore_warning) as source,
        PipelineFactory(settings, TimeBudget(None)) as pipeline_factory,
    ):
        declared_blocks = DeclaredBlocks(source.declared_losses)
        pipeline = pipeline_factory.create_pipeline(declared_blocks)
        # The check of a pipe would delay its frames by several GOPs.
        indexed_input = (
            None if source.size is None else IndexedInput(source, settings.programme, ignore_progress)
        )
        checked_tracks = indexed_input.videos[0] if indexed_input and not settings.quick else ()
        frames = _repair_in_one_pass(
            source,
            indexed_input,
            add_incremental_check(pipeline, checked_tracks),
            declared_blocks,
            CrashGuard(),
            Report(),
            ignore_progress,
        )
        yield from prefetch(frames, _PREFETCH_FRAME_COUNT)


def write_y4m(
    context: TaskContext,
    repair_context: RepairContext,
    source: ProbedInput,
    settings: Settings,
    video: Path,
) -> Report:
    report = Report(
        source.codec, source.programme, recovered_packets=source.declared_losses.recovered_packets
    )
    declared_blocks = DeclaredBlocks(source.declared_losses)
    report.add_note("A .y4m file contains no audio or timestamps, and keeps the first picture's size.")
    indexed_input = IndexedInput(source, settings.programme, ignore_progress)
    pipeline = repair_context.build_pipeline(declared_blocks)
    frames = _repair_in_one_pass(
        source,
        indexed_input,
        add_integrity_check(pipeline, indexed_input.videos[0], settings, context.guard, context.progress),
        declared_blocks,
        context.guard,
        report,
        repair_context.report_progress,
    )
    with video.open("wb") as file, closing(prefetch(frames, _PREFETCH_FRAME_COUNT)) as prefetched_frames:
        converter, writer = FormatConverter(report.add_note), Y4mWriter(file)
        writeback_offset = 0
        for frame in prefetched_frames:
            writer.write(converter(frame))
            if file.tell() - writeback_offset >= _WRITEBACK_BYTES:
                start_writeback(file)
                writeback_offset = file.tell()
    verify_y4m_output(report, video)
    if view := source.recording.view:
        report.map_offsets(view.to_file_offset)
    return report
