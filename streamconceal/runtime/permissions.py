"""Permissions that keep an output at most as readable as its inputs."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def get_input_stat(source: Path) -> os.stat_result | None:
    """Return the status of `source`, which is standard input if it is "-", or None if it is inaccessible."""
    try:
        return os.fstat(0) if source == Path("-") else source.stat()
    except OSError:
        return None


def _set_mode(path: Path, mode: int) -> None:
    # A file system without permissions, such as FAT, rejects the call.
    with suppress(PermissionError):
        if stat.S_IMODE(path.stat().st_mode) != mode:
            path.chmod(mode)


def _try_set_group(path: Path, group_id: int) -> bool:
    with suppress(OSError):
        os.chown(path, -1, group_id)
    return path.stat().st_gid == group_id


def restrict_permissions(path: Path, inputs: Iterable[Path]) -> None:
    """Remove the permissions for `path` from the group and from others if they cannot read all `inputs`."""
    mode = stat.S_IMODE(path.stat().st_mode)
    for input_stat in filter(None, map(get_input_stat, inputs)):
        # The mode of a pipe or a terminal says nothing about its data.
        has_content_mode = stat.S_ISREG(input_stat.st_mode) or stat.S_ISDIR(input_stat.st_mode)
        if has_content_mode and not input_stat.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
            if not (input_stat.st_mode & stat.S_IRGRP and _try_set_group(path, input_stat.st_gid)):
                mode &= ~stat.S_IRWXG
    _set_mode(path, mode)


def copy_permissions(original: Path, path: Path) -> None:
    """Give `path` the group and the permission bits of `original`, if that file exists."""
    with suppress(FileNotFoundError):
        original_stat = original.stat()
        _try_set_group(path, original_stat.st_gid)
        _set_mode(path, original_stat.st_mode & 0o777)
