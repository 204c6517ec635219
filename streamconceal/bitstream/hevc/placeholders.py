"""Placeholder pictures, for which the decoder allocates a buffer but decodes no block."""

from collections.abc import Iterable
from dataclasses import replace

from streamconceal.bitstream.bits import u, ue
from streamconceal.bitstream.hevc.replacement_slices import make_slice_nal_unit
from streamconceal.bitstream.hevc.slices import IRAP, HevcHeader
from streamconceal.bitstream.model import CodedPicture, Slice

# CABAC forbids this initial value of ivlOffset (9.3.2.5), so the decoder writes no block.
_UNDECODABLE_SLICE_DATA = b"\xff\xff\xff\x80"


def make_empty_first_slice(header: HevcHeader) -> bytes:
    return make_slice_nal_unit(replace(header, slice_type="I"), 0, _UNDECODABLE_SLICE_DATA)


def make_placeholder(header: HevcHeader, parameter_sets: tuple[bytes, ...]) -> CodedPicture[HevcHeader]:
    header = replace(header, recovery_frame_count=None)
    slices = [Slice(header, make_empty_first_slice(header), 0)]
    return CodedPicture(header, slices, parameter_sets=parameter_sets, is_placeholder=True)


def make_reference_frame(
    template: CodedPicture[HevcHeader],
    nal_unit_type: int,
    poc_lsb: int,
    retained_deltas: Iterable[int],
    *,
    is_predicted: bool = False,
) -> CodedPicture[HevcHeader]:
    """Return a reference placeholder whose RPS contains the delta POCs in `retained_deltas`."""
    sps = template.header.pps.sps
    poc_lsb %= template.header.max_poc_lsb
    delta_pocs = sorted(retained_deltas, key=abs)
    distances_by_direction = (
        [-delta_poc for delta_poc in delta_pocs if delta_poc < 0],
        [delta_poc for delta_poc in delta_pocs if delta_poc > 0],
    )
    is_predicted = is_predicted and bool(delta_pocs) and nal_unit_type not in IRAP
    bits = (
        u(sps.log2_max_pic_order_cnt_lsb, poc_lsb)
        + "0"
        + "0" * bool(sps.short_term_ref_pic_sets)
        + ue(len(distances_by_direction[0]))
        + ue(len(distances_by_direction[1]))
    )
    for distances in distances_by_direction:
        bits += "".join(
            ue(distance - previous_distance - 1) + u(1, is_predicted)
            for previous_distance, distance in zip([0, *distances], distances, strict=False)
        )
    if sps.long_term_ref_pics is not None:
        bits += ue(0) * (1 + bool(sps.long_term_ref_pics))
    header = replace(
        template.header,
        slice_type="I" if not is_predicted else "B" if distances_by_direction[1] else "P",
        nal_unit_type=nal_unit_type,
        temporal_id=0,
        poc_lsb=poc_lsb,
        is_reference=True,
        is_poc_base=True,
        resets_poc=False,
        is_output=True,
        short_term_rps=tuple((delta_poc, is_predicted) for delta_poc in delta_pocs),
        long_term_rps=(),
        reference_bits=bits + u(sps.temporal_mvp_enabled, is_predicted),
    )
    return make_placeholder(header, template.parameter_sets)
