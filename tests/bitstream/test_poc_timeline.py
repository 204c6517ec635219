"""POC unwrapping, POC step estimation, conversion between POC and PTS, and the description of gaps."""

import pytest

from streamconceal.bitstream.frame_loss.poc_timeline import PocTimeline, PreviousPoc
from streamconceal.bitstream.frame_loss.step_estimator import StepEstimator
from streamconceal.bitstream.geometry import Geometry
from streamconceal.bitstream.model import CodedFrame, CodedPicture, PictureHeader, ReferenceState

FRAME_PERIOD = 3600
MAX_POC_LSB = 256
TWO_B_FRAMES = "I0 P3 B1 B2 P6 B4 B5 P9 B7 B8"


def make_header(poc_lsb, slice_type="P", max_poc_lsb=MAX_POC_LSB, **fields):
    return PictureHeader(
        geometry=Geometry(16, 16),
        slice_type=slice_type,
        picture_key=object(),
        is_reference=slice_type != "B",
        poc_lsb=poc_lsb,
        max_poc_lsb=max_poc_lsb,
        **fields,
    )


def make_frames(stream, *, has_timestamps=True):
    """Return the received frames of `stream`, which lists slice types and POCs in decoding order.

    The prefix `-` marks a lost frame, and the slice type `K` an I frame that resets the POC. The POC step is
    1, and the PTS of POC 0 is one frame period after the first DTS.
    """
    frames, follows_gap = [], False
    for index, token in enumerate(stream.split()):
        if token.startswith("-"):
            follows_gap = True
            continue
        poc, resets_poc = int(token[1:]), token[0] == "K"
        header = make_header(poc % MAX_POC_LSB, "I" if resets_poc else token[0], resets_poc=resets_poc)
        timestamps = ((poc + 1) * FRAME_PERIOD, index * FRAME_PERIOD) if has_timestamps else None
        picture = CodedPicture(header, [], timestamps=timestamps, follows_gap=follows_gap)
        frames.append(CodedFrame([picture], ReferenceState(index + 1, poc), *(timestamps or ())))
        follows_gap = False
    return frames


def make_placeholder(poc, *, is_output):
    picture = CodedPicture(make_header(poc), [], is_placeholder=True)
    return CodedFrame([picture], ReferenceState(0, poc), is_output=is_output)


def make_timeline(frames, default_poc_step=1, dts_steps=(FRAME_PERIOD,) * 4):
    step_estimator = StepEstimator()
    for step in dts_steps:
        step_estimator.add_step(step)
    timeline = PocTimeline(default_poc_step, step_estimator)
    for frame in frames:
        timeline.record_frame(frame)
    return timeline


def make_p_frames(pocs):
    return make_frames(" ".join(f"P{poc}" for poc in pocs))


def describe_first_gap(stream, *, has_timestamps=True):
    """Record the frames of `stream` up to its first gap, and return the ReferenceGap for that gap."""
    frames = make_frames(stream, has_timestamps=has_timestamps)
    index = next(index for index, frame in enumerate(frames) if frame.pictures[0].follows_gap)
    previous_frame, frame = frames[index - 1], frames[index]
    lost_frame_count = frame.reference_state.decode_index - previous_frame.reference_state.decode_index - 1
    return make_timeline(frames[:index]).describe_gap(
        frame,
        frame.reference_state.extended_poc,
        frames[index + 1 :],
        lost_frame_count if has_timestamps else None,
        previous_frame.dts,
    )


@pytest.mark.parametrize(
    ("previous_lsb", "poc_lsb", "can_reorder", "expected_poc"),
    [
        pytest.param(4, 4, True, 100, id="equal"),
        pytest.param(4, 6, True, 102, id="forward"),
        pytest.param(4, 2, True, 98, id="backward"),
        pytest.param(14, 2, True, 104, id="forward across wraparound"),
        pytest.param(2, 14, True, 96, id="backward across wraparound"),
        pytest.param(0, 8, True, 108, id="half the range is forward"),
        pytest.param(8, 0, True, 108, id="minus half the range is forward"),
        pytest.param(0, 9, True, 93, id="more than half the range is backward"),
        pytest.param(4, 2, False, 114, id="always forward without reordering"),
        pytest.param(4, 4, False, 100, id="equal without reordering"),
    ],
)
def test_poc_lsb_is_unwrapped_against_previous_poc(previous_lsb, poc_lsb, can_reorder, expected_poc):
    header = make_header(poc_lsb, max_poc_lsb=16, can_reorder=can_reorder)
    assert PreviousPoc(previous_lsb, 100).unwrap_poc(header) == expected_poc


@pytest.mark.parametrize(
    ("is_poc_base", "resets_poc", "expected"),
    [(True, False, (6, 102)), (False, True, (6, 102)), (False, False, (4, 100))],
)
def test_previous_poc_advances_only_at_base_or_reset(is_poc_base, resets_poc, expected):
    header = make_header(6, is_poc_base=is_poc_base, resets_poc=resets_poc)
    assert PreviousPoc(4, 100).advance(header, 102) == expected


@pytest.mark.parametrize(
    ("default_poc_step", "pocs", "expected_step", "expected_max_poc"),
    [
        pytest.param(2, [], 2, -2, id="no frames"),
        pytest.param(2, [0, 6, 2, 4], 2, 6, id="reordered frames"),
        pytest.param(2, [0, 1, 2], 1, 2, id="smaller step applies immediately"),
        pytest.param(2, range(0, 64, 4), 2, 60, id="larger step is ignored with 15 samples"),
        pytest.param(2, range(0, 68, 4), 4, 64, id="larger step applies with 16 samples"),
        pytest.param(2, [*range(0, 20, 2), *range(24, 80, 6)], 2, 78, id="losses do not increase the step"),
        pytest.param(2, [*range(0, 40, 2), 39], 2, 39, id="one small step is an outlier"),
    ],
)
def test_step_and_max_poc_follow_recorded_frames(default_poc_step, pocs, expected_step, expected_max_poc):
    timeline = make_timeline(make_p_frames(pocs), default_poc_step)
    assert (timeline.poc_step, timeline.max_poc) == (expected_step, expected_max_poc)


@pytest.mark.parametrize(("is_output", "expected_max_poc"), [(True, 5), (False, 1)])
def test_only_output_placeholder_raises_max_poc(is_output, expected_max_poc):
    timeline = make_timeline([*make_frames("I0 P1"), make_placeholder(5, is_output=is_output)])
    assert timeline.max_poc == expected_max_poc
    assert timeline.previous_poc == (5, 5)


@pytest.mark.parametrize(
    ("poc", "expected"),
    [
        pytest.param(104, True, id="after all frames"),
        pytest.param(101, True, id="unused"),
        pytest.param(100, False, id="used by a received frame"),
        pytest.param(103, True, id="used by a placeholder"),
        pytest.param(72, True, id="31 frames before max_poc"),
        pytest.param(71, False, id="32 frames before max_poc"),
    ],
)
def test_poc_is_plausible_if_unused_and_within_reorder_range(poc, expected):
    timeline = make_timeline([*make_frames("I99 P100"), make_placeholder(103, is_output=True)])
    assert timeline.is_plausible_poc(poc) is expected


@pytest.mark.parametrize(
    ("has_timestamps", "dts_steps", "poc", "expected_pts"),
    [
        pytest.param(True, [3600], 5, 21600, id="later frame"),
        pytest.param(True, [3600], 0, 3600, id="earlier frame"),
        pytest.param(True, [1000, 5000], 4, 16800, id="variable rate uses the mean period"),
        pytest.param(True, [], 5, None, id="no frame period"),
        pytest.param(False, [3600], 5, None, id="no timestamps"),
    ],
)
def test_pts_is_extrapolated_from_last_timestamp(has_timestamps, dts_steps, poc, expected_pts):
    timeline = make_timeline(make_frames("I0 P1 P2", has_timestamps=has_timestamps), dts_steps=dts_steps)
    assert timeline.estimate_pts(poc) == expected_pts


@pytest.mark.parametrize(
    ("dts_steps", "outlier_count", "pts", "expected_poc"),
    [
        pytest.param([3600], 0, 36000, 9, id="exact"),
        pytest.param([3600], 0, 37700, 9, id="rounded down"),
        pytest.param([3600], 0, 37900, 10, id="rounded up"),
        pytest.param([3600], 1, 36000, 9, id="one inconsistent PTS"),
        pytest.param([3600], 2, 36000, None, id="two inconsistent PTS values"),
        pytest.param([1000, 5000], 0, 36000, None, id="variable rate"),
        pytest.param([3600], 0, None, None, id="no PTS"),
    ],
)
def test_poc_is_estimated_only_from_consistent_timestamps(dts_steps, outlier_count, pts, expected_poc):
    frames = make_p_frames(range(6))
    for frame in frames[:outlier_count]:
        frame.pts -= 10 * FRAME_PERIOD
    assert make_timeline(frames, dts_steps=dts_steps).estimate_poc(pts) == expected_poc


def test_conversions_scale_with_poc_step():
    frames = make_p_frames([0, 2, 4])
    for index, frame in enumerate(frames):
        frame.pts = index * FRAME_PERIOD
    timeline = make_timeline(frames, default_poc_step=2)
    assert timeline.estimate_pts(10) == 5 * FRAME_PERIOD
    assert timeline.estimate_poc(5 * FRAME_PERIOD) == 10


@pytest.mark.parametrize(
    ("tail", "expected_pocs", "expected_contiguous_count", "expected_is_complete"),
    [
        pytest.param("-P12 B10 B11 P15 B13", [10, 11, 15], 3, True, id="stops at next anchor"),
        pytest.param("-P12 B10 B11", [10, 11], 2, False, id="stops at end of stream"),
        pytest.param("-P12 B10 B11 K15", [10, 11], 2, True, id="stops before POC reset"),
        pytest.param("-P12 B10 -B11 K15", [10], 1, False, id="gap before POC reset"),
        pytest.param("-P12 B10 -B11 P15", [10, 15], 1, False, id="second gap before anchor"),
        pytest.param("-P12 -B10 -B11 P15 -B13 B14 P18", [15, 14, 18], 3, True, id="second gap in mini-GOP"),
    ],
)
def test_gap_lookahead_ends_at_next_anchor(
    tail, expected_pocs, expected_contiguous_count, expected_is_complete
):
    lookahead = describe_first_gap(f"{TWO_B_FRAMES} {tail}").lookahead
    assert [poc for poc, _ in lookahead.frames] == expected_pocs
    assert lookahead.contiguous_count == expected_contiguous_count
    assert lookahead.is_complete is expected_is_complete


def test_gap_lookahead_stops_at_second_gap_without_timestamps():
    gap = describe_first_gap(f"{TWO_B_FRAMES} -P12 B10 -B11 P15", has_timestamps=False)
    assert [poc for poc, _ in gap.lookahead.frames] == [10]


def test_gap_has_no_lookahead_with_low_delay_b_frames():
    gap = describe_first_gap("I0 B1 B2 -B3 B4 B5 P6")
    assert not gap.has_reordering
    assert [poc for poc, _ in gap.lookahead.frames] == [4]


@pytest.mark.parametrize(
    ("has_timestamps", "expected_min_poc", "expected_max_poc_from_dts"), [(True, 9, 12), (False, 6, None)]
)
def test_gap_bounds_use_dts_if_present(has_timestamps, expected_min_poc, expected_max_poc_from_dts):
    gap = describe_first_gap(f"{TWO_B_FRAMES} -P12 -B10 -B11 P15 B13 B14 P18", has_timestamps=has_timestamps)
    assert (gap.min_poc, gap.max_poc_from_dts) == (expected_min_poc, expected_max_poc_from_dts)
    assert (gap.max_poc, gap.next_poc, gap.anchor_distance) == (9, 15, 3)
    assert gap.used_pocs == {*range(10), 13, 14, 15, 18}
    assert gap.reference_pocs == {0, 3, 6, 9, 15, 18}


@pytest.mark.parametrize("has_timestamps", [True, False])
@pytest.mark.parametrize(
    ("stream", "expected_poc"),
    [
        pytest.param("I0 P1 P2 -P3 P4 P5", 3, id="P frame"),
        pytest.param("I0 P1 P2 -P3 -P4 P5 P6", 4, id="two P frames"),
        pytest.param(f"{TWO_B_FRAMES} -P12 B10 B11 P15", 12, id="anchor"),
        pytest.param(f"{TWO_B_FRAMES} -P12 -B10 B11 P15", 12, id="anchor and first B frame"),
        pytest.param(f"{TWO_B_FRAMES} -P12 B10 -B11 P15", 12, id="anchor and last B frame"),
        pytest.param(f"{TWO_B_FRAMES} -P12 -B10 -B11 P15 B13 B14 P18", 12, id="mini-GOP"),
        pytest.param(f"{TWO_B_FRAMES} P12 -B10 B11 P15", None, id="first B frame"),
        pytest.param(f"{TWO_B_FRAMES} P12 B10 -B11 P15 B13 B14 P18", None, id="last B frame"),
    ],
)
def test_gap_locates_last_lost_anchor(stream, has_timestamps, expected_poc):
    assert describe_first_gap(stream, has_timestamps=has_timestamps).find_lost_anchor() == expected_poc


@pytest.mark.parametrize(
    ("reference_count", "expected"),
    [
        pytest.param(0, [], id="none"),
        pytest.param(1, [(12, True)], id="anchor"),
        pytest.param(2, [(12, True), (10, True)], id="anchor and middle of the B pyramid"),
        pytest.param(
            5, [(8, False), (12, True), (10, True), (9, True), (11, True)], id="more than available POCs"
        ),
    ],
)
def test_gap_selects_references_in_decoding_order(reference_count, expected):
    gap = describe_first_gap("I0 P4 B2 B1 B3 P8 B6 B5 B7 -P12 -B10 -B9 -B11 P16 B14 B13 B15 P20")
    assert gap.select_references(reference_count) == expected
