"""Tasks, which any worker can run or retry, and the interface of the pools that run them."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from streamconceal.runtime.progress import ProgressCallback

ContextT = TypeVar("ContextT")
ResultT = TypeVar("ResultT")
ValueT = TypeVar("ValueT")

LONG_SPAN_FRAMES = 600
"""A longer span may be the only remaining task, so it gets as many threads as a full re-encode."""
WarningCallback = Callable[[str], None]
"""The callback receives each warning about content that the output will lack, as soon as it is known."""


def ignore_warning(text: str) -> None:
    pass


class StreamRange(NamedTuple):
    """The coded pictures of `pid` between the byte offsets `first` and `last`, inclusive."""

    pid: int
    first: int
    last: int
    is_baseline_decoder: bool = False
    """The range applies to an unrepaired decode (integrity check, thumbnails), which crashes separately."""

    def has_overlap(self, other: "StreamRange") -> bool:
        is_same_decoder = self.pid == other.pid and self.is_baseline_decoder == other.is_baseline_decoder
        return is_same_decoder and self.first <= other.last and other.first <= self.last


class Serialized(Generic[ValueT]):
    """A pickled value, which a process can forward without importing the modules that define it.

    If `path` is given, the data is stored in that file instead of in memory.
    """

    def __init__(self, value: ValueT, path: Path | None = None) -> None:
        data = pickle.dumps(value)
        if path:
            path.write_bytes(data)
        self._source = path or data

    def load(self) -> ValueT:
        return pickle.loads(self._source.read_bytes() if isinstance(self._source, Path) else self._source)


@dataclass(frozen=True, kw_only=True)
class Task(Generic[ResultT]):
    """The base class of tasks. A subclass adds its arguments as fields, and specifies `ResultT`."""

    thread_count: int | None = None
    """The OpenCV and torch thread count. It affects the pixels, so it must not depend on the worker count."""
    can_use_gpu: bool = False
    skipped_ranges: tuple[StreamRange, ...] = ()
    """The pictures to skip because they crash the decoder."""
    work_directory: Path | None = None
    """The directory for the task's output files."""

    @classmethod
    def bind_handler(
        cls, handler: Callable[[ContextT, Self], ResultT]
    ) -> tuple[type, Callable[[ContextT, Any], Any]]:
        """Return a dispatch table entry. mypy checks that `handler` takes this task and returns `ResultT`."""
        return cls, handler


class Pool(Protocol):
    size: int
    """The maximum number of concurrent tasks."""

    def submit(
        self, task: Task[ResultT], progress: ProgressCallback, on_warning: WarningCallback
    ) -> Future[ResultT]: ...

    def close(self) -> None:
        """Terminate the running tasks."""
