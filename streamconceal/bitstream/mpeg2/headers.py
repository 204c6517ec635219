"""Parsing and writing of picture headers and picture coding extensions (6.2.3)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamconceal.bitstream.bits import BitReader, BitstreamError, pack_bits, u
from streamconceal.bitstream.geometry import Geometry
from streamconceal.bitstream.model import CodedPicture, PictureHeader, Slice

PICTURE_START_CODE = 0x00
MAX_SLICE_START_CODE = 0xAF
USER_DATA_START_CODE = 0xB2
SEQUENCE_HEADER_CODE = 0xB3
EXTENSION_START_CODE = 0xB5
GROUP_START_CODE = 0xB8
PICTURE_CODING_EXTENSION_ID = 8
TEMPORAL_REFERENCE_MODULUS = 1024
_FRAME_PICTURE = 3
_UNUSED_F_CODE = 15
# quantiser_scale_code 0 is forbidden, so the decoder starts the picture but decodes no macroblock.
_EMPTY_SLICE = b"\x01\x00\x7f\xff\xff"


@dataclass(kw_only=True, slots=True)
class Mpeg2Header(PictureHeader):
    units: list[bytes]
    """The picture header, followed by its extensions and user data."""
    f_codes: tuple[int, ...]
    """The forward and backward f_code values, each horizontal and then vertical."""
    intra_dc_precision: int
    coding_extension_bits: str
    """The bits of the picture coding extension from top_field_first to progressive_frame."""

    @property
    def header_units(self) -> list[bytes]:
        return self.units


def is_progressive_sequence(parameter_sets: Sequence[bytes]) -> bool:
    sequence_extension = parameter_sets[1]
    return bool(sequence_extension[2] & 0x08)


def _count_fields(coding_extension_bits: str, progressive_sequence: bool) -> int:
    top_field_first, repeat_first_field = int(coding_extension_bits[0]), int(coding_extension_bits[6])
    return 2 + repeat_first_field * (2 + 2 * top_field_first if progressive_sequence else 1)


def parse_picture_header(
    picture: bytes, extension: bytes, geometry: Geometry, progressive_sequence: bool
) -> Mpeg2Header:
    reader = BitReader(picture[1:5])
    temporal_reference, picture_coding_type = reader.u(10), reader.u(3)
    reader = BitReader(extension[1:6])
    reader.skip_bits(4)
    f_codes, intra_dc_precision, picture_structure = (
        tuple(reader.u(4) for _ in range(4)),
        reader.u(2),
        reader.u(2),
    )
    coding_extension_bits = u(9, reader.u(9))
    if not 1 <= picture_coding_type <= 3 or not picture_structure:
        raise BitstreamError(
            f"picture_coding_type and picture_structure must be from 1 to 3,"
            f" got {picture_coding_type} and {picture_structure}"
        )
    parity = None if picture_structure == _FRAME_PICTURE else picture_structure - 1
    return Mpeg2Header(
        geometry=geometry,
        slice_type="IPB"[picture_coding_type - 1],
        picture_key=object(),
        frame_key=(temporal_reference, picture_coding_type == 3),
        is_reference=picture_coding_type != 3,
        poc_lsb=temporal_reference,
        max_poc_lsb=TEMPORAL_REFERENCE_MODULUS,
        recovery_frame_count=0 if picture_coding_type == 1 else None,
        parity=parity,
        is_interlaced=coding_extension_bits[8] == "0",
        top_field_first=coding_extension_bits[0] == "1" if parity is None else parity == 0,
        field_count=_count_fields(coding_extension_bits, progressive_sequence),
        units=[picture, extension],
        f_codes=f_codes,
        intra_dc_precision=intra_dc_precision,
        coding_extension_bits=coding_extension_bits,
    )


def rewrite_header(
    template: Mpeg2Header,
    slice_type: str,
    temporal_reference: int,
    parity: int | None,
    f_codes: tuple[int, ...],
) -> Mpeg2Header:
    direction_count = "IPB".index(slice_type)
    f_codes = (*f_codes[: 2 * direction_count], *[_UNUSED_F_CODE] * (4 - 2 * direction_count))
    picture = (
        u(10, temporal_reference % TEMPORAL_REFERENCE_MODULUS)
        + u(3, direction_count + 1)
        + "1" * 16
        + "0111" * direction_count
        + "0"
    )
    extension = (
        u(4, PICTURE_CODING_EXTENSION_ID)
        + "".join(u(4, f_code) for f_code in f_codes)
        + u(2, template.intra_dc_precision)
    )
    extension += u(2, _FRAME_PICTURE if parity is None else parity + 1) + template.coding_extension_bits + "0"
    units = [
        bytes([PICTURE_START_CODE]) + pack_bits(picture),
        bytes([EXTENSION_START_CODE]) + pack_bits(extension),
    ]
    return replace(
        template,
        slice_type=slice_type,
        poc_lsb=temporal_reference % TEMPORAL_REFERENCE_MODULUS,
        is_reference=slice_type != "B",
        resets_poc=False,
        recovery_frame_count=None,
        parity=parity,
        units=units,
        f_codes=f_codes,
    )


def make_placeholder(
    template: CodedPicture[Mpeg2Header], slice_type: str, temporal_reference: int, parity: int | None
) -> CodedPicture[Mpeg2Header]:
    header = rewrite_header(template.header, slice_type, temporal_reference, parity, (1, 1, 1, 1))
    return CodedPicture(
        header, [Slice(header, _EMPTY_SLICE, 0)], parameter_sets=template.parameter_sets, is_placeholder=True
    )
