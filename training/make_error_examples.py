"""Repair the streams of make_error_streams.py, and record the error estimator's inputs with their labels."""

import argparse
import io
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np
from perceptual_error import measure_visibility
from safetensors.numpy import save_file

from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.temporal.scale import resize_array
from streamconceal.decode.frame import crop_plane, get_plane_views
from streamconceal.decode.passes import LookaheadConfig
from streamconceal.decode.pipeline import Pipeline
from streamconceal.decode.policy.error_features import ErrorFeatureExtractor
from streamconceal.options import Method, Mode
from streamconceal.runtime.prefetch import prefetch
from streamconceal.transport.model import Fragment
from streamconceal.transport.sequential_reader import SequentialReader


def _iter_repairs(stream: bytes, mode: Mode) -> Iterator[tuple[list[np.ndarray], np.ndarray | None]]:
    """Yield the planes of each frame and, if it is damaged, its features."""
    concealer, extractor = LocalConcealer(Method.AUTO, Mode.LIVE), ErrorFeatureExtractor()
    pipeline = Pipeline(concealer, lookahead_config=None if mode == Mode.LIVE else LookaheadConfig(concealer))
    events = SequentialReader(io.BytesIO(stream)).iter_events()
    for info, frame in pipeline.iter_decoded_frames(event for event in events if isinstance(event, Fragment)):
        yield [crop_plane(plane, info.geometry) for plane in frame.buffer.planes], extractor.add_frame(frame)


def record_examples(stream: bytes, clean_frames: list[av.VideoFrame], mode: Mode) -> dict[str, np.ndarray]:
    """Return arrays of (frames, cells, ...), or none if no frame is damaged or the frame count is wrong."""
    repairs, rows = list(prefetch(_iter_repairs(stream, mode), 4)), []
    if len(repairs) != len(clean_frames):
        return {}
    for (planes, features), clean_frame in zip(repairs, clean_frames, strict=True):
        if features is not None:
            clean_planes, grid_shape = get_plane_views(clean_frame), features.shape[:2]
            squared_errors = np.square(cv2.absdiff(planes[0], clean_planes[0]), dtype=np.float32)
            rows.append(
                {
                    "features": features.reshape(-1, features.shape[2]).astype(np.float16),
                    "visibility": measure_visibility(planes, clean_planes, grid_shape).ravel(),
                    "squared_errors": resize_array(squared_errors, grid_shape).ravel(),
                }
            )
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]} if rows else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", type=Path, help="output directory of make_error_streams.py")
    parser.add_argument("--out", type=Path, required=True, help="output directory for the examples")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    for clean_path in sorted(args.streams.glob("*.clean.ts")):
        with av.open(clean_path) as source:
            clean_frames = list(source.decode(video=0))
        for path in sorted(set(args.streams.glob(clean_path.name.replace(".clean.", ".*."))) - {clean_path}):
            for mode in Mode.LIVE, Mode.STANDARD:
                if examples := record_examples(path.read_bytes(), clean_frames, mode):
                    save_file(examples, args.out / f"{path.stem}.{mode}.safetensors")


if __name__ == "__main__":
    main()
