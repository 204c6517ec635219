"""Planning of the decoder input: the received frames, and placeholders for lost reference frames.

A lost non-reference frame gets no placeholder. The planner only counts it, and the reorder buffer synthesizes
it from the adjacent frames in display order.
"""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Generic

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.bitstream.frame_loss.dts_tracker import DtsTracker
from streamconceal.bitstream.frame_loss.orphan_slices import extract_orphan_slices, find_orphan_runs
from streamconceal.bitstream.frame_loss.poc_timeline import PocTimeline, PreviousPoc
from streamconceal.bitstream.frame_loss.reference_gaps import ReferenceGap
from streamconceal.bitstream.frame_loss.reference_tracker import PlannerSyntax
from streamconceal.bitstream.model import CodedFrame, CodedPicture, HeaderT, ReferenceState, Slice
from streamconceal.bitstream.peekable import PeekableIterator

_LOOKAHEAD_FRAMES = 18
# PSI tables repeat at least twice per second, so their continuity counters reveal an undetected loss within
# this number of frames.
_SUSPECTED_GAP_DELAY_FRAMES = 13
_RECENT_FRAME_COUNT = 8


class DecodePlanner(Generic[HeaderT]):
    def __init__(self, syntax: PlannerSyntax[HeaderT], frames: Iterable[CodedFrame[HeaderT]]) -> None:
        self.skipped_frame_count = 0
        """The number of frames that preceded the first frame at which decoding can start."""
        self.hidden_leading_count = 0
        """The number of later frames that are not output, because their references precede that frame."""
        self._syntax = syntax
        self._queue = PeekableIterator(frames)
        self._reference_tracker = syntax.create_reference_tracker()
        self._dts_tracker = DtsTracker(self._queue)
        self._timeline = PocTimeline(syntax.default_poc_step, self._dts_tracker.step_estimator)
        self._decode_indices = count(1)
        self._previous_frame: CodedFrame[HeaderT] | None = None
        self._has_reported_missing_blocks = False
        """Whether `report_missing_blocks` was called for `_previous_frame`."""
        self._orphan_slices: list[Slice[HeaderT]] = []
        self._last_loss_index = -_RECENT_FRAME_COUNT
        self._start_poc = self._start_poc_margin = 0
        self._recovery_points: list[tuple[int, int]] = []
        """For each recovery point, the extended POC from which the output is exact, and its `decode_index`.
        """
        self._has_field_pairs = self._outputs_leading_frames = False

    @property
    def frame_period(self) -> float | None:
        """The frame period in 90 kHz ticks, or None if the stream has no timestamps."""
        return self._dts_tracker.frame_period or self._dts_tracker.step_estimator.typical_step

    @property
    def field_period(self) -> float | None:
        """The field period in 90 kHz ticks if the timestamps have a 3:2 cadence, or else None."""
        return self._dts_tracker.step_estimator.field_period

    def iter_frames(self) -> Iterator[CodedFrame[HeaderT]]:
        for frame in self._queue:
            if self._previous_frame is None and not frame.can_start_decoding:
                self.skipped_frame_count += 1
                continue
            frame.pts, frame.dts = frame.pictures[0].timestamps or (None, None)
            if self._has_corrupt_pts(frame):
                frame.pts = None
            self._add_missing_field(frame)
            if self._previous_frame is None:
                self._start_stream(frame)
            else:
                yield from self._plan_next_frame(self._previous_frame, frame)
            self._register_frame(frame)
            self.hidden_leading_count += frame.precedes_start and not frame.is_output
            self._check_frame_end(frame)
            self._previous_frame, self._has_reported_missing_blocks = frame, False
            yield frame

    def report_missing_blocks(self, frame: CodedFrame[HeaderT]) -> None:
        """Record that a decoder found missing blocks in `frame` or a copy of it, which is evidence of loss.

        The evidence applies to planning the next frame, so this call must precede the request for that frame
        from `iter_frames`. A later call has no effect, so a queue between the planner and the decoder would
        change the output.
        """
        decode_index = frame.reference_state.decode_index
        if self._previous_frame and self._previous_frame.reference_state.decode_index == decode_index:
            self._has_reported_missing_blocks = True

    def _has_corrupt_pts(self, frame: CodedFrame[HeaderT]) -> bool:
        """Return whether a bit error moved the PTS of `frame` far beyond its DTS.

        Output timestamps are monotonic, so such a PTS would also shift all later frames.
        """
        frame_period = self._dts_tracker.step_estimator.typical_step if frame.pts != frame.dts else None
        if (
            frame.pts is None
            or frame.dts is None
            or not frame_period
            or frame.pts - frame.dts < _LOOKAHEAD_FRAMES * frame_period
        ):
            return False
        # After a real pause, the next anchor has an even later PTS.
        anchors = (
            later_frame.pictures[0]
            for later_frame in self._queue.peek_many(_LOOKAHEAD_FRAMES)
            if later_frame.header.slice_type != "B"
        )
        next_anchor = next(anchors, None)
        return bool(next_anchor and next_anchor.timestamps and next_anchor.timestamps[0] < frame.pts)

    def _start_stream(self, frame: CodedFrame[HeaderT]) -> None:
        header, extended_poc = frame.header, self._compute_poc_after_reset(frame)
        frame.reference_state.extended_poc, frame.resets_decoder = extended_poc, True
        self._timeline.previous_poc = PreviousPoc(header.poc_lsb, extended_poc)
        self._dts_tracker.advance(frame, None)
        self._start_poc = extended_poc + (header.recovery_frame_count or 0) * self._timeline.poc_step
        self._start_poc_margin = (
            bool(header.recovery_frame_count) * _RECENT_FRAME_COUNT * self._timeline.poc_step
        )
        self._outputs_leading_frames = header.resets_poc and self._syntax.has_closed_gop_at_reset

    def _add_missing_field(self, frame: CodedFrame[HeaderT]) -> None:
        """Add a placeholder field to an unpaired field, unless the field may have been coded unpaired."""
        unpaired_field = frame.pictures[0]
        if unpaired_field.header.parity is None or len(frame.pictures) == 2:
            self._has_field_pairs |= len(frame.pictures) == 2
            return
        next_frame = self._queue.peek()
        is_next_to_gap = (
            unpaired_field.follows_gap or next_frame is None or next_frame.pictures[0].follows_gap
        )
        top_field_first = (self._previous_frame or frame).header.top_field_first
        is_second_field = (
            unpaired_field.header.parity == top_field_first and not unpaired_field.header.resets_poc
        )
        # In a stream of field pairs, a field was coded unpaired only if the next DTS is half a frame later.
        is_standalone = (
            unpaired_field.timestamps
            and unpaired_field.next_dts
            and unpaired_field.next_dts - unpaired_field.timestamps[1] < 0.75 * (self.frame_period or 0)
        )
        if not is_next_to_gap and (not self._has_field_pairs or (is_standalone and not is_second_field)):
            return
        complementary_field = self._reference_tracker.make_complementary_field(
            unpaired_field, is_first_field=is_second_field
        )
        complementary_field.follows_gap = unpaired_field.follows_gap
        complementary_field.offset = unpaired_field.offset
        frame.pictures.insert(0 if is_second_field else 1, complementary_field)
        if is_second_field:
            frame.pts = frame.dts = None

    def _check_frame_end(self, frame: CodedFrame[HeaderT]) -> None:
        """Detect whether the last bytes of `frame` belong to a later frame, because of a gap."""
        picture, self._orphan_slices = frame.pictures[-1], []
        # Reading the next frame adds latency to a live stream, so read it only if a gap is possible.
        is_gap_located = picture.slices[-1].is_truncated and not self._syntax.has_anonymous_slices
        if is_gap_located or (
            self._dts_tracker.is_next_dts(picture.next_dts) and not find_orphan_runs(picture.slices)
        ):
            return
        next_frame, missing_count = self._queue.peek(), None
        if next_frame:
            # Without a detected gap, the DTS of a later frame does not show where frames are missing.
            lookahead_count = _LOOKAHEAD_FRAMES if next_frame.pictures[0].follows_gap else 0
            missing_count = self._dts_tracker.count_missing_frames(
                next_frame, islice(self._queue.peek_many(lookahead_count), 1, None)
            )
        if self._syntax.has_anonymous_slices:
            self._orphan_slices = extract_orphan_slices(picture, has_missing_frames=bool(missing_count))
        if (
            not next_frame
            or missing_count == 0
            or next_frame.pictures[0].follows_gap
            or picture.slices[-1].is_truncated
        ):
            return
        # Frames are missing without a detected gap. The continuity counter misses a loss of 16 packets.
        extended_poc = self._timeline.previous_poc.unwrap_poc(next_frame.header)
        frame.has_suspected_gap = self._has_missing_reference(next_frame, extended_poc) or bool(
            missing_count
            and (
                self._has_wrapped_poc(next_frame, extended_poc)
                or self._has_concurrent_loss(picture, next_frame)
            )
        )

    def _has_wrapped_poc(self, frame: CodedFrame[HeaderT], extended_poc: int) -> bool:
        """Return whether only a loss explains the POC of `frame`. Such a loss can also wrap frame_num."""
        timestamps = frame.pictures[0].timestamps
        return (
            timestamps is not None
            and not (frame.header.resets_poc or frame.can_start_decoding)
            and self._timeline.is_pts_after_higher_poc(timestamps[0], extended_poc)
        )

    def _has_concurrent_loss(self, picture: CodedPicture[HeaderT], next_frame: CodedFrame[HeaderT]) -> bool:
        """Return whether other PIDs lost packets while `picture` was being received."""
        gap_offsets = (
            later_frame.pictures[0].suspected_gap_offset
            for later_frame in self._queue.peek_many(_SUSPECTED_GAP_DELAY_FRAMES)
        )
        end_offset = next_frame.pictures[0].offset
        return picture.suspected_gap_offset is not None or any(
            gap_offset is not None and gap_offset <= end_offset for gap_offset in gap_offsets
        )

    def _is_before_start(self, extended_poc: int) -> bool:
        # With gradual decoding refresh, the first exact frame may be a B frame whose anchor is already
        # decoded.
        return (
            extended_poc < self._start_poc
            and self._timeline.max_poc <= self._start_poc + self._start_poc_margin
        )

    def _has_missing_reference(self, frame: CodedFrame[HeaderT], extended_poc: int) -> bool:
        return not self._is_before_start(extended_poc) and self._reference_tracker.has_missing_reference(
            frame, extended_poc
        )

    def _has_loss_evidence(
        self, previous_frame: CodedFrame[HeaderT], frame: CodedFrame[HeaderT], extended_poc: int
    ) -> bool:
        """Return whether data was lost between `previous_frame` and `frame`.

        A DTS gap alone is not evidence, because intact variable-frame-rate video also has such gaps.
        """
        picture = frame.pictures[0]
        if (
            picture.follows_gap
            or picture.slices[0].first_block
            or previous_frame.has_suspected_gap
            or self._has_reported_missing_blocks
        ):
            return True
        if self._orphan_slices or self._has_missing_reference(frame, extended_poc):
            return True
        # MPEG-2 does not signal references, so a lost anchor is detectable only as an unused POC range.
        if not self._syntax.has_anonymous_slices or frame.header.resets_poc:
            return False
        if extended_poc <= self._timeline.max_poc + 1:
            return not self._is_before_start(extended_poc) and not self._timeline.is_plausible_poc(
                extended_poc
            )
        if self._dts_tracker.dts is not None and not self._dts_tracker.count_missing_frames(frame, ()):
            return False
        gap = self._describe_gap(frame, extended_poc, None)
        return (
            gap.lookahead.is_complete
            and gap.find_lost_anchor() is not None
            and gap.next_poc - gap.max_poc > gap.anchor_distance
        )

    def _plan_next_frame(
        self, previous_frame: CodedFrame[HeaderT], frame: CodedFrame[HeaderT]
    ) -> Iterator[CodedFrame[HeaderT]]:
        """Assign the extended POC of `frame`, and yield placeholders for the references lost before it."""
        timeline, header = self._timeline, frame.header
        extended_poc = timeline.previous_poc.unwrap_poc(header)
        frame.follows_loss = self._has_loss_evidence(previous_frame, frame, extended_poc)
        if frame.follows_loss:
            self._last_loss_index = previous_frame.reference_state.decode_index
            frame.preceding_loss_count = self._dts_tracker.count_missing_frames(
                frame, self._queue.peek_many(_LOOKAHEAD_FRAMES)
            )
            if frame.pts is None:
                frame.pts = self._dts_tracker.estimate_pts(frame, timeline.poc_step)
        self._dts_tracker.advance(frame, frame.preceding_loss_count)
        poc_from_pts = (
            timeline.estimate_poc(frame.pts)
            if previous_frame.reference_state.decode_index - self._last_loss_index < _RECENT_FRAME_COUNT
            else None
        )
        if header.resets_poc:
            extended_poc = max(self._compute_poc_after_reset(frame), poc_from_pts or 0)
        elif frame.follows_loss and not self._is_continuous(frame, extended_poc, poc_from_pts):
            extended_poc = self._compute_poc_after_discontinuity(frame, poc_from_pts)
            frame.resets_decoder = True
        elif not timeline.is_plausible_poc(extended_poc) and not self._is_before_start(extended_poc):
            extended_poc = self._compute_poc_after_reset(frame)
            timeline.previous_poc = PreviousPoc(header.poc_lsb, extended_poc)
        frame.reference_state.extended_poc = extended_poc
        if frame.follows_loss and (
            frame.preceding_loss_count != 0
            or frame.resets_decoder
            or self._has_missing_reference(frame, extended_poc)
        ):
            yield from self._generate_placeholders(frame)

    def _is_continuous(self, frame: CodedFrame[HeaderT], extended_poc: int, poc_from_pts: int | None) -> bool:
        matches_pts = (
            poc_from_pts is None
            or abs(extended_poc - poc_from_pts) < self._timeline.poc_step
            or frame.preceding_loss_count == 0
        )
        return (
            matches_pts
            and self._timeline.is_plausible_poc(extended_poc)
            and self._reference_tracker.is_continuous(frame, frame.preceding_loss_count)
        )

    def _compute_poc_after_reset(self, frame: CodedFrame[HeaderT]) -> int:
        """Return an extended POC above all earlier frames that leaves space for the leading frames of
        `frame`.
        """
        header = frame.header
        poc_lead = header.poc_lsb if self._syntax.has_anonymous_slices and header.resets_poc else 0
        for later_frame in self._queue.peek_many(_LOOKAHEAD_FRAMES if header.can_reorder else 0):
            distance = wrap_difference(header.poc_lsb - later_frame.header.poc_lsb, header.max_poc_lsb)
            if distance <= 0 or later_frame.header.resets_poc or later_frame.pictures[0].follows_gap:
                break
            poc_lead = max(poc_lead, distance)
        return self._timeline.max_poc + self._timeline.poc_step + poc_lead

    def _compute_poc_after_discontinuity(self, frame: CodedFrame[HeaderT], poc_from_pts: int | None) -> int:
        timeline = self._timeline
        if poc_from_pts is not None and timeline.is_plausible_poc(poc_from_pts):
            return poc_from_pts
        # A small `poc_lsb` suggests that the picture that reset the POC was lost.
        if 0 <= frame.header.poc_lsb < _LOOKAHEAD_FRAMES * timeline.poc_step:
            return timeline.max_poc + timeline.poc_step + frame.header.poc_lsb
        return self._compute_poc_after_reset(frame)

    def _describe_gap(
        self, frame: CodedFrame[HeaderT], extended_poc: int, lost_frame_count: int | None
    ) -> ReferenceGap:
        return self._timeline.describe_gap(
            frame,
            extended_poc,
            self._queue.peek_many(_LOOKAHEAD_FRAMES),
            lost_frame_count,
            self._dts_tracker.previous_dts,
        )

    def _generate_placeholders(self, frame: CodedFrame[HeaderT]) -> Iterator[CodedFrame[HeaderT]]:
        if frame.resets_decoder:
            self._reference_tracker.reset()
        elif not self._reference_tracker.can_need_placeholders(frame, frame.reference_state.extended_poc):
            # Describing the gap requires reading to the next anchor, which adds latency to a live stream.
            return
        gap = self._describe_gap(frame, frame.reference_state.extended_poc, frame.preceding_loss_count)
        missing_references = self._reference_tracker.find_missing_references(frame, gap)
        if missing_references or frame.resets_decoder:
            frame.preceding_loss_count = frame.preceding_loss_count and max(
                frame.preceding_loss_count - sum(entry.is_output for entry in missing_references), 0
            )
        for index, (extended_poc, is_output) in enumerate(missing_references):
            remaining_count = len(missing_references) - index - 1
            picture = self._reference_tracker.make_placeholder(extended_poc, frame, gap, remaining_count)
            picture.offset = frame.pictures[0].offset
            has_same_geometry = all(
                orphan.header.geometry == picture.header.geometry for orphan in self._orphan_slices
            )
            picture.orphan_slices = (
                self._orphan_slices
                if has_same_geometry and not remaining_count and gap.is_last_lost_frame(extended_poc)
                else []
            )
            placeholder = CodedFrame(
                [picture], ReferenceState(0, extended_poc), is_output=is_output, follows_loss=True
            )
            # The decoder reset and the loss count apply to the first placeholder of the gap.
            placeholder.resets_decoder = frame.resets_decoder
            placeholder.preceding_loss_count = frame.preceding_loss_count
            frame.resets_decoder, frame.preceding_loss_count = False, 0
            self._register_frame(placeholder)
            yield placeholder
        if missing_references or frame.resets_decoder:
            self._timeline.previous_poc = PreviousPoc(
                frame.header.poc_lsb, frame.reference_state.extended_poc
            )

    def _register_frame(self, frame: CodedFrame[HeaderT]) -> None:
        timeline, reference_state = self._timeline, frame.reference_state
        reference_state.decode_index = next(self._decode_indices)
        frame.pts = timeline.estimate_pts(reference_state.extended_poc) if frame.pts is None else frame.pts
        frame.poc_step = timeline.poc_step
        frame.precedes_start = self._is_before_start(reference_state.extended_poc)
        frame.is_output &= frame.header.is_output and (
            self._outputs_leading_frames or frame.header.is_decodable_leading or not frame.precedes_start
        )
        frame.references = self._reference_tracker.add_frame(frame)
        frame.refresh_decode_index = self._update_recovery_points(frame)
        timeline.record_frame(frame)

    def _update_recovery_points(self, frame: CodedFrame[HeaderT]) -> int:
        """Record `frame` if it is a recovery point, and return its `refresh_decode_index`.

        A recovery point removes older damage from the frames at or after its recovery POC.
        """
        reference_state, recovery_frame_count = frame.reference_state, frame.header.recovery_frame_count
        if recovery_frame_count is not None:
            recovery_poc = reference_state.extended_poc + recovery_frame_count * frame.poc_step
            del self._recovery_points[:-_RECENT_FRAME_COUNT]
            self._recovery_points.append((recovery_poc, reference_state.decode_index))
        indices = (index for poc, index in self._recovery_points if poc <= reference_state.extended_poc)
        return max(indices, default=0)
