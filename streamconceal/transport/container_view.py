"""A virtual copy of a damaged container, with valid headers and with each sample at its indexed offset."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from streamconceal.transport.model import Loss


class _Extent(NamedTuple):
    start: int
    size: int
    source: int | bytes
    """A file offset, or literal bytes that are padded with zeros to `size`."""


class ContainerView:
    """A sequence of file ranges and literal bytes. It is built by appending, and only then read."""

    def __init__(self) -> None:
        self.size = 0
        self.losses: list[Loss] = []
        """The damage of the container, with file offsets."""
        self.truncation_offset: int | None = None
        """An offset in the sample in which the file ends."""
        self._extents: list[_Extent] = []
        self._gap_offsets: list[int] = []
        self._shortened_offsets: list[int] = []

    def append_range(self, start: int, end: int) -> None:
        """Append the bytes of the file from `start` to `end`."""
        last = self._extents[-1] if self._extents else None
        if last and isinstance(last.source, int) and last.source + last.size == start < end:
            self._extents[-1] = last._replace(size=last.size + end - start)
            self.size += end - start
        else:
            self._append_extent(end - start, start)

    def append_bytes(self, data: bytes) -> None:
        self._append_extent(len(data), data)

    def pad_to(self, size: int) -> None:
        self._append_extent(size - self.size, b"")

    def _append_extent(self, size: int, source: int | bytes) -> None:
        if size > 0:
            self._extents.append(_Extent(self.size, size, source))
            self.size += size

    def replace_bytes(self, offset: int, data: bytes) -> None:
        """Replace the literal bytes that were appended at `offset` with `data`, which has the same size."""
        index = self._find_extent(offset)
        self._extents[index] = self._extents[index]._replace(source=data)

    def mark_gap(self) -> None:
        """Record that samples may be missing at the current end of the view."""
        self._gap_offsets.append(self.size)

    def insert_gap(self, offset: int) -> None:
        """Record that samples are missing before the sample at `offset`."""
        insort(self._gap_offsets, offset)

    def mark_shortened(self) -> None:
        """Record that the sample with the last appended byte lacks bytes at an unknown position."""
        self._shortened_offsets.append(self.size - 1)

    def has_gap(self, start: int, end: int) -> bool:
        """Return whether samples may be missing between the samples at `start` and `end`."""
        return bisect_right(self._gap_offsets, start) < bisect_right(self._gap_offsets, end)

    def is_shortened(self, offset: int, size: int) -> bool:
        offsets = self._shortened_offsets
        return bisect_left(offsets, offset) < bisect_left(offsets, offset + size)

    def is_truncated(self, offset: int, size: int) -> bool:
        """Return whether the file ends inside the sample at `offset`, of which `size` bytes exist."""
        return self.truncation_offset is not None and offset < self.truncation_offset <= offset + size

    def _find_extent(self, offset: int) -> int:
        return max(bisect_right(self._extents, offset, key=lambda extent: extent.start) - 1, 0)

    def read(self, offset: int, size: int, read_file: Callable[[int, int], bytes]) -> bytes:
        parts, index, end = [], self._find_extent(offset), min(offset + size, self.size)
        while offset < end:
            start, extent_size, source = self._extents[index]
            part_size = min(start + extent_size, end) - offset
            if isinstance(source, int):
                part = read_file(source + offset - start, part_size)
            else:
                part = source[offset - start : offset - start + part_size]
            parts.append(part.ljust(part_size, b"\0"))
            offset, index = offset + part_size, index + 1
        return b"".join(parts)

    @cached_property
    def _file_ranges(self) -> list[tuple[int, int, int]]:
        """The view offset, file offset and size of each range of the file, in view order."""
        return [(start, source, size) for start, size, source in self._extents if isinstance(source, int)]

    @cached_property
    def _view_ranges(self) -> list[tuple[int, int, int]]:
        return sorted((source, start, size) for start, source, size in self._file_ranges)

    def to_file_offset(self, offset: int) -> int:
        return _map_offset(self._file_ranges, offset)

    def to_view_offset(self, offset: int) -> int:
        return _map_offset(self._view_ranges, offset)


def _map_offset(ranges: list[tuple[int, int, int]], offset: int) -> int:
    """Map `offset` through sorted (from, to, size) ranges. An unmapped offset maps to the end of a range."""
    index = max(bisect_right(ranges, offset, key=lambda entry: entry[0]) - 1, 0)
    source, destination, size = ranges[index]
    return destination + min(max(offset - source, 0), size)
