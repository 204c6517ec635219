"""Read the edit lists of an MP4 file, which map each track's media timeline to the presentation timeline."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from streamconceal.transport.mp4_tree import BoxNode, get_handler_type, get_sample_table, get_timescale

EDIT_DTYPES = (">u4,>i4,>u4", ">u8,>i8,>u4")
"""segment_duration, media_time and media_rate, by the version of the elst box."""
NORMAL_RATE = 1 << 16


class Edit(NamedTuple):
    """An edit list entry, with times in seconds."""

    duration: Fraction
    """0 means that the edit continues to the end of the media."""
    media_time: Fraction | None
    """None for an empty edit, which is a gap in the presentation."""
    rate: int = NORMAL_RATE


def read_edit_list(movie: BoxNode, track: BoxNode) -> list[Edit]:
    """Return the edits of `track`. A track without an edit list has one edit, of all its media."""
    edit_list = track.find(b"edts", b"elst")
    movie_timescale, timescale = (
        get_timescale(header) or 1 for header in (movie.find(b"mvhd"), track.find(b"mdia", b"mdhd"))
    )
    edits = [
        Edit(Fraction(duration, movie_timescale), None if time < 0 else Fraction(time, timescale), rate)
        for duration, time, rate in edit_list.read_table(EDIT_DTYPES[edit_list.data[:1] == b"\1"]).tolist()
    ]
    return edits if any(edit.media_time is not None for edit in edits) else [Edit(Fraction(0), Fraction(0))]


def _find_composition_range(track: BoxNode) -> tuple[Fraction, Fraction] | None:
    """Return the first and the last composition time of `track`, or None if its tables list no samples."""
    table = get_sample_table(track)
    counts, deltas = table.find(b"stts").read_table("(2,)>u4").astype(np.int64).T
    offset_runs = table.find(b"ctts").read_table("(2,)>i4").astype(np.int64)
    if not (sample_count := int(counts.sum())):
        return None
    run_sizes, offsets = offset_runs.T if len(offset_runs) else np.array([[sample_count], [0]])
    run_ends = np.cumsum(run_sizes)
    # The decoding time is piecewise linear in the sample index, and the offset is constant within a run.
    first_times, last_times = (
        np.interp(
            indices.clip(0, sample_count - 1), np.r_[0, counts.cumsum()], np.r_[0, (counts * deltas).cumsum()]
        )
        + offsets
        for indices in (run_ends - run_sizes, run_ends - 1)
    )
    timescale = get_timescale(track.find(b"mdia", b"mdhd")) or 1
    return Fraction(round(first_times.min()), timescale), Fraction(round(last_times.max()), timescale)


def has_cuts(movie: BoxNode) -> bool:
    """Return whether an edit list hides video frames, or joins several ranges of a video or audio track."""
    for track in movie.find_all(b"trak"):
        if get_handler_type(track) not in (b"vide", b"soun") or not track.find(b"edts"):
            continue
        edits = [edit for edit in read_edit_list(movie, track) if edit.media_time is not None]
        if len(edits) > 1:
            return True
        if get_handler_type(track) == b"vide" and (time_range := _find_composition_range(track)):
            start, duration = edits[0].media_time or 0, edits[0].duration
            if time_range[0] < start or 0 < duration <= time_range[1] - start:
                return True
    return False
