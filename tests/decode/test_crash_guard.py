"""Tests that CrashGuard reports stream positions and skips pictures without modifying its input."""

import io

import pytest

from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.pipeline import Pipeline
from streamconceal.runtime.prefetch import prefetch
from streamconceal.runtime.tasks import StreamRange
from streamconceal.transport.model import Fragment
from streamconceal.transport.sequential_reader import SequentialReader
from tests.support.streams import VIDEO_PID, encode_stream


def decode_with_guard(profile, guard):
    """Return the output frames, and the coded frames that the observer received."""
    events = SequentialReader(io.BytesIO(encode_stream(profile, 12, (96, 96)))).iter_events()
    fragments, coded_frames = (event for event in events if isinstance(event, Fragment)), []
    frames = guard.iter_frames(
        Pipeline(copy_nearest_reference).iter_frames, VIDEO_PID, fragments, coded_frames.append
    )
    return list(prefetch(frames, 1)), coded_frames


@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
@pytest.mark.parametrize(("pid", "expected_lost_indices"), [(VIDEO_PID, [5]), (VIDEO_PID + 1, [])])
def test_skipped_picture_is_lost_and_observer_receives_original(profile, pid, expected_lost_indices):
    offset = decode_with_guard(profile, CrashGuard())[0][5].offset
    frames, coded_frames = decode_with_guard(profile, CrashGuard([StreamRange(pid, offset, offset)]))
    assert [frame.index for frame in frames if frame.lost_share == 1] == expected_lost_indices
    assert len(coded_frames) == len(frames) == 12
    assert not any(picture.is_placeholder for frame in coded_frames for picture in frame.pictures)


def test_position_is_reported_per_coded_frame_and_cleared_at_end():
    positions = []
    _, coded_frames = decode_with_guard("h264", CrashGuard(on_position=positions.append))
    assert positions[0] is positions[-1] is None
    assert [position.last for position in positions[1:-1]] == [
        frame.pictures[0].offset for frame in coded_frames
    ]
    assert all(position.first <= position.last for position in positions[1:-1])
    assert positions[-2].first > positions[1].first
