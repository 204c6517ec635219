"""Tests that `scan_frames` yields the same metadata as a complete decode."""

import io

import pytest

from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.frame import FrameInfo
from streamconceal.decode.pipeline import Pipeline
from streamconceal.decode.scan_loop import scan_frames
from streamconceal.runtime.prefetch import prefetch
from streamconceal.transport.model import Fragment
from streamconceal.transport.sequential_reader import SequentialReader
from tests.support.streams import VIDEO_PID, drop_packets, encode_stream, get_packets_by_picture


def read_frames(frame_source, data):
    fragments = (
        event for event in SequentialReader(io.BytesIO(data)).iter_events() if isinstance(event, Fragment)
    )
    return list(prefetch(CrashGuard().iter_frames(frame_source, VIDEO_PID, fragments), 1))


def get_metadata(info):
    return info.index, info.pts, info.shape, info.offset, info.skipped_bytes, info.lost_share, info.inherited


@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
def test_scan_matches_decoded_frames_without_pixels(profile):
    clean = encode_stream(profile, 26, (202, 150))
    damaged = drop_packets(clean, get_packets_by_picture(clean)[8])
    infos = read_frames(scan_frames, damaged)
    decoded_infos = [
        frame.to_info() for frame in read_frames(Pipeline(copy_nearest_reference).iter_frames, damaged)
    ]
    assert {type(info) for info in (*infos, *decoded_infos)} == {FrameInfo}
    assert [info.index for info in infos if info.lost_share] == [8]
    assert list(map(get_metadata, infos)) == list(map(get_metadata, decoded_infos))
