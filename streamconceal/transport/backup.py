"""Switch between a primary input and a backup with another encoding, at key frames. Times are arguments."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from streamconceal.bitstream.model import to_annex_b
from streamconceal.bitstream.picture_headers import PictureHeaderParser
from streamconceal.transport.model import Fragment
from streamconceal.transport.takeover import (
    BACKUP,
    MAX_TAKEOVER_TIMEOUT_SECONDS,
    PRIMARY,
    RETURN_SECONDS,
    TakeoverTimer,
)
from streamconceal.transport.ts.psi import Programme
from streamconceal.transport.ts.reader import ReaderEvent, SenderChange

_MAX_RETURN_BACKLOG_SECONDS = 1.0
_MAX_PICTURE_EVENTS, _MAX_REORDERED_PICTURES = 1 << 14, 16


class _InputState:
    """The liveness of an input, and its events from its latest key frame on."""

    def __init__(self, max_timeout: float) -> None:
        self.timer = TakeoverTimer(max_timeout=max_timeout)
        self.last_video_time = self.resume_time = -math.inf
        self.clear()

    def clear(self) -> None:
        self.key_frame_time: float | None = None
        self._programme: Programme | None = None
        self._parser: PictureHeaderParser | None = None
        self._retained_events: list[ReaderEvent] = []
        self._picture_events = deque[ReaderEvent](maxlen=_MAX_PICTURE_EVENTS)
        self._picture_time = -math.inf
        self._recent_timestamps = deque[int](maxlen=_MAX_REORDERED_PICTURES)

    def is_anchor_start(self, event: ReaderEvent) -> bool:
        """Return whether `event` starts a picture that is displayed after all previous ones."""
        return (
            isinstance(event, Fragment)
            and event.payload_unit_start
            and (event.pts is None or event.pts >= max(self._recent_timestamps, default=event.pts))
        )

    def add_event(self, event: ReaderEvent, now: float) -> None:
        if isinstance(event, SenderChange):
            self.clear()
        elif isinstance(event, Programme):
            self._programme = event
        else:
            if isinstance(event, Fragment):
                self._record_video(event, now)
            self._picture_events.append(event)

    def _record_video(self, fragment: Fragment, now: float) -> None:
        if self.timer.has_expired(now):
            self.resume_time = now
        self.timer.record_activity(now)
        self.last_video_time = now
        if fragment.payload_unit_start:
            self._finish_picture(now)
            if fragment.pts is not None:
                self._recent_timestamps.append(fragment.pts)

    def _finish_picture(self, now: float) -> None:
        events = list(self._picture_events)
        self._picture_events.clear()
        if self._prepare_key_frame(events):
            self._retained_events, self.key_frame_time = events, self._picture_time
        elif self.key_frame_time is not None and now - self.key_frame_time <= MAX_TAKEOVER_TIMEOUT_SECONDS:
            self._retained_events += events
        else:
            self._retained_events, self.key_frame_time = [], None
        self._picture_time = now

    def _prepare_key_frame(self, events: list[ReaderEvent]) -> bool:
        """Return whether decoding can start at `events`, and add the parameter sets if they lack them."""
        first = events[0] if events else None
        if not isinstance(first, Fragment) or not first.payload_unit_start:
            return False
        if not self._parser or self._parser.syntax.name != first.codec:
            self._parser = PictureHeaderParser(first.codec)
        data = b"".join(event.data for event in events if isinstance(event, Fragment))
        header = self._parser.parse(data)
        if not header or (header.recovery_frame_count is None and header.slice_type != "I"):
            return False
        if not PictureHeaderParser(first.codec).parse(data):
            events[0] = replace(first, data=to_annex_b(self._parser.syntax.parameter_sets) + first.data)
        return True

    def pop_events(self) -> list[ReaderEvent]:
        assert self._programme
        events = [self._programme, *self._retained_events, *self._picture_events]
        self._retained_events, self.key_frame_time = [], None
        return events


class BackupSwitch:
    """A switch that passes the events of one input. `max_timeout` limits the wait for a silent input."""

    def __init__(self, max_timeout: float) -> None:
        self._states = [_InputState(max_timeout), _InputState(max_timeout)]
        self.active_index = PRIMARY

    @property
    def has_primary_started(self) -> bool:
        return self._states[PRIMARY].last_video_time > -math.inf

    def wait_for_primary(self, start_time: float) -> None:
        """Start the timeout of the primary input at `start_time`, because it may not have video earlier."""
        self._states[PRIMARY].timer.restart(start_time)

    def clear_input(self, index: int) -> None:
        self._states[index].clear()

    def select_events(
        self, index: int, events: Iterable[ReaderEvent], now: float, *, is_duplicate: bool = False
    ) -> Iterator[ReaderEvent]:
        """Yield the output for `events` of the input `index`, and return to the primary input when it is due.

        `is_duplicate` means that the primary input includes the backup's packets, so it cannot fail alone.
        """
        state = self._states[index]
        for event in events:
            can_end = index == self.active_index == BACKUP and state.is_anchor_start(event)
            if can_end and self._can_return(now, 0 if is_duplicate else RETURN_SECONDS):
                yield from self.switch_input()
            state.add_event(event, now)
            if index == self.active_index:
                yield event

    def _can_return(self, now: float, min_stable_seconds: float) -> bool:
        primary = self._states[PRIMARY]
        min_time = max(primary.resume_time + min_stable_seconds, now - _MAX_RETURN_BACKLOG_SECONDS)
        is_ready = primary.key_frame_time is not None and primary.key_frame_time >= min_time
        return is_ready and not primary.timer.has_expired(now)

    def should_fail_over(self, now: float) -> bool:
        """Return whether the active input is silent, and the other has had a key frame since it stopped."""
        active, standby = self._states[self.active_index], self._states[1 - self.active_index]
        return (
            standby.key_frame_time is not None
            and standby.key_frame_time >= active.last_video_time
            and active.timer.has_expired(now)
            and not standby.timer.has_expired(now)
        )

    def switch_input(self) -> list[ReaderEvent]:
        self.active_index = 1 - self.active_index
        return [SenderChange.NEW_SENDER, *self._states[self.active_index].pop_events()]
