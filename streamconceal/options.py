"""Enumerated option values for the CLI, the Python API and the concealers."""

import re
from enum import StrEnum
from typing import TypeVar

from streamconceal.errors import InputError


class Mode(StrEnum):
    LIVE = "live"
    STANDARD = "standard"
    OFFLINE = "offline"


class Method(StrEnum):
    AUTO = "auto"
    AEP = "aep"
    RHA = "rha"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class Policy(StrEnum):
    """The output from a loss until the next undamaged frame."""

    CONCEAL = "conceal"
    FREEZE = "freeze"
    ESTIMATE = "estimate"


class Codec(StrEnum):
    H264 = "h264"
    HEVC = "hevc"
    MPEG2 = "mpeg2"

    @property
    def ffmpeg_name(self) -> str:
        return "mpeg2video" if self is Codec.MPEG2 else self.value


EnumT = TypeVar("EnumT", bound=StrEnum)


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise InputError(f"unknown device {name!r}: expected auto, cpu, cuda or cuda:N")


def parse_choice(enum_type: type[EnumT], value: str, parameter_name: str | None = None) -> EnumT:
    """Return the member with `value`. `parameter_name` is for the error, and defaults to the type's name."""
    try:
        return enum_type(value)
    except ValueError:
        name = parameter_name or enum_type.__name__.lower()
        raise InputError(f"unknown {name} {value!r}: expected one of {', '.join(enum_type)}") from None
