"""Sends MPEG-TS over RTP (RFC 2250, section 2)."""

import secrets
import time

from streamconceal.sidecar.udp import UdpAddress, UdpSender
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.rtp.packets import SEQUENCE_PERIOD, TIMESTAMP_PERIOD, RtpPacket, serialize_rtp

_MP2T_PAYLOAD_TYPE = 33


class RtpSender(UdpSender):
    def __init__(self, address: UdpAddress) -> None:
        super().__init__(address)
        self._sequence, self._timestamp_offset, self._ssrc = map(secrets.randbits, (16, 32, 32))

    def send(self, datagram: bytes) -> None:
        super().send(self._build_packet(datagram))

    def send_segments(self, data: bytes, datagram_size: int) -> None:
        starts = range(0, len(data), datagram_size)
        packets = [self._build_packet(data[start : start + datagram_size]) for start in starts]
        super().send_segments(b"".join(packets), len(packets[0]))

    def _build_packet(self, datagram: bytes) -> bytes:
        # The number advances even if the send fails, so that the receiver detects the loss.
        self._sequence = (self._sequence + 1) % SEQUENCE_PERIOD
        # The timestamp is the transmission time, and not a presentation time.
        timestamp = (self._timestamp_offset + round(time.monotonic() * TICKS_PER_SECOND)) % TIMESTAMP_PERIOD
        packet = RtpPacket(_MP2T_PAYLOAD_TYPE, self._sequence, timestamp, self._ssrc, False, datagram)
        return serialize_rtp(packet)
