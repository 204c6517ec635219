"""Match the samples of one mdat box to the file, from which bytes may have been removed, or inserted.

A shift is the number of bytes by which data precedes its indexed offset. Video samples determine the shift,
because their NAL unit lengths must add up to the indexed size. Trial decoding of the audio between two video
samples then locates the change.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.resync.mp4_samples import Mp4SampleIndex, iter_nal_units, iter_start_candidates

_LENGTH_CONFIRMATIONS, _START_CODE_CONFIRMATIONS = 2, 3
"""The number of later samples that must be valid too before a shift is accepted."""
_MAX_FALSE_MATCHES = 2
_COMPARISON_COUNT = 32
"""The number of later samples that decide between shifts, if several samples have the same size."""
_MAX_MATCH_COUNT = 256
_MAX_NAL_UNITS = 256
_MAX_TESTS_PER_BYTE = 0.05
_MIN_TEST_COUNT = 100_000


class AlignedRange(NamedTuple):
    """A range of indexed offsets whose data is in the file, `shift` bytes earlier."""

    start: int
    end: int
    shift: int
    is_shortened: bool = False
    """Whether the last sample lacks bytes at an unknown position."""


class SampleAligner:
    def __init__(
        self, samples: Mp4SampleIndex, indexed_range: range, file_range: range, *, has_known_end: bool
    ) -> None:
        """`has_known_end` means that `file_range` ends with the last sample, unless the file is truncated."""
        self._samples, self._file_range = samples, file_range
        self._indices = range(*np.searchsorted(samples.offsets, (indexed_range.start, indexed_range.stop)))
        first, stop = np.searchsorted(samples.video_indices, (self._indices.start, self._indices.stop))
        self._videos = samples.video_indices[first:stop]
        self._start, self._shift = indexed_range.start, indexed_range.start - file_range.start
        # The limit keeps the time linear for data that resembles samples everywhere.
        self._remaining_test_count = _MIN_TEST_COUNT + _MAX_TESTS_PER_BYTE * len(file_range)
        # Some writers store NAL units in another order than the standard's.
        self._checks_order = all(
            samples.is_valid_video(index, self._shift)
            == samples.is_valid_video(index, self._shift, check_order=False)
            for index in self._videos[:1].tolist()
        )
        self.ranges: list[AlignedRange] = []
        self.losses: list[Loss] = []
        self.end = samples.get_range(self._indices[-1])[1] if self._indices else self._start
        """The indexed end of the last sample."""
        self._end_shift = self.end - file_range.stop if has_known_end and self._indices else None

    def align(self) -> None:
        position, last_valid = 0, None
        while position < len(self._videos):
            if not self._is_valid(position, self._shift):
                match = self._find_next_sample(position, last_valid)
                if match is None:
                    break
                if match[1] == self._shift:
                    self._report_invalid_samples(self._videos[position : match[0]])
                else:
                    self._change_shift(last_valid, int(self._videos[match[0]]), match[1])
                position = match[0]
            position, last_valid = position + 1, int(self._videos[position])
        # No video sample shows a change after the last valid one, but the size of the box can.
        end_shift = self._end_shift
        if end_shift is not None and end_shift != self._shift and self._has_data_at_end(end_shift):
            self._change_shift(last_valid, self._indices.stop, end_shift)
        else:
            self._report_invalid_samples(self._videos[position:])
        self.ranges.append(AlignedRange(self._start, self._file_range.stop + self._shift, self._shift))

    def _has_data_at_end(self, shift: int) -> bool:
        """Return whether the last sample is valid with `shift`, and not with the current shift."""
        index, samples = self._indices[-1], self._samples
        if self._file_range.stop + self._shift in samples.offsets[self._indices.start : self._indices.stop]:
            # The file is truncated between two samples, so any sample may match its last bytes.
            return False
        if samples.get_length_size(index):
            return not samples.is_valid_video(index, self._shift) and (
                samples.find_intact_suffix(index, shift, self._file_range.start + shift) < self.end
            )
        return bool(samples.is_valid_audio(index, shift) and not samples.is_valid_audio(index, self._shift))

    def _is_in_file(self, index: int, shift: int) -> bool:
        return int(self._samples.offsets[index]) - shift in self._file_range

    def _is_valid(self, position: int, shift: int) -> bool:
        index = int(self._videos[position])
        return self._is_in_file(index, shift) and self._samples.is_valid_video(
            index, shift, check_order=self._checks_order
        )

    def _is_confirmed(self, position: int, shift: int) -> bool:
        count = _LENGTH_CONFIRMATIONS if self._length_size else _START_CODE_CONFIRMATIONS
        positions = range(position, min(position + 1 + count, len(self._videos)))
        # Too few samples follow the last ones, so the end of the box must confirm a change.
        is_sufficient = len(positions) > count or shift in (self._shift, self._end_shift)
        return is_sufficient and all(self._is_valid(candidate, shift) for candidate in positions)

    def _count_valid(self, position: int, shift: int) -> int:
        positions = range(position, min(position + _COMPARISON_COUNT, len(self._videos)))
        return sum(self._is_valid(candidate, shift) for candidate in positions)

    @cached_property
    def _length_size(self) -> int:
        return self._samples.get_length_size(self._videos[0]) or 0

    @cached_property
    def _positions_by_size(self) -> tuple[np.ndarray, np.ndarray]:
        sizes = self._samples.sizes[self._videos].astype(np.int64)
        positions = np.argsort(sizes, kind="stable")
        return sizes[positions], positions

    def _iter_matching_positions(self, offset: int, min_position: int) -> Iterator[int]:
        """Yield the positions in `_videos` of the samples that the data at `offset` may be."""
        if not self._length_size:
            yield from range(min_position, min(min_position + _MAX_MATCH_COUNT, len(self._videos)))
            return
        sizes, positions = self._positions_by_size
        for _, size in islice(
            iter_nal_units(self._samples.recording, offset, self._length_size, int(sizes[-1])), _MAX_NAL_UNITS
        ):
            self._remaining_test_count -= 1
            matches = positions[sizes.searchsorted(size) : sizes.searchsorted(size, "right")]
            yield from matches[matches.searchsorted(min_position) :][:_MAX_MATCH_COUNT].tolist()

    def _find_next_sample(self, position: int, last_valid: int | None) -> tuple[int, int] | None:
        """Return the position and the shift of the first valid video sample from `position` on."""
        if position + 1 < len(self._videos) and self._is_confirmed(position + 1, self._shift):
            return position + 1, self._shift
        start = self._start if last_valid is None else int(self._samples.offsets[last_valid]) + 1
        max_size = int(self._positions_by_size[0][-1])
        for offset in iter_start_candidates(
            self._samples.recording,
            range(start - self._shift, self._file_range.stop),
            self._length_size,
            max_size,
        ):
            matches = []
            for candidate in self._iter_matching_positions(offset, position):
                self._remaining_test_count -= 1
                shift = int(self._samples.offsets[self._videos[candidate]]) - offset
                if self._is_confirmed(candidate, shift):
                    self._remaining_test_count -= _COMPARISON_COUNT
                    matches.append((candidate, shift))
            if matches:
                return max(
                    matches, key=lambda match: (self._count_valid(*match), -abs(match[1] - self._shift))
                )
            if self._remaining_test_count < 0:
                break
        return None

    def _report_invalid_samples(self, indices: np.ndarray) -> None:
        """Report the samples that have no valid start. Other damage is found by decoding."""
        ranges = [
            self._samples.get_range(index)
            for index in indices.tolist()
            if self._is_in_file(index, self._shift) and not self._samples.has_valid_start(index, self._shift)
        ]
        if ranges:
            size = sum(end - start for start, end in ranges)
            self.losses.append(Loss(LossCause.CONTAINER_STRUCTURE, ranges[0][0] - self._shift, size))

    def _count_matches(self, indices: range, shift: int) -> int:
        """Return how many of `indices` it takes to reach the last valid sample before an invalid one."""
        samples, match_count = self._samples, 0
        for count, index in enumerate(indices, 1):
            is_video = samples.get_length_size(index) is not None
            is_valid = self._is_in_file(index, shift) and (
                samples.is_valid_video(index, shift) if is_video else samples.is_valid_audio(index, shift)
            )
            if is_valid is False:
                break
            match_count = count if is_valid else match_count
        return match_count

    def _find_damaged_samples(self, indices: range, shift: int) -> tuple[int, int]:
        """Return the bounds of the `indices` that match neither the current shift nor `shift`."""
        old_count, new_count = (
            self._count_matches(indices, self._shift),
            self._count_matches(indices[::-1], shift),
        )
        first, stop = indices.start + old_count, indices.stop - new_count
        if first <= stop:
            return first, stop
        # A decoder accepts an occasional wrong frame. If it accepts many, it cannot locate the change.
        is_repeat = self._samples.read(stop, shift) == self._samples.read(stop, self._shift)
        if first - stop > _MAX_FALSE_MATCHES and not is_repeat:
            return stop, first
        # Each match with the current shift, except the last, is confirmed by the sample after it.
        boundary = first if old_count > new_count + 1 else first - 1
        return boundary, boundary

    def _is_cut_audio(self, index: int, resume_offset: int) -> bool:
        """Return whether the shift changes inside the sample `index`, although the decoder accepts it.

        `resume_offset` is the file offset of the first valid sample after the change.
        """
        samples, next_index = self._samples, index + 1
        if not samples.is_mpeg_audio(index) or samples.get_range(index)[1] - self._shift == resume_offset:
            return False
        if next_index not in self._indices:
            return True
        if samples.get_length_size(next_index) is None:
            return samples.is_mpeg_audio(next_index) and not samples.is_valid_audio(next_index, self._shift)
        return not samples.has_valid_start(next_index, self._shift)

    def _change_shift(self, last_valid: int | None, next_valid: int, shift: int) -> None:
        """End the current range between the samples `last_valid` and `next_valid`, which has `shift`."""
        samples, old_shift = self._samples, self._shift
        start = self._indices.start if last_valid is None else last_valid + 1
        first, stop = self._find_damaged_samples(range(start, next_valid), shift)
        new_start = samples.get_range(stop)[0] if stop in self._indices else self.end
        if first > start and self._is_cut_audio(first - 1, new_start - shift):
            first -= 1
        # The samples from `first` to `stop` are damaged. The outer two may contain intact NAL units.
        old_end = samples.get_range(first - 1)[1] if first > self._indices.start else self._start
        ends_with_audio = first > start and samples.get_length_size(first - 1) is None
        if first < stop:
            if samples.get_length_size(first) is not None and samples.has_valid_start(first, old_shift):
                old_end, ends_with_audio = samples.get_range(first)[1], False
            elif (pcm_end := samples.find_pcm_end(range(first, stop), shift - old_shift)) > old_end:
                old_end, ends_with_audio = pcm_end, True
            min_offset = self._start - old_shift + shift
            if (suffix := samples.find_intact_suffix(stop - 1, shift, min_offset)) < samples.get_range(
                stop - 1
            )[1]:
                new_start = suffix
        # Unlike decoded audio, a video sample with valid lengths may end with the data of later samples.
        end = min(old_end, new_start, old_end if ends_with_audio else new_start - shift + old_shift)
        end = max(end, self._start)
        self.ranges.append(AlignedRange(self._start, end, old_shift, is_shortened=end < old_end))
        self.losses.append(
            Loss(LossCause.MISPLACED_DATA, end - old_shift, max(new_start - shift - end + old_shift, 0))
        )
        self._start, self._shift = max(new_start, end), shift
