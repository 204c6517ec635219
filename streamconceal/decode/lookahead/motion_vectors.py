"""Estimates a lost anchor's motion from a B frame that references it (H.264 and MPEG-2 only)."""

import cv2
import numpy as np

from streamconceal.concealment.smooth_fill import interpolate_push_pull
from streamconceal.concealment.temporal import motion
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.frame import get_side_data

EXPORT_OPTIONS = {"flags2": "+export_mvs"}
_CELL_SIZE = 8
_MIN_COVERAGE = 0.03


def _build_flow(vectors: np.ndarray, intact_cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flow in cell units, interpolated where there is no vector, and the vector coverage mask."""
    # FFmpeg exports a zero vector for a partition that does not use this prediction direction.
    vectors = vectors[
        (vectors["w"] + vectors["h"] == 32) | (vectors["motion_x"] != 0) | (vectors["motion_y"] != 0)
    ]
    flow, coverage = np.zeros((*intact_cells.shape, 2), np.float32), np.zeros(intact_cells.shape, np.float32)
    displacements = (
        np.stack([vectors["motion_x"], vectors["motion_y"]], 1)
        / vectors["motion_scale"][:, None]
        / _CELL_SIZE
    )
    # A vector's position is the center of its block, which is a cell boundary if the block spans two cells.
    for dy, dx in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
        rows = ((vectors["dst_y"] + dy) // _CELL_SIZE).clip(0, intact_cells.shape[0] - 1)
        columns = ((vectors["dst_x"] + dx) // _CELL_SIZE).clip(0, intact_cells.shape[1] - 1)
        flow[rows, columns], coverage[rows, columns] = displacements, 1
    coverage *= intact_cells
    return cv2.medianBlur(interpolate_push_pull(flow, coverage), 3), coverage


def estimate_anchor_velocities(
    previous_anchor: DecodedFrame, b_frame: DecodedFrame, anchor: DecodedFrame
) -> np.ndarray | None:
    """Return the velocities from `anchor` to `b_frame` and to `previous_anchor`, each with its coverage.

    Exported vectors have no reference index, so each is assumed to reference the nearest anchor.
    """
    exported = get_side_data(b_frame.av_frame, "MOTION_VECTORS")
    if exported is None or b_frame.header.parity is not None:
        return None
    vectors = exported.to_ndarray()
    lost = (
        b_frame.loss_map.to_pixel_mask()
        if b_frame.loss_map
        else np.zeros(b_frame.buffer.planes[0].shape, bool)
    )
    (past_flow, past_coverage), (future_flow, future_coverage) = (
        _build_flow(vectors[np.sign(vectors["source"]) == direction], ~lost[::_CELL_SIZE, ::_CELL_SIZE])
        for direction in (-1, 1)
    )
    if future_coverage.mean() < _MIN_COVERAGE:
        return None
    flow_to_b_frame = motion.invert_flow(future_flow)
    anchor_velocity = motion.combine_flows(flow_to_b_frame, past_flow) * np.float32(
        _CELL_SIZE * anchor.poc_step / (previous_anchor.extended_poc - anchor.extended_poc)
    )
    b_frame_velocity = flow_to_b_frame * np.float32(
        _CELL_SIZE * anchor.poc_step / (b_frame.extended_poc - anchor.extended_poc)
    )
    coverages = [
        motion.warp(motion.blur_gaussian(coverage, 1), flow_to_b_frame)
        for coverage in (future_coverage, past_coverage)
    ]
    return np.dstack([b_frame_velocity, coverages[0], anchor_velocity, np.minimum(*coverages)])
