"""A broker and workers on threads of the test process, connected over loopback."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from streamconceal.remote.broker import run_broker
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.worker import run_worker
from tests.support.remote_harness import fetch, parse_metric


class ThreadedDeployment:
    def __init__(self):
        self._executor, self._stop_events = ThreadPoolExecutor(8), []
        with (
            socket.create_server(("127.0.0.1", 0)) as first,
            socket.create_server(("127.0.0.1", 0)) as second,
        ):
            self.address = f"tcp://127.0.0.1:{first.getsockname()[1]}"
            self._metrics_address = f"127.0.0.1:{second.getsockname()[1]}"
        self._start_server(run_broker, limits=BrokerLimits(), metrics=self._metrics_address)

    def start_worker(self, conceal, **options):
        """Start a worker with the batch callback `conceal`. Return a function that stops it."""
        return self._start_server(run_worker, lambda _: conceal, **options)

    def get_metric(self, name, **labels):
        return parse_metric(fetch(self._metrics_address, "/metrics")[1], f"broker_{name}", **labels)

    def _start_server(self, run, *arguments, **options):
        self._stop_events.append(stop_event := threading.Event())
        future = self._executor.submit(run, self.address, *arguments, stop_event, **options)
        return lambda: (stop_event.set(), future.result())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stop_event in self._stop_events:
            stop_event.set()
        self._executor.shutdown()
