"""Generates training clips from videos and photos, with camera motion, overlays, cuts and fades."""

from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

FRAME_COUNT = 72
SIZE_PROBABILITIES = {
    (256, 192): 0.48,
    (352, 288): 0.3,
    (640, 400): 0.16,
    (1280, 720): 0.055,
    (1920, 1080): 0.005,
}
_MAX_SOURCE_FRAMES = 280


class ClipGenerator:
    def __init__(self, clips: Iterable[Path], photos: Iterable[Path], rng: np.random.Generator) -> None:
        self.rng = rng
        self._clips = [_read_clip(path) for path in clips]
        self._photos = [cv2.imread(str(path)) for path in photos]

    def generate_clip(
        self,
        size_probabilities: Mapping[tuple[int, int], float] = SIZE_PROBABILITIES,
        scene_cut_probability: float = 0.25,
    ) -> list[np.ndarray]:
        """Return `FRAME_COUNT` BGR frames."""
        rng = self.rng
        size = list(size_probabilities)[
            rng.choice(len(size_probabilities), p=list(size_probabilities.values()))
        ]
        frames = self._generate_scene(size, FRAME_COUNT)
        if rng.random() < scene_cut_probability:
            scene_cut_index = int(rng.integers(10, FRAME_COUNT - 10))
            frames[scene_cut_index:] = self._generate_scene(size, FRAME_COUNT - scene_cut_index)
        contrast = np.exp(rng.uniform(-0.4, 0.5))
        frames = [cv2.addWeighted(frame, contrast, frame, 0, 115 * (1 - contrast)) for frame in frames]
        if rng.random() < 0.12:
            frames = self._apply_brightness_change(frames)
        if rng.random() < 0.2:
            self._draw_captions(frames)
        if rng.random() < 0.25:
            grain = (
                rng.normal(0, rng.uniform(1, 3), (size[1] + 64, size[0] + 64, 1)).astype(np.int8).repeat(3, 2)
            )
            for index, (top, left) in enumerate(rng.integers(64, size=(FRAME_COUNT, 2))):
                frames[index] = cv2.add(
                    frames[index], grain[top:, left:][: size[1], : size[0]], dtype=cv2.CV_8U
                )
        return frames

    def _generate_scene(self, size: tuple[int, int], frame_count: int) -> list[np.ndarray]:
        rng, is_real = self.rng, self.rng.random() < 0.68
        frames = (
            self._generate_from_clip(size, frame_count)
            if is_real
            else self._generate_from_photo(size, frame_count)
        )
        for _ in range(rng.choice(4, p=[0.75, 0.15, 0.1, 0] if is_real else [0.1, 0.4, 0.3, 0.2])):
            self._add_moving_object(frames)
        return [cv2.flip(frame, 1) for frame in frames] if rng.random() < 0.5 else frames

    def _generate_trajectory(self, frame_count: int, speed: float) -> np.ndarray:
        """Return one coordinate of a random trajectory: constant drift plus autocorrelated velocity noise."""
        rng, autocorrelation = self.rng, 1 - np.exp(self.rng.uniform(np.log(0.01), np.log(0.4)))
        innovations = rng.normal(0, (1 - autocorrelation**2) ** 0.5, frame_count + 100)
        velocity = np.convolve(innovations, autocorrelation ** np.arange(100), "valid")[:frame_count]
        velocity = cv2.GaussianBlur(velocity[None], (0, 0), rng.uniform(0.3, 2))[0]
        trajectory = np.cumsum(velocity * rng.uniform(0.1, 1) + rng.normal() * rng.uniform(0, 1)) * speed
        return trajectory - trajectory.mean()

    def _generate_camera_transforms(
        self, frame_count: int, size: tuple[int, int], source_shape: tuple[int, ...], speed: float
    ) -> list[np.ndarray]:
        """Return the affine transform from frame to source coordinates for each frame."""
        margin = np.subtract(source_shape[1::-1], size)
        center = np.divide(size, 2) + margin * (
            self.rng.uniform(0.35, 0.65, 2) if speed else self.rng.random(2)
        )
        dx, dy, angles, log_scales = (
            self._generate_trajectory(frame_count, speed * factor) for factor in (1, 0.4, 0.02, 0.0006)
        )
        transforms = []
        for shift, angle, log_scale in zip(
            np.stack([dx, dy], 1) * size[0] / 352, angles, log_scales, strict=True
        ):
            transforms.append(cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), angle, np.exp(log_scale)))
            transforms[-1][:, 2] += center - np.divide(size, 2) + shift
        return transforms

    def _choose_speed(self, static_probability: float) -> float:
        return (
            0
            if self.rng.random() < static_probability
            else float(np.exp(self.rng.uniform(np.log(0.12), np.log(8))))
        )

    def _generate_from_clip(self, size: tuple[int, int], frame_count: int) -> list[np.ndarray]:
        rng, clip = self.rng, self._clips[self.rng.integers(len(self._clips))]
        times = rng.integers(len(clip)) + np.arange(frame_count) * rng.choice([1, 1, 1, 1, 2, 3, -1, -1])
        source_indices = np.abs((times + len(clip) - 1) % (2 * len(clip) - 2) - len(clip) + 1)
        min_scale = max(size[0] / clip[0].shape[1], size[1] / (len(clip[0]) * 2 / 3))
        scale = min_scale * np.exp(rng.uniform(0, np.log(np.clip(1 / min_scale, 1.1, 2.2))))
        frames, camera = [], None
        for index, time in enumerate(source_indices):
            source_frame = cv2.cvtColor(clip[time], cv2.COLOR_YUV2BGR_I420)
            while source_frame.shape[1] >= 2 * scale * clip[0].shape[1]:
                source_frame = cv2.resize(source_frame, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            factor = scale * clip[0].shape[1] / source_frame.shape[1]
            source_frame = cv2.resize(source_frame, None, fx=factor, fy=factor)
            camera = camera or self._generate_camera_transforms(
                frame_count, size, source_frame.shape, self._choose_speed(0.55)
            )
            frames.append(_apply_camera_transform(source_frame, camera[index], size))
        return frames

    def _choose_photo(self, width: float) -> np.ndarray:
        photo = self._photos[self.rng.integers(len(self._photos))]
        scale = width / photo.shape[1]
        return cv2.resize(
            photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        )

    def _generate_from_photo(self, size: tuple[int, int], frame_count: int) -> list[np.ndarray]:
        photo = self._choose_photo(size[0] * self.rng.uniform(1.3, 2.2))
        return [
            _apply_camera_transform(photo, transform, size)
            for transform in self._generate_camera_transforms(
                frame_count, size, photo.shape, self._choose_speed(0.4)
            )
        ]

    def _add_moving_object(self, frames: list[np.ndarray]) -> None:
        """Overlay an elliptical photo region that moves and deforms."""
        rng, (height, width) = self.rng, frames[0].shape[:2]
        side, speed = int(height * rng.uniform(0.15, 0.8)), self._choose_speed(0) * width / 352
        texture = self._choose_photo(side * rng.uniform(2, 4))[side // 4 :, side // 4 :][:side, :side]
        mask = np.zeros((side, side), np.uint8)
        cv2.ellipse(
            mask, ((side / 2, side / 2), side * rng.uniform(0.3, 0.8, 2), rng.uniform(0, 180)), 255, -1
        )
        sprite = np.dstack([texture, cv2.blur(mask, (2, 2))])
        trajectories = [self._generate_trajectory(len(frames), speed * factor) for factor in (1, 0.5)]
        positions = np.stack(trajectories, 1) + rng.random(2) * (width - side, height - side)
        deformations = np.stack([self._generate_trajectory(len(frames), 1) for _ in range(50)], 1).reshape(
            -1, 5, 5, 2
        )
        deformations = np.tanh(deformations / 12) * min(speed * rng.uniform(0.5, 5), side / 12)
        for frame, position, deformation in zip(frames, positions, deformations, strict=True):
            corner = np.clip(position, 0, (width - side, height - side)).astype(int)
            flow = cv2.resize(
                (deformation + corner - position).astype(np.float32),
                (side, side),
                None,
                0,
                0,
                cv2.INTER_CUBIC,
            )
            warped = cv2.remap(sprite, flow, None, cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP)
            background = frame[corner[1] :, corner[0] :][:side, :side]
            alpha = warped[..., 3] / np.float32(255)
            background[:] = cv2.blendLinear(
                np.ascontiguousarray(warped[..., :3]), background, alpha, 1 - alpha
            )

    def _apply_brightness_change(self, frames: list[np.ndarray]) -> list[np.ndarray]:
        rng, times = self.rng, np.arange(FRAME_COUNT)
        flashes = 1 + rng.uniform(0.1, 0.6, FRAME_COUNT) * (rng.random(FRAME_COUNT) < 0.08)
        fade = np.clip(np.abs(times - rng.integers(FRAME_COUNT)) / rng.uniform(15, 70), 0.1, 1)
        gains = flashes if rng.random() < 0.5 else fade
        return [cv2.convertScaleAbs(frame, alpha=gain) for frame, gain in zip(frames, gains, strict=True)]

    def _draw_captions(self, frames: list[np.ndarray]) -> None:
        """Draw a static logo and a scrolling ticker."""
        rng, (height, width) = self.rng, frames[0].shape[:2]
        text, scale = "".join(rng.choice(list("ABCDEFGH abcdefgh 0123456789"), 200)), height / 288
        corner, scroll_speed = (int(rng.uniform(0, 0.7) * width), int(30 * scale)), rng.integers(4) * scale
        for index, frame in enumerate(frames):
            frame[-int(26 * scale) :] = (90, 30, 10)
            for caption, origin in (
                (text[:5], corner),
                (text, (-int(scroll_speed * index), height - int(8 * scale))),
            ):
                cv2.putText(
                    frame,
                    caption,
                    origin,
                    cv2.FONT_HERSHEY_SIMPLEX,
                    0.55 * scale,
                    (240,) * 3,
                    round(scale),
                    cv2.LINE_AA,
                )


def _read_clip(path: Path) -> list[np.ndarray]:
    with av.open(str(path)) as clip:
        return [
            frame.to_ndarray(format="yuv420p") for frame in islice(clip.decode(video=0), _MAX_SOURCE_FRAMES)
        ]


def _apply_camera_transform(source: np.ndarray, camera: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.warpAffine(
        source, camera, size, None, cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, cv2.BORDER_REFLECT
    )
