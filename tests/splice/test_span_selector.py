"""Test span selection on synthetic GOP structures. `make_segment` documents the notation."""

import pytest

from streamconceal.splice.span_selector import SpanSelector
from tests.splice.segments import make_segment, repeat_frames

CLOSED_GOPS = "K0 P1 P2 P3 K4 P5 P6 P7 K8 P9"
B_FRAMES = "K0 P3 B1 B2 P6 B4 B5 K7 P8"
OPEN_GOP = "K0 P3 B1 B2 P6 B4 B5 I9 B7 B8 P12 B10 B11 P15 B13 B14 K16 P17"
RECOVERY_POINT = "K0 P1 P2 P3 I4 P5 P6 P7"


def select_spans(codec, structure, damaged_indices):
    return SpanSelector(make_segment(codec, structure, damaged_indices), list(damaged_indices)).select_spans()


def describe_span(span):
    indices = span.first_index, span.key_index, span.resume_index, span.end_index
    return *indices, span.display_range, span.is_extended


# Columns: structure, damaged display indices, and the result of describe_span for each span.
COMMON_CASES = {
    "no damage": (CLOSED_GOPS, [], []),
    "damage inside GOP": (CLOSED_GOPS, [2, 3], [(2, 4, 5, 5, range(2, 4), False)]),
    "damaged first frame": (CLOSED_GOPS, range(4), [(0, 4, 5, 5, range(4), False)]),
    "damaged key frame": (CLOSED_GOPS, range(4, 8), [(4, 8, 9, 9, range(4, 8), False)]),
    "damage across key frame": (CLOSED_GOPS, range(3, 8), [(3, 8, 9, 9, range(3, 8), False)]),
    "no later key frame": (CLOSED_GOPS, [9], [(9, 10, 10, 10, range(9, 10), False)]),
    "key frame is last": ("K0 P1 P2 K3", [2], [(2, 3, 4, 4, range(2, 3), False)]),
    "damage in two GOPs": (
        CLOSED_GOPS,
        [3, 5, 6, 7],
        [(3, 4, 5, 5, range(3, 4), False), (5, 8, 9, 9, range(5, 8), False)],
    ),
    "no start for second span": (
        CLOSED_GOPS.replace("P5", "P5!"),
        [3, 5, 6, 7],
        [(3, 8, 9, 9, range(3, 8), False)],
    ),
    "start follows loss": (CLOSED_GOPS.replace("P2", "P2!"), [2, 3], [(1, 4, 5, 5, range(1, 4), False)]),
    "unaligned start": (CLOSED_GOPS.replace("P2", "P2~"), [2, 3], [(1, 4, 5, 5, range(1, 4), False)]),
    "lost frame": ("K0 P1 P2x P3! K4 P5", [2, 3], [(1, 3, 4, 4, range(1, 4), False)]),
    "unaligned key frame": (CLOSED_GOPS.replace("K4", "K4~"), [2, 3], [(2, 8, 9, 9, range(2, 8), True)]),
    "unaligned end": (CLOSED_GOPS.replace("P5", "P5~"), [2, 3], [(2, 4, 5, 6, range(2, 4), False)]),
    "intra refresh": ("K0 P1 P2 P3 R4 P5", [2, 3], [(2, 6, 6, 6, range(2, 6), True)]),
    "damaged B frame": (B_FRAMES, [5], [(4, 7, 8, 8, range(4, 7), False)]),
    "B frame of first anchor": (B_FRAMES, [1], [(1, 7, 8, 8, range(1, 7), False)]),
}
CODEC_CASES = {
    "HEVC leading pictures": ("hevc", OPEN_GOP, range(4, 9), [(4, 7, 10, 10, range(4, 9), False)]),
    "HEVC damaged leading picture": ("hevc", OPEN_GOP, [7], [(7, 7, 10, 10, range(7, 9), False)]),
    "MPEG-2 without GOP header": ("mpeg2video", OPEN_GOP, range(4, 9), [(4, 7, 10, 10, range(4, 9), False)]),
    "MPEG-2 open GOP is renumbered": (
        "mpeg2video",
        OPEN_GOP.replace("I9", "K9"),
        range(4, 9),
        [(4, 7, 10, 16, range(4, 9), False)],
    ),
    "H.264 open GOP": ("h264", OPEN_GOP, range(4, 9), [(1, 7, 10, 14, range(1, 9), False)]),
    "H.264 recovery point": ("h264", RECOVERY_POINT, [2, 3], [(2, 4, 5, 7, range(2, 4), False)]),
    "H.264 earlier start fills DPB": ("h264", RECOVERY_POINT, [3], [(2, 4, 5, 7, range(2, 4), False)]),
    "H.264 rewrite ends at IDR": ("h264", "K0 P1 P2 P3 I4 P5 K6", [2, 3], [(2, 4, 5, 6, range(2, 4), False)]),
    "H.264 rewrite ends at next span": (
        "h264",
        RECOVERY_POINT,
        [2, 3, 6, 7],
        [(2, 4, 5, 6, range(2, 4), False), (6, 8, 8, 8, range(6, 8), False)],
    ),
    "H.264 IDR with leading pictures": (
        "h264",
        "K0 P1 P2 K5 B3 B4 P6 K7 P8",
        [2],
        [(2, 7, 8, 8, range(2, 7), True)],
    ),
}


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2video"])
@pytest.mark.parametrize(
    ("structure", "damaged_indices", "expected"), COMMON_CASES.values(), ids=COMMON_CASES
)
def test_closed_gops_give_same_spans_for_all_codecs(codec, structure, damaged_indices, expected):
    assert [describe_span(span) for span in select_spans(codec, structure, damaged_indices)] == expected


@pytest.mark.parametrize(
    ("codec", "structure", "damaged_indices", "expected"), CODEC_CASES.values(), ids=CODEC_CASES
)
def test_open_gop_spans_follow_codec_rules(codec, structure, damaged_indices, expected):
    assert [describe_span(span) for span in select_spans(codec, structure, damaged_indices)] == expected


TRIM_CASES = {
    "key frame first": ("K0 P1", (0, 0, 1, 1, range(0), False)),
    "hidden leading pictures": ("I0 B0- B0- P1", (0, 0, 3, 3, range(0), False)),
    "output leading pictures": ("I2 B0 B1 P3", None),
    "unaligned key frame": ("K0~ P1", None),
    "intra refresh": ("R0 P1", None),
}


@pytest.mark.parametrize(("structure", "expected"), TRIM_CASES.values(), ids=TRIM_CASES)
def test_trim_span_requires_key_frame_that_is_displayed_first(structure, expected):
    span = SpanSelector(make_segment("hevc", structure), []).select_trim_span()
    assert (span and describe_span(span)) == expected


LONG_GOPS = " ".join(f"K{start} {repeat_frames('P', start + 1, start + 10)}" for start in range(0, 40, 10))
# Columns: structure, damaged display indices, and for the last span decode_start_index,
# lookahead_end_index and reorder_depth.
DECODE_RANGE_CASES = {
    "nine frames of history": (LONG_GOPS, [29], (20, 35, 0)),
    "eight frames of history": (LONG_GOPS, [28], (10, 35, 0)),
    "damaged earlier key frame": (LONG_GOPS, [10, 28], (0, 35, 0)),
    "unaligned earlier key frame": (LONG_GOPS.replace("K20", "K20~"), [29], (10, 35, 0)),
    "earlier intra refresh": (LONG_GOPS.replace("K20", "R20"), [29], (10, 35, 0)),
    "span at end": (LONG_GOPS, [39], (30, 40, 0)),
    "B frames": (OPEN_GOP, [4], (0, 15, 1)),
    "B pyramid": ("K0 P4 B2 B1 B3 K5", [1], (0, 6, 2)),
}


@pytest.mark.parametrize(
    ("structure", "damaged_indices", "expected"), DECODE_RANGE_CASES.values(), ids=DECODE_RANGE_CASES
)
def test_decode_range_includes_history_and_lookahead(structure, damaged_indices, expected):
    span = select_spans("hevc", structure, damaged_indices)[-1]
    assert (span.decode_start_index, span.lookahead_end_index, span.reorder_depth) == expected


def test_resume_frames_exclude_leading_pictures():
    (span,) = select_spans("h264", OPEN_GOP, range(4, 9))
    assert [info.display_index for info in span.resume_frames] == [9, 12, 10, 11, 15]
