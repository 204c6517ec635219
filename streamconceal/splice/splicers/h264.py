"""Splice H.264 at an IDR picture or, with renumbered headers, at a recovery point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import cast

from streamconceal.bitstream import sei
from streamconceal.bitstream.bits import pack_bits, u
from streamconceal.bitstream.h264.header_rewriter import set_max_num_reorder_frames
from streamconceal.bitstream.h264.slices import H264Header
from streamconceal.bitstream.h264.syntax import H264Syntax
from streamconceal.bitstream.model import CodedPicture
from streamconceal.encode.presets import EncoderConfig
from streamconceal.splice.pulldown import FieldPattern, derive_field_patterns
from streamconceal.splice.span import Span
from streamconceal.splice.splicers.base import (
    NalPostprocessor,
    ResumeContext,
    Splicer,
    combine_postprocessors,
)
from streamconceal.splice.splicers.h264_plan import NonIdrSplicePlan, plan_non_idr_splice
from streamconceal.splice.splicers.h264_rewriters import ResumeHeaderRewriter, SpanHeaderRewriter

# A decoder infers the reorder depth of a stream within this many frames.
_REORDER_PROBE_FRAMES = 64
_DISPLAY_RATES = (Fraction(25), Fraction(30_000, 1001), Fraction(50), Fraction(60_000, 1001))


def _set_reorder_depth(reorder_depth: int, nal_units: list[bytes], display_index: int) -> list[bytes]:
    return set_max_num_reorder_frames(nal_units, reorder_depth)


def _set_pic_struct(
    patterns: Sequence[FieldPattern], delay_bit_count: int, nal_units: list[bytes], display_index: int
) -> list[bytes]:
    """Replace the picture timing SEI message (D.1.3). Its HRD delays, of `delay_bit_count` bits, are 0."""
    field_count, top_field_first, _ = patterns[display_index]
    pic_struct = {2: 4 - top_field_first, 3: 6 - top_field_first, 4: 7, 6: 8}[field_count]
    clock_timestamp_flags = "0" * (3 if field_count in (3, 6) else 2)
    bits = "0" * delay_bit_count + u(4, pic_struct) + clock_timestamp_flags
    syntax, timing_prefix = H264Syntax(), sei.NAL_HEADERS["h264"] + bytes([sei.PICTURE_TIMING])
    nal_units = [nal_unit for nal_unit in nal_units if not nal_unit.startswith(timing_prefix)]
    index = next(index for index, nal_unit in enumerate(nal_units) if syntax.is_slice(nal_unit))
    payload = pack_bits(bits + "1" * (len(bits) % 8 > 0))
    return [*nal_units[:index], *syntax.make_sei_units([(sei.PICTURE_TIMING, payload)]), *nal_units[index:]]


class H264Splicer(Splicer):
    """Encode the span as a separate coded video sequence, which the next IDR picture ends."""

    def plan_splice(self, span: Span) -> Splicer | None:
        has_leading_pictures = span.resume_index > span.key_index + 1
        if cast(H264Header, span.key_header).is_idr and not has_leading_pictures:
            return self
        plan = plan_non_idr_splice(span)
        return None if plan is None else NonIdrSplicer(plan)

    def configure_encoder(self, span: Span, config: EncoderConfig) -> tuple[EncoderConfig, NalPostprocessor]:
        postprocess = partial(_set_reorder_depth, span.reorder_depth)
        if not (patterns := derive_field_patterns(span)):
            return config, postprocess
        # The SPS declares the rate of the displayed frames, which includes the repeated fields.
        mean_field_count = Fraction(sum(pattern.field_count for pattern in patterns), len(patterns))
        display_rate = (
            span.segment.frames[span.display_range.start].properties.frame_rate * mean_field_count / 2
        )
        display_rate = min(_DISPLAY_RATES, key=lambda rate: abs(rate - display_rate))
        config = config.merge_options({"x264-params": f"pic-struct=1:force-cfr=1:fps={display_rate}"})
        return config, combine_postprocessors(postprocess, partial(_set_pic_struct, patterns, 0))


@dataclass(frozen=True)
class NonIdrSplicer(Splicer):
    """Encode the span as part of the original coded video sequence."""

    plan: NonIdrSplicePlan

    @property
    def picture_types(self) -> str:
        return self.plan.picture_types

    def needs_header_rewrite(self, span: Span, index: int) -> bool:
        """Return True while the DPB can contain a reference frame decoded before `span.resume_index`."""
        coded_frames = span.segment.coded_frames
        return (
            index == span.resume_index
            or coded_frames[index - 1].oldest_reference_index < coded_frames[span.resume_index].decode_index
        )

    def configure_encoder(self, span: Span, config: EncoderConfig) -> tuple[EncoderConfig, NalPostprocessor]:
        sps, parameter_sets = self.plan.sps, list(span.parameter_sets)
        is_near_stream_start = not span.segment.start and span.first_index < _REORDER_PROBE_FRAMES
        if is_near_stream_start and not sps.bitstream_restriction_flag:
            min_depth = 1 if "B" in self.picture_types else 0
            parameter_sets = set_max_num_reorder_frames(parameter_sets, max(span.reorder_depth, min_depth))
        config = config.merge_options(self.plan.x264_options)
        config = config._replace(interlaced=sps.mb_adaptive_frame_field_flag)
        postprocessors: list[NalPostprocessor] = [SpanHeaderRewriter(self.plan, parameter_sets)]
        if patterns := derive_field_patterns(span):
            postprocessors.append(partial(_set_pic_struct, patterns, sps.pic_struct_bit_offset or 0))
        return config, combine_postprocessors(*postprocessors)

    def rewrite_resume_picture(
        self, picture: CodedPicture[H264Header], context: ResumeContext
    ) -> CodedPicture[H264Header]:
        nal_units = ResumeHeaderRewriter(self.plan)(
            picture, is_key_frame=context.is_key_frame, is_first_field=context.is_first_field
        )
        slices = [
            replace(coded_slice, data=data)
            for coded_slice, data in zip(picture.slices, nal_units, strict=True)
        ]
        return replace(picture, slices=slices)
