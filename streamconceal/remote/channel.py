"""A client's I/O thread, which sends jobs to the broker and resolves each job exactly once."""

import math
import random
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from streamconceal.concealment.job import ConcealmentJob
from streamconceal.errors import InputError, StreamconcealError
from streamconceal.remote.connection import BrokerConnection
from streamconceal.remote.errors import DeadlineError, RefusedError, RemoteError, UnavailableError
from streamconceal.remote.headers import JobLayout, JobOptions, format_size_error, select_lane
from streamconceal.remote.picture_index import KeyedJob, PictureIndex
from streamconceal.remote.serialization import (
    ResultRows,
    describe_job,
    pack_job,
    select_sent_rows,
    unpack_result,
)
from streamconceal.remote.status import StatusMessage
from streamconceal.remote.wire import (
    ErrorCode,
    Lane,
    Message,
    MessageType,
    PeerRole,
    get_remaining_ms,
    to_exception,
)

DEFAULT_TIMEOUT_SECONDS = 30.0
_MAX_SEND_ATTEMPTS = 5
_MIN_BUSY_DELAY_SECONDS, _MAX_BUSY_DELAY_SECONDS = 0.05, 1.0


@dataclass(eq=False)
class _JobRequest:
    options: JobOptions
    layout: JobLayout
    """The layout of the latest attempt."""
    keyed_job: KeyedJob
    submit_time: float
    deadline: float | None
    budget_end_time: float | None
    future: Future[ResultRows] = field(default_factory=Future)
    send_count: int = 0
    lane: Lane = Lane.BULK
    first_busy_time: float | None = None
    retry_time: float = -math.inf
    """The earliest time at which to resend the job after the broker's queue was full."""
    has_cache_miss: bool = False

    def to_message(self, request_id: int, now: float) -> Message:
        fields = self.options._asdict() | self.layout.to_fields() | {"id": request_id}
        fields["deadline_ms"] = get_remaining_ms(self.deadline, now)
        fields["budget_ms"] = get_remaining_ms(self.budget_end_time, now)
        return Message(MessageType.JOB, fields, pack_job(self.keyed_job.job, self.layout))

    def resolve(self, outcome: ResultRows | StreamconcealError) -> None:
        # The future may already be resolved, or canceled by the caller.
        with suppress(InvalidStateError):
            if isinstance(outcome, ResultRows):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)


def compute_deadline(deadline_ms: float | None) -> float | None:
    """Return the `time.monotonic()` value that is `deadline_ms` milliseconds from now."""
    if deadline_ms is not None and not 0 < deadline_ms < math.inf:
        raise InputError(f"deadline_ms must be a positive number of milliseconds, got {deadline_ms}")
    return None if deadline_ms is None else time.monotonic() + float(deadline_ms) / 1000


class ClientChannel:
    """A thread-safe job channel. A job waits `timeout` seconds for a broker, a worker or queue capacity."""

    def __init__(self, address: str, keys: Path | None, timeout: float) -> None:
        if not timeout > 0:
            raise InputError(f"timeout must be a positive number of seconds, got {timeout}")
        self._connection, self._timeout = BrokerConnection(address, PeerRole.CLIENT, keys), timeout
        self._request_ids, self._session = count(), self._connection.session
        # The lock is reentrant, because a finalizer may call `close` on the I/O thread.
        self._lock, self._is_closed = threading.RLock(), False
        self._submitted_requests: list[_JobRequest] = []
        self._pending_requests: deque[_JobRequest] = deque()
        self._sent_requests: dict[int, _JobRequest] = {}
        self._last_available_time, self._picture_index = -math.inf, PictureIndex()
        self._handshake_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="streamconceal-client", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return not self._is_closed and self._thread.is_alive()

    @property
    def worker_count(self) -> int:
        return status.workers if (status := self._connection.status) else 0

    def submit(
        self,
        job: ConcealmentJob,
        options: JobOptions,
        *,
        deadline: float | None = None,
        budget_end_time: float | None = None,
    ) -> Future[ResultRows]:
        """Queue `job`. The caller must not modify its arrays until the returned future is done."""
        layout, keyed_job = describe_job(job), self._picture_index.assign_keys(job)
        request = _JobRequest(options, layout, keyed_job, time.monotonic(), deadline, budget_end_time)
        with self._lock:
            if not self.is_open:
                raise RemoteError("the client is closed, or was created in another process")
            self._submitted_requests.append(request)
            self._connection.wake()
        return request.future

    def get_availability_error(self) -> StreamconcealError | None:
        """Return the reason why no job can be sent now, or None."""
        status, last_error = self._connection.status, self._connection.last_error
        if status is None:
            return type(last_error)(*last_error.args)
        return (
            None
            if status.workers
            else UnavailableError(f"the broker at {self._connection.address} has no worker")
        )

    def wait_for_handshake(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the broker to accept or refuse the first connection."""
        self._handshake_event.wait(timeout)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._connection.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_closed:
                self._run_iteration()
        finally:
            with self._lock:
                self._is_closed = True
                self._connection.close()
            for request in (
                *self._submitted_requests,
                *self._pending_requests,
                *self._sent_requests.values(),
            ):
                request.resolve(RemoteError("the client was closed before the response arrived"))

    def _run_iteration(self) -> None:
        now = time.monotonic()
        wake_times = [
            *(
                request.deadline
                for request in self._get_unresolved_requests()
                if request.deadline is not None
            ),
            *(request.retry_time for request in self._pending_requests if request.retry_time > now),
        ]
        if response := self._connection.poll(min(wake_times, default=math.inf) - now):
            self._handle_response(response)
        with self._lock:
            self._pending_requests += self._submitted_requests
            self._submitted_requests.clear()
        if self._connection.session != self._session:
            self._session = self._connection.session
            self._pending_requests.extendleft(reversed(self._sent_requests.values()))
            self._sent_requests.clear()
            self._picture_index.reset()
        self._expire_requests(time.monotonic())
        if self._connection.status or isinstance(self._connection.last_error, RefusedError):
            self._handshake_event.set()
        for request in sorted(
            self._pending_requests,
            key=lambda request: math.inf if request.deadline is None else request.deadline,
        ):
            if (status := self._connection.status) and status.workers:
                self._try_send(request, status)

    def _get_unresolved_requests(self) -> list[_JobRequest]:
        return [
            request
            for request in (*self._pending_requests, *self._sent_requests.values())
            if not request.future.done()
        ]

    def _handle_response(self, response: Message) -> None:
        # A canceled request holds credit, so it stays in `_sent_requests` until the broker responds.
        if response.id not in self._sent_requests:
            return
        request, code = self._sent_requests.pop(response.id), response.fields.get("code")
        try:
            if response.message_type != MessageType.ERROR:
                self._handle_result(request, unpack_result(response, request.layout))
                return
            self._picture_index.record_error(request.layout)
            if code == ErrorCode.CACHE_MISS and not request.has_cache_miss:
                self._picture_index.reset()
                request.has_cache_miss, request.send_count = True, request.send_count - 1
                self._pending_requests.appendleft(request)
            elif code != ErrorCode.BUSY or not self._schedule_retry(request):
                request.resolve(to_exception(response))
        except RemoteError as error:
            request.resolve(error)

    def _handle_result(self, request: _JobRequest, result_rows: ResultRows) -> None:
        # After a timeout, the caller may already be modifying the job's planes.
        if not request.future.done():
            sent_jobs = [sent_request.keyed_job for sent_request in self._sent_requests.values()]
            self._picture_index.record_result(request.keyed_job, result_rows, sent_jobs)
            request.resolve(result_rows)

    def _schedule_retry(self, request: _JobRequest) -> bool:
        """Requeue a job that found the broker's queue full. Return False once the timeout has elapsed."""
        now = time.monotonic()
        request.first_busy_time = request.first_busy_time or now
        if (busy_seconds := now - request.first_busy_time) >= self._timeout:
            return False
        # The delay grows with the waiting time. The jitter keeps clients from retrying simultaneously.
        delay = min(max(busy_seconds / 2, _MIN_BUSY_DELAY_SECONDS), _MAX_BUSY_DELAY_SECONDS)
        request.retry_time = now + min(delay * random.uniform(0.5, 1), self._timeout - busy_seconds)
        request.send_count -= 1
        self._pending_requests.appendleft(request)
        return True

    def _expire_requests(self, now: float) -> None:
        if not (availability_error := self.get_availability_error()):
            self._last_available_time = now
        for request in self._get_unresolved_requests():
            unavailable_seconds = now - max(request.submit_time, self._last_available_time)
            if availability_error and (
                isinstance(availability_error, RefusedError) or unavailable_seconds > self._timeout
            ):
                request.resolve(type(availability_error)(*availability_error.args))
            elif request.deadline is not None and now >= request.deadline:
                request.resolve(
                    DeadlineError(
                        f"the deadline passed: {availability_error or 'no worker responded in time'}"
                    )
                )
        self._pending_requests = deque(
            request for request in self._pending_requests if not request.future.done()
        )

    def _try_send(self, request: _JobRequest, status: StatusMessage) -> None:
        now = time.monotonic()
        request.lane = select_lane(
            request.options.mode, None if request.deadline is None else request.deadline - now
        )
        if request.layout.total_bytes > status.max_bytes:
            request.resolve(InputError(format_size_error(request.layout.total_bytes, status.max_bytes)))
        elif request.send_count == _MAX_SEND_ATTEMPTS:
            request.resolve(
                UnavailableError(f"the broker was lost {_MAX_SEND_ATTEMPTS} times during this job")
            )
        elif now >= request.retry_time and self._has_credit(request.lane, status):
            request.send_count += 1
            self._pending_requests.remove(request)
            self._sent_requests[request_id := next(self._request_ids)] = request
            can_omit = self._picture_index.has_worker_cache and not request.has_cache_miss
            layout = self._picture_index.record_send(request.keyed_job, request.layout, can_omit=can_omit)
            layout = replace(layout, mask_rows=None, omitted_rows=None)
            request.layout = select_sent_rows(request.keyed_job.job, layout) if can_omit else layout
            self._connection.send(request.to_message(request_id, now))

    def _has_credit(self, lane: Lane, status: StatusMessage) -> bool:
        # The byte limit keeps the broker's heartbeats from queueing behind many large responses.
        sizes = [
            request.layout.total_bytes for request in self._sent_requests.values() if request.lane == lane
        ]
        return len(sizes) < status.credit and sum(sizes) < status.max_bytes
