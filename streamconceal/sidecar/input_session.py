"""A continuous period of input, from a sender's first packet to its timeout or replacement."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from streamconceal.sidecar.checkpoint import ReplayBuffer
from streamconceal.sidecar.key_frame_cadence import KeyFrameCadence
from streamconceal.transport.model import TICKS_PER_SECOND, Fragment
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType
from streamconceal.transport.ts.psi import Programme

_MAX_BYTES = 32 << 20
_MAX_UNITS = 1 << 14
_MAX_ARRIVALS = 1024
_MAX_AUDIO_LAG_TICKS = 2 * TICKS_PER_SECOND
# A DTS step is a gap if it exceeds both this duration and this multiple of the previous step.
_MIN_GAP_TICKS, _MIN_GAP_FACTOR = TICKS_PER_SECOND // 4, 3
_MAX_UNIT_INTERVAL_TICKS = TICKS_PER_SECOND


class InputSession:
    """State that the ingest thread writes, and that the playout thread reads for each frame."""

    def __init__(self, programme: Programme) -> None:
        self.programme = programme
        self.start_time = time.monotonic()
        self.latest_dts: int | None = None
        """The DTS of the most recently received picture."""
        self.audio_lag = 0
        """The maximum interval, in ticks, by which audio has arrived after video with the same timestamp."""
        self.latest_unit_pts = -math.inf
        """The PTS of the most recently received audio or teletext unit."""
        self.video_gap_pts = -math.inf
        """Frames with an earlier PTS precede the end of a period without video."""
        self.last_stall_time = -math.inf
        """The latest time at which the source was waiting for overdue data."""
        self.has_reordering = False
        self.key_frame_cadence = KeyFrameCadence()
        self.replay_buffer = ReplayBuffer()
        """Only the decoder supervisor's thread accesses this buffer."""
        self._lock = threading.Lock()
        self._units_by_pid: defaultdict[int, deque[PayloadUnit]] = defaultdict(deque)
        self._queued_bytes = 0
        self._arrival_times: dict[int, float] = {}
        self._max_video_pts = self._dts_step = -math.inf

    def record_arrival(self, fragment: Fragment, arrival_time: float) -> None:
        if fragment.pts is None:
            return
        if fragment.dts is not None and self.latest_dts is not None:
            previous_step, self._dts_step = self._dts_step, fragment.dts - self.latest_dts
            if self._dts_step > max(_MIN_GAP_TICKS, _MIN_GAP_FACTOR * previous_step):
                self.video_gap_pts = fragment.dts
        self.latest_dts = fragment.dts
        self.has_reordering |= fragment.pts < self._max_video_pts
        self._max_video_pts = max(self._max_video_pts, fragment.pts)
        self._arrival_times.setdefault(fragment.pts, arrival_time)
        if len(self._arrival_times) > _MAX_ARRIVALS:
            del self._arrival_times[next(iter(self._arrival_times))]

    def record_video_outage(self) -> None:
        """Record that the video has stopped, although other streams continue."""
        self.video_gap_pts = self._max_video_pts + 1

    def measure_latency(self, pts: int) -> float | None:
        """Return the seconds since the first bytes of the picture at `pts` arrived, or None if unknown."""
        arrival = self._arrival_times.get(pts)
        return None if arrival is None else time.monotonic() - arrival

    def record_unit_arrival(self, unit: PayloadUnit) -> None:
        if unit.pts is not None and unit.unit_type in (PayloadUnitType.AUDIO, PayloadUnitType.TELETEXT):
            self.latest_unit_pts = unit.pts
            # A unit that an outage interrupted does not show the sender's skew.
            is_audio = unit.unit_type == PayloadUnitType.AUDIO
            if is_audio and self.latest_dts is not None and unit.pts >= self.video_gap_pts:
                self.audio_lag = min(max(self.audio_lag, self.latest_dts - unit.pts), _MAX_AUDIO_LAG_TICKS)

    def add_unit(self, unit: PayloadUnit) -> None:
        if unit.pid not in self.programme.stream_types and self.latest_dts is not None:
            # Service information has no timestamps, and must retain its repetition interval.
            unit = unit._replace(pts=round(max(self.latest_dts, self.latest_unit_pts)))
        with self._lock:
            queue = self._units_by_pid[unit.pid]
            queue.append(unit)
            self._queued_bytes += len(unit.data)
            while queue and (self._queued_bytes > _MAX_BYTES or len(queue) > _MAX_UNITS):
                self._queued_bytes -= len(queue.popleft().data)

    def find_continuous_end(self, start_pts: float, end_pts: float) -> float:
        """Return the PTS up to which queued units continue from `start_pts`, at most `end_pts`."""
        if end_pts - start_pts <= _MAX_UNIT_INTERVAL_TICKS:
            return start_pts
        with self._lock:
            timestamps = [unit.pts for queue in self._units_by_pid.values() for unit in queue]
        for pts in sorted(pts for pts in timestamps if pts is not None and start_pts < pts <= end_pts):
            if pts - start_pts > _MAX_UNIT_INTERVAL_TICKS:
                break
            start_pts = pts
        return start_pts

    def pop_units(self, min_pts: float, max_pts: float) -> Iterator[PayloadUnit]:
        """Remove and return the units with a PTS from `min_pts` to `max_pts`, or without a PTS.

        A unit outside the range blocks the subsequent units of its PID.
        """
        ready_units = []
        with self._lock:
            for queue in self._units_by_pid.values():
                while queue and (queue[0].pts is None or min_pts <= queue[0].pts <= max_pts):
                    ready_units.append(queue.popleft())
                    self._queued_bytes -= len(ready_units[-1].data)
        return iter(ready_units)
