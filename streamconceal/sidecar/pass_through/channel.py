"""One pass-through channel, with a thread for each input, one for the delay line, and one for the output."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from itertools import chain

import numpy as np

from streamconceal.errors import InputError
from streamconceal.files.window.messages import TimedPackets
from streamconceal.runtime.logs import log_event, log_warning
from streamconceal.sidecar.input_factory import open_backup_input, open_input
from streamconceal.sidecar.inputs.sources import LiveSource, SourceEvent, UdpSource
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.pass_through.delay_buffer import NO_PACKETS, join_packets
from streamconceal.sidecar.pass_through.metrics import PassThroughMetrics
from streamconceal.sidecar.pass_through.output import PacedOutput
from streamconceal.sidecar.pass_through.packet_input import InputBatch
from streamconceal.sidecar.pass_through.pcr_clock import PcrClock
from streamconceal.sidecar.pass_through.redundant_input import RedundantInput
from streamconceal.sidecar.pass_through.repair_driver import RepairDriver
from streamconceal.sidecar.pass_through.repair_pool import RepairPool

InputObserver = Callable[[np.ndarray, float], None]
"""Receives the input packets before their repair, possibly none, and the current time."""

# The cost of a step is mostly per call, so steps are short only while a repair is pending.
_STEP_SECONDS, _REPAIR_STEP_SECONDS = 0.35, 0.1
_OUTPUT_LEAD_SECONDS = _STEP_SECONDS + 0.15
# A wakeup costs more than its datagrams, but they must fit in a socket buffer of the default size.
_BATCH_DATAGRAM_COUNT, _MAX_BATCH_GROWTH = 32, 1.1
_MIN_BATCH_SECONDS, _MAX_BATCH_SECONDS = 0.004, 0.032
_JOIN_TIMEOUT_SECONDS, _MAX_PIPE_LAG_SECONDS = 2.0, 1.0
_EMPTY_BATCH = InputBatch(NO_PACKETS, [], [])


class PassThroughChannel:
    def __init__(
        self,
        options: SidecarOptions,
        pool: RepairPool,
        on_input: InputObserver | None = None,
        metrics: PassThroughMetrics | None = None,
    ) -> None:
        self._options, self._pool, self._on_input = options, pool, on_input
        self.metrics = metrics or PassThroughMetrics()
        self._input, self._input_lock = RedundantInput(options), threading.Lock()
        self._driver: RepairDriver | None = None
        self._stop_input, self._abort = threading.Event(), threading.Event()
        self._pipe_blocks = deque[TimedPackets]()
        self._errors: list[BaseException] = []
        self._start_time, self._last_input_time = time.monotonic(), -math.inf
        self._is_silent, self._unreported_byte_count = False, 0

    def check_health(self) -> str | None:
        if self._last_input_time == -math.inf:
            return "no packets received yet"
        if (
            seconds := time.monotonic() - self._last_input_time
        ) > self._options.input_timeout + _STEP_SECONDS:
            return f"no packets received for {seconds:.0f} s"
        return None if self._pool.is_ready else "the repair process is starting"

    def check_degradation(self) -> str | None:
        return self._driver.check_degradation() if self._driver else None

    def run(self, stop: threading.Event) -> None:
        """Run until the input ends or `stop` is set, and then output the delayed packets."""
        with ExitStack() as stack:
            sources = [
                open_input(stack, self._options),
                *filter(None, [open_backup_input(stack, self._options)]),
            ]
            output = PacedOutput(stack, self._options, self.metrics)
            is_paced = sources[0].is_live or output.is_network
            self._driver = driver = RepairDriver(
                self._options, self._pool, self.metrics, _OUTPUT_LEAD_SECONDS if is_paced else None
            )
            stack.callback(driver.cancel_repair)
            if is_paced:
                self._run_paced(stack, sources, output, stop)
            else:
                self._run_unpaced(sources[0], output, stop)
            if self._last_input_time == -math.inf and not stop.is_set():
                raise InputError("the input contains no MPEG-TS packets")

    def _start_thread(self, stack: ExitStack, target: Callable[[], None]) -> threading.Thread:
        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                self._errors.append(error)

        thread = threading.Thread(target=copy_context().run, args=(run_target,), daemon=True)
        thread.start()
        stack.callback(thread.join, _JOIN_TIMEOUT_SECONDS)
        stack.callback(self._abort.set)
        stack.callback(self._stop_input.set)
        return thread

    def _raise_thread_error(self) -> None:
        if self._errors:
            raise self._errors[0]

    def _receive(self, input_index: int, source: LiveSource) -> None:
        reader, batch_seconds = self._input.readers[input_index], _MIN_BATCH_SECONDS
        if isinstance(source, UdpSource):
            # Sleeping after a read takes one wakeup per batch, and sleeping after a poll takes two.
            source.batch_delay = 0
        for event in source.receive(self._stop_input):
            self._feed_input(input_index, event)
            if not (isinstance(source, UdpSource) and isinstance(event, list) and event):
                continue
            if not (reader.receiver and reader.is_protected):
                batch_seconds *= min(_BATCH_DATAGRAM_COUNT / len(event), _MAX_BATCH_GROWTH)
                batch_seconds = min(max(batch_seconds, _MIN_BATCH_SECONDS), _MAX_BATCH_SECONDS)
                time.sleep(batch_seconds)
            else:
                with self._input_lock:
                    requests = list(reader.receiver.pop_requests(time.monotonic()))
                for request in requests:
                    source.send_request(request)

    def _feed_input(self, input_index: int, event: SourceEvent) -> None:
        with self._input_lock:
            if isinstance(event, list):
                self._unreported_byte_count += sum([len(datagram.data) for datagram in event])
                self._input.feed(input_index, event, time.monotonic())
            else:
                self._input.readers[input_index].set_session(event)

    def _pop_input(self, *, is_last: bool = False) -> InputBatch:
        with self._input_lock:
            previous_index, now = self._input.active_index, time.monotonic()
            batch = self._input.pop_batch(now, is_last=is_last)
            self.metrics.input_bytes.inc(self._unreported_byte_count)
            self._unreported_byte_count = 0
        if (index := self._input.active_index) != previous_index:
            log_warning("input_switched", input="backup" if index else "primary")
            self.metrics.backup_active.set(index)
        self._check_silence(len(batch.content.times) > 0, now)
        if self._on_input:
            self._on_input(batch.content.packets, now)
        return batch

    def _check_silence(self, has_packets: bool, now: float) -> None:
        seconds = now - max(self._last_input_time, self._start_time)
        if has_packets:
            self._last_input_time = now
        is_silent = not has_packets and seconds > self._options.input_timeout
        if is_silent != self._is_silent:
            self._is_silent = is_silent
            self.metrics.silent.set(is_silent)
            event, level = ("input_silent", logging.ERROR) if is_silent else ("input_resumed", logging.INFO)
            log_event(event, level, seconds=round(seconds, 3))

    def _run_paced(
        self, stack: ExitStack, sources: list[LiveSource], output: PacedOutput, stop: threading.Event
    ) -> None:
        assert self._driver
        driver, sender = self._driver, self._start_thread(stack, partial(output.run, self._abort))
        if sources[0].is_live:
            receivers = [partial(self._receive, *pair) for pair in enumerate(sources)]
            pop_batch = self._pop_input
        else:
            receivers, pop_batch = [partial(self._receive_pipe, sources[0])], self._pop_pipe_blocks
        threads, has_ended = [self._start_thread(stack, receiver) for receiver in receivers], False
        while not (has_ended and driver.delay_line.is_drained):
            time.sleep(_REPAIR_STEP_SECONDS if driver.delay_line.request else _STEP_SECONDS)
            self._raise_thread_error()
            if stop.is_set():
                self._stop_input.set()
            if has_ended:
                driver.delay_line.finish()
                batch = _EMPTY_BATCH
            else:
                has_ended = not any(thread.is_alive() for thread in threads)
                batch = pop_batch(is_last=has_ended)
            now = time.monotonic()
            output.put(driver.advance(batch, now), now + _OUTPUT_LEAD_SECONDS)
        output.finish()
        sender.join()
        self._raise_thread_error()

    def _iter_pipe_blocks(self, source: LiveSource, stop: threading.Event) -> Iterator[TimedPackets]:
        clock = PcrClock()
        for event in chain(source.receive(stop), [None]):
            self._feed_input(0, event or [])
            is_last = event is None
            block = clock.feed(self._pop_input(is_last=is_last).content.packets, is_last=is_last)
            if len(block.times):
                yield block

    def _receive_pipe(self, source: LiveSource) -> None:
        """Read a pipe at the rate of its PCRs, so that it resembles a live source."""
        clock_offset = -math.inf
        for packets, times in self._iter_pipe_blocks(source, self._stop_input):
            if times[0] + clock_offset < time.monotonic() - _MAX_PIPE_LAG_SECONDS:
                clock_offset = time.monotonic() - times[0]
            self._pipe_blocks.append(TimedPackets(packets, times + clock_offset))
            self._abort.wait(times[-1] + clock_offset - time.monotonic())

    def _pop_pipe_blocks(self, *, is_last: bool = False) -> InputBatch:
        blocks = [self._pipe_blocks.popleft() for _ in range(len(self._pipe_blocks))]
        return _EMPTY_BATCH._replace(content=join_packets(blocks))

    def _run_unpaced(self, source: LiveSource, output: PacedOutput, stop: threading.Event) -> None:
        """Copy a pipe to a file at the speed of the repairs, none of which can then be late."""
        assert self._driver
        driver, now = self._driver, 0.0
        for block in self._iter_pipe_blocks(source, stop):
            now = float(block.times[-1])
            output.write_now(driver.advance(_EMPTY_BATCH._replace(content=block), now))
        driver.delay_line.finish()
        while not driver.delay_line.is_drained:
            now += _STEP_SECONDS
            output.write_now(driver.advance(_EMPTY_BATCH, now))
