"""Decode a span with concealment and re-encode it. Any process can run the self-contained SpanTask."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.model import CodedFrame, to_annex_b
from streamconceal.decode.check.corrupt_slices import CorruptSlices
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.frame import Frame, FrameInfo
from streamconceal.decode.pipeline import Pipeline
from streamconceal.encode.encoder import ElementaryStreamEncoder, EncodedPacket
from streamconceal.encode.metadata import FrameMetadata, MetadataCopier
from streamconceal.encode.presets import EncoderConfig
from streamconceal.errors import InputError
from streamconceal.runtime.compressed_list import CompressedList
from streamconceal.runtime.prefetch import prefetch
from streamconceal.runtime.progress import ProgressCallback, Stage
from streamconceal.splice.dts import DtsBounds, constrain_dts, derive_dts
from streamconceal.splice.frame_matching import FrameKey, match_span_frames
from streamconceal.splice.segment_scan import CodedFrameInfo, to_reported_frame
from streamconceal.splice.span import Span
from streamconceal.splice.splicers.base import (
    NalPostprocessor,
    Splicer,
    keep_nal_units,
    rewrite_resume_frames,
)
from streamconceal.splice.splicers.factory import create_splicer
from streamconceal.splice.spool import SpanInputFile, Splice, Spool, SpooledFrame
from streamconceal.transport.model import TICKS_PER_SECOND, Fragment
from streamconceal.transport.tracks import Track, iter_fragments

# With this many extra frames, the decode planner resolves a gap in the same way as during the scan.
_EXTRA_DECODE_FRAMES = 8


@dataclass
class SpanTask:
    pid: int
    codec: str
    input_file: SpanInputFile
    declared_blocks: DeclaredBlocks
    corrupt_slices: CorruptSlices
    previous_key: FrameKey | None
    """The key of the frame that precedes the span in display order."""
    scanned_frames: Sequence[FrameInfo]
    """The scan results for the frames to replace."""
    key_offset: int | None
    resume_frames: list[tuple[CodedFrameInfo, int]]
    """The original frames whose headers are rewritten, each with its PTS."""
    splicer: Splicer
    encoder_config: EncoderConfig
    postprocess: NalPostprocessor
    dts_bounds: DtsBounds
    start: int
    end: int | None
    next_timestamps: tuple[int | None, int | None]
    ends_early: bool
    collect_thumbnails: bool


class _SourceFrame(NamedTuple):
    display_index: int
    pts: int
    metadata: FrameMetadata


def encode_frames(
    frames: Iterable[Frame],
    config: EncoderConfig,
    metadata_copier: MetadataCopier,
    spool: Spool,
    postprocess: NalPostprocessor = keep_nal_units,
    picture_types: str = "",
) -> Iterator[SpooledFrame]:
    """Encode `frames` into `spool`, with the types in `picture_types` if it is not empty.

    A change of size or pixel format starts a new encoder.
    """

    def write_packet(packet: EncodedPacket[_SourceFrame]) -> SpooledFrame:
        source = packet.side_data
        nal_units = postprocess(packet.data.split(START_CODE)[1:], source.display_index)
        nal_units = metadata_copier.insert(nal_units, source.metadata, is_key_frame=packet.is_key_frame)
        # The encoder may round timestamps, so use the original PTS with the encoder's decoding delay.
        dts = source.pts - (packet.pts - packet.dts)
        return spool.write_frame(nal_units, source.pts, dts, packet.is_key_frame)

    for _, run in groupby(enumerate(frames), lambda pair: (pair[1].planes[0].shape, pair[1].format)):
        encoder: ElementaryStreamEncoder[_SourceFrame] | None = None
        for index, frame in run:
            encoder = encoder or ElementaryStreamEncoder(frame, config)
            source = _SourceFrame(index, frame.pts, metadata_copier.extract(frame.header_nal_units))
            picture_type = picture_types[index] if picture_types else "NONE"
            yield from map(write_packet, encoder.encode(frame, source, picture_type))
        assert encoder is not None
        yield from map(write_packet, encoder.flush())


def _select_span_frames(
    frames: Iterable[Frame],
    task: SpanTask,
    guard: CrashGuard,
    metadata_copier: MetadataCopier,
    repaired: CompressedList[FrameInfo],
) -> Iterator[Frame]:
    """Yield the frames to encode, and append each to `repaired` without its pixels."""
    matches = match_span_frames(
        frames,
        [scanned.pts for scanned in task.scanned_frames],
        task.previous_key,
        task.key_offset,
        is_skipped=partial(guard.should_skip, task.pid),
        on_preceding_frame=lambda frame: metadata_copier.extract(frame.header_nal_units),
    )
    for (frame, is_substitute), scanned in zip(matches, task.scanned_frames, strict=True):
        # If the decoder rejects a corrupt frame, the repair pass has another frame at that position.
        is_rejected = scanned.loss_map is not None and not frame.is_damaged
        reported = scanned if is_substitute or is_rejected else frame.to_info()
        repaired.append(to_reported_frame(reported, ends_early=task.ends_early))
        yield frame


def _assign_dts(
    coded_frames: list[SpooledFrame], bounds: DtsBounds, replaced_count: int
) -> list[SpooledFrame]:
    """Give the `replaced_count` re-encoded frames and the key frame the original decoding delay."""
    retimed, unchanged = coded_frames[: replaced_count + 1], coded_frames[replaced_count + 1 :]
    dts_values = constrain_dts(derive_dts([frame.pts for frame in retimed]), bounds)
    return [frame._replace(dts=dts) for frame, dts in zip(retimed, dts_values, strict=True)] + unchanged


def create_span_task(
    track: Track,
    span: Span,
    config: EncoderConfig,
    declared_blocks: DeclaredBlocks,
    input_path: Path,
    *,
    collect_thumbnails: bool,
) -> SpanTask:
    coded_frames, frames, display_range = span.segment.coded_frames, span.segment.frames, span.display_range
    decode_start, decode_stop = (
        span.decode_start_index,
        max(span.end_index + _EXTRA_DECODE_FRAMES, span.lookahead_end_index + 1),
    )
    parameter_sets = to_annex_b(coded_frames[decode_start].parameter_sets)
    dts_bounds = DtsBounds(
        coded_frames[span.first_index].dts if span.first_index else None,
        coded_frames[span.resume_index].dts if span.resume_index < len(coded_frames) else None,
        round(TICKS_PER_SECOND / frames[0].properties.frame_rate),
    )
    decoded_offsets = [
        coded_frames[index].offset for index in range(len(coded_frames))[decode_start:decode_stop]
    ]
    splicer = create_splicer(span)
    assert splicer is not None, "SpanSelector returns only spans that can be spliced"
    return SpanTask(
        track.pid,
        track.codec,
        SpanInputFile(
            iter_fragments(
                track, coded_frames[decode_start].offset, span.get_offset(decode_stop), parameter_sets
            ),
            input_path,
        ),
        declared_blocks.select_offsets(decoded_offsets),
        span.segment.corrupt_slices.select_offsets(decoded_offsets),
        FrameKey.from_frame(frames[display_range.start - 1]) if display_range.start else None,
        CompressedList(frames[index] for index in display_range),
        span.get_offset(span.key_index),
        [(info, frames[info.display_index or 0].pts) for info in span.resume_frames],
        splicer,
        *splicer.configure_encoder(span, config),
        dts_bounds,
        coded_frames[span.first_index].offset if span.first_index else 0,
        span.get_offset(span.end_index),
        span.next_timestamps,
        span.segment.end is not None,
        collect_thumbnails,
    )


def reencode_span(
    task: SpanTask,
    pipeline: Pipeline,
    guard: CrashGuard,
    spool: Spool,
    progress: ProgressCallback,
    on_read: Callable[[], None] = lambda: None,
) -> tuple[Splice, Sequence[FrameInfo]]:
    """Return the splice, and the repaired frames of the span without their pixels.

    `on_read` is called for each input fragment, also during lookahead. It can raise to cancel the repair.
    """
    expected_keys = [FrameKey(info.offset, info.header.poc_lsb) for info, _ in task.resume_frames]
    resume_frames: list[CodedFrame[Any]] = []
    repaired = CompressedList[FrameInfo]()

    def collect_resume_frame(coded_frame: CodedFrame[Any]) -> None:
        picture = coded_frame.pictures[0]
        key = FrameKey(picture.offset, picture.header.poc_lsb)
        if key in expected_keys and not picture.is_placeholder:
            # A bit error can split a picture into two with the same key; only the first is used.
            expected_keys.remove(key)
            resume_frames.append(coded_frame)

    def iter_input() -> Iterator[Fragment]:
        for fragment in task.input_file:
            on_read()
            yield fragment

    metadata_copier, spooled_frames = MetadataCopier(task.codec, task.codec), []
    frame_source = task.corrupt_slices.wrap_source(pipeline.iter_frames)
    decoded = prefetch(guard.iter_frames(frame_source, task.pid, iter_input(), collect_resume_frame), 4)
    frames = _select_span_frames(decoded, task, guard, metadata_copier, repaired)
    for spooled_frame in encode_frames(
        frames,
        task.encoder_config,
        metadata_copier,
        spool,
        task.postprocess,
        task.splicer.picture_types,
    ):
        spooled_frames.append(spooled_frame)
        progress(Stage.REPAIRING, len(spooled_frames), len(task.scanned_frames))
    if expected_keys:
        raise InputError(
            f"cannot copy the frame at byte offset {expected_keys[0].offset}:"
            " the repair pass did not find it; use --reencode"
        )
    rewritten = rewrite_resume_frames(task.splicer, SYNTAXES[task.codec](), resume_frames)
    for (info, pts), nal_units in zip(task.resume_frames, rewritten, strict=True):
        dts = pts if info.dts is None else min(info.dts, pts)
        spooled_frames.append(spool.write_frame(nal_units, pts, dts, info.header.recovery_frame_count == 0))
    spooled_frames = _assign_dts(spooled_frames, task.dts_bounds, len(task.scanned_frames))
    repaired.compress()
    return Splice(task.start, task.end, CompressedList(spooled_frames), task.next_timestamps), repaired
