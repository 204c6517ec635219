"""`repair(join=True)`: segments and numbered parts as one timeline."""

import hashlib
import re
from itertools import pairwise

import numpy as np
import pytest
from typer.testing import CliRunner

import streamconceal
from streamconceal.cli.main import app
from streamconceal.errors import InputError
from streamconceal.transport.ts.packetizer import ContinuityCounterWriter
from tests.support.audio_streams import measure_audio_seconds
from tests.support.containers import build_container
from tests.support.recorder_files import build_file
from tests.support.streams import (
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    split_ts_packets,
)


def encode_clip(profile="h264-p"):
    return encode_stream(profile, 72, (128, 96), audio="ac3", noise_level=0.05)


def split_segments(*, restarts_counters):
    """Split the clip at its key frames."""
    packets, pictures = split_ts_packets(encode_clip()), get_packets_by_picture(encode_clip())
    segments = np.split(packets, [pictures[24][0], pictures[48][0]])
    if restarts_counters:
        segments = [ContinuityCounterWriter().write_counters(segment) for segment in segments]
    return [segment.tobytes() for segment in segments]


def write_parts(tmp_path, parts):
    paths = [tmp_path / f"part{index}" for index in range(len(parts))]
    for path, data in zip(paths, parts, strict=True):
        path.write_bytes(data)
    return paths


def repair_parts(tmp_path, parts, suffix="ts", **options):
    target = tmp_path / f"out.{suffix}"
    report = streamconceal.repair(write_parts(tmp_path, parts), target, join=True, mode="live", **options)
    return target.read_bytes(), report


@pytest.mark.parametrize("restarts_counters", [False, True])
def test_intact_segments_give_the_original_stream(tmp_path, restarts_counters):
    parts = split_segments(restarts_counters=restarts_counters)
    output, report = repair_parts(tmp_path, parts, report=tmp_path / "report.json")
    assert output == encode_clip()
    assert not report.is_damaged
    assert report.input_sha256 == hashlib.sha256(b"".join(parts)).hexdigest()


def test_missing_segment_is_filled(tmp_path):
    first, _, last = split_segments(restarts_counters=True)
    output, report = repair_parts(tmp_path, [first, b"", last])
    frames, expected_frames = decode_frames(output), decode_frames(encode_clip())
    assert (len(frames), report.lost_pictures) == (72, 24)
    assert compare_frames(frames[48:], expected_frames[48:])
    assert measure_audio_seconds(output) == pytest.approx(measure_audio_seconds(encode_clip()))


def test_loss_across_a_boundary_is_repaired_as_in_one_file(tmp_path):
    start = get_packets_by_picture(encode_clip())[24][3]
    damaged, offset = drop_packets(encode_clip(), range(start, start + 5)), start * 188
    output, report = repair_parts(tmp_path, [damaged[:1000], damaged[1000:offset], damaged[offset:]])
    (tmp_path / "damaged.ts").write_bytes(damaged)
    streamconceal.repair(tmp_path / "damaged.ts", tmp_path / "expected.ts", mode="live")
    assert [damage.frame for damage in report.damage] == [24]
    assert output == (tmp_path / "expected.ts").read_bytes()


def test_overlap_between_parts_is_removed(tmp_path):
    pictures, clean = get_packets_by_picture(encode_clip()), encode_clip()
    output, _ = repair_parts(tmp_path, [clean[: pictures[48][0] * 188], clean[pictures[24][0] * 188 :]])
    assert compare_frames(decode_frames(output), decode_frames(clean))


def split_fragments():
    data = build_container("mp4-fragments")
    offsets = [match.start() - 4 for match in re.finditer(b"moof", data)]
    return [data[start:end] for start, end in pairwise([0, *offsets, data.index(b"mfra") - 4])]


def split_program_stream():
    data = build_file("dvd", "mpeg2", "ac3")
    return [data[: 2048 * 16], data[2048 * 16 :]]


@pytest.mark.parametrize("split_file", [split_fragments, split_program_stream])
def test_parts_of_other_containers_keep_every_frame(tmp_path, split_file):
    parts = split_file()
    output, report = repair_parts(tmp_path, parts, "mkv")
    assert not report.is_damaged
    assert compare_frames(decode_frames(output), decode_frames(b"".join(parts)))


def test_missing_fragment_is_filled(tmp_path):
    parts = split_fragments()
    output, report = repair_parts(tmp_path, parts[:2] + parts[3:], "mp4")
    assert (len(decode_frames(output)), report.lost_pictures) == (72, 24)


@pytest.mark.parametrize("muxer", ["mp4", "matroska", "flv"])
def test_parts_with_separate_headers_are_consecutive(tmp_path, muxer):
    part = build_file(muxer, "h264", "aac")
    output, report = repair_parts(tmp_path, [part, part], "mp4")
    assert not report.is_damaged
    assert report.duration == pytest.approx(2 * 48 / 25)
    assert compare_frames(decode_frames(output), 2 * decode_frames(part))


@pytest.mark.parametrize(
    ("build_parts", "cause"),
    [
        (lambda: split_segments(restarts_counters=False)[::-1], "before the end of .*part0"),
        (lambda: [encode_clip(), encode_clip()], "before the end"),
        (lambda: [split_segments(restarts_counters=False)[0], encode_clip("h264")], "before the end"),
        (lambda: [encode_clip(), build_file("flv", "h264", "aac")], "it is an FLV file"),
        (lambda: [encode_clip(), b"404 Not Found"], "not in a supported video format"),
        (lambda: split_program_stream()[::-1], "before the end"),
        (lambda: [b"".join(split_fragments()[:3]), split_fragments()[1]], "before the end"),
        (lambda: [build_file("flv", "h264", "aac"), build_file("flv", "h264-p", "aac")], "parameters differ"),
    ],
)
def test_part_that_does_not_belong_is_named(tmp_path, build_parts, cause):
    with pytest.raises(InputError, match=f"cannot use .*part1: .*{cause}"):
        repair_parts(tmp_path, build_parts())
    assert all(path.name.startswith("part") for path in tmp_path.iterdir())


def test_command_joins_parts_and_merges_another_recording(tmp_path):
    first, second, third = split_segments(restarts_counters=False)
    *parts, other = map(str, write_parts(tmp_path, [first, second[188 * 20 :], third, encode_clip()]))
    arguments = ["repair", "--join", *parts, str(tmp_path / "out.ts"), "--also", other, "--workers", "1"]
    result = CliRunner().invoke(app, arguments)
    assert "Recovered exactly: 20 packets from another recording." in result.output
    assert (tmp_path / "out.ts").read_bytes() == encode_clip()
