"""Tests for the broker under overload. The protocol tests run on a simulated clock."""

import heapq
import json
import re
import resource
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path

import msgpack
import pytest

from streamconceal import InputError
from streamconceal.remote.broker_metrics import BrokerMetrics
from streamconceal.remote.broker_protocol import BrokerProtocol
from streamconceal.remote.client import Client
from streamconceal.remote.errors import DeadlineError, UnavailableError
from streamconceal.remote.inbox import Inbox, ReceivedMessage
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.wire import Message, MessageType, decode_message
from tests.support.remote_harness import (
    BLOCK,
    TIMEOUT_SECONDS,
    ProcessHarness,
    is_expected_result,
    make_picture,
    wait_until,
)

LIVE_OPTIONS = {"mode": "live", "deadline_ms": 1000 * TIMEOUT_SECONDS}


class Simulation:
    """Workers and closed-loop clients around a `BrokerProtocol`. Each message takes 1 ms."""

    def __init__(self, worker_count=1):
        self.now, self.job_seconds, self._events, self._sequence_numbers = 0.0, 0.05, [], count()
        self.metrics, self._deadlines_ms, self._submit_times = BrokerMetrics(), {}, {}
        self.latencies = {MessageType.RESULT: [], MessageType.ERROR: []}
        self._protocol = BrokerProtocol(BrokerLimits(), self._deliver, lambda _: True, self.metrics)
        for worker in (b"worker %d" % index for index in range(worker_count)):
            self._schedule(0, worker, MessageType.HELLO, role="worker")
            self._schedule(0, worker, MessageType.READY, lane="live")

    def add_client(self, deadline_ms):
        self._deadlines_ms[client := b"client %d" % len(self._deadlines_ms)] = deadline_ms
        self._submit_job(client)

    def run_until(self, end_time):
        while self.now < end_time:
            wake_time = self._protocol.advance(self.now)
            if self._events and self._events[0][0] <= wake_time:
                self.now, _, peer, message = heapq.heappop(self._events)
                self._protocol.receive(peer, message.encode(), self.now)
            else:
                self.now = wake_time

    def _schedule(self, delay, peer, message_type, parts=(), **fields):
        message = Message(message_type, fields, parts)
        heapq.heappush(self._events, (self.now + delay + 0.001, next(self._sequence_numbers), peer, message))

    def _submit_job(self, client):
        self._submit_times[client] = self.now
        fields = {
            "planes": [[1, 1]],
            "bit_depth": 8,
            "mode": "live",
            "deadline_ms": self._deadlines_ms[client],
        }
        self._schedule(0, client, MessageType.JOB, [b"\0", b"\0"], id=0, **fields)

    def _deliver(self, peer, message):
        if message.message_type == MessageType.JOB:
            fields = {"id": message.id, "method": "test", "rows": [[0, 0]]}
            self._schedule(self.job_seconds, peer, MessageType.RESULT, [b""], **fields)
            self._schedule(self.job_seconds, peer, MessageType.READY, lane="live")
        elif message.message_type in self.latencies:
            self.latencies[message.message_type].append(self.now - self._submit_times[peer])
            self._submit_job(peer)
        return True


@pytest.mark.parametrize(
    ("worker_count", "deadlines_ms"),
    [
        (1, [500] * 12),
        (1, [500] * 48),
        (3, [500] * 48),
        (1, [70] * 8),
        (1, [20, 20, 200, 900] * 6),
        (1, [20, 500]),
    ],
)
def test_workers_deliver_their_capacity_at_any_load(worker_count, deadlines_ms):
    simulation = Simulation(worker_count)
    for deadline_ms in deadlines_ms:
        simulation.add_client(deadline_ms)
    simulation.run_until(4)
    assert len(simulation.latencies[MessageType.RESULT]) >= 0.85 * worker_count * 4 / 0.05


def test_rejections_of_clients_in_retry_loop_are_rate_limited():
    simulation = Simulation()
    for _ in range(48):
        simulation.add_client(500)
    simulation.run_until(2)
    assert 100 < len(simulation.latencies[MessageType.ERROR]) < 1000


def test_only_job_that_cannot_meet_deadline_is_rejected_and_without_delay():
    simulation = Simulation()
    for _ in range(8):
        simulation.add_client(500)
    simulation.run_until(2)
    assert not simulation.latencies[MessageType.ERROR]
    simulation.add_client(40)
    simulation.run_until(2.002)
    assert simulation.latencies[MessageType.ERROR][0] == pytest.approx(0.001)


def test_jobs_are_admitted_again_after_worker_speeds_up():
    simulation = Simulation()
    simulation.add_client(40)
    simulation.run_until(1)
    assert not simulation.latencies[MessageType.RESULT]
    simulation.job_seconds = 0.01
    simulation.run_until(3)
    assert len(simulation.latencies[MessageType.RESULT]) > 100


def test_worker_messages_precede_client_messages_in_bounded_inbox():
    inbox = Inbox(lambda peer: peer == b"worker")
    for arrival_time, peer in enumerate([b"first", b"worker", b"second", b"worker"]):
        assert inbox.has_capacity
        inbox.add_message(ReceivedMessage(peer, [bytes(16 << 20)], arrival_time))
    assert not inbox.has_capacity
    assert [inbox.pop_message().arrival_time for _ in range(4)] == [1, 3, 0, 2]
    assert inbox.has_capacity


def test_latency_histogram_includes_missed_deadlines():
    simulation = Simulation(worker_count=0)
    simulation.add_client(300)
    simulation.run_until(0.5)
    get_value, lane = simulation.metrics.registry.get_sample_value, {"lane": "live"}
    assert get_value("streamconceal_broker_latency_seconds_sum", lane) == pytest.approx(0.3)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with ProcessHarness(tmp_path_factory.mktemp("overload")) as harness:
        yield harness


@pytest.fixture(scope="module")
def broker(harness):
    """A broker without workers, whose queue holds one picture of 700x700."""
    return harness.start_broker("--max-job-mib", 1, "--queue-mib", 1)


def test_metrics_follow_prometheus_conventions(broker):
    text = broker.fetch("/metrics")[1]
    assert f'streamconceal_build_info{{version="{version("streamconceal")}"}} 1.0' in text
    assert 'streamconceal_broker_jobs_total{lane="live",outcome="worker_lost"} 0.0' in text
    assert 'streamconceal_broker_rejected_total{code="malformed"} 0.0' in text
    url = f"http://{broker.wait_for_event('metrics_listening')['address']}/health"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, method="HEAD"), timeout=TIMEOUT_SECONDS) as response:
        assert (response.status, response.read()) == (200, b"")


def test_job_survives_three_graceful_worker_stops(harness, broker):
    with ThreadPoolExecutor(1) as executor, Client(broker.address, timeout=TIMEOUT_SECONDS) as client:
        result = executor.submit(client.conceal, *make_picture(BLOCK))
        for _ in range(3):
            worker = harness.start_fake_worker(broker)
            worker.wait_for_event("blocked")
            assert worker.stop(signal.SIGTERM) == 0
        peer = harness.connect_raw_peer(broker)
        peer.send("hello", role="worker")
        peer.send("ready", lane="bulk")
        peer.send("result", [b""], id=peer.receive()[0]["id"], rows=[[0, 0]], method="test")
        assert result.result(TIMEOUT_SECONDS)[0, 0] == BLOCK
        peer.socket.close(0)


def test_client_retries_full_queue_until_timeout(harness, broker):
    worker = harness.start_fake_worker(broker)
    with (
        ThreadPoolExecutor(2) as executor,
        Client(broker.address, timeout=TIMEOUT_SECONDS) as client,
        Client(broker.address, timeout=0.3) as short_timeout_client,
    ):
        executor.submit(client.conceal, *make_picture(BLOCK, 700))
        worker.wait_for_event("blocked")
        result = executor.submit(client.conceal, *make_picture(1, 700))
        wait_until(lambda: broker.get_metric("broker_rejected_total", code="busy") >= 7)
        with pytest.raises(UnavailableError, match="queue is full"):
            short_timeout_client.conceal(*make_picture(2, 700))
        harness.unblock_worker()
        assert is_expected_result(result.result(TIMEOUT_SECONDS), 1)
    wait_until(lambda: broker.get_metric("broker_peers", role="worker") == 1)
    worker.stop(signal.SIGTERM)


def test_conceal_many_reads_items_only_as_fast_as_deadline_allows(broker):
    read_values = []

    def iter_items():
        for value in range(8):
            read_values.append(value)
            yield make_picture(value)

    with Client(broker.address) as client, pytest.raises(DeadlineError):
        next(client.conceal_many(iter_items(), mode="live", deadline_ms=20))
    assert read_values == [0]


class StallingProxy:
    """A TCP proxy on loopback that stalls each connection after 100 kB in one direction."""

    def __init__(self, stack, broker):
        self._port = int(broker.address.rpartition(":")[2])
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.stalled_event, self.resume_event = threading.Event(), threading.Event()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                connections = [
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                ]
                for source, target in (connections, connections[::-1]):
                    threading.Thread(target=self._copy_bytes, args=(source, target), daemon=True).start()

    def _copy_bytes(self, source, target):
        byte_count = 0
        with suppress(OSError), source:
            while chunk := source.recv(4096):
                if (byte_count := byte_count + len(chunk)) > 100_000:
                    self.stalled_event.set()
                    self.resume_event.wait(TIMEOUT_SECONDS)
                target.sendall(chunk)
            target.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("stalled_peer", ["client", "worker"])
def test_live_job_finishes_while_bulk_transfer_is_stalled(harness, broker, stalled_peer):
    with ExitStack() as stack:
        proxy, executor = StallingProxy(stack, broker), stack.enter_context(ThreadPoolExecutor(1))
        worker = harness.start_fake_worker(proxy if stalled_peer == "worker" else broker)
        client = stack.enter_context(Client((proxy if stalled_peer == "client" else broker).address))
        bulk_result = executor.submit(client.conceal, *make_picture(1, 700))
        assert proxy.stalled_event.wait(TIMEOUT_SECONDS)
        assert is_expected_result(client.conceal(*make_picture(2), **LIVE_OPTIONS), 2)
        assert not bulk_result.done()
        proxy.resume_event.set()
        assert is_expected_result(bulk_result.result(TIMEOUT_SECONDS), 1)
        worker.stop(signal.SIGTERM)


def test_broker_raises_soft_descriptor_limit_and_refuses_connections_at_hard_limit(harness):
    broker = harness.start_broker(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128)))
    assert resource.prlimit(broker.popen.pid, resource.RLIMIT_NOFILE) == (128, 128)
    port = int(broker.address.rpartition(":")[2])
    with ExitStack() as stack:
        for _ in range(140):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS))
            connection.recv(1)
        assert "128 file descriptors" in broker.wait_for_event("connection_refused")["cause"]
        assert broker.fetch("/health")[0] == 200


def test_list_of_subsampled_planes_is_rejected_by_name(broker):
    image, lost = make_picture(1)
    with Client(broker.address) as client, pytest.raises(InputError, match="the image is a list"):
        client.conceal([image, image[::2, ::2], image[::2, ::2]], lost)


def test_documented_message_examples_are_valid():
    text = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
    examples = [json.loads(example) for example in re.findall(r'`(\{[^`]*"type"[^`]*\})`', text)]
    message_types = [decode_message([msgpack.packb(example)]).message_type for example in examples]
    assert message_types == ["hello", "hello", "ready", "alive"]
