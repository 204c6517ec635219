"""Atomic and durable creation of output files."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from streamconceal.errors import OutputError
from streamconceal.runtime.permissions import copy_permissions, get_input_stat, restrict_permissions


def _is_same_file(target: Path, source: Path) -> bool:
    try:
        # The shell may have redirected standard input from `target`.
        return (source_stat := get_input_stat(source)) is not None and os.path.samestat(
            target.stat(), source_stat
        )
    except OSError:
        return False


def check_target(target: Path, inputs: Iterable[Path], *, overwrite: bool) -> None:
    if not os.path.lexists(target):
        return
    if any(_is_same_file(target, path) for path in inputs):
        raise OutputError(f"{target} is the input; choose another output")
    if target.exists() and not target.is_file():
        raise OutputError(f"{target} is not a regular file")
    if not overwrite:
        raise OutputError(f"{target} already exists; pass --overwrite to replace it")


@contextmanager
def wrap_write_errors(target: Path) -> Iterator[None]:
    """Convert any OSError in the block to an OutputError that names `target`."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {target}: {error.strerror or error}") from error


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def start_writeback(file: BinaryIO) -> None:
    """Start writing `file` to the disk without waiting, so that `flush_to_disk` has little left to write."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush_directory(path: Path) -> None:
    """Make the entries of the directory `path` durable, if its permissions and file system allow that."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def prepare_for_rename(temp_path: Path, target: Path, inputs: Iterable[Path]) -> None:
    """Flush `temp_path`, and give it the mode of any existing `target`, restricted by those of `inputs`."""
    flush_to_disk(temp_path)
    copy_permissions(target, temp_path)
    restrict_permissions(temp_path, inputs)


@contextmanager
def create_atomic_output(
    target: Path, inputs: Iterable[Path] = (), *, overwrite: bool = False
) -> Iterator[Path]:
    """Yield an empty temporary file next to `target`, and rename it to `target` if the block succeeds."""
    inputs = tuple(inputs)
    check_target(target, inputs, overwrite=overwrite)
    temp_path = target.with_name(f".streamconceal-{secrets.token_hex(6)}.part")
    with wrap_write_errors(target):
        temp_path.touch(exist_ok=False)
        try:
            restrict_permissions(temp_path, [*inputs, target])
            yield temp_path
            prepare_for_rename(temp_path, target, inputs)
            # Another process may have created `target` in the meantime.
            check_target(target, inputs, overwrite=overwrite)
            temp_path.replace(target)
            flush_directory(target.parent)
        finally:
            temp_path.unlink(missing_ok=True)
