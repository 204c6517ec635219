"""The report of losses and repairs. Dataclass field names are JSON keys; see docs/reports.md."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from streamconceal.transport.model import TICKS_PER_SECOND, Loss, RecoverySource

if TYPE_CHECKING:
    from streamconceal.decode.frame import FrameInfo

FORMAT_VERSION = 1
# With frame reordering, a few intact frames can lie between the frames that one loss damages.
_MAX_EVENT_GAP_FRAMES = 4


@dataclass(frozen=True)
class Damage:
    """A frame with concealed pixels. `share` is the lost fraction of the picture."""

    frame: int
    time: float
    share: float
    method: str | None
    offset: int | None


@dataclass
class DamageEvent:
    """A range of frames that lost blocks or are predicted from frames that did."""

    first_frame: int
    last_frame: int
    time: float
    duration: float = 0.0
    partly_lost: int = 0
    wholly_lost: int = 0
    inherited: int = 0
    worst_share: float = 0.0
    given_up: bool = False
    """Some pictures of the event crashed the decoder, and were concealed as completely lost."""


@dataclass(frozen=True)
class ReencodedSpan:
    """A range of re-encoded frames. Frames outside all spans are copied from the input."""

    first_frame: int
    last_frame: int
    time: float
    duration: float
    extended: bool
    """The span continues past an intact key frame that was not a safe splice point."""


@dataclass
class ErrorEstimates:
    """The estimated fraction of the repaired picture that is visibly wrong, for consecutive frames."""

    first_frame: int
    values: list[float]


@dataclass
class Substitution:
    """A range of frames that show the pixels of `source_frame` instead of their repair."""

    first_frame: int
    last_frame: int
    source_frame: int


@dataclass(frozen=True, slots=True)
class AudioLoss:
    """Consecutive lost or corrupt audio frames. In MP4 and Matroska, `pid` is the stream index."""

    pid: int
    language: str
    time: float
    duration: float
    concealment: str | None = None
    """The method that filled the gap, or None if it was not filled."""


@dataclass(frozen=True)
class Silence:
    """An audio gap that was filled, by any method."""

    pid: int
    time: float
    duration: float


@dataclass(frozen=True)
class Outage:
    """Lost time that was too long to fill, and remains a timestamp gap."""

    time: float
    duration: float


@dataclass
class Report:
    codec: str = ""
    programme: int | None = None
    width: int = 0
    height: int = 0
    duration: float = 0.0
    pictures: int = 0
    skipped_bytes: int = 0
    """The number of input bytes before the first decodable picture, if they contain other pictures."""
    damage: list[Damage] = field(default_factory=list)
    cut_short: list[Damage] = field(default_factory=list)
    """The last frame, if the input truncates it. It is concealed, but does not count as loss."""
    events: list[DamageEvent] = field(default_factory=list)
    synthesised_frames: list[list[int]] = field(default_factory=list)
    """The inclusive [first, last] ranges of frames that were concealed or are predicted from such frames."""
    spans: list[ReencodedSpan] = field(default_factory=list)
    silences: list[Silence] = field(default_factory=list)
    transport_losses: list[Loss] = field(default_factory=list)
    tr101290: dict[str, int] | None = None
    others: list["Report"] = field(default_factory=list)
    """The reports of the other programmes' video streams."""
    input_sha256: str | None = None
    output_sha256: str | None = None
    notes: list[str] = field(default_factory=list)
    origin: int = 0
    """The first frame's PTS in 90 kHz ticks. All times are relative to it."""
    audio_losses: list[AudioLoss] = field(default_factory=list)
    undecodable_frames: int = 0
    """The number of frames at the start that lack their references or parameter sets."""
    outages: list[Outage] = field(default_factory=list)
    estimated_errors: list[ErrorEstimates] = field(default_factory=list)
    substitutions: list[Substitution] = field(default_factory=list)
    invalid_frames: list[int] = field(default_factory=list)
    """The frames that decode completely, although their headers or slices are partly missing or invalid."""
    recovered_packets: dict[RecoverySource, int] = field(default_factory=dict)
    """The numbers of lost packets that were restored exactly, by source. They do not count as loss."""

    @property
    def damaged_pictures(self) -> int:
        """The number of frames that are partly or completely lost."""
        return len(self.damage)

    @property
    def lost_pictures(self) -> int:
        return sum(event.wholly_lost for event in self.events)

    @property
    def inherited_pictures(self) -> int:
        return sum(event.inherited for event in self.events)

    @property
    def methods(self) -> dict[str, int]:
        return dict(Counter(damage.method for damage in (*self.damage, *self.cut_short) if damage.method))

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add_skipped_input(self, frame: "FrameInfo") -> None:
        self.skipped_bytes += frame.skipped_bytes
        self.undecodable_frames += frame.skipped_frame_count

    def add_frame(self, frame: "FrameInfo") -> None:
        if not self.pictures:
            self.origin, (self.height, self.width) = frame.pts, frame.shape
        self.pictures, time = frame.index + 1, self._to_seconds(frame.pts)
        self.duration = time + float(1 / frame.properties.frame_rate)
        if frame.outage_ticks:
            outage_start = self._to_seconds(frame.pts - frame.outage_ticks)
            self.outages.append(Outage(outage_start, frame.outage_ticks / TICKS_PER_SECOND))
        # The first frame of a recording that starts inside a PES packet also follows a gap.
        if frame.has_invalid_data and not frame.is_damaged and frame.decode_index != 1:
            self.invalid_frames.append(frame.index)
        lost_fraction = frame.lost_share
        if lost_fraction:
            damage = Damage(frame.index, time, lost_fraction, frame.method, frame.offset)
            (self.cut_short if frame.is_truncated else self.damage).append(damage)
        if frame.is_damaged and self.synthesised_frames and self.synthesised_frames[-1][1] == frame.index - 1:
            self.synthesised_frames[-1][1] = frame.index
        elif frame.is_damaged:
            self.synthesised_frames.append([frame.index, frame.index])
        if frame.inherited or (lost_fraction and not frame.is_truncated):
            self._extend_event(frame.index, time, 0 if frame.is_truncated else lost_fraction)
        if frame.is_damaged and frame.estimated_error is not None:
            self._add_error_estimate(frame.index, frame.estimated_error)
        if frame.is_substituted:
            self._add_substitution(frame.index, frame.index + frame.substitute_distance)

    def _add_error_estimate(self, index: int, estimated_error: float) -> None:
        runs = self.estimated_errors
        if not runs or runs[-1].first_frame + len(runs[-1].values) != index:
            runs.append(ErrorEstimates(index, []))
        runs[-1].values.append(round(estimated_error, 3))

    def _add_substitution(self, index: int, source_index: int) -> None:
        runs = self.substitutions
        if not runs or (runs[-1].last_frame, runs[-1].source_frame) != (index - 1, source_index):
            runs.append(Substitution(index, index, source_index))
        runs[-1].last_frame = index

    def _to_seconds(self, pts: int) -> float:
        return (pts - self.origin) / TICKS_PER_SECOND

    def add_span(self, first_index: int, frames: Sequence["FrameInfo"], *, extended: bool = False) -> None:
        start, end = (
            self._to_seconds(frames[0].pts),
            self._to_seconds(frames[-1].pts) + float(1 / frames[-1].properties.frame_rate),
        )
        self.spans.append(
            ReencodedSpan(first_index, first_index + len(frames) - 1, start, end - start, extended)
        )

    def map_offsets(self, to_input_offset: Callable[[int], int]) -> None:
        """Convert the offsets of the damaged frames from those of a corrected container."""
        for frames in (self.damage, self.cut_short):
            frames[:] = (
                damage if damage.offset is None else replace(damage, offset=to_input_offset(damage.offset))
                for damage in frames
            )

    def mark_crashed_frames(self, frame_indices: Iterable[int]) -> None:
        for frame_index in frame_indices:
            event_index = bisect_left(self.events, frame_index, key=lambda event: event.last_frame)
            if event_index < len(self.events) and self.events[event_index].first_frame <= frame_index:
                self.events[event_index].given_up = True

    def mark_truncated_frame_copied(self) -> None:
        """Record that the truncated last frame was copied unchanged, so it has no synthesized pixels."""
        if self.cut_short:
            self.synthesised_frames = [
                frame_range
                for frame_range in self.synthesised_frames
                if frame_range[0] != self.cut_short[0].frame
            ]

    @property
    def is_damaged(self) -> bool:
        return bool(
            self.damage
            or self.invalid_frames
            or self.outages
            or self.audio_losses
            or self.transport_losses
            or any(other.damage or other.invalid_frames for other in self.others)
        )

    def _extend_event(self, index: int, time: float, lost_fraction: float) -> None:
        if not self.events or index - self.events[-1].last_frame > _MAX_EVENT_GAP_FRAMES:
            self.events.append(DamageEvent(index, index, time))
        event = self.events[-1]
        event.last_frame, event.duration = index, self.duration - event.time
        event.worst_share = max(event.worst_share, lost_fraction)
        event.wholly_lost += lost_fraction == 1
        event.partly_lost += 0 < lost_fraction < 1
        event.inherited += lost_fraction == 0

    def to_dict(self) -> dict[str, Any]:
        counts = ("damaged_pictures", "lost_pictures", "inherited_pictures", "methods")
        return {
            "version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in counts},
            **asdict(self),
            "others": [other.to_dict() for other in self.others],
        }
