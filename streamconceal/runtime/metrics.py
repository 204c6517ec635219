"""HTTP server for Prometheus metrics at /metrics and a health check at /health."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.metadata import version
from socketserver import ThreadingTCPServer

from prometheus_client import CollectorRegistry, Info, ProcessCollector
from prometheus_client.exposition import choose_encoder

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.health import Health
from streamconceal.runtime.logs import log_event

HealthCheck = Callable[[], Health | str | None]
"""A callback that may also return just a problem, or None if healthy. The server's threads call it."""

LATENCY_BUCKETS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 5, 20, 60, 300)


def create_registry() -> CollectorRegistry:
    """Return a registry that exports the version, and the process's memory, CPU time and descriptor count."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    Info("streamconceal_build", "The package version", registry=registry).info(
        {"version": version("streamconceal")}
    )
    return registry


class LivenessMonitor:
    """A health check that fails if a loop records no heartbeat for `timeout` seconds."""

    def __init__(self, timeout: float = 10.0) -> None:
        self._timeout = timeout
        self.record_heartbeat()

    def record_heartbeat(self) -> None:
        self._last_heartbeat_time = time.monotonic()

    def get_problem(self) -> str | None:
        stall_seconds = time.monotonic() - self._last_heartbeat_time
        return (
            f"the main loop has been stalled for {stall_seconds:.0f} s"
            if stall_seconds > self._timeout
            else None
        )


@contextmanager
def serve_metrics(
    address: str | None, registry: CollectorRegistry, health_check: HealthCheck
) -> Iterator[Endpoint | None]:
    """Serve on `address` (`[HOST:]PORT`) inside the context, and yield the bound endpoint.

    Port 0 selects a free port. If `address` is None, start no server and yield None.
    """
    if address is None:
        yield None
        return
    requested_endpoint = Endpoint.parse(address, "http")
    try:
        server = _MetricsServer(requested_endpoint, registry, health_check)
    except OSError as error:
        raise InputError(f"cannot serve metrics on {requested_endpoint}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="metrics", daemon=True).start()
        bound_endpoint = requested_endpoint._replace(port=server.server_address[1])
        log_event("metrics_listening", address=str(bound_endpoint))
        try:
            yield bound_endpoint
        finally:
            server.shutdown()


class _MetricsServer(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, endpoint: Endpoint, registry: CollectorRegistry, health_check: HealthCheck) -> None:
        self.address_family = socket.AF_INET6 if endpoint.is_ipv6 else socket.AF_INET
        self.registry, self.health_check = registry, health_check
        super().__init__(endpoint, _MetricsRequestHandler)


class _MetricsRequestHandler(BaseHTTPRequestHandler):
    server: _MetricsServer
    timeout = 5

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self._send_body(HTTPStatus.OK, content_type, encode(self.server.registry))
        elif health := self._find_health(path):
            status = HTTPStatus.SERVICE_UNAVAILABLE if health.problem else HTTPStatus.OK
            self._send_body(status, "application/json", json.dumps(health.to_json()).encode())
        else:
            self._send_body(HTTPStatus.NOT_FOUND, "text/plain", b"try /metrics or /health\n")

    do_HEAD = do_GET

    def _find_health(self, path: str) -> Health | None:
        """Return the result for /health or /health/CHANNEL, or None for any other path."""
        if not path.startswith("/health"):
            return None
        result = self.server.health_check()
        health = result if isinstance(result, Health) else Health(result)
        return health if path == "/health" else (health.channels or {}).get(path.removeprefix("/health/"))

    def _send_body(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_: object, **__: object) -> None:
        """Disable the access log."""
