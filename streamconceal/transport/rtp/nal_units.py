"""Reassemble the NAL units of H.264 (RFC 6184) and HEVC (RFC 7798) payloads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from streamconceal.bitstream.nal_splitter import MAX_PICTURE_BYTES
from streamconceal.transport.rtp.packets import OrderedPacket


class PayloadFormat(NamedTuple):
    header_size: int
    type_shift: int
    type_mask: int
    single_nal_types: range
    aggregation_type: int
    fragmentation_type: int
    sps_type: int
    delimiter: bytes

    def get_nal_unit_type(self, nal_unit: bytes | bytearray) -> int:
        return nal_unit[0] >> self.type_shift & self.type_mask


PAYLOAD_FORMATS = {
    "h264": PayloadFormat(1, 0, 0x1F, range(1, 24), 24, 28, 7, b"\x09\xf0"),
    "hevc": PayloadFormat(2, 1, 0x3F, range(48), 48, 49, 33, b"\x46\x01\x50"),
}


class NalFragment(NamedTuple):
    data: bytes
    is_start: bool = True
    is_end: bool = True


def parse_payload(payload: bytes, payload_format: PayloadFormat) -> list[NalFragment] | None:
    """Return the NAL units or the NAL unit fragment in `payload`, or None if malformed or interleaved."""
    size = payload_format.header_size
    if len(payload) < size or payload[0] & 0x80:
        return None
    if payload_format.get_nal_unit_type(payload) in payload_format.single_nal_types:
        return [NalFragment(payload)]
    if payload_format.get_nal_unit_type(payload) == payload_format.aggregation_type:
        return _parse_aggregation_packet(payload, size)
    if payload_format.get_nal_unit_type(payload) != payload_format.fragmentation_type or len(payload) <= size:
        return None
    flags, data = payload[size], payload[size + 1 :]
    if flags & 0x80:
        first = payload[0] & ~(payload_format.type_mask << payload_format.type_shift)
        data = (
            bytes([first | (flags & payload_format.type_mask) << payload_format.type_shift])
            + payload[1:size]
            + data
        )
    return [NalFragment(data, bool(flags & 0x80), bool(flags & 0x40))]


def _parse_aggregation_packet(payload: bytes, offset: int) -> list[NalFragment] | None:
    nal_fragments = []
    # Some cameras pad the packet with zero bytes, without setting the RTP padding bit.
    padding_offset = len(payload.rstrip(b"\0"))
    while offset < padding_offset:
        start, offset = offset + 2, offset + 2 + int.from_bytes(payload[offset : offset + 2])
        if not start < offset <= len(payload):
            return None
        nal_fragments.append(NalFragment(payload[start:offset]))
    return nal_fragments


@dataclass(slots=True)
class RtpNalUnit:
    data: bytearray
    """Empty if the first fragment was lost, which makes the others unusable."""
    offset: int
    """The number of payload bytes before the unit's first packet."""
    timestamps: list[int]
    """The timestamp of each packet that contains a part of the unit."""
    follows_gap: bool = False
    is_complete: bool = False
    has_marker: bool = False
    """Whether the unit ends a packet that has the marker bit."""


class NalUnitAssembler:
    def __init__(self, payload_format: PayloadFormat) -> None:
        self._format = payload_format
        self._partial_unit: RtpNalUnit | None = None
        self._has_gap = False

    def feed(self, ordered_packet: OrderedPacket, offset: int, timestamp: int) -> Iterator[RtpNalUnit]:
        """Yield the units that `ordered_packet` completes or truncates. `timestamp` is unwrapped."""
        packet = ordered_packet.packet
        nal_fragments = parse_payload(packet.payload, self._format) if packet.payload else []
        is_oversized = self._partial_unit and len(self._partial_unit.data) > MAX_PICTURE_BYTES
        if ordered_packet.is_after_gap or nal_fragments is None or is_oversized:
            yield from self.flush()
            self._has_gap = True
        for index, (data, is_start, is_end) in enumerate(nal_fragments or (), 1):
            if is_start:
                yield from self.flush()
                self._partial_unit = RtpNalUnit(bytearray(), offset, [], self._has_gap)
                self._has_gap = False
            has_marker = packet.marker and index == len(nal_fragments or ())
            if (nal_unit := self._partial_unit) is None:
                self._has_gap = False
                yield RtpNalUnit(bytearray(), offset, [timestamp], follows_gap=True, has_marker=has_marker)
                continue
            nal_unit.data += data
            nal_unit.timestamps.append(timestamp)
            nal_unit.is_complete, nal_unit.has_marker = is_end, has_marker and is_end
            if is_end:
                yield from self.flush()

    def flush(self) -> Iterator[RtpNalUnit]:
        nal_unit, self._partial_unit = self._partial_unit, None
        if nal_unit:
            yield nal_unit
