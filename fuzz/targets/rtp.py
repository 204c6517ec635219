"""Fuzz target for packet captures, session descriptions, RTSP messages and live RTP datagrams."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import dpkt

from fuzz.targets import FRAME_SIZE, SEPARATOR
from fuzz.targets.ts import check_file
from streamconceal.errors import InputError
from streamconceal.sidecar.inputs.rtsp_messages import RtspError, RtspMessageParser
from streamconceal.sidecar.inputs.sources import EMPTY_SESSION_DESCRIPTION
from streamconceal.transport.format_probe import CAPTURE, probe_container
from streamconceal.transport.model import Datagram
from streamconceal.transport.rtp.reader import RtpReader
from streamconceal.transport.rtp.sdp import parse_sdp
from tests.support.captures import build_capture
from tests.support.sidecar_harness import build_rtp_packet, convert_to_rtp, split_datagrams
from tests.support.streams import encode_stream

MAX_LENGTH = 6000
_SDP = b"""v=0
c=IN IP4 127.0.0.1/16
a=source-filter: incl IN IP4 127.0.0.1 127.0.0.1
a=control:*
m=video 5004 RTP/AVP 96
a=rtpmap:96 H264/90000
a=fmtp:96 packetization-mode=1;sprop-parameter-sets=Z0IAHg==,aM4
m=audio 5006 RTP/AVP 97
a=rtpmap:97 MPEG4-GENERIC/48000/2
a=fmtp:97 mode=AAC-hbr;config=1190;sizelength=13;indexlength=3;indexdeltalength=3
m=audio 5008 RTP/AVP 8
"""
_RTSP = b"RTSP/1.0 200 OK\r\nCSeq: 1\r\nContent-Length: 3\r\n\r\nsdp$\1\0\2\x80iOPTIONS * RTSP/1.0\r\n\r\n"
_SENDER_REPORT = b"\x80\xc8\0\6" + bytes(range(24))


def _make_session_input(
    description: bytes, packets: list[bytes], other_datagrams: tuple[bytes, ...] = ()
) -> bytes:
    """Serialize a session: `description`, then each datagram prefixed with its channel number."""
    return SEPARATOR.join([description, *(b"\0" + packet for packet in packets), *other_datagrams])


def generate_seeds() -> Iterator[bytes]:
    raw_datagrams = split_datagrams(encode_stream("mpeg2", 4, FRAME_SIZE))[:2]
    rtp_packets = [
        build_rtp_packet(sequence_number, 0, item, payload_type=33)
        for sequence_number, item in enumerate(raw_datagrams)
    ]
    audio_and_rtcp = (
        b"\1" + _SENDER_REPORT,
        b"\3" + _SENDER_REPORT,
        b"\2" + build_rtp_packet(1, 0, b"\0\x20\0\x10\0\x18aabbb", payload_type=97),
        b"\4" + build_rtp_packet(1, 0, bytes(200), payload_type=8),
    )
    yield from (
        _RTSP,
        build_capture(raw_datagrams),
        build_capture(rtp_packets),
        _make_session_input(b"", rtp_packets),
    )
    for profile, name in (("h264", b"H264"), ("hevc", b"H265")):
        pictures = convert_to_rtp(encode_stream(profile, 6, FRAME_SIZE), size=60)
        packets = list(chain.from_iterable(item[:5] + item[5:][-1:] for item in pictures))
        packets = [
            item[:2] + sequence_number.to_bytes(2) + item[4:] for sequence_number, item in enumerate(packets)
        ]
        yield from (build_capture(packets), build_capture(packets[:8], dpkt.pcapng.Writer))
        yield from (
            _make_session_input(b"", packets),
            _make_session_input(_SDP.replace(b"H264", name), packets[:8], audio_and_rtcp),
        )


def _check_session(data: bytes) -> None:
    description, *parts = data.split(SEPARATOR)
    session = parse_sdp(description.decode(errors="replace")) if description else EMPTY_SESSION_DESCRIPTION
    assert all(media.codec and all(media.parameter_sets) for media in session.media)
    reader, channel_count = RtpReader(session, None, 0.03), 2 * max(len(session.media), 1)
    for index, part in enumerate(filter(None, parts)):
        list(reader.feed([Datagram(part[0] % channel_count, part[1:], index / 100)], index / 100))
    list(reader.finish(len(parts) / 100))


def check(data: bytes) -> None:
    with suppress(InputError, RtspError):
        if probe_container(data) == CAPTURE:
            check_file(data)
        elif data.startswith((b"RTSP", b"$")):
            list(RtspMessageParser(range(4)).feed(data))
        else:
            _check_session(data)
