"""Runs a re-encoding channel in a child process, because its encoder can crash and needs a core of its own.

The parent sends the options, and then None to stop the child, which also stops if the parent dies. The child
sends a `_Snapshot` at regular intervals, and the exception that ends the channel.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric

from streamconceal.errors import DecoderError, StreamconcealError
from streamconceal.runtime.child_process import CHANNEL_ERRORS, ChildProcess, PickleChannel
from streamconceal.runtime.health import Health
from streamconceal.runtime.logs import CHANNEL_VARIABLE, configure_json_logging, log_event, log_warning
from streamconceal.sidecar.options import SidecarOptions

_SNAPSHOT_SECONDS = 0.5
_HANG_TIMEOUT_SECONDS, _STOP_TIMEOUT_SECONDS = 60, 30


class _Snapshot(NamedTuple):
    metrics: list[Metric]
    health: Health


class IsolatedChannel:
    def __init__(self, name: str, options: SidecarOptions) -> None:
        self._name, self._options = name, options
        self._snapshot = _Snapshot([], Health("starting"))

    def collect(self) -> list[Metric]:
        return self._snapshot.metrics

    def get_health(self) -> Health:
        return self._snapshot.health

    def run(self, stop: threading.Event) -> None:
        # A separate session shields the child from a terminal's signals, such as the SIGHUP of a reload.
        process = ChildProcess(
            run_channel_process,
            hang_timeout=_HANG_TIMEOUT_SECONDS,
            environment={CHANNEL_VARIABLE: self._name},
            start_new_session=True,
        )
        log_event("channel_process_started", pid=process.pid)
        try:
            process.channel.send(self._options)
            self._receive_snapshots(process, stop)
        except TimeoutError:
            raise DecoderError("the channel's process is not responding") from None
        except CHANNEL_ERRORS:
            if (exit_status := process.close(exit_timeout=1)) and not stop.is_set():
                cause = signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"
                raise DecoderError(f"the channel's process failed: {cause}") from None
        finally:
            process.close()

    def _receive_snapshots(self, process: ChildProcess, stop: threading.Event) -> None:
        stop_time = None
        while stop_time is None or time.monotonic() - stop_time < _STOP_TIMEOUT_SECONDS:
            if isinstance(message := process.channel.receive(), StreamconcealError):
                raise message
            self._snapshot = message
            if stop.is_set() and stop_time is None:
                stop_time = time.monotonic()
                process.channel.send(None)
        raise TimeoutError


def run_channel_process(channel: PickleChannel) -> None:
    configure_json_logging()
    options, lock = channel.receive(), threading.Lock()
    threading.Thread(target=_terminate_on_request, args=(channel,), daemon=True).start()

    def send_message(message: object) -> None:
        with lock, suppress(OSError):
            channel.send(message)

    try:
        from streamconceal.sidecar.service import run_sidecar

        run_sidecar(options, partial(_publish_snapshots, send_message))
    except StreamconcealError as error:
        send_message(error)
    except Exception as error:
        log_warning("channel_crashed", traceback=traceback.format_exc())
        send_message(DecoderError(repr(error)))
    # Interpreter shutdown can block or abort while a stage's thread is inside FFmpeg.
    sys.stderr.flush()
    os._exit(0)


def _terminate_on_request(channel: PickleChannel) -> None:
    with suppress(*CHANNEL_ERRORS):
        channel.receive()
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def _publish_snapshots(
    send_message: Callable[[object], None],
    _address: str | None,
    registry: CollectorRegistry,
    get_health: Callable[[], Health],
) -> Iterator[None]:
    def send_snapshots() -> None:
        while True:
            send_message(_Snapshot(list(registry.collect()), get_health()))
            time.sleep(_SNAPSHOT_SECONDS)

    threading.Thread(target=send_snapshots, daemon=True).start()
    yield
