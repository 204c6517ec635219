"""Builds RTP streams with FEC and retransmissions, and records those that FFmpeg and GStreamer send."""

import random
import selectors
import socket
import struct
import subprocess
from contextlib import ExitStack
from functools import reduce
from operator import xor

from streamconceal.transport.rtp.packets import parse_rtp
from tests.support.sidecar_harness import build_rtp_packet, find_free_port

MEDIA_PORT, COLUMN_PORT, ROW_PORT, SECOND_PORT = 5004, 5006, 5008, 6004
# From <asm-generic/socket.h>. The receive times give the order across the three sockets.
_SO_TIMESTAMPNS = 35


def wrap_ts_payloads(payloads, *, sequence=65500, timestamp=0, ssrc=7):
    return [
        build_rtp_packet(sequence + index, timestamp + 90 * index, payload, payload_type=33, ssrc=ssrc)
        for index, payload in enumerate(payloads)
    ]


def generate_ts_payloads(count, seed=0):
    """Return distinct payloads of one or two packets that only have a valid sync byte."""
    rng = random.Random(seed)
    return [(b"\x47" + rng.randbytes(187)) * rng.randint(1, 2) for _ in range(count)]


def build_fec_packet(datagrams, step):
    size = max(map(len, datagrams))
    parity = reduce(xor, (int.from_bytes(item.ljust(size, b"\0")) for item in datagrams)).to_bytes(size)
    length = reduce(xor, (len(item) - 12 for item in datagrams))
    header = struct.pack("!2sHB3x4s", datagrams[0][2:4], length, 0x80 | parity[1], parity[4:8])
    payload = header + bytes([0x40 * (step == 1), step, len(datagrams), 0]) + parity[12:]
    return build_rtp_packet(0, 0, payload, marker=parity[1] >> 7, ssrc=0)


def add_fec_packets(datagrams, column_count, row_count):
    """Return (port, datagram) pairs. The columns of a matrix are spread over the next one, as in FFmpeg."""
    size = column_count * row_count
    items = [(index, MEDIA_PORT, datagram) for index, datagram in enumerate(datagrams)]
    for end in range(column_count, len(datagrams) + 1, column_count):
        items.append((end, ROW_PORT, build_fec_packet(datagrams[end - column_count : end], 1)))
    for end in range(size, len(datagrams) + 1, size):
        for column in range(column_count):
            members = datagrams[end - size + column : end : column_count]
            items.append((end + column * row_count, COLUMN_PORT, build_fec_packet(members, column_count)))
    return [(port, datagram) for _, port, datagram in sorted(items)]


def build_retransmission(datagram, sequence=0):
    packet = parse_rtp(datagram)
    payload = datagram[2:4] + packet.payload
    return build_rtp_packet(
        sequence, packet.timestamp, payload, marker=packet.marker, ssrc=8, payload_type=97
    )


def find_correctable_sequences(items):
    """Return the sequence numbers that `items` have, or that iterative row and column decoding restores."""
    sequences = {int.from_bytes(data[2:4]) for port, data in items if port == MEDIA_PORT}
    groups = [
        {(int.from_bytes(data[12:14]) + index * data[25]) % 2**16 for index in range(data[26])}
        for port, data in items
        if port != MEDIA_PORT
    ]
    while restored := [missing for group in groups if len(missing := group - sequences) == 1]:
        sequences.update(*restored)
    return sequences


def build_ffmpeg_sender(path, port, column_count, row_count):
    fec = f"prompeg=l={column_count}:d={row_count}"
    output = ["-c", "copy", "-f", "rtp_mpegts", "-fec", fec, f"rtp://127.0.0.1:{port}"]
    return ["ffmpeg", "-nostdin", "-v", "error", "-i", str(path), *output]


def build_gstreamer_sender(path, port, column_count, row_count):
    sink = "udpsink host=127.0.0.1 sync=false async=false port="
    pipeline = (
        "blocksize=1316 do-timestamp=true ! video/mpegts,systemstream=true,packetsize=188 ! rtpmp2tpay ssrc=0"
        f" ! rtpst2022-1-fecenc name=fec columns={column_count} rows={row_count} ! {sink}{port}"
        f" fec.fec_0 ! {sink}{port + 2} fec.fec_1 ! {sink}{port + 4}"
    )
    return ["gst-launch-1.0", "-q", "filesrc", f"location={path}", *pipeline.split()]


SENDERS = {"ffmpeg": build_ffmpeg_sender, "gst-launch-1.0": build_gstreamer_sender}


def record_fec_sender(program, path, column_count, row_count):
    """Send the TS file `path` over loopback, and return the (port, datagram) pairs in transmission order."""
    port, items = find_free_port(count=8), []
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for offset in (0, 2, 4):
            sock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
            sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            sock.bind(("127.0.0.1", port + offset))
            selector.register(sock, selectors.EVENT_READ, MEDIA_PORT + offset)
        process = stack.enter_context(subprocess.Popen(SENDERS[program](path, port, column_count, row_count)))
        while process.poll() is None or selector.select(0):
            for key, _ in selector.select(0.02):
                data, ((_, _, timespec),), _, _ = key.fileobj.recvmsg(1 << 16, 64)
                items.append((struct.unpack("ll", timespec), key.data, data))
    assert process.returncode == 0
    return [(port, data) for _, port, data in sorted(items)]
