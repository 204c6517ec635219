"""Unit tests for the output order of ReorderBuffer and for the frames that it synthesizes."""

from typing import NamedTuple

import av
import numpy as np
import pytest

from streamconceal.bitstream.geometry import Geometry
from streamconceal.bitstream.model import PictureHeader
from streamconceal.concealment.job import ConcealmentResult
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.loss_map import LossMap
from streamconceal.decode.reorder_buffer import ReorderBuffer
from streamconceal.libav.frame_buffers import FrameBuffer
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TICKS_PER_SECOND

GEOMETRY = Geometry(16, 16)
POC_STEP = 2
FRAME_PERIOD = 3600
GAP_OFFSET = 999
CONCEALED_VALUE = 200


class Add(NamedTuple):
    """Add the frame at `display_index`. Its POC is `display_index * POC_STEP`."""

    display_index: int
    pts_index: int | None = None
    """The PTS in frame periods. The default is `display_index`."""
    has_pts: bool = True
    is_reference: bool = True
    can_reorder: bool = True
    is_recovery_point: bool = False
    is_output: bool = True
    is_completely_lost: bool = False


class Release(NamedTuple):
    """Simulate the decoder's output of the frame last added at `display_index`."""

    display_index: int


class ReleaseUpTo(NamedTuple):
    display_index: int


class ReportLoss(NamedTuple):
    frame_count: int | None


class Drain(NamedTuple):
    is_end_of_stream: bool = False


def make_frame(step, decode_index):
    header = PictureHeader(
        geometry=GEOMETRY,
        slice_type="P",
        picture_key=decode_index,
        is_reference=step.is_reference,
        poc_lsb=0,
        max_poc_lsb=256,
        can_reorder=step.can_reorder,
        recovery_frame_count=0 if step.is_recovery_point else None,
    )
    pts_index = step.display_index if step.pts_index is None else step.pts_index
    return DecodedFrame(
        decode_index,
        step.display_index * POC_STEP,
        POC_STEP,
        header,
        FrameBuffer((np.full((16, 16), decode_index % 256, np.uint8),), "gray"),
        pts=pts_index * FRAME_PERIOD if step.has_pts else None,
        offset=decode_index * 1000,
        is_output=step.is_output,
        loss_map=LossMap(GEOMETRY, is_completely_lost=True) if step.is_completely_lost else None,
    )


def make_av_frame(decode_index):
    av_frame = av.VideoFrame(16, 16, "gray")
    av_frame.pts = decode_index
    return av_frame


def run_steps(steps, concealer=None):
    """Apply `steps` to a new ReorderBuffer and return the frames that it outputs."""
    buffer, decode_indices, output_frames = ReorderBuffer(concealer), {}, []
    frame_count = 0
    for step in steps:
        match step:
            case Add():
                frame_count += 1
                decode_indices[step.display_index] = frame_count
                buffer.add(make_frame(step, frame_count))
            case Release(display_index):
                output_frames += buffer.release([make_av_frame(decode_indices.get(display_index))])
            case ReleaseUpTo(display_index):
                output_frames += buffer.release_up_to(display_index * POC_STEP)
            case ReportLoss(missing_count):
                buffer.report_missing_frames(missing_count, GAP_OFFSET)
            case Drain(is_end_of_stream):
                output_frames += buffer.release([], is_draining=True, is_end_of_stream=is_end_of_stream)
    return output_frames


def format_output(frames):
    """Return the display indices of `frames`, with `*` after those that were synthesized."""
    return " ".join(
        f"{frame.extended_poc / POC_STEP:g}{'' if frame.decode_index else '*'}" for frame in frames
    )


def format_range(start, stop, suffix=""):
    return " ".join(f"{index}{suffix}" for index in range(start, stop))


def make_steps(*display_indices, **options):
    """Return the steps that add each frame and release it immediately."""
    return [step for index in display_indices for step in (Add(index, **options), Release(index))]


def parametrize_cases(argument_names, cases):
    return pytest.mark.parametrize(argument_names, cases.values(), ids=list(cases))


ORDER_CASES = {
    "empty_buffer": ([Drain()], ""),
    "frames_are_pending_until_released": ([Add(0), Add(1)], ""),
    "decoder_order_is_followed": (
        [Add(0), Add(3), Add(1), Add(2), Release(0), Release(1), Release(2), Release(3)],
        "0 1 2 3",
    ),
    "later_frames_stay_pending": ([Add(0), Add(2), Add(1), Release(1)], "0 1"),
    "frames_dropped_by_decoder_are_output": ([Add(2), Add(0), Add(1), Release(2)], "0 1 2"),
    "unknown_av_frame_is_ignored": ([Add(0), Release(7)], ""),
    "repeated_av_frame_is_ignored": ([Add(0), Release(0), Release(0)], "0"),
    "drain_sorts_by_poc": ([Add(3), Add(1), Add(0), Add(2), Drain()], "0 1 2 3"),
    "non_output_frame_is_dropped": ([Add(0), Add(1, is_output=False), Add(2), Drain()], "0 2"),
    "non_output_frame_releases_no_others": ([Add(0), Add(5, is_output=False), Release(5)], ""),
    "20_pending_frames_are_retained": ([*map(Add, range(20)), Release(99)], ""),
    "overflow_releases_lowest_pocs": ([*map(Add, reversed(range(22))), Release(99)], "0 1"),
    "release_up_to_is_inclusive": ([Add(0), Add(3), Add(2), Add(1), ReleaseUpTo(2)], "0 1 2"),
    "release_up_to_below_all_frames": ([Add(4), ReleaseUpTo(3)], ""),
    "late_frame_without_loss_is_output": (make_steps(0, 2, 1), "0 2 1"),
    "late_frame_after_loss_is_dropped": ([ReportLoss(1), *make_steps(0, 2, 1, 3)], "0 1* 2 3"),
    "repeated_poc_after_loss_is_dropped": ([ReportLoss(0), *make_steps(0, 1, 1, 2)], "0 1 2"),
    "placeholder_with_duplicate_poc_moves_to_gap": (
        [Add(0), Add(2, is_completely_lost=True), Add(2), Add(3), Drain()],
        "0 1* 2 3",
    ),
    "placeholder_is_not_replaced_by_non_output_frame": (
        [Add(0), Add(1, is_completely_lost=True), Add(1, is_output=False), Drain()],
        "0 1",
    ),
}


@parametrize_cases(("steps", "expected"), ORDER_CASES)
def test_frames_are_output_in_display_order(steps, expected):
    assert format_output(run_steps(steps)) == expected


OUTAGE_FRAME_COUNT = MAX_OUTAGE_SECONDS * TICKS_PER_SECOND // FRAME_PERIOD
REPORTED_LOSS_CASES = {
    "one_frame": ([ReportLoss(1), *make_steps(0, 2)], "0 1* 2"),
    "unknown_count": ([ReportLoss(None), *make_steps(0, 4)], "0 1* 2* 3* 4"),
    "gap_larger_than_count": ([ReportLoss(1), *make_steps(0, 3)], "0 1* 2* 3"),
    "gap_smaller_than_count": ([ReportLoss(5), *make_steps(0, 2, 3)], "0 1* 2 3"),
    "no_gap": ([ReportLoss(2), *make_steps(0, 1, 2)], "0 1 2"),
    "two_gaps": ([ReportLoss(2), *make_steps(0, 2, 4)], "0 1* 2 3* 4"),
    "nothing_precedes_first_frame": ([ReportLoss(3), *make_steps(3, 4)], "3 4"),
    "no_timestamps": ([ReportLoss(1), *make_steps(0, 1, 3, has_pts=False)], "0 1 2* 3"),
    "last_frame_of_loss_window": (
        [ReportLoss(1), *make_steps(*range(23), 24)],
        f"{format_range(0, 23)} 23* 24",
    ),
    "after_loss_window": ([ReportLoss(1), *make_steps(*range(24), 25)], f"{format_range(0, 24)} 25"),
    "second_report_extends_loss_window": (
        [ReportLoss(0), *make_steps(*range(20)), ReportLoss(0), *make_steps(*range(20, 30), 31)],
        f"{format_range(0, 30)} 30* 31",
    ),
    "drain_fills_entire_gap": ([ReportLoss(1), Add(0), Add(4), Drain()], "0 1* 2* 3* 4"),
    "end_of_stream_fills_reported_count": (
        [ReportLoss(1), Add(0), Add(4), Drain(is_end_of_stream=True)],
        "0 2* 4",
    ),
    "end_of_stream_with_unknown_count": (
        [ReportLoss(None), Add(0), Add(4), Drain(is_end_of_stream=True)],
        "0 4",
    ),
    "end_of_stream_sums_reports": (
        [ReportLoss(1), ReportLoss(1), Add(0), Add(2), Add(4), Add(6), Drain(is_end_of_stream=True)],
        "0 1* 2 3* 4 6",
    ),
    "steady_poc_overrides_pts": (
        [*make_steps(0, 1, 2), ReportLoss(1), *make_steps(4, pts_index=9)],
        "0 1 2 3* 4",
    ),
    "pts_overrides_irregular_poc": (
        [
            *(step for index, poc in enumerate((0, 1, 4, 10)) for step in make_steps(poc, pts_index=index)),
            ReportLoss(1),
            *make_steps(16, pts_index=5),
        ],
        "0 1 4 10 13* 16",
    ),
    "pts_overrides_poc_derived_from_decode_order": (
        [
            *make_steps(0, 1, 2, is_reference=False, can_reorder=False),
            ReportLoss(1),
            *make_steps(3, pts_index=4, can_reorder=False),
        ],
        "0 1 2 2.5* 3",
    ),
    "poc_is_used_if_all_frames_are_references": (
        [
            *make_steps(0, 1, 2, can_reorder=False),
            ReportLoss(1),
            *make_steps(3, pts_index=4, can_reorder=False),
        ],
        "0 1 2 3",
    ),
    "maximum_outage": (
        [*make_steps(0, 1), ReportLoss(1), *make_steps(3, pts_index=1 + OUTAGE_FRAME_COUNT)],
        "0 1 2* 3",
    ),
    "above_maximum_outage": (
        [*make_steps(0, 1), ReportLoss(1), *make_steps(3, pts_index=2 + OUTAGE_FRAME_COUNT)],
        "0 1 3",
    ),
}


@parametrize_cases(("steps", "expected"), REPORTED_LOSS_CASES)
def test_gaps_near_reported_loss_are_filled(steps, expected):
    assert format_output(run_steps(steps)) == expected


def test_fill_count_is_limited_to_maximum_outage_at_120_fps():
    frames = run_steps([ReportLoss(None), *make_steps(0, 10**6, has_pts=False)])
    assert len(frames) == 2 + MAX_OUTAGE_SECONDS * 120


# Nine frames give the eight equal POC steps that the detection requires.
PREFIX = make_steps(*range(9), is_reference=False)
UNREPORTED_LOSS_CASES = {
    "one_frame": ([*PREFIX, *make_steps(10)], "9* 10"),
    "three_frames": ([*PREFIX, *make_steps(12)], "9* 10* 11* 12"),
    "four_frames": ([*PREFIX, *make_steps(13)], "13"),
    "consecutive_gaps": ([*PREFIX, *make_steps(10, 12, has_pts=False)], "9* 10 11* 12"),
    "no_timestamps": ([*PREFIX, *make_steps(10, has_pts=False)], "9* 10"),
    "pts_shows_no_gap": ([*PREFIX, *make_steps(10, pts_index=9)], "10"),
    "pts_shows_larger_gap": ([*PREFIX, *make_steps(10, pts_index=12)], "10"),
    "pts_gap_without_poc_gap": ([*PREFIX, *make_steps(9, pts_index=12)], "9"),
    "gap_before_recovery_point": ([*PREFIX, *make_steps(10, is_recovery_point=True)], "10"),
    "gap_between_leading_frame_and_recovery_point": (
        [*PREFIX, Add(11, is_recovery_point=True), Add(9), Drain()],
        "9 10* 11",
    ),
    "end_of_stream": ([*PREFIX, Add(10), Drain(is_end_of_stream=True)], "10"),
    "only_reference_frames": (make_steps(*range(9), 10), "10"),
    "seven_poc_steps": (make_steps(*range(1, 9), 10, is_reference=False), "10"),
    "unequal_poc_steps": (make_steps(-3, *range(9), 10, is_reference=False), "10"),
}


@parametrize_cases(("steps", "expected"), UNREPORTED_LOSS_CASES)
def test_unreported_gap_is_filled_only_if_poc_indicates_loss(steps, expected):
    frames = [frame for frame in run_steps(steps) if frame.extended_poc > 8 * POC_STEP]
    assert format_output(frames) == expected


METADATA_CASES = {
    "reported_loss": ([ReportLoss(2), *make_steps(0, 3)], [(3600, GAP_OFFSET), (7200, GAP_OFFSET)]),
    "no_timestamps": ([ReportLoss(1), *make_steps(0, 2, has_pts=False)], [(None, GAP_OFFSET)]),
    "unreported_loss_has_offset_of_next_frame": ([*PREFIX, *make_steps(10)], [(9 * 3600, 10_000)]),
    "replaced_placeholder_has_its_offset": (
        [Add(0), Add(2, is_completely_lost=True), Add(2), Drain()],
        [(3600, 2000)],
    ),
}


@parametrize_cases(("steps", "expected"), METADATA_CASES)
def test_synthesized_frame_has_interpolated_pts_and_gap_offset(steps, expected):
    frames = [frame for frame in run_steps(steps) if not frame.decode_index]
    assert [(frame.pts, frame.offset) for frame in frames] == expected
    assert all(frame.is_completely_lost for frame in frames)


def conceal_with_constant(job):
    assert job.lost.all()
    return ConcealmentResult([np.full_like(plane, CONCEALED_VALUE) for plane in job.planes], "stub")


@pytest.mark.parametrize(
    ("concealer", "missing_count", "expected_method", "expected_value"),
    [
        (conceal_with_constant, 1, "stub", CONCEALED_VALUE),
        (conceal_with_constant, 16, "stub", CONCEALED_VALUE),
        (conceal_with_constant, 17, "held", 1),
        (None, 1, "held", 1),
    ],
)
def test_gap_of_up_to_16_frames_is_concealed(concealer, missing_count, expected_method, expected_value):
    steps = [ReportLoss(missing_count), *make_steps(0, missing_count + 1)]
    first_frame, *synthesized_frames, last_frame = run_steps(steps, concealer)
    assert [frame.method for frame in synthesized_frames] == [expected_method] * missing_count
    assert all((frame.buffer.planes[0] == expected_value).all() for frame in synthesized_frames)
    assert (first_frame.buffer.planes[0] == 1).all()
    assert (last_frame.buffer.planes[0] == 2).all()


@pytest.mark.parametrize(
    ("pending_count", "decode_index", "later_display_index", "expected"),
    [
        (3, 1, 1, True),
        (3, 2, 1, False),
        (3, 3, 1, False),
        (3, 99, 1, False),
        (20, 1, 1, True),
        (21, 1, 1, False),
    ],
)
def test_is_output_before_requires_pending_frame_with_lower_poc(
    pending_count, decode_index, later_display_index, expected
):
    buffer = ReorderBuffer(None)
    for index in range(pending_count):
        buffer.add(make_frame(Add(index), index + 1))
    later_frame = make_frame(Add(later_display_index), 100)
    assert buffer.is_output_before(make_av_frame(decode_index), later_frame) == expected


@pytest.mark.parametrize(
    ("frame_count", "output_count", "expected_indices"),
    [(3, 0, range(3)), (3, 2, range(3)), (16, 14, range(16)), (20, 18, range(4, 20))],
)
def test_neighbors_are_last_14_output_frames_and_pending_frames(frame_count, output_count, expected_indices):
    buffer = ReorderBuffer(None)
    for index in range(frame_count):
        buffer.add(make_frame(Add(index), index + 1))
    list(buffer.release_up_to((output_count - 1) * POC_STEP))
    assert [frame.extended_poc // POC_STEP for frame in buffer.neighbor_frames] == list(expected_indices)


def test_released_frame_references_av_frame():
    buffer, av_frame = ReorderBuffer(None), make_av_frame(1)
    buffer.add(make_frame(Add(0), 1))
    (frame,) = buffer.release([av_frame])
    assert frame.av_frame is av_frame
