"""Stream time, repetition intervals and PCR checks."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.ts.analysis.indicators import Indicator
from streamconceal.transport.ts.continuity import has_discontinuity_indicator
from streamconceal.transport.ts.packetizer import PCR_PER_TICK, PCR_WRAP, read_pcrs
from streamconceal.transport.ts.packets import read_pids

MISSING_PCR_SECONDS = 0.5
"""`PcrChecker` counts shorter intervals. A longer one is counted by a timer, even if no PCR follows."""
_PCR_FREQUENCY = PCR_PER_TICK * TICKS_PER_SECOND
_MAX_PCR_SECONDS, _PCR_TOLERANCE_SECONDS = 0.1, 500e-9
_MAX_JITTER_SECONDS = 0.5
_MIN_RATE_INTERVALS, _MAX_RATE_INTERVALS, _MIN_REGULAR_FRACTION = 8, 64, 0.8


class PcrSamples(NamedTuple):
    indices: np.ndarray
    values: np.ndarray
    is_discontinuity: np.ndarray

    def compute_steps(self, previous_value: int) -> np.ndarray:
        """Return the seconds from each PCR's predecessor, modulo the PCR's period."""
        return np.diff(self.values, prepend=previous_value) % PCR_WRAP / _PCR_FREQUENCY


def read_pcrs_by_pid(packets: np.ndarray, is_valid: np.ndarray) -> dict[int, PcrSamples]:
    indices, values = read_pcrs(packets)
    indices, values = indices[is_valid[indices]], values[is_valid[indices]]
    headers = packets[indices, :6]
    pids, columns = read_pids(headers), (indices, values, has_discontinuity_indicator(headers))
    return {pid: PcrSamples(*(column[pids == pid] for column in columns)) for pid in set(pids.tolist())}


class StreamClock:
    """Packet times from one PID's PCRs, so that network jitter and a fast pipe change no interval.

    Arrival times bridge a PCR discontinuity, and replace missing PCRs.
    """

    def __init__(self, arrival_time: float) -> None:
        self._pid = self._pcr = -1
        self._pcr_time, self._pcr_arrival_time, self._end_time = 0.0, arrival_time, 0.0

    def assign_times(self, pcrs_by_pid: dict[int, PcrSamples], arrival_times: np.ndarray) -> np.ndarray:
        """Return the times of the packets up to the last PCR. The next call must start with the others."""
        if pcrs_by_pid:
            times = self._interpolate_pcrs(pcrs_by_pid, arrival_times)
        else:
            times = self._pcr_time + arrival_times - self._pcr_arrival_time
        times = np.maximum(times, self._end_time)
        self._end_time = times[-1]
        return times

    def _interpolate_pcrs(self, pcrs_by_pid: dict[int, PcrSamples], arrival_times: np.ndarray) -> np.ndarray:
        is_same_pid = self._pid in pcrs_by_pid
        if not is_same_pid:
            self._pid = max(pcrs_by_pid, key=lambda pid: len(pcrs_by_pid[pid].indices))
        pcrs = pcrs_by_pid[self._pid]
        steps = pcrs.compute_steps(self._pcr)
        arrival_steps = np.diff(arrival_times[pcrs.indices], prepend=self._pcr_arrival_time)
        is_continuous = ~pcrs.is_discontinuity & (steps <= arrival_steps + _MAX_JITTER_SECONDS)
        is_continuous[0] &= is_same_pid
        steps = np.where(is_continuous, steps, arrival_steps * (arrival_steps > _MAX_JITTER_SECONDS))
        pcr_times = np.maximum(self._pcr_time + np.cumsum(steps), self._end_time)
        self._pcr, self._pcr_time = pcrs.values[-1], pcr_times[-1]
        self._pcr_arrival_time = arrival_times[pcrs.indices[-1]]
        return np.interp(np.arange(pcrs.indices[-1] + 1), [-1, *pcrs.indices], [self._end_time, *pcr_times])


class IntervalTimer:
    """Counts each interval without an event that exceeds `max_interval` once, as soon as it does."""

    def __init__(self, max_interval: float, start_time: float) -> None:
        self._max_interval, self._last_time = max_interval, start_time
        self.is_expired = False

    def count_timeouts(self, event_times: np.ndarray, now: float) -> int:
        times = np.concatenate([[self._last_time], event_times, [now]])
        is_timeout = times[1:] - times[:-1] > self._max_interval + _PCR_TOLERANCE_SECONDS
        count = np.count_nonzero(is_timeout[self.is_expired :])
        self._last_time, self.is_expired = times[-2], bool(is_timeout[-1])
        return int(count)


class PcrChecker:
    """The PCR state of one PID."""

    def __init__(self) -> None:
        self._previous: tuple[int, int, float] | None = None
        """The value, the packet number and the time of the last PCR."""
        self._packet_durations = np.empty(0)

    def count_errors(
        self, pcrs: PcrSamples, first_packet_number: int, times: np.ndarray, *, has_null_packets: bool
    ) -> Counter[Indicator]:
        numbers, pcr_times = first_packet_number + pcrs.indices, times[pcrs.indices]
        value, number, time = self._previous or (pcrs.values[0], numbers[0], pcr_times[0])
        self._previous = pcrs.values[-1], numbers[-1], pcr_times[-1]
        steps, intervals = pcrs.compute_steps(value), np.diff(pcr_times, prepend=time)
        is_jump = steps > _MAX_PCR_SECONDS
        is_late = is_jump & (intervals > _MAX_PCR_SECONDS) & (intervals <= MISSING_PCR_SECONDS)
        errors = Counter[Indicator]()
        errors[Indicator.PCR_REPETITION] = int(np.count_nonzero(is_late))
        errors[Indicator.PCR_DISCONTINUITY] = int(np.count_nonzero(is_jump & ~pcrs.is_discontinuity))
        if has_null_packets:
            is_measurable = ~is_jump & ~pcrs.is_discontinuity & (steps > 0)
            packet_counts = np.diff(numbers, prepend=number)[is_measurable]
            errors[Indicator.PCR_ACCURACY] = self._count_inaccurate_steps(steps[is_measurable], packet_counts)
        return errors

    def _count_inaccurate_steps(self, steps: np.ndarray, packet_counts: np.ndarray) -> int:
        """Compare `steps` with the multiplex rate. Accuracy is undefined if that rate is variable."""
        durations = np.concatenate([self._packet_durations[-_MAX_RATE_INTERVALS:], steps / packet_counts])
        self._packet_durations = durations
        if len(durations) < _MIN_RATE_INTERVALS or not len(steps):
            return 0
        duration = np.median(durations)
        expected_counts = np.round(steps / duration)
        if np.mean(abs(durations / duration - 1) * packet_counts.max() < 0.5) < _MIN_REGULAR_FRACTION:
            return 0
        # An interval with lost or surplus packets says nothing about the PCR.
        is_inaccurate = abs(steps - expected_counts * duration) > _PCR_TOLERANCE_SECONDS
        return int(np.count_nonzero(is_inaccurate & (expected_counts == packet_counts)))
