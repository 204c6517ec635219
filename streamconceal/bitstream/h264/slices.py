"""Slice headers (7.3.3)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from streamconceal.bitstream.bits import BitReader, BitstreamError, ue, unescape
from streamconceal.bitstream.h264.parameter_sets import H264Pps, H264Sps
from streamconceal.bitstream.model import PictureHeader, Slice

IDR = 5
(
    MMCO_UNMARK_SHORT_TERM,
    MMCO_UNMARK_LONG_TERM,
    MMCO_SHORT_TO_LONG_TERM,
    MMCO_SET_MAX_LONG_TERM,
    MMCO_RESET,
    MMCO_CURRENT_TO_LONG_TERM,
) = range(1, 7)
_MMCO_OPERAND_COUNTS = {
    MMCO_UNMARK_SHORT_TERM: 1,
    MMCO_UNMARK_LONG_TERM: 1,
    MMCO_SHORT_TO_LONG_TERM: 2,
    MMCO_SET_MAX_LONG_TERM: 1,
    MMCO_RESET: 0,
    MMCO_CURRENT_TO_LONG_TERM: 1,
}
_MODIFICATION_END = 3
MODIFICATION_LONG_TERM = 2
RefPicListModifications = tuple[tuple[int, int], ...]
MmcoList = tuple[tuple[int, ...], ...]


@dataclass(kw_only=True, slots=True)
class H264Header(PictureHeader):
    sps: H264Sps
    frame_num: int
    is_idr: bool = False
    is_redundant: bool = False
    num_ref_idx_active: tuple[int, ...] = ()
    """The length of each reference picture list."""
    ref_pic_list_modifications: tuple[RefPicListModifications, ...] = ()
    """For each list, the pairs of modification_of_pic_nums_idc and its operand."""
    mmco_list: MmcoList = ()
    """The memory management control operations (MMCO), each with its operands."""


def _parse_ref_pic_list_modification(reader: BitReader) -> RefPicListModifications:
    modifications = []
    if reader.read_flag():
        while (modification_of_pic_nums_idc := reader.ue(_MODIFICATION_END)) != _MODIFICATION_END:
            modifications.append((modification_of_pic_nums_idc, reader.ue()))
    return tuple(modifications)


def _skip_pred_weight_table(reader: BitReader, entry_count: int, has_chroma: bool) -> None:
    reader.skip_exp_golomb(1 + has_chroma)
    for _ in range(entry_count):
        reader.skip_exp_golomb(2 * reader.read_flag())
        reader.skip_exp_golomb(4 * (has_chroma and reader.read_flag()))


def _parse_dec_ref_pic_marking(reader: BitReader, is_idr: bool) -> MmcoList:
    if is_idr:
        return ((MMCO_CURRENT_TO_LONG_TERM, 0),) if reader.u(2) & 1 else ()
    operations = []
    if reader.read_flag():
        while mmco := reader.ue(MMCO_CURRENT_TO_LONG_TERM):
            operations.append((mmco, *(reader.ue() for _ in range(_MMCO_OPERAND_COUNTS[mmco]))))
    return tuple(operations)


def encode_dec_ref_pic_marking(mmco_list: MmcoList) -> str:
    operations = "".join(ue(value) for mmco in mmco_list for value in mmco)
    return f"1{operations}{ue(0)}" if operations else "0"


def parse_slice(
    nal_data: bytes, sps_by_id: Mapping[int, H264Sps], pps_by_id: Mapping[int, H264Pps]
) -> Slice[H264Header]:
    try:
        header, _, first_block = _parse_slice_header(
            nal_data[0], BitReader(unescape(nal_data[1:48])), sps_by_id, pps_by_id
        )
    except BitstreamError:
        # Only a long pred_weight_table needs more than 48 bytes.
        header, _, first_block = _parse_slice_header(
            nal_data[0], BitReader(unescape(nal_data[1:4096])), sps_by_id, pps_by_id
        )
    return Slice(header, nal_data, first_block)


def locate_fields(
    nal_header: int, rbsp: bytes, sps_by_id: Mapping[int, H264Sps], pps_by_id: Mapping[int, H264Pps]
) -> tuple[H264Header, H264Pps, dict[str, str]]:
    """Return the header, its PPS, and the bits of each group of header fields by name, in bitstream order."""
    reader, fields, start = BitReader(rbsp), {}, 0

    def on_field_end(name: str) -> None:
        nonlocal start
        fields[name], start = reader.bits[start : reader.position], reader.position

    header, pps, _ = _parse_slice_header(nal_header, reader, sps_by_id, pps_by_id, on_field_end)
    reader.skip_exp_golomb((pps.entropy_coding_mode_flag and header.slice_type != "I") + 1)
    if pps.deblocking_filter_control_present_flag and reader.ue() != 1:
        reader.skip_exp_golomb(2)
    on_field_end("remaining_fields")
    return header, pps, fields


def _parse_slice_header(
    nal_header: int,
    reader: BitReader,
    sps_by_id: Mapping[int, H264Sps],
    pps_by_id: Mapping[int, H264Pps],
    on_field_end: Callable[[str], None] = lambda name: None,
) -> tuple[H264Header, H264Pps, int]:
    """Parse a slice header, and call `on_field_end` with the name of each parsed group of fields."""
    is_reference, is_idr = bool(nal_header & 0x60), nal_header & 0x1F == IDR
    first_block, slice_type = reader.ue(), "PBIPI"[reader.ue(9) % 5]
    on_field_end("slice_type")
    pps = pps_by_id.get(reader.ue(255))
    on_field_end("pic_parameter_set_id")
    if pps is None or pps.seq_parameter_set_id not in sps_by_id:
        raise BitstreamError("the parameter sets are missing")
    sps = sps_by_id[pps.seq_parameter_set_id]
    frame_num = reader.u(sps.log2_max_frame_num)
    on_field_end("frame_num")
    parity = reader.u(1) if not sps.frame_mbs_only_flag and reader.read_flag() else None
    on_field_end("field_pic_flag")
    is_mbaff_frame = sps.mb_adaptive_frame_field_flag and parity is None
    if (
        first_block * (1 + (is_mbaff_frame or parity is not None))
        >= sps.geometry.column_count * sps.geometry.row_count
    ):
        raise BitstreamError(f"first_mb_in_slice {first_block} is outside the picture")
    idr_pic_id = reader.ue() if is_idr else None
    on_field_end("idr_pic_id")
    # For pic_order_cnt_type 1 this is delta_pic_order_cnt[0].
    has_poc_field = sps.pic_order_cnt_type != 2 and not (
        sps.poc_cycle and sps.poc_cycle.delta_pic_order_always_zero_flag
    )
    poc_lsb = (
        0 if not has_poc_field else reader.se() if sps.poc_cycle else reader.u(sps.log2_max_pic_order_cnt_lsb)
    )
    on_field_end("pic_order_cnt_lsb")
    delta_pic_order_cnt_bottom = (
        reader.se()
        if has_poc_field and pps.bottom_field_pic_order_in_frame_present_flag and parity is None
        else 0
    )
    on_field_end("delta_pic_order_cnt_bottom")
    is_redundant = pps.redundant_pic_cnt_present_flag and reader.ue() > 0
    reader.skip_bits(slice_type == "B")
    list_count = "IPB".index(slice_type)
    num_ref_idx_active = (
        tuple(reader.ue(31) + 1 for _ in range(list_count))
        if list_count and reader.read_flag()
        else pps.num_ref_idx_default_active[:list_count]
    )
    on_field_end("num_ref_idx_active")
    ref_pic_list_modifications = tuple(_parse_ref_pic_list_modification(reader) for _ in range(list_count))
    on_field_end("ref_pic_list_modification")
    if (slice_type == "P" and pps.weighted_pred_flag) or (slice_type == "B" and pps.weighted_bipred_idc == 1):
        _skip_pred_weight_table(reader, sum(num_ref_idx_active), sps.chroma_format_idc > 0)
    on_field_end("pred_weight_table")
    mmco_list = _parse_dec_ref_pic_marking(reader, is_idr) if is_reference else ()
    on_field_end("dec_ref_pic_marking")
    header = H264Header(
        geometry=sps.geometry,
        slice_type=slice_type,
        picture_key=(frame_num, parity, is_reference, idr_pic_id, poc_lsb, delta_pic_order_cnt_bottom),
        frame_key=(frame_num, is_reference),
        is_reference=is_reference,
        poc_lsb=poc_lsb + min(delta_pic_order_cnt_bottom, 0),
        max_poc_lsb=1 << sps.log2_max_pic_order_cnt_lsb,
        is_poc_base=is_reference or sps.pic_order_cnt_type != 0,
        can_reorder=sps.pic_order_cnt_type != 2,
        resets_poc=is_idr or (MMCO_RESET,) in mmco_list,
        parity=parity,
        is_mbaff_frame=is_mbaff_frame,
        is_interlaced=not sps.frame_mbs_only_flag,
        top_field_first=parity != 1 and delta_pic_order_cnt_bottom >= 0,
        sps=sps,
        frame_num=frame_num,
        is_idr=is_idr,
        is_redundant=is_redundant,
        num_ref_idx_active=num_ref_idx_active,
        ref_pic_list_modifications=ref_pic_list_modifications,
        mmco_list=mmco_list,
    )
    return header, pps, first_block
