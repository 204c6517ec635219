"""Moves work to the CPU when a CUDA device fails. This module does not import torch."""

import math
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from streamconceal.runtime.logs import RateLimitedWarning

T = TypeVar("T")
RETRY_SECONDS = 5.0
"""The time after which a failed device is tried again. One that ran out of memory gets the next job."""
# torch reports most device failures as a plain RuntimeError.
_DEVICE_ERROR_PATTERN = re.compile(r"cuda|cudnn|cublas|nvml|nvidia driver", re.IGNORECASE)
_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")
_retry_times: dict[str, float] = {}
_warn_device_failed = RateLimitedWarning("device_failed")


def is_out_of_memory(error: RuntimeError) -> bool:
    return bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def run_with_fallback(
    device: str, operation: Callable[[str], T], fallback: Callable[[], T] | None = None
) -> T:
    """Return `operation(device)`. If the device fails, return `fallback()`, by default `operation("cpu")`."""
    if device == "cpu":
        return operation(device)
    if time.monotonic() >= _retry_times.get(device, -math.inf):
        try:
            return operation(device)
        except RuntimeError as error:
            if not _DEVICE_ERROR_PATTERN.search(str(error)):
                raise
            _warn_device_failed(device=device, cause=str(error).partition("\n")[0])
            if not is_out_of_memory(error):
                _retry_times[device] = time.monotonic() + RETRY_SECONDS
        # The traceback referenced the tensors of the failed operation until here.
        if torch := sys.modules.get("torch"):
            with suppress(RuntimeError):
                torch.cuda.empty_cache()
    return fallback() if fallback else operation("cpu")
