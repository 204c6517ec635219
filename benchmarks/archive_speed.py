"""Measures batch repair. The exit status is 1 if a target is missed.

  folder     speedup of two workers on two cores over one worker on one core, and output equality
  recording  total memory of all processes for 10 minutes of 1080p with one loss burst per minute
  costs      CPU time per loss-free hour and per damaged span, for capacity planning

Only `folder` measures wall-clock time, so only that part needs an idle machine.
"""

import argparse
import filecmp
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing.inputs import InputCache, VideoSpec
from timing.resource_monitor import ResourceUsage, run_command

ROOT = Path(__file__).parents[1]
CORES = sorted(os.sched_getaffinity(0))
MIN_SPEEDUP, MAX_MEGABYTES = 1.7, 2000
# The sizes differ deliberately: the longest file has a third of the damage, so its spans must be distributed.
BATCH_VIDEOS = [
    VideoSpec("h264", "1080p", 60, 1, 10),
    VideoSpec("h264", "1080p", 20, 1, 3),
    VideoSpec("h264", "1080p", 20, 1, 0),
    VideoSpec("hevc", "1080p", 12, 1, 2),
    VideoSpec("mpeg2", "1080p", 20, 1, 8),
    VideoSpec("h264", "cif", 40, 1, 10),
]
ResultLines = Iterator[tuple[str, bool]]


def run_repair(
    source: Path, target: Path, *options: object, cores: int = 2
) -> tuple[ResourceUsage, list[dict]]:
    """Repair `source` into the directory `target` on `cores` cores. Return the usage and the reports."""
    shutil.rmtree(target, ignore_errors=True)
    os.sched_setaffinity(0, CORES[-cores:])
    command = [sys.executable, "-m", "streamconceal", "repair", source, f"{target}/", "--json", *options]
    usage, printed = run_command(command)
    return usage, [json.loads(line)["report"] for line in printed.splitlines()]


def measure_batch(inputs: InputCache, temp_directory: Path, mode: str) -> ResultLines:
    if len(CORES) < 2:
        raise SystemExit("comparing workers needs two cores")
    (temp_directory / "in").mkdir()
    names = [f"{number}.ts" for number in range(len(BATCH_VIDEOS))]
    for name, video in zip(names, BATCH_VIDEOS, strict=True):
        (temp_directory / "in" / name).symlink_to(inputs.get_video(video).resolve())
    one_worker, two_workers = (
        run_repair(
            temp_directory / "in",
            temp_directory / str(worker_count),
            "--mode",
            mode,
            "--workers",
            worker_count,
            cores=worker_count,
        )[0]
        for worker_count in (1, 2)
    )
    for name, usage in (("one worker on one core", one_worker), ("two workers", two_workers)):
        yield f"{name}: {usage.seconds:.1f} s, {usage.cpu:.1f} s of CPU, {usage.megabytes:.0f} MB", True
    yield (
        f"{one_worker.seconds / two_workers.seconds:.2f} times as fast",
        one_worker.seconds >= MIN_SPEEDUP * two_workers.seconds,
    )
    identical_names = filecmp.cmpfiles(temp_directory / "1", temp_directory / "2", names, shallow=False)[0]
    yield f"{len(identical_names)} of {len(names)} outputs are byte-identical", identical_names == names


def measure_recording(inputs: InputCache, temp_directory: Path, mode: str) -> ResultLines:
    source = inputs.get_video(VideoSpec("h264", "1080p", 600, 1, 10))
    usage = run_repair(source, temp_directory / "out", "--mode", mode, "--workers", 2)[0]
    yield f"ten minutes on two workers: {usage.megabytes:.0f} MB in total", usage.megabytes < MAX_MEGABYTES


def measure_costs(inputs: InputCache, temp_directory: Path, mode: str) -> ResultLines:
    """Measure each CPU cost as the difference between two runs, which excludes startup."""

    def measure_cpu(source: Path, *options: str) -> tuple[float, int]:
        usage, [report] = run_repair(source, temp_directory / "out", "--mode", mode, *options, cores=1)
        return usage.cpu, len(report["spans"])

    short, clean = (inputs.get_video(VideoSpec("h264", "1080p", seconds, 1, 0)) for seconds in (4, 600))
    startup_cpu, copy_cpu = measure_cpu(short)[0], measure_cpu(clean)[0]
    yield f"the recording has {clean.stat().st_size * 8 / 600e6:.1f} Mbit/s", True
    yield f"an hour without loss: {(copy_cpu - startup_cpu) * 3600 / 596:.0f} s of CPU", True
    damaged_cpu, span_count = measure_cpu(inputs.get_video(VideoSpec("h264", "1080p", 600, 1, 10)))
    single_burst_cpu, single_burst_span_count = measure_cpu(
        inputs.get_video(VideoSpec("h264", "1080p", 600, 1, 1))
    )
    cpu_per_span = (damaged_cpu - single_burst_cpu) / (span_count - single_burst_span_count)
    yield f"a span in {mode}: {cpu_per_span:.1f} s of CPU, over {span_count - single_burst_span_count}", True
    non_span_cpu = single_burst_cpu - cpu_per_span * single_burst_span_count - startup_cpu
    yield f"an hour with loss, excluding its spans: {non_span_cpu * 6:.0f} s of CPU", True
    minute_cpu = measure_cpu(inputs.get_video(VideoSpec("h264", "1080p", 60, 1, 0)), "--thorough")[0]
    decode_cpu_per_hour = (minute_cpu - measure_cpu(short, "--thorough")[0]) * 3600 / 56
    yield f"an hour with --thorough: {decode_cpu_per_hour:.0f} s of CPU", True


def main() -> int:
    parts = {"folder": measure_batch, "recording": measure_recording, "costs": measure_costs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument(
        "--clip", type=Path, default=ROOT / "samples/bunny-damaged.ts", help="source video, 50 frames or more"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build/speed", help="directory for cached inputs")
    parser.add_argument("--mode", default="standard")
    arguments, has_missed = parser.parse_args(), False
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"part must be one of {', '.join(parts)}, got {unknown.pop()!r}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    inputs = InputCache(arguments.clip, arguments.out.absolute() / "inputs")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.out.absolute()) as temp_directory:
            for line, is_met in parts[name](inputs, Path(temp_directory), arguments.mode):
                print(line + ("" if is_met else ": MISSED"), flush=True)
                has_missed |= not is_met
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
