"""Send each packet at its output time."""

import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from queue import Empty, Queue
from typing import BinaryIO

import numpy as np

from streamconceal.errors import OutputError
from streamconceal.files.window.messages import TimedPackets
from streamconceal.runtime.logs import RateLimitedWarning
from streamconceal.sidecar.options import PIPE, SidecarOptions
from streamconceal.sidecar.outputs.datagram_sender import DatagramSender, open_datagram_sender
from streamconceal.sidecar.outputs.file import open_output_file
from streamconceal.sidecar.pass_through.delay_buffer import NO_PACKETS, join_packets
from streamconceal.sidecar.pass_through.metrics import PassThroughMetrics
from streamconceal.sidecar.udp import UdpSender
from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.packets import PACKETS_PER_DATAGRAM

_DATAGRAM_SIZE = PACKETS_PER_DATAGRAM * TS_PACKET_SIZE
# Each wakeup costs as much CPU time as several datagrams.
_SEND_INTERVAL_SECONDS, _WRITE_INTERVAL_SECONDS = 0.016, 0.04
_MAX_FILL_SECONDS = 0.05
_MAX_QUEUED_BLOCKS, _POLL_SECONDS = 64, 0.1


class PacedOutput:
    """`put` and `finish` are for the channel's thread, and `run` for a thread of its own."""

    def __init__(self, stack: ExitStack, options: SidecarOptions, metrics: PassThroughMetrics) -> None:
        target, self._metrics = options.target, metrics
        self.is_network = "://" in target
        self._write: Callable[[bytes], None]
        if self.is_network:
            sender = open_datagram_sender(stack, target, metrics)
            self._write = lambda data: self._send_datagrams(sender, data)
        else:
            file = stack.enter_context(
                open_output_file(None if target == PIPE else Path(target), options.overwrite)
            )
            self._write = lambda data: _write_file(file, data)
        self._queue, self._remainder = Queue[TimedPackets | None](), NO_PACKETS
        self._warn_send_failed = RateLimitedWarning("send_failed")
        self._warn_overflow = RateLimitedWarning("output_overflow")

    def write_now(self, block: TimedPackets) -> None:
        if data := block.packets.tobytes():
            self._write(data)
            self._metrics.output_bytes.inc(len(data))

    def _send_datagrams(self, sender: DatagramSender, data: bytes) -> None:
        try:
            if isinstance(sender, UdpSender):
                sender.send_segments(data, _DATAGRAM_SIZE)
                return
            for offset in range(0, len(data), _DATAGRAM_SIZE):
                sender.send(data[offset : offset + _DATAGRAM_SIZE])
        except OSError as error:
            self._warn_send_failed(cause=error)

    def put(self, block: TimedPackets, next_time: float) -> None:
        """Queue `block`. Its last packets can wait for the next one, at `next_time`, to fill a datagram."""
        block = join_packets([self._remainder, block])
        count = len(block.times)
        if count and next_time - block.times[-1] < _MAX_FILL_SECONDS:
            count -= count % PACKETS_PER_DATAGRAM
        self._remainder = block.select_range(count)
        if count and self._queue.qsize() >= _MAX_QUEUED_BLOCKS:
            self._metrics.overflows.labels("output").inc()
            self._warn_overflow()
        elif count:
            self._queue.put(block.select_range(0, count))

    def finish(self) -> None:
        if len(self._remainder.times):
            self._queue.put(self._remainder)
        self._queue.put(None)

    def run(self, abort: threading.Event) -> None:
        """Output the queued blocks, whose times are `time.monotonic()` values, until `finish` or `abort`."""
        while not abort.is_set():
            try:
                block = self._queue.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if block is None:
                return
            self._send_block(block)

    def _send_block(self, block: TimedPackets) -> None:
        data, interval = (
            block.packets.tobytes(),
            _SEND_INTERVAL_SECONDS if self.is_network else _WRITE_INTERVAL_SECONDS,
        )
        # The datagrams of one interval leave together, in its middle.
        middle_times = block.times[PACKETS_PER_DATAGRAM // 2 :: PACKETS_PER_DATAGRAM]
        times = np.append(middle_times, block.times[-1])[: -(-len(data) // _DATAGRAM_SIZE)].tolist()
        index = 0
        while index < len(times):
            if (wait_seconds := times[index] + interval / 2 - time.monotonic()) > 0:
                time.sleep(wait_seconds)
            stop = bisect_right(times, times[index] + interval)
            self._write(data[index * _DATAGRAM_SIZE : stop * _DATAGRAM_SIZE])
            index = stop
        self._metrics.output_bytes.inc(len(data))


def _write_file(file: BinaryIO, data: bytes) -> None:
    try:
        file.write(data)
        file.flush()
    except OSError as error:
        raise OutputError(f"cannot write the output: {error.strerror}") from error
