"""Logs the output frames that contain synthesized pixels."""

import time
from dataclasses import dataclass

from streamconceal.runtime.logs import format_wall_clock, log_event

_REPEAT_METHODS = ("repeated", "frozen", "held")


@dataclass
class _FrameRun:
    first_index: int
    first_pts: int
    fraction: float
    method: str | None
    start_time: float
    frame_count: int = 0


class SynthesisLog:
    """Writes one entry per concealed frame and, with `merges_repeats`, one per run of repeats."""

    def __init__(self, *, merges_repeats: bool) -> None:
        self._merges_repeats = merges_repeats
        self._run: _FrameRun | None = None

    def record_frame(self, index: int, pts: int, fraction: float, method: str | None) -> None:
        """Record each output frame, in order. `fraction` of its pixels were synthesized by `method`."""
        if self._run and (self._run.fraction, self._run.method) != (fraction, method):
            self.flush()
        if not fraction:
            return
        self._run = self._run or _FrameRun(index, pts, fraction, method, time.time())
        self._run.frame_count += 1
        if not self._merges_repeats or method not in _REPEAT_METHODS:
            self.flush()

    def flush(self) -> None:
        run, self._run = self._run, None
        if run:
            log_event(
                "frame_synthesised",
                frame=run.first_index,
                pts=run.first_pts,
                share=run.fraction,
                method=run.method,
                frames=run.frame_count,
                start_time=format_wall_clock(run.start_time),
            )
