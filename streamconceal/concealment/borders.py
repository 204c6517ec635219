"""Finds letterbox and pillarbox bars, so that concealment neither erases them nor extends them inward."""

from dataclasses import dataclass, replace

import numpy as np

from streamconceal.concealment.job import ConcealmentJob, Planes

_MAX_BLACK_LEVEL = 22
_MIN_BLACK_FRACTION = 0.85
"""A bar may contain a logo."""
_MAX_BLACK_FRACTION_INSIDE = 0.5
_MAX_EDGE_WIDTH = 4
_MAX_BAR_FRACTION = 0.4
_SAMPLE_COUNT, _MIN_SAMPLE_COUNT = 64, 8
_MAX_BAR_DEVIATION = 2


def _measure_bar(luma: np.ndarray, lost: np.ndarray | None, black_level: int) -> int:
    """Return the number of black rows at the top of `luma`, or 0 if they do not end at a straight edge."""
    samples = np.s_[: int(len(luma) * _MAX_BAR_FRACTION), :: max(luma.shape[1] // _SAMPLE_COUNT, 1)]
    is_black = luma[samples] <= black_level
    is_received = np.ones_like(is_black) if lost is None else ~lost[samples]
    counts = is_received.sum(1)
    fractions = np.where(
        counts >= _MIN_SAMPLE_COUNT, (is_black & is_received).sum(1) / np.maximum(counts, 1), np.nan
    )
    row_count = int(np.cumprod(fractions >= _MIN_BLACK_FRACTION).sum())
    has_edge = (fractions[row_count : row_count + _MAX_EDGE_WIDTH] < _MAX_BLACK_FRACTION_INSIDE).any()
    return row_count if has_edge else 0


def _get_side_views(plane: np.ndarray) -> list[np.ndarray]:
    """Return views of `plane` that have its top, bottom, left and right side first."""
    return [plane, plane[::-1], plane.T, plane.T[::-1]]


@dataclass(frozen=True)
class Borders:
    widths: tuple[int, ...]
    """The top, bottom, left and right bar, in luma pixels."""
    source: Planes
    """Planes that contain the bars."""

    def _get_padding(self, shape: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int]]:
        row_step, column_step = (
            round(luma_size / size) for luma_size, size in zip(self.source[0].shape, shape, strict=True)
        )
        top, bottom, left, right = self.widths
        return (top // row_step, bottom // row_step), (left // column_step, right // column_step)

    def _replicate_edges(self, plane: np.ndarray) -> np.ndarray:
        padding = (top, bottom), (left, right) = self._get_padding(plane.shape)
        return np.pad(plane[top : len(plane) - bottom, left : plane.shape[1] - right], padding, "edge")

    def remove(self, job: ConcealmentJob) -> ConcealmentJob:
        """Return `job` with the edges of the active picture in place of the bars."""
        return replace(
            job, planes=list(map(self._replicate_edges, job.planes)), lost=self._replicate_edges(job.lost)
        )

    def restore(self, job: ConcealmentJob, planes: Planes) -> Planes:
        """Return `planes` with the received bars of `job`, and with its lost bars taken from `source`."""
        results = [plane.copy() for plane in planes]
        for index, result in enumerate(results):
            rows, columns = self._get_padding(result.shape)
            views = map(
                _get_side_views, (result, job.get_plane_mask(index), self.source[index], job.planes[index])
            )
            for width, target, lost, source, received in zip((*rows, *columns), *views, strict=True):
                target[:width] = np.where(lost[:width], source[:width], received[:width])
        return results


def _find_received_borders(job: ConcealmentJob, black_level: int) -> Borders | None:
    widths = tuple(
        _measure_bar(luma, lost, black_level)
        for luma, lost in zip(_get_side_views(job.planes[0]), _get_side_views(job.lost), strict=True)
    )
    if not any(widths):
        return None
    side = int(np.argmax(widths))
    source = []
    for index, plane in enumerate(job.planes):
        values = _get_side_views(plane)[side][0][~_get_side_views(job.get_plane_mask(index))[side][0]]
        # The first plane of an RGB image can be black where the image is not.
        if not values.size or values.std() > _MAX_BAR_DEVIATION << job.bit_depth - 8:
            return None
        source.append(np.full_like(plane, np.median(values)))
    return Borders(widths, source)


def find_borders(job: ConcealmentJob) -> Borders | None:
    """Return the bars of the nearest reference that the received pixels do not refute, if there are any."""
    black_level = _MAX_BLACK_LEVEL << max(job.bit_depth - 8, 0)
    if not job.references:
        return _find_received_borders(job, black_level)
    source = list(min(job.references, key=lambda reference: abs(reference.time)).image)
    widths = [_measure_bar(luma, None, black_level) for luma in _get_side_views(source[0])]
    sides = zip(list(widths), _get_side_views(job.planes[0]), _get_side_views(job.lost), strict=True)
    for side, (width, luma, lost) in enumerate(sides):
        received = luma[:width, ::4][~lost[:width, ::4]]
        # Bars come in pairs, so one that has ended refutes the opposite one too.
        if received.size and np.mean(received <= black_level) < _MIN_BLACK_FRACTION:
            widths[side] = widths[side ^ 1] = 0
    return Borders(tuple(widths), source) if any(widths) else None
