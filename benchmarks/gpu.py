"""Measures the GPU targets on synthetic pictures. The exit status is 1 if a target is missed on CUDA.

  frame      a damaged 1080p frame, including transfers
  worker     the sustained rate of one worker, through a broker on loopback
  aep        offline AE-P on a 256x256 image
  agreement  the difference between the results on the device and on the CPU

With `--device cpu`, the same code runs briefly and no target applies. PyAV is not needed, but `worker`
needs prometheus_client and the installed package's metadata.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import count, islice
from typing import NamedTuple

import cv2
import numpy as np

from streamconceal.concealment.job import ConcealmentJob, Reference
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.temporal.backends import BACKEND_VARIABLE, TemporalBackend
from streamconceal.options import Method, Mode

HEIGHT, WIDTH, LOST_ROW_COUNT = 1088, 1920, 272
FRAME_COUNT, PAN_PIXELS = 12, 6
MIN_AGREEMENT_DB = 45


class Measurement(NamedTuple):
    name: str
    value: float
    unit: str
    target: float | None = None
    is_minimum: bool = False

    @property
    def is_met(self):
        return self.target is None or (
            self.value >= self.target if self.is_minimum else self.value <= self.target
        )


def make_texture(height, width, seed):
    noise = np.random.default_rng(seed).normal(size=(height, width)).astype(np.float32)
    texture = sum(sigma * cv2.GaussianBlur(noise, (0, 0), sigma) for sigma in (1.5, 5, 16))
    return cv2.normalize(texture, None, 16, 235, cv2.NORM_MINMAX).astype(np.uint8)


@cache
def make_frames():
    """Return the 4:2:0 frames of a pan that moves back and forth."""
    width = WIDTH + FRAME_COUNT * PAN_PIXELS
    textures = [
        (make_texture(HEIGHT // step, width // step, seed), step) for seed, step in enumerate((1, 2, 2))
    ]
    frames = [
        [texture[:, left // step : (left + WIDTH) // step].copy() for texture, step in textures]
        for left in range(0, FRAME_COUNT * PAN_PIXELS, PAN_PIXELS)
    ]
    return frames + frames[-2:0:-1]


def make_job(frame_index, previous_frames):
    """Return a job that lacks a quarter of the rows of a frame. `previous_frames` end with the nearest."""
    lost, top = np.zeros((HEIGHT, WIDTH), bool), frame_index % 3 * LOST_ROW_COUNT + 128
    lost[top : top + LOST_ROW_COUNT] = True
    references = [Reference(planes, -age) for age, planes in enumerate(reversed(previous_frames), 1)]
    return ConcealmentJob(make_frames()[frame_index % len(make_frames())], lost, references)


def iter_durations(concealer, *, is_consecutive):
    """Yield the seconds per damaged frame. Consecutive frames use the previous results as references."""
    previous_frames = deque(make_frames()[:3], maxlen=3)
    for frame_index in count(3):
        job = make_job(frame_index, previous_frames)
        start_time = time.perf_counter()
        result = concealer(job)
        yield time.perf_counter() - start_time
        if not result.is_temporal:
            raise RuntimeError(f"expected temporal concealment, got {result.method}")
        if is_consecutive:
            # As in a worker's cache, read-only pictures stay on the device.
            for plane in result.planes:
                plane.flags.writeable = False
        previous_frames.append(result.planes if is_consecutive else job.planes)


def measure_frame(options):
    concealer = LocalConcealer(Method.AUTO, Mode.LIVE, device=options.device)
    warm_up_count, frame_count = (1, 2) if options.device == "cpu" else (20, 200)
    for name, is_consecutive in (("one new reference", True), ("three new references", False)):
        durations = islice(iter_durations(concealer, is_consecutive=is_consecutive), warm_up_count, None)
        milliseconds = 1000 * np.array(list(islice(durations, frame_count)))
        yield Measurement(f"1080p frame, {name}, median", np.median(milliseconds), "ms", 3)
        yield Measurement(f"1080p frame, {name}, 99th percentile", np.quantile(milliseconds, 0.99), "ms")


def serve_worker(address, device):
    from streamconceal.remote.concealer_cache import ConcealerCache, describe_worker
    from streamconceal.remote.worker import run_worker

    forbid_cpu_fallback()
    prepare = partial(ConcealerCache.create_preloaded, device)
    run_worker(address, prepare, threading.Event(), capabilities=describe_worker(device))


def reject_fallback(_):
    raise RuntimeError("the worker did not return a result")


def run_channel(address, barrier, seconds):
    """Send consecutive damaged frames, one at a time. Return their durations and the elapsed time."""
    from streamconceal.remote.concealer import RemoteConcealer

    cv2.setNumThreads(1)
    with RemoteConcealer(address, reject_fallback, method="auto", mode="live", timeout=120) as concealer:
        durations = iter_durations(concealer, is_consecutive=True)
        next(durations)
        # The first run, under full load, captures the worker's CUDA graphs.
        for run_seconds in (seconds / 2, seconds):
            barrier.wait(300)
            start_time, samples = time.perf_counter(), []
            while time.perf_counter() - start_time < run_seconds:
                samples.append(next(durations))
        return samples, time.perf_counter() - start_time


def measure_worker(options):
    from timing.processes import find_free_addresses, serve_broker, start_process

    from streamconceal.runtime.metrics import create_registry

    create_registry()  # Fail here, and not in a child process, if the package's metadata is missing.
    (address,), context = find_free_addresses(1), multiprocessing.get_context("spawn")
    channel_count, seconds = (1, 2) if options.device == "cpu" else (12, 10)
    channel_count = options.channels or channel_count
    with (
        start_process(serve_broker, address),
        start_process(serve_worker, address, options.device),
        context.Manager() as manager,
        ProcessPoolExecutor(channel_count, context) as executor,
    ):
        barrier = manager.Barrier(channel_count)
        futures = [executor.submit(run_channel, address, barrier, seconds) for _ in range(channel_count)]
        runs = [future.result() for future in futures]
    rate = sum(len(samples) / elapsed_seconds for samples, elapsed_seconds in runs)
    yield Measurement(f"one worker, {channel_count} channels", rate, "frames/s", 500, is_minimum=True)
    latency = np.median([sample for samples, _ in runs for sample in samples])
    yield Measurement("round trip under that load, median", 1000 * latency, "ms")


def make_image_job(size):
    rows, columns = np.indices((size, size)) // 16
    lost = (rows % 2 == 1) & (columns % 2 == 1)
    return ConcealmentJob([make_texture(size, size, 0) * ~lost], lost)


def measure_aep(options):
    job, durations = make_image_job(256), []
    for _ in range(1 if options.device == "cpu" else 3):
        concealer = LocalConcealer(Method.AEP, Mode.OFFLINE, device=options.device)
        concealer.prepare()
        start_time = time.perf_counter()
        concealer(job)
        durations.append(time.perf_counter() - start_time)
    yield Measurement("offline AE-P, 256x256, first run", durations[0], "s")
    yield Measurement("offline AE-P, 256x256, last run", durations[-1], "s", 2)


def measure_agreement(options):
    frames = make_frames()
    cases = [("temporal, 1080p", Method.AUTO, make_job(3, frames[:3]))]
    cases += [(f"spatial {method}, 128x128", method, make_image_job(128)) for method in Method]
    for name, method, job in cases:
        on_device, on_cpu = (
            LocalConcealer(method, Mode.LIVE, device=device)(job).planes[0][job.lost]
            for device in (options.device, "cpu")
        )
        psnr = min(cv2.PSNR(on_device, on_cpu), 100)
        yield Measurement(f"{name}: PSNR of lost pixels against the CPU", psnr, "dB", MIN_AGREEMENT_DB, True)
        yield Measurement(f"{name}: largest difference", cv2.absdiff(on_device, on_cpu).max(), "levels")


def forbid_cpu_fallback():
    """Make a device failure fatal, so that no CPU result is reported as the device's."""

    def check_record(record):
        if getattr(record, "event", None) == "device_failed":
            raise OSError(record.getMessage())
        return True

    logging.getLogger("streamconceal").addFilter(check_record)


MEASUREMENTS = {
    "frame": measure_frame,
    "aep": measure_aep,
    "agreement": measure_agreement,
    "worker": measure_worker,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cpu, cuda or cuda:N")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--channels", type=int, help="number of client processes; default: 12 on CUDA")
    options = parser.parse_args()
    os.environ[BACKEND_VARIABLE] = TemporalBackend.TORCH
    # The client processes import this module, and do not need torch.
    import torch

    has_targets = options.device != "cpu"
    if has_targets and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; use --device cpu to check the script")
    forbid_cpu_fallback()
    device_name = torch.cuda.get_device_name(options.device) if has_targets else "CPU"
    print(f"{device_name}, torch {torch.__version__}, {len(os.sched_getaffinity(0))} CPU cores\n")
    print("| measurement | result | target |\n|---|---|---|")
    is_success = True
    for name in options.only:
        for item in MEASUREMENTS[name](options):
            verdict = ""
            if has_targets and item.target is not None:
                bound = "at least" if item.is_minimum else "at most"
                verdict = f"{bound} {item.target}: {'met' if item.is_met else 'MISSED'}"
                is_success &= item.is_met
            print(f"| {item.name} | {item.value:.2f} {item.unit} | {verdict} |", flush=True)
    sys.exit(not is_success)


if __name__ == "__main__":
    main()
