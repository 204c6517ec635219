"""The input format of the spatial methods: float32 planes from 0 to 1, each with a loss mask."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from streamconceal.concealment.job import ConcealmentJob
from streamconceal.concealment.spatial.method_selector import WorkloadSize
from streamconceal.concealment.spatial.tiles import find_boundary_pixels, plan_predictor_tiles


class NormalizedPlanes:
    """The planes of a job. Each method replaces `planes`. Combed fields become separate planes."""

    def __init__(self, job: ConcealmentJob) -> None:
        self._job = job
        self._peak = np.float32((1 << job.bit_depth) - 1)
        field_count = 2 if job.interlaced and _is_combed(job) else 1
        self._plane_slices = [
            (plane_index, slice(parity, None, field_count))
            for plane_index in range(len(job.planes))
            for parity in range(field_count)
        ]
        self.masks = [job.get_plane_mask(plane_index)[rows] for plane_index, rows in self._plane_slices]
        self.planes = [
            job.planes[plane_index][rows] * ~lost / self._peak
            for (plane_index, rows), lost in zip(self._plane_slices, self.masks, strict=True)
        ]
        self.has_loss = bool(job.lost.any())

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(self.planes, self.masks, strict=True)

    @property
    def luma(self) -> tuple[np.ndarray, np.ndarray]:
        return self.planes[0], self.masks[0]

    @cached_property
    def window_sample_count(self) -> int:
        luma_count = sum(self.planes[0][tile.window].size for tile in plan_predictor_tiles(self.masks[0])[1])
        return self._scale_to_all_planes(luma_count)

    def measure_workload(self, denoise: bool) -> WorkloadSize:
        lost = self.masks[0]
        counts = np.count_nonzero(find_boundary_pixels(lost, 1)), np.count_nonzero(lost), lost.size * denoise
        return WorkloadSize(
            self.window_sample_count, *(self._scale_to_all_planes(int(count)) for count in counts)
        )

    def to_integer_planes(self, *, keep_received: bool) -> list[np.ndarray]:
        planes = [plane.copy() for plane in self._job.planes]
        for (plane_index, rows), (values, lost) in zip(self._plane_slices, self, strict=True):
            # A subsampled plane can be completely lost although some luma was received.
            levels = np.rint((np.full_like(values, 0.5) if lost.all() else values.clip(0, 1)) * self._peak)
            np.copyto(
                planes[plane_index][rows], levels, casting="unsafe", where=lost if keep_received else True
            )
        return planes

    def _scale_to_all_planes(self, luma_count: int) -> int:
        return luma_count * sum(plane.size for plane in self.planes) // self.planes[0].size


def _is_combed(job: ConcealmentJob) -> bool:
    """Return whether adjacent rows differ more than consecutive rows of the same field."""
    luma, received = job.planes[0][:, ::8].astype(np.int32), ~job.lost[:, ::8]
    all_received = received[:-2] & received[1:-1] & received[2:]
    inter_field, intra_field = (
        np.abs(rows - luma[:-2])[all_received].sum() for rows in (luma[1:-1], luma[2:])
    )
    return bool(inter_field > intra_field)
