"""Behavior of the commands that depends on the operating system or the hardware."""

import subprocess
import sys

import pytest

from tests.cli.test_commands import run_cli


def test_windows_gets_a_one_line_error():
    script = (
        "import platform, signal, sys; platform.system = lambda: 'Windows'; del signal.SIGHUP;"
        " sys.modules['fcntl'] = sys.modules['resource'] = None;"
        " from streamconceal.cli.main import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "streamconceal: Windows is not supported: use WSL or Docker\n"


@pytest.mark.parametrize("arguments", [("repair", "in.ts", "out.ts"), ("sidecar", "-", "out.ts")])
def test_device_option_is_validated(arguments):
    result = run_cli(*arguments, "--device", "gpu")
    assert result.returncode == 1
    assert b"unknown device 'gpu'" in result.stderr
