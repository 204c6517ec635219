"""Sequence and picture parameter sets (7.3.2.2, 7.3.2.3, 7.3.7), as far as slice headers need them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

from streamconceal.bitstream.bits import BitReader, BitstreamError, unescape
from streamconceal.bitstream.geometry import Geometry

ReferencePictureSet = tuple[tuple[int, bool], ...]
"""For each picture of a reference picture set (RPS), its delta POC and its used_by_curr_pic flag."""


@dataclass(frozen=True)
class HevcSps:
    sps_seq_parameter_set_id: int
    geometry: Geometry
    has_chroma: bool
    log2_max_pic_order_cnt_lsb: int
    sao_enabled: bool
    short_term_ref_pic_sets: tuple[ReferencePictureSet, ...]
    long_term_ref_pics: ReferencePictureSet | None
    """The long-term candidates by POC LSB; None if long_term_ref_pics_present_flag is 0."""
    temporal_mvp_enabled: bool

    @property
    def size_in_ctbs(self) -> tuple[int, int]:
        """The picture width and height in CTBs."""
        ctb_size = self.geometry.ctb_size
        return -(-self.geometry.width // ctb_size), -(-self.geometry.height // ctb_size)


@dataclass(frozen=True)
class HevcPps:
    pps_pic_parameter_set_id: int
    sps: HevcSps
    geometry: Geometry
    dependent_slice_segments_enabled_flag: bool
    output_flag_present_flag: bool
    num_extra_slice_header_bits: int
    cabac_init_present_flag: bool
    num_ref_idx_default_active: tuple[int, int]
    weighted_pred_flags: tuple[bool, bool]
    """weighted_pred_flag and weighted_bipred_flag."""
    lists_modification_present_flag: bool
    init_qp: int
    slice_chroma_qp_offsets_present_flag: bool
    has_entry_points: bool
    loop_filter_across_slices_enabled_flag: bool
    deblocking_filter_override_enabled_flag: bool
    deblocking_filter_disabled_flag: bool
    slice_segment_header_extension_present_flag: bool
    chroma_qp_offset_list_enabled_flag: bool


def skip_profile_tier_level(reader: BitReader, max_sub_layers_minus1: int) -> None:
    reader.skip_bits(96)
    present_flags = [(reader.read_flag(), reader.read_flag()) for _ in range(max_sub_layers_minus1)]
    reader.skip_bits(2 * (8 - max_sub_layers_minus1) if max_sub_layers_minus1 else 0)
    reader.skip_bits(sum(88 * profile + 8 * level for profile, level in present_flags))


def _skip_scaling_lists(reader: BitReader) -> None:
    for size_id in range(4):
        for _ in range(2 if size_id == 3 else 6):
            reader.skip_exp_golomb((16 if size_id == 0 else 64) + (size_id > 1) if reader.read_flag() else 1)


def parse_short_term_rps(
    reader: BitReader, previous_sets: Sequence[ReferencePictureSet], *, is_in_slice_header: bool
) -> ReferencePictureSet:
    entries = []
    if previous_sets and reader.read_flag():
        reference_rps = previous_sets[-1 - (reader.ue(len(previous_sets) - 1) if is_in_slice_header else 0)]
        delta_rps = (-1 if reader.read_flag() else 1) * (reader.ue(32767) + 1)
        for delta_poc in (*(delta_poc for delta_poc, _ in reference_rps), 0):
            is_used = reader.read_flag()
            if (is_used or reader.read_flag()) and delta_poc + delta_rps:
                entries.append((delta_poc + delta_rps, is_used))
    else:
        for sign, picture_count in ((-1, reader.ue(16)), (1, reader.ue(16))):
            delta_poc = 0
            for _ in range(picture_count):
                delta_poc += sign * (reader.ue(32767) + 1)
                entries.append((delta_poc, reader.read_flag()))
    if len(entries) > 16:
        raise BitstreamError(f"a short-term RPS must have at most 16 pictures, got {len(entries)}")
    return tuple(sorted(entries, key=lambda entry: (entry[0] > 0, abs(entry[0]))))


@lru_cache(maxsize=16)
def parse_sps(nal_data: bytes) -> HevcSps:
    reader = BitReader(unescape(nal_data[2:8192]))
    max_sub_layers_minus1 = reader.u(8) >> 1 & 7
    skip_profile_tier_level(reader, max_sub_layers_minus1)
    sps_id, chroma_format_idc = reader.ue(15), reader.ue(3)
    if chroma_format_idc == 3 and reader.read_flag():
        raise BitstreamError("separate colour planes (separate_colour_plane_flag 1) are not supported")
    width, height = reader.ue(), reader.ue()
    left, right, top, bottom = (reader.ue() for _ in range(4)) if reader.read_flag() else (0, 0, 0, 0)
    sub_width_c, sub_height_c = 1 + (chroma_format_idc in (1, 2)), 1 + (chroma_format_idc == 1)
    reader.skip_exp_golomb(2)
    log2_max_pic_order_cnt_lsb = reader.ue(12) + 4
    reader.skip_exp_golomb(3 * (max_sub_layers_minus1 + 1 if reader.read_flag() else 1))
    ctb_size = 8 << reader.ue(3) + reader.ue(3)
    if ctb_size not in (16, 32, 64):
        raise BitstreamError(f"the CTB size must be 16, 32 or 64, got {ctb_size}")
    reader.skip_exp_golomb(4)
    if reader.read_flag() and reader.read_flag():
        _skip_scaling_lists(reader)
    reader.skip_bits(1)
    sao_enabled = reader.read_flag()
    if reader.read_flag():  # pcm_enabled_flag
        reader.skip_bits(8)
        reader.skip_exp_golomb(2)
        reader.skip_bits(1)
    short_term_ref_pic_sets: list[ReferencePictureSet] = []
    for _ in range(reader.ue(64)):
        short_term_ref_pic_sets.append(
            parse_short_term_rps(reader, short_term_ref_pic_sets, is_in_slice_header=False)
        )
    long_term_ref_pics = (
        tuple((reader.u(log2_max_pic_order_cnt_lsb), reader.read_flag()) for _ in range(reader.ue(32)))
        if reader.read_flag()
        else None
    )
    geometry = Geometry(
        width,
        height,
        (left * sub_width_c, right * sub_width_c, top * sub_height_c, bottom * sub_height_c),
        ctb_size,
    )
    return HevcSps(
        sps_id,
        geometry,
        chroma_format_idc > 0,
        log2_max_pic_order_cnt_lsb,
        sao_enabled,
        tuple(short_term_ref_pic_sets),
        long_term_ref_pics,
        reader.read_flag(),
    )


def parse_pps_ids(nal_data: bytes) -> tuple[int, int]:
    """Return pps_pic_parameter_set_id and pps_seq_parameter_set_id."""
    reader = BitReader(unescape(nal_data[2:10]))
    return reader.ue(63), reader.ue(15)


def _parse_tile_boundaries(reader: BitReader, sps: HevcSps) -> tuple[tuple[int, ...], tuple[int, ...]]:
    tile_counts = [reader.ue(ctb_count - 1) + 1 for ctb_count in sps.size_in_ctbs]
    uniform_spacing_flag = reader.read_flag()
    columns, rows = (
        tuple(index * ctb_count // tile_count for index in range(1, tile_count))
        if uniform_spacing_flag
        else tuple(accumulate(reader.ue(ctb_count) + 1 for _ in range(tile_count - 1)))
        for tile_count, ctb_count in zip(tile_counts, sps.size_in_ctbs, strict=True)
    )
    reader.skip_bits(1)
    return columns, rows


@lru_cache(maxsize=64)
def parse_pps(nal_data: bytes, sps_data: bytes) -> HevcPps:
    sps, reader = parse_sps(sps_data), BitReader(unescape(nal_data[2:8192]))
    pps_id, _ = reader.ue(), reader.ue()
    dependent_slice_segments_enabled_flag, output_flag_present_flag, num_extra_slice_header_bits = (
        reader.read_flag(),
        reader.read_flag(),
        reader.u(3),
    )
    cabac_init_present_flag = bool(reader.u(2) & 1)
    num_ref_idx_default_active = reader.ue(15) + 1, reader.ue(15) + 1
    init_qp = 26 + reader.se()
    transform_skip_enabled_flag = reader.u(2) & 1
    reader.skip_exp_golomb(reader.read_flag() + 2)  # diff_cu_qp_delta_depth and the chroma QP offsets
    slice_chroma_qp_offsets_present_flag = reader.read_flag()
    weighted_pred_flags = reader.read_flag(), reader.read_flag()
    reader.skip_bits(1)
    tiles_enabled_flag, entropy_coding_sync_enabled_flag = reader.read_flag(), reader.read_flag()
    geometry = (
        replace(sps.geometry, tile_boundaries=_parse_tile_boundaries(reader, sps))
        if tiles_enabled_flag
        else sps.geometry
    )
    loop_filter_across_slices_enabled_flag = reader.read_flag()
    deblocking_filter_override_enabled_flag = deblocking_filter_disabled_flag = (
        chroma_qp_offset_list_enabled_flag
    ) = False
    if reader.read_flag():
        deblocking_filter_override_enabled_flag, deblocking_filter_disabled_flag = (
            reader.read_flag(),
            reader.read_flag(),
        )
        reader.skip_exp_golomb(0 if deblocking_filter_disabled_flag else 2)
    if reader.read_flag():
        _skip_scaling_lists(reader)
    lists_modification_present_flag = reader.read_flag()
    reader.skip_exp_golomb(1)
    slice_segment_header_extension_present_flag = reader.read_flag()
    if reader.read_flag() and reader.u(8) & 0x80:  # pps_range_extension_flag
        reader.skip_exp_golomb(transform_skip_enabled_flag)
        chroma_qp_offset_list_enabled_flag = bool(reader.u(2) & 1)
    return HevcPps(
        pps_id,
        sps,
        geometry,
        dependent_slice_segments_enabled_flag,
        output_flag_present_flag,
        num_extra_slice_header_bits,
        cabac_init_present_flag,
        num_ref_idx_default_active,
        weighted_pred_flags,
        lists_modification_present_flag,
        init_qp,
        slice_chroma_qp_offsets_present_flag,
        tiles_enabled_flag or entropy_coding_sync_enabled_flag,
        loop_filter_across_slices_enabled_flag,
        deblocking_filter_override_enabled_flag,
        deblocking_filter_disabled_flag,
        slice_segment_header_extension_present_flag,
        chroma_qp_offset_list_enabled_flag,
    )
