"""Synthesizes training examples for the motion network from video clips, on the training device."""

import math
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streamconceal.concealment.temporal.neural.network import NetworkInput

STORED_SIZE = (384, 640)
MAX_CAMERA_SPEED = 12
"""Upper bound, in pixels per frame, of the standard deviation of the synthetic camera's velocity."""


def read_clip(max_frame_count: int, path: Path) -> np.ndarray:
    capture = cv2.VideoCapture(str(path))
    frames: list[np.ndarray] = []
    while len(frames) < max_frame_count and (frame := capture.read()[1]) is not None:
        frame = cv2.transpose(frame) if frame.shape[0] > frame.shape[1] else frame
        method = cv2.INTER_AREA if frame.shape[0] > STORED_SIZE[0] else cv2.INTER_CUBIC
        frame = cv2.cvtColor(cv2.resize(frame, STORED_SIZE[::-1], interpolation=method), cv2.COLOR_BGR2YCrCb)
        # A repeated frame would show motion that stops for no reason.
        if not frames or cv2.norm(frame, frames[-1], cv2.NORM_L1) > 0.05 * frame.size:
            frames.append(frame)
    return np.stack(frames).transpose(0, 3, 1, 2)


class SyntheticExamples:
    def __init__(
        self, clips: list[np.ndarray], batch_size: int, crop_size: tuple[int, int], device: torch.device
    ) -> None:
        self.crop_size = crop_size
        self.batch_size, self.device = batch_size, device
        self.frames = torch.cat([torch.from_numpy(clip).to(device) for clip in clips])
        self.lengths = torch.tensor([len(clip) for clip in clips], device=device)
        self.starts = self.lengths.cumsum(0) - self.lengths
        weights = self.lengths.float().sqrt()
        self.cumulative_weights = weights.cumsum(0) / weights.sum()
        self.y, self.x = torch.meshgrid(
            *(torch.arange(side, device=device) - side / 2 for side in self.crop_size), indexing="ij"
        )

    def draw_uniform(self, low: float = 0.0, high: float = 1.0, dimensions: int = 2) -> Tensor:
        return torch.rand(self.batch_size, *[1] * (dimensions - 1), device=self.device) * (high - low) + low

    def draw_times(self) -> Tensor:
        """Return the target's time, 0, and three reference times, distributed as in the decoder."""
        draw = self.draw_uniform
        distance = torch.where(draw() < 0.45, 1, torch.where(draw() < 0.85, draw(2, 5), draw(5, 9)).floor())
        baseline = torch.where(draw() < 0.8, (0.6 * distance).round(), distance).clamp(min=1)
        past = torch.cat(
            [distance, distance + baseline, distance + 3 * baseline - baseline * (draw() < 0.8)], 1
        )
        nearest = torch.where(draw() < 0.7, 1, draw(2, 4).floor())
        both = torch.cat([nearest, -nearest - draw(0, 1.7).square().floor(), nearest + 1], 1)
        return functional.pad(torch.where(draw() < 0.72, past, both), (1, 0))

    def draw_trajectory(self, times: Tensor, speed: Tensor) -> Tensor:
        velocity, acceleration = (torch.randn_like(speed) for _ in range(2))
        jitter = torch.randn_like(times) * self.draw_uniform() ** 6 * 0.7
        return (
            speed * (velocity * times + acceleration * self.draw_uniform() ** 2 * 0.15 * times**2 + jitter)
        )[..., None, None]

    def sample_layer(self, times: Tensor, static_probability: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return frames of a random clip under synthetic camera motion, and their pixel coordinates."""
        draw = self.draw_uniform
        clip = torch.searchsorted(self.cumulative_weights, draw(0, 0.9999))
        step = torch.where(draw() < 0.75, 1, 2) * torch.where(draw() < 0.5, 1, -1)
        last = self.lengths[clip] - 1
        index = (draw() * last).long() + (times * step).long()
        index = self.starts[clip] + (last - (last - index.abs()).abs()).clamp(min=0)
        speed = draw(math.log(0.15), math.log(MAX_CAMERA_SPEED)).exp() * (draw() > static_probability)
        shift_x, shift_y, zoom, angle = (
            self.draw_trajectory(times, speed * factor) for factor in (1, 0.5, 0.0015, 0.001)
        )
        x, y = (
            (self.x - angle * self.y) * zoom.exp() + shift_x,
            (self.y + angle * self.x) * zoom.exp() + shift_y,
        )
        scale = draw(math.log(0.9), math.log(1.7), 4).exp()
        axes = [
            (
                values * scale * (draw(-1, 1, 4).sign() if axis else 1)
                + draw(-0.45, 0.45, 4) * (stored - crop * scale)
            )
            * 2
            / stored
            for axis, (values, stored, crop) in enumerate(
                zip((y, x), STORED_SIZE, self.crop_size, strict=True)
            )
        ]
        grid = torch.stack(axes[::-1], -1).flatten(0, 1)
        images = functional.grid_sample(
            self.frames[index.flatten()].float(), grid, "bicubic", "reflection", align_corners=False
        )
        return images.unflatten(0, (-1, 4)) / 255, x, y

    def draw_valid_mask(self) -> Tensor:
        rows, columns = self.crop_size[0] // 16, self.crop_size[1] // 16
        address = torch.arange(rows * columns, device=self.device) / (rows * columns)
        start = self.draw_uniform(-0.25, 0.95)
        end = torch.where(self.draw_uniform() < 0.75, 2, start.clamp(min=0) + self.draw_uniform(0.05, 0.3))
        lost = ((address >= start) & (address < end)).view(-1, 1, rows, columns)
        return functional.interpolate(1 - lost.float(), scale_factor=16)

    def add_static_overlays(self, images: Tensor, still: Tensor) -> Tensor:
        """Add a caption cut from `still`, either opaque or as thin strokes, and letterbox bars."""
        draw, (height, width) = partial(self.draw_uniform, dimensions=5), self.crop_size
        box = ((self.x - draw(-0.5, 0.5) * width).abs() < draw(10, 150)) & (
            (self.y - draw(-0.5, 0.5) * height).abs() < draw(5, 30)
        )
        strokes = torch.sin(still[:, :, :1] * draw(20, 90)) > 0.4
        ink = torch.cat([draw(0.6, 1), draw(0.4, 0.6), draw(0.4, 0.6)], 2)
        images = torch.where(box & (draw() < 0.15), still, images)
        images = torch.where(box & strokes & (draw() < 0.12), ink, images)
        bars = torch.where(draw() < 0.6, self.y.abs() / height, self.x.abs() / width) > draw(0.35, 0.48)
        black = torch.cat([draw(0, 0.07), draw(0.5, 0.5), draw(0.5, 0.5)], 2)
        return torch.where(bars & (draw() < 0.08), black, images)

    def generate_batch(self) -> NetworkInput:
        """Return a batch whose `target` is intact, since the network ignores its invalid pixels."""
        draw, times = self.draw_uniform, self.draw_times()
        images = self.sample_layer(times, 0.45)[0]
        foreground, x, y = self.sample_layer(times, 0.15)
        x, y = x - draw(-0.4, 0.4, 4) * self.crop_size[1], y - draw(-0.4, 0.4, 4) * self.crop_size[0]
        radius = torch.hypot((x + draw(-0.7, 0.7, 4) * y) / draw(12, 90, 4), y / draw(12, 90, 4))
        alpha = ((1 - radius + 0.15 * torch.sin(x * draw(0, 0.15, 4) + y * draw(0, 0.15, 4))) * 40).clamp(
            0, 1
        )
        images = torch.lerp(images, foreground, (alpha * (draw(0, 1, 4) < 0.4))[:, :, None])
        images = self.add_static_overlays(images, foreground[:, :1])
        gain = draw(-0.3, 0.35, 5).exp() * torch.cat(
            [torch.ones_like(draw(0, 1, 5)), draw(-1, 1, 5).sign(), draw(-1, 1, 5).sign()], 2
        )
        images = (images - 0.5) * gain + 0.5
        fade = 1 + (times * draw(-0.04, 0.04) * (draw() < 0.06))[..., None, None, None]
        noise = torch.randn_like(images[:, :, :1]) * draw(0, 1, 5) ** 4 * 0.008
        images = torch.cat([images[:, :, :1] * fade + noise, images[:, :, 1:]], 2).clamp(0, 1)
        availability = draw()
        present = torch.cat([availability > -1, availability > 0.04, availability > 0.12], 1)
        references = torch.where(present[..., None, None, None], images[:, 1:], images[:, 1:2])
        return NetworkInput(images[:, 0], self.draw_valid_mask(), references, times[:, 1:], present.float())
