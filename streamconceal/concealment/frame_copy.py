"""Frame-copy concealment: the fastest concealer, used when only the extent of the damage matters."""

import numpy as np

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult


def copy_nearest_reference(job: ConcealmentJob) -> ConcealmentResult:
    nearest = min(job.references, key=lambda reference: abs(reference.time), default=None)
    sources = nearest.image if nearest else [np.zeros_like(plane) for plane in job.planes]
    pairs = enumerate(zip(job.planes, sources, strict=True))
    return ConcealmentResult(
        [np.where(job.get_plane_mask(index), source, plane) for index, (plane, source) in pairs], ""
    )
