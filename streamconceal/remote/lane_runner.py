"""Runs the jobs of one lane of a worker, in batches, on a separate thread."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult
from streamconceal.errors import InputError
from streamconceal.remote.batch_queue import BatchQueue, ReceivedJob
from streamconceal.remote.headers import JobOptions, parse_job
from streamconceal.remote.limits import MAX_PAYLOAD_BYTES
from streamconceal.remote.serialization import CacheMissError, list_pictures, pack_result, unpack_job
from streamconceal.remote.stream_cache import StreamCache
from streamconceal.remote.wire import ErrorCode, Lane, Message, make_error_message
from streamconceal.remote.worker_metrics import WorkerMetrics
from streamconceal.runtime.logs import log_warning

ConcealCallback = Callable[[Sequence[ConcealmentJob], JobOptions, float | None], Sequence[ConcealmentResult]]
"""A callback that conceals a batch. The last argument is the time budget in seconds of a single job."""


class LaneRunner:
    def __init__(
        self,
        lane: Lane,
        conceal: ConcealCallback,
        cache: StreamCache,
        metrics: WorkerMetrics,
        on_response: Callable[[], None],
    ) -> None:
        self._lane, self._conceal, self._cache = lane, conceal, cache
        self._metrics, self._on_response = metrics, on_response
        self._queue, self._condition, self._is_closed = BatchQueue(), threading.Condition(), False
        self.responses: SimpleQueue[tuple[int, Message]] = SimpleQueue()
        """Exactly one response for each submitted job, with the job's session."""
        self.batch_start_time: float | None = None
        threading.Thread(target=self._run, name=f"{lane}-lane", daemon=True).start()

    def submit(self, message: Message, session: int) -> None:
        """Unpack and queue a job. This runs in order of arrival: a job may use the pictures of the last."""
        try:
            received_job = self._unpack_message(message, session)
        except Exception as error:
            self._send_response(session, self._make_error_response(message.id, error))
            return
        with self._condition:
            self._queue.jobs.append(received_job)
            self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def _unpack_message(self, message: Message, session: int) -> ReceivedJob:
        header = parse_job(message, MAX_PAYLOAD_BYTES)
        deadline, layout = (
            math.inf if header.deadline is None else time.monotonic() + header.deadline,
            header.layout,
        )
        if message.fields.get("stream") is None:
            return ReceivedJob(header, unpack_job(message, layout), None, session, deadline)
        stream_id = message.get_string("stream")
        job = unpack_job(message, layout, partial(self._cache.get_picture, stream_id))
        for key, planes in zip(layout.picture_keys, list_pictures(job), strict=False):
            if key is not None and key not in layout.cached_keys:
                self._cache.store_picture(stream_id, key, planes)
        return ReceivedJob(header, job, stream_id, session, deadline)

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue.jobs or self._is_closed)
                if self._is_closed:
                    return
                batch = self._queue.pop_batch(now := time.monotonic())
            if batch[0].deadline <= now:
                error = make_error_message(batch[0].header.id, ErrorCode.DEADLINE, "the deadline passed")
                self._send_response(batch[0].session, error)
            else:
                self._run_batch(batch)

    def _run_batch(self, batch: Sequence[ReceivedJob]) -> None:
        self.batch_start_time = start_time = time.monotonic()
        responses = self._compute_responses(batch)
        self.batch_start_time, seconds = None, time.monotonic() - start_time
        self._queue.record_duration(batch, seconds)
        self._metrics.batch_jobs.labels(self._lane).observe(len(batch))
        for received_job, response in zip(batch, responses, strict=True):
            self._metrics.job_seconds.labels(self._lane).observe(seconds)
            self._send_response(received_job.session, response)

    def _compute_responses(self, batch: Sequence[ReceivedJob]) -> list[Message]:
        header = batch[0].header
        try:
            results = self._conceal([item.job for item in batch], header.options, header.budget)
            return [self._pack_response(*pair) for pair in zip(batch, results, strict=True)]
        except Exception as error:  # A failed job, even with MemoryError, must not stop the lane.
            if len(batch) == 1:
                return [self._make_error_response(header.id, error)]
        # One client's job must not fail the jobs of others.
        return [response for item in batch for response in self._compute_responses([item])]

    def _pack_response(self, received_job: ReceivedJob, result: ConcealmentResult) -> Message:
        header, stream_id = received_job.header, received_job.stream_id
        if stream_id is None:
            return pack_result(header, received_job.job, result)
        if header.layout.result_key is not None:
            self._cache.store_picture(stream_id, header.layout.result_key, result.planes)
        return pack_result(header, received_job.job, result, self._cache.list_keys(stream_id))

    def _make_error_response(self, job_id: int | None, error: Exception) -> Message:
        if isinstance(error, InputError):
            return make_error_message(job_id, ErrorCode.INPUT, str(error))
        if isinstance(error, CacheMissError):
            return make_error_message(job_id, ErrorCode.CACHE_MISS, str(error))
        log_warning("job_failed", lane=self._lane, cause=repr(error))
        return make_error_message(job_id, ErrorCode.FAILED, f"the worker failed: {error!r}")

    def _send_response(self, session: int, response: Message) -> None:
        self._metrics.jobs.labels(self._lane, response.fields.get("code", "done")).inc()
        self.responses.put((session, response))
        self._on_response()
