"""Measures commands and Python calls excluding startup, and runs the shared broker and worker."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from timing.inputs import InputCache
from timing.resource_monitor import CommandError, ResourceUsage, get_cpu_seconds, run_command

STREAMCONCEAL_COMMAND = [sys.executable, "-m", "streamconceal"]
_MAX_RUNS, _SINGLE_RUN_SECONDS = 3, 5
_READY_TIMEOUT_SECONDS = 300
_RESOLUTION_SECONDS = 0.02
"""The variation of a command's startup time, and therefore the minimum reported duration."""


def measure_best_run(run_once: Callable[[], ResourceUsage]) -> ResourceUsage:
    """Return the fastest run. Short jobs are repeated, because their variance exceeds the target margins."""
    measurements = [run_once()]
    while len(measurements) < _MAX_RUNS and measurements[0].seconds < _SINGLE_RUN_SECONDS:
        measurements.append(run_once())
    return min(measurements)


class ServiceProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    log: Path

    def read_events(self, name: str) -> list[dict[str, Any]]:
        lines = (json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def wait_for_event(self, name: str) -> dict[str, Any]:
        deadline = time.monotonic() + _READY_TIMEOUT_SECONDS
        while not (lines := self.read_events(name)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise CommandError(f"the event {name} was not logged: {self.log.read_text()[-500:]}")
            time.sleep(0.1)
        return lines[0]


@contextmanager
def start_service(log: Path, *arguments: str) -> Iterator[ServiceProcess]:
    with (
        log.open("w") as file,
        subprocess.Popen([*STREAMCONCEAL_COMMAND, *arguments], stderr=file) as process,
    ):
        try:
            yield ServiceProcess(process, log)
        finally:
            process.terminate()


class BenchmarkContext:
    def __init__(self, inputs: InputCache, temp_directory: Path, stack: ExitStack) -> None:
        self.inputs, self.temp_directory, self._stack = inputs, temp_directory, stack
        self._startup_usage: dict[str, ResourceUsage] = {}
        self._service_pids: list[int] = []

    @cached_property
    def broker(self) -> str:
        """The address of a broker with one connected worker."""
        enter = self._stack.enter_context
        broker = enter(
            start_service(self.temp_directory / "broker.log", "broker", "--bind", "tcp://127.0.0.1:0")
        )
        address = broker.wait_for_event("broker_listening")["address"]
        worker = enter(start_service(self.temp_directory / "worker.log", "worker", "--broker", address))
        worker.wait_for_event("broker_connected")
        self._service_pids = [broker.process.pid, worker.process.pid]
        return address

    def measure_command(self, run_once: Callable[[bool], ResourceUsage], command_key: str) -> ResourceUsage:
        """Measure `run_once(False)`, and subtract the startup time.

        The startup time is that of `run_once(True)`, which uses a tiny input. It is cached by `command_key`.
        """
        if command_key not in self._startup_usage:
            self._startup_usage[command_key] = measure_best_run(partial(run_once, True))
        usage, startup = measure_best_run(partial(run_once, False)), self._startup_usage[command_key]
        seconds = max(usage.seconds - startup.seconds, _RESOLUTION_SECONDS)
        return usage._replace(
            seconds=seconds, cpu=max(usage.cpu - startup.cpu, 0), start_up=usage.seconds - seconds
        )

    def measure_call(
        self, name: str, arguments: Callable[[bool], dict[str, object]], repeat_count: int = 1
    ) -> ResourceUsage:
        """Return the fastest of `repeat_count` calls of a function in calls.py, after a warm-up call."""
        warm_up, timed = arguments(True), arguments(False)
        service_pids: Sequence[int] = self._service_pids if "broker" in timed else ()
        text = json.dumps([name, warm_up, timed, repeat_count], default=str)
        initial_cpu = get_cpu_seconds(service_pids)
        usage, printed = run_command([sys.executable, "-m", "timing.calls", text], service_pids=service_pids)
        service_cpu = (get_cpu_seconds(service_pids) - initial_cpu) / repeat_count
        calls = json.loads(printed)
        seconds, cpu = min(calls)
        return ResourceUsage(
            seconds, cpu + service_cpu, usage.megabytes, usage.seconds - sum(s for s, _ in calls)
        )
