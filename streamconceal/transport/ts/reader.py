"""Select a programme from a live transport stream, and demultiplex it."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from operator import itemgetter
from typing import Protocol

from streamconceal.transport.model import (
    LIVE_CHUNK_SIZE,
    MAX_PROBE_BYTES,
    Datagram,
    Fragment,
    Loss,
    RecoverySource,
)
from streamconceal.transport.ts.demuxer import Demuxer
from streamconceal.transport.ts.failover import FailoverDetector
from streamconceal.transport.ts.loss_filter import LossFilter
from streamconceal.transport.ts.packets import SYNC_BYTE, PacketBatch
from streamconceal.transport.ts.payload_assembler import PayloadAssembler
from streamconceal.transport.ts.payload_unit import PayloadUnit
from streamconceal.transport.ts.programme_selector import ProgrammeSelector, VideoSelection
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme

_PROBE_TIMEOUT_SECONDS = 3.0
_MAX_DEFERRED_CHUNKS = 8


class SenderChange(Enum):
    NEW_SENDER = auto()


ReaderEvent = Fragment | Loss | PayloadUnit | Programme | SenderChange | RecoverySource
"""A `RecoverySource` stands for one recovered packet."""


BatchObserver = Callable[[PacketBatch], None]
"""The callback receives the packets of all programmes."""


class DatagramReader(Protocol):
    def feed(self, datagrams: Sequence[Datagram], now: float) -> Iterator[ReaderEvent]:
        """Yield the events for `datagrams`. Call this periodically, even without datagrams.

        `now` is the arrival time of the last datagram or, if there is none, the current time on that clock.
        """

    def finish(self, now: float) -> Iterator[ReaderEvent]: ...


class TsReader:
    """A reader that raises InputError if probing finds no supported video."""

    def __init__(
        self,
        programme_number: int | None,
        max_chunk_size: int = LIVE_CHUNK_SIZE,
        *,
        on_batch: BatchObserver | None = None,
    ) -> None:
        self._on_batch = on_batch
        self._programme_number, self._max_chunk_size = programme_number, max_chunk_size
        self._reset()

    def _reset(self) -> None:
        self._selector = ProgrammeSelector(
            self._programme_number, max_bytes=MAX_PROBE_BYTES, timeout=_PROBE_TIMEOUT_SECONDS
        )
        self._stride = 0
        self._demuxer: Demuxer | None = None
        self._assembler: PayloadAssembler | None = None
        self._failover_detector: FailoverDetector | None = None
        self._loss_filter = LossFilter()
        self._batches: list[tuple[PacketBatch, Programme | None]] = []
        self._deferred_chunks: list[bytes] = []
        self._video_start_header = self._last_packet = b""

    def feed(self, datagrams: Sequence[Datagram], now: float) -> Iterator[ReaderEvent]:
        return self.read_chunk(b"".join(datagram.data for datagram in datagrams), now)

    def read_chunk(self, data: bytes, now: float) -> Iterator[ReaderEvent]:
        while True:
            if self._demuxer:
                offset = (
                    self._failover_detector.find_failover(data) if self._failover_detector and data else None
                )
            elif data and (selection := self._selector.feed(data, now)):
                data = self._pop_probe_data()
                selection, offset = self._start_failover_detector(selection, data)
                yield self._start_demuxing(selection)
            else:
                return
            yield from self._read_data(data[:offset])
            if offset is None:
                return
            yield from self.finish(now)
            yield SenderChange.NEW_SENDER
            self._reset()
            data = data[offset:]

    def _pop_probe_data(self) -> bytes:
        probe_data = bytes(self._selector.buffer)
        self._selector.buffer.clear()
        return probe_data

    def _start_failover_detector(
        self, selection: VideoSelection, probe_data: bytes
    ) -> tuple[VideoSelection, int | None]:
        """Return the selection for the start of `probe_data`, and the offset of a failover within it."""
        if not selection.programme:
            return selection, None
        assert self._selector.stride
        self._failover_detector = FailoverDetector(self._selector.stride, selection.programme.number)
        offset = self._failover_detector.find_failover(probe_data)
        programme = self._failover_detector.programme
        if offset is not None and programme and programme.video:
            selection = VideoSelection(programme, *programme.video)
        return selection, offset

    def _read_data(self, data: bytes) -> Iterator[ReaderEvent]:
        # An empty chunk also counts toward the limit of deferred chunks.
        for offset in range(0, len(data) or 1, self._max_chunk_size):
            yield from self._defer_chunk(data[offset : offset + self._max_chunk_size])

    def _defer_chunk(self, data: bytes) -> Iterator[ReaderEvent]:
        """Buffer chunks until a picture ends, because the demuxer's cost is mostly per call."""
        # Search the previous packet too: the framer outputs it only when another follows.
        ends_picture = self._video_start_header in self._last_packet + data
        self._last_packet = data[-self._stride :] or self._last_packet
        self._deferred_chunks.append(data)
        if ends_picture or len(self._deferred_chunks) >= _MAX_DEFERRED_CHUNKS:
            yield from self._read_deferred()

    def _read_deferred(self) -> Iterator[ReaderEvent]:
        data, self._deferred_chunks = b"".join(self._deferred_chunks), []
        if self._demuxer and data:
            yield from self._merge_events(self._demuxer.feed(data))

    def report_gap(self, missing_count: int, payload_size: int) -> Iterator[ReaderEvent]:
        yield from self._read_deferred()
        if self._demuxer:
            yield from self._merge_events(self._demuxer.report_gap(missing_count, payload_size))

    def finish(self, now: float) -> Iterator[ReaderEvent]:
        if not self._demuxer and self._selector.buffer:
            yield self._start_demuxing(self._selector.select_fallback())
            yield from self._read_data(self._pop_probe_data())
        yield from self._read_deferred()
        if self._demuxer:
            yield from self._merge_events(self._demuxer.finish())
        if self._assembler:
            yield from self._assembler.finish()

    def _start_demuxing(self, selection: VideoSelection) -> Programme:
        programme, pid, codec = selection
        assert self._selector.stride
        self._stride = self._selector.stride
        self._video_start_header = bytes([SYNC_BYTE, 0x40 | pid >> 8, pid & 0xFF])
        self._demuxer = Demuxer(
            self._stride, programme.number if programme else None, (pid, codec), on_batch=self._enqueue_batch
        )
        if programme:
            self._assembler = PayloadAssembler(programme, self._demuxer.unwrapper)
        return programme or Programme(1, {pid: STREAM_TYPES[codec]})

    def _enqueue_batch(self, batch: PacketBatch) -> None:
        if self._on_batch:
            self._on_batch(batch)
        if self._demuxer and self._assembler:
            programmes = self._demuxer.psi_parser.programmes
            programme = programmes.get(self._assembler.programme.number)
            self._batches.append((batch, programme))
            self._loss_filter.add_batch(batch, programme or self._assembler.programme, programmes.values())

    def _merge_events(self, video_events: Iterable[Fragment | Loss]) -> Iterator[ReaderEvent]:
        """Yield `video_events` and the units of the other PIDs in stream order, which shows their skew."""
        # The timestamps of the other PIDs depend on the video's, so all of `video_events` are read first.
        events = [
            event
            for event in list(video_events)
            if isinstance(event, Fragment) or self._loss_filter.is_selected(event)
        ]
        batches, self._batches = self._batches, []
        units: list[tuple[int, PayloadUnit | Programme]] = []
        if self._assembler:
            for event in events:
                if isinstance(event, Fragment) and event.dts is not None:
                    self._assembler.reference_pts = event.dts
            for batch, programme in batches:
                units += self._assembler.feed(batch, programme)
        located_events: list[tuple[int, ReaderEvent]] = [(event.offset, event) for event in events]
        return (event for _, event in heapq.merge(located_events, units, key=itemgetter(0)))
