"""The error estimate and the output policies, on real streams."""

import json

import numpy as np
import pytest

import streamconceal
from streamconceal.decode.policy.analysis_picture import AnalysisPicture
from streamconceal.report.summary import format_summary
from tests.support.streams import (
    compare_frames,
    compute_psnr,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
)

SIZE = (176, 144)
SCENE_CUT_INDEX, KEY_FRAME_INDEX = 10, 34
CLEAN = encode_stream("h264-p", 40, SIZE, scene_cut_index=SCENE_CUT_INDEX)


@pytest.fixture
def lost_scene_cut(tmp_path):
    """A stream that has lost most of the first picture of its second scene."""
    packets = get_packets_by_picture(CLEAN)[SCENE_CUT_INDEX]
    path = tmp_path / "in.ts"
    path.write_bytes(drop_packets(CLEAN, packets[len(packets) // 3 :][:3]))
    return path


def get_planes(frames):
    return [frame.planes for frame in frames]


def test_estimate_policy_outputs_repairs_with_a_high_estimate_after_a_lost_scene_cut(lost_scene_cut):
    frames = list(streamconceal.frames(lost_scene_cut, policy="estimate"))
    assert not any(frame.is_substituted for frame in frames)
    assert [frame.index for frame in frames if frame.estimated_error] == list(
        range(SCENE_CUT_INDEX, KEY_FRAME_INDEX)
    )
    assert frames[SCENE_CUT_INDEX].estimated_error > 0.3


def test_live_mode_delays_a_lost_scene_cut_and_keeps_decoding_from_the_repair(lost_scene_cut):
    frames, expected = list(streamconceal.frames(lost_scene_cut)), decode_frames(CLEAN)
    repairs = streamconceal.frames(lost_scene_cut, policy="estimate")
    assert [(frame.pts, frame.estimated_error) for frame in frames] == [
        (frame.pts, frame.estimated_error) for frame in repairs
    ]
    expected[SCENE_CUT_INDEX:KEY_FRAME_INDEX] = [expected[SCENE_CUT_INDEX - 1]] * 24
    assert compare_frames(get_planes(frames), expected)
    assert np.array_equal(frames[20].to_av().to_ndarray()[: SIZE[1]], expected[20][0])


def test_span_substitutes_a_frame_of_the_new_scene(lost_scene_cut, tmp_path):
    # A forced method disables the reconstruction of the lost picture.
    report = streamconceal.repair(
        lost_scene_cut, tmp_path / "out.ts", method="rha", report=tmp_path / "out.html"
    )
    (substitution,) = report.substitutions
    assert (substitution.first_frame, substitution.source_frame) == (
        SCENE_CUT_INDEX,
        substitution.last_frame + 1,
    )
    frames = decode_frames((tmp_path / "out.ts").read_bytes())
    assert compute_psnr([frames[SCENE_CUT_INDEX]], [frames[substitution.source_frame]]) > 35
    assert f"(by frame {substitution.source_frame})" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("profile", ["h264", "hevc-422-10", "mpeg2"])
def test_small_loss_has_a_low_estimate_and_is_not_substituted(tmp_path, profile):
    clean = encode_stream(profile, 30, SIZE)
    (tmp_path / "in.ts").write_bytes(drop_packets(clean, get_packets_by_picture(clean)[12][-1:]))
    frames = list(streamconceal.frames(tmp_path / "in.ts", mode="standard"))
    assert 0 < max(frame.estimated_error for frame in frames) < 0.1
    assert not any(frame.is_substituted for frame in frames)


def test_freeze_policy_repeats_the_last_intact_frame_and_is_reported(lost_scene_cut, tmp_path):
    report = streamconceal.repair(
        lost_scene_cut, tmp_path / "out.y4m", policy="freeze", report=tmp_path / "out.json"
    )
    expected = decode_frames(CLEAN)
    expected[SCENE_CUT_INDEX:KEY_FRAME_INDEX] = [expected[SCENE_CUT_INDEX - 1]] * 24
    assert compare_frames(decode_frames((tmp_path / "out.y4m").read_bytes()), expected)
    stored = json.loads((tmp_path / "out.json").read_text())
    assert stored["substitutions"] == [{"first_frame": 10, "last_frame": 33, "source_frame": 9}]
    assert [(run["first_frame"], len(run["values"])) for run in stored["estimated_errors"]] == [(10, 24)]
    assert "Substituted a frozen frame for 24 damaged pictures." in format_summary(report)


def test_intact_frames_are_not_analyzed(tmp_path, monkeypatch):
    monkeypatch.setattr(AnalysisPicture, "__init__", None)
    (tmp_path / "in.ts").write_bytes(CLEAN)
    assert {frame.estimated_error for frame in streamconceal.frames(tmp_path / "in.ts")} == {0}


def test_drop_policy_is_rejected_for_files(lost_scene_cut):
    with pytest.raises(streamconceal.InputError, match="expected one of conceal, freeze, estimate"):
        streamconceal.frames(lost_scene_cut, policy="drop")


@pytest.mark.parametrize("mode", ["live", "standard"])
def test_completely_lost_key_frame_within_a_scene_does_not_freeze_its_gop(tmp_path, mode):
    clean = encode_stream("h264-p", 40, SIZE)
    (tmp_path / "in.ts").write_bytes(drop_packets(clean, get_packets_by_picture(clean)[24][:7]))
    frames = list(streamconceal.frames(tmp_path / "in.ts", mode=mode))
    assert frames[24].lost_share == 1
    assert not any(frame.is_substituted for frame in frames[25:])
