"""Rewriting of frame_num, POC and reference fields in slice headers, without changing the slice data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from streamconceal.bitstream.bits import BitReader, escape, pack_bits, u, ue, unescape
from streamconceal.bitstream.h264.parameter_sets import H264Pps, H264Sps, parse_sps
from streamconceal.bitstream.h264.slices import (
    MmcoList,
    RefPicListModifications,
    encode_dec_ref_pic_marking,
    locate_fields,
)

_NON_IDR, _SPS = 1, 7
_MAX_HEADER_BYTES = 4096
# A scaling list whose entries are all 16: delta_scale is +8 from the initial 8, and then -16, which repeats
# the last value.
_FLAT_SCALING_LIST = "1" + ue(15) + ue(32)


@dataclass(frozen=True)
class SliceHeaderUpdate:
    """The new values for a slice header. None leaves a field unchanged."""

    frame_num: int
    sps: H264Sps | None = None
    """The SPS that the rewritten slice refers to."""
    pps_id: int | None = None
    poc_lsb: int | None = None
    keeps_idr: bool = True
    ref_pic_list_modifications: tuple[RefPicListModifications, ...] | None = None
    mmco_list: MmcoList | None = None


def _encode_list_modifications(ref_pic_list_modifications: tuple[RefPicListModifications, ...]) -> str:
    return "".join(
        "1" + "".join(ue(idc) + ue(value) for idc, value in modifications) + ue(3) if modifications else "0"
        for modifications in ref_pic_list_modifications
    )


def rewrite_slice_header(
    nal_data: bytes,
    sps_by_id: Mapping[int, H264Sps],
    pps_by_id: Mapping[int, H264Pps],
    update: SliceHeaderUpdate,
) -> bytes:
    rbsp = unescape(nal_data[1:]).rstrip(b"\0")
    header, pps, fields = locate_fields(nal_data[0], rbsp[:_MAX_HEADER_BYTES], sps_by_id, pps_by_id)
    old_bit_count = sum(map(len, fields.values()))
    sps = update.sps or header.sps
    fields["frame_num"] = u(sps.log2_max_frame_num, update.frame_num % (1 << sps.log2_max_frame_num))
    if update.pps_id is not None:
        fields["pic_parameter_set_id"] = ue(update.pps_id)
    if update.poc_lsb is not None:
        fields["pic_order_cnt_lsb"] = u(
            sps.log2_max_pic_order_cnt_lsb, update.poc_lsb % (1 << sps.log2_max_pic_order_cnt_lsb)
        )
        fields["delta_pic_order_cnt_bottom"] *= sps.pic_order_cnt_type == 0
    if update.ref_pic_list_modifications is not None:
        fields["ref_pic_list_modification"] = _encode_list_modifications(update.ref_pic_list_modifications)
    nal_header = nal_data[0]
    if header.is_idr and not update.keeps_idr:
        nal_header = nal_data[0] & 0xE0 | _NON_IDR
        fields["idr_pic_id"], fields["dec_ref_pic_marking"] = "", "0"
    if update.mmco_list is not None and header.is_reference:
        fields["dec_ref_pic_marking"] = encode_dec_ref_pic_marking(update.mmco_list)
    bits = "".join(fields.values())
    if pps.entropy_coding_mode_flag:
        data = pack_bits(bits + "1" * (-len(bits) % 8)) + rbsp[-(-old_bit_count // 8) :]
    else:
        data = pack_bits(bits + BitReader(rbsp).bits[old_bit_count:].rstrip("0"))
    return bytes([nal_header]) + escape(data)


def rewrite_pps(nal_data: bytes, pps_id: int, sps: H264Sps) -> bytes:
    """Return the encoder's PPS `nal_data` with the ID `pps_id`, referring to `sps`.

    The result has flat scaling lists even if `sps` has other lists.
    """
    reader = BitReader(unescape(nal_data[1:]))
    reader.skip_exp_golomb(2)
    start = reader.position
    reader.skip_bits(2)
    reader.skip_exp_golomb(3)
    reader.skip_bits(3)
    reader.skip_exp_golomb(3)
    reader.skip_bits(3)
    extension_bits = reader.bits[reader.position :].rstrip("0")[:-1]
    if sps.seq_scaling_matrix_present_flag:
        transform_8x8_mode_flag = extension_bits.startswith("1")
        list_count = 6 + transform_8x8_mode_flag * (6 if sps.chroma_format_idc == 3 else 2)
        extension_bits = (
            u(1, transform_8x8_mode_flag)
            + "1"
            + _FLAT_SCALING_LIST * list_count
            + (extension_bits[2:] or ue(0))
        )
    bits = ue(pps_id) + ue(sps.seq_parameter_set_id) + reader.bits[start : reader.position] + extension_bits
    return nal_data[:1] + escape(pack_bits(bits + "1"))


def set_max_num_reorder_frames(nal_units: Iterable[bytes], max_num_reorder_frames: int) -> list[bytes]:
    """Return `nal_units` with `max_num_reorder_frames` in the VUI of each SPS, unless it is 0.

    Without that field, decoders infer the reorder depth from the first frames. After re-encoded frames
    without B pictures they would infer it too late, and drop some original frames.
    """

    def add_bitstream_restriction(nal_data: bytes) -> bytes:
        sps = parse_sps(nal_data.rstrip(b"\0"))
        max_dec_frame_buffering = max(max_num_reorder_frames, sps.max_num_ref_frames)
        # No limits on bytes per picture, bits per macroblock or motion vector length.
        restriction_bits = "11" + ue(0) + ue(0) + ue(15) + ue(15)
        restriction_bits += ue(max_num_reorder_frames) + ue(max_dec_frame_buffering)
        return nal_data[:1] + escape(pack_bits(sps.bits_before_restriction + restriction_bits + "1"))

    return [
        add_bitstream_restriction(nal_unit)
        if max_num_reorder_frames and nal_unit[0] & 0x1F == _SPS
        else nal_unit
        for nal_unit in nal_units
    ]
