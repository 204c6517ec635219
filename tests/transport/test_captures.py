"""Tests for the extraction of a transport stream from a packet capture."""

import io
import random
import struct
from contextlib import suppress
from itertools import chain, zip_longest

import dpkt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamconceal import InputError
from streamconceal.transport.capture.extraction import extract_transport_stream
from tests.support.captures import (
    LOOPBACK,
    build_capture,
    build_ethernet_frame,
    build_ip_packet,
    write_frames,
)
from tests.support.sidecar_harness import build_rtp_packet, split_datagrams
from tests.support.streams import encode_stream

IPV6_LOOPBACK = bytes(15) + b"\1"


def get_stream(profile="h264"):
    return encode_stream(profile, 24, (176, 144))


def extract_stream(capture):
    output = io.BytesIO()
    assert extract_transport_stream(io.BytesIO(capture), output, lambda _: None).ranges == []
    return output.getvalue()


def split_bytes(data, size):
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


def wrap_in_rtp(datagrams, ssrc=7):
    return [
        build_rtp_packet(index, 0, item, payload_type=33, ssrc=ssrc) for index, item in enumerate(datagrams)
    ]


def build_ipv4(protocol, payload, **fields):
    return bytes(dpkt.ip.IP(src=LOOPBACK, dst=LOOPBACK, p=protocol, data=payload, **fields))


def build_ipv6(protocol, payload):
    return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + 2 * IPV6_LOOPBACK + payload


ENCAPSULATIONS = {
    "PPPoE": (1, lambda ip: bytes(12) + struct.pack("!3H2H", 0x8864, 0x1100, 1, len(ip) + 2, 0x21) + ip),
    "two VLAN tags": (1, lambda ip: bytes(12) + b"\x88\xa8\0\1\x81\0\0\2\x08\0" + ip),
    "MPLS": (1, lambda ip: bytes(12) + b"\x88\x47\0\1\0\x40\0\2\1\x40" + ip),
    "VLAN after cooked header": (113, lambda ip: bytes(14) + b"\x81\0\0\5\x08\0" + ip),
    "VLAN after cooked header v2": (276, lambda ip: b"\x81\0" + bytes(18) + b"\0\5\x08\0" + ip),
    "GRE": (101, lambda ip: build_ipv4(47, b"\0\0\x08\0" + ip)),
    "Ethernet in GRE with key": (
        101,
        lambda ip: build_ipv4(47, b"\x20\0\x65\x58key!" + build_ethernet_frame(ip)),
    ),
    "ERSPAN": (101, lambda ip: build_ipv4(47, b"\x10\0\x88\xbe" + bytes(12) + build_ethernet_frame(ip))),
    "VXLAN": (
        101,
        lambda ip: bytes(build_ip_packet(b"\x08\0\0\0\0\0\1\0" + build_ethernet_frame(ip), port=4789)),
    ),
    "IPv4 in IPv6": (101, lambda ip: build_ipv6(4, ip)),
}


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_encapsulated_stream_is_extracted(name):
    link_type, encapsulate = ENCAPSULATIONS[name]
    frames = [encapsulate(bytes(build_ip_packet(item))) for item in split_datagrams(get_stream())]
    assert extract_stream(write_frames(frames, link_type=link_type)) == get_stream()


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.sampled_from(list(ENCAPSULATIONS)), st.integers(0, 90), st.binary(max_size=4), st.booleans())
def test_corrupt_headers_yield_only_input_bytes_or_input_error(name, offset, replacement, is_truncated):
    link_type, encapsulate = ENCAPSULATIONS[name]
    payload = get_stream()[:1316]
    frame = encapsulate(bytes(build_ip_packet(payload)))
    frame = frame[:offset] + replacement + (b"" if is_truncated else frame[offset + len(replacement) :])
    with suppress(InputError):
        assert extract_stream(write_frames([frame], link_type=link_type)) in frame


@pytest.mark.parametrize("size", [200, 1000, 1472])
@pytest.mark.parametrize("is_rtp", [False, True])
def test_datagram_size_need_not_be_multiple_of_packet_size(size, is_rtp):
    datagrams = split_bytes(get_stream(), size)
    assert extract_stream(build_capture(wrap_in_rtp(datagrams) if is_rtp else datagrams)) == get_stream()


@pytest.mark.parametrize("version", [4, 6])
def test_shuffled_and_duplicated_ip_fragments_are_reassembled(version):
    rng, frames = random.Random(0), []
    for identification, payload in enumerate(wrap_in_rtp(split_bytes(get_stream(), 20 * 188))):
        parts, fragments = split_bytes(bytes(build_ip_packet(payload).data), 1000), []
        for index, part in enumerate(parts):
            has_more = index < len(parts) - 1
            fragments.append(
                build_ipv4(
                    17, part, id=identification, mf=has_more, offset=index * 125, sum=1, len=20 + len(part)
                )
                if version == 4
                else build_ipv6(44, struct.pack("!BxHI", 17, index * 1000 | has_more, identification) + part)
            )
        rng.shuffle(fragments)
        frames += [fragments[0], *fragments]
    assert extract_stream(write_frames(frames, link_type=101)) == get_stream()


@pytest.mark.parametrize(
    "interface_ids", [[[1]], [[1], [2]], [[1, 2]]], ids=["second", "alternating", "both"]
)
def test_each_pcapng_interface_has_its_link_type(interface_ids):
    blocks = [dpkt.pcapng.SectionHeaderBlockLE()]
    blocks += [dpkt.pcapng.InterfaceDescriptionBlockLE(linktype=link_type) for link_type in (189, 1, 101)]
    for index, payload in enumerate(split_datagrams(get_stream())):
        ip_packet = build_ip_packet(payload)
        frames = {1: build_ethernet_frame(ip_packet), 2: bytes(ip_packet)}
        blocks += [
            dpkt.pcapng.EnhancedPacketBlockLE(iface_id=interface_id, pkt_data=frames[interface_id])
            for interface_id in interface_ids[index % len(interface_ids)]
        ]
    assert extract_stream(b"".join(map(bytes, blocks))) == get_stream()


@pytest.mark.parametrize("second_sender", ["plain UDP", "same SSRC", "other SSRC"])
@pytest.mark.parametrize("is_concurrent", [False, True])
def test_second_sender_is_appended_unless_concurrent(second_sender, is_concurrent):
    streams = get_stream(), get_stream("hevc")[: 40 * 188]
    first, second = map(split_datagrams, streams)
    if second_sender != "plain UDP":
        first, second = wrap_in_rtp(first), wrap_in_rtp(second, 7 if second_sender == "same SSRC" else 8)
    first, second = (
        [build_ethernet_frame(build_ip_packet(item, port)) for item in datagrams]
        for port, datagrams in enumerate([first, second], 1)
    )
    frames = filter(None, chain(*zip_longest(second, first))) if is_concurrent else first + second
    assert extract_stream(write_frames(frames)) == b"".join(streams[: 1 if is_concurrent else 2])


def build_srt_capture():
    return build_capture(
        struct.pack("!4I", 5000 + index, 0xC0000001 + index, 1000 * index, 0x1234) + item
        for index, item in enumerate(split_datagrams(get_stream()))
    )


@pytest.mark.parametrize(
    ("build_input", "cause"),
    [
        (build_srt_capture, "contains SRT"),
        (lambda: write_frames([build_ethernet_frame(build_ip_packet(bytes(1316)))[:96]]), "truncated to 96"),
        (lambda: write_frames([bytes(64)], link_type=189), "link type 189"),
        (lambda: write_frames([build_ipv4(6, bytes(64))], link_type=101), "over TCP"),
        (
            lambda: build_capture(
                wrap_in_rtp([b"\x67\x42", *split_bytes(random.Random(0).randbytes(9000), 99)])
            ),
            "RTP is encrypted",
        ),
    ],
)
def test_unusable_capture_is_rejected_with_its_cause(build_input, cause):
    with pytest.raises(InputError, match=cause):
        extract_stream(build_input())
