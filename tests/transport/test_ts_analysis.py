"""Tests of the live TR 101 290 analysis."""

from collections import Counter

import numpy as np
import pytest

from streamconceal.transport.ts.analysis.analyzer import AnalysisCounts, TsAnalyzer
from streamconceal.transport.ts.packetizer import (
    DEFAULT_PMT_PID,
    PCR_WRAP,
    build_null_packets,
    build_pcr_packet,
    build_section,
    packetize_section,
    read_pcrs,
)
from streamconceal.transport.ts.packets import read_pids
from tests.support.multiplex import AUDIO_PID, PACKET_RATE, PCR_PID, VIDEO_PID, build_multiplex
from tests.support.streams import encode_stream, remux_stream, split_ts_packets


def analyze_packets(packets, batch_size=PACKET_RATE, arrival_times=None):
    analyzer, totals = TsAnalyzer(), AnalysisCounts()
    arrival_times = np.arange(len(packets)) / PACKET_RATE if arrival_times is None else arrival_times
    for start in range(0, len(packets) + batch_size, batch_size):
        counts = analyzer.analyze(
            packets[start : start + batch_size], arrival_times[start : start + batch_size]
        )
        for name, counter in vars(counts).items():
            setattr(totals, name, getattr(totals, name) + counter)
    return totals


def find_packets(packets, pid, start_seconds=2.0, end_seconds=99.0):
    seconds = np.arange(len(packets)) / PACKET_RATE
    return np.flatnonzero((read_pids(packets) == pid) & (seconds >= start_seconds) & (seconds < end_seconds))


def flip_bits(pid, column, mask, count=1):
    def damage_packets(packets):
        index = find_packets(packets, pid)[0]
        packets[index : index + count, column] ^= mask

    return damage_packets


def replace_with_null_packets(pid, end_seconds):
    def damage_packets(packets):
        packets[find_packets(packets, pid, 2, end_seconds)] = build_null_packets(1)

    return damage_packets


def shift_pcrs(ticks, count=None, *, is_signaled=False):
    def damage_packets(packets):
        indices = find_packets(packets, PCR_PID)[:count]
        for index, pcr in zip(indices, read_pcrs(packets[indices])[1].tolist(), strict=True):
            packets[index] = build_pcr_packet(PCR_PID, pcr + ticks)
        packets[indices[0], 5] |= 0x80 * is_signaled

    return damage_packets


def insert_section(pid, table_id):
    def damage_packets(packets):
        index = find_packets(packets, 0x1FFF if pid else pid)[0]
        counter = packets[index, 3]
        packets[index] = packetize_section(pid, build_section(table_id, 1, 0, b""))
        packets[index, 3] = counter

    return damage_packets


def remove_audio_timestamps(packets):
    packets[find_packets(packets, AUDIO_PID, 2, 3), 11] = 0


def scramble_video(packets):
    packets[find_packets(packets, VIDEO_PID, 0), 3] |= 0x80


def scramble_video_with_cat(packets):
    scramble_video(packets)
    insert_section(1, 1)(packets)


CASES = {
    "one sync byte": (flip_bits(0x1FFF, 0, 1), {"Sync_byte_error": 1}),
    "three sync bytes": (flip_bits(0x1FFF, 0, 1, 3), {"Sync_byte_error": 2, "TS_sync_loss": 1}),
    "error indicator": (flip_bits(0x1FFF, 1, 0x80, 3), {"Transport_error": 3}),
    "PAT gap": (replace_with_null_packets(0, 3.6), {"PAT_error": 1}),
    "PAT end": (replace_with_null_packets(0, 99), {"PAT_error": 1}),
    "other table on PID 0": (insert_section(0, 0x42), {"PAT_error": 1}),
    "PMT gap": (replace_with_null_packets(DEFAULT_PMT_PID, 3.6), {"PMT_error": 1}),
    "scrambled PMT": (flip_bits(DEFAULT_PMT_PID, 3, 0x80), {"PMT_error": 1}),
    "short PMT gap": (replace_with_null_packets(DEFAULT_PMT_PID, 2.3), {"Continuity_count_error": 1}),
    "audio end": (replace_with_null_packets(AUDIO_PID, 99), {"PID_error": 1, "PTS_error": 1}),
    "PMT bit error": (flip_bits(DEFAULT_PMT_PID, 18, 1), {"CRC_error": 1}),
    "PCR gap": (
        replace_with_null_packets(PCR_PID, 2.2),
        {"PCR_repetition_error": 1, "PCR_discontinuity_indicator_error": 1},
    ),
    "PCR end": (replace_with_null_packets(PCR_PID, 99), {"PCR_repetition_error": 1}),
    "PCR jump": (shift_pcrs(-(10**10)), {"PCR_discontinuity_indicator_error": 1}),
    "signaled PCR jump": (shift_pcrs(10**10, is_signaled=True), {}),
    "PCR off by 1 us": (shift_pcrs(27, 1), {"PCR_accuracy_error": 2}),
    "PCR off by 0.4 us": (shift_pcrs(11, 1), {}),
    "PTS gap": (remove_audio_timestamps, {"PTS_error": 1}),
    "scrambled without CAT": (scramble_video, {"CAT_error": 1}),
    "scrambled with CAT": (scramble_video_with_cat, {}),
    "other table on PID 1": (insert_section(1, 0x42), {"CAT_error": 1}),
}


@pytest.fixture(scope="module")
def multiplex():
    return build_multiplex(8, first_pcr=PCR_WRAP - 27_000_000)


@pytest.mark.parametrize("name", CASES)
def test_fault_raises_only_its_indicators(multiplex, name):
    damage_packets, expected_errors = CASES[name]
    damage_packets(packets := multiplex.copy())
    for batch_size in (PACKET_RATE, 137):
        assert analyze_packets(packets, batch_size).errors == Counter(expected_errors)


def test_jitter_and_a_stall_of_the_input_are_no_errors(multiplex):
    arrival_times = np.arange(len(multiplex)) // 1234 * 7.0
    totals = analyze_packets(multiplex, arrival_times=arrival_times)
    assert (totals.errors, totals.packets) == (Counter(), Counter(read_pids(multiplex).tolist()))


@pytest.mark.parametrize("options", [{}, {"muxrate": "2000000"}])
def test_ffmpeg_multiplex_has_no_errors(options):
    data = remux_stream(encode_stream("h264-p", 75, size=(176, 144), audio="mp2"), "mpegts", options)
    packets = split_ts_packets(data)
    assert analyze_packets(packets, arrival_times=np.zeros(len(packets))).errors == Counter()


def test_loss_is_counted_per_pid_and_duplicates_are_not(multiplex):
    video, audio = find_packets(multiplex, VIDEO_PID), find_packets(multiplex, AUDIO_PID)
    repeat_counts = np.ones(len(multiplex), int)
    repeat_counts[[*video[:3], video[90], *audio[:2]]], repeat_counts[video[200]] = 0, 2
    totals = analyze_packets(np.repeat(multiplex, repeat_counts, axis=0))
    assert totals.lost_packets == {VIDEO_PID: 4, AUDIO_PID: 2}
    assert totals.errors == {"Continuity_count_error": 3}


@pytest.mark.parametrize("seed", range(6))
def test_every_corrupt_packet_is_counted_once(multiplex, seed):
    packets, rng = multiplex[:1500].copy(), np.random.default_rng(seed)
    packets[rng.integers(0, 1500, 500 << seed), rng.integers(1, 24, 500 << seed)] = rng.integers(
        0, 256, 500 << seed
    )
    totals = analyze_packets(packets, 300)
    assert totals.packets.total() + totals.errors["Transport_error"] == len(packets)
