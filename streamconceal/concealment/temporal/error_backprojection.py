"""Back-projects the error measured at a key frame to the damaged pictures that precede it.

Motion compensation moves a concealment error with the picture and adds nothing to it. The error measured at
the next key frame, warped back along the motion, is therefore the error of each picture since the loss. Only
anchors are tracked, because the pictures between them are predicted from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from streamconceal.concealment.job import LookaheadData, Planes
from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.blending import warp_plane
from streamconceal.concealment.temporal.lookahead_channels import LOOKAHEAD_CHANNEL_COUNT, LookaheadChannel
from streamconceal.concealment.temporal.scale import WorkingScale, is_combed, resize_array, resize_flow
from streamconceal.concealment.temporal.scene_evidence import (
    measure_detail_similarity,
    measure_layout_similarity,
)

_FILTER_SIZE, _FLOW_SIGMA = 5, 4
_MIN_LAYOUT_SIMILARITY, _MIN_DETAIL_SIMILARITY = 0.8, 0.06
_LOST_KEY_FRAME_CONFIDENCE = 0.7
_INTERPOLATION_ERROR = 40
_DILATION_KERNEL = np.ones((3, 3), np.uint8)


@dataclass(eq=False)
class Anchor:
    """A picture that is decoded before all pictures displayed after it, from a lookahead pass."""

    planes: Planes
    time: float
    bit_depth: int
    interlaced: bool
    is_intra: bool
    is_damaged: bool
    uses_full_working_size: bool = False
    """Whether to track motion at the full working size, which gains about 0.1 dB over half that size."""
    corrected_planes: Planes | None = None
    """The drift-corrected planes, if the pass that decoded this anchor had lookahead data."""
    lost: np.ndarray | None = None
    is_possible_scene_cut: bool = False
    """Whether this is a completely lost key frame, or a picture that did not match its references."""
    is_temporally_concealed: bool = False
    is_reconstructed: bool = False
    """Whether `planes` were decoded from a reconstructed picture. The next pass copies their lost pixels."""
    starts_scene: bool = False
    velocity_channels: np.ndarray | None = None
    """The channels `VELOCITY_FROM_B_PICTURE` and `VELOCITY_FROM_PREVIOUS_ANCHOR`, at any size."""
    flow_to_next: np.ndarray | None = None
    """The cached result of `get_flow_to`."""
    loss_history: np.ndarray | None = None
    """Per working pixel: concealed duration, error magnitude, frames since the loss, and lost scene cut."""

    @cached_property
    def scale(self) -> WorkingScale:
        shape = self.planes[0].shape
        if not self.uses_full_working_size:
            return WorkingScale.from_shape_at_half_size(shape, self.bit_depth)
        # Downscaling by a factor of two or more merges the fields.
        working_shape = motion.compute_working_shape(shape, merge_fields=self.interlaced)
        return WorkingScale(shape, working_shape, self.bit_depth)

    @cached_property
    def by_field(self) -> bool:
        return self.interlaced and is_combed(self.planes[0], self.bit_depth)

    def warp_across_anchors(self, plane: np.ndarray, flow: np.ndarray) -> np.ndarray:
        """Warp along a motion chain, which in HD is too coarse to gain from bicubic interpolation."""
        return warp_plane(plane, flow, self.by_field, bilinear=self.planes[0].size >= motion.HD_PIXELS)

    @cached_property
    def downscaled(self) -> np.ndarray:
        return self.scale.downscale_luma(self.planes[0])

    @cached_property
    def lost_fraction(self) -> np.ndarray:
        return (
            np.zeros(self.scale.working_shape, np.float32)
            if self.lost is None
            else self.scale.downscale_mask(self.lost)
        )

    def get_flow_to(self, next_anchor: "Anchor") -> np.ndarray:
        if self.flow_to_next is None:
            self.flow_to_next = motion.estimate_gated_flow(
                self.downscaled, next_anchor.downscaled, _FILTER_SIZE
            )[0]
        return self.flow_to_next

    def start_scene(self, coverage: np.ndarray) -> None:
        """Mark a reconstructed scene cut. `coverage` is 0 where the reconstruction is only interpolated."""
        lost_fraction = self.lost_fraction
        error_magnitude = 1 + _INTERPOLATION_ERROR * (1 - resize_array(coverage, lost_fraction.shape))
        self.starts_scene = True
        self.loss_history = np.dstack(
            [lost_fraction, lost_fraction * error_magnitude, np.zeros_like(lost_fraction), lost_fraction]
        )

    def update_loss_history(self, previous_anchor: "Anchor") -> None:
        """Propagate the loss history of `previous_anchor`, and add the loss of this anchor."""
        if not self.is_damaged:
            return
        lost_fraction, interval = self.lost_fraction, self.time - previous_anchor.time
        history = np.zeros((*lost_fraction.shape, 4), np.float32)
        if previous_anchor.loss_history is not None:
            history = motion.warp(previous_anchor.loss_history, -previous_anchor.get_flow_to(self))
            history = (history + cv2.dilate(history, _DILATION_KERNEL)) / 2
            history[..., 2] += interval
            history *= lost_fraction[..., None] if self.is_intra else 1
        if self.lost is not None:
            history[..., 0] += lost_fraction * interval
            history[..., 1] += lost_fraction * (
                motion.compute_local_mad(self.downscaled, previous_anchor.downscaled, 2 * _FILTER_SIZE + 1)
                + 1
            )
            history[..., 2] *= 1 - lost_fraction
            history[..., 3] = np.maximum(history[..., 3], lost_fraction * self.is_possible_scene_cut)
        self.loss_history = history


@dataclass(frozen=True)
class _KeyFrameResidual:
    """A key frame, and the error that it reveals in the last anchor before it."""

    last_anchor: Anchor
    key_frame: Planes
    flow_to_key_frame: np.ndarray
    error: Planes
    displacement: np.ndarray
    """The error expressed as a flow. It is smooth, so it tolerates small errors in the motion chain."""
    maps: np.ndarray
    """In the coordinates of `last_anchor`: coverage, step count, error, key frame residual, key frame
    uncertainty, concealed duration and error magnitude.
    """
    is_scene_change: bool


@dataclass(frozen=True)
class _MotionChain:
    key_residual: _KeyFrameResidual
    flow_to_last_anchor: np.ndarray
    step_count: int
    accumulated_residual: np.ndarray

    def extend(self, anchor: Anchor, next_anchor: Anchor) -> "_MotionChain":
        step_flow = anchor.get_flow_to(next_anchor)
        step_residual = motion.compute_local_mad(
            anchor.downscaled, motion.warp(next_anchor.downscaled, step_flow), _FILTER_SIZE
        )
        return _MotionChain(
            self.key_residual,
            motion.combine_flows(step_flow, self.flow_to_last_anchor),
            self.step_count + 1,
            step_residual + motion.warp(self.accumulated_residual, step_flow),
        )

    def compute_channels(self, anchor: Anchor) -> dict[LookaheadChannel, np.ndarray | float]:
        key_residual = self.key_residual
        warped_maps = motion.warp_with_zero_border(key_residual.maps, self.flow_to_last_anchor)
        (
            coverage,
            step_count,
            error,
            key_frame_residual,
            key_frame_uncertainty,
            concealed_duration,
            error_magnitude,
        ) = warped_maps.transpose(2, 0, 1)
        history = anchor.loss_history
        assert history is not None
        residual = motion.compute_local_mad(
            anchor.downscaled,
            motion.warp(key_residual.last_anchor.downscaled, self.flow_to_last_anchor),
            _FILTER_SIZE,
        )
        return {
            LookaheadChannel.CHAIN_COVERAGE: coverage,
            LookaheadChannel.CHAIN_LENGTH: np.log1p(step_count + self.step_count),
            LookaheadChannel.CHAIN_RESIDUAL: np.log1p(residual),
            LookaheadChannel.ACCUMULATED_RESIDUAL: np.log1p(self.accumulated_residual),
            LookaheadChannel.KEY_FRAME_ERROR: np.log1p(error),
            LookaheadChannel.KEY_FRAME_RESIDUAL: np.log1p(key_frame_residual),
            LookaheadChannel.KEY_FRAME_UNCERTAINTY: np.log1p(key_frame_uncertainty),
            LookaheadChannel.SCENE_CHANGE: float(key_residual.is_scene_change),
            LookaheadChannel.DURATION_FRACTION: np.minimum(history[..., 0] / (concealed_duration + 0.05), 1),
            LookaheadChannel.ERROR_FRACTION: np.minimum(history[..., 1] / (error_magnitude + 0.05), 1),
            LookaheadChannel.DISPLACEMENT: np.log1p(
                4 * motion.compute_magnitude(motion.warp(key_residual.displacement, self.flow_to_last_anchor))
            ),
        }

    def correct_anchor(self, anchor: Anchor, weight: np.ndarray | None = None) -> Planes:
        planes = []
        for plane, error in zip(anchor.planes, self.key_residual.error, strict=True):
            correction = anchor.warp_across_anchors(error, self.flow_to_last_anchor)
            if weight is not None:
                correction = cv2.multiply(correction, resize_array(weight, plane.shape), dtype=cv2.CV_16S)
            corrected = cv2.add(plane, correction, dtype=cv2.CV_8U if plane.dtype == np.uint8 else cv2.CV_16U)
            planes.append(
                corrected if anchor.bit_depth == 8 else np.minimum(corrected, (1 << anchor.bit_depth) - 1)
            )
        return planes

    def render_pictures(self, anchor: Anchor, fraction: np.ndarray) -> list[Planes]:
        """Return `LookaheadData.pictures`. `fraction` is the part of the displacement accumulated at
        `anchor`.
        """
        key_frame = self.key_residual.key_frame
        flow_to_key_frame = motion.combine_flows(
            self.flow_to_last_anchor, self.key_residual.flow_to_key_frame
        )
        displacement = (
            motion.warp(self.key_residual.displacement, self.flow_to_last_anchor) * fraction[..., None]
        )
        return [
            self.correct_anchor(anchor),
            [warp_plane(plane, displacement, anchor.by_field) for plane in anchor.planes],
            [anchor.warp_across_anchors(plane, flow_to_key_frame) for plane in key_frame],
            key_frame,
        ]


def _estimate_displacement(correct_luma: np.ndarray, damaged_anchor: Anchor) -> np.ndarray:
    """Return the flow from `correct_luma` to `damaged_anchor`.

    The displacement is often below one pixel, so it is measured at the full working size.
    """
    fine_scale = replace(
        damaged_anchor.scale,
        working_shape=motion.compute_working_shape(correct_luma.shape, merge_fields=damaged_anchor.by_field),
    )
    flow = motion.estimate_gated_flow(
        fine_scale.downscale_luma(correct_luma),
        fine_scale.downscale_luma(damaged_anchor.planes[0]),
        2 * _FILTER_SIZE - 1,
    )[0]
    return resize_flow(motion.blur_gaussian(flow, 3), damaged_anchor.scale.working_shape)


def _measure_coded_flow_change(flow: np.ndarray, last_anchor: Anchor, key_frame: Anchor) -> np.ndarray:
    """Return the flow to `key_frame` that the vectors of its leading picture give, minus `flow`."""
    assert key_frame.velocity_channels is not None
    channels = resize_array(key_frame.velocity_channels[..., 3:], flow.shape)
    coded_flow = motion.invert_flow(
        channels[..., :2] * np.float32((last_anchor.time - key_frame.time) / last_anchor.scale.factor)
    )
    confidence = motion.warp(channels[..., 2] ** 2, coded_flow)
    return motion.blur_gaussian((coded_flow - flow) * confidence[..., None], _FLOW_SIGMA) / (
        motion.blur_gaussian(confidence, _FLOW_SIGMA)[..., None] + 0.1
    )


def estimate_motion_to_key_frame(
    previous_anchor: Anchor | None, last_anchor: Anchor, key_frame: Anchor, next_anchor: Anchor | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flow from `last_anchor` to `key_frame`, and its uncertainty.

    The flow is predicted from the adjacent anchors if possible, because a direct measurement includes the
    error.
    """
    measured_flow, interval = last_anchor.get_flow_to(key_frame), key_frame.time - last_anchor.time
    predicted_flows = []
    if previous_anchor is not None and not last_anchor.is_intra:
        step_flow = previous_anchor.get_flow_to(last_anchor)
        predicted_flows.append(
            motion.warp(step_flow, motion.invert_flow(step_flow))
            * np.float32(interval / (last_anchor.time - previous_anchor.time))
        )
    if next_anchor is not None and not next_anchor.is_intra:
        predicted_flows.append(
            motion.warp(key_frame.get_flow_to(next_anchor), measured_flow)
            * np.float32(interval / (next_anchor.time - key_frame.time))
        )
    if not key_frame.is_intra or not predicted_flows:
        return measured_flow, np.zeros(measured_flow.shape[:2], np.float32)
    # Lost regions of the key frame were concealed from the last anchor, and contain the same error.
    intact = motion.blur_gaussian(motion.warp(1 - key_frame.lost_fraction, measured_flow), 1.5)[..., None]
    uncertainty = motion.compute_magnitude(
        predicted_flows[0] - (predicted_flows[1] if len(predicted_flows) > 1 else measured_flow)
    )
    mean_predicted_flow = (predicted_flows[0] + predicted_flows[-1]) / 2
    if key_frame.velocity_channels is not None:
        # Coded vectors are coarse, so they replace the prediction only where the motion changes.
        mean_predicted_flow += (
            _measure_coded_flow_change(mean_predicted_flow, last_anchor, key_frame)
            * (1 - 1 / (1 + motion.blur_gaussian(uncertainty * last_anchor.scale.factor, _FLOW_SIGMA) ** 2))[
                ..., None
            ]
        )
    return measured_flow + (mean_predicted_flow - measured_flow) * intact, uncertainty


def _start_motion_chain(
    previous_anchor: Anchor | None,
    last_anchor: Anchor,
    key_frame: Anchor,
    next_anchor: Anchor | None,
    next_chain: _MotionChain | None,
) -> _MotionChain | None:
    """Start a chain at `key_frame`, or return None if it shows a different scene.

    `next_chain` leads from a damaged `key_frame` to the next key frame.
    """
    assert last_anchor.loss_history is not None
    flow_to_key_frame, uncertainty = estimate_motion_to_key_frame(
        previous_anchor, last_anchor, key_frame, next_anchor
    )
    warped_key = motion.warp(key_frame.downscaled, flow_to_key_frame)
    is_scene_change = measure_layout_similarity(last_anchor.downscaled, warped_key) < _MIN_LAYOUT_SIMILARITY
    # After a lost scene cut the layout cannot match, but the detail received since then must match.
    if is_scene_change and (
        last_anchor.loss_history[..., 3].mean() < 0.1
        or measure_detail_similarity(last_anchor.downscaled, warped_key) < _MIN_DETAIL_SIMILARITY
    ):
        return None
    picture = key_frame.planes
    coverage = 1 - key_frame.lost_fraction
    step_count = np.zeros_like(key_frame.lost_fraction)
    if next_chain is not None:
        channels = next_chain.compute_channels(key_frame)
        residual = np.expm1(channels[LookaheadChannel.CHAIN_RESIDUAL]) / (
            motion.measure_texture(key_frame.downscaled, _FILTER_SIZE) + 2
        )
        confidence = key_frame.lost_fraction * channels[LookaheadChannel.CHAIN_COVERAGE] / (1 + residual**2)
        picture = next_chain.correct_anchor(key_frame, _LOST_KEY_FRAME_CONFIDENCE * confidence)
        coverage = coverage + confidence
        step_count = key_frame.lost_fraction * np.expm1(channels[LookaheadChannel.CHAIN_LENGTH])
    warped_planes = [warp_plane(plane, flow_to_key_frame, key_frame.by_field) for plane in picture]
    error = [
        cv2.subtract(new, old, dtype=cv2.CV_16S)
        for new, old in zip(warped_planes, last_anchor.planes, strict=True)
    ]
    maps = [
        motion.warp_with_zero_border(np.dstack([coverage, step_count]), flow_to_key_frame),
        motion.compute_local_mad(
            last_anchor.downscaled, last_anchor.scale.downscale_luma(warped_planes[0]), _FILTER_SIZE
        ),
        motion.compute_local_mad(
            last_anchor.downscaled,
            motion.warp(key_frame.downscaled, last_anchor.get_flow_to(key_frame)),
            _FILTER_SIZE,
        ),
        uncertainty,
        last_anchor.loss_history[..., :2],
    ]
    key_residual = _KeyFrameResidual(
        last_anchor,
        picture,
        flow_to_key_frame,
        error,
        _estimate_displacement(warped_planes[0], last_anchor),
        np.dstack(maps),
        is_scene_change,
    )
    return _MotionChain(key_residual, np.zeros_like(flow_to_key_frame), 0, np.zeros_like(uncertainty))


@dataclass(frozen=True)
class AnchorAnalysis:
    """The lookahead result for one anchor. `build_lookahead_data` renders its pictures on demand."""

    anchor: Anchor
    next_anchor: Anchor | None
    motion_chain: _MotionChain | None

    def build_lookahead_data(self) -> LookaheadData:
        anchor, next_anchor = self.anchor, self.next_anchor
        channels = self.motion_chain.compute_channels(anchor) if self.motion_chain else {}
        channels[LookaheadChannel.LOST] = anchor.lost_fraction
        if anchor.loss_history is not None:
            concealed_duration, error_magnitude, frames_since_loss, scene_cut_lost = (
                anchor.loss_history.transpose(2, 0, 1)
            )
            channels |= {
                LookaheadChannel.CONCEALED_DURATION: np.log1p(concealed_duration),
                LookaheadChannel.ERROR_MAGNITUDE: np.log1p(error_magnitude),
                LookaheadChannel.FRAMES_SINCE_LOSS: np.log1p(frames_since_loss),
                LookaheadChannel.SCENE_CUT_LOST: scene_cut_lost,
            }
        grid = WorkingScale.from_shape(anchor.scale.full_shape, anchor.bit_depth).grid_shape
        maps = np.zeros((*grid, LOOKAHEAD_CHANNEL_COUNT), np.float32)
        for channel, values in channels.items():
            maps[..., channel] = resize_array(values, grid) if isinstance(values, np.ndarray) else values
        if anchor.lost is not None and next_anchor is not None and not next_anchor.is_intra:
            step_flow = anchor.get_flow_to(next_anchor)
            velocity_scale = np.float32(anchor.scale.factor / (next_anchor.time - anchor.time))
            velocity_to_next = np.dstack(
                [step_flow * velocity_scale, motion.warp(1 - next_anchor.lost_fraction, step_flow)]
            )
            maps[..., LookaheadChannel.VELOCITY_TO_NEXT_ANCHOR : LookaheadChannel.VELOCITY_FROM_B_PICTURE] = (
                resize_array(velocity_to_next, grid)
            )
        if anchor.velocity_channels is not None:
            maps[..., LookaheadChannel.VELOCITY_FROM_B_PICTURE : LookaheadChannel.LOST] = resize_array(
                anchor.velocity_channels, grid
            )
        return LookaheadData(
            maps,
            self.motion_chain.render_pictures(
                anchor, np.asarray(channels[LookaheadChannel.DURATION_FRACTION])
            )
            if self.motion_chain
            else (),
        )


def analyze_anchors(anchors: Sequence[Anchor]) -> dict[Anchor, AnchorAnalysis]:
    """Return an analysis for each damaged anchor among the consecutive `anchors`."""
    analyses, motion_chain = {}, None
    padded = [None, *anchors, None, None]
    for index in reversed(range(len(anchors))):
        anchor = anchors[index]
        previous_anchor, _, next_anchor, anchor_after_next = padded[index : index + 4]
        if anchor.loss_history is None or next_anchor is None or next_anchor.starts_scene:
            motion_chain = None
        elif not next_anchor.is_damaged or (next_anchor.is_intra and next_anchor.lost_fraction.min() < 1):
            motion_chain = _start_motion_chain(
                previous_anchor, anchor, next_anchor, anchor_after_next, motion_chain
            )
        elif motion_chain is not None:
            motion_chain = motion_chain.extend(anchor, next_anchor)
        if anchor.is_damaged:
            analyses[anchor] = AnchorAnalysis(anchor, next_anchor, motion_chain)
    return analyses
