"""Sends 1080p25 H.264 to a sidecar in real time, with one loss burst per second, and measures latency.

    python benchmarks/sidecar_live.py --clip VIDEO [--seconds 600] [-- SIDECAR OPTIONS]

A picture has arrived when the first datagram of a later one is sent. It is known complete when it has
arrived, and so have the B pictures that precede it in display order. It is output when its last datagram
has been received. The exit status is 1 if a target is missed.
"""

import argparse
import io
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from timing.bench import start_service
from timing.live_streams import FRAME_RATE, LOOP_FRAMES, MEAN_BURST_LENGTH, encode_loop
from timing.resource_monitor import get_cpu_seconds, get_resident_megabytes

from streamconceal.mux.ts.muxer import DATAGRAM_SIZE, TsMuxer
from streamconceal.transport.ts.packetizer import build_pes_packet
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType, read_pts
from streamconceal.transport.ts.psi import Programme

TICKS_PER_FRAME = 3600
VIDEO_PID, AUDIO_PID, AUDIO_TICKS = 0x100, 0x101, 2160
START_PTS = 900_000
MIB = 1 << 20


class EncodedClip(NamedTuple):
    packets: list[av.Packet]
    reorder_depth: int
    audio_frame: bytes


def encode_clip(path: Path, bitrate: int, b_frames: int) -> EncodedClip:
    file = io.BytesIO()
    encode_loop(path, file, bitrate, b_frames)
    audio = av.CodecContext.create("mp2", "w")
    audio.sample_rate, audio.layout, audio.format, audio.bit_rate = 48000, "stereo", "s16", 192_000
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 2 * 1152), np.int16), "s16", "stereo")
    silence.sample_rate = 48000
    with av.open(io.BytesIO(file.getvalue())) as container:
        depth = container.streams.video[0].codec_context.reorder_depth
        return EncodedClip(
            [packet for packet in container.demux(video=0) if packet.size],
            depth,
            bytes(audio.encode(silence)[0]),
        )


def mux_pictures(clip: EncodedClip, frame_count: int) -> Iterator[tuple[int, bytes]]:
    """Yield the PTS of each picture, and the TS packets of that picture and the interleaved audio."""
    muxer = TsMuxer(0x1B, 100_000_000, is_constant_rate=False, pad_datagrams=False)
    muxer.set_programme(Programme(1, {VIDEO_PID: 0x1B, AUDIO_PID: 0x03}))
    audio_pts = START_PTS
    for index, packet in zip(range(frame_count), cycle(clip.packets)):
        shift = START_PTS + index // LOOP_FRAMES * LOOP_FRAMES * TICKS_PER_FRAME - clip.packets[0].pts
        pts, dts = packet.pts + shift, packet.dts + shift
        data = b"".join(muxer.advance(dts - 10 * TICKS_PER_FRAME)) if not index else b""
        muxer.add_video(bytes(packet), pts, dts, is_key_frame=packet.is_keyframe)
        while audio_pts < dts - 7 * TICKS_PER_FRAME:
            muxer.add_payload_unit(
                PayloadUnit(
                    AUDIO_PID,
                    PayloadUnitType.AUDIO,
                    build_pes_packet(0xC0, clip.audio_frame, audio_pts),
                    audio_pts,
                )
            )
            audio_pts += AUDIO_TICKS
        yield pts, data + b"".join(muxer.advance(dts - 9 * TICKS_PER_FRAME))


def send_stream(clip: EncodedClip, port: int, frame_count: int) -> tuple[dict[int, float], int]:
    """Send in real time. Return the arrival times by PTS, and the number of dropped bursts."""
    rng, arrival_times, unconfirmed = random.Random(0), {}, []
    damaged_indices = {
        second * FRAME_RATE + rng.randrange(FRAME_RATE) for second in range(1, frame_count // FRAME_RATE - 1)
    }
    start, remaining_drops = time.monotonic(), 0
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for index, (pts, data) in enumerate(mux_pictures(clip, frame_count)):
            starts = range(0, len(data), DATAGRAM_SIZE)
            burst_offset = rng.choice(starts) if index in damaged_indices else None
            for offset in starts:
                if (wait := start + (index + offset / len(data)) / FRAME_RATE - time.monotonic()) > 0.002:
                    time.sleep(wait)
                if offset == burst_offset:
                    remaining_drops = next(size for size in count(1) if rng.random() < 1 / MEAN_BURST_LENGTH)
                if remaining_drops:
                    remaining_drops -= 1
                    continue
                sock.sendto(data[offset : offset + DATAGRAM_SIZE], ("127.0.0.1", port))
                arrival_times.update(dict.fromkeys(unconfirmed, time.monotonic()))
                unconfirmed.clear()
            unconfirmed.append(pts)
    return arrival_times, len(damaged_indices)


def receive_stream(sock: socket.socket, output_times: dict[int, float]) -> None:
    """Record the time of each picture's last packet in `output_times`, until an empty datagram arrives."""
    pts = None
    while datagram := sock.recv(DATAGRAM_SIZE):
        for offset in range(0, len(datagram), 188):
            packet = datagram[offset : offset + 188]
            if int.from_bytes(packet[1:3]) & 0x1FFF == VIDEO_PID and packet[3] & 0x10:
                if packet[1] & 0x40:
                    pts = read_pts(packet[5 + packet[4] if packet[3] & 0x20 else 4 :])
                output_times[pts] = time.monotonic()


def sample_usage(pids: list[int], samples: list[tuple[float, float]], stop: threading.Event) -> None:
    """Append the resident MiB and CPU seconds of the sidecar and its decoder to `samples` once per second."""
    while True:
        samples.append((get_resident_megabytes(pids[:1]) * 1e6 / MIB, get_cpu_seconds(pids)))
        if stop.wait(1):
            return


def report_delay(arrival_times: dict[int, float], output_times: dict[int, float], depth: int) -> bool:
    common_pts = sorted(arrival_times.keys() & output_times.keys())
    arrivals, ends = (
        1000 * np.array([times[pts] for pts in common_pts]) for times in (arrival_times, output_times)
    )
    delays, limit = ends - np.maximum.accumulate(arrivals), 1000 * (depth + 3) / FRAME_RATE
    parts = {
        "from being known complete": delays,
        "the same, after the first two seconds": delays[2 * FRAME_RATE :],
        "from its own arrival": ends - arrivals,
    }
    for name, part in parts.items():
        median, p99, maximum = np.percentile(part, [50, 99, 100])
        print(f"delay, {name}: median {median:.0f} ms, p99 {p99:.0f} ms, max {maximum:.0f} ms")
    slowest_index = (common_pts[delays.argmax()] - START_PTS) / TICKS_PER_FRAME
    print(f"maximum delay at second {slowest_index / FRAME_RATE:.1f}")
    print(f"limit for the p99, at a reorder depth of {depth}: {limit:.0f} ms")
    return bool(np.percentile(delays, 99) <= limit)


def report_usage(samples: list[tuple[float, float]]) -> bool:
    tenths = [np.median(part) for part in np.array_split([memory for memory, _ in samples], 10)]
    print("resident MiB of both processes, by tenth of the run:", *(f"{median:.0f}" for median in tenths))
    print(f"cores used: {(samples[-1][1] - samples[0][1]) / (len(samples) - 1):.2f}")
    return bool(tenths[-1] <= 1.05 * tenths[4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clip", type=Path, required=True)
    parser.add_argument("--seconds", type=int, default=600, choices=range(10, 86_400), metavar="N")
    parser.add_argument("--bitrate", type=int, default=6_000_000, help="input and output bitrate, in bit/s")
    parser.add_argument("--b-frames", type=int, default=2, help="consecutive B frames in the input")
    parser.add_argument("--log", type=Path, help="path of the sidecar's log file")
    parser.add_argument("options", nargs="*", help="additional sidecar options")
    arguments = parser.parse_args()
    clip = encode_clip(arguments.clip, arguments.bitrate, arguments.b_frames)
    frame_count = arguments.seconds * FRAME_RATE
    output_times: dict[int, float] = {}
    samples: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as directory, socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * MIB)
        sock.bind(("127.0.0.1", 0))
        receiver = threading.Thread(target=receive_stream, args=(sock, output_times), daemon=True)
        receiver.start()
        log, stop = arguments.log or Path(directory, "log"), threading.Event()
        urls = ["udp://127.0.0.1:0", f"udp://127.0.0.1:{sock.getsockname()[1]}"]
        options = ["--zero-latency", "--bitrate", str(arguments.bitrate), *arguments.options]
        with start_service(log, "sidecar", *urls, *options) as sidecar:
            pids = [sidecar.process.pid, sidecar.wait_for_event("decoder_ready")["pid"]]
            port = int(sidecar.wait_for_event("listening")["address"].rpartition(":")[2])
            threading.Thread(target=sample_usage, args=(pids, samples, stop), daemon=True).start()
            arrival_times, burst_count = send_stream(clip, port, frame_count)
            stop.set()
        sock.sendto(b"", sock.getsockname())
        receiver.join()
        methods = Counter(
            line["method"] for line in sidecar.read_events("frame_synthesised") for _ in range(line["frames"])
        )
        disruption_count = len(sidecar.read_events("picture_skipped")) + len(
            sidecar.read_events("timeline_joined")
        )
    print(
        f"{frame_count} frames in, {len(output_times)} out; {burst_count} bursts lost; "
        f"synthesized: {dict(methods)}"
    )
    print(f"log entries for skipped pictures and timeline rebases: {disruption_count}")
    target_results = {
        "every frame out": len(output_times) == frame_count
        and not disruption_count
        and not methods["repeated"],
        "delay": report_delay(arrival_times, output_times, clip.reorder_depth),
        "constant memory (the last tenth within 5% of the fifth)": report_usage(samples),
    }
    for name, is_met in target_results.items():
        print(f"{name}: {'met' if is_met else 'MISSED'}")
    sys.exit(not all(target_results.values()))


if __name__ == "__main__":
    main()
