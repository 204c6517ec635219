"""Removal of the data that follows a frame and belongs to a later frame whose picture header was lost."""

import re

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.mpeg2.headers import MAX_SLICE_START_CODE, PICTURE_START_CODE

# The picture, slice, user data, sequence header, extension and group start codes.
_START_CODE_PATTERN = re.compile(START_CODE + rb"[\x00-\xaf\xb2\xb3\xb5\xb8]")


def trim_frame(data: bytes, *, is_field_pair: bool) -> bytes:
    """Return `data` up to the end of its first frame. A decoder would write later slices into that frame."""
    slice_vertical_position = 0
    for match in _START_CODE_PATTERN.finditer(data):
        start_code = match[0][-1]
        if PICTURE_START_CODE < start_code <= MAX_SLICE_START_CODE:
            if start_code < slice_vertical_position:
                return data[: match.start()]
            slice_vertical_position = start_code
        elif slice_vertical_position:
            if not (is_field_pair and start_code == PICTURE_START_CODE):
                return data[: match.start()]
            slice_vertical_position, is_field_pair = 0, False
    return data
