"""Find the missing time between the intact frames of an audio track."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from streamconceal.audio.concealment import Replacement, TrackConcealer
from streamconceal.transport.audio_parser import AudioFrame
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TICKS_PER_SECOND

LocationT = TypeVar("LocationT")

_MAX_OUTAGE_TICKS = MAX_OUTAGE_SECONDS * TICKS_PER_SECOND
_MAX_ROUNDING_TICKS = 2 * TICKS_PER_SECOND // 1000
"""Timestamps that were rounded to milliseconds deviate by up to this much."""
_CORRECTION_TICKS = TICKS_PER_SECOND
"""A timestamp step that is reversed within this time is a timestamp error, and not a loss."""
_MAX_IRREGULAR_FRACTION = 0.002
_LAYOUT_CHECK_INTERVAL = 16
_MAX_CORRUPT_FRAMES_PER_INTACT_FRAME = 3
_CODECS_WITH_CRC = ("ac3", "eac3")


@dataclass(slots=True)
class AudioGap(Generic[LocationT]):
    """Consecutive lost or corrupt frames. Times are in 90 kHz ticks.

    If `frame_count` is 0, the location only has unusable data, such as a recording's partial first frame.
    """

    location: LocationT
    pts: float
    frame_count: int
    frame_duration: float
    replacement: Replacement
    timestamp_error: float | None
    """If only the timestamps show the gap, its difference from a whole number of frames."""

    @property
    def replacement_frames(self) -> list[bytes]:
        """Empty if the gap is too long to fill, or its format has no encoder."""
        return self.replacement.frames

    @property
    def duration(self) -> float:
        return self.frame_count * self.frame_duration


@dataclass
class AudioScan(Generic[LocationT]):
    """The damage of one track."""

    pid: int
    """The PID, or the stream index in a container."""
    language: str
    gaps: list[AudioGap[LocationT]] = field(default_factory=list)
    codecs: list[str] = field(default_factory=list)
    """The codecs of the intact frames, in order of appearance. Empty if the track could not be checked."""
    max_channel_count: int = 0
    programme: int | None = None
    first_pts: int | None = None
    """The first PTS of a transport stream's PID."""

    @property
    def is_damaged(self) -> bool:
        return any(gap.frame_count for gap in self.gaps)


def count_missing_frames(previous: AudioFrame, next_frame: AudioFrame) -> int:
    """Return the number of frames that fit between two frames; it is negative if they overlap."""
    return round((next_frame.pts - previous.pts) / previous.duration) - 1


class GapDetector(Generic[LocationT]):
    """Collects the gaps of one track, and builds their replacement frames if `conceal` is true."""

    def __init__(self, *, conceal: bool) -> None:
        self._concealer, self._conceals = TrackConcealer(), conceal
        self.previous: AudioFrame | None = None
        self._frame_count = self._max_channel_count = 0
        self._codecs: list[str] = []
        self._gaps: list[AudioGap[LocationT]] = []
        self._irregular_step_count, self._max_rounding_error = 0, 0.0
        self._overlap_count, self._overlap_pts = 0, 0.0

    def restart(self) -> None:
        """Continue at another position of the track."""
        self._concealer.reset()
        self.previous = None

    def add_frame(self, frame: AudioFrame) -> None:
        self._concealer.add_frame(frame)
        previous, self.previous, self._frame_count = self.previous, frame, self._frame_count + 1
        if (
            previous is None
            or previous.codec != frame.codec
            or not self._frame_count % _LAYOUT_CHECK_INTERVAL
        ):
            self._max_channel_count = max(self._max_channel_count, frame.decoded[0].layout.nb_channels)
            self._codecs += [] if frame.codec in self._codecs else [frame.codec]

    def add_gap(
        self,
        location: LocationT,
        next_frame: AudioFrame | None,
        frame_count: int,
        *,
        corrupt_frame_count: int = 0,
        timestamp_error: float | None = None,
    ) -> None:
        """Record that `frame_count` frames are missing after the last frame, or else before `next_frame`."""
        template = self.previous or next_frame
        assert template is not None
        duration = frame_count * template.duration
        is_fillable = (frame_count - corrupt_frame_count) * template.duration <= _MAX_OUTAGE_TICKS
        replacement = Replacement()
        if not is_fillable:
            self._concealer.reset()
        elif frame_count and self._conceals:
            replacement = self._concealer.add_gap(template, frame_count)
        pts = template.pts + (template.duration if self.previous else -duration)
        self._gaps.append(
            AudioGap(location, pts, frame_count, template.duration, replacement, timestamp_error)
        )

    def check_step(
        self, location: LocationT, frame: AudioFrame, corrupt_frame_count: int, *, has_loss: bool
    ) -> bool:
        """Record a gap if time is missing before `frame`, and return whether it is.

        `has_loss` is evidence other than timestamps that data is missing since the last frame.
        """
        previous = self.previous
        assert previous is not None
        count = count_missing_frames(previous, frame)
        error = abs(frame.pts - previous.pts - (count + 1) * previous.duration)
        if has_loss or corrupt_frame_count:
            if (count := max(count, corrupt_frame_count)) > 0:
                self.add_gap(location, frame, count, corrupt_frame_count=corrupt_frame_count)
            return count > 0
        if error > _MAX_ROUNDING_TICKS:
            self._irregular_step_count += 1
        elif not count:
            self._max_rounding_error = max(self._max_rounding_error, error)
        count = self._cancel_timestamp_errors(frame.pts, count) if count else 0
        # WebRTC recordings omit Opus frames during silence, and a change of frame duration indicates an edit.
        may_use_dtx = frame.codec == "opus" and bool(frame.configuration)
        is_plausible = not may_use_dtx and frame.duration == previous.duration > 2 * _MAX_ROUNDING_TICKS
        if not (
            is_plausible and error <= _MAX_ROUNDING_TICKS and 0 < count * frame.duration <= _MAX_OUTAGE_TICKS
        ):
            return False
        self.add_gap(location, frame, count, timestamp_error=error)
        return True

    def _cancel_timestamp_errors(self, pts: float, missing_count: int) -> int:
        """Offset gaps and overlaps that are near each other, and return the remaining `missing_count`."""
        if abs(pts - self._overlap_pts) > _CORRECTION_TICKS:
            self._overlap_count = 0
        missing_count -= self._overlap_count
        while missing_count < 0 and self._gaps and self._gaps[-1].timestamp_error is not None:
            if abs(pts - self._gaps[-1].pts) > _CORRECTION_TICKS:
                break
            missing_count += self._gaps.pop().frame_count
        self._overlap_count, self._overlap_pts = max(-missing_count, 0), pts
        return missing_count

    def _is_format_supported(self, corrupt_frame_count: int, *, has_loss: bool) -> bool:
        """Return whether the decoder errors are caused by damage, and not by an unsupported format."""
        if not has_loss:
            return self._frame_count > corrupt_frame_count
        has_valid_crc = any(codec in _CODECS_WITH_CRC for codec in self._codecs)
        return has_valid_crc or self._frame_count * _MAX_CORRUPT_FRAMES_PER_INTACT_FRAME > corrupt_frame_count

    def build_scan(
        self, pid: int, language: str, corrupt_frame_count: int, *, has_loss: bool
    ) -> AudioScan[LocationT]:
        """`has_loss` is evidence from the transport stream or the container that the file is damaged."""
        self._concealer.flush()
        scan = AudioScan[LocationT](pid, "" if language == "und" else language)
        if not self._is_format_supported(corrupt_frame_count, has_loss=has_loss):
            return scan
        # A gap that only timestamps show must be a whole number of frames in an otherwise regular track.
        is_regular = self._irregular_step_count <= 1 + _MAX_IRREGULAR_FRACTION * self._frame_count
        max_error = self._max_rounding_error + 2 if is_regular else -1
        scan.gaps = [
            gap for gap in self._gaps if gap.timestamp_error is None or gap.timestamp_error <= max_error
        ]
        scan.codecs, scan.max_channel_count = self._codecs, self._max_channel_count
        return scan
