"""A file with a fixed end, so that every pass over a growing recording reads the same bytes."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from streamconceal.errors import InputError


@contextmanager
def wrap_read_errors(source: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(source)}: {error.strerror}") from error


class FilePrefix(io.FileIO):
    """The first `size` bytes of a regular file, or all the bytes that it has when it is opened."""

    def __init__(self, path: str | os.PathLike[str], size: int | None = None) -> None:
        super().__init__(path)
        self.size = os.fstat(self.fileno()).st_size if size is None else size

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: max(self.size - self.tell(), 0)])


def get_file_size(file: BinaryIO) -> int:
    raw_file = getattr(file, "raw", None)
    return raw_file.size if isinstance(raw_file, FilePrefix) else os.fstat(file.fileno()).st_size
