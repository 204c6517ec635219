"""Parse RTP packets (RFC 3550), reorder them, and count the missing ones."""

import struct
from collections.abc import Container, Iterator
from typing import NamedTuple

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.transport.model import RecoverySource

_HEADER = struct.Struct("!BBHII")
RTP_VERSION = 2
_RTCP_TYPES = range(192, 224)
"""The values of the second byte that identify RTCP on a port shared with RTP (RFC 5761, 4)."""
SEQUENCE_PERIOD, TIMESTAMP_PERIOD = 1 << 16, 1 << 32
# RFC 3550, A.1 sets MAX_MISORDER to 100, which is too low for video packet rates.
MAX_DROPOUT, MAX_MISORDER = 3000, 1000


class RtpPacket(NamedTuple):
    payload_type: int
    sequence: int
    timestamp: int
    ssrc: int
    marker: bool
    payload: bytes


def parse_rtp(datagram: bytes) -> RtpPacket | None:
    """Return the RTP packet in `datagram`, or None for RTCP and invalid data."""
    if len(datagram) < _HEADER.size:
        return None
    flags, marker_and_type, sequence, timestamp, ssrc = _HEADER.unpack_from(datagram)
    if flags >> 6 != RTP_VERSION or marker_and_type in _RTCP_TYPES:
        return None
    start = _HEADER.size + 4 * (flags & 0x0F)
    if flags & 0x10:
        start += 4 + 4 * int.from_bytes(datagram[start + 2 : start + 4])
    end = len(datagram) - (datagram[-1] if flags & 0x20 else 0)
    if start > end:
        return None
    return RtpPacket(
        marker_and_type & 0x7F, sequence, timestamp, ssrc, bool(marker_and_type & 0x80), datagram[start:end]
    )


def serialize_rtp(packet: RtpPacket) -> bytes:
    marker_and_type = packet.marker << 7 | packet.payload_type
    header = _HEADER.pack(RTP_VERSION << 6, marker_and_type, packet.sequence, packet.timestamp, packet.ssrc)
    return header + packet.payload


class OrderedPacket(NamedTuple):
    packet: RtpPacket
    missing_count: int = 0
    """The number of packets lost immediately before this one."""
    is_restart: bool = False
    """True if the sender restarted its sequence numbers here, so that the loss count is unknown."""
    recovery_source: RecoverySource | None = None
    """The origin of this packet, if the first path lost it."""

    @property
    def is_after_gap(self) -> bool:
        return self.is_restart or self.missing_count > 0

    def filter_payload(self, payload_types: Container[int]) -> "OrderedPacket":
        """Remove the payload unless it has one of `payload_types`. All types share the sequence numbers."""
        if self.packet.payload_type in payload_types:
            return self
        return self._replace(packet=self.packet._replace(payload=b"", marker=False))


class JitterBuffer:
    """A reorder buffer that waits for a missing packet for `timeout` seconds or `capacity` later packets.

    All packets must be from one source. `is_restart` indicates that this source replaces another one.
    Packets that arrive in order are not delayed. Duplicates and packets that arrive too late are dropped.
    """

    def __init__(self, timeout: float = 0.03, capacity: int = 256, *, is_restart: bool = False) -> None:
        self._timeout, self._capacity, self._is_restart = timeout, capacity, is_restart
        self._has_started = False
        self._next_sequence = 0
        self._buffered_packets: dict[int, tuple[RtpPacket, float]] = {}
        """Packets and arrival times by extended sequence number, in arrival order."""
        self._probation_packet: RtpPacket | None = None

    def push(self, packet: RtpPacket, now: float) -> Iterator[OrderedPacket]:
        """Add `packet` and yield the packets that are ready. `now` is in seconds, on any clock."""
        if not self._has_started:
            self._has_started, self._next_sequence = True, packet.sequence + 1
            yield OrderedPacket(packet, is_restart=self._is_restart)
            return
        distance = wrap_difference(packet.sequence - self._next_sequence, SEQUENCE_PERIOD)
        if not -MAX_MISORDER <= distance <= MAX_DROPOUT:
            yield from self._handle_probation(packet)
            return
        self._probation_packet = None
        if distance >= 0:
            self._buffered_packets.setdefault(self._next_sequence + distance, (packet, now))
        yield from self.expire(now)

    def expire(self, now: float) -> Iterator[OrderedPacket]:
        """Yield the packets that are ready at `now`. Call this periodically when no packets arrive."""
        while self._buffered_packets:
            sequence = self._next_sequence
            if sequence not in self._buffered_packets:
                _, oldest_arrival_time = next(iter(self._buffered_packets.values()))
                if (
                    now - oldest_arrival_time < self._timeout
                    and len(self._buffered_packets) <= self._capacity
                ):
                    return
                sequence = min(self._buffered_packets)
            missing_count, self._next_sequence = sequence - self._next_sequence, sequence + 1
            yield OrderedPacket(self._buffered_packets.pop(sequence)[0], missing_count)

    def flush(self) -> Iterator[OrderedPacket]:
        return self.expire(float("inf"))

    def _handle_probation(self, packet: RtpPacket) -> Iterator[OrderedPacket]:
        """Treat two consecutive packets in another sequence range as a restart."""
        probation_packet, self._probation_packet = self._probation_packet, packet
        if probation_packet and (packet.sequence - probation_packet.sequence) % SEQUENCE_PERIOD == 1:
            yield from self.flush()
            self._next_sequence, self._probation_packet = packet.sequence + 1, None
            yield OrderedPacket(probation_packet, is_restart=True)
            yield OrderedPacket(packet)
