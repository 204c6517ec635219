"""Store coded video in temporary files, so that memory use does not depend on the span length."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from streamconceal.bitstream.model import to_annex_b
from streamconceal.runtime.compressed_list import CompressedList
from streamconceal.transport.model import Fragment


class SpooledFrame(NamedTuple):
    """The location and the timestamps of a coded frame in a spool file."""

    path: Path
    offset: int
    size: int
    pts: int
    dts: int
    is_key_frame: bool

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


class Spool:
    """An append-only file of coded frames, which can be read after the spool is closed."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("wb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write_frame(self, nal_units: Iterable[bytes], pts: int, dts: int, is_key_frame: bool) -> SpooledFrame:
        offset = self._file.tell()
        return SpooledFrame(
            self._path, offset, self._file.write(b"\0" + to_annex_b(list(nal_units))), pts, dts, is_key_frame
        )


@dataclass
class Splice:
    """The coded frames that replace the byte range [`start`, `end`) of a track."""

    start: int
    end: int | None
    coded_frames: Sequence[SpooledFrame]
    next_timestamps: tuple[int | None, int | None] = (None, None)
    """The PTS and the DTS of the original frame at `end`, which may share a PES packet with earlier ones."""


class SpanInputFile:
    """The input fragments of a span, which another process can read without opening or indexing the input."""

    def __init__(self, fragments: Iterable[Fragment], path: Path) -> None:
        self.path = path
        with path.open("wb") as file:
            self._fragments = CompressedList(
                (replace(fragment, data=b""), file.write(fragment.data)) for fragment in fragments
            )

    def __iter__(self) -> Iterator[Fragment]:
        with self.path.open("rb") as file:
            yield from (replace(fragment, data=file.read(size)) for fragment, size in self._fragments)
