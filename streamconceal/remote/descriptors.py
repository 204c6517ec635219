"""Protection of the broker against running out of file descriptors."""

import resource
import socket as stdlib_socket
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from streamconceal.remote.broker_metrics import BrokerMetrics
from streamconceal.runtime.logs import RateLimitedWarning

_REQUESTED_LIMIT = 1 << 16
_RESERVED_DESCRIPTORS = 32
"""The number of descriptors that remain for /health, /metrics and the allow-list."""


def _raise_descriptor_limit() -> int:
    """Raise the soft limit as far as the hard limit allows, and return it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < _REQUESTED_LIMIT:
        limit = (
            _REQUESTED_LIMIT if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _REQUESTED_LIMIT)
        )
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
            return limit
    return soft_limit if soft_limit >= 0 else _REQUESTED_LIMIT


class ConnectionLimiter:
    """A limiter that closes connections near the descriptor limit, at which ZeroMQ would busy-loop."""

    def __init__(self, socket: zmq.Socket, metrics: BrokerMetrics) -> None:
        self._socket, self._metrics, self._descriptor_limit = socket, metrics, _raise_descriptor_limit()
        self.monitor = socket.get_monitor_socket(zmq.EVENT_ACCEPTED)
        self._warn_refused = RateLimitedWarning("connection_refused")

    def refuse_excess_connections(self) -> None:
        while self.monitor.poll(0):
            event = recv_monitor_message(self.monitor)
            # The kernel allocates the lowest free descriptor, so a high one means that few are left.
            if event["value"] >= self._descriptor_limit - _RESERVED_DESCRIPTORS:
                _shut_down_connection(int(event["value"]), int(event["endpoint"].rpartition(b":")[2]))
                self._metrics.refused_connections.inc()
                self._warn_refused(cause=f"the limit of {self._descriptor_limit} file descriptors is reached")

    def close(self) -> None:
        self._socket.disable_monitor()
        self.monitor.close(0)


def _shut_down_connection(descriptor: int, port: int) -> None:
    """Make ZeroMQ close `descriptor`, unless it has done so and the number now refers to something else."""
    with suppress(OSError):
        connection = stdlib_socket.socket(fileno=descriptor)
        try:
            if connection.family != stdlib_socket.AF_UNIX and connection.getsockname()[1] == port:
                connection.shutdown(stdlib_socket.SHUT_RDWR)
        finally:
            connection.detach()
