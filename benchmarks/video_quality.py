"""Compares repair, FFmpeg and frame freezing by PSNR, SSIM and VMAF against the loss-free decode.

The exit status is 1 unless repair has the best SSIM and VMAF in every row.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
from recordings import DATAGRAM_SIZE, FRAME_RATE

import streamconceal

FRAME_COUNT = 125
_X264 = {"preset": "faster", "crf": "23"}
PROFILES = {
    "camera": ("libx264", _X264 | {"x264-params": "keyint=50:bframes=0:ref=1"}),
    "web": ("libx264", _X264 | {"x264-params": "keyint=50:bframes=3"}),
    "sliced": ("libx264", _X264 | {"x264-params": "keyint=25:bframes=2:slices=4"}),
    "dvb": ("libx264", _X264 | {"x264-params": "keyint=32:bframes=3:open-gop=1:tff=1"}),
    "hevc": ("libx265", {"preset": "veryfast", "crf": "25", "x265-params": "keyint=50:log-level=none"}),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2", "qmin": "4", "qmax": "4"}),
}
_SHOW_ALL = {"flags": "+output_corrupt", "flags2": "+showall"}
FFMPEG_SETTINGS = ({}, _SHOW_ALL, _SHOW_ALL | {"ec": "guess_mvs+deblock+favor_inter"})
LumaByPts = dict[int, np.ndarray]
"""Luma planes by PTS. All three metrics use only luma."""


def encode_clip(clip: Path, profile: str, target: Path) -> Path:
    with av.open(clip) as source, av.open(target, "w", "mpegts") as sink:
        encoder, options = PROFILES[profile]
        video, original = sink.add_stream(encoder, FRAME_RATE, dict(options)), source.streams.video[0]
        video.cctx.width, video.cctx.height, video.cctx.thread_count = (
            original.width & ~1,
            original.height & ~1,
            1,
        )
        for index, frame in enumerate(islice(source.decode(original), FRAME_COUNT)):
            frame = frame.reformat(video.cctx.width, video.cctx.height, "yuv420p")
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, FRAME_RATE), 0
            sink.mux(video.encode(frame))
        sink.mux(video.encode(None))
    return target


def drop_bursts(clean: Path, target: Path, bursts_per_second: float, seed: int) -> None:
    """Drop bursts of geometric length with mean 2, between the first key frame and the last five frames."""
    with av.open(clean) as source:
        packets = [
            (packet.pos, packet.is_keyframe)
            for packet in source.demux(video=0)
            if packet.size and packet.pos is not None
        ]
    key_index = next(index for index, (_, is_key) in enumerate(packets) if is_key)
    first, last = packets[key_index + 2][0] // DATAGRAM_SIZE, packets[-5][0] // DATAGRAM_SIZE
    rng, lost, data = random.Random(f"{clean.name} {seed}"), set(), clean.read_bytes()
    for _ in range(max(1, round((len(packets) - key_index) / FRAME_RATE * bursts_per_second))):
        lost.add(position := rng.randrange(first, last))
        while rng.random() < 0.5 and position + 1 < last:
            lost.add(position := position + 1)
    retained_offsets = (
        position for position in range(0, len(data), DATAGRAM_SIZE) if position // DATAGRAM_SIZE not in lost
    )
    target.write_bytes(b"".join(data[position : position + DATAGRAM_SIZE] for position in retained_offsets))


def decode_with_ffmpeg(path: Path, options: dict[str, str]) -> LumaByPts:
    """Decode on one thread, because FFmpeg disables error concealment with multiple threads."""
    frames = {}
    with av.open(path) as source:
        video = source.streams.video[0]
        video.cctx.thread_count, video.codec_context.options = 1, dict(options)
        for packet in source.demux(video):
            try:
                frames |= {frame.pts: frame.to_ndarray()[: frame.height].copy() for frame in packet.decode()}
            except av.FFmpegError:
                continue
    frames.pop(None, None)
    return frames


def fill_missing_frames(frames: LumaByPts, reference: LumaByPts) -> list[np.ndarray]:
    displayed = [reference[min(reference)]]
    for time in sorted(reference):
        displayed.append(frames.get(time, displayed[-1]))
    return displayed[1:]


def compute_psnr(displayed: list[np.ndarray], reference: list[np.ndarray]) -> float:
    error = np.mean(
        [cv2.norm(*pair, cv2.NORM_L2SQR) / pair[0].size for pair in zip(displayed, reference, strict=True)]
    )
    return min(10 * np.log10(255**2 / max(error, 1e-9)), 60)


def _feed_vmaf(displayed: list[np.ndarray], reference: list[np.ndarray], log: Path) -> None:
    """Run the libvmaf filter, which writes `log` when its graph is freed."""
    graph, (height, width) = av.filter.Graph(), reference[0].shape
    inputs = [
        graph.add_buffer(None, width, height, "yuv420p", time_base=Fraction(1, FRAME_RATE)) for _ in range(2)
    ]
    vmaf = graph.add("libvmaf", log_fmt="json", log_path=str(log), feature="name=float_ssim")
    for index, buffer_source in enumerate(inputs):
        buffer_source.link_to(vmaf, 0, index)
    vmaf.link_to(sink := graph.add("buffersink"))
    graph.configure()
    chroma = np.full((height // 2, width), 128, np.uint8)
    for index, pair in enumerate(zip(displayed, reference, strict=True)):
        for buffer_source, luma in zip(inputs, pair, strict=True):
            frame = av.VideoFrame.from_ndarray(np.vstack([luma, chroma]), "yuv420p")
            frame.pts = index
            buffer_source.push(frame)
        sink.pull()


def compute_scores(
    displayed: list[np.ndarray], reference: list[np.ndarray], temp_directory: Path
) -> list[float]:
    _feed_vmaf(displayed, reference, log := temp_directory / "vmaf.json")
    gc.collect()
    pooled = json.loads(log.read_text())["pooled_metrics"]
    log.unlink()
    return [compute_psnr(displayed, reference), pooled["float_ssim"]["mean"], pooled["vmaf"]["mean"]]


def compare_methods(
    clean: Path, bursts: float, args: argparse.Namespace, temp_directory: Path
) -> Iterator[list[list[float]]]:
    """Yield, per seed, the three scores of repair, of FFmpeg's best settings, and of frame freezing."""
    reference, damaged = decode_with_ffmpeg(clean, {}), temp_directory / "damaged.ts"
    # A capture ends within a picture, which therefore has no reference frame.
    intact_pts = {
        frame.pts for frame in streamconceal.frames(clean) if not (frame.lost_share or frame.inherited)
    }
    reference = {time: luma for time, luma in reference.items() if time in intact_pts}
    reference_frames = fill_missing_frames(reference, reference)
    for seed in args.seeds:
        drop_bursts(clean, damaged, bursts, seed)
        repaired = {
            frame.pts: frame.planes[0].copy() for frame in streamconceal.frames(damaged, mode=args.mode)
        }
        decodes = [decode_with_ffmpeg(damaged, settings) for settings in FFMPEG_SETTINGS]
        ffmpeg = max(
            (fill_missing_frames(decoded, reference) for decoded in decodes),
            key=lambda displayed: compute_psnr(displayed, reference_frames),
        )
        exact = {time: luma for time, luma in decodes[0].items() if np.array_equal(luma, reference.get(time))}
        yield [
            compute_scores(displayed, reference_frames, temp_directory)
            for displayed in (
                fill_missing_frames(repaired, reference),
                ffmpeg,
                fill_missing_frames(exact, reference),
            )
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--clips", nargs="*", type=Path, default=[], help="videos to encode with each profile"
    )
    parser.add_argument(
        "--captures", nargs="*", type=Path, default=[], help="clean 8-bit 4:2:0 transport streams"
    )
    parser.add_argument("--mode", default="standard")
    parser.add_argument("--profiles", nargs="+", default=list(PROFILES), choices=PROFILES)
    parser.add_argument("--bursts", nargs="+", type=float, default=[1, 5], help="loss bursts per second")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args, passed = parser.parse_args(), True
    print(
        "| stream | bursts per second | PSNR: repair, FFmpeg, freeze | SSIM | VMAF |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as directory:
        temp_directory = Path(directory)
        rows = {
            profile: [
                encode_clip(clip, profile, temp_directory / f"{clip.stem}.{profile}.ts")
                for clip in args.clips
            ]
            for profile in (args.profiles if args.clips else ())
        }
        for name, streams in (rows | {item.stem: [item] for item in args.captures}).items():
            for bursts in args.bursts:
                means = np.mean(
                    [
                        case
                        for item in streams
                        for case in compare_methods(item, bursts, args, temp_directory)
                    ],
                    0,
                ).T
                cells = [
                    ", ".join(f"{item:.{digits}f}" for item in row)
                    for row, digits in zip(means, (1, 3, 1), strict=True)
                ]
                print(f"| {name} | {bursts:g} | {' | '.join(cells)} |", flush=True)
                passed &= bool((means[1:, :1] > means[1:, 1:]).all())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
