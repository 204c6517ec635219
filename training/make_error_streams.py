"""Write clean and damaged streams for the error estimator, in folds that share no clip and no photo."""

import argparse
import io
from itertools import pairwise
from pathlib import Path

import av
import cv2
import numpy as np
from damaged_streams import CODEC_PROBABILITIES, drop_datagrams, encode_stream
from training_clips import ClipGenerator

from streamconceal.transport.model import TS_PACKET_SIZE

FOLD_COUNT = 4
_SIZE_PROBABILITIES = {(256, 192): 0.45, (352, 288): 0.45, (640, 360): 0.1}
_MIN_SCENE_CUT_RATIO = 3
_DATAGRAM_PACKETS = 7


def _find_scene_cut(frames: list[np.ndarray]) -> int | None:
    """Return the index of the frame that differs far more from its predecessor than any other does."""
    differences = np.array([cv2.norm(*pair, cv2.NORM_L1) for pair in pairwise(frames)])
    second, first = np.sort(differences)[-2:]
    return int(differences.argmax()) + 1 if first > _MIN_SCENE_CUT_RATIO * second else None


def _drop_once(stream: bytes, scene_cut_index: int | None, rng: np.random.Generator) -> bytes:
    """Drop one burst at the scene cut if there is one, and otherwise one burst or a few single packets."""
    with av.open(io.BytesIO(stream)) as source:
        pictures = [
            (packet.pts, packet.pos // TS_PACKET_SIZE) for packet in source.demux(video=0) if packet.size
        ]
    starts = [start for _, start in pictures]
    if scene_cut_index is not None:
        cut_pts = sorted(pictures)[scene_cut_index][0]
        index = next(index for index, (pts, _) in enumerate(pictures) if pts >= cut_pts)
        lost_indices = rng.integers(starts[index], starts[index + 1]) + np.arange(2 * _DATAGRAM_PACKETS)
    elif rng.random() < 0.5:
        lost_indices = rng.integers(starts[1] + 1, starts[-5]) + np.arange(
            rng.geometric(0.5) * _DATAGRAM_PACKETS
        )
    else:
        index = rng.integers(2, len(starts) - 30)
        lost_indices = rng.integers(starts[index], starts[index + 25], 6)
    packets = np.frombuffer(stream, np.uint8).reshape(-1, TS_PACKET_SIZE)
    return np.delete(packets, lost_indices[lost_indices < starts[-5]], 0).tobytes()


def drop_key_frame_header(stream: bytes) -> bytes:
    """Drop a datagram at the start of the last key frame, unless that is the first picture.

    Without these examples, the estimator takes every completely lost key frame for a scene cut.
    """
    with av.open(io.BytesIO(stream)) as source:
        pictures = [(packet.pos, packet.is_keyframe) for packet in source.demux(video=0) if packet.size]
    starts = [start for start, is_key_frame in pictures[1:-10] if is_key_frame]
    if not starts:
        return stream
    return stream[: starts[-1]] + stream[starts[-1] + _DATAGRAM_PACKETS * TS_PACKET_SIZE :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="directory of source videos")
    parser.add_argument("photos", type=Path, help="directory of source photos")
    parser.add_argument("--out", type=Path, required=True, help="output directory for the streams")
    parser.add_argument("--videos", type=int, default=40, help="number of clips to generate per fold")
    parser.add_argument("--scene-cuts", type=float, default=0.3, help="probability of a scene cut")
    parser.add_argument("--fast", action="store_true", help="double the speed of clips without a scene cut")
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(args.seed)
    for fold in range(FOLD_COUNT):
        clips, photos = (
            sorted(directory.iterdir())[fold::FOLD_COUNT] for directory in (args.clips, args.photos)
        )
        clip_generator = ClipGenerator(clips, photos, rng)
        for video_index in range(args.videos):
            frames = clip_generator.generate_clip(_SIZE_PROBABILITIES, args.scene_cuts)
            scene_cut_index = _find_scene_cut(frames)
            if args.fast and scene_cut_index is None:
                frames = frames[::2] + frames[::-2]
            codec = rng.choice(list(CODEC_PROBABILITIES), p=list(CODEC_PROBABILITIES.values()))
            stream = encode_stream(frames, codec, rng)
            variants = {
                "clean": stream,
                "once" if scene_cut_index is None else "cut": _drop_once(stream, scene_cut_index, rng),
                "bursts": drop_datagrams(stream, rng),
            }
            if scene_cut_index is None:
                variants["key"] = drop_key_frame_header(stream)
            for variant, data in variants.items():
                (args.out / f"{fold}-{args.seed}-{video_index}-{codec}.{variant}.ts").write_bytes(data)


if __name__ == "__main__":
    main()
