"""Measure the peak memory of repairing a long 64x48 recording that loses one packet per second.

Usage: python benchmarks/long_recording.py [--minutes 120] [--loss audio video] [--mode live] [--workers N]
"""

import argparse
import json
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from timing.resource_monitor import run_command

FRAME_RATE, SAMPLE_RATE, WIDTH, HEIGHT = 25, 48_000, 64, 48
LOOP_SECONDS = 8
"""This duration is a whole number of video frames, GOPs and AAC frames."""
PIDS = {"video": 0x100, "audio": 0x101}
TS_PACKET_SIZE = 188
TARGET_MEGABYTES = 500


def encode_loop(video: av.VideoStream, audio: av.AudioStream) -> list[av.Packet]:
    """Encode a panning texture and a tone, and return the packets in decoding order."""
    texture = (
        np.random.default_rng(0).integers(0, 256, (HEIGHT // 4, 50, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    )
    packets = []
    for index in range(LOOP_SECONDS * FRAME_RATE):
        frame = av.VideoFrame.from_ndarray(np.roll(texture, index, axis=1)[:, :WIDTH].copy())
        frame.pts, frame.time_base = index, Fraction(1, FRAME_RATE)
        packets += video.encode(frame)
    tone = np.sin(np.arange(LOOP_SECONDS * SAMPLE_RATE, dtype=np.float32) / 10) / 4
    samples = av.AudioFrame.from_ndarray(np.stack([tone, tone]), "fltp", "stereo")
    samples.sample_rate, samples.pts, samples.time_base = SAMPLE_RATE, 0, Fraction(1, SAMPLE_RATE)
    # The encoder's priming frame would overlap the previous loop.
    packets += [*video.encode(None), *[*audio.encode(samples), *audio.encode(None)][1:]]
    return sorted(packets, key=lambda packet: packet.dts * float(packet.time_base))


def write_recording(path: Path, seconds: float) -> None:
    with av.open(path, "w", "mpegts") as sink:
        video = sink.add_stream("libx264", FRAME_RATE, {"x264-params": f"keyint={FRAME_RATE}:scenecut=0"})
        video.codec_context.width, video.codec_context.height = WIDTH, HEIGHT
        audio = sink.add_stream("aac", SAMPLE_RATE)
        audio.codec_context.bit_rate = 64_000
        loop = encode_loop(video, audio)
        for start_seconds in range(1, round(seconds) + 1, LOOP_SECONDS):
            for template in loop:
                packet, shift = av.Packet(bytes(template)), round(start_seconds / float(template.time_base))
                packet.stream, packet.time_base = template.stream, template.time_base
                packet.pts, packet.dts = template.pts + shift, template.dts + shift
                packet.is_keyframe = template.is_keyframe
                sink.mux(packet)


def drop_packet_per_second(clean: Path, target: Path, pid: int, seconds: float) -> None:
    packets = np.fromfile(clean, np.uint8).reshape(-1, TS_PACKET_SIZE)
    indices = np.flatnonzero(((packets[:, 1].astype(int) & 0x1F) << 8 | packets[:, 2]) == pid)
    rng = np.random.default_rng(0)
    lost_indices = [rng.choice(group) for group in np.array_split(indices, round(seconds))[1:-1]]
    np.delete(packets, lost_indices, axis=0).tofile(target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, nargs="+", default=[120], help="durations to measure")
    parser.add_argument(
        "--loss", nargs="+", choices=PIDS, default=list(PIDS), help="the PID that loses packets"
    )
    parser.add_argument("--mode", default="standard")
    parser.add_argument("--workers", type=int, default=1)
    arguments, max_megabytes = parser.parse_args(), 0.0
    print(
        "| minutes | loss | damaged pictures | audio gaps | seconds | CPU seconds | peak MB |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as directory:
        clean, damaged, output, report = (
            Path(directory, name) for name in ("c.ts", "d.ts", "o.ts", "r.json")
        )
        for minutes in arguments.minutes:
            write_recording(clean, 60 * minutes)
            for loss in arguments.loss:
                drop_packet_per_second(clean, damaged, PIDS[loss], 60 * minutes)
                options = ["--mode", arguments.mode, "--workers", arguments.workers, "--report", report]
                usage, _ = run_command(
                    [
                        sys.executable,
                        "-m",
                        "streamconceal",
                        "repair",
                        damaged,
                        output,
                        "--overwrite",
                        *options,
                    ]
                )
                result, max_megabytes = json.loads(report.read_text()), max(max_megabytes, usage.megabytes)
                print(
                    f"| {minutes:g} | {loss} | {result['damaged_pictures']} | {len(result['audio_losses'])}"
                    f" | {usage.seconds:.1f} | {usage.cpu:.1f} | {usage.megabytes:.0f} |",
                    flush=True,
                )
    return int(max_megabytes >= TARGET_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
