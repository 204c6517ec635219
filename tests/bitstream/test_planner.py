"""The decode planner on synthetic frame sequences of all three codecs.

A stream is a list of tokens in decoding order. A token is a frame type and a display index. `K` is an IDR
picture (in MPEG-2, the I picture after a GOP header), `I` is a recovery point, and `B` is not a reference.
The prefix `-` marks a frame lost in a gap that the transport detected, and `~` one lost without detection.

A plan is written the same way, with the extended POC in frames. `*` is a placeholder, parentheses mark a
frame that is not output, and the prefix `!` marks a decoder reset after the first frame.
"""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest

from streamconceal.bitstream.assembler import PictureAssembler
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.fragment import Fragment
from streamconceal.bitstream.frame_loss.planner import DecodePlanner
from streamconceal.bitstream.hevc.slices import CRA, IDR, TRAIL_R
from streamconceal.bitstream.model import CodedFrame, CodedPicture, Slice
from streamconceal.bitstream.nal_splitter import split_nal_units
from tests.support.streams import encode_stream

FRAME_PERIOD = 3600
MAX_FRAME_NUM = 16
TRAIL_N = 0
PROFILES = {"h264": "h264", "hevc": "hevc", "mpeg2video": "mpeg2"}
TWO_B_FRAMES = "K0 P3 B1 B2 P6 B4 B5 P9 B7 B8"
TWO_B_PLAN = TWO_B_FRAMES.replace("K", "I")

all_codecs = pytest.mark.parametrize("codec", PROFILES)


@cache
def parse_template_header(codec):
    """Return the first header of an encoded stream, which supplies valid parameter sets."""
    fragment = Fragment(0, codec, encode_stream(PROFILES[codec], 2, (96, 96), raw=True), 0)
    return next(PictureAssembler(SYNTAXES[codec]()).iter_pictures(split_nal_units([fragment]))).header


def make_header(codec, frame_type, poc, anchor_pocs):
    """Return a header. `poc` and `anchor_pocs` count frames from the last `K` frame."""
    template, is_idr = parse_template_header(codec), frame_type == "K"
    slice_type = "I" if is_idr else frame_type
    list_count = "IPB".index(slice_type)
    header = replace(
        template,
        slice_type=slice_type,
        is_reference=slice_type != "B",
        poc_lsb=poc * SYNTAXES[codec]().default_poc_step % 256,
        max_poc_lsb=256,
        is_poc_base=slice_type != "B",
        resets_poc=is_idr,
        recovery_frame_count=0 if slice_type == "I" else None,
        is_decodable_leading=False,
    )
    if codec == "h264":
        return replace(
            header,
            sps=replace(
                template.sps, log2_max_frame_num=4, log2_max_pic_order_cnt_lsb=8, max_num_ref_frames=2
            ),
            frame_num=len(anchor_pocs) % MAX_FRAME_NUM,
            is_idr=is_idr,
            num_ref_idx_active=(1,) * list_count,
            ref_pic_list_modifications=((),) * list_count,
        )
    if codec == "hevc":
        retained_pocs = anchor_pocs[-max(list_count, 1) :]
        return replace(
            header,
            nal_unit_type={"K": IDR[0], "I": CRA, "P": TRAIL_R, "B": TRAIL_N}[frame_type],
            short_term_rps=tuple((anchor_poc - poc, list_count > 0) for anchor_poc in retained_pocs),
        )
    return header


def make_frames(codec, stream, *, has_timestamps=True):
    pictures, anchor_pocs, idr_index, follows_gap = [], [], 0, False
    for index, token in enumerate(stream.split()):
        frame_type, display_index = token.lstrip("-~")[0], int(token.lstrip("-~")[1:])
        if frame_type == "K":
            anchor_pocs, idr_index = [], display_index
        header = make_header(codec, frame_type, display_index - idr_index, anchor_pocs)
        if frame_type != "B":
            anchor_pocs.append(display_index - idr_index)
        if token[0] in "-~":
            follows_gap |= token[0] == "-"
            continue
        timestamps = ((display_index + 1) * FRAME_PERIOD, index * FRAME_PERIOD) if has_timestamps else None
        slices = [Slice(header, b"", 0)]
        pictures.append(
            CodedPicture(header, slices, offset=index, timestamps=timestamps, follows_gap=follows_gap)
        )
        follows_gap = False
    for picture, next_picture in pairwise(pictures):
        picture.slices[0].is_truncated = next_picture.follows_gap
        if has_timestamps and not next_picture.follows_gap:
            picture.next_dts = next_picture.timestamps[1]
    return [CodedFrame([picture]) for picture in pictures]


def make_planner(codec, frames):
    return DecodePlanner(SYNTAXES[codec](), frames)


def plan_frames(codec, frames):
    return list(make_planner(codec, frames).iter_frames())


def plan_stream(codec, stream, *, has_timestamps=True):
    return plan_frames(codec, make_frames(codec, stream, has_timestamps=has_timestamps))


def format_plan(codec, frames):
    tokens = []
    for index, frame in enumerate(frames):
        frame_type = "*" if frame.pictures[0].is_placeholder else frame.header.slice_type
        token = f"{frame_type}{frame.reference_state.extended_poc // SYNTAXES[codec]().default_poc_step}"
        prefix = "!" if frame.resets_decoder and index else ""
        tokens.append(prefix + (token if frame.is_output else f"({token})"))
    return " ".join(tokens)


@all_codecs
@pytest.mark.parametrize("has_timestamps", [True, False])
@pytest.mark.parametrize(
    "stream",
    [
        pytest.param("K0 P1 P2 P3", id="P frames"),
        pytest.param(TWO_B_FRAMES, id="B frames"),
        pytest.param("K0 P3 B1 B2 K4 P7 B5 B6", id="POC reset"),
        pytest.param("K0 P3 B1 B2 I6 B4 B5 P7", id="open GOP"),
        pytest.param(" ".join(["K0", *(f"P{index}" for index in range(1, 300))]), id="POC wraparound"),
    ],
)
def test_intact_stream_is_planned_unchanged(codec, stream, has_timestamps):
    frames = plan_stream(codec, stream, has_timestamps=has_timestamps)
    assert format_plan(codec, frames) == stream.replace("K", "I")
    assert [frame.reference_state.decode_index for frame in frames] == list(range(1, len(frames) + 1))
    assert not any(frame.follows_loss or frame.has_suspected_gap for frame in frames)


@all_codecs
@pytest.mark.parametrize("has_timestamps", [True, False])
@pytest.mark.parametrize(
    ("tail", "expected_tail", "expected_loss_count"),
    [
        pytest.param("-P12 B10 B11 P15", "*12 B10 B11 P15", 0, id="anchor"),
        pytest.param("-P12 -B10 B11 P15", "*12 B11 P15", 1, id="anchor and B frame"),
        pytest.param("-P12 -B10 -B11 P15 B13 B14 P18", "*12 P15 B13 B14 P18", 2, id="mini-GOP"),
        pytest.param("~P12 B10 B11 P15", "*12 B10 B11 P15", 0, id="undetected loss of anchor"),
        pytest.param("P12 -B10 B11 P15", "P12 B11 P15", 1, id="B frame"),
        pytest.param("P12 -B10 -B11 P15 B13 B14 P18", "P12 P15 B13 B14 P18", 2, id="two B frames"),
    ],
)
def test_only_lost_references_get_placeholders(
    codec, has_timestamps, tail, expected_tail, expected_loss_count
):
    frames = plan_stream(codec, f"{TWO_B_FRAMES} {tail}", has_timestamps=has_timestamps)
    assert format_plan(codec, frames) == f"{TWO_B_PLAN} {expected_tail}"
    first_after_loss, *later_frames = (frame for frame in frames if frame.follows_loss)
    assert first_after_loss.preceding_loss_count == (expected_loss_count if has_timestamps else None)
    assert all(frame.preceding_loss_count == 0 for frame in later_frames)


@pytest.mark.parametrize(
    ("codec", "expected_tail"),
    [
        pytest.param("h264", "*5 *6 *7 P8 P9", id="H.264 fills the frame_num gap"),
        pytest.param("hevc", "*7 P8 P9", id="HEVC fills the RPS"),
        pytest.param("mpeg2video", "*7 P8 P9", id="MPEG-2 fills the last anchor"),
    ],
)
def test_placeholder_count_depends_on_codec(codec, expected_tail):
    frames = plan_stream(codec, "K0 P1 P2 P3 P4 -P5 -P6 -P7 P8 P9")
    assert format_plan(codec, frames) == f"I0 P1 P2 P3 P4 {expected_tail}"


@all_codecs
def test_lost_idr_picture_resets_decoder(codec):
    frames = plan_stream(codec, "K0 P1 P2 P3 P4 P5 P6 P7 -K8 P9 P10")
    assert format_plan(codec, frames) == "I0 P1 P2 P3 P4 P5 P6 P7 !*8 P9 P10"


@all_codecs
def test_placeholder_has_estimated_pts_and_offset_of_next_frame(codec):
    *_, placeholder, next_frame, _ = plan_stream(codec, "K0 P1 P2 P3 P4 -P5 P6 P7")
    assert placeholder.pts == 6 * FRAME_PERIOD
    assert placeholder.pictures[0].offset == next_frame.pictures[0].offset
    assert next_frame.references == [placeholder.reference_state]


@all_codecs
@pytest.mark.parametrize(
    ("stream", "expected_plan", "expected_has_skipped"),
    [
        pytest.param("K0 P1", "I0 P1", False, id="IDR picture"),
        pytest.param("-K0 P1 P2 K3 P4", "I0 P1", True, id="P frames before IDR picture"),
        pytest.param("-K0 I3 B1 B2 P4", "I2 (B0) (B1) P3", False, id="leading frames of open GOP"),
        pytest.param("-K0 P1 P2", "", True, id="no key frame"),
    ],
)
def test_output_starts_at_first_key_frame(codec, stream, expected_plan, expected_has_skipped):
    planner = make_planner(codec, make_frames(codec, stream))
    assert format_plan(codec, planner.iter_frames()) == expected_plan
    assert bool(planner.skipped_frame_count) is expected_has_skipped


@pytest.mark.parametrize(
    ("codec", "is_decodable_leading", "expected_plan"),
    [
        ("h264", False, "I2 B0 B1 P3"),
        ("hevc", False, "I2 (B0) (B1) P3"),
        ("hevc", True, "I2 B0 B1 P3"),
        ("mpeg2video", False, "I2 (B0) (B1) P3"),
        ("mpeg2video", True, "I2 B0 B1 P3"),
    ],
)
def test_leading_frames_of_first_reset_are_output_if_decodable(codec, is_decodable_leading, expected_plan):
    frames = make_frames(codec, "K2 B0 B1 P3")
    for frame in frames:
        frame.header.is_decodable_leading = is_decodable_leading
    assert format_plan(codec, plan_frames(codec, frames)) == expected_plan


@all_codecs
def test_references_are_the_adjacent_anchors(codec):
    frames = plan_stream(codec, "K0 P3 B1 B2 P6 B4")
    indices = [sorted(state.decode_index for state in frame.references) for frame in frames]
    assert indices == [[], [1], [1, 2], [1, 2], [2], [2, 5]]


@pytest.mark.parametrize(
    ("stream", "recovery_frame_count", "expected_indices"),
    [
        pytest.param("K0 P1 I2 P3 P4", 0, [1, 1, 3, 3, 3], id="immediate"),
        pytest.param("K0 P1 I2 P3 P4", 2, [1, 1, 1, 1, 3], id="gradual"),
        pytest.param("K0 P1 I4 B2 B3 P5", 0, [1, 1, 3, 1, 1, 3], id="leading frames are not refreshed"),
    ],
)
def test_recovery_point_applies_in_display_order(stream, recovery_frame_count, expected_indices):
    frames = make_frames("h264", stream)
    frames[2].header.recovery_frame_count = recovery_frame_count
    assert [frame.refresh_decode_index for frame in plan_frames("h264", frames)] == expected_indices


@all_codecs
@pytest.mark.parametrize(
    ("shifted_frames", "expected_shift"),
    [
        pytest.param(slice(10, 11), 0, id="bit error is corrected"),
        pytest.param(slice(10, None), 100 * FRAME_PERIOD, id="pause is retained"),
    ],
)
def test_pts_jump_is_retained_only_if_next_anchor_confirms_it(codec, shifted_frames, expected_shift):
    frames = make_frames(codec, f"{TWO_B_FRAMES} P12 B10 B11 P15")
    for frame in frames[shifted_frames]:
        pts, dts = frame.pictures[0].timestamps
        frame.pictures[0].timestamps = pts + 100 * FRAME_PERIOD, dts
    assert plan_frames(codec, frames)[10].pts == 13 * FRAME_PERIOD + expected_shift


@all_codecs
def test_timestamps_lost_in_gap_are_estimated(codec):
    frames = make_frames(codec, "K0 P1 P2 P3 P4 -P5 P6 P7 P8")
    frames[5].pictures[0].timestamps = None
    assert format_plan(codec, plan_frames(codec, frames)) == "I0 P1 P2 P3 P4 *5 P6 P7 P8"
    assert (frames[5].pts, frames[5].dts) == (7 * FRAME_PERIOD, 6 * FRAME_PERIOD)


@all_codecs
@pytest.mark.parametrize(
    ("tail", "has_concurrent_loss", "expected"),
    [
        pytest.param("P12 ~B10 B11 P15", False, False, id="DTS gap only"),
        pytest.param("P12 ~B10 B11 P15", True, True, id="DTS gap and loss on another PID"),
        pytest.param("P12 B10 B11 P15", True, False, id="loss on another PID only"),
        pytest.param("P12 ~P15 B13 B14 P18", False, True, id="missing reference"),
        pytest.param("P12 -B10 B11 P15", True, False, id="located gap"),
    ],
)
def test_unlocated_gap_is_suspected_only_with_evidence(codec, tail, has_concurrent_loss, expected):
    frames = make_frames(codec, f"{TWO_B_FRAMES} {tail}")
    frames[10].pictures[0].suspected_gap_offset = 10 if has_concurrent_loss else None
    plan_frames(codec, frames)
    assert frames[10].has_suspected_gap is expected


@pytest.mark.parametrize("codec", ["h264", "mpeg2video"])
@pytest.mark.parametrize(
    ("parity", "follows_gap", "expected_fields"),
    [
        pytest.param(0, True, [(0, False), (1, True)], id="second field lost"),
        pytest.param(1, True, [(0, True), (1, False)], id="first field lost"),
        pytest.param(0, False, [(0, False)], id="unpaired field without loss"),
    ],
)
def test_field_next_to_gap_gets_complementary_placeholder(codec, parity, follows_gap, expected_fields):
    frames = make_frames(codec, "K0 P1 P2 P3")
    frames[0].header.top_field_first = frames[1].header.top_field_first = True
    frames[2].header.parity, frames[2].pictures[0].follows_gap = parity, follows_gap
    plan_frames(codec, frames)
    assert [(field.header.parity, field.is_placeholder) for field in frames[2].pictures] == expected_fields


@pytest.mark.parametrize(
    ("first_blocks", "expected_retained", "expected_orphans"),
    [
        pytest.param([0, 6, 12], [0, 6, 12], [], id="increasing addresses"),
        pytest.param([0, 12, 6, 18], [0, 12], [6, 18], id="one address regression"),
        pytest.param([0, 12, 6, 18, 12], [0, 12], [12], id="two address regressions"),
    ],
)
def test_mpeg2_slices_of_lost_picture_move_to_placeholder(first_blocks, expected_retained, expected_orphans):
    frames = make_frames("mpeg2video", "K0 P1 P2 P3 P4 -P5 P6 P7")
    picture = frames[4].pictures[0]
    picture.slices = [Slice(picture.header, b"", first_block) for first_block in first_blocks]
    placeholder = plan_frames("mpeg2video", frames)[5].pictures[0]
    assert [coded_slice.first_block for coded_slice in picture.slices] == expected_retained
    assert [coded_slice.first_block for coded_slice in placeholder.orphan_slices] == expected_orphans


@all_codecs
@pytest.mark.parametrize(
    ("report_delay", "expected"),
    [
        pytest.param(None, [], id="no report"),
        pytest.param(0, [(12, 1)], id="report before next request"),
        pytest.param(1, [], id="late report is ignored"),
    ],
)
def test_reported_missing_blocks_turn_dts_gap_into_loss(codec, report_delay, expected):
    planner = make_planner(codec, make_frames(codec, f"{TWO_B_FRAMES} P12 ~B10 B11 P15"))
    frames = []
    for frame in planner.iter_frames():
        frames.append(frame)
        if report_delay is not None and len(frames) == 11 + report_delay:
            planner.report_missing_blocks(frames[10])
    losses = [frame for frame in frames if frame.follows_loss]
    assert [(frame.reference_state.decode_index, frame.preceding_loss_count) for frame in losses] == expected


@all_codecs
def test_intact_stream_is_planned_without_lookahead(codec):
    frames = make_frames(codec, " ".join(["K0", *(f"P{index}" for index in range(1, 30))]))
    source = iter(frames)
    next(frame for frame in make_planner(codec, source).iter_frames() if frame is frames[20])
    assert next(source) is frames[21]


@pytest.mark.parametrize(("has_timestamps", "expected_period"), [(True, FRAME_PERIOD), (False, None)])
def test_frame_period_is_measured_from_dts(has_timestamps, expected_period):
    planner = make_planner("h264", make_frames("h264", TWO_B_FRAMES, has_timestamps=has_timestamps))
    next(planner.iter_frames())
    assert planner.frame_period == expected_period
