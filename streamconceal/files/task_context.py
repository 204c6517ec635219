"""The state and resources of a running task."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from streamconceal.concealment.time_budget import TimeBudget
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.pipeline import Pipeline
from streamconceal.files.input_fingerprint import verify_unchanged
from streamconceal.files.task_messages import (
    TaskSummary,
)
from streamconceal.files.task_specs import FileTaskSpec, RepairJob
from streamconceal.pipeline_factory import PipelineFactory
from streamconceal.report.thumbnails import ThumbnailCollector
from streamconceal.runtime.progress import ProgressCallback, Stage
from streamconceal.runtime.tasks import (
    WarningCallback,
)
from streamconceal.transport.inputs import ProbedInput, open_prepared_input


class JobResources:
    """Caches the time budget and the broker connection between the tasks of one job."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._job: RepairJob | None = None
        self._budget = TimeBudget(None)
        self._pipeline_factory: PipelineFactory | None = None

    def get_for_job(self, job: RepairJob) -> tuple[PipelineFactory, TimeBudget]:
        # The denoiser is stateful, so it is recreated to make the output independent of earlier tasks.
        if job != self._job or job.settings.denoise or not job.settings.broker:
            self.close()
        if job != self._job:
            self._job = job
            self._budget = TimeBudget(None if job.deadline is None else job.deadline - time.time())
        if self._pipeline_factory is None:
            self._pipeline_factory = self._stack.enter_context(PipelineFactory(job.settings, self._budget))
        return self._pipeline_factory, self._budget

    def close(self) -> None:
        self._pipeline_factory = None
        self._stack.close()


@dataclass
class TaskContext:
    job_resources: JobResources
    guard: CrashGuard
    progress: ProgressCallback
    on_warning: WarningCallback
    notes: list[str] = field(default_factory=list)

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.on_warning(text)


def make_unique_path(directory: Path, name: str) -> Path:
    """Return a new path, because an earlier run of a task on a node presumed dead may still be writing."""
    return directory / f"{name}-{secrets.token_hex(6)}"


class RepairContext:
    """The pipeline factory, time budget and temporary paths of one run of a repair task."""

    def __init__(self, context: TaskContext, spec: FileTaskSpec) -> None:
        self._context, self._spec = context, spec
        self._pipeline_factory, self._budget = context.job_resources.get_for_job(spec.job)
        self._budget.update_progress(spec.progress_range.start)
        self._initial_remote_counts = self._pipeline_factory.remote_job_counts
        self._thumbnail_collector = ThumbnailCollector() if spec.with_thumbnails else None

    def make_temp_path(self, name: str) -> Path:
        return make_unique_path(self._spec.work_directory, name)

    def build_pipeline(self, declared_blocks: DeclaredBlocks) -> Pipeline:
        return self._pipeline_factory.create_pipeline(declared_blocks, self._thumbnail_collector)

    def report_progress(self, stage: Stage, completed: int, total: int | None) -> None:
        if stage is Stage.REPAIRING:
            self._budget.update_progress(
                self._spec.progress_range.interpolate(completed / total if total else 0)
            )
        self._context.progress(stage, completed, total)

    def build_summary(self) -> TaskSummary:
        # The factory's counters accumulate over all tasks of the job in this worker.
        remote_count, fallback_count = self._pipeline_factory.remote_job_counts
        initial_remote_count, initial_fallback_count = self._initial_remote_counts
        return TaskSummary(
            self._context.notes,
            self._thumbnail_collector,
            remote_count - initial_remote_count,
            fallback_count - initial_fallback_count,
        )


@contextmanager
def open_source(context: TaskContext, spec: FileTaskSpec) -> Iterator[ProbedInput]:
    """Open the prepared input. Raise InputError if the original has changed when the block ends."""
    prepared = spec.source
    context.notes += (text for text in prepared.notes if text not in context.notes)
    with (
        verify_unchanged(prepared.fingerprint),
        open_prepared_input(
            prepared.path, prepared.size, spec.job.settings.programme, prepared.state.load()
        ) as source,
    ):
        yield source
