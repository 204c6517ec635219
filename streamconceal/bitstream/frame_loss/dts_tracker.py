"""Frame counting from decoding timestamps (DTS)."""

from collections.abc import Iterable
from typing import Any

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.bitstream.frame_loss.step_estimator import StepEstimator
from streamconceal.bitstream.model import CodedFrame
from streamconceal.bitstream.peekable import PeekableIterator

_MIN_STEP_COUNT, _LOOKAHEAD_FRAMES = 4, 8
# A PES packet has one DTS, and can contain a whole GOP.
_MAX_LOOKAHEAD_FRAMES = 64


class DtsTracker:
    def __init__(self, queue: PeekableIterator[CodedFrame[Any]]) -> None:
        self._queue = queue
        self.step_estimator = StepEstimator()
        self.dts: int | None = None
        """The DTS of the current frame."""
        self.previous_dts: int | None = None
        """The DTS of the frame before the current frame."""
        self._received_dts: int | None = None
        """The latest DTS that is not an estimate, unless frames were lost since."""
        self._elapsed_frame_count = 0
        self._has_untimed_frames = False
        """Whether the stream omits timestamps where no data is lost."""

    @property
    def frame_period(self) -> float | None:
        """The frame period in 90 kHz ticks, or None if the DTS step is not steady."""
        if len(self.step_estimator) < _MIN_STEP_COUNT and self.dts is not None:
            self._measure_next_frames()
        return self.step_estimator.steady_step

    def _measure_next_frames(self) -> None:
        """Add the steps of the next frames, because the start of the stream has too few steps."""
        previous_index, previous_dts = 0, None
        for index, frame in enumerate(self._queue.peek_many(_MAX_LOOKAHEAD_FRAMES)):
            picture = frame.pictures[0]
            previous_dts = None if picture.follows_gap else previous_dts
            self._has_untimed_frames |= not (picture.timestamps or picture.follows_gap)
            if picture.timestamps:
                if previous_dts is not None:
                    self.step_estimator.add_step(
                        (picture.timestamps[1] - previous_dts) / (index - previous_index)
                    )
                previous_index, previous_dts = index, picture.timestamps[1]
            needs_steps = self._has_untimed_frames and len(self.step_estimator) < _MIN_STEP_COUNT
            if index + 1 >= _LOOKAHEAD_FRAMES and not needs_steps:
                return

    def advance(self, frame: CodedFrame[Any], lost_frame_count: int | None) -> None:
        """Make `frame` the current frame, and estimate `frame.dts` if it is None."""
        self._elapsed_frame_count += 1
        self._has_untimed_frames |= frame.dts is None and lost_frame_count == 0
        self._received_dts = self._received_dts if lost_frame_count == 0 else None
        if frame.dts is not None:
            if self._received_dts is not None:
                self.step_estimator.add_step((frame.dts - self._received_dts) / self._elapsed_frame_count)
            self._received_dts, self._elapsed_frame_count = frame.dts, 0
        if self.dts is not None and frame.dts is None:
            frame.dts = self.dts + round(
                (self.frame_period or self.step_estimator.typical_step or 0) * (1 + (lost_frame_count or 0))
            )
        self.previous_dts, self.dts = self.dts, frame.dts

    def is_next_dts(self, dts: int | None) -> bool:
        """Return whether `dts` is at most one frame period after the current frame."""
        return self.dts is not None and dts is not None and self.step_estimator.is_single_step(dts - self.dts)

    def count_missing_frames(
        self, next_frame: CodedFrame[Any], later_frames: Iterable[CodedFrame[Any]]
    ) -> int | None:
        """Return the number of frames missing before `next_frame`, or None if the DTS cannot determine it."""
        timestamps = next_frame.pictures[0].timestamps
        if self.dts is None or (timestamps and self.is_next_dts(timestamps[1])):
            return None if self.dts is None else 0
        if (frame_period := self.frame_period) is None:
            return None
        skipped_count = 0
        for frame in () if timestamps else later_frames:
            timestamps, skipped_count = frame.pictures[0].timestamps, skipped_count + 1
            if frame.pictures[0].follows_gap:
                return None
            if timestamps:
                break
        return (
            max(round((timestamps[1] - self.dts) / frame_period) - 1 - skipped_count, 0)
            if timestamps
            else None
        )

    def estimate_pts(self, frame: CodedFrame[Any], poc_step: int) -> int | None:
        """Estimate the missing PTS of `frame` from the POC distance to the next frame that has a PTS."""
        frame_period, previous = self.frame_period, frame.header
        # These POCs are relative to that of `frame`. An anchor follows a B frame even if it was lost.
        poc, max_poc = 0, poc_step * (previous.slice_type == "B")
        for later_frame in self._queue.peek_many(_MAX_LOOKAHEAD_FRAMES if frame_period else 0):
            picture, header = later_frame.pictures[0], later_frame.header
            # The distance across a reset is uncertain, so it is used only if the stream has few timestamps.
            is_uncertain = header.resets_poc and not self._has_untimed_frames
            if picture.follows_gap or is_uncertain or frame_period is None:
                break
            if header.resets_poc:
                poc = max_poc + poc_step + header.poc_lsb
            else:
                poc += wrap_difference(header.poc_lsb - previous.poc_lsb, header.max_poc_lsb)
            if picture.timestamps:
                return picture.timestamps[0] - round(poc / poc_step * frame_period)
            previous, max_poc = (
                header,
                max(max_poc, poc + poc_step * (header.slice_type == "B" and poc >= max_poc)),
            )
        return None
