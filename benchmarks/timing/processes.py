"""Starts brokers, workers and other servers on loopback, as child processes."""

import multiprocessing
import socket
import threading
from contextlib import ExitStack, contextmanager

from streamconceal.remote.broker import run_broker
from streamconceal.remote.limits import BrokerLimits


def serve_broker(address):
    run_broker(address, threading.Event(), limits=BrokerLimits())


def find_free_addresses(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"tcp://127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


@contextmanager
def start_process(target, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield process.pid
    finally:
        process.kill()
