"""Unwrap retransmitted packets (RFC 4588), and request them with generic NACKs (RFC 4585)."""

import struct
from collections.abc import Callable, Iterable

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.transport.rtp.packets import MAX_MISORDER, SEQUENCE_PERIOD, RtpPacket

_SEQUENCE_SIZE = 2
_RECEIVER_REPORT, _SOURCE_DESCRIPTION, _TRANSPORT_FEEDBACK = 201, 202, 205
# The CNAME item with its terminator, which is a multiple of four bytes.
_CNAME_ITEM = b"\x01\x0dstreamconceal\0"
_BITMASK_SIZE = 16
# A request for this many scattered packets still fits in one Ethernet frame.
_MAX_PENDING_REQUESTS = 320
_RETRY_SECONDS = 0.1


def unwrap_retransmission(packet: RtpPacket, payload_type: int) -> RtpPacket | None:
    """Return the original packet, which had `payload_type`, or None if `packet` is only padding."""
    if len(packet.payload) <= _SEQUENCE_SIZE:
        return None
    return packet._replace(
        payload_type=payload_type,
        sequence=int.from_bytes(packet.payload[:_SEQUENCE_SIZE]),
        payload=packet.payload[_SEQUENCE_SIZE:],
    )


def _build_rtcp_packet(packet_type: int, count: int, ssrc: int, body: bytes) -> bytes:
    return struct.pack("!BBHI", 0x80 | count, packet_type, 1 + len(body) // 4, ssrc) + body


def build_nack(media_ssrc: int, sequences: Iterable[int]) -> bytes:
    """Return a compound RTCP packet that requests `sequences`, which must be in transmission order."""
    entries: list[list[int]] = []
    for sequence in sequences:
        if entries and 0 < (distance := (sequence - entries[-1][0]) % SEQUENCE_PERIOD) <= _BITMASK_SIZE:
            entries[-1][1] |= 1 << (distance - 1)
        else:
            entries.append([sequence, 0])
    feedback = media_ssrc.to_bytes(4) + b"".join(struct.pack("!HH", *entry) for entry in entries)
    # This SSRC cannot collide with the sender's.
    ssrc = media_ssrc ^ 0x5C5C5C5C
    return (
        _build_rtcp_packet(_RECEIVER_REPORT, 0, ssrc, b"")
        + _build_rtcp_packet(_SOURCE_DESCRIPTION, 1, ssrc, _CNAME_ITEM)
        + _build_rtcp_packet(_TRANSPORT_FEEDBACK, 1, ssrc, feedback)
    )


class NackScheduler:
    """A scheduler that requests a missing packet at once, and then periodically while it is of use."""

    def __init__(self) -> None:
        self._last_packet: RtpPacket | None = None
        self._request_times: dict[int, float] = {}

    def record_packet(self, packet: RtpPacket, now: float) -> None:
        if self._last_packet and self._last_packet.ssrc == packet.ssrc:
            step = wrap_difference(packet.sequence - self._last_packet.sequence, SEQUENCE_PERIOD)
            if -MAX_MISORDER <= step <= 0:
                return
            for distance in range(1, min(step, 1 + _MAX_PENDING_REQUESTS - len(self._request_times))):
                self._request_times[(self._last_packet.sequence + distance) % SEQUENCE_PERIOD] = now
        self._last_packet = packet

    def pop_request(self, now: float, is_missing: Callable[[int], bool]) -> bytes | None:
        """Return the RTCP packet to send at `now`, if any. `is_missing` receives a sequence number."""
        self._request_times = {key: time for key, time in self._request_times.items() if is_missing(key)}
        sequences = [sequence for sequence, time in self._request_times.items() if time <= now]
        if not sequences or not self._last_packet:
            return None
        self._request_times.update(dict.fromkeys(sequences, now + _RETRY_SECONDS))
        return build_nack(self._last_packet.ssrc, sequences)
