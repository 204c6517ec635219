"""Slice segment headers (7.3.6.1)."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from streamconceal.bitstream.bits import BitReader, BitstreamError, unescape
from streamconceal.bitstream.geometry import BLOCK_SIZE
from streamconceal.bitstream.hevc.parameter_sets import (
    HevcPps,
    HevcSps,
    ReferencePictureSet,
    parse_short_term_rps,
)
from streamconceal.bitstream.model import PictureHeader, Slice

TRAIL_R, CRA = 1, 21
RASL = (8, 9)
LEADING = range(6, 10)
IDR = (19, 20)
BLA = range(16, 19)
IRAP = range(16, 22)
_MAX_HEADER_BYTES = 512


@dataclass(kw_only=True, slots=True)
class HevcHeader(PictureHeader):
    pps: HevcPps
    nal_unit_type: int
    temporal_id: int = 0
    short_term_rps: ReferencePictureSet = ()
    long_term_rps: ReferencePictureSet = ()
    reference_bits: str = ""
    """The bits from slice_pic_order_cnt_lsb to slice_temporal_mvp_enabled_flag, equal in all slices."""

    @property
    def uses_temporal_mvp(self) -> bool:
        return self.pps.sps.temporal_mvp_enabled and self.reference_bits.endswith("1")


def count_index_bits(entry_count: int) -> int:
    return max(entry_count - 1, 0).bit_length()


def _read_index(reader: BitReader, entries: tuple[object, ...]) -> int:
    index = reader.u(count_index_bits(len(entries)))
    if index >= len(entries):
        raise BitstreamError(f"an RPS index must be less than {len(entries)}, got {index}")
    return index


def _parse_long_term_rps(reader: BitReader, sps: HevcSps) -> ReferencePictureSet:
    if sps.long_term_ref_pics is None:
        return ()
    num_long_term_sps = reader.ue(16) if sps.long_term_ref_pics else 0
    entries = []
    for index in range(num_long_term_sps + reader.ue(16)):
        is_from_sps = index < num_long_term_sps
        entries.append(
            sps.long_term_ref_pics[_read_index(reader, sps.long_term_ref_pics)]
            if is_from_sps
            else (reader.u(sps.log2_max_pic_order_cnt_lsb), reader.read_flag())
        )
        reader.skip_exp_golomb(reader.read_flag())
    return tuple(entries)


def parse_slice(
    nal_data: bytes, find_pps: Callable[[int], HevcPps], previous_header: HevcHeader | None
) -> Slice[HevcHeader]:
    nal_unit_type, temporal_id = nal_data[0] >> 1 & 0x3F, (nal_data[1] & 7) - 1
    reader = BitReader(unescape(nal_data[2:_MAX_HEADER_BYTES]))
    first_slice_segment_in_pic_flag = reader.read_flag()
    reader.skip_bits(nal_unit_type in IRAP)
    pps = find_pps(reader.ue(63))
    sps = pps.sps
    column_count, row_count = sps.size_in_ctbs
    is_dependent = (
        not first_slice_segment_in_pic_flag
        and pps.dependent_slice_segments_enabled_flag
        and reader.read_flag()
    )
    slice_segment_address = (
        0 if first_slice_segment_in_pic_flag else reader.u(count_index_bits(column_count * row_count))
    )
    if slice_segment_address >= column_count * row_count:
        raise BitstreamError(
            f"slice_segment_address must be less than {column_count * row_count}, got {slice_segment_address}"
        )
    if temporal_id < 0:
        raise BitstreamError("nuh_temporal_id_plus1 must be from 1 to 7, got 0")
    if not is_dependent:
        header = _parse_independent_header(reader, pps, nal_unit_type, temporal_id)
    elif previous_header and previous_header.geometry == pps.geometry:
        header = previous_header
    else:
        raise BitstreamError("a dependent slice segment has no preceding independent slice segment")
    row, column = (
        index * pps.geometry.ctb_size // BLOCK_SIZE for index in divmod(slice_segment_address, column_count)
    )
    coded_slice = Slice(header, nal_data, int(header.coding_order[row, column]), is_dependent)
    if pps.has_entry_points:
        with suppress(BitstreamError):
            if not is_dependent:
                _skip_to_entry_points(reader, header)
            coded_slice.is_incomplete = _read_min_slice_size(reader) >= len(nal_data) - 2
    return coded_slice


def _skip_prediction_fields(reader: BitReader, header: HevcHeader) -> None:
    pps, list_count = header.pps, "IPB".index(header.slice_type)
    num_ref_idx_active = (
        [reader.ue(15) + 1 for _ in range(list_count)]
        if reader.read_flag()
        else list(pps.num_ref_idx_default_active[:list_count])
    )
    num_pic_total_curr = sum(is_used for _, is_used in (*header.short_term_rps, *header.long_term_rps))
    for length in (
        num_ref_idx_active if pps.lists_modification_present_flag and num_pic_total_curr > 1 else ()
    ):
        reader.skip_bits(length * count_index_bits(num_pic_total_curr) * reader.read_flag())
    reader.skip_bits((list_count == 2) + pps.cabac_init_present_flag)
    if header.uses_temporal_mvp:
        reader.skip_exp_golomb(num_ref_idx_active[list_count == 2 and not reader.read_flag()] > 1)
    if pps.weighted_pred_flags[list_count - 1]:
        reader.skip_exp_golomb(1 + pps.sps.has_chroma)
        for length in num_ref_idx_active:
            luma_weight_flags, chroma_weight_flags = reader.u(length), reader.u(length * pps.sps.has_chroma)
            reader.skip_exp_golomb(2 * luma_weight_flags.bit_count() + 4 * chroma_weight_flags.bit_count())
    reader.skip_exp_golomb(1)


def _skip_to_entry_points(reader: BitReader, header: HevcHeader) -> None:
    pps, sps = header.pps, header.pps.sps
    sao_flags = reader.u(sps.sao_enabled * (1 + sps.has_chroma))
    if header.slice_type != "I":
        _skip_prediction_fields(reader, header)
    reader.skip_exp_golomb(1 + 2 * pps.slice_chroma_qp_offsets_present_flag)
    reader.skip_bits(pps.chroma_qp_offset_list_enabled_flag)
    is_deblocking_disabled = pps.deblocking_filter_disabled_flag
    if pps.deblocking_filter_override_enabled_flag and reader.read_flag():
        is_deblocking_disabled = reader.read_flag()
        reader.skip_exp_golomb(0 if is_deblocking_disabled else 2)
    reader.skip_bits(
        pps.loop_filter_across_slices_enabled_flag and bool(sao_flags or not is_deblocking_disabled)
    )


def _read_min_slice_size(reader: BitReader) -> int:
    """Return the size in bytes of the header and of all substreams (CTU rows or tiles) except the last."""
    num_entry_point_offsets = reader.ue(_MAX_HEADER_BYTES * 8)
    offset_length = reader.ue(31) + 1 if num_entry_point_offsets else 0
    return sum(reader.u(offset_length) + 1 for _ in range(num_entry_point_offsets)) + reader.position // 8


def _parse_independent_header(
    reader: BitReader, pps: HevcPps, nal_unit_type: int, temporal_id: int
) -> HevcHeader:
    sps = pps.sps
    reader.skip_bits(pps.num_extra_slice_header_bits)
    slice_type = "BPI"[reader.ue(2)]
    is_output = not pps.output_flag_present_flag or reader.read_flag()
    start, poc_lsb = reader.position, 0
    short_term_rps: ReferencePictureSet = ()
    long_term_rps: ReferencePictureSet = ()
    if nal_unit_type not in IDR:
        poc_lsb = reader.u(sps.log2_max_pic_order_cnt_lsb)
        if reader.read_flag():
            short_term_rps = sps.short_term_ref_pic_sets[_read_index(reader, sps.short_term_ref_pic_sets)]
        else:
            short_term_rps = parse_short_term_rps(
                reader, sps.short_term_ref_pic_sets, is_in_slice_header=True
            )
        long_term_rps = _parse_long_term_rps(reader, sps)
        reader.skip_bits(sps.temporal_mvp_enabled)
    is_reference = nal_unit_type in IRAP or nal_unit_type % 2 == 1
    return HevcHeader(
        geometry=pps.geometry,
        slice_type=slice_type,
        picture_key=(nal_unit_type, poc_lsb),
        is_reference=is_reference,
        poc_lsb=poc_lsb,
        max_poc_lsb=1 << sps.log2_max_pic_order_cnt_lsb,
        is_poc_base=is_reference and temporal_id == 0 and nal_unit_type not in LEADING,
        resets_poc=nal_unit_type in IDR or nal_unit_type in BLA,
        recovery_frame_count=0 if nal_unit_type in IRAP else None,
        is_output=is_output,
        is_decodable_leading=nal_unit_type in LEADING and nal_unit_type not in RASL,
        pps=pps,
        nal_unit_type=nal_unit_type,
        temporal_id=temporal_id,
        short_term_rps=short_term_rps,
        long_term_rps=long_term_rps,
        reference_bits=reader.bits[start : reader.position],
    )
