"""A decoder crash affects only one span. These tests crash real worker processes."""

import json
import signal

import pytest

import streamconceal
from streamconceal.runtime import supervisor
from tests.cli.test_commands import assert_rejected, run_cli
from tests.support.fault_injection import FaultInjector, get_picture_signature
from tests.support.streams import (
    collect_decoder_errors,
    compare_frames,
    compute_psnr,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
)

FRAME_SIZE = (176, 144)


@pytest.fixture
def prepare_crash(tmp_path, monkeypatch):
    """Return a function that drops pictures 8 and 80, and makes the decoder crash at `crash_index`."""

    def prepare(crash_index, profile="h264-p", signal_number=signal.SIGSEGV, muxer=None, **options):
        clean = encode_stream(profile, 96, FRAME_SIZE)
        (tmp_path / "clean.ts").write_bytes(clean)
        damaged = drop_packets(clean, [*get_packets_by_picture(clean)[8], *get_packets_by_picture(clean)[80]])
        (tmp_path / "files").mkdir()
        (tmp_path / "files/in").write_bytes(remux_stream(damaged, muxer) if muxer else damaged)
        injector = FaultInjector(
            tmp_path / "fault",
            [get_picture_signature(tmp_path / "clean.ts", crash_index)],
            signal_number,
            **options,
        )
        monkeypatch.setenv("PYTHONPATH", injector.python_path)
        monkeypatch.chdir(tmp_path / "files")
        return injector, decode_frames(clean)

    return prepare


def get_skipped_ranges(report):
    return [(event.first_frame, event.last_frame) for event in report.events if event.given_up]


@pytest.mark.parametrize(
    ("profile", "muxer", "name", "options"),
    [
        ("h264-p", None, "out.ts", {}),
        ("h264", "matroska", "out.mkv", {}),
        ("hevc-closed", None, "out.y4m", {}),
        ("h264-p", None, "out.mp4", {"lossless": True}),
    ],
)
def test_decoder_crash_skips_only_the_affected_span(tmp_path, prepare_crash, profile, muxer, name, options):
    injector, expected_frames = prepare_crash(16, profile, muxer=muxer)
    report = streamconceal.repair("in", name, mode="live", workers=1, report="report.html", **options)
    # The integrity check crashes twice, and then the sequential decode locates the picture.
    assert len(injector.crashed_pids) == 3
    [(first, last)] = get_skipped_ranges(report)
    assert first <= 8 < 16 < last == 23
    assert f"Frames {first}-23" in (tmp_path / "files/report.html").read_text()
    assert {16, 80} <= {event.frame for event in report.damage}
    output = (tmp_path / "files" / name).read_bytes()
    frames = decode_frames(output)
    assert compare_frames(frames[24:72], expected_frames[24:72])
    assert compute_psnr(frames, expected_frames) > 25
    assert collect_decoder_errors(output) == []


def test_decoder_hang_is_handled_like_a_crash(tmp_path, prepare_crash, monkeypatch):
    injector, expected_frames = prepare_crash(16, signal_number=0, inside_ffmpeg=True)
    monkeypatch.setattr(supervisor, "HANG_TIMEOUT_SECONDS", 2)
    report = streamconceal.repair("in", "out.y4m", mode="live", workers=1)
    assert len(injector.crashed_pids) == 3
    assert get_skipped_ranges(report) == [(8, 23)]
    frames = decode_frames((tmp_path / "files/out.y4m").read_bytes())
    assert compare_frames(frames[24:72], expected_frames[24:72])


def test_crash_in_lookahead_skips_only_the_affected_span(tmp_path, prepare_crash):
    _, expected_frames = prepare_crash(16)
    report = streamconceal.repair("in", "out.y4m", mode="standard", workers=1)
    assert get_skipped_ranges(report) == [(8, 23)]
    assert compare_frames(
        decode_frames((tmp_path / "files/out.y4m").read_bytes())[24:72], expected_frames[24:72]
    )


def test_crash_before_a_span_preserves_intact_pictures(tmp_path, prepare_crash):
    _, expected_frames = prepare_crash(75, "mpeg2")
    report = streamconceal.repair("in", "out.ts", mode="live", workers=1, quick=True)
    [(first, last)] = get_skipped_ranges(report)
    assert first <= 80 <= last
    frames = decode_frames((tmp_path / "files/out.ts").read_bytes())
    assert compare_frames(frames[24:76], expected_frames[24:76])
    assert compute_psnr(frames, expected_frames) > 25


def test_inspect_reports_ranges_skipped_after_a_crash(prepare_crash):
    prepare_crash(50, muxer="mp4")
    events = json.loads(run_cli("inspect", "in", "--json", check=True).stdout)["events"]
    assert [(event["last_frame"], event["given_up"]) for event in events] == [
        (23, False),
        (71, True),
        (95, False),
    ]


def test_transient_crash_does_not_change_the_output(tmp_path, prepare_crash):
    injector, _ = prepare_crash(16, once=True)
    report = streamconceal.repair("in", "out.ts", mode="live", workers=1)
    assert len(injector.crashed_pids) == 1
    assert report == streamconceal.repair("in", "expected.ts", mode="live")
    assert (tmp_path / "files/out.ts").read_bytes() == (tmp_path / "files/expected.ts").read_bytes()


def test_repair_fails_above_max_skipped_ranges(tmp_path, monkeypatch):
    clean = encode_stream("h264-p", 96, FRAME_SIZE)
    (tmp_path / "in.ts").write_bytes(clean)
    signatures = [get_picture_signature(tmp_path / "in.ts", index) for index in (16, 60)]
    monkeypatch.setenv(
        "PYTHONPATH", FaultInjector(tmp_path / "fault", signatures, signal.SIGSEGV).python_path
    )
    monkeypatch.setattr(supervisor, "MAX_SKIPPED_RANGES", 2)
    assert (
        len(
            get_skipped_ranges(
                streamconceal.repair(
                    tmp_path / "in.ts", tmp_path / "a.y4m", mode="live", workers=1, quick=True
                )
            )
        )
        == 2
    )
    monkeypatch.setattr(supervisor, "MAX_SKIPPED_RANGES", 1)
    with pytest.raises(streamconceal.DecoderError, match="Segmentation fault"):
        streamconceal.repair(tmp_path / "in.ts", tmp_path / "b.y4m", mode="live", workers=1, quick=True)


def test_sigkill_fails_the_repair_without_skipping_pictures(tmp_path, prepare_crash):
    prepare_crash(16, signal_number=signal.SIGKILL)
    assert_rejected(run_cli("repair", "in", "out.ts"), "Killed", tmp_path / "files", "in")
