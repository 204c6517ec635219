"""Repair video damaged by packet loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamconceal.errors import DecoderError, InputError, OutputError, StreamconcealError

if TYPE_CHECKING:
    from streamconceal.api import damage, frames, inspect, repair, repair_many
    from streamconceal.concealment.job import Reference
    from streamconceal.decode.frame import Frame
    from streamconceal.files.batch.outcomes import Outcome
    from streamconceal.images.api import conceal, find_outliers
    from streamconceal.remote.client import Client
    from streamconceal.remote.errors import DeadlineError, RefusedError, RemoteError, UnavailableError
    from streamconceal.report.model import Report

# These names are imported on first use, so that the CLI starts without loading codecs or neural networks.
_LAZY_IMPORTS = {
    "Client": "remote.client",
    "DeadlineError": "remote.errors",
    "Frame": "decode.frame",
    "Outcome": "files.batch.outcomes",
    "RefusedError": "remote.errors",
    "RemoteError": "remote.errors",
    "UnavailableError": "remote.errors",
    "Reference": "concealment.job",
    "Report": "report.model",
    "conceal": "images.api",
    "damage": "api",
    "find_outliers": "images.api",
    "frames": "api",
    "inspect": "api",
    "repair": "api",
    "repair_many": "api",
}

__all__ = [
    "Client",
    "DeadlineError",
    "DecoderError",
    "Frame",
    "InputError",
    "Outcome",
    "OutputError",
    "Reference",
    "RefusedError",
    "RemoteError",
    "Report",
    "StreamconcealError",
    "UnavailableError",
    "conceal",
    "damage",
    "find_outliers",
    "frames",
    "inspect",
    "repair",
    "repair_many",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)
