"""Flat intra pictures that replace lost pictures.

A placeholder codes every macroblock, because direct prediction in B pictures depends on the co-located
macroblock type. An intra type retains the motion predicted from the neighbors, and a stale type would not.
"""

from dataclasses import replace

from streamconceal.bitstream.bits import escape, pack_bits, u, ue
from streamconceal.bitstream.h264.slices import MMCO_UNMARK_SHORT_TERM, H264Header, encode_dec_ref_pic_marking
from streamconceal.bitstream.model import CodedPicture, Slice

_PPS_ID = 255
_I_SLICE = 7
# Intra 16x16 with DC prediction, DC chroma prediction, mb_qp_delta 0 and no coefficients, by
# chroma_format_idc.
_FLAT_MACROBLOCK_BITS = {0: ue(3) + "11", 1: ue(3) + "111", 2: ue(3) + "111", 3: ue(3) + "1111"}


def _make_nal_unit(nal_header: int, bits: str) -> bytes:
    return bytes([nal_header]) + escape(pack_bits(bits + "1"))


def _make_pps(header: H264Header) -> bytes:
    """Return a CAVLC PPS in which only deblocking_filter_control_present_flag is set."""
    return _make_nal_unit(
        0x68, ue(_PPS_ID) + ue(header.sps.seq_parameter_set_id) + "00" + "111" + "000" + "111" + "100"
    )


def _make_slice(header: H264Header) -> bytes:
    sps = header.sps
    bits = ue(0) + ue(_I_SLICE) + ue(_PPS_ID) + u(sps.log2_max_frame_num, header.frame_num)
    if not sps.frame_mbs_only_flag:
        bits += "0" if header.parity is None else f"1{header.parity}"
    if header.is_idr:
        bits += ue(0)
    if sps.pic_order_cnt_type == 0:
        bits += u(sps.log2_max_pic_order_cnt_lsb, header.poc_lsb % header.max_poc_lsb)
    elif sps.poc_cycle and not sps.poc_cycle.delta_pic_order_always_zero_flag:
        bits += ue(0)
    if header.is_idr:
        bits += "00"
    elif header.is_reference:
        bits += encode_dec_ref_pic_marking(header.mmco_list)
    bits += ue(0) + ue(1)  # slice_qp_delta 0, disable_deblocking_filter_idc 1
    macroblock_count = (
        header.geometry.column_count * header.geometry.row_count // (1 if header.parity is None else 2)
    )
    macroblock = _FLAT_MACROBLOCK_BITS[sps.chroma_format_idc]
    bits += (
        ("0" + 2 * macroblock) * (macroblock_count // 2)
        if header.is_mbaff_frame
        else macroblock * macroblock_count
    )
    return _make_nal_unit((0x20 if header.is_reference else 0) | (5 if header.is_idr else 1), bits)


def make_placeholder(header: H264Header, parameter_sets: tuple[bytes, ...]) -> CodedPicture[H264Header]:
    header = replace(
        header,
        slice_type="I",
        num_ref_idx_active=(),
        ref_pic_list_modifications=(),
        recovery_frame_count=None,
    )
    slices = [Slice(header, _make_slice(header), 0)]
    return CodedPicture(
        header, slices, [_make_pps(header)], parameter_sets=parameter_sets, is_placeholder=True
    )


def make_reference_frame(
    template: CodedPicture[H264Header], frame_num: int, poc_lsb: int, evicted_frame_num: int | None = None
) -> CodedPicture[H264Header]:
    """Return a reference placeholder that unmarks `evicted_frame_num`; None uses the sliding window."""
    max_frame_num = 1 << template.header.sps.log2_max_frame_num
    header = replace(
        template.header,
        frame_num=frame_num % max_frame_num,
        poc_lsb=poc_lsb % template.header.max_poc_lsb,
        is_reference=True,
        is_poc_base=True,
        is_idr=False,
        resets_poc=False,
        parity=None,
        is_mbaff_frame=template.header.sps.mb_adaptive_frame_field_flag,
        mmco_list=()
        if evicted_frame_num is None
        else ((MMCO_UNMARK_SHORT_TERM, (frame_num - evicted_frame_num - 1) % max_frame_num),),
    )
    return make_placeholder(header, template.parameter_sets)
