"""Receipts record the input and settings of each output, so that a later run can skip up-to-date outputs."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from streamconceal.errors import OutputError
from streamconceal.files.batch.discovery import STATE_DIRECTORY, BatchItem
from streamconceal.files.input_set import ExtraInputs
from streamconceal.runtime.atomic_write import (
    check_target,
    flush_directory,
    flush_to_disk,
    prepare_for_rename,
    wrap_write_errors,
)
from streamconceal.runtime.permissions import restrict_permissions
from streamconceal.settings import Settings

FORMAT_VERSION = 1
# These settings select where concealment runs, and do not invalidate an output.
_IGNORED_SETTINGS = ("broker", "device", "keys", "wait_ms")


def create_directories(output_directory: Path, item: BatchItem, max_count: int | None = None) -> None:
    """Create `output_directory` and the subdirectories for `item`, or the first `max_count` of them.

    Each is at most as readable as the corresponding input directory.
    """
    source_directory = item.source.parent.resolve()
    pairs = zip(item.output_name.parents, (source_directory, *source_directory.parents), strict=False)
    for name, original in list(pairs)[::-1][:max_count]:
        directory = output_directory / name
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            restrict_permissions(directory, [original])
            flush_directory(directory.parent)


@contextmanager
def acquire_output_directory(output_directory: Path) -> Iterator[Path]:
    """Lock `output_directory` against other runs, and yield an empty work directory inside it."""
    work_directory = (output_directory / STATE_DIRECTORY / "work").absolute()
    with wrap_write_errors(output_directory):
        (output_directory / STATE_DIRECTORY / "receipts").mkdir(parents=True, exist_ok=True)
        lock_file = (output_directory / STATE_DIRECTORY / "lock").open("w")
    with lock_file:
        with wrap_write_errors(output_directory):
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputError(f"another repair is writing to {output_directory}") from None
            shutil.rmtree(work_directory, ignore_errors=True)
            work_directory.mkdir(exist_ok=True)
        try:
            yield work_directory
        finally:
            shutil.rmtree(work_directory, ignore_errors=True)


def _get_size_and_mtime(path: Path) -> list[int] | None:
    try:
        file_stat = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [file_stat.st_size, file_stat.st_mtime_ns]


def _get_change_markers(file_stat: os.stat_result) -> list[int]:
    # A program can reset mtime, but not ctime.
    return [file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns]


class Receipt:
    """The provenance of one output. Create it before the repair, so that a later input change is detected."""

    def __init__(
        self,
        output_directory: Path,
        output_name: Path,
        source: Path,
        extra_inputs: ExtraInputs,
        settings: Settings,
    ) -> None:
        self._path = (
            output_directory
            / STATE_DIRECTORY
            / "receipts"
            / f"{hashlib.sha256(bytes(output_name)).hexdigest()}.json"
        )
        self._sources, file_stat, defaults = [source, *extra_inputs.paths], source.stat(), asdict(Settings())
        self._times_ns = file_stat.st_atime_ns, file_stat.st_mtime_ns
        self._provenance = {
            "version": FORMAT_VERSION,
            "source": str(source.resolve()),
            "input": _get_change_markers(file_stat),
            # Only non-default values are stored, so that adding an option does not invalidate receipts.
            "settings": {
                key: value
                for key, value in asdict(settings).items()
                if value != defaults[key] and key not in _IGNORED_SETTINGS
            }
            | {
                group: [[str(path.resolve()), *_get_change_markers(path.stat())] for path in paths]
                for group, paths in extra_inputs._asdict().items()
                if paths
            },
        }
        self._stored = self._read_stored()

    def _read_stored(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        has_same_source = isinstance(stored, dict) and all(
            stored.get(key) == self._provenance[key] for key in ("version", "source")
        )
        return stored if has_same_source and isinstance(stored.get("outputs"), dict) else {}

    def _is_unmodified_output(self, target: Path) -> bool:
        """Return whether `target` was written from this source and has not been modified since."""
        outputs = self._stored.get("outputs", {})
        return target.name in outputs and outputs[target.name] == _get_size_and_mtime(target)

    def is_up_to_date(self, targets: Sequence[Path]) -> bool:
        return self._provenance.items() <= self._stored.items() and all(
            map(self._is_unmodified_output, targets)
        )

    def check_targets(self, targets: Sequence[Path], *, overwrite: bool) -> None:
        for target in targets:
            check_target(target, self._sources, overwrite=overwrite or self._is_unmodified_output(target))

    def publish(self, temp_paths: Mapping[Path, Path], *, overwrite: bool) -> None:
        """Store the receipt, and rename each temporary file in `temp_paths` to its key, the target.

        After an interruption at any point, each target is either absent or matches a receipt.
        """
        video = next(iter(temp_paths))
        os.utime(temp_paths[video], ns=self._times_ns)
        for target, temp_path in temp_paths.items():
            prepare_for_rename(temp_path, target, self._sources)
        outputs = {target.name: _get_size_and_mtime(temp_path) for target, temp_path in temp_paths.items()}
        temp_receipt = temp_paths[video].with_name("receipt")
        temp_receipt.write_text(json.dumps(self._provenance | {"outputs": outputs}))
        flush_to_disk(temp_receipt)
        self.check_targets(list(temp_paths), overwrite=overwrite)
        # Remove previous outputs too: an old report would describe the replaced video.
        previous_outputs = filter(
            self._is_unmodified_output,
            (video.parent / Path(name).name for name in self._stored.get("outputs", {})),
        )
        for target in {*temp_paths, *previous_outputs}:
            target.unlink(missing_ok=True)
        temp_receipt.replace(self._path)
        flush_directory(self._path.parent)
        for target, temp_path in temp_paths.items():
            temp_path.replace(target)
        flush_directory(video.parent)
