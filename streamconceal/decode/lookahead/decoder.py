"""Runs a decoding pass ahead of the main pass, up to the next intact key frame.

The pass is idle while the video is intact. After a loss, it starts from a recent key frame and overtakes the
main pass.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from streamconceal.bitstream.model import CodedFrame, ReferenceState
from streamconceal.concealment.temporal.error_backprojection import Anchor, AnchorAnalysis, analyze_anchors
from streamconceal.concealment.temporal.reference_selection import MOTION_HISTORY_FRAMES
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.lookahead.motion_vectors import estimate_anchor_velocities
from streamconceal.decode.lookahead.scene_cuts import reconstruct_scene_cuts
from streamconceal.decode.replay_log import ReplayLog
from streamconceal.decode.static_mask import MotionHypothesis

MAX_LOOKAHEAD_FRAMES = 128
MAX_LOOKAHEAD_BYTES = 300_000_000
_MIN_LOOKAHEAD_ANCHORS = 6
MAX_BACKLOG_FRAMES = 300
_REFERENCE_STATE_CACHE_SIZE = 256


class DecoderInput(NamedTuple):
    coded_frame: CodedFrame[Any]
    declared_mask: np.ndarray | None
    """The blocks that the `--loss-map` file declares lost."""
    on_missing_blocks: Callable[[CodedFrame[Any]], None]
    """The planner's `report_missing_blocks`."""
    motion_hypothesis: MotionHypothesis = MotionHypothesis.PREDICTED

    def report_missing_blocks(self) -> None:
        """Report the blocks found missing so far, if any. Call this before requesting the next input."""
        if self.coded_frame.has_missing_blocks:
            self.on_missing_blocks(self.coded_frame)


DecodePass = Callable[[Iterable[DecoderInput]], Generator[DecodedFrame, None, None]]


def iter_input_copies(decoder_inputs: Iterable[DecoderInput]) -> Iterator[DecoderInput]:
    """Yield copies of `decoder_inputs`, because a pass writes its damage state into the coded frames."""
    first_poc = None

    @lru_cache(maxsize=_REFERENCE_STATE_CACHE_SIZE)
    def copy_reference_state(reference_state: ReferenceState) -> ReferenceState:
        return ReferenceState(reference_state.decode_index, reference_state.extended_poc)

    for decoder_input in decoder_inputs:
        coded_frame = decoder_input.coded_frame
        first_poc = coded_frame.reference_state.extended_poc if first_poc is None else first_poc
        frame_copy = replace(
            coded_frame,
            reference_state=copy_reference_state(coded_frame.reference_state),
            references=[copy_reference_state(reference) for reference in coded_frame.references],
        )
        if coded_frame.reference_state.extended_poc < first_poc:
            frame_copy.is_output, frame_copy.precedes_start = False, True
        yield decoder_input._replace(coded_frame=frame_copy)


class LookaheadDecoder:
    """Starts lookahead passes with `run_pass`. The main pass must read its input from `iter_inputs`."""

    def __init__(
        self,
        source: Iterable[DecoderInput],
        run_pass: DecodePass,
        *,
        use_fine_motion: bool,
        reconstructs_scene_cuts: bool,
    ) -> None:
        self._reconstructs_scene_cuts = reconstructs_scene_cuts
        self._source, self._run_pass, self._use_fine_motion = iter(source), run_pass, use_fine_motion
        self._prefetched_inputs: deque[DecoderInput] = deque()
        """The inputs that the lookahead pass has read and the main pass has not."""
        self._backlog: deque[DecoderInput] = deque()
        """The inputs that the main pass has read and the lookahead pass has not."""
        self._restart_points: deque[CodedFrame[Any]] = deque()
        self._analyses: dict[int, AnchorAnalysis] = {}
        self._restart()

    def _restart(self) -> None:
        self._decoded_frames = self._run_pass(iter_input_copies(self._iter_pass_inputs()))
        self._anchors: list[tuple[int, Anchor]] = []
        self._frames_since_anchor: list[DecodedFrame] = []
        self._replay_logs: dict[int, ReplayLog] = {}
        self._last_analyzed_index = 0

    def close(self) -> None:
        """Close the pass, whose reference cycle would keep its pictures alive until a garbage collection."""
        self._decoded_frames.close()

    def iter_inputs(self) -> Iterator[DecoderInput]:
        while True:
            if self._prefetched_inputs:
                yield self._prefetched_inputs.popleft()
            elif decoder_input := next(self._source, None):
                self._enqueue_backlog(decoder_input)
                yield decoder_input
            else:
                return

    def _enqueue_backlog(self, decoder_input: DecoderInput) -> None:
        coded_frame = decoder_input.coded_frame
        self._backlog.append(decoder_input)
        if coded_frame.header.recovery_frame_count is not None and not coded_frame.pictures[0].is_placeholder:
            self._restart_points.append(coded_frame)
        while self._restart_points:
            restart_point = self._restart_points[0]
            if (
                coded_frame.reference_state.decode_index - restart_point.reference_state.decode_index
                < MOTION_HISTORY_FRAMES + (restart_point.header.recovery_frame_count or 0)
            ):
                break
            self._restart_points.popleft()
            if (
                self._backlog[0].coded_frame.reference_state.decode_index
                <= restart_point.reference_state.decode_index
                and restart_point.reference_state.damage_decode_index is None
            ):
                while self._backlog[0].coded_frame is not restart_point:
                    self._backlog.popleft()
                self.close()
                self._restart()
        while len(self._backlog) > MAX_BACKLOG_FRAMES and self._decode_next_anchor():
            self._discard_anchors_before(coded_frame.reference_state.decode_index)

    def _iter_pass_inputs(self) -> Iterator[DecoderInput]:
        while decoder_input := self._read_input():
            yield decoder_input
            # With an empty backlog, this pass requests the next frame first. The main pass may be paused
            # inside this frame, before its own report.
            if not self._backlog:
                decoder_input.report_missing_blocks()

    def _read_input(self) -> DecoderInput | None:
        if self._backlog:
            return self._backlog.popleft()
        if decoder_input := next(self._source, None):
            self._prefetched_inputs.append(decoder_input)
        return decoder_input

    def _decode_next_anchor(self) -> bool:
        """Decode up to the next anchor. Return False at the end of the stream."""
        for decoded_frame in self._decoded_frames:
            if decoded_frame.is_anchor:
                self._add_anchor(decoded_frame)
                return True
            if self._frames_since_anchor and decoded_frame.av_frame:
                self._frames_since_anchor.append(decoded_frame)
        return False

    def _add_anchor(self, decoded_frame: DecodedFrame) -> None:
        previous_anchor, *intermediate_frames = self._frames_since_anchor or [decoded_frame]
        self._frames_since_anchor = [decoded_frame]
        is_intra = decoded_frame.header.slice_type == "I" and not decoded_frame.is_completely_lost
        anchor = Anchor(
            decoded_frame.buffer.planes,
            decoded_frame.extended_poc,
            decoded_frame.bit_depth,
            decoded_frame.header.is_interlaced,
            is_intra,
            decoded_frame.is_damaged,
            self._use_fine_motion,
            decoded_frame.corrected_planes,
        )
        is_continuous = (
            previous_anchor is not decoded_frame
            and previous_anchor.has_same_format(decoded_frame)
            and previous_anchor.extended_poc < decoded_frame.extended_poc
        )
        if is_continuous:
            anchor.time = (
                self._anchors[-1][1].time
                + (decoded_frame.extended_poc - previous_anchor.extended_poc) / decoded_frame.poc_step
            )
        if decoded_frame.loss_map:
            anchor.lost = decoded_frame.loss_map.to_pixel_mask()
            anchor.is_temporally_concealed = decoded_frame.is_temporally_concealed
            if decoded_frame.replay_log and self._reconstructs_scene_cuts:
                self._replay_logs[decoded_frame.decode_index] = decoded_frame.replay_log
            anchor.is_possible_scene_cut = (
                decoded_frame.resets_decoder or not decoded_frame.is_temporally_concealed
            )
        if decoded_frame.loss_map or (is_intra and previous_anchor.is_damaged):
            dependent_frames = [
                frame
                for frame in intermediate_frames
                if frame.decode_index > decoded_frame.decode_index and not frame.is_completely_lost
            ]
            if dependent_frames and is_continuous:
                anchor.velocity_channels = estimate_anchor_velocities(
                    previous_anchor,
                    min(dependent_frames, key=lambda frame: frame.decode_index),
                    decoded_frame,
                )
        if is_continuous:
            anchor.update_loss_history(self._anchors[-1][1])
        else:
            self._analyze_anchors(len(self._anchors))
            self._anchors = []
        self._anchors.append((decoded_frame.decode_index, anchor))

    def _discard_anchors_before(self, decode_index: int) -> None:
        """Discard the anchors before `decode_index`, except the last two, which motion estimation needs."""
        earlier_count = sum(anchor_index < decode_index for anchor_index, _ in self._anchors)
        del self._anchors[: max(earlier_count - 2, 0)]
        self._replay_logs = {index: log for index, log in self._replay_logs.items() if index >= decode_index}

    def _analyze_anchors(self, anchor_count: int) -> None:
        """Store an AnchorAnalysis for each damaged, unanalyzed anchor among the first `anchor_count`."""
        analyzed_count = sum(decode_index <= self._last_analyzed_index for decode_index, _ in self._anchors)
        reconstruct_scene_cuts(self._anchors, self._replay_logs, range(analyzed_count, anchor_count))
        unanalyzed_anchors = [
            (decode_index, anchor)
            for decode_index, anchor in self._anchors[:anchor_count]
            if decode_index > self._last_analyzed_index
        ]
        if any(anchor.is_damaged for _, anchor in unanalyzed_anchors):
            analyses = analyze_anchors([anchor for _, anchor in self._anchors])
            self._analyses |= {
                decode_index: analyses[anchor]
                for decode_index, anchor in unanalyzed_anchors
                if anchor.is_damaged
            }
        self._last_analyzed_index = max(
            [self._last_analyzed_index, *(decode_index for decode_index, _ in unanalyzed_anchors)]
        )

    def _analyze_through(self, decode_index: int) -> None:
        while self._last_analyzed_index < decode_index:
            self._discard_anchors_before(decode_index)
            upcoming_anchors = [
                anchor for anchor_index, anchor in self._anchors if anchor_index >= decode_index
            ]
            byte_count = sum(
                plane.nbytes
                for anchor in upcoming_anchors
                for plane in (*anchor.planes, *(anchor.corrected_planes or ()))
            )
            # The motion at the intact anchor is estimated from one further anchor.
            if len(upcoming_anchors) >= 2 and not upcoming_anchors[-2].is_damaged:
                self._analyze_anchors(len(self._anchors) - 1)
            elif len(upcoming_anchors) >= _MIN_LOOKAHEAD_ANCHORS and (
                len(self._prefetched_inputs) >= MAX_LOOKAHEAD_FRAMES or byte_count >= MAX_LOOKAHEAD_BYTES
            ):
                # Defer the later half, for which a key frame may still come within the lookahead limit.
                self._analyze_anchors(len(self._anchors) - len(upcoming_anchors) // 2)
            elif not self._decode_next_anchor():
                self._analyze_anchors(len(self._anchors))
                return

    def get_analysis(self, decode_index: int) -> AnchorAnalysis | None:
        """Return the analysis of the damaged anchor at `decode_index`. Calls must be in decoding order."""
        self._analyze_through(decode_index)
        self._analyses = {
            anchor_index: analysis
            for anchor_index, analysis in self._analyses.items()
            if anchor_index >= decode_index
        }
        return self._analyses.get(decode_index)
