"""Runs one channel on a thread, and restarts it after any failure."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Metric

from streamconceal.errors import StreamconcealError
from streamconceal.runtime.health import Health
from streamconceal.runtime.logs import log_channel, log_event
from streamconceal.sidecar.backoff import RetryBackoff
from streamconceal.sidecar.channels.config import ChannelConfig
from streamconceal.sidecar.metrics import format_metric_name
from streamconceal.sidecar.status import register_health_gauge

# A failure after a longer run time resets the backoff.
_STABLE_SECONDS = 30


class Channel(Protocol):
    def run(self, stop: threading.Event) -> None: ...

    def collect(self) -> Iterable[Metric]: ...

    def get_health(self) -> Health: ...


class ChannelRunner:
    def __init__(
        self,
        name: str,
        config: ChannelConfig,
        create_channel: Callable[[], Channel],
        predecessors: Sequence["ChannelRunner"],
    ) -> None:
        """The channel starts once `predecessors`, which are stopping, have released its ports and files."""
        self.name, self.config, self._create_channel = name, config, create_channel
        self._predecessors = list(predecessors)
        self._channel: Channel | None = None
        self._problem: str | None = "starting"
        self._registry = CollectorRegistry()
        self._restarts = Counter(
            format_metric_name("channel_restarts"), "Failures of the channel", registry=self._registry
        )
        register_health_gauge(self._registry, self.get_health)
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._run_with_restarts, name=f"channel {name}", daemon=True)
        self.thread.start()

    def get_health(self) -> Health:
        if self._problem or not self._channel:
            return Health(self._problem)
        return self._channel.get_health()

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        if self._channel:
            yield from self._channel.collect()

    def _run_with_restarts(self) -> None:
        log_channel.set(self.name)
        while self._predecessors:
            self._predecessors.pop().thread.join()
        backoff = RetryBackoff("channel_restarting")
        while not self.stop.is_set():
            start_time = time.monotonic()
            cause = self._run_channel()
            if not self.stop.is_set():
                self._problem = f"the channel failed: {cause}"
                self._restarts.inc()
            if time.monotonic() - start_time > _STABLE_SECONDS:
                backoff.record_success()
            backoff.wait_for_retry(self.stop, cause)
        log_event("channel_stopped")

    def _run_channel(self) -> str:
        """Return the reason why the channel ended."""
        log_event("channel_started")
        try:
            self._channel = self._create_channel()
            self._problem = None
            self._channel.run(self.stop)
        except StreamconcealError as error:
            log_event("channel_failed", logging.ERROR, cause=error)
            return str(error)
        except Exception as error:
            log_event("channel_failed", logging.ERROR, cause=repr(error), traceback=traceback.format_exc())
            return repr(error)
        return "the channel stopped unexpectedly"
