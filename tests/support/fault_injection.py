"""Fault injection that crashes or stalls a worker process when its decoder receives a given picture."""

import os
import time
from pathlib import Path

import av
import psutil

from streamconceal.runtime import worker_process

_SITECUSTOMIZE_TEMPLATE = """
import os, sys, time
if {worker_module!r} in " ".join(sys.orig_argv):
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    from streamconceal.decode import sentinels
    from streamconceal.decode.decoder import Decoder
    decode = Decoder.decode

    def stall(*args):
        deadline = time.monotonic() + 180
        while os.path.exists({enabled!r}) and time.monotonic() < deadline:
            time.sleep(0.05)

    def decode_with_fault(self, nal_units, *args, **kwargs):
        if os.path.exists({enabled!r}) and any(
            signature in nal_unit for nal_unit in nal_units for signature in {signatures!r}
        ):
            if {once!r}:
                os.unlink({enabled!r})
            with open({log!r}, "a") as log:
                print(os.getpid(), file=log)
            os.kill(os.getpid(), {signal!r})
            if {inside_ffmpeg!r}:
                # FFmpeg calls this function when it allocates the picture.
                sentinels.write_sentinels = stall
            else:
                stall()
        return decode(self, nal_units, *args, **kwargs)

    Decoder.decode = decode_with_fault
"""


def get_picture_signature(path, index):
    """Return a byte string that is unique to the picture with the display index `index`."""
    with av.open(path) as container:
        packets = sorted((packet.pts, bytes(packet)) for packet in container.demux(video=0) if packet.size)
    data = packets[index][1]
    return data[-24:-4]


class FaultInjector:
    """Sends `signal` to a worker that decodes one of `signatures`. Signal 0 stalls it until disable()."""

    def __init__(self, directory, signatures, signal=0, *, once=False, inside_ffmpeg=False):
        directory.mkdir()
        self._log, self._enabled_flag = directory / "log", directory / "enabled"
        self._log.touch()
        self._enabled_flag.touch()
        paths = {"log": str(self._log), "enabled": str(self._enabled_flag)}
        (directory / "sitecustomize.py").write_text(
            _SITECUSTOMIZE_TEMPLATE.format(
                worker_module=worker_process.__name__,
                signatures=signatures,
                signal=int(signal),
                once=once,
                inside_ffmpeg=inside_ffmpeg,
                **paths,
            )
        )
        self.python_path = os.pathsep.join([str(directory), str(Path(__file__).parents[2])])
        self.environment = os.environ | {"PYTHONPATH": self.python_path}

    @property
    def crashed_pids(self):
        return [int(line) for line in self._log.read_text().split()]

    def disable(self):
        self._enabled_flag.unlink()


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition was still false after {timeout} s"
        time.sleep(0.05)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
