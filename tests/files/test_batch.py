"""Batch repair in worker processes."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import streamconceal
from streamconceal.files.batch.discovery import BatchOutputOptions, ContainerFormat, find_batch_items
from streamconceal.files.task_specs import ProgressRange
from streamconceal.runtime.tasks import LONG_SPAN_FRAMES
from tests.cli.test_commands import COMMAND, run_cli
from tests.support.fault_injection import FaultInjector, get_picture_signature, has_exited, wait_until
from tests.support.remote_harness import ProcessHarness
from tests.support.streams import (
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
)

FRAME_SIZE = (176, 144)


def make_damaged_stream(profile="h264"):
    clean = encode_stream(profile, 96, FRAME_SIZE)
    return drop_packets(
        clean, [packet for index in (8, 56, 80) for packet in get_packets_by_picture(clean)[index]]
    )


def write_files(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def read_outputs(directory):
    files = (
        path for path in Path(directory).rglob("*") if path.is_file() and ".streamconceal" not in path.parts
    )
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def run_batch(*arguments, **options):
    outcomes = streamconceal.repair_many(*arguments, **{"mode": "live", "workers": 1} | options)
    return {outcome.source.name: outcome.status for outcome in outcomes}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_mixed_directory_reports_an_outcome_per_file():
    clean = encode_stream("h264", 12, FRAME_SIZE)
    inputs = {
        "in/a.ts": make_damaged_stream(),
        "in/a.txt": b"Recorded on Monday.\n",
        "in/._a.ts": b"\0\5\26\7",
        "in/day 2/b.mkv": remux_stream(clean, "matroska"),
        "in/day 2/c.001": clean,
        "in/empty\n.ts": b"",
    }
    write_files(inputs)
    os.mkfifo("in/pipe")
    result = run_cli(
        "repair", "in", "in/out", "--mode", "live", "--reports", "json", "--json", "--workers", 2
    )
    lines = {line["source"]: line for line in map(json.loads, result.stdout.splitlines())}
    assert {name: line["status"] for name, line in lines.items()} == {
        "in/a.ts": "repaired",
        "in/a.txt": "copied",
        "in/day 2/b.mkv": "undamaged",
        "in/day 2/c.001": "undamaged",
        "in/empty\n.ts": "failed",
        "in/pipe": "skipped",
    }
    assert result.returncode == 1
    assert result.stderr.decode().splitlines()[-4:] == [
        "6 files: 1 repaired, 2 undamaged, 1 copied, 1 skipped, 1 failed.",
        "Failed:",
        r"  in/empty\n.ts: the input is empty",
        "streamconceal: 1 file could not be repaired",
    ]
    outputs, videos = read_outputs("in/out"), ["a.ts", "day 2/b.mkv", "day 2/c.001.ts"]
    assert sorted(outputs) == sorted(["a.txt", *videos, *(f"{name}.json" for name in videos)])
    assert json.loads(outputs["a.ts.json"]) == lines["in/a.ts"]["report"]
    assert len(decode_frames(outputs["a.ts"])) == 96
    assert outputs["day 2/c.001.ts"] == clean
    assert all(Path(name).read_bytes() == data for name, data in inputs.items())


def test_output_is_independent_of_worker_count(monkeypatch):
    # glibc then fills the workers' allocations with this byte, which exposes reads of uninitialized memory.
    monkeypatch.setenv("MALLOC_PERTURB_", "77")
    write_files(
        {f"in/{profile}.ts": make_damaged_stream(profile) for profile in ("h264-mbaff", "hevc", "mpeg2")}
    )
    assert set(run_batch("in", "three", workers=3).values()) == {"repaired"}
    Path("none").mkdir()
    for path in Path("in").iterdir():
        assert len(streamconceal.repair(path, f"none/{path.name}", mode="live").spans) > 1
    assert read_outputs("three") == read_outputs("none")


def test_long_span_is_multithreaded_and_deterministic():
    clean = encode_stream("h264-refresh", LONG_SPAN_FRAMES + 30, FRAME_SIZE)
    write_files({"in/a.ts": drop_packets(clean, get_packets_by_picture(clean)[8])})
    [span] = streamconceal.repair("in/a.ts", "single.ts", mode="live", workers=2).spans
    assert span.last_frame - span.first_frame > LONG_SPAN_FRAMES
    run_batch("in", "out")
    output = Path("single.ts").read_bytes()
    assert read_outputs("out") == {"a.ts": output}
    # x264 writes its parameters into an SEI message, in both the input and the re-encoded span.
    video = remux_stream(output, "h264")
    assert video.count(b" threads=") > video.count(b" threads=1 ")


def test_json_goes_to_stdout_with_a_progress_bar():
    write_files({"in/a.ts": encode_stream("h264", 12, FRAME_SIZE)})
    master_descriptor, slave_descriptor = pty.openpty()
    command = [*COMMAND, "repair", "in", "out", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=slave_descriptor) as process:
        os.close(slave_descriptor)
        with os.fdopen(master_descriptor, "rb") as master_file, suppress(OSError):
            master_file.read()
        assert json.loads(process.stdout.read())["status"] == "undamaged"


@pytest.mark.skipif(sys.platform != "linux", reason="sets the processor affinity")
@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2"])
def test_full_reencode_is_independent_of_core_count(codec):
    write_files({"in.ts": encode_stream("h264", 24)})
    cores = os.sched_getaffinity(0)
    try:
        for name, allowed in (("one.ts", [min(cores)]), ("all.ts", range(os.cpu_count()))):
            os.sched_setaffinity(0, allowed)
            streamconceal.repair("in.ts", name, codec=codec)
    finally:
        os.sched_setaffinity(0, cores)
    assert Path("one.ts").read_bytes() == Path("all.ts").read_bytes()


def test_only_up_to_date_outputs_count_as_done_before():
    clean = encode_stream("h264", 12, FRAME_SIZE)
    names = ["kept.ts", "changed.ts", "deleted.ts", "edited.ts", "unrecorded.ts"]
    write_files({f"in/{name}": clean for name in names})
    run_batch("in", "out", reports="json")
    before = Path("in/changed.ts").stat()
    write_files({"in/changed.ts": clean[:-1] + b"\1", "out/edited.ts": b"edited by the user"})
    os.utime("in/changed.ts", ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("out/deleted.ts").unlink()
    for receipt in Path("out/.streamconceal/receipts").iterdir():
        if "unrecorded" in receipt.read_text():
            receipt.write_text(receipt.read_text()[:50])
    assert run_batch("in", "out") == dict(
        zip(names, ["done before", "undamaged", "undamaged", "failed", "failed"], strict=True)
    )
    outputs = read_outputs("out")
    assert (outputs["changed.ts"], outputs["edited.ts"]) == (clean[:-1] + b"\1", b"edited by the user")
    assert "changed.ts.json" not in outputs
    assert set(run_batch("in", "out", thorough=True, overwrite=True).values()) == {"undamaged"}
    assert set(run_batch("in", "out", thorough=True, overwrite=True, workers=2).values()) == {"done before"}
    write_files({"other/kept.ts": make_damaged_stream()})
    assert run_batch("other", "out") == {"kept.ts": "failed"}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_batch_resumes(tmp_path, signal_number):
    write_files({"in/a.ts": encode_stream("mpeg2", 12, FRAME_SIZE), "in/b.ts": make_damaged_stream("h264-p")})
    injector = FaultInjector(tmp_path / "fault", [get_picture_signature("in/b.ts", 60)])
    command = [*COMMAND, "repair", "in", "out", "--mode", "live", "--workers", "2"]
    options = {"env": injector.environment, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(lambda: injector.crashed_pids and Path("out/a.ts").exists())
            with pytest.raises(streamconceal.OutputError, match="another repair"):
                run_batch("in", "out")
        finally:
            (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    wait_until(lambda: all(map(has_exited, injector.crashed_pids)), 10)
    assert list(read_outputs("out")) == ["a.ts"]
    assert Path("out/.streamconceal/work").exists() == (signal_number == signal.SIGKILL)
    assert run_batch("in", "out") == {"a.ts": "done before", "b.ts": "repaired"}
    assert len(decode_frames(read_outputs("out")["b.ts"])) == 96
    assert not Path("out/.streamconceal/work").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="addresses a signal to a thread")
@pytest.mark.parametrize("target", ["out.ts", "out.y4m", "out/"])
def test_signal_delivered_to_any_thread_stops_the_command(tmp_path, target):
    write_files({"in.ts": make_damaged_stream("h264-p")})
    injector = FaultInjector(tmp_path / "fault", [get_picture_signature("in.ts", 60)])
    command = [*COMMAND, "repair", "in.ts", target, "--mode", "live", "--workers", "1"]
    with subprocess.Popen(command, env=injector.environment) as process:
        try:
            wait_until(lambda: injector.crashed_pids)
            # Linux prefers to deliver a signal to the thread whose ID was passed to kill().
            thread_id = next(
                thread.id for thread in psutil.Process(process.pid).threads() if thread.id != process.pid
            )
            os.kill(thread_id, signal.SIGTERM)
            assert process.wait(30) == 143
        finally:
            process.kill()


def test_script_with_workers_needs_no_main_guard():
    write_files({"in.ts": make_damaged_stream()})
    Path("script.py").write_text(
        "import streamconceal\nprint('ran')\nstreamconceal.repair('in.ts', 'out.ts', mode='live', workers=2)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(streamconceal.__file__).parent.parent)}
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, timeout=120, env=environment)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"ran\n", b"")


def make_post_scan_callback(change):
    pending = [change]
    return lambda stage, completed, total: stage == "Repairing" and pending and pending.pop()()


def test_input_may_grow_but_not_change_between_tasks():
    write_files({"in.ts": make_damaged_stream()})
    streamconceal.repair("in.ts", "still.ts", mode="live")
    grow = make_post_scan_callback(lambda: write_files({"in.ts": make_damaged_stream() * 2}))
    streamconceal.repair("in.ts", "grown.ts", mode="live", progress=grow)
    assert Path("grown.ts").read_bytes() == Path("still.ts").read_bytes()
    swap = make_post_scan_callback(lambda: write_files({"in.ts": make_damaged_stream("h264-p") * 3}))
    with pytest.raises(streamconceal.InputError, match="changed while"):
        streamconceal.repair("in.ts", "swapped.ts", mode="live", progress=swap)


@pytest.mark.parametrize(
    ("sources", "format", "expected"),
    [
        ("a.ts b.m2ts c.MOV D.TS e.pcap", None, "a.ts b.ts c.mp4 D.TS e.pcap.ts"),
        ("a.ts a.m2ts a.mkv", None, "a.ts a.m2ts.ts a.mkv"),
        ("a.ts A.mkv b.ts", ContainerFormat.MP4, "a.ts.mp4 A.mkv.mp4 b.mp4"),
        ("x/1/a.ts x/2/a.ts x/../x/2/a.ts", None, "1/a.ts 2/a.ts"),
    ],
)
def test_output_names_follow_format_and_avoid_collisions(sources, format, expected):
    write_files(dict.fromkeys(sources.split(), b""))
    items, outcomes = find_batch_items(
        list(map(Path, sources.split())), BatchOutputOptions(Path("out"), format)
    )
    assert ([str(item.output_name) for item in items], outcomes) == (expected.split(), [])


def test_output_never_replaces_an_input_or_another_output():
    write_files(dict.fromkeys(["top/raw/raw/a.ts", "top/raw/b.ts", "top/raw/c.001", "top/raw/c.001.ts"], b""))
    Path("top/b.ts").hardlink_to("top/raw/c.001")
    items, outcomes = find_batch_items([Path("top/raw")], BatchOutputOptions(Path("top"), overwrite=True))
    assert [item.source.name for item in items] == ["c.001.ts"]
    assert {outcome.source.name for outcome in outcomes if outcome.status == "failed"} == {
        "a.ts",
        "b.ts",
        "c.001",
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("in/a.ts in/b.ts in/c.ts --overwrite", "must be a directory"),
        ("x" * 300 + " out.ts", "too long"),
        ("in in", "is the input"),
        ("in out --report r.json", "--reports"),
        ("in out --loss-map map.json", "one file"),
    ],
)
def test_invalid_batch_arguments_are_rejected(arguments, cause):
    write_files({f"in/{name}.ts": b"existing data" for name in "abc"})
    before, result = read_outputs("."), run_cli("repair", *arguments.split())
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert cause in result.stderr.decode()
    assert read_outputs(".") == before


def test_concurrent_tasks_get_the_same_progress_range():
    subranges = [
        ProgressRange(0.5, 1).get_subrange(before, 10, 40, concurrency=2) for before in (0, 10, 20, 30)
    ]
    assert subranges == [ProgressRange(0.5, 0.75)] * 2 + [ProgressRange(0.75, 1)] * 2


def test_deadline_and_broker_apply_to_every_span(tmp_path):
    clean = encode_stream("h264-p", 96, FRAME_SIZE)
    write_files(
        dict.fromkeys(
            ["in/a.ts", "in/b.ts"],
            drop_packets(clean, [*get_packets_by_picture(clean)[12], *get_packets_by_picture(clean)[84]]),
        )
    )
    with ProcessHarness(tmp_path) as harness:
        broker = harness.start_broker()
        harness.start_fake_worker(broker)
        options = {"mode": "live", "workers": 1, "broker": broker.address}
        outcomes = streamconceal.repair_many("in", "out", **options)
        late = streamconceal.repair("in/a.ts", "late.ts", deadline=0.001, **options)
    assert [outcome.report.notes for outcome in outcomes] == [
        ["Workers concealed 2 pictures; 0 were concealed locally."]
    ] * 2
    assert late.notes == ["Workers concealed 0 pictures; 2 were concealed locally."]
