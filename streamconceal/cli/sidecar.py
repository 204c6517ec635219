"""The `streamconceal sidecar` command."""

from pathlib import Path
from typing import Annotated

import typer

from streamconceal.cli.common_options import (
    POLICY_HELP,
    BrokerOption,
    DenoiseOption,
    DeviceOption,
    KeysOption,
    LogLevelOption,
    MethodOption,
    MetricsOption,
    OverwriteOption,
    ProgrammeOption,
)
from streamconceal.cli.sidecar_arguments import build_sidecar_options
from streamconceal.options import LogLevel, Method, Mode
from streamconceal.sidecar.options import (
    EncoderOptions,
    OutputCodec,
    OutputFormat,
    RtspTransport,
    SidecarOptions,
    SidecarPolicy,
)


def sidecar(
    context: typer.Context,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="IN",
            help="udp://, rtp://, rtsp://, srt://, http://, an .sdp file, or - for MPEG-TS on stdin.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="OUT", help="udp://, rtp://, srt://, a .ts, .y4m or .nut file, or - for stdout."
        ),
    ] = None,
    policy: Annotated[
        SidecarPolicy, typer.Option(help=f"{POLICY_HELP} With drop, there are no frames.")
    ] = SidecarPolicy.CONCEAL,
    method: MethodOption = Method.AUTO,
    denoise: DenoiseOption = False,
    device: DeviceOption = "auto",
    programme: ProgrammeOption = None,
    output_format: Annotated[
        OutputFormat | None,
        typer.Option(
            "--format", help="Output format: MPEG-TS (ts), raw video (y4m), or raw video and audio (nut)."
        ),
    ] = None,
    codec: Annotated[
        OutputCodec,
        typer.Option(help="Video codec for MPEG-TS output. With copy, only damaged spans are re-encoded."),
    ] = EncoderOptions.codec,
    delay: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Delay with --codec copy. Default: four GOPs plus 4 seconds."),
    ] = None,
    mode: Annotated[
        Mode | None,
        typer.Option(help="Concealment speed and quality with --codec copy. Default: standard."),
    ] = None,
    bitrate: Annotated[
        str | None,
        typer.Option(metavar="RATE", help="Video bitrate in bit/s, such as 6M. Default: 0.15 bit per pixel."),
    ] = None,
    gop: Annotated[
        int | None, typer.Option(min=1, max=3000, help="Key frame interval, in frames. Default: 2 seconds.")
    ] = None,
    preset: Annotated[
        str, typer.Option(help="x264 or x265 preset, from ultrafast to slow.")
    ] = EncoderOptions.preset,
    zero_latency: Annotated[
        bool,
        typer.Option("--zero-latency", help="Disable B frames and lookahead, and use faster concealment."),
    ] = False,
    mux_rate: Annotated[
        str | None,
        typer.Option(metavar="RATE", help="Constant multiplex rate in bit/s, padded with null packets."),
    ] = None,
    silence: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Input timeout, in seconds without video.")
    ] = SidecarOptions.input_timeout,
    buffer: Annotated[
        float, typer.Option(min=0.1, max=5, help="Playout delay of UDP output, in seconds.")
    ] = SidecarOptions.buffer_seconds,
    reorder_ms: Annotated[
        float, typer.Option(min=0, max=1000, help="Timeout for an out-of-order RTP packet, in milliseconds.")
    ] = 1000 * SidecarOptions.reorder_timeout,
    also: Annotated[
        str | None,
        typer.Option(
            metavar="IN2", help="Second input: a redundant RTP path, or a backup with another encoding."
        ),
    ] = None,
    recovery_ms: Annotated[
        float | None,
        typer.Option(
            min=1,
            max=4000,
            help="Delay for FEC, a second path and retransmissions, in milliseconds."
            " Default: 500, or more if the FEC matrix needs it.",
        ),
    ] = None,
    rtsp_transport: Annotated[
        RtspTransport, typer.Option(help="RTSP transport protocol.")
    ] = SidecarOptions.rtsp_transport,
    broker: BrokerOption = None,
    keys: KeysOption = None,
    deadline_ms: Annotated[
        float, typer.Option(min=1, help="Worker timeout before local concealment, in milliseconds.")
    ] = 200,
    metrics: MetricsOption = None,
    log_level: LogLevelOption = LogLevel.INFO,
    overwrite: OverwriteOption = False,
    log_frames: Annotated[
        bool, typer.Option("--log-frames", help="Log each repeated frame, instead of each run of them.")
    ] = False,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Run the channels of this file instead of IN and OUT."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=1024,
            help="Repair processes for the copy channels of --config. Default: as many as the machine fits.",
        ),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Validate the file of --config, and exit.")] = False,
) -> None:
    """Repair a live stream, or many."""
    from streamconceal.runtime.logs import configure_json_logging, log_fatal_errors, set_log_level

    if config is None and (source is None or target is None):
        context.fail("Missing argument: pass IN and OUT, or --config.")
    if config is None and (check or workers is not None):
        context.fail("--check and --workers require --config.")
    configure_json_logging()
    set_log_level(log_level)
    with log_fatal_errors():
        if config:
            _run_channels(context, config, is_check=check)
        else:
            _run_channel(build_sidecar_options(context.params))


def _run_channel(options: SidecarOptions) -> None:
    if options.is_pass_through:
        from streamconceal.sidecar.pass_through.service import run_pass_through

        run_pass_through(options)
    else:
        from streamconceal.sidecar.service import run_sidecar

        run_sidecar(options)


def _run_channels(context: typer.Context, path: Path, *, is_check: bool) -> None:
    from streamconceal.cli.sidecar_config import ConfigReader
    from streamconceal.runtime.logs import log_event

    reader = ConfigReader(context, path)
    if is_check:
        log_event("config_valid", channels=list(reader.load_config().channels))
    else:
        from streamconceal.sidecar.channels.supervisor import run_supervisor

        run_supervisor(reader.load_config)
