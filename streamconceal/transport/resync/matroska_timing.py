"""Estimate the timestamps that damage removed from a Matroska file. The unit is the segment's tick."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from streamconceal.transport.resync.matroska_parser import BlockSequence, SegmentParser

_MAX_REORDER_FRAMES = 16
_NEIGHBOR_COUNT = 8
"""The number of block sequences on each side that provide the timestamps around a gap."""
_MIN_CLUSTER_FRAMES = 4
_MAX_ROUNDING_ERROR = 1.2
_MIN_STEADY_FRACTION = 0.8
_MAX_MISSING_FRAMES = 600

TrackTimes = dict[int, list[int]]


def _collect_times(sequences: Iterable[BlockSequence], cluster_times: Iterable[int]) -> TrackTimes:
    """Return the sorted absolute timestamps by track number."""
    times: TrackTimes = defaultdict(list)
    for sequence, cluster_time in zip(sequences, cluster_times, strict=True):
        for track_number, relative_times in sequence.times.items():
            times[track_number] += (cluster_time + time for time in relative_times)
    return {track_number: sorted(values) for track_number, values in times.items() if values}


def _measure_period(*sorted_times: Sequence[int]) -> float | None:
    """Return the interval between the frames of a track, or None if it is not steady."""
    steps = np.concatenate([np.diff(times) for times in sorted_times])
    if not len(steps) or (typical := np.quantile(steps, 0.4, method="lower")) <= 0:
        return None
    is_typical = np.abs(steps - typical) <= max(typical / 8, 1)
    return float(steps[is_typical].mean()) if is_typical.mean() >= _MIN_STEADY_FRACTION else None


def _align_before(times: Sequence[int], later_times: Sequence[int], period: float) -> int:
    """Return the shift that packs `times` most densely before `later_times`; B frames can interleave them."""
    tail, head = np.array(times[-_MAX_REORDER_FRAMES:]), np.array(later_times[:_MAX_REORDER_FRAMES])

    def compute_cost(shift: int) -> int:
        merged = np.sort(np.concatenate([tail + shift, head]))
        return int(np.abs(np.rint(np.diff(merged) / period) - 1).sum())

    steps = range(-1, _MAX_REORDER_FRAMES)
    return min((round(head[0] + step * period) - int(tail[-1]) for step in steps), key=compute_cost)


def _align_to_frames(estimate: int, origins: dict[int, int], periods: dict[int, float]) -> int:
    """Return a time near `estimate` that is a whole number of periods from the origin of each track.

    The result is exact for the last track in `origins`. The other tracks select between adjacent frames.
    """
    if not origins:
        return estimate
    *other_tracks, track = origins
    frame_count = round((estimate - origins[track]) / periods[track])
    candidates = [round(origins[track] + (frame_count + step) * periods[track]) for step in (0, -1, 1)]

    def count_misaligned(time: int) -> int:
        errors = (math.remainder(time - origins[other], periods[other]) for other in other_tracks)
        return sum(abs(error) > _MAX_ROUNDING_ERROR for error in errors)

    return min(candidates, key=count_misaligned)


class _ClusterTimeEstimator:
    def __init__(self, parser: SegmentParser) -> None:
        self._parser, self._sequences = parser, parser.sequences
        self.cluster_times: list[int] = []

    def add_sequence(self, index: int) -> None:
        sequence = self._sequences[index]
        if sequence.cluster_time is not None:
            self.cluster_times.append(sequence.cluster_time)
        elif sequence.is_in_previous_cluster:
            self.cluster_times.append(self.cluster_times[-1])
        else:
            self.cluster_times.append(max(self._estimate_time(index), 0))

    def _estimate_time(self, index: int) -> int:
        """Return the previous cluster's time, unless the gap before the sequence held a cluster header."""
        first, times = max(index - _NEIGHBOR_COUNT, 0), _collect_times([self._sequences[index]], [0])
        earlier = _collect_times(self._sequences[first:index], self.cluster_times[first:])
        later_sequences = [
            sequence
            for sequence in self._sequences[index + 1 : index + 3]
            if sequence.cluster_time is not None and not self._sequences[index + 1].follows_gap
        ]
        later = _collect_times(later_sequences, (sequence.cluster_time or 0 for sequence in later_sequences))
        previous_time = self.cluster_times[-1] if index else 0
        if not times:
            return previous_time
        # The blocks of a new cluster start at a relative time near zero again.
        is_continuation = not any(
            self._has_regression(values, earlier.get(track, ()), previous_time, track)
            for track, values in times.items()
        )
        periods = {
            track: period
            for track, values in times.items()
            if (period := _measure_period(values, earlier.get(track, ()), later.get(track, ())))
        }
        # Audio is not reordered, so it gives the better estimate. Video then makes it exact.
        tracks = sorted(
            periods, key=lambda track: (self._parser.is_video_by_track[track], -len(times[track]))
        )
        if aligned_track := next((track for track in tracks if track in later), None):
            period = periods[aligned_track]
            estimate = _align_before(times[aligned_track], later[aligned_track], period)
            if is_continuation and estimate - previous_time < _MIN_CLUSTER_FRAMES * period:
                return previous_time
            return _align_to_frames(
                estimate,
                {track: later[track][0] - times[track][0] for track in tracks if track in later},
                periods,
            )
        if is_continuation:
            return previous_time
        last_time = max(values[-1] for values in earlier.values())
        estimate = max(last_time + 1, self._estimate_time_from_duration(index, times, last_time))
        origins = {track: earlier[track][-1] - times[track][0] for track in tracks if track in earlier}
        min_time = max((round(origin + periods[track]) for track, origin in origins.items()), default=0)
        return _align_to_frames(max(estimate, min_time), origins, periods)

    def _has_regression(self, times: Sequence[int], earlier: Sequence[int], shift: int, track: int) -> bool:
        if not earlier or not self._parser.is_video_by_track[track]:
            return bool(earlier) and times[0] + shift <= earlier[-1]
        overlap_count = len(earlier) - bisect_left(earlier, times[0] + shift)
        return overlap_count > _MAX_REORDER_FRAMES // 2 or not {time + shift for time in times}.isdisjoint(
            earlier
        )

    def _estimate_time_from_duration(self, index: int, times: TrackTimes, last_time: int) -> int:
        """Return the time at which the last sequence ends with the segment, or 0 if that is implausible."""
        duration = self._parser.duration
        if index + 1 < len(self._sequences) or not duration or not math.isfinite(duration):
            return 0
        end = max(values[-1] + (_measure_period(values) or 0) for values in times.values())
        return round(duration - end) if duration - end - last_time < end else 0


def estimate_cluster_times(parser: SegmentParser) -> list[int]:
    """Return the cluster timestamp of each of `parser.sequences`."""
    estimator = _ClusterTimeEstimator(parser)
    for index in range(len(parser.sequences)):
        estimator.add_sequence(index)
    return estimator.cluster_times


def find_missing_frames(parser: SegmentParser, cluster_times: list[int]) -> dict[int, list[tuple[int, int]]]:
    """Return the track number and time of each lost video frame, by the index of the next block sequence.

    A frame counts as lost if its time is unused in a track with a steady frame rate, and is near a gap.
    """
    missing_frames: dict[int, list[tuple[int, int]]] = defaultdict(list)
    all_times = _collect_times(parser.sequences, cluster_times)
    for track, times in all_times.items():
        if not parser.is_video_by_track[track] or not (period := _measure_period(times)):
            continue
        gaps, recent_times = list[tuple[float, int]](), list[int]()
        for index, (sequence, cluster_time) in enumerate(zip(parser.sequences, cluster_times, strict=True)):
            if sequence.follows_gap and recent_times:
                gaps.append((sum(recent_times) / len(recent_times), index))
            recent_times = [*recent_times, *(cluster_time + time for time in sequence.times.get(track, ()))]
            recent_times = recent_times[-2:]
        gaps.sort()
        for start, end in pairwise(times if gaps else ()):
            step_count = round((end - start) / period)
            if not 1 < step_count <= _MAX_MISSING_FRAMES:
                continue
            position = bisect_left(gaps, (start, 0))
            distance, index = min(
                (abs(time - start), index) for time, index in gaps[max(position - 1, 0) : position + 1]
            )
            lost_count = len(missing_frames[index])
            if distance <= (_MAX_REORDER_FRAMES + lost_count) * period:
                missing_frames[index] += (
                    (track, start + round(step * (end - start) / step_count)) for step in range(1, step_count)
                )
    return missing_frames
