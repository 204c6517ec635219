"""Rewrite H.264 slice headers as a NonIdrSplicePlan requires."""

from collections.abc import Sequence

from streamconceal.bitstream.h264 import slices
from streamconceal.bitstream.h264.header_rewriter import SliceHeaderUpdate, rewrite_pps, rewrite_slice_header
from streamconceal.bitstream.h264.references import get_curr_pic_num, iter_modified_pic_nums
from streamconceal.bitstream.h264.slices import H264Header, MmcoList, RefPicListModifications
from streamconceal.bitstream.h264.syntax import H264Syntax
from streamconceal.bitstream.model import CodedPicture, Slice
from streamconceal.splice.splicers.h264_plan import NonIdrSplicePlan

_SPAN_PPS_ID = 254
_PPS_NAL_TYPE = 8
_ACCESS_UNIT_DELIMITER = b"\x09\xf0"
_RECOVERY_POINT_SEI = b"\x06\x06\x01\xc4\x80"


class SpanHeaderRewriter:
    """Renumber the encoder's frames, which must be passed in decoding order, to continue the original."""

    def __init__(self, plan: NonIdrSplicePlan, parameter_sets: Sequence[bytes]) -> None:
        self._plan, self._parameter_sets = plan, list(parameter_sets)
        self._syntax, self._frame_num = H264Syntax(), plan.first_frame_num

    def __call__(self, nal_units: list[bytes], display_index: int) -> list[bytes]:
        plan, result, is_reference = self._plan, [_ACCESS_UNIT_DELIMITER], False
        for nal_unit in nal_units:
            coded_slice = self._syntax.parse_nal_unit(nal_unit)
            if nal_unit[0] & 0x1F == _PPS_NAL_TYPE:
                result += [
                    *self._parameter_sets,
                    rewrite_pps(nal_unit, _SPAN_PPS_ID, plan.sps),
                    _RECOVERY_POINT_SEI,
                ]
            elif isinstance(coded_slice, Slice):
                poc = plan.pocs[display_index]
                if plan.sps.mb_adaptive_frame_field_flag and not coded_slice.header.top_field_first:
                    # pic_order_cnt_lsb is the POC of the top field, which is displayed second here.
                    poc += 1
                update = SliceHeaderUpdate(self._frame_num, plan.sps, _SPAN_PPS_ID, poc, plan.starts_with_idr)
                result.append(rewrite_slice_header(nal_unit, *self._syntax.parsed_parameter_sets, update))
                is_reference = coded_slice.header.is_reference
        if is_reference:
            self._frame_num += 1
        return result


def _to_pic_num(header: H264Header, frame_num: int) -> int:
    """Return the PicNum of frame `frame_num`, or of its field with the parity of `header` (8.2.4.1)."""
    return frame_num if header.parity is None else 2 * frame_num + 1


class ResumeHeaderRewriter:
    """Rewrite the key frame after a span, and the frames that reference it or a dropped picture."""

    def __init__(self, plan: NonIdrSplicePlan) -> None:
        self._plan, self._max_frame_num = plan, 1 << plan.sps.log2_max_frame_num

    def _remap_pic_num(self, header: H264Header, pic_num: int) -> int | None:
        """Return the value of `pic_num` after the splice, or None if that picture was dropped or replaced."""
        plan, pictures_per_frame = self._plan, 1 if header.parity is None else 2
        frame_num = pic_num // pictures_per_frame % self._max_frame_num
        if frame_num == plan.old_key_frame_num:
            return (
                pic_num
                + (plan.new_key_frame_num - plan.old_key_frame_num) % self._max_frame_num * pictures_per_frame
            )
        distance, current_distance = (
            (value - plan.new_key_frame_num) % self._max_frame_num for value in (frame_num, header.frame_num)
        )
        return pic_num if 0 < distance <= current_distance else None

    def _rewrite_list_modifications(
        self, header: H264Header, modifications: RefPicListModifications, curr_pic_num: int
    ) -> RefPicListModifications:
        max_pic_num = self._max_frame_num * (1 if header.parity is None else 2)
        result, predicted_pic_num = [], curr_pic_num
        for (idc, value), pic_num in zip(
            modifications, iter_modified_pic_nums(header, modifications), strict=True
        ):
            if pic_num is None:
                result.append((idc, value))
                continue
            target = self._remap_pic_num(header, pic_num)
            if target is None:
                # A picture from before the recovery point may be listed but not used; list the key frame.
                target = _to_pic_num(header, self._plan.new_key_frame_num)
            result.append((0, (predicted_pic_num - target - 1) % max_pic_num))
            predicted_pic_num = target
        return tuple(result)

    def _rewrite_mmco_list(self, header: H264Header, curr_pic_num: int) -> MmcoList:
        max_pic_num, result = self._max_frame_num * (1 if header.parity is None else 2), []
        for operation, *operands in header.mmco_list:
            if operation in (slices.MMCO_UNMARK_SHORT_TERM, slices.MMCO_SHORT_TO_LONG_TERM):
                remapped = self._remap_pic_num(header, get_curr_pic_num(header) - operands[0] - 1)
                if remapped is None:
                    continue
                operands[0] = (curr_pic_num - remapped - 1) % max_pic_num
            result.append((operation, *operands))
        return tuple(result)

    def _build_key_frame_mmco_list(self, header: H264Header) -> MmcoList:
        """Return MMCOs that unmark the span's reference frames, and the long-term MMCOs of `header`."""
        span_reference_count = min(
            len(self._plan.picture_types.replace("B", "")), self._plan.sps.max_num_ref_frames
        )
        differences = (
            range(span_reference_count) if header.parity is None else range(1, 2 * span_reference_count + 1)
        )
        long_term_operations = (
            mmco
            for mmco in header.mmco_list
            if mmco[0] in (slices.MMCO_SET_MAX_LONG_TERM, slices.MMCO_CURRENT_TO_LONG_TERM)
        )
        return (
            *((slices.MMCO_UNMARK_SHORT_TERM, difference) for difference in differences),
            *long_term_operations,
        )

    def __call__(
        self, picture: CodedPicture[H264Header], *, is_key_frame: bool, is_first_field: bool
    ) -> list[bytes]:
        syntax = H264Syntax()
        for nal_unit in picture.parameter_sets:
            syntax.parse_nal_unit(nal_unit)
        frame_num = self._plan.new_key_frame_num if is_key_frame else picture.header.frame_num
        result = []
        for coded_slice in picture.slices:
            header = coded_slice.header
            curr_pic_num = _to_pic_num(header, frame_num)
            modifications = tuple(
                self._rewrite_list_modifications(header, operations, curr_pic_num)
                for operations in header.ref_pic_list_modifications
            )
            if is_key_frame:
                mmco_list = self._build_key_frame_mmco_list(header) if is_first_field else ()
            else:
                mmco_list = self._rewrite_mmco_list(header, curr_pic_num)
            update = SliceHeaderUpdate(
                frame_num, ref_pic_list_modifications=modifications, mmco_list=mmco_list
            )
            result.append(rewrite_slice_header(coded_slice.data, *syntax.parsed_parameter_sets, update))
        return result
