"""Parse and write Matroska elements (RFC 8794 and RFC 9559)."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from streamconceal.transport.random_access import RandomAccessInput

EBML_HEADER, SEGMENT, CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
SEEK_HEAD, INFO, TRACKS, CUES = 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B
TAGS, CHAPTERS, ATTACHMENTS = 0x1254C367, 0x1043A770, 0x1941A469
TIMESTAMP, SIMPLE_BLOCK, BLOCK_GROUP, BLOCK, REFERENCE_BLOCK = 0xE7, 0xA3, 0xA0, 0xA1, 0xFB
VOID, CRC_32 = 0xEC, 0xBF
MAX_HEADER_SIZE = 12
_UNKNOWN_SIZE = b"\x01" + b"\xff" * 7
_XIPH_LACING, _FIXED_LACING = 1, 2
_MAX_LACE_HEADER_SIZE = 1 << 16


class Element(NamedTuple):
    id: int
    start: int
    body: int
    end: int
    """The declared end, which can exceed the file. It equals `body` if the size is unknown."""
    has_unknown_size: bool


class BlockHeader(NamedTuple):
    track_number: int
    relative_time: int
    flags: int
    payload: int
    """The file offset after the flags."""


def _parse_vint(data: bytes, offset: int) -> tuple[int, int] | None:
    """Return the value and the end offset of the variable-size integer at `offset`."""
    size = 9 - data[offset].bit_length() if offset < len(data) else 9
    if size > 8 or offset + size > len(data):
        return None
    return int.from_bytes(data[offset : offset + size]) ^ 1 << 7 * size, offset + size


def read_element(recording: RandomAccessInput, offset: int) -> Element | None:
    data = recording.read(offset, MAX_HEADER_SIZE)
    id_size = 9 - data[0].bit_length() if data else 9
    if id_size > 4 or not (size_field := _parse_vint(data, id_size)):
        return None
    size, header_size = size_field
    is_unknown, body = size == (1 << 7 * (header_size - id_size)) - 1, offset + header_size
    return Element(int.from_bytes(data[:id_size]), offset, body, body + size * (not is_unknown), is_unknown)


def iter_children(recording: RandomAccessInput, parent: Element) -> Iterator[Element]:
    """Yield the children of `parent` up to the first invalid one."""
    offset, end = parent.body, min(parent.end, recording.size)
    while offset < end and (child := read_element(recording, offset)) and child.end <= end:
        yield child
        offset = child.end


def has_valid_children(recording: RandomAccessInput, parent: Element) -> bool:
    return max((child.end for child in iter_children(recording, parent)), default=parent.body) == parent.end


def has_checksum_error(recording: RandomAccessInput, parent: Element) -> bool:
    child = next(iter_children(recording, parent), None)
    if not child or child.id != CRC_32:
        return False
    checksum = 0
    for chunk in recording.iter_chunks(child.end, parent.end):
        checksum = zlib.crc32(chunk, checksum)
    return checksum.to_bytes(4, "little") != recording.read(child.body, 4)


def read_value(recording: RandomAccessInput, element: Element) -> bytes:
    """Return the body of a numeric element."""
    return recording.read(element.body, min(element.end - element.body, 8))


def read_block_header(recording: RandomAccessInput, block: Element) -> BlockHeader | None:
    data = recording.read(block.body, min(block.end - block.body, MAX_HEADER_SIZE))
    track_number, offset = _parse_vint(data, 0) or (0, len(data))
    if offset + 3 > len(data):
        return None
    relative_time = int.from_bytes(data[offset : offset + 2], signed=True)
    return BlockHeader(track_number, relative_time, data[offset + 2], block.body + offset + 3)


def has_valid_lacing(recording: RandomAccessInput, block: Element, header: BlockHeader) -> bool:
    """Return whether the frame sizes fit `block`. If they do not, FFmpeg skips the rest of the cluster."""
    lacing, payload_size = header.flags >> 1 & 3, block.end - header.payload
    if not lacing:
        return True
    data = recording.read(header.payload, min(payload_size, _MAX_LACE_HEADER_SIZE))
    if not data or lacing == _FIXED_LACING:
        return bool(data) and (payload_size - 1) % (data[0] + 1) == 0
    offset, total_size, size = 1, 0, 0
    for index in range(data[0]):
        if lacing == _XIPH_LACING:
            end = len(data) - len(data[offset:].lstrip(b"\xff")) + 1
            size = sum(data[offset:end])
        elif size_field := _parse_vint(data, offset):
            value, end = size_field
            size = size + value - (1 << 7 * (end - offset) - 1) + 1 if index else value
        else:
            return False
        if size < 0:
            return False
        offset, total_size = end, total_size + size
    return offset + total_size <= payload_size


def build_header(element_id: int, size: int | None) -> bytes:
    """Return the ID and an 8-byte size field. A `size` of None is written as unknown."""
    size_field = _UNKNOWN_SIZE if size is None else (1 << 56 | size).to_bytes(8)
    return element_id.to_bytes((element_id.bit_length() + 7) // 8) + size_field


def build_element(element_id: int, body: bytes | int) -> bytes:
    data = body.to_bytes(8) if isinstance(body, int) else body
    return build_header(element_id, len(data)) + data
