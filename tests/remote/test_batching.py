"""Batches of jobs from several clients, and the capabilities that enable them."""

import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from streamconceal.concealment.job import ConcealmentJob, Reference
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.temporal.backends import BACKEND_VARIABLE
from streamconceal.options import Method, Mode
from streamconceal.remote.batch_queue import BatchQueue, ReceivedJob
from streamconceal.remote.capabilities import WorkerCapabilities
from streamconceal.remote.channel import ClientChannel
from streamconceal.remote.concealer_cache import ConcealerCache, describe_worker
from streamconceal.remote.errors import RemoteError
from streamconceal.remote.headers import JobHeader, JobOptions
from streamconceal.remote.serialization import describe_job
from streamconceal.remote.wire import Message, MessageType, ProtocolError
from tests.support.remote_harness import TIMEOUT_SECONDS, wait_until
from tests.support.synthetic_images import make_block_mask, make_scene
from tests.support.threaded_deployment import ThreadedDeployment

OPTIONS = JobOptions(Method.AUTO, Mode.LIVE, False)


def make_job(seed, width=64):
    scene = make_scene(48, width, seed)
    references = [Reference([np.roll(scene, time, 1)], time) for time in (-1, -2)]
    return ConcealmentJob([scene], make_block_mask(48, width), references)


@pytest.mark.parametrize("has_failing_job", [False, True])
def test_jobs_of_several_clients_run_in_one_batch_with_unchanged_results(monkeypatch, has_failing_job):
    monkeypatch.setenv(BACKEND_VARIABLE, "torch")
    jobs, concealers = [make_job(seed) for seed in range(4)], ConcealerCache("cpu")
    batch_sizes, resume_event = [], threading.Event()

    def conceal_batch(batch, options, budget):
        batch_sizes.append(len(batch))
        resume_event.wait(TIMEOUT_SECONDS)
        if has_failing_job and any(np.array_equal(job.planes, jobs[3].planes) for job in batch):
            raise MemoryError
        return concealers(batch, options, budget)

    def record_queue(queue, now, pop_batch=BatchQueue.pop_batch):
        queues.append(queue)
        return pop_batch(queue, now)

    queues = []
    monkeypatch.setattr(BatchQueue, "pop_batch", record_queue)
    with ThreadedDeployment() as deployment, ExitStack() as stack:
        deployment.start_worker(conceal_batch, capabilities=describe_worker("cpu", 4))
        channels = [ClientChannel(deployment.address, None, TIMEOUT_SECONDS) for _ in jobs]
        for channel in channels:
            stack.callback(channel.close)
        futures = [channels[0].submit(jobs[0], OPTIONS)]
        wait_until(lambda: batch_sizes == [1])
        futures += [channel.submit(job, OPTIONS) for channel, job in zip(channels[1:], jobs[1:], strict=True)]
        wait_until(lambda: len(queues[0].jobs) == 3)
        resume_event.set()
        if has_failing_job:
            assert isinstance(futures.pop().exception(TIMEOUT_SECONDS), RemoteError)
        results = [
            future.result(TIMEOUT_SECONDS).apply_to(job) for future, job in zip(futures, jobs, strict=False)
        ]
        group = {
            "device": "cpu",
            "backend": "torch",
            "batch_size": 4,
            "features": ["batch", "cache"],
            "count": 1,
        }
        assert channels[0]._connection.status.worker_groups == [group]
        assert deployment.get_metric("workers", backend="torch", batch_size="4", features="batch,cache") == 1
    assert batch_sizes == [1, 3] + [1, 1, 1] * has_failing_job
    concealer = LocalConcealer(Method.AUTO, Mode.LIVE, device="cpu")
    np.testing.assert_equal(results, [concealer(job) for job in jobs[: len(results)]])
    assert all(result.is_temporal for result in results)


def make_received_job(deadline, width=64, options=OPTIONS):
    job = make_job(0, width)
    return ReceivedJob(JobHeader(0, options, describe_job(job), deadline, None), job, None, 0, deadline)


def test_batch_ends_before_the_earliest_deadline():
    queue = BatchQueue()
    queue.record_duration([make_received_job(1)], 0.1)
    queue.jobs = [make_received_job(deadline) for deadline in (9, 0.3, 8, 7, 0.05)]
    batches = [[job.deadline for job in queue.pop_batch(0)] for _ in range(3)]
    assert batches == [[0.05], [0.3, 7], [8, 9]]


def test_batch_contains_only_temporal_jobs_of_one_size_and_mode():
    queue, job = BatchQueue(), make_received_job(1)
    spatial_job = replace(
        job, header=replace(job.header, layout=replace(job.header.layout, reference_times=()))
    )
    other_jobs = [
        make_received_job(2, 96),
        make_received_job(2, options=OPTIONS._replace(mode=Mode.STANDARD)),
    ]
    queue.jobs = [job, spatial_job, *other_jobs, last_job := make_received_job(3)]
    assert queue.pop_batch(0) == [job, last_job]
    assert queue.pop_batch(0) == [spatial_job]


def test_unknown_capabilities_are_ignored_and_invalid_ones_rejected():
    fields = {"device": "later", "backend": ["later"], "features": ["later", "batch"], "batch_size": 2}
    assert WorkerCapabilities.parse(Message(MessageType.HELLO, fields)) == (
        "unknown",
        "unknown",
        2,
        ("batch",),
    )
    with pytest.raises(ProtocolError, match="batch_size must be an integer from 1 to 16"):
        WorkerCapabilities.parse(Message(MessageType.HELLO, fields | {"batch_size": 17}))
