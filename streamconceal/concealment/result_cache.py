"""Reuses concealment results when several decoding passes submit the same job."""

import hashlib

import numpy as np

from streamconceal.concealment.job import Concealer, ConcealmentJob, ConcealmentResult

_MAX_RESULTS = 16


def _compute_job_key(job: ConcealmentJob) -> tuple[object, ...]:
    """Return a key that identifies `job`, regardless of the values of its lost pixels."""
    received_planes = [
        np.where(job.get_plane_mask(index), 0, plane) for index, plane in enumerate(job.planes)
    ]
    reference_planes = [plane for reference in job.references for plane in reference.image]
    digest = hashlib.sha1(usedforsecurity=False)
    for plane in (job.lost, *received_planes, *reference_planes):
        digest.update(np.ascontiguousarray(plane).data)
    times = tuple(reference.time for reference in job.references)
    return digest.digest(), job.lost.shape, times, job.bit_depth, job.interlaced


class CachingConcealer:
    """Retains the latest results of `concealer`. Jobs must not have `lookahead_data`."""

    def __init__(self, concealer: Concealer) -> None:
        self._concealer = concealer
        self._results: dict[tuple[object, ...], ConcealmentResult] = {}

    def __call__(self, job: ConcealmentJob) -> ConcealmentResult:
        assert job.lookahead_data is None
        key = _compute_job_key(job)
        result = self._results.pop(key, None)
        if result is None:
            result = self._concealer(job)
            # The planes may be views of a decoder's buffers.
            result = result._replace(planes=[plane.copy() for plane in result.planes])
        self._results[key] = result
        if len(self._results) > _MAX_RESULTS:
            del self._results[next(iter(self._results))]
        return result
