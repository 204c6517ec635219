"""Splits coded frames into chunks that can be checked independently of each other."""

from collections.abc import Iterable, Iterator
from itertools import dropwhile
from typing import Any, NamedTuple

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.bitstream.model import CodedFrame, Syntax

# Chunks start small, so that a short video uses all threads, and grow to amortize the decoder's startup.
_MIN_FRAMES, _TARGET_FRAMES, _GROWTH_DIVISOR = 16, 128, 8
_TARGET_BYTES = 4 << 20
# Parsing does not depend on reference pixels, so a longer GOP is split at any frame.
_MAX_FRAMES, _MAX_BYTES = 512, 32 << 20
# After a start in an open GOP, missing references cause errors for up to this many frames.
_WARM_UP_FRAMES = 12
_MIN_OPEN_FRAMES = 8 * _WARM_UP_FRAMES


class Chunk(NamedTuple):
    syntax: Syntax[Any]
    frames: list[CodedFrame[Any]]
    warm_up_count: int
    """The number of initial frames that only fill the DPB. The previous chunk checks them."""


def _skip_undecodable_start(coded_frames: Iterable[CodedFrame[Any]]) -> Iterator[CodedFrame[Any]]:
    """Yield the frames from the first key frame, and mark its leading pictures that lack references."""
    frames = dropwhile(lambda frame: not frame.can_start_decoding, coded_frames)
    if (key_frame := next(frames, None)) is None:
        return
    yield key_frame
    for frame in frames:
        header = frame.header
        is_leading = wrap_difference(header.poc_lsb - key_frame.header.poc_lsb, header.max_poc_lsb) < 0
        frame.precedes_start = is_leading and not (header.is_decodable_leading or header.resets_poc)
        yield frame
        if not is_leading or header.resets_poc:
            break
    yield from frames


def iter_chunks(syntax: Syntax[Any], coded_frames: Iterable[CodedFrame[Any]]) -> Iterator[Chunk]:
    """Yield the chunks of `coded_frames`, from the first frame at which decoding can start."""
    frames: list[CodedFrame[Any]] = []
    split_index, byte_count, warm_up_count, overlap_count = None, 0, 0, 0
    for index, frame in enumerate(_skip_undecodable_start(coded_frames)):
        if split_index is None and len(frames) > warm_up_count:
            header, target_count = (
                frame.header,
                min(max(index // _GROWTH_DIVISOR, _MIN_FRAMES), _TARGET_FRAMES),
            )
            # An MPEG-2 GOP header resets the POC in an open GOP too.
            if header.resets_poc and header.recovery_frame_count == 0 and not syntax.has_anonymous_slices:
                if len(frames) >= target_count or byte_count >= _TARGET_BYTES:
                    split_index, overlap_count = len(frames), 0
            elif (
                (frame.can_start_decoding and len(frames) >= max(target_count, _MIN_OPEN_FRAMES))
                or len(frames) >= _MAX_FRAMES
                or (byte_count >= _MAX_BYTES and len(frames) > 2 * _WARM_UP_FRAMES)
            ):
                split_index, overlap_count = len(frames), _WARM_UP_FRAMES
        if split_index is not None and len(frames) == split_index + overlap_count:
            yield Chunk(syntax, frames, warm_up_count)
            frames, warm_up_count, split_index, byte_count = frames[split_index:], overlap_count, None, 0
        frames.append(frame)
        byte_count += sum(
            len(coded_slice.data) for picture in frame.pictures for coded_slice in picture.slices
        )
    if frames:
        yield Chunk(syntax, frames, warm_up_count)
