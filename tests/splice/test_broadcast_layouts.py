"""Test spans in streams with pulldown, without GOP headers, or with several pictures per PES packet."""

import io
from itertools import pairwise

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.bitstream.assembler import PictureAssembler
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.fragment import Fragment
from streamconceal.bitstream.nal_splitter import split_nal_units
from tests.support.repacked_streams import (
    FIELD_PERIOD,
    add_pulldown,
    encode_pictures,
    mux_pictures,
    remove_gop_headers,
)
from tests.support.streams import (
    collect_decoder_errors,
    compare_frames,
    decode_frames,
    drop_packets,
    find_packet_indices,
    get_packets_by_picture,
    iter_ffmpeg_frames,
)

FRAME_COUNT = 48


def get_codec(profile):
    return {"mpeg2": "mpeg2video"}.get(name := profile.split("-")[0], name)


def read_headers(data, codec):
    """Return the picture headers in display order."""
    with av.open(io.BytesIO(data)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    fragments = [Fragment(0, codec, bytes(packet), 0) for packet in packets]
    pictures = PictureAssembler(SYNTAXES[codec]()).iter_pictures(split_nal_units(fragments))
    pairs = sorted(zip(packets, pictures, strict=True), key=lambda pair: pair[0].pts)
    return [picture.header for _, picture in pairs]


def drop_pictures(data, first, count):
    """Drop `count` pictures in decoding order, from the second packet of picture `first`."""
    groups = sorted(get_packets_by_picture(data), key=lambda group: group[0])
    lost_indices = np.concatenate(groups[first : first + count + 1])[1 : -len(groups[first + count])]
    return drop_packets(data, lost_indices[: None if len(lost_indices) % 16 else -1])


def assert_only_spans_differ(report, output, clean):
    frames, expected = decode_frames(output), decode_frames(clean)
    assert (report.pictures, len(frames), collect_decoder_errors(output)) == (FRAME_COUNT, FRAME_COUNT, [])
    for index in range(FRAME_COUNT):
        if not any(span.first_frame <= index <= span.last_frame for span in report.spans):
            assert compare_frames(frames[index : index + 1], expected[index : index + 1]), index


@pytest.mark.parametrize(
    ("profile", "first", "count"),
    [
        *(("mpeg2-film", first, 2 + first % 5) for first in (1, 2, *range(9, 15))),
        ("mpeg2-film", 12, 15),
        ("h264-film", 14, 4),
        ("h264-open-film", 14, 4),
    ],
)
def test_outage_keeps_pulldown_cadence_and_flags(repair, profile, first, count):
    codec = get_codec(profile)
    clean = mux_pictures(add_pulldown(encode_pictures(profile)), codec)
    report, output = repair(drop_pictures(clean, first, count), ".ts")
    assert report.lost_pictures >= count - 1
    assert_only_spans_differ(report, output, clean)
    times, expected_times = ([frame.pts for frame in iter_ffmpeg_frames(data)] for data in (output, clean))
    assert times == pytest.approx(expected_times, abs=FIELD_PERIOD / 100)
    patterns, expected_patterns = (
        [
            (header.field_count, header.top_field_first, header.is_interlaced)
            for header in read_headers(data, codec)
        ]
        for data in (output, clean)
    )
    assert patterns == expected_patterns
    assert {pattern[0] for pattern in patterns} == {2, 3}


@pytest.mark.parametrize(("retained_period", "lost_picture"), [(None, 15), (None, 24), (2, 6), (2, 24)])
def test_span_ends_at_i_picture_without_gop_header(tmp_path, repair, retained_period, lost_picture):
    clean = mux_pictures(remove_gop_headers(encode_pictures("mpeg2"), retained_period), "mpeg2video")
    report, output = repair(drop_packets(clean, get_packets_by_picture(clean)[lost_picture][2:3]), ".ts")
    key_index = lost_picture // 12 * 12 + 12
    assert [(span.last_frame, span.extended) for span in report.spans] == [(key_index - 1, False)]
    assert_only_spans_differ(report, output, clean)
    headers = read_headers(output, "mpeg2video")
    for previous, header in pairwise(headers[: key_index + 2]):
        assert header.poc_lsb in (previous.poc_lsb + 1, 0)
    assert not streamconceal.inspect(tmp_path / "out.ts").is_damaged


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize(
    ("profile", "layout"),
    [
        ("mpeg2", {"pictures_per_pes": 3}),
        ("mpeg2", {"pictures_per_pes": 17}),
        ("mpeg2", {"pes_size": 2000}),
        ("h264-film", {"pictures_per_pes": 5}),
        ("hevc-closed", {"pictures_per_pes": 5}),
    ],
)
def test_span_ends_inside_pes_packet(tmp_path, repair, profile, layout, quick):
    pictures = encode_pictures(profile)
    clean = mux_pictures(pictures, get_codec(profile), **layout)
    # Lose the packet that contains the middle of the fourteenth picture in decoding order.
    data = pictures[13].data
    offset = max(clean.find(data[len(data) // 2 + shift :][:12]) for shift in (0, 12))
    assert offset // 188 in find_packet_indices(clean)
    report, output = repair(drop_packets(clean, [offset // 188]), ".ts", quick=quick)
    assert [(span.first_frame >= 9, span.last_frame) for span in report.spans] == [(True, 23)]
    assert_only_spans_differ(report, output, clean)
    times = [frame.pts for frame in streamconceal.frames(tmp_path / "out.ts")]
    assert times == sorted(picture.pts for picture in pictures)


@pytest.mark.parametrize(
    ("profile", "layout", "suffix", "lost_count"),
    [
        ("mpeg2", {"pes_size": 2000}, ".mp4", 2),
        ("h264-film", {"pictures_per_pes": 3}, ".mkv", 2),
        ("h264-film", {"pictures_per_pes": 5}, ".mp4", 0),
    ],
)
def test_container_has_timestamp_for_each_packed_picture(repair, profile, layout, suffix, lost_count):
    clean = mux_pictures(encode_pictures(profile), get_codec(profile), **layout)
    _, output = repair(drop_packets(clean, find_packet_indices(clean)[48 : 48 + lost_count]), suffix)
    times = [frame.time for frame in iter_ffmpeg_frames(output)]
    assert np.diff(times) == pytest.approx([0.04] * (FRAME_COUNT - 1))
    assert compare_frames(decode_frames(output)[-12:], decode_frames(clean)[-12:])
