"""MPEG-TS from an SRT connection. Packets that SRT does not recover in time are a continuity gap."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from tstrans.exceptions import SrtError
from tstrans.srt import Receiver, Socket

from streamconceal.errors import InputError
from streamconceal.runtime.logs import log_event, log_warning
from streamconceal.sidecar.backoff import RetryBackoff
from streamconceal.sidecar.inputs.sources import POLL_SECONDS, SourceEvent
from streamconceal.sidecar.srt import SrtAddress, SrtConnector, is_timeout
from streamconceal.transport.model import Datagram

_BATCH_SECONDS = 0.01
_TAKEOVER_SECONDS = 0.5


class SrtSource:
    is_live = True

    def __init__(self, stack: ExitStack, address: SrtAddress, listening_event: str) -> None:
        self._listening_event = listening_event
        self._connector, self._is_listener = SrtConnector(stack, address), address.is_listener
        self._backoff = RetryBackoff("srt_retrying", address=str(address.endpoint))
        self._next_socket: Socket | None = None

    def receive(self, stop: threading.Event) -> Iterator[SourceEvent]:
        if self._is_listener:
            log_event(self._listening_event, address=str(self._connector.endpoint))
        while not stop.is_set():
            try:
                socket, self._next_socket = self._next_socket, None
                if socket := socket or self._connector.try_connect(POLL_SECONDS):
                    with closing(socket.into_receiver()) as receiver:
                        yield from self._receive_batches(receiver, stop)
            except (OSError, SrtError) as error:
                if isinstance(error, PermissionError) and not self._backoff.has_succeeded:
                    raise InputError(f"cannot connect to {self._connector.endpoint}: {error}") from None
                if self._is_listener and isinstance(error, SrtError):
                    log_warning("srt_disconnected", cause=error)
                else:
                    self._backoff.wait_for_retry(stop, error)

    def _receive_batches(self, receiver: Receiver, stop: threading.Event) -> Iterator[SourceEvent]:
        last_receive_time = time.monotonic()
        while not stop.is_set() and not self._next_socket:
            data, error = _read_batch(receiver)
            if data:
                self._backoff.record_success()
                last_receive_time = time.monotonic()
                yield [Datagram(0, data, last_receive_time)]
            if error:
                raise error
            # A restarted sender calls long before the timeout of its previous connection.
            if self._is_listener and time.monotonic() - last_receive_time > _TAKEOVER_SECONDS:
                self._next_socket = self._connector.try_connect(0)


def _read_batch(receiver: Receiver) -> tuple[bytes, SrtError | None]:
    """Return the packets that arrive within _BATCH_SECONDS, and the error that ended the connection."""
    packets, deadline = [], time.monotonic() + _BATCH_SECONDS
    try:
        while time.monotonic() < deadline:
            packets.append(receiver.recv_bytes())
    except SrtError as error:
        return b"".join(packets), None if is_timeout(error) else error
    return b"".join(packets), None
