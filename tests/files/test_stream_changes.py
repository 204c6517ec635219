"""Test transport streams whose video changes its codec, size or PID, or has an ambiguous stream type."""

import io

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.transport.ts.packetizer import ContinuityCounterWriter
from streamconceal.transport.ts.psi import replace_pmt_entries
from tests.support.streams import (
    VIDEO_PID,
    collect_decoder_errors,
    compare_frames,
    compute_psnr,
    decode_frames,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    remux_stream,
    split_ts_packets,
)

FRAME_COUNT, FRAME_SIZE, PMT_PID, OTHER_PID = 36, (128, 96), 0x1000, 0x300


def build_part(profile, version=0, pid=VIDEO_PID, size=FRAME_SIZE, frame_count=FRAME_COUNT, **options):
    """Return a stream that has PMT `version`, and starts after `version` earlier parts."""
    options |= {
        "mpegts_start_pid": str(pid),
        "tables_version": str(version),
        "output_ts_offset": str(1 + version * frame_count / 25),
    }
    return remux_stream(encode_stream(profile, frame_count, size), "mpegts", options)


def join_parts(*parts):
    return ContinuityCounterWriter().write_counters(split_ts_packets(b"".join(parts))).tobytes()


def damage_picture(data, parts, part_index, pid=VIDEO_PID):
    """Drop the last packet of the second key frame or, in a longer GOP, of frame 12 of a part."""
    first_index = sum(map(len, parts[:part_index])) // 188
    indices = find_packet_indices(parts[part_index], pid)
    starts = np.flatnonzero(split_ts_packets(parts[part_index])[indices, 1] & 0x40)
    return drop_packets(data, [first_index + indices[starts[11] - 1]])


def read_frames(path):
    return [frame.planes for frame in streamconceal.frames(path)]


@pytest.mark.parametrize(
    ("first_profile", "profile", "pid", "size"),
    [
        ("mpeg2", "h264-p", VIDEO_PID, FRAME_SIZE),
        ("h264-p", "mpeg2", OTHER_PID, (96, 96)),
        ("h264-p", "h264-p", OTHER_PID, FRAME_SIZE),
    ],
)
def test_loss_after_change_is_repaired_and_reported(tmp_path, repair, first_profile, profile, pid, size):
    parts = build_part(first_profile), build_part(profile, 1, pid, size)
    damaged = damage_picture(join_parts(*parts), parts, 1, pid)
    report, output = repair(damaged, ".ts")
    assert (report.pictures, report.damaged_pictures, report.others) == (2 * FRAME_COUNT, 1, [])
    assert FRAME_COUNT + 8 <= report.damage[0].frame <= FRAME_COUNT + 12
    assert report.damage[0].time == pytest.approx(report.damage[0].frame / 25, abs=0.05)
    assert compare_frames(decode_frames(output[: len(parts[0])]), decode_frames(parts[0]))
    assert compute_psnr(decode_frames(output[len(parts[0]) :]), decode_frames(parts[1])) > 28
    assert collect_decoder_errors(output[len(parts[0]) :]) == []
    assert not streamconceal.inspect(tmp_path / "out.ts").is_damaged


def test_undamaged_changes_are_copied_and_decoded(tmp_path, repair):
    parts = build_part("mpeg2"), build_part("hevc", 1, OTHER_PID), build_part("h264", 2)
    report, output = repair(join_parts(*parts), ".ts")
    assert (report.pictures, report.is_damaged, output) == (3 * FRAME_COUNT, False, join_parts(*parts))
    assert compare_frames(
        read_frames(tmp_path / "in"), [frame for part in parts for frame in decode_frames(part)]
    )
    assert len(decode_frames(repair(output, ".y4m")[1])) == 3 * FRAME_COUNT


@pytest.mark.parametrize("shift", [-30, 30])
def test_codec_changes_with_bitstream_when_pmt_is_early_or_late(tmp_path, shift):
    parts = build_part("mpeg2"), build_part("h264", 1)
    packets, boundary = split_ts_packets(b"".join(parts)), len(parts[0]) // 188
    indices = find_packet_indices(packets.tobytes(), PMT_PID)
    packets[indices] = packets[np.where(indices < boundary + shift, indices[0], indices[-1])]
    (tmp_path / "in").write_bytes(join_parts(packets.tobytes()))
    report = streamconceal.inspect(tmp_path / "in")
    assert (report.pictures, report.is_damaged) == (2 * FRAME_COUNT, False)


@pytest.mark.parametrize(
    ("suffix", "pid", "options"),
    [(".mp4", VIDEO_PID, {}), (".mkv", OTHER_PID, {}), (".ts", VIDEO_PID, {"codec": "h264"})],
)
def test_output_with_one_codec_has_all_frames(repair, suffix, pid, options):
    parts = build_part("h264"), build_part("mpeg2", 1, pid), build_part("h264-p", 2)
    report, output = repair(join_parts(*parts), suffix, **options)
    frames, expected = decode_frames(output), [frame for part in parts for frame in decode_frames(part)]
    with av.open(io.BytesIO(output)) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264"]
    assert report.pictures == len(frames) == 3 * FRAME_COUNT
    assert compute_psnr(frames, expected) > 35
    assert compare_frames(frames[-FRAME_COUNT:], expected[-FRAME_COUNT:]) == (not options)


@pytest.mark.parametrize("lost_index", [None, 10, 18])
def test_bitstream_continues_across_pid_change(tmp_path, repair, lost_index):
    clean = build_part("h264-p")
    groups, packets = get_packets_by_picture(clean), split_ts_packets(clean)
    for index in range(groups[15][0], len(packets)):
        if index in find_packet_indices(clean):
            packets[index, 1] |= OTHER_PID >> 8
    pmt = split_ts_packets(build_part("h264-p", 1, OTHER_PID))[find_packet_indices(clean, PMT_PID)[0]]
    packets[[index for index in find_packet_indices(clean, PMT_PID) if index > groups[14][0]]] = pmt
    data = drop_packets(join_parts(packets.tobytes()), groups[lost_index][-1:] if lost_index else [])
    report, _ = repair(data, ".ts")
    assert (report.pictures, report.notes, report.is_damaged) == (FRAME_COUNT, [], bool(lost_index))
    assert not streamconceal.inspect(tmp_path / "out.ts").is_damaged
    for frames in read_frames(tmp_path / "out.ts"), decode_frames(repair(data, ".mp4")[1]):
        assert compute_psnr(frames, decode_frames(clean)) > 28
        assert compare_frames(frames[24:], decode_frames(clean)[24:])


def test_valid_pat_and_pmt_change_is_no_tr101290_error(tmp_path):
    options = {"size": (96, 96), "frame_count": 150}
    second_part = build_part("h264-p", 1, OTHER_PID, mpegts_pmt_start_pid="4200", **options)
    (tmp_path / "in").write_bytes(join_parts(build_part("h264-p", **options), second_part))
    assert set(streamconceal.inspect(tmp_path / "in").tr101290.values()) == {0}


def replace_stream_type(data, input_type, stream_type):
    packets, entries = split_ts_packets(data), {(VIDEO_PID, input_type): (VIDEO_PID, stream_type)}
    for index in find_packet_indices(data, PMT_PID):
        packets[index, 4:] = list(replace_pmt_entries(packets[index, 4:].tobytes(), entries))
    return packets.tobytes()


def test_loss_in_unsupported_codec_remains_continuity_gap(tmp_path, repair):
    parts = build_part("h264-p"), replace_stream_type(build_part("h264-p", 1), 0x1B, 0xEA)
    report, _ = repair(damage_picture(damage_picture(join_parts(*parts), parts, 1), parts, 0), ".ts")
    losses = streamconceal.inspect(tmp_path / "out.ts").transport_losses
    assert [(loss.pid, loss.packets) for loss in losses] == [(VIDEO_PID, 1)]
    assert losses[0].offset > len(parts[0])
    assert f"These PIDs lost packets and could not be repaired: {VIDEO_PID}." in report.notes


@pytest.mark.parametrize(
    ("profile", "input_type", "stream_type"),
    [("mpeg2", 0x02, 0x01), ("mpeg2", 0x02, 0x80), ("h264", 0x1B, 0x06), ("hevc", 0x24, 0x06)],
)
def test_codec_of_ambiguous_stream_type_comes_from_bitstream(repair, profile, input_type, stream_type):
    clean = encode_stream(profile, FRAME_COUNT, FRAME_SIZE)
    lost_indices = get_packets_by_picture(clean)[24][-1:]
    expected_report, expected_output = repair(drop_packets(clean, lost_indices), ".ts")
    report, output = repair(
        drop_packets(replace_stream_type(clean, input_type, stream_type), lost_indices), ".ts"
    )
    assert (report.codec, report.damaged_pictures, report.notes) == (expected_report.codec, 1, [])
    assert output == replace_stream_type(expected_output, input_type, stream_type)
