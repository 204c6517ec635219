"""Repair damaged training clips with the current weights, and record network inputs with ground truth.

An example stores a few thousand pixels of a picture, in patches. That is enough to estimate its squared
error, and how visible the error is in each patch.
"""

import argparse
import io
from pathlib import Path

import cv2
import numpy as np
from damaged_streams import CODEC_PROBABILITIES, decode_luma_planes, drop_datagrams, encode_stream
from safetensors.numpy import save_file
from training_clips import SIZE_PROBABILITIES, ClipGenerator

from streamconceal.bitstream.model import CodedFrame
from streamconceal.concealment import weights
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.temporal import concealer as temporal_concealer
from streamconceal.concealment.temporal import drift, motion
from streamconceal.concealment.temporal.blending import BlendCandidate, get_band_sigmas, warp_plane
from streamconceal.concealment.temporal.lookahead_channels import LookaheadChannel
from streamconceal.concealment.temporal.scale import WorkingScale, resize_array
from streamconceal.decode.frame import Frame
from streamconceal.decode.passes import LookaheadConfig
from streamconceal.decode.pipeline import Pipeline
from streamconceal.options import Method, Mode
from streamconceal.runtime.prefetch import prefetch
from streamconceal.transport.model import Fragment
from streamconceal.transport.sequential_reader import SequentialReader

PATCH_COUNT, POINTS_PER_PATCH = 96, 24
PATCH_SIZE = 16
"""The side of a patch, in working pixels."""
Example = dict[str, np.ndarray]


def _interpolate_at_points(values: np.ndarray, points: np.ndarray, scale: WorkingScale) -> np.ndarray:
    """Interpolate `values`, a map of any size, at `points` in full-resolution pixel coordinates."""
    positions = (points + 0.5) * motion.compute_flow_scale(values.shape, scale.full_shape) - 0.5
    return cv2.remap(
        values, positions[None].astype(np.float32), None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )[0]


def _blur_bands(downscaled: np.ndarray, scale: WorkingScale) -> list[np.ndarray]:
    return [motion.blur_gaussian(downscaled, edge) for edge in get_band_sigmas(scale)]


def _extract_bands(candidate: BlendCandidate | None, points: np.ndarray, scale: WorkingScale) -> np.ndarray:
    """Return the unblurred and the two blurred versions of `candidate` at `points`."""
    if candidate is None:
        return np.zeros((len(points), 3), np.float32)
    sharp = candidate.planes[0].astype(np.float32)
    downscaled = resize_array(sharp, scale.working_shape)
    if candidate.flow is not None:
        sharp = warp_plane(sharp, candidate.flow, scale.by_field)
        downscaled = motion.warp(downscaled, candidate.flow)
    brightness_offset = (
        0
        if candidate.brightness_offset is None
        else _interpolate_at_points(candidate.brightness_offset, points, scale)[:, None]
    )
    return (
        np.stack(
            [
                _interpolate_at_points(band, points, scale)
                for band in (sharp, *_blur_bands(downscaled, scale))
            ],
            1,
        )
        + brightness_offset
    )


def _extract_warp_inputs(
    primary_candidate: BlendCandidate, points: np.ndarray, scale: WorkingScale
) -> Example:
    """Return the inputs that training needs to warp `primary_candidate` differentiably."""
    assert primary_candidate.flow is not None
    source = primary_candidate.planes[0]
    positions = points + _interpolate_at_points(
        primary_candidate.flow, points, scale
    ) * motion.compute_flow_scale(scale.full_shape, scale.working_shape)
    sharp_positions = positions.copy()
    if scale.by_field:
        parity = points[:, 1] % 2
        source = np.concatenate([source[::2], source[1::2]])
        sharp_positions[:, 1] = ((positions[:, 1] - parity) / 2).clip(0, len(source) / 2 - 1) + parity * len(
            source
        ) / 2
    return {
        "source": source.copy(),
        "blurs": np.stack(
            _blur_bands(
                resize_array(primary_candidate.planes[0], scale.working_shape).astype(np.float32), scale
            )
        ).astype(np.float16),
        "positions": positions.astype(np.float32),
        "sharp_positions": sharp_positions.astype(np.float32),
        "shift_scale": np.array([1, 1 / (1 + scale.by_field)], np.float32),
        "brightness_offset": np.zeros(len(points), np.float32)
        if primary_candidate.brightness_offset is None
        else _interpolate_at_points(primary_candidate.brightness_offset, points, scale),
    }


class ExampleRecorder:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._concealer = rng, LocalConcealer(Method.AUTO, Mode.LIVE)
        self.decode_index = 0
        self.pending_examples: list[tuple[str, int, np.ndarray, WorkingScale, Example]] = []

    def on_coded_frame(self, coded_frame: CodedFrame) -> None:
        self.decode_index = coded_frame.reference_state.decode_index

    def on_frame(self, frame: Frame) -> None:
        """Do nothing; `record_examples` matches frames to their ground truth afterwards."""

    def _build_example(
        self,
        features: temporal_concealer.ConcealmentFeatures | drift.DriftFeatures,
        sampling_weights: np.ndarray,
    ) -> Example:
        """Sample `PATCH_COUNT` patches with a density proportional to `sampling_weights`."""
        scale, rng = features.scale, self._rng
        rows, columns = np.divmod(
            rng.choice(
                sampling_weights.size, PATCH_COUNT, p=sampling_weights.ravel() / sampling_weights.sum()
            ),
            sampling_weights.shape[1],
        )
        centers = (np.stack([columns, rows], 1) + rng.random((PATCH_COUNT, 2))) * motion.compute_flow_scale(
            scale.full_shape, sampling_weights.shape
        )
        offsets = (rng.random((PATCH_COUNT, POINTS_PER_PATCH, 2)) - 0.5) * PATCH_SIZE * scale.factor
        points = (
            (centers[:, None] + offsets)
            .clip(0, np.subtract(scale.full_shape[::-1], 1))
            .reshape(-1, 2)
            .astype(np.int32)
        )
        area = (sampling_weights.mean() / sampling_weights[rows, columns]).repeat(POINTS_PER_PATCH)
        # The result of concealment is not used outside the lost region.
        area *= _interpolate_at_points(sampling_weights.astype(np.float32), points, scale) > 0
        return {
            "features": features.values.astype(np.float16),
            "candidate_mask": features.candidate_mask,
            "full_size": np.array(scale.full_shape[::-1], np.float32),
            "points": points,
            "area": area.astype(np.float32),
            "bands": np.stack(
                [_extract_bands(candidate, points, scale) for candidate in features.candidates], 2
            ).astype(np.float16),
        }

    def __call__(self, job: ConcealmentJob) -> ConcealmentResult:
        if job.lookahead_data and job.is_drifted:
            drift_features = drift.extract_features(job)
            if self._rng.random() < (
                0.5 if job.lookahead_data.maps[..., LookaheadChannel.LOST].any() else 0.3
            ):
                sampling_weights = 0.25 + (
                    job.lookahead_data.maps[..., LookaheadChannel.CONCEALED_DURATION] > 0.02
                )
                self.pending_examples.append(
                    (
                        drift.NETWORK_NAME,
                        self.decode_index,
                        job.planes[0],
                        drift_features.scale,
                        self._build_example(drift_features, sampling_weights),
                    )
                )
            return drift.correct_drift(job, drift_features)
        if (features := temporal_concealer.extract_features(job)) is None:
            return self._concealer(job)
        # Few pictures reference an interpolated picture, so its errors have less weight.
        if features.method == "interpolated" and self._rng.random() < 0.75:
            return temporal_concealer.conceal_lost_regions(job, features)
        example = self._build_example(features, job.lost.astype(float))
        assert features.candidates[0] is not None
        example |= _extract_warp_inputs(features.candidates[0], example["points"], features.scale)
        example |= {
            "flow_deltas": features.flow_deltas,
            "flow_mask": features.flow_mask,
            "brightness_trend": features.brightness_trend,
        }
        self.pending_examples.append(
            (
                temporal_concealer.NETWORK_NAME,
                self.decode_index if job.lookahead_data else -1,
                job.planes[0],
                features.scale,
                example,
            )
        )
        return temporal_concealer.conceal_lost_regions(job, features)


def record_examples(
    stream: bytes, clean_luma_planes: list[np.ndarray], pass_count: int, rng: np.random.Generator
) -> list[tuple[str, Example]]:
    recorder, examples, errors = ExampleRecorder(rng), [], []
    pipeline = Pipeline(
        recorder,
        observer=recorder,
        lookahead_config=LookaheadConfig(LocalConcealer(Method.AUTO, Mode.LIVE), pass_count),
    )
    fragments = (
        event for event in SequentialReader(io.BytesIO(stream)).iter_events() if isinstance(event, Fragment)
    )
    frames = list(prefetch(pipeline.iter_frames(fragments), 4))
    if len(frames) != len(clean_luma_planes):
        return []
    for frame, luma in zip(frames, clean_luma_planes, strict=True):
        errors.append(cv2.norm(frame.planes[0], luma, cv2.NORM_L2SQR) / luma.size)
        for network, decode_index, plane, scale, example in recorder.pending_examples:
            if decode_index == frame.decode_index or (
                decode_index < 0 and np.may_share_memory(plane, frame.planes[0])
            ):
                columns, rows = example["points"].T
                example["area"] *= (rows < luma.shape[0]) & (columns < luma.shape[1])
                padding = [
                    (0, coded - size) for coded, size in zip(scale.full_shape, luma.shape, strict=True)
                ]
                truth = BlendCandidate([np.pad(luma, padding, "edge")])
                example["truth"] = _extract_bands(truth, example["points"], scale).astype(np.float16)
                examples.append((network, example))
    return [
        (name, example | {"stream_error": np.array([np.mean(errors)], np.float32)})
        for name, example in examples
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="directory of source videos")
    parser.add_argument("photos", type=Path, help="directory of source photos")
    parser.add_argument("--out", type=Path, required=True, help="output directory for the examples")
    parser.add_argument(
        "--weights", type=Path, default=weights.WEIGHTS_DIRECTORY, help="directory of the weights"
    )
    parser.add_argument("--videos", type=int, default=100, help="number of clips to generate")
    parser.add_argument(
        "--codec", choices=CODEC_PROBABILITIES, help="codec of all clips (default: a random mix)"
    )
    parser.add_argument("--max-width", type=int, default=1920, help="largest clip width, in pixels")
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    args = parser.parse_args()
    weights.WEIGHTS_DIRECTORY, rng = args.weights, np.random.default_rng(args.seed)
    cv2.setNumThreads(1)
    clip_generator = ClipGenerator(sorted(args.clips.iterdir()), sorted(args.photos.iterdir()), rng)
    sizes = {size: weight for size, weight in SIZE_PROBABILITIES.items() if size[0] <= args.max_width}
    size_probabilities = {size: weight / sum(sizes.values()) for size, weight in sizes.items()}
    args.out.mkdir(parents=True, exist_ok=True)
    for video_index in range(args.videos):
        codec = args.codec or rng.choice(list(CODEC_PROBABILITIES), p=list(CODEC_PROBABILITIES.values()))
        stream = encode_stream(clip_generator.generate_clip(size_probabilities), codec, rng)
        clean_luma_planes = decode_luma_planes(stream)
        examples = [
            named_example
            for pass_count in (1, 1 + (video_index % 4 == 0))
            for named_example in record_examples(
                drop_datagrams(stream, rng), clean_luma_planes, pass_count, rng
            )
        ]
        for example_index, (network, example) in enumerate(examples):
            arrays = {name: np.ascontiguousarray(array) for name, array in example.items()}
            save_file(arrays, args.out / f"{network}-{args.seed}-{video_index}-{example_index}.safetensors")
        print(f"video {video_index}: {len(examples)} examples", flush=True)


if __name__ == "__main__":
    main()
