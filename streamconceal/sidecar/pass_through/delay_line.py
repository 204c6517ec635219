"""The core of pass-through: delay a multiplex, and schedule the repair of its losses.

It has no I/O, threads or clock. All times are arguments, in seconds on the clock of the arrival times.
"""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from streamconceal.files.window.messages import TimedPackets, Window, WindowResult
from streamconceal.sidecar.pass_through.delay_buffer import NO_PACKETS, DelayBuffer, join_packets
from streamconceal.sidecar.pass_through.key_frames import MAX_GOP_SECONDS
from streamconceal.sidecar.pass_through.stream_tracker import StreamTracker, TimedLoss
from streamconceal.transport.model import LossCause

# One GOP waits for the closing key frame. The others are for the repair, and for a busy pool.
_DELAY_GOP_COUNT, _DELAY_MARGIN_SECONDS = 4, 4.0
# The PIDs show one burst at different times.
_BURST_GAP_SECONDS, _MAX_BURST_SECONDS = 0.4, 1.0
_AUDIO_CONTEXT_SECONDS = 1.0
_MIN_RETRY_SECONDS = 0.5
# The tracker's cost is mostly per call. No window ends this soon after its loss, so no repair waits for it.
_TRACKING_INTERVAL_SECONDS = 0.8


class RepairOutcome(StrEnum):
    """The result for one burst. The values are metric labels."""

    REPAIRED = "repaired"
    INTACT = "intact"
    LATE = "late"
    FAILED = "failed"
    NO_SPLICE_POINT = "no_splice_point"


@dataclass(eq=False)
class _Burst:
    start_time: float
    end_time: float
    detection_time: float
    pids: set[int] = field(default_factory=set)
    """The PIDs with a continuity gap."""
    min_window_end: float = -math.inf
    """A window that ended earlier was too short."""
    is_patched: bool = False


class RepairRequest(NamedTuple):
    window: Window
    first_index: int
    request_time: float
    deadline: float
    """The time at which the first loss is output."""


def compute_default_delay(gop_seconds: float) -> float:
    return _DELAY_GOP_COUNT * gop_seconds + _DELAY_MARGIN_SECONDS


class DelayLine:
    """One repair runs at a time, because each window includes the result of the previous one."""

    def __init__(self, delay: float | None, programme_number: int | None = None) -> None:
        self.delay = delay
        """None until the first packet is output, if it is derived from the GOP duration."""
        self.tracker, self._buffer = StreamTracker(programme_number), DelayBuffer()
        self.request: RepairRequest | None = None
        """The repair in progress. It becomes None when its deadline has passed."""
        self._start_time = math.inf
        self._untracked_blocks: list[TimedPackets] = []
        self._bursts: list[_Burst] = []
        self._outcomes: list[RepairOutcome] = []
        self._repair_seconds, self._abandoned_time = 0.0, -math.inf
        self._is_finished = False

    @property
    def gop_seconds(self) -> float:
        return max((video.gop_seconds for video in self.tracker.videos.values()), default=0)

    @property
    def current_delay(self) -> float:
        return compute_default_delay(self.gop_seconds) if self.delay is None else self.delay

    @property
    def is_drained(self) -> bool:
        return self._buffer.output_time >= self._buffer.last_time

    def push(self, block: TimedPackets) -> list[TimedLoss]:
        """Add input packets, possibly none, and return the losses found since the last call."""
        if len(block.times):
            self._start_time = min(self._start_time, float(block.times[0]))
            self._buffer.append(block)
            self._untracked_blocks.append(block)
            untracked_seconds = block.times[-1] - self._untracked_blocks[0].times[0]
            if untracked_seconds < _TRACKING_INTERVAL_SECONDS and not (self._bursts or self._is_finished):
                return []
        if not self._untracked_blocks:
            return []
        losses = self.tracker.feed(join_packets(self._untracked_blocks))
        self._untracked_blocks.clear()
        for loss in sorted(losses, key=lambda loss: loss.end_time):
            self.report_loss(loss)
        restart_time = self.tracker.find_session(math.inf)[0]
        self._bursts = [
            burst for burst in self._bursts if not burst.start_time <= restart_time <= burst.end_time
        ]
        return losses

    def report_loss(self, timed_loss: TimedLoss) -> None:
        """Schedule a repair. The caller reports the losses that only the network layer shows."""
        start_time, end_time, loss = timed_loss
        burst = self._bursts[-1] if self._bursts else None
        if (
            not burst
            or start_time - burst.end_time > _BURST_GAP_SECONDS
            or self._is_saturated(burst, end_time)
        ):
            burst = _Burst(start_time, end_time, end_time)
            self._bursts.append(burst)
        burst.start_time, burst.end_time = min(burst.start_time, start_time), max(burst.end_time, end_time)
        if loss and loss.cause == LossCause.CONTINUITY and loss.pid is not None:
            burst.pids.add(loss.pid)

    @staticmethod
    def _is_saturated(burst: _Burst, end_time: float) -> bool:
        """Return whether continuous loss starts a new burst, so that its start can be repaired in time."""
        return end_time - burst.detection_time > _MAX_BURST_SECONDS

    def finish(self) -> None:
        """End the input, so that the last spans need no closing key frame."""
        self._is_finished = True

    def _select_videos(self, burst: _Burst) -> dict[int, float]:
        """Return the time from which to decode each video that can be spliced at `burst`."""
        session_start = self.tracker.find_session(burst.start_time)[0]
        return {
            pid: max(start_time, session_start)
            for pid, video in self.tracker.videos.items()
            if video.is_active_at(burst.start_time)
            and not video.has_no_splice_point
            and (start_time := video.find_window_start(burst.start_time)) is not None
        }

    def _find_window_end(self, burst: _Burst) -> float | None:
        """Return the end of the window for `burst`, or None if it has not arrived."""
        videos, session_end = self.tracker.videos, self.tracker.find_session(burst.start_time)[1]
        if not videos or burst.min_window_end == math.inf:
            return None
        end_times = [videos[pid].find_window_end(burst.end_time) for pid in self._select_videos(burst)]
        end_time = min(
            max(burst.end_time + _AUDIO_CONTEXT_SECONDS, burst.min_window_end, *end_times), session_end
        )
        if end_time <= self._buffer.last_time:
            return end_time
        return math.inf if self._is_finished else None

    def pop_request(self, now: float) -> RepairRequest | None:
        """Return the next repair. The caller passes its result to `finish_request`."""
        bursts, delay = self._bursts, self.current_delay
        if self.request or not bursts or self._find_window_end(bursts[0]) is None:
            return None
        # Under overload, starting with the oldest burst would make every repair late.
        while (
            len(bursts) > 1
            and max(bursts[0].start_time + delay - now, 0) < self._repair_seconds
            and self._find_window_end(bursts[1]) is not None
        ):
            self._abandoned_time = bursts[0].end_time
            self._resolve_burst(bursts[0], RepairOutcome.LATE)
        burst = bursts[0]
        start_times, end_time = self._select_videos(burst), self._find_window_end(burst)
        assert end_time is not None
        start_time = min([burst.start_time - _AUDIO_CONTEXT_SECONDS, *start_times.values()])
        first_index, content = self._buffer.read_range(
            max(start_time, self.tracker.find_session(burst.start_time)[0]), end_time
        )
        editable_index = max(
            self._buffer.output_index - first_index, int(np.searchsorted(content.times, self._abandoned_time))
        )
        if editable_index >= len(content.times):
            self._resolve_burst(burst, RepairOutcome.LATE)
            return None
        needs_check = any(not other.pids for other in bursts if other.end_time < end_time)
        window = Window(content, editable_index, frozenset(start_times), end_time == math.inf, needs_check)
        self.request = RepairRequest(window, first_index, now, burst.start_time + delay)
        return self.request

    def finish_request(self, result: WindowResult | None, now: float) -> bool:
        """Apply the `result` of `request`, which is None if it failed. Return whether it was in time."""
        request, self.request = self.request, None
        assert request is not None
        self._repair_seconds, times = now - request.request_time, request.window.content.times
        bursts = [burst for burst in self._bursts if burst.start_time < times[-1]]
        if result is None:
            for burst in bursts[:1]:
                self._resolve_burst(burst, RepairOutcome.FAILED)
            return False
        indices = range(request.first_index, request.first_index + len(times))
        is_applied = result.patch is None or self._buffer.apply_patch(indices, result.patch)
        for burst in bursts:
            burst.is_patched |= is_applied and result.patch is not None
            if burst.end_time < result.pending_time:
                self._resolve_burst(burst, self._classify_result(burst, request.window, result, is_applied))
            elif burst is bursts[0]:
                self._schedule_retry(burst, float(times[-1]))
        return is_applied

    def _classify_result(
        self, burst: _Burst, window: Window, result: WindowResult, is_applied: bool
    ) -> RepairOutcome:
        late_starts = [
            start for start, end in result.late_ranges if start <= burst.end_time and burst.start_time < end
        ]
        if not window.editable_index and window.content.times[0] in late_starts:
            # No intact picture precedes the loss, as at the start of the stream.
            return RepairOutcome.NO_SPLICE_POINT
        if late_starts or not is_applied:
            return RepairOutcome.LATE
        if burst.pids & (self.tracker.videos.keys() - window.video_pids):
            return RepairOutcome.NO_SPLICE_POINT
        return RepairOutcome.REPAIRED if burst.is_patched else RepairOutcome.INTACT

    def _schedule_retry(self, burst: _Burst, window_end: float) -> None:
        session_end = self.tracker.find_session(burst.start_time)[1]
        if burst.min_window_end >= session_end:
            burst.min_window_end = math.inf
        else:
            burst.min_window_end = window_end + max(_MIN_RETRY_SECONDS, (window_end - burst.end_time) / 4)

    def _resolve_burst(self, burst: _Burst, outcome: RepairOutcome) -> None:
        self._bursts.remove(burst)
        self._outcomes.append(outcome)

    def pop_outcomes(self) -> list[RepairOutcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def pop_output(self, time: float) -> TimedPackets:
        """Return the packets whose output time is at most `time`, with that time. They are then final."""
        if self.delay is None:
            if time < self._start_time + self.current_delay:
                return NO_PACKETS
            # The estimate falls when a stream proves to have no key frames, but no packet may be overdue.
            elapsed_seconds = time - self._start_time
            self.delay = elapsed_seconds if elapsed_seconds > self.current_delay + 1 else self.current_delay
        packets, times = self._buffer.pop_until(time - self.delay)
        self._expire_bursts()
        self._trim_history()
        return TimedPackets(packets, times + self.delay)

    def _expire_bursts(self) -> None:
        while self._bursts and (burst := self._bursts[0]).start_time < self._buffer.output_time:
            is_outage = burst.detection_time - burst.start_time > _MAX_BURST_SECONDS
            is_late = is_outage or self._find_window_end(burst) is not None
            self._resolve_burst(burst, RepairOutcome.LATE if is_late else RepairOutcome.NO_SPLICE_POINT)
        if self.request and not (
            self._bursts and self._bursts[0].start_time < self.request.window.content.times[-1]
        ):
            self._repair_seconds, self.request = self.request.deadline - self.request.request_time, None

    def _trim_history(self) -> None:
        output_time, videos = self._buffer.output_time, self.tracker.videos.values()
        key_times = [time for video in videos if (time := video.find_window_start(output_time)) is not None]
        start_time = max(
            min([output_time - _AUDIO_CONTEXT_SECONDS, *key_times]), output_time - 2 * MAX_GOP_SECONDS
        )
        self._buffer.trim_history(start_time)
        for video in videos:
            video.trim(start_time)
