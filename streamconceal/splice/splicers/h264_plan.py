"""Plan a splice into H.264 at a key frame that is not an IDR picture, as in most broadcasts.

Only an IDR picture can end a new coded video sequence. The re-encoded pictures are therefore renumbered
to continue the original sequence: they use its SPS and POCs, and contain the number of reference frames
that advances frame_num to the value at which the original resumes. The key frame gets the frame_num of
the last reference frame among itself and its dropped leading pictures.
"""

from dataclasses import dataclass
from typing import cast

from streamconceal.bitstream.h264.parameter_sets import H264Sps
from streamconceal.bitstream.h264.slices import H264Header
from streamconceal.splice.span import Span

_MAX_B_FRAMES = 7
_POC_STEP = 2
# B frames are used only if the original has one within this many frames of the span.
_B_FRAME_SEARCH_RADIUS = 32


@dataclass(frozen=True)
class NonIdrSplicePlan:
    sps: H264Sps
    picture_types: str
    """I, P or B for each re-encoded frame, in display order. No B frame is a reference."""
    pocs: list[int]
    """The POC of each re-encoded frame, in display order."""
    first_frame_num: int
    starts_with_idr: bool
    old_key_frame_num: int
    new_key_frame_num: int
    """The key frame's frame_num after the splice."""

    @property
    def x264_options(self) -> dict[str, str]:
        """Options that use only coding tools that the SPS allows and that do not depend on the numbering."""
        params = (
            "keyint=infinite:scenecut=0:ref=1:weightp=0:weightb=0:direct=spatial:b-pyramid=none:b-adapt=0"
        )
        params += f":bframes={_MAX_B_FRAMES if 'B' in self.picture_types else 0}"
        if not self.sps.frame_mbs_only_flag and not self.sps.mb_adaptive_frame_field_flag:
            params += ":fake-interlaced=1"
        return {"x264-params": params}


def _is_x264_compatible(sps: H264Sps) -> bool:
    left, right, top, bottom = sps.geometry.crop
    return (
        sps.pic_order_cnt_type != 1
        and not left
        and not top
        and right < 16
        and bottom < (16 if sps.frame_mbs_only_flag else 32)
    )


def _assign_picture_types(frame_count: int, reference_count: int) -> str:
    """Return I, P or B per frame, with `reference_count` references evenly spaced from first to last."""
    reference_indices = {
        round(index * (frame_count - 1) / max(reference_count - 1, 1)) for index in range(reference_count)
    }
    return "".join(
        "I" if not index else "P" if index in reference_indices else "B" for index in range(frame_count)
    )


def _assign_pocs(previous_poc: int, key_poc: int, frame_count: int, max_poc_lsb: int) -> list[int]:
    """Return `frame_count` POCs between `previous_poc` and `key_poc`.

    After a long loss the interval is larger than the frames need, and the first steps absorb the excess.
    """
    excess = (key_poc - previous_poc - (frame_count + 1) * _POC_STEP) % max_poc_lsb
    max_excess_per_frame = max_poc_lsb // 32 * 2 or 2
    return [
        previous_poc + (index + 1) * _POC_STEP + min(excess, index * max_excess_per_frame)
        for index in range(frame_count)
    ]


def _get_header(span: Span, index: int) -> H264Header:
    return cast(H264Header, span.segment.coded_frames[index].header)


def _can_use_b_frames(span: Span, sps: H264Sps) -> bool:
    start = max(span.first_index - _B_FRAME_SEARCH_RADIUS, 0)
    neighbors = span.segment.coded_frames[start : span.resume_index + _B_FRAME_SEARCH_RADIUS]
    return (
        sps.pic_order_cnt_type == 0
        and sps.max_num_ref_frames > 1
        and sps.direct_8x8_inference_flag
        and any(info.header.slice_type == "B" for info in neighbors)
    )


def _compute_key_frame_num(span: Span, max_frame_num: int) -> int:
    """Return the frame_num that the key frame needs once its leading pictures are dropped."""
    if span.resume_index == len(span.segment.coded_frames) or _get_header(span, span.resume_index).is_idr:
        return _get_header(span, span.key_index).frame_num
    # Without gaps, frame_num is PrevRefFrameNum + 1 modulo MaxFrameNum (H.264 7.4.3), and the key frame
    # becomes the previous reference frame of the first trailing frame.
    return (_get_header(span, span.resume_index).frame_num - 1) % max_frame_num


def _count_reference_frames(span: Span, sps: H264Sps, key_frame_num: int) -> int | None:
    """Return how many frames of `span` must be reference frames, or None if no count is valid."""
    frame_count, max_frame_num = len(span.display_range), 1 << sps.log2_max_frame_num
    if span.first_index == 0:
        # No frame precedes the span, so it can start at any frame_num.
        return frame_count
    # Only reference frames advance frame_num (7.4.3), so their count is fixed modulo MaxFrameNum.
    count = (key_frame_num - _get_header(span, span.first_index).frame_num) % max_frame_num
    can_use_b_frames = _can_use_b_frames(span, sps)
    while count + max_frame_num <= frame_count and (not can_use_b_frames or count < frame_count / 2):
        count += max_frame_num
    # The other frames are B frames, which need a reference frame on each side.
    if count > frame_count or (count < frame_count and (not can_use_b_frames or count < 2)):
        return None
    # The key frame unmarks only the span's frames, so the sliding window (8.2.5.3) must remove all others.
    return count if count >= sps.max_num_ref_frames else None


def _find_previous_poc(span: Span) -> int | None:
    """Return the POC of the frame displayed before `span`, or None if that frame was not received."""
    if span.first_index == 0:
        return span.key_header.poc_lsb - (len(span.display_range) + 1) * _POC_STEP
    if _get_header(span, span.first_index).is_idr:
        return -_POC_STEP
    for index in reversed(range(span.first_index)):
        info = span.segment.coded_frames[index]
        if info.display_index == span.display_range.start - 1:
            return info.header.poc_lsb
    return None


def plan_non_idr_splice(span: Span) -> NonIdrSplicePlan | None:
    """Return the numbering for `span`, or None if frame_num and POC cannot be continuous at both ends."""
    first_header, key_header = _get_header(span, span.first_index), _get_header(span, span.key_index)
    sps, frame_count = key_header.sps, len(span.display_range)
    if key_header.resets_poc or first_header.sps != sps or not _is_x264_compatible(sps):
        return None
    max_frame_num, max_poc_lsb = 1 << sps.log2_max_frame_num, key_header.max_poc_lsb
    key_frame_num = _compute_key_frame_num(span, max_frame_num)
    reference_count = _count_reference_frames(span, sps, key_frame_num)
    previous_poc = _find_previous_poc(span)
    if reference_count is None or previous_poc is None:
        return None
    picture_types = _assign_picture_types(frame_count, reference_count)
    if "B" * (_MAX_B_FRAMES + 1) in picture_types:
        return None
    pocs = _assign_pocs(previous_poc, key_header.poc_lsb, frame_count, max_poc_lsb)
    # A decoder reads a step of MaxPicOrderCntLsb / 2 or more as a possible wrap (8.2.1.1).
    if (
        sps.pic_order_cnt_type == 0
        and pocs
        and not 0 < (key_header.poc_lsb - pocs[-1]) % max_poc_lsb < max_poc_lsb // 2
    ):
        return None
    return NonIdrSplicePlan(
        sps,
        picture_types,
        pocs,
        first_frame_num=(key_frame_num - reference_count) % max_frame_num,
        starts_with_idr=first_header.is_idr and span.first_index > 0,
        old_key_frame_num=key_header.frame_num,
        new_key_frame_num=key_frame_num,
    )
