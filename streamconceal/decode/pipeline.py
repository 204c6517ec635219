"""Connects the stages from fragments to repaired frames. This module performs no I/O."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import av
import numpy as np

from streamconceal.bitstream.model import CodedFrame, Syntax
from streamconceal.concealment.job import Concealer, ConcealmentJob
from streamconceal.concealment.pipelining import PendingResult, delay_pending_items, try_submit_job
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.frame import Frame, FrameInfo, crop_plane, get_plane_views
from streamconceal.decode.lookahead.decoder import DecoderInput
from streamconceal.decode.passes import LookaheadConfig, connect_passes, plan_passes, select_motion_hypotheses
from streamconceal.decode.policy.candidate import Candidate
from streamconceal.decode.policy.error_estimator import ErrorEstimate, ErrorEstimator
from streamconceal.decode.policy.substitution import PolicyConfig, apply_policy
from streamconceal.decode.sequencer import CodedFrameCallback, CodedFrameStage, sequence_frames
from streamconceal.transport.model import Fragment


class Observer(Protocol):
    """Receives each coded frame as the output pass reads it, and each output frame. Both are read-only."""

    def on_coded_frame(self, coded_frame: CodedFrame[Any]) -> None: ...

    def on_frame(self, frame: Frame) -> None: ...


class Pipeline:
    """Decodes, conceals and optionally denoises a video stream."""

    def __init__(
        self,
        concealer: Concealer,
        denoiser: Concealer | None = None,
        declared_blocks: DeclaredBlocks | None = None,
        observer: Observer | None = None,
        lookahead_config: LookaheadConfig | None = None,
        policy_config: PolicyConfig | None = None,
    ) -> None:
        """Without `policy_config`, no error is estimated and no frame is substituted."""
        self._policy_config = policy_config
        self._concealer, self._denoiser, self._declared_blocks = concealer, denoiser, declared_blocks
        self._observer, self._lookahead_config = observer, lookahead_config

    def iter_frames(
        self,
        fragments: Iterable[Fragment],
        on_coded_frame: CodedFrameCallback = lambda coded_frame: None,
        stage: CodedFrameStage = lambda syntax, coded_frames: coded_frames,
    ) -> Generator[Frame, None, None]:
        """Yield the repaired frames in display order. This must not run on the main thread.

        Each coded frame goes to `on_coded_frame` and then through `stage` before any decoder receives it.
        """
        candidates = self._iter_candidates(self.iter_decoded_frames(fragments, on_coded_frame, stage))
        for frame in apply_policy(candidates, self._policy_config):
            if self._observer:
                self._observer.on_frame(frame)
            yield frame

    def iter_decoded_frames(
        self,
        fragments: Iterable[Fragment],
        on_coded_frame: CodedFrameCallback = lambda coded_frame: None,
        stage: CodedFrameStage = lambda syntax, coded_frames: coded_frames,
    ) -> Iterator[tuple[FrameInfo, DecodedFrame]]:
        """Yield the frames of the output pass, before denoising and substitution."""
        return sequence_frames(fragments, self._start_loop, on_coded_frame, stage)

    def _iter_candidates(
        self, decoded_frames: Iterable[tuple[FrameInfo, DecodedFrame]]
    ) -> Iterator[Candidate]:
        estimator = ErrorEstimator()

        def start_frames() -> Iterator[tuple[Frame, PendingResult | None, ErrorEstimate]]:
            for info, decoded_frame in decoded_frames:
                estimate = estimator.estimate_error(decoded_frame) if self._policy_config else None
                yield (*self._start_frame(info, decoded_frame, estimate), estimate or ErrorEstimate())

        for frame, get_denoised, estimate in delay_pending_items(
            start_frames(), lambda item: item[1] is not None
        ):
            if get_denoised:
                frame = replace(frame, planes=tuple(get_denoised().planes))
            for plane in frame.planes:
                plane.flags.writeable = False
            yield Candidate(frame, estimate)

    def _start_loop(
        self, syntax: Syntax[Any], frames: Iterable[CodedFrame[Any]], on_missing_blocks: CodedFrameCallback
    ) -> tuple[av.VideoCodecContext, Iterator[DecodedFrame]]:
        declared_blocks = self._declared_blocks
        loop = connect_passes(syntax, plan_passes(syntax, self._concealer, self._lookahead_config))
        decoder_inputs: Iterable[DecoderInput] = (
            DecoderInput(
                coded_frame,
                declared_blocks.match_frame(coded_frame) if declared_blocks else None,
                on_missing_blocks,
            )
            for coded_frame in frames
        )
        decoder_inputs = select_motion_hypotheses(syntax, self._lookahead_config, decoder_inputs)
        if self._observer:
            return loop.context, loop.run(decoder_inputs, self._observer.on_coded_frame)
        return loop.context, loop.run(decoder_inputs)

    def _start_frame(
        self, info: FrameInfo, decoded_frame: DecodedFrame, estimate: ErrorEstimate | None
    ) -> tuple[Frame, PendingResult | None]:
        """Return the frame and, if a worker is denoising it, the result that will replace its planes."""
        planes = tuple(crop_plane(plane, info.geometry) for plane in decoded_frame.buffer.planes)
        if (
            decoded_frame.av_frame
            and not decoded_frame.method
            and not np.may_share_memory(get_plane_views(decoded_frame.av_frame)[0], planes[0])
        ):
            # The decoder applied film grain to a copy of the buffer.
            planes = tuple(plane.copy() for plane in get_plane_views(decoded_frame.av_frame))
        get_denoised = None
        if self._denoiser:
            # Denoising is outside the decoding loop, because the encoder predicted from the noisy pictures.
            job = ConcealmentJob(
                planes,
                np.zeros(planes[0].shape, bool),
                (),
                decoded_frame.bit_depth,
                decoded_frame.header.is_interlaced,
            )
            if not (get_denoised := try_submit_job(self._denoiser, job)):
                planes = tuple(self._denoiser(job).planes)
        info_fields: dict[str, Any] = {
            **vars(info),
            "shape": planes[0].shape,
            "estimated_error": estimate.visible_fraction if estimate else None,
        }
        frame = Frame(
            **info_fields,
            planes=planes,
            format=decoded_frame.buffer.format,
            av_frame=decoded_frame.av_frame,
            header_nal_units=decoded_frame.header_nal_units,
        )
        return frame, get_denoised
