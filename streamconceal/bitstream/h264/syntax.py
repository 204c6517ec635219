"""The `Syntax` implementation for H.264."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from streamconceal.bitstream import sei
from streamconceal.bitstream.bits import BitReader, BitstreamError
from streamconceal.bitstream.h264 import placeholders
from streamconceal.bitstream.h264.parameter_sets import H264Pps, H264Sps, parse_pps, parse_sps
from streamconceal.bitstream.h264.references import H264ReferenceTracker
from streamconceal.bitstream.h264.slices import IDR, H264Header, parse_slice
from streamconceal.bitstream.model import (
    CodedPicture,
    ConfigurationLayout,
    NalPosition,
    Slice,
    StaticMaskCallback,
)

_NON_IDR, _PARTITION_A = 1, 2
_SEI, _SPS, _PPS, _AUD, _END_OF_SEQUENCE, _END_OF_STREAM = range(6, 12)
_TOP_FIELD_FIRST_BY_PIC_STRUCT = {3: True, 4: False, 5: True, 6: False}
_FIELD_COUNT_BY_PIC_STRUCT = {5: 3, 6: 3, 7: 4, 8: 6}


class H264Syntax:
    name = "h264"
    default_poc_step = 2
    has_anonymous_slices = False
    can_overrun_truncation = True
    has_replacement_slices = False
    key_frame_pattern = re.compile(rb"\x00\x00\x01(?:[\x25\x45\x65\x27\x47\x67]|\x06\x06)")
    configuration_layout: ConfigurationLayout | None = ConfigurationLayout((1,), 4, None)
    # Otherwise the decoder infers the reorder depth by dropping the first out-of-order frames.
    decoder_options: Mapping[str, str] = {"strict": "strict"}
    allocates_substitutes_first = True
    has_error_resilience = True
    has_direct_prediction = True
    extra_lookahead_pass_count = 0
    has_field_packets = True
    has_closed_gop_at_reset = True

    def __init__(self) -> None:
        self.parameter_sets: tuple[bytes, ...] = ()
        self._raw_parameter_sets: dict[tuple[int, int], bytes] = {}
        self._sps_by_id: dict[int, H264Sps] = {}
        self._pps_by_id: dict[int, H264Pps] = {}
        self._sei_messages: dict[int, bytes] = {}
        self._unwrapped_frame_num = 0
        """FrameNumOffset plus frame_num, which pic_order_cnt_type 1 needs."""

    @property
    def parsed_parameter_sets(self) -> tuple[dict[int, H264Sps], dict[int, H264Pps]]:
        return self._sps_by_id, self._pps_by_id

    def is_delimiter(self, data: bytes) -> bool:
        return data[0] & 0x1F == _AUD

    def is_slice(self, data: bytes) -> bool:
        return data[0] & 0x1F in (_NON_IDR, IDR)

    def is_dolby_vision_rpu(self, data: bytes) -> bool:
        return False

    def parse_sei_messages(self, data: bytes) -> list[tuple[int, bytes]]:
        return list(sei.parse_messages(data[1:])) if data[0] & 0x1F == _SEI else []

    def make_sei_units(self, messages: Sequence[tuple[int, bytes]]) -> list[bytes]:
        return [sei.NAL_HEADERS[self.name] + sei.serialize_messages(messages)]

    def is_picture_start(self, data: bytes) -> bool:
        # A leading 1 bit is first_mb_in_slice 0.
        return self.is_slice(data) and data[1:2] >= b"\x80"

    def handle_gap(self) -> None:
        self._sei_messages = {}

    def parse_nal_unit(self, data: bytes) -> Slice[H264Header] | NalPosition:
        nal_unit_type = data[0] & 0x1F
        if data[0] & 0x80:
            raise BitstreamError("forbidden_zero_bit of a NAL unit must be 0, got 1")
        if self.is_slice(data):
            return self._parse_slice(data)
        if nal_unit_type == _PARTITION_A:
            raise BitstreamError("data partitioning is not supported")
        if nal_unit_type in (_SPS, _PPS):
            self._parse_parameter_set(nal_unit_type, data.rstrip(b"\0"))
        elif nal_unit_type == _SEI:
            self._sei_messages.update(sei.parse_messages(data[1:]))
        elif nal_unit_type != _AUD:
            return (
                NalPosition.AFTER_PICTURE
                if nal_unit_type in (_END_OF_SEQUENCE, _END_OF_STREAM)
                else NalPosition.DISCARD
            )
        return NalPosition.BEFORE_PICTURE if nal_unit_type in (_SPS, _PPS) else NalPosition.NEW_PICTURE

    def _parse_parameter_set(self, nal_unit_type: int, data: bytes) -> None:
        parsed = parse_sps(data) if nal_unit_type == _SPS else parse_pps(data)
        if isinstance(parsed, H264Sps):
            parameter_set_id = parsed.seq_parameter_set_id
            self._sps_by_id[parameter_set_id] = parsed
        else:
            parameter_set_id = parsed.pic_parameter_set_id
            self._pps_by_id[parameter_set_id] = parsed
        self._raw_parameter_sets[nal_unit_type, parameter_set_id] = data
        self.parameter_sets = tuple(self._raw_parameter_sets[key] for key in sorted(self._raw_parameter_sets))

    def _parse_slice(self, data: bytes) -> Slice[H264Header] | NalPosition:
        coded_slice = parse_slice(data, self._sps_by_id, self._pps_by_id)
        header = coded_slice.header
        if header.is_redundant:
            return NalPosition.DISCARD
        self._derive_poc(header)
        header.recovery_frame_count = 0 if header.is_idr else None
        messages, self._sei_messages = self._sei_messages, {}
        with suppress(BitstreamError):
            if sei.RECOVERY_POINT in messages:
                header.recovery_frame_count = BitReader(messages[sei.RECOVERY_POINT][:8]).ue()
            if header.sps.pic_struct_bit_offset is not None and sei.PICTURE_TIMING in messages:
                timing_reader = BitReader(messages[sei.PICTURE_TIMING][:16])
                timing_reader.skip_bits(header.sps.pic_struct_bit_offset)
                pic_struct = timing_reader.u(4)
                header.top_field_first = _TOP_FIELD_FIRST_BY_PIC_STRUCT.get(
                    pic_struct, header.top_field_first
                )
                header.field_count = _FIELD_COUNT_BY_PIC_STRUCT.get(pic_struct, 2)
        return coded_slice

    def _derive_poc(self, header: H264Header) -> None:
        """Derive the POC from frame_num for pic_order_cnt_type 1 and 2 (8.2.1.2, 8.2.1.3)."""
        sps = header.sps
        max_frame_num = 1 << sps.log2_max_frame_num
        self._unwrapped_frame_num += (header.frame_num - self._unwrapped_frame_num) % max_frame_num
        if sps.pic_order_cnt_type == 2:
            header.poc_lsb = 2 * header.frame_num - (not header.is_reference)
            header.max_poc_lsb = 2 * max_frame_num
        elif sps.poc_cycle:
            abs_frame_num = 0 if header.is_idr else self._unwrapped_frame_num - (not header.is_reference)
            offsets = sps.poc_cycle.offset_for_ref_frame
            cycle_count, frame_num_in_cycle = divmod(max(abs_frame_num, 0), len(offsets) or 1)
            header.poc_lsb += cycle_count * sum(offsets) + sum(offsets[:frame_num_in_cycle])
            header.poc_lsb += (not header.is_reference) * sps.poc_cycle.offset_for_non_ref_pic
            header.poc_lsb += (header.parity == 1) * sps.poc_cycle.offset_for_top_to_bottom_field
            header.max_poc_lsb = 1 << 32
        if header.resets_poc:
            self._unwrapped_frame_num = 0
            header.poc_lsb *= header.is_idr

    def get_nal_units(self, picture: CodedPicture[H264Header]) -> list[bytes]:
        return [*picture.prefix, *(coded_slice.data for coded_slice in picture.slices), *picture.suffix]

    def fill_lost_slices(
        self,
        picture: CodedPicture[H264Header],
        first_lost_blocks: Sequence[int | None],
        get_static_mask: StaticMaskCallback,
    ) -> list[bytes]:
        return self.get_nal_units(picture)

    def make_placeholder(self, picture: CodedPicture[H264Header]) -> CodedPicture[H264Header]:
        return placeholders.make_placeholder(picture.header, picture.parameter_sets)

    def make_standalone(
        self, picture: CodedPicture[H264Header]
    ) -> tuple[list[CodedPicture[H264Header]], CodedPicture[H264Header]]:
        header = picture.header
        if all(coded_slice.header.slice_type == "I" for coded_slice in picture.slices):
            return [], picture
        # The decoder substitutes this frame for every missing reference.
        return [placeholders.make_reference_frame(picture, header.frame_num - 1, header.poc_lsb - 2)], picture

    def make_orphan_candidates(self, picture: CodedPicture[H264Header]) -> list[CodedPicture[H264Header]]:
        return []

    def create_reference_tracker(self) -> H264ReferenceTracker:
        return H264ReferenceTracker()
