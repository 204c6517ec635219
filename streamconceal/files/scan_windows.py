"""Selection of the parts of a video track to scan.

A window is a range of PES packet indices. In a container, each frame counts as one PES packet.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.decode.check.runner import FrameTable
from streamconceal.splice.segment_scan import ScannedSegment
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE
from streamconceal.transport.tracks import TsTrack
from streamconceal.transport.ts.index import NO_TIMESTAMP, TimestampSeries

# This many PES packets usually cover the leading pictures, and the frame history that concealment needs.
_MARGIN_PES_COUNT = 10
_GAP_PERIODS = 1.6


class ScanWindows:
    def __init__(
        self,
        starts: TimestampSeries,
        is_key_frame: Callable[[int], bool],
        loss_offsets: Sequence[int],
        suspect_offsets: Sequence[int],
        *,
        can_split_fields: bool,
    ) -> None:
        """`can_split_fields` means that the fields of a frame can have separate entries in `starts`."""
        self._starts, self._is_key_frame, self._can_split_fields = starts, is_key_frame, can_split_fields
        self._loss_offsets, self._suspect_offsets = loss_offsets, suspect_offsets
        self._pes_count = len(self._starts)
        self._time_steps = np.diff(self._starts.unwrapped, append=self._starts.unwrapped[-1:])
        self._has_timestamp = self._starts.timestamps != NO_TIMESTAMP

    @classmethod
    def from_ts_track(cls, track: TsTrack, suspect_offsets: Sequence[int]) -> "ScanWindows":
        starts, key_frame_pattern = track.unit_starts, SYNTAXES[track.codec]().key_frame_pattern

        def is_key_frame(index: int) -> bool:
            packet = track.recording.read(int(starts.offsets[index]), TS_PACKET_SIZE)
            has_random_access_indicator = packet[3] & 0x20 and packet[4] and packet[5] & 0x40
            return bool(has_random_access_indicator or key_frame_pattern.search(packet))

        # Losses on all PIDs count: the same burst may have dropped a multiple of 16 packets on this PID,
        # which the continuity counter does not reveal.
        loss_offsets = [loss.offset for loss in track.index.losses]
        return cls(starts, is_key_frame, loss_offsets, suspect_offsets, can_split_fields=True)

    @classmethod
    def from_frame_table(cls, table: FrameTable, suspect_offsets: Sequence[int]) -> "ScanWindows | None":
        """Return None unless the offsets increase, because a window must be a byte range."""
        starts = TimestampSeries([np.array([table.offsets, table.dts_values], np.int64)])
        if not len(starts) or (np.diff(starts.offsets) <= 0).any():
            return None
        return cls(
            starts, lambda index: bool(table.is_key_frame[index]), (), suspect_offsets, can_split_fields=False
        )

    @cached_property
    def _frame_period(self) -> float:
        """The frame period in 90 kHz ticks. Fields in separate PES packets are half a period apart."""
        steps = self._time_steps[self._time_steps > 0]
        return float(np.quantile(steps, 0.9)) if len(steps) else 1.0

    @cached_property
    def _loss_indices(self) -> np.ndarray:
        """The indices of the first, last and suspect PES packets, and of those before a gap or a suspect."""
        before_losses = np.searchsorted(self._starts.offsets, self._loss_offsets) - 1
        suspects = np.searchsorted(self._starts.offsets, self._suspect_offsets, side="right") - 1
        before_gaps = np.flatnonzero(self._time_steps > _GAP_PERIODS * self._frame_period)
        return np.unique(
            np.concatenate([[0, self._pes_count - 1], before_losses, before_gaps, suspects - 1, suspects])
            .astype(int)
            .clip(0)
        )

    def _find_start(self, index: int) -> int:
        return next(
            (
                candidate
                for candidate in range(index - _MARGIN_PES_COUNT, 0, -1)
                if self._is_key_frame(candidate)
            ),
            0,
        )

    def _find_stop(self, index: int) -> int:
        """Return a stop index that is a margin past the next key frame, and not inside a field pair."""
        key_index = next(
            (candidate for candidate in range(index + 1, self._pes_count) if self._is_key_frame(candidate)),
            self._pes_count,
        )
        for stop in range(key_index + _MARGIN_PES_COUNT, self._pes_count):
            field_count = np.count_nonzero(
                self._has_timestamp[key_index:stop]
                & (self._time_steps[key_index:stop] < 0.75 * self._frame_period)
                & (self._time_steps[key_index:stop] > 0)
            )
            if self._has_timestamp[stop] and (
                field_count % 2 == 0 or stop > key_index + 2 * _MARGIN_PES_COUNT
            ):
                return stop
        return self._pes_count

    def _merge_overlapping(self, start: int, stop: int) -> range:
        """Return the window from `start` to `stop`, extended until no later window would overlap it."""
        while stop < self._pes_count:
            next_loss = self._loss_indices[np.searchsorted(self._loss_indices, stop - 1) :][:1]
            last_loss = self._loss_indices[np.searchsorted(self._loss_indices, stop) - 1]
            if (required_stop := self._find_stop(int(last_loss))) > stop:
                stop = required_stop
            elif len(next_loss) and self._find_start(int(next_loss[0])) < stop:
                stop = self._find_stop(int(next_loss[0]))
            else:
                break
        return range(start, stop)

    def find_next(self, start_index: int) -> range | None:
        later_losses = self._loss_indices[np.searchsorted(self._loss_indices, start_index) :]
        if start_index >= max(self._pes_count, 1) or not len(later_losses):
            return None
        if not self._pes_count:
            return range(1)
        return self._merge_overlapping(
            self._find_start(int(later_losses[0])), self._find_stop(int(later_losses[0]))
        )

    def find_pes_index(self, offset: int) -> int:
        return int(np.searchsorted(self._starts.offsets, offset))

    def has_packed_pictures(self, segment: ScannedSegment) -> bool:
        """Return whether an intact picture of `segment` starts inside a PES packet."""
        offsets = [info.offset for info in segment.coded_frames if info.is_aligned and not info.follows_loss]
        first, stop = (
            np.searchsorted(self._starts.offsets, offsets),
            np.searchsorted(self._starts.offsets, offsets, "right"),
        )
        return bool((first == stop).any())

    def extend_to_all(self) -> range:
        return range(self._pes_count)

    def get_first_loss_offset(self, window: range) -> int:
        """Return the byte offset of the first PES packet in `window` that precedes a loss."""
        return int(
            self._starts.offsets[self._loss_indices[np.searchsorted(self._loss_indices, window.start)]]
        )

    def extend_start(self, window: range) -> range:
        return range(self._find_start(window.start - len(window) // 2), window.stop)

    def extend_stop(self, window: range) -> range:
        return self._merge_overlapping(
            window.start, self._find_stop(min(window.stop + len(window) // 2, self._pes_count - 1))
        )

    def get_byte_range(self, window: range) -> tuple[int, int | None]:
        offsets = self._starts.offsets
        start = int(offsets[window.start]) if window.start else 0
        return start, int(offsets[window.stop]) if window.stop < self._pes_count else None

    def count_frames(self, pes_indices: range, template: ScannedSegment) -> int:
        """Return the frame count of `pes_indices`, given the interlacing and frame rate of `template`."""
        if not (
            self._can_split_fields and any(entry.header.is_interlaced for entry in template.coded_frames)
        ):
            return len(pes_indices)
        pes_slice = slice(pes_indices.start, pes_indices.stop)
        times = self._starts.unwrapped[pes_indices.start : pes_indices.stop + 1][
            np.append(self._has_timestamp[pes_slice], True)
        ]
        period = TICKS_PER_SECOND / float(template.frames[0].properties.frame_rate)
        return round(float(np.where(np.diff(times) < 0.75 * period, 0.5, 1).sum()))
