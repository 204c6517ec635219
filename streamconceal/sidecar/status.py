"""Exports the metrics and the health of one channel."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from prometheus_client import CollectorRegistry, Gauge

from streamconceal.runtime.health import Health, HealthStatus
from streamconceal.runtime.metrics import serve_metrics
from streamconceal.sidecar.metrics import format_metric_name

StatusExporter = Callable[
    [str | None, CollectorRegistry, Callable[[], Health]], AbstractContextManager[object]
]
"""The signature of `serve_channel_status`."""


def register_health_gauge(registry: CollectorRegistry, get_health: Callable[[], Health]) -> None:
    def is_current(status: HealthStatus) -> bool:
        return get_health().status == status

    gauge = Gauge(format_metric_name("health"), "1 for the status of /health", ["status"], registry=registry)
    for status in HealthStatus:
        gauge.labels(status).set_function(partial(is_current, status))


def serve_channel_status(
    address: str | None, registry: CollectorRegistry, get_health: Callable[[], Health]
) -> AbstractContextManager[object]:
    register_health_gauge(registry, get_health)
    return serve_metrics(address, registry, get_health)
