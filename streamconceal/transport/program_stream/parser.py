"""Parse the packs and PES packets of a program stream (ISO/IEC 13818-1, 2.5.3, and ISO/IEC 11172-1)."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from streamconceal.bitstream.bits import START_CODE
from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.search import iter_matches
from streamconceal.transport.ts.pes import read_timestamp

PRIVATE_STREAM_1, VIDEO_STREAM_IDS = 0xBD, range(0xE0, 0xF0)
_END_CODE, _PACK_HEADER, _FIRST_AUDIO_ID, _EXTENDED_STREAM_ID = 0xB9, 0xBA, 0xC0, 0xFD
_PES_PREFIX_SIZE = 6
_BUFFER_SIZE, _MAX_UNIT_SIZE = 1 << 20, 1 << 17
_UNIT_START = re.compile(rb"\x00\x00\x01[\xb9-\xff]")
# Video CDs have 20 zero bytes after each audio pack.
_MAX_PADDING_SIZE = 32
_NEXT_UNIT = re.compile(rb"\x00{0,%d}(?:\x00\x00\x01[\xb9-\xff]|(?:\x00\x00\x01)?\Z)" % _MAX_PADDING_SIZE)
_MPEG1_PES_HEADER = re.compile(rb"\xff*(?:[\x40-\x7f].)?(\x0f|[\x21-\x2f].{4}|[\x31-\x3f].{9})", re.DOTALL)


class PackHeader(NamedTuple):
    scr: int
    """The system clock reference in 90 kHz ticks."""


class PesPacket(NamedTuple):
    stream_id: int
    pts: int | None
    dts: int | None
    payload: bytes
    is_scrambled: bool = False
    is_truncated: bool = False
    """Whether some of the payload is known to be missing."""


def _parse_pack_header(data: bytes) -> tuple[PackHeader, int] | None:
    """Return the header and its size. `data` starts after the start code."""
    if len(data) >= 8 and data[0] >> 4 == 2 and (scr := read_timestamp(data[:5])) is not None:
        return PackHeader(scr), 12
    if len(data) < 10 or data[0] & 0xC4 != 0x44 or not data[2] & data[4] & 4:
        return None
    bits = int.from_bytes(data[:6])
    return PackHeader((bits >> 43 & 7) << 30 | (bits >> 27 & 0x7FFF) << 15 | bits >> 11 & 0x7FFF), 14 + (
        data[9] & 7
    )


def _parse_pes_packet(stream_id: int, body: bytes) -> PesPacket | None:
    if len(body) >= 3 and body[0] >> 6 == 2:
        flags, fields, payload = body[1] >> 6, body[3 : 3 + body[2]], body[3 + body[2] :]
        is_scrambled = bool(body[0] & 0x30)
    elif match := _MPEG1_PES_HEADER.match(body):
        flags, fields, payload, is_scrambled = match[1][0] >> 4, match[1], body[match.end() :], False
    else:
        return None
    pts = read_timestamp(fields[:5]) if flags & 2 else None
    return PesPacket(
        stream_id, pts, read_timestamp(fields[5:10]) if flags == 3 else None, payload, is_scrambled
    )


class _Unit(NamedTuple):
    size: int
    content: PackHeader | PesPacket | None
    """None for padding, navigation data and the other units that belong to no elementary stream."""
    is_confirmed: bool
    """Whether another unit or the end of the file follows."""


class ProgramStreamParser:
    def __init__(self, recording: RandomAccessInput) -> None:
        self._recording, self._buffer, self._buffer_offset = recording, b"", 0

    def _parse_unit(self, offset: int) -> _Unit | None:
        if not 0 <= offset - self._buffer_offset <= _BUFFER_SIZE - _MAX_UNIT_SIZE or not self._buffer:
            self._buffer, self._buffer_offset = self._recording.read_corrected(offset, _BUFFER_SIZE), offset
        data, start = self._buffer, offset - self._buffer_offset
        if not _UNIT_START.match(data, start):
            return None
        stream_id, content = data[start + 3], None
        size = 4 if stream_id == _END_CODE else _PES_PREFIX_SIZE + int.from_bytes(data[start + 4 : start + 6])
        unit: tuple[PackHeader | PesPacket | None, int] | None = content, size
        if stream_id == _PACK_HEADER:
            unit = _parse_pack_header(data[start + 4 : start + 14])
        elif stream_id in (PRIVATE_STREAM_1, _EXTENDED_STREAM_ID) or _FIRST_AUDIO_ID <= stream_id < 0xF0:
            packet = _parse_pes_packet(stream_id, data[start + _PES_PREFIX_SIZE : start + size])
            unit = (packet, size) if packet or size == _PES_PREFIX_SIZE else None
        if unit is None:
            return None
        end = start + unit[1]
        return _Unit(unit[1], unit[0], end <= len(data) and bool(_NEXT_UNIT.match(data, end)))

    def _find_unit(self, start: int) -> int:
        """Return the offset of the first unit from `start` on that is certainly one, or the file size."""
        for offset in iter_matches(self._recording, _UNIT_START, start, self._recording.size):
            unit = self._parse_unit(offset)
            if unit and (unit.is_confirmed or isinstance(unit.content, PackHeader)):
                return offset
        return self._recording.size

    def _truncate_packet(self, packet: PesPacket, end: int, next_offset: int) -> PesPacket:
        """Return the received part of `packet`, which should end at `end`, but no unit starts there."""
        if next_offset < end and next_offset < self._recording.size:
            payload_size = max(len(packet.payload) - (min(end, self._recording.size) - next_offset), 0)
            return packet._replace(payload=packet.payload[:payload_size], is_truncated=True)
        if self._recording.read_corrected(end, 4) != bytes(4):
            # Unless only a pack header is invalid, bytes were probably removed from within the packet.
            return packet._replace(is_truncated=next_offset - end > _MAX_PADDING_SIZE)
        if packet.payload.endswith(bytes(4)):
            return packet._replace(payload=packet.payload.rstrip(b"\0"), is_truncated=True)
        return packet

    def iter_events(self, start: int = 0, stop: float = math.inf) -> Iterator[PackHeader | PesPacket | Loss]:
        """Yield the units from offset `start` to `stop`. A partial unit at either end is not a loss."""
        offset, file_size = self._find_unit(start), self._recording.size
        while offset < min(stop, file_size):
            unit = self._parse_unit(offset)
            if unit and unit.is_confirmed:
                yield from [unit.content] if unit.content else ()
                offset += unit.size
                continue
            next_offset = self._find_unit(offset + len(START_CODE) * bool(unit))
            end = offset + (unit.size if unit else 0)
            if unit and isinstance(unit.content, PesPacket):
                yield self._truncate_packet(unit.content, end, next_offset)
            elif unit and unit.content:
                yield unit.content
            skipped = self._recording.read(end, min(max(next_offset - end, 0), _MAX_UNIT_SIZE))
            if next_offset < end:
                yield from [Loss(LossCause.MISPLACED_DATA, next_offset)] if next_offset < file_size else ()
            elif len(skipped) > _MAX_PADDING_SIZE or (any(skipped) and next_offset < file_size):
                cause = LossCause.CONTAINER_STRUCTURE if any(skipped[:8]) else LossCause.ZERO_FILL
                yield Loss(cause, end, next_offset - end)
            offset = next_offset
