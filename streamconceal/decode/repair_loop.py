"""Decodes pictures and repairs each one in the decoder's buffer before the next is decoded."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Generic

import av
import numpy as np

from streamconceal.bitstream.model import CodedFrame, CodedPicture, HeaderT, Syntax
from streamconceal.concealment.job import Concealer
from streamconceal.concealment.pipelining import delay_pending_items
from streamconceal.decode.corruption_detector import find_corruption_start
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.decoder import Decoder, DecodeResult
from streamconceal.decode.lookahead import motion_vectors
from streamconceal.decode.lookahead.controller import LookaheadController
from streamconceal.decode.lookahead.decoder import DecodePass, DecoderInput, LookaheadDecoder
from streamconceal.decode.loss_map import LossMap, find_first_lost_indices, find_lost_blocks
from streamconceal.decode.reorder_buffer import ReorderBuffer
from streamconceal.decode.replay_log import ReplayLog
from streamconceal.decode.static_mask import MotionHypothesis, predict_static_mask
from streamconceal.decode.trial_decoder import TrialDecoder, get_field
from streamconceal.libav.rationals import to_fraction


@dataclass(frozen=True)
class PassConfig:
    """The role of one decoding pass."""

    concealer: Concealer
    _: KW_ONLY
    is_output_pass: bool
    """If False, the pass only provides frames and motion vectors for the next pass to analyze."""
    releases_frames_early: bool = False
    """Whether earlier frames are output before a picture is repaired, to minimize live latency."""
    use_fine_motion: bool = False
    """Whether the frames of the previous pass are analyzed with fine motion estimation."""
    has_time_budget: Callable[[], bool] = lambda: True
    """Lookahead is skipped while this returns False."""


class RepairLoop(Generic[HeaderT]):
    """Runs one decoding pass. `run_previous_pass` starts the pass that provides its lookahead data."""

    def __init__(
        self, syntax: Syntax[HeaderT], config: PassConfig, run_previous_pass: DecodePass | None
    ) -> None:
        self._syntax, self._config, self._run_previous_pass = syntax, config, run_previous_pass
        self._decoder = Decoder(syntax.name, None if config.is_output_pass else motion_vectors.EXPORT_OPTIONS)
        self.context = self._decoder.context
        self._reorder_buffer = ReorderBuffer(config.concealer if config.is_output_pass else None)
        self._trial_decoder = TrialDecoder(syntax)
        self._lookahead_controller: LookaheadController | None = None
        self._replay_log: ReplayLog | None = None
        self._is_decoder_reset = True
        self._max_output_poc = -math.inf

    def run(
        self,
        decoder_inputs: Iterable[DecoderInput],
        on_coded_frame: Callable[[CodedFrame[HeaderT]], object] = lambda coded_frame: None,
    ) -> Generator[DecodedFrame, None, None]:
        """Yield the repaired frames. `on_coded_frame` is called before each coded frame is decoded."""
        if not self._run_previous_pass:
            yield from self._decode_frames(decoder_inputs, on_coded_frame)
            return
        config = self._config
        lookahead_decoder = LookaheadDecoder(
            decoder_inputs,
            self._run_previous_pass,
            use_fine_motion=config.use_fine_motion,
            reconstructs_scene_cuts=config.is_output_pass,
        )
        self._lookahead_controller = LookaheadController(
            lookahead_decoder,
            config.has_time_budget,
            is_output_pass=config.is_output_pass,
            has_direct_prediction=self._syntax.has_direct_prediction,
        )
        with closing(lookahead_decoder):
            try:
                frames = self._decode_frames(lookahead_decoder.iter_inputs(), on_coded_frame)
                for frame in delay_pending_items(frames, lambda frame: frame.pending_correction is not None):
                    frame.finish_correction()
                    yield frame
            finally:
                self._lookahead_controller = None

    def _decode_frames(
        self, decoder_inputs: Iterable[DecoderInput], on_coded_frame: Callable[[CodedFrame[HeaderT]], object]
    ) -> Iterator[DecodedFrame]:
        for decoder_input in decoder_inputs:
            coded_frame = decoder_input.coded_frame
            on_coded_frame(coded_frame)
            if coded_frame.follows_loss:
                self._reorder_buffer.report_missing_frames(
                    coded_frame.preceding_loss_count, coded_frame.pictures[0].offset
                )
            if coded_frame.resets_decoder and not self._is_decoder_reset:
                yield from self._reorder_buffer.release(self._decoder.drain(), is_draining=True)
                self._is_decoder_reset = True
            yield from self._decode_frame(
                coded_frame, decoder_input.declared_mask, decoder_input.motion_hypothesis
            )
            decoder_input.report_missing_blocks()
        yield from self._reorder_buffer.release(
            self._decoder.drain(), is_draining=True, is_end_of_stream=True
        )

    def _decode_frame(
        self, coded_frame: CodedFrame[HeaderT], declared_mask: np.ndarray | None, hypothesis: MotionHypothesis
    ) -> Iterator[DecodedFrame]:
        decoded_frame = None
        ready_frames: list[av.VideoFrame] = []
        if not self._config.is_output_pass and (
            self._is_decoder_reset
            or (coded_frame.header.recovery_frame_count == 0 and not coded_frame.pictures[0].has_gap)
        ):
            self._replay_log = ReplayLog(self._syntax.name)
        if self._lookahead_controller:
            # An anchor predicts from uncorrected references, or the correction errors would accumulate.
            if coded_frame.reference_state.extended_poc > self._max_output_poc:
                self._lookahead_controller.restore_references()
            else:
                self._lookahead_controller.apply_corrections()
        for index, picture in enumerate(coded_frame.pictures):
            picture = self._trial_decoder.restore_orphan_slices(picture)
            is_truncated = any(coded_slice.is_truncated for coded_slice in picture.slices)
            uncertain_blocks = self._trial_decoder.find_uncertain_blocks(picture)
            result = self._decode_picture(
                picture, coded_frame, uncertain_blocks, hypothesis, is_first_picture=index == 0
            )
            if (
                decoded_frame is None
                and result.buffer is None
                and (result.has_failed or is_truncated)
                and coded_frame.is_output
            ):
                ready_frames += result.output_frames
                picture = self._syntax.make_placeholder(picture)
                result = self._decode_picture(picture, coded_frame, None, hypothesis, is_first_picture=True)
            ready_frames += result.output_frames
            decoded_frame = decoded_frame or self._register_frame(coded_frame, result)
            if decoded_frame is None:
                break
            if self._config.releases_frames_early:
                while ready_frames and self._reorder_buffer.is_output_before(ready_frames[0], decoded_frame):
                    yield from self._reorder_buffer.release([ready_frames.pop(0)])
            if coded_frame.is_output or (coded_frame.header.is_reference and not coded_frame.precedes_start):
                self._repair_picture(
                    decoded_frame, coded_frame, picture, uncertain_blocks, declared_mask, result
                )
        if decoded_frame and decoded_frame.is_output and coded_frame.reference_state.has_no_reference:
            decoded_frame.is_output = False
            self._reorder_buffer.report_missing_frames(1, coded_frame.pictures[0].offset)
        if decoded_frame and self._replay_log:
            decoded_frame.replay_log = self._replay_log
            self._replay_log.add_frame(
                decoded_frame.buffer.planes,
                decoded_frame.loss_map,
                decoded_frame.bit_depth,
                is_anchor=decoded_frame.is_anchor,
            )
        if decoded_frame and self._lookahead_controller:
            self._lookahead_controller.correct_drift(
                decoded_frame, coded_frame, self._config.concealer, self._reorder_buffer.neighbor_frames
            )
        yield from self._reorder_buffer.release(ready_frames)

    def _decode_picture(
        self,
        picture: CodedPicture[HeaderT],
        coded_frame: CodedFrame[HeaderT],
        uncertain_blocks: np.ndarray | None,
        hypothesis: MotionHypothesis,
        *,
        is_first_picture: bool,
    ) -> DecodeResult:
        # A placeholder may need parameter sets that arrive only with the next picture.
        parameter_sets = (
            picture.parameter_sets
            if self._is_decoder_reset or (is_first_picture and picture.is_placeholder)
            else ()
        )
        self._is_decoder_reset = False
        if uncertain_blocks is not None or picture.is_placeholder:
            nal_units = self._syntax.fill_lost_slices(
                picture,
                find_first_lost_indices(picture, uncertain_blocks),
                cache(
                    partial(
                        predict_static_mask, coded_frame, self._reorder_buffer.neighbor_frames, hypothesis
                    )
                ),
            )
        else:
            nal_units = self._syntax.get_nal_units(picture)
        if self._replay_log:
            self._replay_log.add_picture(coded_frame, picture, nal_units)
        return self._decoder.decode(
            [*parameter_sets, *nal_units], picture.header.geometry, coded_frame.reference_state.decode_index
        )

    def _register_frame(self, coded_frame: CodedFrame[HeaderT], result: DecodeResult) -> DecodedFrame | None:
        if result.buffer is None:
            if (
                coded_frame.is_output
                and not coded_frame.precedes_start
                and (result.has_failed or coded_frame.pictures[0].follows_gap)
            ):
                self._reorder_buffer.report_missing_frames(1, coded_frame.pictures[0].offset)
            return None
        decoded_frame = DecodedFrame.from_coded_frame(coded_frame, result.buffer)
        decoded_frame.sample_aspect_ratio = to_fraction(self.context.sample_aspect_ratio)
        if decoded_frame.is_output and decoded_frame.extended_poc > self._max_output_poc:
            decoded_frame.is_anchor, self._max_output_poc = True, decoded_frame.extended_poc
        if coded_frame.is_output or not coded_frame.precedes_start:
            self._reorder_buffer.add(decoded_frame)
        return decoded_frame

    def _repair_picture(
        self,
        decoded_frame: DecodedFrame,
        coded_frame: CodedFrame[HeaderT],
        picture: CodedPicture[HeaderT],
        uncertain_blocks: np.ndarray | None,
        declared_mask: np.ndarray | None,
        result: DecodeResult,
    ) -> None:
        parity, luma = picture.header.parity, decoded_frame.buffer.planes[0]
        neighbor_frames = self._reorder_buffer.neighbor_frames

        def locate_corruption(block_range: range, has_decode_error: bool) -> int:
            # The typical residual needs a second neighbor as far from the first as this picture is.
            references = sorted(
                decoded_frame.select_references(neighbor_frames), key=lambda reference: abs(reference.time)
            )
            nearest = (
                references[:1]
                + sorted(references[1:], key=lambda reference: abs(reference.time - 2 * references[0].time))[
                    :1
                ]
            )
            luma_planes = [
                get_field(plane, parity) for plane in (luma, *(reference.image[0] for reference in nearest))
            ]
            return find_corruption_start(
                luma_planes,
                decoded_frame.bit_depth,
                picture.header.coding_order,
                block_range,
                has_decode_error=has_decode_error,
                ctb_size=picture.header.geometry.ctb_size,
            )

        is_last_picture = len(coded_frame.pictures) == 1 or parity == coded_frame.pictures[1].header.parity
        blocks = find_lost_blocks(
            picture,
            luma,
            uncertain_blocks,
            locate_corruption,
            has_suspected_gap=coded_frame.has_suspected_gap and is_last_picture,
        )
        if declared_mask is not None:
            blocks |= declared_mask if parity is None else declared_mask[::2] | declared_mask[1::2]
        decoded_frame.mark_lost(coded_frame, picture, blocks)
        if decoded_frame.loss_map is None or not blocks.any():
            return
        missing = LossMap(picture.header.geometry)
        missing.add(blocks, parity)
        if parity is not None and not is_last_picture:
            missing.blocks[1 - parity] = True
        coded_frame.reference_state.has_no_reference |= (
            missing.lost_fraction == 1
            and is_last_picture
            and decoded_frame.loss_map.lost_fraction == 1
            and not decoded_frame.select_references(neighbor_frames)
        )
        concealer, lookahead_data = self._config.concealer, None
        if self._lookahead_controller:
            lookahead_data = self._lookahead_controller.get_lookahead_data(decoded_frame)
            concealer = self._lookahead_controller.get_reconstruction_concealer(decoded_frame) or concealer
        decoded_frame.conceal(concealer, missing.to_pixel_mask(), neighbor_frames, parity, lookahead_data)
        for substitute in result.substitute_buffers:
            for substitute_plane, plane in zip(substitute.planes, decoded_frame.buffer.planes, strict=True):
                substitute_plane[:] = plane
