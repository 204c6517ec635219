"""Opens an output file for writing in place, so that it can be read while it grows."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from streamconceal.errors import OutputError
from streamconceal.runtime.atomic_write import check_target, wrap_write_errors

_STDOUT = 1


class _DeferredTruncationFile(io.FileIO):
    """A regular file that retains its previous content until the first write."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o666))
        self._is_truncated = False

    def write(self, data: Any) -> int:
        if not self._is_truncated:
            self.truncate(0)
            self._is_truncated = True
        return super().write(data)


def _open_raw_file(path: Path | None, overwrite: bool) -> io.FileIO:
    if path is None:
        if os.isatty(_STDOUT):
            raise OutputError("standard output is a terminal; redirect it to a pipe or a file")
        return io.FileIO(_STDOUT, "wb", closefd=False)
    if path.is_fifo() or path.is_char_device():
        return io.FileIO(path, "wb")
    check_target(path, [Path("/dev/stdin")], overwrite=overwrite)
    return _DeferredTruncationFile(path)


@contextmanager
def open_output_file(path: Path | None, overwrite: bool) -> Iterator[BinaryIO]:
    """Open `path`, or standard output for None. If nothing is written, `path` is left as it was."""
    is_new_file = path is not None and not os.path.lexists(path)
    with wrap_write_errors(path or Path("-")):
        file = io.BufferedWriter(_open_raw_file(path, overwrite))
    try:
        yield file
    finally:
        with suppress(OSError):
            file.close()
        with suppress(OSError):
            if path and is_new_file and not path.stat().st_size:
                path.unlink()
