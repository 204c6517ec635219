"""Receives data on one thread. A second thread splits it into input sessions and feeds the decoder."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import Empty, Full, Queue

from streamconceal.errors import InputError
from streamconceal.runtime.logs import RateLimitedWarning, log_event, log_warning
from streamconceal.sidecar.audio_concealment import LiveAudioConcealer
from streamconceal.sidecar.decoder_supervisor import DecoderSupervisor
from streamconceal.sidecar.input_monitor import InputMonitor
from streamconceal.sidecar.input_readers import InputReader, RedundantInputReader
from streamconceal.sidecar.input_session import InputSession
from streamconceal.sidecar.inputs.sources import LiveSource, SourceEvent, UdpSource
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.transport.backup import PRIMARY
from streamconceal.transport.model import TICKS_PER_SECOND, Datagram, Fragment, Loss, RecoverySource
from streamconceal.transport.rtp.sdp import SessionDescription
from streamconceal.transport.ts.packets import PacketBatch
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType
from streamconceal.transport.ts.psi import Programme
from streamconceal.transport.ts.reader import ReaderEvent

# A queue entry is a few milliseconds of datagrams, or one read from a pipe.
_LIVE_QUEUE_CAPACITY, _PIPE_QUEUE_CAPACITY = 1024, 2
_POLL_SECONDS = 0.02
_MAX_EVENTS_PER_POLL = 64
# A session that outlasts a timeout ends after this much data without any of the programme's PES packets.
_MAX_UNUSED_BYTES, _MAX_UNUSED_SECONDS = 4 << 20, 5
_MIN_STALL_SECONDS = 0.2


class Ingest:
    def __init__(
        self,
        source: LiveSource,
        options: SidecarOptions,
        decoder: DecoderSupervisor,
        metrics: SidecarMetrics,
        backup_source: LiveSource | None = None,
    ) -> None:
        self._source, self._options, self._decoder, self._metrics = source, options, decoder, metrics
        self._sources = [source, backup_source] if backup_source else [source]
        self._event_queue: Queue[tuple[int, SourceEvent | None]] = Queue(
            _LIVE_QUEUE_CAPACITY if source.is_live else _PIPE_QUEUE_CAPACITY
        )
        metrics.queue_depth.labels("input").set_function(self._event_queue.qsize)
        self.monitor = InputMonitor(metrics)
        self._reader = (
            RedundantInputReader(options, metrics, self._observe_batch)
            if backup_source
            else InputReader(options, self._observe_batch)
        )
        self._input_session: InputSession | None = None
        self._audio_concealer = LiveAudioConcealer(options.input_timeout, metrics)
        self._last_receive_time = self._last_video_time = time.monotonic()
        self._last_unit_time = self._last_busy_time = -math.inf
        self._unused_byte_count, self._unused_data_time = 0, math.inf
        """The size and the start time of the data since the last video fragment or PES packet."""
        self._needs_decoder_flush = False
        self._has_received_video = self._is_timed_out = False
        self._warn_overflow = RateLimitedWarning("input_overflow")
        self._warn_loss = RateLimitedWarning("loss", 0.1)
        self._warn_invalid_input = RateLimitedWarning("input_unusable", 10)

    def check_health(self) -> str | None:
        if self._is_timed_out:
            return f"no video received for {time.monotonic() - self._last_video_time:.0f} s"
        return None if self._has_received_video else "no video received yet"

    def receive(self, stop: threading.Event, input_index: int = PRIMARY) -> None:
        for source_event in self._sources[input_index].receive(stop):
            try:
                self._event_queue.put(
                    (input_index, source_event),
                    block=not self._source.is_live or isinstance(source_event, SessionDescription),
                )
            except Full:
                self._metrics.overflows.labels("input").inc()
                self._warn_overflow()
        self._event_queue.put((input_index, None))

    def run(self) -> None:
        open_source_count = len(self._sources)
        while True:
            batches: list[list[Datagram]] = [[] for _ in self._sources]
            for input_index, source_event in self._poll_events():
                if isinstance(source_event, list):
                    batches[input_index] += source_event
                    continue
                self._feed_reader(batches)
                batches = [[] for _ in self._sources]
                if source_event:
                    self._set_session_description(input_index, source_event)
                elif not (open_source_count := open_source_count - 1):
                    self._finish_input_session(is_last=True)
                    self._decoder.close()
                    return
            self.process_datagrams(*batches)

    def process_datagrams(self, *batches: list[Datagram]) -> None:
        """Process the result of one poll: a batch per input, which is empty if no data arrived."""
        self._feed_reader(batches)
        now = time.monotonic()
        self._send_requests(now)
        self.monitor.update(now)
        if any(batches):
            self._last_busy_time = now
        elif self._input_session and now - self._last_busy_time > _MIN_STALL_SECONDS:
            self._input_session.last_stall_time = now
        self._check_input_timeout(any(batches))

    def _observe_batch(self, batch: PacketBatch) -> None:
        self.monitor.feed(batch.packets, time.monotonic())

    def _poll_events(self) -> list[tuple[int, SourceEvent | None]]:
        events = []
        with suppress(Empty):
            events.append(self._event_queue.get(timeout=_POLL_SECONDS))
            while self._source.is_live and len(events) < _MAX_EVENTS_PER_POLL:
                events.append(self._event_queue.get_nowait())
        return events

    def _send_requests(self, now: float) -> None:
        for source, requests in zip(self._sources, self._reader.pop_requests(now), strict=True):
            for request in requests:
                assert isinstance(source, UdpSource)
                source.send_request(request)

    def _set_session_description(self, input_index: int, description: SessionDescription) -> None:
        if input_index == self._reader.active_index:
            self._finish_input_session()
        self._reader.set_session(input_index, description)
        for encoding in description.ignored_encodings:
            log_warning("stream_left_out", encoding=encoding)

    def _feed_reader(self, batches: Sequence[list[Datagram]]) -> None:
        byte_count = sum(len(datagram.data) for batch in batches for datagram in batch)
        self._metrics.input_bytes.inc(byte_count)
        if has_data := any(batches):
            self._last_receive_time = max(batch[-1].arrival_time for batch in batches if batch)
            self._unused_byte_count += byte_count
        if has_data and self._is_timed_out:
            self._unused_data_time = min(self._unused_data_time, self._last_receive_time)
        now = self._last_receive_time if has_data else time.monotonic()
        try:
            if self._handle_events(self._reader.feed(batches, now)):
                self._record_video_arrival()
        except InputError as error:
            if not self._has_received_video:
                raise
            self._warn_invalid_input(cause=error)
            self._close_input_session()
            self._reader.reset()

    def _handle_events(self, events: Iterable[ReaderEvent]) -> bool:
        """Dispatch `events`, and return whether video fragments follow the last sender change."""
        fragments: list[Fragment] = []
        for reader_event in events:
            if isinstance(reader_event, Fragment):
                assert self._input_session
                if self._should_wait_for_key_frame(reader_event):
                    self._feed_decoder(fragments)
                    self._flush_decoder()
                    fragments = []
                self._input_session.record_arrival(reader_event, self._last_receive_time)
                fragments.append(reader_event)
            elif isinstance(reader_event, PayloadUnit):
                assert self._input_session
                self._input_session.record_unit_arrival(reader_event)
                programme, now = self._input_session.programme, self._get_input_time()
                self._enqueue_units(self._audio_concealer.add_unit(reader_event, programme, now))
                if reader_event.unit_type != PayloadUnitType.SECTION:
                    self._last_unit_time = time.monotonic()
                    self._reset_unused_data()
            elif isinstance(reader_event, Loss):
                self._record_loss(reader_event)
            elif isinstance(reader_event, RecoverySource):
                self._metrics.recovered_packets.labels(reader_event).inc()
            elif isinstance(reader_event, Programme):
                self._set_programme(reader_event)
            else:
                self._feed_decoder(fragments)
                self._close_input_session()
                fragments = []
        self._feed_decoder(fragments)
        return bool(fragments)

    def _get_input_time(self) -> float:
        """Return seconds on a clock that advances with the input. A pipe can be read at any speed."""
        if self._source.is_live or not self._input_session:
            return time.monotonic()
        return (self._input_session.latest_dts or 0) / TICKS_PER_SECOND

    def _enqueue_units(self, units: Iterable[PayloadUnit]) -> None:
        for unit in units:
            assert self._input_session
            self._input_session.add_unit(unit)

    def _should_wait_for_key_frame(self, fragment: Fragment) -> bool:
        """Return whether `fragment` ends a live outage that lost references, and a key frame will follow."""
        assert self._input_session
        return (
            self._source.is_live
            and self._is_timed_out
            and fragment.follows_gap
            and self._input_session.key_frame_cadence.is_periodic
        )

    def _reset_unused_data(self) -> None:
        self._unused_byte_count, self._unused_data_time = 0, math.inf

    def _record_loss(self, loss: Loss) -> None:
        self._audio_concealer.record_loss()
        self.monitor.record_loss(loss)
        cause = loss.cause.name.lower()
        self._metrics.losses.labels(cause).inc()
        self._metrics.lost_packets.labels(cause).inc(loss.packets or 0)
        self._warn_loss(cause=cause, pid=loss.pid, packets=loss.packets)

    def _set_programme(self, programme: Programme) -> None:
        self._input_session = self._input_session or InputSession(programme)
        self._input_session.programme = programme
        log_event("programme", number=programme.number, video=programme.video, streams=programme.stream_types)

    def _feed_decoder(self, fragments: list[Fragment]) -> None:
        if self._input_session and fragments:
            self._decoder.feed(self._input_session, fragments)
            self._needs_decoder_flush = True

    def _flush_decoder(self) -> None:
        """Make the decoder output its buffered frames. It then resumes only at a key frame."""
        if self._input_session and self._needs_decoder_flush:
            self._decoder.feed(self._input_session, None)
        self._needs_decoder_flush = False

    def _record_video_arrival(self) -> None:
        if self._is_timed_out:
            log_event("input_resumed", seconds=round(time.monotonic() - self._last_video_time, 3))
            self._metrics.silent.set(0)
        self._has_received_video, self._is_timed_out = True, False
        self._reset_unused_data()
        self._last_video_time = time.monotonic()

    def _check_input_timeout(self, has_data: bool) -> None:
        now, timeout = time.monotonic(), self._options.input_timeout
        is_timed_out = now - self._last_video_time > timeout
        if is_timed_out and not self._is_timed_out:
            self._is_timed_out = True
            self._metrics.silent.set(1)
            log_event("input_silent", logging.ERROR, seconds=round(now - self._last_video_time, 3))
        if not self._source.is_live:
            # A paused pipe loses no data, so its session ends only when the stream no longer has its PIDs.
            if self._input_session and self._unused_byte_count > _MAX_UNUSED_BYTES:
                self._finish_input_session()
        elif self._input_session:
            # A new session gets the full timeout to deliver its first video fragment.
            if is_timed_out and now - self._input_session.start_time > timeout:
                self._handle_live_timeout(self._input_session, now)
        elif not has_data and now - self._last_receive_time > timeout + self._reader.max_delay:
            # Reset the reader, so that unrelated datagrams do not count toward a later stream's probe limits.
            self._reader.reset()
            self._last_receive_time = now

    def _handle_live_timeout(self, input_session: InputSession, now: float) -> None:
        timeout = self._options.input_timeout
        # A flush is needed only for reordered frames, and is safe only if another key frame will follow.
        should_flush = input_session.has_reordering and input_session.key_frame_cadence.is_periodic
        if self._last_unit_time > max(self._last_video_time + timeout / 2, now - timeout):
            input_session.record_video_outage()
            if should_flush:
                self._flush_decoder()
        elif should_flush or self._last_receive_time - self._unused_data_time > _MAX_UNUSED_SECONDS:
            self._finish_input_session()

    def _finish_input_session(self, *, is_last: bool = False) -> None:
        try:
            self._handle_events(self._reader.finish(time.monotonic()))
        except InputError:
            if is_last and not self._source.is_live and not self._has_received_video:
                raise
        self._close_input_session()
        self._reader.reset()

    def _close_input_session(self) -> None:
        self._enqueue_units(self._audio_concealer.finish())
        self._flush_decoder()
        self._input_session = None
        self._reset_unused_data()
