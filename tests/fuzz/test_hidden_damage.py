"""Damage that leaves no block undecoded must be reported, and must not reach the output."""

import re

import pytest

import streamconceal
from streamconceal.report.summary import format_summary
from tests.support.sidecar_harness import split_datagrams
from tests.support.streams import (
    TS_PACKET_SIZE,
    collect_decoder_errors,
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
)

FRAME_SIZE = (96, 96)


def test_duplicate_datagram_is_removed_from_the_output(repair):
    clean = encode_stream("h264", 24, FRAME_SIZE)
    datagrams = split_datagrams(clean)
    report, output = repair(b"".join([*datagrams[:6], *datagrams[5:]]), ".ts")
    assert not report.is_damaged
    assert not report.spans
    assert len(output) <= len(clean)
    assert compare_frames(decode_frames(output), decode_frames(clean))


def test_corrupt_pes_header_is_reported_and_rewritten(repair):
    clean = encode_stream("mpeg2-intra", 8, FRAME_SIZE)
    offset = clean.index(b"\0\0\1\xe0", get_packets_by_picture(clean)[4][0] * TS_PACKET_SIZE)
    report, output = repair(clean[:offset] + b"\2" + clean[offset + 1 :], ".ts")
    assert report.invalid_frames == [4]
    assert report.is_damaged
    assert "Invalid headers: 1 picture without lost pixels" in format_summary(report)
    assert len(decode_frames(output)) == 8


def test_corrupt_copy_of_repeated_sps_is_reported_and_removed(repair):
    clean = encode_stream("h264-intra", 8, FRAME_SIZE, raw=True)
    pps_offset = [match.start() for match in re.finditer(b"\0\0\0\1\x68", clean)][4]
    report, output = repair(clean[: pps_offset - 2] + clean[pps_offset:], ".ts")
    assert report.invalid_frames == [4]
    assert not collect_decoder_errors(output)


def test_sps_that_always_causes_a_decoder_error_is_not_damage(tmp_path):
    clean = encode_stream("h264-intra", 8, FRAME_SIZE, raw=True)
    data = re.sub(b"(?s)..(?=\0\0\0\1\x68)", b"", clean)
    assert collect_decoder_errors(data)
    (tmp_path / "in").write_bytes(data)
    assert not streamconceal.inspect(tmp_path / "in").is_damaged


@pytest.mark.parametrize("profile", ["h264-p", "hevc-closed"])
def test_truncation_inside_the_last_block_is_reported(tmp_path, profile):
    (tmp_path / "in").write_bytes(encode_stream(profile, 8, FRAME_SIZE, raw=True)[:-3])
    assert [damage.frame for damage in streamconceal.inspect(tmp_path / "in").cut_short] == [7]


def test_loss_that_wraps_frame_num_and_the_continuity_counter_is_reported(tmp_path):
    clean = encode_stream("h264", 48, FRAME_SIZE)
    pictures = get_packets_by_picture(clean)
    # Each GOP has 24 frames, so the frame after the gap has the frame_num and the POC of the frame before it.
    remuxed = remux_stream(
        drop_packets(clean, [index for group in pictures[12:35] for index in group]), "mpegts"
    )
    (tmp_path / "in").write_bytes(remuxed)
    report = streamconceal.inspect(tmp_path / "in")
    assert not report.transport_losses
    assert (report.pictures, report.lost_pictures) == (48, 23)


def test_mpeg_audio_frame_that_lost_bytes_in_mp4_is_reported(tmp_path):
    clean = remux_stream(encode_stream("h264", 24, FRAME_SIZE, audio="mp2", noise_level=0.01), "mp4")
    offset = [match.start() for match in re.finditer(b"\xff\xfd\xe4", clean)][20] + 300
    (tmp_path / "in").write_bytes(clean[:offset] + clean[offset + 100 :])
    report = streamconceal.inspect(tmp_path / "in")
    assert [round(loss.duration, 3) for loss in report.audio_losses] == [0.024]
    assert not report.damage


def test_frames_finds_the_same_corrupt_pictures_as_inspect(tmp_path):
    data = bytearray(encode_stream("hevc-closed", 72, FRAME_SIZE, raw=True))
    offsets = [match.start() for match in re.finditer(b"\0\0\1\2\1", data)]
    # Each cut joins two pictures into one that decodes to its last block.
    for index in (60, 35, 10):
        del data[offsets[index] + 60 : offsets[index + 1] + 20]
    (tmp_path / "in").write_bytes(data)

    def list_damaged_indices(*, quick):
        return [
            frame.index for frame in streamconceal.frames(tmp_path / "in", quick=quick) if frame.lost_share
        ]

    expected_indices = [damage.frame for damage in streamconceal.inspect(tmp_path / "in").damage]
    assert list_damaged_indices(quick=False) == expected_indices
    assert set(list_damaged_indices(quick=True)) < set(expected_indices)


def test_sequence_header_without_its_extension_is_reported_and_removed(repair):
    data = bytearray(encode_stream("mpeg2-intra", 8, FRAME_SIZE, raw=True))
    data[[match.start() for match in re.finditer(b"\0\0\1\xb5\x14", data)][4] + 2] = 0x11
    report, output = repair(data, ".mkv")
    assert report.invalid_frames == [4]
    assert not collect_decoder_errors(output)


def test_headers_at_the_end_of_a_recording_do_not_become_a_sample(repair):
    clean = encode_stream("h264-intra", 8, FRAME_SIZE)
    offset = get_packets_by_picture(clean)[7][0] * TS_PACKET_SIZE
    slice_offset = clean.index(b"\0\0\1\x65", offset)
    report, output = repair(clean[:slice_offset].ljust(offset + TS_PACKET_SIZE, b"\0"), ".mp4")
    assert report.pictures == 7
    assert not collect_decoder_errors(output)
