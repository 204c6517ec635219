"""Tests that the `standard` and `offline` modes use the frames after a loss."""

import gc
import io
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.bitstream.fragment import Fragment
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.temporal.error_backprojection import Anchor
from streamconceal.decode.lookahead import decoder
from streamconceal.decode.passes import LookaheadConfig
from streamconceal.decode.pipeline import Pipeline
from streamconceal.options import Method, Mode
from streamconceal.runtime.prefetch import prefetch
from tests.decode.test_repair import assert_unmarked_frames_are_exact, get_planes
from tests.support.streams import (
    PROFILES,
    compare_frames,
    compute_psnr,
    decode_frames,
    decode_with_ffmpeg,
    drop_bursts,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    render_scene,
)


@pytest.fixture
def repaired(tmp_path):
    def run_repair(data, mode="standard"):
        (tmp_path / "in").write_bytes(data)
        return list(streamconceal.frames(tmp_path / "in", mode=mode, policy="estimate"))

    return run_repair


def measure_psnr_gain(
    repaired, damaged, clean, frame_range=slice(None), mode="standard", baseline_mode="live"
):
    expected_frames = decode_frames(clean)[frame_range]
    psnr, baseline_psnr = (
        compute_psnr(get_planes(repaired(damaged, repair_mode))[frame_range], expected_frames)
        for repair_mode in (mode, baseline_mode)
    )
    return psnr - baseline_psnr


def encode_images(images, params, encoder="x264"):
    file = io.BytesIO()
    with av.open(file, "w", "mpegts") as container:
        video = container.add_stream(
            f"lib{encoder}", 25, {"crf": "21", f"{encoder}-params": f"{params}:scenecut=0"}
        )
        (video.cctx.height, video.cctx.width), video.cctx.thread_count = images[0].shape[:2], 1
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts, frame.time_base = index, Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    return file.getvalue()


@pytest.mark.parametrize("profile", PROFILES)
def test_burst_loss_repair_exceeds_ffmpeg_psnr(repaired, profile):
    clean = encode_stream(profile)
    expected_frames, damaged = decode_frames(clean), drop_bursts(clean, 0)
    frames = repaired(damaged)
    assert_unmarked_frames_are_exact(frames, expected_frames)
    assert (
        compute_psnr(get_planes(frames), expected_frames)
        > compute_psnr(decode_with_ffmpeg(damaged, clean), expected_frames) + 2
    )


@pytest.mark.parametrize("profile", ["h264", "h264-p", "h264-mbaff", "h264-422-10", "hevc-closed"])
def test_lost_motion_jump_is_recovered_from_next_key_frame(repaired, profile):
    clean = encode_stream(profile, motion_jump_index=12)
    assert measure_psnr_gain(repaired, drop_packets(clean, get_packets_by_picture(clean)[12]), clean) > 3


def test_error_decreases_toward_key_frame(repaired):
    clean = encode_stream("h264-p", motion_jump_index=12)
    assert (
        measure_psnr_gain(
            repaired, drop_packets(clean, get_packets_by_picture(clean)[12]), clean, slice(23, 24)
        )
        > 4
    )


def test_motion_chain_continues_through_lost_key_frame(repaired):
    clean = encode_stream("h264-p", 60, motion_jump_index=24)
    assert measure_psnr_gain(repaired, drop_packets(clean, get_packets_by_picture(clean)[24]), clean) > 3


def test_later_loss_is_not_attributed_to_earlier_loss(repaired):
    clean = encode_stream("h264-p", motion_jump_index=18)
    damaged = drop_packets(
        clean, [*get_packets_by_picture(clean)[5][-2:], *get_packets_by_picture(clean)[18]]
    )
    assert compute_psnr(get_planes(repaired(damaged))[5:18], decode_frames(clean)[5:18]) > 36
    assert measure_psnr_gain(repaired, damaged, clean) > 3


@pytest.mark.parametrize("profile", ["h264", "h264-p", "hevc"])
def test_lookahead_stops_at_scene_cut(repaired, profile):
    clean = encode_stream(profile, scene_cut_index=20)
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[12]))
    expected_frames = decode_frames(clean)
    before_cut, other_scene = expected_frames[19][0].astype(float), expected_frames[20][0].astype(float)
    scene_difference, error = other_scene - before_cut, frames[19].planes[0] - before_cut
    assert (error * scene_difference).sum() / (scene_difference**2).sum() < 0.03


def test_lost_scene_cut_is_recovered_from_next_key_frame(repaired):
    clean = encode_stream("h264-p", scene_cut_index=14)
    assert (
        measure_psnr_gain(
            repaired, drop_packets(clean, get_packets_by_picture(clean)[14]), clean, slice(26, 38)
        )
        > 3
    )


def test_lost_fade_frames_are_recovered(repaired):
    images = [
        (render_scene(index) * (1 - 0.04 * min(max(index - 9, 0), 4))).astype(np.uint8) for index in range(32)
    ]
    clean = encode_images(images, "keyint=24:bframes=0")
    assert (
        measure_psnr_gain(
            repaired, drop_packets(clean, np.concatenate(get_packets_by_picture(clean)[10:13])), clean
        )
        > 3
    )


def test_motion_correction_preserves_static_logo(repaired):
    images = [render_scene(index + 1.5 * (index >= 12)) for index in range(32)]
    for image in images:
        image[16:64, 240:336] = 235 * ((np.indices((48, 96, 3))[:2] // 8).sum(0) % 2)
    clean = encode_images(images, "keyint=24:bframes=0")
    frames = get_planes(repaired(drop_packets(clean, get_packets_by_picture(clean)[12])))
    actual_frames, expected_frames = (
        [[item[0][24:56, 248:328]] for item in video[12:24]] for video in (frames, decode_frames(clean))
    )
    assert compute_psnr(actual_frames, expected_frames) > 30


@pytest.mark.parametrize(
    ("speed_before", "speed_after", "change_index", "min_gain"),
    [(1, 0.1, 9, -1), (1, -0.3, 9, 0), (0, 0.15, 8, 10)],
    ids=["pan_stops", "pan_reverses", "pan_starts"],
)
def test_low_delay_hevc_loss_at_speed_change_is_not_worse_than_freeze(
    repaired, speed_before, speed_after, change_index, min_gain
):
    lost_index = 10
    times = [
        speed_before * min(index, change_index) + speed_after * max(index - change_index, 0)
        for index in range(28)
    ]
    clean = encode_images(
        [render_scene(time, 128, 128) for time in times],
        "bframes=0:frame-threads=1:pools=1:log-level=none",
        "x265",
    )
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[lost_index]))
    clean_frames = decode_frames(clean)
    assert_unmarked_frames_are_exact(frames, clean_frames)
    expected_frames = clean_frames[lost_index:]
    freeze_psnr = compute_psnr([clean_frames[lost_index - 1]] * len(expected_frames), expected_frames)
    assert compute_psnr(get_planes(frames)[lost_index:], expected_frames) > freeze_psnr + min_gain


def test_frames_after_intra_refresh_are_exact(repaired):
    clean = encode_stream("h264-refresh")
    frames = repaired(drop_packets(clean, get_packets_by_picture(clean)[5]))
    assert frames[6].inherited
    assert compare_frames(get_planes(frames)[-10:], decode_frames(clean)[-10:])


def test_offline_psnr_exceeds_standard(repaired):
    clean = encode_stream("h264-p", motion_jump_index=12)
    damaged = drop_packets(clean, get_packets_by_picture(clean)[12])
    assert measure_psnr_gain(repaired, damaged, clean, mode="offline", baseline_mode="standard") > 0
    assert_unmarked_frames_are_exact(repaired(damaged, "offline"), decode_frames(clean))


def test_expired_deadline_disables_lookahead(tmp_path):
    clean = encode_stream("h264-p", motion_jump_index=12)
    (tmp_path / "in").write_bytes(drop_packets(clean, get_packets_by_picture(clean)[12]))
    streamconceal.repair(tmp_path / "in", tmp_path / "live.y4m", mode="live")
    streamconceal.repair(tmp_path / "in", tmp_path / "late.y4m", mode="offline", deadline=1e-6)
    assert (tmp_path / "late.y4m").read_bytes() == (tmp_path / "live.y4m").read_bytes()


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_LOOKAHEAD_FRAMES", 20), ("MAX_LOOKAHEAD_BYTES", 20 * 96 * 144)]
)
def test_lookahead_is_bounded_without_key_frames(monkeypatch, limit, value):
    monkeypatch.setattr(decoder, limit, value)
    with av.open(
        io.BytesIO(encode_images([render_scene(n, 96, 96) for n in range(150)], "keyint=999:bframes=0"))
    ) as source:
        access_units = [bytes(packet) for packet in source.demux() if packet.size]
    read_indices = []

    def iter_fragments():
        for index, access_unit in enumerate(access_units):
            read_indices.append(index)
            if index != 5:
                yield Fragment(0, "h264", access_unit, index, follows_gap=index == 6)

    concealer = LocalConcealer(Method.AUTO, Mode.LIVE)
    frames = Pipeline(concealer, lookahead_config=LookaheadConfig(concealer)).iter_frames(iter_fragments())
    distances_and_methods = list(
        prefetch(((len(read_indices) - frame.index, frame.method) for frame in frames), 1)
    )
    assert 20 <= max(distance for distance, _ in distances_and_methods) < 50
    assert {method for _, method in distances_and_methods[6:]} == {"corrected"}


def test_lookahead_frames_are_freed_without_gc(repaired, request):
    clean = encode_stream("h264")
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    repaired(drop_packets(clean, get_packets_by_picture(clean)[12]), "offline")
    assert not [item for item in gc.get_objects() if type(item) is Anchor]


def test_temporal_repair_does_not_import_torch(tmp_path):
    clean = encode_stream("h264")
    (tmp_path / "in").write_bytes(drop_packets(clean, get_packets_by_picture(clean)[12]))
    code = "import sys, streamconceal; streamconceal.repair('in', 'out.y4m'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "False\n"
