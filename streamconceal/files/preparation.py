"""Prepare an input once for all tasks: join its parts, extract or correct it, and merge other recordings."""

from contextlib import AbstractContextManager
from pathlib import Path

from streamconceal.files.input_fingerprint import InputFingerprint, verify_unchanged
from streamconceal.files.joining import JoinResult, join_parts
from streamconceal.files.merging import merge_recording
from streamconceal.files.task_context import TaskContext, make_unique_path
from streamconceal.files.task_messages import PrepareInputTask
from streamconceal.files.task_specs import PreparedInput
from streamconceal.runtime.tasks import Serialized
from streamconceal.transport.container_tracks import ContainerTrack
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.declared_loss import DeclaredLosses, read_loss_map
from streamconceal.transport.inputs import ProbedInput, open_input
from streamconceal.transport.part_edges import iter_gap_offsets


def _mark_missing_parts(track: ContainerTrack, join_result: JoinResult) -> None:
    """In a container, a timestamp gap counts as a loss only if the view marks it."""
    recording = track.recording
    if not (view := recording.view):
        view = ContainerView()
        view.append_range(0, recording.size)
    part_offsets = list(map(view.to_view_offset, join_result.part_offsets))
    for offset in list(iter_gap_offsets(recording, track.demuxer, part_offsets, join_result.gap_indices)):
        view.insert_gap(offset)
        recording.view = view


class _Preparer:
    def __init__(self, context: TaskContext, task: PrepareInputTask) -> None:
        assert task.work_directory is not None
        self._context, self._task, self._directory = context, task, task.work_directory
        self._path = task.source.path
        self._size: int | None = None

    def _replace_path(self, path: Path) -> None:
        """Continue with the file at `path`, and delete the previous one if it was temporary."""
        if self._path != self._task.source.path:
            self._path.unlink()
        self._path, self._size = path, None

    def _open_input(
        self, declared_losses: DeclaredLosses, extraction_path: Path
    ) -> AbstractContextManager[ProbedInput]:
        return open_input(
            str(self._path),
            self._task.settings.programme,
            declared_losses,
            self._context.add_note,
            extraction_path=extraction_path,
            size=self._size,
        )

    def prepare(self, fingerprint: InputFingerprint | None) -> PreparedInput:
        task, context = self._task, self._context
        declared_losses = read_loss_map(task.settings.loss_map)
        join_result = None
        if fingerprint:
            sha256, self._size = fingerprint.sha256, fingerprint.size
        else:
            self._replace_path(make_unique_path(self._directory, "joined"))
            join_result = join_parts([task.source, *task.parts], self._path, context.add_note)
            sha256 = join_result.sha256
        extraction_path = make_unique_path(self._directory, "extracted")
        for other in task.recordings:
            merged_path = make_unique_path(self._directory, "merged")
            with self._open_input(declared_losses, extraction_path) as source:
                declared_losses = merge_recording(context, source, task.source.name, other, merged_path)
            extraction_path.unlink(missing_ok=True)
            self._replace_path(merged_path)
        with self._open_input(declared_losses, extraction_path) as source:
            if join_result and isinstance(source.reader, ContainerTrack):
                _mark_missing_parts(source.reader, join_result)
            state, size = source.save_state(), source.recording.size
        if extraction_path.exists():
            self._replace_path(extraction_path)
        serialized_state = Serialized(state, make_unique_path(self._directory, "state"))
        return PreparedInput(self._path, size, serialized_state, tuple(context.notes), sha256, fingerprint)


def prepare_input(context: TaskContext, task: PrepareInputTask) -> PreparedInput:
    fingerprint = None if task.parts else InputFingerprint.from_path(task.source.path)
    with verify_unchanged(fingerprint):
        return _Preparer(context, task).prepare(fingerprint)
