"""Reassemble fragmented IP packets (RFC 791, RFC 8200)."""

from collections.abc import Hashable
from dataclasses import dataclass, field

# A 16-bit IPv4 identification is soon reused, so an incomplete packet must not wait long.
_TIMEOUT_SECONDS = 1.0
_MAX_PENDING_PACKETS = 256
_MAX_PACKET_SIZE = 1 << 17


@dataclass
class _PartialPacket:
    start_time: float
    fragments: dict[int, bytes] = field(default_factory=dict)
    received_size: int = 0
    total_size: int | None = None


class IpReassembler:
    def __init__(self) -> None:
        self._partial_packets: dict[Hashable, _PartialPacket] = {}

    def add_fragment(self, key: Hashable, offset: int, data: bytes, now: float, *, is_last: bool) -> bytes:
        """Return the payload of the packet `key` if this fragment completes it, and otherwise no bytes."""
        packet = self._partial_packets.pop(key, None)
        if (
            packet is None
            or now - packet.start_time > _TIMEOUT_SECONDS
            or packet.fragments.get(offset, data) != data
            or packet.received_size > _MAX_PACKET_SIZE
        ):
            packet = _PartialPacket(now)
        if offset not in packet.fragments:
            packet.fragments[offset] = data
            packet.received_size += len(data)
        if is_last:
            packet.total_size = offset + len(data)
        if packet.received_size == packet.total_size:
            payload = bytearray()
            for fragment_offset, fragment in sorted(packet.fragments.items()):
                if fragment_offset != len(payload):
                    return b""
                payload += fragment
            return bytes(payload)
        if len(self._partial_packets) == _MAX_PENDING_PACKETS:
            del self._partial_packets[next(iter(self._partial_packets))]
        self._partial_packets[key] = packet
        return b""
