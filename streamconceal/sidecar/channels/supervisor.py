"""Starts and stops the channels of a configuration, and merges their metrics and health."""

import logging
import signal
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from queue import SimpleQueue

from prometheus_client import Gauge, Metric
from prometheus_client.registry import Collector

from streamconceal.errors import InputError, StreamconcealError
from streamconceal.runtime.health import Health, HealthStatus
from streamconceal.runtime.logs import log_event, set_log_level
from streamconceal.runtime.metrics import create_registry, serve_metrics
from streamconceal.runtime.resources import get_default_worker_count
from streamconceal.runtime.signals import stop_on_signals
from streamconceal.sidecar.channels.config import ChannelConfig, SupervisorConfig
from streamconceal.sidecar.channels.isolated import IsolatedChannel
from streamconceal.sidecar.channels.runner import Channel, ChannelRunner
from streamconceal.sidecar.metrics import format_metric_name
from streamconceal.sidecar.pass_through.repair_pool import RepairPool
from streamconceal.sidecar.pass_through.service import MonitoredChannel

_POLL_SECONDS = 0.1


def run_supervisor(load_config: Callable[[], SupervisorConfig]) -> None:
    """Run until SIGINT or SIGTERM, and call `load_config` again on SIGHUP. Call from the main thread only."""
    reload_requests = SimpleQueue[None]()
    with stop_on_signals() as stop:
        signal.signal(signal.SIGHUP, lambda *_: reload_requests.put(None))
        config = load_config()
        supervisor = ChannelSupervisor()
        with (
            serve_metrics(config.metrics_address, supervisor.registry, supervisor.get_health),
            closing(supervisor),
        ):
            supervisor.apply_config(config)
            while not stop.wait(_POLL_SECONDS):
                if not reload_requests.empty():
                    reload_requests.get()
                    supervisor.reload_config(load_config)
    log_event("stopped")


class ChannelSupervisor(Collector):
    """Other threads may call `collect` and `get_health`."""

    def __init__(self) -> None:
        self._config: SupervisorConfig | None = None
        self._runners: dict[str, ChannelRunner] = {}
        self._stopping_runners: list[ChannelRunner] = []
        self._pool: RepairPool | None = None
        self._reload_error: str | None = None
        self.registry = create_registry()
        self.registry.register(self)
        Gauge(
            format_metric_name("config_valid"), "0 if the last reload was rejected", registry=self.registry
        ).set_function(lambda: self._reload_error is None)

    def reload_config(self, load_config: Callable[[], SupervisorConfig]) -> None:
        """Apply the new configuration, or change nothing if any part of it is invalid."""
        assert self._config
        try:
            config = load_config()
            if config.metrics_address != self._config.metrics_address:
                raise InputError("metrics: a change requires a restart")
            if config.worker_count != self._config.worker_count:
                raise InputError("workers: a change requires a restart")
        except Exception as error:
            self._reload_error = str(error) if isinstance(error, StreamconcealError) else repr(error)
            log_event("reload_rejected", logging.ERROR, cause=self._reload_error)
            return
        self._reload_error = None
        self.apply_config(config)

    def apply_config(self, config: SupervisorConfig) -> None:
        self._config = config
        set_log_level(config.log_level)
        self._resize_pool(config)
        unchanged = {
            name: runner
            for name, runner in self._runners.items()
            if config.channels.get(name) == runner.config
        }
        obsolete = [runner for name, runner in self._runners.items() if name not in unchanged]
        for runner in obsolete:
            runner.stop.set()
        self._stopping_runners = [
            item for item in self._stopping_runners + obsolete if item.thread.is_alive()
        ]
        # The dictionary is replaced instead of modified, because other threads iterate over it.
        self._runners = {
            name: unchanged.get(name) or self._start_runner(name, channel_config)
            for name, channel_config in config.channels.items()
        }
        log_event(
            "config_applied",
            started=[name for name in self._runners if name not in unchanged],
            stopped=[runner.name for runner in obsolete],
            unchanged=len(unchanged),
        )

    def _resize_pool(self, config: SupervisorConfig) -> None:
        # A channel runs one repair at a time, so more processes than channels would be idle.
        if channel_count := sum(channel.options.is_pass_through for channel in config.channels.values()):
            max_count = get_default_worker_count() if config.worker_count is None else config.worker_count
            self._pool = self._pool or RepairPool(min(max_count, 1))
            self._pool.add_workers(min(max_count, channel_count))

    def _start_runner(self, name: str, config: ChannelConfig) -> ChannelRunner:
        create_channel: Callable[[], Channel] = partial(IsolatedChannel, name, config.options)
        if config.options.is_pass_through:
            assert self._pool
            create_channel = partial(MonitoredChannel, config.options, self._pool)
        predecessors = [
            runner
            for runner in self._stopping_runners
            if runner.name == name or runner.config.resources.keys() & config.resources
        ]
        return ChannelRunner(name, config, create_channel, predecessors)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, runner in self._runners.items():
            for family in runner.collect():
                if family.name.startswith(format_metric_name("")):
                    merged = families.setdefault(
                        family.name, Metric(family.name, family.documentation, family.type)
                    )
                    merged.samples += [
                        sample._replace(labels={"channel": name, **sample.labels})
                        for sample in family.samples
                        if not sample.name.endswith("_created")
                    ]
        return families.values()

    def get_health(self) -> Health:
        """Return a problem only if every channel has one, so that a probe restarts no working channel."""
        channels = {name: runner.get_health() for name, runner in self._runners.items()}
        if all(health.problem for health in channels.values()):
            return Health("no channel is healthy", channels=channels)
        impaired_count = sum(health.status != HealthStatus.HEALTHY for health in channels.values())
        degradation = f"{impaired_count} of {len(channels)} channels are impaired" if impaired_count else None
        if self._reload_error:
            degradation = f"the last reload was rejected: {self._reload_error}"
        return Health(None, degradation, channels)

    def close(self) -> None:
        """Stop all channels in parallel, and wait until they have flushed their outputs."""
        runners = [*self._runners.values(), *self._stopping_runners]
        for runner in runners:
            runner.stop.set()
        for runner in runners:
            runner.thread.join()
        if self._pool:
            self._pool.close()
