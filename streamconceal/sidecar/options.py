"""The sidecar's options and their validation."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from streamconceal.errors import InputError, OutputError
from streamconceal.options import Mode
from streamconceal.runtime.redaction import redact_argument
from streamconceal.settings import Settings

_MIN_BITRATE, _MAX_BITRATE = 50_000, 200_000_000
_MUX_OVERHEAD = 1.1
MIN_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.5, 60.0
PIPE = "-"
"""The name of stdin as IN, and of stdout as OUT."""
PRESETS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow")


class SidecarPolicy(StrEnum):
    CONCEAL = "conceal"
    FREEZE = "freeze"
    ESTIMATE = "estimate"
    DROP = "drop"

    @property
    def outputs_repairs(self) -> bool:
        return self in (SidecarPolicy.CONCEAL, SidecarPolicy.ESTIMATE)


class OutputFormat(StrEnum):
    TS = "ts"
    Y4M = "y4m"
    NUT = "nut"


class OutputCodec(StrEnum):
    H264 = "h264"
    HEVC = "hevc"
    COPY = "copy"


class RtspTransport(StrEnum):
    TCP = "tcp"
    UDP = "udp"


def parse_bitrate(text: str | None, option_name: str) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([km]?)", text.lower())
    rate = round(float(match[1]) * {"": 1, "k": 1e3, "m": 1e6}[match[2]]) if match else 0
    if not _MIN_BITRATE <= rate <= _MAX_BITRATE:
        raise InputError(f"{option_name} must be from 50k to 200M, got {text!r}")
    return rate


@dataclass(frozen=True)
class EncoderOptions:
    codec: OutputCodec = OutputCodec.H264
    bitrate: int | None = None
    gop: int | None = None
    preset: str = "superfast"
    zero_latency: bool = False
    mux_rate: int | None = None

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise InputError(f"--preset must be one of {', '.join(PRESETS)}, got {self.preset!r}")
        if self.bitrate and self.mux_rate and self.mux_rate < _MUX_OVERHEAD * self.bitrate:
            raise InputError(
                f"--mux-rate must be at least {_MUX_OVERHEAD} times --bitrate ({self.bitrate}) "
                f"plus the audio bitrate, got {self.mux_rate}"
            )


@dataclass(frozen=True)
class SidecarOptions:
    source: str
    target: str
    settings: Settings = field(default_factory=lambda: Settings(Mode.LIVE))
    policy: SidecarPolicy = SidecarPolicy.CONCEAL
    format: OutputFormat | None = None
    encoder: EncoderOptions = field(default_factory=EncoderOptions)
    input_timeout: float = 1.0
    """Seconds without video after which the input session ends."""
    buffer_seconds: float = 0.5
    """Seconds by which a frame may be delayed before a paced output repeats the previous frame."""
    reorder_timeout: float = 0.03
    """Seconds to wait for an out-of-order RTP packet."""
    rtsp_transport: RtspTransport = RtspTransport.TCP
    metrics_address: str | None = None
    overwrite: bool = False
    log_frames: bool = False
    """Whether each frame of a run of repeated frames gets a log entry."""
    also: str | None = None
    """A second input: a redundant path of an RTP `source`, or a backup."""
    recovery_delay: float | None = None
    """Seconds for which RTP with FEC, a second path or retransmissions is buffered. None is automatic."""
    delay: float | None = None
    """The delay of pass-through, in seconds. None derives it from the GOP duration."""

    def __post_init__(self) -> None:
        if self.is_pass_through:
            self._validate_pass_through()
        elif self.delay is not None:
            raise InputError(f"--delay requires --codec copy, got --codec {self.encoder.codec}")

    @property
    def is_pass_through(self) -> bool:
        return self.encoder.codec == OutputCodec.COPY

    def select_output_format(self) -> OutputFormat:
        """Return the format of a re-encoding sidecar's output."""
        target, output_format = self.target, self.format
        if "://" in target and output_format not in (None, OutputFormat.TS):
            raise OutputError(f"unsupported output {redact_argument(target)}: network output must be MPEG-TS")
        if target == PIPE or "://" in target:
            output_format = output_format or OutputFormat.TS
        try:
            output_format = output_format or OutputFormat(Path(target).suffix.lower().removeprefix("."))
        except ValueError:
            raise OutputError(
                f"cannot infer the output format of {redact_argument(target)}:"
                " use .ts, .y4m or .nut, or pass --format"
            ) from None
        if output_format != OutputFormat.TS and self.encoder != EncoderOptions():
            raise InputError(f"{output_format} output is not encoded; encoder options require the format ts")
        return output_format

    def _validate_pass_through(self) -> None:
        if self.delay is not None and not MIN_DELAY_SECONDS <= self.delay <= MAX_DELAY_SECONDS:
            raise InputError(
                f"--delay must be from {MIN_DELAY_SECONDS:g} to {MAX_DELAY_SECONDS:g} seconds,"
                f" got {self.delay:g}"
            )
        encoder, has_raw_name = self.encoder, self.target.lower().endswith((".y4m", ".nut"))
        conflicts = {
            "--bitrate": encoder.bitrate is not None,
            "--gop": encoder.gop is not None,
            "--preset": encoder.preset != EncoderOptions.preset,
            "--zero-latency": encoder.zero_latency,
            "--mux-rate": encoder.mux_rate is not None,
            "--buffer": self.buffer_seconds != SidecarOptions.buffer_seconds,
            "--log-frames": self.log_frames,
            "--denoise": self.settings.denoise,
            "--policy drop": self.policy == SidecarPolicy.DROP,
            "y4m or nut output": self.format != OutputFormat.TS if self.format else has_raw_name,
        }
        if names := [name for name, is_used in conflicts.items() if is_used]:
            raise InputError(f"--codec copy cannot be combined with {', '.join(names)}")
