"""Selects the pictures of a decoding pass that use lookahead data, and corrects their drift."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from streamconceal.bitstream.model import CodedFrame
from streamconceal.concealment.job import Concealer, ConcealmentJob, ConcealmentResult, LookaheadData, Planes
from streamconceal.concealment.temporal.lookahead_channels import LookaheadChannel
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.lookahead.decoder import LookaheadDecoder


class _ReferenceOverride(NamedTuple):
    decoder_planes: Planes
    """Views of the reference picture in the decoder's DPB."""
    original_planes: Planes
    corrected_planes: Planes


class LookaheadController:
    def __init__(
        self,
        lookahead_decoder: LookaheadDecoder,
        has_time_budget: Callable[[], bool],
        *,
        is_output_pass: bool,
        has_direct_prediction: bool,
    ) -> None:
        """Only the output pass applies corrections. The others retain the drift for the next pass."""
        self._lookahead_decoder = lookahead_decoder
        self._has_time_budget = has_time_budget
        self._is_output_pass = is_output_pass
        self._has_direct_prediction = has_direct_prediction
        self._previous_pass_planes: Planes | None = None
        self._reconstructed_planes: Planes | None = None
        self._latest_analysis: tuple[DecodedFrame, LookaheadData] | None = None
        self._last_intact_anchor: DecodedFrame | None = None
        self._has_intra_refresh = self._are_corrections_applied = self._is_previous_anchor_intact = False
        self._pending_anchors: deque[DecodedFrame] = deque()
        self._overrides: deque[_ReferenceOverride] = deque(maxlen=2)

    def get_lookahead_data(self, decoded_frame: DecodedFrame) -> LookaheadData | None:
        """Return the lookahead data of the damaged `decoded_frame`, or None if it is not an output anchor."""
        if not (decoded_frame.is_anchor and decoded_frame.is_output):
            return None
        if self._latest_analysis is None or self._latest_analysis[0] is not decoded_frame:
            analysis = (
                self._lookahead_decoder.get_analysis(decoded_frame.decode_index)
                if self._has_time_budget()
                else None
            )
            self._latest_analysis = (decoded_frame, analysis.build_lookahead_data()) if analysis else None
            self._previous_pass_planes = analysis.anchor.corrected_planes if analysis else None
            self._reconstructed_planes = (
                analysis.anchor.planes if analysis and analysis.anchor.is_reconstructed else None
            )
            if self._latest_analysis:
                self._latest_analysis[1].maps[..., LookaheadChannel.MISPREDICTED_VECTORS] = (
                    decoded_frame.header.uses_temporal_mvp and decoded_frame.inherited
                )
        return self._latest_analysis[1] if self._latest_analysis else None

    def get_reconstruction_concealer(self, decoded_frame: DecodedFrame) -> Concealer | None:
        """Return a concealer that copies the reconstruction of `decoded_frame`, or None if it has none."""
        if self.get_lookahead_data(decoded_frame) and self._reconstructed_planes:
            return partial(_copy_lost_pixels, self._reconstructed_planes)
        return None

    def _derive_non_anchor_data(self, decoded_frame: DecodedFrame) -> LookaheadData | None:
        """Derive lookahead data for a non-anchor frame from that of the latest anchor.

        A non-anchor frame decodes well from corrected anchors, unless its motion vectors are predicted from
        lost ones.
        """
        if (
            self._latest_analysis is None
            or not self._latest_analysis[0].has_same_format(decoded_frame)
            or not self._has_time_budget()
        ):
            return None
        anchor, lookahead_data = self._latest_analysis
        is_adjacent_to_loss = anchor.loss_map is not None and decoded_frame.extended_poc < anchor.extended_poc
        # Correcting non-anchor frames further from the loss does not improve them.
        if not (
            is_adjacent_to_loss and (decoded_frame.header.uses_temporal_mvp or self._has_direct_prediction)
        ):
            return None
        maps = np.zeros_like(lookahead_data.maps)
        channels = slice(LookaheadChannel.CONCEALED_DURATION, LookaheadChannel.MISPREDICTED_VECTORS)
        maps[..., channels] = lookahead_data.maps[..., channels]
        maps[..., LookaheadChannel.MISPREDICTED_VECTORS] = (
            1 if decoded_frame.header.uses_temporal_mvp else 0.5
        )
        return LookaheadData(maps)

    def correct_drift(
        self,
        decoded_frame: DecodedFrame,
        coded_frame: CodedFrame[Any],
        concealer: Concealer,
        neighbor_frames: list[DecodedFrame],
    ) -> None:
        """Correct the drift of `decoded_frame`. Call this for every frame, after decoding and concealment."""
        self._has_intra_refresh |= bool(coded_frame.header.recovery_frame_count)
        if decoded_frame.is_anchor:
            self._correct_anchor(decoded_frame, concealer)
        elif (
            self._is_output_pass
            and decoded_frame.is_output
            and decoded_frame.inherited
            and (lookahead_data := self._derive_non_anchor_data(decoded_frame))
        ):
            decoded_frame.start_correction(
                concealer, lookahead_data, neighbor_frames, decoded_frame.apply_correction
            )

    def _correct_anchor(self, decoded_frame: DecodedFrame, concealer: Concealer) -> None:
        if not decoded_frame.is_damaged:
            if self._is_previous_anchor_intact:
                self._finish_anchors()
                self._overrides.clear()
            self._last_intact_anchor, self._is_previous_anchor_intact = decoded_frame, True
            return
        self._is_previous_anchor_intact = False
        if not (lookahead_data := self.get_lookahead_data(decoded_frame)):
            return
        references = [self._last_intact_anchor] if self._last_intact_anchor else []
        on_correction = partial(self._complete_anchor, decoded_frame, self._previous_pass_planes)
        self._pending_anchors.append(decoded_frame)
        decoded_frame.start_correction(concealer, lookahead_data, references, on_correction)
        # A delayed lookahead pass would read further, which changes its analysis.
        if not self._is_output_pass:
            self._finish_anchors()

    def _finish_anchors(self) -> None:
        while self._pending_anchors:
            self._pending_anchors[0].finish_correction()

    def _complete_anchor(
        self, decoded_frame: DecodedFrame, previous_pass_planes: Planes | None, correction: ConcealmentResult
    ) -> None:
        # The overrides must be in decoding order.
        while self._pending_anchors[0] is not decoded_frame:
            self._pending_anchors[0].finish_correction()
        self._pending_anchors.popleft()
        decoder_planes, corrected_planes = decoded_frame.buffer.planes, correction.planes
        if previous_pass_planes:
            # The errors of the two passes differ, so their mean has a lower error than either.
            corrected_planes = [
                cv2.addWeighted(current_plane, 0.5, previous_plane, 0.5, 0)
                for current_plane, previous_plane in zip(corrected_planes, previous_pass_planes, strict=True)
            ]
        if not self._is_output_pass:
            decoded_frame.corrected_planes = corrected_planes
            return
        decoded_frame.apply_correction(correction._replace(planes=corrected_planes))
        # With intra refresh, errors added to refreshed blocks of a reference would outlast the damage.
        if not self._has_intra_refresh:
            self._overrides.append(
                _ReferenceOverride(
                    decoder_planes, [plane.copy() for plane in decoder_planes], corrected_planes
                )
            )

    def apply_corrections(self) -> None:
        """Write the corrected anchors into the decoder's DPB, for non-anchor frames to predict from."""
        self._finish_anchors()
        if not self._are_corrections_applied:
            self._are_corrections_applied = True
            for override in self._overrides:
                _copy_planes(override.corrected_planes, override.decoder_planes)

    def restore_references(self) -> None:
        """Undo `apply_corrections`, so that the DPB contains the anchors as they were decoded."""
        if self._are_corrections_applied:
            self._are_corrections_applied = False
            for override in self._overrides:
                _copy_planes(override.original_planes, override.decoder_planes)


def _copy_lost_pixels(source_planes: Planes, job: ConcealmentJob) -> ConcealmentResult:
    planes = [
        np.where(job.get_plane_mask(index), source_planes[index], plane)
        for index, plane in enumerate(job.planes)
    ]
    return ConcealmentResult(planes, "reconstructed")


def _copy_planes(source_planes: Planes, target_planes: Planes) -> None:
    for source, target in zip(source_planes, target_planes, strict=True):
        target[:] = source
