"""CUDA runs the CPU code with larger batches, so most of that path is testable without a GPU."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from streamconceal.concealment import devices
from streamconceal.concealment.job import ConcealmentJob
from streamconceal.concealment.spatial import networks
from streamconceal.concealment.spatial.aep.settings import SETTINGS_BY_MODE
from streamconceal.concealment.spatial.concealer import SpatialConcealer
from streamconceal.concealment.spatial.rha import denoiser
from streamconceal.concealment.spatial.unet import UNet
from streamconceal.options import Method, Mode
from streamconceal.remote.concealer_cache import ConcealerCache
from streamconceal.remote.headers import JobOptions
from streamconceal.remote.wire import Lane
from tests.support.synthetic_images import add_impulses, compute_psnr, make_block_mask, make_scene

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
TRUTH, LOST = [make_scene(96, 128, seed) for seed in range(3)], make_block_mask(96, 128)
parametrize_method = pytest.mark.parametrize("method", Method)


def make_job(method):
    return ConcealmentJob(
        [add_impulses(plane, 0.1 * (method == Method.RHA)) * ~LOST for plane in TRUTH], LOST
    )


def conceal_planes(method, mode=Mode.STANDARD, device="cpu"):
    concealer = SpatialConcealer(method, mode, denoise=method == Method.RHA, device=device)
    return np.array(concealer(make_job(method)).planes)


def assert_similar(result, expected):
    assert compute_psnr(result, expected) > 48
    assert compute_psnr(result, TRUTH) == pytest.approx(compute_psnr(expected, TRUTH), abs=0.1)


@pytest.fixture(autouse=True)
def reduced_workload(monkeypatch):
    monkeypatch.setattr("streamconceal.concealment.spatial.concealer.MAX_NUMPY_SAMPLES", 0)
    monkeypatch.setattr(networks, "ADAPTATION_STEPS", 6)
    monkeypatch.setattr(denoiser, "INITIAL_CROP_COUNT", 16)
    monkeypatch.setitem(
        SETTINGS_BY_MODE,
        Mode.STANDARD,
        replace(SETTINGS_BY_MODE[Mode.STANDARD], sample_count=4096, max_distance=3),
    )


@parametrize_method
def test_batch_size_does_not_change_output(monkeypatch, method):
    results = []
    for pixels in (1024, devices.BATCH_PIXELS["cuda"]):
        monkeypatch.setitem(devices.BATCH_PIXELS, "cpu", pixels)
        results.append(conceal_planes(method))
    assert_similar(*results)


def test_gpu_batch_size_needs_two_forward_calls_and_three_transfers(monkeypatch):
    monkeypatch.setitem(devices.BATCH_PIXELS, "cpu", devices.BATCH_PIXELS["cuda"])
    conceal_planes(Method.AUTO)
    calls = Counter()

    def count_calls(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.update([name]) or original(*arguments))

    count_calls(UNet, "forward")
    count_calls(torch, "from_numpy")
    count_calls(torch.Tensor, "cpu")
    conceal_planes(Method.AUTO)
    assert calls == {"forward": 2, "from_numpy": 2, "cpu": 1}


@parametrize_method
def test_bfloat16_preserves_quality(monkeypatch, method):
    results = []
    for half in (True, False):
        monkeypatch.setattr(devices, "has_bfloat16", lambda _, half=half: half)
        results.append(conceal_planes(method, Mode.LIVE))
    assert not np.array_equal(*results)
    assert_similar(*results)


@parametrize_method
def test_tensors_are_created_on_network_device(method):
    """With CUDA, the default device differs from the network's device. The "meta" device simulates this."""
    expected = conceal_planes(method)
    with torch.device("meta"):
        np.testing.assert_array_equal(conceal_planes(method), expected)


@needs_cuda
@parametrize_method
@pytest.mark.parametrize("mode", [Mode.LIVE, Mode.STANDARD])
def test_cuda_output_matches_cpu(method, mode):
    assert_similar(conceal_planes(method, mode, "cuda"), conceal_planes(method, mode))


@needs_cuda
@parametrize_method
def test_cuda_training_matches_cpu_quality(method):
    on_cuda, on_cpu = (
        compute_psnr(conceal_planes(method, Mode.OFFLINE, device), TRUTH) for device in ("cuda", "cpu")
    )
    assert on_cuda > on_cpu - 0.3


@needs_cuda
def test_cuda_worker_matches_local_result():
    (result,) = ConcealerCache.create_preloaded("cuda", Lane.BULK)(
        [make_job(Method.AEP)], JobOptions(Method.AEP, Mode.STANDARD, False), None
    )
    assert_similar(np.array(result.planes), conceal_planes(Method.AEP, device="cuda"))
