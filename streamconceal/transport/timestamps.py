"""Map the 33-bit timestamps of a programme to a timeline without wraparounds or discontinuities."""

from typing import TypeVar

import numpy as np

from streamconceal.transport.model import PTS_PERIOD, TICKS_PER_SECOND

# Reordered pictures without a DTS step backward, but by less than this.
_MAX_STEP_BACK = TICKS_PER_SECOND
_MAX_STEP_FORWARD = 60 * TICKS_PER_SECOND
_MAX_SKEW = 10 * TICKS_PER_SECOND
_MAX_JITTER = TICKS_PER_SECOND // 20
# Two intervals of 0.7 s, the longest that ISO/IEC 13818-1, 2.7.4 allows between timestamps.
_MAX_OUTLIER_INTERVAL = 14 * TICKS_PER_SECOND // 10
_Timestamps = TypeVar("_Timestamps", int, np.ndarray)


def compute_pts_delta(later: _Timestamps, earlier: int) -> _Timestamps:
    return (later - earlier + PTS_PERIOD // 2) % PTS_PERIOD - PTS_PERIOD // 2


class TimestampUnwrapper:
    """An unwrapper that removes each discontinuity with one offset for all PIDs, which keeps them in sync."""

    def __init__(self, initial_time: int | None = None) -> None:
        """`initial_time` is the result for the first timestamp, for a reader that starts mid-stream."""
        self._initial_time = initial_time
        self._offset = 0
        self._latest_time: int | None = None
        self._streams: dict[int, tuple[int, int, int]] = {}
        """The last time, the last step and the current offset, by PID."""

    @property
    def offset(self) -> int:
        """The offset that is currently added to timestamps, modulo PTS_PERIOD."""
        return self._offset % PTS_PERIOD

    def unwrap(self, pid: int, timestamp: int) -> int:
        if self._initial_time is not None:
            self._offset = self._initial_time - timestamp
            self._latest_time = self._initial_time
            self._initial_time = None
        latest_time = timestamp if self._latest_time is None else self._latest_time
        programme_time = latest_time + compute_pts_delta(timestamp + self._offset, latest_time)
        if pid not in self._streams:
            self._streams[pid] = (programme_time, TICKS_PER_SECOND // 25, self._offset)
            self._latest_time = latest_time
            return programme_time
        last_time, step, offset = self._streams[pid]
        time = last_time + compute_pts_delta(timestamp + offset, last_time)
        if -_MAX_STEP_BACK <= time - last_time <= _MAX_STEP_FORWARD:
            step = time - last_time if 0 < time - last_time < TICKS_PER_SECOND else step
        elif abs(programme_time - latest_time) <= _MAX_SKEW and programme_time > last_time - _MAX_STEP_BACK:
            time, offset = programme_time, self._offset
        else:
            time = last_time + step
            offset = self._offset = time - timestamp
        self._streams[pid] = (time, step, offset)
        self._latest_time = time
        return time


def find_outliers(timestamps: np.ndarray) -> np.ndarray:
    """Return the indices of the audio `timestamps` that lie far outside two neighbors that are consistent.

    A discontinuity moves all later timestamps, so a single one was corrupted.
    """
    previous = timestamps[:-2]
    offsets, intervals = (
        compute_pts_delta(later - previous, 0) for later in (timestamps[1:-1], timestamps[2:])
    )
    is_outside = (offsets < -_MAX_JITTER) | (offsets > intervals + _MAX_JITTER)
    is_outlier = is_outside & (intervals > 0) & (intervals <= _MAX_OUTLIER_INTERVAL)
    # Of two timestamps in the wrong order, the corrupt one has the neighbors with the more typical interval.
    for index in np.flatnonzero(is_outlier[:-1] & is_outlier[1:]).tolist():
        typical_interval = np.median(intervals[max(index - 8, 0) : index + 10])
        is_outlier[index + np.abs(intervals[index : index + 2] - typical_interval).argmax()] = False
    return np.flatnonzero(is_outlier) + 1


def unwrap_timestamps(timestamps: np.ndarray) -> np.ndarray:
    """Return the `timestamps` of one stream as a TimestampUnwrapper would map them."""
    steps = np.diff(timestamps)
    if ((steps >= -_MAX_STEP_BACK) & (steps <= _MAX_STEP_FORWARD)).all():
        return timestamps
    unwrapper = TimestampUnwrapper()
    return np.array([unwrapper.unwrap(0, timestamp) for timestamp in timestamps.tolist()], np.int64)
