"""Repair of many files into a directory. An error in one file becomes that file's outcome."""

import secrets
import shutil
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

from streamconceal.errors import InputError, StreamconcealError
from streamconceal.files.batch.discovery import (
    BatchItem,
    BatchOutputOptions,
    ReportFormat,
    find_batch_items,
    is_directory,
)
from streamconceal.files.batch.outcomes import Outcome, OutcomeStatus
from streamconceal.files.batch.receipts import Receipt, acquire_output_directory, create_directories
from streamconceal.files.coordinator import (
    FileCoordinator,
    create_job,
    create_work_directory,
    ensure_readable_path,
    prepare_input,
)
from streamconceal.files.input_set import ExtraInputs, NamedPath
from streamconceal.files.output_paths import select_muxer
from streamconceal.files.task_messages import WORKER_ENTRY_POINT, ProbeFileTask
from streamconceal.files.task_specs import FileTaskSpec, ProgressRange, RepairJob
from streamconceal.runtime.atomic_write import wrap_write_errors
from streamconceal.runtime.interruptible_wait import iter_completed
from streamconceal.runtime.progress import ProgressCallback, Stage, ignore_progress
from streamconceal.runtime.redaction import reject_urls
from streamconceal.runtime.resources import Resources
from streamconceal.runtime.tasks import Pool, ignore_warning
from streamconceal.settings import Settings
from streamconceal.transport.file_prefix import wrap_read_errors


def _get_target_paths(item: BatchItem, options: BatchOutputOptions) -> list[Path]:
    video = options.directory / item.output_name
    return [
        video,
        *([video.with_name(f"{video.name}.{options.report_format}")] if options.report_format else []),
    ]


def _filter_up_to_date(
    items: list[BatchItem], options: BatchOutputOptions, settings: Settings
) -> Generator[Outcome, None, list[BatchItem]]:
    """Yield an outcome for each up-to-date item, and return the remaining items."""
    pending_items = []
    for item in items:
        candidates = [_get_target_paths(item, options)]
        candidates += [] if item.is_video else [[options.directory / item.copy_name]]
        try:
            receipt = Receipt(options.directory, item.output_name, item.source, item.extra_inputs, settings)
            targets = next(filter(receipt.is_up_to_date, candidates), None)
        except OSError:
            # process_item() will report the error.
            targets = None
        if targets:
            yield Outcome(item.source, OutcomeStatus.DONE_BEFORE, targets[0])
        else:
            pending_items.append(item)
    return pending_items


class _BatchRunner:
    def __init__(
        self, pool: Pool, job: RepairJob, options: BatchOutputOptions, work_directory: Path, concurrency: int
    ) -> None:
        self._pool, self._job, self._options = pool, job, options
        self._work_directory, self._concurrency = work_directory, concurrency

    def process_item(self, item: BatchItem, progress_range: ProgressRange) -> Outcome:
        targets = _get_target_paths(item, self._options)
        try:
            with (
                wrap_write_errors(targets[0]),
                create_work_directory(
                    self._work_directory / secrets.token_hex(6), [item.source, *item.extra_inputs.paths]
                ) as work_directory,
            ):
                return self._repair_item(item, targets, progress_range, work_directory)
        except StreamconcealError as error:
            return Outcome(item.source, OutcomeStatus.FAILED, cause=str(error))
        except MemoryError:
            return Outcome(item.source, OutcomeStatus.FAILED, cause="out of memory")

    def _find_copy_cause(self, item: BatchItem, source: Path, work_directory: Path) -> str | None:
        """Return the reason that `item` is copied instead of repaired, or None if it is a video."""
        if not item.can_contain_video:
            return "the file is an archive or a still image"
        if not item.is_video:
            try:
                task = ProbeFileTask(source, thread_count=1, work_directory=work_directory)
                self._pool.submit(task, ignore_progress, ignore_warning).result()
            except InputError as error:
                return str(error)
        return None

    def _copy_item(self, item: BatchItem, receipt: Receipt, work_directory: Path) -> Path:
        options, temp_path = self._options, work_directory / "copy"
        target = options.directory / item.copy_name
        with wrap_write_errors(target):
            receipt.check_targets([target], overwrite=options.overwrite)
            shutil.copyfile(item.source, temp_path)
            create_directories(options.directory, item)
            receipt.publish({target: temp_path}, overwrite=options.overwrite)
        return target

    def _repair_item(
        self, item: BatchItem, targets: list[Path], progress_range: ProgressRange, work_directory: Path
    ) -> Outcome:
        options, settings, video = self._options, self._job.settings, targets[0]
        source = ensure_readable_path(self._pool, item.source, work_directory / "input")
        with wrap_read_errors(item.source):
            receipt = Receipt(options.directory, item.output_name, item.source, item.extra_inputs, settings)
        if cause := self._find_copy_cause(item, source, work_directory):
            target = self._copy_item(item, receipt, work_directory)
            return Outcome(item.source, OutcomeStatus.COPIED, target, cause=cause)
        receipt.check_targets(targets, overwrite=options.overwrite)
        spec = FileTaskSpec(
            self._job,
            prepare_input(
                self._pool, NamedPath(source, str(item.source)), item.extra_inputs, settings, work_directory
            ),
            work_directory,
            select_muxer(video, settings),
            options.report_format == ReportFormat.HTML,
            progress_range,
        )
        coordinator = FileCoordinator(self._pool, spec, thread_count=1)
        result = coordinator.write_video(self._concurrency)
        report, temp_paths = result.report, {video: result.video_path}
        if options.report_format:
            temp_paths[targets[1]] = work_directory / "report"
            report = coordinator.write_report(
                result, (item.source.name, video.name), work_directory / "report"
            )
        create_directories(options.directory, item)
        receipt.publish(temp_paths, overwrite=options.overwrite)
        return Outcome(
            item.source,
            OutcomeStatus.REPAIRED if report.is_damaged else OutcomeStatus.UNDAMAGED,
            video,
            report,
        )


def repair_batch(
    sources: Sequence[Path],
    extra_inputs: ExtraInputs,
    options: BatchOutputOptions,
    settings: Settings,
    resources: Resources,
    progress: ProgressCallback,
) -> Generator[Outcome, None, None]:
    """Yield each file's outcome as it completes. Closing the generator cancels the remaining work."""
    reject_urls(*sources, options.directory)
    job = create_job(settings)
    if settings.loss_map:
        raise InputError("--loss-map applies to one file, and cannot be used with an output directory")
    if resources.workers == 0:
        raise InputError("workers must be at least 1 for a batch, to isolate decoder crashes, got 0")
    select_muxer(Path(f"any.{options.container_format or 'ts'}"), settings)
    if extra_inputs.paths and is_directory(sources[0]):
        raise InputError(f"--also and --join apply to files, got the directory {sources[0]}")
    for path in extra_inputs.paths:
        with wrap_read_errors(path):
            path.stat()
    items, outcomes = find_batch_items(sources[:1] if extra_inputs.parts else sources, options)
    items = [item._replace(extra_inputs=extra_inputs) for item in items]
    if not items and not any(outcome.status == OutcomeStatus.FAILED for outcome in outcomes):
        raise InputError("there are no files to repair")
    yield from outcomes
    if not items:
        return
    with wrap_write_errors(options.directory):
        create_directories(options.directory, items[0], max_count=1)
    with acquire_output_directory(options.directory) as work_directory, ExitStack() as stack:
        items = yield from _filter_up_to_date(items, options, settings)
        pool = stack.enter_context(resources.create_pool(WORKER_ENTRY_POINT))
        # One extra thread keeps every worker busy while a finished file is flushed to disk.
        executor = ThreadPoolExecutor(pool.size + 1, "file")
        stack.callback(executor.shutdown)
        # The file threads block on tasks, so the pool must close before they are joined.
        stack.callback(pool.close)
        stack.callback(executor.shutdown, wait=False, cancel_futures=True)
        runner = _BatchRunner(pool, job, options, work_directory, max(pool.size // max(len(items), 1), 1))
        *start_offsets, total_bytes = accumulate((item.size for item in items), initial=0)
        sizes = {
            executor.submit(
                runner.process_item,
                item,
                ProgressRange().get_subrange(start_offset, item.size, total_bytes, pool.size),
            ): item.size
            for item, start_offset in zip(items, start_offsets, strict=True)
        }
        progress(Stage.REPAIRING, completed_bytes := 0, total_bytes)
        for future in iter_completed(sizes):
            progress(Stage.REPAIRING, completed_bytes := completed_bytes + sizes.pop(future), total_bytes)
            yield future.result()
