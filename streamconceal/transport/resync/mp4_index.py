"""Validate the index of an MP4 file: the sample tables in moov, and the track runs in each moof."""

import re
from typing import NamedTuple

import numpy as np

from streamconceal.errors import InputError
from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.mp4_boxes import BOX_HEADER_SIZE, Box, find_box, iter_boxes
from streamconceal.transport.random_access import RandomAccessInput

_CONTAINER_TYPES = {b"trak", b"mdia", b"minf", b"stbl", b"mvex", b"traf"}
_TYPE_OR_ZEROS = re.compile(rb"[\x00 -~\xa9]*")
_SEQUENCE_NUMBER_OFFSET = 12
"""The offset of sequence_number in a moof body, which starts with mfhd."""
_MAX_DEPTH = 5
_ENTRY_SIZES = {b"stts": 8, b"ctts": 8, b"stss": 4, b"stsc": 12, b"stsz": 4, b"stco": 4, b"co64": 8}
_REQUIRED_TABLES = ({b"stsd"}, {b"stts"}, {b"stsc"}, {b"stsz", b"stz2"}, {b"stco", b"co64"})
_ZERO_FILL = bytes(32)
_BASE_DATA_OFFSET, _DESCRIPTION_INDEX, _DEFAULT_DURATION, _DEFAULT_SIZE = 0x1, 0x2, 0x8, 0x10
_DATA_OFFSET, _FIRST_SAMPLE_FLAGS = 0x1, 0x4
_SAMPLE_DURATION, _SAMPLE_SIZE, _COMPOSITION_OFFSET, _SAMPLE_FIELDS = 0x100, 0x200, 0x800, 0xF00


def _has_valid_children(recording: RandomAccessInput, parent: Box, depth: int = 0) -> bool:
    end = parent.body
    for child in iter_boxes(recording, parent.body, parent.end):
        end = child.end
        is_container = child.type in _CONTAINER_TYPES and depth < _MAX_DEPTH
        if is_container and not _has_valid_children(recording, child, depth + 1):
            return False
    # Some writers pad moov with zeros, or end a list of boxes with a zero size.
    return end <= parent.end <= recording.size and (
        parent.end - end <= BOX_HEADER_SIZE
        or (parent.type == b"moov" and not any(map(any, recording.iter_chunks(end, parent.end))))
    )


def _is_delimited(recording: RandomAccessInput, box: Box) -> bool:
    """Return False if unrelated data follows `box`, as it does if bytes were removed from the box."""
    return bool(_TYPE_OR_ZEROS.fullmatch(recording.read(box.end + 4, 4)))


def _has_zero_fill(recording: RandomAccessInput, table: Box) -> bool:
    entries = table.body + (12 if table.type == b"stsz" else 8)
    if table.type == b"stsz" and any(recording.read(table.body + 4, 4)):
        return False
    end = entries + int.from_bytes(recording.read(entries - 4, 4)) * _ENTRY_SIZES[table.type]
    return any(_ZERO_FILL in chunk for chunk in recording.iter_chunks(entries, min(end, table.end)))


def _has_valid_tables(recording: RandomAccessInput, track: Box, *, is_fragmented: bool) -> bool:
    sample_table = find_box(recording, track, b"mdia", b"minf", b"stbl")
    tables = list(iter_boxes(recording, sample_table.body, sample_table.end)) if sample_table else []
    types = {table.type for table in tables}
    return all(types & required for required in _REQUIRED_TABLES[: 1 if is_fragmented else None]) and not any(
        table.type in _ENTRY_SIZES and _has_zero_fill(recording, table) for table in tables
    )


def check_movie_box(
    recording: RandomAccessInput, movie: Box, file_end: int, *, is_fragmented: bool
) -> list[Loss]:
    """Return the damage in `movie`. Raise InputError if it has no usable index of a video track."""
    losses, video_states = [], []
    for track in iter_boxes(recording, movie.body, movie.end):
        handler = find_box(recording, track, b"mdia", b"hdlr") if track.type == b"trak" else None
        if handler and (handler_type := recording.read(handler.body + 8, 4)) in (b"vide", b"soun"):
            is_valid = _has_valid_tables(recording, track, is_fragmented=is_fragmented) and (
                track.end == movie.end == file_end or _is_delimited(recording, track)
            )
            video_states += [is_valid] if handler_type == b"vide" else []
            losses += [] if is_valid else [Loss(LossCause.CONTAINER_INDEX, track.start)]
    if not losses and not _has_valid_children(recording, movie):
        losses.append(Loss(LossCause.CONTAINER_INDEX, movie.start))
    if losses and not any(video_states):
        raise InputError(
            f"the file's index is damaged: the moov box at byte offset {movie.start:,} has no intact sample"
            " tables for the video"
        )
    return losses


class FragmentTiming(NamedTuple):
    """The times of a traf box, in the track's timescale. `start` and `end` are decoding times."""

    start: int
    end: int
    frame_period: int
    min_pts: int


class TrackFragment(NamedTuple):
    track_id: int
    box: Box
    base_offset_field: int | None
    """The file offset of base_data_offset. Without that field, data offsets are relative to the moof box."""
    data_range: range | None
    """The range of the samples, in the coordinates of the data offsets, if the runs specify it."""
    timing: FragmentTiming | None


def _compute_timing(
    recording: RandomAccessInput, box: Box, durations: np.ndarray, offsets: np.ndarray
) -> FragmentTiming | None:
    decode_time = find_box(recording, box, b"tfdt")
    if not decode_time or not durations.any():
        return None
    data = recording.read(decode_time.body, 12)
    start, ends = int.from_bytes(data[4 : 12 if any(data[:1]) else 8]), np.cumsum(durations)
    min_offset = int((ends - durations + offsets).min())
    return FragmentTiming(start, start + int(ends[-1]), int(np.median(durations)), start + min_offset)


def _parse_track_fragment(recording: RandomAccessInput, box: Box) -> TrackFragment | None:
    """Return None if the traf `box` is damaged."""
    header = find_box(recording, box, b"tfhd")
    if not header or not _has_valid_children(recording, box):
        return None
    fields = recording.read(header.body, 32)
    flags = int.from_bytes(fields[:4])
    base = int.from_bytes(fields[8:16]) if flags & _BASE_DATA_OFFSET else 0
    position = (
        8
        + 8 * (flags & _BASE_DATA_OFFSET)
        + 4 * (flags & (_DESCRIPTION_INDEX | _DEFAULT_DURATION)).bit_count()
    )
    default_size = int.from_bytes(fields[position : position + 4]) if flags & _DEFAULT_SIZE else 0
    default_duration = int.from_bytes(fields[position - 4 : position]) if flags & _DEFAULT_DURATION else 0
    starts, end = [], base
    durations: list[np.ndarray] = [np.zeros(0, np.int64)]
    offsets = durations.copy()
    for run in (child for child in iter_boxes(recording, box.body, box.end) if child.type == b"trun"):
        data = recording.read(run.body, run.end - run.body)
        run_flags, sample_count = int.from_bytes(data[:4]), int.from_bytes(data[4:8])
        entries = data[8 + 4 * (run_flags & (_DATA_OFFSET | _FIRST_SAMPLE_FLAGS)).bit_count() :]
        field_count = (run_flags & _SAMPLE_FIELDS).bit_count()
        if len(entries) < 4 * field_count * sample_count or (not sample_count and entries):
            return None
        starts.append(base + int.from_bytes(data[8:12], signed=True) if run_flags & _DATA_OFFSET else end)
        end = starts[-1] + default_size * sample_count
        if default_size > recording.size and not run_flags & _SAMPLE_SIZE:
            return None
        if run_flags & _SAMPLE_SIZE and sample_count:
            words = np.frombuffer(entries, ">u4", field_count * sample_count).reshape(sample_count, -1)
            sizes = words[:, int(bool(run_flags & _SAMPLE_DURATION))]
            durations.append(
                words[:, 0] if run_flags & _SAMPLE_DURATION else np.full(sample_count, default_duration)
            )
            offsets.append(words[:, -1].astype(np.int32) * bool(run_flags & _COMPOSITION_OFFSET))
            # A subtitle track can have empty samples, but zero fill also clears the other fields.
            if _ZERO_FILL in entries or (
                sample_count > 1 and not sizes[-1] and not any(recording.read(run.end, 8))
            ):
                return None
            if sizes.max() > recording.size:
                return None
            end = starts[-1] + int(sizes.sum())
    data_range = range(min(starts), end) if starts and end > min(starts) else None
    timing = _compute_timing(recording, box, np.concatenate(durations), np.concatenate(offsets))
    return TrackFragment(
        int.from_bytes(fields[4:8]),
        box,
        header.body + 8 if flags & _BASE_DATA_OFFSET else None,
        data_range,
        timing,
    )


class MovieFragment(NamedTuple):
    track_fragments: list[TrackFragment]
    """The intact traf boxes."""
    is_intact: bool
    sequence_number: int


def parse_movie_fragment(recording: RandomAccessInput, box: Box, file_end: int) -> MovieFragment:
    children = list(iter_boxes(recording, box.body, min(box.end, file_end)))
    parsed = [
        _parse_track_fragment(recording, child)
        if child.end <= min(box.end, file_end) and _is_delimited(recording, child)
        else None
        for child in children
        if child.type == b"traf"
    ]
    is_complete = bool(children) and children[-1].end == box.end == file_end
    return MovieFragment(
        [fragment for fragment in parsed if fragment],
        is_complete and all(parsed),
        int.from_bytes(recording.read(box.body + _SEQUENCE_NUMBER_OFFSET, 4)),
    )
