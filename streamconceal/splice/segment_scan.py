"""Scan a segment of a video track, and record its frame headers and damage without pixels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from streamconceal.bitstream.model import CodedFrame, PictureHeader, to_annex_b
from streamconceal.decode.check.corrupt_slices import CorruptSlices
from streamconceal.decode.crash_guard import CrashGuard, FrameSource
from streamconceal.decode.frame import FrameInfo
from streamconceal.runtime.compressed_list import CompressedList
from streamconceal.runtime.prefetch import prefetch
from streamconceal.transport.tracks import RawTrack, Track, iter_fragments


@dataclass(slots=True)
class CodedFrameInfo:
    """The header and the location of a received coded frame."""

    header: PictureHeader
    decode_index: int
    offset: int
    dts: int | None
    parameter_sets: tuple[bytes, ...]
    oldest_reference_index: int
    is_aligned: bool
    follows_loss: bool
    """Data is missing between the previous frame and the start of this frame."""
    needs_reencoding: bool
    """A copy of the frame would be followed by orphan slices, or would refer to a frame made of them."""
    is_output_expected: bool = True
    """False if the stream hides the frame, or its references precede the segment."""
    display_index: int | None = None
    """The index in `ScannedSegment.frames`, or None if the frame is not output."""


@dataclass
class ScannedSegment:
    """The scan result for the byte range [`start`, `end`). `coded_frames` is in decoding order."""

    codec: str
    coded_frames: CompressedList[CodedFrameInfo] = field(default_factory=CompressedList)
    frames: CompressedList[FrameInfo] = field(default_factory=CompressedList)
    """The output frames in display order."""
    start: int = 0
    end: int | None = None
    skipped_bytes: int = 0
    corrupt_slices: CorruptSlices = field(default_factory=CorruptSlices)
    hidden_leading_count: int = 0
    """The number of leading pictures that are not output because their references precede the segment."""

    def get_timestamps(self, info: CodedFrameInfo) -> tuple[int | None, int | None]:
        """Return the received or estimated PTS and DTS of `info`, if the frame is output."""
        if info.display_index is None or info.dts is None:
            return None, None
        pts = self.frames[info.display_index].pts
        return pts, min(info.dts, pts)


def to_reported_frame(frame: FrameInfo, *, ends_early: bool) -> FrameInfo:
    """Clear the loss map of a frame that is truncated only because the segment ends between its fields."""
    return replace(frame, loss_map=None) if frame.is_truncated and ends_early else frame


def scan_segment(
    track: Track,
    frame_source: FrameSource[FrameInfo],
    guard: CrashGuard,
    start: int,
    end: int | None,
    parameter_sets: tuple[bytes, ...],
    progress: Callable[[int], None],
    corrupt_slices: CorruptSlices | None = None,
) -> ScannedSegment:
    segment, infos_by_decode_index = ScannedSegment(track.codec, start=start, end=end), {}
    orphan_frame_indices: set[int] = set()
    if corrupt_slices:
        segment.corrupt_slices, frame_source = corrupt_slices, corrupt_slices.wrap_source(frame_source)

    def record_coded_frame(coded_frame: CodedFrame[Any]) -> None:
        first_received = next(
            (picture for picture in coded_frame.pictures if not picture.is_placeholder), None
        )
        segment.hidden_leading_count += coded_frame.precedes_start and not coded_frame.is_output
        if coded_frame.pictures[0].orphan_slices:
            orphan_frame_indices.add(coded_frame.reference_state.decode_index)
        # A frame of a raw stream is trimmed when it is copied.
        has_orphan_slices = not isinstance(track, RawTrack) and any(
            picture.has_removed_slices for picture in coded_frame.pictures
        )
        if first_received is not None:
            decode_index, has_first_picture = (
                coded_frame.reference_state.decode_index,
                first_received is coded_frame.pictures[0],
            )
            infos_by_decode_index[decode_index] = info = CodedFrameInfo(
                coded_frame.header,
                decode_index,
                first_received.offset,
                coded_frame.dts,
                first_received.parameter_sets,
                coded_frame.oldest_reference_index,
                first_received.is_aligned and has_first_picture,
                coded_frame.follows_loss,
                has_orphan_slices
                or any(state.decode_index in orphan_frame_indices for state in coded_frame.references),
                coded_frame.is_output and not coded_frame.precedes_start,
            )
            segment.coded_frames.append(info)

    fragments = iter_fragments(track, start, end, to_annex_b(parameter_sets))
    for frame in prefetch(guard.iter_frames(frame_source, track.pid, fragments, record_coded_frame), 8):
        if info := infos_by_decode_index.pop(frame.decode_index, None):
            info.display_index = len(segment.frames)
        segment.frames.append(replace(frame.to_info(), method=None))
        segment.skipped_bytes += frame.skipped_bytes
        progress(frame.offset or 0)
    segment.coded_frames.compress()
    segment.frames.compress()
    return segment
