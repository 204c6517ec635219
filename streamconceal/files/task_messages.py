"""The tasks that the coordinator submits, and their results. `tasks` implements them in the workers.

A value whose class depends on a codec is `Serialized`, so that the coordinator never imports one.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streamconceal.files.input_set import NamedPath
from streamconceal.files.task_specs import FileTaskSpec, PreparedInput
from streamconceal.report.model import Report
from streamconceal.runtime.tasks import Serialized, StreamRange, Task
from streamconceal.settings import Settings

if TYPE_CHECKING:
    from streamconceal.files.smart_render import EncodedSpan, OutputPlan
    from streamconceal.report.thumbnails import Thumbnail, ThumbnailCollector
    from streamconceal.splice.reencode import SpanTask

WORKER_ENTRY_POINT = "streamconceal.files.tasks:WorkerContext"
"""The class that runs tasks. It is a string so that only workers import the codecs."""


class TaskSummary(NamedTuple):
    """The notes, thumbnails and counters that a task contributes to the report."""

    notes: list[str]
    thumbnail_collector: ThumbnailCollector | None
    remote_count: int
    """The number of pictures that the broker's workers concealed."""
    fallback_count: int
    """The number of pictures that were concealed locally because no remote result was available."""


class SpanTaskSpec(NamedTuple):
    frame_count: int
    input_path: Path
    """The temporary file that contains the span's part of the input."""
    span_task: Serialized[SpanTask]


class PlanResult(NamedTuple):
    spans: list[SpanTaskSpec]
    """The spans to repair, which are independent of each other."""
    output_plan: Serialized[OutputPlan]
    summary: Serialized[TaskSummary]
    skipped_ranges: tuple[StreamRange, ...]


class SpanResult(NamedTuple):
    encoded_span: Serialized[EncodedSpan]
    summary: Serialized[TaskSummary]


class WriteResult(NamedTuple):
    video_path: Path
    report: Report
    thumbnails: Serialized[list[Thumbnail]]
    skipped_ranges: tuple[StreamRange, ...]


class ReportResult(NamedTuple):
    report: Report
    """The report, with the checksums of the input and the output."""
    text: str
    """The report as JSON or HTML."""


@dataclass(frozen=True)
class ProbeFileTask(Task[None]):
    """Raise InputError unless the file at `path` contains supported video."""

    path: Path


@dataclass(frozen=True)
class ProbePrefixTask(Task[None]):
    """Raise InputError if the incomplete file at `path` does not start with supported video."""

    path: Path


@dataclass(frozen=True)
class PrepareInputTask(Task[PreparedInput]):
    """Hash the input, and do the work that the later tasks would otherwise repeat when they open it."""

    source: NamedPath
    parts: tuple[NamedPath, ...]
    recordings: tuple[NamedPath, ...]
    settings: Settings


@dataclass(frozen=True)
class InspectTask(Task[Report]):
    """Report the damage in the file at `path`."""

    path: Path
    settings: Settings


@dataclass(frozen=True)
class PlanRepairTask(Task[PlanResult | WriteResult]):
    """Scan the input and plan its spans. If no span needs a task, write the output too."""

    spec: FileTaskSpec


@dataclass(frozen=True)
class RepairSpanTask(Task[SpanResult]):
    """Decode, conceal and re-encode one span."""

    spec: FileTaskSpec
    span_task: Serialized[SpanTask]


@dataclass(frozen=True)
class WriteOutputTask(Task[WriteResult]):
    """Write the output from the input and the repaired spans."""

    spec: FileTaskSpec
    output_plan: Serialized[OutputPlan]
    plan_summary: Serialized[TaskSummary]
    span_results: list[SpanResult]


@dataclass(frozen=True)
class FormatReportTask(Task[ReportResult]):
    """Add the checksums to the report, and format it."""

    spec: FileTaskSpec
    write_result: WriteResult
    names: tuple[str, str]
    """The file names of the input and the output."""
