"""The `Syntax` implementation for HEVC."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from streamconceal.bitstream import sei
from streamconceal.bitstream.bits import BitReader, BitstreamError
from streamconceal.bitstream.hevc import placeholders
from streamconceal.bitstream.hevc.parameter_sets import HevcPps, parse_pps, parse_pps_ids, parse_sps
from streamconceal.bitstream.hevc.references import HevcReferenceTracker
from streamconceal.bitstream.hevc.replacement_slices import generate_replacement_slices
from streamconceal.bitstream.hevc.slices import CRA, IRAP, LEADING, RASL, TRAIL_R, HevcHeader, parse_slice
from streamconceal.bitstream.model import (
    CodedPicture,
    ConfigurationLayout,
    NalPosition,
    Slice,
    StaticMaskCallback,
)

_VPS, _SPS, _PPS, _AUD, _END_OF_SEQUENCE, _END_OF_STREAM, _FILLER_DATA, _PREFIX_SEI = range(32, 40)
_SUFFIX_SEI, _DOLBY_VISION_RPU = 40, 62


def _get_nal_unit_type(data: bytes) -> int:
    return data[0] >> 1 & 0x3F


class HevcSyntax:
    name = "hevc"
    default_poc_step = 1
    has_anonymous_slices = False
    can_overrun_truncation = True
    has_replacement_slices = True
    key_frame_pattern = re.compile(rb"\x00\x00\x01[\x20-\x2a\x40]\x01")
    # Early muxers wrote configurationVersion 0.
    configuration_layout: ConfigurationLayout | None = ConfigurationLayout(
        (0, 1), 21, (_VPS, _SPS, _PPS, _PREFIX_SEI, _SUFFIX_SEI)
    )
    decoder_options: Mapping[str, str] = {}
    allocates_substitutes_first = False
    has_error_resilience = False
    has_direct_prediction = False
    # Temporal MVP errors differ between passes, so averaging with one more pass reduces them.
    extra_lookahead_pass_count = 1
    has_field_packets = False
    has_closed_gop_at_reset = False

    def __init__(self) -> None:
        self.parameter_sets: tuple[bytes, ...] = ()
        self._raw_parameter_sets: dict[tuple[int, int], bytes] = {}
        self._previous_header: HevcHeader | None = None
        self._recovery_poc_count: int | None = None
        self._follows_end_of_sequence = self._skips_rasl = False

    def is_delimiter(self, data: bytes) -> bool:
        return _get_nal_unit_type(data) == _AUD

    def is_slice(self, data: bytes) -> bool:
        return _get_nal_unit_type(data) <= max(RASL) or _get_nal_unit_type(data) in IRAP

    def is_dolby_vision_rpu(self, data: bytes) -> bool:
        return data[0] >> 1 == _DOLBY_VISION_RPU

    def parse_sei_messages(self, data: bytes) -> list[tuple[int, bytes]]:
        return list(sei.parse_messages(data[2:])) if data[0] >> 1 == _PREFIX_SEI else []

    def make_sei_units(self, messages: Sequence[tuple[int, bytes]]) -> list[bytes]:
        return [sei.NAL_HEADERS[self.name] + sei.serialize_messages(messages)]

    def is_picture_start(self, data: bytes) -> bool:
        # The first bit after the NAL unit header is first_slice_segment_in_pic_flag.
        return self.is_slice(data) and data[2:3] >= b"\x80"

    def handle_gap(self) -> None:
        # The gap may have contained the IRAP picture that makes RASL pictures decodable.
        self._recovery_poc_count, self._skips_rasl = None, False

    def parse_nal_unit(self, data: bytes) -> Slice[HevcHeader] | NalPosition:
        if len(data) < 2 or data[0] & 0x80:
            raise BitstreamError("a NAL unit header is truncated or has forbidden_zero_bit set")
        nal_unit_type = _get_nal_unit_type(data)
        if data[0] & 1 or data[1] >> 3 or nal_unit_type == _FILLER_DATA:
            return NalPosition.DISCARD  # only the base layer is decoded
        if self.is_slice(data):
            return self._parse_slice(data)
        if nal_unit_type in (_VPS, _SPS, _PPS):
            self._parse_parameter_set(nal_unit_type, data.rstrip(b"\0"))
        elif nal_unit_type == _PREFIX_SEI and (
            recovery_point := dict(sei.parse_messages(data[2:])).get(sei.RECOVERY_POINT)
        ):
            with suppress(BitstreamError):
                self._recovery_poc_count = max(BitReader(recovery_point[:8]).se(), 0)
        self._follows_end_of_sequence |= nal_unit_type in (_END_OF_SEQUENCE, _END_OF_STREAM)
        if nal_unit_type == _AUD:
            return NalPosition.NEW_PICTURE
        is_prefix = nal_unit_type in (_VPS, _SPS, _PPS, _PREFIX_SEI)
        return NalPosition.BEFORE_PICTURE if is_prefix else NalPosition.AFTER_PICTURE

    def _parse_parameter_set(self, nal_unit_type: int, data: bytes) -> None:
        if nal_unit_type == _VPS:
            parameter_set_id = BitReader(data[2:3]).u(4)
        else:
            parameter_set_id = (
                parse_sps(data).sps_seq_parameter_set_id if nal_unit_type == _SPS else parse_pps_ids(data)[0]
            )
        self._raw_parameter_sets[nal_unit_type, parameter_set_id] = data
        self.parameter_sets = tuple(self._raw_parameter_sets[key] for key in sorted(self._raw_parameter_sets))

    def _find_pps(self, pps_id: int) -> HevcPps:
        pps = self._raw_parameter_sets.get((_PPS, pps_id))
        sps = self._raw_parameter_sets.get((_SPS, parse_pps_ids(pps)[1])) if pps else None
        if pps is None or sps is None:
            raise BitstreamError("the parameter sets are missing")
        return parse_pps(pps, sps)

    def _parse_slice(self, data: bytes) -> Slice[HevcHeader]:
        coded_slice = parse_slice(data, self._find_pps, self._previous_header)
        header = coded_slice.header
        if header.nal_unit_type in IRAP and coded_slice.first_block == 0:
            header.resets_poc |= self._follows_end_of_sequence
            self._skips_rasl, self._follows_end_of_sequence = (
                header.resets_poc or self._previous_header is None,
                False,
            )
        elif header.recovery_frame_count is None:
            header.recovery_frame_count = self._recovery_poc_count
        self._skips_rasl &= header.nal_unit_type in IRAP or header.nal_unit_type in LEADING
        header.is_output &= not (header.nal_unit_type in RASL and self._skips_rasl)
        self._previous_header, self._recovery_poc_count = header, None
        return coded_slice

    def get_nal_units(self, picture: CodedPicture[HevcHeader]) -> list[bytes]:
        first_slices = (
            [placeholders.make_empty_first_slice(picture.header)] if picture.slices[0].first_block else []
        )
        return [
            *picture.prefix,
            *first_slices,
            *(coded_slice.data for coded_slice in picture.slices),
            *picture.suffix,
        ]

    def fill_lost_slices(
        self,
        picture: CodedPicture[HevcHeader],
        first_lost_blocks: Sequence[int | None],
        get_static_mask: StaticMaskCallback,
    ) -> list[bytes]:
        header = picture.header
        if not (header.is_reference and header.pps.sps.temporal_mvp_enabled):
            return self.get_nal_units(picture)
        if picture.is_placeholder:
            return list(generate_replacement_slices(header, 0, header.block_count, get_static_mask))
        nal_units = list(
            generate_replacement_slices(header, 0, picture.slices[0].first_block, get_static_mask)
        )
        for coded_slice, first_lost_block, stop_block in zip(
            picture.slices, first_lost_blocks, picture.slice_ends, strict=True
        ):
            # The CTU in which the loss starts is not replaced, to retain its intact blocks.
            nal_units += [
                coded_slice.data,
                *(
                    ()
                    if first_lost_block is None
                    else generate_replacement_slices(
                        coded_slice.header,
                        max(first_lost_block, coded_slice.first_block + 1),
                        stop_block,
                        get_static_mask,
                    )
                ),
            ]
        return [*picture.prefix, *nal_units, *picture.suffix]

    def make_placeholder(self, picture: CodedPicture[HevcHeader]) -> CodedPicture[HevcHeader]:
        return placeholders.make_placeholder(picture.header, picture.parameter_sets)

    def make_standalone(
        self, picture: CodedPicture[HevcHeader]
    ) -> tuple[list[CodedPicture[HevcHeader]], CodedPicture[HevcHeader]]:
        header = picture.header
        reference_pocs = [
            header.poc_lsb + delta_poc for delta_poc, is_used in header.short_term_rps if is_used
        ]
        references = [
            placeholders.make_reference_frame(
                picture, TRAIL_R, poc, [retained_poc - poc for retained_poc in reference_pocs[:index]]
            )
            for index, poc in enumerate(reference_pocs)
        ]
        if header.nal_unit_type in RASL:
            # A new decoder skips RASL pictures. A trailing picture has the same slice header syntax.
            slices = [
                replace(coded_slice, data=bytes([TRAIL_R << 1]) + coded_slice.data[1:])
                for coded_slice in picture.slices
            ]
            picture = replace(picture, header=replace(header, nal_unit_type=TRAIL_R), slices=slices)
        return ([] if header.nal_unit_type == CRA else references), picture

    def make_orphan_candidates(self, picture: CodedPicture[HevcHeader]) -> list[CodedPicture[HevcHeader]]:
        return []

    def create_reference_tracker(self) -> HevcReferenceTracker:
        return HevcReferenceTracker()
