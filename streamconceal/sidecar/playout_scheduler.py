"""Maps input frames to a continuous, monotonic output timeline. It performs no I/O and reads no clock.

Timestamps and delays are in 90 kHz ticks. `now` is monotonic time in seconds.
"""

import math
from dataclasses import dataclass
from typing import Literal

from streamconceal.sidecar.delay_recovery import DelayRecovery
from streamconceal.sidecar.playout_clock import PlayoutClock
from streamconceal.transport.model import TICKS_PER_SECOND

# The first PCR precedes the first PTS, and must not be negative.
_MIN_START_PTS = 3 * TICKS_PER_SECOND
_MAX_LATE_TICKS = 0.15 * TICKS_PER_SECOND
_MAX_EARLY_TICKS = 1.5 * TICKS_PER_SECOND
_AUDIO_MARGIN_TICKS = 0.1 * TICKS_PER_SECOND
_AUDIO_PREROLL_TICKS = 0.3 * TICKS_PER_SECOND
# After a stall, a pipe is read this much further ahead, to find out whether it has a backlog.
_PREFETCH_TICKS = 0.3 * TICKS_PER_SECOND
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.5


@dataclass(frozen=True)
class FrameTiming:
    """The properties of a decoded frame and of its input session that determine its schedule."""

    pts: int
    frame_period: float
    latest_dts: int | None
    """The DTS of the most recently received picture of the input session."""
    audio_lag: int = 0
    is_new_session: bool = False
    is_decoder_start: bool = False
    """The frame is the first from a new pipeline, so a gap may precede it."""
    is_completely_lost: bool = False
    precedes_video_gap: bool = False
    """The video stopped after this frame, which may have delayed it although the input is on time."""
    follows_stall: bool = False
    """The source has just been waiting for overdue data."""
    unit_end_pts: float = -math.inf
    """The input PTS up to which audio or data continues without interruption after the previous frame."""


@dataclass(frozen=True)
class RebaseTimeline:
    """Switch to the frame's input session, with the frame at the output timestamp `start_pts`."""

    start_pts: float

    @property
    def min_unit_pts(self) -> float:
        """Payload units with an earlier output PTS are discarded."""
        return self.start_pts - _AUDIO_PREROLL_TICKS


@dataclass(frozen=True)
class PresentFrame:
    """Output the frame at `pts`. `pts_offset` converts input timestamps to output timestamps."""

    pts: int
    pts_offset: int


@dataclass(frozen=True)
class RepeatFrame:
    """Output the last frame again at `pts`. `pts_offset` applies to the payload units that accompany it."""

    pts: int
    pts_offset: int


@dataclass(frozen=True)
class SkipFrame:
    """Do not output the frame. A late frame still replaces the frame that is being repeated."""

    reason: Literal["late", "early"]


@dataclass(frozen=True)
class WaitUntil:
    """Sleep until the monotonic time `deadline`."""

    deadline: float


PlayoutAction = RebaseTimeline | PresentFrame | RepeatFrame | SkipFrame | WaitUntil


class PlayoutScheduler:
    """Decides when to present, repeat and skip frames. The caller executes the returned actions in order.

    `is_live` means that the input cannot be blocked, and `is_paced` that the output runs in real time.
    `min_delay` is the minimum interval between the arrival of a frame and its deadline.
    """

    def __init__(self, clock: PlayoutClock, min_delay: float, *, is_live: bool, is_paced: bool) -> None:
        self._clock, self._is_live, self._is_paced = clock, is_live, is_paced
        self._min_delay = self._target_delay = min_delay
        self._frame_period = TICKS_PER_SECOND / 25
        self._delay_recovery = DelayRecovery(min_delay if is_live else _PREFETCH_TICKS / 2)
        self._has_started = False
        self.is_repeating = False
        self.next_pts = 0.0
        self.pts_offset = 0

    def get_poll_timeout(self, now: float) -> float:
        """Return the number of seconds to wait for a frame before calling `schedule_repeats`."""
        if not self._has_started:
            return _MAX_POLL_SECONDS
        remaining_seconds = (self.next_pts - self._clock.get_position(now)) / TICKS_PER_SECOND
        return min(max(remaining_seconds, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    def schedule_repeats(self, now: float) -> list[RepeatFrame]:
        """Return a repeat for each output timestamp whose deadline has passed."""
        if not self._has_started:
            return []
        return self._repeat_until(self._clock.get_position(now) + self._frame_period / 2)

    def schedule_frame(self, frame: FrameTiming, now: float) -> list[PlayoutAction]:
        actions: list[PlayoutAction] = []
        position = self._clock.get_position(now)
        if frame.is_new_session or self._has_discontinuity(frame, position):
            actions += self._rebase_timeline(frame, now)
            position = self._clock.get_position(now)
        pts = frame.pts + self.pts_offset
        if self._is_superseded(pts):
            return [*actions, SkipFrame("late"), *self.schedule_repeats(now)]
        if self._is_paced:
            self._clock.adjust_rate(self._get_input_lead(frame, position) - self._target_delay, now)
            early_ticks = pts - position - self._target_delay
            # A live sender cannot be blocked, so one frame period is removed instead.
            if not self.is_repeating and (
                self._delay_recovery.should_skip(early_ticks, self._frame_period, now)
                or (self._is_live and early_ticks > _MAX_EARLY_TICKS)
            ):
                self.pts_offset -= round(self._frame_period)
                return [*actions, SkipFrame("early")]
        # Repeats accompany the audio of a long gap in the video.
        has_long_gap = pts - self.next_pts > _MAX_EARLY_TICKS
        repeats = (
            self._repeat_until(pts) if self.is_repeating or frame.is_decoder_start or has_long_gap else []
        )
        self._frame_period, self.is_repeating = frame.frame_period, False
        self.next_pts = pts + self._frame_period
        outputs: list[RepeatFrame | PresentFrame] = [*repeats, PresentFrame(pts, self.pts_offset)]
        max_lead = self._target_delay + (_PREFETCH_TICKS if self._delay_recovery.has_added_delay else 0)
        for output in outputs:
            # An early pipe is blocked.
            early_ticks = output.pts - position - max_lead
            if self._is_paced and not self._is_live and early_ticks > 0:
                actions.append(WaitUntil(now + early_ticks / TICKS_PER_SECOND))
            actions.append(output)
        return actions

    def record_presentation(self, pts: int, now: float) -> None:
        """Record that a `PresentFrame` action completed. An unpaced output measures its timeout from then."""
        if not self._is_paced:
            self._clock.set_position(pts - self._target_delay, now)

    def get_expiry_pts(self, now: float) -> float:
        """Return the output PTS below which data is too late for real-time output.

        Encoding takes time, so the caller evaluates this when it executes an action.
        """
        return self._clock.get_position(now) - _MAX_LATE_TICKS

    def _get_input_lead(self, frame: FrameTiming, position: float) -> float:
        """Return the interval by which the most recently received picture precedes its deadline."""
        return math.inf if frame.latest_dts is None else frame.latest_dts + self.pts_offset - position

    def _is_superseded(self, pts: int) -> bool:
        """Return whether a repeat has already been output for `pts`."""
        return self.is_repeating and pts < self.next_pts - self._frame_period / 2

    def _has_discontinuity(self, frame: FrameTiming, position: float) -> bool:
        """Return whether the timestamps diverge from the clock, as after a sender pause or restart."""
        pts = frame.pts + self.pts_offset
        expected_pts = max(self.next_pts, position + self._target_delay, frame.unit_end_pts + self.pts_offset)
        if pts - expected_pts > _MAX_EARLY_TICKS:
            return True
        # A rebase for a frame that waited for its successors would interrupt and delay the audio.
        if frame.precedes_video_gap and (self.is_repeating or pts > self.next_pts - self._frame_period):
            return False
        is_input_late = self._get_input_lead(frame, position) < self._target_delay / 2
        if not self.is_repeating:
            return pts <= self.next_pts - self._frame_period - 1 or (is_input_late and self._is_paced)
        # With a live input that is on time, the decoder catches up. Frames from a pipe are never discarded.
        return is_input_late or (
            self._is_superseded(pts) and not self._is_live and not frame.is_completely_lost
        )

    def _rebase_timeline(self, frame: FrameTiming, now: float) -> list[PlayoutAction]:
        """Map `frame` to the next output timestamp, after the repeats that restore the target delay."""
        self._target_delay = max(self._min_delay, frame.audio_lag + _AUDIO_MARGIN_TICKS)
        queued_ticks = max((frame.latest_dts or frame.pts) - frame.pts, 0) if self._is_live else 0
        delay = max(self._target_delay - queued_ticks, self._target_delay / 2)
        repeats = []
        if not self._has_started:
            self._has_started, self.next_pts = True, max(frame.pts, _MIN_START_PTS)
            self._clock.set_position(self.next_pts - delay, now)
        elif self._is_live or self.is_repeating or self._is_paced:
            repeats = self._repeat_until(self._clock.get_position(now) + delay)
        previous_offset, self.pts_offset = self.pts_offset, round(self.next_pts) - frame.pts
        if frame.is_new_session:
            self._delay_recovery.reset()
        elif frame.follows_stall:
            self._delay_recovery.record_stall(max(self.pts_offset - previous_offset, 0), now)
        return [*repeats, RebaseTimeline(self.next_pts)]

    def _repeat_until(self, end_pts: float) -> list[RepeatFrame]:
        repeats = []
        while self.next_pts + self._frame_period / 2 <= end_pts:
            repeats.append(RepeatFrame(round(self.next_pts), self.pts_offset))
            self.is_repeating = True
            self.next_pts += self._frame_period
        return repeats
