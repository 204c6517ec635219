"""Measures time and peak memory per feature and interface, against a peer program, and checks the targets.

A selection is a group or a pattern of cells, such as 'y4m/hevc/*' or '*/cif/*/cli'. The groups:

  default    every feature, interface, codec and size, but not every combination
  recording  the long 1080p recordings that define the file repair targets
  gpu        the CUDA path and the CPU path; requires a GPU
  all        every combination, which takes hours

The output files in OUT are results.jsonl (one line appended per cell), speed.md and speed.svg.
The exit status is 1 if a cell fails or a target is missed. The peers need the ffmpeg command.
"""

import argparse
import compileall
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

from timing import report
from timing.bench import BenchmarkContext
from timing.inputs import InputCache
from timing.resource_monitor import CommandError, ResourceUsage
from timing.rows import SHORT_SECONDS, BenchmarkRow, iter_rows
from timing.targets import BenchmarkResults, check_targets

ROOT = Path(__file__).parents[1]
_CORE_JOBS = ("y4m", "ts-live", "inspect")
GROUPS = {
    "default": [
        "start-up/*",
        *(
            f"{job}/*/{size}/{cycle_seconds}s/python"
            for job in _CORE_JOBS
            for size, cycle_seconds in SHORT_SECONDS.items()
        ),
        *(f"{job}/*/cif/40s/python" for job in _CORE_JOBS),
        *(f"{job}/h264/1080p/{length}s/*" for job in (*_CORE_JOBS, "frames") for length in (4, 40)),
        "y4m/h264/cif/40s/cli",
        "ts-standard/h264/1080p/4s/*",
        "air/h264/1080p/4s/*",
        "denoise/h264/cif/2s/*",
        "denoise/h264/cif/20s/*",
        "image*/python",
        "image*/2160p/*",
        "picture/1080p/*/python",
        "round-trip/*",
    ],
    "recording": ["*/600s/cli", *(f"y4m/h264/1080p/{length}s/cli" for length in (8, 12, 120))],
    "gpu": ["picture/*/cuda", "picture/*/python"],
    "all": ["*"],
}


def select_cells(selection: list[str]) -> list[tuple[BenchmarkRow, str]]:
    """Return the cells that match `selection`, with the peer cell first in each row."""
    patterns, cells = [pattern for name in selection for pattern in GROUPS.get(name, [name, f"{name}/*"])], []
    for row in iter_rows():
        matched = [name for name in row.cells if any(fnmatchcase(f"{row.name}/{name}", p) for p in patterns)]
        cells += [(row, name) for name in dict.fromkeys(["peer", *matched]) if matched]
    return cells


def get_gpu_name() -> str:
    """Query torch in a subprocess, so that this process does not load it."""
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def describe_machine(gpu: str) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["an unnamed CPU"]
    ffmpeg = subprocess.check_output(["ffmpeg", "-version"], text=True).split()[2]
    hardware = f"{len(os.sched_getaffinity(0))} cores of {cpu[0]}, {gpu or 'no GPU'}"
    return f"{hardware}; PyAV {version('av')}, torch {version('torch')}, ffmpeg {ffmpeg}."


def load_results(path: Path) -> BenchmarkResults:
    """Load the results at `path` in row order, regardless of the measurement order."""
    results: BenchmarkResults = {row.name: {} for row in iter_rows()}
    for line in map(json.loads, path.read_text().splitlines()):
        results[line["row"]][line["interface"]] = ResourceUsage(**line["cost"])
    return {row: cells for row, cells in results.items() if cells}


def measure_cells(cells: list[tuple[BenchmarkRow, str]], inputs: InputCache, results_path: Path) -> bool:
    """Append the measurements of `cells` to `results_path`, and return whether all succeeded."""
    failure_count = 0
    with tempfile.TemporaryDirectory(dir=results_path.parent) as temp_directory, ExitStack() as stack:
        context = BenchmarkContext(inputs, Path(temp_directory), stack)
        for row, interface in cells:
            try:
                usage = row.cells[interface](context)
            except CommandError as error:
                failure_count += 1
                print(f"{row.name}/{interface} FAILED: {error}", flush=True)
                continue
            with results_path.open("a") as file:
                print(
                    json.dumps({"row": row.name, "interface": interface, "cost": usage._asdict()}), file=file
                )
            seconds, cpu = map(report.format_duration, usage[:2])
            print(f"{row.name}/{interface}: {seconds}, {cpu} of CPU, {usage.megabytes:.0f} MB", flush=True)
    return not failure_count


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("selection", nargs="*", default=["default"])
    parser.add_argument(
        "--clip", type=Path, default=ROOT / "samples/bunny-damaged.ts", help="source video, 50 frames or more"
    )
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build/speed", help="directory for results and cached inputs"
    )
    parser.add_argument("--resume", action="store_true", help="measure only the cells missing from OUT")
    parser.add_argument("--list", action="store_true", help="list the selected cells and exit")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.selection if not select_cells([name])]:
        parser.error(f"no cell matches {unknown[0]!r}: see --list all")
    if not arguments.clip.is_file():
        parser.error(f"--clip is not a file: {arguments.clip}")
    if not shutil.which("ffmpeg"):
        parser.error("the peers need the ffmpeg command")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    cells, output_directory = select_cells(arguments.selection), arguments.out.resolve()
    if arguments.list:
        print(*(f"{row.name}/{interface}" for row, interface in cells), sep="\n")
        return 0
    # Precompile as pip does. An editable install may otherwise be recompiled at every start.
    compileall.compile_dir(ROOT / "streamconceal", quiet=1)
    inputs = InputCache(arguments.clip.resolve(), output_directory / "inputs")
    results_path = output_directory / "results.jsonl"
    gpu = get_gpu_name()
    if not gpu and any(interface == "cuda" for _, interface in cells):
        print("Skipping the CUDA cells: torch finds no GPU.")
        cells = [(row, interface) for row, interface in cells if interface != "cuda"]
    results_path.open("a" if arguments.resume else "w").close()
    previous_results = load_results(results_path)
    is_complete = measure_cells(
        [(row, item) for row, item in cells if item not in previous_results.get(row.name, ())],
        inputs,
        results_path,
    )
    results = load_results(results_path)
    tables_path = output_directory / "speed.md"
    report.write_tables(
        results, {row.name: row.peer for row in iter_rows()}, describe_machine(gpu), tables_path
    )
    report.write_chart(results, output_directory / "speed.svg")
    print(f"\n{tables_path.read_text()}\nThe tables and the chart are in {output_directory}.")
    return int(not is_complete or not all(item.is_met for item in check_targets(results)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stops the broker and the worker.
    sys.exit(main())
