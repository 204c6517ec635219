"""Test the H.264 splice at a recovery point. `make_segment` documents the notation."""

from dataclasses import replace

import pytest

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.geometry import Geometry
from streamconceal.bitstream.h264.header_rewriter import SliceHeaderUpdate, rewrite_slice_header
from streamconceal.bitstream.h264.syntax import H264Syntax
from streamconceal.bitstream.model import CodedPicture, Slice
from streamconceal.splice.span import Span
from streamconceal.splice.splicers.h264_plan import NonIdrSplicePlan, plan_non_idr_splice
from streamconceal.splice.splicers.h264_rewriters import ResumeHeaderRewriter, SpanHeaderRewriter
from tests.splice.segments import SPS, make_segment, repeat_frames
from tests.support.streams import encode_stream

P_FRAMES = "K0 P1 P2 P3 I4 P5"
OPEN_GOP = "K0 P3 B1 B2 P6 B4 B5 I9 B7 B8 P12"
# Each is first_index, key_index, resume_index and display_range.
P_SPAN, OPEN_SPAN = (2, 4, 5, range(2, 4)), (1, 7, 10, range(1, 9))


def make_span(structure, bounds, sps_fields):
    first_index, key_index, resume_index, display_range = bounds
    segment = make_segment("h264", structure, **sps_fields)
    return Span(segment, first_index, key_index, resume_index, resume_index, display_range)


def make_crop_fields(*crop, frame_mbs_only_flag=True):
    return {"geometry": Geometry(64, 64, crop), "frame_mbs_only_flag": frame_mbs_only_flag}


def list_pocs(first, last):
    return list(range(first, last + 1, 2))


P_PLAN = ("IP", [4, 6], 2, False, 4, 4)
# Columns: structure, span bounds, SPS fields, and the plan's picture_types, pocs, first_frame_num,
# starts_with_idr, old_key_frame_num and new_key_frame_num.
PLAN_CASES = {
    "P frames": (P_FRAMES, P_SPAN, {}, P_PLAN),
    "POC type 2": (P_FRAMES, P_SPAN, {"pic_order_cnt_type": 2}, P_PLAN),
    "largest progressive crop": (P_FRAMES, P_SPAN, make_crop_fields(0, 14, 0, 14), P_PLAN),
    "largest interlaced crop": (
        P_FRAMES,
        P_SPAN,
        make_crop_fields(0, 0, 0, 28, frame_mbs_only_flag=False),
        P_PLAN,
    ),
    "key frame is last": ("K0 P1 P2 P3 I4", P_SPAN, {}, P_PLAN),
    "IDR follows key frame": ("K0 P1 P2 P3 I4 K5", P_SPAN, {}, P_PLAN),
    "span at stream start": (P_FRAMES, (0, 4, 5, range(4)), {}, ("IPPP", [0, 2, 4, 6], 0, False, 4, 4)),
    "frame_num wraps before key frame": (
        OPEN_GOP,
        (0, 7, 10, range(9)),
        {},
        ("I" + "P" * 8, list_pocs(0, 16), 10, False, 3, 3),
    ),
    "span without frames": ("I0 B0- P1", (0, 0, 2, range(0)), {}, ("", [], 0, False, 0, 0)),
    "span starts at IDR": (
        "K0 P1 K2 P3 P4 I5 P6",
        (2, 5, 6, range(2, 5)),
        {},
        ("IPP", [0, 2, 4], 0, True, 3, 3),
    ),
    "B frames": (OPEN_GOP, OPEN_SPAN, {}, ("IBBBBBBP", list_pocs(2, 16), 1, False, 3, 3)),
    "leading reference picture": (
        OPEN_GOP.replace("B7", "P7"),
        OPEN_SPAN,
        {},
        ("IBBBPBBP", list_pocs(2, 16), 1, False, 3, 4),
    ),
    "seven consecutive B frames": (
        "K0 P8 " + repeat_frames("B", 1, 8) + " P9 I10 P11",
        (1, 10, 11, range(1, 10)),
        {},
        ("I" + "B" * 7 + "P", list_pocs(2, 18), 1, False, 3, 3),
    ),
    "span longer than MaxFrameNum": (
        f"K0 {repeat_frames('P', 1, 20)} I20 P21",
        (2, 20, 21, range(2, 20)),
        {},
        ("I" + "P" * 17, list_pocs(4, 38), 2, False, 4, 4),
    ),
    "POC interval larger than span": (
        OPEN_GOP,
        (1, 7, 10, range(1, 5)),
        {},
        ("IBBP", [2, 8, 14, 16], 1, False, 3, 3),
    ),
}
# Columns: structure, span bounds, SPS fields.
REJECTED_CASES = {
    "key frame resets POC": ("K0 P1 P2 P3 K4 P5", P_SPAN, {}),
    "POC type 1": (P_FRAMES, P_SPAN, {"pic_order_cnt_type": 1}),
    "left crop": (P_FRAMES, P_SPAN, make_crop_fields(2, 0, 0, 0)),
    "top crop": (P_FRAMES, P_SPAN, make_crop_fields(0, 0, 2, 0)),
    "right crop of a macroblock": (P_FRAMES, P_SPAN, make_crop_fields(0, 16, 0, 0)),
    "bottom crop of a macroblock": (P_FRAMES, P_SPAN, make_crop_fields(0, 0, 0, 16)),
    "bottom crop of a macroblock pair": (
        P_FRAMES,
        P_SPAN,
        make_crop_fields(0, 0, 0, 32, frame_mbs_only_flag=False),
    ),
    "old frames remain in DPB": (P_FRAMES, P_SPAN, {"max_num_ref_frames": 3}),
    "more references than frames": (P_FRAMES, (1, 4, 5, range(1, 3)), {}),
    "original has no B frames": (P_FRAMES, (2, 4, 5, range(2, 5)), {}),
    "B frames with one reference": (OPEN_GOP, OPEN_SPAN, {"max_num_ref_frames": 1}),
    "B frames with POC type 2": (OPEN_GOP, OPEN_SPAN, {"pic_order_cnt_type": 2}),
    "B frames without 8x8 inference": (OPEN_GOP, OPEN_SPAN, {"direct_8x8_inference_flag": False}),
    "single reference frame": (OPEN_GOP, (4, 7, 10, range(4, 9)), {}),
    "eight consecutive B frames": (
        "K0 P9 " + repeat_frames("B", 1, 9) + " P10 I11 P12",
        (1, 11, 12, range(1, 11)),
        {},
    ),
    "previous frame lost": ("K0 P1x P2 P3 I4 P5", (1, 3, 4, range(2, 4)), {}),
    "POC step too large": ("K0 P1 P2 P3 I24 P25", P_SPAN, {}),
}


@pytest.mark.parametrize(
    ("structure", "bounds", "sps_fields", "expected"), PLAN_CASES.values(), ids=PLAN_CASES
)
def test_plan_continues_frame_num_and_poc(structure, bounds, sps_fields, expected):
    plan = plan_non_idr_splice(make_span(structure, bounds, sps_fields))
    assert plan == NonIdrSplicePlan(replace(SPS, **sps_fields), *expected)


@pytest.mark.parametrize(("structure", "bounds", "sps_fields"), REJECTED_CASES.values(), ids=REJECTED_CASES)
def test_impossible_splice_has_no_plan(structure, bounds, sps_fields):
    assert plan_non_idr_splice(make_span(structure, bounds, sps_fields)) is None


def test_sps_change_inside_span_has_no_plan():
    span = make_span(P_FRAMES, P_SPAN, {})
    span.key_header.sps = replace(SPS, profile_idc=77)
    assert plan_non_idr_splice(span) is None


# Columns: picture_types, frame_mbs_only_flag, mb_adaptive_frame_field_flag, last x264 parameters.
X264_CASES = [
    ("IPP", True, False, ":bframes=0"),
    ("IBP", True, False, ":bframes=7"),
    ("IPP", False, False, ":bframes=0:fake-interlaced=1"),
    ("IPP", False, True, ":bframes=0"),
]


@pytest.mark.parametrize(("picture_types", "is_progressive", "is_mbaff", "expected_suffix"), X264_CASES)
def test_x264_options_match_plan(picture_types, is_progressive, is_mbaff, expected_suffix):
    sps = replace(SPS, frame_mbs_only_flag=is_progressive, mb_adaptive_frame_field_flag=is_mbaff)
    plan = NonIdrSplicePlan(sps, picture_types, [], 0, False, 0, 0)
    assert plan.x264_options["x264-params"].endswith(expected_suffix)


def parse_stream(profile):
    """Return a parser that has read a four-frame stream, and the slices of that stream."""
    syntax = H264Syntax()
    nal_units = encode_stream(profile, 4, (96, 96), raw=True).split(START_CODE)[1:]
    parsed = [syntax.parse_nal_unit(nal_unit) for nal_unit in nal_units]
    return syntax, [item for item in parsed if isinstance(item, Slice)]


@pytest.mark.parametrize("starts_with_idr", [False, True])
def test_span_headers_get_planned_numbering(starts_with_idr):
    syntax, slices = parse_stream("h264")
    sps, parameter_sets = slices[0].header.sps, list(syntax.parameter_sets)
    plan = NonIdrSplicePlan(sps, "IBBP", [10, 12, 14, 0], 15, starts_with_idr, 1, 1)
    rewrite, headers = SpanHeaderRewriter(plan, parameter_sets), []
    for coded_slice in slices:
        prefix = parameter_sets if coded_slice is slices[0] else []
        nal_units = rewrite([*prefix, coded_slice.data], coded_slice.header.poc_lsb // 2)
        headers.append([syntax.parse_nal_unit(nal_unit) for nal_unit in nal_units][-1].header)
    # x264 codes four frames as I0 P3 B1 B2, where B1 is a reference frame.
    assert [header.poc_lsb for header in headers] == [10, 0, 12, 14]
    assert [header.frame_num for header in headers] == [15, 0, 1, 2]
    assert [header.is_idr for header in headers] == [starts_with_idr, False, False, False]


# The key frame's frame_num changes from 5 to 7, because leading pictures 6 and 7 are dropped.
# Columns: frame_num, list 0 modifications, MMCOs, and the expected values of the same three.
RESUME_CASES = {
    "no operations": ((8, (), ()), (8, (), ())),
    "list has key frame": ((8, ((0, 2),), ()), (8, ((0, 0),), ())),
    "list has dropped picture": ((8, ((0, 1),), ()), (8, ((0, 0),), ())),
    "list has replaced picture": ((8, ((0, 4),), ()), (8, ((0, 0),), ())),
    "list has trailing picture first": ((9, ((0, 0), (0, 2)), ()), (9, ((0, 0), (0, 0)), ())),
    "list has addition": ((9, ((0, 3), (1, 2)), ()), (9, ((0, 1), (0, 14)), ())),
    "list has long-term picture": ((9, ((2, 1),), ()), (9, ((2, 1),), ())),
    "MMCO unmarks key frame": ((9, (), ((1, 3),)), (9, (), ((1, 1),))),
    "MMCO unmarks dropped picture": ((9, (), ((1, 1),)), (9, (), ())),
    "MMCO unmarks trailing picture": ((9, (), ((1, 0),)), (9, (), ((1, 0),))),
    "MMCO makes key frame long-term": ((9, (), ((3, 3, 0),)), (9, (), ((3, 1, 0),))),
    "MMCO unmarks long-term picture": ((9, (), ((2, 0),)), (9, (), ((2, 0),))),
    "key frame unmarks span": ((5, (), ()), (7, (), ((1, 0), (1, 1)))),
    "key frame keeps long-term MMCOs": (
        (5, (), ((1, 3), (4, 1), (6, 0))),
        (7, (), ((1, 0), (1, 1), (4, 1), (6, 0))),
    ),
}


@pytest.mark.parametrize("shift", [0, 10], ids=["no wrap", "frame_num wraps"])
@pytest.mark.parametrize(("original", "expected"), RESUME_CASES.values(), ids=RESUME_CASES)
def test_resume_headers_reference_renumbered_key_frame(original, expected, shift):
    syntax, slices = parse_stream("h264-p")
    frame_num, modifications, mmco_list = original
    update = SliceHeaderUpdate(
        frame_num + shift, ref_pic_list_modifications=(modifications,), mmco_list=mmco_list
    )
    coded_slice = syntax.parse_nal_unit(
        rewrite_slice_header(slices[1].data, *syntax.parsed_parameter_sets, update)
    )
    picture = CodedPicture(coded_slice.header, [coded_slice], parameter_sets=syntax.parameter_sets)
    plan = NonIdrSplicePlan(SPS, "IPP", [], 0, False, (5 + shift) % 16, (7 + shift) % 16)
    (nal_unit,) = ResumeHeaderRewriter(plan)(picture, is_key_frame=frame_num == 5, is_first_field=True)
    header = syntax.parse_nal_unit(nal_unit).header
    assert (
        (header.frame_num - shift) % 16,
        header.ref_pic_list_modifications[0],
        header.mmco_list,
    ) == expected
