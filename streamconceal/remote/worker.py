"""The worker process. Each lane has a connection, an I/O thread, and a thread that runs its jobs.

The connections are separate, so that a large bulk transfer does not delay live jobs.
"""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from streamconceal.errors import InputError
from streamconceal.remote.capabilities import Feature, WorkerCapabilities
from streamconceal.remote.connection import BrokerConnection
from streamconceal.remote.errors import RefusedError, RemoteError, UnavailableError
from streamconceal.remote.lane_runner import ConcealCallback, LaneRunner
from streamconceal.remote.limits import DEFAULT_CACHE_BYTES, JOB_TIMEOUT_SECONDS, MAX_WORKER_CREDIT, MIB
from streamconceal.remote.stream_cache import StreamCache
from streamconceal.remote.wire import HEARTBEAT_SECONDS, Lane, Message, MessageType, PeerRole
from streamconceal.remote.worker_metrics import WorkerMetrics
from streamconceal.runtime.interruptible_wait import iter_completed
from streamconceal.runtime.logs import log_event
from streamconceal.runtime.metrics import LivenessMonitor, serve_metrics


def run_worker(
    address: str,
    prepare: Callable[[Lane], ConcealCallback],
    stop_event: threading.Event,
    *,
    keys: Path | None = None,
    metrics: str | None = None,
    job_timeout: float = JOB_TIMEOUT_SECONDS,
    capabilities: WorkerCapabilities | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> None:
    """Run jobs from the broker at `address` until `stop_event` is set, abandoning any running job.

    `prepare` is called once per lane before the worker connects.
    """
    if not job_timeout > 0:
        raise InputError(f"--job-timeout must be a positive number of seconds, got {job_timeout}")
    if cache_bytes < 0:
        raise InputError(f"--cache-mib must be at least 0, got {cache_bytes // MIB}")
    capabilities = (capabilities or WorkerCapabilities())._replace(features=tuple(Feature))
    if not 1 <= capabilities.batch_size <= MAX_WORKER_CREDIT:
        raise InputError(f"--batch-size must be from 1 to {MAX_WORKER_CREDIT}, got {capabilities.batch_size}")
    worker_metrics, ready_event, cache = (
        WorkerMetrics(capabilities),
        threading.Event(),
        StreamCache(cache_bytes),
    )
    hello_fields = capabilities._asdict() | {"worker_id": secrets.token_hex(8)}
    with ExitStack() as stack:
        servers = []
        for lane in Lane:
            connection = BrokerConnection(
                address, PeerRole.WORKER, keys, hello_fields=hello_fields, is_logged=lane == Lane.BULK
            )
            stack.enter_context(closing(connection))
            servers.append(_LaneServer(lane, connection, cache, capabilities.batch_size, job_timeout))

        def check_health() -> str | None:
            if not ready_event.is_set():
                return "the models are warming up"
            return next(filter(None, (server.get_problem() for server in servers)), None)

        worker_metrics.connected.set_function(lambda: all(server.connection.status for server in servers))
        worker_metrics.cache_bytes.set_function(lambda: cache.byte_count)
        stack.enter_context(serve_metrics(metrics, worker_metrics.registry, check_health))
        runners = [
            stack.enter_context(
                closing(
                    LaneRunner(
                        server.lane, prepare(server.lane), cache, worker_metrics, server.connection.wake
                    )
                )
            )
            for server in servers
        ]
        ready_event.set()
        log_event("worker_warm", **capabilities._asdict())
        _run_servers(servers, runners, stop_event)
    log_event("worker_stopped")


class _LaneServer:
    """The I/O loop of one lane."""

    def __init__(
        self,
        lane: Lane,
        connection: BrokerConnection,
        cache: StreamCache,
        batch_size: int,
        job_timeout: float,
    ) -> None:
        self.lane, self.connection, self._cache = lane, connection, cache
        self._batch_size, self._job_timeout = batch_size, job_timeout
        self._liveness_monitor = LivenessMonitor()
        self._job_counts = Counter[int]()
        """The number of unfinished jobs, by session."""
        self._credit_session, self._credit_count = connection.session, 0

    def get_problem(self) -> str | None:
        connection = self.connection
        return self._liveness_monitor.get_problem() if connection.status else str(connection.last_error)

    def run(self, runner: LaneRunner, should_stop: Callable[[], bool]) -> None:
        connection, next_heartbeat_time = self.connection, 0.0
        while not should_stop():
            self._liveness_monitor.record_heartbeat()
            if message := connection.poll(HEARTBEAT_SECONDS):
                self._dispatch_job(runner, message)
            if connection.status is None and isinstance(connection.last_error, RefusedError):
                raise connection.last_error
            self._send_responses(runner)
            self._grant_credits()
            now, start_time = time.monotonic(), runner.batch_start_time
            if start_time is not None and now - start_time > self._job_timeout:
                # A thread cannot be killed. Exiting requeues the job, and a restart frees the lane.
                raise RemoteError(f"a job has run for more than {self._job_timeout:g} s")
            if now >= next_heartbeat_time:
                next_heartbeat_time = now + HEARTBEAT_SECONDS
                self._cache.expire_streams()
                if connection.status:
                    connection.send(Message(MessageType.ALIVE, {}))
        connection.send_final_message(Message(MessageType.ALIVE, {"stopping": True}))

    def _dispatch_job(self, runner: LaneRunner, message: Message) -> None:
        session = self.connection.session
        is_expected = message.message_type == MessageType.JOB and message.fields.get("lane") == self.lane
        if is_expected and self._credit_count and self._credit_session == session:
            self._credit_count -= 1
            self._job_counts[session] += 1
            runner.submit(message, session)
        else:
            self.connection.disconnect(
                UnavailableError, "sent an unexpected message, or a job without credit"
            )

    def _send_responses(self, runner: LaneRunner) -> None:
        while not runner.responses.empty():
            session, response = runner.responses.get()
            self._job_counts -= Counter([session])
            # In a later session, the job ID may refer to a different job.
            if session == self.connection.session:
                self.connection.send(response)

    def _grant_credits(self) -> None:
        connection, session = self.connection, self.connection.session
        # The broker does not know about the jobs of earlier sessions, which may still take long.
        if connection.status is None or self._job_counts.keys() - {session}:
            return
        if self._credit_session != session:
            self._credit_session, self._credit_count = session, 0
        # A broker without this feature would also queue jobs behind a long one.
        capacity = self._batch_size if Feature.BATCH in connection.status.features else 1
        while self._credit_count + self._job_counts[session] < capacity:
            self._credit_count += 1
            connection.send(Message(MessageType.READY, {"lane": self.lane}))


def _run_servers(
    servers: Sequence[_LaneServer], runners: Sequence[LaneRunner], stop_event: threading.Event
) -> None:
    """Run each server on a thread, until `stop_event` is set or one of them fails."""
    exit_event = threading.Event()
    with ThreadPoolExecutor(len(servers), thread_name_prefix="lane-io") as executor:
        try:
            futures = [
                executor.submit(server.run, runner, lambda: stop_event.is_set() or exit_event.is_set())
                for server, runner in zip(servers, runners, strict=True)
            ]
            for future in iter_completed(futures):
                future.result()
        finally:
            exit_event.set()
