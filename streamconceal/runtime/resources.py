"""The compute resources of a job, and creation of the matching pool."""

import math
import os
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from streamconceal.errors import InputError
from streamconceal.runtime.local_pool import InProcessPool, ProcessPool
from streamconceal.runtime.tasks import Pool

_BYTES_PER_WORKER = 10**9
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _read_cgroup_limits(file_name: str) -> list[list[int]]:
    """Return the limits in `file_name` for this process's cgroup (v2) and each of its ancestors."""
    limits = []
    with suppress(OSError):
        cgroup_path = Path(Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip())
        for level in (cgroup_path, *cgroup_path.parents):
            with suppress(OSError, ValueError):
                limits.append([int(word) for word in (_CGROUP_ROOT / level / file_name).read_text().split()])
    return limits


def count_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([core_count, *(math.ceil(quota / period) for quota, period in _read_cgroup_limits("cpu.max"))])


def get_default_worker_count() -> int:
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory_bytes = min([physical_bytes, *(limit for (limit,) in _read_cgroup_limits("memory.max"))])
    return max(1, min(count_cores(), memory_bytes // _BYTES_PER_WORKER))


@dataclass(frozen=True)
class Resources:
    workers: int | None = None
    """The worker count. 0 runs tasks in this process, and None sizes the pool to the machine or cluster."""
    ray: str | None = None
    gpus: float = 0.0
    """The fraction of a GPU to reserve for each task that conceals."""

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 0:
            raise InputError(f"workers must be at least 0, got {self.workers}")
        if not 0 <= self.gpus <= 1:
            raise InputError(f"gpus (GPU fraction per task) must be from 0 to 1, got {self.gpus}")
        if self.gpus and self.ray is None:
            raise InputError(f"gpus requires ray, got gpus={self.gpus} and no Ray address")

    def create_pool(self, entry_point: str) -> closing[Pool]:
        """Open a pool whose workers run tasks with the class that `entry_point` names as "module:Class"."""
        if self.ray is None:
            return closing(
                InProcessPool(entry_point)
                if self.workers == 0
                else ProcessPool(entry_point, self.workers or get_default_worker_count())
            )
        if not find_spec("ray"):
            raise InputError("Ray is not installed; install streamconceal[ray]")
        from streamconceal.runtime.ray_pool import RayPool

        return closing(RayPool(entry_point, self.ray, self.workers, self.gpus))
