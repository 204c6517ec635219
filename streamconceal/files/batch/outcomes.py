"""The result of processing one file of a batch."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from streamconceal.report.model import Report


class OutcomeStatus(StrEnum):
    REPAIRED = "repaired"
    UNDAMAGED = "undamaged"
    COPIED = "copied"
    DONE_BEFORE = "done before"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    source: Path
    status: OutcomeStatus
    target: Path | None = None
    """The output path, or None if the file was skipped or failed."""
    report: Report | None = None
    """The report, if the file was processed in this run."""
    cause: str | None = None
    """The reason that the file was copied without a repair, was skipped or failed."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": str(self.source),
            "status": self.status,
            "target": self.target and str(self.target),
            "cause": self.cause,
            "report": self.report and self.report.to_dict(),
        }
