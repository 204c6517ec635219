"""Test that data tracks, display properties and metadata boxes are kept, or named if they are dropped."""

import io
import random
import struct
from fractions import Fraction

import av
import pytest

from streamconceal.transport.mp4_edits import has_cuts
from streamconceal.transport.mp4_tree import BoxNode
from tests.support.mp4_files import (
    FRAME_COUNT,
    add_data_track,
    damage_sample,
    encode_mp4,
    join_sample,
    modify_movie,
    open_sample_entry,
    parse_movie,
    read_sample_entry,
    rewrite_packets,
    split_sample,
)
from tests.support.streams import compare_frames, decode_frames, remux_stream

PROJECTION = BoxNode(b"proj", children=[BoxNode(b"prhd", bytes(16)), BoxNode(b"equi", bytes(20))])
ENTRY_BOXES = [
    BoxNode(b"dvvC", bytes([1, 0, 0x10, 0x25, 0x40]).ljust(24, b"\0")),
    BoxNode(b"sv3d", children=[BoxNode(b"svhd", bytes(5)), PROJECTION]),
    BoxNode(b"amve", struct.pack(">IHH", 3140000, 15635, 16450)),
    BoxNode(b"clli", struct.pack(">HH", 1000, 400)),
]
GPS_BOX, CAMERA_BOX = BoxNode(b"free", b"GPS $GPRMC,123519,A"), BoxNode(b"FIRM", b"1.2.3")
TELEMETRY = [b"DEVC" + bytes([index]) * (index + 4) for index in range(5)]
CAPTIONS = [BoxNode(b"cdat", bytes([0x94, 0x20, 0xC1 + index, 0x80])).serialize() for index in range(5)]


def build_mp4_with_metadata():
    def add_boxes(movie):
        movie.find(b"udta").data += CAMERA_BOX.serialize()
        with open_sample_entry(movie) as entry:
            entry.children += (BoxNode(box.type, box.serialize()[8:]) for box in ENTRY_BOXES)

    data = modify_movie(encode_mp4("hevc", "aac"), add_boxes)
    for track in (
        (b"meta", b"gpmd", TELEMETRY),
        (b"meta", b"mebx", TELEMETRY[::-1]),
        (b"clcp", b"c608", CAPTIONS),
    ):
        data = add_data_track(data, *track)
    return data + GPS_BOX.serialize()


def read_data_packets(data):
    with av.open(io.BytesIO(data)) as container:
        packets = container.demux([*container.streams.data, *container.streams.subtitles])
        return sorted(
            (packet.stream.id, packet.pts * packet.time_base, bytes(packet))
            for packet in packets
            if packet.size
        )


def read_side_data(data):
    with av.open(io.BytesIO(data)) as container:
        return set(container.streams.video[0].codec_context.coded_side_data)


@pytest.mark.parametrize("options", [{}, {"reencode": True}])
def test_mp4_output_keeps_all_tracks_and_boxes(repair, options):
    clean = build_mp4_with_metadata()
    report, output = repair(damage_sample(clean, 1), ".mp4", **options)
    assert report.spans and report.notes == [] and len(decode_frames(output)) == FRAME_COUNT
    assert read_data_packets(output) == read_data_packets(clean) and len(read_data_packets(clean)) == 15
    assert all(box.serialize() in read_sample_entry(output).serialize() for box in ENTRY_BOXES)
    assert output.endswith(GPS_BOX.serialize()) and CAMERA_BOX.serialize() in output


def test_fragmented_data_track_is_kept(repair):
    clean = add_data_track(encode_mp4("h264"), b"meta", b"gpmd", TELEMETRY)
    fragmented = remux_stream(clean, "mp4", {"movflags": "frag_keyframe+delay_moov"})
    report, output = repair(damage_sample(fragmented, 1), ".mp4")
    assert report.spans and read_data_packets(output) == read_data_packets(clean)


def test_matroska_output_names_all_dropped_items(repair):
    report, output = repair(build_mp4_with_metadata(), ".mkv")
    names = ["'gpmd'", "'mebx'", "eia_608", "ambient viewing", "'FIRM'", "'free'"]
    assert sorted(name for note in report.notes for name in names if name in note) == sorted(names)
    assert len(report.notes) == len(names)
    assert read_side_data(output) == {"dovi_conf", "spherical", "content_light_level"}
    assert read_side_data(repair(output, ".mp4", reencode=True)[1]) == read_side_data(output)


@pytest.mark.parametrize(("muxer", "suffix"), [("mp4", ".mp4"), ("mp4", ".mkv"), ("matroska", ".mkv")])
def test_container_aspect_ratio_is_kept(repair, muxer, suffix):
    def set_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(16, 11)

    damaged = remux_stream(damage_sample(encode_mp4("h264"), 1), muxer, prepare=set_aspect_ratio)
    report, output = repair(damaged, suffix)
    with av.open(io.BytesIO(output)) as container:
        assert report.spans and container.streams.video[0].sample_aspect_ratio == Fraction(16, 11)


def test_multilayer_hevc_is_copied(repair):
    """Each sample ends with a base layer SEI and a second layer slice, as in Apple stereo video."""
    second_layer = [b"\x4e\x01\x05\x11" + bytes(range(1, 18)) + b"\x80", b"\x02\x09\xa8\x04\x55"]

    def add_layer(index, packet):
        return join_sample(
            [*(unit for unit in split_sample(bytes(packet)) if unit[0] >> 1 != 35), *second_layer]
        )

    clean = encode_mp4("hevc")
    report, output = repair(rewrite_packets(clean, "mp4", add_layer), ".mkv")
    assert report.spans == [] and compare_frames(decode_frames(output), decode_frames(clean))
    assert output.count(second_layer[1]) == FRAME_COUNT


def test_corrupt_movie_box_is_parsed_without_error():
    rng, movie = random.Random(0), parse_movie(build_mp4_with_metadata())
    original = movie.serialize()[8:]
    assert BoxNode(b"moov", original).parse_children() == movie and not has_cuts(movie)
    for _ in range(300):
        body = bytearray(original)
        for _ in range(20):
            body[rng.randrange(len(body))] = rng.choice([0, 1, 255])
        parsed = BoxNode(b"moov", bytes(body)).parse_children()
        assert len(parsed.serialize()) <= len(body) + 8 and has_cuts(parsed) in (True, False)
