"""Unit tests for the cache of concealment results."""

from dataclasses import replace

import numpy as np

from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.concealment.job import ConcealmentJob, Reference
from streamconceal.concealment.result_cache import CachingConcealer


def test_result_is_reused_only_if_received_pixels_and_references_match():
    concealed_jobs = []

    def conceal_job(job):
        concealed_jobs.append(job)
        return copy_nearest_reference(job)

    concealer = CachingConcealer(conceal_job)
    luma, lost = np.full((16, 16), 10, np.uint8), np.eye(16, dtype=bool)
    job = ConcealmentJob([luma], lost, [Reference([luma + 1], -1)])
    distinct_jobs = [
        job,
        replace(job, planes=[luma + 2]),
        replace(job, lost=~lost),
        replace(job, references=[Reference([luma + 3], -1)]),
        replace(job, references=[Reference([luma + 1], -2)]),
    ]
    for submitted_job in (*distinct_jobs, replace(job, planes=[luma + lost])):
        assert np.array_equal(concealer(submitted_job).planes, copy_nearest_reference(submitted_job).planes)
    assert len(concealed_jobs) == len(distinct_jobs)
