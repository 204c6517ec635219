"""After any failure, each request gets exactly one result or one descriptive error."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

from streamconceal import InputError
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult
from streamconceal.remote.client import Client
from streamconceal.remote.concealer import RemoteConcealer
from streamconceal.remote.errors import DeadlineError, RemoteError, UnavailableError
from tests.support.remote_harness import (
    BLOCK,
    CRASH,
    RAISE,
    TIMEOUT_SECONDS,
    ProcessHarness,
    is_expected_result,
    make_picture,
    wait_until,
)


@pytest.fixture
def harness(tmp_path):
    with ProcessHarness(tmp_path) as harness:
        yield harness


@pytest.fixture
def run_in_background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def make_job(value):
    image, lost = make_picture(value)
    return ConcealmentJob([image], lost)


def run_fallback(job):
    return ConcealmentResult(job.planes, "fallback")


def has_expected_results(results, values):
    return all(is_expected_result(result, value) for result, value in zip(results, values, strict=True))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_job_of_killed_or_suspended_worker_is_reassigned(harness, run_in_background, signal_number):
    broker, values = harness.start_broker("--patience", 3), [1, BLOCK, 2, 3]
    first = harness.start_fake_worker(broker)
    with Client(broker.address) as client:
        results = run_in_background(list, client.conceal_many(map(make_picture, values)))
        first.wait_for_event("blocked")
        first.popen.send_signal(signal_number)
        harness.start_fake_worker(broker).wait_for_event("blocked")
        harness.unblock_worker()
        assert has_expected_results(results.result(TIMEOUT_SECONDS), values)
        if signal_number == signal.SIGSTOP:
            first.popen.send_signal(signal.SIGCONT)
            first.wait_for_event("broker_connected", 2)
        assert is_expected_result(client.conceal(*make_picture(4)), 4)
    assert broker.get_metric("broker_retries_total") >= 1
    assert broker.get_metric("broker_jobs_total", outcome="done") == 5


def test_job_fails_after_crashing_three_workers(harness):
    broker = harness.start_broker()
    for _ in range(4):
        harness.start_fake_worker(broker)
    with Client(broker.address) as client:
        with pytest.raises(RemoteError, match="3 workers were lost"):
            client.conceal(*make_picture(CRASH))
        assert is_expected_result(client.conceal(*make_picture(1)), 1)


def test_worker_exits_after_job_timeout(harness):
    broker = harness.start_broker()
    worker = harness.start_fake_worker(broker, job_timeout=0.2)
    with Client(broker.address, timeout=2) as client, pytest.raises(UnavailableError, match="has no worker"):
        client.conceal(*make_picture(BLOCK))
    assert worker.popen.wait(TIMEOUT_SECONDS) == 1
    assert "a job has run for more than 0.2 s" in worker.log_path.read_text()


def test_failed_job_does_not_affect_other_jobs(harness):
    harness.start_fake_worker(broker := harness.start_broker())
    with Client(broker.address) as client:
        items = [
            make_picture(1),
            make_picture(RAISE),
            (np.zeros((4, 4), "int64"), make_picture(0, 4)[1]),
            "not a tuple",
            make_picture(2),
        ]
        first, failed, invalid_dtype, invalid_item, last = client.conceal_many(items, return_exceptions=True)
        with pytest.raises(RemoteError, match="MemoryError"):
            list(client.conceal_many(items))
    assert has_expected_results([first, last], [1, 2])
    assert [type(item) for item in (failed, invalid_dtype, invalid_item)] == [
        RemoteError,
        InputError,
        InputError,
    ]


def test_clients_and_workers_reconnect_after_broker_restart(harness, run_in_background):
    broker, values = harness.start_broker(), [1, BLOCK, *range(2, 20)]
    worker = harness.start_fake_worker(broker)
    with Client(broker.address, timeout=TIMEOUT_SECONDS) as client:
        results = run_in_background(list, client.conceal_many(map(make_picture, values)))
        worker.wait_for_event("blocked")
        broker.stop()
        restarted = harness.start_broker(bind=broker.address)
        worker.wait_for_event("broker_connected", 2)
        wait_until(lambda: restarted.get_metric("broker_queue_depth"))
        harness.unblock_worker()
        assert has_expected_results(results.result(TIMEOUT_SECONDS), values)


def test_suspended_broker_raises_unavailable_error_then_recovers(harness):
    harness.start_fake_worker(broker := harness.start_broker("--patience", 2))
    with (
        Client(broker.address, timeout=TIMEOUT_SECONDS) as long_timeout_client,
        Client(broker.address, timeout=1) as short_timeout_client,
    ):
        wait_until(lambda: len(broker.get_events("client_joined")) == 2)
        broker.popen.send_signal(signal.SIGSTOP)
        with pytest.raises(UnavailableError, match=broker.address):
            short_timeout_client.conceal(*make_picture(1))
        broker.popen.send_signal(signal.SIGCONT)
        assert is_expected_result(long_timeout_client.conceal(*make_picture(2)), 2)


def test_stalled_client_blocks_no_other_client_and_gets_no_duplicates(harness):
    harness.start_fake_worker(broker := harness.start_broker())
    stalled = harness.connect_raw_peer(broker, rcvhwm=1, rcvbuf=4096)
    for request_id in range(20):
        stalled.send_job(request_id, request_id, size=1024, denoise=True)
    with Client(broker.address) as client:
        assert has_expected_results(client.conceal_many(map(make_picture, range(30))), range(30))
    responses = [stalled.receive()[0] for _ in range(20)]
    assert sorted(item["id"] for item in responses) == list(range(20))
    assert {item.get("code", item["type"]) for item in responses} <= {"result", "busy"}
    assert not stalled.socket.poll(200)


def test_suspended_client_blocks_no_other_client_and_finishes_after_resuming(harness):
    worker = harness.start_fake_worker(broker := harness.start_broker())
    suspended_client = harness.start("client", broker.address)
    worker.wait_for_event("blocked")
    suspended_client.popen.send_signal(signal.SIGSTOP)
    harness.unblock_worker()
    with Client(broker.address) as client:
        assert has_expected_results(client.conceal_many(map(make_picture, range(30))), range(30))
    assert suspended_client.stop(signal.SIGCONT) == 0


def test_non_reading_client_is_dropped(harness):
    harness.start_fake_worker(broker := harness.start_broker())
    non_reading_client = harness.connect_raw_peer(broker, rcvhwm=1, rcvbuf=4096)
    non_reading_client.send("hello", role="client")

    def send_more():
        for request_id in range(8):
            non_reading_client.send_job(request_id, request_id, size=1024, denoise=True)
        return broker.get_events("client_left")

    assert "does not read" in wait_until(send_more)[0]["cause"]
    with Client(broker.address) as client:
        assert is_expected_result(client.conceal(*make_picture(1)), 1)


def test_invalid_messages_get_errors_and_do_not_affect_other_clients(harness, run_in_background):
    worker = harness.start_fake_worker(broker := harness.start_broker("--max-job-mib", 1))
    rng, invalid_peer = np.random.default_rng(0), harness.connect_raw_peer(broker)
    job_header = {"v": 1, "type": "job", "id": 7, "planes": [[8, 8]], "bit_depth": 8}
    cases = [
        ([b""], "malformed"),
        ([b"\x91" * 4000], "malformed"),
        ([bytes(5000)], "too_large"),
        *(([rng.bytes(50), rng.bytes(9)], "malformed") for _ in range(20)),
        ([msgpack.packb(job_header | {"v": 2})], "version"),
        ([msgpack.packb(job_header), bytes(8), bytes(63)], "malformed"),
        ([msgpack.packb(job_header), *[b""] * 1000], "too_large"),
        ([msgpack.packb(job_header | {"planes": [[8000, 8000]], "all_lost": True})], "too_large"),
        (
            [msgpack.packb({"v": 1, "type": "result", "id": 0, "rows": [[0, 0]], "method": ""}), b""],
            "stranger",
        ),
    ]
    with Client(broker.address) as client:
        valid_result = run_in_background(client.conceal, *make_picture(BLOCK))
        worker.wait_for_event("blocked")
        for parts, code in cases:
            invalid_peer.socket.send_multipart(parts)
            assert invalid_peer.receive()[0]["code"] == code
        invalid_peer.socket.send_multipart(
            [msgpack.packb(job_header | {"planes": [[2048, 2048]]}), bytes(1 << 19), bytes(4 << 20)]
        )
        response = invalid_peer.receive()[0]
        assert (response["id"], response["code"]) == (7, "too_large")
        assert response["message"].endswith("4,718,592 bytes; the limit is 1,048,576")
        with socket.create_connection(("127.0.0.1", int(broker.address.rpartition(":")[2]))) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + rng.bytes(1000))
        with pytest.raises(InputError, match="the limit is 1,048,576"):
            client.conceal(*make_picture(1, 1024))
        harness.unblock_worker()
        assert is_expected_result(valid_result.result(TIMEOUT_SECONDS), BLOCK)
    assert broker.get_metric("broker_rejected_total") >= len(cases)
    assert broker.stop(signal.SIGTERM) == 0


def test_oversized_part_closes_connection_before_its_payload(harness):
    """Write ZMTP 3.0 directly, so that the test sends only the length of the oversized part."""
    greeting = (b"\xff" + bytes(8) + b"\x7f\3\0NULL").ljust(64, b"\0")
    ready = b"\5READY\x0bSocket-Type\0\0\0\6DEALER"
    with socket.create_connection(
        ("127.0.0.1", int(harness.start_broker().address.rpartition(":")[2])), TIMEOUT_SECONDS
    ) as raw:
        steps = {greeting: b"ROUTER", bytes([4, len(ready)]) + ready + b"\0\1?": b"not a msgpack map"}
        for request, response in steps.items():
            raw.sendall(request)
            received = b""
            while response not in received:
                chunk = raw.recv(4096)
                assert chunk
                received += chunk
        raw.sendall(b"\2" + (513 << 20).to_bytes(8))
        while raw.recv(4096):
            pass


def test_malformed_result_never_reaches_client(harness, run_in_background):
    invalid_peer = harness.connect_raw_peer(broker := harness.start_broker())
    invalid_peer.send("hello", role="worker")
    invalid_peer.send("ready", lane="bulk")
    with Client(broker.address) as client:
        result = run_in_background(client.conceal, *make_picture(5))
        invalid_peer.send(
            "result", [b"short"], id=invalid_peer.receive()[0]["id"], rows=[[8, 16]], method="invalid"
        )
        assert invalid_peer.receive()[0]["code"] == "malformed"
        harness.start_fake_worker(broker)
        assert is_expected_result(result.result(TIMEOUT_SECONDS), 5)


def test_offline_jobs_do_not_block_live_job_on_single_worker(harness, run_in_background):
    worker = harness.start_fake_worker(broker := harness.start_broker())
    with Client(broker.address) as client:
        offline = run_in_background(
            list, client.conceal_many([make_picture(BLOCK)] * 12, window=12, mode="offline")
        )
        worker.wait_for_event("blocked")
        assert is_expected_result(
            client.conceal(*make_picture(1), mode="live", deadline_ms=1000 * TIMEOUT_SECONDS), 1
        )
        assert not offline.done()
        harness.unblock_worker()
        assert has_expected_results(offline.result(TIMEOUT_SECONDS), [BLOCK] * 12)


def test_missed_deadlines_raise_errors_and_leak_no_credit(harness):
    harness.start_fake_worker(broker := harness.start_broker())
    with Client(broker.address) as client:
        assert is_expected_result(client.conceal(*make_picture(1)), 1)
        late = client.conceal_many(
            [make_picture(BLOCK)] * 20, mode="live", deadline_ms=50, return_exceptions=True
        )
        assert [type(item) for item in late] == [DeadlineError] * 20
        harness.unblock_worker()
        assert is_expected_result(
            client.conceal(*make_picture(2), mode="live", deadline_ms=1000 * TIMEOUT_SECONDS), 2
        )


def test_closing_client_fails_outstanding_requests(harness, run_in_background):
    worker = harness.start_fake_worker(broker := harness.start_broker())
    with Client(broker.address) as client:
        result = run_in_background(client.conceal, *make_picture(BLOCK))
        worker.wait_for_event("blocked")
    with pytest.raises(RemoteError, match="closed"):
        result.result(TIMEOUT_SECONDS)
    with pytest.raises(RemoteError, match="closed"):
        client.conceal(*make_picture(1))
    wait_until(lambda: broker.get_metric("broker_jobs_total", outcome="abandoned"))


@pytest.mark.parametrize("deadline_ms", [None, 3_600_000])
def test_concealer_falls_back_without_broker_and_reconnects(harness, deadline_ms):
    harness.start_fake_worker(broker := harness.start_broker())
    options = {"method": "auto", "mode": "live", "deadline_ms": deadline_ms, "timeout": 1}
    with RemoteConcealer(broker.address, run_fallback, **options) as concealer:
        wait_until(lambda: not concealer.get_problem())
        assert concealer(make_job(1)).method == "fake-worker"
        broker.stop()
        # If each call waited for the timeout, the loop would outlast the harness's processes.
        assert {concealer(make_job(1)).method for _ in range(1000)} == {"fallback"}
        assert (concealer.remote_jobs, concealer.deadline_misses) == (1, 1000)
        harness.start_broker(bind=broker.address)
        wait_until(lambda: concealer(make_job(1)).method == "fake-worker")


def test_concealer_backs_off_after_consecutive_deadline_misses(harness):
    harness.start_fake_worker(broker := harness.start_broker())
    with RemoteConcealer(
        broker.address, run_fallback, method="auto", mode="live", deadline_ms=200
    ) as concealer:
        assert {concealer(make_job(BLOCK)).method for _ in range(50)} == {"fallback"}
        assert broker.get_metric("broker_jobs_total") < 10
        harness.unblock_worker()
        wait_until(lambda: concealer(make_job(1)).method == "fake-worker")


def test_time_budget_reaches_worker_and_limits_wait(harness):
    worker, budgets = harness.start_fake_worker(broker := harness.start_broker()), iter([100, 0.1])
    options = {"method": "auto", "mode": "standard", "budget": lambda: next(budgets)}
    with RemoteConcealer(broker.address, run_fallback, **options) as concealer:
        assert [concealer(make_job(value)).method for value in (1, BLOCK)] == ["fake-worker", "fallback"]
    assert 20 < worker.wait_for_event("concealing")["budget"] <= 80
