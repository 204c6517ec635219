"""The extended POC, which continues across POC wraparounds and resets, and its relation to timestamps."""

from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from statistics import median_low
from typing import Any, NamedTuple

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.bitstream.frame_loss.reference_gaps import FramesAfterGap, ReferenceGap
from streamconceal.bitstream.frame_loss.step_estimator import StepEstimator
from streamconceal.bitstream.model import CodedFrame, PictureHeader

_HISTORY_LENGTH = 48
_MIN_STEP_COUNT = 16
_MAX_REORDER_FRAMES = 32


class PreviousPoc(NamedTuple):
    """The POC of the frame against which later `poc_lsb` values are unwrapped."""

    poc_lsb: int
    extended_poc: int

    def unwrap_poc(self, header: PictureHeader) -> int:
        lsb_difference = header.poc_lsb - self.poc_lsb
        return self.extended_poc + (
            wrap_difference(lsb_difference, header.max_poc_lsb)
            if header.can_reorder
            else lsb_difference % header.max_poc_lsb
        )

    def advance(self, header: PictureHeader, extended_poc: int) -> "PreviousPoc":
        return PreviousPoc(header.poc_lsb, extended_poc) if header.is_poc_base or header.resets_poc else self


class _TimelineEntry(NamedTuple):
    extended_poc: int
    pts: int | None
    is_reference: bool
    slice_type: str
    is_placeholder: bool
    poc_lead: int
    """The extended POC minus the maximum of all earlier frames; negative for a reordered frame."""


class PocTimeline:
    def __init__(self, default_poc_step: int, dts_steps: StepEstimator) -> None:
        self.poc_step = self._default_poc_step = default_poc_step
        self.previous_poc = PreviousPoc(0, 0)
        self.max_poc = -default_poc_step
        self._dts_steps = dts_steps
        self._history: deque[_TimelineEntry] = deque(maxlen=_HISTORY_LENGTH)
        self._reorder_delays: deque[int] = deque(maxlen=4)
        self._poc_and_pts: tuple[int, int] | None = None
        """The extended POC and the PTS of the latest frame that has a PTS."""

    def record_frame(self, frame: CodedFrame[Any]) -> None:
        extended_poc, header = frame.reference_state.extended_poc, frame.header
        self.previous_poc = self.previous_poc.advance(header, extended_poc)
        is_placeholder = all(picture.is_placeholder for picture in frame.pictures)
        if is_placeholder and not frame.is_output:
            return
        # The POC of a placeholder is an estimate, and the encoder synthesizes the first DTS values.
        is_dts_reliable = (
            len(self._history) > 1
            and not frame.follows_loss
            and not any(entry.is_placeholder for entry in list(self._history)[-4:])
        )
        if (
            extended_poc > self.max_poc
            and is_dts_reliable
            and not is_placeholder
            and (poc_from_dts := self.estimate_poc(frame.dts)) is not None
        ):
            self._reorder_delays.append(self.max_poc - poc_from_dts)
        self._history.append(
            _TimelineEntry(
                extended_poc,
                frame.pts,
                header.is_reference,
                header.slice_type,
                is_placeholder,
                extended_poc - self.max_poc,
            )
        )
        self.max_poc = max(self.max_poc, extended_poc)
        if frame.pts is not None:
            self._poc_and_pts = extended_poc, frame.pts
        if len(self._history) < _HISTORY_LENGTH or frame.reference_state.decode_index % _MIN_STEP_COUNT == 0:
            # A loss can only increase a step, so a low quantile is the true step.
            steps = [
                upper_poc - lower_poc
                for lower_poc, upper_poc in pairwise(sorted({entry.extended_poc for entry in self._history}))
            ]
            self.poc_step = (
                sorted(steps)[len(steps) // 6]
                if len(steps) >= _MIN_STEP_COUNT
                else min([self._default_poc_step, *steps])
            )

    def is_plausible_poc(self, extended_poc: int) -> bool:
        return extended_poc > self.max_poc - _MAX_REORDER_FRAMES * self.poc_step and all(
            extended_poc != entry.extended_poc or entry.is_placeholder for entry in self._history
        )

    def is_pts_after_higher_poc(self, pts: int, extended_poc: int) -> bool:
        """Return whether `pts` follows all earlier frames although `extended_poc` does not.

        The result is False unless the recent PTS and POC values are consistent.
        """
        return (
            extended_poc <= self.max_poc
            and self.estimate_poc(pts) is not None
            and all(entry.pts is None or entry.pts < pts for entry in self._history)
        )

    def estimate_pts(self, extended_poc: int) -> int | None:
        frame_period = self._dts_steps.typical_step
        if self._poc_and_pts is None or frame_period is None:
            return None
        return self._poc_and_pts[1] + round(
            (extended_poc - self._poc_and_pts[0]) / self.poc_step * frame_period
        )

    def estimate_poc(self, pts: int | None) -> int | None:
        """Return the extended POC for `pts`, or None unless recent PTS and POC values are consistent."""
        frame_period = self._dts_steps.steady_step
        if pts is None or self._poc_and_pts is None or frame_period is None:
            return None
        origin_poc, origin_pts = self._poc_and_pts

        def convert_to_poc(timestamp: int) -> int:
            return origin_poc + round((timestamp - origin_pts) / frame_period) * self.poc_step

        recent_entries = [entry for entry in list(self._history)[-6:] if entry.pts is not None]
        match_count = sum(
            abs(convert_to_poc(entry.pts or 0) - entry.extended_poc) < self.poc_step
            for entry in recent_entries
        )
        return convert_to_poc(pts) if match_count >= len(recent_entries) - 1 else None

    def describe_gap(
        self,
        frame: CodedFrame[Any],
        extended_poc: int,
        later_frames: Iterable[CodedFrame[Any]],
        lost_frame_count: int | None,
        previous_dts: int | None,
    ) -> ReferenceGap:
        """Describe the gap before `frame`. `previous_dts` is the DTS of the last frame before the gap."""
        has_reordering = frame.header.can_reorder and not self._has_only_low_delay_b_frames()
        lookahead = (
            self._scan_to_next_anchor(frame, extended_poc, later_frames)
            if has_reordering
            else FramesAfterGap([(extended_poc, frame)], 1, True, None)
        )
        poc_leads = [entry.poc_lead for entry in self._history if entry.poc_lead > 0][1:][-8:]
        # The PTS of a lost frame cannot precede its DTS.
        poc_from_dts = self.estimate_poc(previous_dts)
        lowest_poc = min((entry.extended_poc for entry in self._history), default=self.max_poc)
        known_frames = [(entry.extended_poc, entry.is_reference) for entry in self._history]
        known_frames += [(poc, later_frame.header.is_reference) for poc, later_frame in lookahead.frames]
        return ReferenceGap(
            lookahead=lookahead,
            max_poc=self.max_poc,
            max_poc_from_dts=self._estimate_max_poc_before(frame) if frame.header.slice_type != "B" else None,
            min_poc=max(
                lowest_poc,
                self.max_poc - (poc_leads[-1] if poc_leads else 0)
                if poc_from_dts is None
                else poc_from_dts + self.poc_step,
            ),
            poc_step=self.poc_step,
            anchor_distance=median_low(poc_leads) if poc_leads else self.poc_step,
            has_reordering=has_reordering,
            used_pocs=frozenset(poc for poc, _ in known_frames),
            reference_pocs=frozenset(poc for poc, is_reference in known_frames if is_reference),
            lost_frame_count=lost_frame_count,
        )

    def _has_only_low_delay_b_frames(self) -> bool:
        return any(entry.slice_type == "B" for entry in self._history) and all(
            entry.poc_lead > 0 for entry in self._history
        )

    def _estimate_max_poc_before(self, anchor: CodedFrame[Any]) -> int | None:
        """Estimate, from the DTS of `anchor`, the maximum extended POC decoded before `anchor`."""
        timestamps = anchor.pictures[0].timestamps
        poc_from_dts = self.estimate_poc(timestamps[1]) if timestamps else None
        if poc_from_dts is None or len(self._reorder_delays) < 2 or len(set(self._reorder_delays)) > 1:
            return None
        return poc_from_dts + self._reorder_delays[0]

    def _scan_to_next_anchor(
        self, frame: CodedFrame[Any], extended_poc: int, later_frames: Iterable[CodedFrame[Any]]
    ) -> FramesAfterGap:
        """Read `later_frames` up to the next anchor, a POC reset, or a gap that makes the POC ambiguous."""
        frames, contiguous_count = [(extended_poc, frame)], 1
        previous_poc = PreviousPoc(frame.header.poc_lsb, extended_poc)
        for next_frame in later_frames:
            header, picture = next_frame.header, next_frame.pictures[0]
            next_poc = previous_poc.unwrap_poc(header)
            poc_from_pts = self.estimate_poc(picture.timestamps[0]) if picture.timestamps else None
            if header.resets_poc:
                is_complete = contiguous_count == len(frames) and not picture.follows_gap
                return FramesAfterGap(
                    frames, contiguous_count, is_complete, self._estimate_max_poc_before(next_frame)
                )
            is_inside_mini_gop = self.max_poc < next_poc < max(poc for poc, _ in frames)
            if picture.follows_gap and not is_inside_mini_gop and poc_from_pts != next_poc:
                break
            is_contiguous = (
                not picture.follows_gap
                or is_inside_mini_gop
                or self._is_next_in_decoding_order(frames[-1][1], next_frame)
            )
            contiguous_count += is_contiguous and contiguous_count == len(frames)
            frames.append((next_poc, next_frame))
            previous_poc = previous_poc.advance(header, next_poc)
            if header.slice_type != "B":
                return FramesAfterGap(
                    frames,
                    contiguous_count,
                    contiguous_count == len(frames),
                    self._estimate_max_poc_before(next_frame),
                )
        return FramesAfterGap(frames, contiguous_count, False, None)

    def _is_next_in_decoding_order(self, frame: CodedFrame[Any], next_frame: CodedFrame[Any]) -> bool:
        timestamps, next_timestamps = frame.pictures[0].timestamps, next_frame.pictures[0].timestamps
        return bool(
            timestamps
            and next_timestamps
            and self._dts_steps.is_single_step(next_timestamps[1] - timestamps[1])
        )
