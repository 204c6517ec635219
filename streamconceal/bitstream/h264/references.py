"""Reference picture marking (8.2.5) and reference list construction (8.2.4), at frame granularity."""

from collections.abc import Iterator
from dataclasses import replace

from streamconceal.bitstream.frame_loss.reference_gaps import ReferenceGap
from streamconceal.bitstream.h264 import placeholders, slices
from streamconceal.bitstream.h264.slices import H264Header, RefPicListModifications
from streamconceal.bitstream.model import CodedFrame, CodedPicture, MissingReference, ReferenceState

_MAX_DPB_FRAMES = 16


def _to_frame_num(header: H264Header, pic_num: int) -> int:
    """Convert `pic_num` to a frame_num. In a field picture, each frame has two picture numbers."""
    frame_num = pic_num if header.parity is None else pic_num >> 1
    return frame_num % (1 << header.sps.log2_max_frame_num)


def get_curr_pic_num(header: H264Header) -> int:
    return header.frame_num if header.parity is None else 2 * header.frame_num + 1


def iter_modified_pic_nums(
    header: H264Header, modifications: RefPicListModifications
) -> Iterator[int | None]:
    """Yield the picture number of each entry of `modifications`, or None for a long-term entry."""
    pic_num = get_curr_pic_num(header)
    for modification_of_pic_nums_idc, value in modifications:
        if modification_of_pic_nums_idc != slices.MODIFICATION_LONG_TERM:
            pic_num += (value + 1) * (1 if modification_of_pic_nums_idc else -1)
        yield None if modification_of_pic_nums_idc == slices.MODIFICATION_LONG_TERM else pic_num


def _iter_modified_frames(
    header: H264Header, modifications: RefPicListModifications
) -> Iterator[tuple[bool, int]]:
    """Yield for each modification whether it is long-term, and its long-term index or frame_num."""
    for (_, value), pic_num in zip(modifications, iter_modified_pic_nums(header, modifications), strict=True):
        yield pic_num is None, _to_frame_num(header, value if pic_num is None else pic_num)


def _get_mmco_frame_num(header: H264Header, difference_of_pic_nums_minus1: int) -> int:
    return _to_frame_num(header, get_curr_pic_num(header) - difference_of_pic_nums_minus1 - 1)


def _iter_referenced_frame_nums(header: H264Header) -> Iterator[int]:
    for modifications in header.ref_pic_list_modifications:
        yield from (
            frame_num
            for is_long_term, frame_num in _iter_modified_frames(header, modifications)
            if not is_long_term
        )
    for mmco, *operands in header.mmco_list:
        if mmco in (slices.MMCO_UNMARK_SHORT_TERM, slices.MMCO_SHORT_TO_LONG_TERM):
            yield _get_mmco_frame_num(header, operands[0])


def _move_anchor_to_frame_num(
    missing_references: list[MissingReference], header: H264Header, gap: ReferenceGap
) -> list[MissingReference]:
    """Reorder `missing_references` so that the placeholder of the anchor gets the correct frame_num.

    The first entry in list 0 of the next P picture is the last anchor, which identifies that frame_num.
    """
    anchor = max(missing_references, default=None)
    later_headers = (frame.header for _, frame in gap.lookahead.frames[: gap.lookahead.contiguous_count])
    next_anchor_header = next((candidate for candidate in later_headers if candidate.slice_type != "B"), None)
    if (
        anchor is None
        or anchor.extended_poc <= gap.max_poc
        or next_anchor_header is None
        or next_anchor_header.slice_type != "P"
    ):
        return missing_references
    is_long_term, frame_num = next(
        _iter_modified_frames(next_anchor_header, next_anchor_header.ref_pic_list_modifications[0]),
        (False, next_anchor_header.frame_num - 1),
    )
    later_reference_count = (header.frame_num - 1 - frame_num) % (1 << header.sps.log2_max_frame_num)
    if is_long_term or later_reference_count >= len(missing_references):
        return missing_references
    other_references = [entry for entry in missing_references if entry is not anchor]
    if later_reference_count != len(missing_references) - 1 - missing_references.index(anchor):
        other_references.sort()
    anchor_index = len(other_references) - later_reference_count
    return [*other_references[:anchor_index], anchor, *other_references[anchor_index:]]


class H264ReferenceTracker:
    def __init__(self) -> None:
        self._short_term: dict[int, ReferenceState] = {}
        """The short-term references by frame_num, oldest first."""
        self._long_term: dict[int, ReferenceState] = {}
        self._prev_ref_frame_num: int | None = None
        self._uses_mmco = False

    def _count_frame_num_gap(self, header: H264Header) -> int:
        if header.is_idr or self._prev_ref_frame_num is None or header.frame_num == self._prev_ref_frame_num:
            return 0
        return (header.frame_num - self._prev_ref_frame_num - 1) % (1 << header.sps.log2_max_frame_num)

    def has_missing_reference(self, frame: CodedFrame[H264Header], extended_poc: int) -> bool:
        return (
            self._count_frame_num_gap(frame.header) > 0
            and not frame.header.sps.gaps_in_frame_num_value_allowed_flag
        )

    def is_continuous(self, frame: CodedFrame[H264Header], lost_frame_count: int | None) -> bool:
        # Without timestamps, a frame_num gap that wraps well past 0 more likely indicates a lost IDR picture.
        max_gap = frame.header.frame_num + 2 if lost_frame_count is None else max(lost_frame_count, 2)
        return self._count_frame_num_gap(frame.header) <= min(max_gap, _MAX_DPB_FRAMES)

    def reset(self) -> None:
        self._short_term, self._long_term, self._prev_ref_frame_num = {}, {}, None

    def can_need_placeholders(self, frame: CodedFrame[H264Header], extended_poc: int) -> bool:
        return self._prev_ref_frame_num is None or self._count_frame_num_gap(frame.header) > 0

    def find_missing_references(
        self, frame: CodedFrame[H264Header], gap: ReferenceGap
    ) -> list[MissingReference]:
        header = frame.header
        if header.is_idr:
            return []
        if self._prev_ref_frame_num is not None:
            return _move_anchor_to_frame_num(
                gap.select_references(self._count_frame_num_gap(header)), header, gap
            )
        # After a decoder reset, a small frame_num and POC indicate a lost IDR picture.
        idr_poc = gap.next_poc - (
            header.poc_lsb if header.sps.pic_order_cnt_type != 1 else header.frame_num * gap.poc_step
        )
        if idr_poc == gap.next_poc and frame.pictures[0].is_placeholder:
            return []
        if idr_poc > gap.max_poc and 0 < header.frame_num <= min(
            _MAX_DPB_FRAMES, gap.lost_frame_count or _MAX_DPB_FRAMES
        ):
            return [
                MissingReference(idr_poc),
                *_move_anchor_to_frame_num(
                    gap.advance_to_anchor(idr_poc).select_references(header.frame_num - 1), header, gap
                ),
            ]
        return _move_anchor_to_frame_num(
            gap.select_last_references(max(header.sps.max_num_ref_frames, 1)), header, gap
        )

    def _select_frame_to_evict(self, header: H264Header, gap: ReferenceGap) -> int | None:
        """Return the frame_num that a placeholder should unmark, or None for the sliding window.

        The lost MMCOs are unknown, but they cannot have unmarked a frame that later headers reference.
        """
        if (
            not self._uses_mmco
            or len(self._short_term) + len(self._long_term) < header.sps.max_num_ref_frames
        ):
            return None
        headers = (
            picture.slices[0].header for _, frame in gap.lookahead.frames for picture in frame.pictures
        )
        referenced_frame_nums = {
            frame_num for later_header in headers for frame_num in _iter_referenced_frame_nums(later_header)
        }
        unused_frame_nums = [
            frame_num for frame_num in self._short_term if frame_num not in referenced_frame_nums
        ]
        return min(
            unused_frame_nums, key=lambda frame_num: self._short_term[frame_num].extended_poc, default=None
        )

    def make_placeholder(
        self, extended_poc: int, frame: CodedFrame[H264Header], gap: ReferenceGap, remaining_count: int
    ) -> CodedPicture[H264Header]:
        header = frame.header
        frame_num = header.frame_num - remaining_count - 1
        poc_lsb = header.poc_lsb + extended_poc - gap.next_poc
        return placeholders.make_reference_frame(
            frame.pictures[0], frame_num, poc_lsb, self._select_frame_to_evict(header, gap)
        )

    def make_complementary_field(
        self, unpaired_field: CodedPicture[H264Header], *, is_first_field: bool
    ) -> CodedPicture[H264Header]:
        header = unpaired_field.header
        assert header.parity is not None
        poc_offset = 0 if header.sps.pic_order_cnt_type == 2 else -1 if is_first_field else 1
        complementary_header = replace(
            header, parity=1 - header.parity, poc_lsb=header.poc_lsb + poc_offset, mmco_list=()
        )
        complementary_header.is_idr = complementary_header.resets_poc = False
        complementary_header.top_field_first = header.top_field_first != is_first_field
        return placeholders.make_placeholder(complementary_header, unpaired_field.parameter_sets)

    def add_frame(self, frame: CodedFrame[H264Header]) -> list[ReferenceState]:
        header = frame.header
        if header.is_idr:
            self.reset()
        headers = [coded_slice.header for picture in frame.pictures for coded_slice in picture.slices]
        distinct_headers = {
            (
                slice_header.parity,
                slice_header.num_ref_idx_active,
                slice_header.ref_pic_list_modifications,
            ): slice_header
            for slice_header in headers
        }.values()
        references = [
            reference_state
            for slice_header in distinct_headers
            for reference_state in self._iter_reference_lists(
                slice_header, frame.reference_state.extended_poc
            )
        ]
        if header.is_reference:
            self._mark_references(frame)
        elif self._count_frame_num_gap(header) or self._prev_ref_frame_num is None:
            self._prev_ref_frame_num = (header.frame_num - 1) % (1 << header.sps.log2_max_frame_num)
        frame.oldest_reference_index = min(
            (entry.decode_index for entry in (*self._short_term.values(), *self._long_term.values())),
            default=0,
        )
        return references

    def _iter_reference_lists(self, header: H264Header, extended_poc: int) -> Iterator[ReferenceState]:
        newest_first = list(reversed(self._short_term.values()))
        by_poc = sorted(newest_first, key=lambda state: state.extended_poc)
        past_references = [state for state in reversed(by_poc) if state.extended_poc < extended_poc]
        future_references = [state for state in by_poc if state.extended_poc >= extended_poc]
        initial_lists = (
            [newest_first]
            if header.slice_type == "P"
            else [past_references + future_references, future_references + past_references]
        )
        for initial_list, num_ref_idx_active, modifications in zip(
            initial_lists, header.num_ref_idx_active, header.ref_pic_list_modifications, strict=False
        ):
            modified_entries = [
                (self._long_term if is_long_term else self._short_term).get(index)
                for is_long_term, index in _iter_modified_frames(header, modifications)
            ]
            # An entry that is not in the DPB is replaced by the first entry of the initial list.
            list_head = [state or initial_list[0] for state in modified_entries if state or initial_list]
            list_tail = [
                entry for entry in (*initial_list, *self._long_term.values()) if entry not in list_head
            ]
            # Field lists alternate parities, so they cover at most num_ref_idx_active frames.
            yield from (list_head + list_tail)[:num_ref_idx_active]

    def _mark_references(self, frame: CodedFrame[H264Header]) -> None:
        header = frame.header
        self._short_term.pop(header.frame_num, None)
        self._short_term[header.frame_num] = frame.reference_state
        self._prev_ref_frame_num = header.frame_num
        for picture in frame.pictures:
            for mmco, *operands in picture.header.mmco_list:
                self._apply_mmco(picture.header, frame.reference_state, mmco, operands)
        capacity = max(header.sps.max_num_ref_frames, 1)
        while self._short_term and len(self._short_term) + len(self._long_term) > capacity:
            del self._short_term[next(iter(self._short_term))]

    def _apply_mmco(
        self, header: H264Header, current_state: ReferenceState, mmco: int, operands: list[int]
    ) -> None:
        self._uses_mmco = True
        match mmco:
            case slices.MMCO_UNMARK_SHORT_TERM:
                self._short_term.pop(_get_mmco_frame_num(header, operands[0]), None)
            case slices.MMCO_UNMARK_LONG_TERM:
                self._long_term.pop(_to_frame_num(header, operands[0]), None)
            case slices.MMCO_SHORT_TO_LONG_TERM:
                if reference_state := self._short_term.pop(_get_mmco_frame_num(header, operands[0]), None):
                    self._long_term[operands[1] % _MAX_DPB_FRAMES] = reference_state
            case slices.MMCO_SET_MAX_LONG_TERM:
                self._long_term = {
                    index: reference for index, reference in self._long_term.items() if index < operands[0]
                }
            case slices.MMCO_RESET:
                self._short_term, self._long_term, self._prev_ref_frame_num = {0: current_state}, {}, 0
            case slices.MMCO_CURRENT_TO_LONG_TERM:
                self._short_term.pop(header.frame_num, None)
                self._long_term[operands[0] % _MAX_DPB_FRAMES] = current_state
