"""Derive one timestamp per picture from the RTP timestamps of its packets.

RFC 6184 and RFC 7798 require one timestamp for all packets of a picture. Some senders advance it only on the
marker packet, and others for each NAL unit or each packet.
"""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.bitstream.model import PictureHeader
from streamconceal.transport.model import TICKS_PER_SECOND

_DEFAULT_FRAME_PERIOD = TICKS_PER_SECOND // 25
_MIN_FRAME_PERIOD = TICKS_PER_SECOND // 61
_MAX_REORDER_FRAMES = 16


class _PocTracker:
    def __init__(self, default_poc_step: int) -> None:
        self._poc_step, self._last_poc_delta = default_poc_step, 0
        self._last_header: PictureHeader | None = None

    def measure_distance(self, header: PictureHeader | None, *, has_gap: bool) -> float | None:
        """Return the display distance in frames from the previous picture, if the POC determines it."""
        previous_header, self._last_header = self._last_header, header
        if not header or not previous_header or header.resets_poc or not header.can_reorder:
            return None
        poc_delta = wrap_difference(header.poc_lsb - previous_header.poc_lsb, header.max_poc_lsb)
        if not has_gap:
            is_steady = poc_delta == self._last_poc_delta > 0
            self._poc_step = poc_delta if is_steady else math.gcd(self._poc_step, poc_delta)
        self._last_poc_delta = poc_delta
        return poc_delta / self._poc_step or None


class PictureClock:
    def __init__(self, default_poc_step: int) -> None:
        self._poc_tracker = _PocTracker(default_poc_step)
        self.is_irregular = False
        """Whether the timestamp has changed within a picture."""
        self.correction = 0
        """The difference between the last picture's timestamp and the RTP timestamp that it derives from."""
        self._last_packet_timestamp: int | None = None
        self._last_selected_timestamp = self._last_picture_timestamp = self._max_picture_timestamp = 0
        self._frame_period = _DEFAULT_FRAME_PERIOD
        self._increment: int | None = None
        """The first nonzero step between two consecutive packets."""
        self._has_constant_increment = True
        self._is_counter = False
        """Whether the sender adds `_increment` several times per picture, regardless of the time."""
        self._step_count = self._picture_count = 0

    def add_picture(
        self,
        timestamps: Sequence[int],
        slice_timestamps: Sequence[int],
        gap_indices: Collection[int],
        header: PictureHeader | None,
    ) -> int:
        """Return the timestamp of the next picture in decoding order.

        `timestamps` covers all its packets, and `slice_timestamps` those with slice data. `gap_indices` are
        the indices in `timestamps` that follow a gap.
        """
        previous, self._last_packet_timestamp = self._last_packet_timestamp, timestamps[-1]
        steps = [
            later - earlier
            for earlier, later in pairwise([timestamps[0] if previous is None else previous, *timestamps])
        ]
        self._record_steps(
            [step for index, step in enumerate(steps) if step and index not in gap_indices],
            has_gap=bool(gap_indices),
        )
        self.is_irregular |= len(set(slice_timestamps)) > 1 or self._is_counter
        is_advanced_by_marker = len(set(slice_timestamps[:-1])) == 1 and (not steps[0] or 0 in gap_indices)
        selected = slice_timestamps[-1 if is_advanced_by_marker else 0]
        distance = self._poc_tracker.measure_distance(header, has_gap=bool(gap_indices))
        if previous is None:
            timestamp = self._max_picture_timestamp = selected
        elif self._is_counter:
            timestamp = self._advance_counter(steps[0] if 0 in gap_indices else 0, distance)
            self.correction = timestamp - timestamps[-1]
        elif selected == self._last_selected_timestamp:
            timestamp = self._last_picture_timestamp + self._frame_period
        else:
            timestamp = selected + self.correction
            if not gap_indices and 0 < timestamp - self._last_picture_timestamp <= TICKS_PER_SECOND:
                self._frame_period = timestamp - self._last_picture_timestamp
        self._last_selected_timestamp, self._last_picture_timestamp = selected, timestamp
        self._max_picture_timestamp = max(self._max_picture_timestamp, timestamp)
        return timestamp

    def _record_steps(self, steps: list[int], *, has_gap: bool) -> None:
        for step in steps:
            self._increment = self._increment or step
            self._has_constant_increment &= step > 0 and abs(step - self._increment) <= 1
        self._is_counter = self._has_constant_increment and (self._is_counter or len(steps) > 1)
        if not has_gap:
            self._step_count, self._picture_count = self._step_count + len(steps), self._picture_count + 1

    def _advance_counter(self, gap_ticks: int, distance: float | None) -> int:
        """Advance by `distance` frames or, if that is unusable, past the frames lost in `gap_ticks`."""
        assert self._increment
        mean_step_count = max(self._step_count / max(self._picture_count, 1), 1)
        lost_count = max(int((gap_ticks / self._increment - 1) / mean_step_count), 0)
        frame_period = self._increment if self._increment >= _MIN_FRAME_PERIOD else _DEFAULT_FRAME_PERIOD
        estimate = self._max_picture_timestamp + (1 + lost_count) * frame_period
        if distance is None:
            return estimate
        timestamp = self._last_picture_timestamp + round(distance * frame_period)
        return timestamp if abs(timestamp - estimate) <= _MAX_REORDER_FRAMES * frame_period else estimate
