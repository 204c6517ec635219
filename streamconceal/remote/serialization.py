"""Conversion between arrays and message parts. Contiguous arrays are sent and received without a copy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, LookaheadData, Planes, Reference
from streamconceal.concealment.temporal.lookahead_channels import LOOKAHEAD_CHANNEL_COUNT
from streamconceal.errors import InputError
from streamconceal.remote.headers import MAX_REFERENCES, IntPair, JobHeader, JobLayout, parse_result
from streamconceal.remote.wire import Message, MessagePart, MessageType

_MAX_LOOKAHEAD_MAGNITUDE = 1_000_000


class CacheMissError(LookupError):
    """A picture that a job omits is not in the worker's cache."""


class ResultRows(NamedTuple):
    """A worker's result: for each plane, a band of rows and the index of its first row."""

    bands: list[np.ndarray]
    top_rows: list[int]
    method: str
    is_temporal: bool
    cached_keys: tuple[int, ...] | None

    def apply_to(self, job: ConcealmentJob, *, copy: bool = False) -> ConcealmentResult:
        """Return the complete planes. Without `copy`, they may be the bands themselves."""
        planes = [
            band
            if len(band) == len(plane) and not copy
            else np.concatenate([plane[:top], band, plane[top + len(band) :]])
            for plane, band, top in zip(job.planes, self.bands, self.top_rows, strict=True)
        ]
        return ConcealmentResult(planes, self.method, self.is_temporal)


def list_pictures(job: ConcealmentJob) -> list[Planes]:
    """Return the pictures of `job` in the order of `JobLayout.picture_keys`."""
    references = [list(reference.image) for reference in job.references]
    return [job.planes, *references, *(job.lookahead_data.pictures if job.lookahead_data else ())]


def describe_job(job: ConcealmentJob) -> JobLayout:
    """Return the layout that sends all of `job`."""
    if len(job.references) > MAX_REFERENCES:
        raise InputError(
            f"a remote job can have at most {MAX_REFERENCES} references, got {len(job.references)}"
        )
    return JobLayout(
        tuple((len(plane), plane.shape[1]) for plane in job.planes),
        int(job.bit_depth),
        tuple(float(reference.time) for reference in job.references),
        bool(job.interlaced),
        bool(job.lost.all()),
        (*job.lookahead_data.maps.shape[:2], len(job.lookahead_data.pictures)) if job.lookahead_data else (),
    )


def select_sent_rows(job: ConcealmentJob, layout: JobLayout) -> JobLayout:
    """Return `layout` without the mask's intact rows and the longest run of completely lost rows."""
    if layout.all_lost:
        return layout
    layout = replace(layout, mask_rows=_find_lost_row_range(job.lost))
    step, remainder = divmod(layout.plane_shapes[0][0], layout.plane_shapes[-1][0])
    runs = np.flatnonzero(np.diff(job.lost.all(axis=1), prepend=False, append=False)).reshape(-1, 2)
    if remainder or not runs.size:
        return layout
    # The range must contain complete chroma rows of both fields.
    top, bottom = map(int, runs[np.diff(runs).argmax()])
    top, bottom = top + -top % (2 * step), bottom - bottom % (2 * step)
    return replace(layout, omitted_rows=(top, bottom)) if top < bottom else layout


def pack_job(job: ConcealmentJob, layout: JobLayout) -> list[MessagePart]:
    def pack_picture(picture_index: int) -> list[MessagePart]:
        if layout.get_cached_key(picture_index) is not None:
            return []
        planes = pictures[picture_index]
        if picture_index == 0 and layout.omitted_rows:
            row_ranges = map(layout.get_omitted_rows, range(len(planes)))
            planes = [
                np.concatenate([plane[:top], plane[bottom:]])
                for plane, (top, bottom) in zip(planes, row_ranges, strict=True)
            ]
        return [_pack_plane(plane, layout) for plane in planes]

    pictures, parts = list_pictures(job), []
    if not layout.all_lost:
        parts += [np.packbits(job.lost[slice(*layout.mask_rows or (None,))]), *pack_picture(0)]
    first_lookahead_index = 1 + len(job.references)
    parts += [part for index in range(1, first_lookahead_index) for part in pack_picture(index)]
    if job.lookahead_data:
        parts.append(np.ascontiguousarray(job.lookahead_data.maps, "<f4").ravel())
        parts += [
            part for index in range(first_lookahead_index, len(pictures)) for part in pack_picture(index)
        ]
    return parts


def unpack_job(
    message: Message, layout: JobLayout, get_cached_picture: Callable[[int], Planes | None] = lambda key: None
) -> ConcealmentJob:
    """Return the job in `message`. `parse_job` must have validated `layout` against its parts."""

    def unpack_picture(picture_index: int) -> Planes:
        if (key := layout.get_cached_key(picture_index)) is None:
            return _unpack_picture(parts, layout, has_omitted_rows=picture_index == 0)
        planes = get_cached_picture(key) or []
        if [(plane.shape, plane.dtype) for plane in planes] != [
            (shape, dtype) for shape in layout.plane_shapes
        ]:
            raise CacheMissError(f"the worker's cache has no picture with key {key} and the job's format")
        return planes

    parts, dtype = iter(message.parts), _get_sample_dtype(layout)
    if layout.all_lost:
        lost = np.ones(layout.plane_shapes[0], bool)
        planes: Planes = [np.zeros(shape, dtype) for shape in layout.plane_shapes]
    else:
        lost, planes = _unpack_mask(next(parts), layout), unpack_picture(0)
    references = [
        Reference(unpack_picture(index), time) for index, time in enumerate(layout.reference_times, 1)
    ]
    lookahead_data = None
    if layout.lookahead_shape:
        maps = _unpack_lookahead_maps(next(parts), layout)
        picture_indices = range(1 + len(references), layout.picture_count)
        lookahead_data = LookaheadData(maps, list(map(unpack_picture, picture_indices)))
    return ConcealmentJob(planes, lost, references, layout.bit_depth, layout.interlaced, lookahead_data)


def _unpack_mask(part: MessagePart, layout: JobLayout) -> np.ndarray:
    height, width = layout.plane_shapes[0]
    top, bottom = layout.mask_rows or (0, height)
    bits = np.unpackbits(np.frombuffer(part, np.uint8), count=(bottom - top) * width)
    rows = bits.view(bool).reshape(bottom - top, width)
    if len(rows) == height:
        return rows
    lost = np.zeros((height, width), bool)
    lost[top:bottom] = rows
    return lost


def _unpack_lookahead_maps(part: MessagePart, layout: JobLayout) -> np.ndarray:
    maps = np.frombuffer(part, "<f4").reshape(*layout.lookahead_shape[:2], LOOKAHEAD_CHANNEL_COUNT).copy()
    if not (np.abs(maps) < _MAX_LOOKAHEAD_MAGNITUDE).all():
        raise InputError(f"hindsight map values must have a magnitude below {_MAX_LOOKAHEAD_MAGNITUDE:,}")
    return maps


def pack_result(
    header: JobHeader, job: ConcealmentJob, result: ConcealmentResult, cached_keys: list[int] | None = None
) -> Message:
    """Return a result message with the damaged rows, or all rows after denoising or drift correction."""
    height = len(job.lost)
    changed_rows = (0, height) if header.options.denoise or job.is_drifted else _find_lost_row_range(job.lost)
    rows = [_convert_row_range(changed_rows, height, len(plane)) for plane in result.planes]
    bands = [
        _pack_plane(plane[slice(*row_range)], header.layout)
        for plane, row_range in zip(result.planes, rows, strict=True)
    ]
    fields = {"method": result.method, "rows": rows, "is_temporal": result.is_temporal}
    return Message(MessageType.RESULT, fields | {"id": header.id, "cached_keys": cached_keys}, bands)


def unpack_result(message: Message, layout: JobLayout) -> ResultRows:
    method, rows, is_temporal, cached_keys = parse_result(message, layout)
    shapes = [
        (bottom - top, width) for (top, bottom), (_, width) in zip(rows, layout.plane_shapes, strict=True)
    ]
    bands = [_unpack_plane(part, shape, layout) for part, shape in zip(message.parts, shapes, strict=True)]
    return ResultRows(bands, [top for top, _ in rows], method, is_temporal, cached_keys)


def _get_sample_dtype(layout: JobLayout) -> np.dtype:
    return np.dtype(f"<u{layout.sample_bytes}")


def _pack_plane(plane: np.ndarray, layout: JobLayout) -> MessagePart:
    return np.ascontiguousarray(plane, _get_sample_dtype(layout)).ravel()


def _unpack_plane(part: MessagePart, shape: IntPair, layout: JobLayout) -> np.ndarray:
    # ZeroMQ packs small parts into one buffer, so a part may be misaligned.
    return np.require(np.frombuffer(part, _get_sample_dtype(layout)).reshape(shape), requirements="A")


def _unpack_picture(parts: Iterator[MessagePart], layout: JobLayout, *, has_omitted_rows: bool) -> Planes:
    planes = []
    for plane_index, (height, width) in enumerate(layout.plane_shapes):
        top, bottom = layout.get_omitted_rows(plane_index) if has_omitted_rows else (0, 0)
        plane = _unpack_plane(next(parts), (height - bottom + top, width), layout)
        if top < bottom:
            plane = np.concatenate([plane[:top], np.zeros((bottom - top, width), plane.dtype), plane[top:]])
        planes.append(plane)
    return planes


def _find_lost_row_range(lost: np.ndarray) -> IntPair:
    rows = np.flatnonzero(lost.any(axis=1))
    return (int(rows[0]), int(rows[-1]) + 1) if rows.size else (0, 0)


def _convert_row_range(rows: IntPair, luma_height: int, height: int) -> IntPair:
    """Convert the luma row range `rows` to the range that covers it in a plane of `height` rows."""
    step = -(-luma_height // height)
    return (0, height) if rows == (0, luma_height) else (rows[0] // step, -(-rows[1] // step))
