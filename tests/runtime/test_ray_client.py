"""The loss of a Ray Client connection, which raises ConnectionError instead of a Ray exception."""

from concurrent.futures import Future
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from streamconceal import StreamconcealError
from streamconceal.files.task_messages import WORKER_ENTRY_POINT, ProbePrefixTask
from streamconceal.runtime.progress import ignore_progress
from streamconceal.runtime.tasks import ignore_warning

ray_pool = pytest.importorskip("streamconceal.runtime.ray_pool")


def test_lost_head_node_fails_running_and_new_tasks(monkeypatch):
    ray, ray_future = MagicMock(), Future()
    submit_to_ray = ray.remote()().options().remote
    submit_to_ray().future.return_value = ray_future
    monkeypatch.setattr(ray_pool, "ray", ray)
    pool = ray_pool.RayPool(WORKER_ENTRY_POINT, "ray://127.0.0.1:10001", 1, 0)
    arguments = ProbePrefixTask(Path("in.ts")), ignore_progress, ignore_warning
    future = pool.submit(*arguments)
    submit_to_ray.side_effect = error = ConnectionError("connection lost")
    ray_future.set_exception(error)
    with pytest.raises(StreamconcealError, match="Ray could not run the task: connection lost"):
        future.result(timeout=0)
    with pytest.raises(StreamconcealError, match="Ray could not run the task: connection lost"):
        pool.submit(*arguments)
