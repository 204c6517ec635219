"""The torch backend of temporal concealment. Each test runs on the CPU, and on CUDA if it is available."""

import gc
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
import torch

from streamconceal import InputError
from streamconceal.concealment.job import ConcealmentJob, LookaheadData, Reference
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.temporal import backends
from streamconceal.concealment.temporal.lookahead_channels import LOOKAHEAD_CHANNEL_COUNT
from streamconceal.concealment.temporal.neural import concealer as neural_concealer
from streamconceal.concealment.temporal.neural.concealer import NeuralConcealer
from streamconceal.concealment.temporal.neural.pictures import PictureCache
from streamconceal.concealment.temporal.scale import WorkingScale
from streamconceal.options import Method, Mode

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
HEIGHT, WIDTH = 72, 104


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def concealer(request):
    return NeuralConcealer(torch.device(request.param))


@cache
def make_texture(seed):
    noise = np.random.default_rng(seed).normal(size=(HEIGHT + 8, 3 * WIDTH)).astype(np.float32)
    texture = cv2.GaussianBlur(noise, (0, 0), 2) + 2 * cv2.GaussianBlur(noise, (0, 0), 6)
    return cv2.normalize(texture, None, 0.1, 0.9, cv2.NORM_MINMAX)


def make_picture(time, *, scene=0, chroma=(2, 2), bit_depth=8, shape=(HEIGHT, WIDTH), interlaced=False):
    """Return the planes of a texture that pans by 4 pixels per frame."""
    planes = []
    for index, (step_y, step_x) in enumerate([(1, 1), *[chroma] * (2 if chroma else 0)]):
        texture = make_texture(3 * scene + index) * (1 if scene == 0 else 0.25)
        plane, second_field = (
            texture[: shape[0] : step_y, left : left + shape[1] : step_x].copy()
            for left in (WIDTH + 4 * time, WIDTH + 4 * time + 2)
        )
        if interlaced:
            plane[1::2] = second_field[1::2]
        planes.append((plane * (2**bit_depth - 1)).astype(np.uint8 if bit_depth == 8 else np.uint16))
    return planes


def make_job(times=(-1, -2, -4), lost_rows=slice(32, None), **options):
    planes = make_picture(0, **options)
    lost = np.zeros(planes[0].shape, bool)
    lost[lost_rows] = True
    references = [Reference(make_picture(time, **options), time) for time in times]
    job = ConcealmentJob(
        planes, lost, references, options.get("bit_depth", 8), options.get("interlaced", False)
    )
    return replace(job, planes=[plane * ~job.get_plane_mask(index) for index, plane in enumerate(planes)])


def measure_error(plane, expected):
    """Return the RMS error, without the right margin, where new content enters the picture."""
    return np.sqrt(np.mean((plane.astype(float) - expected)[:, : plane.shape[1] * 3 // 4] ** 2))


@pytest.mark.parametrize(
    ("job_options", "format_options"),
    [
        ({}, {}),
        ({"lost_rows": slice(None)}, {}),
        ({"lost_rows": slice(16, 32)}, {"chroma": (1, 2), "bit_depth": 10}),
        ({"times": (-1, 1, -2), "lost_rows": slice(None)}, {"chroma": (1, 1)}),
        ({"times": (1, 2)}, {"chroma": None, "bit_depth": 16}),
        ({}, {"shape": (71, 103)}),
        ({}, {"interlaced": True}),
        ({"lost_rows": slice(33, None, 2)}, {"interlaced": True}),
    ],
)
def test_panning_picture_is_motion_compensated(concealer, job_options, format_options):
    job = make_job(**job_options, **format_options)
    [result] = concealer.conceal_batch([job])
    assert result.method == ("interpolated" if job_options.get("times") == (-1, 1, -2) else "extrapolated")
    for index, expected in enumerate(make_picture(0, **format_options)):
        plane, lost = result.planes[index], job.get_plane_mask(index)
        assert plane.dtype == expected.dtype
        assert np.array_equal(plane[~lost], expected[~lost])
        frame_copy = np.where(lost, job.references[0].image[index], expected)
        assert measure_error(plane, expected) < 0.5 * measure_error(frame_copy, expected)


@pytest.mark.parametrize("times", [(-6, -7), (-11, -12, -13), (-40,)])
def test_static_picture_survives_a_long_burst(concealer, times):
    expected, rng = make_picture(0), np.random.default_rng(0)
    references = [
        Reference([plane + rng.integers(4, size=plane.shape, dtype=np.uint8) for plane in expected], time)
        for time in times
    ]
    [result] = concealer.conceal_batch([replace(make_job(lost_rows=slice(None)), references=references)])
    assert measure_error(result.planes[0], expected[0]) < 3


def test_references_of_another_scene_are_not_used(concealer):
    job = make_job()
    other_scene = [Reference(make_picture(time, scene=1), time) for time in (-1, -2, 1)]
    jobs = [
        replace(job, references=other_scene[:2]),
        replace(job, references=[job.references[0], other_scene[1]]),
        replace(job, references=job.references[:1]),
        replace(job, references=[*job.references, other_scene[2]]),
        job,
    ]
    after_cut, second_is_other, only_first, next_is_other, expected = concealer.conceal_batch(jobs)
    assert after_cut is None
    assert np.array_equal(second_is_other.planes[0], only_first.planes[0])
    assert np.array_equal(next_is_other.planes[0], expected.planes[0])


def test_result_depends_neither_on_batch_nor_on_lost_pixels(concealer):
    jobs = [
        make_job(lost_rows=slice(8 * index, None), shape=(72 - index % 2 * 32, 104)) for index in range(4)
    ]
    expected = [concealer.conceal_batch([job])[0] for job in jobs]
    jobs[0] = replace(jobs[0], planes=[np.full_like(plane, 255) for plane in jobs[0].planes])
    for result, expected_result in zip(concealer.conceal_batch(jobs * 3), expected * 3, strict=True):
        assert all(map(np.array_equal, result.planes, expected_result.planes))


def test_lost_rows_equal_those_of_full_rendering(concealer, monkeypatch):
    job = make_job(lost_rows=slice(18, 38), interlaced=True)
    [result] = concealer.conceal_batch([job])
    monkeypatch.setattr(neural_concealer, "find_lost_rows", lambda lost: range(len(lost)))
    assert all(map(np.array_equal, result.planes, concealer.conceal_batch([job])[0].planes))


def test_lookahead_data_without_evidence_keeps_quality(concealer):
    job, expected = make_job(), make_picture(0)[0]
    maps = np.zeros((9, 13, LOOKAHEAD_CHANNEL_COUNT), np.float32)
    results = concealer.conceal_batch([job, replace(job, lookahead_data=LookaheadData(maps))])
    without_data, with_data = (measure_error(result.planes[0], expected) for result in results)
    assert with_data < 1.5 * without_data


def test_only_read_only_references_are_cached_until_freed():
    picture_cache, planes = PictureCache(torch.device("cpu")), make_picture(0)
    scale = WorkingScale.from_shape(planes[0].shape, 8)
    assert picture_cache.upload_reference(planes, scale) is not picture_cache.upload_reference(planes, scale)
    for index in range(3):
        planes[index].flags.writeable = False
    assert picture_cache.upload_reference(planes, scale) is picture_cache.upload_reference(
        list(planes), scale
    )
    del planes
    gc.collect()
    assert not picture_cache._pictures


def test_backend_follows_device_unless_variable_is_set(monkeypatch):
    assert [backends.select_backend(device) for device in ("auto", "cpu", "cuda:1")] == [
        "opencv",
        "opencv",
        "torch",
    ]
    monkeypatch.setenv(backends.BACKEND_VARIABLE, "torch")
    result = LocalConcealer(Method.AUTO, Mode.LIVE, device="cpu")(make_job())
    assert np.array_equal(
        result.planes[0], NeuralConcealer(torch.device("cpu")).conceal_batch([make_job()])[0].planes[0]
    )
    monkeypatch.setenv(backends.BACKEND_VARIABLE, "gpu")
    with pytest.raises(
        InputError, match="STREAMCONCEAL_TEMPORAL_BACKEND 'gpu': expected one of opencv, torch"
    ):
        LocalConcealer(Method.AUTO, Mode.LIVE)


@needs_cuda
def test_cuda_agrees_with_cpu():
    cpu, cuda = (
        NeuralConcealer(torch.device(name)).conceal_batch([make_job()])[0] for name in ("cpu", "cuda")
    )
    assert max(map(measure_error, cpu.planes, cuda.planes)) < 0.5
