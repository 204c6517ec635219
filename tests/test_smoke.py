"""One run of each main command. `make test-minimum` also runs this with the oldest dependencies."""

import json

import pytest

from tests.cli.test_commands import run_cli
from tests.support.streams import decode_frames, drop_packets, encode_stream, get_packets_by_picture

CLEAN = encode_stream("h264-p", 12, (176, 144))


@pytest.fixture
def damaged_path(tmp_path):
    path = tmp_path / "in.ts"
    path.write_bytes(drop_packets(CLEAN, get_packets_by_picture(CLEAN)[5][1:2]))
    return path


@pytest.mark.parametrize("command", ["repair", "inspect", "image", "sidecar", "broker", "worker"])
def test_help_lists_options(command):
    assert b"Options:" in run_cli(command, "--help").stdout


def test_inspect_finds_the_damaged_picture(damaged_path):
    assert json.loads(run_cli("inspect", damaged_path, "--json").stdout)["damaged_pictures"] == 1
    assert run_cli("inspect", damaged_path, "--check").returncode == 3


def test_repair_writes_every_frame(damaged_path, tmp_path):
    result = run_cli("repair", damaged_path, tmp_path / "out.mp4", "--report", tmp_path / "report.html")
    assert result.returncode == 0, result.stderr
    assert len(decode_frames((tmp_path / "out.mp4").read_bytes())) == 12
