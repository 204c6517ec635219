"""Tests for the detection and use of FEC, second paths and retransmissions in captures."""

import io
import random
import shutil
from itertools import chain

import pytest

import streamconceal
from streamconceal.transport.capture.extraction import extract_transport_stream
from tests.support.captures import build_timed_capture
from tests.support.rtp_recovery import (
    MEDIA_PORT,
    SECOND_PORT,
    add_fec_packets,
    build_retransmission,
    find_correctable_sequences,
    generate_ts_payloads,
    record_fec_sender,
    wrap_ts_payloads,
)
from tests.support.sidecar_harness import convert_to_rtp
from tests.support.streams import compare_frames, decode_frames, encode_stream

PAYLOADS = [payload[:188] * 2 for payload in generate_ts_payloads(600)]
PACKETS = wrap_ts_payloads(PAYLOADS)


def extract_arrivals(arrivals):
    """Return the extracted stream, the recovered packet counts, and whether flows were ignored."""
    output, warnings = io.BytesIO(), []
    losses = extract_transport_stream(io.BytesIO(build_timed_capture(arrivals)), output, warnings.append)
    return output.getvalue(), losses.recovered_packets, any("ignored" in text for text in warnings)


def schedule_items(items, interval=0.002):
    return [(index * interval, port, data) for index, (port, data) in enumerate(items)]


def schedule_path(packets, port=MEDIA_PORT, start=0.0, lost=()):
    return [(start + index / 500, port, data) for index, data in enumerate(packets) if index not in lost]


@pytest.mark.parametrize(
    ("program", "column_count", "row_count"), [("ffmpeg", 10, 4), ("gst-launch-1.0", 5, 5)]
)
def test_correctable_losses_of_real_fec_sender_give_identical_stream(
    tmp_path, program, column_count, row_count
):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")
    (tmp_path / "in.ts").write_bytes(encode_stream("mpeg2-intra", 48, (176, 144)))
    items = record_fec_sender(program, tmp_path / "in.ts", column_count, row_count)
    expected = b"".join(data[12:] for port, data in items if port == MEDIA_PORT)
    sequences = find_correctable_sequences(items)
    assert len(sequences) > 2 * column_count * row_count
    for seed in range(6):
        # Remove random packets of all three flows until no further loss is correctable.
        received = list(items)
        for item in random.Random(seed).sample(items, len(items) // (1 + seed % 3)):
            if (
                find_correctable_sequences(remainder := [other for other in received if other != item])
                == sequences
            ):
                received = remainder
        lost_count = len(sequences) - sum(port == MEDIA_PORT for port, _ in received)
        assert extract_arrivals(schedule_items(received)) == (expected, {"fec": lost_count}, False)


@pytest.mark.parametrize("port_shift", [0, 1000])
@pytest.mark.parametrize("interval", [0, 0.5])
def test_fec_is_found_on_any_port_at_any_packet_rate(port_shift, interval):
    items = [
        (port if port == MEDIA_PORT else port + port_shift, data)
        for port, data in add_fec_packets(PACKETS, 10, 10)
        if data not in PACKETS[100:110]
    ]
    assert extract_arrivals(schedule_items(items, interval)) == (b"".join(PAYLOADS), {"fec": 10}, False)


def test_flows_of_another_channel_with_equal_headers_are_ignored():
    other_items = add_fec_packets(
        wrap_ts_payloads(payload[:188] for payload in generate_ts_payloads(600, 1)), 5, 5
    )
    arrivals = schedule_items([(port + 10, data) for port, data in other_items]) + schedule_path(
        PACKETS, lost=[50]
    )
    assert extract_arrivals(arrivals) == (b"".join(PAYLOADS[:50] + PAYLOADS[51:]), {}, True)


@pytest.mark.parametrize("skew", [-0.45, 0, 0.45])
@pytest.mark.parametrize("port", [SECOND_PORT, MEDIA_PORT], ids=["other port", "same addresses"])
def test_two_paths_lose_only_packets_that_both_lost(skew, port):
    rng = random.Random(1)
    first_lost, second_lost = {300, *rng.sample(range(600), 25)}, {300, *rng.sample(range(600), 35)}
    arrivals = schedule_path(PACKETS, lost=first_lost) + schedule_path(PACKETS, port, skew, second_lost)
    expected = b"".join(PAYLOADS[index] for index in range(600) if index not in first_lost & second_lost)
    counts = {"second_path": len(first_lost - second_lost)} if port == SECOND_PORT else {}
    assert extract_arrivals(arrivals) == (expected, counts, False)


@pytest.mark.parametrize("lost", [[90], range(100, 300)], ids=["one", "burst"])
@pytest.mark.parametrize("port", [MEDIA_PORT, SECOND_PORT], ids=["SSRC-multiplexed", "session-multiplexed"])
def test_retransmissions_are_detected(lost, port):
    arrivals = schedule_path(PACKETS, lost=lost)
    arrivals += [(index / 500 + 0.8, port, build_retransmission(PACKETS[index], index)) for index in lost]
    assert extract_arrivals(arrivals) == (b"".join(PAYLOADS), {"retransmission": len(lost)}, False)


def test_repair_reports_recovered_packets_and_no_damage(repair, tmp_path):
    data = encode_stream("h264", 30, (96, 96))
    packets = list(chain(*convert_to_rtp(data, size=100)))
    lost_packets = [packets[index] for index in (0, 25, 26, 30, 31)]
    arrivals = schedule_items(
        [item for item in add_fec_packets(packets, 5, 5) if item[1] not in lost_packets]
    )
    report, output = repair(
        build_timed_capture([*arrivals, (0.2, MEDIA_PORT, build_retransmission(packets[30]))]), ".ts"
    )
    assert compare_frames(decode_frames(output), decode_frames(data))
    assert not report.is_damaged and not report.spans
    for item in (report, streamconceal.inspect(tmp_path / "in")):
        assert item.recovered_packets == {"fec": 4, "retransmission": 1}
