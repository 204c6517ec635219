"""Discovery of a batch's input files, and assignment of their output names."""

import os
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from streamconceal.errors import InputError, OutputError
from streamconceal.files.batch.outcomes import Outcome, OutcomeStatus
from streamconceal.files.input_set import ExtraInputs

STATE_DIRECTORY = ".streamconceal"
"""The subdirectory of the output directory that contains the receipts, the lock and temporary files."""


class ContainerFormat(StrEnum):
    TS = "ts"
    MKV = "mkv"
    MP4 = "mp4"
    MOV = "mov"
    Y4M = "y4m"


class ReportFormat(StrEnum):
    JSON = "json"
    HTML = "html"


# These suffixes denote video, even in unsupported formats, so an unreadable file is failed, not skipped.
_VIDEO_SUFFIXES = {
    ContainerFormat.MKV: "mkv webm",
    ContainerFormat.MP4: "mp4 m4v mov 3gp",
    ContainerFormat.TS: (
        "ts m2ts mts m2t tp trp mpg mpeg vob m2v mpv h264 264 avc h265 265 hevc avi flv mxf wmv asf"
    ),
}
_FORMAT_BY_SUFFIX = {
    f".{suffix}": format for format, suffixes in _VIDEO_SUFFIXES.items() for suffix in suffixes.split()
}
# These formats can embed a video stream but are not recordings.
_NON_RECORDING_SUFFIXES = {".zip", ".tar", ".7z", ".rar", ".iso", ".heic", ".heif", ".jpg", ".jpeg"}


@dataclass(frozen=True)
class BatchOutputOptions:
    directory: Path
    container_format: ContainerFormat | None = None
    report_format: ReportFormat | None = None
    overwrite: bool = False


class _DiscoveredFile(NamedTuple):
    source: Path
    size: int
    file_id: tuple[int, int]
    is_video: bool
    """True if the file has a video suffix or was specified explicitly."""


class BatchItem(NamedTuple):
    source: Path
    size: int
    is_video: bool
    output_name: Path
    """The output path, relative to the output directory."""
    copy_name: Path
    """The relative path of the copy, if the file contains no video."""
    extra_inputs: ExtraInputs = ExtraInputs()

    @property
    def can_contain_video(self) -> bool:
        return self.is_video or self.source.suffix.lower() not in _NON_RECORDING_SUFFIXES


def is_directory(path: str | Path) -> bool:
    """Return False for an inaccessible `path`, where pathlib would raise. Opening it reports the error."""
    return os.path.isdir(path)  # noqa: PTH112


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _get_file_id(file_stat: os.stat_result) -> tuple[int, int]:
    return file_stat.st_dev, file_stat.st_ino


def _has_file_id_in(path: Path, file_ids: set[tuple[int, int]]) -> bool:
    try:
        return _get_file_id(path.stat()) in file_ids
    except OSError:
        return False


def _resolve_directories(path: Path) -> Path:
    """Resolve symlinks in the directory components of `path`. A symlink to a file keeps its name."""
    return _resolve_path(path) if is_directory(path) else _resolve_path(path.parent) / path.name


def _classify_file(path: Path, *, is_explicit: bool) -> _DiscoveredFile | Outcome:
    is_video = is_explicit or path.suffix.lower() in _FORMAT_BY_SUFFIX
    error_status = OutcomeStatus.FAILED if is_video else OutcomeStatus.SKIPPED
    try:
        file_stat = path.stat()
    except OSError as error:
        return Outcome(path, error_status, cause=f"cannot read the path: {error.strerror}")
    if not stat.S_ISREG(file_stat.st_mode):
        return Outcome(path, error_status, cause="the path is not a regular file")
    return _DiscoveredFile(path, file_stat.st_size, _get_file_id(file_stat), is_video)


def _scan_directory(root: Path, output_directory: Path) -> Iterator[_DiscoveredFile | Outcome]:
    errors: list[OSError] = []
    for parent, directory_names, file_names in os.walk(root, onerror=errors.append):
        retained_names = []
        for directory in sorted(Path(parent, name) for name in directory_names if not name.startswith(".")):
            if _resolve_path(directory) == output_directory:
                continue
            if os.path.islink(directory):  # noqa: PTH114
                yield Outcome(directory, OutcomeStatus.SKIPPED, cause="the path is a symlink to a directory")
            elif os.path.lexists(directory / STATE_DIRECTORY):
                yield Outcome(
                    directory,
                    OutcomeStatus.SKIPPED,
                    cause="the directory contains the outputs of another repair",
                )
            else:
                retained_names.append(directory.name)
        directory_names[:] = retained_names
        yield from (
            _classify_file(Path(parent, name), is_explicit=False)
            for name in sorted(file_names)
            if name[0] != "."
        )
    for error in errors:
        yield Outcome(
            Path(error.filename), OutcomeStatus.FAILED, cause=f"cannot read the path: {error.strerror}"
        )


def _assign_output_names(input_paths: Sequence[Path], container_format: ContainerFormat | None) -> list[Path]:
    """Return the output name of each of `input_paths`.

    The output suffix replaces a video suffix. It is appended to any other suffix, and when replacing would
    make two names collide.
    """
    formats = [
        container_format or _FORMAT_BY_SUFFIX.get(path.suffix.lower(), ContainerFormat.TS)
        for path in input_paths
    ]
    short_names, long_names = [], []
    for path, output_format in zip(input_paths, formats, strict=True):
        long_names.append(
            path
            if path.suffix.lower() == f".{output_format}"
            else path.with_name(f"{path.name}.{output_format}")
        )
        is_replaced = long_names[-1] != path and path.suffix.lower() in _FORMAT_BY_SUFFIX
        short_names.append(path.with_suffix(f".{output_format}") if is_replaced else long_names[-1])
    # The output file system may be case-insensitive.
    name_counts = Counter(str(path).casefold() for path in short_names)
    return [
        short_name if name_counts[str(short_name).casefold()] == 1 else long_name
        for short_name, long_name in zip(short_names, long_names, strict=True)
    ]


def find_batch_items(
    sources: Sequence[Path], options: BatchOutputOptions
) -> tuple[list[BatchItem], list[Outcome]]:
    """Return the files to process, and the outcomes of the files that were skipped or have already failed.

    The output tree mirrors the input tree below the deepest common directory of `sources`.
    """
    if not sources or Path("-") in sources:
        raise InputError("a batch requires at least one file or directory, and cannot read standard input")
    output_directory = _resolve_path(options.directory)
    input_directories = {_resolve_path(path) for path in sources if is_directory(path)}
    if output_directory in input_directories:
        raise OutputError(f"{options.directory} is the input; choose another output")
    root = os.path.commonpath(
        [_resolve_path(path) if is_directory(path) else _resolve_path(path.parent) for path in sources]
    )
    # A file can be listed twice, or both listed and discovered. The explicit entry takes precedence.
    entries = {
        _resolve_directories(entry.source): entry
        for path in sorted(sources, key=lambda path: not is_directory(path))
        for entry in (
            _scan_directory(path, output_directory)
            if is_directory(path)
            else [_classify_file(path, is_explicit=True)]
        )
    }
    outcomes = [entry for entry in entries.values() if isinstance(entry, Outcome)]
    files = {path: entry for path, entry in entries.items() if isinstance(entry, _DiscoveredFile)}
    relative_paths = [path.relative_to(root) for path in files]
    names = _assign_output_names(relative_paths, options.container_format)
    report_names = {Path(f"{name}.{options.report_format}") for name in names if options.report_format}
    input_file_ids, items = {entry.file_id for entry in files.values()}, dict[Path, BatchItem]()
    nested_directories = {
        directory for directory in input_directories if directory.is_relative_to(output_directory)
    }
    for entry, name, copy_name in sorted(
        zip(files.values(), names, relative_paths, strict=True), key=lambda row: not row[0].is_video
    ):
        target, cause = options.directory / name, None
        if not entry.is_video and (
            copy_name in report_names or _has_file_id_in(options.directory / copy_name, input_file_ids)
        ):
            cause = f"{options.directory / copy_name} is a report of this repair or is among the inputs"
            outcomes.append(Outcome(entry.source, OutcomeStatus.SKIPPED, cause=cause))
            continue
        if name in items:
            cause = f"{target} is the output of {items[name].source}"
        elif nested_directories & {*(output_directory / name).parents} or _has_file_id_in(
            target, input_file_ids
        ):
            cause = f"{target} is among the inputs; choose another output"
        if cause:
            outcomes.append(Outcome(entry.source, OutcomeStatus.FAILED, cause=cause))
        else:
            items[name] = BatchItem(entry.source, entry.size, entry.is_video, name, copy_name)
    return list(items.values()), outcomes
