"""Tests that damaged streams are repaired with no missing frames and a higher PSNR than FFmpeg's."""

import numpy as np
import pytest

import streamconceal
from streamconceal.bitstream.model import to_annex_b
from tests.support.field_pictures import encode_mpeg2_fields
from tests.support.streams import (
    PROFILES,
    REAL_CAPTURES_DIRECTORY,
    TICKS_PER_FRAME,
    TS_PACKET_SIZE,
    compare_frames,
    compute_psnr,
    decode_frames,
    decode_with_ffmpeg,
    drop_bursts,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    needs_real_captures,
    split_ts_packets,
)


@pytest.fixture
def repaired(tmp_path):
    def run_repair(data, **options):
        (tmp_path / "in").write_bytes(data)
        return list(streamconceal.frames(tmp_path / "in", policy="estimate", **options))

    return run_repair


def get_planes(frames):
    return [frame.planes for frame in frames]


def assert_unmarked_frames_are_exact(frames, expected_frames):
    for frame, expected in zip(frames, expected_frames, strict=True):
        assert frame.lost_share or frame.inherited or compare_frames([frame.planes], [expected]), frame.index


@pytest.mark.parametrize("profile", PROFILES)
def test_burst_loss_repair_exceeds_ffmpeg_psnr(repaired, profile):
    clean = encode_stream(profile)
    expected_frames, gains = decode_frames(clean), []
    for seed in range(3):
        damaged = drop_bursts(clean, seed)
        frames, ffmpeg_frames = repaired(damaged), decode_with_ffmpeg(damaged, clean)
        assert np.diff([frame.pts for frame in frames]).tolist() == [TICKS_PER_FRAME] * (
            len(expected_frames) - 1
        )
        assert_unmarked_frames_are_exact(frames, expected_frames)
        gains.append(
            [
                compute_psnr(get_planes(frames), expected_frames, n)
                - compute_psnr(ffmpeg_frames, expected_frames, n)
                for n in (0, 1)
            ]
        )
    luma, chroma = np.mean(gains, axis=0)
    assert luma > 3
    assert chroma > 1.5


@pytest.mark.parametrize("profile", ["h264", "h264-p", "h264-mbaff", "hevc", "hevc-closed", "mpeg2"])
@pytest.mark.parametrize("index", [12, 13, 14, 15, 24])
def test_completely_lost_picture_exceeds_frame_copy_psnr(repaired, profile, index):
    """The indices cover anchors, reference and non-reference B frames, and a key frame."""
    clean = encode_stream(profile)
    expected_frames = decode_frames(clean)
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[index]))
    assert [frame.index for frame in frames if frame.lost_share == 1] == [index]
    assert_unmarked_frames_are_exact(frames, expected_frames)
    concealed_region, frame_copy_region, expected_region = (
        [[planes[0][:100]]]
        for planes in (frames[index].planes, expected_frames[index - 1], expected_frames[index])
    )
    assert (
        compute_psnr(concealed_region, expected_region) > compute_psnr(frame_copy_region, expected_region) + 3
    )


def test_damage_is_inherited_only_up_to_the_next_key_picture(repaired):
    clean = encode_stream("h264-p")
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[10][1:3]))
    assert [frame.index for frame in frames if frame.lost_share] == [10]
    assert [frame.index for frame in frames if frame.inherited] == list(range(11, 24))


def test_non_reference_b_frame_damage_is_not_inherited(repaired):
    clean = encode_stream("mpeg2")
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[13][2:4]))
    assert [frame.index for frame in frames if frame.lost_share or frame.inherited] == [13]


def test_intra_refresh_ends_inherited_damage(repaired):
    clean = encode_stream("h264-refresh")
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[5][1:3]))
    assert frames[6].inherited
    assert not frames[-1].inherited


@pytest.mark.parametrize("profile", ["h264-p", "hevc", "mpeg2"])
@pytest.mark.parametrize("packet_count", [15, 16])
def test_loss_is_detected_when_continuity_counter_wraps(repaired, profile, packet_count):
    clean = encode_stream(profile)
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[24][20 : 20 + packet_count]))
    assert frames[24].lost_share
    assert compute_psnr(get_planes(frames), decode_frames(clean)) > 30


@pytest.mark.parametrize("profile", ["h264", "h264-p", "hevc", "mpeg2"])
@pytest.mark.parametrize("index", [12, 13, 24])
def test_lost_picture_in_raw_stream_is_detected(repaired, profile, index):
    clean = encode_stream(profile)
    retained_packets = split_ts_packets(clean)[
        np.setdiff1d(find_packet_indices(clean), get_packets_by_picture(clean)[index])
    ]
    payloads = [packet[5 + packet[4] if packet[3] & 0x20 else 4 :].tobytes() for packet in retained_packets]
    raw = b"".join(
        payload[9 + payload[8] :] if packet[1] & 0x40 else payload
        for payload, packet in zip(payloads, retained_packets, strict=True)
    )
    frames = repaired(raw)
    assert [frame.index for frame in frames if frame.lost_share == 1] == [index]
    assert_unmarked_frames_are_exact(frames, decode_frames(clean))


@pytest.mark.parametrize("profile", ["h264-p", "hevc", "mpeg2"])
@pytest.mark.parametrize("filler", [b"", bytes(2632)], ids=["removed", "zeroed"])
def test_lost_bytes_in_raw_stream_are_concealed(repaired, profile, filler):
    clean = encode_stream(profile, raw=True)
    key = clean.rindex(clean[:6], 0, len(clean) * 2 // 3) + 4000
    frames = repaired(clean[:key] + filler + clean[key + 2632 :])
    assert sum(0 < frame.lost_share < 1 for frame in frames) == 1
    assert compute_psnr(get_planes(frames), decode_frames(clean)) > 30


@pytest.mark.parametrize("profile", ["mpeg2", "mpeg2-intra"])
def test_mpeg2_slices_decode_without_picture_header(repaired, profile):
    clean = encode_stream(profile)
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[12][:6]))
    assert 0 < frames[12].lost_share < 0.3
    assert np.array_equal(frames[12].planes[0][-100:], decode_frames(clean)[12][0][-100:])


def test_hevc_slices_decode_without_first_slice(repaired):
    clean = encode_stream("hevc-sliced")
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[24][:30]))
    assert 0 < frames[24].lost_share < 0.7


@pytest.mark.parametrize("picture", [5, 24])
@pytest.mark.parametrize("lost_slices", [[0], [1], [2], [0, 1], [0, 2], [1, 2]])
def test_completely_lost_hevc_slices_are_in_loss_map(repaired, picture, lost_slices):
    nal_units = encode_stream("hevc-sliced", raw=True).split(b"\0\0\1")
    slices = [index for index, nal_unit in enumerate(nal_units) if index and nal_unit[0] >> 1 < 32]
    dropped = {slices[3 * picture + index] for index in lost_slices}
    frames = repaired(
        b"\0\0\1".join(nal_unit for index, nal_unit in enumerate(nal_units) if index not in dropped)
    )
    (damaged_frame,) = [frame for frame in frames if frame.lost_share]
    thirds = damaged_frame.lost.reshape(3, -1).mean(axis=1)
    assert (thirds[lost_slices] == 1).all()
    assert np.delete(thirds, lost_slices).max() < 0.02


@pytest.mark.parametrize("field", [12, 13])
@pytest.mark.parametrize("retained_count", [0, 6])
def test_mpeg2_field_loss_leaves_other_field_exact(repaired, field, retained_count):
    sequence, fields = encode_mpeg2_fields()
    expected_frames = decode_frames(
        to_annex_b([*sequence, *(nal_unit for field_units in fields for nal_unit in field_units)])
    )
    fields[field] = fields[field][:retained_count]
    frames = repaired(
        to_annex_b([*sequence, *(nal_unit for field_units in fields for nal_unit in field_units)])
    )
    assert [frame.index for frame in frames if frame.lost_share] == [6]
    other = slice(1 - field % 2, None, 2)
    assert not frames[6].lost[other].any()
    assert compare_frames(
        [[plane[other] for plane in frames[6].planes]], [[plane[other] for plane in expected_frames[6]]]
    )
    assert min(compute_psnr([frames[6].planes], [expected_frames[6]], plane) for plane in range(3)) > 33


@needs_real_captures
def test_h264_field_picture_repair_exceeds_ffmpeg_psnr(repaired):
    clean = (REAL_CAPTURES_DIRECTORY / "avchd_192byte_1080i.MTS").read_bytes()
    damaged = clean[: 192 * 5000] + clean[192 * 5021 : 192 * 9000] + clean[192 * 9300 :]
    frames, expected_frames = repaired(damaged), decode_frames(clean)
    assert_unmarked_frames_are_exact(frames, expected_frames)
    assert (
        compute_psnr(get_planes(frames), expected_frames)
        > compute_psnr(decode_with_ffmpeg(damaged, clean), expected_frames) + 3
    )


@pytest.mark.parametrize("profile", ["h264-p", "hevc", "mpeg2"])
def test_first_picture_is_concealed_spatially(repaired, profile):
    clean = encode_stream(profile, 6)
    first = get_packets_by_picture(clean)[0]
    frame = repaired(drop_packets(clean, first[len(first) * 3 // 4 :]))[0]
    expected_frames = decode_frames(clean)[0]
    assert frame.lost_share > 0.1
    assert all(compute_psnr([frame.planes], [expected_frames], plane) > 22 for plane in range(3))


def test_completely_lost_first_picture_skips_to_next_key_frame(repaired):
    clean = encode_stream("h264-p")
    end = clean.index(b"\0\0\1\x65") + 9
    packets = split_ts_packets(clean)
    packets[end // TS_PACKET_SIZE, end % TS_PACKET_SIZE :] = 0
    frames = repaired(
        drop_packets(
            packets.tobytes(), [n for n in get_packets_by_picture(clean)[0] if n > end // TS_PACKET_SIZE]
        )
    )
    assert compare_frames(get_planes(frames), decode_frames(clean)[24:])


@pytest.mark.parametrize(
    ("profile", "expected_method"),
    [("h264-p", "predictor"), ("hevc-closed", "predictor"), ("mpeg2-intra", "reconstructed")],
)
def test_half_lost_scene_cut_uses_predictor_unless_a_key_frame_follows(repaired, profile, expected_method):
    clean = encode_stream(profile, 20, scene_cut_index=10)
    scene_cut_packets = get_packets_by_picture(clean)[10]
    damaged = drop_packets(clean, scene_cut_packets[len(scene_cut_packets) // 2 :])
    expected_frames = decode_frames(clean)
    frames = repaired(damaged, mode="standard")
    assert frames[10].method.startswith(expected_method)
    assert compute_psnr(get_planes(frames), expected_frames) > compute_psnr(
        decode_with_ffmpeg(damaged, clean), expected_frames
    )


def test_long_outage_repeats_last_frame(repaired):
    clean = encode_stream("h264-p", 72)
    frames = repaired(drop_packets(clean, np.concatenate(get_packets_by_picture(clean)[10:48])))
    assert len(frames) == 72
    assert compare_frames(get_planes(frames[10:48]), get_planes(frames[9:10]) * 38)
    assert compare_frames(get_planes(frames[48:]), decode_frames(clean)[48:])


def test_repair_is_deterministic(repaired):
    damaged = drop_bursts(encode_stream("hevc"), 5)
    assert compare_frames(get_planes(repaired(damaged)), get_planes(repaired(damaged)))


def test_frames_are_read_only_and_valid_after_close(tmp_path):
    (tmp_path / "in.ts").write_bytes(encode_stream("h264"))
    frames = streamconceal.frames(tmp_path / "in.ts")
    first = next(frames)
    frames.close()
    with pytest.raises(ValueError, match="read-only"):
        first.planes[0][0, 0] = 0
    assert compare_frames([first.planes], decode_frames(encode_stream("h264"))[:1])


@pytest.mark.parametrize("method", ["aep", "rha"])
def test_repair_uses_forced_method(tmp_path, method):
    clean = encode_stream("mpeg2-intra", 4)
    damaged = drop_packets(clean, get_packets_by_picture(clean)[2][20:23])
    (tmp_path / "in.ts").write_bytes(damaged)
    report = streamconceal.repair(tmp_path / "in.ts", tmp_path / "out.y4m", method=method)
    assert [(damage.frame, damage.method.split("-")[0]) for damage in report.damage] == [(2, method)]
    assert (
        compute_psnr(decode_frames((tmp_path / "out.y4m").read_bytes())[2:3], decode_frames(clean)[2:3]) > 32
    )


def test_expired_deadline_falls_back_to_smooth_fill(tmp_path):
    clean = encode_stream("mpeg2-intra", 4)
    (tmp_path / "in.ts").write_bytes(drop_packets(clean, get_packets_by_picture(clean)[0][20:23]))
    report = streamconceal.repair(tmp_path / "in.ts", tmp_path / "out.y4m", mode="offline", deadline=1e-3)
    assert report.methods == {"smooth": 1}


@needs_real_captures
@pytest.mark.parametrize("path", sorted(REAL_CAPTURES_DIRECTORY.glob("lossy_*")), ids=lambda path: path.name)
def test_lossy_real_captures_have_no_missing_or_flat_frames(path):
    frames = [(frame.lost_share, frame.planes[0].std()) for frame in streamconceal.frames(path)]
    assert len(frames) >= len(decode_frames(path.read_bytes()))
    assert any(lost_fraction for lost_fraction, _ in frames)
    assert min(contrast for _, contrast in frames) > 10


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (17, 5), (33, 47), (400, 9)])
@pytest.mark.parametrize("times", [(-1,), (-2, -1), (-1, 1), (1, 2, 3)])
def test_temporal_concealment_accepts_any_picture_size(shape, times):
    image, lost = np.full(shape, 77, np.uint8), np.indices(shape)[0] >= shape[0] // 2
    references = [streamconceal.Reference(image, time) for time in times]
    assert np.array_equal(streamconceal.conceal(image * ~lost, lost, references=references), image)
