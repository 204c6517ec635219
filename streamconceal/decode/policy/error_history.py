"""Accumulates evidence of error from anchor to anchor, along the optical flow.

Inter prediction moves an error with the picture content, so what was measured at a loss describes the same
content in every frame up to the next key frame.
"""

from typing import NamedTuple, Self

import cv2
import numpy as np

from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.scale import resize_flow
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.policy.analysis_picture import (
    MAX_CELL_SIZE,
    AnalysisPicture,
    measure_lost_fraction,
    resize_channels,
    stack_channels,
)

_MAX_INTERVAL_FRAMES = 50
_RECENT_LOSS_DECAY = 0.3
_FLAG_VALUE = 3.0

# The channels of the history.
_COVERAGE = np.s_[..., 0:1]
_RECENT_COVERAGE = np.s_[..., 1:2]
_CHANGE_SINCE_LOSS = np.s_[..., 2:5]
_CHANGE_AFTER_LOSS = np.s_[..., 5:8]
_FRAMES_SINCE_LOSS = np.s_[..., 8:9]
_LOSS_EVIDENCE = np.s_[..., 9:32]
_ACCUMULATORS = np.s_[..., :32]
_BASELINE = np.s_[..., 32:40]
"""The texture and the motion before the first loss."""
_CHANNEL_COUNT = 40


def count_frames_between(earlier: DecodedFrame, later: DecodedFrame) -> float:
    return min(max((later.extended_poc - earlier.extended_poc) / later.poc_step, 1), _MAX_INTERVAL_FRAMES)


def _compute_length(vectors: np.ndarray) -> np.ndarray:
    return motion.compute_magnitude(vectors)[..., None]


class MotionStep(NamedTuple):
    """The change from one anchor to the next. All arrays except `flow` are per cell."""

    frame_count: float
    flow: np.ndarray
    """From the later anchor to the earlier one."""
    velocity: np.ndarray
    difference: np.ndarray
    residual: np.ndarray
    """The difference after motion compensation."""

    @classmethod
    def from_pictures(cls, previous: AnalysisPicture, picture: AnalysisPicture, frame_count: float) -> Self:
        estimator = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_ULTRAFAST)
        estimator.setFinestScale(1)
        flow = estimator.calc(picture.luma, previous.luma, np.zeros((*picture.luma.shape, 2), np.float32))
        return cls(
            frame_count,
            flow,
            picture.compute_cell_means(flow) * np.float32(MAX_CELL_SIZE / picture.cell_size / frame_count),
            picture.compare_luma(previous.luma),
            picture.compare_luma(motion.warp(previous.luma, flow)),
        )

    def describe_motion(self) -> np.ndarray:
        roughness = self.velocity - cv2.blur(self.velocity, (3, 3))
        return np.concatenate([self.residual, _compute_length(self.velocity), _compute_length(roughness)], 2)


class AnchorHistory(NamedTuple):
    """The evidence at one anchor."""

    picture: AnalysisPicture
    step: MotionStep
    is_damaged: bool
    origin_luma: np.ndarray
    """The last intact anchor."""
    flow_to_origin: np.ndarray
    channels: np.ndarray
    acceleration: np.ndarray
    has_baseline: bool
    """False if the loss directly follows the first anchor, until a later anchor is completely received."""

    @classmethod
    def from_step(cls, picture: AnalysisPicture, step: MotionStep, *, has_baseline: bool) -> Self:
        """Return the history of an intact anchor."""
        rows, columns = picture.grid_shape
        # Each warp blurs the channels, so they have twice the resolution of the cell grid.
        channels = np.zeros((2 * rows, 2 * columns, _CHANNEL_COUNT), np.float32)
        acceleration = np.zeros((rows, columns, 1), np.float32)
        return cls(
            picture, step, False, picture.luma, np.zeros_like(step.flow), channels, acceleration, has_baseline
        )

    def advance(self, frame: DecodedFrame, frame_count: float) -> "AnchorHistory":
        """Return the history of the anchor `frame`, which follows this one after `frame_count` frames."""
        picture, shape = AnalysisPicture.from_frame(frame), self.channels.shape[:2]
        step = MotionStep.from_pictures(self.picture, picture, frame_count)
        acceleration = _compute_length(step.velocity - self.step.velocity)
        lost = measure_lost_fraction(frame, shape)
        if self.is_damaged:
            origin_luma, flow_to_origin = (
                self.origin_luma,
                motion.combine_flows(step.flow, self.flow_to_origin),
            )
            channels = _warp_channels(self.channels, resize_flow(step.flow, shape))
            if not frame.inherited:
                channels[_ACCUMULATORS] *= lost
        else:
            origin_luma, flow_to_origin, channels = self.picture.luma, step.flow, np.zeros_like(self.channels)
            channels[_BASELINE] = resize_channels(self._describe_baseline(self.step), shape)
        if not (self.has_baseline or frame.loss_map):
            channels[_BASELINE] = resize_channels(self._describe_baseline(step), shape)
        change = resize_channels(np.concatenate([step.residual, acceleration], 2), shape)
        channels[_CHANGE_SINCE_LOSS] += channels[_COVERAGE] * change
        channels[_CHANGE_AFTER_LOSS] += channels[_RECENT_COVERAGE] * change
        channels[_FRAMES_SINCE_LOSS] += channels[_COVERAGE] * frame_count
        channels[_COVERAGE] = np.maximum(channels[_COVERAGE], lost)
        channels[_RECENT_COVERAGE] = np.maximum(_RECENT_LOSS_DECAY * channels[_RECENT_COVERAGE], lost)
        if frame.loss_map:
            channels[_LOSS_EVIDENCE] += lost * resize_channels(
                self._describe_loss(frame, picture, step), shape
            )
        return AnchorHistory(
            picture,
            step,
            frame.is_damaged,
            origin_luma,
            flow_to_origin,
            channels,
            acceleration,
            self.has_baseline or not frame.loss_map,
        )

    def _describe_baseline(self, step: MotionStep) -> np.ndarray:
        return np.concatenate([self.picture.texture, step.difference, step.describe_motion()], 2)

    def _describe_loss(self, frame: DecodedFrame, picture: AnalysisPicture, step: MotionStep) -> np.ndarray:
        """Return the evidence of how wrong the concealed part of the next anchor, `frame`, is."""
        # The received part shows whether the scene or its motion has changed.
        received = 1 - measure_lost_fraction(frame, picture.grid_shape)
        received_values = np.concatenate([step.residual, picture.texture[..., 1:]], 2) * received
        received_means = received_values.sum((0, 1)) / max(received.sum(), 0.5)
        mismatch = received_means[1] / (received_means[2] + 1)
        return stack_channels(
            picture.grid_shape,
            step.frame_count,
            _FLAG_VALUE * frame.resets_decoder,
            _FLAG_VALUE * (frame.header.slice_type == "I" and not frame.is_completely_lost),
            _FLAG_VALUE * frame.is_completely_lost,
            _FLAG_VALUE * float(mismatch) ** 2,
            _FLAG_VALUE * (frame.method == "reconstructed"),
            _FLAG_VALUE * float(1 - received.mean()),
            # After a scene cut, a region that is flat or that resembles the previous picture is wrong.
            mismatch * np.maximum(received_means[2] - picture.texture[..., 1:], 0),
            received_means[0] ** 2 / (4 * step.residual[..., :1] + 12),
            *received_means.tolist(),
            step.difference,
            step.residual,
            step.residual[..., :1] ** 2 / 16,
            self.step.describe_motion() * np.float32(step.frame_count / self.step.frame_count**0.5),
            np.maximum(self.picture.texture - picture.texture, 0),
        )

    def describe_cells(self) -> np.ndarray:
        """Return non-negative measurements per cell."""
        picture = self.picture
        channels = _halve_channels(self.channels)
        return stack_channels(
            picture.grid_shape,
            channels,
            channels[_CHANGE_SINCE_LOSS] / (channels[_FRAMES_SINCE_LOSS] + 1),
            self.step.difference,
            self.step.describe_motion(),
            self.step.frame_count,
            self.acceleration,
            picture.texture,
            picture.compare_luma(self.origin_luma),
            picture.compare_luma(motion.warp(self.origin_luma, self.flow_to_origin)),
            _compute_length(picture.compute_cell_means(self.flow_to_origin)) / picture.cell_size,
            float(self.is_damaged),
        )


def _warp_channels(channels: np.ndarray, flow: np.ndarray) -> np.ndarray:
    # OpenCV interpolates at most four channels at a time.
    groups = np.split(channels, channels.shape[2] // 4, 2)
    return np.concatenate([motion.warp(np.ascontiguousarray(group), flow) for group in groups], 2)


def _halve_channels(channels: np.ndarray) -> np.ndarray:
    rows = channels[::2] + channels[1::2]
    return (rows[:, ::2] + rows[:, 1::2]) / 4
