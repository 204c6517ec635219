"""Splice MPEG-2 video at an I picture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from streamconceal.bitstream.model import CodedPicture
from streamconceal.bitstream.mpeg2.headers import (
    EXTENSION_START_CODE,
    GROUP_START_CODE,
    PICTURE_CODING_EXTENSION_ID,
    PICTURE_START_CODE,
    SEQUENCE_HEADER_CODE,
    TEMPORAL_REFERENCE_MODULUS,
    Mpeg2Header,
    is_progressive_sequence,
)
from streamconceal.encode.presets import EncoderConfig
from streamconceal.splice.pulldown import FieldPattern, derive_field_patterns
from streamconceal.splice.span import Span
from streamconceal.splice.splicers.base import (
    NalPostprocessor,
    ResumeContext,
    Splicer,
    combine_postprocessors,
    keep_nal_units,
)


def _restore_sequence_header(
    original: Sequence[bytes], nal_units: list[bytes], display_index: int
) -> list[bytes]:
    """Replace the encoder's sequence header with `original`, using the default quantizer matrices.

    MPEG-2 allows only the matrices to change within a sequence.
    """
    if nal_units[0][0] != SEQUENCE_HEADER_CODE:
        return nal_units
    sequence_header = original[0][:8] + bytes([original[0][8] & 0xFC])
    header_count = next(
        index
        for index, nal_unit in enumerate(nal_units)
        if nal_unit[0] in (GROUP_START_CODE, PICTURE_START_CODE)
    )
    return [sequence_header, *original[1:], *nal_units[header_count:]]


def _close_gop(gop_header: bytes) -> bytes:
    """Set closed_gop and clear broken_link."""
    return gop_header[:4] + bytes([gop_header[4] & 0x80 | 0x40])


def _set_temporal_reference(picture_header: bytes, value: int) -> bytes:
    return (
        bytes([picture_header[0], value >> 2, (value & 3) << 6 | picture_header[2] & 0x3F])
        + picture_header[3:]
    )


def _set_pulldown_flags(
    patterns: Sequence[FieldPattern],
    parameter_sets: Sequence[bytes],
    nal_units: list[bytes],
    display_index: int,
) -> list[bytes]:
    """Write top_field_first, repeat_first_field, chroma_420_type and progressive_frame (6.3.10)."""
    field_count, top_field_first, is_interlaced = patterns[display_index]
    if is_progressive_sequence(parameter_sets):
        top_field_first = field_count == 6
    is_progressive_420 = not is_interlaced and parameter_sets[1][2] >> 1 & 3 == 1
    index = next(
        index
        for index, nal_unit in enumerate(nal_units)
        if nal_unit[0] == EXTENSION_START_CODE and nal_unit[1] >> 4 == PICTURE_CODING_EXTENSION_ID
    )
    extension = bytearray(nal_units[index])
    extension[4] = extension[4] & 0x7C | top_field_first << 7 | (field_count > 2) << 1 | is_progressive_420
    extension[5] = extension[5] & 0x7F | (not is_interlaced) << 7
    return [*nal_units[:index], bytes(extension), *nal_units[index + 1 :]]


def _configure_encoder(span: Span, config: EncoderConfig) -> tuple[EncoderConfig, NalPostprocessor]:
    replaced = span.segment.coded_frames[span.first_index : max(span.key_index, span.first_index + 1)]
    if len({info.header.geometry for info in replaced}) > 1:
        return config, keep_nal_units
    config = config._replace(interlaced=not is_progressive_sequence(span.parameter_sets))
    postprocessors = [partial(_restore_sequence_header, span.parameter_sets)]
    if patterns := derive_field_patterns(span):
        postprocessors.append(partial(_set_pulldown_flags, patterns, span.parameter_sets))
    return config, combine_postprocessors(*postprocessors)


class Mpeg2Splicer(Splicer):
    """Close the GOP after the span, which loses its leading pictures, and renumber it from zero."""

    def plan_splice(self, span: Span) -> Splicer | None:
        if span.key_header.resets_poc:
            return self
        frame_count = len(span.display_range)
        return InsideGopSplicer(frame_count, frame_count - span.key_header.poc_lsb)

    def needs_header_rewrite(self, span: Span, index: int) -> bool:
        return span.key_header.poc_lsb > 0

    def configure_encoder(self, span: Span, config: EncoderConfig) -> tuple[EncoderConfig, NalPostprocessor]:
        return _configure_encoder(span, config)

    def rewrite_resume_picture(
        self, picture: CodedPicture[Mpeg2Header], context: ResumeContext
    ) -> CodedPicture[Mpeg2Header]:
        picture_header, *extensions = picture.header.units
        temporal_reference = (picture.header.poc_lsb - context.key_poc_lsb) % TEMPORAL_REFERENCE_MODULUS
        units = [_set_temporal_reference(picture_header, temporal_reference), *extensions]
        prefix = [
            _close_gop(nal_unit) if nal_unit[0] == GROUP_START_CODE else nal_unit
            for nal_unit in picture.prefix
        ]
        return replace(picture, header=replace(picture.header, units=units), prefix=prefix)


@dataclass(frozen=True)
class InsideGopSplicer(Splicer):
    """Number the span so that temporal_reference continues at an I picture that has no GOP header."""

    frame_count: int
    zero_index: int
    """The display index in the span at which temporal_reference is 0. It is negative before the span."""

    @property
    def picture_types(self) -> str:
        return "".join("I" if index in (0, self.zero_index) else "P" for index in range(self.frame_count))

    def configure_encoder(self, span: Span, config: EncoderConfig) -> tuple[EncoderConfig, NalPostprocessor]:
        config, postprocess = _configure_encoder(span, config)
        return config, combine_postprocessors(postprocess, self._renumber_picture)

    def _renumber_picture(self, nal_units: list[bytes], display_index: int) -> list[bytes]:
        temporal_reference = display_index - self.zero_index
        if temporal_reference <= 0:
            return nal_units
        return [
            _set_temporal_reference(nal_unit, temporal_reference)
            if nal_unit[0] == PICTURE_START_CODE
            else nal_unit
            for nal_unit in nal_units
            if nal_unit[0] != GROUP_START_CODE
        ]
