"""A range of frames that is re-encoded, and the frames around it that its repair needs."""

from dataclasses import dataclass

import numpy as np

from streamconceal.bitstream.model import PictureHeader
from streamconceal.concealment.temporal.reference_selection import MOTION_HISTORY_FRAMES
from streamconceal.splice.segment_scan import CodedFrameInfo, ScannedSegment

# Lookahead uses the key frame that ends the span, and this many frames after it.
_LOOKAHEAD_FRAMES = 4
MAX_LEADING_PICTURES = 32


@dataclass
class Span:
    """A range of frames to re-encode. All `*_index` values are indices into `segment.coded_frames`."""

    segment: ScannedSegment
    first_index: int
    """The first replaced frame."""
    key_index: int
    """The key frame at which the original stream resumes, or the frame count if there is none."""
    resume_index: int
    """The first frame after the key frame's leading pictures."""
    end_index: int
    """The first frame that is copied unchanged. Frames from `resume_index` up to it get new headers."""
    display_range: range
    """The display indices of the re-encoded frames."""
    is_extended: bool = False
    """The span continues past an intact key frame at which no splice is possible."""

    @property
    def has_key_frame(self) -> bool:
        """False if the span continues to the end of the segment."""
        return self.key_index < len(self.segment.coded_frames)

    @property
    def key_header(self) -> PictureHeader:
        return self.segment.coded_frames[self.key_index].header

    @property
    def parameter_sets(self) -> tuple[bytes, ...]:
        """The parameter sets that are active at the first replaced frame."""
        return self.segment.coded_frames[self.first_index].parameter_sets

    @property
    def resume_frames(self) -> list[CodedFrameInfo]:
        """The key frame, and the frames after it that get new headers."""
        coded_frames = self.segment.coded_frames
        return [
            *coded_frames[self.key_index : self.key_index + 1],
            *coded_frames[self.resume_index : self.end_index],
        ]

    def get_offset(self, index: int) -> int | None:
        coded_frames = self.segment.coded_frames
        return coded_frames[index].offset if index < len(coded_frames) else self.segment.end

    @property
    def next_timestamps(self) -> tuple[int | None, int | None]:
        """The PTS and the DTS of the frame at `end_index`, if it exists and is output."""
        infos = self.segment.coded_frames[self.end_index : self.end_index + 1]
        return self.segment.get_timestamps(infos[0]) if infos else (None, None)

    @property
    def lookahead_end_index(self) -> int:
        """The first frame that neither the splice nor concealment needs."""
        candidates = enumerate(
            self.segment.coded_frames[self.key_index : self.key_index + 2 * MAX_LEADING_PICTURES],
            self.key_index,
        )
        last_display_index = self.display_range.stop + _LOOKAHEAD_FRAMES
        end_indices = [
            index + 1
            for index, info in candidates
            if info.display_index is not None and info.display_index <= last_display_index
        ]
        return max([self.end_index, *end_indices])

    @property
    def reorder_depth(self) -> int:
        """The maximum number of frames near the key frame that precede a frame in decoding order and follow
        it in display order.
        """
        neighbors = self.segment.coded_frames[
            max(self.key_index - 2 * MAX_LEADING_PICTURES, 0) : self.key_index + 2 * MAX_LEADING_PICTURES
        ]
        display_indices = [info.display_index for info in neighbors if info.display_index is not None]
        return int(np.triu(np.greater.outer(display_indices, display_indices)).sum(axis=0).max(initial=0))

    @property
    def decode_start_index(self) -> int:
        """The key frame from which to decode, early enough for the span's references and for motion
        estimation.
        """
        coded_frames = self.segment.coded_frames
        for index in range(self.first_index - 1, 0, -1):
            info = coded_frames[index]
            is_early_enough = (
                info.display_index is not None
                and info.display_index < self.display_range.start - MOTION_HISTORY_FRAMES
            )
            if (
                is_early_enough
                and info.header.recovery_frame_count == 0
                and info.is_aligned
                and not self.segment.frames[info.display_index or 0].is_damaged
            ):
                return index
        return 0
