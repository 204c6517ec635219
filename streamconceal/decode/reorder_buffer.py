"""Outputs decoded frames in display order, and synthesizes lost frames that had no placeholder picture."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from operator import attrgetter

import av
import numpy as np

from streamconceal.bitstream.frame_loss.step_estimator import StepEstimator
from streamconceal.concealment.job import Concealer
from streamconceal.concealment.temporal.reference_selection import (
    MAX_REFERENCE_DISTANCE,
    MOTION_HISTORY_FRAMES,
)
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.loss_map import LossMap
from streamconceal.libav.frame_buffers import FrameBuffer
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TICKS_PER_SECOND

# Motion cannot be estimated across a longer gap, so the previous frame is repeated.
_MAX_INTERPOLATED_FRAMES = 16
_MAX_PENDING_FRAMES = 20
_MAX_OUTPUT_HISTORY = MOTION_HISTORY_FRAMES + MAX_REFERENCE_DISTANCE // 2
_MIN_CONSTANT_POC_STEPS = 8
_LOSS_WINDOW_FRAMES = 24
_MAX_UNREPORTED_FRAMES = 3
_MAX_FRAME_RATE = 120
_POC_KEY = attrgetter("extended_poc")


class ReorderBuffer:
    def __init__(self, concealer: Concealer | None) -> None:
        """If `concealer` is None, a synthesized frame repeats the previous frame."""
        self._concealer = concealer
        self._pending_frames: dict[int, DecodedFrame] = {}
        self._output_history: deque[DecodedFrame] = deque(maxlen=_MAX_OUTPUT_HISTORY)
        self._last_output_frame: DecodedFrame | None = None
        self._last_anchor: DecodedFrame | None = None
        self._poc_step_estimator, self._pts_step_estimator = StepEstimator(), StepEstimator()
        self._reported_missing_count = self._loss_window_remaining = 0
        self._gap_offset: int | None = None
        self._has_non_reference_frames = False

    @property
    def neighbor_frames(self) -> list[DecodedFrame]:
        return [*self._output_history, *self._pending_frames.values()]

    def add(self, decoded_frame: DecodedFrame) -> None:
        for pending_frame in self._pending_frames.values():
            if (
                pending_frame.extended_poc == decoded_frame.extended_poc
                and pending_frame.is_output
                and decoded_frame.is_output
                and pending_frame.is_completely_lost
            ):
                # The placeholder's estimated POC was wrong, so the lost frame belongs in another gap.
                pending_frame.is_output = False
                self.report_missing_frames(1, pending_frame.offset)
        self._pending_frames[decoded_frame.decode_index] = decoded_frame
        if decoded_frame.is_anchor:
            self._last_anchor = decoded_frame
        else:
            decoded_frame.next_anchor = self._last_anchor
        self._has_non_reference_frames |= not decoded_frame.header.is_reference

    def report_missing_frames(self, frame_count: int | None, offset: int | None) -> None:
        """Record `frame_count` frames (None if unknown) as lost at byte `offset`.

        Gaps in the display order are then filled for the next `_LOSS_WINDOW_FRAMES` output frames.
        """
        self._reported_missing_count += frame_count or 0
        self._loss_window_remaining, self._gap_offset = _LOSS_WINDOW_FRAMES, offset

    def is_output_before(self, av_frame: av.VideoFrame, later_frame: DecodedFrame) -> bool:
        decoded_frame = self._pending_frames.get(av_frame.pts or 0)
        return (
            decoded_frame is not None
            and decoded_frame.extended_poc < later_frame.extended_poc
            and len(self._pending_frames) <= _MAX_PENDING_FRAMES
        )

    def release(
        self, av_frames: list[av.VideoFrame], *, is_draining: bool = False, is_end_of_stream: bool = False
    ) -> Iterator[DecodedFrame]:
        """Yield the pending frames for `av_frames`, and earlier ones that the decoder dropped or delays."""
        for av_frame in av_frames:
            if decoded_frame := self._pending_frames.get(av_frame.pts or 0):
                decoded_frame.av_frame = av_frame
                # The POC of a non-output placeholder is arbitrary, so it must not release other frames.
                if decoded_frame.is_output:
                    yield from self._release_through(decoded_frame, is_end_of_stream)
        while len(self._pending_frames) > (0 if is_draining else _MAX_PENDING_FRAMES):
            yield from self._release_through(
                min(self._pending_frames.values(), key=_POC_KEY),
                is_end_of_stream,
            )

    def release_up_to(self, extended_poc: float) -> Iterator[DecodedFrame]:
        """Yield the pending frames up to and including `extended_poc`, for callers that have no decoder."""
        if ready_frames := [
            frame for frame in self._pending_frames.values() if frame.extended_poc <= extended_poc
        ]:
            yield from self._release_through(max(ready_frames, key=_POC_KEY), False)

    def _release_through(self, last_frame: DecodedFrame, is_end_of_stream: bool) -> Iterator[DecodedFrame]:
        earlier_frames = [
            frame for frame in self._pending_frames.values() if frame.extended_poc < last_frame.extended_poc
        ]
        for decoded_frame in (
            *sorted(earlier_frames, key=_POC_KEY),
            last_frame,
        ):
            del self._pending_frames[decoded_frame.decode_index]
            if not self._should_output(decoded_frame):
                continue
            if self._last_output_frame is not None:
                yield from self._fill_gap(self._last_output_frame, decoded_frame, is_end_of_stream)
            self._output_history.append(decoded_frame)
            self._last_output_frame = decoded_frame
            self._loss_window_remaining = max(self._loss_window_remaining - 1, 0)
            if self._loss_window_remaining == 0:
                self._reported_missing_count = 0
            yield decoded_frame

    def _should_output(self, decoded_frame: DecodedFrame) -> bool:
        # Near a loss, a frame can arrive after a frame was synthesized for its POC.
        is_late = (
            self._last_output_frame is not None
            and decoded_frame.extended_poc <= self._last_output_frame.extended_poc
            and self._loss_window_remaining > 0
        )
        return decoded_frame.is_output and not is_late

    def _count_missing_frames(self, previous_frame: DecodedFrame, next_frame: DecodedFrame) -> int:
        """Return the number of frames missing between the two frames, and update the step estimators.

        The count comes from the POC step or, if that is unreliable, from the PTS step.
        """
        poc_step = (next_frame.extended_poc - previous_frame.extended_poc) / next_frame.poc_step
        pts_step = (
            None
            if previous_frame.pts is None or next_frame.pts is None
            else next_frame.pts - previous_frame.pts
        )
        missing_count = round(poc_step) - 1
        if (
            pts_step is not None
            and self._loss_window_remaining
            and (frame_period := self._pts_step_estimator.steady_step)
        ):
            missing_count_by_pts = round(pts_step / frame_period) - 1
            if not self._poc_step_estimator.steady_step or (
                not next_frame.header.can_reorder and self._has_non_reference_frames
            ):
                missing_count = missing_count_by_pts
            if pts_step > MAX_OUTAGE_SECONDS * TICKS_PER_SECOND:
                missing_count = 0
        if missing_count <= 0 or not self._loss_window_remaining:
            self._poc_step_estimator.add_step(poc_step)
            if pts_step is not None:
                self._pts_step_estimator.add_step(pts_step)
        return missing_count

    def _fill_gap(
        self, previous_frame: DecodedFrame, next_frame: DecodedFrame, is_end_of_stream: bool
    ) -> Iterator[DecodedFrame]:
        is_poc_step_constant = (
            len(self._poc_step_estimator) >= _MIN_CONSTANT_POC_STEPS and self._poc_step_estimator.is_constant
        )
        missing_count = self._count_missing_frames(previous_frame, next_frame)
        if missing_count <= 0:
            next_frame.outage_ticks = self._measure_outage(previous_frame, next_frame)
            return
        if is_end_of_stream or not self._loss_window_remaining:
            # A recording that ends before its last B frames also has gaps, so fill only the reported count.
            fill_count = min(missing_count, self._reported_missing_count)
        else:
            fill_count = min(missing_count, MAX_OUTAGE_SECONDS * _MAX_FRAME_RATE)
        if (
            not fill_count
            and is_poc_step_constant
            and not is_end_of_stream
            and self._is_poc_gap_loss(previous_frame, next_frame, missing_count)
        ):
            fill_count, self._gap_offset = missing_count, next_frame.offset
            self._poc_step_estimator.remove_last_step()
        self._reported_missing_count = max(self._reported_missing_count - fill_count, 0)
        for index in range(1, fill_count + 1):
            yield self._synthesize_frame(
                previous_frame,
                next_frame,
                Fraction(index, fill_count + 1),
                fill_count <= _MAX_INTERPOLATED_FRAMES,
            )

    def _measure_outage(self, previous_frame: DecodedFrame, next_frame: DecodedFrame) -> int:
        """Return the ticks between two frames near a loss if they are too many to fill, and otherwise 0."""
        if previous_frame.pts is None or next_frame.pts is None or not self._loss_window_remaining:
            return 0
        if (pts_step := next_frame.pts - previous_frame.pts) <= MAX_OUTAGE_SECONDS * TICKS_PER_SECOND:
            return 0
        return round(pts_step - (self._pts_step_estimator.steady_step or 0))

    def _is_poc_gap_loss(
        self, previous_frame: DecodedFrame, next_frame: DecodedFrame, missing_count: int
    ) -> bool:
        """Return whether a POC gap indicates lost non-reference B frames, which leave no other evidence."""
        # An edit can remove the leading pictures of a key frame.
        is_edit_point = (
            next_frame.header.recovery_frame_count is not None
            and previous_frame.decode_index < next_frame.decode_index
        )
        if not self._has_non_reference_frames or missing_count > _MAX_UNREPORTED_FRAMES or is_edit_point:
            return False
        if previous_frame.pts is None or next_frame.pts is None:
            return True
        frame_period = self._pts_step_estimator.steady_step
        return (
            frame_period is not None
            and round((next_frame.pts - previous_frame.pts) / frame_period) - 1 == missing_count
        )

    def _synthesize_frame(
        self,
        previous_frame: DecodedFrame,
        next_frame: DecodedFrame,
        fraction: Fraction,
        should_interpolate: bool,
    ) -> DecodedFrame:
        previous_frame.finish_correction()
        next_frame.finish_correction()
        extended_poc = previous_frame.extended_poc + float(fraction) * (
            next_frame.extended_poc - previous_frame.extended_poc
        )
        decoded_frame = DecodedFrame(
            0,
            extended_poc,
            next_frame.poc_step,
            previous_frame.header,
            previous_frame.buffer,
            offset=self._gap_offset,
            method="held",
            next_anchor=next_frame.next_anchor or next_frame,
        )
        if previous_frame.pts is not None and next_frame.pts is not None:
            decoded_frame.pts = previous_frame.pts + round(fraction * (next_frame.pts - previous_frame.pts))
        decoded_frame.loss_map = LossMap(previous_frame.header.geometry, is_completely_lost=True)
        if should_interpolate and self._concealer:
            decoded_frame.buffer = FrameBuffer(
                tuple(np.empty_like(plane) for plane in previous_frame.buffer.planes),
                previous_frame.buffer.format,
            )
            decoded_frame.conceal(
                self._concealer,
                decoded_frame.loss_map.to_pixel_mask(),
                [*self._output_history, next_frame],
                None,
            )
        return decoded_frame
