"""Runs one pass-through channel until the end of its input or a stop signal."""

import threading
from collections.abc import Iterable
from contextlib import closing

from prometheus_client import Metric

from streamconceal.runtime.health import Health
from streamconceal.runtime.logs import log_event
from streamconceal.runtime.signals import stop_on_signals
from streamconceal.sidecar.input_monitor import InputMonitor
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.pass_through.channel import PassThroughChannel
from streamconceal.sidecar.pass_through.metrics import PassThroughMetrics
from streamconceal.sidecar.pass_through.repair_pool import RepairPool
from streamconceal.sidecar.status import serve_channel_status


class MonitoredChannel:
    """A pass-through channel with the analysis of its input."""

    def __init__(self, options: SidecarOptions, pool: RepairPool) -> None:
        metrics = PassThroughMetrics()
        self.registry, self._monitor = metrics.registry, InputMonitor(metrics)
        self._channel = PassThroughChannel(options, pool, self._monitor.feed, metrics)

    def run(self, stop: threading.Event) -> None:
        self._channel.run(stop)

    def collect(self) -> Iterable[Metric]:
        return self.registry.collect()

    def get_health(self) -> Health:
        degradation = self._channel.check_degradation() or self._monitor.check_degradation()
        return Health(self._channel.check_health(), degradation)


def run_pass_through(options: SidecarOptions) -> None:
    """Call from the main thread only."""
    # A channel runs one repair at a time.
    with closing(RepairPool(1)) as pool:
        channel = MonitoredChannel(options, pool)
        with (
            serve_channel_status(options.metrics_address, channel.registry, channel.get_health),
            stop_on_signals() as stop,
        ):
            channel.run(stop)
    log_event("stopped")
