"""Identifies the corrupt slices of a suspect picture.

The data of an intact slice ends exactly at its last block. After corruption, the decoder reaches one end
before the other, often without an error. The picture is decoded standalone, so missing references and edits
in the stream do not affect the result.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from streamconceal.bitstream.model import CodedPicture, Slice, Syntax
from streamconceal.decode.loss_map import find_first_lost_indices, find_unwritten_blocks
from streamconceal.decode.trial_decoder import TRIAL_SUFFIXES, TrialDecoder, find_different_blocks
from streamconceal.libav.frame_buffers import FrameBuffer

# Other values of this many bytes practically never decode to the same pixels.
_TAIL_BYTES = 8
# The tail must not include the slice header, which is usually shorter than this.
_HEADER_BYTES = 16
# A truncated block is not decoded, so its bytes appear unread. It is smaller than this many average blocks.
_TRUNCATED_BLOCK_FACTOR = 8
# Zero bytes and cabac_zero_words can follow the slice data.
_PADDING_BYTES = b"\0\3"
_UNWRITTEN_TAIL = b"\xff" * _TAIL_BYTES


def _select_slices(picture: CodedPicture[Any], blocks: np.ndarray) -> np.ndarray:
    """Return a mask of the slices that contain one of `blocks`."""
    return np.array([index is not None for index in find_first_lost_indices(picture, blocks)])


def _find_unread_tails(
    trial_decoder: TrialDecoder[Any], picture: CodedPicture[Any], buffer: FrameBuffer, tail_size: int
) -> np.ndarray:
    """Return a mask of the slices whose last `tail_size` bytes do not affect the decoded `buffer`."""
    unpadded = [coded_slice.data.rstrip(_PADDING_BYTES) for coded_slice in picture.slices]
    is_unread = np.array([len(data) >= tail_size + _HEADER_BYTES for data in unpadded])
    for suffix in reversed(TRIAL_SUFFIXES):
        if not is_unread.any():
            break
        slices = [
            replace(coded_slice, data=data[:-tail_size] + suffix) if is_candidate else coded_slice
            for coded_slice, data, is_candidate in zip(picture.slices, unpadded, is_unread, strict=True)
        ]
        if (trial_buffer := trial_decoder.decode(replace(picture, slices=slices))) is None:
            return np.zeros_like(is_unread)
        is_unread &= ~_select_slices(picture, find_different_blocks(picture, buffer, trial_buffer))
    return is_unread


def _may_be_truncated(
    trial_decoder: TrialDecoder[Any],
    picture: CodedPicture[Any],
    buffer: FrameBuffer,
    invalid_blocks: np.ndarray,
) -> bool:
    """Return whether the decoder reads the last slice of `picture` to its end, as after a truncation."""
    last_slice = picture.slices[-1]
    stop_index = find_first_lost_indices(picture, invalid_blocks)[-1]
    if stop_index is None:
        # The picture is complete. A few bytes of the next one, or unwritten storage, may follow it.
        if last_slice.data.endswith(_UNWRITTEN_TAIL):
            return True
        block_size = 0
    else:
        block_size = len(last_slice.data) // max(stop_index - last_slice.first_block, 1)
    tail_size = 2 * _TAIL_BYTES + _TRUNCATED_BLOCK_FACTOR * block_size
    return not _find_unread_tails(trial_decoder, picture, buffer, tail_size)[-1]


def _find_failing_slices(trial_decoder: TrialDecoder[Any], picture: CodedPicture[Any]) -> list[bool]:
    """Return a mask of the slices that cause a decoder error, by bisection. They must be independent."""
    slices = picture.slices
    # The decoder detects the end of a slice by the zero bits of the next start code.
    last_slice = replace(slices[-1], data=slices[-1].data + bytes(3))
    has_error = trial_decoder.has_slice_error(replace(picture, slices=[*slices[:-1], last_slice]))
    if not has_error or len(slices) == 1:
        return [has_error] * len(slices)
    halves = slices[: len(slices) // 2], slices[len(slices) // 2 :]
    return [
        has_failed
        for half in halves
        for has_failed in _find_failing_slices(trial_decoder, replace(picture, slices=half))
    ]


def find_corrupt_slices(
    syntax: Syntax[Any], picture: CodedPicture[Any], *, has_block_error: bool
) -> list[Slice[Any]]:
    """Return the corrupt slices, except one that the end of the input may have truncated.

    `has_block_error` means that the picture did not decode completely with its real references.
    """
    trial_decoder = TrialDecoder(syntax)
    candidates = [replace(coded_slice, is_corrupt=True) for coded_slice in picture.slices]
    buffer, overread_blocks = trial_decoder.find_overread_blocks(replace(picture, slices=candidates))
    buffer = buffer or trial_decoder.decode(picture)
    if buffer is None:
        # A key frame needs only its parameter sets. If those are corrupt, it decodes only with earlier ones,
        # which a splice or a remux replaces.
        is_key_frame = picture.header.recovery_frame_count == 0 and picture.header.parity is None
        return picture.slices if (has_block_error or is_key_frame) and not picture.is_last else []
    unwritten_blocks = find_unwritten_blocks(picture, buffer.planes[0])
    if unwritten_blocks.any() and not has_block_error:
        # The picture decodes only with its real references, so the trials are inconclusive.
        return []
    invalid_blocks = unwritten_blocks if overread_blocks is None else unwritten_blocks | overread_blocks
    is_corrupt = _select_slices(picture, invalid_blocks)
    if not is_corrupt.all():
        is_corrupt |= _find_unread_tails(trial_decoder, picture, buffer, _TAIL_BYTES)
    if (
        has_block_error
        and syntax.has_anonymous_slices
        and not is_corrupt[: -1 if picture.is_last else None].any()
    ):
        # An MPEG-2 slice that fails after the end of its row leaves no block unwritten.
        is_corrupt |= _find_failing_slices(trial_decoder, picture)
    if (
        picture.is_last
        and is_corrupt[-1]
        and _may_be_truncated(trial_decoder, picture, buffer, invalid_blocks)
    ):
        is_corrupt &= [
            coded_slice.first_block < picture.slices[-1].first_block for coded_slice in picture.slices
        ]
    return [picture.slices[index] for index in np.flatnonzero(is_corrupt)]
