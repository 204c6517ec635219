"""Converts the sidecar's arguments, from the command line or a configuration file, to `SidecarOptions`."""

from collections.abc import Mapping
from typing import Any

from streamconceal.errors import InputError
from streamconceal.options import Method, Mode
from streamconceal.settings import Settings
from streamconceal.sidecar.options import (
    EncoderOptions,
    OutputCodec,
    OutputFormat,
    RtspTransport,
    SidecarOptions,
    SidecarPolicy,
    parse_bitrate,
)


def build_sidecar_options(arguments: Mapping[str, Any]) -> SidecarOptions:
    """`arguments` has a value for each parameter of the `sidecar` command."""
    policy, codec = SidecarPolicy(arguments["policy"]), OutputCodec(arguments["codec"])
    mode = Mode(arguments["mode"] or (Mode.STANDARD if codec == OutputCodec.COPY else Mode.LIVE))
    if mode != Mode.LIVE and codec != OutputCodec.COPY:
        raise InputError(f"--mode {mode} requires --codec copy, got --codec {codec}")
    settings = Settings.from_arguments(
        {name: arguments[name] for name in ("method", "denoise", "programme", "broker", "keys", "device")}
        | {"mode": mode, "wait_ms": arguments["deadline_ms"]}
    )
    if not policy.outputs_repairs and (settings.broker or settings.denoise or settings.method != Method.AUTO):
        raise InputError(
            f"--policy {policy} disables concealment and cannot be used with --method, --denoise or --broker"
        )
    return SidecarOptions(
        arguments["source"],
        arguments["target"],
        settings,
        policy,
        format=arguments["output_format"] and OutputFormat(arguments["output_format"]),
        encoder=EncoderOptions(
            codec,
            parse_bitrate(arguments["bitrate"], "--bitrate"),
            arguments["gop"],
            arguments["preset"],
            arguments["zero_latency"],
            parse_bitrate(arguments["mux_rate"], "--mux-rate"),
        ),
        input_timeout=arguments["silence"],
        buffer_seconds=arguments["buffer"],
        reorder_timeout=arguments["reorder_ms"] / 1000,
        rtsp_transport=RtspTransport(arguments["rtsp_transport"]),
        metrics_address=arguments["metrics"],
        overwrite=arguments["overwrite"],
        log_frames=arguments["log_frames"],
        also=arguments["also"],
        recovery_delay=arguments["recovery_ms"] and arguments["recovery_ms"] / 1000,
        delay=arguments["delay"],
    )
