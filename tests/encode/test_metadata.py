"""Tests of caption and HDR metadata insertion."""

import pytest

from streamconceal.bitstream import sei
from streamconceal.bitstream.bits import START_CODE
from streamconceal.encode.metadata import MetadataCopier, insert_captions

DELIMITERS = {"h264": b"\x09\xf0", "hevc": b"\x46\x01\x50"}
SLICES = {"h264": b"\x65\x88\x84", "hevc": b"\x26\x01\xaf"}
CC_ENTRY = b"\xfc\x94\x2c"
CONTENT_LIGHT_LEVEL = (144, b"\x03\xe8\x01\x90")


@pytest.mark.parametrize("codec", SLICES)
@pytest.mark.parametrize(("entry_count", "expected_counts"), [(1, [1]), (31, [31]), (33, [31, 2])])
def test_captions_precede_first_slice_with_at_most_31_entries_per_message(
    codec, entry_count, expected_counts
):
    original = [b"\0", DELIMITERS[codec], SLICES[codec], SLICES[codec]]
    nal_units = insert_captions(START_CODE.join(original), CC_ENTRY * entry_count, codec).split(START_CODE)
    body = nal_units.pop(2).removeprefix(sei.NAL_HEADERS[codec])
    assert nal_units == original
    assert list(sei.parse_messages(body)) == [
        (4, b"\xb5\x00\x31GA94\x03" + bytes([0xC0 | count, 0xFF]) + CC_ENTRY * count + b"\xff")
        for count in expected_counts
    ]


@pytest.mark.parametrize("codec", SLICES)
@pytest.mark.parametrize("is_key_frame", [False, True])
def test_persistent_message_is_repeated_only_in_key_frames(codec, is_key_frame):
    copier, body = MetadataCopier("h264", codec), sei.serialize_messages([CONTENT_LIGHT_LEVEL])
    copier.extract([sei.NAL_HEADERS["h264"] + body])
    nal_units = copier.insert([SLICES[codec]], copier.extract([]), is_key_frame=is_key_frame)
    assert nal_units[:-1] == ([sei.NAL_HEADERS[codec] + body] if is_key_frame else [])
