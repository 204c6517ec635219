"""The cache of loaded concealers for one lane of a worker."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, Reference
from streamconceal.concealment.local import LocalConcealer, create_temporal_cache
from streamconceal.concealment.temporal.backends import select_backend
from streamconceal.options import Method, Mode
from streamconceal.remote.capabilities import WorkerCapabilities
from streamconceal.remote.headers import JobOptions
from streamconceal.remote.limits import MAX_WORKER_CREDIT
from streamconceal.remote.wire import Lane

_DEFAULT_MODE_BY_LANE = {Lane.LIVE: Mode.LIVE, Lane.BULK: Mode.STANDARD}


def resolve_device(name: str) -> str:
    """Return the device that `name` selects. In a worker, "auto" starts CUDA if it is usable."""
    from streamconceal.concealment.devices import find_device

    return str(find_device(name))


def describe_worker(device: str, batch_size: int | None = None) -> WorkerCapabilities:
    """Return the capabilities on the resolved `device`. A CPU gains nothing from batches."""
    device_type = device.partition(":")[0]
    if batch_size is None:
        batch_size = MAX_WORKER_CREDIT if device_type == "cuda" else 1
    return WorkerCapabilities(device_type, select_backend(device), batch_size)


class ConcealerCache:
    def __init__(self, device: str) -> None:
        self._device, self._temporal_cache = device, create_temporal_cache()
        self._concealers: dict[JobOptions, LocalConcealer] = {}

    @classmethod
    def create_preloaded(cls, device: str, lane: Lane) -> "ConcealerCache":
        """Return a cache that has run every method once, to load its imports, weights and kernels."""
        cache, job = cls(device), make_warmup_job()
        for method, denoise in product(Method, (False, True)):
            options = JobOptions(method, _DEFAULT_MODE_BY_LANE[lane], denoise)
            cache._get_concealer(options).prepare()
            cache([job], options, None)
        return cache

    def __call__(
        self, jobs: Sequence[ConcealmentJob], options: JobOptions, budget: float | None
    ) -> list[ConcealmentResult]:
        return self._get_concealer(options).conceal_batch(jobs, budget=budget)

    def _get_concealer(self, options: JobOptions) -> LocalConcealer:
        if options in self._concealers:
            return self._concealers[options]
        concealer = LocalConcealer(
            options.method,
            options.mode,
            denoise=options.denoise,
            device=self._device,
            temporal_cache=self._temporal_cache,
        )
        # Offline concealers train on their input, so caching one would leak state between clients.
        if options.mode != Mode.OFFLINE:
            self._concealers[options] = concealer
        return concealer


def make_warmup_job() -> ConcealmentJob:
    rows, columns = np.indices((64, 96))
    reference_plane, plane = (
        (128 + 90 * np.sin(rows / 5) * np.cos((columns + shift) / 7)).astype(np.uint8) for shift in (0, 1)
    )
    return ConcealmentJob(
        [plane], (rows // 8 == 3) & (columns // 8 == 5), [Reference([reference_plane], -1.0)]
    )
