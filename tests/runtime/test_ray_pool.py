"""Tasks on a Ray cluster of two nodes, both on the loopback interface."""

import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.cli.test_commands import COMMAND, assert_rejected, run_cli
from tests.files.test_batch import make_damaged_stream, read_outputs, run_batch, write_files
from tests.support.fault_injection import FaultInjector, get_picture_signature, has_exited, wait_until

pytest.importorskip("ray")


CLUSTER_SCRIPT = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage statistics off, the API server contacts telemetry and metadata endpoints.
assert Node.start_api_server
Node.start_api_server = lambda *_, **__: None
node_options = {"num_cpus": 1, "object_store_memory": 80_000_000, "node_ip_address": "127.0.0.1"}
cluster = Cluster()
# Ray only counts GPUs, so these need not exist.
cluster.add_node(**node_options, num_gpus=1, include_dashboard=False, no_monitor=True)
worker_node = cluster.add_node(**node_options, num_gpus=1)
print(cluster.address, worker_node.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""


def kill_process_tree(pid):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def build_offline_environment(environment, ray_directory):
    return {name: value for name, value in environment.items() if not name.startswith("RAY_")} | {
        "HOME": str(ray_directory),
        "RAY_TMPDIR": str(ray_directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # This setting restricts Ray to the loopback interface on every platform.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_health_check_period_ms": "500",
        "PYTHONUNBUFFERED": "1",
    }


def test_output_is_identical_after_a_node_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(
        {"in/a.ts": make_damaged_stream("h264-p"), "in/b.ts": make_damaged_stream("hevc"), "in/c.ts": b""}
    )
    assert run_batch("in", "local", quick=True) == {"a.ts": "repaired", "b.ts": "repaired", "c.ts": "failed"}
    # Each span task stalls on its node, until both nodes are running one. A full scan would stall first.
    injector = FaultInjector(
        tmp_path / "fault", [get_picture_signature("in/a.ts", index) for index in (12, 60)]
    )
    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **options))
            stack.callback(kill_process_tree, process.pid)
            return process

        # Unix socket paths have a length limit.
        ray_directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        )
        environment = build_offline_environment(injector.environment, ray_directory) | {
            "CUDA_VISIBLE_DEVICES": "3,4"
        }
        cluster = start(sys.executable, "-c", CLUSTER_SCRIPT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        address, node_pid = cluster.stdout.readline().split()
        options = ["--quick", "--mode", "live", "--ray", address, "--gpus", "0.5"]
        repair = start(*COMMAND, "repair", "in", "ray", *options, stderr=subprocess.PIPE)
        wait_until(lambda: len(injector.crashed_pids) == 2 or repair.poll() is not None)
        assert len(injector.crashed_pids) == 2, repair.stderr.read()
        assert {psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in injector.crashed_pids} == {
            "3"
        }
        kill_process_tree(int(node_pid))
        wait_until(lambda: sum(map(has_exited, injector.crashed_pids)) == 1)
        injector.disable()
        stderr_text = repair.communicate(timeout=180)[1]
    assert "3 files: 2 repaired, 1 failed." in stderr_text, stderr_text
    assert "in/c.ts: the input is empty" in stderr_text
    assert read_outputs("ray") == read_outputs("local")


def test_closed_port_is_rejected_immediately(tmp_path):
    (tmp_path / "in.ts").write_bytes(make_damaged_stream())
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        result = run_cli("repair", tmp_path / "in.ts", tmp_path / "out.ts", "--ray", address)
    assert_rejected(result, "Connection refused", tmp_path, "in.ts")
