"""Tests for the RTP receiver and reader with explicit arrival times."""

import struct

import pytest

from streamconceal import InputError
from streamconceal.transport.model import Datagram
from streamconceal.transport.rtp.reader import RtpReader
from streamconceal.transport.rtp.receiver import RtpReceiver
from streamconceal.transport.rtp.sdp import SessionDescription

TIMEOUT = 0.5


def build_datagram(sequence, arrival_time=0.0, *, channel=0, ssrc=1):
    return Datagram(channel, struct.pack("!BBHII", 0x80, 96, sequence, 0, ssrc), arrival_time)


def push_all(receiver, datagrams):
    return [stream_packet for datagram in datagrams for stream_packet in receiver.push(datagram)]


def describe_packets(stream_packets):
    """Return the stream index, sequence number and missing count of each packet."""
    return [(index, ordered.packet.sequence, ordered.missing_count) for index, ordered in stream_packets]


@pytest.mark.parametrize(
    ("initial_sort_count", "received", "expected_before_flush", "expected_on_flush"),
    [
        pytest.param(0, [1, 3, 2], [1, 2, 3], [], id="swap"),
        pytest.param(0, [1, 2, 2, 1, 3], [1, 2, 3], [], id="duplicates"),
        pytest.param(0, [1, 3], [1], [3], id="loss"),
        pytest.param(0, [2, 1, 3], [2, 3], [], id="late first packet is dropped"),
        pytest.param(3, [2, 1, 3, 4], [1, 2, 3, 4], [], id="late first packet is sorted"),
        pytest.param(3, [0, 65535, 1], [65535, 0, 1], [], id="initial sort across wraparound"),
        pytest.param(32, [2, 1], [], [1, 2], id="input shorter than initial sort"),
        pytest.param(32, [], [], [], id="empty input"),
    ],
)
def test_packets_are_output_in_sequence_order(
    initial_sort_count, received, expected_before_flush, expected_on_flush
):
    receiver = RtpReceiver(TIMEOUT, initial_sort_count=initial_sort_count)
    output = push_all(receiver, map(build_datagram, received))
    assert [ordered.packet.sequence for _, ordered in output] == expected_before_flush
    assert [ordered.packet.sequence for _, ordered in receiver.flush()] == expected_on_flush


def test_initial_packets_from_several_sources_are_not_sorted():
    receiver = RtpReceiver(TIMEOUT, initial_sort_count=2)
    output = push_all(receiver, [build_datagram(5), build_datagram(1, ssrc=2), build_datagram(6)])
    assert describe_packets(output) == [(0, 5, 0), (0, 6, 0)]


def test_gap_is_reported_when_timeout_elapses():
    receiver = RtpReceiver(TIMEOUT)
    push_all(receiver, [build_datagram(1, 10.0), build_datagram(4, 11.0)])
    assert not list(receiver.expire(11.4))
    assert describe_packets(receiver.expire(11.5)) == [(0, 4, 2)]
    assert not push_all(receiver, [build_datagram(2, 11.6)])


def test_gap_in_one_stream_does_not_delay_another():
    receiver = RtpReceiver(TIMEOUT, stream_count=2)
    output = push_all(receiver, [build_datagram(1), build_datagram(3), build_datagram(9, channel=2)])
    assert describe_packets(output) == [(0, 1, 0), (1, 9, 0)]
    assert describe_packets(receiver.flush()) == [(0, 3, 1)]


@pytest.mark.parametrize("channel", [2, 3], ids=["RTP port", "RTCP port"])
def test_sender_report_is_stored_for_its_stream(channel):
    receiver = RtpReceiver(TIMEOUT, stream_count=2)
    report = struct.pack("!BBHIQI", 0x80, 200, 6, 1, 500 << 32, 8000)
    assert not push_all(receiver, [Datagram(channel, report, 0.0)])
    assert receiver.sender_reports == {1: (8000, 500.0)}


def test_invalid_datagram_and_rtp_on_rtcp_channel_are_ignored():
    receiver = RtpReceiver(TIMEOUT)
    assert not push_all(receiver, [Datagram(0, b"invalid", 0.0), build_datagram(1, channel=1)])
    assert not list(receiver.flush())


def test_concurrent_source_takes_over_only_after_selected_source_stops():
    receiver = RtpReceiver(TIMEOUT)
    datagrams = [
        build_datagram(first_sequence + index, index / 10, ssrc=ssrc)
        for index in range(20)
        for ssrc, first_sequence in [(1, 0), (2, 100)][index >= 10 :]
    ]
    output = [ordered for _, ordered in [*push_all(receiver, datagrams), *receiver.flush()]]
    assert [ordered.packet.sequence for ordered in output] == [*range(10), *range(109, 120)]
    assert [ordered.packet.sequence for ordered in output if ordered.is_after_gap] == [109]


def test_source_continues_at_new_address_without_gap():
    datagrams = [build_datagram(sequence)._replace(sender=sequence // 2) for sequence in range(6)]
    output = push_all(RtpReceiver(TIMEOUT), datagrams)
    assert describe_packets(output) == [(0, sequence, 0) for sequence in range(6)]


def test_reader_rejects_unknown_encoding_after_probe_timeout():
    reader = RtpReader(SessionDescription([]), None, TIMEOUT)
    for sequence, now in enumerate([0.0, 20.0]):
        assert not list(reader.feed([build_datagram(sequence, now)], now))
    with pytest.raises(InputError, match="needs its SDP file"):
        list(reader.feed([build_datagram(2, 20.1)], 20.1))
