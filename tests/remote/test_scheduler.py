import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamconceal.options import Method, Mode
from streamconceal.remote.capabilities import Feature, WorkerCapabilities
from streamconceal.remote.headers import JobHeader, JobLayout, JobOptions
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.scheduler import JobScheduler
from streamconceal.remote.wire import Lane, ProtocolError

LAYOUT = JobLayout(((8, 8),), 8, (), False, False)


def make_header(request_id, deadline=None, mode=Mode.LIVE):
    return JobHeader(request_id, JobOptions(Method.AUTO, mode, False), LAYOUT, deadline, None)


def assign_jobs(scheduler):
    return [(worker, queued_job.header.id) for worker, queued_job in scheduler.assign_jobs()]


@pytest.mark.parametrize(
    ("mode", "deadline", "lane"),
    [
        ("live", 60, "live"),
        ("live", None, "bulk"),
        ("standard", 1, "live"),
        ("standard", 1.1, "bulk"),
        ("offline", 0.04, "bulk"),
    ],
)
def test_mode_and_deadline_select_lane(mode, deadline, lane):
    assert make_header(0, deadline, Mode(mode)).lane == lane


def test_earliest_deadline_is_assigned_first_and_requires_credit():
    scheduler = JobScheduler(BrokerLimits())
    for request_id, (now, deadline) in enumerate([(0, 9), (1, 3), (2, 2.5), (3, 0.5)]):
        scheduler.submit(b"client", make_header(request_id, deadline), [], now)
    scheduler.add_credit(b"worker", Lane.BULK)
    assert assign_jobs(scheduler) == []
    for request_id in (3, 1, 2, 0):
        scheduler.add_credit(b"worker", Lane.LIVE)
        assert assign_jobs(scheduler) == [(b"worker", request_id)]


def test_live_job_prefers_worker_without_bulk_job():
    scheduler = JobScheduler(BrokerLimits())
    scheduler.add_credit(b"busy", Lane.BULK)
    scheduler.submit(b"client", make_header(0), [], 0)
    assert assign_jobs(scheduler) == [(b"busy", 0)]
    for worker in (b"busy", b"idle"):
        scheduler.add_credit(worker, Lane.LIVE)
    scheduler.submit(b"client", make_header(1, 1), [], 0)
    assert assign_jobs(scheduler) == [(b"idle", 1)]


def add_worker(scheduler, worker, batch_size):
    scheduler.add_worker(
        worker, worker.decode(), WorkerCapabilities(batch_size=batch_size, features=tuple(Feature))
    )
    for _ in range(batch_size):
        scheduler.add_credit(worker, Lane.BULK)


def submit_temporal_job(scheduler, request_id, client=b"client", **layout_fields):
    layout = replace(LAYOUT, reference_times=(-1,), **layout_fields)
    scheduler.submit(client, replace(make_header(request_id), layout=layout), [], 0)


def finish_jobs(scheduler):
    for queued_job in scheduler.get_jobs(Lane.BULK):
        if queued_job.worker:
            scheduler.finish(queued_job)
            scheduler.add_credit(queued_job.worker, Lane.BULK)


def test_long_job_runs_exclusively_and_is_not_starved_by_batches():
    scheduler = JobScheduler(BrokerLimits())
    add_worker(scheduler, b"worker", 4)
    submit_temporal_job(scheduler, 0)
    submit_temporal_job(scheduler, 1, b"other client")
    scheduler.submit(b"client", make_header(2, mode=Mode.OFFLINE), [], 0)
    submit_temporal_job(scheduler, 3)
    for request_ids in ([0, 1], [2], [3]):
        assert assign_jobs(scheduler) == [(b"worker", request_id) for request_id in request_ids]
        assert scheduler.count_credits(Lane.BULK) == (3 if request_ids == [3] else 0)
        finish_jobs(scheduler)


def test_jobs_of_lost_batch_are_retried_separately():
    scheduler = JobScheduler(BrokerLimits())
    add_worker(scheduler, b"first", 4)
    for request_id in range(2):
        submit_temporal_job(scheduler, request_id)
    assert len(assign_jobs(scheduler)) == 2
    scheduler.remove_peer(b"first")
    add_worker(scheduler, b"second", 4)
    assert assign_jobs(scheduler) == [(b"second", 0)]


def test_cached_job_waits_briefly_for_its_worker_only_while_another_is_idle():
    scheduler = JobScheduler(BrokerLimits())
    add_worker(scheduler, b"caching", 1)
    scheduler.set_affinity(b"client", b"caching")
    for request_id in range(3):
        submit_temporal_job(scheduler, request_id, picture_keys=(None, 1), cached_keys=(1,))
    assert assign_jobs(scheduler) == [(b"caching", 0)]
    assert scheduler.expire_affinities(5) == scheduler.expire_affinities(10) == []
    add_worker(scheduler, b"idle", 1)
    assert assign_jobs(scheduler) == scheduler.expire_affinities(10) == []
    assert scheduler.get_next_deadline() == pytest.approx(10.02)
    assert [job.header.id for job in scheduler.expire_affinities(10.03)] == [1]
    finish_jobs(scheduler)
    assert assign_jobs(scheduler) == [(b"caching", 2)]


def test_compact_job_is_not_assigned_to_worker_without_cache():
    scheduler = JobScheduler(BrokerLimits())
    scheduler.add_worker(b"old", "old", WorkerCapabilities())
    scheduler.add_credit(b"old", Lane.BULK)
    submit_temporal_job(scheduler, 0, mask_rows=(0, 4))
    assert assign_jobs(scheduler) == []
    assert [job.header.id for job in scheduler.expire_affinities(0)] == [0]


@pytest.mark.parametrize(
    "limits",
    [
        BrokerLimits(client_credit=2),
        BrokerLimits(queue_jobs=2),
        BrokerLimits(max_bytes=100, queue_bytes=2 * LAYOUT.total_bytes),
    ],
)
def test_full_bulk_lane_rejects_only_bulk_jobs(limits):
    scheduler = JobScheduler(limits)
    for request_id in range(2):
        scheduler.submit(b"client", make_header(request_id), [], 0)
    with pytest.raises(ProtocolError) as caught:
        scheduler.submit(b"client", make_header(2), [], 0)
    assert (caught.value.code, caught.value.request_id) == ("busy", 2)
    scheduler.submit(b"client", make_header(3, 1), [], 0)
    assert len(scheduler.get_pending_jobs(Lane.LIVE)) == 1


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(["submit", "grant", "answer", "die"]), st.integers(0, 5)), max_size=80)
)
def test_every_job_finishes_exactly_once_for_any_event_sequence(steps):
    scheduler = JobScheduler(BrokerLimits(client_credit=100, max_attempts=2))
    submitted, ended, assignments = [], [], []
    for now, (action, value) in enumerate(steps):
        if action == "submit":
            scheduler.submit(b"client", make_header(now, 3 * value or None), [], now)
            submitted.append(now)
        elif action == "grant" and sum(step == (action, value) for step in steps[:now]) < 5:
            scheduler.add_credit(bytes([value % 3]), list(Lane)[value % 2])
        elif action == "die":
            ended += scheduler.remove_peer(bytes([value % 3]))
        elif assignments and (
            queued_job := scheduler.find_assigned_job(*assignments[value % len(assignments)])
        ):
            scheduler.finish(queued_job)
            ended.append(queued_job)
        ended += scheduler.expire(now)
        assignments += [(worker, queued_job.id) for worker, queued_job in scheduler.assign_jobs()]
    ended += scheduler.expire(math.inf)
    assert sorted(queued_job.header.id for queued_job in ended) == submitted
    assert all(queued_job.attempt_count <= 2 for queued_job in ended)
