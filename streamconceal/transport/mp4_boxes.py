"""Read the boxes of an MP4 file (ISO/IEC 14496-12), and limit the sample tables that FFmpeg loads."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamconceal.errors import InputError
from streamconceal.transport.random_access import RandomAccessInput

BOX_HEADER_SIZE = 8
SAMPLE_TOO_LARGE_MESSAGE = "the file's index is damaged: it lists a sample that is larger than the file"
_SAMPLE_COUNT_OFFSETS = {b"stsz": 8, b"stz2": 8, b"trun": 4}
"""The offset of sample_count in the body of each box type."""
_CONTAINER_BOXES = {b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf"}
_MAX_DEPTH = 10
# This many samples need little memory, and a truncated file may list more samples than it has bytes.
_MIN_SAMPLE_LIMIT = 1 << 20


class ByteSource(NamedTuple):
    read: Callable[[int, int], bytes]
    """A function that returns the bytes at an offset, given the offset and the size."""
    size: int


class Box(NamedTuple):
    type: bytes
    start: int
    body: int
    end: int
    """The declared end, which can exceed the parent box or the file."""


def read_box(recording: RandomAccessInput | ByteSource, offset: int, parent_end: int) -> Box | None:
    """Return the box at `offset`, or None if its header is incomplete or invalid."""
    header = recording.read(offset, 2 * BOX_HEADER_SIZE) if offset < parent_end else b""
    size, box_type, body = int.from_bytes(header[:4]), header[4:8], offset + BOX_HEADER_SIZE
    if size == 1:
        size, body = int.from_bytes(header[8:]), body + 8
    end = offset + size if size else parent_end
    return Box(box_type, offset, body, end) if body <= min(end, parent_end) and any(box_type) else None


def iter_boxes(recording: RandomAccessInput | ByteSource, start: int, end: int) -> Iterator[Box]:
    """Yield the boxes from `start` up to `end` or the first invalid header."""
    while box := read_box(recording, start, min(end, recording.size)):
        yield box
        start = box.end


def find_box(recording: RandomAccessInput, parent: Box, *path: bytes) -> Box | None:
    """Return the first descendant of `parent` that has the box types in `path`."""
    children = iter_boxes(recording, parent.body, parent.end)
    child = next((box for box in children if box.type == path[0]), None)
    return find_box(recording, child, *path[1:]) if child and path[1:] else child


def is_quicktime(recording: RandomAccessInput) -> bool:
    """Return whether the file has QuickTime's brand or, like older QuickTime files, no ftyp box."""
    header = recording.read(0, BOX_HEADER_SIZE + 4)
    return header[4:8] != b"ftyp" or header[8:] == b"qt  "


def _iter_sample_tables(
    recording: RandomAccessInput, boxes: Iterable[Box], end: int, depth: int = 0
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, body offset and end offset of each box that lists samples."""
    for box in boxes if depth < _MAX_DEPTH else ():
        box_end = min(box.end, end)
        if box.type in _CONTAINER_BOXES:
            yield from _iter_sample_tables(
                recording, iter_boxes(recording, box.body, box_end), box_end, depth + 1
            )
        elif box.type in _SAMPLE_COUNT_OFFSETS:
            yield box.type, box.body, box_end


def _read_max_sample_size(
    recording: RandomAccessInput, body_offset: int, box_end: int, sample_count: int
) -> int:
    """Return the largest size in an stsz box, which has sample_size, sample_count and the entry sizes."""
    word_count = min((box_end - body_offset) // 4, 3 + sample_count)
    fields = np.frombuffer(recording.read(body_offset, 4 * word_count), ">u4")
    return int(max(fields[1:2].max(initial=0), fields[3:].max(initial=0)))


def check_sample_tables(recording: RandomAccessInput, index_boxes: Iterable[Box]) -> None:
    total_sample_count = 0
    for box_type, body_offset, box_end in _iter_sample_tables(recording, index_boxes, recording.size):
        sample_count = int.from_bytes(recording.read(body_offset + _SAMPLE_COUNT_OFFSETS[box_type], 4))
        total_sample_count += sample_count
        if (
            box_type == b"stsz"
            and _read_max_sample_size(recording, body_offset, box_end, sample_count) > recording.size
        ):
            raise InputError(SAMPLE_TOO_LARGE_MESSAGE)
    if total_sample_count > max(recording.size, _MIN_SAMPLE_LIMIT):
        raise InputError(
            f"the file's index lists {total_sample_count:,} samples in only {recording.size:,} bytes"
        )
