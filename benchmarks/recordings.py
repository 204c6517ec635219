"""Generates long recordings from a short clip, and simulates datagram loss in them."""

import random
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import av

FRAME_RATE, GOP_SIZE = 25, 50
DATAGRAM_SIZE = 7 * 188
LOOP_SECONDS = 4
ENCODER_CONFIGS = {
    "h264": ("libx264", {"preset": "faster", "crf": "23", "x264-params": f"keyint={GOP_SIZE}:scenecut=0"}),
    "hevc": (
        "libx265",
        {"preset": "superfast", "crf": "23", "x265-params": f"keyint={GOP_SIZE}:scenecut=0:log-level=none"},
    ),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2", "qmin": "4", "qmax": "4"}),
}


def encode_loop(
    clip: Path,
    target: Path,
    codec: str = "h264",
    size: tuple[int, int] = (1920, 1080),
    seconds: float = LOOP_SECONDS,
) -> None:
    """Encode `clip` forward and then backward, so that the result loops without a scene cut."""
    with av.open(clip) as source, av.open(target, "w", "mpegts") as sink:
        half = round(seconds * FRAME_RATE / 2)
        frames = [frame.reformat(*size, "yuv420p") for frame in islice(source.decode(video=0), half)]
        if len(frames) < half:
            raise SystemExit(f"{clip} has fewer than {half} frames")
        encoder, options = ENCODER_CONFIGS[codec]
        video = sink.add_stream(encoder, FRAME_RATE, dict(options))
        video.cctx.width, video.cctx.height = size
        for index, frame in enumerate(chain(frames, reversed(frames))):
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, FRAME_RATE), 0
            sink.mux(video.encode(frame))
        sink.mux(video.encode(None))


def repeat_loop(loop: Path, target: Path, seconds: float) -> None:
    with av.open(loop) as source, av.open(target, "w", "mpegts") as sink:
        video = sink.add_stream_from_template(source.streams.video[0])
        packets = [
            (bytes(packet), packet.pts, packet.dts, packet.is_keyframe)
            for packet in source.demux()
            if packet.size
        ]
        for index in range(round(seconds * FRAME_RATE)):
            cycle_index, position = divmod(index, len(packets))
            data, pts, dts, is_key_frame = packets[position]
            packet, shift = av.Packet(data), cycle_index * len(packets) * 90_000 // FRAME_RATE
            packet.pts, packet.dts, packet.is_keyframe = pts + shift, dts + shift, is_key_frame
            packet.stream, packet.time_base = video, Fraction(1, 90_000)
            sink.mux(packet)


def drop_bursts(clean: Path, target: Path, burst_count: int, seed: int = 0, cycle_count: int = 1) -> None:
    """Drop the same `burst_count` bursts from each of `cycle_count` equal parts of `clean`.

    Burst lengths are geometric with mean 2. No burst starts near either end of a part.
    """
    cycle_length = clean.stat().st_size / DATAGRAM_SIZE / cycle_count
    rng = random.Random(seed)
    lost_positions = set()
    datagram_count = int(cycle_length)
    for _ in range(burst_count):
        lost_positions.add(
            position := rng.randrange(
                max(datagram_count // 100, min(400, datagram_count // 4)),
                datagram_count - datagram_count // 100,
            )
        )
        while rng.random() < 0.5:
            lost_positions.add(position := position + 1)
    lost_indices = {
        round(cycle_index * cycle_length) + position
        for cycle_index in range(cycle_count)
        for position in lost_positions
    }
    with clean.open("rb") as source, target.open("wb") as sink:
        sink.writelines(
            data
            for position, data in enumerate(iter(lambda: source.read(DATAGRAM_SIZE), b""))
            if position not in lost_indices
        )
