"""Marks the frames in which a gap is likely, although the video's own packets show none."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from streamconceal.bitstream.frame_loss.step_estimator import StepEstimator
from streamconceal.bitstream.model import CodedFrame

# Evidence that covers more frames is too imprecise to justify the trial decodes.
_MAX_SUSPECT_FRAMES = 16
_GAP_PERIODS = 1.6


def _mark_frames_after(gap_offset: int, recent_frames: deque[CodedFrame[Any]]) -> None:
    """Mark the frames with data after `gap_offset`, unless a located gap among them explains the evidence."""
    *earlier_frames, last_frame = recent_frames
    suspects = []
    for frame in reversed(earlier_frames):
        suspects.append(frame)
        if frame.pictures[0].offset <= gap_offset:
            break
    else:
        if len(earlier_frames) == _MAX_SUSPECT_FRAMES:
            return
    pictures = [picture for frame in (*suspects, last_frame) for picture in frame.pictures]
    if not any(picture.has_gap or picture.follows_gap for picture in pictures):
        for frame in suspects:
            frame.has_suspected_gap = True


def mark_suspected_gaps(frames: Iterable[CodedFrame[Any]]) -> Iterator[CodedFrame[Any]]:
    """Yield `frames`, with `has_suspected_gap` set from the transport's evidence and from DTS gaps."""
    recent_frames: deque[CodedFrame[Any]] = deque()
    dts_steps = StepEstimator()
    for frame in frames:
        recent_frames.append(frame)
        for picture in frame.pictures:
            if picture.suspected_gap_offset is not None:
                _mark_frames_after(picture.suspected_gap_offset, recent_frames)
        timestamps, next_dts = frame.pictures[0].timestamps, frame.pictures[-1].next_dts
        if timestamps and next_dts is not None:
            step = next_dts - timestamps[1]
            if not dts_steps.is_single_step(step) and (frame_period := dts_steps.steady_step):
                frame.has_suspected_gap = step > _GAP_PERIODS * frame_period
            dts_steps.add_step(step)
        if len(recent_frames) > _MAX_SUSPECT_FRAMES:
            yield recent_frames.popleft()
    yield from recent_frames
