"""Device, precision and batch size of the networks. All device-specific logic is in this module."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from streamconceal.concealment.device_fallback import is_out_of_memory
from streamconceal.errors import InputError
from streamconceal.options import check_device_name

BATCH_PIXELS = {"cpu": 1 << 16, "cuda": 1 << 22}
"""Pixels per batch. A CPU is fastest if the batch fits its cache. A GPU has a high per-call overhead, so its
batch holds an entire frame.
"""


def find_device(name: str) -> torch.device:
    """Return the device `name`. "auto" selects CUDA if it works, and otherwise the CPU."""
    check_device_name(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(f"device is {name!r}, but torch found no CUDA device; use auto or cpu")
    return _probe_cuda(name)


@cache
def _probe_cuda(name: str) -> torch.device:
    """Run one kernel, because torch also lists GPUs for which it has no kernels."""
    device = torch.device("cuda" if name == "auto" else name)
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        # Another process may release the device. Until then, each job falls back to the CPU.
        if is_out_of_memory(error) or "busy or unavailable" in cause:
            return device
        if name != "auto":
            raise InputError(f"device {name!r} is unusable ({cause}); use auto or cpu") from error
        logging.getLogger("streamconceal").warning("CUDA is unusable (%s); using the CPU.", cause)
        return torch.device("cpu")
    return device


@contextmanager
def enable_training() -> Iterator[None]:
    """Override a caller's `torch.no_grad()` or `torch.inference_mode()`, for tensors that are trained."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def select_compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return an autocast context for convolutions. AE-P must not use it: its distances are differences of
    squares, which need float32.
    """
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def get_device(network: torch.nn.Module) -> torch.device:
    return next(network.parameters()).device


def get_batch_pixels(network: torch.nn.Module) -> int:
    return BATCH_PIXELS[get_device(network).type]


def to_batch(planes: Sequence[np.ndarray], network: torch.nn.Module) -> torch.Tensor:
    """Copy `planes` to the device of `network` in one transfer, as (planes, 1, height, width) floats.

    The conversion follows the transfer, so a mask is transferred as bytes.
    """
    return torch.from_numpy(np.stack(planes))[:, None].to(get_device(network)).float()
