"""The workers' cache of references: its limits, its isolation, and the recovery from a miss."""

from dataclasses import replace

import numpy as np
import pytest

from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, LookaheadData, Reference
from streamconceal.concealment.temporal.lookahead_channels import LOOKAHEAD_CHANNEL_COUNT
from streamconceal.remote.client import Client
from streamconceal.remote.concealer import RemoteConcealer
from streamconceal.remote.limits import MAX_STREAM_CACHE_PICTURES, MIB
from streamconceal.remote.picture_index import PictureIndex
from streamconceal.remote.serialization import describe_job, list_pictures
from streamconceal.remote.stream_cache import StreamCache
from tests.support.remote_harness import ProcessHarness, wait_until
from tests.support.threaded_deployment import ThreadedDeployment

SHAPES = [(128, 192), (64, 96), (64, 96)]
PICTURE_BYTES = 128 * 192 * 3 // 2
LOST = np.zeros(SHAPES[0], bool)
LOST[32:64] = LOST[64:80, :48] = True


def make_planes(seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(256, size=shape, dtype=np.uint8) for shape in SHAPES]


def make_job(seed, references):
    return ConcealmentJob(
        make_planes(seed), LOST, [Reference(planes, -age) for age, planes in enumerate(references, 1)]
    )


def mix_pictures(job):
    """Return a result that depends on every picture of `job`, but not on its lost pixels."""
    others = list_pictures(job)[0 if job.is_drifted else 1 :]
    mixed = [np.bitwise_xor.reduce(group) + np.uint8(1) for group in zip(*others, strict=True)]
    if job.is_drifted:
        return ConcealmentResult(mixed, "mixed")
    return copy_nearest_reference(replace(job, references=[Reference(mixed, -1)]))._replace(is_temporal=True)


def conceal_batch(jobs, *_):
    return list(map(mix_pictures, jobs))


def assert_remote_result(concealer, job):
    result = concealer(job)
    np.testing.assert_equal(result, mix_pictures(job))
    return result.planes


def connect(deployment):
    return RemoteConcealer(deployment.address, None, method="auto", mode="live")


@pytest.fixture
def deployment():
    with ThreadedDeployment() as deployment:
        yield deployment


def test_run_of_jobs_sends_frames_once_and_reuses_the_workers_arrays(deployment):
    received_jobs = []
    deployment.start_worker(lambda jobs, *_: received_jobs.extend(jobs) or conceal_batch(jobs))
    references = [make_planes(seed) for seed in range(3)]
    full_bytes = sum(describe_job(make_job(0, references)).get_part_sizes())
    with connect(deployment) as concealer:
        for seed in range(3, 40):
            references = [assert_remote_result(concealer, make_job(seed, references)), *references[:2]]
    later_job_bytes = PICTURE_BYTES * 3 // 4 + 48 * 192 // 8
    assert deployment.get_metric("job_bytes_total") == full_bytes + 36 * later_job_bytes
    assert deployment.get_metric("cache_misses_total") == 0
    luma = received_jobs[-1].references[1].image[0]
    assert luma is received_jobs[-2].references[0].image[0] and not luma.flags.writeable


def test_public_client_does_not_resend_references_or_results(deployment):
    deployment.start_worker(conceal_batch)
    first, second, third = (make_planes(seed)[0] for seed in range(3))
    with Client(deployment.address) as client:
        result = client.conceal(second, LOST, references=[Reference(first, -1)])
        initial_bytes = deployment.get_metric("job_bytes_total")
        last_result = client.conceal(third, LOST, references=[Reference(result, -1), Reference(first, -2)])
    np.testing.assert_array_equal(last_result, np.where(LOST, (result ^ first) + 1, third))
    assert deployment.get_metric("job_bytes_total") - initial_bytes < third.nbytes


def test_modified_buffers_are_sent_again_and_repeated_lookahead_pictures_are_not(deployment):
    deployment.start_worker(conceal_batch)
    reference, maps = make_planes(0), np.zeros((1, 1, LOOKAHEAD_CHANNEL_COUNT), np.float32)
    job = replace(make_job(1, [reference]), lookahead_data=LookaheadData(maps, [make_planes(2)]))
    with connect(deployment) as concealer:
        result = assert_remote_result(concealer, job)
        initial_bytes = deployment.get_metric("job_bytes_total")
        corrected = assert_remote_result(concealer, replace(job, planes=result, lost=np.zeros_like(LOST)))
        assert deployment.get_metric("job_bytes_total") - initial_bytes == maps.nbytes
        for planes in (reference, result, corrected):
            planes[2][33, 5] ^= 1
        assert_remote_result(concealer, make_job(3, [reference, result, corrected]))


def test_restarted_worker_costs_one_retry(deployment):
    stop_worker, job = deployment.start_worker(conceal_batch), make_job(1, [make_planes(0)])
    with connect(deployment) as concealer:
        assert_remote_result(concealer, job)
        stop_worker()
        deployment.start_worker(conceal_batch)
        for _ in range(3):
            assert_remote_result(concealer, job)
    assert deployment.get_metric("cache_misses_total") == 1


def test_eviction_costs_one_retry_and_equal_keys_of_clients_do_not_collide(deployment):
    deployment.start_worker(conceal_batch, cache_bytes=4 * PICTURE_BYTES)
    jobs = [make_job(seed, [make_planes(seed + 10)]) for seed in range(3)]
    with connect(deployment) as first, connect(deployment) as second, connect(deployment) as third:
        for concealer, job in zip((first, second), jobs, strict=False):
            assert_remote_result(concealer, job)
        assert_remote_result(third, jobs[2])
        assert_remote_result(first, jobs[0])
    assert deployment.get_metric("cache_misses_total") == 1


def test_client_cannot_read_or_replace_pictures_of_another(deployment, tmp_path):
    deployment.start_worker(conceal_batch)
    job = ConcealmentJob(make_planes(1)[:1], LOST, [Reference(make_planes(0)[:1], -1)])
    fields = {"planes": SHAPES[:1], "bit_depth": 8, "references": [-1], "all_lost": True, "id": 0}
    with connect(deployment) as concealer, ProcessHarness(tmp_path) as harness:
        assert_remote_result(concealer, job)
        peer = harness.connect_raw_peer(deployment)
        peer.send("hello", role="client")
        peer.send("job", [bytes(LOST.size)], picture_keys=[None, 99], **fields)
        assert peer.receive()[0]["cached_keys"] == [99]
        peer.send("job", picture_keys=[None, 0], cached_keys=[0], **fields)
        assert peer.receive()[0]["code"] == "cache_miss"
        peer.send("job", [bytes(LOST.size)], picture_keys=[None, 0], result_key=1, **fields)
        assert peer.receive()[0]["type"] == "result"
        assert_remote_result(concealer, job)
        wait_until(lambda: deployment.get_metric("jobs_total", outcome="done") == 4)
    assert deployment.get_metric("cache_misses_total") == 1


def store_pictures(cache, stream_id, picture_count):
    for key in range(picture_count):
        cache.store_picture(stream_id, key, [np.empty((1024, 1024), np.uint8)])


def test_stream_cannot_evict_another_below_an_equal_fraction():
    cache = StreamCache(8 * MIB, clock=lambda: 0)
    store_pictures(cache, "modest", 4)
    store_pictures(cache, "greedy", 100)
    assert (len(cache.list_keys("modest")), cache.byte_count) == (4, 8 * MIB)
    assert cache.list_keys("greedy") == [96, 97, 98, 99]


def test_stream_is_limited_and_idle_streams_are_evicted_first_and_expire():
    now = 0
    cache = StreamCache((MAX_STREAM_CACHE_PICTURES + 1) * MIB, clock=lambda: now)
    store_pictures(cache, "idle", 3)
    now = 10
    store_pictures(cache, "active", 100)
    assert [len(cache.list_keys(name)) for name in ("idle", "active")] == [1, MAX_STREAM_CACHE_PICTURES]
    now = 65
    cache.expire_streams()
    assert (cache.list_keys("idle"), cache.byte_count) == ([], MAX_STREAM_CACHE_PICTURES * MIB)


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (1, 4), (40, 40)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_pictures_have_equal_keys_only_if_all_samples_are_equal(shape, dtype):
    plane, other_plane = np.ones(shape, dtype), np.ones((shape[0], 2 * shape[1]), dtype)[:, ::2]
    changed_plane = plane.copy()
    changed_plane[-1, -2 % shape[1]] = 2
    references = [Reference([item], -1) for item in (plane, other_plane, changed_plane)]
    _, *pictures = PictureIndex().assign_keys(ConcealmentJob([plane], plane > 0, references)).pictures
    assert [picture.key for picture in pictures] == [0, 0, 1]
