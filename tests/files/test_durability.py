"""The durability, permissions and provenance of outputs."""

import hashlib
import os
import stat
import subprocess
from pathlib import Path

import pytest

import streamconceal
from streamconceal.files.task_messages import WORKER_ENTRY_POINT, ProbeFileTask
from streamconceal.runtime.child_process import ChildProcess
from streamconceal.runtime.progress import ignore_progress
from streamconceal.runtime.supervisor import WorkerSupervisor
from streamconceal.runtime.tasks import ignore_warning
from tests.cli.test_commands import COMMAND
from tests.files.test_batch import (
    make_damaged_stream,
    make_post_scan_callback,
    read_outputs,
    run_batch,
    write_files,
)
from tests.support.streams import encode_stream


@pytest.fixture(autouse=True)
def input_data(tmp_path, monkeypatch):
    """The content of in.ts in the working directory. The umask is 022."""
    monkeypatch.chdir(tmp_path)
    previous_umask = os.umask(0o022)
    data = encode_stream("h264-p", 12, (64, 96))
    write_files({"in.ts": data})
    yield data
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_output_is_synced_before_the_rename_and_its_directory_after(monkeypatch):
    calls = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: calls.append((os.fstat(descriptor).st_ino, Path("out.ts").exists()))
    )
    streamconceal.repair("in.ts", "out.ts")
    assert calls == [(Path("out.ts").stat().st_ino, False), (Path().stat().st_ino, True)]


@pytest.mark.parametrize(
    ("input_mode", "previous_mode", "expected_mode"),
    [
        (0o644, None, 0o644),
        (0o444, None, 0o644),
        (0o640, None, 0o640),
        (0o600, None, 0o600),
        (0o644, 0o600, 0o600),
        (0o644, 0o664, 0o664),
        (0o600, 0o644, 0o600),
    ],
)
def test_output_keeps_the_previous_mode_and_is_as_private_as_the_input(
    input_mode, previous_mode, expected_mode
):
    Path("in.ts").chmod(input_mode)
    targets = [Path("out.ts"), Path("report.json")]
    for target in targets if previous_mode else ():
        target.touch()
        target.chmod(previous_mode)
    streamconceal.repair("in.ts", "out.ts", report="report.json", overwrite=True)
    assert list(map(get_mode, targets)) == [expected_mode] * 2


def test_batch_copies_other_files_and_keeps_modes_and_modification_times(input_data):
    files = {
        "a.ts": input_data,
        "a.m3u8": b"#EXTM3U\na.ts\n",
        "private/a.srt": b"1\n00:00:00,000 --> 00:00:01,000\nHello\n",
        "private/b.zip": input_data,
    }
    write_files({f"in/{name}": data for name, data in files.items()} | {"in/a.ts.json": b"an old report"})
    for index, name in enumerate(files):
        os.utime(f"in/{name}", (index, 1_000_000 + index))
    modes = {".": 0o750, "a.ts": 0o600, "a.m3u8": 0o644, "private": 0o700}
    for name, mode in modes.items():
        Path("in", name).chmod(mode)
    assert run_batch("in", "out", reports="json") == {
        "a.ts": "undamaged",
        "a.ts.json": "skipped",
        **dict.fromkeys(["a.m3u8", "a.srt", "b.zip"], "copied"),
    }
    assert files.items() <= read_outputs("out").items()
    assert {name: get_mode(f"out/{name}") for name in modes} == modes
    assert [Path("out", name).stat().st_mtime for name in files] == list(range(1_000_000, 1_000_004))
    assert set(run_batch("in", "out", reports="json").values()) == {"done before", "skipped"}


def test_worker_can_be_closed_again_after_an_interrupted_close(monkeypatch):
    supervisor, close_process, exit_statuses = WorkerSupervisor(WORKER_ENTRY_POINT), ChildProcess.close, []
    supervisor.run_task(ProbeFileTask(Path("in.ts")), ignore_progress, ignore_warning)

    def close_with_interruption(process):
        exit_statuses.append(close_process(process))
        if len(exit_statuses) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(ChildProcess, "close", close_with_interruption)
    with pytest.raises(KeyboardInterrupt):
        supervisor.close()
    supervisor.close()
    assert len(exit_statuses) == 2


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_repair_succeeds_if_stderr_cannot_be_written(input_data, redirection):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, "repair", "in.ts", "out.ts"]
    assert subprocess.run(command, timeout=120).returncode == 0
    assert Path("out.ts").read_bytes() == input_data


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('{"version": 1, "byte_ranges": [{"offset": 1, "length": 1}], "byte_ranges": []}', "byte_ranges"),
        ('{"version": 1, "byte_ranges": [{"offset": 1, "length": 1, "offset": 9}]}', "offset"),
    ],
)
def test_loss_map_with_a_repeated_key_is_rejected(text, key):
    Path("map.json").write_text(text)
    with pytest.raises(streamconceal.InputError, match=f"'{key}' is repeated"):
        streamconceal.inspect("in.ts", loss_map="map.json")


@pytest.mark.parametrize("target", ["out.ts", "out.y4m"])
def test_input_hash_covers_the_bytes_that_were_read_from_a_growing_file(target):
    data = make_damaged_stream("h264-p")
    write_files({"in.ts": data})

    def append_data():
        with Path("in.ts").open("ab") as file:
            file.write(data)

    progress = make_post_scan_callback(append_data)
    report = streamconceal.repair("in.ts", target, mode="live", report="report.json", progress=progress)
    assert Path("in.ts").stat().st_size == 2 * len(data)
    assert (report.input_sha256, report.pictures) == (hashlib.sha256(data).hexdigest(), 96)


@pytest.mark.parametrize("target", ["out.ts", "out.y4m"])
def test_overwriting_one_input_byte_is_an_error(target):
    data = make_damaged_stream("h264-p")
    write_files({"in.ts": data})

    def overwrite_byte():
        with Path("in.ts").open("r+b") as file:
            file.seek(4999)
            file.write(bytes([data[4999] ^ 1]))

    with pytest.raises(streamconceal.InputError, match="changed while"):
        streamconceal.repair("in.ts", target, mode="live", progress=make_post_scan_callback(overwrite_byte))
    assert list(read_outputs(".")) == ["in.ts"]
