"""Builds a long 1080p25 multiplex, sends it over UDP in real time, and captures an output."""

import random
import socket
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import count, cycle, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np

from streamconceal.sidecar.pass_through.pcr_clock import PcrClock
from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.packets import PACKETS_PER_DATAGRAM

FRAME_RATE, LOOP_FRAMES, DATAGRAM_SIZE = 25, 250, PACKETS_PER_DATAGRAM * TS_PACKET_SIZE
MEAN_BURST_LENGTH = 3
_SAMPLE_RATE, _AUDIO_FRAME_SAMPLES = 48_000, 1152
_SEND_INTERVAL_SECONDS = 0.002


def encode_loop(clip: Path, target: Path | BinaryIO, bitrate: int, b_frames: int = 2) -> None:
    """Encode 10 s of H.264 with two-second GOPs, repeating `clip` if it is shorter."""

    def iter_frames() -> Iterator[av.VideoFrame]:
        while True:
            with av.open(clip) as source:
                yield from source.decode(video=0)

    options = {"b": bitrate, "maxrate": bitrate, "bufsize": bitrate // 2, "g": 2 * FRAME_RATE, "bf": b_frames}
    with av.open(target, "w", "mpegts") as container:
        video = container.add_stream(
            "libx264",
            FRAME_RATE,
            {name: str(value) for name, value in options.items()} | {"preset": "veryfast"},
        )
        video.cctx.width, video.cctx.height, video.cctx.pix_fmt = 1920, 1080, "yuv420p"
        for index, frame in enumerate(islice(iter_frames(), LOOP_FRAMES)):
            frame = frame.reformat(1920, 1080, "yuv420p")
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, FRAME_RATE), 0
            container.mux(video.encode(frame))
        container.mux(video.encode(None))


def write_multiplex(loop: Path, target: Path, seconds: int, mux_rate: int | None) -> None:
    """Repeat the video of `loop` with a chord in MP2, in FFmpeg's muxer. `mux_rate` pads it with nulls."""
    options = {"pcr_period": "20", "max_delay": "700000"} | ({"muxrate": str(mux_rate)} if mux_rate else {})
    with av.open(loop) as source, av.open(target, "w", "mpegts", options) as container:
        video = container.add_stream_from_template(source.streams.video[0])
        audio = container.add_stream("mp2", _SAMPLE_RATE)
        audio.bit_rate, sample_index = 192_000, 0
        pictures = [packet for packet in source.demux(video=0) if packet.size]
        for index, picture in zip(range(seconds * FRAME_RATE), cycle(pictures)):
            shift = (index - index % LOOP_FRAMES) * 90_000 // FRAME_RATE - pictures[0].dts
            packet = av.Packet(bytes(picture))
            packet.stream, packet.time_base, packet.is_keyframe = (
                video,
                picture.time_base,
                picture.is_keyframe,
            )
            packet.pts, packet.dts = picture.pts + shift, picture.dts + shift
            container.mux(packet)
            while sample_index < index * _SAMPLE_RATE // FRAME_RATE:
                phases = 2 * np.pi * (sample_index + np.arange(_AUDIO_FRAME_SAMPLES)) / _SAMPLE_RATE
                wave = (4000 * np.sin(np.outer([220, 277, 331], phases)).sum(axis=0)).astype(np.int16)
                frame = av.AudioFrame.from_ndarray(np.repeat(wave, 2)[None], "s16", "stereo")
                frame.sample_rate, frame.pts, frame.time_base = (
                    _SAMPLE_RATE,
                    sample_index,
                    Fraction(1, _SAMPLE_RATE),
                )
                container.mux(audio.encode(frame))
                sample_index += _AUDIO_FRAME_SAMPLES


def map_packets(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, TS_PACKET_SIZE)


def compute_packet_times(packets: np.ndarray) -> np.ndarray:
    clock, size = PcrClock(), 1 << 13
    starts = range(0, len(packets), size)
    return np.concatenate(
        [clock.feed(packets[start : start + size], is_last=start == starts[-1]).times for start in starts]
    )


def select_bursts(times: Sequence[float], interval: float, seed: int) -> list[range]:
    """Return the datagram indices of one burst at a random time in each `interval`, except at both ends."""
    rng, bursts = random.Random(seed), []
    for start in np.arange(0, times[-1], interval):
        burst_time = start + rng.uniform(0, interval)
        length = next(size for size in count(1) if rng.random() < 1 / MEAN_BURST_LENGTH)
        if burst_time < times[-1]:
            index = bisect_right(times, min(max(burst_time, 1), times[-1] - 1))
            bursts.append(range(index, index + length))
    return bursts


class Destination(NamedTuple):
    port: int
    start_time: float
    """A `time.monotonic()` value."""
    lost_indices: frozenset[int]


def send_streams(packets: np.ndarray, times: Sequence[float], destinations: Sequence[Destination]) -> None:
    """Send each datagram of `packets` to each destination, at its entry in `times`."""
    data, indices = packets.reshape(-1).data, [0] * len(destinations)
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        while min(indices) < len(times):
            time.sleep(_SEND_INTERVAL_SECONDS)
            for position, (port, start_time, lost_indices) in enumerate(destinations):
                stop = bisect_right(times, time.monotonic() - start_time, indices[position])
                for index in range(indices[position], stop):
                    if index not in lost_indices:
                        sock.sendto(
                            data[index * DATAGRAM_SIZE : (index + 1) * DATAGRAM_SIZE], ("127.0.0.1", port)
                        )
                indices[position] = stop


@contextmanager
def capture_output(path: Path) -> Iterator[tuple[int, list[tuple[int, float]]]]:
    """Write datagrams to `path`. Yield the port, and a list of each one's end offset and arrival time."""
    arrivals: list[tuple[int, float]] = []
    with socket.socket(type=socket.SOCK_DGRAM) as sock, path.open("wb") as file:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        sock.bind(("127.0.0.1", 0))

        def receive_datagrams() -> None:
            offset = 0
            while datagram := sock.recv(DATAGRAM_SIZE):
                offset += file.write(datagram)
                arrivals.append((offset, time.monotonic()))

        thread = threading.Thread(target=receive_datagrams, daemon=True)
        thread.start()
        yield sock.getsockname()[1], arrivals
        sock.sendto(b"", sock.getsockname())
        thread.join()
