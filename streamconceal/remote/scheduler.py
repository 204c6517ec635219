"""Assignment of jobs to workers, without I/O or clock access.

A running job cannot be preempted, so deadline order alone would let an hour of offline work block a live
stream. Live and bulk jobs therefore use separate lanes, each with its own queue, limits and worker credit.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from streamconceal.remote.capabilities import Feature, WorkerCapabilities
from streamconceal.remote.headers import JobHeader
from streamconceal.remote.limits import MAX_WORKER_CREDIT, BrokerLimits
from streamconceal.remote.wire import ErrorCode, Lane, MessagePart, ProtocolError

PeerId = bytes
_AFFINITY_WAIT_SECONDS, _AFFINITY_WAIT_FRACTION = 0.02, 0.25
"""The longest wait for the worker that caches a job's pictures while another one is available: about the time
to resend them, and a fraction of the time to the deadline.
"""


@dataclass(eq=False)
class QueuedJob:
    id: int
    """The job ID that the broker assigns. The IDs of different clients may collide."""
    client: PeerId
    header: JobHeader
    parts: Sequence[MessagePart]
    size: int
    arrival_time: float
    deadline: float
    worker: PeerId | None = None
    attempt_count: int = 0
    is_admitted: bool = False
    """Whether the job has been predicted to meet its deadline."""
    affinity_deadline: float = math.inf
    """The time at which the job stops waiting for the worker that caches its pictures."""

    @property
    def is_batchable(self) -> bool:
        # A job that crashes workers must not use up the attempts of others.
        return self.header.is_batchable and self.attempt_count == 0


class JobScheduler:
    """A job queue. Each accepted job is removed exactly once, by `finish`, `expire` or `remove_peer`."""

    def __init__(self, limits: BrokerLimits) -> None:
        self._limits = limits
        self._job_ids = count()
        self._jobs: dict[int, QueuedJob] = {}
        self._credits: dict[Lane, list[PeerId]] = {lane: [] for lane in Lane}
        self._worker_ids: dict[PeerId, str] = {}
        self._capabilities: dict[PeerId, WorkerCapabilities] = {}
        self._exclusive_lanes: set[tuple[PeerId, Lane]] = set()
        """The worker lanes whose latest job was not batchable."""
        self._affinities: dict[PeerId, str] = {}
        """For each client, the ID of the worker that last received pictures to cache."""

    def add_worker(self, worker: PeerId, worker_id: str, capabilities: WorkerCapabilities) -> None:
        """Register the connection `worker`. The connections with one `worker_id` share a load and a cache."""
        self._worker_ids[worker], self._capabilities[worker] = worker_id, capabilities

    def get_capabilities(self, worker: PeerId) -> WorkerCapabilities:
        return self._capabilities.get(worker, WorkerCapabilities())

    def set_affinity(self, client: PeerId, worker: PeerId) -> None:
        self._affinities[client] = self._get_worker_id(worker)

    def submit(self, client: PeerId, header: JobHeader, parts: Sequence[MessagePart], now: float) -> None:
        size = header.layout.total_bytes
        if cause := self._check_capacity(client, header.lane, size):
            raise ProtocolError(cause, ErrorCode.BUSY, header.id)
        deadline = math.inf if header.deadline is None else now + header.deadline
        job_id = next(self._job_ids)
        self._jobs[job_id] = QueuedJob(job_id, client, header, parts, size, now, deadline)

    def add_credit(self, worker: PeerId, lane: Lane) -> None:
        if self._credits[lane].count(worker) >= MAX_WORKER_CREDIT:
            raise ProtocolError(f"a worker may grant at most {MAX_WORKER_CREDIT} credits per lane")
        self._credits[lane].append(worker)

    def count_credits(self, lane: Lane) -> int:
        """Return the number of pending jobs that workers could accept now."""
        is_batchable = all(job.is_batchable for job in self.get_pending_jobs(lane))
        return sum(
            self._credits[lane].count(worker)
            if is_batchable or self.get_capabilities(worker).batch_size == 1
            else 1
            for worker in self._find_available_workers(lane, is_batchable)
        )

    def assign_jobs(self) -> Iterator[tuple[PeerId, QueuedJob]]:
        """Assign jobs by earliest deadline, then by arrival, to the least loaded worker that can run them."""
        for lane, credits in self._credits.items():
            for queued_job in self.get_pending_jobs(lane) if credits else ():
                # Later jobs wait too, or their batches could keep every worker from becoming idle.
                if not (workers := self._find_available_workers(lane, queued_job.is_batchable)):
                    break
                if worker := self._select_worker(queued_job, workers):
                    if queued_job.is_batchable:
                        self._exclusive_lanes.discard((worker, lane))
                    else:
                        self._exclusive_lanes.add((worker, lane))
                    queued_job.worker, queued_job.affinity_deadline = worker, math.inf
                    queued_job.attempt_count += 1
                    credits.remove(worker)
                    yield worker, queued_job

    def expire_affinities(self, now: float) -> list[QueuedJob]:
        """Remove and return the compact jobs that their clients should resend in full, for another worker."""
        expired_jobs = []
        for lane in Lane:
            has_expired_wait = False
            for job in self.get_pending_jobs(lane):
                if not (
                    job.header.layout.is_compact and self._find_available_workers(lane, job.is_batchable)
                ):
                    job.affinity_deadline = math.inf
                elif self._affinities.get(job.client) not in self._worker_ids.values():
                    expired_jobs.append(job)
                elif job.affinity_deadline <= now and not has_expired_wait:
                    # One job may be enough to occupy the other worker.
                    expired_jobs.append(job)
                    has_expired_wait = True
                elif not now < job.affinity_deadline < math.inf:
                    wait_seconds = min(_AFFINITY_WAIT_SECONDS, _AFFINITY_WAIT_FRACTION * (job.deadline - now))
                    job.affinity_deadline = now + wait_seconds
        return self._finish_all(expired_jobs)

    def find_assigned_job(self, worker: PeerId, job_id: int) -> QueuedJob | None:
        """Return job `job_id`, or None if it has expired, was reassigned, or its client has disconnected."""
        queued_job = self._jobs.get(job_id)
        return queued_job if queued_job and queued_job.worker == worker else None

    def finish(self, queued_job: QueuedJob) -> None:
        del self._jobs[queued_job.id]

    def expire(self, now: float) -> list[QueuedJob]:
        return self._finish_all([job for job in self._jobs.values() if job.deadline <= now])

    def remove_peer(self, peer: PeerId, *, is_graceful: bool = False) -> list[QueuedJob]:
        """Remove `peer`. Return a client's jobs, or a worker's jobs that have reached `max_attempts`.

        A graceful stop does not count as an attempt.
        """
        for states in (self._worker_ids, self._capabilities, self._affinities):
            states.pop(peer, None)
        self._exclusive_lanes -= {(peer, lane) for lane in Lane}
        for credits in self._credits.values():
            credits[:] = [worker for worker in credits if worker != peer]
        finished_jobs = []
        for queued_job in self._jobs.values():
            if is_graceful and queued_job.worker == peer:
                queued_job.attempt_count -= 1
            if queued_job.client == peer or (
                queued_job.worker == peer and queued_job.attempt_count >= self._limits.max_attempts
            ):
                finished_jobs.append(queued_job)
            elif queued_job.worker == peer:
                queued_job.worker = None
        return self._finish_all(finished_jobs)

    def get_next_deadline(self) -> float:
        return min(
            (min(job.deadline, job.affinity_deadline) for job in self._jobs.values()), default=math.inf
        )

    def get_pending_jobs(self, lane: Lane) -> list[QueuedJob]:
        """Return the unassigned jobs in dispatch order."""
        pending_jobs = [job for job in self._jobs.values() if job.worker is None and job.header.lane == lane]
        return sorted(pending_jobs, key=lambda job: (job.deadline, job.id))

    def get_jobs(self, lane: Lane) -> list[QueuedJob]:
        return [job for job in self._jobs.values() if job.header.lane == lane]

    def _find_available_workers(self, lane: Lane, is_batchable: bool) -> list[PeerId]:
        """A worker that batches grants several credits. Only batchable jobs may share it."""
        return [
            worker
            for worker, credit_count in Counter(self._credits[lane]).items()
            if credit_count >= self.get_capabilities(worker).batch_size
            or (is_batchable and (worker, lane) not in self._exclusive_lanes)
        ]

    def _select_worker(self, queued_job: QueuedJob, workers: Sequence[PeerId]) -> PeerId | None:
        layout, affinity = queued_job.header.layout, self._affinities.get(queued_job.client)
        if layout.is_compact:
            workers = [
                worker for worker in workers if Feature.CACHE in self.get_capabilities(worker).features
            ]
        if layout.cached_keys:
            workers = [worker for worker in workers if self._get_worker_id(worker) == affinity]
        load = Counter(self._get_worker_id(job.worker) for job in self._jobs.values() if job.worker)
        return min(
            workers,
            key=lambda worker: (load[self._get_worker_id(worker)], self._get_worker_id(worker) != affinity),
            default=None,
        )

    def _get_worker_id(self, worker: PeerId) -> str:
        return self._worker_ids.get(worker) or worker.hex()

    def _check_capacity(self, client: PeerId, lane: Lane, size: int) -> str | None:
        limits, lane_jobs = self._limits, self.get_jobs(lane)
        if sum(job.client == client for job in lane_jobs) >= limits.client_credit:
            return f"a client may have at most {limits.client_credit} outstanding {lane} jobs"
        if (
            len(lane_jobs) >= limits.queue_jobs
            or sum(job.size for job in lane_jobs) + size > limits.queue_bytes
        ):
            return f"the broker's {lane} queue is full"
        return None

    def _finish_all(self, queued_jobs: list[QueuedJob]) -> list[QueuedJob]:
        for queued_job in queued_jobs:
            self.finish(queued_job)
        return queued_jobs
