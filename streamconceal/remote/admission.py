"""Prediction of completion times, so that workers spend no time on jobs that will miss their deadlines."""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_high

from streamconceal.remote.headers import JobHeader
from streamconceal.remote.scheduler import PeerId, QueuedJob
from streamconceal.remote.wire import Lane

# The fractions of a job's deadline that are reserved for the return trip and for prediction errors. The
# first is larger, so that an admitted job is rarely rejected later.
_ADMISSION_MARGIN, _QUEUE_MARGIN = 0.15, 0.05
_HISTORY_LENGTH, _MIN_CONCLUSIVE_SAMPLES = 9, 3
_PROBE_INTERVAL_SECONDS = 1.0
_MAX_JOB_CLASSES = 256


@dataclass
class _ServiceTimes:
    """The recent times from dispatch to result for one class of jobs."""

    samples: deque[float] = field(default_factory=lambda: deque(maxlen=_HISTORY_LENGTH))
    last_sample_time: float = -math.inf


@dataclass
class _Assignment:
    worker: PeerId
    header: JobHeader
    start_time: float
    has_response: bool = False


def _classify_job(header: JobHeader) -> Hashable:
    layout = header.layout
    return (
        header.options,
        layout.total_bytes.bit_length(),
        bool(layout.reference_times),
        layout.all_lost,
        layout.is_drifted,
    )


class AdmissionController:
    def __init__(self) -> None:
        self._service_times: dict[Hashable, _ServiceTimes] = {}
        self._assignments: dict[int, _Assignment] = {}
        """The jobs that occupy a worker, by job ID. An expired job does so until the worker is ready."""

    def record_dispatch(self, worker: PeerId, queued_job: QueuedJob, now: float) -> None:
        self._assignments[queued_job.id] = _Assignment(worker, queued_job.header, now)

    def record_response(self, worker: PeerId, job_id: int, now: float, *, is_result: bool) -> None:
        assignment = self._assignments.get(job_id)
        if assignment is None or assignment.worker != worker or assignment.has_response:
            return
        assignment.has_response = True
        if is_result:
            job_class = _classify_job(assignment.header)
            service_times = self._service_times.pop(job_class, _ServiceTimes())
            service_times.samples.append(now - assignment.start_time)
            service_times.last_sample_time = now
            if len(self._service_times) == _MAX_JOB_CLASSES:
                del self._service_times[next(iter(self._service_times))]
            self._service_times[job_class] = service_times

    def record_credit(self, worker: PeerId, lane: Lane) -> None:
        """End one assignment of `worker`, preferably one that has a response."""
        candidates = [
            (not assignment.has_response, job_id)
            for job_id, assignment in self._assignments.items()
            if assignment.worker == worker and assignment.header.lane == lane
        ]
        if candidates:
            del self._assignments[min(candidates)[1]]

    def remove_worker(self, worker: PeerId) -> None:
        self._assignments = {key: item for key, item in self._assignments.items() if item.worker != worker}

    def find_late_jobs(
        self, lane: Lane, pending_jobs: Sequence[QueuedJob], credit_count: int, now: float
    ) -> Iterator[QueuedJob]:
        """Simulate the dispatch of `pending_jobs` in order, and yield those that would finish too late."""
        ready_times = [now] * credit_count + [
            now if item.has_response else max(now, item.start_time + self._estimate_seconds(item.header))
            for item in self._assignments.values()
            if item.header.lane == lane
        ]
        heapq.heapify(ready_times)
        for queued_job in pending_jobs:
            header = queued_job.header
            if header.deadline is None or not ready_times:
                return
            end_time = ready_times[0] + self._estimate_seconds(header)
            if credit_count:
                is_late = now + self._estimate_min_seconds(header, now) > queued_job.deadline
            else:
                margin = _QUEUE_MARGIN if queued_job.is_admitted else _ADMISSION_MARGIN
                is_late = end_time > queued_job.deadline - margin * header.deadline
            if is_late:
                yield queued_job
            else:
                heapq.heapreplace(ready_times, end_time)
                queued_job.is_admitted, credit_count = True, max(credit_count - 1, 0)

    def _estimate_seconds(self, header: JobHeader) -> float:
        service_times = self._service_times.get(_classify_job(header))
        return _limit_to_budget(median_high(service_times.samples), header) if service_times else 0.0

    def _estimate_min_seconds(self, header: JobHeader, now: float) -> float:
        """Return the best case for an idle worker. It is 0 if the samples are old, to renew them."""
        service_times = self._service_times.get(_classify_job(header))
        if (
            service_times is None
            or len(service_times.samples) < _MIN_CONCLUSIVE_SAMPLES
            or now - service_times.last_sample_time > _PROBE_INTERVAL_SECONDS
        ):
            return 0.0
        return _limit_to_budget(min(service_times.samples), header)


def _limit_to_budget(seconds: float, header: JobHeader) -> float:
    """A worker selects a method that fits the job's time budget."""
    return seconds if header.budget is None else min(seconds, header.budget)
