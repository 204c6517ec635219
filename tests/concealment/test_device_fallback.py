"""A failing CUDA device costs latency, and no job. The device is simulated."""

import numpy as np
import pytest
import torch

from streamconceal import find_outliers
from streamconceal.concealment import device_fallback, devices, local
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, Reference
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.spatial import networks
from streamconceal.options import Method, Mode
from streamconceal.remote.concealer_cache import ConcealerCache
from streamconceal.remote.headers import JobOptions
from tests.support.synthetic_images import make_block_mask, make_scene

IMAGE, LOST = make_scene(48, 64), make_block_mask(48, 64)
TEMPORAL_JOB = ConcealmentJob([IMAGE], LOST, [Reference([IMAGE], -1)])
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
UNAVAILABLE = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")


class FakeDevice:
    """A temporal concealer on "cuda" that raises `error` for batches of at least `failing_size` jobs."""

    def __init__(self):
        self.error, self.failing_size, self.now = None, 1, 0.0

    def raise_error(self, job_count=1):
        if self.error and job_count >= self.failing_size:
            raise self.error

    def conceal_batch(self, jobs):
        self.raise_error(len(jobs))
        return [ConcealmentResult(job.planes, "cuda") for job in jobs]

    def monotonic(self):
        return self.now


@pytest.fixture
def device(monkeypatch):
    device, create_concealer = FakeDevice(), local.create_temporal_concealer

    def find_device(name):
        if name == "cuda":
            device.raise_error()
        return torch.device("cpu")

    monkeypatch.setattr(networks, "find_device", find_device)
    monkeypatch.setattr(
        local,
        "create_temporal_concealer",
        lambda name, **options: device if name == "cuda" else create_concealer(name, **options),
    )
    monkeypatch.setattr(device_fallback, "time", device)
    monkeypatch.setattr(device_fallback, "_retry_times", {})
    return device


def create_concealer(device_name):
    return LocalConcealer(Method.AUTO, Mode.LIVE, device=device_name)


@pytest.mark.parametrize(("error", "next_method"), [(OUT_OF_MEMORY, "cuda"), (UNAVAILABLE, "extrapolated")])
def test_job_runs_on_cpu_and_device_is_tried_again(device, error, next_method):
    concealer, device.error = create_concealer("cuda"), error
    np.testing.assert_equal(concealer(TEMPORAL_JOB), create_concealer("cpu")(TEMPORAL_JOB))
    device.error = None
    assert concealer(TEMPORAL_JOB).method == next_method
    device.now += device_fallback.RETRY_SECONDS
    assert concealer(TEMPORAL_JOB).method == "cuda"


def test_workers_batch_that_exceeds_device_memory_runs_as_single_jobs(device):
    device.error, device.failing_size = OUT_OF_MEMORY, 2
    results = ConcealerCache("cuda")([TEMPORAL_JOB] * 3, JobOptions(Method.AUTO, Mode.LIVE, False), None)
    assert [result.method for result in results] == ["cuda"] * 3


def test_spatial_networks_that_cannot_be_loaded_on_device_run_on_cpu(device):
    device.error, job = OUT_OF_MEMORY, ConcealmentJob([IMAGE], LOST)
    np.testing.assert_equal(create_concealer("cuda")(job), create_concealer("cpu")(job))
    np.testing.assert_array_equal(find_outliers(IMAGE, device="cuda"), find_outliers(IMAGE, device="cpu"))


def test_other_errors_are_not_hidden(device):
    concealer, device.error = create_concealer("cuda"), RuntimeError("shape mismatch")
    with pytest.raises(RuntimeError, match="shape mismatch"):
        concealer(TEMPORAL_JOB)


@pytest.mark.parametrize("error", [OUT_OF_MEMORY, UNAVAILABLE])
def test_device_that_is_occupied_at_startup_remains_selected(monkeypatch, device, error):
    device.error = error
    monkeypatch.setattr(torch, "ones", lambda *_, **__: device.raise_error())
    assert devices._probe_cuda.__wrapped__("auto") == torch.device("cuda")
