"""Build the trak boxes of an MP4 output from those of an MP4 input."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, groupby, islice, pairwise, repeat
from typing import Any

import numpy as np
from av.index import IndexEntry

from streamconceal.transport.mp4_edits import EDIT_DTYPES, NORMAL_RATE, Edit
from streamconceal.transport.mp4_tree import (
    BoxNode,
    get_duration,
    get_sample_table,
    get_timescale,
    set_duration,
)

VISUAL_ENTRY_SIZE = 78
"""The size of the fields that precede the child boxes of a visual sample entry."""
DOLBY_VISION_BOXES = (b"dvcC", b"dvvC", b"dvwC")
CONFIGURATION_BOXES = (b"avcC", b"hvcC", b"esds", b"glbl")
_AUDIO_VERSION = slice(8, 10)


def _build_table(box_type: bytes, dtype: str, rows: Sequence[Any], header: bytes = bytes(4)) -> BoxNode:
    return BoxNode(box_type, header + len(rows).to_bytes(4) + np.array(rows, dtype).tobytes())


def set_edit_list(track: BoxNode, edits: list[Edit], first_dts: Fraction, movie_timescale: int) -> None:
    """Give `track` the `edits` of an input timeline on which the first sample of `track` has `first_dts`."""
    media_header, rows = track.find(b"mdia", b"mdhd"), []
    timescale = get_timescale(media_header) or 1
    for duration, media_time, rate in edits:
        if media_time is None:
            rows.append((round(duration * movie_timescale), -1, rate))
            continue
        start, delay = max(media_time - first_dts, Fraction(0)), max(first_dts - media_time, Fraction(0))
        duration = duration or Fraction(get_duration(media_header), timescale) + delay
        if gap := min(delay, duration):
            rows.append((round(gap * movie_timescale), -1, NORMAL_RATE))
        if duration > gap:
            rows.append((math.ceil((duration - gap) * movie_timescale), round(start * timescale), rate))
    version = int(any(max(row[:2]) >= 1 << 31 for row in rows))
    rows = [(min(duration, (1 << 63) - 1), min(time, (1 << 63) - 1), rate) for duration, time, rate in rows]
    edit_list = _build_table(b"elst", EDIT_DTYPES[version], rows, bytes([version, 0, 0, 0]))
    track.set_child(BoxNode(b"edts", children=[edit_list]), 1)
    set_duration(track.find(b"tkhd"), sum(row[0] for row in rows))


def _merge_visual_entries(original: BoxNode, muxed: BoxNode, *, keeps_codec: bool) -> BoxNode:
    original, muxed = (entry.parse_children(VISUAL_ENTRY_SIZE) for entry in (original, muxed))
    entry = BoxNode(original.type if keeps_codec else muxed.type, muxed.data, original.children)
    entry.remove_children(
        *CONFIGURATION_BOXES, b"btrt", *(() if keeps_codec else (*DOLBY_VISION_BOXES, b"lhvC"))
    )
    entry.children[:0] = (child for child in muxed.children if child.type in CONFIGURATION_BOXES)
    return BoxNode(entry.type, entry.serialize()[8:])


def merge_muxed_track(track: BoxNode, muxed: BoxNode, *, is_video: bool, keeps_codec: bool) -> None:
    """Give the input's `track` the samples and the timing of `muxed`, and keep its other boxes."""
    entries, muxed_entries = (get_sample_table(item).find(b"stsd").children for item in (track, muxed))
    if entries and is_video:
        # MPEG-2 has different sample entry types in QuickTime and in MP4.
        keeps_codec &= b"mp4v" not in (entries[0].type, muxed_entries[0].type)
        muxed_entries[0] = _merge_visual_entries(entries[0], muxed_entries[0], keeps_codec=keeps_codec)
    elif (
        keeps_codec
        and len(entries) == len(muxed_entries) == 1
        and entries[0].type == muxed_entries[0].type
        and not any(entries[0].data[_AUDIO_VERSION])
    ):
        muxed_entries[0] = entries[0]
    for box_type in (b"mdhd", b"minf"):
        track.find(b"mdia").set_child(muxed.find(b"mdia", box_type))
    track.set_child(muxed.find(b"edts"), 1)
    set_duration(track.find(b"tkhd"), get_duration(muxed.find(b"tkhd")))


def _iter_description_indices(table: BoxNode) -> Iterator[int]:
    """Yield the sample description index of each sample, and then repeat the last one."""
    runs = table.find(b"stsc").read_table("(3,)>u4").tolist()
    for (first_chunk, samples_per_chunk, description_index), (next_chunk, _, _) in pairwise(runs):
        yield from repeat(description_index, min((next_chunk - first_chunk) * samples_per_chunk, 1 << 32))
    yield from repeat(runs[-1][2] if runs else 1)


def relocate_samples(track: BoxNode, samples: list[IndexEntry], offset: int) -> bool:
    """List `samples` in `track` as consecutive from `offset`. Return whether its timing was rebuilt."""
    table, sizes = get_sample_table(track), [sample.size for sample in samples]
    offsets, chunk_rows, chunk_offsets, sample_index = [*accumulate(sizes, initial=offset)], [], [], 0
    for description_index, run in groupby(islice(_iter_description_indices(table), len(samples))):
        chunk_offsets.append(offsets[sample_index])
        chunk_rows.append((len(chunk_offsets), sample_count := sum(1 for _ in run), description_index))
        sample_index += sample_count
    is_rebuilt = int.from_bytes(table.find(b"stsz").data[8:12]) != len(samples)
    if is_rebuilt:
        deltas = [
            max(later.timestamp - sample.timestamp, 0) % (1 << 32) for sample, later in pairwise(samples)
        ]
        deltas += deltas[-1:] or [get_timescale(track.find(b"mdia", b"mdhd"))]
        sync_numbers = [number for number, sample in enumerate(samples, 1) if sample.is_keyframe]
        table.children = [
            table.find(b"stsd"),
            _build_table(b"stts", ">u4", [(sum(1 for _ in run), delta) for delta, run in groupby(deltas)]),
            *([_build_table(b"stss", ">u4", sync_numbers)] if len(sync_numbers) < len(samples) else ()),
            _build_table(b"stsz", ">u4", sizes, bytes(8)),
        ]
        set_duration(track.find(b"mdia", b"mdhd"), sum(deltas))
    table.remove_children(b"stco")
    table.set_child(_build_table(b"stsc", ">u4", chunk_rows))
    table.set_child(_build_table(b"co64", ">u8", chunk_offsets))
    return is_rebuilt
