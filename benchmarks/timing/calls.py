"""Times one Python call in a separate process.

The argument is a JSON array: the suffix of a `prepare_` function, the arguments of the warm-up call, the
arguments of the timed call, and the repeat count. The output lists the wall-clock and CPU seconds of each
call.
"""

import json
import re
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial

import cv2
import numpy as np
from degradations import add_noise

import streamconceal

TimedCall = Callable[[], object]
_get_client = cache(lambda address: streamconceal.Client(address))


def prepare_repair(source: str, target: str, **options: object) -> TimedCall:
    def call() -> None:
        report = streamconceal.repair(source, target, overwrite=True, **options)
        all_remote = any(re.match("Workers .*; 0 were", note) for note in report.notes)
        if "broker" in options and report.is_damaged and not all_remote:
            sys.exit(f"some pictures were not concealed by the worker: {report.notes}")

    return call


def prepare_inspect(source: str, quick: bool) -> TimedCall:
    return partial(streamconceal.inspect, source, quick=quick)


def prepare_frames(source: str) -> TimedCall:
    return lambda: deque(streamconceal.frames(source), 0)


def prepare_pyav_frames(source: str) -> TimedCall:
    import av

    def call() -> None:
        with av.open(source) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for packet in container.demux(video=0):
                try:
                    packet.decode()
                except av.InvalidDataError:
                    continue

    return call


def _conceal_with_opencv(image: np.ndarray, lost: np.ndarray, denoise: bool, **_: object) -> np.ndarray:
    return cv2.medianBlur(image, 3) if denoise else cv2.inpaint(image, lost, 3, cv2.INPAINT_TELEA)


def prepare_image(
    source: str,
    target: str,
    mask: str | None,
    broker: str | None = None,
    peer: bool = False,
    **options: object,
) -> TimedCall:
    """Return a call that reads, conceals and writes an image file, as the `image` command does."""
    conceal = (
        _conceal_with_opencv if peer else _get_client(broker).conceal if broker else streamconceal.conceal
    )

    def call() -> None:
        pixels = cv2.imread(source, cv2.IMREAD_UNCHANGED)
        lost = cv2.imread(mask, cv2.IMREAD_UNCHANGED) if mask else np.zeros_like(pixels)
        cv2.imwrite(target, conceal(pixels, lost, **options))

    return call


def prepare_picture(
    source: str, damage: str, method: str, mode: str, device: str = "cpu", peer: bool = False
) -> TimedCall:
    """Return a call that conceals one picture: 4:2:0, or luma only if `damage` is the path of a mask."""
    from streamconceal.concealment.job import ConcealmentJob, Reference
    from streamconceal.concealment.local import LocalConcealer
    from streamconceal.concealment.spatial.concealer import SpatialConcealer
    from streamconceal.options import Method, Mode

    stacked = cv2.imread(source, cv2.IMREAD_UNCHANGED)
    luma, chroma = np.split(stacked, [len(stacked) * 2 // 3])
    planes = [luma, *chroma.reshape(2, len(luma) // 2, -1)]
    lost, denoise = np.zeros(luma.shape, bool), damage in ("clean", "impulses")
    if damage.endswith(".png"):
        planes, lost = [luma], cv2.imread(damage, cv2.IMREAD_UNCHANGED) > 0
    elif not denoise:
        lost[len(luma) // 32 * 16 :] = True
    elif damage == "impulses":
        planes = [add_noise(plane, 0, 0.1, False) for plane in planes]
    reference_times = (-3, -2, -1) if damage == "half-with-references" else ()
    job = ConcealmentJob(
        planes,
        lost,
        [
            Reference([np.roll(p, 2 * time_offset, 1) for p in planes], time_offset)
            for time_offset in reference_times
        ],
    )
    if peer:
        return lambda: [
            _conceal_with_opencv(p, job.get_plane_mask(n).view(np.uint8), denoise)
            for n, p in enumerate(planes)
        ]
    concealer_class = LocalConcealer if reference_times else SpatialConcealer
    return partial(concealer_class(Method(method), Mode(mode), denoise=denoise, device=device), job)


def main() -> None:
    name, warm_up, timed, repeat_count = json.loads(sys.argv[1])
    prepare_call = globals()[f"prepare_{name}"]
    prepare_call(**warm_up)()
    call, measurements = prepare_call(**timed), []
    for _ in range(repeat_count):
        start = time.perf_counter(), time.process_time()
        call()
        measurements.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
