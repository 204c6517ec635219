"""Feeds coded frames to a decoding loop, and assigns indices, timestamps and properties to its output."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import groupby
from typing import Any

import av

from streamconceal.bitstream.assembler import PictureAssembler, pair_fields
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.frame_loss.planner import DecodePlanner
from streamconceal.bitstream.model import CodedFrame, Syntax
from streamconceal.bitstream.nal_splitter import split_nal_units
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.frame import COLOR_ATTRIBUTES, FrameInfo, VideoProperties, crop_plane
from streamconceal.decode.pulldown import PulldownCadence
from streamconceal.errors import InputError
from streamconceal.libav.rationals import to_fraction
from streamconceal.transport.model import TICKS_PER_SECOND, Fragment

CodedFrameCallback = Callable[[CodedFrame[Any]], None]
"""An observer of coded frames. It must not modify them."""
CodedFrameStage = Callable[[Syntax[Any], Iterator[CodedFrame[Any]]], Iterator[CodedFrame[Any]]]
"""A generator that yields each coded frame, or a replacement, before it reads the next one."""
LoopStarter = Callable[
    [Syntax[Any], Iterator[CodedFrame[Any]], CodedFrameCallback],
    tuple[av.VideoCodecContext | None, Iterator[DecodedFrame]],
]
"""Starts a loop that reports missing blocks to the callback, and returns its codec context and frames."""
_DEFAULT_FRAME_RATE = Fraction(25)
_COMMON_FRAME_RATES = [
    *(Fraction(frame_rate) for frame_rate in (24, 25, 30, 48, 50, 60, 100, 120)),
    *(Fraction(1000 * frame_rate, 1001) for frame_rate in (24, 30, 60, 120)),
]


def sequence_frames(
    fragments: Iterable[Fragment],
    start_loop: LoopStarter,
    on_coded_frame: CodedFrameCallback,
    stage: CodedFrameStage,
) -> Iterator[tuple[FrameInfo, DecodedFrame]]:
    """Yield the frames in display order, starting a new loop whenever the codec changes.

    Each coded frame goes to `on_coded_frame` and then through `stage` before any decoder receives it.
    """
    info: FrameInfo | None = None
    cause = None
    for codec, codec_fragments in groupby(fragments, lambda fragment: fragment.codec):
        syntax = SYNTAXES[codec]()
        assembler = PictureAssembler(syntax)
        planner = DecodePlanner(
            syntax, pair_fields(assembler.iter_pictures(split_nal_units(codec_fragments)))
        )
        coded_frames = stage(syntax, _observe_coded_frames(planner.iter_frames(), on_coded_frame))
        context, decoded_frames = start_loop(syntax, coded_frames, planner.report_missing_blocks)
        properties, cadence = None, PulldownCadence()
        for decoded_frame in decoded_frames:
            if properties is None:
                frame_rate = _select_frame_rate(planner.frame_period, context)
                properties = _get_video_properties(decoded_frame, frame_rate, context)
            elif decoded_frame.av_frame:
                properties = _get_video_properties(decoded_frame, properties.frame_rate, context)
            pts = cadence.correct_pts(decoded_frame, planner)
            info = _describe_frame(decoded_frame, pts, properties, info)
            if not info.index:
                info = _add_skipped_input(info, decoded_frame, assembler, planner)
            yield info, decoded_frame
        cause = "it has no key frame" if planner.skipped_frame_count else assembler.last_error
    if info is None:
        raise InputError(f"no picture of the video can be decoded: {cause or 'none is complete'}")


def _describe_frame(
    decoded_frame: DecodedFrame,
    pts: int | None,
    properties: VideoProperties,
    previous_info: FrameInfo | None,
) -> FrameInfo:
    geometry = decoded_frame.header.geometry
    return FrameInfo(
        index=previous_info.index + 1 if previous_info else 0,
        pts=_assign_pts(pts, properties.frame_rate, previous_info),
        shape=crop_plane(decoded_frame.buffer.planes[0], geometry).shape,
        properties=properties,
        geometry=geometry,
        loss_map=decoded_frame.loss_map,
        inherited=decoded_frame.inherited,
        is_truncated=decoded_frame.is_truncated,
        has_invalid_data=decoded_frame.has_invalid_data,
        method=decoded_frame.method,
        offset=decoded_frame.offset,
        outage_ticks=decoded_frame.outage_ticks,
        decode_index=decoded_frame.decode_index,
        poc_lsb=decoded_frame.header.poc_lsb,
    )


def _add_skipped_input(
    info: FrameInfo, first_frame: DecodedFrame, assembler: PictureAssembler[Any], planner: DecodePlanner[Any]
) -> FrameInfo:
    """Return `info` with the amount of undecodable input that precedes `first_frame`."""
    has_skipped_input = planner.skipped_frame_count or assembler.has_dropped_leading_units
    # Without parameter sets, fields cannot be told from frames, so assume the first frame's structure.
    dropped_count = assembler.dropped_picture_count // (1 if first_frame.header.parity is None else 2)
    return replace(
        info,
        skipped_bytes=(first_frame.offset or 0) if has_skipped_input else 0,
        skipped_frame_count=dropped_count + planner.skipped_frame_count + planner.hidden_leading_count,
    )


def _assign_pts(pts: int | None, frame_rate: Fraction, previous_info: FrameInfo | None) -> int:
    """Return a strictly increasing PTS. If `pts` is None, it is derived from `frame_rate`."""
    if previous_info is None:
        return pts or 0
    if pts is not None:
        return max(pts, previous_info.pts + 1)
    # Rounding the cumulative times keeps a fractional frame period from accumulating error.
    frame_period, previous_index = TICKS_PER_SECOND / frame_rate, previous_info.index
    return (
        previous_info.pts + round((previous_index + 1) * frame_period) - round(previous_index * frame_period)
    )


def _observe_coded_frames(
    coded_frames: Iterable[CodedFrame[Any]], on_coded_frame: CodedFrameCallback
) -> Iterator[CodedFrame[Any]]:
    for coded_frame in coded_frames:
        on_coded_frame(coded_frame)
        yield coded_frame


def _select_frame_rate(period: float | None, context: av.VideoCodecContext | None) -> Fraction:
    """Return the declared frame rate, unless it differs from the measured `period` by 2% or more."""
    declared = to_fraction(context.framerate) if context and context.framerate <= 1000 else None
    if period is None:
        return declared or _DEFAULT_FRAME_RATE
    measured = Fraction(TICKS_PER_SECOND / period)
    if declared and abs(declared / measured - 1) < 0.02:
        return declared
    nearest = min(_COMMON_FRAME_RATES, key=lambda frame_rate: abs(frame_rate - measured))
    return (
        nearest
        if abs(nearest / measured - 1) < 0.01
        else measured.limit_denominator(1001) or _DEFAULT_FRAME_RATE
    )


def _get_video_properties(
    decoded_frame: DecodedFrame, frame_rate: Fraction, context: av.VideoCodecContext | None
) -> VideoProperties:
    interlaced = (
        decoded_frame.av_frame.interlaced_frame
        if decoded_frame.av_frame
        else decoded_frame.header.is_interlaced
    )
    if context is None:
        return VideoProperties(frame_rate, None, interlaced, decoded_frame.header.top_field_first)
    color_values = (getattr(decoded_frame.av_frame or context, name) for name in COLOR_ATTRIBUTES)
    return VideoProperties(
        frame_rate,
        decoded_frame.sample_aspect_ratio or to_fraction(context.sample_aspect_ratio),
        interlaced,
        decoded_frame.header.top_field_first,
        *color_values,
    )
