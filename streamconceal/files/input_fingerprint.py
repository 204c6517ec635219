"""The identity of the input bytes that a repair reads. A file may grow during a repair, but not change."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from streamconceal.errors import InputError
from streamconceal.transport.file_prefix import FilePrefix, wrap_read_errors


def _get_change_markers(file_stat: os.stat_result) -> tuple[int, ...]:
    # A program can reset mtime, but not ctime.
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns


def compute_sha256(path: Path, size: int | None = None) -> str:
    """Return the hash of the first `size` bytes of the file at `path`, or of all its bytes."""
    with FilePrefix(path, size) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class InputFingerprint(NamedTuple):
    path: Path
    size: int
    """The size at the start of the repair. No task reads beyond it."""
    sha256: str
    change_markers: tuple[int, ...]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        with wrap_read_errors(path):
            file_stat = path.stat()
            sha256 = compute_sha256(path, file_stat.st_size)
        return cls(path, file_stat.st_size, sha256, _get_change_markers(file_stat))

    def verify(self) -> None:
        """Raise InputError unless the file still starts with the bytes that were hashed."""
        with wrap_read_errors(self.path):
            is_untouched = _get_change_markers(self.path.stat()) == self.change_markers
            if not is_untouched and compute_sha256(self.path, self.size) != self.sha256:
                raise InputError("the input changed while it was being repaired")


@contextmanager
def verify_unchanged(fingerprint: InputFingerprint | None) -> Iterator[None]:
    """Raise InputError if the file has changed when the block ends, which can cause any other error."""
    try:
        yield
    except Exception:
        if fingerprint:
            fingerprint.verify()
        raise
    if fingerprint:
        fingerprint.verify()
