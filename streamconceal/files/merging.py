"""Merge other recordings of a broadcast into the input."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from streamconceal.errors import InputError
from streamconceal.files.conflict_resolution import resolve_conflicts
from streamconceal.files.input_set import NamedPath, wrap_input_errors
from streamconceal.files.task_context import TaskContext, make_unique_path
from streamconceal.report.summary import format_count
from streamconceal.runtime.progress import Stage
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.inputs import ProbedInput, open_input
from streamconceal.transport.merge.correspondence import RecordingSummary, find_correspondence
from streamconceal.transport.merge.merger import RecordingMerger
from streamconceal.transport.model import RecoverySource
from streamconceal.transport.sequential_reader import SequentialReader


def _build_summary(source: ProbedInput) -> RecordingSummary:
    stride = source.reader.stride if isinstance(source.reader, SequentialReader) else None
    if stride is None or source.is_program_stream:
        raise InputError("--also requires a transport stream or a packet capture")
    return RecordingSummary(source.recording, stride)


def merge_recording(
    context: TaskContext, source: ProbedInput, source_name: str, other: NamedPath, target: Path
) -> DeclaredLosses:
    """Write `source` with the packets that only `other` has to `target`, and return the remaining losses."""
    with wrap_input_errors(source_name):
        summary = _build_summary(source)
    with (
        wrap_input_errors(other.name),
        open_input(
            str(other.path), None, DeclaredLosses(), ignore_warning, temp_directory=target.parent
        ) as other_source,
        target.open("wb") as file,
    ):
        other_summary = _build_summary(other_source)
        if not (correspondence := find_correspondence(summary, other_summary)):
            raise InputError(
                f"it is not the same broadcast as {source_name}, or the two do not overlap in time"
            )
        merger = RecordingMerger(summary, other_summary, correspondence, file)
        result = merger.merge(lambda completed: context.progress(Stage.SCANNING, completed, source.size))
    if result.conflicts:
        changed_count = resolve_conflicts(
            target, result, context.guard, partial(make_unique_path, target.parent, "trial")
        )
        context.add_note(
            f"{Path(other.name).name} disagrees with the input"
            f" at {format_count(len(result.conflicts), 'position')};"
            f" its data is used at {changed_count:,}, where only that decodes."
        )
    context.add_note("Byte offsets refer to the merged stream.")
    counts = Counter(source.declared_losses.recovered_packets)
    counts += Counter({RecoverySource.OTHER_RECORDING: result.recovered_count})
    return replace(source.declared_losses, ranges=result.losses, recovered_packets=dict(counts))
