"""The parameters that are common to the tasks of one job, and of one file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streamconceal.files.input_fingerprint import InputFingerprint
from streamconceal.files.output_paths import Y4M_MUXER
from streamconceal.runtime.tasks import Serialized
from streamconceal.settings import Settings

if TYPE_CHECKING:
    from streamconceal.transport.inputs import InputState


@dataclass(frozen=True)
class ProgressRange:
    """The fractions of the job that are complete when a task starts and ends, for dividing the deadline."""

    start: float = 0.0
    end: float = 1.0

    def interpolate(self, fraction: float) -> float:
        return self.start + fraction * (self.end - self.start)

    def get_subrange(self, offset: float, size: float, total: float, concurrency: int) -> "ProgressRange":
        """Return the range of an item at `offset` of `total`, if `concurrency` items run in parallel."""
        total = total or 1
        start = offset // (concurrency * size) * concurrency * size if size else offset
        return replace(
            self,
            start=self.interpolate(start / total),
            end=self.interpolate(min((start + concurrency * size) / total, 1)),
        )


@dataclass(frozen=True)
class RepairJob:
    """One API call or command, which can cover several files."""

    job_id: str
    settings: Settings
    deadline: float | None
    """A `time.time()` value, because monotonic clocks are not comparable between machines."""


class PreparedInput(NamedTuple):
    path: Path
    """The file that tasks read: the input, or a file in the work directory that was made from it."""
    size: int
    state: "Serialized[InputState]"
    notes: tuple[str, ...]
    sha256: str
    """The hash of the input, or of the concatenation of its parts."""
    fingerprint: InputFingerprint | None
    """None for joined parts, which no task reads again."""


@dataclass(frozen=True)
class FileTaskSpec:
    job: RepairJob
    source: PreparedInput
    work_directory: Path
    muxer: str
    with_thumbnails: bool = False
    progress_range: ProgressRange = ProgressRange()

    @property
    def is_one_pass(self) -> bool:
        """Whether the video is repaired sequentially in one task, instead of in one task per span."""
        return self.muxer == Y4M_MUXER or self.job.settings.needs_full_reencode
