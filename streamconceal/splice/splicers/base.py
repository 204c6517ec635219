"""The interface between span re-encoding and the splicing rules of each codec."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from streamconceal.bitstream.model import CodedFrame, CodedPicture, Syntax
from streamconceal.encode.presets import EncoderConfig
from streamconceal.splice.span import Span

NalPostprocessor = Callable[[list[bytes], int], list[bytes]]
"""Rewrites the NAL units of an encoded frame, given its display index in the span."""


def keep_nal_units(nal_units: list[bytes], display_index: int) -> list[bytes]:
    return nal_units


def _apply_in_order(
    postprocessors: Sequence[NalPostprocessor], nal_units: list[bytes], display_index: int
) -> list[bytes]:
    for postprocess in postprocessors:
        nal_units = postprocess(nal_units, display_index)
    return nal_units


def combine_postprocessors(*postprocessors: NalPostprocessor) -> NalPostprocessor:
    return partial(_apply_in_order, postprocessors)


class ResumeContext(NamedTuple):
    """The position of an original picture relative to the key frame that ends a span."""

    key_poc_lsb: int
    is_key_frame: bool
    is_first_field: bool
    """True for a frame picture too."""


class Splicer(Protocol):
    """The codec-specific steps of a splice. The default implementations change nothing.

    A splicer is pickled with its task, so it must not keep a reference to a span.
    """

    @property
    def picture_types(self) -> str:
        """I, P or B for each re-encoded frame in display order, or empty to let the encoder decide."""
        return ""

    def plan_splice(self, span: Span) -> "Splicer | None":
        """Return the splicer for `span`, or None if the original stream cannot resume at its key frame."""
        return self

    def needs_header_rewrite(self, span: Span, index: int) -> bool:
        """Return whether the coded frame at `index`, after the key frame, needs new headers."""
        return False

    def configure_encoder(self, span: Span, config: EncoderConfig) -> tuple[EncoderConfig, NalPostprocessor]:
        """Return the configuration and the postprocessor that make the encoded `span` match the stream."""
        return config, keep_nal_units

    def rewrite_resume_picture(self, picture: CodedPicture[Any], context: ResumeContext) -> CodedPicture[Any]:
        """Return `picture`, an original picture after the span, with headers that are valid there."""
        return picture


def rewrite_resume_frames(
    splicer: Splicer, syntax: Syntax[Any], frames: Sequence[CodedFrame[Any]]
) -> Iterator[list[bytes]]:
    """Yield the rewritten NAL units of each of `frames`, which start with the key frame that ends a span."""
    for frame in frames:
        is_key_frame, nal_units = frame is frames[0], []
        for index, picture in enumerate(frame.pictures):
            context = ResumeContext(frames[0].header.poc_lsb, is_key_frame, is_first_field=index == 0)
            nal_units += syntax.get_nal_units(splicer.rewrite_resume_picture(picture, context))
        # The decoder now holds the encoder's parameter sets, so the original ones must be resent.
        parameter_sets = frame.pictures[0].parameter_sets
        present = {nal_unit.rstrip(b"\0") for nal_unit in nal_units}
        if is_key_frame and any(nal_unit.rstrip(b"\0") not in present for nal_unit in parameter_sets):
            insert_index = 1 if syntax.is_delimiter(nal_units[0]) else 0
            nal_units[insert_index:insert_index] = parameter_sets
        yield nal_units
