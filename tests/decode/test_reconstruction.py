"""Tests that a lost scene cut is detected, and reconstructed from the next key frame."""

import cv2
import numpy as np
import pytest

import streamconceal
from streamconceal.concealment.temporal.pixel_origins import measure_origins
from tests.decode.test_repair import assert_unmarked_frames_are_exact, get_planes
from tests.support.streams import (
    compute_psnr,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
)

CUT_INDEX = 9


def encode_scene_cut(profile):
    return encode_stream(profile, 38, (176, 144), scene_cut_index=CUT_INDEX)


def repair_stream(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    return list(streamconceal.frames(tmp_path / "in", mode="standard", policy="estimate"))


def test_origins_of_a_known_displacement_are_exact_despite_residuals():
    template = [np.zeros(shape, np.uint8) for shape in ((96, 128), (48, 64), (48, 64))]
    residuals = [
        np.random.default_rng(0).integers(40, size=plane.shape, dtype=np.uint8) for plane in template
    ]

    def decode(planes):
        return [
            cv2.add(np.roll(plane, (-6 // step, 40 // step), (0, 1)), residual)
            for plane, residual, step in zip(planes, residuals, (1, 2, 2), strict=True)
        ]

    origins = measure_origins(decode, template, 8)
    expected = np.dstack(np.meshgrid(np.arange(128) - 40, np.arange(96) + 6))
    assert np.abs(origins.positions - expected)[:88, 42:].max() < 0.2
    assert origins.weights.min() > 0.9


@pytest.mark.parametrize(
    ("profile", "first_lost_packet"),
    [("h264-p", 0), ("h264-422-10", 5), ("h264-mbaff", 0), ("hevc-closed", 5)],
)
def test_lost_scene_cut_is_reconstructed(tmp_path, profile, first_lost_packet):
    clean = encode_scene_cut(profile)
    expected_frames = decode_frames(clean)
    lost_packets = get_packets_by_picture(clean)[CUT_INDEX][first_lost_packet:]
    frames = repair_stream(tmp_path, drop_packets(clean, lost_packets))
    assert_unmarked_frames_are_exact(frames, expected_frames)
    assert frames[CUT_INDEX].method == "reconstructed"
    # This region is lost, stays in the picture until the key frame, and is never covered.
    actual, expected = (
        [[planes[0][32:60, 80:]] for planes in video[CUT_INDEX + 1 : 24]]
        for video in (get_planes(frames), expected_frames)
    )
    assert compute_psnr(actual, expected) > 29


@pytest.mark.parametrize("lost_index", [5, 14], ids=["before_cut", "after_cut"])
def test_lost_picture_inside_a_scene_is_not_reconstructed(tmp_path, lost_index):
    clean = encode_scene_cut("h264-p")
    frames = repair_stream(tmp_path, drop_packets(clean, get_packets_by_picture(clean)[lost_index]))
    assert "reconstructed" not in {frame.method for frame in frames}
    assert frames[lost_index].method == "extrapolated"
