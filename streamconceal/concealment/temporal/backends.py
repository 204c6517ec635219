"""Selects the implementation of temporal concealment: OpenCV on a CPU, and the motion network on a GPU."""

import os
from collections.abc import Sequence
from enum import StrEnum
from typing import Protocol

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult
from streamconceal.concealment.temporal.concealer import conceal_lost_regions, extract_features
from streamconceal.concealment.temporal.prediction import MotionCache
from streamconceal.options import parse_choice

BACKEND_VARIABLE = "STREAMCONCEAL_TEMPORAL_BACKEND"


class TemporalBackend(StrEnum):
    OPENCV = "opencv"
    TORCH = "torch"


class TemporalConcealer(Protocol):
    def conceal_batch(self, jobs: Sequence[ConcealmentJob]) -> list[ConcealmentResult | None]:
        """Return the result of each job, or None if no reference shows its scene."""


class OpenCvConcealer:
    def __init__(self, *, coarse: bool) -> None:
        self._coarse, self._motion_cache = coarse, MotionCache()

    def conceal_batch(self, jobs: Sequence[ConcealmentJob]) -> list[ConcealmentResult | None]:
        return [
            conceal_lost_regions(job, features)
            if (features := extract_features(job, coarse=self._coarse, motion_cache=self._motion_cache))
            else None
            for job in jobs
        ]


def select_backend(device: str) -> TemporalBackend:
    """Return the backend for `device`. "auto" selects OpenCV, since starting CUDA takes seconds."""
    if name := os.environ.get(BACKEND_VARIABLE):
        return parse_choice(TemporalBackend, name, BACKEND_VARIABLE)
    return TemporalBackend.TORCH if device.startswith("cuda") else TemporalBackend.OPENCV


def create_temporal_concealer(device: str, *, coarse: bool) -> TemporalConcealer:
    if select_backend(device) == TemporalBackend.OPENCV:
        return OpenCvConcealer(coarse=coarse)
    from streamconceal.concealment.devices import find_device
    from streamconceal.concealment.temporal.neural.concealer import NeuralConcealer

    return NeuralConcealer(find_device(device))
