"""Test the matching of the repair pass's frames to the frames of the scan."""

import pytest

from streamconceal.decode.loss_map import LossMap
from streamconceal.errors import DecoderError
from streamconceal.splice.frame_matching import FrameKey, match_span_frames
from tests.splice.segments import GEOMETRY, make_frame

KEY_OFFSET = 9
PTS_VALUES = [100, 200, 300]


def make_frames(description):
    """Return a frame for each "offset:poc_lsb" token. The suffix `x` gives it a loss map."""
    frames = []
    for index, token in enumerate(description.split()):
        offset, poc_lsb = map(int, token.rstrip("x").split(":"))
        loss_map = LossMap(GEOMETRY) if "x" in token else None
        frames.append(
            make_frame(index, offset=offset, poc_lsb=poc_lsb, loss_map=loss_map, header_nal_units=(b"sei",))
        )
    return frames


def match_frames(frames, previous_key, skipped_offset=None):
    """Return the matches and the frames that precede the span."""
    preceding = []
    matches = match_span_frames(
        frames,
        PTS_VALUES,
        previous_key and FrameKey(*previous_key),
        KEY_OFFSET,
        is_skipped=lambda offset: offset == skipped_offset,
        on_preceding_frame=preceding.append,
    )
    return list(matches), preceding


# Columns: decoded frames, previous key, skipped offset, preceding frames, matched indices, substitutes.
CASES = {
    "span at start": ("0:0 1:2x 2:4 9:6", None, None, 0, [0, 1, 2], 0),
    "span after previous frame": ("0:0 1:2 2:4x 3:6 4:8 9:0", (1, 2), None, 2, [2, 3, 4], 0),
    "equal offset with other POC": ("1:0 1:2 2:4 3:6 4:8 9:0", (1, 2), None, 2, [2, 3, 4], 0),
    "equal POC at other offset": ("0:2 1:2 2:4 3:6 4:8 9:0", (1, 2), None, 2, [2, 3, 4], 0),
    "synthesized frame with previous key": ("1:2x 1:2 2:4 3:6 4:8", (1, 2), None, 2, [2, 3, 4], 0),
    "previous frame skipped after crash": ("1:2x 2:4 3:6 4:8 9:0", (1, 2), 1, 1, [1, 2, 3], 0),
    "surplus frames": ("0:0 1:2 2:4 3:6 9:8", None, None, 0, [0, 1, 2], 0),
    "key frame arrives early": ("0:0 1:2 9:4 10:6", None, None, 0, [0, 1, 1], 1),
    "synthesized frame at key offset": ("0:0 1:2 9:4x 9:6", None, None, 0, [0, 1, 2], 0),
    "input ends early": ("0:0", None, None, 0, [0, 0, 0], 2),
    "only key frame": ("9:0 10:2", None, None, 0, [0, 0, 0], 3),
    "previous frame not found": ("0:0 1:2", (5, 2), None, 2, [1, 1, 1], 3),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_scanned_frame_gets_one_decoded_frame(case):
    description, previous_key, skipped_offset, preceding_count, expected_indices, substitute_count = case
    frames = make_frames(description)
    remaining = iter(frames)
    matches, preceding = match_frames(remaining, previous_key, skipped_offset)
    assert preceding == frames[:preceding_count]
    assert [match.frame.index for match in matches] == expected_indices
    assert [match.frame.pts for match in matches] == PTS_VALUES
    is_substitute = [False] * (len(PTS_VALUES) - substitute_count) + [True] * substitute_count
    assert [match.is_substitute for match in matches] == is_substitute
    # A substitute must not repeat the captions of its source.
    assert [not match.frame.header_nal_units for match in matches] == is_substitute
    assert next(remaining, None) is None


def test_span_without_decoded_frames_raises_decoder_error():
    with pytest.raises(DecoderError, match="no frame for a span of 3 frames"):
        match_frames([], None)
