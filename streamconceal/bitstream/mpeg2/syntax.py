"""The `Syntax` implementation for MPEG-2."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from streamconceal.bitstream import sei
from streamconceal.bitstream.bits import BitReader, BitstreamError, PictureTooLargeError
from streamconceal.bitstream.geometry import BLOCK_SIZE, Geometry
from streamconceal.bitstream.model import (
    CodedPicture,
    ConfigurationLayout,
    NalPosition,
    Slice,
    StaticMaskCallback,
)
from streamconceal.bitstream.mpeg2 import headers
from streamconceal.bitstream.mpeg2.headers import (
    EXTENSION_START_CODE,
    GROUP_START_CODE,
    MAX_SLICE_START_CODE,
    PICTURE_START_CODE,
    SEQUENCE_HEADER_CODE,
    USER_DATA_START_CODE,
    Mpeg2Header,
)
from streamconceal.bitstream.mpeg2.references import Mpeg2ReferenceTracker

_SEQUENCE_EXTENSION_ID = 1
_MIN_SEQUENCE_HEADER_SIZE = 9
_MAX_HEIGHT = 2800
_MAX_HEADER_UNITS = 64
_CANDIDATE_F_CODES = range(1, 7)


def _is_sequence_extension(unit: bytes) -> bool:
    return len(unit) > 1 and (unit[0], unit[1] >> 4) == (EXTENSION_START_CODE, _SEQUENCE_EXTENSION_ID)


def _is_unpaired_sequence_header(unit: bytes, next_unit: bytes) -> bool:
    return unit[0] == SEQUENCE_HEADER_CODE and not _is_sequence_extension(next_unit)


def has_unpaired_sequence_header(units: Sequence[bytes]) -> bool:
    """Return whether the last sequence header in `units` lacks its extension, which signals MPEG-1."""
    pairs = [pair for pair in pairwise([*units, b""]) if pair[0][0] == SEQUENCE_HEADER_CODE]
    return bool(pairs) and _is_unpaired_sequence_header(*pairs[-1])


class Mpeg2Syntax:
    name = "mpeg2video"
    default_poc_step = 1
    has_anonymous_slices = True
    can_overrun_truncation = False
    has_replacement_slices = False
    key_frame_pattern = re.compile(rb"\x00\x00\x01[\xb3\xb8]")
    configuration_layout: ConfigurationLayout | None = None
    decoder_options: Mapping[str, str] = {}
    allocates_substitutes_first = False
    has_error_resilience = True
    has_direct_prediction = False
    extra_lookahead_pass_count = 0
    has_field_packets = False
    has_closed_gop_at_reset = False

    def __init__(self) -> None:
        self.parameter_sets: tuple[bytes, ...] = ()
        self._geometry: Geometry | None = None
        self._sequence_header: bytes | None = None
        self._picture_header: bytes | None = None
        """This header and `_sequence_header` are stored until their extensions are parsed."""
        self._header: Mpeg2Header | None = None
        self._is_in_picture_header = self._starts_gop = self._closed_gop = False
        self._last_header_by_type: dict[str, Mpeg2Header] = {}
        """The most recent header of each picture type."""

    def is_delimiter(self, data: bytes) -> bool:
        return False

    def is_slice(self, data: bytes) -> bool:
        return PICTURE_START_CODE < data[0] <= MAX_SLICE_START_CODE

    def is_dolby_vision_rpu(self, data: bytes) -> bool:
        return False

    def parse_sei_messages(self, data: bytes) -> list[tuple[int, bytes]]:
        is_atsc = data[0] == USER_DATA_START_CODE and data[1:5] in sei.ATSC_IDS
        return [(sei.REGISTERED_USER_DATA, sei.ATSC_PREFIX + data[1:])] if is_atsc else []

    def make_sei_units(self, messages: Sequence[tuple[int, bytes]]) -> list[bytes]:
        return [
            bytes([USER_DATA_START_CODE]) + payload.removeprefix(sei.ATSC_PREFIX)
            for _, payload in messages
            if payload.startswith(sei.ATSC_PREFIX)
        ]

    def is_picture_start(self, data: bytes) -> bool:
        return data[0] == EXTENSION_START_CODE and (
            int.from_bytes(data[1:2]) >> 4 == headers.PICTURE_CODING_EXTENSION_ID
        )

    def handle_gap(self) -> None:
        self._sequence_header = self._picture_header = None
        self._is_in_picture_header = False

    def parse_nal_unit(self, data: bytes) -> Slice[Mpeg2Header] | NalPosition:
        start_code = data[0]
        if self.is_slice(data):
            return self._parse_slice(data)
        if start_code in (PICTURE_START_CODE, SEQUENCE_HEADER_CODE, GROUP_START_CODE):
            # The previous picture has ended, so later slices cannot use its header if their own is lost.
            self._header, self._is_in_picture_header = None, False
            self._picture_header = data if start_code == PICTURE_START_CODE else None
            self._sequence_header = data if start_code == SEQUENCE_HEADER_CODE else None
            self._starts_gop |= start_code == GROUP_START_CODE
            self._closed_gop = (
                bool(BitReader(data[4:5]).u(2) & 1) if start_code == GROUP_START_CODE else self._closed_gop
            )
            return NalPosition.NEW_PICTURE
        if start_code not in (EXTENSION_START_CODE, USER_DATA_START_CODE):
            return NalPosition.DISCARD
        extension_id = BitReader(data[1:2]).u(4) if start_code == EXTENSION_START_CODE else None
        if extension_id == headers.PICTURE_CODING_EXTENSION_ID:
            self._parse_picture_coding_extension(data)
        elif self._is_in_picture_header and self._header:
            self._header.units += [data] * (len(self._header.units) < _MAX_HEADER_UNITS)
        else:
            self._parse_sequence_extension(data, extension_id)
            return NalPosition.BEFORE_PICTURE
        return NalPosition.DISCARD

    def _parse_sequence_extension(self, data: bytes, extension_id: int | None) -> None:
        if self._sequence_header is None or extension_id is None:
            return
        if extension_id != _SEQUENCE_EXTENSION_ID:
            self.parameter_sets = (*self.parameter_sets[:2], data)
            return
        if len(self._sequence_header) < _MIN_SEQUENCE_HEADER_SIZE:
            raise BitstreamError("the sequence header is truncated")
        header_reader, extension_reader = BitReader(self._sequence_header[1:4]), BitReader(data[1:4])
        progressive_sequence = extension_reader.u(13) & 1
        extension_reader.skip_bits(2)
        width, height = (
            header_reader.u(12) | extension_reader.u(2) << 12,
            header_reader.u(12) | extension_reader.u(2) << 12,
        )
        if height > _MAX_HEIGHT:
            raise PictureTooLargeError(
                f"the picture size {width}x{height} is above the limit of {_MAX_HEIGHT} lines"
            )
        right, bottom = (
            -width % BLOCK_SIZE,
            -height % (BLOCK_SIZE if progressive_sequence else 2 * BLOCK_SIZE),
        )
        self._geometry = Geometry(width + right, height + bottom, (0, right, 0, bottom))
        self.parameter_sets = (self._sequence_header, data)

    def _parse_picture_coding_extension(self, extension: bytes) -> None:
        picture, self._picture_header = self._picture_header, None
        if picture is None or self._geometry is None:
            raise BitstreamError("the sequence header is missing")
        header = headers.parse_picture_header(
            picture, extension, self._geometry, headers.is_progressive_sequence(self.parameter_sets)
        )
        self._header = self._last_header_by_type[header.slice_type] = header
        header.is_decodable_leading, self._is_in_picture_header = self._closed_gop, True

    def _parse_slice(self, data: bytes) -> Slice[Mpeg2Header]:
        if self._header is None:
            raise BitstreamError("the picture header is missing")
        if self._is_in_picture_header:
            self._header.resets_poc, self._starts_gop, self._is_in_picture_header = (
                self._starts_gop,
                False,
                False,
            )
        row, geometry = data[0] - 1, self._header.geometry
        if row >= geometry.row_count // (1 if self._header.parity is None else 2):
            raise BitstreamError(f"slice_vertical_position {data[0]} is outside the picture")
        return Slice(self._header, data, row * geometry.column_count)

    def get_nal_units(self, picture: CodedPicture[Mpeg2Header]) -> list[bytes]:
        # The prefix may contain the headers of pictures whose slices were all lost.
        # A sequence header whose extension was lost would switch the decoder to MPEG-1 and 4:2:0.
        prefix = (
            unit
            for unit, next_unit in pairwise([*picture.prefix, b""])
            if unit[0] != PICTURE_START_CODE and not _is_unpaired_sequence_header(unit, next_unit)
        )
        return [*prefix, *picture.header.units, *(coded_slice.data for coded_slice in picture.slices)]

    def fill_lost_slices(
        self,
        picture: CodedPicture[Mpeg2Header],
        first_lost_blocks: Sequence[int | None],
        get_static_mask: StaticMaskCallback,
    ) -> list[bytes]:
        return self.get_nal_units(picture)

    def make_placeholder(self, picture: CodedPicture[Mpeg2Header]) -> CodedPicture[Mpeg2Header]:
        return headers.make_placeholder(
            picture, picture.header.slice_type, picture.header.poc_lsb, picture.header.parity
        )

    def make_standalone(
        self, picture: CodedPicture[Mpeg2Header]
    ) -> tuple[list[CodedPicture[Mpeg2Header]], CodedPicture[Mpeg2Header]]:
        return [headers.make_placeholder(picture, "I", 0, None)] * "IPB".index(
            picture.header.slice_type
        ), picture

    def make_orphan_candidates(self, picture: CodedPicture[Mpeg2Header]) -> list[CodedPicture[Mpeg2Header]]:
        """Return the candidates by likelihood: the last P header, the last I header, then other f_codes."""
        placeholder_header = picture.header
        intra_header, predicted_header = (
            self._last_header_by_type.get(slice_type, placeholder_header) for slice_type in "IP"
        )
        candidates = (
            [(predicted_header, "P", predicted_header.f_codes)] if predicted_header.slice_type == "P" else []
        )
        candidates.append((intra_header, "I", ()))
        candidates += [(predicted_header, "P", (f_code, f_code)) for f_code in _CANDIDATE_F_CODES]
        distinct_candidates = {
            (slice_type, f_codes[:2]): template for template, slice_type, f_codes in candidates
        }
        return [
            replace(
                picture,
                header=headers.rewrite_header(
                    replace(template, geometry=placeholder_header.geometry),
                    slice_type,
                    placeholder_header.poc_lsb,
                    None,
                    f_codes,
                ),
                slices=picture.orphan_slices,
                orphan_slices=[],
                is_placeholder=False,
            )
            for (slice_type, f_codes), template in distinct_candidates.items()
        ]

    def create_reference_tracker(self) -> Mpeg2ReferenceTracker:
        return Mpeg2ReferenceTracker()
