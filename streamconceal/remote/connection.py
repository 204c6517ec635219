"""The connection from a client or a worker to the broker, with automatic reconnection.

Each reconnection starts a new session on a new socket. ZeroMQ's built-in reconnection would deliver messages
that were queued for the old session, and would not report the lost ones.
"""

import math
import socket as stdlib_socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from streamconceal.errors import StreamconcealError
from streamconceal.remote.errors import RefusedError, UnavailableError
from streamconceal.remote.keys import load_broker_key, load_secret_key
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.sockets import create_socket, parse_broker_address, receive_parts
from streamconceal.remote.status import StatusMessage
from streamconceal.remote.wire import ErrorCode, Message, MessageType, PeerRole, ProtocolError, decode_message
from streamconceal.runtime.logs import log_event

_RETRY_SECONDS = 0.25
_FINAL_LINGER_MS = 1000
_DISCONNECT_ERRORS: dict[int, tuple[type[StreamconcealError], str]] = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: (RefusedError, "refused the key, which is not on its allow-list"),
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: (
        RefusedError,
        "refused the handshake: both sides need keys, or neither",
    ),
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: (
        UnavailableError,
        "disconnected during the handshake: check the keys",
    ),
    zmq.EVENT_DISCONNECTED: (UnavailableError, "closed the connection"),
}


class BrokerConnection:
    """A DEALER connection for one thread. Other threads may only call `wake` and read attributes."""

    def __init__(
        self,
        address: str,
        role: PeerRole,
        keys: Path | None,
        *,
        hello_fields: Mapping[str, Any] | None = None,
        is_logged: bool = True,
    ) -> None:
        """The connections of one worker have the same `hello_fields`, and only one of them `is_logged`."""
        self._endpoint, self._role, self._is_logged = parse_broker_address(address, keys), role, is_logged
        self._hello = Message(MessageType.HELLO, {"role": role, **(hello_fields or {})})
        self._keys = (load_secret_key(keys), load_broker_key(keys)) if keys else None
        self.address = f"tcp://{self._endpoint}"
        self.status: StatusMessage | None = None
        """The broker's latest status, or None while there is no session."""
        self.session = 0
        """A counter that increases whenever the broker's state for this peer is lost."""
        self.last_error: StreamconcealError = UnavailableError(f"no broker responds at {self.address}")
        """The reason why there is no session."""
        self._context = zmq.Context()
        self._socket: zmq.Socket | None = None
        self._monitor: zmq.Socket | None = None
        self._status_deadline = self._retry_time = -math.inf
        self._wakeup_reader, self._wakeup_writer = stdlib_socket.socketpair()
        self._wakeup_writer.setblocking(False)

    def wake(self) -> None:
        """Make a blocked `poll` call return."""
        with suppress(OSError):
            self._wakeup_writer.send(b"!")

    def send(self, message: Message) -> None:
        """Send `message`. It is lost only if the session ends."""
        if self._socket is None:
            return
        try:
            self._socket.send_multipart(message.encode(), zmq.DONTWAIT, copy=False)
        except zmq.Again:
            self.disconnect(UnavailableError, "does not read its messages")

    def send_final_message(self, message: Message) -> None:
        """Send `message`, and make `close` wait briefly for its transmission."""
        if self._socket is not None and self.status:
            self._socket.linger = _FINAL_LINGER_MS
            self.send(message)

    def poll(self, timeout: float) -> Message | None:
        """Wait up to `timeout` seconds for a job, result or error message. May return None early."""
        if self._socket is None and time.monotonic() >= self._retry_time:
            self._open()
        self._wait(min(timeout, _RETRY_SECONDS))
        if self._socket is None or self._monitor is None:
            return None
        if parts := receive_parts(self._socket):
            return self._handle_message(parts)
        if self._monitor.poll(0):
            self.disconnect(*_DISCONNECT_ERRORS[recv_monitor_message(self._monitor)["event"]])
        elif time.monotonic() > self._status_deadline:
            self.disconnect(UnavailableError, "does not respond")
        return None

    def disconnect(self, error_type: type[StreamconcealError], cause: str) -> None:
        self.last_error = error_type(f"the broker at {self.address} {cause}")
        if self.status and self._is_logged:
            log_event("broker_lost", cause=self.last_error)
        self._close_socket()
        self._retry_time = time.monotonic() + _RETRY_SECONDS

    def close(self) -> None:
        self._close_socket()
        self._context.term()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _open(self) -> None:
        self._socket = socket = create_socket(self._context, zmq.DEALER, self._endpoint)
        if self._keys:
            socket.curve_secretkey, socket.curve_serverkey = self._keys
            socket.curve_publickey = zmq.curve_public(self._keys[0])
        self._monitor = socket.get_monitor_socket(sum(_DISCONNECT_ERRORS), f"inproc://monitor-{self.session}")
        self._status_deadline = time.monotonic() + BrokerLimits.peer_timeout
        try:
            socket.connect(self.address)
        except zmq.ZMQError as error:
            self.disconnect(UnavailableError, f"cannot be reached: {error}")
        self.send(self._hello)

    def _close_socket(self) -> None:
        if self._socket is not None and self._monitor is not None:
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close()
        self._socket = self._monitor = self.status = None
        self.session += 1

    def _wait(self, timeout: float) -> None:
        sources = [
            source
            for source in (self._socket, self._monitor, self._wakeup_reader.fileno())
            if source is not None
        ]
        ready = zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], math.ceil(1000 * max(timeout, 0)))
        if any(source == self._wakeup_reader.fileno() for source, _ in ready):
            self._wakeup_reader.recv(4096)

    def _handle_message(self, parts: list[zmq.Frame]) -> Message | None:
        try:
            message = decode_message(parts)
            if message.message_type == MessageType.STATUS:
                self._update_status(StatusMessage.parse(message))
            elif message.message_type == MessageType.ERROR and (
                message.id is None or self._role == PeerRole.WORKER
            ):
                raise ProtocolError(message.get_string("message"), message.get_enum("code", ErrorCode))
            else:
                return message
        except ProtocolError as error:
            is_permanent = error.code in (ErrorCode.VERSION, ErrorCode.FORBIDDEN)
            self.disconnect(RefusedError if is_permanent else UnavailableError, f"ended the session: {error}")
        return None

    def _update_status(self, status: StatusMessage) -> None:
        if self.status is None and self._is_logged:
            log_event(
                "broker_connected",
                address=self.address,
                workers=status.workers,
                worker_groups=status.worker_groups,
            )
        self.status = status
        # Only a status proves that the session is alive: the broker also serves unregistered clients.
        self._status_deadline = time.monotonic() + status.patience_ms / 1000
