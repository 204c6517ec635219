"""The coordinator forwards task arguments and results without importing a codec."""

import subprocess
import sys

from tests.files.test_batch import make_damaged_stream

SCRIPT = """
import sys
from streamconceal.cli.main import app

app(["repair", "in.ts", "out.ts", "--mode", "live", "--report", "report.html"], standalone_mode=False)
print(*sorted({"av", "cv2", "torch"} & sys.modules.keys()), end="")
"""


def test_coordinator_imports_no_codec_during_a_repair(tmp_path):
    (tmp_path / "in.ts").write_bytes(make_damaged_stream())
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "data:image" in (tmp_path / "report.html").read_text()
