"""Executes the actions of PlayoutScheduler: writes frames and their payload units to the output."""

import math
import time
from dataclasses import replace
from queue import Empty

from streamconceal.decode.frame import Frame
from streamconceal.encode.format_converter import FormatConverter
from streamconceal.runtime.logs import RateLimitedWarning, log_event, log_warning
from streamconceal.runtime.metrics import LivenessMonitor
from streamconceal.sidecar.decoder_supervisor import DecoderSupervisor, QueuedFrame
from streamconceal.sidecar.input_session import InputSession
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions, SidecarPolicy
from streamconceal.sidecar.outputs.base import Output
from streamconceal.sidecar.playout_clock import PlayoutClock
from streamconceal.sidecar.playout_scheduler import (
    FrameTiming,
    PlayoutScheduler,
    PresentFrame,
    RebaseTimeline,
    RepeatFrame,
    SkipFrame,
    WaitUntil,
)
from streamconceal.sidecar.scan_tracker import ScanTracker
from streamconceal.sidecar.side_data import SideData
from streamconceal.sidecar.synthesis_log import SynthesisLog
from streamconceal.transport.model import TICKS_PER_SECOND

# After an input timeout, an unpaced output allows this long for the decoder to flush its last frames.
_FLUSH_SECONDS = 0.5
# The first frame after a stall is decoded within this time.
_STALL_RECOVERY_SECONDS = 1.0


class Playout:
    def __init__(
        self,
        decoder: DecoderSupervisor,
        output: Output,
        playout_clock: PlayoutClock,
        options: SidecarOptions,
        metrics: SidecarMetrics,
        is_live: bool,
    ) -> None:
        self._decoder, self._output, self._metrics, self._policy = decoder, output, metrics, options.policy
        delay_seconds = options.buffer_seconds if output.is_paced else options.input_timeout + _FLUSH_SECONDS
        self._scheduler = PlayoutScheduler(
            playout_clock, delay_seconds * TICKS_PER_SECOND, is_live=is_live, is_paced=output.is_paced
        )
        self._input_session: InputSession | None = None
        self._min_unit_pts = 0.0
        self._last_frame: Frame | None = None
        self._last_side_data = SideData()
        self._scan_tracker = ScanTracker()
        self._format_converter = FormatConverter(self._warn_format_changed)
        self._has_warned_format = False
        self._warn_skipped = RateLimitedWarning("picture_skipped")
        self._liveness_monitor = LivenessMonitor()
        self._synthesis_log = SynthesisLog(merges_repeats=not options.log_frames)
        self.written_frame_count = 0

    @property
    def has_started(self) -> bool:
        return self._input_session is not None

    def check_health(self) -> str | None:
        if not self.has_started:
            return "no picture has been decoded yet"
        if self._scheduler.is_repeating:
            return "the last picture is being repeated"
        return self._liveness_monitor.get_problem()

    def run(self) -> None:
        try:
            self._play_frames()
        finally:
            self._synthesis_log.flush()
        self._write_units(-math.inf, self._scheduler.next_pts + TICKS_PER_SECOND, self._scheduler.pts_offset)
        self._output.finish()

    def _play_frames(self) -> None:
        scheduler = self._scheduler
        while True:
            self._liveness_monitor.record_heartbeat()
            try:
                queued = self._decoder.frame_queue.get(timeout=scheduler.get_poll_timeout(time.monotonic()))
            except Empty:
                if self._output.is_paced or not self._decoder.has_work:
                    for action in scheduler.schedule_repeats(time.monotonic()):
                        self._repeat_frame(action)
                continue
            if queued is None:
                return
            self._handle_frame(queued)

    def _handle_frame(self, queued: QueuedFrame) -> None:
        frame, input_session = queued.frame, queued.input_session
        state = "concealed" if frame.lost_share else "inherited" if frame.inherited else "clean"
        self._metrics.pictures.labels(state).inc()
        if frame.is_damaged and frame.estimated_error is not None:
            self._metrics.estimated_error.observe(frame.estimated_error)
        next_input_pts = self._scheduler.next_pts - self._scheduler.pts_offset
        timing = FrameTiming(
            pts=frame.pts,
            frame_period=float(TICKS_PER_SECOND / frame.properties.frame_rate),
            latest_dts=input_session.latest_dts,
            audio_lag=input_session.audio_lag,
            is_new_session=input_session is not self._input_session,
            is_decoder_start=frame.index == 0,
            is_completely_lost=frame.lost_share >= 1,
            precedes_video_gap=frame.pts < input_session.video_gap_pts,
            follows_stall=time.monotonic() - input_session.last_stall_time < _STALL_RECOVERY_SECONDS,
            unit_end_pts=input_session.find_continuous_end(next_input_pts, frame.pts),
        )
        previous_offset = self._scheduler.pts_offset
        for action in self._scheduler.schedule_frame(timing, time.monotonic()):
            self._liveness_monitor.record_heartbeat()
            match action:
                case PresentFrame():
                    self._present_frame(queued, action)
                case RepeatFrame():
                    self._repeat_frame(action)
                case SkipFrame(reason):
                    if reason == "late":
                        self._retain_frame(queued)
                    self._record_skip(reason)
                case RebaseTimeline(start_pts):
                    if self.has_started:
                        log_event("timeline_joined", new_sender=timing.is_new_session, pts=round(start_pts))
                    if timing.is_new_session:
                        self._write_units(-math.inf, start_pts - 1, previous_offset)
                    self._input_session, self._min_unit_pts = input_session, action.min_unit_pts
                case WaitUntil(deadline):
                    time.sleep(max(deadline - time.monotonic(), 0))

    def _present_frame(self, queued: QueuedFrame, action: PresentFrame) -> None:
        frame, input_session, pts = queued.frame, queued.input_session, action.pts
        self._output.set_programme(input_session.programme, input_session.audio_lag)
        self._write_units(-math.inf, pts, action.pts_offset)
        if self._retain_frame(queued):
            self._write_last_frame(
                pts, "frozen" if frame.is_substituted else "picture", queued.side_data.captions
            )
        elif self._policy == SidecarPolicy.FREEZE and self._last_frame:
            self._write_last_frame(pts, "frozen", queued.side_data.captions)
        else:
            self._metrics.skipped_pictures.labels("policy").inc()
        self._output.advance(pts)
        if (latency := input_session.measure_latency(frame.pts)) is not None:
            self._metrics.latency.observe(latency)
        self._scheduler.record_presentation(pts, time.monotonic())

    def _repeat_frame(self, action: RepeatFrame) -> None:
        assert self._input_session
        expiry_pts = self._scheduler.get_expiry_pts(time.monotonic())
        input_pts = self._input_session.latest_unit_pts + self._input_session.audio_lag
        # While the input is late, expired units remain queued, because a rebase gives them valid timestamps.
        is_input_late = input_pts + action.pts_offset < expiry_pts
        self._write_units(expiry_pts if is_input_late else -math.inf, action.pts, action.pts_offset)
        if self._last_frame:
            self._write_last_frame(action.pts, "repeated")
        self._output.advance(action.pts)

    def _retain_frame(self, queued: QueuedFrame) -> bool:
        """Store `queued` as the frame to write if the policy permits it, and return whether it does."""
        if not self._policy.outputs_repairs and (queued.frame.inherited or queued.frame.lost_share):
            return False
        frame = self._format_converter(queued.frame)
        properties = self._scan_tracker.update(frame.properties)
        if not self._last_frame or properties != self._last_frame.properties:
            field_order = "tff" if properties.top_field_first else "bff"
            log_event(
                "video_format",
                sample_aspect_ratio=properties.sample_aspect_ratio,
                field_order=field_order if properties.interlaced else "prog",
            )
        self._last_frame, self._last_side_data = replace(frame, properties=properties), queued.side_data
        return True

    def _write_last_frame(self, pts: int, metric_label: str, captions: bytes = b"") -> None:
        """Write the retained frame at `pts`, unless it is too late for a paced output."""
        frame = self._last_frame
        assert frame
        if self._output.is_paced and pts < self._scheduler.get_expiry_pts(time.monotonic()):
            self._record_skip("overload")
            return
        self._output.write(replace(frame, pts=pts), self._last_side_data._replace(captions=captions))
        self._metrics.frames.labels(metric_label).inc()
        synthesis = (frame.lost_share, frame.method) if metric_label == "picture" else (1.0, metric_label)
        self._synthesis_log.record_frame(self.written_frame_count, pts, *synthesis)
        self.written_frame_count += 1

    def _write_units(self, min_pts: float, max_pts: float, pts_offset: int) -> None:
        """Write the payload units with an output PTS from `min_pts` to `max_pts`."""
        if self._input_session is None:
            return
        for unit in self._input_session.pop_units(min_pts - pts_offset, max_pts - pts_offset):
            if unit.pts is None or unit.pts + pts_offset >= self._min_unit_pts:
                self._output.write_payload_unit(unit.shift_timestamps(pts_offset))

    def _record_skip(self, reason: str) -> None:
        self._metrics.skipped_pictures.labels(reason).inc()
        self._warn_skipped(reason=reason)

    def _warn_format_changed(self, message: str) -> None:
        if not self._has_warned_format:
            log_warning("format_changed", note=message)
        self._has_warned_format = True
