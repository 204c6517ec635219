"""The Python API for video. `source` is a path, or "-" for standard input."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from streamconceal.decode.frame import Frame
from streamconceal.errors import InputError
from streamconceal.files.batch.discovery import BatchOutputOptions, ContainerFormat, ReportFormat
from streamconceal.files.batch.outcomes import Outcome
from streamconceal.files.batch.runner import repair_batch
from streamconceal.files.coordinator import inspect_file, repair_file
from streamconceal.files.input_set import ExtraInputs, PathLike, list_paths
from streamconceal.files.single_pass import iter_repaired_frames
from streamconceal.options import parse_choice
from streamconceal.report.model import Report
from streamconceal.runtime.atomic_write import create_atomic_output
from streamconceal.runtime.progress import ProgressCallback, ignore_progress
from streamconceal.runtime.resources import Resources
from streamconceal.settings import Settings
from streamconceal.transport.loss_simulator import generate_loss_pattern, iter_datagrams
from streamconceal.transport.sequential_reader import open_sequential_reader


def repair(
    source: PathLike | Iterable[PathLike],
    target: PathLike,
    *,
    also: PathLike | Iterable[PathLike] | None = None,
    join: bool = False,
    mode: str = "standard",
    method: str = "auto",
    policy: str = "conceal",
    denoise: bool = False,
    device: str = "auto",
    deadline: float | None = None,
    programme: int | None = None,
    loss_map: PathLike | None = None,
    quick: bool = False,
    thorough: bool = False,
    reencode: bool = False,
    codec: str | None = None,
    quality: int | None = None,
    lossless: bool = False,
    report: PathLike | None = None,
    broker: str | None = None,
    keys: PathLike | None = None,
    overwrite: bool = False,
    workers: int | None = 0,
    ray: str | None = None,
    gpus: float = 0.0,
    progress: ProgressCallback = ignore_progress,
) -> Report:
    """Repair `source` and write the result to `target` atomically.

    If `join` is true, `source` lists the parts of one recording in order. `also` names other recordings of
    the same broadcast, from which missing packets are taken.

    Raises InputError if `source` or an option is invalid, and OutputError if `target` cannot be written. A
    stream that the format of `target` does not support is logged as a warning before the repair starts.
    `workers=0` runs in the calling process, and None derives the worker count from the cores and memory.
    """
    settings = Settings.from_arguments(locals())
    sources = list_paths(source)
    if len(sources) > 1 and not join:
        raise InputError(f"source must be one path unless join is true, got {len(sources)} paths")
    extra_inputs = ExtraInputs.from_arguments(sources, list_paths(also), join=join)
    return repair_file(
        sources[0],
        extra_inputs,
        Path(target),
        None if report is None else Path(report),
        settings,
        Resources(workers, ray, gpus),
        progress,
        logging.getLogger("streamconceal").warning,
        overwrite=overwrite,
    )


def repair_many(
    sources: PathLike | Iterable[PathLike],
    folder: PathLike,
    *,
    also: PathLike | Iterable[PathLike] | None = None,
    join: bool = False,
    format: str | None = None,
    reports: str | None = None,
    mode: str = "standard",
    method: str = "auto",
    policy: str = "conceal",
    denoise: bool = False,
    device: str = "auto",
    deadline: float | None = None,
    programme: int | None = None,
    quick: bool = False,
    thorough: bool = False,
    reencode: bool = False,
    codec: str | None = None,
    quality: int | None = None,
    lossless: bool = False,
    broker: str | None = None,
    keys: PathLike | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    gpus: float = 0.0,
    progress: ProgressCallback = ignore_progress,
) -> list[Outcome]:
    """Repair the files and directories in `sources` into `folder`, skipping outputs that are up to date.

    Returns one Outcome per file, sorted by source path. A failed file raises no exception, so check each
    `status`. With `also` or `join`, there is one output, as in `repair`.
    """
    settings = Settings.from_arguments(locals())
    paths = list_paths(sources)
    extra_inputs = ExtraInputs.from_arguments(paths, list_paths(also), join=join)
    output_options = BatchOutputOptions(
        Path(folder),
        parse_choice(ContainerFormat, format, "format") if format else None,
        parse_choice(ReportFormat, reports, "reports") if reports else None,
        overwrite,
    )
    outcomes = repair_batch(
        list(map(Path, paths)),
        extra_inputs,
        output_options,
        settings,
        Resources(workers, ray, gpus),
        progress,
    )
    return sorted(outcomes, key=lambda outcome: outcome.source)


def frames(
    source: PathLike,
    *,
    mode: str = "live",
    method: str = "auto",
    policy: str = "conceal",
    denoise: bool = False,
    device: str = "auto",
    programme: int | None = None,
    loss_map: PathLike | None = None,
    quick: bool = False,
) -> Iterator[Frame]:
    """Yield the repaired frames in display order, each with its loss map.

    `quick` omits the integrity check that finds corruption without a transport loss. A pipe is never checked.
    """
    settings = Settings.from_arguments(locals())
    return iter_repaired_frames(os.fspath(source), settings)


def inspect(
    source: PathLike,
    *,
    programme: int | None = None,
    loss_map: PathLike | None = None,
    quick: bool = False,
    thorough: bool = False,
    isolated: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Report:
    """Report the damage in `source` without repairing it. If `isolated`, decode in a child process."""
    settings = Settings.from_arguments(locals())
    return inspect_file(os.fspath(source), settings, progress, isolated=isolated)


def damage(
    source: PathLike,
    target: PathLike,
    *,
    seed: int = 0,
    rate: float = 0.01,
    burst: float = 2.0,
    overwrite: bool = False,
) -> tuple[int, int]:
    """Copy `source` to `target`, dropping the fraction `rate` of its datagrams in bursts of mean length
    `burst`.

    Returns the number of dropped datagrams and the total number.
    """
    if not 0 <= rate < 1:
        raise InputError(f"rate must be at least 0 and less than 1, got {rate}")
    if not burst >= 1:
        raise InputError(f"burst must be at least 1 datagram, got {burst}")
    lost_count = total_count = 0
    with (
        create_atomic_output(Path(target), [Path(source)], overwrite=overwrite) as temp_path,
        open_sequential_reader(source) as reader,
        temp_path.open("wb") as file,
    ):
        for datagram, is_lost in zip(
            iter_datagrams(reader), generate_loss_pattern(seed, rate, burst), strict=False
        ):
            lost_count, total_count = lost_count + is_lost, total_count + 1
            if not is_lost:
                file.write(datagram)
    return lost_count, total_count
