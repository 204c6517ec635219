"""Counts the TR 101 290 errors of a live multiplex, and the packets and losses of each PID."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.analysis.indicators import Indicator
from streamconceal.transport.ts.analysis.tables import PidType, TableChecker
from streamconceal.transport.ts.analysis.timing import (
    MISSING_PCR_SECONDS,
    IntervalTimer,
    PcrChecker,
    StreamClock,
    read_pcrs_by_pid,
)
from streamconceal.transport.ts.continuity import ContinuityChecker, has_discontinuity_indicator
from streamconceal.transport.ts.packetizer import NULL_PID
from streamconceal.transport.ts.packets import SYNC_BYTE, read_pids
from streamconceal.transport.ts.pes import NO_TIMESTAMP, read_dts_values
from streamconceal.transport.ts.psi import PAT_PID
from streamconceal.transport.ts.tr101290 import PID_INTERVAL, TABLE_INTERVAL

_MAX_INTERVALS = {
    Indicator.PAT: TABLE_INTERVAL,
    Indicator.PMT: TABLE_INTERVAL,
    Indicator.PID: PID_INTERVAL,
    Indicator.PTS: 0.7,
    Indicator.PCR_REPETITION: MISSING_PCR_SECONDS,
    # The standard sets no interval for the CAT.
    Indicator.CAT: PID_INTERVAL,
}
_SYNCS_TO_LOCK = 5
# Corrupt headers can name any PID, so the number of PIDs that no table declares is limited.
_MAX_UNDECLARED_PIDS = 64
_NO_EVENTS = np.empty(0)


@dataclass
class AnalysisCounts:
    errors: Counter[Indicator] = field(default_factory=Counter)
    packets: Counter[int] = field(default_factory=Counter)
    lost_packets: Counter[int] = field(default_factory=Counter)
    """The lost packets of each PID, modulo 16 per gap."""


class TsAnalyzer:
    """An analyzer without I/O or a clock. Its cost is mostly per call, so use batches of a second or more."""

    def __init__(self) -> None:
        self._tables = TableChecker()
        self._clock: StreamClock | None = None
        self._retained = np.empty((0, TS_PACKET_SIZE), np.uint8), np.empty(0)
        """The packets after the last PCR, and their arrival times."""
        self._continuity_checkers = defaultdict[int, ContinuityChecker](ContinuityChecker)
        self._pcr_checkers = defaultdict[int, PcrChecker](PcrChecker)
        self._timers: dict[tuple[Indicator, int], IntervalTimer] = {}
        self._packet_count = 0
        self._is_synchronized, self._sync_history = True, b""
        self._has_null_packets = self._is_scrambled = False

    @property
    def pid_types(self) -> dict[int, PidType]:
        """The fixed table PIDs, and those that the current PAT and PMTs declare."""
        return self._tables.pid_types

    @property
    def missing_pids(self) -> list[int]:
        """The declared video and audio PIDs that have had no packet for PID_INTERVAL."""
        return [
            pid for (name, pid), timer in self._timers.items() if name == Indicator.PID and timer.is_expired
        ]

    def analyze(self, packets: np.ndarray, arrival_times: np.ndarray) -> AnalysisCounts:
        """Return the new counts. The packets after the last PCR are counted by the next call."""
        is_flush = not len(packets)
        packets = np.concatenate([self._retained[0], packets])
        arrival_times = np.concatenate([self._retained[1], arrival_times])
        counts = AnalysisCounts()
        if not len(packets):
            return counts
        self._clock = self._clock or StreamClock(arrival_times[0])
        is_valid = (packets[:, 0] == SYNC_BYTE) & (packets[:, 1] < 0x80)
        times = self._clock.assign_times(
            {} if is_flush else read_pcrs_by_pid(packets, is_valid), arrival_times
        )
        self._retained = packets[len(times) :], arrival_times[len(times) :]
        packets, is_valid = packets[: len(times)], is_valid[: len(times)]
        self._check_sync(packets[:, 0] == SYNC_BYTE, counts.errors)
        counts.errors[Indicator.TRANSPORT] = int(np.count_nonzero(~is_valid & (packets[:, 0] == SYNC_BYTE)))
        events = self._check_pids(packets, is_valid, counts)
        for pid, pcrs in read_pcrs_by_pid(packets, is_valid).items():
            if pid in self._tables.pcr_pids:
                events[Indicator.PCR_REPETITION, pid] = pcrs.indices
                counts.errors += self._pcr_checkers[pid].count_errors(
                    pcrs, self._packet_count, times, has_null_packets=self._has_null_packets
                )
        self._check_intervals({key: times[indices] for key, indices in events.items()}, times, counts.errors)
        self._packet_count += len(packets)
        return counts

    def _check_sync(self, has_sync: np.ndarray, errors: Counter[Indicator]) -> None:
        """Two consecutive wrong sync bytes are a sync loss, which lasts until five correct ones."""
        flags, position = self._sync_history + has_sync.tobytes(), len(self._sync_history)
        while position < len(flags):
            pattern = b"\0\0" if self._is_synchronized else b"\1" * _SYNCS_TO_LOCK
            start = flags.find(pattern, max(position - len(pattern) + 1, 0))
            end = len(flags) if start < 0 else start + len(pattern)
            if self._is_synchronized:
                errors[Indicator.SYNC_BYTE] += flags.count(0, position, end)
                errors[Indicator.SYNC_LOSS] += start >= 0
            self._is_synchronized, position = self._is_synchronized ^ (start >= 0), end
        self._sync_history = flags[-_SYNCS_TO_LOCK:]

    def _check_pids(
        self, packets: np.ndarray, is_valid: np.ndarray, counts: AnalysisCounts
    ) -> dict[tuple[Indicator, int], np.ndarray]:
        """Check each PID, and return the packet indices of the events that must recur."""
        headers, events = packets[:, :6].copy(), {}
        pids = np.where(is_valid, read_pids(headers), -1)
        is_counted = (headers[:, 3] & 0x10 != 0) | has_discontinuity_indicator(headers)
        is_scrambled = (headers[:, 3] >= 0x80) & (pids != NULL_PID) & is_valid
        self._is_scrambled = bool(is_scrambled.any())
        packet_counts = np.bincount(pids[is_valid])
        # The PAT has the lowest PID, so the PMTs that it declares are checked in the same call.
        for pid in np.flatnonzero(packet_counts).tolist():
            counts.packets[pid] = int(packet_counts[pid])
            if pid == NULL_PID:
                self._has_null_packets = True
                continue
            if not self._should_check(pid):
                continue
            indices = events[Indicator.PID, pid] = np.flatnonzero(pids == pid)
            if not len(indices := indices[is_counted[indices]]):
                continue
            indices, follows_gap = self._check_continuity(pid, packets, headers, indices, counts)
            is_clear = ~is_scrambled[indices]
            if self.pid_types.get(pid) == PidType.TABLE:
                indices, indicator = indices[is_clear], Indicator.PAT if pid == PAT_PID else Indicator.PMT
                if pid == PAT_PID or pid in self._tables.pmt_pids:
                    counts.errors[indicator] += len(is_clear) - len(indices)
                events[indicator, pid] = indices[
                    self._tables.check_sections(pid, packets[indices], follows_gap[is_clear], counts.errors)
                ]
            elif self.pid_types.get(pid) != PidType.DATA:
                # A scrambled packet may have a PTS that cannot be read.
                has_pts, is_start = ~is_clear, headers[indices, 1] & 0x40 != 0
                has_pts[is_start] |= read_dts_values(packets[indices[is_start]]) != NO_TIMESTAMP
                events[Indicator.PTS, pid] = indices[has_pts]
        return events

    def _should_check(self, pid: int) -> bool:
        checkers = self._continuity_checkers
        return (
            pid in self.pid_types
            or pid in checkers
            or len(checkers) < len(self.pid_types) + _MAX_UNDECLARED_PIDS
        )

    def _check_continuity(
        self, pid: int, packets: np.ndarray, headers: np.ndarray, indices: np.ndarray, counts: AnalysisCounts
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `indices` without duplicate packets, and a mask of those that follow a gap."""
        offsets = (self._packet_count + indices) * TS_PACKET_SIZE
        result = self._continuity_checkers[pid].check(packets, indices, headers[indices], offsets)
        counts.errors[Indicator.CONTINUITY] += int(np.count_nonzero(result.missing_counts))
        counts.lost_packets[pid] = int(result.missing_counts.sum())
        return indices[~result.is_duplicate], result.missing_counts[~result.is_duplicate] > 0

    def _check_intervals(
        self, events: dict[tuple[Indicator, int], np.ndarray], times: np.ndarray, errors: Counter[Indicator]
    ) -> None:
        tables, timers, now = self._tables, {}, times[-1]
        media_pids = [pid for pid, name in tables.pid_types.items() if name in (PidType.VIDEO, PidType.AUDIO)]
        for indicator, pids in (
            (Indicator.PAT, [PAT_PID]),
            (Indicator.PMT, tables.pmt_pids),
            (Indicator.PCR_REPETITION, tables.pcr_pids),
            (Indicator.PID, media_pids),
            (Indicator.PTS, media_pids),
            (Indicator.CAT, [NULL_PID] if self._is_scrambled and not tables.has_cat else []),
        ):
            for key in ((indicator, pid) for pid in pids):
                event_times = events.get(key, _NO_EVENTS)
                # A table may have declared the PID at any time in this batch.
                start_time = event_times[0] if len(event_times) else now
                timers[key] = self._timers.get(key) or IntervalTimer(_MAX_INTERVALS[indicator], start_time)
                errors[indicator] += timers[key].count_timeouts(event_times, now)
        self._timers = timers
