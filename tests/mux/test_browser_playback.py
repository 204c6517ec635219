"""Test that repaired MP4 files play to the end in Chromium, which stops at the first corrupt frame."""

import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.mp4_files import (
    FRAME_COUNT,
    FRAME_SIZE,
    damage_sample,
    encode_mp4,
    encode_without_first_idr,
    set_edits,
)
from tests.support.streams import drop_bursts, encode_stream

TIMEOUT_SECONDS = 120
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --mute-audio --autoplay-policy=no-user-gesture-required"
    " --no-proxy-server"
)
PAGE = """<script type="module">
async function play(name) {
  const video = document.body.appendChild(document.createElement("video"));
  video.src = URL.createObjectURL(await (await fetch(name)).blob());
  video.playbackRate = 4;
  return new Promise((resolve) => {
    video.onended = () => resolve([name, video.videoWidth ? video.currentTime : "no video"]);
    video.onerror = () => resolve([name, video.error.message]);
    video.play().catch(() => {});
  });
}
fetch("/", {method: "POST", body: JSON.stringify(await Promise.all(NAMES.map(play)))});
</script><body></body>"""


def play_files(directory, names):
    """Return the time at which each file ended, or the error message."""
    results = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            results.put(dict(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(204)
            self.end_headers()

    (directory / "index.html").write_text(PAGE.replace("NAMES", json.dumps(names)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={directory / 'profile'}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        command = ["chromium", *flags, f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, start_new_session=True) as browser:
            try:
                return results.get(timeout=TIMEOUT_SECONDS)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_repaired_files_play_to_the_end(repair, tmp_path):
    def encode_damaged(profile):
        return drop_bursts(encode_stream(profile, FRAME_COUNT, FRAME_SIZE, audio="aac"), 1, 1)

    inputs = {
        "idr.mp4": (encode_damaged("h264"), 2.88),
        "non-idr.mp4": (encode_damaged("h264-mbaff"), 2.88),
        "no-idr.mp4": (encode_without_first_idr("h264-open-cavlc"), 1.92),
        "zeroed.mp4": (damage_sample(encode_mp4("h264", "aac"), 1), 2.88),
        "trimmed.mp4": (damage_sample(set_edits(encode_mp4("h264", "aac"), [(10, 62)]), 25), 2.48),
    }
    for name, (data, _) in inputs.items():
        (tmp_path / name).write_bytes(repair(data, ".mp4")[1])
    expected = {name: pytest.approx(seconds, abs=0.15) for name, (_, seconds) in inputs.items()}
    assert play_files(tmp_path, list(inputs)) == expected
