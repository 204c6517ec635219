"""Compares a 1080p round trip through the broker with a raw pyzmq echo of the same bytes through a proxy.

The worker returns its input, so the time excludes concealment.
"""

import threading
import time
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import zmq

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, Reference
from streamconceal.remote.client import Client
from streamconceal.remote.concealer import RemoteConcealer
from streamconceal.remote.serialization import describe_job, pack_job
from streamconceal.remote.worker import run_worker
from timing.processes import find_free_addresses, serve_broker, start_process
from timing.resource_monitor import CommandError, ResourceUsage, get_cpu_seconds, get_resident_megabytes

CASES = ("whole", "references", "grey", "rgb")
WARM_UP, ROUNDS = 10, 100


def serve_worker(address):
    run_worker(
        address,
        lambda _: lambda jobs, *_: [ConcealmentResult(job.planes, "echo") for job in jobs],
        threading.Event(),
    )


def serve_proxy(front_address, back_address):
    context = zmq.Context()
    front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    front.bind(front_address)
    back.bind(back_address)
    zmq.proxy(front, back)


def serve_echo(address):
    peer = zmq.Context().socket(zmq.DEALER)
    peer.connect(address)
    while True:
        peer.send_multipart(peer.recv_multipart(copy=False), copy=False)


def make_planes(padding=0):
    rng = np.random.default_rng(0)
    shapes = [(1080, 1920), (540, 960), (540, 960)]
    return [rng.integers(256, size=(h, w + padding), dtype=np.uint8)[:, :w] for h, w in shapes]


def reject_fallback(_):
    raise CommandError("the worker did not respond")


def make_job_and_call(case, address, stack):
    """Return a job with 25% loss and its call. Only the case "whole" returns all pixels."""
    lost = np.zeros((1080, 1920), bool)
    lost[400:672] = True
    if case in ("grey", "rgb"):
        channels = make_planes()[:1] * (3 if case == "rgb" else 1)
        client = stack.enter_context(Client(address))
        return ConcealmentJob(channels, lost), partial(client.conceal, np.dstack(channels).squeeze(), lost)
    if case == "whole":
        job = ConcealmentJob(make_planes(), lost)
    else:
        job = ConcealmentJob(make_planes(64), lost, [Reference(make_planes(64), time) for time in (-2, -1)])
    concealer = RemoteConcealer(address, reject_fallback, method="auto", mode="live", denoise=case == "whole")
    return job, partial(stack.enter_context(concealer), job)


def send_echo_request(raw_socket, frames):
    raw_socket.send_multipart(frames, copy=False)
    raw_socket.recv_multipart(copy=False)


def measure_call(call):
    start, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - start, time.process_time() - cpu


@cache
def measure_round_trip(case):
    """Return the median usage of the echo and of the broker. Their calls alternate, to equalize the load."""
    address, front, back = find_free_addresses(3)
    with ExitStack() as stack:
        broker_pids = [
            stack.enter_context(start_process(entry, address)) for entry in (serve_broker, serve_worker)
        ]
        echo_pids = [
            stack.enter_context(start_process(*entry))
            for entry in ((serve_proxy, front, back), (serve_echo, back))
        ]
        raw_socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        raw_socket.linger, raw_socket.rcvtimeo = 0, 60_000
        raw_socket.connect(front)
        job, call = make_job_and_call(case, address, stack)
        pids_by_call = {
            partial(send_echo_request, raw_socket, [b"header", *pack_job(job, describe_job(job))]): echo_pids,
            call: broker_pids,
        }
        for entry in [*pids_by_call] * WARM_UP:
            entry()
        initial_cpu = [get_cpu_seconds(pids) for pids in pids_by_call.values()]
        rounds = np.array([[measure_call(entry) for entry in pids_by_call] for _ in range(ROUNDS)])
        return [
            ResourceUsage(
                seconds, cpu + (get_cpu_seconds(pids) - start_cpu) / ROUNDS, get_resident_megabytes(pids)
            )
            for (seconds, cpu), pids, start_cpu in zip(
                np.median(rounds, 0).tolist(), pids_by_call.values(), initial_cpu, strict=True
            )
        ]
