"""The feedback from the decoding passes to `DecodePlanner.report_missing_blocks`."""

import numpy as np
import pytest

import streamconceal
from tests.support.streams import drop_packets, encode_stream, find_packet_indices, get_packets_by_picture

FRAME_COUNT = 40
CONTINUITY_COUNTER_PERIOD = 16


@pytest.mark.parametrize("mode", ["live", "standard"])
@pytest.mark.parametrize("picture_index", [14, 30])
def test_loss_without_continuity_error_retains_frame_count(tmp_path, mode, picture_index):
    stream = encode_stream("mpeg2", FRAME_COUNT, (96, 96))
    video_indices = find_packet_indices(stream)
    start = np.searchsorted(video_indices, get_packets_by_picture(stream)[picture_index][1])
    input_path = tmp_path / "input.ts"
    input_path.write_bytes(drop_packets(stream, video_indices[start : start + CONTINUITY_COUNTER_PERIOD]))
    assert len(list(streamconceal.frames(input_path, mode=mode))) == FRAME_COUNT
