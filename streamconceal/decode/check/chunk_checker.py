"""Decodes one chunk without the steps that only affect pixels, and collects the decoder's error signals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from streamconceal.bitstream.frame_loss.orphan_slices import find_orphan_runs
from streamconceal.bitstream.model import CodedFrame, CodedPicture, Slice
from streamconceal.bitstream.mpeg2.syntax import has_unpaired_sequence_header
from streamconceal.decode.check.chunks import Chunk
from streamconceal.decode.check.slice_verifier import find_corrupt_slices
from streamconceal.decode.decoder import Decoder
from streamconceal.decode.loss_map import find_unwritten_blocks
from streamconceal.decode.trial_decoder import get_field
from streamconceal.libav.logs import CAPTURE_OPTIONS, ERROR_LEVEL, LogRecord, capture_log

_DECODER_OPTIONS = {
    "skip_loop_filter": "all",
    "skip_idct": "all",
    # Exported film grain is not applied.
    "export_side_data": "film_grain",
    # FFmpeg detects overlapping slices only with concealment enabled. This value selects its cheapest form.
    "ec": "favor_inter",
    **CAPTURE_OPTIONS,
}
# FFmpeg logs this when it sets a frame's decode_error_flags, which are readable only after reordering.
_CONCEALMENT_MESSAGE = "concealing"


@dataclass
class ChunkResult:
    suspect_offsets: list[int] = field(default_factory=list)
    undecided_offsets: list[int] = field(default_factory=list)
    corrupt_slices: list[tuple[int, Slice[Any]]] = field(default_factory=list)
    """Each corrupt slice, with the offset of its frame."""
    invalid_offsets: list[int] = field(default_factory=list)
    """The frames with a corrupt header, or with a known gap and a decoder error. They may lose no block."""


class _DecoderSignals(NamedTuple):
    has_block_error: bool
    """Some blocks were not decoded, or were decoded twice."""
    has_other_error: bool
    """The decoder reported an error, skipped the picture or lacked a reference. Edits also cause these."""


class _CheckDecoder:
    def __init__(self, chunk: Chunk, log_records: list[LogRecord]) -> None:
        self._syntax, self._log_records = chunk.syntax, log_records
        # Where FFmpeg does not track the decoded blocks, sentinels in the pixels reveal the others.
        needs_sentinels = not chunk.syntax.has_error_resilience or any(
            frame.header.parity is not None for frame in chunk.frames
        )
        self._decoder = Decoder(chunk.syntax.name, _DECODER_OPTIONS, keeps_pixels=needs_sentinels)
        self._parameter_sets: tuple[bytes, ...] = ()

    def _get_nal_units(self, picture: CodedPicture[Any]) -> list[bytes]:
        # SEI messages are omitted, because errors in them are common and do not affect the picture.
        prefix = [] if picture.parameter_sets == self._parameter_sets else list(picture.parameter_sets)
        self._parameter_sets = picture.parameter_sets
        return [*prefix, *self._syntax.get_nal_units(replace(picture, prefix=[], suffix=[]))]

    def decode_frame(self, frame: CodedFrame[Any]) -> Iterator[_DecoderSignals]:
        """Decode `frame`, and yield the signals of each picture."""
        buffer = None
        for picture in frame.pictures:
            self._log_records.clear()
            result = self._decoder.decode(self._get_nal_units(picture), picture.header.geometry)
            buffer = buffer or result.buffer
            has_error = result.has_failed or any(level <= ERROR_LEVEL for level, _, _ in self._log_records)
            if buffer is None:
                yield _DecoderSignals(has_error and frame.header.is_output, frame.header.is_output)
                continue
            if has_unwritten_blocks := bool(
                buffer.planes and find_unwritten_blocks(picture, buffer.planes[0]).any()
            ):
                # Motion compensation would copy the sentinels into later pictures.
                get_field(buffer.planes[0], picture.header.parity)[:] = 0
            is_concealed = any(text.startswith(_CONCEALMENT_MESSAGE) for _, _, text in self._log_records)
            # The MPEG-2 decoder aborts a picture at an empty slice, and never because it lacks a reference.
            is_aborted = result.has_failed and self._syntax.has_anonymous_slices
            yield _DecoderSignals(
                has_unwritten_blocks or is_concealed or is_aborted,
                has_error or bool(result.substitute_buffers),
            )


def check_chunk(chunk: Chunk, should_continue: Callable[[], bool]) -> ChunkResult:
    """Check the frames after the warm-up, while `should_continue`. This must not run on the main thread."""
    with capture_log() as log_records:
        decoder = _CheckDecoder(chunk, log_records)
        decoded = [(frame, list(decoder.decode_frame(frame))) for frame in chunk.frames if should_continue()]
    checked = [entry for entry in decoded[chunk.warm_up_count :] if not entry[0].precedes_start]
    # If a frame follows a gap or lacks a reference, the previous frame may end with data of lost frames.
    follower_errors = [
        signals[0].has_other_error or frame.pictures[0].follows_gap for frame, signals in checked[1:]
    ]
    result = ChunkResult()
    for (frame, signals), precedes_error in zip_longest(checked, follower_errors):
        if not should_continue():
            break
        for picture, picture_signals in zip(frame.pictures, signals, strict=True):
            _classify_picture(
                chunk, frame, picture, picture_signals, result, precedes_error=bool(precedes_error)
            )
    return result


def _classify_picture(
    chunk: Chunk,
    frame: CodedFrame[Any],
    picture: CodedPicture[Any],
    signals: _DecoderSignals,
    result: ChunkResult,
    *,
    precedes_error: bool,
) -> None:
    is_unpaired_field = picture.header.parity is not None and len(frame.pictures) == 1
    # Without error resilience, the decoder can read past the end of a slice and report nothing.
    has_zero_tail = not chunk.syntax.has_error_resilience and any(
        coded_slice.has_zero_tail for coded_slice in picture.slices
    )
    needs_verification = any(signals) or frame.has_suspected_gap or precedes_error or has_zero_tail
    if needs_verification or picture.has_gap or picture.follows_gap or is_unpaired_field:
        result.suspect_offsets.append(picture.offset)
    if chunk.syntax.has_anonymous_slices and has_unpaired_sequence_header(picture.prefix):
        result.suspect_offsets.append(picture.offset)
        result.invalid_offsets.append(frame.pictures[0].offset)
    if signals.has_block_error and picture.has_gap and not find_orphan_runs(picture.slices):
        result.invalid_offsets.append(frame.pictures[0].offset)
    if chunk.syntax.has_anonymous_slices and (run_starts := find_orphan_runs(picture.slices)):
        # The later passes remove the orphan slices, which would overwrite the corrupt blocks here.
        picture = replace(picture, slices=picture.slices[: run_starts[0]], is_last=False)
    # The scan decodes a picture with a known gap in any case.
    if needs_verification and not picture.has_gap:
        slices = find_corrupt_slices(chunk.syntax, picture, has_block_error=signals.has_block_error)
        result.corrupt_slices += [(frame.pictures[0].offset, coded_slice) for coded_slice in slices]
        if signals.has_block_error and not (slices or picture.is_last):
            result.undecided_offsets.append(picture.offset)
