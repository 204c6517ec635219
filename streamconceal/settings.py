"""The options of a repair, validated in one class for all entry points."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from streamconceal.errors import InputError
from streamconceal.options import Codec, Method, Mode, Policy, check_device_name, parse_choice


@dataclass(frozen=True)
class Settings:
    mode: Mode = Mode.STANDARD
    method: Method = Method.AUTO
    denoise: bool = False
    deadline: float | None = None
    """The time limit for the entire job, in seconds."""
    programme: int | None = None
    broker: str | None = None
    keys: Path | None = None
    wait_ms: float | None = None
    """The timeout for a remote worker's result, after which the picture is concealed locally."""
    loss_map: Path | None = None
    thorough: bool = False
    """If true, scan the entire video with the sequential decoder that a repair uses."""
    reencode: bool = False
    codec: str | None = None
    quality: int | None = None
    lossless: bool = False
    quick: bool = False
    """If true, the scan decodes only the data next to a loss that the transport or the headers show."""
    device: str = "auto"
    policy: Policy = Policy.CONCEAL

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Parse the `arguments` of an API function or CLI command, ignoring those that are not fields."""
        values = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        for name, enum_type in (("mode", Mode), ("method", Method), ("policy", Policy)):
            if name in values:
                values[name] = parse_choice(enum_type, values[name])
        for name in ("keys", "loss_map"):
            if values.get(name) is not None:
                values[name] = Path(values[name])
        if values.get("codec"):
            values["codec"] = parse_choice(Codec, values["codec"]).ffmpeg_name
        return cls(**values)

    @property
    def needs_full_reencode(self) -> bool:
        """Whether the entire video is re-encoded, instead of only its damaged spans."""
        return self.reencode or self.lossless or self.denoise or bool(self.codec) or self.quality is not None

    def __post_init__(self) -> None:
        check_device_name(self.device)
        if self.lossless and self.quality is not None:
            raise InputError(f"quality cannot be combined with lossless, got quality={self.quality}")
        if self.quick and self.thorough:
            raise InputError("quick cannot be combined with thorough")
        if self.keys is not None and self.broker is None:
            raise InputError(f"keys requires broker, got keys={self.keys} and no broker")
        if self.deadline is not None and not self.deadline > 0:
            raise InputError(f"deadline must be a positive number of seconds, got {self.deadline}")
