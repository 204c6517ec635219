"""Tests that intact video decodes exactly as in FFmpeg, and is reported as undamaged."""

import numpy as np
import pytest

import streamconceal
from tests.support.streams import (
    PROFILES,
    REAL_CAPTURES_DIRECTORY,
    TS_PACKET_SIZE,
    compare_frames,
    decode_frames,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    needs_real_captures,
    split_ts_packets,
)

IRREGULAR_TIMESTAMPS = (0, 1, 2, *range(5, 15), *range(16, 26), 60, 61, 63, 64, 65, 69, 70)


def assert_output_unchanged(tmp_path, data, expected_stream=None):
    (tmp_path / "in").write_bytes(data)
    report = streamconceal.repair(tmp_path / "in", tmp_path / "out.y4m")
    assert compare_frames(
        decode_frames((tmp_path / "out.y4m").read_bytes()), decode_frames(expected_stream or data)
    )
    assert (report.damaged_pictures, report.events, report.cut_short) == (0, [], [])
    return report


@pytest.mark.parametrize("profile", PROFILES)
def test_intact_transport_stream_is_unchanged(tmp_path, profile):
    assert assert_output_unchanged(tmp_path, encode_stream(profile)).transport_losses == []


@pytest.mark.parametrize("profile", ["h264", "h264-mbaff", "hevc", "mpeg2"])
def test_intact_raw_stream_is_unchanged(tmp_path, profile):
    assert_output_unchanged(tmp_path, encode_stream(profile, raw=True))


@pytest.mark.parametrize("profile", ["h264", "h264-p", "hevc", "mpeg2"])
def test_timestamp_gaps_are_not_loss(tmp_path, profile):
    assert assert_output_unchanged(
        tmp_path, encode_stream(profile, len(IRREGULAR_TIMESTAMPS), times=IRREGULAR_TIMESTAMPS)
    ).pictures == len(IRREGULAR_TIMESTAMPS)


@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
def test_size_not_multiple_of_block_size_is_unchanged(tmp_path, profile):
    assert_output_unchanged(tmp_path, encode_stream(profile, 12, (202, 150)))


@pytest.mark.parametrize("profile", ["h264", "h264-mbaff", "h264-refresh", "hevc", "mpeg2"])
def test_start_inside_packet_and_gop_skips_leading_bytes(tmp_path, profile):
    data = encode_stream(profile)
    report = assert_output_unchanged(
        tmp_path, data[get_packets_by_picture(data)[5][1] * TS_PACKET_SIZE + 77 :]
    )
    assert report.skipped_bytes > 0


@pytest.mark.parametrize(("prefix_size", "suffix_size"), [(4, 0), (0, 16)])
def test_192_and_204_byte_packets_decode_unchanged(tmp_path, prefix_size, suffix_size):
    data = encode_stream("h264")
    assert_output_unchanged(
        tmp_path,
        np.pad(split_ts_packets(data), ((0, 0), (prefix_size, suffix_size)), constant_values=9).tobytes(),
        data,
    )


def test_duplicate_packets_are_not_loss(tmp_path):
    data = encode_stream("h264")
    repeats = np.ones(len(split_ts_packets(data)), int)
    repeats[find_packet_indices(data)[5::9]] = 2
    assert (
        assert_output_unchanged(
            tmp_path, split_ts_packets(data).repeat(repeats, axis=0).tobytes(), data
        ).transport_losses
        == []
    )


@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
@pytest.mark.parametrize("raw", [False, True])
def test_concatenated_recordings_keep_all_frames(tmp_path, profile, raw):
    data = encode_stream(profile, raw=raw)
    assert assert_output_unchanged(tmp_path, data + data).pictures == 96


@pytest.mark.parametrize("distance", [1, 2])
def test_duplicate_datagrams_are_not_loss(tmp_path, distance):
    data = encode_stream("h264", audio="ac3")
    datagrams = [
        data[offset : offset + 7 * TS_PACKET_SIZE] for offset in range(0, len(data), 7 * TS_PACKET_SIZE)
    ]
    for offset in range(len(datagrams) - 5, 0, -6):
        datagrams.insert(offset + distance, datagrams[offset])
    assert assert_output_unchanged(tmp_path, b"".join(datagrams), data).transport_losses == []


def test_capture_without_psi_decodes_unchanged(tmp_path):
    data = encode_stream("hevc")
    assert_output_unchanged(tmp_path, split_ts_packets(data)[find_packet_indices(data)].tobytes(), data)


CLEAN_CAPTURES = [
    "avchd_192byte_1080i.MTS",
    "conf_BA_MW_D.264",
    "conf_CI1_FT_B.264",
    "dvb_2programs_h264_1080i.ts",
    "dvb_hevc_2160p_scte35.ts",
    "dvb_mpeg2_576i.ts",
    "h264_cea608.ts",
    "h264_missing_dts.ts",
    "h264_no_aud.ts",
    "hevc_androidx.ts",
    "hdmv_mpeg2_422_1080i_dtshd.ts",
    "slices_1080p_jm.264",
    "slices_cif_cabac.264",
]


@needs_real_captures
@pytest.mark.parametrize("name", CLEAN_CAPTURES)
def test_intact_real_captures_match_ffmpeg(name):
    expected_frames = decode_frames((REAL_CAPTURES_DIRECTORY / name).read_bytes())
    for frame, expected in zip(
        streamconceal.frames(REAL_CAPTURES_DIRECTORY / name), expected_frames, strict=True
    ):
        assert not frame.inherited
        assert frame.is_truncated or (not frame.lost_share and compare_frames([frame.planes], [expected]))
