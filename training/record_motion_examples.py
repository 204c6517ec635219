"""Repair damaged streams, and record the motion network's inputs with their ground truth."""

import argparse
import io
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import av
import cv2
import numpy as np
import torch
from recorded_motion_examples import save_example

from streamconceal.bitstream.model import CodedFrame
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, Planes
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.temporal.neural.concealer import list_reference_sets
from streamconceal.concealment.temporal.neural.inputs import upload_job
from streamconceal.concealment.temporal.neural.pictures import PictureCache
from streamconceal.concealment.temporal.scale import select_working_scale
from streamconceal.decode.frame import Frame
from streamconceal.decode.passes import LookaheadConfig
from streamconceal.decode.pipeline import Pipeline
from streamconceal.options import Method, Mode
from streamconceal.runtime.prefetch import prefetch
from streamconceal.transport.model import Fragment
from streamconceal.transport.sequential_reader import SequentialReader


class JobRecorder:
    """A concealer and pipeline observer that retains the temporal jobs of coded pictures."""

    def __init__(self) -> None:
        self._concealer = LocalConcealer(Method.AUTO, Mode.LIVE)
        self._decode_index = 0
        self.jobs_by_decode_index: dict[int, ConcealmentJob] = {}

    def on_coded_frame(self, coded_frame: CodedFrame) -> None:
        self._decode_index = coded_frame.reference_state.decode_index

    def on_frame(self, frame: Frame) -> None:
        """Do nothing; `iter_jobs` matches frames to their ground truth."""

    def __call__(self, job: ConcealmentJob) -> ConcealmentResult:
        # No anchor is predicted from a corrected picture, so later jobs barely depend on it.
        if job.is_drifted:
            return ConcealmentResult(job.planes, "none")
        result = self._concealer(job)
        # A lost non-reference frame is concealed while another picture is decoded, in a buffer of its own.
        if result.is_temporal and (job.lookahead_data or not job.lost.all()):
            self.jobs_by_decode_index[self._decode_index] = deepcopy(job)
        return result


def iter_jobs(damaged_path: Path, clean_path: Path) -> Iterator[tuple[ConcealmentJob, Planes]]:
    """Yield the temporal jobs of a 4:2:0 stream, each with the planes of the loss-free picture."""
    recorder = JobRecorder()
    pipeline = Pipeline(
        recorder,
        observer=recorder,
        lookahead_config=LookaheadConfig(LocalConcealer(Method.AUTO, Mode.LIVE), 1),
    )
    events = SequentialReader(io.BytesIO(damaged_path.read_bytes())).iter_events()
    frames = pipeline.iter_frames(event for event in events if isinstance(event, Fragment))
    decode_indices = [frame.decode_index for frame in prefetch(frames, 4)]
    with av.open(str(clean_path)) as source:
        clean_frames = [frame.to_ndarray() for frame in source.decode(video=0)]
    if len(clean_frames) != len(decode_indices):
        return
    for decode_index, pixels in zip(decode_indices, clean_frames, strict=True):
        if job := recorder.jobs_by_decode_index.get(decode_index):
            luma, chroma = np.split(pixels, [len(pixels) * 2 // 3])
            planes = [luma, *chroma.reshape(2, len(luma) // 2, -1)]
            # The decoder's buffers are padded to complete blocks.
            paddings = [
                np.subtract(padded.shape, plane.shape)
                for padded, plane in zip(job.planes, planes, strict=True)
            ]
            yield (
                job,
                [
                    np.pad(plane, [(0, side) for side in padding], "edge")
                    for plane, padding in zip(planes, paddings, strict=True)
                ],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="+", type=Path, help="NAME.KIND.ts files, each beside NAME.clean.ts")
    parser.add_argument("--out", type=Path, required=True, help="output directory for the examples")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    rng, cache = np.random.default_rng(0), PictureCache(torch.device("cpu"))
    for path in args.streams:
        for index, (job, truth) in enumerate(iter_jobs(path, path.with_suffix("").with_suffix(".clean.ts"))):
            scale = select_working_scale(job)
            inputs = upload_job(job, list_reference_sets(job.references)[0], scale, cache).inputs
            # Received pixels keep their drift, which the network also sees in use.
            target = torch.lerp(cache.upload_reference(truth, scale).downscaled, inputs.target, inputs.valid)
            save_example(inputs._replace(target=target), args.out / f"{path.stem}-{index}.safetensors", rng)


if __name__ == "__main__":
    main()
