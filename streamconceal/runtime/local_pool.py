"""Pools that run tasks on the local machine."""

from concurrent.futures import Future, ThreadPoolExecutor
from pkgutil import resolve_name
from queue import LifoQueue

from streamconceal.runtime.progress import ProgressCallback
from streamconceal.runtime.supervisor import WorkerSupervisor
from streamconceal.runtime.tasks import ResultT, Task, WarningCallback


class InProcessPool:
    """A pool that runs each task synchronously in the calling thread."""

    size = 1

    def __init__(self, entry_point: str) -> None:
        self._worker = resolve_name(entry_point)()

    def submit(
        self, task: Task[ResultT], progress: ProgressCallback, on_warning: WarningCallback
    ) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        future.set_result(self._worker.run_task(task, progress, on_warning))
        return future

    def close(self) -> None:
        self._worker.close()


class ProcessPool:
    def __init__(self, entry_point: str, size: int) -> None:
        self.size = size
        self._executor = ThreadPoolExecutor(size, "supervise")
        self._workers = [WorkerSupervisor(entry_point) for _ in range(size)]
        # LIFO order reuses a running worker process in preference to starting another.
        self._idle_workers: LifoQueue[WorkerSupervisor] = LifoQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)

    def submit(
        self, task: Task[ResultT], progress: ProgressCallback, on_warning: WarningCallback
    ) -> Future[ResultT]:
        return self._executor.submit(self._run_task, task, progress, on_warning)

    def _run_task(
        self, task: Task[ResultT], progress: ProgressCallback, on_warning: WarningCallback
    ) -> ResultT:
        worker = self._idle_workers.get()
        try:
            return worker.run_task(task, progress, on_warning)
        finally:
            self._idle_workers.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._executor.shutdown()
        for worker in self._workers:
            worker.close()
