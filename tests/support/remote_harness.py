"""Broker and worker processes on loopback. As a script, this runs the CLI, a fake worker or a client."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import msgpack
import numpy as np
import zmq
from prometheus_client.parser import text_string_to_metric_families

from streamconceal.concealment.job import ConcealmentResult

TIMEOUT_SECONDS = 60
"""The timeout for operations that finish almost at once on an idle machine."""
BLOCK, CRASH, RAISE = 201, 202, 203
"""Values of the first pixel that make a fake worker block until `unblock_worker`, exit, or raise."""


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {timeout} s"
        time.sleep(0.02)
    return value


def make_picture(value, size=16):
    """Return a flat image and a mask of its lower half, which a fake worker fills with `value` + 1."""
    lost = np.zeros((size, size), bool)
    lost[size // 2 :] = True
    return np.full((size, size), value, np.uint8), lost


def is_expected_result(result, value):
    half = len(result) // 2
    return (result[:half] == value).all() and (result[half:] == value + 1).all()


def fetch(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}{path}", timeout=TIMEOUT_SECONDS) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def parse_metric(text, name, **labels):
    """Return the sum of the samples of `name` that have `labels`."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"streamconceal_{name}" and labels.items() <= sample.labels.items()
    )


class LoggedProcess:
    def __init__(self, log_path, arguments, **options):
        self.log_path = log_path
        with log_path.open("w") as file:
            self.popen = subprocess.Popen(
                [sys.executable, __file__, *map(str, arguments)], stderr=file, **options
            )

    def get_events(self, name):
        lines = [
            json.loads(line) for line in self.log_path.read_text().split("\n")[:-1] if line.startswith("{")
        ]
        return [line for line in lines if line["event"] == name]

    def wait_for_event(self, name, count=1):
        wait_until(lambda: len(self.get_events(name)) >= count or self.popen.poll() is not None)
        assert len(self.get_events(name)) >= count, self.log_path.read_text()
        return self.get_events(name)[count - 1]

    @property
    def address(self):
        return self.wait_for_event("broker_listening")["address"]

    def fetch(self, path):
        return fetch(self.wait_for_event("metrics_listening")["address"], path)

    def get_metric(self, name, **labels):
        return parse_metric(self.fetch("/metrics")[1], name, **labels)

    def stop(self, signal_number=signal.SIGKILL):
        self.popen.send_signal(signal_number)
        return self.popen.wait(TIMEOUT_SECONDS)


class ProcessHarness:
    def __init__(self, directory):
        self.directory, self._processes, self._context = directory, [], zmq.Context()
        self._sockets = []

    def start(self, *arguments, **options):
        self._processes.append(
            LoggedProcess(self.directory / f"{len(self._processes)}.log", arguments, **options)
        )
        return self._processes[-1]

    def start_broker(self, *options, bind="tcp://127.0.0.1:0", **process_options):
        broker = self.start("broker", "--bind", bind, "--metrics", "0", *options, **process_options)
        broker.wait_for_event("broker_listening")
        return broker

    def start_fake_worker(self, broker, keys="", job_timeout=TIMEOUT_SECONDS):
        worker = self.start("fake-worker", broker.address, self.directory / "unblock", keys, job_timeout)
        worker.wait_for_event("broker_connected")
        return worker

    def unblock_worker(self):
        (self.directory / "unblock").touch()

    def connect_raw_peer(self, broker, **options):
        """Return a peer that implements docs/protocol.md without the package's code."""
        self._sockets.append(socket := self._context.socket(zmq.DEALER))
        for name, value in (
            {"rcvtimeo": 1000 * TIMEOUT_SECONDS, "sndtimeo": 1000 * TIMEOUT_SECONDS} | options
        ).items():
            setattr(socket, name, value)
        socket.connect(broker.address)
        return RawSocketPeer(socket)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.stop()
        self._context.destroy(linger=0)


class RawSocketPeer:
    def __init__(self, socket):
        self.socket = socket

    def send(self, message_type, parts=(), **fields):
        self.socket.send_multipart([msgpack.packb({"v": 1, "type": message_type} | fields), *parts])

    def send_job(self, request_id, value, size=16, **fields):
        image, lost = make_picture(value, size)
        parts = [np.packbits(lost).tobytes(), image.tobytes()]
        self.send("job", parts, **{"id": request_id, "planes": [[size, size]], "bit_depth": 8} | fields)

    def receive(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            header_part, *parts = self.socket.recv_multipart()
            if (header := msgpack.unpackb(header_part))["type"] != "status":
                return header, parts
        raise AssertionError(f"received only status messages for {TIMEOUT_SECONDS} s")


def _run_fake_worker(address, unblock_path, keys, job_timeout):
    from streamconceal.remote.worker import run_worker
    from streamconceal.runtime.logs import configure_json_logging, log_event
    from streamconceal.runtime.signals import stop_on_signals

    def conceal_batch(jobs, _options, budget):
        return [conceal(job, budget) for job in jobs]

    def conceal(job, budget):
        value = int(job.planes[0][0, 0])
        log_event("blocked" if value == BLOCK else "concealing", value=value, budget=budget)
        if value == CRASH:
            os._exit(9)
        if value == RAISE:
            raise MemoryError("simulated allocation failure")
        wait_until(lambda: value != BLOCK or Path(unblock_path).exists())
        return ConcealmentResult(
            [
                np.where(job.get_plane_mask(index), value + 1, plane).astype(plane.dtype)
                for index, plane in enumerate(job.planes)
            ],
            "fake-worker",
        )

    configure_json_logging()
    keys = Path(keys) if keys else None
    with stop_on_signals() as stop_event:
        run_worker(address, lambda _: conceal_batch, stop_event, keys=keys, job_timeout=float(job_timeout))


def _run_client(address):
    from streamconceal.remote.client import Client

    values = [BLOCK, *range(20)]
    with Client(address, timeout=TIMEOUT_SECONDS) as client:
        results = list(client.conceal_many(map(make_picture, values)))
    assert all(is_expected_result(result, value) for result, value in zip(results, values, strict=True))


if __name__ == "__main__":
    signal.alarm(600)  # Exit even if the test run is killed.
    if sys.argv[1] == "fake-worker":
        _run_fake_worker(*sys.argv[2:])
    elif sys.argv[1] == "client":
        _run_client(sys.argv[2])
    else:
        from streamconceal.cli import main

        main.main()
