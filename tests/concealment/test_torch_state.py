"""Concealment works in any autograd mode of the caller, and with a GPU that torch lists but cannot use."""

import pytest
import torch

from streamconceal import InputError, conceal
from streamconceal.concealment import devices
from streamconceal.concealment.spatial import networks
from streamconceal.concealment.spatial.rha import denoiser
from tests.support.synthetic_images import add_impulses, make_block_mask, make_scene

IMAGE, LOST = add_impulses(make_scene(), 0.05)[:64, :64], make_block_mask()[:64, :64]


@pytest.mark.parametrize("autograd_mode", [torch.no_grad, torch.inference_mode])
def test_offline_result_does_not_depend_on_the_autograd_mode(monkeypatch, autograd_mode):
    monkeypatch.setattr(networks, "ADAPTATION_STEPS", 2)
    monkeypatch.setattr(denoiser, "INITIAL_ROUND_COUNT", 1)
    monkeypatch.setattr(denoiser, "INITIAL_CROP_COUNT", 4)
    networks._load_pretrained.cache_clear()
    with autograd_mode():
        actual = conceal(IMAGE, LOST, mode="offline", denoise=True, device="cpu")
    assert (actual == conceal(IMAGE, LOST, mode="offline", denoise=True, device="cpu")).all()


@pytest.fixture
def unusable_gpu(monkeypatch):
    monkeypatch.setattr("streamconceal.concealment.spatial.concealer.MAX_NUMPY_SAMPLES", 0)
    create_ones = torch.ones

    def fail_on_cuda(*arguments, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available\nmore text")
        return create_ones(*arguments, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_on_cuda)
    devices._probe_cuda.cache_clear()
    yield
    devices._probe_cuda.cache_clear()


def test_auto_falls_back_to_the_cpu_and_logs_the_cause(unusable_gpu, caplog):
    assert (conceal(IMAGE, LOST, mode="live") == conceal(IMAGE, LOST, mode="live", device="cpu")).all()
    assert caplog.messages == ["CUDA is unusable (CUDA error: no kernel image is available); using the CPU."]


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_requested_unusable_device_is_an_error(unusable_gpu, device):
    with pytest.raises(InputError, match=f"device '{device}' is unusable"):
        conceal(IMAGE, LOST, device=device)
