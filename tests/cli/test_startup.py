"""Lazy imports. Importing torch takes longer than most repairs."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.streams import encode_stream


def collect_imported_modules(*arguments):
    """Run the CLI with `arguments`, and return the top-level modules that any of its processes imported."""
    command = [sys.executable, "-m", "streamconceal", *map(str, arguments)]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=True)
    return set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))


def test_help_imports_no_heavy_library():
    modules = collect_imported_modules("--help")
    assert "typer" in modules and not {"av", "cv2", "numpy", "ray", "torch", "zmq"} & modules


@pytest.mark.parametrize(
    ("profile", "target", "mode"),
    [("h264", "out.ts", "standard"), ("hevc", "out.mp4", "offline"), ("mpeg2", "out.y4m", "standard")],
)
def test_repairing_a_clean_file_never_imports_torch(tmp_path, profile, target, mode):
    (tmp_path / "in.ts").write_bytes(encode_stream(profile, 12, (176, 144), audio="aac"))
    modules = collect_imported_modules("repair", tmp_path / "in.ts", tmp_path / target, "--mode", mode)
    assert "av" in modules and "torch" not in modules
