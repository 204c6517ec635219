"""Optical flow and warping, against displacements that are known."""

from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from streamconceal.concealment.job import ConcealmentJob, Reference
from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.backends import OpenCvConcealer
from streamconceal.concealment.temporal.blending import warp_plane
from tests.support.synthetic_images import make_scene


@pytest.mark.parametrize("shape", [(144, 176), (288, 352), (271, 479)])
def test_flow_has_subpixel_accuracy(shape):
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(128, 100, shape).astype(np.float32), (0, 0), 1.5)
    expected = np.full((*shape, 2), (3.3, -1.6), np.float32)
    picture, other = map(cv2.convertScaleAbs, (warp_plane(noise, expected, by_field=False), noise))
    errors = motion.compute_magnitude(motion.estimate_flow(picture, other) - expected)
    assert errors[16:-16, 16:-16].mean() < 0.08


@pytest.mark.parametrize("by_field", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16])
def test_integer_flow_shifts_a_plane_exactly(dtype, by_field):
    limits = np.iinfo(dtype)
    plane = np.random.default_rng(0).integers(limits.min, limits.max, (32, 48), dtype, endpoint=True)
    warped = warp_plane(plane, np.full((8, 12, 2), (0.75, 0.5), np.float32), by_field)
    assert warped.dtype == dtype
    assert np.array_equal(warped[:-2, :-3], plane[2:, 3:])


def test_lost_pictures_between_the_same_references_share_their_motion(monkeypatch):
    images = [[np.roll(make_scene(), shift, axis=1)] for shift in (0, 3, 9)]
    lost = np.ones(images[0][0].shape, bool)
    jobs = [
        ConcealmentJob(images[0], lost, [Reference(images[0], -time), Reference(future_image, 3 - time)])
        for future_image, time in ((images[1], 1), (images[1], 2), (images[2], 2))
    ]
    expected = [OpenCvConcealer(coarse=False).conceal_batch([job])[0].planes for job in jobs]
    monkeypatch.setattr(motion, "estimate_flow", estimate_flow := Mock(wraps=motion.estimate_flow))
    results = OpenCvConcealer(coarse=False).conceal_batch(jobs)
    assert np.array_equal([result.planes for result in results], expected)
    assert estimate_flow.call_count == 4
