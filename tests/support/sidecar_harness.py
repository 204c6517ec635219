"""Runs sidecar processes on loopback, with senders and receivers for them."""

import io
import math
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import av
import numpy as np
import pytest

from streamconceal.transport.ts.packetizer import read_pcrs
from streamconceal.transport.ts.packets import read_pids
from tests.support import remote_harness
from tests.support.remote_harness import TIMEOUT_SECONDS, LoggedProcess, ProcessHarness, wait_until
from tests.support.streams import TS_PACKET_SIZE, split_ts_packets

DATAGRAM_SIZE = 7 * TS_PACKET_SIZE
LONG_TIMEOUT_OPTIONS = ("--silence", 600)
"""Prevents scheduling delays on a loaded machine from causing an input timeout."""
FAST_START_OPTIONS = ("--policy", "freeze")
"""Shortens startup, because this policy loads no neural networks."""


class SidecarProcess(LoggedProcess):
    def __init__(self, log_path, arguments, **pipes):
        self.log_path = log_path
        command = [sys.executable, remote_harness.__file__, "sidecar", *map(str, arguments), "--metrics", "0"]
        with log_path.open("w") as file:
            self.popen = subprocess.Popen(command, stderr=file, **pipes)

    @property
    def port(self):
        self.wait_for_event("decoder_ready")
        return int(self.wait_for_event("listening")["address"].rpartition(":")[2])

    def get_counter(self, name, **labels):
        return self.get_metric(f"sidecar_{name}_total", **labels)

    def send_datagrams(self, datagrams, seconds=0.0, host="127.0.0.1", sock=None):
        """Send `datagrams` evenly over `seconds`, with flow control to avoid a socket buffer overflow."""
        address, sent_bytes, start = (host, self.port), self.get_counter("input_bytes"), time.monotonic()
        with sock or socket.socket(type=socket.SOCK_DGRAM) as sock:
            for index, datagram in enumerate(datagrams, 1):
                time.sleep(max(start + seconds * index / len(datagrams) - time.monotonic(), 0))
                sent_bytes += sock.sendto(datagram, address)
                if index % 64 == 0 or index == len(datagrams):
                    wait_until(lambda sent_bytes=sent_bytes: self.get_counter("input_bytes") >= sent_bytes)

    def stop_gracefully(self, signal_number=signal.SIGTERM):
        assert self.stop(signal_number) == 0, self.log_path.read_text()


class ExternalProcess(LoggedProcess):
    """A third-party program, run in its log directory under `timeout` in case the tests are killed."""

    def __init__(self, log_path, command, **options):
        self.log_path = log_path
        with log_path.open("w") as file:
            options = {
                "stdin": subprocess.DEVNULL,
                "stdout": file,
                "stderr": file,
                "cwd": log_path.parent,
            } | options
            self.popen = subprocess.Popen(
                ["timeout", "-k5", str(2 * TIMEOUT_SECONDS), *map(str, command)], **options
            )

    def stop(self, signal_number=signal.SIGTERM):
        """Default to SIGTERM, because `timeout` cannot forward SIGKILL."""
        return super().stop(signal_number)


class SidecarHarness(ProcessHarness):
    def start_sidecar(self, *arguments, **pipes):
        self._processes.append(
            SidecarProcess(self.directory / f"{len(self._processes)}.log", arguments, **pipes)
        )
        return self._processes[-1]

    def start_program(self, *command, **options):
        self._processes.append(
            ExternalProcess(self.directory / f"{len(self._processes)}.log", command, **options)
        )
        return self._processes[-1]

    def run_on_stdin(self, data, *options):
        """Run a sidecar with `data` on stdin, and return its stdout."""
        sidecar = self.start_sidecar(
            "-", "-", *LONG_TIMEOUT_OPTIONS, *options, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        output, _ = sidecar.popen.communicate(data, TIMEOUT_SECONDS)
        assert sidecar.popen.returncode == 0, sidecar.log_path.read_text()
        return output


class DatagramCapture:
    """Records datagrams and their arrival times."""

    def __init__(self, group=None):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        self._socket.bind((group or "127.0.0.1", 0))
        if group:
            request = socket.inet_aton(group) + socket.inet_aton("127.0.0.1")
            self._socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
        self._socket.settimeout(0.1)
        self.url = "udp://{}:{}".format(*self._socket.getsockname())
        self.datagrams, self.arrival_times, self._deadline = [], [], math.inf
        self._thread = threading.Thread(target=self._collect, daemon=True)
        self._thread.start()

    def _collect(self):
        while time.monotonic() < self._deadline:
            try:
                self.datagrams.append(self._socket.recv(1 << 16))
                self.arrival_times.append(time.monotonic())
            except TimeoutError:
                if self._deadline < math.inf:
                    return

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # A sidecar that failed to stop still sends, so limit the remaining capture time.
        self._deadline = time.monotonic() + 2
        self._thread.join(TIMEOUT_SECONDS)
        self._socket.close()

    @property
    def data(self):
        return b"".join(self.datagrams)


def skip_unless_installed(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} is not on the PATH")


def find_free_port(socket_type=socket.SOCK_DGRAM, count=4):
    """Return an even port number that starts a range of `count` free ports."""
    for _ in range(100):
        with socket.socket(type=socket_type) as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1] & ~3
        with suppress(OSError), ExitStack() as stack:
            for offset in range(count):
                stack.enter_context(socket.socket(type=socket_type)).bind(("127.0.0.1", port + offset))
            return port
    raise AssertionError(f"found no range of {count} free ports in 100 attempts")


def split_datagrams(data):
    return [data[offset : offset + DATAGRAM_SIZE] for offset in range(0, len(data), DATAGRAM_SIZE)]


def build_rtp_packet(sequence, timestamp, payload, *, marker=False, ssrc=7, payload_type=96):
    fields = 0x80, marker << 7 | payload_type, sequence % 2**16, timestamp % 2**32, ssrc
    return struct.pack("!BBHII", *fields) + payload


def _fragment_nal(nal, codec, size):
    if len(nal) <= size:
        return [nal]
    if codec == "h264":
        header, nal_unit_type, body = bytes([nal[0] & 0xE0 | 28]), nal[0] & 0x1F, nal[1:]
    else:
        header, nal_unit_type, body = bytes([nal[0] & 0x81 | 49 << 1, nal[1]]), nal[0] >> 1 & 0x3F, nal[2:]
    return [
        header
        + bytes([(offset == 0) << 7 | (offset + size >= len(body)) << 6 | nal_unit_type])
        + body[offset : offset + size]
        for offset in range(0, len(body), size)
    ]


def convert_to_rtp(data, *, sequence=65500, timestamp=2**32 - 50_000, size=400, ssrc=7):
    """Return the video of the TS `data` as one list of RTP packets per picture.

    With the defaults, the sequence number and the timestamp both wrap near the start.
    """
    pictures = []
    with av.open(io.BytesIO(data)) as container:
        codec = container.streams.video[0].codec_context.name
        for packet in filter(lambda item: item.size, container.demux(video=0)):
            # The first NAL unit is the access unit delimiter, which RTP senders omit.
            nals = re.split(b"\0{2,}\1", bytes(packet))[2:]
            payloads = [item for nal in nals for item in _fragment_nal(nal, codec, size)]
            rtp_timestamp = timestamp + packet.pts - container.streams.video[0].start_time
            last_index = len(payloads) - 1
            pictures.append(
                [
                    build_rtp_packet(
                        sequence + index, rtp_timestamp, item, marker=index == last_index, ssrc=ssrc
                    )
                    for index, item in enumerate(payloads)
                ]
            )
            sequence += len(payloads)
    return pictures


def read_timestamps(data, **stream):
    with av.open(io.BytesIO(data), options={"fix_teletext_pts": "0"}) as container:
        return [packet.pts for packet in container.demux(**stream) if packet.size]


def find_tone_onsets(data):
    """Return the start time of each tone, in seconds after the first video frame."""
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0, video=0))
    origin = next(frame.time for frame in frames if isinstance(frame, av.VideoFrame))
    loud_times = []
    for frame in (frame for frame in frames if isinstance(frame, av.AudioFrame)):
        samples = frame.to_ndarray()[0][:: 1 if frame.format.is_planar else frame.layout.nb_channels]
        level = np.abs(samples / (32768 if samples.dtype == np.int16 else 1))
        loud_times += list(frame.time - origin + np.flatnonzero(level > 0.2) / frame.sample_rate)
    return [
        current
        for previous, current in zip([-9, *loud_times], loud_times, strict=False)
        if current - previous > 0.3
    ]


def assert_valid_multiplex(data):
    """Check the continuity counters, the PCR and PAT intervals, and that pictures arrive before their DTS."""
    packets = split_ts_packets(data)
    pids = read_pids(packets)
    assert (packets[:, 0] == 0x47).all()
    for pid in set(pids.tolist()) - {0x1FFF}:
        control_bytes = packets[pids == pid, 3].astype(int)
        assert (np.diff(control_bytes) % 16 == (control_bytes[1:] >> 4 & 1)).all(), (
            f"continuity_counter error on PID {pid}"
        )
    pcr_indices, pcrs = read_pcrs(packets)
    assert np.diff(pcrs).min() > 0 and np.diff(pcrs).max() <= 0.04 * 27e6
    clock = np.interp(np.arange(len(packets)), pcr_indices, pcrs / 27e6)
    assert np.diff(clock[pids == 0]).max() < 0.5
    with av.open(io.BytesIO(data)) as container:
        times = np.array([(packet.pos, packet.dts) for packet in container.demux(video=0) if packet.size])
    assert (np.diff(times[:, 1]) > 0).all()
    buffer_delays = times[:, 1] / 90_000 - clock[times[:, 0] // TS_PACKET_SIZE]
    assert buffer_delays.min() > 0 and buffer_delays.max() <= 1
