"""Detection of the damage in a recording, and of the spans that must be re-encoded.

The integrity check first decodes every picture, unless the scan is quick. The windows around its suspects,
around packet losses and around timestamp gaps are then scanned in detail.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from operator import itemgetter

from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.decode.check.runner import CheckResult
from streamconceal.decode.crash_guard import CrashGuard, FrameSource
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.frame import FrameInfo
from streamconceal.decode.pipeline import Pipeline
from streamconceal.decode.scan_loop import scan_frames
from streamconceal.errors import InputError
from streamconceal.files.integrity_check import check_track
from streamconceal.files.long_outages import find_long_outages
from streamconceal.files.scan_windows import ScanWindows
from streamconceal.report.model import Report
from streamconceal.runtime.compressed_list import CompressedList
from streamconceal.splice.segment_scan import ScannedSegment, scan_segment, to_reported_frame
from streamconceal.splice.span import Span
from streamconceal.splice.span_selector import SpanSelector
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.tracks import RawTrack, Track, TsTrack


@dataclass
class ReportFrames:
    """The frames that a report needs: those that are damaged, follow an outage, or bound a segment."""

    pid: int
    empty_report: Report
    frames: CompressedList[tuple[int, FrameInfo]]
    """Each frame with its index in the entire video, in ascending order."""

    def build_report(
        self, guard: CrashGuard, repaired_frames: Iterable[tuple[int, FrameInfo]] = ()
    ) -> Report:
        """`repaired_frames`, which has the form of `frames`, replaces the frames with the same indices."""
        report, get_index = deepcopy(self.empty_report), itemgetter(0)
        for index, versions in groupby(heapq.merge(repaired_frames, self.frames, key=get_index), get_index):
            report.add_frame(replace(next(versions)[1], index=index))
        report.mark_crashed_frames(
            damage.frame for damage in report.damage if guard.should_skip(self.pid, damage.offset)
        )
        return report


@dataclass
class TrackScanResult:
    track: Track
    declared_blocks: DeclaredBlocks
    segments: list[tuple[int, ScannedSegment]] = field(default_factory=list)
    """Each segment, with the index of its first frame in the entire video."""

    def collect_report_frames(self) -> ReportFrames:
        track = self.track
        frames = CompressedList(
            (base_index + display_index, to_reported_frame(frame, ends_early=segment.end is not None))
            for base_index, segment in self.segments
            for display_index, frame in enumerate(segment.frames)
            if frame.is_damaged
            or frame.has_invalid_data
            or frame.outage_ticks
            or display_index in (0, len(segment.frames) - 1)
        )
        report = Report(track.codec, track.programme)
        report.add_skipped_input(frames[0][1])
        if isinstance(track, TsTrack):
            report.outages += find_long_outages(track, frames[0][1].pts)
        return ReportFrames(track.pid, report, frames)

    @property
    def is_damaged(self) -> bool:
        return any(
            _find_damaged_indices(segment, include_truncated_end=False) for _, segment in self.segments
        )

    @property
    def has_invalid_offsets(self) -> bool:
        """Whether two intact frames have the same offset, or a damaged video has decreasing offsets."""
        for _, segment in self.segments:
            output_entries = (
                (entry.offset, entry.display_index)
                for entry in segment.coded_frames
                if entry.display_index is not None
            )
            intact_offsets = [
                offset
                for offset, display_index in output_entries
                if not segment.frames[display_index].is_damaged
            ]
            is_out_of_order = any(
                current.offset < previous.offset for previous, current in pairwise(segment.coded_frames)
            )
            if any(previous == current for previous, current in pairwise(intact_offsets)) or (
                is_out_of_order and self.is_damaged
            ):
                return True
        return False

    def select_spans(self, *, trim_start: bool) -> Iterator[tuple[int, Span]]:
        """Yield each span with the base frame index of its segment.

        A recording can start in the middle of a GOP. `trim_start` adds a span that drops the undecodable
        pictures at the start.
        """
        for base_index, segment in self.segments:
            selector = SpanSelector(
                segment, _find_damaged_indices(segment, include_truncated_end=segment.end is None)
            )
            spans = selector.select_spans()
            if segment is self.segments[0][1] and _has_undecodable_start(segment):
                preceding_entries = segment.coded_frames[1 : spans[0].first_index + 1] if spans else None
                precedes_first_key_frame = preceding_entries is not None and all(
                    entry.header.recovery_frame_count != 0 for entry in preceding_entries
                )
                if (trim_start or precedes_first_key_frame) and not (spans and spans[0].first_index == 0):
                    spans = selector.select_spans(selector.select_trim_span())
            yield from ((base_index, span) for span in spans)


def _find_damaged_indices(segment: ScannedSegment, *, include_truncated_end: bool) -> list[int]:
    """Return the display indices of the frames to replace.

    They include frames with invalid data, which may decode correctly here but fail in another decoder.
    """
    # A frame that was reconstructed from orphan slices has no entry in `coded_frames`.
    is_intact, previous_index = bytearray(len(segment.frames)), None
    for entry in segment.coded_frames:
        if entry.display_index is not None:
            is_intact[entry.display_index], previous_index = not entry.needs_reencoding, entry.display_index
        elif entry.is_output_expected and previous_index is not None:
            # The frame arrived too late for its display position, and only a span removes it from the output.
            is_intact[previous_index] = False
    return [
        index
        for index, frame in enumerate(segment.frames)
        if not is_intact[index]
        or frame.has_invalid_data
        or (frame.is_damaged and (include_truncated_end or frame.inherited or not frame.is_truncated))
    ]


def _has_undecodable_start(segment: ScannedSegment) -> bool:
    return bool(segment.skipped_bytes or segment.hidden_leading_count)


def _is_decoding_before(segment: ScannedSegment, offset: int) -> bool:
    """Return whether `segment` starts at a key frame and outputs a frame that precedes `offset`."""
    # Gradual decoding refresh is often less exact than it signals, so a recovery point is not sufficient.
    return (
        bool(segment.coded_frames)
        and not segment.coded_frames[0].header.recovery_frame_count
        and any(
            entry.display_index is not None and entry.offset < offset for entry in segment.coded_frames[:512]
        )
    )


def _extend_window(scan_windows: ScanWindows, window: range, segment: ScannedSegment) -> range | None:
    """Return a larger window to scan, or None if `segment` contains every span that `window` needs."""
    start, end = scan_windows.get_byte_range(window)
    # The frames between two windows are counted by their PES packets.
    if (start, end) != (0, None) and scan_windows.has_packed_pictures(segment):
        return scan_windows.extend_to_all()
    if start and not _is_decoding_before(segment, scan_windows.get_first_loss_offset(window)):
        return scan_windows.extend_start(window)
    if not segment.frames:
        return None if end is None else scan_windows.extend_stop(window)
    selector = SpanSelector(segment, _find_damaged_indices(segment, include_truncated_end=False))
    spans = selector.select_spans()
    # A span that starts at the segment's first frame would replace all earlier data.
    if start and any(span.first_index == 0 for span in spans):
        return scan_windows.extend_start(window)
    if end is None:
        return None
    if not start and _has_undecodable_start(segment) and (trim_span := selector.select_trim_span()):
        spans.append(trim_span)
    if any(max(span.end_index + 1, span.lookahead_end_index) >= len(segment.coded_frames) for span in spans):
        return scan_windows.extend_stop(window)
    return None


def _scan_windows(
    scan_windows: ScanWindows,
    scan_range: Callable[[int, int | None, tuple[bytes, ...]], ScannedSegment],
    codec: str,
) -> list[tuple[range, ScannedSegment]]:
    scanned: list[tuple[range, ScannedSegment]] = []
    window = scan_windows.find_next(0)
    while window is not None:
        while scanned and window.start < scanned[-1][0].stop:
            window = range(scanned.pop()[0].start, window.stop)
        start, end = scan_windows.get_byte_range(window)
        try:
            segment = scan_range(
                start, end, scanned[-1][1].coded_frames[-1].parameter_sets if scanned else ()
            )
        except InputError:
            if (start, end) == (0, None):
                raise
            segment = ScannedSegment(codec, end=end)
        if (extended_window := _extend_window(scan_windows, window, segment)) is not None:
            window = extended_window
        else:
            scanned.append((window, segment))
            window = scan_windows.find_next(window.stop)
    return scanned


def _assign_base_indices(
    scan_windows: ScanWindows, scanned: list[tuple[range, ScannedSegment]]
) -> Iterator[tuple[int, ScannedSegment]]:
    frame_count = 0
    for index, (_, segment) in enumerate(scanned):
        if index:
            previous_window, previous_segment = scanned[index - 1]
            frame_count += (
                scan_windows.count_frames(
                    range(previous_window.stop, scan_windows.find_pes_index(segment.coded_frames[0].offset)),
                    previous_segment,
                )
                + segment.hidden_leading_count
            )
        yield frame_count, segment
        frame_count += len(segment.frames)


def _create_scan_windows(track: Track, check_result: CheckResult) -> ScanWindows | None:
    if isinstance(track, TsTrack):
        return ScanWindows.from_ts_track(track, check_result.suspect_offsets)
    # Only the headers of a raw stream reveal its lost non-reference frames, so all of them are parsed.
    if isinstance(track, RawTrack):
        return None
    return ScanWindows.from_frame_table(check_result.frame_table, check_result.suspect_offsets)


def scan_track(
    track: Track,
    guard: CrashGuard,
    progress: Callable[[int], None],
    *,
    quick: bool,
    thorough: bool,
    use_declared_blocks: bool,
) -> TrackScanResult:
    declared_losses = track.recording.declared_losses if use_declared_blocks else DeclaredLosses()
    result = TrackScanResult(track, DeclaredBlocks(declared_losses))
    check_result = CheckResult() if quick else check_track(track, guard, progress)
    needs_full_decode = thorough or bool(result.declared_blocks)
    undecided_offsets = sorted(check_result.undecided_offsets)
    # The check takes most of the time, unless the scan decodes everything or is the only pass.
    scan_progress = progress if quick or needs_full_decode else lambda offset: None

    def scan_range(start: int, end: int | None, parameter_sets: tuple[bytes, ...]) -> ScannedSegment:
        stop_index = len(undecided_offsets) if end is None else bisect_left(undecided_offsets, end)
        frame_source: FrameSource[FrameInfo] = scan_frames
        if needs_full_decode or bisect_left(undecided_offsets, start) < stop_index:
            frame_source = Pipeline(copy_nearest_reference, None, result.declared_blocks).iter_frames
        return scan_segment(
            track, frame_source, guard, start, end, parameter_sets, scan_progress, check_result.corrupt_slices
        )

    if not needs_full_decode and (scan_windows := _create_scan_windows(track, check_result)):
        scanned = _scan_windows(scan_windows, scan_range, track.codec)
        result.segments += _assign_base_indices(scan_windows, scanned)
    else:
        result.segments.append((0, scan_range(0, None, ())))
    result.declared_blocks.check_all_matched()
    return result
