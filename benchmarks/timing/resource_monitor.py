"""Runs a command, and measures the resource usage of its process tree."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_SAMPLING_SECONDS = 0.05


class ResourceUsage(NamedTuple):
    seconds: float
    """Wall-clock time. This field and `cpu` exclude startup."""
    cpu: float
    megabytes: float
    """The peak total resident set size of all processes."""
    start_up: float = 0.0
    size: float = 0.0
    """The output size divided by the input size."""

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.start_up


class CommandError(Exception):
    pass


def get_cpu_seconds(pids: Sequence[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def get_resident_megabytes(pids: Sequence[int]) -> float:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    total += process.memory_info().rss
    return total / 1e6


@contextmanager
def record_memory(pids: Sequence[int], interval: float = _SAMPLING_SECONDS) -> Iterator[list[float]]:
    samples, stop = [0.0], threading.Event()

    def record_samples() -> None:
        while not stop.wait(interval):
            samples.append(get_resident_megabytes(pids))

    threading.Thread(target=record_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()


def run_command(
    command: Sequence[object], *, stdin: Path = Path(os.devnull), service_pids: Sequence[int] = ()
) -> tuple[ResourceUsage, str]:
    """Run `command`, and return its usage (including startup) and its stdout.

    The memory of the processes in `service_pids` is included.
    """
    arguments = list(map(str, command))
    with (
        stdin.open("rb") as input_file,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as log,
    ):
        start = time.perf_counter()
        process = subprocess.Popen(
            arguments, stdin=input_file, stdout=out, stderr=log, cwd=Path(__file__).parents[1]
        )
        try:
            with record_memory([process.pid, *service_pids]) as samples:
                _, process.returncode, usage = os.wait4(process.pid, 0)
                seconds = time.perf_counter() - start
        finally:
            process.terminate()
        out.seek(0)
        log.seek(0)
        if process.returncode:
            raise CommandError(f"{' '.join(arguments)}: {log.read()[-500:].strip()}")
        return ResourceUsage(seconds, usage.ru_utime + usage.ru_stime, max(samples)), out.read()
