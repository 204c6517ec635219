"""Compares the results that a broker delivers within their deadlines under overload and under light load.

One worker sleeps 50 ms per job. Each client sends its next job as soon as it has a result or an error.
The exit status is 1 if the target is missed.
"""

import argparse
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from timing.processes import find_free_addresses, serve_broker, start_process

from streamconceal.concealment.job import ConcealmentResult
from streamconceal.remote.client import Client
from streamconceal.remote.errors import DeadlineError
from streamconceal.remote.worker import run_worker

JOB_SECONDS, DEADLINE_MS = 0.05, 500
CLIENT_COUNTS = (2, 48)
TARGET_FRACTION = 0.85
IMAGE, LOST = np.zeros((48, 64), np.uint8), np.eye(48, 64, dtype=bool)


def conceal_slowly(jobs, _options, _budget):
    time.sleep(JOB_SECONDS)
    return [ConcealmentResult(job.planes, "sleep") for job in jobs]


def serve_worker(address):
    run_worker(address, lambda _: conceal_slowly, threading.Event())


def run_client(client, end_time):
    """Return the number of results before `end_time`, and the latency of each `DeadlineError`."""
    result_count, error_latencies = 0, []
    while (start_time := time.monotonic()) < end_time:
        try:
            client.conceal(IMAGE, LOST, mode="live", deadline_ms=DEADLINE_MS)
            result_count += time.monotonic() < end_time
        except DeadlineError:
            error_latencies.append(time.monotonic() - start_time)
    return result_count, error_latencies


def count_results(address, client_count, seconds):
    with ExitStack() as stack, ThreadPoolExecutor(client_count) as executor:
        clients = [stack.enter_context(Client(address)) for _ in range(client_count)]
        end_time = time.monotonic() + seconds
        outcomes = list(executor.map(run_client, clients, [end_time] * client_count))
    result_count = sum(count for count, _ in outcomes)
    error_latencies = [latency for _, latencies in outcomes for latency in latencies]
    latency_text = (
        f", after a median of {1000 * np.median(error_latencies):.0f} ms" if error_latencies else ""
    )
    print(f"{client_count} clients: {result_count} results, {len(error_latencies)} errors{latency_text}")
    return result_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="duration of each of the two runs")
    seconds = parser.parse_args().seconds
    (address,) = find_free_addresses(1)
    with start_process(serve_broker, address), start_process(serve_worker, address):
        with Client(address) as client:
            client.conceal(IMAGE, LOST)
        baseline_count, overload_count = (count_results(address, count, seconds) for count in CLIENT_COUNTS)
    fraction = overload_count / max(baseline_count, 1)
    print(f"Results under overload: {fraction:.0%} of the baseline; the target is {TARGET_FRACTION:.0%}.")
    sys.exit(fraction < TARGET_FRACTION)


if __name__ == "__main__":
    main()
