"""The CLI, run as a subprocess."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from streamconceal.transport.ts.packetizer import packetize_section
from tests.support.streams import (
    SAMPLE_PATH,
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    split_ts_packets,
)

COMMAND = [sys.executable, "-m", "streamconceal"]


def run_cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, timeout=120, **options)


def assert_rejected(result, cause, directory, *files):
    assert result.returncode != 0
    assert cause in result.stderr.decode()
    assert len(result.stderr.splitlines()) == 1
    assert sorted(path.name for path in directory.iterdir()) == sorted(files)


@pytest.fixture
def damaged_path(tmp_path):
    clean = encode_stream("h264-p")
    (tmp_path / "in.ts").write_bytes(
        drop_packets(clean, [*get_packets_by_picture(clean)[5][2:4], *get_packets_by_picture(clean)[30]])
    )
    return tmp_path / "in.ts"


def test_sample_repair_outputs_every_picture(tmp_path):
    result = run_cli("repair", SAMPLE_PATH, tmp_path / "out.y4m", "--mode", "live")
    assert result.returncode == 0
    assert b"132 pictures" in result.stderr
    assert b"no audio" in result.stderr
    assert len(decode_frames((tmp_path / "out.y4m").read_bytes())) == 132


def test_stdin_and_file_input_give_identical_output(tmp_path, damaged_path):
    run_cli("repair", damaged_path, tmp_path / "a.y4m", check=True)
    run_cli("repair", "-", tmp_path / "b.y4m", input=damaged_path.read_bytes(), check=True)
    assert (tmp_path / "a.y4m").read_bytes() == (tmp_path / "b.y4m").read_bytes()


def test_inspect_json_lists_events_and_losses(damaged_path):
    report = json.loads(run_cli("inspect", damaged_path, "--json").stdout)
    assert (report["version"], report["pictures"], report["damaged_pictures"]) == (1, 48, 2)
    spans = [(event["first_frame"], event["last_frame"], event["time"]) for event in report["events"]]
    assert spans == [(5, 23, 0.2), (30, 47, 1.2)]
    assert [loss["cause"] for loss in report["transport_losses"]] == ["continuity gap"] * 2


def test_inspect_check_sets_the_exit_status(tmp_path, damaged_path):
    (tmp_path / "clean.ts").write_bytes(encode_stream("h264-p"))
    names = ("clean.ts", "in.ts", "missing.ts")
    assert [run_cli("inspect", tmp_path / name, "--check").returncode for name in names] == [0, 3, 1]


def test_inspect_prints_an_event_table(damaged_path):
    row = run_cli("inspect", damaged_path).stdout.decode().splitlines()[-1]
    expected = "0:00:01.200 30-47 1 completely lost, 17 with inherited damage 100% 0.72 s"
    assert row.split() == expected.split()


def test_damage_is_seeded_and_drops_complete_datagrams(tmp_path):
    (tmp_path / "in.ts").write_bytes(encode_stream("mpeg2"))
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_cli("damage", tmp_path / "in.ts", tmp_path / name, "--seed", seed, "--rate", 0.1, check=True)
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c
    assert (len(encode_stream("mpeg2")) - len(a)) % 1316 == 0
    assert 0.8 < len(a) / len(encode_stream("mpeg2")) < 0.97


def make_scrambled_stream():
    packets = split_ts_packets(encode_stream("h264", 6))
    packets[find_packet_indices(encode_stream("h264", 6)), 3] |= 0x80
    return packets.tobytes()


def make_vc1_stream():
    packets = split_ts_packets(encode_stream("h264", 6))
    pmt_section = bytes.fromhex("02b0120001c10000e100f000eae100f000")
    packets[find_packet_indices(encode_stream("h264", 6), 0x1000)] = packetize_section(0x1000, pmt_section)
    return packets.tobytes()


def make_stream_without_key_frame():
    return drop_packets(encode_stream("h264", 12), get_packets_by_picture(encode_stream("h264", 12))[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"Dear diary,\n" * 999, "neither MPEG-TS nor"),
        (lambda: np.random.default_rng(0).bytes(2_000_000), "neither MPEG-TS nor"),
        (make_scrambled_stream, "scrambled"),
        (make_vc1_stream, "VC-1 video is not supported"),
        (make_stream_without_key_frame, "parameter sets are missing"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, content, cause):
    (tmp_path / "in.ts").write_bytes(content())
    assert_rejected(run_cli("repair", tmp_path / "in.ts", tmp_path / "out.mp4"), cause, tmp_path, "in.ts")


def test_control_characters_in_a_file_name_are_escaped(tmp_path):
    result = run_cli("repair", tmp_path / "a\n\x1b[2Jb.ts", tmp_path / "out.ts")
    assert_rejected(result, r"a\n\x1b[2Jb.ts: No such file", tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("out.avi", "the suffix must be one of"), ("nowhere/out.ts", "No such file"), ("in.ts", "is the input")],
)
def test_invalid_output_path_is_rejected(tmp_path, damaged_path, name, cause):
    before = damaged_path.read_bytes()
    assert_rejected(run_cli("repair", damaged_path, tmp_path / name, "--overwrite"), cause, tmp_path, "in.ts")
    assert damaged_path.read_bytes() == before


def test_output_aliasing_the_input_is_rejected(tmp_path, damaged_path):
    (tmp_path / "link.ts").symlink_to(damaged_path)
    result = run_cli("repair", damaged_path, tmp_path / "link.ts", "--overwrite")
    assert_rejected(result, "is the input", tmp_path, "in.ts", "link.ts")
    with damaged_path.open("rb") as file:
        assert_rejected(
            run_cli("repair", "-", damaged_path, "--overwrite", stdin=file),
            "is the input",
            tmp_path,
            "in.ts",
            "link.ts",
        )


def test_existing_output_is_replaced_only_with_overwrite(tmp_path, damaged_path):
    target = tmp_path / "out.y4m"
    target.write_text("existing data")
    assert_rejected(run_cli("repair", damaged_path, target), "already exists", tmp_path, "in.ts", "out.y4m")
    assert target.read_text() == "existing data"
    run_cli("repair", damaged_path, target, "--overwrite", check=True)
    assert compare_frames(decode_frames(target.read_bytes())[:5], decode_frames(encode_stream("h264-p"))[:5])


@pytest.mark.parametrize("name", ["out.y4m", "out.ts", "out.mkv", "out.mp4"])
def test_write_failure_preserves_the_existing_output(tmp_path, damaged_path, name):
    (tmp_path / name).write_text("existing data")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = run_cli("repair", damaged_path, tmp_path / name, "--overwrite", preexec_fn=limit_file_size)
    assert_rejected(result, "File too large", tmp_path, "in.ts", name)
    assert (tmp_path / name).read_text() == "existing data"


def stop_during_repair(tmp_path, stop):
    """Call `stop` with the PID of a repair that cannot finish, because its standard input stays open."""
    command = [*COMMAND, "repair", "-", str(tmp_path / "out.y4m")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as process:
        process.stdin.write(SAMPLE_PATH.read_bytes())
        deadline = time.monotonic() + 60
        while not any(path.stat().st_size for path in tmp_path.iterdir()) and time.monotonic() < deadline:
            time.sleep(0.05)
        stop(process.pid)
        return subprocess.CompletedProcess(command, process.wait(30), b"", process.stderr.read())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interruption_removes_temporary_files(tmp_path, signal_number):
    result = stop_during_repair(tmp_path, lambda pid: os.killpg(pid, signal_number))
    assert_rejected(result, "interrupted", tmp_path)
    assert result.returncode == 128 + signal_number


def test_unbounded_non_video_stdin_is_rejected(tmp_path):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as producer:
        result = run_cli("repair", "-", tmp_path / "out.y4m", stdin=producer.stdout)
    assert_rejected(result, "neither MPEG-TS nor", tmp_path)


def test_cli_import_and_clean_repair_import_lazily(tmp_path):
    (tmp_path / "in.ts").write_bytes(encode_stream("h264", 6))
    script = (
        "import sys, streamconceal.cli.main; assert not {'av', 'numpy', 'cv2'} & sys.modules.keys();"
        "streamconceal.repair(*sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "in.ts", tmp_path / "out.y4m"], check=True)
