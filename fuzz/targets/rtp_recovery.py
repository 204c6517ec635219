"""Fuzz target for FEC packets, retransmissions and second paths, live and in a capture."""

import io
from collections.abc import Iterator
from contextlib import suppress

from fuzz.targets import SEPARATOR
from streamconceal.errors import InputError
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.transport.capture.extraction import extract_transport_stream
from streamconceal.transport.model import Datagram, RecoverySource
from streamconceal.transport.rtp.packets import parse_rtp
from streamconceal.transport.rtp.protection import BACKUP_PATH, Protection, RecoveryDelay
from streamconceal.transport.rtp.receiver import RtpReceiver
from tests.support.captures import build_timed_capture
from tests.support.rtp_recovery import MEDIA_PORT, add_fec_packets, build_retransmission
from tests.support.sidecar_harness import build_rtp_packet

MAX_LENGTH = 4000
_PROTECTION = Protection(has_fec=True, retransmission_types={(0, 97): None})
_PATHS = (0, 0, 1, BACKUP_PATH)
# The first byte of each part has the path in its low bits, this flag, and a time step in its high bits.
_FEC_FLAG, _SECONDS_PER_STEP = 4, 0.02


def generate_seeds() -> Iterator[bytes]:
    packets = [
        build_rtp_packet(65530 + index, 90 * index, b"\x67\x42" + bytes([index]) * (index % 5))
        for index in range(24)
    ]
    for lost_indices in ([], [4], [0, 3, 4, 6, 7, 23]):
        lost_packets = [packets[index] for index in lost_indices]
        parts = [
            bytes([0x08 | _FEC_FLAG * (port != MEDIA_PORT)]) + data
            for port, data in add_fec_packets(packets, 3, 3)
            if data not in lost_packets
        ]
        yield SEPARATOR.join(parts)
        yield SEPARATOR.join([*parts[:9], b"\0" + build_retransmission(packets[4]), *parts[9:]])
        for path_index in (2, 3):
            yield SEPARATOR.join(
                [*parts[:20], *(bytes([path_index]) + data for data in packets), *parts[20:]]
            )


def check(data: bytes) -> None:
    datagrams, now = [], 0.0
    for part in filter(None, data.split(SEPARATOR)):
        now += (part[0] >> 3) * _SECONDS_PER_STEP
        datagrams.append(Datagram(0, part[1:], now, None, _PATHS[part[0] & 3], bool(part[0] & _FEC_FLAG)))
    receiver = RtpReceiver(0, recovery=(_PROTECTION, RecoveryDelay.from_live_option(None, _PROTECTION)))
    output = []
    for datagram in datagrams:
        output += receiver.push(datagram)
        assert all(len(request.data) % 4 == 0 for request in receiver.pop_requests(datagram.arrival_time))
    received = {parse_rtp(datagram.data) for datagram in datagrams}
    for _, ordered_packet in [*output, *receiver.flush()]:
        if ordered_packet.recovery_source in (None, RecoverySource.SECOND_PATH):
            assert ordered_packet.packet in received
    capture = build_timed_capture(
        (item.arrival_time, MEDIA_PORT + 10 * item.path + 2 * item.is_fec, item.data) for item in datagrams
    )
    with suppress(InputError):
        extract_transport_stream(io.BytesIO(capture), io.BytesIO(), ignore_warning)
