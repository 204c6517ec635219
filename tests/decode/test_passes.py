"""Unit tests for the list of decoding passes."""

import pytest

from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.decode.passes import LookaheadConfig, plan_passes

MAIN, LOOKAHEAD = "main concealer", "lookahead concealer"
# Each tuple is (concealer, is_output_pass, releases_frames_early, use_fine_motion).
SINGLE_PASS = [(MAIN, True, True, False)]
FIRST_PASSES = [(LOOKAHEAD, False, False, False)] * 2


@pytest.mark.parametrize(
    ("codec", "pass_count", "expected"),
    [
        ("h264", None, SINGLE_PASS),
        ("hevc", None, SINGLE_PASS),
        ("h264", 1, [FIRST_PASSES[0], (MAIN, True, False, False)]),
        ("mpeg2video", 1, [FIRST_PASSES[0], (MAIN, True, False, False)]),
        ("h264", 2, [*FIRST_PASSES, (MAIN, True, False, True)]),
        ("hevc", 1, [*FIRST_PASSES, (MAIN, True, False, True)]),
        ("hevc", 2, [*FIRST_PASSES, (LOOKAHEAD, False, False, True), (MAIN, True, False, True)]),
    ],
)
def test_passes_depend_on_codec_and_pass_count(codec, pass_count, expected):
    lookahead_config = LookaheadConfig(LOOKAHEAD, pass_count) if pass_count else None
    assert [
        (config.concealer, config.is_output_pass, config.releases_frames_early, config.use_fine_motion)
        for config in plan_passes(SYNTAXES[codec](), MAIN, lookahead_config)
    ] == expected
