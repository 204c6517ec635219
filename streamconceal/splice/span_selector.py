"""Select the spans to re-encode.

A span starts before an anchor at which all frames decoded earlier are also displayed earlier. It ends at an
intact key frame, and includes that frame's leading pictures, because they reference replaced frames.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

from streamconceal.splice.segment_scan import ScannedSegment
from streamconceal.splice.span import MAX_LEADING_PICTURES, Span
from streamconceal.splice.splicers.base import Splicer
from streamconceal.splice.splicers.factory import create_splicer

_MAX_START_CANDIDATES = 8


class SpanSelector:
    def __init__(self, segment: ScannedSegment, damaged_indices: Sequence[int]) -> None:
        """`damaged_indices` lists the display indices of the frames to replace, in ascending order."""
        self._segment, self._coded_frames = segment, segment.coded_frames
        self._damaged_indices = damaged_indices
        display_indices = array(
            "q", (-1 if info.display_index is None else info.display_index for info in self._coded_frames)
        )
        self._max_display_before = array("q", accumulate(display_indices, max, initial=-1))
        """For each decoding position, the maximum display index of the frames before it."""
        reversed_minima = accumulate(
            (len(segment.frames) if index < 0 else index for index in reversed(display_indices)), min
        )
        self._min_display_from = array("q", reversed_minima)[::-1]

    def _can_start_at(self, index: int) -> bool:
        if index == 0:
            return True
        info = self._coded_frames[index]
        is_order_boundary = (
            info.display_index is not None and self._min_display_from[index] > self._max_display_before[index]
        )
        return is_order_boundary and info.is_aligned and not info.follows_loss

    def _iter_start_indices(self, min_index: int, display_index: int) -> Iterator[int]:
        """Yield the valid starts of a span that contains `display_index`, from the latest down to
        `min_index`.
        """
        latest = min(bisect_left(self._max_display_before, display_index), len(self._coded_frames)) - 1
        return (index for index in range(latest, min_index - 1, -1) if self._can_start_at(index))

    def _find_next_damaged(self, display_index: int) -> int | None:
        index = bisect_left(self._damaged_indices, display_index)
        return self._damaged_indices[index] if index < len(self._damaged_indices) else None

    def _skip_leading_pictures(self, key_index: int) -> int:
        """Return the index of the first trailing frame of the key frame at `key_index`."""
        key_display_index = self._coded_frames[key_index].display_index or 0
        stop = min(len(self._coded_frames), key_index + MAX_LEADING_PICTURES)
        for index in range(key_index + 1, stop):
            display_index = self._coded_frames[index].display_index
            if display_index is not None and display_index > key_display_index:
                return index
        return stop

    def _is_intact_key_frame(self, index: int, damaged_index: int) -> bool:
        info = self._coded_frames[index]
        if (
            info.header.recovery_frame_count is None
            or info.display_index is None
            or info.display_index <= damaged_index
        ):
            return False
        return self._find_next_damaged(info.display_index) != info.display_index

    def _try_end_at(self, start_indices: list[int], key_index: int) -> Span | None:
        info, resume_index = self._coded_frames[key_index], self._skip_leading_pictures(key_index)
        header, display_index = info.header, info.display_index or 0
        if header.recovery_frame_count or header.slice_type != "I" or not info.is_aligned:
            return None
        # The next damaged frame needs a valid span start after this key frame.
        next_damaged = self._find_next_damaged(display_index)
        if (
            next_damaged is not None
            and next(self._iter_start_indices(resume_index, next_damaged), None) is None
        ):
            return None
        for first_index in start_indices:
            span = Span(
                self._segment,
                first_index,
                key_index,
                resume_index,
                resume_index,
                range(self._max_display_before[first_index] + 1, display_index),
            )
            if splicer := create_splicer(span):
                span.end_index = self._find_rewrite_end(span, splicer)
                return span
        return None

    def _find_rewrite_end(self, span: Span, splicer: Splicer) -> int:
        """Return the index of the first aligned frame whose headers do not depend on dropped pictures."""
        for index in range(span.resume_index, len(self._coded_frames)):
            info = self._coded_frames[index]
            if info.is_aligned and (info.header.resets_poc or not splicer.needs_header_rewrite(span, index)):
                return index
        return len(self._coded_frames)

    def _select_span(self, min_index: int, display_index: int) -> Span:
        start_indices = list(
            islice(self._iter_start_indices(min_index, display_index), _MAX_START_CANDIDATES)
        )
        start_indices = start_indices or [min_index]
        is_extended = False
        for key_index in range(start_indices[0], len(self._coded_frames)):
            if self._is_intact_key_frame(key_index, display_index):
                if span := self._try_end_at(start_indices, key_index):
                    span.is_extended = is_extended
                    return span
                is_extended |= (
                    self._find_next_damaged(self._coded_frames[key_index].display_index or 0) is None
                )
        coded_frame_count = len(self._coded_frames)
        display_range = range(self._max_display_before[start_indices[0]] + 1, len(self._segment.frames))
        return Span(
            self._segment,
            start_indices[0],
            coded_frame_count,
            coded_frame_count,
            coded_frame_count,
            display_range,
            is_extended=is_extended,
        )

    def select_trim_span(self) -> Span | None:
        """Return a span without frames, which only drops the data before the first decodable frame."""
        return self._try_end_at([0], 0) if self._coded_frames[0].display_index == 0 else None

    def select_spans(self, trim_span: Span | None = None) -> list[Span]:
        spans = [trim_span] if trim_span else []
        while (
            display_index := self._find_next_damaged(spans[-1].display_range.stop if spans else 0)
        ) is not None:
            span = self._select_span(spans[-1].resume_index if spans else 0, display_index)
            if spans:
                spans[-1].end_index = min(spans[-1].end_index, span.first_index)
            spans.append(span)
        return spans
