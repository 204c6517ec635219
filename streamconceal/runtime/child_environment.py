"""Environment variables for the child processes that decode and conceal."""

import os

_THREAD_VARIABLES = {"OPENBLAS_NUM_THREADS": "1"}
# By default, glibc returns every picture-sized allocation to the kernel, which causes repeated page faults.
_MALLOC_VARIABLES = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


def build_child_environment() -> dict[str, str]:
    return {**os.environ, **_THREAD_VARIABLES, **_MALLOC_VARIABLES}
