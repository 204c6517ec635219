"""Builds, modifies and damages MP4 files for the tests."""

import io
import struct
from contextlib import contextmanager
from copy import deepcopy

import av

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.model import to_annex_b
from streamconceal.transport.mp4_tree import BoxNode, get_sample_table
from tests.support.streams import encode_stream

FRAME_SIZE, FRAME_COUNT = (64, 96), 72
VISUAL_ENTRY_SIZE = 78


def encode_mp4(profile, audio=None, prepare=lambda stream: None):
    """Return an MP4 file that starts at time 0, and has a movie timescale of 1000 and moov at its end."""
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(encode_stream(profile, FRAME_COUNT, FRAME_SIZE, audio=audio))) as source,
        av.open(file, "w", "mp4", {"movie_timescale": "1000"}) as sink,
    ):
        streams = [sink.add_stream_from_template(stream) for stream in source.streams]
        prepare(streams[0])
        for packet in (packet for packet in source.demux() if packet.size):
            start_time = packet.stream.start_time
            packet.pts, packet.dts = packet.pts - start_time, packet.dts - start_time
            packet.stream = streams[packet.stream_index]
            sink.mux(packet)
    return file.getvalue()


def parse_movie(data):
    return BoxNode(b"file", data).parse_children().find(b"moov").parse_children()


def modify_movie(data, modify):
    """Return `data` after `modify` has changed its moov box, which must be the last box."""
    movie = parse_movie(data)
    size = len(movie.serialize())
    modify(movie)
    return data[:-size] + movie.serialize()


@contextmanager
def open_sample_entry(movie):
    """Yield the parsed sample entry of the first track, and store the changes to it."""
    entries = get_sample_table(movie.find(b"trak")).find(b"stsd").children
    entries[0] = entries[0].parse_children(VISUAL_ENTRY_SIZE)
    yield entries[0]


def read_sample_entry(data):
    with open_sample_entry(parse_movie(data)) as entry:
        return entry


def build_table(box_type, rows, header=bytes(4)):
    return BoxNode(
        box_type,
        header + len(rows).to_bytes(4) + b"".join(struct.pack(f">{len(row)}i", *row) for row in rows),
    )


def set_edits(data, ranges):
    """Make each track present `ranges`, which are (first frame, frame count) pairs at 25 Hz."""

    def replace_edit_lists(movie):
        for track in movie.find_all(b"trak"):
            edit_list = track.find(b"edts", b"elst")
            origin, timescale = (
                int.from_bytes(edit_list.data[12:16]),
                track.find(b"mdia", b"mdhd").data[12:16],
            )
            rows = [
                (40 * count, origin + first * int.from_bytes(timescale) // 25, 1 << 16)
                for first, count in ranges
            ]
            edit_list.data = build_table(b"elst", rows).data

    return modify_movie(data, replace_edit_lists)


def add_data_track(data, handler_type, entry_type, samples):
    """Return `data` with one more track, in which each of `samples` lasts 0.5 s."""
    movie = parse_movie(data)
    prefix, track = data[: -len(movie.serialize())], deepcopy(movie.find(b"trak"))
    header, handler = track.find(b"tkhd"), track.find(b"mdia", b"hdlr")
    header.data = (
        header.data[:12] + (len(movie.find_all(b"trak")) + 1).to_bytes(4) + header.data[16:-8] + bytes(8)
    )
    handler.data = handler.data[:8] + handler_type + handler.data[12:]
    track.remove_children(b"edts")
    track.find(b"mdia", b"minf").children[0] = BoxNode(b"nmhd", bytes(4))
    get_sample_table(track).children = [
        BoxNode(b"stsd", (1).to_bytes(8), [BoxNode(entry_type, (1).to_bytes(8) + bytes(4))]),
        build_table(b"stts", [(len(samples), 45000)]),
        build_table(b"stsc", [(1, len(samples), 1)]),
        build_table(b"stsz", [(len(sample),) for sample in samples], bytes(8)),
        build_table(b"stco", [(len(prefix) + 8,)]),
    ]
    movie.children.insert(len(movie.find_all(b"trak")) + 1, track)
    return prefix + BoxNode(b"mdat", b"".join(samples)).serialize() + movie.serialize()


def damage_sample(data, index):
    """Zero the second half of the video sample at `index` in decoding order."""
    with av.open(io.BytesIO(data), container_options={"ignore_editlist": "1"}) as container:
        entry = container.streams.video[0].index_entries[index]
    start, end = entry.pos + entry.size // 2, entry.pos + entry.size - 1
    return data[:start] + bytes(end - start) + data[end:]


def rewrite_packets(data, muxer, rewrite_packet):
    """Remux the video of `data`, with each packet replaced by `rewrite_packet(index, packet)` unless None."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", muxer) as sink:
        stream = sink.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            if (payload := rewrite_packet(index, packet)) is not None:
                rewritten = av.Packet(payload)
                for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                    setattr(rewritten, name, getattr(packet, name))
                rewritten.stream = stream
                sink.mux(rewritten)
    return file.getvalue()


def split_sample(sample):
    nal_units, offset = [], 0
    while offset < len(sample):
        start, offset = offset + 4, offset + 4 + int.from_bytes(sample[offset : offset + 4])
        nal_units.append(sample[start:offset])
    return nal_units


def join_sample(nal_units):
    return b"".join(len(nal_unit).to_bytes(4) + nal_unit for nal_unit in nal_units)


def encode_without_first_idr(profile):
    """Return a transport stream that starts at an I picture with no recovery point SEI message."""
    clean = encode_stream(profile, FRAME_COUNT, FRAME_SIZE)
    key_frames = []

    def rewrite_packet(index, packet):
        key_frames.extend([index] * packet.is_keyframe)
        nal_units = [unit for unit in bytes(packet).split(START_CODE)[1:] if unit[0] & 0x1F != 6]
        return b"\0" + to_annex_b(nal_units) if len(key_frames) > 1 else None

    return rewrite_packets(clean, "mpegts", rewrite_packet)
