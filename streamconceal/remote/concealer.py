"""A concealer that sends a stream's pictures to workers, with a local fallback."""

import copy
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from streamconceal.concealment.job import Concealer, ConcealmentJob, ConcealmentResult
from streamconceal.concealment.pipelining import PendingResult
from streamconceal.errors import StreamconcealError
from streamconceal.options import Method, Mode, parse_choice
from streamconceal.remote.channel import DEFAULT_TIMEOUT_SECONDS, ClientChannel, compute_deadline
from streamconceal.remote.errors import DeadlineError, RefusedError, UnavailableError
from streamconceal.remote.headers import JobOptions
from streamconceal.remote.serialization import ResultRows
from streamconceal.runtime.logs import RateLimitedWarning

_HANDSHAKE_TIMEOUT_SECONDS = 2.0
_MISSES_BEFORE_BACKOFF = 3
_BACKOFF_SECONDS = 2.0
_WORKER_BUDGET_FRACTION = 0.8
"""The fraction of a picture's time budget that the worker gets. The remainder covers the round trip."""


@dataclass
class _Availability:
    """The recent behavior of the broker and its workers, shared by the concealers of one connection."""

    should_wait_for_worker: bool
    consecutive_miss_count: int = 0
    backoff_end_time: float = -math.inf


class RemoteConcealer:
    """A `Concealer` that waits up to `deadline_ms` per picture for a worker, and then calls `fallback`.

    Without a deadline, it waits while a connected worker runs the job, and up to `timeout` seconds for a
    broker and a worker to connect. The only fatal error is a key that is refused at startup.

    `budget` returns the time budget of the next picture, in seconds. The worker selects a method that fits
    the budget, and the wait ends when the budget expires.
    """

    def __init__(
        self,
        address: str,
        fallback: Concealer,
        *,
        method: str,
        mode: str,
        denoise: bool = False,
        deadline_ms: float | None = None,
        keys: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        budget: Callable[[], float | None] | None = None,
    ) -> None:
        compute_deadline(deadline_ms)  # Validate `deadline_ms` before the first job.
        self._options = JobOptions(parse_choice(Method, method), parse_choice(Mode, mode), denoise)
        self._fallback, self._deadline_ms, self._get_budget = fallback, deadline_ms, budget
        self.remote_jobs = 0
        """The number of pictures that a worker concealed."""
        self.deadline_misses = 0
        """The number of pictures that `fallback` concealed, for any reason."""
        self._availability = _Availability(should_wait_for_worker=deadline_ms is None)
        self._warn_fallback = RateLimitedWarning("concealed_locally")
        self._channel = ClientChannel(address, keys, timeout)
        self._channel.wait_for_handshake(min(_HANDSHAKE_TIMEOUT_SECONDS, timeout))
        if isinstance(availability_error := self._channel.get_availability_error(), RefusedError):
            self.close()
            raise availability_error

    def create_variant(
        self, fallback: Concealer, *, mode: Mode, denoise: bool, budget: Callable[[], float | None] | None
    ) -> Self:
        """Return a concealer with other options that shares this one's connection and cached pictures."""
        variant = copy.copy(self)
        variant._fallback, variant._get_budget = fallback, budget
        variant._options = self._options._replace(mode=mode, denoise=denoise)
        variant.remote_jobs = variant.deadline_misses = 0
        return variant

    def __call__(self, job: ConcealmentJob) -> ConcealmentResult:
        return self._wait_for_result(job, self._submit_job(job))

    def try_submit(self, job: ConcealmentJob) -> PendingResult | None:
        """Start `job`, unless jobs have deadlines, which would expire while they wait for each other."""
        if self._deadline_ms is not None or self._get_budget is not None:
            return None
        return partial(self._wait_for_result, job, self._submit_job(job))

    def get_problem(self) -> str | None:
        """Return the reason why no worker is available, or None. This method is thread-safe."""
        availability_error = self._channel.get_availability_error()
        return str(availability_error) if availability_error else None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit_job(self, job: ConcealmentJob) -> Future[ResultRows] | StreamconcealError:
        availability = self._availability
        if not availability.should_wait_for_worker and (error := self._channel.get_availability_error()):
            return error
        if time.monotonic() < availability.backoff_end_time:
            return DeadlineError(
                f"the workers missed {availability.consecutive_miss_count} consecutive deadlines"
            )
        try:
            return self._send_request(job)
        except StreamconcealError as request_error:
            return request_error

    def _wait_for_result(
        self, job: ConcealmentJob, request: Future[ResultRows] | StreamconcealError
    ) -> ConcealmentResult:
        error: BaseException | None = request if isinstance(request, StreamconcealError) else None
        if isinstance(request, Future):
            self._update_availability(error := request.exception())
            if error is None:
                self.remote_jobs += 1
                return request.result().apply_to(job)
        self._warn_fallback(cause=error)
        self.deadline_misses += 1
        return self._fallback(job)

    def _update_availability(self, error: BaseException | None) -> None:
        availability = self._availability
        if error is None:
            availability.consecutive_miss_count = 0
            availability.should_wait_for_worker = self._deadline_ms is None
        elif isinstance(error, UnavailableError):
            availability.should_wait_for_worker = False
        elif isinstance(error, DeadlineError):
            # Back off, because a hung broker or a slow worker still appears to be connected.
            availability.consecutive_miss_count += 1
            if availability.consecutive_miss_count >= _MISSES_BEFORE_BACKOFF:
                availability.backoff_end_time = time.monotonic() + _BACKOFF_SECONDS

    def _send_request(self, job: ConcealmentJob) -> Future[ResultRows]:
        deadline, budget_end_time = compute_deadline(self._deadline_ms), None
        if self._get_budget and (budget_seconds := self._get_budget()) is not None:
            now = time.monotonic()
            deadline, budget_end_time = (
                min(deadline or math.inf, now + budget_seconds),
                now + _WORKER_BUDGET_FRACTION * budget_seconds,
            )
        return self._channel.submit(job, self._options, deadline=deadline, budget_end_time=budget_end_time)
