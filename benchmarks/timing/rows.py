"""The benchmark table. A row is one job; a cell runs it through one interface or with a peer program."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

from recordings import ENCODER_CONFIGS

from timing import round_trip
from timing.bench import STREAMCONCEAL_COMMAND, BenchmarkContext, measure_best_run
from timing.inputs import TINY, VideoSpec
from timing.resource_monitor import ResourceUsage, run_command

INTERFACES = ("python", "cli", "zeromq", "sidecar", "cuda")
FFMPEG = ["ffmpeg", "-v", "error", "-nostdin"]
SHORT_SECONDS = {"cif": 4, "1080p": 4, "2160p": 2}
LIVE_BITRATE = "6M"
RECORDING = VideoSpec("h264", "1080p", 600, 1, burst_count=10)
CellMeasurer = Callable[[BenchmarkContext], ResourceUsage]


@dataclass(frozen=True)
class BenchmarkRow:
    name: str
    peer: str
    cells: dict[str, CellMeasurer]
    """The cells by interface name, and the peer under the key "peer"."""


def _record_output_size(context: BenchmarkContext, source: Path, usage: ResourceUsage) -> ResourceUsage:
    """Add the relative output size to `usage`, and delete the output before the kernel writes it to disk."""
    for output in context.temp_directory.glob("out.*"):
        usage = usage._replace(size=output.stat().st_size / source.stat().st_size)
        output.unlink()
    return usage


def _make_command_cell(video: VideoSpec, *arguments: object) -> CellMeasurer:
    """Return a cell that runs `arguments`: IN is the input path, - is stdin, and out.* is the output."""

    def run_once(context: BenchmarkContext, tiny: bool) -> ResourceUsage:
        source = context.inputs.get_video(TINY if tiny else video)
        command = [
            source if item == "IN" else context.temp_directory / item if str(item)[:4] == "out." else item
            for item in arguments
        ]
        return _record_output_size(
            context,
            source,
            run_command(command, stdin=source if "sidecar" in arguments else Path(os.devnull))[0],
        )

    return lambda context: context.measure_command(partial(run_once, context), str(arguments))


def _make_call_cell(
    video: VideoSpec, name: str, target: str = "", *, remote: bool = False, **options: object
) -> CellMeasurer:
    def build_arguments(context: BenchmarkContext, tiny: bool) -> dict[str, object]:
        base_arguments = {"source": context.inputs.get_video(TINY if tiny else video), **options}
        return (
            base_arguments
            | ({"target": context.temp_directory / target} if target else {})
            | _get_broker_arguments(context, remote)
        )

    def run_once(context: BenchmarkContext) -> ResourceUsage:
        return _record_output_size(
            context,
            context.inputs.get_video(video),
            context.measure_call(name, partial(build_arguments, context)),
        )

    return lambda context: measure_best_run(partial(run_once, context))


def _get_broker_arguments(context: BenchmarkContext, remote: bool) -> dict[str, object]:
    return {"broker": context.broker} if remote else {}


def _make_repair_cells(video: VideoSpec, target: str, mode: str, **switches: bool) -> dict[str, CellMeasurer]:
    flags = [f"--{name}" for name, is_set in switches.items() if is_set]
    # The Python call uses one process. The targets for long recordings use the default worker count.
    workers = [] if video == RECORDING else ["--workers", 1]
    cells = {
        "python": _make_call_cell(video, "repair", target, mode=mode, **switches),
        "cli": _make_command_cell(
            video, *STREAMCONCEAL_COMMAND, "repair", "IN", target, "--mode", mode, *workers, *flags
        ),
        "zeromq": _make_call_cell(video, "repair", target, remote=True, mode=mode, **switches),
    }
    if target == "out.y4m":
        cells["sidecar"] = _make_command_cell(
            video, *STREAMCONCEAL_COMMAND, "sidecar", "-", target, "--silence", 600, *flags
        )
    return cells


def _iter_full_decode_rows(video: VideoSpec) -> Iterator[BenchmarkRow]:
    peer = _make_command_cell(video, *FFMPEG, "-threads", 1, "-i", "IN", "out.y4m")
    yield BenchmarkRow(
        f"y4m/{video}", "ffmpeg -threads 1", {"peer": peer, **_make_repair_cells(video, "out.y4m", "live")}
    )
    cells = {"peer": _make_call_cell(video, "pyav_frames"), "python": _make_call_cell(video, "frames")}
    yield BenchmarkRow(f"frames/{video}", "PyAV, one thread", cells)
    x264 = ["-c:v", "libx264", "-preset", "superfast", "-b:v", LIVE_BITRATE, "-maxrate", LIVE_BITRATE]
    cells = {
        "peer": _make_command_cell(video, *FFMPEG, "-i", "IN", *x264, "-bufsize", "2.7M", "out.ts"),
        "sidecar": _make_command_cell(
            video,
            *STREAMCONCEAL_COMMAND,
            "sidecar",
            "-",
            "out.ts",
            "--silence",
            600,
            "--bitrate",
            LIVE_BITRATE,
        ),
    }
    yield BenchmarkRow(f"air/{video}", "x264 superfast", cells)


def _iter_span_rows(video: VideoSpec) -> Iterator[BenchmarkRow]:
    # The repair rows share the peer measurement, which is by far the slowest cell.
    peer = cache(
        _make_command_cell(video, *FFMPEG, "-i", "IN", "-c:v", "libx264", "-preset", "veryfast", "out.ts")
    )
    for mode in ("live", "standard"):
        yield BenchmarkRow(
            f"ts-{mode}/{video}", "x264 veryfast", {"peer": peer, **_make_repair_cells(video, "out.ts", mode)}
        )
    cells = {"peer": peer, **_make_repair_cells(video, "out.ts", "standard", quick=True)}
    yield BenchmarkRow(f"ts-quick/{video}", "x264 veryfast", cells)
    yield _make_inspect_row(video, quick=False)
    yield _make_inspect_row(video, quick=True)


def _make_inspect_row(video: VideoSpec, *, quick: bool) -> BenchmarkRow:
    flags, peer_flags = (["--quick"], ["-c", "copy"]) if quick else ([], [])
    cells = {
        "peer": _make_command_cell(video, *FFMPEG, "-i", "IN", *peer_flags, "-f", "null", "-"),
        "python": _make_call_cell(video, "inspect", quick=quick),
        "cli": _make_command_cell(video, *STREAMCONCEAL_COMMAND, "inspect", "IN", *flags),
    }
    job, peer = ("inspect-quick", "ffmpeg -c copy") if quick else ("inspect", "ffmpeg -f null")
    return BenchmarkRow(f"{job}/{video}", peer, cells)


def _make_denoise_row(video: VideoSpec) -> BenchmarkRow:
    peer = _make_command_cell(video, *FFMPEG, "-i", "IN", "-vf", "median", "out.y4m")
    cells = {"peer": peer, **_make_repair_cells(video, "out.y4m", "live", denoise=True)}
    return BenchmarkRow(f"denoise/{video}", "ffmpeg -vf median", cells)


def _iter_video_rows() -> Iterator[BenchmarkRow]:
    for (size, cycle_seconds), codec, cycle_count in product(SHORT_SECONDS.items(), ENCODER_CONFIGS, (1, 10)):
        yield from _iter_full_decode_rows(
            VideoSpec(codec, size, cycle_seconds, cycle_count, burst_count=cycle_seconds)
        )
        yield from _iter_span_rows(VideoSpec(codec, size, cycle_seconds, cycle_count, burst_count=1))
        yield _make_denoise_row(VideoSpec(codec, size, 2, cycle_count, burst_count=2))
    for cycle_seconds, cycle_count in ((8, 1), (12, 1), (12, 10)):
        yield next(
            _iter_full_decode_rows(
                VideoSpec("h264", "1080p", cycle_seconds, cycle_count, burst_count=cycle_seconds)
            )
        )
    yield from _iter_span_rows(RECORDING)


def _make_image_row(size: str, *, denoise: bool) -> BenchmarkRow:
    def get_paths(context: BenchmarkContext, tiny: bool) -> dict[str, object]:
        input_size = "tiny" if tiny else size
        source = context.inputs.get_image(input_size, noisy=denoise)
        mask = None if denoise else context.inputs.get_mask(input_size)
        return {"source": source, "target": context.temp_directory / "image.png", "mask": mask}

    def call(context: BenchmarkContext, remote: bool = False, **options: object) -> ResourceUsage:
        options |= {"mode": "standard", "denoise": denoise} | _get_broker_arguments(context, remote)
        return context.measure_call(
            "image", lambda tiny: get_paths(context, tiny) | options, 3 if size == "cif" else 1
        )

    def run_once(context: BenchmarkContext, tiny: bool) -> ResourceUsage:
        source, target, mask = get_paths(context, tiny).values()
        return run_command(
            [
                *STREAMCONCEAL_COMMAND,
                "image",
                source,
                target,
                "--overwrite",
                f"--mask={mask}" if mask else "--denoise",
            ]
        )[0]

    feature = "image-denoise" if denoise else "image"
    cells = {
        "peer": partial(call, peer=True),
        "python": call,
        "cli": lambda context: context.measure_command(partial(run_once, context), feature),
        "zeromq": partial(call, remote=True),
    }
    return BenchmarkRow(f"{feature}/{size}", "OpenCV median" if denoise else "OpenCV Telea", cells)


def _make_picture_row(damage: str, method: str, mode: str, size: str = "1080p") -> BenchmarkRow:
    def call(context: BenchmarkContext, repeat_count: int = 1, **options: object) -> ResourceUsage:
        def build_arguments(tiny: bool) -> dict[str, object]:
            input_size = "tiny" if tiny else size
            base_arguments = {"damage": context.inputs.get_mask(input_size) if damage == "blocks" else damage}
            return base_arguments | {
                "source": context.inputs.get_frame(input_size),
                "method": method,
                "mode": mode,
            }

        return context.measure_call("picture", lambda tiny: build_arguments(tiny) | options, repeat_count)

    cells = {
        "peer": partial(call, peer=True),
        "python": partial(call, repeat_count=3 if mode == "live" else 1),
        "cuda": partial(call, repeat_count=3 if mode == "offline" else 20, device="cuda"),
    }
    peer = "OpenCV median" if method == "rha" else "OpenCV Telea"
    return BenchmarkRow(f"picture/{size}/{damage}/{method}-{mode}", peer, cells)


def _make_startup_cell(*command: object) -> CellMeasurer:
    return lambda _: min(run_command(command)[0] for _ in range(5))


def iter_rows() -> Iterator[BenchmarkRow]:
    cells = {
        "peer": _make_startup_cell(sys.executable, "-c", "import av, numpy"),
        "cli": _make_startup_cell(*STREAMCONCEAL_COMMAND, "--help"),
    }
    yield BenchmarkRow("start-up", "import av, numpy", cells)
    yield from _iter_video_rows()
    yield from (_make_image_row(size, denoise=denoise) for denoise in (False, True) for size in SHORT_SECONDS)
    yield _make_picture_row("half-with-references", "auto", "live")
    for mode in ("live", "standard"):
        yield from (_make_picture_row("half", method, mode) for method in ("auto", "aep"))
        yield from (_make_picture_row(damage, "rha", mode) for damage in ("clean", "impulses"))
    yield _make_picture_row("blocks", "aep", "offline", "256")
    for case in round_trip.CASES:
        cells = {"peer": lambda _, case=case: round_trip.measure_round_trip(case)[0]}
        cells["zeromq"] = lambda _, case=case: round_trip.measure_round_trip(case)[1]
        yield BenchmarkRow(f"round-trip/{case}", "bare pyzmq echo", cells)
