"""In-process concealment: temporal if a reference is usable, otherwise spatial."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import cv2
import numpy as np

from streamconceal.concealment.borders import find_borders
from streamconceal.concealment.device_fallback import run_with_fallback
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult
from streamconceal.concealment.overlays import restore_overlays
from streamconceal.concealment.smooth_fill import fill_smoothly
from streamconceal.concealment.spatial.concealer import SpatialConcealer
from streamconceal.concealment.temporal import drift
from streamconceal.concealment.temporal.backends import (
    TemporalBackend,
    TemporalConcealer,
    create_temporal_concealer,
    select_backend,
)
from streamconceal.options import Method, Mode

# Width in pixels of the boundary where the networks improve on the smooth fill.
_BOUNDARY_WIDTH = 16
_MIN_BOUNDARY_FRACTION = 0.1


def _is_mostly_interior(lost: np.ndarray) -> bool:
    coarse = np.ascontiguousarray(lost[::4, ::4]).view(np.uint8)
    interior = cv2.erode(coarse, np.ones((_BOUNDARY_WIDTH // 2 + 1, _BOUNDARY_WIDTH // 2 + 1), np.uint8))
    return not lost.all() and interior.sum() > (1 - _MIN_BOUNDARY_FRACTION) * coarse.sum()


def _conceal_with_smooth_fill(job: ConcealmentJob) -> ConcealmentResult:
    planes = [
        np.rint(fill_smoothly(plane, job.get_plane_mask(plane_index))).astype(plane.dtype)
        for plane_index, plane in enumerate(job.planes)
    ]
    return ConcealmentResult(planes, "smooth")


def create_temporal_cache(*, coarse: bool = False) -> Callable[[str], TemporalConcealer]:
    """Return a function that creates one temporal concealer per device."""
    return cache(partial(create_temporal_concealer, coarse=coarse))


class LocalConcealer:
    """Conceals pictures in this process.

    `deadline` is a `time.monotonic()` value. `budget` returns the seconds available for the next picture.
    `coarse` estimates the motion of HD pictures at a lower resolution, to reduce latency.
    Concealers on one thread can share a `temporal_cache`, and so its CUDA graphs and uploaded pictures.
    A job whose device fails runs on the CPU.
    """

    def __init__(
        self,
        method: Method,
        mode: Mode,
        *,
        denoise: bool = False,
        deadline: float | None = None,
        device: str = "auto",
        budget: Callable[[], float | None] = lambda: None,
        coarse: bool = False,
        temporal_cache: Callable[[str], TemporalConcealer] | None = None,
    ) -> None:
        self._method, self._denoise, self._budget = method, denoise, budget
        # The smooth fill saves time on a CPU. A GPU always runs the predictor.
        is_cpu_backend = select_backend(device) == TemporalBackend.OPENCV
        self._prefers_low_latency = is_cpu_backend and (method, mode, denoise) == (
            Method.AUTO,
            Mode.LIVE,
            False,
        )
        self._device, self._get_temporal = device, temporal_cache or create_temporal_cache(coarse=coarse)
        self._get_spatial = cache(
            lambda device: SpatialConcealer(method, mode, denoise=denoise, deadline=deadline, device=device)
        )
        # Report an invalid device now, and not at the first damaged picture.
        run_with_fallback(device, lambda device: (self._get_spatial(device), self._get_temporal(device)))

    def prepare(self) -> None:
        """Load the networks in advance, so that loading does not delay the first scene cut."""
        run_with_fallback(self._device, lambda device: self._get_spatial(device).prepare())

    def __call__(self, job: ConcealmentJob, *, budget: float | None = None) -> ConcealmentResult:
        return self.conceal_batch([job], budget=budget)[0]

    def conceal_batch(
        self, jobs: Sequence[ConcealmentJob], *, budget: float | None = None
    ) -> list[ConcealmentResult]:
        """Return the same results as one call per job. A GPU runs the temporal jobs concurrently."""
        # A completely lost picture needs temporal concealment even if a spatial method was requested.
        temporal_jobs = {
            index: job
            for index, job in enumerate(jobs)
            if job.lost.any() and (self._method == Method.AUTO or job.lost.all())
        }
        results = self._conceal_temporally(list(temporal_jobs.values())) if temporal_jobs else []
        temporal_results = dict(zip(temporal_jobs, results, strict=True))
        return [
            self._complete_job(job, temporal_results.get(index), budget) for index, job in enumerate(jobs)
        ]

    def _conceal_temporally(self, jobs: Sequence[ConcealmentJob]) -> list[ConcealmentResult | None]:
        def conceal_separately() -> list[ConcealmentResult | None]:
            return [self._conceal_temporally([job])[0] for job in jobs]

        # The device may have enough memory for one job at a time.
        return run_with_fallback(
            self._device,
            lambda device: self._get_temporal(device).conceal_batch(jobs),
            conceal_separately if len(jobs) > 1 else None,
        )

    def _complete_job(
        self, job: ConcealmentJob, temporal_result: ConcealmentResult | None, budget: float | None
    ) -> ConcealmentResult:
        if job.is_drifted:
            return drift.correct_drift(job, drift.extract_features(job))
        if self._method != Method.AUTO or self._denoise or not job.lost.any():
            return self._fill_job(job, temporal_result, budget)
        borders = find_borders(job)
        result = self._fill_job(
            borders.remove(job) if borders and not temporal_result else job, temporal_result, budget
        )
        planes = restore_overlays(job, result.planes)
        return result._replace(planes=borders.restore(job, planes) if borders else planes)

    def _fill_job(
        self, job: ConcealmentJob, temporal_result: ConcealmentResult | None, budget: float | None
    ) -> ConcealmentResult:
        if temporal_result and not self._denoise:
            return temporal_result
        if temporal_result:
            job = replace(job, planes=temporal_result.planes, lost=np.zeros_like(job.lost))
        if self._prefers_low_latency and not temporal_result and _is_mostly_interior(job.lost):
            return _conceal_with_smooth_fill(job)
        budget = self._budget() if budget is None else budget
        result = run_with_fallback(self._device, lambda device: self._get_spatial(device)(job, budget=budget))
        if temporal_result:
            return ConcealmentResult(
                result.planes, f"{temporal_result.method}+{result.method}", is_temporal=True
            )
        return result
