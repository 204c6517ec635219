"""Connect a DelayLine to the repair pool, the metrics and the log."""

import logging
import math
import time
from concurrent.futures import Future, wait
from dataclasses import replace

from streamconceal.errors import InputError
from streamconceal.files.window.messages import RepairWindowTask, TimedPackets, WindowResult
from streamconceal.options import Policy
from streamconceal.runtime.logs import RateLimitedWarning, log_event, log_warning
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.pass_through.delay_line import DelayLine, RepairOutcome, RepairRequest
from streamconceal.sidecar.pass_through.key_frames import MAX_GOP_SECONDS
from streamconceal.sidecar.pass_through.metrics import PassThroughMetrics
from streamconceal.sidecar.pass_through.packet_input import REENCODING_REMEDY, InputBatch
from streamconceal.sidecar.pass_through.repair_pool import RepairPool

_DEGRADED_SECONDS = 60
_PROBE_SECONDS = 3.0
# A window ends this long after its closing key frame, and the fastest repair takes the remainder.
_MIN_DELAY_MARGIN_SECONDS = 1.5
_SKIP_CAUSES = {
    RepairOutcome.LATE: "a repair missed its deadline; increase --delay or add CPU cores",
    RepairOutcome.FAILED: "a repair failed",
    RepairOutcome.NO_SPLICE_POINT: "a loss had no splice point within the delay;"
    f" increase --delay, or {REENCODING_REMEDY}",
}


class RepairDriver:
    def __init__(
        self,
        options: SidecarOptions,
        pool: RepairPool,
        metrics: PassThroughMetrics,
        output_lead: float | None,
    ) -> None:
        """`output_lead` is the time by which packets are final before their output. With None, the clock
        is the stream's, so `advance` waits for each repair.
        """
        self._settings = replace(options.settings, policy=Policy(options.policy))
        self._pool, self._metrics, self._output_lead = pool, metrics, output_lead
        self.delay_line = DelayLine(options.delay, options.settings.programme)
        self._future: Future[WindowResult] | None = None
        self._submit_time, self._start_time = 0.0, math.inf
        self._cost_factor = 1.0
        self._is_delay_logged = self._has_received_video = False
        self._stream_problem: str | None = None
        self._recent_problem, self._recent_problem_time = "", -math.inf
        self._warn_loss = RateLimitedWarning("loss", 0.1)

    def check_degradation(self) -> str | None:
        is_recent = time.monotonic() - self._recent_problem_time < _DEGRADED_SECONDS
        return self._stream_problem or (self._recent_problem if is_recent else None)

    def advance(self, batch: InputBatch, now: float) -> TimedPackets:
        """Add `batch`, start and complete repairs, and return the packets that are next to be output."""
        line = self.delay_line
        self._start_time = min([self._start_time, *batch.content.times[:1]])
        for timed_loss in batch.losses:
            line.report_loss(timed_loss)
        for *_, loss in (*batch.losses, *line.push(batch.content)):
            if loss:
                cause = loss.cause.name.lower()
                self._metrics.losses.labels(cause).inc()
                self._metrics.lost_packets.labels(cause).inc(loss.packets or 0)
                self._warn_loss(cause=cause, pid=loss.pid, packets=loss.packets)
        for source in batch.recoveries:
            self._metrics.recovered_packets.labels(source).inc()
        self._run_repairs(now)
        output = line.pop_output(now + (self._output_lead or 0))
        if self._future and not line.request:
            self.cancel_repair()
        for outcome in line.pop_outcomes():
            self._record_outcome(outcome)
        if len(batch.content.times) and now - self._start_time > _PROBE_SECONDS:
            self._check_stream()
        if len(output.times) and not self._is_delay_logged:
            self._log_delay()
        return output

    def cancel_repair(self) -> None:
        if self._future:
            self._future.cancel()
        self._future = None

    def _run_repairs(self, now: float) -> None:
        while True:
            if not self._future and (request := self.delay_line.pop_request(now)):
                self._submit_request(request, now)
            if self._future and self._output_lead is None:
                wait([self._future])
            if not (self._future and self._future.done()):
                return
            future, self._future = self._future, None
            self._finish_request(future, now)

    def _submit_request(self, request: RepairRequest, now: float) -> None:
        deadline_offset, self._submit_time = math.inf, time.monotonic()
        if self._output_lead is not None:
            deadline_offset = time.time() - now + self.delay_line.current_delay - self._output_lead
        task = RepairWindowTask(
            request.window, self._settings, deadline_offset, self._cost_factor, thread_count=1
        )
        self._future = self._pool.submit(task, time.time() + request.deadline - now)

    def _finish_request(self, future: Future[WindowResult], now: float) -> None:
        if error := future.exception():
            log_warning("repair_failed", cause=error)
        result, seconds = None if error else future.result(), time.monotonic() - self._submit_time
        self._metrics.repair_seconds.observe(seconds)
        self._cost_factor = (result and result.cost_factor) or self._cost_factor
        if not self.delay_line.finish_request(result, now) or not result:
            return
        for method, audio_seconds in result.concealed_audio:
            self._metrics.concealed_audio.labels(method).inc(audio_seconds)
        self._metrics.reduced_spans.inc(result.reduced_span_count)
        remote_count, fallback_count = result.remote_counts
        self._metrics.remote_jobs.inc(remote_count)
        self._metrics.deadline_misses.inc(fallback_count)
        if fallback_count and not remote_count:
            self._record_problem("no worker of the broker responded in time")
        if result.patch:
            margin = min(result.patch.content.times[:1], default=now) + self.delay_line.current_delay - now
            log_event(
                "repair_applied",
                seconds=round(seconds, 3),
                margin_seconds=round(float(margin), 3),
                reduced_spans=result.reduced_span_count,
            )

    def _record_problem(self, problem: str) -> None:
        self._recent_problem, self._recent_problem_time = problem, time.monotonic()

    def _record_outcome(self, outcome: RepairOutcome) -> None:
        self._metrics.repairs.labels(outcome).inc()
        if cause := _SKIP_CAUSES.get(outcome):
            self._record_problem(cause)
            log_warning("repair_skipped", result=outcome, cause=cause)

    def _log_delay(self) -> None:
        delay, gop_seconds = self.delay_line.current_delay, round(self.delay_line.gop_seconds, 3)
        self._is_delay_logged = True
        self._metrics.delay.set(delay)
        log_event("output_started", delay_seconds=round(delay, 3), gop_seconds=gop_seconds)

    def _check_stream(self) -> None:
        """Log a property of the stream that prevents repairs, when it first appears."""
        line, number = self.delay_line, self._settings.programme
        videos, numbers = line.tracker.videos, line.tracker.programme_numbers
        self._has_received_video |= bool(videos)
        if number is not None and numbers and number not in numbers and not self._has_received_video:
            raise InputError(
                f"there is no programme {number}; the stream has: {', '.join(map(str, numbers))}"
            )
        event, problem = "", None
        if not videos:
            event, problem = "no_video", "the input has no unscrambled H.264, HEVC or MPEG-2 video to repair"
        elif pids := [str(pid) for pid, video in videos.items() if video.has_no_splice_point]:
            event = "no_splice_point"
            problem = (
                f"the video on PID {', '.join(pids)} uses intra refresh or has no key frame in"
                f" {MAX_GOP_SECONDS:g} s, so its losses pass through; {REENCODING_REMEDY}"
            )
        elif line.current_delay < line.gop_seconds + _MIN_DELAY_MARGIN_SECONDS:
            event, problem = (
                "delay_too_short",
                "the delay is too short for the GOP duration; increase --delay",
            )
        if problem and problem != self._stream_problem:
            log_event(event, logging.WARNING, cause=problem, gop_seconds=round(line.gop_seconds, 3))
        self._stream_problem = problem
