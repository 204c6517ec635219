"""The broker's protocol logic, without I/O. The caller supplies messages, the time and a send callback."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from streamconceal.remote.admission import AdmissionController
from streamconceal.remote.broker_metrics import OUTCOME_ABANDONED, OUTCOME_DONE, BrokerMetrics
from streamconceal.remote.capabilities import Feature, WorkerCapabilities
from streamconceal.remote.headers import parse_job, parse_result
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.rejection_pacer import RejectionPacer
from streamconceal.remote.scheduler import JobScheduler, PeerId, QueuedJob
from streamconceal.remote.status import StatusMessage, group_workers
from streamconceal.remote.wire import (
    HEARTBEAT_SECONDS,
    MAX_ID,
    ErrorCode,
    Lane,
    Message,
    MessagePart,
    MessageType,
    PeerRole,
    ProtocolError,
    decode_message,
    get_remaining_ms,
    make_error_message,
)
from streamconceal.runtime.logs import RateLimitedWarning, log_event

SendCallback = Callable[[PeerId, Message], bool]
"""A callback that sends a message. It returns False if the peer is disconnected or its queue is full."""


@dataclass
class _PeerState:
    role: PeerRole
    process_id: str
    """Equal for the connections of one worker."""
    last_receive_time: float
    stream_id: str = field(default_factory=lambda: secrets.token_hex(16))
    """A client's key space in the workers' caches. A peer can choose its routing ID, but not this."""


class BrokerProtocol:
    def __init__(
        self,
        limits: BrokerLimits,
        send: SendCallback,
        is_worker_key: Callable[[MessagePart], bool],
        metrics: BrokerMetrics,
    ) -> None:
        """`is_worker_key` receives the header part of a `hello`, and returns whether it has a worker key."""
        self._limits, self._send_callback, self._is_worker_key, self._metrics = (
            limits,
            send,
            is_worker_key,
            metrics,
        )
        self._scheduler = JobScheduler(limits)
        self._admission_controller = AdmissionController()
        self._rejection_pacer = RejectionPacer()
        self._is_prediction_outdated = False
        self._peers: dict[PeerId, _PeerState] = {}
        self._unreachable_peers: set[PeerId] = set()
        self._next_heartbeat_time = 0.0
        self._warn_rejected = RateLimitedWarning("message_rejected")
        self._warn_refused = RateLimitedWarning("connection_refused")

    def is_worker(self, peer: PeerId) -> bool:
        return peer in self._peers and self._peers[peer].role == PeerRole.WORKER

    def receive(self, peer: PeerId, parts: Sequence[MessagePart], now: float) -> None:
        if peer_state := self._peers.get(peer):
            peer_state.last_receive_time = now
        is_worker = self.is_worker(peer)
        try:
            message = decode_message(parts)
            if is_worker:
                self._handle_worker_message(peer, message, now)
            elif message.message_type == MessageType.HELLO:
                self._register_peer(peer, message, parts[0], now)
            else:
                self._handle_client_message(peer, message, now)
        except ProtocolError as error:
            self._metrics.rejected.labels(error.code).inc()
            self._warn_rejected(peer=peer.hex(), code=error.code, cause=error)
            self._send(peer, make_error_message(error.request_id, error.code, str(error)))
            if is_worker:
                # The message may have been a job's response. Dropping the worker requeues that job.
                self._drop_peer(peer, "protocol violation", now)

    def advance(self, now: float) -> float:
        """Expire jobs, send heartbeats and dispatch jobs. Return the deadline for the next call."""
        for queued_job in self._scheduler.expire(now):
            self._fail_job(
                queued_job, ErrorCode.DEADLINE, "the deadline passed before a worker responded", now
            )
        if now >= self._next_heartbeat_time:
            self._send_heartbeat(now)
        while self._unreachable_peers:
            self._drop_peer(
                self._unreachable_peers.pop(), "the peer disconnected or does not read its messages", now
            )
        if self._is_prediction_outdated:
            self._reject_late_jobs(now)
        for client, error in self._rejection_pacer.pop_rejections(now):
            self._send(client, error)
        for worker, queued_job in self._scheduler.assign_jobs():
            self._dispatch_job(worker, queued_job, now)
        for queued_job in self._scheduler.expire_affinities(now):
            self._report_cache_miss(queued_job, "the worker that caches the job's pictures is unavailable")
        return (
            now
            if self._unreachable_peers
            else min(
                self._next_heartbeat_time,
                self._scheduler.get_next_deadline(),
                self._rejection_pacer.next_send_time,
            )
        )

    def _reject_late_jobs(self, now: float) -> None:
        self._is_prediction_outdated, scheduler = False, self._scheduler
        for lane in Lane:
            pending_jobs = scheduler.get_pending_jobs(lane)
            if not pending_jobs or pending_jobs[0].header.deadline is None:
                continue
            for queued_job in self._admission_controller.find_late_jobs(
                lane, pending_jobs, scheduler.count_credits(lane), now
            ):
                scheduler.finish(queued_job)
                # A rejection must not improve the latency quantiles, so it counts as its deadline.
                self._metrics.record_job(
                    lane, ErrorCode.DEADLINE, queued_job.deadline - queued_job.arrival_time
                )
                error = make_error_message(
                    queued_job.header.id, ErrorCode.DEADLINE, "no worker can finish the job by its deadline"
                )
                self._rejection_pacer.add_rejection(queued_job, error, now)

    def _handle_client_message(self, peer: PeerId, message: Message, now: float) -> None:
        if message.message_type != MessageType.JOB:
            raise message.make_error(
                f"only a registered worker may send {message.message_type}", ErrorCode.STRANGER
            )
        self._scheduler.submit(peer, parse_job(message, self._limits.max_bytes), message.parts, now)
        self._metrics.job_bytes.inc(sum(message.part_sizes))
        self._is_prediction_outdated = True

    def _handle_worker_message(self, peer: PeerId, message: Message, now: float) -> None:
        self._is_prediction_outdated = True
        if message.message_type == MessageType.READY:
            lane = message.get_enum("lane", Lane)
            self._scheduler.add_credit(peer, lane)
            self._admission_controller.record_credit(peer, lane)
        elif message.message_type in (MessageType.RESULT, MessageType.ERROR):
            job_id, is_result = (
                message.get_integer("id", 0, MAX_ID),
                message.message_type == MessageType.RESULT,
            )
            self._admission_controller.record_response(peer, job_id, now, is_result=is_result)
            if queued_job := self._scheduler.find_assigned_job(peer, job_id):
                self._handle_worker_response(queued_job, message, now)
        elif message.message_type != MessageType.ALIVE:
            raise message.make_error(f"a worker must not send {message.message_type}")
        elif message.get_boolean("stopping"):
            self._drop_peer(peer, "graceful stop", now, is_graceful=True)

    def _register_peer(self, peer: PeerId, hello: Message, header_part: MessagePart, now: float) -> None:
        role = hello.get_enum("role", PeerRole)
        if role == PeerRole.WORKER and not self._is_worker_key(header_part):
            raise ProtocolError("a client key cannot register as a worker", ErrorCode.FORBIDDEN)
        if peer in self._peers:
            raise ProtocolError("duplicate hello in one session")
        if len(self._peers) >= self._limits.max_peers:
            cause = f"the broker has reached its limit of {self._limits.max_peers} connections"
            self._metrics.refused_connections.inc()
            self._warn_refused(cause=cause)
            raise ProtocolError(cause, ErrorCode.BUSY)
        process_id = peer.hex()
        if role == PeerRole.WORKER:
            process_id = hello.get_string("worker_id") if "worker_id" in hello.fields else process_id
            self._scheduler.add_worker(peer, process_id, WorkerCapabilities.parse(hello))
        if not self._is_connected(process_id):
            log_event(f"{role}_joined", peer=process_id)
        self._peers[peer] = _PeerState(role, process_id, now)
        self._send(peer, self._make_status_message())

    def _dispatch_job(self, worker: PeerId, queued_job: QueuedJob, now: float) -> None:
        header = queued_job.header
        budget_end_time = None if header.budget is None else queued_job.arrival_time + header.budget
        fields = header.options._asdict() | header.layout.to_fields()
        fields |= {
            "id": queued_job.id,
            "lane": header.lane,
            "budget_ms": get_remaining_ms(budget_end_time, now),
        }
        features = self._scheduler.get_capabilities(worker).features
        if Feature.BATCH in features and header.deadline is not None:
            fields["deadline_ms"] = get_remaining_ms(queued_job.deadline, now)
        if Feature.CACHE in features and (client_state := self._peers.get(queued_job.client)):
            fields["stream"] = client_state.stream_id
            if header.layout.picture_keys or header.layout.result_key is not None:
                self._scheduler.set_affinity(queued_job.client, worker)
        self._admission_controller.record_dispatch(worker, queued_job, now)
        if not self._send(worker, Message(MessageType.JOB, fields, queued_job.parts)):
            queued_job.attempt_count -= 1  # The worker never received the job.
        elif queued_job.attempt_count > 1:
            self._metrics.retries.inc()

    def _handle_worker_response(self, queued_job: QueuedJob, response: Message, now: float) -> None:
        if response.message_type == MessageType.ERROR:
            code, text = response.get_string("code"), response.get_string("message")
            if code == ErrorCode.CACHE_MISS and queued_job.header.layout.cached_keys:
                self._report_cache_miss(queued_job, text)
            elif code in (ErrorCode.INPUT, ErrorCode.DEADLINE):
                self._fail_job(queued_job, ErrorCode(code), text, now)
            else:
                self._fail_job(queued_job, ErrorCode.FAILED, text, now)
        else:
            fields = parse_result(response, queued_job.header.layout)._asdict() | {"id": queued_job.header.id}
            self._send(queued_job.client, Message(MessageType.RESULT, fields, response.parts))
            self._metrics.record_job(queued_job.header.lane, OUTCOME_DONE, now - queued_job.arrival_time)
        self._scheduler.finish(queued_job)

    def _report_cache_miss(self, queued_job: QueuedJob, text: str) -> None:
        self._metrics.cache_misses.inc()
        self._send(queued_job.client, make_error_message(queued_job.header.id, ErrorCode.CACHE_MISS, text))

    def _fail_job(self, queued_job: QueuedJob, code: ErrorCode, text: str, now: float) -> None:
        self._metrics.record_job(queued_job.header.lane, code, now - queued_job.arrival_time)
        self._send(queued_job.client, make_error_message(queued_job.header.id, code, text))

    def _send_heartbeat(self, now: float) -> None:
        self._next_heartbeat_time = now + HEARTBEAT_SECONDS
        for peer, peer_state in list(self._peers.items()):
            if (
                peer_state.role == PeerRole.WORKER
                and now - peer_state.last_receive_time > self._limits.peer_timeout
            ):
                self._drop_peer(peer, "heartbeat timeout", now)
        status = self._make_status_message()
        for peer in self._peers:
            self._send(peer, status)
        self._update_gauges()

    def _drop_peer(self, peer: PeerId, cause: str, now: float, *, is_graceful: bool = False) -> None:
        if (peer_state := self._peers.pop(peer, None)) and not self._is_connected(peer_state.process_id):
            log_event(f"{peer_state.role}_left", peer=peer_state.process_id, cause=cause)
        self._admission_controller.remove_worker(peer)
        for queued_job in self._scheduler.remove_peer(peer, is_graceful=is_graceful):
            if queued_job.client == peer:
                self._metrics.jobs.labels(queued_job.header.lane, OUTCOME_ABANDONED).inc()
            else:
                self._fail_job(
                    queued_job,
                    ErrorCode.WORKER_LOST,
                    f"{queued_job.attempt_count} workers were lost during this job",
                    now,
                )

    def _send(self, peer: PeerId, message: Message) -> bool:
        if not (is_sent := self._send_callback(peer, message)):
            self._unreachable_peers.add(peer)
        return is_sent

    def _count_peers(self, role: PeerRole) -> int:
        return len({peer_state.process_id for peer_state in self._peers.values() if peer_state.role == role})

    def _is_connected(self, process_id: str) -> bool:
        return any(peer_state.process_id == process_id for peer_state in self._peers.values())

    def _list_workers(self) -> list[WorkerCapabilities]:
        peers = {
            state.process_id: peer for peer, state in self._peers.items() if state.role == PeerRole.WORKER
        }
        return list(map(self._scheduler.get_capabilities, peers.values()))

    def _make_status_message(self) -> Message:
        limits, workers = self._limits, self._list_workers()
        return StatusMessage(
            len(workers),
            limits.client_credit,
            limits.max_bytes,
            round(1000 * limits.peer_timeout),
            tuple(Feature),
            group_workers(workers),
        ).to_message()

    def _update_gauges(self) -> None:
        self._metrics.set_workers(self._list_workers())
        for role in PeerRole:
            self._metrics.peers.labels(role).set(self._count_peers(role))
        for lane in Lane:
            lane_jobs, pending_count = (
                self._scheduler.get_jobs(lane),
                len(self._scheduler.get_pending_jobs(lane)),
            )
            self._metrics.queue_depth.labels(lane).set(pending_count)
            self._metrics.running.labels(lane).set(len(lane_jobs) - pending_count)
            self._metrics.queue_bytes.labels(lane).set(sum(queued_job.size for queued_job in lane_jobs))
