"""The broker process: one ROUTER socket for clients and workers, with optional CURVE security."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from streamconceal.errors import InputError
from streamconceal.remote.broker_metrics import BrokerMetrics
from streamconceal.remote.broker_protocol import BrokerProtocol
from streamconceal.remote.descriptors import ConnectionLimiter
from streamconceal.remote.inbox import Inbox, ReceivedMessage
from streamconceal.remote.keys import AllowList, load_secret_key
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.scheduler import PeerId
from streamconceal.remote.sockets import create_socket, parse_broker_address, receive_parts
from streamconceal.remote.wire import Message, PeerRole
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.logs import RateLimitedWarning, log_event
from streamconceal.runtime.metrics import LivenessMonitor, serve_metrics

# With several I/O threads, the encryption of a bulk job delays fewer of the other connections.
_IO_THREAD_COUNT = 4


def run_broker(
    address: str,
    stop_event: threading.Event,
    *,
    limits: BrokerLimits,
    keys: Path | None = None,
    metrics: str | None = None,
) -> None:
    endpoint = parse_broker_address(address, keys)
    broker_metrics, liveness_monitor = BrokerMetrics(), LivenessMonitor()
    with ExitStack() as stack:
        context = stack.enter_context(zmq.Context(_IO_THREAD_COUNT))
        # CURVE accepts every key while no authenticator runs, so it must outlive the socket.
        authorizer = stack.enter_context(_run_authenticator(context, keys, broker_metrics)) if keys else None
        socket = stack.enter_context(create_socket(context, zmq.ROUTER, endpoint))
        socket.router_mandatory = True
        if keys:
            socket.curve_server, socket.curve_secretkey = True, load_secret_key(keys)
        stack.enter_context(serve_metrics(metrics, broker_metrics.registry, liveness_monitor.get_problem))
        limiter = stack.enter_context(closing(ConnectionLimiter(socket, broker_metrics)))
        _bind(socket, endpoint)
        log_event(
            "broker_listening", address=socket.get_string(zmq.LAST_ENDPOINT), encrypted=keys is not None
        )
        protocol = BrokerProtocol(
            limits,
            partial(_send, socket),
            authorizer.is_worker_key if authorizer else lambda _: True,
            broker_metrics,
        )
        inbox = Inbox(protocol.is_worker)
        while not stop_event.is_set():
            liveness_monitor.record_heartbeat()
            _run_iteration(socket, protocol, limiter, inbox)
    log_event("broker_stopped")


def _run_iteration(
    socket: zmq.Socket, protocol: BrokerProtocol, limiter: ConnectionLimiter, inbox: Inbox
) -> None:
    now = time.monotonic()
    timeout_ms = math.ceil(1000 * max(0.0, protocol.advance(now) - now))
    if limiter.monitor in dict(
        zmq.zmq_poll([(socket, zmq.POLLIN), (limiter.monitor, zmq.POLLIN)], 0 if inbox else timeout_ms)
    ):
        limiter.refuse_excess_connections()
    while inbox.has_capacity and (parts := receive_parts(socket)):
        inbox.add_message(ReceivedMessage(parts[0].bytes, parts[1:], time.monotonic()))
    if inbox:
        protocol.receive(*inbox.pop_message())


def _bind(socket: zmq.Socket, endpoint: Endpoint) -> None:
    try:
        socket.bind(f"tcp://{endpoint}")
    except zmq.ZMQError as error:
        raise InputError(f"cannot listen on tcp://{endpoint}: {zmq.strerror(error.errno or 0)}") from error


def _send(socket: zmq.Socket, peer: PeerId, message: Message) -> bool:
    try:
        socket.send_multipart([peer, *message.encode()], zmq.DONTWAIT, copy=False)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


class _KeyAuthorizer:
    def __init__(self, allow_list: AllowList, metrics: BrokerMetrics) -> None:
        self._allow_list, self._metrics = allow_list, metrics
        self._warn_refused = RateLimitedWarning("key_refused")

    def callback(self, _domain: str, public_key: bytes) -> bool:
        """Return whether `public_key` is on the allow-list. pyzmq dictates the name and signature."""
        if self._allow_list.find(public_key):
            return True
        self._metrics.refused_keys.inc()
        self._warn_refused(public_key=public_key.decode())
        return False

    def is_worker_key(self, header_part: zmq.Frame) -> bool:
        """Return whether the sender has a worker key. Workers receive the pictures of all clients."""
        principal = self._allow_list.find(str(header_part.get("User-Id")).encode())
        return principal is not None and principal.role == PeerRole.WORKER


@contextmanager
def _run_authenticator(context: zmq.Context, keys: Path, metrics: BrokerMetrics) -> Iterator[_KeyAuthorizer]:
    load_secret_key(keys)  # Its errors identify a wrong directory most precisely.
    authorizer, authenticator = _KeyAuthorizer(AllowList(keys), metrics), ThreadAuthenticator(context)
    authenticator.configure_curve_callback(credentials_provider=authorizer)
    authenticator.start()
    try:
        yield authorizer
    finally:
        authenticator.stop()
