"""The commands for video files."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from streamconceal.cli import console
from streamconceal.cli.common_options import (
    POLICY_HELP,
    BrokerOption,
    DenoiseOption,
    DeviceOption,
    KeysOption,
    MethodOption,
    OverwriteOption,
    ProgrammeOption,
)
from streamconceal.errors import InputError
from streamconceal.files.batch.discovery import (
    BatchOutputOptions,
    ContainerFormat,
    ReportFormat,
    is_directory,
)
from streamconceal.files.input_set import ExtraInputs
from streamconceal.files.output_paths import has_video_suffix
from streamconceal.options import Codec, Method, Mode, Policy
from streamconceal.report.summary import format_count, format_summary
from streamconceal.settings import Settings

InputArgument = Annotated[
    str,
    typer.Argument(
        metavar="IN", help="MPEG-TS or PS, MP4, MOV, Matroska, FLV, pcap or a raw stream; - for stdin."
    ),
]
LossMapOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="JSON file of losses declared by an external receiver.")
]
QuickOption = Annotated[
    bool, typer.Option("--quick", help="Decode only around the losses that the transport or headers show.")
]
ThoroughOption = Annotated[
    bool, typer.Option("--thorough", help="Also decode the entire video as a repair does. This is slower.")
]
EXIT_DAMAGED = 3


def _is_batch(sources: list[str], target: str) -> bool:
    is_target_directory = target.endswith("/") or (
        is_directory(target) and not has_video_suffix(Path(target))
    )
    if len(sources) == 1 and not is_directory(sources[0]):
        return is_target_directory
    if has_video_suffix(Path(target)) and not is_target_directory:
        raise InputError(
            f"OUT must be a directory for multiple inputs, got the video file name {target};"
            " for the parts of one recording, add --join"
        )
    return True


def repair(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="IN...",
            help="MPEG-TS or PS, MP4, MOV, Matroska, FLV, pcap or raw streams, or directories; - for stdin.",
        ),
    ],
    target: Annotated[
        str,
        typer.Argument(
            metavar="OUT", help="A .ts, .mkv, .mp4, .mov or .y4m file; a directory for multiple inputs."
        ),
    ],
    also: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OTHER",
            help="Another recording of the same broadcast, which supplies lost packets. Repeatable.",
        ),
    ] = None,
    join: Annotated[
        bool, typer.Option("--join", help="Treat the inputs as consecutive parts of one recording.")
    ] = False,
    mode: Annotated[
        Mode, typer.Option(help="Trade-off between concealment speed and quality.")
    ] = Mode.STANDARD,
    method: MethodOption = Method.AUTO,
    policy: Annotated[Policy, typer.Option(help=POLICY_HELP)] = Policy.CONCEAL,
    denoise: DenoiseOption = False,
    device: DeviceOption = "auto",
    deadline: Annotated[float | None, typer.Option(help="Time limit for the entire job, in seconds.")] = None,
    programme: ProgrammeOption = None,
    loss_map: LossMapOption = None,
    quick: QuickOption = False,
    thorough: ThoroughOption = False,
    reencode: Annotated[bool, typer.Option("--reencode", help="Re-encode the entire video.")] = False,
    codec: Annotated[Codec | None, typer.Option(help="Re-encode the entire video with this codec.")] = None,
    quality: Annotated[
        int | None, typer.Option(help="Re-encode the entire video at this CRF (MPEG-2: quantizer scale).")
    ] = None,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Re-encode the entire video losslessly.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .json or .html report.")
    ] = None,
    broker: BrokerOption = None,
    keys: KeysOption = None,
    overwrite: OverwriteOption = False,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Number of worker processes. Default: one per core."),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Address of a Ray cluster on which to run the tasks.")
    ] = None,
    gpus: Annotated[
        float,
        typer.Option(metavar="FRACTION", help="Fraction of a GPU per concealment task on Ray, from 0 to 1."),
    ] = 0,
    container: Annotated[
        ContainerFormat | None,
        typer.Option("--format", help="Batch only: format of all outputs. Default: by input suffix."),
    ] = None,
    reports: Annotated[
        ReportFormat | None, typer.Option(help="Batch only: write a report per file in this format.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Batch only: print one line of JSON per file.")
    ] = False,
) -> None:
    """Repair damaged streams. By default, only the damaged spans are re-encoded."""
    from streamconceal.files.batch.runner import repair_batch
    from streamconceal.files.coordinator import repair_file
    from streamconceal.runtime.resources import Resources

    settings = Settings.from_arguments(locals())
    resources, printed_warnings = Resources(workers, ray, gpus), set()
    extra_inputs = ExtraInputs.from_arguments(sources, also or (), join=join)
    if _is_batch(sources[:1] if join else sources, target):
        if report:
            raise InputError("--report applies to one file; for a directory, use --reports json or html")
        output_options = BatchOutputOptions(Path(target), container, reports, overwrite)
        with console.open_progress_bar() as progress:
            outcomes = repair_batch(
                list(map(Path, sources)), extra_inputs, output_options, settings, resources, progress
            )
            console.print_batch_outcomes(outcomes, as_json=as_json)
        return
    if container or reports or as_json:
        raise InputError("--format, --reports and --json require OUT to be a directory; append / to OUT")

    def print_warning(text: str) -> None:
        printed_warnings.add(text)
        print(text, file=sys.stderr)

    with console.open_progress_bar() as progress:
        result = repair_file(
            sources[0],
            extra_inputs,
            Path(target),
            report,
            settings,
            resources,
            progress,
            print_warning,
            overwrite=overwrite,
        )
    print(
        *(line for line in format_summary(result) if line not in printed_warnings), sep="\n", file=sys.stderr
    )


def inspect(
    source: InputArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help=f"Exit with status {EXIT_DAMAGED} if the stream is damaged.")
    ] = False,
    programme: ProgrammeOption = None,
    loss_map: LossMapOption = None,
    quick: QuickOption = False,
    thorough: ThoroughOption = False,
) -> None:
    """List a stream's damage events, with their time, type, lost area and duration."""
    from streamconceal.files.coordinator import inspect_file

    settings = Settings.from_arguments(locals())
    with console.open_progress_bar() as progress:
        report = inspect_file(source, settings, progress, isolated=True)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        console.print_inspection(report)
    if check and report.is_damaged:
        raise typer.Exit(EXIT_DAMAGED)


def damage(
    source: InputArgument,
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Path of the damaged copy.")],
    seed: Annotated[int, typer.Option(help="Random seed. The same seed drops the same datagrams.")] = 0,
    rate: Annotated[float, typer.Option(help="Fraction of datagrams to drop, from 0 to less than 1.")] = 0.01,
    burst: Annotated[float, typer.Option(help="Mean burst length, in datagrams.")] = 2.0,
    overwrite: OverwriteOption = False,
) -> None:
    """Simulate packet loss by dropping datagrams from a stream."""
    from streamconceal import api

    lost_count, total_count = api.damage(
        source, target, seed=seed, rate=rate, burst=burst, overwrite=overwrite
    )
    print(f"Lost {lost_count:,} of {format_count(total_count, 'datagram')}.", file=sys.stderr)
