"""Sends MPEG-TS over SRT. A background thread connects, so that a missing peer never delays the stream."""

import contextvars
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tstrans.exceptions import SrtError
from tstrans.srt import Sender

from streamconceal.runtime.logs import RateLimitedWarning, log_event, log_warning
from streamconceal.sidecar.backoff import RetryBackoff
from streamconceal.sidecar.srt import SrtAddress, SrtConnector, is_timeout
from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.packets import SYNC_BYTE, is_ts_payload

_POLL_SECONDS = 0.1
_MAX_CALLERS = 8
_MAX_LINGER_SECONDS = 2.0


class SrtSender:
    """A sender that discards data while it has no peer. A listener sends to each of its callers."""

    def __init__(self, stack: ExitStack, address: SrtAddress, on_connected: Callable[[bool], None]) -> None:
        self._connector, self._address = SrtConnector(stack, address), address
        self._on_connected = on_connected
        self._senders: list[Sender] = []
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._warn_overflow = RateLimitedWarning("srt_send_buffer_full")
        on_connected(False)
        if address.is_listener:
            log_event("output_listening", address=str(self._connector.endpoint))
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._connect_peers,), name="srt", daemon=True
        )
        self._thread.start()

    def _connect_peers(self) -> None:
        backoff = RetryBackoff("srt_retrying", address=str(self._connector.endpoint))
        while not self._stop.is_set():
            if len(self._senders) >= (_MAX_CALLERS if self._address.is_listener else 1):
                self._stop.wait(_POLL_SECONDS)
                continue
            try:
                if socket := self._connector.try_connect(_POLL_SECONDS):
                    with self._lock:
                        self._senders.append(socket.into_sender())
                        self._on_connected(True)
                    backoff.record_success()
            except (OSError, SrtError) as error:
                backoff.wait_for_retry(self._stop, error)

    def send(self, datagram: bytes) -> None:
        datagram = _drop_unsynchronized_packets(datagram)
        with self._lock:
            for sender in self._senders.copy():
                try:
                    sender.send_bytes(datagram)
                    sender.flush()
                except SrtError as error:
                    if is_timeout(error):
                        self._warn_overflow()
                    else:
                        log_warning("srt_disconnected", cause=error)
                        self._close_sender(sender)

    def _close_sender(self, sender: Sender) -> None:
        self._senders.remove(sender)
        self._on_connected(bool(self._senders))
        with suppress(SrtError):
            sender.close()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        if self._senders:
            # A receiver may discard the data in its latency buffer when the connection closes.
            time.sleep(min(self._address.latency_ms / 1000 + _POLL_SECONDS, _MAX_LINGER_SECONDS))
        with self._lock:
            for sender in self._senders.copy():
                self._close_sender(sender)


def _drop_unsynchronized_packets(datagram: bytes) -> bytes:
    """Remove each packet with a wrong sync byte. The library would also discard the adjacent packets."""
    if is_ts_payload(datagram, [TS_PACKET_SIZE]):
        return datagram
    packets = (datagram[start : start + TS_PACKET_SIZE] for start in range(0, len(datagram), TS_PACKET_SIZE))
    return b"".join(packet for packet in packets if len(packet) == TS_PACKET_SIZE and packet[0] == SYNC_BYTE)
