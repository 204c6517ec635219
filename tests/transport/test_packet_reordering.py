"""Tests that reordered and duplicated datagrams are corrected, and that losses are not reordered."""

import random

import numpy as np
import pytest

from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import LossCause
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.reordering import reorder_chunks, restore_packet_order
from tests.support.sidecar_harness import split_datagrams
from tests.support.streams import (
    TS_PACKET_SIZE,
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    split_ts_packets,
)

FRAME_SIZE = (96, 96)


def delay_datagram(data, index, by):
    parts = split_datagrams(data)
    parts.insert(index + by, parts.pop(index))
    return b"".join(parts)


def reorder_stream(data, chunk_size=1 << 20):
    chunks = (data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size))
    return b"".join(
        event
        for event in reorder_chunks(chunks, TS_PACKET_SIZE, DeclaredLosses())
        if isinstance(event, bytes)
    )


def extract_video_packets(data):
    return split_ts_packets(data)[find_packet_indices(data)].tobytes()


@pytest.mark.parametrize("suffix", [".ts", ".mkv", ".y4m"])
@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
def test_swapped_datagrams_cause_no_damage(repair, profile, suffix):
    clean = encode_stream(profile, 72, FRAME_SIZE, audio="ac3")
    indices = [int(get_packets_by_picture(clean)[frame][0]) // 7 for frame in (10, 35, 60)]
    report, output = repair(
        delay_datagram(delay_datagram(delay_datagram(clean, indices[0], 1), indices[1], 1), indices[2], 3),
        suffix,
    )
    assert compare_frames(decode_frames(output), decode_frames(clean))
    assert {loss.cause for loss in report.transport_losses} == {LossCause.DISORDER}
    assert (report.pictures, report.damage, report.spans, report.silences) == (72, [], [], [])


def test_every_adjacent_swap_is_reordered():
    clean = encode_stream("h264-sliced", 24)
    for index in range(1, len(split_datagrams(clean)) - 3):
        assert extract_video_packets(
            reorder_stream(delay_datagram(clean, index, 1))
        ) == extract_video_packets(clean)


@pytest.mark.parametrize("by", [16, -16])
def test_displacement_by_sixteen_packets_is_detected_from_dts(by):
    clean = extract_video_packets(encode_stream("h264-p", 72, FRAME_SIZE))
    packets = list(split_ts_packets(clean))
    displaced, packets[40:47] = packets[40:47], []
    packets[40 + by : 40 + by] = displaced
    assert reorder_stream(np.array(packets).tobytes()) == clean


def test_swap_next_to_loss_preserves_frame_count(repair):
    clean = extract_video_packets(encode_stream("h264-p", 72, FRAME_SIZE))
    parts = split_datagrams(delay_datagram(clean, 12, 1))
    del parts[14]
    report, output = repair(b"".join(parts), ".y4m")
    assert len(decode_frames(output)) == 72
    assert [loss.cause for loss in report.transport_losses] == [LossCause.DISORDER, LossCause.CONTINUITY]


@pytest.mark.parametrize("suffix", [".ts", ".y4m"])
@pytest.mark.parametrize("by", [4, 7, 15])
def test_late_duplicate_is_dropped(repair, by, suffix):
    clean = encode_stream("h264", 72, FRAME_SIZE, audio="ac3")
    parts, index = split_datagrams(clean), int(get_packets_by_picture(clean)[24][2]) // 7
    parts.insert(index + 1 + by, parts[index])
    report, output = repair(b"".join(parts), suffix)
    assert compare_frames(decode_frames(output), decode_frames(clean))
    assert not report.damage


def test_duplicate_with_continuous_counter_is_dropped():
    clean = extract_video_packets(encode_stream("h264", 24))
    repeated = (
        clean[: 56 * TS_PACKET_SIZE]
        + clean[40 * TS_PACKET_SIZE : 47 * TS_PACKET_SIZE]
        + clean[56 * TS_PACKET_SIZE :]
    )
    assert extract_video_packets(reorder_stream(repeated)) == clean


@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_packet_loss_is_not_reordered(rate):
    rng, parts = random.Random(0), split_datagrams(encode_stream("mpeg2", 48, audio="mp2"))
    for _ in range(40):
        lossy = b"".join(datagram for datagram in parts if rng.random() > rate)
        assert reorder_stream(lossy) == lossy


def test_random_access_and_sequential_reordering_are_identical(tmp_path):
    clean = np.tile(split_ts_packets(extract_video_packets(encode_stream("h264", 24))), (40, 1))
    clean[:, 3] = clean[:, 3] & 0xF0 | np.arange(len(clean)) % 16
    swapped, indices = clean.tobytes(), range(5, len(clean) // 7 - 5, 61)
    for index in indices:
        swapped = delay_datagram(swapped, index, 1)
    (tmp_path / "in").write_bytes(swapped)
    with (tmp_path / "in").open("rb") as file:
        recording = RandomAccessInput(file, DeclaredLosses())
        assert len(
            restore_packet_order(recording, TS_PACKET_SIZE, [7 * TS_PACKET_SIZE * index for index in indices])
        ) == len(indices)
        assert (
            b"".join(recording.iter_chunks(size=9999)) == reorder_stream(swapped, 100_000) == clean.tobytes()
        )
    assert (tmp_path / "in").read_bytes() == swapped


def test_late_datagram_at_end_of_stream_is_reordered():
    clean = extract_video_packets(encode_stream("h264-p", 72, FRAME_SIZE))[: 20 * 7 * TS_PACKET_SIZE]
    assert reorder_stream(delay_datagram(clean, 16, 3)) == clean


def test_restored_order_is_written_when_another_loss_needs_a_span(repair):
    clean = encode_stream("h264-p", 120, FRAME_SIZE)
    damaged = drop_packets(
        delay_datagram(clean, int(get_packets_by_picture(clean)[10][0]) // 7, 1),
        get_packets_by_picture(clean)[80],
    )
    report, output = repair(damaged, ".ts")
    assert [damage.frame for damage in report.damage] == [80]
    assert compare_frames(decode_frames(output)[:72], decode_frames(clean)[:72])
