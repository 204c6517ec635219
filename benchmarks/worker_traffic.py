"""Repairs damaged streams through a broker and a worker, and counts the bytes and the methods.

The baseline is the size of the output pass's jobs without the cache. It excludes lookahead jobs.
Set STREAMCONCEAL_TEMPORAL_BACKEND=torch to run the motion network on a CPU.
"""

import argparse
import hashlib
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from timing.processes import find_free_addresses

from streamconceal.files.single_pass import iter_repaired_frames
from streamconceal.options import Mode
from streamconceal.remote.broker import run_broker
from streamconceal.remote.concealer_cache import ConcealerCache, describe_worker, resolve_device
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.serialization import describe_job
from streamconceal.remote.worker import run_worker
from streamconceal.settings import Settings

TORCH_METHODS = ("predictor", "aep", "rha")
TEMPORAL_METHODS = ("interpolated", "extrapolated")


def read_broker_counters(metrics_address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{metrics_address}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return np.array([values[f"streamconceal_broker_{name}_total"] for name in ("job_bytes", "cache_misses")])


def repair_stream(path, settings):
    """Return a digest of the frames, and the number of frames with lost pixels by method."""
    digest, method_counts = hashlib.sha256(), Counter()
    for frame in iter_repaired_frames(path, settings):
        for plane in frame.planes:
            digest.update(np.ascontiguousarray(plane))
        if frame.lost_share:
            method_counts[frame.method] += 1
    return digest.digest(), method_counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="+")
    parser.add_argument("--mode", type=Mode, default=Mode.LIVE, choices=list(Mode))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compare", action="store_true", help="also repair locally, and compare the frames")
    options = parser.parse_args()
    device, (address, metrics_address) = resolve_device(options.device), find_free_addresses(2)
    metrics_address, capabilities = metrics_address.removeprefix("tcp://"), describe_worker(device)
    torch_methods = TORCH_METHODS + (TEMPORAL_METHODS if capabilities.backend == "torch" else ())
    totals, stop_event = Counter(), threading.Event()

    def conceal_batch(concealers, jobs, job_options, budget):
        for job in jobs:
            job_type = (
                "lookahead" if job_options.mode != options.mode else "drift" if job.is_drifted else "loss"
            )
            totals[job_type] += 1
            totals["baseline"] += 0 if job_type == "lookahead" else sum(describe_job(job).get_part_sizes())
        return concealers(jobs, job_options, budget)

    def prepare(_lane):
        return partial(conceal_batch, ConcealerCache(device))

    with ThreadPoolExecutor(2) as executor:
        executor.submit(run_broker, address, stop_event, limits=BrokerLimits(), metrics=metrics_address)
        executor.submit(run_worker, address, prepare, stop_event, capabilities=capabilities)
        try:
            previous_counters = 0
            for path in options.streams:
                totals.clear()
                digest, methods = repair_stream(path, Settings(options.mode, device=device, broker=address))
                counters = read_broker_counters(metrics_address)
                (byte_count, miss_count), previous_counters = counters - previous_counters, counters
                baseline = totals.pop("baseline", 0)
                torch_count = sum(
                    count for name, count in methods.items() if str(name).startswith(torch_methods)
                )
                print(f"{path}\n  jobs: {dict(totals)}, cache misses: {miss_count:.0f}")
                fraction = byte_count / max(baseline, 1)
                print(f"  sent: {byte_count / 1e6:.1f} of {baseline / 1e6:.1f} MB, {fraction:.0%}")
                print(
                    f"  by a torch model: {torch_count} of {methods.total()} frames, {dict(methods)}",
                    flush=True,
                )
                if options.compare:
                    local_digest, _ = repair_stream(path, Settings(options.mode, device=device))
                    print(f"  equal to the local repair: {digest == local_digest}", flush=True)
        finally:
            stop_event.set()


if __name__ == "__main__":
    main()
