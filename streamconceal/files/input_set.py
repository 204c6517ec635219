"""The files from which one output is made."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from streamconceal.errors import InputError
from streamconceal.runtime.redaction import reject_urls

PathLike = str | os.PathLike[str]


def list_paths(paths: PathLike | Iterable[PathLike] | None) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())]


class ExtraInputs(NamedTuple):
    """The inputs other than the main one."""

    parts: tuple[Path, ...] = ()
    """The parts that follow the main input, in order."""
    recordings: tuple[Path, ...] = ()
    """Other recordings of the same broadcast."""

    @classmethod
    def from_arguments(cls, sources: Sequence[str], also: Sequence[str], *, join: bool) -> Self:
        """Return the parts among `sources` if `join` is true, and the recordings in `also`."""
        if not sources:
            raise InputError("a repair requires at least one file or directory, got none")
        if len(sources) > 1 and also and not join:
            raise InputError(f"--also applies to one input, got {len(sources)} inputs; for parts, add --join")
        parts = sources[1:] if join else []
        reject_urls(*parts, *also)
        if "-" in (*parts, *also):
            raise InputError("only the first input can be standard input")
        return cls(tuple(map(Path, parts)), tuple(map(Path, also)))

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.parts + self.recordings


class NamedPath(NamedTuple):
    path: Path
    """A path at which any worker can read the file."""
    name: str
    """The path as the user gave it, for messages."""


@contextmanager
def wrap_input_errors(name: str) -> Iterator[None]:
    """Add the file name to an InputError, which would otherwise seem to concern the main input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use {name}: {error}") from error
