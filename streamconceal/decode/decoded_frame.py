"""Defines a decoded frame with its damage state, and conceals it from neighboring frames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import av
import cv2
import numpy as np

from streamconceal.bitstream.model import CodedFrame, CodedPicture, PictureHeader
from streamconceal.concealment.job import (
    Concealer,
    ConcealmentJob,
    ConcealmentResult,
    LookaheadData,
    Planes,
    Reference,
)
from streamconceal.concealment.pipelining import try_submit_job
from streamconceal.concealment.temporal.lookahead_channels import CORRECTED_PICTURE_COUNT
from streamconceal.concealment.temporal.reference_selection import (
    MAX_REFERENCE_DISTANCE,
    drop_unused_references,
    select_references_by_direction,
)
from streamconceal.decode.frame import subsample_plane
from streamconceal.decode.loss_map import LossMap
from streamconceal.decode.replay_log import ReplayLog
from streamconceal.libav.frame_buffers import FrameBuffer

_MAX_PAST_REFERENCES, _MAX_FUTURE_REFERENCES = 8, 2


@dataclass(eq=False)
class DecodedFrame:
    decode_index: int
    extended_poc: float
    poc_step: int
    header: PictureHeader
    buffer: FrameBuffer
    pts: int | None = None
    offset: int | None = None
    is_output: bool = True
    loss_map: LossMap | None = None
    inherited: bool = False
    is_truncated: bool = False
    has_invalid_data: bool = False
    method: str | None = None
    is_temporally_concealed: bool = False
    av_frame: av.VideoFrame | None = None
    """The decoder's frame, after the decoder has output it."""
    header_nal_units: tuple[bytes, ...] = ()
    sample_aspect_ratio: Fraction | None = None
    """The decoder's value when it decoded the frame. With reordering, it can change before the output."""
    pending_correction: Callable[[], None] | None = None
    """Set while a worker corrects the frame. Call `finish_correction` before reading a neighbor's pixels."""
    is_anchor: bool = False
    """Whether the frame follows all previously decoded frames in display order."""
    resets_decoder: bool = False
    outage_ticks: int = 0
    """The duration of an unfilled outage directly before the frame."""
    is_pts_estimated: bool = True
    field_count: int | None = None
    """The number of displayed fields, or None if the picture header was not received."""
    corrected_planes: Planes | None = None
    """The drift correction that a lookahead pass computed but did not apply."""
    next_anchor: "DecodedFrame | None" = None
    """For a frame that is not an anchor, the anchor that follows it in display order."""
    lookahead_maps: np.ndarray | None = None
    """The maps that the drift correction used."""
    correction_magnitude: np.ndarray | None = None
    """The absolute change that the drift correction made to a regular subset of the luma pixels."""
    replay_log: ReplayLog | None = None
    """In a lookahead pass, the log that contains this frame."""

    @classmethod
    def from_coded_frame(cls, coded_frame: CodedFrame[Any], buffer: FrameBuffer) -> "DecodedFrame":
        """Create the frame, and propagate the damage of its references to `coded_frame.reference_state`."""
        reference_state = coded_frame.reference_state
        damage_indices = (
            reference.damage_decode_index
            for reference in coded_frame.references
            if reference.damage_decode_index is not None
        )
        reference_state.damage_decode_index = max(
            (index for index in damage_indices if index >= coded_frame.refresh_decode_index),
            default=None,
        )
        decoded_frame = cls(
            reference_state.decode_index,
            reference_state.extended_poc,
            coded_frame.poc_step,
            coded_frame.header,
            buffer,
            coded_frame.pts,
            coded_frame.pictures[0].offset,
        )
        decoded_frame.is_output = coded_frame.is_output
        first_picture = coded_frame.pictures[0]
        decoded_frame.is_pts_estimated = first_picture.timestamps is None
        decoded_frame.field_count = None if first_picture.is_placeholder else coded_frame.header.field_count
        decoded_frame.inherited = reference_state.damage_decode_index is not None
        decoded_frame.has_invalid_data = coded_frame.has_invalid_data or bool(first_picture.orphan_slices)
        decoded_frame.resets_decoder = coded_frame.resets_decoder
        decoded_frame.header_nal_units = tuple(
            nal_unit for picture in coded_frame.pictures for nal_unit in picture.non_slice_units
        )
        reference_state.has_no_reference = decoded_frame.inherited and any(
            reference.has_no_reference for reference in coded_frame.references
        )
        return decoded_frame

    def mark_lost(self, coded_frame: CodedFrame[Any], picture: CodedPicture[Any], blocks: np.ndarray) -> None:
        if not blocks.any():
            return
        self.loss_map = self.loss_map or LossMap(picture.header.geometry)
        self.loss_map.add(blocks, picture.header.parity)
        has_gap = any(
            coded_slice.is_truncated or coded_slice.follows_gap
            for coded_picture in coded_frame.pictures
            for coded_slice in coded_picture.slices
        )
        self.is_truncated = (
            any(coded_picture.is_last for coded_picture in coded_frame.pictures) and not has_gap
        )
        coded_frame.reference_state.damage_decode_index = coded_frame.reference_state.decode_index
        coded_frame.has_missing_blocks = not picture.is_placeholder

    @property
    def is_damaged(self) -> bool:
        return self.inherited or self.loss_map is not None

    @property
    def is_completely_lost(self) -> bool:
        return self.loss_map is not None and self.loss_map.lost_fraction == 1

    @property
    def bit_depth(self) -> int:
        return av.VideoFormat(self.buffer.format).components[0].bits

    def has_same_format(self, other: "DecodedFrame") -> bool:
        shapes = self.buffer.planes[0].shape, other.buffer.planes[0].shape
        return self.buffer.format == other.buffer.format and shapes[0] == shapes[1]

    def select_references(self, neighbor_frames: Iterable["DecodedFrame"]) -> list[Reference]:
        """Return the nearest past and future frames among `neighbor_frames`, in display order."""
        frames_by_poc = {
            candidate.extended_poc: candidate
            for candidate in neighbor_frames
            if candidate is not self and self.has_same_format(candidate)
        }
        for candidate in frames_by_poc.values():
            candidate.finish_correction()
        # Motion estimated from synthesized frames accumulates error. Extrapolate from received frames, or
        # else repeat the last frame.
        if (
            frames_by_poc
            and max(frames_by_poc) <= self.extended_poc
            and frames_by_poc[max(frames_by_poc)].is_completely_lost
        ):
            received_frames = {
                extended_poc: candidate
                for extended_poc, candidate in frames_by_poc.items()
                if not candidate.is_completely_lost
            }
            is_near = (
                received_frames
                and self.extended_poc - max(received_frames) <= MAX_REFERENCE_DISTANCE * self.poc_step
            )
            frames_by_poc = (
                received_frames if is_near else {max(frames_by_poc): frames_by_poc[max(frames_by_poc)]}
            )
        references = [
            Reference(
                frames_by_poc[extended_poc].buffer.planes, (extended_poc - self.extended_poc) / self.poc_step
            )
            for extended_poc in sorted(frames_by_poc)
        ]
        # A non-output placeholder can have the same POC as a received frame.
        past_references = [Reference(image, min(time, -0.01)) for image, time in references if time <= 0]
        return (
            past_references[-_MAX_PAST_REFERENCES:]
            + [candidate for candidate in references if candidate.time > 0][:_MAX_FUTURE_REFERENCES]
        )

    def conceal(
        self,
        concealer: Concealer,
        lost: np.ndarray,
        neighbor_frames: Iterable["DecodedFrame"],
        parity: int | None,
        lookahead_data: LookaheadData | None = None,
    ) -> None:
        """Conceal the `lost` pixels in the buffer, in one field only if `parity` is not None."""
        planes = self.buffer.planes
        lookahead_data = lookahead_data and lookahead_data._replace(
            pictures=lookahead_data.pictures[:CORRECTED_PICTURE_COUNT]
        )
        job = ConcealmentJob(
            planes,
            lost,
            self.select_references(neighbor_frames),
            self.bit_depth,
            self.header.is_interlaced,
            lookahead_data,
        )
        result = concealer(drop_unused_references(job))
        self.method, self.is_temporally_concealed = result.method, result.is_temporal
        rows = slice(None) if parity is None else slice(parity, None, 2)
        for plane, concealed_plane in zip(planes, result.planes, strict=True):
            plane[rows] = concealed_plane[rows]

    def start_correction(
        self,
        concealer: Concealer,
        lookahead_data: LookaheadData,
        neighbor_frames: Iterable["DecodedFrame"],
        on_correction: Callable[[ConcealmentResult], None],
    ) -> None:
        """Pass the corrected planes to `on_correction`: now or, from a worker, in `finish_correction`."""
        planes = self.buffer.planes
        references = [
            side[0] for side in select_references_by_direction(self.select_references(neighbor_frames))
        ]
        job = ConcealmentJob(
            planes,
            np.zeros(planes[0].shape, bool),
            references,
            self.bit_depth,
            self.header.is_interlaced,
            lookahead_data,
        )
        self.lookahead_maps = lookahead_data.maps
        if get_result := try_submit_job(concealer, job):
            self.pending_correction = lambda: on_correction(self._limit_correction(job, get_result()))
        else:
            on_correction(self._limit_correction(job, concealer(job)))

    def finish_correction(self) -> None:
        pending_correction, self.pending_correction = self.pending_correction, None
        if pending_correction:
            pending_correction()

    def _limit_correction(self, job: ConcealmentJob, correction: ConcealmentResult) -> ConcealmentResult:
        """Return `correction`, or only its lost blocks if no damage is inherited."""
        if not self.loss_map or self.inherited:
            return correction
        loss_job = replace(job, lost=self.loss_map.to_pixel_mask())
        masked_planes = [
            np.where(loss_job.get_plane_mask(index), correction.planes[index], plane)
            for index, plane in enumerate(job.planes)
        ]
        return correction._replace(planes=masked_planes)

    def apply_correction(self, correction: ConcealmentResult) -> None:
        """Use the planes of `correction` as a new buffer. The decoder's buffer is not modified."""
        lumas = self.buffer.planes[0], correction.planes[0]
        self.correction_magnitude = cv2.absdiff(*map(subsample_plane, lumas))
        self.buffer = FrameBuffer(tuple(correction.planes), self.buffer.format)
        self.method = self.method or correction.method
