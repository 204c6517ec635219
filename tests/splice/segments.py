"""Build scanned segments from a compact description of a GOP structure."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from streamconceal.bitstream.geometry import Geometry
from streamconceal.bitstream.h264.parameter_sets import H264Sps
from streamconceal.bitstream.h264.slices import H264Header
from streamconceal.bitstream.hevc.slices import CRA, TRAIL_R, HevcHeader
from streamconceal.bitstream.mpeg2.headers import Mpeg2Header
from streamconceal.decode.frame import Frame, VideoProperties
from streamconceal.splice.segment_scan import CodedFrameInfo, ScannedSegment

GEOMETRY = Geometry(64, 64)
SPS = H264Sps(
    seq_parameter_set_id=0,
    profile_idc=100,
    geometry=GEOMETRY,
    chroma_format_idc=1,
    seq_scaling_matrix_present_flag=False,
    log2_max_frame_num=4,
    pic_order_cnt_type=0,
    log2_max_pic_order_cnt_lsb=6,
    poc_cycle=None,
    max_num_ref_frames=2,
    gaps_in_frame_num_value_allowed_flag=False,
    frame_mbs_only_flag=True,
    mb_adaptive_frame_field_flag=False,
    direct_8x8_inference_flag=True,
    pic_struct_bit_offset=None,
    bits_before_restriction="",
    bitstream_restriction_flag=True,
)


def make_frame(index, **fields):
    plane = np.zeros((1, 1), np.uint8)
    return Frame(
        index=index,
        pts=3600 * index,
        shape=plane.shape,
        properties=VideoProperties(Fraction(25)),
        geometry=GEOMETRY,
        planes=(plane,),
        format="gray",
        **fields,
    )


def _make_header(codec, frame_type, relative_index, frame_num, sps):
    poc_lsb, max_poc_lsb = 2 * relative_index, 1 << sps.log2_max_pic_order_cnt_lsb
    fields = {
        "geometry": GEOMETRY,
        "slice_type": {"K": "I", "R": "P"}.get(frame_type, frame_type),
        "picture_key": None,
        "is_reference": frame_type != "B",
        "poc_lsb": relative_index if codec == "mpeg2video" else poc_lsb % max_poc_lsb,
        "max_poc_lsb": max_poc_lsb,
        "resets_poc": frame_type == "K",
        "recovery_frame_count": {"K": 0, "I": 0, "R": 3}.get(frame_type),
    }
    if codec == "h264":
        return H264Header(**fields, sps=sps, frame_num=frame_num, is_idr=frame_type == "K")
    if codec == "hevc":
        return HevcHeader(**fields, pps=None, nal_unit_type={"K": 19, "I": CRA}.get(frame_type, TRAIL_R))
    return Mpeg2Header(**fields, units=[], f_codes=(), intra_dc_precision=0, coding_extension_bits="")


def make_segment(codec, structure, damaged_indices=(), **sps_fields):
    """Return a segment with the frames in `structure`, such as "K0 P2 B1", which is in decoding order.

    The number is the display index. K is an IDR picture (in MPEG-2, an I picture with a GOP header), I is
    any other key frame, and R starts an intra refresh. Suffixes: `x` is lost, `!` follows a loss, `~` does
    not start at its byte offset, and `-` is not output. A frame's byte offset is 1000 times its decode index.
    """
    sps, segment = replace(SPS, **sps_fields), ScannedSegment(codec)
    tokens = [(token[0], int(token[1:].rstrip("x!~-")), token[1:]) for token in structure.split()]
    poc_origin, frame_num, reference_indices = 0, 0, []
    for decode_index, (frame_type, display_index, flags) in enumerate(tokens):
        if frame_type == "K":
            poc_origin = min(index for _, index, _ in tokens[decode_index:])
            frame_num, reference_indices = 0, []
        header = _make_header(codec, frame_type, display_index - poc_origin, frame_num, sps)
        if header.is_reference:
            frame_num = (frame_num + 1) % (1 << sps.log2_max_frame_num)
            reference_indices = [*reference_indices, decode_index][-sps.max_num_ref_frames :]
        if "x" not in flags:
            info = CodedFrameInfo(
                header,
                decode_index,
                offset=1000 * decode_index,
                dts=None,
                parameter_sets=(),
                oldest_reference_index=reference_indices[0],
                is_aligned="~" not in flags,
                follows_loss="!" in flags,
                needs_reencoding=False,
                display_index=None if "-" in flags else display_index,
            )
            segment.coded_frames.append(info)
    frame_count = sum("-" not in flags for _, _, flags in tokens)
    segment.frames = [make_frame(index, inherited=index in damaged_indices) for index in range(frame_count)]
    return segment


def repeat_frames(frame_type, start, stop):
    """Return the structure of consecutive frames of one type, with display indices in [`start`, `stop`)."""
    return " ".join(f"{frame_type}{index}" for index in range(start, stop))
