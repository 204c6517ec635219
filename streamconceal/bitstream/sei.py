"""Supplemental enhancement information (SEI), whose message syntax is the same in H.264 and HEVC."""

import re
from collections.abc import Iterable, Iterator

from streamconceal.bitstream.bits import escape, unescape

NAL_HEADERS = {"h264": b"\x06", "hevc": b"\x4e\x01"}
PICTURE_TIMING, REGISTERED_USER_DATA, RECOVERY_POINT = 1, 4, 6
ATSC_PREFIX = b"\xb5\x00\x31"
"""In registered user data, this prefix precedes the ATSC identifier with which MPEG-2 user data starts."""
ATSC_IDS = (b"GA94", b"DTG1")
_TYPE_AND_SIZE = re.compile(rb"(\xff*+.)(\xff*+.)", re.DOTALL)


def parse_messages(body: bytes) -> Iterator[tuple[int, bytes]]:
    data, offset = unescape(body).rstrip(b"\0"), 0
    while match := _TYPE_AND_SIZE.match(data, offset):
        offset = match.end() + sum(match[2])
        yield sum(match[1]), data[match.end() : offset]


def _serialize_number(number: int) -> bytes:
    return b"\xff" * (number // 255) + bytes([number % 255])


def serialize_messages(messages: Iterable[tuple[int, bytes]]) -> bytes:
    """Return the escaped body of an SEI NAL unit with the (payload type, payload) pairs in `messages`."""
    data = b"".join(
        _serialize_number(payload_type) + _serialize_number(len(payload)) + payload
        for payload_type, payload in messages
    )
    return escape(data + b"\x80")
