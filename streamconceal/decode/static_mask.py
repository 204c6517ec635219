"""Predicts the regions without motion in a picture that has not been decoded yet."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

import numpy as np

from streamconceal.bitstream.model import CodedFrame
from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.scale import WorkingScale, resize_array
from streamconceal.decode.decoded_frame import DecodedFrame

_MIN_MOTION_SPEED = 0.15
"""The threshold in pixels per frame, at half the working size."""
_MAX_MOVING_FRACTION = 0.5
_FRAME_DISTANCE = 4


class MotionHypothesis(Enum):
    """The motion that replacement slices assign to a lost region."""

    PREDICTED = auto()
    """Zero where the neighboring frames are static, and the collocated motion elsewhere."""
    COLLOCATED = auto()
    ZERO = auto()


def predict_static_mask(
    coded_frame: CodedFrame[Any],
    neighbor_frames: Iterable[DecodedFrame],
    hypothesis: MotionHypothesis,
    shape: tuple[int, ...],
) -> np.ndarray:
    if hypothesis is not MotionHypothesis.PREDICTED:
        return np.full(shape, hypothesis is MotionHypothesis.ZERO)
    received_frames = [
        frame
        for frame in neighbor_frames
        if frame.header.geometry == coded_frame.header.geometry and not frame.is_completely_lost
    ]
    received_frames = sorted(
        received_frames, key=lambda frame: abs(frame.extended_poc - coded_frame.reference_state.extended_poc)
    )[: _FRAME_DISTANCE + 1]
    if len(received_frames) < 2:
        return np.zeros(shape, bool)
    received_frames[0].finish_correction()
    received_frames[-1].finish_correction()
    scale = WorkingScale.from_shape_at_half_size(
        received_frames[0].buffer.planes[0].shape, received_frames[0].bit_depth
    )
    flow, _ = motion.estimate_gated_flow(
        scale.downscale_luma(received_frames[0].buffer.planes[0]),
        scale.downscale_luma(received_frames[-1].buffer.planes[0]),
        5,
    )
    frame_distance = (
        abs(received_frames[0].extended_poc - received_frames[-1].extended_poc) / coded_frame.poc_step
    )
    return (
        resize_array(
            (motion.compute_magnitude(flow) > _MIN_MOTION_SPEED * frame_distance).astype(np.float32), shape
        )
        < _MAX_MOVING_FRACTION
    )
