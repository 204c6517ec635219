"""Test that a repaired transport stream keeps its other PIDs, PCRs, bit rate and A/V sync."""

import io
import logging
import random

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_pes_packet,
    packetize_pes,
    packetize_section,
    read_pcrs,
)
from tests.support.streams import (
    AUDIO_PID,
    REAL_CAPTURES_DIRECTORY,
    VIDEO_PID,
    collect_decoder_errors,
    compare_frames,
    decode_audio,
    decode_frames,
    drop_bursts,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    needs_real_captures,
    remux_stream,
    split_ts_packets,
)

FRAME_SIZE = (96, 96)
TELETEXT_PID, CUE_PID, PMT_PID = 0x200, 0x201, 0x1000


def find_tone_onsets(data):
    """Return the sample index at which each tone starts."""
    loud = np.flatnonzero(np.abs(decode_audio(data)) > 0.2)
    return loud[np.diff(loud, prepend=-48000) > 24000]


@pytest.mark.parametrize(
    ("codec", "frame_size"), [("aac", 1024), ("ac3", 1536), ("eac3", 1536), ("mp2", 1152)]
)
def test_audio_stays_in_sync_after_100_bursts(tmp_path, repair, codec, frame_size):
    clean = encode_stream("h264-p", 1030, FRAME_SIZE, audio=codec)
    rng, packet_count = random.Random(0), len(split_ts_packets(clean))
    starts = [rng.randrange(packet_count // 20, packet_count * 19 // 20) for _ in range(100)]
    report, output = repair(
        drop_packets(clean, [index for start in starts for index in range(start, start + 14)]),
        ".ts",
        policy="estimate",
    )
    assert len(decode_frames(output)) == 1030
    assert abs(len(decode_audio(output)) - len(decode_audio(clean))) < frame_size
    assert abs(find_tone_onsets(output)[-1] - find_tone_onsets(clean)[-1]) < frame_size
    assert len(report.silences) > 20
    assert collect_decoder_errors(output) == []
    assert sum(streamconceal.inspect(tmp_path / "out.ts").tr101290.values()) == 0


def test_audio_loss_hidden_by_counter_wrap_is_filled(repair):
    clean = encode_stream("h264-p", 100, FRAME_SIZE, audio="mp2")
    selected = find_packet_indices(clean, AUDIO_PID)
    first = int(np.flatnonzero(split_ts_packets(clean)[selected, 1] & 0x40)[9])
    _, output = repair(drop_packets(clean, range(selected[first], selected[first + 15] + 4)), ".ts")
    assert len(decode_audio(output)) == len(decode_audio(clean))


def add_teletext_and_cues(data):
    pmt = "02b0000001c10000e100f006" + "050443554549" + "1be100f000"
    pmt += "06e200f007" + "560566696e0900" + "86e201f000"
    packets, page = split_ts_packets(data), b"\x10" + (b"\x02\x2c" + bytes(range(44))) * 7
    section = bytearray.fromhex(pmt)
    section[2] = len(section) + 1
    packets[find_packet_indices(data, PMT_PID)] = packetize_section(PMT_PID, bytes(section))
    parts = []
    for number, part in enumerate(np.array_split(packets, 40)):
        cue = packetize_section(CUE_PID, bytes.fromhex("fc3011000000000000fffff000000000"))
        parts += [
            part,
            packetize_pes(TELETEXT_PID, build_pes_packet(0xBD, page + bytes([number]), 3600 * number)),
            cue,
        ]
    return ContinuityCounterWriter().write_counters(np.concatenate(parts)).tobytes()


def extract_packets_without_counters(data, pid):
    selected = split_ts_packets(data)[find_packet_indices(data, pid)]
    selected[:, 3] &= 0xF0
    return selected.tobytes()


def test_other_pids_are_copied_unchanged(repair):
    clean = add_teletext_and_cues(encode_stream("h264", 100, FRAME_SIZE))
    report, output = repair(drop_packets(clean, np.concatenate(get_packets_by_picture(clean)[30:32])), ".ts")
    assert report.spans
    for pid in (0, PMT_PID, TELETEXT_PID, CUE_PID):
        assert (
            extract_packets_without_counters(output, pid)
            == extract_packets_without_counters(clean, pid)
            != b""
        )


def test_unsupported_streams_are_reported_before_scan(tmp_path, caplog):
    (tmp_path / "in").write_bytes(add_teletext_and_cues(encode_stream("h264", 100, FRAME_SIZE)))
    warnings_by_stage = {}

    def progress(stage, completed_count, total):
        warnings_by_stage.setdefault(stage, list(caplog.messages))

    with caplog.at_level(logging.WARNING):
        report = streamconceal.repair(tmp_path / "in", tmp_path / "out.mp4", progress=progress)
    assert report.notes == warnings_by_stage["Examining"]
    assert report.notes == [
        "MP4 does not support dvb_teletext subtitle stream 512; omitting it.",
        "MP4 does not support scte_35 data stream 513; omitting it.",
    ]


def test_remainder_of_damaged_pes_packet_is_dropped(repair):
    clean = add_teletext_and_cues(encode_stream("h264", 100, FRAME_SIZE))
    selected = find_packet_indices(clean, TELETEXT_PID)
    _, output = repair(drop_packets(clean, [selected[10]]), ".ts")
    assert extract_packets_without_counters(output, TELETEXT_PID) == extract_packets_without_counters(
        drop_packets(clean, selected[10:12]), TELETEXT_PID
    )


def measure_pcr_errors(data):
    """Return each PCR's deviation from the line through the first and last PCR, and the packet duration, in
    27 MHz ticks.
    """
    index, pcrs = read_pcrs(split_ts_packets(data))
    return pcrs - np.interp(index, index[[0, -1]], pcrs[[0, -1]]), (pcrs[-1] - pcrs[0]) / (
        index[-1] - index[0]
    )


@pytest.mark.parametrize("profile", ["h264", "mpeg2"])
def test_cbr_multiplex_keeps_bit_rate(tmp_path, repair, profile):
    clean = remux_stream(
        encode_stream(profile, 200, (176, 144), audio="mp2"), "mpegts", {"muxrate": "900000"}
    )
    report, output = repair(drop_bursts(clean, 4, 8), ".ts")
    errors, packet_ticks = measure_pcr_errors(output)
    assert report.spans
    assert packet_ticks == pytest.approx(measure_pcr_errors(clean)[1], rel=1e-6)
    assert np.abs(errors).max() < 13  # 500 ns
    assert len(output) == pytest.approx(len(clean), rel=0.002)
    assert len(decode_frames(output)) == 200
    assert sum(streamconceal.inspect(tmp_path / "out.ts").tr101290.values()) == 0


def simulate_outage(seconds):
    clean = remux_stream(
        encode_stream("h264-p", 25 * seconds + 120, FRAME_SIZE, audio="mp2"), "mpegts", {"pcr_period": "40"}
    )
    groups = get_packets_by_picture(clean)
    return clean, drop_packets(clean, range(groups[60][0], groups[60 + 25 * seconds][0]))


def test_short_outage_is_filled_with_frames_pcrs_and_tables(tmp_path, repair):
    clean, damaged = simulate_outage(3)
    _, output = repair(damaged, ".ts")
    assert len(decode_frames(output)) == len(decode_frames(clean))
    assert len(decode_audio(output)) == len(decode_audio(clean))
    pcrs = read_pcrs(split_ts_packets(output))[1]
    assert 0 < np.diff(pcrs).min() <= np.diff(pcrs).max() <= 27e6 * 0.04
    assert sum(streamconceal.inspect(tmp_path / "out.ts").tr101290.values()) == 0


def test_long_outage_remains_timestamp_gap(repair):
    clean, damaged = simulate_outage(11)
    _, output = repair(damaged, ".ts")
    with av.open(io.BytesIO(output)) as container:
        steps = np.diff([frame.time for frame in container.decode(video=0)])
    assert 10 < steps.max() < 11.1
    assert compare_frames(decode_frames(output)[-20:], decode_frames(clean)[-20:])


def build_two_programme_stream():
    """Return a stream whose second programme is a copy of the first on other PIDs."""
    data = encode_stream("h264", 100, FRAME_SIZE)
    packets, second = split_ts_packets(data), split_ts_packets(data)[find_packet_indices(data)]
    second[:, 2] = 0x10
    packets[find_packet_indices(data, 0)] = packetize_section(
        0, bytes.fromhex("00b0110001c100000001f0000002f001")
    )
    pmt = packetize_section(0x1001, bytes.fromhex("02b0120002c10000e110f0001be110f000"))
    mixed = np.insert(packets, find_packet_indices(data) + 1, second, axis=0)
    return (
        ContinuityCounterWriter()
        .write_counters(np.insert(mixed, find_packet_indices(mixed.tobytes(), PMT_PID) + 1, pmt, axis=0))
        .tobytes()
    )


def test_every_programme_is_repaired(tmp_path, repair):
    clean = build_two_programme_stream()
    report, _ = repair(
        drop_packets(
            clean, [find_packet_indices(clean, VIDEO_PID)[150], find_packet_indices(clean, 0x110)[60]]
        ),
        ".ts",
    )
    assert [
        (programme_report.programme, len(programme_report.spans))
        for programme_report in (report, *report.others)
    ] == [(1, 1), (2, 1)]
    assert not streamconceal.inspect(tmp_path / "out.ts", thorough=True).is_damaged


def test_unselected_programme_keeps_continuity_errors(tmp_path, repair):
    clean = build_two_programme_stream()
    report, _ = repair(
        drop_packets(
            clean, [find_packet_indices(clean, VIDEO_PID)[150], find_packet_indices(clean, 0x110)[60]]
        ),
        ".ts",
        programme=2,
    )
    assert (report.programme, report.others) == (2, [])
    assert [loss.pid for loss in streamconceal.inspect(tmp_path / "out.ts").transport_losses] == [VIDEO_PID]


def test_frames_continue_after_video_pid_change(tmp_path):
    data = encode_stream("h264", 48, FRAME_SIZE)
    remapped = remux_stream(
        data, "mpegts", {"mpegts_start_pid": "0x300", "tables_version": "1", "output_ts_offset": "1.92"}
    )
    (tmp_path / "in").write_bytes(data + remapped)
    assert compare_frames(
        [frame.planes for frame in streamconceal.frames(tmp_path / "in")], decode_frames(data) * 2
    )


def test_tr101290_first_priority_errors_are_counted(tmp_path):
    clean = encode_stream("h264-p", 200, FRAME_SIZE, audio="mp2")
    packets = split_ts_packets(
        drop_packets(
            clean, [*find_packet_indices(clean, 0)[5:12], *find_packet_indices(clean, AUDIO_PID)[60:]]
        )
    )
    video = find_packet_indices(packets.tobytes())
    packets[video[100], 0] = 0
    packets[video[200] : video[200] + 3, 0] = 0x48
    (tmp_path / "in").write_bytes(packets.tobytes())
    counts = streamconceal.inspect(tmp_path / "in").tr101290
    assert counts.pop("Continuity_count_error") >= 3
    assert counts == {"TS_sync_loss": 1, "Sync_byte_error": 3, "PAT_error": 1, "PMT_error": 0, "PID_error": 1}


@needs_real_captures
@pytest.mark.parametrize(("programme", "video_count"), [(None, 2), (8810, 1)])
def test_programmes_with_independent_clocks_start_together_in_matroska(repair, programme, video_count):
    _, output = repair(
        (REAL_CAPTURES_DIRECTORY / "dvb_2programs_h264_1080i.ts").read_bytes(), ".mkv", programme=programme
    )
    with av.open(io.BytesIO(output)) as container:
        assert len(container.streams.video) == video_count
        assert container.duration < 5 * av.time_base
