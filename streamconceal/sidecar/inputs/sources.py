"""Live sources. A source only receives data; parsing and decoding run on other threads."""

import os
import select
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple, Protocol

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.logs import log_event
from streamconceal.sidecar.udp import UdpAddress, UdpReceiver
from streamconceal.transport.model import LIVE_CHUNK_SIZE, Datagram
from streamconceal.transport.rtp.sdp import SessionDescription

POLL_SECONDS = 0.1
# Receiving a few datagrams per wakeup uses much less CPU time than one wakeup per datagram.
_BATCH_DELAY_SECONDS, _PROTECTED_BATCH_DELAY_SECONDS = 0.004, 0.016
EMPTY_SESSION_DESCRIPTION = SessionDescription([])
"""The description of RTP input without SDP, whose format is detected from the payloads."""


SourceEvent = list[Datagram] | SessionDescription
"""A session description signals the start of a new RTP stream."""


class LiveSource(Protocol):
    is_live: bool
    """True if the sender cannot be blocked by back pressure."""

    def receive(self, stop: threading.Event) -> Iterator[SourceEvent]: ...


class Route(NamedTuple):
    """The values that a socket gives to these fields of `Datagram`."""

    channel: int = 0
    path: int = 0
    is_fec: bool = False


def poll_receivers(
    receivers: Sequence[tuple[Route, UdpReceiver]], timeout: float, batch_delay: float = _BATCH_DELAY_SECONDS
) -> list[Datagram]:
    # select() fails for a descriptor above 1023, which a process with many channels can have.
    poller = select.poll()
    for _, receiver in receivers:
        poller.register(receiver, select.POLLIN)
    if not poller.poll(1000 * timeout):
        return []
    time.sleep(batch_delay)
    now = time.monotonic()
    return [
        Datagram(channel, data, now, sender, path, is_fec)
        for (channel, path, is_fec), receiver in receivers
        for data, sender in receiver.read()
    ]


class StdinSource:
    is_live = False

    def receive(self, stop: threading.Event) -> Iterator[SourceEvent]:
        while not stop.is_set():
            try:
                if not select.select([0], [], [], POLL_SECONDS)[0]:
                    continue
                data = os.read(0, LIVE_CHUNK_SIZE)
            except OSError as error:
                raise InputError(f"cannot read the input: {error.strerror}") from error
            if not data:
                return
            yield [Datagram(0, data, time.monotonic())]


class UdpSource:
    is_live = True
    listening_event = "listening"
    batch_delay = _BATCH_DELAY_SECONDS

    def __init__(
        self, stack: ExitStack | None, session: SessionDescription | None, rtcp_port: int | None = None
    ) -> None:
        """`rtcp_port` is the sender's port for retransmission requests, if it is not the default.

        Without `stack`, the source only collects `local_endpoints`, and opens no socket.
        """
        self.local_endpoints: list[Endpoint] = []
        self.session, self._stack, self._rtcp_port = session, stack, rtcp_port
        self._receivers: list[tuple[Route, UdpReceiver]] = []

    def listen(self, route: Route, address: UdpAddress) -> Endpoint:
        self.local_endpoints.append(address.endpoint)
        if self._stack is None:
            return address.endpoint
        receiver = self._stack.enter_context(closing(UdpReceiver(address)))
        self._receivers.append((route, receiver))
        return receiver.endpoint

    def receive(self, stop: threading.Event) -> Iterator[SourceEvent]:
        _, receiver = self._receivers[0]
        receiver.check_buffer_size()
        log_event(self.listening_event, address=str(receiver.endpoint))
        if self.session:
            yield self.session
        is_protected = self.session and self.session.protection
        while not stop.is_set():
            batch_delay = _PROTECTED_BATCH_DELAY_SECONDS if is_protected else self.batch_delay
            if datagrams := poll_receivers(self._receivers, POLL_SECONDS, batch_delay):
                yield datagrams
        yield poll_receivers(self._receivers, 0)

    def send_request(self, request: Datagram) -> None:
        """Send an RTCP packet to the sender of a stream, from the port on which that stream arrives."""
        assert self.session and isinstance(request.sender, Endpoint)
        stream_index, (host, port) = request.channel // 2, request.sender
        has_rtcp_mux = bool(self.session.media) and self.session.media[stream_index].has_rtcp_mux
        receiver = next(receiver for route, receiver in self._receivers if route == Route(2 * stream_index))
        # The stream continues without retransmissions if its sender is unreachable.
        with suppress(OSError, OverflowError):
            receiver.send(request.data, Endpoint(host, self._rtcp_port or port + (not has_rtcp_mux)))
