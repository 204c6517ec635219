"""Finds the first corrupt block of a slice that has a gap at an unknown position.

After a gap, the decoder parses unrelated bits for some blocks before it detects an error. Those blocks differ
from the neighboring picture by more than is typical for that region.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from streamconceal.bitstream.geometry import BLOCK_SIZE
from streamconceal.concealment.temporal import motion

# On a log scale: the margin by which a block's score must exceed the typical score, and the total excess that
# a run of blocks needs if the decoder reported no error.
_ANOMALY_MARGIN = 0.4
_MIN_TOTAL_ANOMALY = 10.0
# A decoder rarely parses unrelated bits for more coding tree units (CTUs) or macroblocks than this before it
# fails. Earlier blocks need a larger anomaly, because motion, as in a face, also raises their scores.
_TYPICAL_CORRUPT_CTUS = 60
_DISTANT_BLOCK_MARGIN = 1.0


def _compute_block_means(values: np.ndarray) -> np.ndarray:
    bottom_padding, right_padding = (-side % BLOCK_SIZE for side in values.shape)
    padded = cv2.copyMakeBorder(
        values.astype(np.float32), 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE
    )
    return cv2.resize(padded, None, fx=1 / BLOCK_SIZE, fy=1 / BLOCK_SIZE, interpolation=cv2.INTER_AREA)


def _measure_motion_residual(picture: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the log of the mean absolute residual per block, after compensation with a smoothed flow."""
    size = motion.compute_working_shape(picture.shape, merge_fields=True)[::-1]
    downscaled, downscaled_reference = (
        cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in (picture, reference)
    )
    flow = motion.blur_gaussian(
        motion.estimate_flow(downscaled, downscaled_reference), 2
    ) * motion.compute_flow_scale(picture.shape, downscaled.shape)
    aligned = motion.warp(reference, cv2.resize(flow, picture.shape[::-1]))
    return np.log(_compute_block_means(cv2.absdiff(picture, aligned)) + 1)


def _measure_blockiness(luma: np.ndarray) -> np.ndarray:
    vertical_gradient = cv2.absdiff(luma, np.roll(luma, 1, axis=0))
    is_block_edge = (np.arange(len(luma)) % BLOCK_SIZE == 0)[:, None]
    return (
        np.log(
            (_compute_block_means(vertical_gradient * is_block_edge) * BLOCK_SIZE + 2)
            / (_compute_block_means(vertical_gradient) + 2)
        )
        / 2
    )


def _compute_anomaly_scores(
    luma: np.ndarray, neighbors: Sequence[np.ndarray], decoded_blocks: np.ndarray
) -> np.ndarray:
    if not neighbors:
        return _measure_blockiness(luma)
    decoded_pixels = decoded_blocks.repeat(BLOCK_SIZE, 0).repeat(BLOCK_SIZE, 1)[
        : luma.shape[0], : luma.shape[1]
    ]
    residual = _measure_motion_residual(np.where(decoded_pixels, luma, neighbors[0]), neighbors[0])
    if len(neighbors) < 2:
        return residual - np.log(_compute_block_means(motion.measure_texture(neighbors[0], 5)) + 1) / 2
    typical_residual = _measure_motion_residual(neighbors[0], neighbors[1])
    return residual - (typical_residual + cv2.dilate(typical_residual, np.ones((3, 3), np.uint8))) / 2


def find_corruption_start(
    luma_planes: Sequence[np.ndarray],
    bit_depth: int,
    coding_order: np.ndarray,
    block_range: range,
    *,
    has_decode_error: bool,
    ctb_size: int = BLOCK_SIZE,
) -> int:
    """Return the coding order index of the first corrupt block in `block_range`, or `block_range.stop`.

    `luma_planes` contains the picture and up to two neighbors, nearest first. `has_decode_error` means that
    decoding failed at the end of `block_range`.
    """
    if not block_range:
        return block_range.stop
    luma, *neighbors = (cv2.convertScaleAbs(plane, alpha=2.0 ** (8 - bit_depth)) for plane in luma_planes)
    decoded_blocks = coding_order < block_range.stop
    anomaly_scores = _compute_anomaly_scores(luma, neighbors, decoded_blocks)
    candidate_blocks = decoded_blocks & (coding_order >= block_range.start)
    # Most of the picture may be corrupt, so the lowest scores also bound the typical score.
    low_score, typical_score = np.quantile(anomaly_scores[decoded_blocks], (0.03, 0.4))
    excess = (
        np.minimum(anomaly_scores[candidate_blocks] - min(typical_score, low_score + 1), 2) - _ANOMALY_MARGIN
    )
    indices = coding_order[candidate_blocks] - block_range.start
    suffix_sums, suffix_counts = (
        np.cumsum(np.bincount(indices, weights, len(block_range))[::-1])[::-1] for weights in (excess, None)
    )
    if has_decode_error:
        typical_count = _TYPICAL_CORRUPT_CTUS * (ctb_size // BLOCK_SIZE) ** 2
        suffix_sums = suffix_sums - _DISTANT_BLOCK_MARGIN * (suffix_counts - typical_count).clip(0)
    start = int(suffix_sums.argmax())
    if suffix_sums[start] > (0 if has_decode_error else max(_MIN_TOTAL_ANOMALY, coding_order.size / 100)):
        return block_range.start + start
    # After a decode error, at least the last decoded block is corrupt.
    return (
        int(coding_order[candidate_blocks].max(initial=block_range.start))
        if has_decode_error
        else block_range.stop
    )
