"""Test that MP4 and Matroska outputs present every frame, at the right time and rate."""

import numpy as np
import pytest

from streamconceal.transport.mp4_tree import get_sample_table
from tests.support.mp4_files import (
    FRAME_COUNT,
    FRAME_SIZE,
    damage_sample,
    encode_mp4,
    encode_without_first_idr,
    modify_movie,
)
from tests.support.streams import (
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    iter_ffmpeg_frames,
    split_ts_packets,
)

DEFAULT_DURATION_PREFIX = b"\x23\xe3\x83\x84"
"""The ID and the size of Matroska's DefaultDuration element, which is in nanoseconds."""


def assert_regular_frames(data, frame_count):
    times = [frame.time for frame in iter_ffmpeg_frames(data)]
    assert len(times) == frame_count and np.diff(times) == pytest.approx(0.04, abs=0.002)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("has_late_idr", [False, True])
def test_stream_that_starts_without_idr_picture_is_complete(repair, suffix, has_late_idr):
    data = encode_without_first_idr("h264-open-cavlc")
    data += encode_stream("h264", 24, FRAME_SIZE) if has_late_idr else b""
    expected = decode_frames(encode_stream("h264-open-cavlc", FRAME_COUNT, FRAME_SIZE))[24:]
    frames = decode_frames(repair(data, suffix)[1], flags2="+showall")
    assert len(frames) == 48 + 24 * has_late_idr and compare_frames(frames[:48], expected)


@pytest.mark.parametrize("profile", ["h264-p", "hevc"])
def test_last_frame_of_raw_stream_is_presented(repair, profile):
    assert_regular_frames(repair(encode_stream(profile, 17, FRAME_SIZE, raw=True), ".mp4")[1], 17)


def test_first_frame_without_pts_is_presented(repair):
    clean = encode_stream("h264", 24, FRAME_SIZE)
    packets = split_ts_packets(clean)
    packet = packets[get_packets_by_picture(clean)[0][0]]
    offset = packet.tobytes().index(b"\0\0\1\xe0")
    packet[offset + 7], packet[offset + 9 : offset + 9 + packet[offset + 8]] = 0, 0xFF
    assert_regular_frames(repair(packets.tobytes(), ".mp4")[1], 24)


@pytest.mark.parametrize(("profile", "suffix"), [("h264", ".mp4"), ("hevc", ".mkv")])
def test_missing_composition_offsets_are_derived(repair, profile, suffix):
    def remove_offsets(movie):
        movie.find(b"trak").remove_children(b"edts")
        get_sample_table(movie.find(b"trak")).remove_children(b"ctts")

    clean = encode_mp4(profile)
    report, output = repair(damage_sample(modify_movie(clean, remove_offsets), 1), suffix)
    assert report.damaged_pictures == 1
    assert_regular_frames(output, FRAME_COUNT)
    assert compare_frames(decode_frames(output)[24:], decode_frames(clean)[24:])


def test_matroska_default_duration_is_the_frame_period(repair):
    clean = encode_stream("h264-mbaff", 30, FRAME_SIZE)
    output = repair(drop_packets(clean, get_packets_by_picture(clean)[4]), ".mkv")[1]
    assert DEFAULT_DURATION_PREFIX + (40_000_000).to_bytes(4) in output
