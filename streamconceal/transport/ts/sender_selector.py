"""Follow one sender when several send MPEG-TS to the same UDP port."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from streamconceal.transport.model import Datagram
from streamconceal.transport.takeover import TakeoverTimer
from streamconceal.transport.ts.packets import detect_stride, is_ts_payload

_MAX_PENDING_DATAGRAMS = 8192
_MAX_CONCURRENT_SENDERS = 64


def _has_ts_packets(datagram: Datagram) -> bool:
    return is_ts_payload(datagram.data) or detect_stride(datagram.data) is not None


class SenderRun(NamedTuple):
    """Consecutive datagrams of the selected sender."""

    datagrams: list[Datagram]
    is_new_stream: bool = False
    """Whether the sender was also sending before it took over, so that it cannot continue the stream."""


class SenderSelector:
    """Follows the first sender of TS packets until it is silent for the timeout of `timer`."""

    def __init__(self, timer: TakeoverTimer) -> None:
        self._timer = timer
        self._sender: Hashable = None
        self._pending_datagrams = deque[Datagram](maxlen=_MAX_PENDING_DATAGRAMS)
        """The datagrams of other senders since the last one of the selected sender."""
        self._concurrent_senders = deque[Hashable](maxlen=_MAX_CONCURRENT_SENDERS)

    def feed(self, datagrams: Sequence[Datagram], now: float) -> Iterator[SenderRun]:
        yield SenderRun([datagram for datagram in datagrams if self._accept(datagram)])
        if self._pending_datagrams and self._timer.has_expired(now):
            yield from self._switch_sender()

    def finish(self) -> Iterator[SenderRun]:
        while self._pending_datagrams:
            pending_count = len(self._pending_datagrams)
            yield from self._switch_sender()
            if len(self._pending_datagrams) == pending_count:
                break

    def _accept(self, datagram: Datagram) -> bool:
        if self._sender is None:
            # Other data is passed on, so that the error of the probe names its format.
            if datagram.sender is None or not _has_ts_packets(datagram):
                return True
            self._sender = datagram.sender
        if datagram.sender != self._sender:
            self._pending_datagrams.append(datagram)
            return False
        self._timer.record_activity(datagram.arrival_time)
        while self._pending_datagrams:
            if (sender := self._pending_datagrams.pop().sender) not in self._concurrent_senders:
                self._concurrent_senders.append(sender)
        return True

    def _switch_sender(self) -> Iterator[SenderRun]:
        # The last datagrams of a concurrent sender are not a takeover: that sender must keep sending.
        can_be_concurrent = self._timer.has_expired(self._pending_datagrams[-1].arrival_time)
        datagrams = [
            datagram
            for datagram in self._pending_datagrams
            if can_be_concurrent or datagram.sender not in self._concurrent_senders
        ]
        if not datagrams:
            return
        self._pending_datagrams.clear()
        if (first := next(filter(_has_ts_packets, datagrams), None)) is None:
            return
        self._sender = first.sender
        is_new_stream = first.sender in self._concurrent_senders
        self._concurrent_senders.clear()
        if 2 * len({datagram.sender for datagram in datagrams}) > len(datagrams):
            # A sender that opens a socket for each datagram has no constant address.
            self._sender = datagrams[-1].sender
            self._timer.restart(datagrams[-1].arrival_time)
        else:
            self._timer.restart(first.arrival_time)
            datagrams = [datagram for datagram in datagrams if self._accept(datagram)]
        yield SenderRun(datagrams, is_new_stream)
