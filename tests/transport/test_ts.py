"""Tests that each type of transport damage is detected at its exact byte offset."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamconceal.transport.model import Fragment, Loss, LossCause
from streamconceal.transport.timestamps import TimestampUnwrapper
from streamconceal.transport.ts.demuxer import Demuxer
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_pcr_packet,
    build_pes_packet,
    packetize_pes,
    read_pcrs,
)
from tests.support.streams import (
    TS_PACKET_SIZE,
    VIDEO_PID,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    split_ts_packets,
)

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def demux(data, chunk_size=1 << 20):
    """Return the video byte runs between gaps, the timestamps and the losses."""
    demuxer = Demuxer(TS_PACKET_SIZE, 1, (VIDEO_PID, "h264"))
    events = [
        event
        for offset in range(0, len(data), chunk_size)
        for event in demuxer.feed(data[offset : offset + chunk_size])
    ]
    events += demuxer.finish()
    runs, timestamps = [b""], []
    for fragment in (event for event in events if isinstance(event, Fragment)):
        runs += [b""] * fragment.follows_gap
        runs[-1] += fragment.data
        timestamps += [(fragment.pts, fragment.dts)] * (fragment.pts is not None)
    return runs, timestamps, [event for event in events if isinstance(event, Loss)]


@pytest.fixture(scope="module")
def clean():
    return encode_stream("h264", 12)


@pytest.fixture(scope="module")
def packet_index(clean):
    """The index of a packet inside the first picture whose neighbors are all video packets."""
    return int(get_packets_by_picture(clean)[0][25])


def assert_single_gap(runs, clean, missing_size):
    (elementary_stream,), _, _ = demux(clean)
    before, after = runs
    assert (before, after) == (
        elementary_stream[: len(before)],
        elementary_stream[len(before) + missing_size :],
    )


@pytest.mark.parametrize("count", [1, 7, 15, 17])
def test_continuity_gap_is_located(clean, packet_index, count):
    runs, _, losses = demux(drop_packets(clean, range(packet_index, packet_index + count)))
    assert losses == [Loss(LossCause.CONTINUITY, packet_index * TS_PACKET_SIZE, 0, VIDEO_PID, count % 16)]
    assert_single_gap(runs, clean, 184 * count)


@pytest.mark.parametrize("count", [2, 16])
def test_transport_error_indicator_is_reported_as_loss(clean, packet_index, count):
    packet_array = split_ts_packets(clean)
    packet_array[packet_index : packet_index + count, 1] |= 0x80
    runs, _, losses = demux(packet_array.tobytes())
    assert losses[0] == Loss(LossCause.ERROR_BIT, packet_index * TS_PACKET_SIZE, count * TS_PACKET_SIZE)
    assert_single_gap(runs, clean, 184 * count)


@pytest.mark.parametrize("packets", [3, 16])
def test_zero_filled_run_is_located(clean, packet_index, packets):
    start, end = packet_index * TS_PACKET_SIZE + 100, (packet_index + 1 + packets) * TS_PACKET_SIZE
    runs, _, losses = demux(clean[:start] + bytes(end - 50 - start) + clean[end - 50 :])
    assert losses[0] == Loss(LossCause.ZERO_FILL, start, end - start)
    assert_single_gap(runs, clean, 88 + 184 * packets)


def test_truncated_packet_is_reported_as_sync_loss(clean, packet_index):
    runs, _, losses = demux(
        clean[: packet_index * TS_PACKET_SIZE + 60] + clean[packet_index * TS_PACKET_SIZE + 70 :]
    )
    assert losses[0] == Loss(LossCause.LOST_SYNC, packet_index * TS_PACKET_SIZE, TS_PACKET_SIZE - 10)
    assert_single_gap(runs, clean, 184)


def test_bytes_inserted_between_packets_lose_no_payload(clean, packet_index):
    runs, _, losses = demux(
        clean[: packet_index * TS_PACKET_SIZE] + b"junk" * 10 + clean[packet_index * TS_PACKET_SIZE :]
    )
    assert losses == [Loss(LossCause.LOST_SYNC, packet_index * TS_PACKET_SIZE, 40)]
    assert runs == demux(clean)[0]


def test_signalled_discontinuity_is_not_loss(clean):
    packet_array = split_ts_packets(clean)
    video_indices = find_packet_indices(clean)
    jump = next(n for n in video_indices[5:] if packet_array[n, 3] & 0x20 and packet_array[n, 4])
    packet_array[jump, 5] |= 0x80
    later = video_indices[video_indices >= jump]
    packet_array[later, 3] = packet_array[later, 3] & 0xF0 | (packet_array[later, 3] + 5) & 0x0F
    assert demux(packet_array.tobytes()) == demux(clean)


def test_unwrapper_applies_same_offset_to_all_pids():
    unwrapper, wrap = TimestampUnwrapper(), 1 << 33
    assert [unwrapper.unwrap(1, timestamp) for timestamp in (wrap - 3600, 0, 3600)] == [
        wrap - 3600,
        wrap,
        wrap + 3600,
    ]
    assert unwrapper.unwrap(2, 1000) == wrap + 1000
    assert unwrapper.unwrap(1, 900_000_000) == wrap + 7200
    assert unwrapper.unwrap(2, 900_000_500) == wrap + 7700


@deterministic
@given(st.data())
def test_result_does_not_depend_on_chunking(data):
    stream = bytearray(encode_stream("h264", 12))
    for _ in range(data.draw(st.integers(0, 4))):
        offset, size = data.draw(st.integers(0, len(stream))), data.draw(st.integers(0, 3000))
        stream[offset : offset + size] = data.draw(st.one_of(st.just(bytes(size)), st.binary(max_size=300)))
    assert demux(bytes(stream), data.draw(st.integers(100, 5000))) == demux(bytes(stream))


@deterministic
@given(st.lists(st.binary(min_size=1, max_size=900), min_size=3, max_size=6), st.integers(0, (1 << 33) - 8))
def test_packetized_payloads_round_trip(payloads, dts):
    parts = [
        packetize_pes(VIDEO_PID, build_pes_packet(0xE0, payload, dts + 7, dts), random_access=True)
        for payload in payloads
    ]
    runs, timestamps, losses = demux(
        ContinuityCounterWriter().write_counters(np.concatenate([*parts, build_pcr_packet(5, 0)])).tobytes()
    )
    assert (runs, timestamps, losses) == ([b"".join(payloads)], [(dts + 7, dts)] * len(payloads), [])
    assert read_pcrs(build_pcr_packet(5, dts * 300 + 299))[1].tolist() == [dts * 300 + 299]
