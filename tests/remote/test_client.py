"""Results from a real broker and worker, compared with the local call."""

import asyncio
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from streamconceal import InputError, Reference, conceal, repair
from streamconceal.concealment.job import ConcealmentJob
from streamconceal.concealment.local import LocalConcealer
from streamconceal.options import Method, Mode
from streamconceal.remote.client import Client
from streamconceal.remote.concealer import RemoteConcealer
from tests.support.remote_harness import TIMEOUT_SECONDS, ProcessHarness, wait_until
from tests.support.streams import drop_packets, encode_stream, get_packets_by_picture
from tests.support.synthetic_images import add_impulses, make_block_mask, make_scene

IMAGE, LOST = make_scene(64, 64), make_block_mask(64, 64)
IMAGES = [make_scene(64, 64, seed) for seed in range(12)]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ProcessHarness(tmp_path_factory.mktemp("deployment")) as harness:
        broker = harness.start_broker()
        worker = harness.start("worker", "--broker", broker.address, "--metrics", "0")
        worker.wait_for_event("broker_connected")
        yield broker, worker, harness


@pytest.fixture(scope="module")
def client(deployment):
    with Client(deployment[0].address) as client:
        yield client


@pytest.fixture(scope="module")
def expected():
    return [conceal(image, LOST, mode="live") for image in IMAGES]


@pytest.mark.parametrize("method", ["auto", "aep", "rha"])
@pytest.mark.parametrize(
    ("mode", "denoise", "deadline_ms"), [("live", True, 1000 * TIMEOUT_SECONDS), ("standard", False, None)]
)
def test_remote_result_equals_local_result(client, method, mode, denoise, deadline_ms):
    image, options = (
        add_impulses(IMAGE, 0.05 * denoise),
        {"method": method, "mode": mode, "denoise": denoise},
    )
    remote = client.conceal(image, LOST, deadline_ms=deadline_ms, **options)
    np.testing.assert_array_equal(remote, conceal(image, LOST, **options), strict=True)


@pytest.mark.parametrize(
    ("dtype", "peak", "channels"), [("uint8", 255, 4), ("uint16", 1023, 3), ("float32", 1, 1)]
)
@pytest.mark.parametrize("times", [(), (-1, 1)])
def test_remote_result_equals_local_result_for_every_layout(client, dtype, peak, channels, times):
    image = (np.dstack([IMAGE] * channels) / 255 * peak).astype(dtype)
    options = {"references": [Reference(np.roll(image, time, 1), time) for time in times], "mode": "live"}
    np.testing.assert_array_equal(
        client.conceal(image, LOST, **options), conceal(image, LOST, **options), strict=True
    )


@pytest.mark.parametrize("method", list(Method))
@pytest.mark.parametrize("depth", [8, 10])
@pytest.mark.parametrize("lost", [LOST, np.ones_like(LOST)], ids=["part", "whole"])
def test_remote_video_picture_equals_local_picture(deployment, method, depth, lost):
    def make_planes(time):
        padded = np.roll(make_scene(64, 96), 2 * time, 1).astype("u1" if depth == 8 else "u2") << depth - 8
        return [padded[:, :64], padded[::2, :64:2], padded[1::2, 1:64:2]]

    job = ConcealmentJob(
        make_planes(0), lost, [Reference(make_planes(time), time) for time in (-2, -1)], depth
    )
    with RemoteConcealer(deployment[0].address, None, method=method, mode="live") as concealer:
        remote = concealer(job)
    local = LocalConcealer(method, Mode.LIVE)(job)
    assert (remote.method, concealer.remote_jobs) == (local.method, 1)
    assert ("extrapolated" if method == "auto" or lost.all() else method) in remote.method
    for actual, expected in zip(remote.planes, local.planes, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("profile", "mode"), [("h264", "standard"), ("hevc-422-10", "offline")])
def test_remote_repair_with_lookahead_data_equals_local_repair(deployment, tmp_path, caplog, profile, mode):
    clean = encode_stream(profile, motion_jump_index=12)
    (tmp_path / "in").write_bytes(drop_packets(clean, get_packets_by_picture(clean)[12]))
    repair(tmp_path / "in", tmp_path / "local.y4m", mode=mode)
    repair(tmp_path / "in", tmp_path / "remote.y4m", mode=mode, broker=deployment[0].address)
    assert "concealed_locally" not in caplog.text
    assert (tmp_path / "remote.y4m").read_bytes() == (tmp_path / "local.y4m").read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        {"method": "magic"},
        {"mode": "slow"},
        {"deadline": -1},
        {"image": IMAGE.astype(np.int64)},
        {"lost": LOST[1:]},
        {"references": [Reference(IMAGE, 0)]},
    ],
)
def test_invalid_input_raises_same_error_as_local_call(client, change):
    arguments = {"image": IMAGE, "lost": LOST} | change
    with pytest.raises(InputError) as local:
        conceal(**arguments)
    with pytest.raises(InputError, match=re.escape(str(local.value))):
        client.conceal(**arguments)


def test_short_time_budget_selects_same_method_as_local_call(client):
    deadline_result = client.conceal(IMAGE, LOST, deadline=1e-6)
    np.testing.assert_array_equal(deadline_result, conceal(IMAGE, LOST, deadline=1e-6))
    assert (deadline_result != client.conceal(IMAGE, LOST)).any()


def test_conceal_many_keeps_order_respects_window_and_allows_buffer_reuse(client, expected):
    consumed_images = []

    def generate_items():
        image, lost = IMAGE.copy(), LOST.copy()
        for item in IMAGES:
            image[...], lost[...] = item, LOST
            consumed_images.append(item)
            yield image, lost
            image[...] = lost[...] = 0

    for index, result in enumerate(client.conceal_many(generate_items(), window=4, mode="live")):
        np.testing.assert_array_equal(result, expected[index])
        assert len(consumed_images) <= index + 4
    assert index == len(IMAGES) - 1


def test_client_shared_by_threads_returns_correct_results(client, expected):
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda image: client.conceal(image, LOST, mode="live"), IMAGES))
    np.testing.assert_array_equal(results, expected)


def test_async_calls_return_correct_results_despite_cancellation(deployment, expected):
    async def generate_items():
        for image in IMAGES:
            yield image, LOST

    async def run():
        async with Client(deployment[0].address) as client:
            tasks = [
                asyncio.create_task(client.conceal_async(image, LOST, mode="live")) for image in IMAGES * 2
            ]
            gathered = await asyncio.gather(*tasks[: len(IMAGES)])
            for task in tasks:
                task.cancel()
            with pytest.raises(InputError):
                await client.conceal_async(IMAGE, LOST, deadline_ms=0)
            return gathered, [item async for item in client.conceal_many_async(generate_items(), mode="live")]

    np.testing.assert_array_equal(asyncio.run(run()), [expected, expected])


def test_unclosed_client_leaks_no_thread(deployment, expected):
    initial_threads = set(threading.enumerate())
    np.testing.assert_array_equal(
        Client(deployment[0].address).conceal(IMAGES[0], LOST, mode="live"), expected[0]
    )
    assert set(threading.enumerate()) <= initial_threads


def test_client_imports_neither_torch_nor_av(deployment):
    code = (
        "import sys, numpy; from streamconceal.remote.client import Client; client = Client(sys.argv[1]);"
        "client.conceal(numpy.eye(8), numpy.eye(8)); print({'torch', 'av'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, deployment[0].address]
    assert (
        subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS).stdout == "set()\n"
    )


def test_example_client_in_protocol_docs_conceals_image(deployment):
    page = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace(
        "tcp://127.0.0.1:5570", deployment[0].address
    )
    exec(code, names := {})
    np.testing.assert_array_equal(names["image"], conceal(names["image"], names["lost"]))
    assert names["image"][names["lost"]].min() > 100


def test_port_in_use_prints_one_line_error(deployment):
    broker, _, harness = deployment
    second = harness.start("broker", "--bind", broker.address)
    assert second.popen.wait(TIMEOUT_SECONDS) == 1
    assert (
        second.log_path.read_text()
        == f"streamconceal: cannot listen on {broker.address}: Address already in use\n"
    )


def test_broker_and_worker_report_health_and_metrics_and_stop_cleanly(deployment, client):
    broker, worker, _ = deployment
    client.conceal(IMAGE, LOST, mode="live")
    assert broker.fetch("/health")[0] == worker.fetch("/health")[0] == 200
    assert worker.get_metric("worker_jobs_total", outcome="done") >= 1
    assert broker.get_metric("broker_latency_seconds_count") >= 1
    wait_until(lambda: broker.get_metric("broker_peers", role="worker") == 1)
    assert broker.stop(signal.SIGINT) == 0
    wait_until(lambda: worker.fetch("/health")[0] == 503)
    assert worker.stop(signal.SIGTERM) == 0
