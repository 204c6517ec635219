"""Repair damaged streams and check each outcome: python -m fuzz.campaign 0:5000

A job must write a complete, readable output, or reject the input with a one-line error and leave no file.
The output must retain all intact data; see `oracle`.
"""

import argparse
import faulthandler
import json
import logging
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import cv2

import streamconceal
from fuzz.cases import FRAME_COUNT, MUXERS, CampaignCase, encode_clean_stream, make_case
from fuzz.oracle import Comparison, DecodedFile, compare_files, decode_file
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.inputs import open_input

_CPU_TIMEOUT_SECONDS = 60
"""The CPU time limit per job. A typical job takes less than a second."""
_WALL_TIMEOUT_SECONDS = 600
_MAX_OUTPUT_BYTES = 1 << 30
_DETECTED, _UNDETECTED = "that FFmpeg detects", "that FFmpeg does not detect"


@cache
def _decode_clean_stream(profile: str, container: str, demuxer: str) -> DecodedFile:
    decoded = decode_file(
        encode_clean_stream(profile, container), demuxer if container == "raw" else "mpegts"
    )
    return DecodedFile(decoded.frames) if container == "video.pcapng" else decoded


def _decode_input(case: CampaignCase, path: Path) -> DecodedFile:
    if "pcap" not in case.container:
        return decode_file(case.data, case.demuxer)
    # FFmpeg cannot read a capture, so it gets the extracted transport stream.
    with open_input(str(path), None, DeclaredLosses(), ignore_warning) as source:
        return decode_file(b"".join(source.recording.iter_chunks()), case.demuxer)


def _classify_damage(comparison: Comparison) -> list[str]:
    labels = ["unreported changes"] * comparison.has_unreported_changes
    if comparison.is_detected_by_ffmpeg:
        return [*labels, f"{_DETECTED}, {'missed' if comparison.has_unreported_errors else 'reported'}"]
    if comparison.has_changes:
        return [*labels, f"{_UNDETECTED}, {'missed' if comparison.has_unreported_changes else 'reported'}"]
    return labels


def _run_case(case: CampaignCase, directory: Path) -> list[str]:
    """Return the outcome, followed by the labels that classify the damage."""
    input_path, output_path = directory / "in", directory / f"out.{case.output_format}"
    input_path.write_bytes(case.data)
    try:
        report = streamconceal.repair(input_path, output_path, mode=case.mode)
    except streamconceal.InputError as error:
        assert str(error).isprintable(), "the error is not one line"
        assert list(directory.iterdir()) == [input_path], "a rejected job left a file"
        assert not case.must_succeed, f"rejected although the first half is intact: {error}"
        return ["refused"]
    assert sorted(directory.iterdir()) == [input_path, output_path], "the job left another file"
    assert input_path.read_bytes() == case.data, "the input was changed"
    output_data, muxer = output_path.read_bytes(), MUXERS[case.output_format]
    clean = _decode_clean_stream(case.profile, case.container, case.demuxer)
    output = decode_file(output_data, muxer, **({"ignore_editlist": "1"} if muxer == "mp4" else {}))
    if case.is_undamaged:
        assert not (report.is_damaged or report.cut_short), "an undamaged input was reported as damaged"
        assert output.frames == clean.frames, "the frames of an undamaged input were changed"
    damaged = _decode_input(case, input_path)
    if case.output_format == "y4m":
        clean, damaged = DecodedFile(clean.frames), replace(damaged, audio_errors=[])
    labels = _classify_damage(compare_files(clean, damaged, output, report))
    if "unreported changes" in labels and "flip" not in case.impairments:
        labels.append("unreported changes without bit errors")
    if output_data == case.data:
        return ["copied", *labels]
    return ["repaired, with extra frames" if report.pictures > FRAME_COUNT else "repaired", *labels]


def _run_worker(pipe: Connection, seeds: Sequence[int], mode: str | None) -> None:
    """Send the outcome of each seed to `pipe`. A crash or a hang terminates only this process."""
    # Thread pools only add overhead at this picture size.
    os.environ["OMP_NUM_THREADS"] = "1"
    cv2.setNumThreads(1)
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_OUTPUT_BYTES, _MAX_OUTPUT_BYTES))
    logging.getLogger("streamconceal").setLevel(logging.ERROR)
    for seed in seeds:
        case = make_case(seed)
        case.mode = mode or case.mode
        signal.setitimer(signal.ITIMER_PROF, _CPU_TIMEOUT_SECONDS)
        with tempfile.TemporaryDirectory() as directory:
            try:
                pipe.send((_run_case(case, Path(directory)), str(case), None))
            except (AssertionError, streamconceal.StreamconcealError) as error:
                pipe.send((["fault"], str(case), repr(error)))
            except Exception:
                pipe.send((["fault"], str(case), traceback.format_exc()))


def _run_seeds(seeds: Sequence[int], mode: str | None, *, verbose: bool) -> Counter[str]:
    context, outcomes, completed_count = get_context("spawn"), Counter[str](), 0
    while remaining_seeds := seeds[completed_count:]:
        parent_connection, child_connection = context.Pipe(duplex=False)
        worker = context.Process(target=_run_worker, args=(child_connection, remaining_seeds, mode))
        worker.start()
        child_connection.close()
        try:
            for seed in remaining_seeds:
                completed_count += 1
                if not parent_connection.poll(_WALL_TIMEOUT_SECONDS):
                    raise EOFError
                labels, case, fault = parent_connection.recv()
                outcomes.update(labels)
                if fault or verbose or f"{_DETECTED}, missed" in labels:
                    print(f"seed {seed} ({case}): {fault or '; '.join(labels)}", flush=True)
        except EOFError:
            outcomes["fault"] += 1
            worker.join(1)
            print(f"seed {seed} ({make_case(seed)}): crash or hang, exit code {worker.exitcode}", flush=True)
        finally:
            worker.kill()
            worker.join()
    return outcomes


def run_campaign(
    seeds: Sequence[int], *, mode: str | None = None, job_count: int = 1, verbose: bool = False
) -> Counter[str]:
    """Return the number of seeds with each outcome and each label. `mode` overrides the seeds' modes."""
    size = -(-len(seeds) // job_count)
    batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    with ThreadPoolExecutor(job_count) as executor:
        return sum(executor.map(partial(_run_seeds, mode=mode, verbose=verbose), batches), Counter[str]())


def _print_reported_fraction(outcomes: Counter[str], label: str) -> None:
    reported_count = outcomes[f"{label}, reported"]
    if total_count := reported_count + outcomes[f"{label}, missed"]:
        print(
            f"Damage {label}: {reported_count} of {total_count} reported ({reported_count / total_count:.1%})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", help="one seed, or the half-open range FIRST:STOP")
    parser.add_argument("--jobs", type=int, default=1, help="number of worker processes")
    parser.add_argument("--mode", choices=["live", "standard"], help="use this mode for every seed")
    parser.add_argument("--verbose", action="store_true", help="print every outcome")
    parser.add_argument("--save", type=Path, help="write the first seed's stream to this file and exit")
    arguments = parser.parse_args()
    first, _, stop = arguments.seeds.partition(":")
    if arguments.save:
        arguments.save.write_bytes(make_case(int(first)).data)
        return
    start = time.monotonic()
    outcomes = run_campaign(
        range(int(first), int(stop or int(first) + 1)),
        mode=arguments.mode,
        job_count=arguments.jobs,
        verbose=arguments.verbose,
    )
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(
        json.dumps(
            {**outcomes, "seconds": round(time.monotonic() - start), "cpu_seconds": round(cpu_seconds)}
        )
    )
    for label in (_DETECTED, _UNDETECTED):
        _print_reported_fraction(outcomes, label)
    sys.exit("fault" in outcomes)


if __name__ == "__main__":
    main()
