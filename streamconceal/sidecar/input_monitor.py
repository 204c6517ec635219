"""Exports the analysis of a channel's input as metrics, and detects a degraded channel."""

import logging
import math
from collections import deque

import numpy as np
from prometheus_client import Counter, Gauge

from streamconceal.runtime.logs import log_event
from streamconceal.sidecar.metrics import ChannelMetrics
from streamconceal.transport.model import TS_PACKET_SIZE, Loss, LossCause
from streamconceal.transport.ts.analysis.analyzer import AnalysisCounts, TsAnalyzer
from streamconceal.transport.ts.analysis.indicators import Indicator
from streamconceal.transport.ts.analysis.tables import PidType
from streamconceal.transport.ts.packetizer import NULL_PID

_BATCH_SECONDS, _MAX_BATCH_PACKETS = 2.0, 1 << 14
_DAMAGE_WINDOW_SECONDS, _MIN_DAMAGED_SECONDS = 60, 5
_MAX_LABELED_PIDS = 256


def _read_total(metric: Counter | Gauge) -> float:
    samples = (sample for family in metric.collect() for sample in family.samples)
    return sum(sample.value for sample in samples if not sample.name.endswith("_created"))


class InputMonitor:
    def __init__(self, metrics: ChannelMetrics) -> None:
        self._metrics, self._analyzer = metrics, TsAnalyzer()
        self._chunks: list[tuple[np.ndarray, float]] = []
        self._buffered_count, self._next_analysis_time, self._next_sample_time = 0, math.inf, -math.inf
        self._labels: dict[int, tuple[str, str]] = {}
        self._missing_pid_description: str | None = None
        self._loss_count = _read_total(metrics.losses)
        self._damage_times = deque[float]()

    def feed(self, packets: np.ndarray, now: float) -> None:
        """Add `packets`, with one TS packet per row, which arrived at `now`."""
        if len(packets):
            if not self._chunks:
                self._next_analysis_time = now + _BATCH_SECONDS
            self._chunks.append((packets, now))
            self._buffered_count += len(packets)
        self.update(now)

    def update(self, now: float) -> None:
        """Call this or `feed` several times per second, also while no data arrives."""
        if now >= self._next_analysis_time or self._buffered_count >= _MAX_BATCH_PACKETS:
            self._analyze_chunks(now)
        if now >= self._next_sample_time:
            self._next_sample_time = now + 1
            if (loss_count := _read_total(self._metrics.losses)) > self._loss_count:
                self._damage_times.append(now)
            self._loss_count = loss_count
            while self._damage_times and self._damage_times[0] < now - _DAMAGE_WINDOW_SECONDS:
                self._damage_times.popleft()

    def record_loss(self, loss: Loss) -> None:
        """Count the sync errors of a framer, whose invalid packets do not reach `feed`."""
        if loss.cause in (LossCause.LOST_SYNC, LossCause.ZERO_FILL):
            is_sync_loss = loss.size != TS_PACKET_SIZE
            self._count_errors(Indicator.SYNC_LOSS, is_sync_loss)
            self._count_errors(Indicator.SYNC_BYTE, 1 + is_sync_loss)

    def check_degradation(self) -> str | None:
        """Return the cause of an impairment that does not stop the channel. This method is thread-safe."""
        if not _read_total(self._metrics.output_connected):
            return "the SRT output has no peer"
        if (damaged_seconds := len(self._damage_times)) >= _MIN_DAMAGED_SECONDS:
            return f"the input lost data in {damaged_seconds} of the last {_DAMAGE_WINDOW_SECONDS} s"
        if _read_total(self._metrics.backup_active):
            return "the backup input is active"
        return self._missing_pid_description

    def _analyze_chunks(self, now: float) -> None:
        chunks, self._chunks, self._buffered_count = self._chunks, [], 0
        # One more call counts the packets that the analyzer retains, in case no others follow.
        self._next_analysis_time = now + _BATCH_SECONDS if chunks else math.inf
        arrays = [np.empty((0, TS_PACKET_SIZE), np.uint8), *(packets for packets, _ in chunks)]
        arrival_times = np.repeat([0.0, *(time for _, time in chunks)], [len(array) for array in arrays])
        self._export_counts(self._analyzer.analyze(np.concatenate(arrays), arrival_times))

    def _count_errors(self, indicator: Indicator, count: int) -> None:
        if count:
            self._metrics.tr101290_errors.labels(indicator.priority, indicator).inc(count)

    def _export_counts(self, counts: AnalysisCounts) -> None:
        metrics, pid_types, missing_pids = (
            self._metrics,
            self._analyzer.pid_types,
            self._analyzer.missing_pids,
        )
        for indicator, count in counts.errors.items():
            self._count_errors(indicator, count)
        log_event("input_analyzed", logging.DEBUG, packets=counts.packets, errors=+counts.errors)
        self._update_labels(counts)
        for pid, count in counts.packets.items():
            labels = self._labels.get(pid) or ("other", "other")
            metrics.pid_packets.labels(*labels).inc(count)
            metrics.pid_lost_packets.labels(*labels).inc(counts.lost_packets[pid])
        for pid_type in (PidType.VIDEO, PidType.AUDIO):
            metrics.missing_pids.labels(pid_type).set(sum(pid_types[pid] == pid_type for pid in missing_pids))
        self._missing_pid_description = next(
            (f"{pid_types[pid]} PID {pid} has no packets" for pid in missing_pids), None
        )

    def _update_labels(self, counts: AnalysisCounts) -> None:
        """Label the declared PIDs that have had packets, and remove the series of obsolete labels."""
        type_names: dict[int, str] = {NULL_PID: "null", **self._analyzer.pid_types}
        pids = [pid for pid in {**self._labels, **counts.packets} if pid in type_names][:_MAX_LABELED_PIDS]
        labels = {pid: (str(pid), type_names[pid]) for pid in pids}
        for obsolete_labels in set(self._labels.values()) - set(labels.values()):
            self._metrics.pid_packets.remove(*obsolete_labels)
            self._metrics.pid_lost_packets.remove(*obsolete_labels)
        self._labels = labels
