"""Derive the pulldown flags of the frames of a span."""

from statistics import median
from typing import NamedTuple

from streamconceal.splice.span import Span

_NEIGHBOR_FRAME_COUNT = 8


class FieldPattern(NamedTuple):
    """How a frame is displayed."""

    field_count: int
    top_field_first: bool
    is_interlaced: bool


def derive_field_patterns(span: Span) -> list[FieldPattern]:
    """Return a pattern for each re-encoded frame, or an empty list if no frame repeats a field.

    A received frame keeps its pattern. A lost frame fills the time up to the next frame.
    """
    coded_frames, frames = span.segment.coded_frames, span.segment.frames
    neighbors = range(len(coded_frames))[
        max(span.first_index - _NEIGHBOR_FRAME_COUNT, 0) : span.resume_index + _NEIGHBOR_FRAME_COUNT
    ]
    received = {
        info.display_index: FieldPattern(header.field_count, header.top_field_first, header.is_interlaced)
        for info in map(coded_frames.__getitem__, neighbors)
        for header in [info.header]
        if info.display_index is not None
    }
    if all(pattern.field_count == 2 for pattern in received.values()):
        return []

    def measure_duration(index: int) -> int:
        return frames[index + 1].pts - frames[index].pts if index + 1 < len(frames) else 0

    field_period = median(
        measure_duration(index) / pattern.field_count for index, pattern in received.items()
    )
    valid_counts = {2, *(pattern.field_count for pattern in received.values())}
    patterns, previous = [], received[min(received)]
    for index in range(min(*received, span.display_range.start), span.display_range.stop):
        field_count = round(measure_duration(index) / max(field_period, 1))
        previous = received.get(index) or FieldPattern(
            field_count if field_count in valid_counts else 2,
            previous.top_field_first != (previous.field_count == 3),
            previous.is_interlaced and field_count != 3,
        )
        if index in span.display_range:
            patterns.append(previous)
    return patterns
