"""Runs the decoder process, queues its input, and restarts it after a crash or a hang."""

import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Queue
from typing import NamedTuple

from streamconceal.decode.frame import Frame
from streamconceal.errors import DecoderError, StreamconcealError
from streamconceal.runtime.child_process import CHANNEL_ERRORS, ChildProcess, PickleChannel
from streamconceal.runtime.logs import log_event, log_warning
from streamconceal.sidecar.checkpoint import Checkpoint
from streamconceal.sidecar.decoder_process import FrameMessage, run_decoder
from streamconceal.sidecar.input_session import InputSession
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.side_data import SideData
from streamconceal.transport.model import Fragment

_START_TIMEOUT_SECONDS, _HANG_TIMEOUT_SECONDS, _EXIT_TIMEOUT_SECONDS, _RESTART_DELAY_SECONDS = 300, 60, 1, 0.1
_MAX_BACKLOG_SECONDS, _MAX_BACKLOG_BYTES = 10, 128 << 20
_MAX_PIPE_BATCHES = 2
_MAX_MERGED_BATCHES = 16
_FRAME_QUEUE_CAPACITY = 4


class QueuedFrame(NamedTuple):
    input_session: InputSession
    frame: Frame
    side_data: SideData


class _FragmentBatch(NamedTuple):
    input_session: InputSession
    fragments: list[Fragment] | None
    """None marks the end of the input session."""
    enqueue_time: float

    @property
    def byte_count(self) -> int:
        return sum(len(fragment.data) for fragment in self.fragments or ())


class DecoderSupervisor:
    def __init__(self, options: SidecarOptions, metrics: SidecarMetrics, *, is_live: bool) -> None:
        self._options, self._metrics, self._is_live = options, metrics, is_live
        self.frame_queue: Queue[QueuedFrame | None] = Queue(_FRAME_QUEUE_CAPACITY)
        """None marks the end of the stream."""
        self.is_ready = False
        self.worker_problem: str | None = None
        self.first_error: StreamconcealError | None = None
        """Only the first error is stored, because later errors may be its consequences."""
        self._backlog_changed = threading.Condition()
        self._backlog: deque[_FragmentBatch] = deque()
        self._backlog_bytes = 0
        self._is_busy = self._is_closed = self._is_killed = self._has_started = False
        self._process: ChildProcess | None = None
        metrics.queue_depth.labels("decoder").set_function(self._backlog.__len__)
        metrics.queue_depth.labels("pictures").set_function(self.frame_queue.qsize)

    @property
    def has_work(self) -> bool:
        return (self.is_ready and (self._is_busy or bool(self._backlog))) or not self.frame_queue.empty()

    def feed(self, input_session: InputSession, fragments: list[Fragment] | None) -> None:
        """Queue `fragments`. A full backlog blocks a pipe input, and is discarded for a live input."""
        batch = _FragmentBatch(input_session, fragments, time.monotonic())
        with self._backlog_changed:
            self._backlog_changed.wait_for(lambda: self._is_live or len(self._backlog) < _MAX_PIPE_BATCHES)
            if (
                self._is_live
                and self._backlog
                and self._is_backlog_over_limit(batch.enqueue_time - self._backlog[0].enqueue_time)
            ):
                self._discard_backlog(batch.enqueue_time)
            self._backlog.append(batch)
            self._backlog_bytes += batch.byte_count
            self._backlog_changed.notify_all()

    def _is_backlog_over_limit(self, age_seconds: float) -> bool:
        return age_seconds > _MAX_BACKLOG_SECONDS or self._backlog_bytes > _MAX_BACKLOG_BYTES

    def _discard_backlog(self, now: float) -> None:
        log_warning("decoder_too_slow", discarded_bytes=self._backlog_bytes)
        self._metrics.overflows.labels("decoder").inc()
        end_marker = _FragmentBatch(self._backlog[0].input_session, None, now)
        self._backlog.clear()
        self._backlog.append(end_marker)
        self._backlog_bytes = 0

    def close(self) -> None:
        """Signal the end of the input."""
        with self._backlog_changed:
            self._is_closed = True
            self._backlog_changed.notify_all()

    def kill(self) -> None:
        self._is_killed = True
        if self._process:
            self._process.kill()

    def run(self) -> None:
        while not self._is_closed or self._backlog or not self._has_started:
            try:
                with self._start_child() as channel:
                    while batch := self._pop_batch():
                        try:
                            self._decode_batch(channel, batch)
                        except CHANNEL_ERRORS:
                            self._requeue_undecoded(batch)
                            raise
            except (*CHANNEL_ERRORS, StreamconcealError) as error:
                if self._is_killed:
                    return
                self._handle_crash(error)
        self.frame_queue.put(None)

    @contextmanager
    def _start_child(self) -> Iterator[PickleChannel]:
        # A separate session shields the child from signals to the process group, also during its startup.
        self._process = process = ChildProcess(
            run_decoder, hang_timeout=_START_TIMEOUT_SECONDS, start_new_session=True
        )
        channel = process.channel
        try:
            channel.send(self._options)
            if error := channel.receive():
                raise error
            channel.set_timeout(_HANG_TIMEOUT_SECONDS)
            self.is_ready = self._has_started = True
            log_event("decoder_ready", pid=process.pid)
            yield channel
        finally:
            self.is_ready = self._is_busy = False
            process.close(_EXIT_TIMEOUT_SECONDS)

    def _handle_crash(self, error: Exception) -> None:
        exit_status = self._process.exit_status if self._process else None
        cause = (
            signal.strsignal(-exit_status)
            if exit_status is not None and exit_status < 0 and not isinstance(error, TimeoutError)
            else repr(error)
        )
        if not self._has_started:
            raise (
                error
                if isinstance(error, StreamconcealError)
                else DecoderError(f"the decoder process failed: {cause}")
            )
        log_event("decoder_crashed", logging.ERROR, cause=cause)
        self._metrics.decoder_restarts.inc()
        # A decoder that fails at every start must not prevent shutdown.
        self._has_started = not self._is_closed
        time.sleep(_RESTART_DELAY_SECONDS)

    def _pop_batch(self) -> _FragmentBatch | None:
        with self._backlog_changed:
            self._is_busy = False
            self._backlog_changed.wait_for(lambda: self._backlog or self._is_closed)
            if not self._backlog:
                return None
            self._is_busy, batch = True, self._backlog.popleft()
            for _ in range(_MAX_MERGED_BATCHES if self._is_live else 0):
                if batch.fragments and self._backlog and (next_fragments := self._backlog[0].fragments):
                    batch.fragments.extend(next_fragments)
                    self._backlog.popleft()
            self._backlog_bytes -= batch.byte_count
            self._backlog_changed.notify_all()
            return batch

    def _requeue_undecoded(self, failed_batch: _FragmentBatch) -> None:
        if undecoded := failed_batch.input_session.replay_buffer.restart():
            batches = [_FragmentBatch(failed_batch.input_session, undecoded, time.monotonic())]
            if failed_batch.fragments is None:
                batches.append(failed_batch)
            with self._backlog_changed:
                self._backlog.extendleft(reversed(batches))
                self._backlog_bytes += batches[0].byte_count

    def _decode_batch(self, channel: PickleChannel, batch: _FragmentBatch) -> None:
        replay_buffer = batch.input_session.replay_buffer
        channel.send(None if batch.fragments is None else replay_buffer.prepare_fragments(batch.fragments))
        while (message := channel.receive()) is not None:
            if isinstance(message, Checkpoint):
                replay_buffer.set_checkpoint(message)
                batch.input_session.key_frame_cadence.record_frame(message.is_key_frame)
            elif isinstance(message, FrameMessage):
                self._metrics.remote_jobs.inc(message.remote_jobs)
                self._metrics.deadline_misses.inc(message.deadline_misses)
                self.worker_problem = message.worker_problem
                self.frame_queue.put(QueuedFrame(batch.input_session, message.frame, message.side_data))
            else:
                self.first_error = self.first_error or message
                log_warning("undecodable", cause=message)
        if batch.fragments is None:
            # After a video timeout or a discarded backlog, the input session continues beyond its end marker.
            replay_buffer.restart()
