"""Complete the moov box that FFmpeg's muxer wrote at the end of an MP4 output."""

import os
from collections.abc import Mapping
from fractions import Fraction
from typing import BinaryIO

import av
from av.container import InputContainer

from streamconceal.bitstream.bits import START_CODE
from streamconceal.mux.container.mp4_source import MuxedTrack
from streamconceal.mux.container.mp4_tracks import VISUAL_ENTRY_SIZE
from streamconceal.mux.container.parameter_sets import ParameterSetRenumberer
from streamconceal.mux.container.stream_plan import StreamPlan
from streamconceal.transport.containers import parse_configuration_record
from streamconceal.transport.mp4_boxes import ByteSource, iter_boxes
from streamconceal.transport.mp4_tree import BoxNode, get_sample_table, read_movie_box

_RECORD_TYPES = {"h264": b"avcC", "hevc": b"hvcC"}
_IN_BAND_ENTRY_TYPES: Mapping[bytes, bytes] = {
    b"avc1": b"avc3",
    b"hvc1": b"hev1",
    b"dva1": b"dvav",
    b"dvh1": b"dvhe",
}
"""For each sample entry type that needs all parameter sets in the header, the type that does not."""


def _pop_movie_box(file: BinaryIO) -> BoxNode:
    """Remove the moov box from the end of `file`, which must be readable, and return it."""
    file.flush()
    source = ByteSource(lambda offset, size: os.pread(file.fileno(), size, offset), file.seek(0, os.SEEK_END))
    movie = read_movie_box(source)
    file.truncate(file.seek(list(iter_boxes(source, 0, source.size))[-1].start))
    return movie


def _list_parameter_sets(track: BoxNode, renumberer: ParameterSetRenumberer) -> None:
    """List all parameter sets in the sample entry of `track`."""
    entries = get_sample_table(track).find(b"stsd").children
    entry = entries[0].parse_children(VISUAL_ENTRY_SIZE)
    record = entry.find(_RECORD_TYPES[renumberer.codec])
    if record and renumberer.header_sets:
        parameter_sets = parse_configuration_record(renumberer.codec, record.data).parameter_sets
        record.data = renumberer.rebuild_record(record.data, parameter_sets.split(b"\0" + START_CODE)[1:])
    entries[0] = BoxNode(entry.type, entry.serialize()[8:])


def _set_entry_type(track: BoxNode, renumberer: ParameterSetRenumberer) -> None:
    """Make the sample entry type of `track` state whether decoding needs in-band parameter sets."""
    entry = get_sample_table(track).find(b"stsd").children[0]
    if renumberer.removes_in_band_sets and entry.type == b"hev1":
        entry.type = b"hvc1"
    if not renumberer.is_header_sufficient:
        entry.type = _IN_BAND_ENTRY_TYPES.get(entry.type, entry.type)


def complete_mp4(
    file: BinaryIO,
    source: InputContainer,
    plan: StreamPlan,
    first_dts: Mapping[int, Fraction],
    renumberers: Mapping[int, ParameterSetRenumberer],
) -> None:
    """Rewrite the moov box of `file`. `first_dts` and `renumberers` are keyed by input stream index."""
    movie = _pop_movie_box(file)
    # The muxer writes no track for cover art or an empty stream, and the chapter and timecode tracks last.
    streams = [
        stream
        for stream in source.streams
        if stream.index in first_dts and stream.disposition != av.stream.Disposition.attached_pic
    ]
    tracks = dict(zip((stream.index for stream in streams), movie.find_all(b"trak"), strict=False))
    for index in tracks.keys() & renumberers.keys():
        _list_parameter_sets(tracks[index], renumberers[index])
    if mp4_source := plan.mp4_source:
        muxed_tracks = {
            stream.id: MuxedTrack(
                tracks[stream.index], first_dts[stream.index], stream not in (*plan.transcoded, *plan.recoded)
            )
            for stream in streams
        }
        mp4_source.merge_tracks(file, muxed_tracks, plan.verbatim_ids)
        movie, tracks = mp4_source.movie, {stream.index: mp4_source.tracks[stream.id] for stream in streams}
    for index in tracks.keys() & renumberers.keys():
        _set_entry_type(tracks[index], renumberers[index])
    file.write(movie.serialize())
    if mp4_source:
        mp4_source.copy_extra_boxes(file)
