"""Replacement slices for lost regions, which give later pictures valid co-located motion vectors.

HEVC predicts motion vectors from an earlier picture (TMVP). Where that picture was not decoded, the decoder
would read stale vectors from its buffer. A lost region of an intra picture is coded as intra, which is exact.
In other pictures each lost coding tree unit (CTU) uses its temporal merge candidate, which continues the
motion. However, encoders leave arbitrary vectors in flat regions, and propagating one can shift an entire
static picture. CTUs that are expected to be static therefore get the zero vector.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamconceal.bitstream.bits import escape, pack_bits, u, ue
from streamconceal.bitstream.geometry import BLOCK_SIZE
from streamconceal.bitstream.hevc.slices import IRAP, HevcHeader, count_index_bits
from streamconceal.bitstream.model import StaticMaskCallback

_SLICE_TYPES = {"B": 0, "P": 1, "I": 2}
# At this QP, the most probable CABAC symbols code a CTU that is not split and is skipped (9.3.2.2).
_SLICE_QP = 51
# The CABAC code of those two symbols and of end_of_slice_segment_flag.
_ONE_SKIPPED_CTU = b"\x9b\x80"
_BYTES_PER_CTU = 16


def _encode_prediction_fields(header: HevcHeader) -> str:
    """Return the header bits for one reference per list, no weights and one merge candidate."""
    pps, list_count = header.pps, "IPB".index(header.slice_type)
    num_pic_total_curr = sum(is_used for _, is_used in (*header.short_term_rps, *header.long_term_rps))
    bits = (
        "1"
        + ue(0) * list_count
        + "0" * list_count * (pps.lists_modification_present_flag and num_pic_total_curr > 1)
    )
    bits += "0" * ((list_count == 2) + pps.cabac_init_present_flag)
    bits += "0" * (list_count == 2 and header.uses_temporal_mvp)
    if pps.weighted_pred_flags[list_count - 1]:
        bits += ue(0) * (1 + pps.sps.has_chroma) + "0" * list_count * (1 + pps.sps.has_chroma)
    return bits + ue(4)


def make_slice_nal_unit(header: HevcHeader, slice_segment_address: int, slice_data: bytes) -> bytes:
    pps, sps = header.pps, header.pps.sps
    bits = (
        u(1, slice_segment_address == 0)
        + "0" * (header.nal_unit_type in IRAP)
        + ue(pps.pps_pic_parameter_set_id)
    )
    if slice_segment_address:
        bits += "0" * pps.dependent_slice_segments_enabled_flag + u(
            count_index_bits(sps.size_in_ctbs[0] * sps.size_in_ctbs[1]), slice_segment_address
        )
    bits += "0" * pps.num_extra_slice_header_bits + ue(_SLICE_TYPES[header.slice_type])
    bits += u(pps.output_flag_present_flag, header.is_output) + header.reference_bits
    bits += "0" * sps.sao_enabled * (1 + sps.has_chroma)
    bits += _encode_prediction_fields(header) if header.slice_type != "I" else ""
    bits += ue(max(2 * (_SLICE_QP - pps.init_qp) - 1, 0))
    bits += (
        ue(0) * 2 * pps.slice_chroma_qp_offsets_present_flag + "0" * pps.chroma_qp_offset_list_enabled_flag
    )
    bits += "0" * pps.deblocking_filter_override_enabled_flag + "0" * (
        pps.loop_filter_across_slices_enabled_flag and not pps.deblocking_filter_disabled_flag
    )
    bits += ue(0) * (pps.has_entry_points + pps.slice_segment_header_extension_present_flag)
    return bytes([header.nal_unit_type << 1, header.temporal_id + 1]) + escape(
        pack_bits(bits + "1") + slice_data
    )


def generate_replacement_slices(
    header: HevcHeader, start_block: int, stop_block: int, get_static_mask: StaticMaskCallback
) -> Iterator[bytes]:
    """Yield slices for the CTUs that start from `start_block` up to, but excluding, `stop_block`.

    A slice may extend beyond `stop_block`; the following slices overwrite those CTUs.
    """
    geometry, blocks_per_ctb = header.geometry, header.geometry.ctb_size // BLOCK_SIZE
    ctu_order = header.coding_order[::blocks_per_ctb, ::blocks_per_ctb]
    addresses = sorted(
        np.flatnonzero((ctu_order >= start_block) & (ctu_order < stop_block)).tolist(), key=ctu_order.item
    )
    # Zero bytes decode as the most probable symbol until the end of the picture.
    zero_data = bytes(_BYTES_PER_CTU * ctu_order.size) + b"\x80"
    is_single_slice = header.slice_type == "I" or geometry.tile_boundaries != ((), ())
    # Without TMVP, a skipped CTU has the zero motion vector.
    zero_motion_header = replace(header, reference_bits=header.reference_bits[:-1] + "0")
    for slice_segment_address in addresses[: 1 if is_single_slice else None]:
        row, column = divmod(slice_segment_address, ctu_order.shape[1])
        is_full_ctu = (row + 1) * geometry.ctb_size <= geometry.height and (
            column + 1
        ) * geometry.ctb_size <= geometry.width
        is_static = (
            not is_single_slice and header.uses_temporal_mvp and get_static_mask(ctu_order.shape)[row, column]
        )
        yield make_slice_nal_unit(
            zero_motion_header if is_static else header,
            slice_segment_address,
            _ONE_SKIPPED_CTU if is_full_ctu and not is_single_slice else zero_data,
        )
