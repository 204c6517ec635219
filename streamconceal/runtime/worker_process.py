"""The main loop of a worker process. This module has few imports, to keep process startup fast."""

import gc
import os
import struct
import sys
import threading
import time
import traceback
from pkgutil import resolve_name

from streamconceal.errors import DecoderError, StreamconcealError
from streamconceal.runtime.child_process import CHANNEL_ERRORS, PickleChannel
from streamconceal.runtime.progress import Stage
from streamconceal.runtime.tasks import StreamRange, Task
from streamconceal.runtime.watchdog import wait_for_hung_call

POSITION_RECORD = struct.Struct("?qqq?")
"""An is-decoding flag and the current StreamRange. The record is in a file, so it survives a crash."""
HANG_EXIT_STATUS = 124
_PROGRESS_INTERVAL_SECONDS = 0.1


def _wait_for_parent_exit() -> None:
    os.read(0, 1)
    os._exit(1)


def _wait_for_decoder_hang(timeout: float) -> None:
    wait_for_hung_call(timeout)
    os._exit(HANG_EXIT_STATUS)


def _set_thread_count(count: int) -> None:
    import cv2

    cv2.setNumThreads(count)
    # torch reads this variable when it is imported, which happens only on demand.
    os.environ["OMP_NUM_THREADS"] = str(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def serve_tasks(
    channel: PickleChannel, position_descriptor: int, entry_point: str, hang_timeout: float
) -> None:
    threading.Thread(target=_wait_for_decoder_hang, args=[hang_timeout], daemon=True).start()
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()
    # The imports create many objects and no garbage, so collections would only traverse them repeatedly.
    gc.disable()
    worker = resolve_name(entry_point)()
    gc.freeze()
    gc.enable()
    send_lock, last_progress_time = threading.Lock(), 0.0

    def send(message_type: str, value: object) -> None:
        with send_lock:
            try:
                channel.send((message_type, value))
            except ConnectionError:
                os._exit(1)

    def send_progress(stage: Stage, completed: int, total: int | None) -> None:
        nonlocal last_progress_time
        if time.monotonic() - last_progress_time > _PROGRESS_INTERVAL_SECONDS:
            last_progress_time = time.monotonic()
            send("progress", (stage, completed, total))

    def record_position(stream_range: StreamRange | None) -> None:
        os.pwrite(
            position_descriptor,
            POSITION_RECORD.pack(stream_range is not None, *(stream_range or StreamRange(0, 0, 0))),
            0,
        )

    while True:
        try:
            task: Task[object] = channel.receive()
        except CHANNEL_ERRORS:
            os._exit(1)
        if task.thread_count:
            _set_thread_count(task.thread_count)
        try:
            send(
                "result",
                worker.run_task(task, send_progress, lambda text: send("warning", text), record_position),
            )
        except (StreamconcealError, OSError) as error:
            send("error", error)
        except MemoryError:
            send("error", MemoryError())
        except Exception as error:
            traceback.print_exc()
            send("error", DecoderError(f"the task failed with an internal error: {error!r}"))
