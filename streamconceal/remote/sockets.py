"""ZeroMQ sockets with bounded queues, message sizes and linger time."""

from pathlib import Path

import zmq

from streamconceal.errors import InputError
from streamconceal.remote.limits import MAX_PAYLOAD_BYTES
from streamconceal.remote.wire import MAX_PARTS
from streamconceal.runtime.endpoints import Endpoint

SEND_HIGH_WATER_MARK = 64
_RECEIVE_HIGH_WATER_MARK = 2
_CURVE_OVERHEAD = 64


def parse_broker_address(address: str, keys: Path | None) -> Endpoint:
    endpoint = Endpoint.parse(address, "tcp")
    if keys is None and not endpoint.is_loopback:
        raise InputError(
            f"tcp://{endpoint} is not loopback, so it needs --keys: create them with `streamconceal keys`"
        )
    return endpoint


def create_socket(context: zmq.Context, socket_type: int, endpoint: Endpoint) -> zmq.Socket:
    socket = context.socket(socket_type)
    socket.linger = 0
    socket.sndhwm, socket.rcvhwm = SEND_HIGH_WATER_MARK, _RECEIVE_HIGH_WATER_MARK
    # ZeroMQ disconnects silently above this size. It exceeds `max_bytes` so that the broker can send an
    # error.
    socket.maxmsgsize = MAX_PAYLOAD_BYTES + _CURVE_OVERHEAD
    socket.ipv6 = endpoint.is_ipv6
    # TCP keepalive detects a dead host. ZeroMQ's heartbeats would time out during a large message.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 30, 10
    return socket


def receive_parts(socket: zmq.Socket) -> list[zmq.Frame] | None:
    """Return the parts of the next message, or None if no message is queued.

    An oversized message is truncated to `MAX_PARTS` + 2 parts, so that the decoder still rejects it.
    """
    try:
        parts = [part := socket.recv(zmq.DONTWAIT, copy=False)]
    except zmq.Again:
        return None
    while part.more:
        part = socket.recv(copy=False)
        if len(parts) < MAX_PARTS + 2:
            parts.append(part)
    return parts
