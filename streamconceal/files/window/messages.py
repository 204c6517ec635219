"""The tasks of live pass-through, and their results. This module imports no codec."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamconceal.runtime.tasks import Task
from streamconceal.settings import Settings


class TimedPackets(NamedTuple):
    packets: np.ndarray
    """An array with one TS packet per row."""
    times: np.ndarray
    """The arrival time of each packet in seconds, in ascending order."""

    def select_range(self, start: int, stop: int | None = None) -> "TimedPackets":
        return TimedPackets(self.packets[start:stop], self.times[start:stop])


class Window(NamedTuple):
    """Consecutive packets of a stream. All indices are relative to the first of them."""

    content: TimedPackets
    editable_index: int
    """The first packet that may change. The earlier ones are only decoded."""
    video_pids: frozenset[int]
    """The videos to repair."""
    is_final: bool = False
    """Whether the stream ends with the window, so that a span needs no closing key frame."""
    needs_integrity_check: bool = False
    """Whether the continuity counters do not locate the loss, so that every picture must be decoded."""


class Patch(NamedTuple):
    """The packets that replace a window from `start_index` to its end."""

    start_index: int
    content: TimedPackets
    counter_offsets: np.ndarray
    """By PID, the value to add to the continuity counters after the window."""
    backlog: np.ndarray
    """The packets that did not fit in the slots of a constant-rate window."""
    packet_ticks: float
    """The duration of a slot in 27 MHz ticks, or 0 at a variable rate."""


class WindowResult(NamedTuple):
    patch: Patch | None
    pending_time: float
    """Damage from this arrival time on needs a window that ends later."""
    late_ranges: tuple[tuple[float, float], ...] = ()
    """The arrival times of the spans that missed their deadline."""
    concealed_audio: tuple[tuple[str, float], ...] = ()
    """The method and the seconds of each audio replacement."""
    remote_counts: tuple[int, int] = (0, 0)
    """The number of pictures that the broker's workers concealed, and that their fallback concealed."""
    reduced_span_count: int = 0
    """The number of spans that were repaired without lookahead, and with a faster encoder preset."""
    cost_factor: float | None = None
    """The task's `cost_factor`, updated by its measurements."""


@dataclass(frozen=True)
class RepairWindowTask(Task[WindowResult]):
    """Repair the spans and the audio gaps that are complete in `window`."""

    window: Window
    settings: Settings
    deadline_offset: float
    """The `time.time()` by which a packet must be repaired, minus its arrival time. It may be infinite."""
    cost_factor: float = 1.0
    """The duration of this stream's full repairs, relative to the nominal cost."""
    is_pool_shared: bool = False
    is_pool_busy: bool = False
    """Whether other repairs would have to wait for this one."""


@dataclass(frozen=True)
class WarmUpTask(Task[int]):
    """Load the modules and the weights that a repair needs, and return the process ID."""
