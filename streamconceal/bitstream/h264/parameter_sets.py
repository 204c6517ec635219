"""Sequence and picture parameter sets (7.3.2.1, 7.3.2.2, E.1.1), as far as slice headers need them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from streamconceal.bitstream.bits import BitReader, BitstreamError, unescape
from streamconceal.bitstream.geometry import BLOCK_SIZE, Geometry

_PROFILES_WITH_CHROMA_FORMAT = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244}
_EXTENDED_SAR = 255
_EMPTY_VUI = "1" + "0" * 8


@dataclass(frozen=True)
class PocCycle:
    """The SPS fields for pic_order_cnt_type 1."""

    delta_pic_order_always_zero_flag: bool
    offset_for_non_ref_pic: int
    offset_for_top_to_bottom_field: int
    offset_for_ref_frame: tuple[int, ...]


@dataclass(frozen=True)
class H264Sps:
    seq_parameter_set_id: int
    profile_idc: int
    geometry: Geometry
    chroma_format_idc: int
    seq_scaling_matrix_present_flag: bool
    log2_max_frame_num: int
    pic_order_cnt_type: int
    log2_max_pic_order_cnt_lsb: int
    poc_cycle: PocCycle | None
    max_num_ref_frames: int
    gaps_in_frame_num_value_allowed_flag: bool
    frame_mbs_only_flag: bool
    mb_adaptive_frame_field_flag: bool
    direct_8x8_inference_flag: bool
    pic_struct_bit_offset: int | None
    """The bit offset of pic_struct in a picture timing SEI message."""
    bits_before_restriction: str
    """The SPS bits that precede bitstream_restriction_flag."""
    bitstream_restriction_flag: bool


@dataclass(frozen=True)
class H264Pps:
    pic_parameter_set_id: int
    seq_parameter_set_id: int
    entropy_coding_mode_flag: bool
    bottom_field_pic_order_in_frame_present_flag: bool
    num_ref_idx_default_active: tuple[int, int]
    weighted_pred_flag: bool
    weighted_bipred_idc: int
    deblocking_filter_control_present_flag: bool
    redundant_pic_cnt_present_flag: bool


def _skip_scaling_lists(reader: BitReader, list_count: int) -> None:
    for index in range(list_count):
        scale = 8
        for _ in range((16 if index < 6 else 64) if reader.read_flag() else 0):
            scale = (scale + reader.se()) % 256
            if scale == 0:
                break


def _parse_hrd_delay_length(reader: BitReader) -> int:
    cpb_count = reader.ue(31) + 1
    reader.skip_bits(8)
    for _ in range(cpb_count):
        reader.skip_exp_golomb(2)
        reader.skip_bits(1)
    _, cpb_removal_delay_length, dpb_output_delay_length, _ = (reader.u(5) + 1 for _ in range(4))
    return cpb_removal_delay_length + dpb_output_delay_length


def _parse_pic_struct_offset(reader: BitReader) -> int | None:
    if reader.read_flag() and reader.u(8) == _EXTENDED_SAR:
        reader.skip_bits(32)
    if reader.read_flag():  # overscan_info_present_flag
        reader.skip_bits(1)
    if reader.read_flag():  # video_signal_type_present_flag
        reader.skip_bits(4)
        reader.skip_bits(24 * reader.read_flag())
    reader.skip_exp_golomb(2 * reader.read_flag())  # chroma_loc_info_present_flag
    reader.skip_bits(65 * reader.read_flag())  # timing_info_present_flag
    delay_length = max(_parse_hrd_delay_length(reader) if reader.read_flag() else 0 for _ in ("NAL", "VCL"))
    reader.skip_bits(delay_length > 0)
    return delay_length if reader.read_flag() else None


@lru_cache(maxsize=32)
def parse_sps(nal_data: bytes) -> H264Sps:
    reader = BitReader(unescape(nal_data[1:4096]))
    profile_idc = reader.u(24) >> 16
    sps_id, chroma_format_idc, seq_scaling_matrix_present_flag = reader.ue(31), 1, False
    if profile_idc in _PROFILES_WITH_CHROMA_FORMAT:
        chroma_format_idc = reader.ue(3)
        if chroma_format_idc == 3 and reader.read_flag():
            raise BitstreamError("separate colour planes (separate_colour_plane_flag 1) are not supported")
        reader.skip_exp_golomb(2)
        reader.skip_bits(1)
        if seq_scaling_matrix_present_flag := reader.read_flag():
            _skip_scaling_lists(reader, 12 if chroma_format_idc == 3 else 8)
    log2_max_frame_num, pic_order_cnt_type = reader.ue(12) + 4, reader.ue(2)
    log2_max_pic_order_cnt_lsb = reader.ue(12) + 4 if pic_order_cnt_type == 0 else 0
    poc_cycle = None
    if pic_order_cnt_type == 1:
        poc_cycle = PocCycle(
            reader.read_flag(), reader.se(), reader.se(), tuple(reader.se() for _ in range(reader.ue(255)))
        )
    max_num_ref_frames, gaps_in_frame_num_value_allowed_flag = reader.ue(16), reader.read_flag()
    pic_width_in_mbs, pic_height_in_map_units, frame_mbs_only_flag = (
        reader.ue() + 1,
        reader.ue() + 1,
        reader.read_flag(),
    )
    mb_adaptive_frame_field_flag = not frame_mbs_only_flag and reader.read_flag()
    direct_8x8_inference_flag = reader.read_flag()
    left, right, top, bottom = (reader.ue() for _ in range(4)) if reader.read_flag() else (0, 0, 0, 0)
    crop_unit_x = 2 if chroma_format_idc in (1, 2) else 1
    crop_unit_y = (2 if chroma_format_idc == 1 else 1) * (2 - frame_mbs_only_flag)
    crop = (left * crop_unit_x, right * crop_unit_x, top * crop_unit_y, bottom * crop_unit_y)
    geometry = Geometry(
        pic_width_in_mbs * BLOCK_SIZE, pic_height_in_map_units * BLOCK_SIZE * (2 - frame_mbs_only_flag), crop
    )
    pic_struct_bit_offset, bitstream_restriction_flag = None, False
    bits_before_restriction = reader.bits[: reader.position] + _EMPTY_VUI
    # Some cameras truncate the VUI, and decoders accept that.
    with suppress(BitstreamError):
        if reader.read_flag():
            pic_struct_bit_offset = _parse_pic_struct_offset(reader)
            bits_before_restriction, bitstream_restriction_flag = (
                reader.bits[: reader.position],
                reader.read_flag(),
            )
    return H264Sps(
        sps_id,
        profile_idc,
        geometry,
        chroma_format_idc,
        seq_scaling_matrix_present_flag,
        log2_max_frame_num,
        pic_order_cnt_type,
        log2_max_pic_order_cnt_lsb,
        poc_cycle,
        max_num_ref_frames,
        gaps_in_frame_num_value_allowed_flag,
        frame_mbs_only_flag,
        mb_adaptive_frame_field_flag,
        direct_8x8_inference_flag,
        pic_struct_bit_offset,
        bits_before_restriction,
        bitstream_restriction_flag,
    )


@lru_cache(maxsize=256)
def parse_pps(nal_data: bytes) -> H264Pps:
    reader = BitReader(unescape(nal_data[1:64]))
    pps_id, sps_id = reader.ue(255), reader.ue(31)
    entropy_coding_mode_flag, bottom_field_pic_order_in_frame_present_flag = (
        reader.read_flag(),
        reader.read_flag(),
    )
    if reader.ue():
        raise BitstreamError("slice groups (flexible macroblock ordering) are not supported")
    num_ref_idx_default_active = reader.ue(31) + 1, reader.ue(31) + 1
    weighted_pred_flag, weighted_bipred_idc = reader.read_flag(), reader.u(2)
    reader.skip_exp_golomb(3)
    deblocking_filter_control_present_flag, _, redundant_pic_cnt_present_flag = (
        reader.read_flag(),
        reader.read_flag(),
        reader.read_flag(),
    )
    return H264Pps(
        pps_id,
        sps_id,
        entropy_coding_mode_flag,
        bottom_field_pic_order_in_frame_present_flag,
        num_ref_idx_default_active,
        weighted_pred_flag,
        weighted_bipred_idc,
        deblocking_filter_control_present_flag,
        redundant_pic_cnt_present_flag,
    )
