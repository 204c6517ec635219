"""The jobs that a worker has received in one lane, and their grouping into batches, without clock access."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from streamconceal.concealment.job import ConcealmentJob
from streamconceal.remote.headers import JobHeader

_DEADLINE_FRACTION = 0.8
"""The fraction of the time to a deadline that a batch may take. The remainder covers the return trip."""
_MAX_BATCH_CLASSES = 256


@dataclass(eq=False)
class ReceivedJob:
    header: JobHeader
    job: ConcealmentJob
    stream_id: str | None
    session: int
    deadline: float = math.inf

    @property
    def batch_class(self) -> Hashable:
        return self.header.options, self.header.layout.plane_shapes


class BatchQueue:
    """A batch consists of the jobs that arrived during the previous one, so no job waits for others."""

    def __init__(self) -> None:
        self.jobs: list[ReceivedJob] = []
        self._job_seconds: dict[Hashable, float] = {}

    def pop_batch(self, now: float) -> list[ReceivedJob]:
        """Return the job with the earliest deadline, and as many similar ones as that deadline allows."""
        self.jobs.sort(key=lambda job: job.deadline)
        batch = [first_job := self.jobs[0]]
        job_seconds = self._job_seconds.get(first_job.batch_class, 0.0)
        for job in self.jobs[1:] if first_job.header.is_batchable else ():
            if (len(batch) + 1) * job_seconds > _DEADLINE_FRACTION * (first_job.deadline - now):
                break
            if job.header.is_batchable and job.batch_class == first_job.batch_class:
                batch.append(job)
        self.jobs = [job for job in self.jobs if job not in batch]
        return batch

    def record_duration(self, batch: Sequence[ReceivedJob], seconds: float) -> None:
        batch_class, job_seconds = batch[0].batch_class, seconds / len(batch)
        if len(self._job_seconds) == _MAX_BATCH_CLASSES:
            self._job_seconds.clear()
        self._job_seconds[batch_class] = (job_seconds + self._job_seconds.get(batch_class, job_seconds)) / 2
