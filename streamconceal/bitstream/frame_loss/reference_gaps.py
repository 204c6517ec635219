"""Estimation of the extended POCs of the reference frames that were lost in a gap.

An anchor is a frame that follows all previously decoded frames in display order. The B frames between two
anchors follow the later anchor in decoding order. All POCs in this module are extended POCs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from streamconceal.bitstream.model import CodedFrame, MissingReference

_MAX_CANDIDATE_POCS = 64


class FramesAfterGap(NamedTuple):
    frames: list[tuple[int, CodedFrame[Any]]]
    """The frames after a gap, each with its POC."""
    contiguous_count: int
    """The number of entries of `frames` before the next lost frame."""
    is_complete: bool
    """Whether `frames` extends, without further loss, past the B frames of its first anchor."""
    max_poc_before_next_anchor: int | None
    """The maximum POC before the next anchor after `frames[0]`, estimated from that anchor's DTS."""


@dataclass(frozen=True)
class ReferenceGap:
    lookahead: FramesAfterGap
    max_poc: int
    """The maximum POC before the gap."""
    max_poc_from_dts: int | None
    """The maximum POC before the anchor that directly follows the gap, estimated from that anchor's DTS."""
    min_poc: int
    """The minimum POC of a lost frame. Lower POCs have output times before the gap."""
    poc_step: int
    anchor_distance: int
    """The median POC distance between anchors."""
    has_reordering: bool
    used_pocs: frozenset[int]
    reference_pocs: frozenset[int]
    lost_frame_count: int | None
    """The number of lost frames according to the timestamps."""

    @property
    def next_poc(self) -> int:
        return self.lookahead.frames[0][0]

    def is_poc_available(self, extended_poc: int) -> bool:
        return extended_poc >= self.min_poc and extended_poc not in self.used_pocs

    def is_last_lost_frame(self, anchor_poc: int) -> bool:
        """Return whether `anchor_poc` was the last lost frame: all its B frames were received."""
        b_frame_pocs = range(
            max(self.max_poc, anchor_poc - self.anchor_distance) + self.poc_step, anchor_poc, self.poc_step
        )
        return not any(
            self.is_poc_available(extended_poc) for extended_poc in b_frame_pocs[-_MAX_CANDIDATE_POCS:]
        )

    def advance_to_anchor(self, anchor_poc: int) -> "ReferenceGap":
        """Return the gap that remains after an IDR picture at `anchor_poc`."""
        used_pocs, reference_pocs = self.used_pocs | {anchor_poc}, self.reference_pocs | {anchor_poc}
        return replace(
            self, max_poc=anchor_poc, min_poc=anchor_poc, used_pocs=used_pocs, reference_pocs=reference_pocs
        )

    def find_lost_anchor(self) -> int | None:
        """Return the POC of the last anchor in the gap, or None if no anchor was lost."""
        if self.next_poc < self.max_poc or self.lost_frame_count == 0:
            return None
        resumes_with_b_frame = self.has_reordering and self.lookahead.frames[0][1].header.slice_type == "B"
        anchor_poc = (
            self._estimate_anchor_from_b_frames()
            if resumes_with_b_frame
            else self._estimate_anchor_from_next_anchor()
        )
        return anchor_poc if anchor_poc > self.max_poc and self.is_poc_available(anchor_poc) else None

    def _estimate_anchor_from_b_frames(self) -> int:
        lookahead = self.lookahead
        b_frames = takewhile(
            lambda entry: entry[1].header.slice_type == "B", lookahead.frames[: lookahead.contiguous_count]
        )
        anchor_poc = max(extended_poc for extended_poc, _ in b_frames) + self.poc_step
        while anchor_poc in self.used_pocs and not lookahead.is_complete:
            anchor_poc += self.poc_step
        # The last B frames may also be lost, in which case the anchor has a higher POC.
        if (
            lookahead.max_poc_before_next_anchor is not None
            and 0 <= lookahead.max_poc_before_next_anchor - anchor_poc <= 2 * self.poc_step
        ):
            return lookahead.max_poc_before_next_anchor
        periodic_poc = self.max_poc + self.anchor_distance
        return (
            periodic_poc
            if not lookahead.is_complete and periodic_poc > anchor_poc and self.is_poc_available(periodic_poc)
            else anchor_poc
        )

    def _estimate_anchor_from_next_anchor(self) -> int:
        highest_poc = min(extended_poc for extended_poc, _ in self.lookahead.frames) - self.poc_step
        if self.max_poc_from_dts is not None:
            return min(self.max_poc_from_dts, highest_poc)
        return (
            highest_poc
            if self.lookahead.is_complete
            else min(highest_poc, self.next_poc - self.anchor_distance)
        )

    def select_references(self, reference_count: int) -> list[MissingReference]:
        """Return the `reference_count` most likely lost references, in decoding order."""
        if not reference_count:
            return []
        anchor_poc = self.find_lost_anchor()
        highest_poc = self.max_poc if anchor_poc is None else anchor_poc
        available_pocs = [
            extended_poc
            for extended_poc in range(highest_poc, self.min_poc - 1, -self.poc_step)[:_MAX_CANDIDATE_POCS]
            if self.is_poc_available(extended_poc)
        ]
        selected_pocs = self.sort_in_decoding_order(
            self._sort_by_likelihood(available_pocs)[:reference_count]
        )
        # The frame_num gap requires `reference_count` frames even if fewer POCs are available.
        hidden_references = [
            MissingReference(min(self.max_poc, self.next_poc - self.poc_step), is_output=False)
        ] * (reference_count - len(selected_pocs))
        return hidden_references + [MissingReference(extended_poc) for extended_poc in selected_pocs]

    def select_last_references(self, max_count: int) -> list[MissingReference]:
        """Return the last references of a long gap: at least 1, and at most 2 or `max_count`."""
        anchor_poc = self.find_lost_anchor()
        if anchor_poc is None:
            return [MissingReference(self.next_poc - self.poc_step, is_output=False)]
        first_poc = max(anchor_poc - self.anchor_distance, self.max_poc + self.poc_step, self.min_poc)
        gap_tail = replace(self, max_poc=first_poc - self.poc_step, min_poc=first_poc)
        candidate_pocs = range(anchor_poc, first_poc - 1, -self.poc_step)[:_MAX_CANDIDATE_POCS]
        available_pocs = [
            extended_poc for extended_poc in candidate_pocs if self.is_poc_available(extended_poc)
        ] or [anchor_poc]
        return [
            MissingReference(extended_poc)
            for extended_poc in gap_tail.sort_in_decoding_order(
                gap_tail._sort_by_likelihood(available_pocs)[: min(max_count, 2)]
            )
        ]

    def _sort_by_likelihood(self, extended_pocs: Iterable[int]) -> list[int]:
        """Return the last anchor's POC, then repeatedly the POC that best bisects a non-reference run."""
        remaining_pocs, ranked_pocs, reference_pocs = sorted(extended_pocs), [], set(self.reference_pocs)
        if remaining_pocs and remaining_pocs[-1] > self.max_poc:
            ranked_pocs.append(remaining_pocs.pop())

        def compute_split_score(extended_poc: int) -> int:
            lower_poc = max(
                (reference_poc for reference_poc in reference_pocs if reference_poc < extended_poc),
                default=extended_poc - self.poc_step,
            )
            upper_poc = min(
                (reference_poc for reference_poc in reference_pocs if reference_poc > extended_poc),
                default=extended_poc + self.poc_step,
            )
            return (extended_poc - lower_poc) * (upper_poc - extended_poc)

        while remaining_pocs:
            reference_pocs.update(ranked_pocs)
            ranked_pocs.append(max(remaining_pocs, key=compute_split_score))
            remaining_pocs.remove(ranked_pocs[-1])
        return ranked_pocs

    def sort_in_decoding_order(self, extended_pocs: Iterable[int]) -> list[int]:
        ranked_pocs = self._sort_by_likelihood(extended_pocs)
        last_poc = max(ranked_pocs, default=0)
        reordered_pocs = [extended_poc for extended_poc in ranked_pocs if extended_poc <= self.max_poc]
        earlier_pocs = sorted(
            extended_poc
            for extended_poc in ranked_pocs
            if self.max_poc < extended_poc <= last_poc - self.anchor_distance
        )
        return (
            reordered_pocs
            + earlier_pocs
            + [
                extended_poc
                for extended_poc in ranked_pocs
                if extended_poc > max(self.max_poc, last_poc - self.anchor_distance)
            ]
        )
