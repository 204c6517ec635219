"""Finds the damage in a stream by decoding only the pictures next to a gap, each standalone."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, islice
from typing import Generic

import av
import numpy as np

from streamconceal.bitstream.model import CodedFrame, CodedPicture, HeaderT, Syntax
from streamconceal.decode.check.slice_verifier import find_corrupt_slices
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.decoder import Decoder
from streamconceal.decode.frame import FrameInfo
from streamconceal.decode.loss_map import find_lost_blocks
from streamconceal.decode.reorder_buffer import ReorderBuffer
from streamconceal.decode.sequencer import CodedFrameCallback, CodedFrameStage, sequence_frames
from streamconceal.decode.trial_decoder import TrialDecoder
from streamconceal.libav.frame_buffers import FrameBuffer
from streamconceal.transport.model import Fragment

_LOOKAHEAD_FRAMES = 8


def _is_scanned(coded_frame: CodedFrame[HeaderT]) -> bool:
    return coded_frame.is_output or not coded_frame.precedes_start


def _is_known_intact(picture: CodedPicture[HeaderT], coded_frame: CodedFrame[HeaderT]) -> bool:
    return not (
        picture.has_gap
        or picture.has_removed_slices
        or picture.is_placeholder
        or picture.is_last
        or coded_frame.has_suspected_gap
    )


def scan_frames(
    fragments: Iterable[Fragment], on_coded_frame: CodedFrameCallback, stage: CodedFrameStage
) -> Generator[FrameInfo, None, None]:
    """Yield the metadata and loss map of each frame. This must not run on the main thread."""
    for info, _ in sequence_frames(fragments, _start_loop, on_coded_frame, stage):
        yield info


def _start_loop(
    syntax: Syntax[HeaderT],
    coded_frames: Iterable[CodedFrame[HeaderT]],
    on_missing_blocks: CodedFrameCallback,
) -> tuple[av.VideoCodecContext | None, Iterator[DecodedFrame]]:
    frames, context = iter(coded_frames), None
    first_frames = list(islice(frames, 1))
    if first_frames and first_frames[0].pts is None:
        # Without timestamps, the frame rate is the one that the decoder reads from the parameter sets.
        decoder, picture = Decoder(syntax.name), first_frames[0].pictures[0]
        decoder.decode([*picture.parameter_sets, *syntax.get_nal_units(picture)], picture.header.geometry)
        context = decoder.context
    return context, ScanLoop(syntax).run(chain(first_frames, frames), on_missing_blocks)


class ScanLoop(Generic[HeaderT]):
    """Yields frames that have loss maps but no pixel data."""

    def __init__(self, syntax: Syntax[HeaderT]) -> None:
        self._syntax = syntax
        self._trial_decoder = TrialDecoder(syntax)
        self._reorder_buffer = ReorderBuffer(None)
        self._queue: deque[tuple[CodedFrame[HeaderT], DecodedFrame]] = deque()
        self._max_poc = -math.inf

    def run(
        self,
        coded_frames: Iterable[CodedFrame[HeaderT]],
        on_missing_blocks: Callable[[CodedFrame[HeaderT]], None],
    ) -> Iterator[DecodedFrame]:
        for coded_frame in coded_frames:
            geometry = coded_frame.header.geometry
            decoded_frame = DecodedFrame.from_coded_frame(
                coded_frame,
                FrameBuffer((np.broadcast_to(np.uint8(0), (geometry.height, geometry.width)),), "gray"),
            )
            for picture in coded_frame.pictures if _is_scanned(coded_frame) else ():
                if not _is_known_intact(picture, coded_frame):
                    self._mark_lost_blocks(
                        decoded_frame, coded_frame, self._trial_decoder.restore_orphan_slices(picture)
                    )
            if coded_frame.has_missing_blocks:
                on_missing_blocks(coded_frame)
            self._queue.append((coded_frame, decoded_frame))
            if len(self._queue) > _LOOKAHEAD_FRAMES:
                yield from self._reorder_next_frame()
        while self._queue:
            yield from self._reorder_next_frame()
        yield from self._reorder_buffer.release([], is_draining=True, is_end_of_stream=True)

    def _reorder_next_frame(self) -> Iterator[DecodedFrame]:
        coded_frame, decoded_frame = self._queue.popleft()
        if coded_frame.follows_loss:
            self._reorder_buffer.report_missing_frames(
                coded_frame.preceding_loss_count, coded_frame.pictures[0].offset
            )
        if decoded_frame.extended_poc > self._max_poc:
            # An anchor releases the earlier frames, unless B pictures between those follow it.
            later_pocs = (
                later_frame.extended_poc - 1
                for later_coded_frame, later_frame in self._queue
                if later_frame.is_output and not later_coded_frame.pictures[0].is_placeholder
            )
            yield from self._reorder_buffer.release_up_to(min([self._max_poc, *later_pocs]))
            self._max_poc = decoded_frame.extended_poc
        if _is_scanned(coded_frame):
            self._reorder_buffer.add(decoded_frame)

    def _mark_lost_blocks(
        self, decoded_frame: DecodedFrame, coded_frame: CodedFrame[HeaderT], picture: CodedPicture[HeaderT]
    ) -> None:
        buffer, uncertain_blocks = (
            (None, None) if picture.is_placeholder else self._trial_decoder.scan_picture(picture)
        )
        if buffer is None:
            blocks = np.ones(picture.header.coding_order.shape, bool)
        else:
            has_suspected_gap = coded_frame.has_suspected_gap and bool(
                find_corrupt_slices(self._syntax, picture, has_block_error=False)
            )
            # Corruption cannot be located without references, so only the end of decoding is known.
            blocks = find_lost_blocks(
                picture,
                buffer.planes[0],
                uncertain_blocks,
                _get_last_block_index,
                has_suspected_gap=has_suspected_gap,
            )
        decoded_frame.mark_lost(coded_frame, picture, blocks)


def _get_last_block_index(block_range: range, has_decode_error: bool) -> int:
    return max(block_range.stop - 1, block_range.start)
