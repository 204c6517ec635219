"""The two analysis resolutions: the working size for motion, and the cell grid for the fusion network."""

from dataclasses import dataclass

import cv2
import numpy as np

from streamconceal.concealment.job import ConcealmentJob
from streamconceal.concealment.temporal import motion

CELL_SIZE = 8
"""The side of a cell, in working pixels."""
_MIN_COMBED_FRACTION = 0.005


def is_combed(luma: np.ndarray, bit_depth: int) -> bool:
    """Return whether any region shows motion between the fields. Interlaced streams often carry progressive
    content.
    """
    rows = [luma[offset : len(luma) - 4 + offset : 8].astype(np.float32) for offset in range(5)]
    inter_field, intra_field = (
        np.abs(2 * rows[2] - rows[2 - row_step] - rows[2 + row_step]) for row_step in (1, 2)
    )
    margin = cv2.blur(inter_field - intra_field, (32, 2))
    return bool(np.mean(margin > 2 ** (bit_depth - 6)) > _MIN_COMBED_FRACTION)


def resize_array(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape[:2] == shape[:2]:
        return values
    if values.ndim == 3 and values.shape[2] > 4:
        return np.dstack([resize_array(channel, shape) for channel in cv2.split(values)])
    if not (values.shape[0] % (4 * shape[0]) or values.shape[1] % (4 * shape[1])):
        # Only a factor of 2 is vectorized.
        return resize_array(resize_array(values, (values.shape[0] // 2, values.shape[1] // 2)), shape)
    interpolation = cv2.INTER_AREA if values.shape[1] > shape[1] else cv2.INTER_LINEAR
    return cv2.resize(values, (shape[1], shape[0]), interpolation=interpolation)


def resize_flow(flow: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if flow.shape[:2] == shape[:2]:
        return flow
    scale_x, scale_y = motion.compute_flow_scale(shape, flow.shape).tolist()
    return cv2.multiply(resize_array(flow, shape), (scale_x, scale_y, 0, 0))


@dataclass(frozen=True)
class WorkingScale:
    full_shape: tuple[int, ...]
    working_shape: tuple[int, int]
    bit_depth: int
    by_field: bool = False
    """Whether the fields have different capture times and must be warped separately."""

    @classmethod
    def from_shape(
        cls, full_shape: tuple[int, ...], bit_depth: int, *, by_field: bool = False
    ) -> "WorkingScale":
        return cls(
            full_shape, motion.compute_working_shape(full_shape, merge_fields=by_field), bit_depth, by_field
        )

    @classmethod
    def from_shape_at_half_size(cls, full_shape: tuple[int, ...], bit_depth: int) -> "WorkingScale":
        """Return half the working size of a progressive picture, for fast motion tracking between frames."""
        return cls.from_shape(full_shape, bit_depth).half

    @property
    def half(self) -> "WorkingScale":
        return WorkingScale(self.full_shape, motion.compute_half_shape(self.working_shape), self.bit_depth)

    @property
    def grid_shape(self) -> tuple[int, int]:
        return -(-self.working_shape[0] // CELL_SIZE), -(-self.working_shape[1] // CELL_SIZE)

    @property
    def factor(self) -> float:
        """The number of luma pixels per working pixel, horizontally."""
        return self.full_shape[1] / self.working_shape[1]

    def downscale_luma(self, luma: np.ndarray) -> np.ndarray:
        """Return `luma` at the working size, in 8 bits."""
        return cv2.convertScaleAbs(resize_array(luma, self.working_shape), alpha=2.0 ** (8 - self.bit_depth))

    def downscale_mask(self, mask: np.ndarray) -> np.ndarray:
        """Return the fraction of each working pixel that `mask` covers."""
        return resize_array(mask.view(np.uint8) * np.uint8(255), self.working_shape) / np.float32(255)

    def compute_cell_means(self, values: np.ndarray) -> np.ndarray:
        rows, columns = self.grid_shape
        # Downscaling by an integer factor is many times faster.
        if values.shape[:2] == self.working_shape != (rows * CELL_SIZE, columns * CELL_SIZE):
            values = cv2.resize(
                values, (columns * CELL_SIZE, rows * CELL_SIZE), interpolation=cv2.INTER_NEAREST
            )
        return resize_array(values.astype(np.float32, copy=False), self.grid_shape)

    def measure_difference(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the mean absolute difference between `first` and `second` per cell, on a log scale."""
        return np.log1p(self.compute_cell_means(cv2.absdiff(first, second)))

    def measure_detail(self, downscaled: np.ndarray, filter_size: int = 3) -> np.ndarray:
        return self.measure_difference(downscaled, cv2.blur(downscaled, (filter_size, filter_size)))

    def pack_features(self, features: list[np.ndarray | float]) -> np.ndarray:
        result = np.empty((len(features), *self.grid_shape), np.float32)
        for plane, feature in zip(result, features, strict=True):
            plane[:] = feature
        return np.ascontiguousarray(result.transpose(1, 2, 0))


def have_different_field_losses(job: ConcealmentJob) -> bool:
    return job.interlaced and not np.array_equal(job.lost[:-1:2, ::8], job.lost[1::2, ::8])


def select_working_scale(job: ConcealmentJob, *, coarse: bool = False) -> WorkingScale:
    """Return the scale at which to conceal `job`, which must have a reference."""
    nearest = min(job.references, key=lambda reference: abs(reference.time))
    by_field = job.interlaced and is_combed(nearest.image[0], job.bit_depth)
    # Downscaling merges the fields, so a received field provides the motion of a lost field.
    working_shape = motion.compute_working_shape(
        job.lost.shape, merge_fields=by_field or have_different_field_losses(job), coarse=coarse
    )
    return WorkingScale(job.lost.shape, working_shape, job.bit_depth, by_field)


def find_lost_rows(lost: np.ndarray) -> range:
    """Return the rows from the first lost pixel to the last, in complete pairs."""
    lost_rows = np.flatnonzero(lost.any(axis=1))
    return range(lost_rows[0] // 2 * 2, min(lost_rows[-1] // 2 * 2 + 2, len(lost)))
