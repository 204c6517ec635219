"""Fuzz one parser with atheris: python -m fuzz.parsers ts --seconds 600"""

import argparse
import importlib
import json
import logging
import os
import random
import resource
import sys
import time
import zlib
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType
from typing import Any

import atheris

from fuzz.targets import TARGET_NAMES

# These limits apply to one input of a few kilobytes. libFuzzer's timeout is wall-clock time, so it is higher.
_MAX_CPU_SECONDS, _MAX_GROWTH_MIB = 5, 256
# atheris never frees comparison results, which are arrays with numpy, so each round is a new process.
_MAX_ROUND_MIB, _ROUND_FINISHED_STATUS = 1024, 9


def _get_peak_rss_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def _get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _run_round(target: ModuleType, command: list[str], seconds: float, executions: Any) -> None:
    def check(data: bytes) -> None:
        start, peak = time.process_time(), _get_peak_rss_mib()
        if peak > _MAX_ROUND_MIB or start > seconds:
            os._exit(_ROUND_FINISHED_STATUS)
        executions.value += 1
        try:
            target.check(data)
            assert time.process_time() - start < _MAX_CPU_SECONDS, f"CPU time exceeds {_MAX_CPU_SECONDS} s"
            assert _get_peak_rss_mib() - peak < _MAX_GROWTH_MIB, f"RSS grew by {_MAX_GROWTH_MIB} MiB or more"
        except Exception:
            # libFuzzer saves the input in an exit handler, which a forked process does not run.
            (crash_path := Path(f"{command[1]}-crash-{zlib.crc32(data):08x}")).write_bytes(data)
            print(f"The input was written to {crash_path}", flush=True)
            raise

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        def mutate_bytes(part: bytes) -> bytes:
            return atheris.Mutate(part or b"\0", max(len(part), min(2 * len(part) + 4, max_size)))

        if not hasattr(target, "mutate"):
            return mutate_bytes(data)
        return target.mutate(data, random.Random(seed), mutate_bytes)[:max_size]

    atheris.Setup(command, check, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGET_NAMES)
    parser.add_argument("--seconds", type=int, default=600, help="CPU time limit, in seconds")
    parser.add_argument(
        "--directory", type=Path, default=Path("build/fuzz"), help="directory for corpora and crash inputs"
    )
    parser.add_argument("--replay", type=Path, help="check only this saved input")
    arguments = parser.parse_args()
    logging.getLogger("streamconceal").setLevel(logging.ERROR)
    with atheris.instrument_imports(include=["streamconceal", "dpkt"]):
        target = importlib.import_module(f"fuzz.targets.{arguments.target}")
    if arguments.replay:
        target.check(arguments.replay.read_bytes())
        return
    corpus = arguments.directory / arguments.target
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.generate_seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    context, start, status = get_context("fork"), time.monotonic(), _ROUND_FINISHED_STATUS
    executions = context.RawValue("q")
    while (
        status == _ROUND_FINISHED_STATUS
        and (remaining_seconds := arguments.seconds - _get_child_cpu_seconds()) > 0
    ):
        flags = {
            "max_len": target.MAX_LENGTH,
            "timeout": 600,
            "artifact_prefix": f"{corpus}-",
        }
        command = [sys.argv[0], str(corpus), *(f"-{name}={value}" for name, value in flags.items())]
        child = context.Process(target=_run_round, args=(target, command, remaining_seconds, executions))
        child.start()
        child.join()
        status = child.exitcode
    seconds = round(time.monotonic() - start)
    print(
        json.dumps(
            {
                "executions": executions.value,
                "seconds": seconds,
                "cpu_seconds": round(_get_child_cpu_seconds()),
            }
        )
    )
    sys.exit(status != _ROUND_FINISHED_STATUS)


if __name__ == "__main__":
    main()
