"""Progress reporting."""

from collections.abc import Callable
from enum import StrEnum


class Stage(StrEnum):
    """A stage of a job. The values are public: progress callbacks receive them, and the CLI displays them."""

    SCANNING = "Scanning"
    """The packet headers of a transport stream are being indexed."""
    EXAMINING = "Examining"
    """The video is being scanned for damage."""
    REPAIRING = "Repairing"
    WRITING = "Writing"


ProgressCallback = Callable[[Stage, int, int | None], None]
"""The callback receives the stage, the completed amount, and the total amount or None if it is unknown."""


def ignore_progress(stage: Stage, completed: int, total: int | None) -> None:
    pass
