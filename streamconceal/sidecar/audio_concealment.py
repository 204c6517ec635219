"""Insert replacement frames into the gaps of a live programme's audio. Intact PES packets are not changed."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from streamconceal.audio.concealment import CONTEXT_TICKS, Replacement, TrackConcealer
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.transport.audio_parser import AudioFrame, AudioParser
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TICKS_PER_SECOND, Fragment
from streamconceal.transport.ts.descriptors import get_audio_codec
from streamconceal.transport.ts.packetizer import build_pes_packet
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType
from streamconceal.transport.ts.psi import Programme
from streamconceal.waveform.budget import InterpolationBudget

_LOOKAHEAD_SECONDS = 0.08
"""The audio after a gap waits this long for its successors. The playout's margin for audio is larger."""
_SUSPICION_TICKS = TICKS_PER_SECOND
"""Audio is decoded only for this long after a loss or an irregular timestamp."""
_LATM_HISTORY_TICKS = 3 * TICKS_PER_SECOND // 2
"""This duration contains a StreamMuxConfig."""
_MAX_HISTORY_UNITS = 256
_IRREGULAR_STEP_RATIO = 1.4
_MAX_ROUNDING_TICKS = 2


class _LiveGap(NamedTuple):
    previous: AudioFrame
    replacement: Replacement
    detection_time: float


class _LiveTrack:
    def __init__(self, codec: str, max_gap_ticks: float, metrics: SidecarMetrics) -> None:
        self.codec, self._max_gap_ticks, self._metrics = codec, max_gap_ticks, metrics
        self._history: deque[PayloadUnit] = deque(maxlen=_MAX_HISTORY_UNITS)
        self._parser: AudioParser | None = None
        self._concealer = TrackConcealer(_LOOKAHEAD_SECONDS * TICKS_PER_SECOND)
        self._previous: AudioFrame | None = None
        self._unit_index = 0
        self._gap: _LiveGap | None = None
        self._delayed_units: list[PayloadUnit] = []
        self._last_pts = self._pts_step = math.nan
        self._loss_pts = self._irregular_pts = -math.inf
        self._budget = InterpolationBudget()

    def record_loss(self) -> None:
        self._loss_pts = self._last_pts

    def _is_recent(self, pts: float) -> bool:
        return abs(self._last_pts - pts) <= _SUSPICION_TICKS

    def _parse_unit(self, unit: PayloadUnit) -> list[AudioFrame]:
        assert self._parser
        self._unit_index += 1
        fragment = Fragment(
            unit.pid, self.codec, unit.payload, self._unit_index, unit.pts, payload_unit_start=True
        )
        return list(self._parser.feed(fragment))

    def _add_frames(self, frames: list[AudioFrame]) -> None:
        for frame in frames:
            self._concealer.add_frame(frame)
            self._previous = frame

    def _start_parser(self) -> None:
        self._parser, self._previous = AudioParser(self.codec), None
        self._concealer.reset()
        min_pts = self._last_pts - (_LATM_HISTORY_TICKS if self.codec == "aac_latm" else 2 * CONTEXT_TICKS)
        first_index = max(
            (index for index, unit in enumerate(self._history) if (unit.pts or math.inf) <= min_pts),
            default=0,
        )
        for unit in list(self._history)[first_index:]:
            self._add_frames(self._parse_unit(unit))

    def _count_lost_frames(self, previous: AudioFrame, pts: int) -> int:
        missing_ticks = pts - previous.pts - previous.duration
        count = round(missing_ticks / previous.duration)
        # Without evidence of a loss, only an exact number of frames differs from timestamp jitter.
        is_loss = (
            self._is_recent(self._loss_pts)
            or abs(missing_ticks - count * previous.duration) <= _MAX_ROUNDING_TICKS
        )
        return count if is_loss and 0 < missing_ticks <= self._max_gap_ticks else 0

    def _open_gap(self, previous: AudioFrame, frame_count: int, now: float) -> None:
        has_credit = self._budget.try_acquire(previous.decoded[0].layout.nb_channels)
        self._gap = _LiveGap(
            previous, self._concealer.add_gap(previous, frame_count, interpolate=has_credit), now
        )

    def _check_unit(self, unit: PayloadUnit, now: float) -> Iterator[PayloadUnit]:
        """Decode `unit`, and open a gap if time is missing before it."""
        if self._parser is None:
            self._start_parser()
        frames = self._parse_unit(unit)
        # The parser confirms the last frame of a unit by the first header of the next one.
        earlier_count = sum(frame.start.pes_offset < self._unit_index for frame in frames)
        self._add_frames(frames[:earlier_count])
        previous = self._previous
        if previous and unit.pts is not None and (count := self._count_lost_frames(previous, unit.pts)):
            yield from self.flush()
            self._open_gap(previous, count, now)
            self._previous = None
        self._add_frames(frames[earlier_count:])

    def add_unit(self, unit: PayloadUnit, now: float) -> Iterator[PayloadUnit]:
        step = math.nan if unit.pts is None else unit.pts - self._last_pts
        if step > _IRREGULAR_STEP_RATIO * self._pts_step:
            self._irregular_pts = self._last_pts
        if step > 0:
            self._pts_step = step
            self._budget.add_time(step / TICKS_PER_SECOND)
        if self._gap or self._is_recent(self._loss_pts) or self._is_recent(self._irregular_pts):
            yield from self._check_unit(unit, now)
        else:
            self._parser = None
        self._last_pts = self._last_pts if unit.pts is None else unit.pts
        self._history.append(unit)
        self._delayed_units.append(unit)
        if not self._concealer.has_pending_gap:
            yield from self.flush()

    def has_expired(self, now: float) -> bool:
        return self._gap is not None and abs(now - self._gap.detection_time) > _LOOKAHEAD_SECONDS

    def flush(self) -> Iterator[PayloadUnit]:
        """Yield the replacement frames of the open gap, and the units after it."""
        gap, self._gap, units, self._delayed_units = self._gap, None, self._delayed_units, []
        self._concealer.flush()
        if gap and (method := gap.replacement.method):
            frames, duration, unit = gap.replacement.frames, gap.previous.duration, units[0]
            self._metrics.concealed_audio.labels(method).inc(len(frames) * duration / TICKS_PER_SECOND)
            for index, data in enumerate(frames, 1):
                pts = round(gap.previous.pts + index * duration)
                pes = build_pes_packet(unit.data[3], data, pts)
                yield PayloadUnit(unit.pid, PayloadUnitType.AUDIO, pes, pts, is_replacement=True)
        yield from units


class LiveAudioConcealer:
    """Filters the payload units of one input session. `now` is a time in seconds, on any one clock."""

    def __init__(self, max_gap_seconds: float, metrics: SidecarMetrics) -> None:
        self._max_gap_ticks = min(max_gap_seconds, MAX_OUTAGE_SECONDS) * TICKS_PER_SECOND
        self._metrics = metrics
        self._tracks: dict[int, _LiveTrack] = {}

    def record_loss(self) -> None:
        """Record a loss on any PID. A burst can remove exactly 16 audio packets, which leaves no trace."""
        for track in self._tracks.values():
            track.record_loss()

    def add_unit(self, unit: PayloadUnit, programme: Programme, now: float) -> Iterator[PayloadUnit]:
        is_audio = unit.unit_type == PayloadUnitType.AUDIO and unit.pid in programme.stream_types
        if not (is_audio and (codec := get_audio_codec(programme, unit.pid))):
            yield unit
            return
        track = self._tracks.get(unit.pid)
        if track is None or track.codec != codec:
            yield from track.flush() if track else ()
            track = self._tracks[unit.pid] = _LiveTrack(codec, self._max_gap_ticks, self._metrics)
        yield from track.add_unit(unit, now)

    def expire(self, now: float) -> list[PayloadUnit]:
        """Return the units that cannot wait any longer for the audio after them."""
        return [unit for track in self._tracks.values() if track.has_expired(now) for unit in track.flush()]

    def finish(self) -> list[PayloadUnit]:
        tracks, self._tracks = self._tracks, {}
        return [unit for track in tracks.values() for unit in track.flush()]
