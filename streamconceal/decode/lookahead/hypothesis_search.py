"""Selects the motion of HEVC replacement slices by trial decoding of the pictures after the loss.

Temporal MVP passes an error in these vectors on to every later picture, so the displacement grows until the
next key frame. With accurate vectors, the later pictures remain close to a warp of the picture before the
loss. With inaccurate vectors, residuals are added at wrong positions, which no warp reproduces.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, dropwhile

import numpy as np

from streamconceal.bitstream.peekable import PeekableIterator
from streamconceal.concealment.temporal import motion
from streamconceal.concealment.temporal.reference_selection import MOTION_HISTORY_FRAMES
from streamconceal.concealment.temporal.scale import WorkingScale
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.lookahead.decoder import (
    MAX_BACKLOG_FRAMES,
    DecodePass,
    DecoderInput,
    iter_input_copies,
)
from streamconceal.decode.static_mask import MotionHypothesis

_TRIAL_FRAMES = 12
_SCORE_INTERVAL_FRAMES = 4
_MAX_DAMAGED_FRAMES = 8
"""Each trial repairs all damaged frames since the key frame, so this limit keeps the total time linear."""
_MIN_SCORE_GAIN = 0.01
_FILTER_SIZE = 5


def _has_replacement_motion(decoder_input: DecoderInput) -> bool:
    picture = decoder_input.coded_frame.pictures[0]
    return (
        picture.header.is_reference
        and picture.header.uses_temporal_mvp
        and (picture.is_placeholder or picture.has_gap)
    )


def _is_intact_key_frame(decoder_input: DecoderInput) -> bool:
    picture = decoder_input.coded_frame.pictures[0]
    return picture.header.recovery_frame_count == 0 and not (picture.is_placeholder or picture.has_gap)


def _measure_warp_error(first_luma: np.ndarray, second_luma: np.ndarray) -> float:
    """Return the mean log error of warping each picture onto the other, in which occlusions weigh little."""
    errors = [
        motion.compute_local_mad(
            target, motion.warp(source, motion.estimate_flow(target, source)), _FILTER_SIZE
        )
        for target, source in ((first_luma, second_luma), (second_luma, first_luma))
    ]
    return float(np.log1p(errors).mean())


def _score_frames(decoded_frames: Iterable[DecodedFrame], loss_index: int) -> float | None:
    """Return the warp error of the frames damaged by decode index `loss_index`, or None if they are few."""
    reference, damaged_count, errors = None, 0, []
    for frame in decoded_frames:
        if frame.is_completely_lost:
            continue
        if frame.decode_index < loss_index:
            reference = frame
        elif reference and frame.inherited and frame.has_same_format(reference):
            damaged_count += 1
            if damaged_count % _SCORE_INTERVAL_FRAMES == 0:
                scale = WorkingScale.from_shape(frame.buffer.planes[0].shape, frame.bit_depth)
                errors.append(
                    _measure_warp_error(
                        scale.downscale_luma(reference.buffer.planes[0]),
                        scale.downscale_luma(frame.buffer.planes[0]),
                    )
                )
    return float(np.mean(errors)) if errors else None


class HypothesisSearch:
    """Sets `motion_hypothesis` on the inputs from `source`. `run_pass` decodes each trial."""

    def __init__(
        self, source: Iterable[DecoderInput], run_pass: DecodePass, has_time_budget: Callable[[], bool]
    ) -> None:
        self._source, self._run_pass = PeekableIterator(source), run_pass
        self._has_time_budget = has_time_budget
        self._history: deque[DecoderInput] = deque(maxlen=MAX_BACKLOG_FRAMES)
        """The inputs since a key frame. A decoder's vectors cannot be copied, so each trial decodes them."""

    def iter_inputs(self) -> Iterator[DecoderInput]:
        """Yield the inputs. Consecutive damaged frames share one hypothesis."""
        hypothesis = None
        for decoder_input in self._source:
            if not _has_replacement_motion(decoder_input):
                hypothesis = None
            elif hypothesis is None:
                hypothesis = self._select_hypothesis(decoder_input)
            self._append_history(
                decoder_input._replace(motion_hypothesis=hypothesis or MotionHypothesis.PREDICTED)
            )
            yield self._history[-1]

    def _append_history(self, decoder_input: DecoderInput) -> None:
        history = self._history
        history.append(decoder_input)
        if len(history) > MOTION_HISTORY_FRAMES and _is_intact_key_frame(history[-MOTION_HISTORY_FRAMES]):
            while len(history) > MOTION_HISTORY_FRAMES:
                history.popleft()

    def _select_hypothesis(self, damaged_input: DecoderInput) -> MotionHypothesis:
        history = list(dropwhile(lambda item: not _is_intact_key_frame(item), self._history))
        if not history or sum(map(_has_replacement_motion, history)) >= _MAX_DAMAGED_FRAMES:
            return MotionHypothesis.PREDICTED
        scores: dict[MotionHypothesis, float] = {}
        for hypothesis in MotionHypothesis:
            if not self._has_time_budget():
                break
            trial_inputs = chain(history, self._iter_trial_inputs(damaged_input, hypothesis))
            with closing(self._run_pass(iter_input_copies(trial_inputs))) as decoded_frames:
                score = _score_frames(decoded_frames, damaged_input.coded_frame.reference_state.decode_index)
            if score is None:
                break
            scores[hypothesis] = score - _MIN_SCORE_GAIN * (hypothesis is MotionHypothesis.PREDICTED)
        return min(scores, key=scores.__getitem__, default=MotionHypothesis.PREDICTED)

    def _iter_trial_inputs(
        self, damaged_input: DecoderInput, hypothesis: MotionHypothesis
    ) -> Iterator[DecoderInput]:
        """Yield the consecutive damaged inputs with `hypothesis`, and up to `_TRIAL_FRAMES` later inputs.

        An input is read only after the trial has decoded the previous one and reported its missing blocks.
        """
        trial_count = 0
        for decoder_input in chain(
            [damaged_input], self._source.peek_many(_MAX_DAMAGED_FRAMES + _TRIAL_FRAMES)
        ):
            if trial_count == 0 and _has_replacement_motion(decoder_input):
                yield decoder_input._replace(motion_hypothesis=hypothesis)
                continue
            yield decoder_input
            trial_count += 1
            if trial_count == _TRIAL_FRAMES:
                return
