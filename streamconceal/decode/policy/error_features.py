"""Extracts the inputs of the error estimator from the frames of the output pass.

The features use pixels, loss maps, headers and lookahead data, but nothing from inside a concealer.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.lookahead_channels import LookaheadChannel
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.frame import crop_plane
from streamconceal.decode.policy.analysis_picture import (
    MAX_CELL_SIZE,
    AnalysisPicture,
    measure_lost_fraction,
    resize_channels,
    stack_channels,
)
from streamconceal.decode.policy.error_history import AnchorHistory, MotionStep, count_frames_between

_LOOKAHEAD_CHANNELS = range(LookaheadChannel.LOST, LookaheadChannel.DISPLACEMENT + 1)
_BLENDED_FEATURE_COUNT = 32
"""The number of leading anchor features that also describe the previous anchor of a B picture."""


@dataclass
class _Anchor:
    """An anchor, with the results that are computed only if a damaged frame needs them."""

    frame: DecodedFrame
    history: AnchorHistory | None = None
    features: np.ndarray | None = None


def _describe_lookahead(frame: DecodedFrame, shape: tuple[int, int]) -> np.ndarray:
    if frame.lookahead_maps is None or frame.correction_magnitude is None:
        return np.zeros((*shape, 2 + len(_LOOKAHEAD_CHANNELS)), np.float32)
    correction = resize_channels(frame.correction_magnitude, shape) / (1 << (frame.bit_depth - 8))
    maps = resize_channels(frame.lookahead_maps[..., _LOOKAHEAD_CHANNELS], shape)
    return stack_channels(shape, 1.0, np.log1p(correction), maps)


def _measure_blockiness(frame: DecodedFrame, shape: tuple[int, int]) -> np.ndarray:
    """Return the mean luma steps across the vertical edges of 8x8 blocks, and across their centers."""
    luma = frame.buffer.planes[0]
    rows = luma[:: max(len(luma) // (4 * shape[0]), 1)].astype(np.float32) / (1 << (frame.bit_depth - 8))
    steps = (np.abs(rows[:, column:-1:8] - rows[:, column + 1 :: 8]) for column in (7, 3))
    return np.concatenate([resize_channels(step, shape) for step in steps], 2)


class ErrorFeatureExtractor:
    """Call `add_frame` for each output frame, in display order. An intact frame is not analyzed."""

    def __init__(self) -> None:
        self._anchors: deque[_Anchor] = deque(maxlen=3)

    def add_frame(self, frame: DecodedFrame) -> np.ndarray | None:
        """Return the features of each cell of `frame`, or None if it is intact."""
        anchor_frame = frame.next_anchor
        if anchor_frame is None or not _have_same_geometry(anchor_frame, frame):
            anchor_frame = frame
        if self._anchors and not _have_same_geometry(self._anchors[-1].frame, frame):
            self._anchors.clear()
        if not self._anchors or self._anchors[-1].frame is not anchor_frame:
            self._anchors.append(_Anchor(anchor_frame))
        return self._extract_features(frame) if frame.is_damaged else None

    def _get_previous_anchor(self) -> _Anchor:
        """Return the anchor before the last, with a history."""
        *earlier_anchors, anchor = self._anchors
        if not earlier_anchors:
            # Without an earlier picture, the evidence is that of a scene cut from black.
            picture = AnalysisPicture(
                np.zeros_like(crop_plane(anchor.frame.buffer.planes[0], anchor.frame.header.geometry)),
                anchor.frame.bit_depth,
            )
            return _Anchor(
                anchor.frame,
                AnchorHistory.from_step(
                    picture, MotionStep.from_pictures(picture, picture, 1), has_baseline=False
                ),
            )
        first, previous = earlier_anchors[0].frame, earlier_anchors[-1]
        if previous.history is None:
            first_picture, picture = map(AnalysisPicture.from_frame, (first, previous.frame))
            step = MotionStep.from_pictures(
                first_picture, picture, count_frames_between(first, previous.frame)
            )
            previous.history = AnchorHistory.from_step(
                picture, step, has_baseline=first is not previous.frame
            )
        return previous

    def _extract_features(self, frame: DecodedFrame) -> np.ndarray:
        previous, anchor = self._get_previous_anchor(), self._anchors[-1]
        assert previous.history
        shape = previous.history.picture.grid_shape
        if anchor.history is None or anchor.features is None:
            anchor.history = previous.history.advance(
                anchor.frame, count_frames_between(previous.frame, anchor.frame)
            )
            anchor.features = stack_channels(
                shape, np.log1p(anchor.history.describe_cells()), _describe_lookahead(anchor.frame, shape)
            )
        step, picture = anchor.history.step, anchor.history.picture
        position = min(count_frames_between(previous.frame, frame) / step.frame_count, 1)
        residuals = [step.residual, np.zeros_like(step.residual)]
        if frame is not anchor.frame:
            picture = AnalysisPicture.from_frame(frame)
            residuals = [
                picture.compare_luma(motion.warp(history.picture.luma, step.flow * np.float32(fraction)))
                for history, fraction in ((previous.history, position), (anchor.history, position - 1))
            ]
        measurements = stack_channels(
            shape,
            measure_lost_fraction(frame, shape),
            position,
            float(frame is anchor.frame),
            float(frame.inherited),
            float(frame.header.uses_temporal_mvp),
            float(frame.header.is_interlaced),
            picture.cell_size / MAX_CELL_SIZE,
            picture.texture,
            _measure_blockiness(frame, shape),
            *residuals,
        )
        change = anchor.features[..., :_BLENDED_FEATURE_COUNT]
        if previous.features is not None:
            change = change - previous.features[..., :_BLENDED_FEATURE_COUNT]
        return stack_channels(
            shape, np.log1p(measurements), anchor.features, change * np.float32(1 - position)
        )


def _have_same_geometry(first: DecodedFrame, second: DecodedFrame) -> bool:
    return first.has_same_format(second) and first.header.geometry.crop == second.header.geometry.crop
