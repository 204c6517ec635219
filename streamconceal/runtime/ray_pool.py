"""A pool that runs tasks on a Ray cluster. Ray schedules them, and retries them if their node fails."""

import logging
import signal
import socket
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError

from streamconceal.errors import DecoderError, InputError, StreamconcealError
from streamconceal.runtime.progress import ProgressCallback, ignore_progress
from streamconceal.runtime.supervisor import WorkerSupervisor
from streamconceal.runtime.tasks import ResultT, Task, WarningCallback, ignore_warning

# Retries apply only to node and Ray worker failures. WorkerSupervisor handles decoder crashes.
_MAX_RETRIES = 10
_CONNECT_TIMEOUT_SECONDS = 10


@cache
def _describe_versions() -> str:
    return f"streamconceal {version('streamconceal')} with PyAV {version('av')}"


_supervisors: dict[str, WorkerSupervisor] = {}


def _get_supervisor(entry_point: str, devices: str) -> WorkerSupervisor:
    """Return this Ray worker's supervisor, which is reused while the assigned GPU `devices` are unchanged."""
    if devices not in _supervisors:
        for supervisor in _supervisors.values():
            supervisor.close()
        _supervisors.clear()
        _supervisors[devices] = WorkerSupervisor(entry_point, {"CUDA_VISIBLE_DEVICES": devices})
    return _supervisors[devices]


def _run_on_node(
    entry_point: str, task: Task[ResultT], versions: str
) -> tuple[ResultT | None, BaseException | None]:
    """Return the result of `task` and its error. Ray would wrap a raised error in a traceback."""
    try:
        if versions != _describe_versions():
            raise StreamconcealError(
                f"a Ray node has {_describe_versions()}, and this machine has {versions}"
            )
        if task.work_directory and not task.work_directory.is_dir():
            raise StreamconcealError(
                f"a Ray node cannot access {task.work_directory}; all nodes need the same paths"
            )
        supervisor = _get_supervisor(entry_point, ",".join(map(str, ray.get_gpu_ids())))
        return supervisor.run_task(task, ignore_progress, ignore_warning), None
    except (StreamconcealError, OSError, MemoryError) as error:
        return None, error


def _connect_to_cluster(address: str) -> None:
    if address == "local":
        raise InputError("ray must be the address of a running cluster, got 'local'; omit it to run locally")
    host, _, port = address.rpartition("://")[2].rpartition(":")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if port.isdigit():
            # Fail fast: Ray itself would retry the connection for about 15 minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, RayError, RuntimeError, ValueError, OverflowError) as error:
        raise InputError(
            f"cannot connect to the Ray cluster at {address}: {error}".splitlines()[0]
        ) from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


class RayPool:
    """A pool of Ray workers. An existing Ray connection is reused, and stays open after close()."""

    def __init__(self, entry_point: str, address: str, size: int | None, gpus: float) -> None:
        self._entry_point = entry_point
        self._owns_connection, self._gpus = not ray.is_initialized(), gpus
        self._object_refs: dict[Future[Any], Any] = {}
        self._lock, self._is_closed = threading.Lock(), False
        if self._owns_connection:
            _connect_to_cluster(address)
        cluster_resources = ray.cluster_resources()
        self.size = size or int(cluster_resources.get("CPU", 0))
        # An explicit `size` skips this check, because the cluster may autoscale.
        if not size and not (self.size and (cluster_resources.get("GPU") or not gpus)):
            self.close()
            raise InputError(f"the Ray cluster has no {'GPU' if self.size else 'CPU'}")
        # Without max_calls=0, Ray starts a new worker for each task that uses a GPU.
        self._remote_function: Any = ray.remote(num_cpus=1, max_retries=_MAX_RETRIES, max_calls=0)(
            _run_on_node
        )

    def submit(
        self, task: Task[ResultT], progress: ProgressCallback, on_warning: WarningCallback
    ) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        with self._lock:
            if self._is_closed:
                raise DecoderError("the task was canceled")
            remote_function = self._remote_function.options(
                name=type(task).__name__, num_gpus=self._gpus * task.can_use_gpu
            )
            try:
                object_ref = remote_function.remote(self._entry_point, task, _describe_versions())
            except ConnectionError as error:
                raise _describe_failure(error) from error
            self._object_refs[future] = object_ref
        future.add_done_callback(self._release_object_ref)
        object_ref.future().add_done_callback(lambda ray_future: _copy_future_result(future, ray_future))
        return future

    def _release_object_ref(self, future: Future[Any]) -> None:
        object_ref = self._object_refs.pop(future)
        if future.cancelled():
            ray.cancel(object_ref)

    def close(self) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        for future, object_ref in list(self._object_refs.items()):
            with suppress(ConnectionError):
                ray.cancel(object_ref, force=True)
            with suppress(InvalidStateError):
                future.set_exception(DecoderError("the task was canceled"))
        if self._owns_connection:
            ray.shutdown()


def _describe_failure(failure: Exception) -> StreamconcealError:
    cause = getattr(failure, "cause", None) or failure
    return StreamconcealError(f"Ray could not run the task: {cause}".splitlines()[0])


def _copy_future_result(future: Future[Any], ray_future: Future[tuple[Any, BaseException | None]]) -> None:
    try:
        result, error = ray_future.result()
    except Exception as failure:
        # Ray Client raises ConnectionError, which is not a RayError. An exception here would be discarded.
        result, error = None, _describe_failure(failure)
    with suppress(InvalidStateError):
        future.set_exception(error) if error else future.set_result(result)
