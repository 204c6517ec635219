"""The repair processes that the channels of one service share."""

import math
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from pathlib import Path
from queue import PriorityQueue

from streamconceal.errors import DecoderError
from streamconceal.files.task_messages import WORKER_ENTRY_POINT
from streamconceal.files.window.messages import RepairWindowTask, WarmUpTask, WindowResult
from streamconceal.runtime.local_pool import InProcessPool
from streamconceal.runtime.logs import log_event, log_warning
from streamconceal.runtime.progress import ignore_progress
from streamconceal.runtime.resources import get_default_worker_count
from streamconceal.runtime.supervisor import WorkerSupervisor
from streamconceal.runtime.tasks import ignore_warning


class RepairPool:
    """Runs the task with the earliest deadline first. A process that dies is restarted, with its task."""

    def __init__(self, worker_count: int | None = None) -> None:
        """None sizes the pool to the machine. With 0, `submit` runs the task in the calling thread."""
        worker_count = get_default_worker_count() if worker_count is None else worker_count
        self._local_pool = None if worker_count else InProcessPool(WORKER_ENTRY_POINT)
        self._local_lock = threading.Lock()
        self.is_ready = not worker_count
        self._queue = PriorityQueue[tuple[float, int, tuple[RepairWindowTask, Future[WindowResult]] | None]]()
        self._sequence_numbers = count()
        self._workers: list[WorkerSupervisor] = []
        self._threads: list[threading.Thread] = []
        self._is_closed, self._busy_workers = False, set[WorkerSupervisor]()
        self.add_workers(worker_count)

    def add_workers(self, total_count: int) -> None:
        """Start processes until the pool has at least `total_count`."""
        while len(self._workers) < total_count:
            self._workers.append(worker := WorkerSupervisor(WORKER_ENTRY_POINT))
            self._threads.append(
                threading.Thread(target=self._run_worker, args=(worker,), name="supervise", daemon=True)
            )
            self._threads[-1].start()

    def submit(self, task: RepairWindowTask, deadline: float) -> Future[WindowResult]:
        """`deadline` is a `time.time()` value that orders the queue. A canceled task does not start."""
        future: Future[WindowResult] = Future()
        if not self._local_pool:
            self._queue.put((deadline, next(self._sequence_numbers), (task, future)))
            return future
        try:
            with self._local_lock:
                return self._local_pool.submit(task, ignore_progress, ignore_warning)
        except Exception as error:
            future.set_exception(error)
            return future

    def _run_worker(self, worker: WorkerSupervisor) -> None:
        try:
            pid = worker.run_task(WarmUpTask(thread_count=1), ignore_progress, ignore_warning)
            log_event("decoder_ready", pid=pid)
        except DecoderError as error:
            if not self._is_closed:
                log_warning("repair_failed", cause=error)
        self.is_ready = True
        while entry := self._queue.get()[2]:
            if entry[1].set_running_or_notify_cancel():
                self._run_task(worker, *entry)
            del entry

    def _run_task(
        self, worker: WorkerSupervisor, task: RepairWindowTask, future: Future[WindowResult]
    ) -> None:
        self._busy_workers.add(worker)
        # The last free worker of a shared pool must be available again soon.
        is_shared = len(self._workers) > 1
        is_busy = not self._queue.empty() or (is_shared and len(self._busy_workers) == len(self._workers))
        try:
            # The parent deletes the directory, because the process may be killed.
            with tempfile.TemporaryDirectory(
                prefix="streamconceal-", ignore_cleanup_errors=True
            ) as directory:
                task = replace(
                    task, is_pool_shared=is_shared, is_pool_busy=is_busy, work_directory=Path(directory)
                )
                future.set_result(worker.run_task(task, ignore_progress, ignore_warning))
        except Exception as error:
            future.set_exception(error)
        self._busy_workers.remove(worker)

    def close(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            self._queue.put((math.inf, next(self._sequence_numbers), None))
            worker.stop()
        for thread, worker in zip(self._threads, self._workers, strict=True):
            thread.join()
            worker.close()
        if self._local_pool:
            self._local_pool.close()
