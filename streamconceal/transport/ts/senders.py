"""Demultiplex the MPEG-TS of one of the senders on a UDP port."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from streamconceal.transport.model import Datagram
from streamconceal.transport.takeover import TakeoverTimer
from streamconceal.transport.ts.reader import BatchObserver, ReaderEvent, SenderChange, TsReader
from streamconceal.transport.ts.sender_selector import SenderRun, SenderSelector


class SingleSenderReader:
    def __init__(
        self, programme_number: int | None, timer: TakeoverTimer, on_batch: BatchObserver | None = None
    ) -> None:
        self._create_reader = partial(TsReader, programme_number, on_batch=on_batch)
        self._selector = SenderSelector(timer)
        self._reader = self._create_reader()

    def feed(self, datagrams: Sequence[Datagram], now: float) -> Iterator[ReaderEvent]:
        return self._read_runs(self._selector.feed(datagrams, now), now)

    def finish(self, now: float) -> Iterator[ReaderEvent]:
        yield from self._read_runs(self._selector.finish(), now)
        yield from self._reader.finish(now)

    def _read_runs(self, runs: Iterable[SenderRun], now: float) -> Iterator[ReaderEvent]:
        for datagrams, is_new_stream in runs:
            if is_new_stream:
                yield from self._reader.finish(now)
                yield SenderChange.NEW_SENDER
                self._reader = self._create_reader()
            yield from self._reader.feed(datagrams, now)
