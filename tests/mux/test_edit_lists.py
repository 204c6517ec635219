"""Test that every output presents exactly the frames that the input's edit list presents."""

import io

import av
import numpy as np
import pytest

from tests.support.mp4_files import damage_sample, encode_mp4, parse_movie, set_edits
from tests.support.streams import (
    collect_decoder_errors,
    compare_frames,
    compute_psnr,
    decode_audio,
    decode_frames,
    iter_ffmpeg_frames,
)

TRIM, THREE_EDITS = [(10, 49)], [(50, 9), (5, 10), (12, 40)]


def select_frames(frames, ranges):
    return [frame for first, count in ranges for frame in frames[first : first + count]]


@pytest.mark.parametrize(
    ("profile", "ranges", "suffix"),
    [
        ("h264", TRIM, ".mkv"),
        ("h264", THREE_EDITS, ".ts"),
        ("hevc", THREE_EDITS, ".mkv"),
        ("h264-open-cavlc", TRIM, ".mkv"),
        ("mpeg2", TRIM, ".mkv"),
    ],
)
def test_only_presented_frames_are_written(repair, profile, ranges, suffix):
    clean = encode_mp4(profile, "aac")
    output = repair(set_edits(clean, ranges), suffix)[1]
    frames, expected = decode_frames(output), select_frames(decode_frames(clean), ranges)
    assert (
        min(compute_psnr([frame], [original]) for frame, original in zip(frames, expected, strict=True)) > 33
    )
    assert np.diff([frame.time for frame in iter_ffmpeg_frames(output)]) == pytest.approx(0.04, abs=0.002)
    assert len(decode_audio(output)) / 48000 == pytest.approx(len(expected) / 25, abs=0.04)
    assert collect_decoder_errors(output) == []
    if profile != "h264-open-cavlc":
        # Frames 24 to 47 are a complete GOP, so they are copied.
        index = len(expected) - sum(ranges[-1]) + 24
        assert compare_frames(frames[index : index + 20], expected[index : index + 20])


def test_damaged_mp4_keeps_its_edit_list_and_hidden_frames(repair):
    clean = set_edits(encode_mp4("h264", "aac"), THREE_EDITS)
    report, output = repair(damage_sample(clean, 25), ".mp4")
    assert report.damaged_pictures == 1
    assert compute_psnr(decode_frames(output), decode_frames(clean)) > 25
    assert compare_frames(decode_frames(output)[:19], decode_frames(clean)[:19])
    assert np.array_equal(decode_audio(output), decode_audio(clean))
    assert [track.find(b"edts") for track in parse_movie(output).find_all(b"trak")] == [
        track.find(b"edts") for track in parse_movie(clean).find_all(b"trak")
    ]
    with av.open(io.BytesIO(output)) as container:
        assert container.streams.video[0].frames == 72
