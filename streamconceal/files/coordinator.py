"""Coordination of one file's tasks: plan the repair, repair each span, write the output, and write the
report.

This module imports no codec. Only the workers do.
"""

import os
import secrets
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from streamconceal.errors import InputError
from streamconceal.files.input_set import ExtraInputs, NamedPath
from streamconceal.files.output_paths import create_output_paths
from streamconceal.files.task_messages import (
    WORKER_ENTRY_POINT,
    FormatReportTask,
    InspectTask,
    PlanRepairTask,
    PlanResult,
    PrepareInputTask,
    ProbePrefixTask,
    RepairSpanTask,
    SpanResult,
    WriteOutputTask,
    WriteResult,
)
from streamconceal.files.task_specs import FileTaskSpec, PreparedInput, RepairJob
from streamconceal.report.model import Report
from streamconceal.runtime.interruptible_wait import iter_completed, wait_for_result, wait_until_readable
from streamconceal.runtime.permissions import restrict_permissions
from streamconceal.runtime.progress import ProgressCallback, Stage, ignore_progress
from streamconceal.runtime.redaction import reject_urls
from streamconceal.runtime.resources import Resources, count_cores
from streamconceal.runtime.tasks import LONG_SPAN_FRAMES, Pool, ResultT, Task, WarningCallback, ignore_warning
from streamconceal.settings import Settings
from streamconceal.transport.file_prefix import wrap_read_errors

_CHUNK_BYTES = 1 << 20
# This size exceeds the probe limit, within which the input must contain recognizable video.
_PROBE_AFTER_BYTES = 33 << 20


def create_job(settings: Settings) -> RepairJob:
    """Create a job whose deadline starts now. Paths become absolute, since workers can run elsewhere."""
    deadline = None if settings.deadline is None else time.time() + settings.deadline
    keys, loss_map = (path and path.absolute() for path in (settings.keys, settings.loss_map))
    return RepairJob(secrets.token_hex(8), replace(settings, keys=keys, loss_map=loss_map), deadline)


@contextmanager
def create_work_directory(path: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Yield a temporary directory that only the readers of `sources` can enter."""
    try:
        path.mkdir()
        restrict_permissions(path, sources)
        yield path.absolute()
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _open_source(source: str | Path) -> BinaryIO:
    with wrap_read_errors(source):
        return open(0 if source == "-" else source, "rb", closefd=source != "-")


def _resolve_regular_file(source: str | Path) -> Path | None:
    """Return a path at which any process can reopen `source`, or None for a pipe or standard input."""
    if source == "-":
        return None
    with wrap_read_errors(source):
        file_stat, path = Path(source).stat(), Path(source).resolve()
    is_reopenable = (
        stat.S_ISREG(file_stat.st_mode) and path.exists() and os.path.samestat(file_stat, path.stat())
    )
    return path if is_reopenable else None


def _copy_stream(pool: Pool, source: str | Path, copy_path: Path) -> Path:
    """Copy the non-seekable `source` to `copy_path`, so that tasks can read it repeatedly."""
    with _open_source(source) as pipe, copy_path.open("wb") as file:
        while True:
            # A buffered read could block without running a pending signal handler.
            with wrap_read_errors(source):
                wait_until_readable(pipe.fileno())
                chunk = os.read(pipe.fileno(), _CHUNK_BYTES)
            if not chunk:
                return copy_path
            file.write(chunk)
            if file.tell() - len(chunk) < _PROBE_AFTER_BYTES <= file.tell():
                file.flush()
                wait_for_result(pool.submit(ProbePrefixTask(copy_path), ignore_progress, ignore_warning))


def ensure_readable_path(pool: Pool, source: str | Path, copy_path: Path) -> Path:
    """Return a path at which workers can read `source`. A pipe is first copied to `copy_path`."""
    if path := _resolve_regular_file(source):
        _open_source(source).close()
    return path or _copy_stream(pool, source, copy_path)


def prepare_input(
    pool: Pool,
    source: NamedPath,
    extra_inputs: ExtraInputs,
    settings: Settings,
    work_directory: Path,
    progress: ProgressCallback = ignore_progress,
    on_warning: WarningCallback = ignore_warning,
) -> PreparedInput:
    parts, recordings = (
        tuple(
            NamedPath(ensure_readable_path(pool, path, work_directory / f"{group}-{index}"), str(path))
            for index, path in enumerate(paths)
        )
        for group, paths in extra_inputs._asdict().items()
    )
    task = PrepareInputTask(source, parts, recordings, settings, work_directory=work_directory)
    return wait_for_result(pool.submit(task, progress, on_warning))


class FileCoordinator:
    """Submits the tasks of one file. `thread_count` applies to all but short spans, which get one."""

    def __init__(
        self,
        pool: Pool,
        spec: FileTaskSpec,
        thread_count: int,
        progress: ProgressCallback = ignore_progress,
        on_warning: WarningCallback = ignore_warning,
    ) -> None:
        self._pool, self._spec, self._thread_count = pool, spec, thread_count
        self._progress, self._on_warning = progress, on_warning
        self._reported_warnings: set[str] = set()

    def _warn_once(self, text: str) -> None:
        if text not in self._reported_warnings:
            self._reported_warnings.add(text)
            self._on_warning(text)

    def _run_task(self, task: Task[ResultT]) -> ResultT:
        task = replace(task, thread_count=self._thread_count, work_directory=self._spec.work_directory)
        return wait_for_result(self._pool.submit(task, self._progress, self._warn_once))

    def write_video(self, concurrency: int) -> WriteResult:
        """Repair the file into its work directory, expecting `concurrency` span tasks to run in parallel."""
        result = self._run_task(PlanRepairTask(self._spec, can_use_gpu=self._spec.is_one_pass))
        if isinstance(result, WriteResult):
            return result
        span_results = self._repair_spans(result, concurrency)
        task = WriteOutputTask(
            self._spec, result.output_plan, result.summary, span_results, skipped_ranges=result.skipped_ranges
        )
        return self._run_task(task)

    def _repair_spans(self, plan: PlanResult, concurrency: int) -> list[SpanResult]:
        # With the longest spans first, the workers finish at about the same time.
        ordered_spans = sorted(enumerate(plan.spans), key=lambda pair: -pair[1].frame_count)
        *start_indices, total_frames = accumulate((span.frame_count for _, span in ordered_spans), initial=0)
        completed_by_span, completed_frames, lock = [0] * len(plan.spans), 0, threading.Lock()
        span_indices: dict[Future[SpanResult], int] = {}

        def advance_progress(span_index: int, stage: Stage, frame_count: int, _: int | None) -> None:
            nonlocal completed_frames
            with lock:
                if frame_count > completed_by_span[span_index]:
                    completed_frames += frame_count - completed_by_span[span_index]
                    completed_by_span[span_index] = frame_count
                    self._progress(stage, completed_frames, total_frames)

        try:
            for start_index, (span_index, span) in zip(start_indices, ordered_spans, strict=True):
                progress_range = self._spec.progress_range.get_subrange(
                    start_index, span.frame_count, total_frames, concurrency
                )
                task = RepairSpanTask(
                    replace(self._spec, progress_range=progress_range),
                    span.span_task,
                    thread_count=self._thread_count if span.frame_count > LONG_SPAN_FRAMES else 1,
                    can_use_gpu=True,
                    skipped_ranges=plan.skipped_ranges,
                    work_directory=self._spec.work_directory,
                )
                future = self._pool.submit(task, partial(advance_progress, span_index), ignore_warning)
                span_indices[future] = span_index
            for future in iter_completed(span_indices):
                future.result()
                span = plan.spans[span_indices[future]]
                span.input_path.unlink()
                advance_progress(span_indices[future], Stage.REPAIRING, span.frame_count, None)
        finally:
            for future in span_indices:
                future.cancel()
        return [future.result() for future in sorted(span_indices, key=span_indices.__getitem__)]

    def write_report(self, write_result: WriteResult, names: tuple[str, str], target: Path) -> Report:
        """Write the report to `target` and return it with checksums. `names` are the two file names."""
        task = FormatReportTask(self._spec, write_result, names, skipped_ranges=write_result.skipped_ranges)
        report, text = self._run_task(task)
        # A file name need not be valid UTF-8.
        target.write_text(text + "\n", "utf-8", errors="backslashreplace")
        return report


def repair_file(
    source: str,
    extra_inputs: ExtraInputs,
    target: Path,
    report: Path | None,
    settings: Settings,
    resources: Resources,
    progress: ProgressCallback,
    on_warning: WarningCallback,
    *,
    overwrite: bool,
) -> Report:
    job = create_job(settings)
    with (
        create_output_paths(
            source, extra_inputs.paths, target, report, settings, overwrite=overwrite
        ) as output_paths,
        create_work_directory(
            output_paths.video.with_suffix(".work"), [Path(source), *extra_inputs.paths]
        ) as work_directory,
        resources.create_pool(WORKER_ENTRY_POINT) as pool,
    ):
        path = ensure_readable_path(pool, source, work_directory / "input")
        spec = FileTaskSpec(
            job,
            prepare_input(
                pool,
                NamedPath(path, source),
                extra_inputs,
                job.settings,
                work_directory,
                progress,
                on_warning,
            ),
            work_directory,
            output_paths.muxer,
            output_paths.is_html_report,
        )
        coordinator = FileCoordinator(pool, spec, 1 if resources.ray else count_cores(), progress, on_warning)
        write_result = coordinator.write_video(pool.size)
        names = Path(source).name, target.name
        result = (
            coordinator.write_report(write_result, names, output_paths.report)
            if output_paths.report
            else write_result.report
        )
        write_result.video_path.replace(output_paths.video)
    return result


def inspect_file(source: str, settings: Settings, progress: ProgressCallback, *, isolated: bool) -> Report:
    reject_urls(source)
    resources = Resources(workers=int(isolated))
    with (
        tempfile.TemporaryDirectory(prefix="streamconceal-") as work_directory,
        resources.create_pool(WORKER_ENTRY_POINT) as pool,
    ):
        try:
            path = ensure_readable_path(pool, source, Path(work_directory, "input"))
            return wait_for_result(pool.submit(InspectTask(path, settings), progress, ignore_warning))
        except OSError as error:
            raise InputError(
                f"cannot write a temporary copy of the input: {error.strerror or error}"
            ) from error
