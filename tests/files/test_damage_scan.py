"""Tests the detection and the reporting of damage that the transport does not show."""

import io

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.files import indexed_input
from streamconceal.report.model import Outage
from streamconceal.report.summary import format_brief_summary, format_summary
from streamconceal.transport.model import LossCause
from tests.support.captures import build_capture
from tests.support.h264_marking import encode_long_term_stream
from tests.support.sidecar_harness import build_rtp_packet
from tests.support.streams import (
    collect_decoder_errors,
    compare_frames,
    compute_psnr,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
    split_ts_packets,
)

SIZE = (176, 144)
PICTURE_START_CODE = b"\0\0\1\0"


@pytest.fixture
def inspect(tmp_path):
    def run_inspect(data, **options):
        (tmp_path / "in").write_bytes(data)
        return streamconceal.inspect(tmp_path / "in", **options)

    return run_inspect


def list_damaged_frames(report):
    return [damage.frame for damage in report.damage]


def drop_16_packets(data, packet_indices):
    return drop_packets(data, packet_indices[2:18])


def remux_after_loss(data, packet_indices):
    return remux_stream(drop_packets(data, packet_indices[3:6]), "mpegts")


def flip_bit(data, packet_indices):
    packets = split_ts_packets(data)
    packets[packet_indices[3], 100] ^= 0x10
    return packets.tobytes()


@pytest.mark.parametrize(
    ("profile", "damage"),
    [
        ("h264", drop_16_packets),
        ("h264", remux_after_loss),
        ("h264", flip_bit),
        ("h264-mbaff", drop_16_packets),
        ("hevc", drop_16_packets),
        ("mpeg2", remux_after_loss),
    ],
)
def test_corrupt_picture_with_valid_counters_is_repaired(repair, profile, damage):
    clean = encode_stream(profile, 48, SIZE)
    report, output = repair(damage(clean, get_packets_by_picture(clean)[24]), ".ts")
    assert (report.transport_losses, list_damaged_frames(report)) == ([], [24])
    assert collect_decoder_errors(output) == []
    frames, expected_frames = decode_frames(output), decode_frames(clean)
    assert compare_frames(frames[:12], expected_frames[:12])
    assert compute_psnr(frames, expected_frames) > 27


@pytest.mark.parametrize(("suffix", "options"), [(".ts", {}), (".y4m", {}), (".mkv", {"reencode": True})])
def test_slice_with_data_after_its_last_block_is_concealed_in_any_output(repair, suffix, options):
    clean = encode_stream("mpeg2-intra", 8, SIZE, raw=True)
    *pictures, remainder = clean.split(PICTURE_START_CODE, 4)
    # The last row of picture 2 gets a copy of its own data, so every block is written before the error.
    last_row = pictures[3].rpartition(b"\0\0\1\x09")[2].partition(b"\0\0\1")[0]
    pictures[3] = pictures[3].replace(last_row, last_row.rstrip(b"\0") * 2)
    report, _ = repair(PICTURE_START_CODE.join([*pictures, remainder]), suffix, **options)
    assert list_damaged_frames(report) == [2]


@pytest.mark.parametrize("muxer", ["mpegts", "mp4", "matroska", "h264"])
def test_quick_scan_states_that_it_omits_the_check(inspect, muxer):
    clean = encode_stream("h264-p", 96, SIZE)
    damaged = remux_stream(drop_16_packets(clean, get_packets_by_picture(clean)[48]), muxer)
    for options in {}, {"thorough": True}:
        report = inspect(damaged, **options)
        assert (report.pictures, list_damaged_frames(report), report.notes) == (96, [48], [])
    report = inspect(damaged, quick=True)
    assert (report.pictures, report.is_damaged) == (96, False)
    assert "were not decoded" in list(format_summary(report))[-1]


def test_intact_container_is_scanned_only_at_its_ends(inspect, monkeypatch):
    results, scan_track = [], indexed_input.scan_track

    def record_result(*arguments, **options):
        results.append(scan_track(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(indexed_input, "scan_track", record_result)
    assert inspect(remux_stream(encode_stream("h264", 144, (96, 96)), "mp4")).pictures == 144
    assert sum(len(segment.frames) for _, segment in results[0].segments) < 80


@pytest.mark.parametrize("profile", ["h264-p", "hevc-closed"])
def test_received_half_of_a_zeroed_sample_is_kept(repair, profile):
    data = bytearray(remux_stream(encode_stream(profile, 48, SIZE), "mp4"))
    with av.open(io.BytesIO(data)) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][1]
    # The slice is the last NAL unit, and has about twice this size.
    end, zeroed_size = packet.pos + packet.size, 1700
    data[end - zeroed_size : end] = bytes(zeroed_size)
    [damage] = repair(data, ".mp4")[0].damage
    assert damage.frame == 24 and 0.3 < damage.share < 0.7


def test_corruption_in_the_last_picture_is_damage_and_truncation_is_not(inspect):
    clean = encode_stream("h264-p", 25, SIZE)
    packet_indices = get_packets_by_picture(clean)[24]
    report = inspect(flip_bit(clean, packet_indices))
    assert (list_damaged_frames(report), report.cut_short) == ([24], [])
    for index in packet_indices[1::3]:
        report = inspect(split_ts_packets(clean)[:index].tobytes())
        assert (report.is_damaged, len(report.cut_short)) == (False, 1)


def test_slices_truncated_by_an_rtp_sender_are_concealed(repair):
    datagrams = []
    with av.open(io.BytesIO(encode_stream("h264-p", 48, SIZE))) as container:
        for index, packet in enumerate(packet for packet in container.demux() if packet.size):
            *header_units, coded_slice = (unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:])
            coded_slice = coded_slice[: len(coded_slice) // 2] if index in (7, 24, 40) else coded_slice
            for unit in (*header_units, coded_slice):
                datagrams.append(
                    build_rtp_packet(len(datagrams), index * 3600, unit, marker=unit is coded_slice)
                )
    report, output = repair(build_capture(datagrams), ".mp4")
    assert (report.transport_losses, list_damaged_frames(report)) == ([], [7, 24, 40])
    assert (len(decode_frames(output)), collect_decoder_errors(output)) == (48, [])


@pytest.mark.parametrize("quick", [False, True])
def test_packets_that_were_not_descrambled_are_concealed(repair, quick):
    clean = encode_stream("h264-p", 96, SIZE)
    packets, indices = split_ts_packets(clean), get_packets_by_picture(clean)[48][4:7]
    packets[indices, 3] |= 0x80
    packets[indices, 4:] = np.random.default_rng(0).integers(0, 256, (3, 184))
    report, output = repair(packets.tobytes(), ".ts", quick=quick)
    assert [(loss.cause, loss.size) for loss in report.transport_losses] == [(LossCause.SCRAMBLED, 3 * 188)]
    assert list_damaged_frames(report) == [48]
    assert (split_ts_packets(output)[:, 3] < 0x80).all() and collect_decoder_errors(output) == []


@pytest.mark.parametrize(("seconds", "suffix"), [(12, ".ts"), (12, ".y4m"), (100, ".ts")])
def test_unfilled_outage_is_reported_with_its_duration(repair, seconds, suffix):
    times = (*range(48), *range(24 + 25 * seconds, 48 + 25 * seconds))
    clean = encode_stream("h264-p", 72, (96, 96), times=times)
    groups = get_packets_by_picture(clean)
    report, _ = repair(drop_packets(clean, range(groups[24][0], groups[48][0])), suffix)
    assert report.outages == [Outage(0.96, seconds)]
    assert report.to_dict()["outages"] == [{"time": 0.96, "duration": seconds}]
    for lines in format_summary(report), format_brief_summary(report):
        assert f"{seconds}.0 s of video are missing at 0:00:00.960, and cannot be filled." in lines


@pytest.mark.parametrize(("profile", "expected_count"), [("h264", 23), ("hevc-closed", 23), ("mpeg2", 11)])
def test_frames_before_the_first_key_frame_are_counted(repair, profile, expected_count):
    clean = encode_stream(profile, 48, SIZE)
    for suffix in ".ts", ".y4m":
        report, _ = repair(drop_packets(clean, get_packets_by_picture(clean)[0][:18]), suffix)
        assert (report.undecodable_frames, report.pictures) == (expected_count, 47 - expected_count)
        for lines in format_summary(report), format_brief_summary(report):
            assert f"{expected_count} frames at the start cannot be decoded" in " ".join(lines)


@pytest.mark.parametrize("delays_b_pictures", [False, True])
@pytest.mark.parametrize("damaged_index", [17, 21])
def test_small_loss_in_a_stream_with_mmco_4_keeps_every_frame(repair, delays_b_pictures, damaged_index):
    clean = encode_long_term_stream(51, SIZE, delays_b_pictures=delays_b_pictures)
    report, output = repair(drop_packets(clean, get_packets_by_picture(clean)[damaged_index][-1:]), ".ts")
    frames, expected_frames = decode_frames(output), decode_frames(clean)
    assert (list_damaged_frames(report), len(frames)) == ([damaged_index], 51)
    assert compare_frames(frames[:12] + frames[34:], expected_frames[:12] + expected_frames[34:])
