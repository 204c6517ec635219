"""Tests for exact recovery in the RTP receiver, with explicit arrival times."""

import pickle
import random
import struct
from collections import Counter
from itertools import chain

import pytest

from streamconceal.transport.model import Datagram
from streamconceal.transport.rtp.packets import parse_rtp
from streamconceal.transport.rtp.protection import BACKUP_PATH, Protection, RecoveryDelay
from streamconceal.transport.rtp.receiver import RtpReceiver
from streamconceal.transport.rtp.sdp import parse_sdp
from tests.support.rtp_recovery import (
    COLUMN_PORT,
    MEDIA_PORT,
    ROW_PORT,
    add_fec_packets,
    build_retransmission,
    find_correctable_sequences,
    generate_ts_payloads,
    wrap_ts_payloads,
)

FEC, RTX = Protection(has_fec=True), Protection(retransmission_types={(0, 97): None})
PAYLOADS = generate_ts_payloads(1500)
PACKETS = wrap_ts_payloads(PAYLOADS)


def create_receiver(protection=None, seconds=None):
    protection = protection or Protection()
    return RtpReceiver(0, recovery=(protection, RecoveryDelay.from_live_option(seconds, protection)))


def receive_timed(datagrams, *arguments):
    """Return (output time, packet) pairs. The receiver is polled for 5 s after the last datagram."""
    receiver, output = create_receiver(*arguments), []
    for datagram in sorted(datagrams, key=lambda datagram: datagram.arrival_time):
        output += [(datagram.arrival_time, packet) for _, packet in receiver.push(datagram)]
    for step in range(500):
        now = datagram.arrival_time + step / 100
        output += [(now, packet) for _, packet in receiver.expire(now)]
    return output + [(now, packet) for _, packet in receiver.flush()]


def receive(datagrams, *arguments):
    return [packet for _, packet in receive_timed(datagrams, *arguments)]


def get_payloads(output):
    return [ordered.packet.payload for ordered in output]


def count_sources(output):
    return Counter(ordered.recovery_source for ordered in output if ordered.recovery_source)


def schedule_path(packets, path=0, start=0.0, lost=(), interval=0.002):
    return [
        Datagram(0, data, start + index * interval, path=path)
        for index, data in enumerate(packets)
        if index not in lost
    ]


def schedule_fec(items, lost=(), interval=0.002):
    lost_packets = {PACKETS[index] for index in lost}
    return [
        Datagram(0, data, index * interval, is_fec=port != MEDIA_PORT)
        for index, (port, data) in enumerate(items)
        if data not in lost_packets
    ]


@pytest.mark.parametrize("seed", range(8))
def test_fec_restores_every_correctable_packet_and_no_wrong_one(seed):
    rng = random.Random(seed)
    items = add_fec_packets(PACKETS[:600], *rng.choice([(4, 4), (5, 5), (20, 5), (4, 20), (10, 10)]))
    probability = rng.choice([0.03, 0.1, 0.25])
    items = [items[0], *(item for item in items[1:-150] if rng.random() > probability), *items[-150:]]
    output = receive(schedule_fec(items), FEC)
    assert {ordered.packet.sequence for ordered in output} >= find_correctable_sequences(items)
    assert {ordered.packet for ordered in output} <= set(map(parse_rtp, PACKETS))
    assert len(output) + sum(ordered.missing_count for ordered in output) == 600
    assert count_sources(output) == {"fec": len(output) - sum(port == MEDIA_PORT for port, _ in items)}


@pytest.mark.parametrize(
    ("lost", "expected_lost"),
    [
        pytest.param([0, 1, 98, 99], [], id="first and last packets"),
        pytest.param([25, 26, 31, 32, 37, 38, 43, 44], [], id="staircase"),
        pytest.param([25, 26, 30, 31], [25, 26, 30, 31], id="square"),
        pytest.param(
            [25, 26, 30, 31, 32, 37, 38, 42, 43], [25, 26, 30, 31, 37, 38, 42, 43], id="linked squares"
        ),
    ],
)
def test_fec_loss_pattern(lost, expected_lost):
    output = receive(schedule_fec(add_fec_packets(PACKETS[:100], 5, 5), lost), FEC)
    assert get_payloads(output) == [PAYLOADS[index] for index in range(100) if index not in expected_lost]


@pytest.mark.parametrize("port", [ROW_PORT, COLUMN_PORT])
@pytest.mark.parametrize(
    ("offset", "is_recovered"),
    [(13, True), (14, True), (16, True), (20, True), (26, True), (28, True), (99, False)],
)
def test_corrupt_fec_packet_changes_no_packet(port, offset, is_recovered):
    items = add_fec_packets(PACKETS[:100], 5, 5)
    index = next(
        index for index, item in enumerate(items) if item[0] == port and item[1][12:14] == PACKETS[25][2:4]
    )
    data = bytearray(items[index][1])
    data[offset] ^= 0x41
    items[index] = port, bytes(data)
    assert get_payloads(receive(schedule_fec(items), FEC)) == PAYLOADS[:100]
    expected = PAYLOADS[:100] if is_recovered else PAYLOADS[:25] + PAYLOADS[26:100]
    assert get_payloads(receive(schedule_fec(items, [25]), FEC)) == expected


@pytest.mark.parametrize(
    ("interval", "min_delay", "max_delay"), [(0.001, 0.5, 0.52), (0.02, 2, 2.5), (0.1, 4, 4.8)]
)
def test_automatic_delay_is_constant_and_fits_matrix_within_limit(interval, min_delay, max_delay):
    datagrams = schedule_fec(add_fec_packets(PACKETS[:200], 5, 5), interval=interval)
    arrival_times = [datagram.arrival_time for datagram in datagrams if not datagram.is_fec]
    for arrival_time, (time, _) in zip(arrival_times, receive_timed(datagrams, FEC), strict=True):
        assert min_delay - 1e-6 <= time - arrival_time <= max_delay


@pytest.mark.parametrize("skew", [-0.45, 0, 0.45])
@pytest.mark.parametrize(("path", "ssrc"), [(1, 7), (BACKUP_PATH, 9)])
def test_two_paths_lose_only_packets_that_both_lost(skew, path, ssrc):
    rng = random.Random(path)
    first_lost, second_lost = ({0, *rng.sample(range(2, 1499), 75)}, {1, *rng.sample(range(2, 1499), 75)})
    copies = wrap_ts_payloads(PAYLOADS, ssrc=ssrc)
    output = receive(
        schedule_path(PACKETS, 0, 1, first_lost) + schedule_path(copies, path, 1 + skew, second_lost)
    )
    assert first_lost & second_lost
    assert get_payloads(output) == [
        PAYLOADS[index] for index in range(1500) if index not in first_lost & second_lost
    ]
    assert count_sources(output) == {"second_path": len(first_lost - second_lost)}
    assert not any(ordered.is_restart for ordered in output)


def test_failure_of_faster_path_does_not_change_output_timing():
    datagrams = schedule_path(PACKETS, lost=range(400, 1000)) + schedule_path(PACKETS, 1, 0.4)
    times = [time for time, _ in receive_timed(datagrams)]
    assert times == pytest.approx([0.5 + 0.002 * index for index in range(1500)], abs=0.011)


def test_path_rejoins_after_outage_longer_than_dropout_limit():
    payloads = generate_ts_payloads(7000)
    packets = wrap_ts_payloads(payloads)
    first = schedule_path(packets, lost=range(500, 4500), interval=0.0003)
    output = receive(first + schedule_path(packets, 1, 0.45, range(6000, 7000), interval=0.0003))
    assert get_payloads(output) == payloads
    assert not any(ordered.is_after_gap for ordered in output)


@pytest.mark.parametrize("skew", [-0.3, 0.3])
@pytest.mark.parametrize(("sequence", "ssrc"), [(20_000, 7), (65500, 7), (65500, 9)])
def test_sender_restart_on_skewed_paths_is_one_restart(skew, sequence, ssrc):
    packets = PACKETS[:500] + wrap_ts_payloads(PAYLOADS[500:], sequence=sequence, timestamp=10**9, ssrc=ssrc)
    first, second = schedule_path(packets, 0, 1, [499, 600]), schedule_path(packets, 1, 1 + skew, [498, 601])
    output = receive(first + second)
    assert get_payloads(output) == PAYLOADS
    assert [index for index, ordered in enumerate(output) if ordered.is_after_gap] == [500]


@pytest.mark.parametrize("skew", [-0.1, 0.1])
@pytest.mark.parametrize(
    "changed", [range(300, 302), range(300, 1500), range(1500)], ids=["two", "later", "all"]
)
def test_disagreeing_copies_are_not_used(skew, changed):
    other_payloads = generate_ts_payloads(1500, seed=1)
    copies = wrap_ts_payloads(
        (other_payloads if index in changed else PAYLOADS)[index] for index in range(1500)
    )
    output = receive(schedule_path(PACKETS, 0, 1, [700]) + schedule_path(copies, BACKUP_PATH, 1 + skew))
    assert get_payloads(output) == (PAYLOADS[:700] + PAYLOADS[701:] if 700 in changed else PAYLOADS)


def test_second_path_completes_fec_matrix():
    datagrams = schedule_fec(add_fec_packets(PACKETS[:100], 5, 5), [25, 26, 30, 31])
    output = receive(datagrams + schedule_path(PACKETS[:100], 1, 0.1, [25, 26, 30]), FEC)
    assert get_payloads(output) == PAYLOADS[:100]
    assert count_sources(output) == {"second_path": 1, "fec": 3}


def test_retransmission_fills_gap_in_time_but_replaces_no_packet():
    retransmissions = [
        Datagram(0, build_retransmission(PACKETS[10]), 0.3),
        Datagram(0, build_retransmission(PACKETS[11][:12] + PAYLOADS[0]), 0.3),
        Datagram(0, build_retransmission(PACKETS[20]), 0.6),
    ]
    output = receive(schedule_path(PACKETS[:400], lost=[10, 20]) + retransmissions, RTX)
    assert get_payloads(output) == PAYLOADS[:20] + PAYLOADS[21:400]
    assert count_sources(output) == {"retransmission": 1}


def test_missing_packets_are_requested_until_they_arrive_or_expire():
    def pop_entries(now):
        list(receiver.expire(now))
        return [list(struct.iter_unpack("!HH", request.data[44:])) for request in receiver.pop_requests(now)]

    receiver = create_receiver(RTX)
    for datagram in schedule_path(PACKETS[:60], lost=[35, 36, 38, 55], interval=0):
        assert not list(receiver.push(datagram))
    assert pop_entries(0) == [[(65535, 0b101), (19, 0)]]
    assert pop_entries(0.05) == []
    list(receiver.push(Datagram(0, build_retransmission(PACKETS[36]), 0.06)))
    assert pop_entries(0.1) == [[(65535, 0b100), (19, 0)]]
    assert pop_entries(0.5) == []


def test_memory_does_not_grow_with_duration():
    items = add_fec_packets(wrap_ts_payloads(generate_ts_payloads(6000)), 5, 5)
    other_packets = wrap_ts_payloads(generate_ts_payloads(8400, seed=1), sequence=9000)
    datagrams = chain(*zip(schedule_fec(items), schedule_path(other_packets, BACKUP_PATH), strict=True))
    receiver, sizes = create_receiver(FEC), []
    for index, datagram in enumerate(datagrams):
        list(receiver.push(datagram))
        if index in (6000, 16_000):
            sizes.append(len(pickle.dumps(receiver._streams[0].buffer)))
    assert sizes[1] < 1.1 * sizes[0]


def test_sdp_groups_assign_redundant_flows_to_streams_and_paths():
    video, audio = "RTP/AVP 96\na=rtpmap:96 H264/90000", "RTP/AVP 8"
    session = parse_sdp(
        "v=0\na=group:DUP v1 v2\na=group:DUP a1 a2\na=group:FEC-FR v2 f\n"
        f"m=video 10 {video}\na=mid:v1\nm=video 20 {video}\na=mid:v2\n"
        f"m=audio 30 {audio}\na=mid:a1\nm=audio 40 {audio}\na=mid:a2\n"
        "m=application 50 RTP/AVP 110\na=rtpmap:110 1d-interleaved-parityfec/90000\na=mid:f\n"
        "m=audio 60 RTP/AVP 99\na=rtpmap:99 rtx/8000\na=fmtp:99 apt=8;rtx-time=3000\n"
    )
    assert [media.port for media in session.media] == [10, 30]
    flows = [(flow.media.port, *flow[1:]) for flow in session.redundant_flows]
    assert flows == [(20, 0, 1, False), (40, 1, 1, False), (50, 0, 1, True), (60, 1, 0, False)]
    assert (session.protection, session.ignored_encodings) == (Protection(True, {(1, 99): 8}), [])


def test_duplicate_ssrc_on_one_port_is_second_path():
    session = parse_sdp("v=0\nm=video 10 RTP/AVP 33\na=ssrc-group:DUP 7 9")
    copies = schedule_path(wrap_ts_payloads(PAYLOADS[:100], ssrc=9), start=0.05)
    assert (
        get_payloads(receive(schedule_path(PACKETS[:100], lost=[50]) + copies, session.protection))
        == PAYLOADS[:100]
    )
