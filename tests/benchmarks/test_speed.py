"""Tests the measurements and target checks of the speed benchmark, independently of machine speed."""

import json
import shutil
import subprocess
import sys
from fnmatch import filter as matching
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

import speed  # noqa: E402
from timing import resource_monitor, targets  # noqa: E402
from timing.resource_monitor import ResourceUsage  # noqa: E402


def list_missed_cells(results):
    return [result.cell for result in targets.check_targets(results) if not result.is_met]


def test_interface_target_excludes_startup_time():
    cells = {
        "python": ResourceUsage(10, 10, 100),
        "cli": ResourceUsage(11.9, 12, 100, start_up=5),
        "sidecar": ResourceUsage(12.1, 12, 100),
    }
    assert list_missed_cells({"y4m/hevc/cif/4s": cells}) == ["y4m/hevc/cif/4s/sidecar"]


@pytest.mark.parametrize(("seconds", "megabytes", "misses"), [(12, 120, 0), (13, 120, 1), (13, 130, 2)])
def test_scaling_target_compares_tenfold_duration(seconds, megabytes, misses):
    results = {
        "job/4s": {"python": ResourceUsage(1, 1, 100)},
        "job/40s": {"python": ResourceUsage(seconds, 1, megabytes)},
    }
    assert list_missed_cells(results) == ["job/40s/python"] * misses


@pytest.mark.parametrize(("mode", "speedup"), [("quick", 12), ("standard", 4)])
def test_recording_target_includes_startup_time(mode, speedup):
    row, usage = f"ts-{mode}/h264/1080p/600s", ResourceUsage(9, 9, 500, start_up=1)
    for margin, misses in ((1, []), (-1, [f"{row}/cli"])):
        assert (
            list_missed_cells({row: {"peer": ResourceUsage(10 * speedup + margin, 1, 1), "cli": usage}})
            == misses
        )


def test_all_target_and_group_patterns_match_a_cell():
    cells = [f"{row.name}/{name}" for row, name in speed.select_cells(["default", "recording", "gpu"])]
    patterns = [target.cell_pattern for target in targets.TARGETS]
    patterns += [pattern for group in speed.GROUPS.values() for pattern in group]
    assert [name for name in patterns if not matching(cells, name)] == []


def test_memory_measurement_includes_child_processes():
    child = "import time; data = b'x' * 200_000_000; time.sleep(1)"
    parent = "import subprocess, sys; data = b'x' * 100_000_000; subprocess.run(sys.argv[1:])"
    assert (
        300
        < resource_monitor.run_command([sys.executable, "-c", parent, sys.executable, "-c", child])[
            0
        ].megabytes
        < 400
    )


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not on the PATH")
def test_run_is_saved_resumed_and_plotted(tmp_path):
    def run_benchmark(*arguments):
        command = [sys.executable, BENCHMARKS / "speed.py", "--out", tmp_path, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert "FAILED" not in result.stdout and "The tables" in result.stdout, result.stdout + result.stderr
        assert (tmp_path / "speed.md").read_text() in result.stdout
        return [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]

    row = "ts-live/mpeg2/cif/4s"
    first, both = run_benchmark(f"{row}/python"), run_benchmark(f"{row}/python", f"{row}/cli", "--resume")
    assert both[:2] == first and [record["interface"] for record in both] == ["peer", "python", "cli"]
    assert both[1]["cost"]["size"] == both[2]["cost"]["size"] > 0.9
    assert all(row in (tmp_path / name).read_text() for name in ("speed.md", "speed.svg"))
