"""Find the top-level boxes of an MP4 file. After invalid data, parsing resumes at the next moov or moof."""

import re
from typing import NamedTuple

from streamconceal.transport.model import MAX_PROBE_BYTES, Loss, LossCause
from streamconceal.transport.mp4_boxes import BOX_HEADER_SIZE, Box, find_box, read_box
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.search import iter_matches

_INDEX_PATTERN = re.compile(
    rb"moov\x00\x00..(?:mvhd|iods)|moof\x00\x00\x00\x10mfhd|mfra\x00...tfra", re.DOTALL
)
_BOX_TYPE = re.compile(rb"[\x20-\x7e\xa9]{4}")
_INDEX_TYPES = (b"moov", b"moof")
_FRAGMENT_CHILD_TYPES = (b"mfhd", b"traf", b"tfhd", b"tfdt", b"trun")
_ESSENTIAL_TYPES = (*_INDEX_TYPES, b"mdat")


class TopLevelBox(NamedTuple):
    box: Box
    file_end: int
    """The offset of the next box. It differs from `box.end` if bytes were removed or inserted."""
    has_header: bool = True
    """False for data without a valid box header, which is read as an mdat box."""


class Mp4Layout(NamedTuple):
    boxes: list[TopLevelBox]
    losses: list[Loss]
    is_fragmented: bool


def _read_top_level_box(recording: RandomAccessInput, offset: int) -> Box | None:
    box = read_box(recording, offset, recording.size)
    if not box or not _BOX_TYPE.fullmatch(box.type) or box.type in _FRAGMENT_CHILD_TYPES:
        return None
    return box if box.end <= recording.size or box.type in _ESSENTIAL_TYPES else None


def find_index_box(recording: RandomAccessInput, start: int) -> int:
    """Return the offset of the first moov, moof or mfra box from `start` on, or the file size."""
    return next(iter_matches(recording, _INDEX_PATTERN, start + 4, recording.size), recording.size + 4) - 4


def _find_media_data(recording: RandomAccessInput, index_box: Box, end: int) -> int:
    """Return the offset of the mdat box that follows the damaged `index_box`, or `end`."""
    matches = iter_matches(recording, re.compile(b"mdat"), index_box.body + 4, min(index_box.end + 24, end))
    return next(matches, end + 4) - 4


def _resynchronize(recording: RandomAccessInput, box: Box | None, offset: int) -> list[TopLevelBox]:
    """Return the boxes from `offset` to the next valid header. `box` starts at `offset`, if any does."""
    next_offset = find_index_box(recording, box.body if box else offset + 1)
    if box and box.type in _INDEX_TYPES:
        next_offset = _find_media_data(recording, box, next_offset)
    if box and (next_offset <= box.end or box.type == b"mdat"):
        return [TopLevelBox(box, next_offset)]
    start = box.end if box else offset
    media_data = Box(b"mdat", start, min(start + BOX_HEADER_SIZE, next_offset), next_offset)
    return [
        *([TopLevelBox(box, start)] if box else []),
        TopLevelBox(media_data, next_offset, has_header=False),
    ]


def _parse_boxes(recording: RandomAccessInput, movie_offset: int) -> Mp4Layout:
    """Parse the file. A box that contains `movie_offset` has a wrong size."""
    boxes, losses, offset, size = list[TopLevelBox](), list[Loss](), 0, recording.size
    is_fragmented, types = False, set[bytes]()
    while offset < size:
        box = _read_top_level_box(recording, offset)
        if box:
            types.add(box.type)
            is_fragmented |= box.type == b"moof" or bool(
                box.type == b"moov" and find_box(recording, box, b"mvex")
            )
            is_followed_by_box = box.end == size or _read_top_level_box(recording, box.end)
            if is_followed_by_box and not box.start < movie_offset < box.end:
                boxes.append(TopLevelBox(box, offset := box.end))
                continue
            is_last_box = box.type == b"mfra" if is_fragmented else {b"moov", b"mdat"} <= types
            if is_last_box:
                # Many intact files end with other data. Only the samples can show whether any are missing.
                boxes.append(TopLevelBox(box, size if box.type == b"mdat" else min(box.end, size)))
                break
        invalid_offset = box.end if box else offset
        boxes += _resynchronize(recording, box, offset)
        offset = boxes[-1].file_end
        if offset < invalid_offset:
            losses.append(Loss(LossCause.TRUNCATED if offset == size else LossCause.MISPLACED_DATA, offset))
        else:
            losses.append(Loss(LossCause.CONTAINER_STRUCTURE, invalid_offset, offset - invalid_offset))
    if boxes and not losses and boxes[-1].box.type == b"moof":
        losses.append(Loss(LossCause.TRUNCATED, size))
    return Mp4Layout(boxes, losses, is_fragmented)


def parse_top_level(recording: RandomAccessInput) -> Mp4Layout:
    layout = _parse_boxes(recording, 0)
    if any(entry.box.type == b"moov" for entry in layout.boxes):
        return layout
    # A wrong mdat size can end at a valid box inside moov, or at the end of the file.
    return _parse_boxes(recording, find_index_box(recording, 0))


def has_trailing_movie_box(recording: RandomAccessInput) -> bool:
    """Return whether the file ends with a moov box, which identifies an MP4 file whose start is damaged."""
    offset = find_index_box(recording, max(recording.size - MAX_PROBE_BYTES, 0))
    box = read_box(recording, offset, recording.size)
    return box is not None and (box.type, box.end) == (b"moov", recording.size)
