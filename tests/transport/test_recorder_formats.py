"""FLV files, program streams and QuickTime files as inputs, and QuickTime as an output."""

import io
import random

import av
import numpy as np
import pytest

import streamconceal
from fuzz.targets import containers as fuzz_target
from streamconceal.errors import InputError
from streamconceal.transport import inputs
from tests.support.audio_streams import measure_audio_seconds, read_audio_packets
from tests.support.containers import read_samples, remove_bytes, zero_bytes
from tests.support.recorder_files import FRAME_COUNT, SUBPICTURE, build_file
from tests.support.streams import compare_frames, decode_audio, decode_frames

FORMATS = [
    ("mov", "h264", "aac", "mov"),
    ("flv", "h264", "aac", "mp4"),
    ("dvd", "mpeg2", "ac3", "mkv"),
    ("mpeg", "mpeg2", "mp2", "ts"),
    ("vob", "h264", "mp2", "mov"),
]


def repair_bytes(tmp_path, data, suffix, **options):
    (tmp_path / "in").write_bytes(data)
    report = streamconceal.repair(tmp_path / "in", tmp_path / f"out.{suffix}", mode="live", **options)
    return (tmp_path / f"out.{suffix}").read_bytes(), report


@pytest.mark.parametrize(("muxer", "profile", "audio", "suffix"), FORMATS)
def test_intact_file_keeps_every_frame_and_audio_packet(tmp_path, muxer, profile, audio, suffix):
    clean = build_file(muxer, profile, audio)
    output, report = repair_bytes(tmp_path, clean, suffix)
    assert (report.is_damaged, report.spans, report.tr101290) == (False, [], None)
    assert compare_frames(decode_frames(output), decode_frames(clean))
    assert read_audio_packets(output) == read_audio_packets(clean)
    assert suffix != "mov" or output[4:12] == b"ftypqt  "


@pytest.mark.parametrize(
    ("muxer", "profile", "audio", "suffix", "damage"),
    [*((*row, remove_bytes) for row in FORMATS[:4]), (*FORMATS[1], zero_bytes), (*FORMATS[2], zero_bytes)],
)
def test_damaged_file_keeps_all_frames_and_all_audio(tmp_path, muxer, profile, audio, suffix, damage):
    clean = build_file(muxer, profile, audio)
    output, report = repair_bytes(tmp_path, damage(clean, len(clean) * 2 // 5, 3001), suffix)
    frames, expected_frames = decode_frames(output), decode_frames(clean)
    assert report.transport_losses
    assert len(frames) == report.pictures == FRAME_COUNT
    assert measure_audio_seconds(output) == pytest.approx(measure_audio_seconds(clean))
    for index in range(FRAME_COUNT):
        if not any(span.first_frame <= index <= span.last_frame for span in report.spans):
            assert compare_frames([frames[index]], [expected_frames[index]])


def test_removed_sector_is_found_by_decoding(tmp_path):
    clean = build_file("dvd", "mpeg2", "ac3")
    offset = clean.index(b"\0\0\1\xe0", len(clean) // 2) // 2048 * 2048
    output, report = repair_bytes(tmp_path, remove_bytes(clean, offset, 2048), "ts")
    assert (bool(report.damage), report.transport_losses) == (True, [])
    assert len(decode_frames(output)) == FRAME_COUNT


def test_dvd_subtitles_are_kept_in_matroska(tmp_path):
    output, _ = repair_bytes(tmp_path, build_file("dvd", "mpeg2", "ac3", has_subpicture=True), "mkv")
    with av.open(io.BytesIO(output)) as container:
        assert container.streams.subtitles[0].codec_context.name == "dvdsub"
        assert [bytes(packet) for packet in container.demux(subtitles=0) if packet.size] == [SUBPICTURE]


def test_dvd_lpcm_keeps_every_sample(tmp_path):
    clean = build_file("dvd", "mpeg2", "pcm_dvd")
    output, report = repair_bytes(tmp_path, clean, "ts")
    assert not report.is_damaged
    assert np.array_equal(decode_audio(output), decode_audio(clean))


def test_program_stream_that_starts_inside_a_pack_is_converted_once(tmp_path, monkeypatch):
    clean, calls, convert = build_file("dvd", "mpeg2", "ac3"), [], inputs._convert_program_stream
    monkeypatch.setattr(
        inputs, "_convert_program_stream", lambda *arguments: calls.append(1) or convert(*arguments)
    )
    _, report = repair_bytes(
        tmp_path, zero_bytes(clean, 40_000, 9000)[100:], "mp4", report=tmp_path / "out.html"
    )
    assert (report.pictures, bool(report.spans), len(calls)) == (FRAME_COUNT, True, 1)


def test_mpeg1_video_is_rejected_by_name(tmp_path):
    with pytest.raises(InputError, match="MPEG-1 video is not supported"):
        repair_bytes(tmp_path, build_file("mpeg", "mpeg2", "mp2").replace(b"\0\0\1\xb5", b"\0\0\1\xb2"), "ts")


@pytest.mark.parametrize("seed", range(10))
def test_flv_damage_costs_only_the_tags_that_it_hit(seed):
    rng, clean = random.Random(seed), build_file("flv", "h264", "aac")
    start, size = rng.randrange(5000, len(clean) - 9000), rng.choice([1, 11, 300, 3000])
    samples, _ = read_samples(rng.choice([zero_bytes, remove_bytes])(clean, start, size))
    expected_samples = {
        sample[:3]
        for sample in read_samples(clean)[0]
        if sample.offset + len(sample.data) + 20 <= start or sample.offset >= start + size
    }
    assert expected_samples <= {sample[:3] for sample in samples}


def test_flv_with_wrong_tag_sizes_is_not_damaged():
    clean = build_file("flv", "h264", "aac")
    data, offset = bytearray(clean), 13
    while offset < len(data):
        offset += 15 + int.from_bytes(data[offset + 1 : offset + 4])
        data[offset - 4 : offset] = (7).to_bytes(4)
    assert read_samples(bytes(data)) == read_samples(clean)


@pytest.mark.parametrize("seed", range(2))
def test_mutated_files_keep_the_parsers_invariants(seed):
    rng = random.Random(seed)
    for data in 10 * list(fuzz_target.generate_seeds()):
        for _ in range(4):
            start = rng.randrange(4, len(data))
            data = (
                data[:start]
                + rng.randbytes(rng.choice([0, 1, 20]))
                + data[start + rng.choice([1, 20, 500]) :]
            )
        fuzz_target.check(data)
