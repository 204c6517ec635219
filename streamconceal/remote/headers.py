"""Job and result headers, validated against the sizes of the message parts without reading pixels."""

import math
import reprlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from streamconceal.concealment.temporal.lookahead_channels import (
    LOOKAHEAD_CHANNEL_COUNT,
    MAX_LOOKAHEAD_PICTURES,
)
from streamconceal.images.limits import MAX_IMAGE_PIXELS
from streamconceal.options import Method, Mode
from streamconceal.remote.wire import MAX_ID, ErrorCode, Lane, Message, is_integer, is_number

MAX_PLANES = 3
MAX_REFERENCES = 32
MAX_SUBSAMPLING = 4
MAX_LOOKAHEAD_MAP_SIDE = 1024
MAX_CACHE_KEYS = 64
LIVE_DEADLINE_SECONDS = 1.0

IntPair = tuple[int, int]


class JobOptions(NamedTuple):
    method: Method
    mode: Mode
    denoise: bool


@dataclass(frozen=True)
class JobLayout:
    plane_shapes: tuple[IntPair, ...]
    bit_depth: int
    reference_times: tuple[float, ...]
    """The time of each reference relative to the picture, in frames."""
    interlaced: bool
    all_lost: bool
    """The picture is completely lost, so its mask and planes are not sent."""
    lookahead_shape: tuple[int, ...] = ()
    """(map rows, map columns, picture count) of the lookahead data, or empty if the job has none."""
    picture_keys: tuple[int | None, ...] = ()
    """Empty, or the cache key or None of the picture, of each reference and of each lookahead picture."""
    cached_keys: tuple[int, ...] = ()
    """The keys of the pictures that are not sent."""
    result_key: int | None = None
    mask_rows: IntPair | None = None
    """The range of mask rows that is sent, or None for all. No pixel outside it is lost."""
    omitted_rows: IntPair | None = None
    """A range of completely lost luma rows that is not sent."""

    @property
    def is_compact(self) -> bool:
        """Whether parts are omitted or shortened, which requires a worker with `Feature.CACHE`."""
        return bool(self.cached_keys or self.mask_rows or self.omitted_rows)

    @property
    def is_drifted(self) -> bool:
        """Whether the header shows that the job only corrects drift."""
        return bool(self.lookahead_shape) and self.mask_rows == (0, 0)

    @property
    def picture_count(self) -> int:
        return 1 + len(self.reference_times) + (self.lookahead_shape[2] if self.lookahead_shape else 0)

    def get_cached_key(self, picture_index: int) -> int | None:
        """Return the key of a picture that is not sent, and None for one that is."""
        key = self.picture_keys[picture_index] if self.picture_keys else None
        return key if key in self.cached_keys else None

    def get_omitted_rows(self, plane_index: int) -> IntPair:
        top, bottom = self.omitted_rows or (0, 0)
        height, luma_height = self.plane_shapes[plane_index][0], self.plane_shapes[0][0]
        return top * height // luma_height, bottom * height // luma_height

    @property
    def sample_bytes(self) -> int:
        return 1 if self.bit_depth == 8 else 2

    @property
    def _map_bytes(self) -> int:
        return (
            4 * LOOKAHEAD_CHANNEL_COUNT * math.prod(self.lookahead_shape[:2]) if self.lookahead_shape else 0
        )

    def get_part_sizes(self) -> list[int]:
        height, width = self.plane_shapes[0]
        mask_top, mask_bottom = self.mask_rows or (0, height)
        sizes = [] if self.all_lost else [((mask_bottom - mask_top) * width + 7) // 8]
        for picture_index in range(self.all_lost, self.picture_count + 1):
            if self.lookahead_shape and picture_index == 1 + len(self.reference_times):
                sizes.append(self._map_bytes)
            if picture_index < self.picture_count and self.get_cached_key(picture_index) is None:
                for plane_index, (rows, columns) in enumerate(self.plane_shapes):
                    top, bottom = (0, 0) if picture_index else self.get_omitted_rows(plane_index)
                    sizes.append((rows - bottom + top) * columns * self.sample_bytes)
        return sizes

    @property
    def total_bytes(self) -> int:
        """The size that counts against the limits, including the pixels that are not sent."""
        picture_bytes = sum(map(math.prod, self.plane_shapes)) * self.sample_bytes
        mask_bytes = 0 if self.all_lost else (math.prod(self.plane_shapes[0]) + 7) // 8
        return mask_bytes + self.picture_count * picture_bytes + self._map_bytes

    def to_fields(self) -> dict[str, Any]:
        return {
            "planes": [list(shape) for shape in self.plane_shapes],
            "bit_depth": self.bit_depth,
            "references": list(self.reference_times),
            "interlaced": self.interlaced,
            "all_lost": self.all_lost,
            "hindsight": list(self.lookahead_shape),
            "picture_keys": self.picture_keys,
            "cached_keys": self.cached_keys,
            "result_key": self.result_key,
            "mask_rows": self.mask_rows,
            "omitted_rows": self.omitted_rows,
        }


@dataclass(frozen=True)
class JobHeader:
    id: int
    options: JobOptions
    layout: JobLayout
    deadline: float | None
    """The time in seconds after which the job expires. It never affects the pixels."""
    budget: float | None
    """The time budget in seconds for the worker's method selection."""

    @property
    def lane(self) -> Lane:
        return select_lane(self.options.mode, self.deadline)

    @property
    def is_batchable(self) -> bool:
        """Whether the job is a short, temporal one. Others could delay the jobs behind them for minutes."""
        method, mode, denoise = self.options
        is_temporal = (
            method == Method.AUTO and bool(self.layout.reference_times) and not self.layout.is_drifted
        )
        return is_temporal and mode != Mode.OFFLINE and not denoise and self.budget is None


class ResultHeader(NamedTuple):
    method: str
    rows: list[IntPair]
    """The half-open range of returned rows for each plane."""
    is_temporal: bool
    cached_keys: tuple[int, ...] | None
    """The client's keys in the worker's cache, or None if there is no cache."""


def select_lane(mode: Mode, deadline: float | None) -> Lane:
    if deadline is None or mode == Mode.OFFLINE:
        return Lane.BULK
    return Lane.LIVE if mode == Mode.LIVE or deadline <= LIVE_DEADLINE_SECONDS else Lane.BULK


def parse_job(message: Message, max_bytes: int) -> JobHeader:
    request_id = message.get_integer("id", 0, MAX_ID)
    options = JobOptions(
        message.get_enum("method", Method, Method.AUTO),
        message.get_enum("mode", Mode, Mode.STANDARD),
        message.get_boolean("denoise"),
    )
    layout = JobLayout(
        _read_plane_shapes(message),
        message.get_integer("bit_depth", 8, 16),
        _read_reference_times(message),
        message.get_boolean("interlaced"),
        message.get_boolean("all_lost"),
        _read_lookahead_shape(message),
    )
    layout = _read_cache_fields(message, layout)
    if layout.total_bytes > max_bytes:
        raise message.make_error(format_size_error(layout.total_bytes, max_bytes), ErrorCode.TOO_LARGE)
    message.check_part_sizes(layout.get_part_sizes())
    return JobHeader(
        request_id, options, layout, message.get_seconds("deadline_ms"), message.get_seconds("budget_ms")
    )


def parse_result(message: Message, layout: JobLayout) -> ResultHeader:
    rows = _read_pairs(message, "rows", len(layout.plane_shapes), len(layout.plane_shapes))
    sizes = []
    for (top, bottom), (height, width) in zip(rows, layout.plane_shapes, strict=True):
        if not top <= bottom <= height:
            raise message.make_error(f"rows {top} to {bottom} are not within a plane of {height} rows")
        sizes.append((bottom - top) * width * layout.sample_bytes)
    message.check_part_sizes(sizes)
    method = message.get_string("method")
    is_temporal = (
        message.get_boolean("is_temporal")
        if "is_temporal" in message.fields
        else method.startswith(("interpolated", "extrapolated"))
    )
    has_cache = message.fields.get("cached_keys") is not None
    return ResultHeader(method, rows, is_temporal, _read_keys(message, "cached_keys") if has_cache else None)


def format_size_error(size: int, max_bytes: int) -> str:
    return f"the picture and its references total {size:,} bytes; the limit is {max_bytes:,}"


def _read_keys(message: Message, name: str, *, can_be_nil: bool = False) -> tuple[Any, ...]:
    keys = message.get_array(name, 0, MAX_CACHE_KEYS)
    if not all(is_integer(key, 0, MAX_ID) or (can_be_nil and key is None) for key in keys):
        raise message.make_error(f"{name} must contain non-negative integers, got {reprlib.repr(keys)}")
    return tuple(keys)


def _read_row_range(message: Message, name: str, height: int) -> IntPair | None:
    if message.fields.get(name) is None:
        return None
    top, bottom = message.get_array(name, 2, 2)
    if not (is_integer(top, 0, height) and is_integer(bottom, top, height)):
        raise message.make_error(
            f"{name} must be [top, bottom] within {height} rows, got {reprlib.repr([top, bottom])}"
        )
    return top, bottom


def _read_cache_fields(message: Message, layout: JobLayout) -> JobLayout:
    picture_keys = _read_keys(message, "picture_keys", can_be_nil=True)
    if len(picture_keys) not in (0, layout.picture_count):
        raise message.make_error(
            f"picture_keys must have 0 or {layout.picture_count} items, got {len(picture_keys)}"
        )
    has_result_key, height = message.fields.get("result_key") is not None, layout.plane_shapes[0][0]
    return replace(
        layout,
        picture_keys=picture_keys,
        cached_keys=_read_keys(message, "cached_keys"),
        result_key=message.get_integer("result_key", 0, MAX_ID) if has_result_key else None,
        mask_rows=_read_row_range(message, "mask_rows", height),
        omitted_rows=_read_row_range(message, "omitted_rows", height),
    )


def _read_pairs(message: Message, name: str, min_length: int, max_length: int) -> list[IntPair]:
    items = message.get_array(name, min_length, max_length)
    for item in items:
        if (
            not isinstance(item, list)
            or len(item) != 2
            or not all(is_integer(value, 0, MAX_ID) for value in item)
        ):
            raise message.make_error(
                f"{name} must contain pairs of non-negative integers, got {reprlib.repr(item)}"
            )
    return [(first, second) for first, second in items]


def _read_plane_shapes(message: Message) -> tuple[IntPair, ...]:
    luma, *chroma = _read_pairs(message, "planes", 1, MAX_PLANES)
    if not 0 < luma[0] * luma[1] <= MAX_IMAGE_PIXELS:
        raise message.make_error(f"planes[0] must have 1 to {MAX_IMAGE_PIXELS:,} pixels, got shape {luma}")
    if chroma and (len(chroma) != 2 or chroma[0] != chroma[1]):
        raise message.make_error(
            f"planes must list one plane, or three with equal chroma shapes, got {[luma, *chroma]}"
        )
    if chroma and not all(
        chroma_side <= luma_side <= chroma_side * MAX_SUBSAMPLING
        for luma_side, chroma_side in zip(luma, chroma[0], strict=True)
    ):
        raise message.make_error(
            f"chroma planes must be subsampled by 1 to {MAX_SUBSAMPLING} in each dimension,"
            f" got {chroma[0]} for luma {luma}"
        )
    return (luma, *chroma)


def _read_reference_times(message: Message) -> tuple[float, ...]:
    times = message.get_array("references", 0, MAX_REFERENCES)
    if not all(is_number(time) and time != 0 for time in times):
        raise message.make_error(f"references must be finite nonzero numbers, got {reprlib.repr(times)}")
    return tuple(times)


def _read_lookahead_shape(message: Message) -> tuple[int, ...]:
    values = message.get_array("hindsight", 0, 3)
    limits = [(1, MAX_LOOKAHEAD_MAP_SIDE), (1, MAX_LOOKAHEAD_MAP_SIDE), (0, MAX_LOOKAHEAD_PICTURES)]
    if values and (
        len(values) < 3
        or not all(is_integer(value, *limit) for value, limit in zip(values, limits, strict=True))
    ):
        raise message.make_error(
            f"hindsight must be [rows, columns, pictures] with 1 to {MAX_LOOKAHEAD_MAP_SIDE} rows and columns"
            f" and 0 to {MAX_LOOKAHEAD_PICTURES} pictures, got {reprlib.repr(values)}"
        )
    return tuple(values)
