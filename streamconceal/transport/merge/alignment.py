"""Align two packet sequences by a vectorized patience diff.

A match is a pair of indices of equal packets. Matches are the columns of a 2xN array, in increasing order.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamconceal.transport.merge.packet_table import COUNTER_PERIOD, PacketTable
from streamconceal.transport.ts.pes import NO_TIMESTAMP

_CONTEXT_PACKETS = 64
_NO_MATCHES = np.empty((2, 0), np.int64)


def _find_unique_indices(values: np.ndarray) -> np.ndarray:
    _, indices, counts = np.unique(values, return_index=True, return_counts=True)
    return indices[counts == 1]


def _select_increasing(values: np.ndarray) -> np.ndarray:
    """Return the indices of a longest increasing subsequence of `values`."""
    if (np.diff(values) > 0).all():
        return np.arange(len(values))
    tail_values, tail_indices, predecessors = list[int](), list[int](), list[int]()
    for index, value in enumerate(values.tolist()):
        length = bisect_left(tail_values, value)
        tail_values[length : length + 1], tail_indices[length : length + 1] = [value], [index]
        predecessors.append(tail_indices[length - 1] if length else -1)
    indices = tail_indices[-1:]
    while predecessors[indices[-1]] >= 0:
        indices.append(predecessors[indices[-1]])
    return np.array(indices[::-1])


def _find_matches(
    first_keys: np.ndarray, second_keys: np.ndarray, first_indices: np.ndarray, second_indices: np.ndarray
) -> np.ndarray:
    _, first_common, second_common = np.intersect1d(
        first_keys[first_indices], second_keys[second_indices], return_indices=True
    )
    matches = np.stack([first_indices[first_common], second_indices[second_common]])
    matches = matches[:, matches[0].argsort()]
    return matches[:, _select_increasing(matches[1])]


class _Header(NamedTuple):
    key: int
    pid: int
    counter: int


def _iter_counter_matches(
    first: list[_Header], second: list[_Header], context: list[_Header]
) -> Iterator[tuple[int, int]]:
    """Yield the indices of equal packets. At a difference, skip the packet that continues its PID."""
    last_counters = {header.pid: header.counter for header in context if header.counter >= 0}
    last_indices = [
        {header.key: index for index, header in enumerate(headers)} for headers in (first, second)
    ]

    def is_continuous(header: _Header) -> bool:
        return (
            header.counter < 0
            or (header.counter - last_counters.get(header.pid, header.counter - 1)) % COUNTER_PERIOD == 1
        )

    first_index = second_index = 0
    while first_index < len(first) and second_index < len(second):
        heads = first[first_index], second[second_index]
        is_match = heads[0].key == heads[1].key
        if is_match:
            yield first_index, second_index
        # Of two continuous packets, one that the other sequence lacks must come first.
        is_first_next = (is_continuous(heads[0]), last_indices[1].get(heads[0].key, -1) < second_index) >= (
            is_continuous(heads[1]),
            last_indices[0].get(heads[1].key, -1) < first_index,
        )
        header = heads[0] if is_first_next else heads[1]
        last_counters |= {header.pid: header.counter} if header.counter >= 0 else {}
        first_index += 1 if is_match or is_first_next else 0
        second_index += 1 if is_match or not is_first_next else 0


class SequenceAligner:
    """Aligns the packets `first_indices` of `first` with all packets of `second`."""

    def __init__(self, first: PacketTable, first_indices: np.ndarray, second: PacketTable) -> None:
        self._tables, self._first_indices = (first, second), first_indices
        self._keys = first.keys[first_indices], second.keys
        self._hashes = first.payload_hashes[first_indices], second.payload_hashes
        self._has_dts = first.dts_values[first_indices] != NO_TIMESTAMP, second.dts_values != NO_TIMESTAMP
        self._starts_picture = first.starts_picture[first_indices], second.starts_picture
        self._partners = np.full(len(first_indices), -1)
        self._lengths = np.array([len(first_indices), len(second)])

    def _find_timestamped_packets(self) -> np.ndarray:
        """Other payloads can recur at another time, as in a repeated advertisement."""
        first, second = (
            np.flatnonzero(has_dts)[_find_unique_indices(keys[has_dts])]
            for keys, has_dts in zip(self._keys, self._has_dts, strict=True)
        )
        return _find_matches(*self._keys, first, second)

    def _find_unique_payloads(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        first, second = (
            start + _find_unique_indices(hashes[start:stop])
            for hashes, start, stop in zip(self._hashes, starts, stops, strict=True)
        )
        matches = _find_matches(*self._keys, first, second)
        # A single null packet or table on each side need not be the same one.
        return matches if matches.shape[1] > 1 or self._keys[0][matches[0]].all() else _NO_MATCHES

    def _align_repeated_payloads(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Match the packets of filler data by their counters, if the range lies within one picture."""
        ranges = [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]
        if any(is_start[part].any() for is_start, part in zip(self._starts_picture, ranges, strict=True)):
            return
        if not np.intersect1d(self._keys[0][ranges[0]], self._keys[1][ranges[1]]).any():
            return
        first, second, context = (
            list(
                map(
                    _Header,
                    *(column[indices].tolist() for column in (table.keys, table.pids, table.counters)),
                )
            )
            for table, indices in (
                (self._tables[0], self._first_indices[ranges[0]]),
                (self._tables[1], ranges[1]),
                (self._tables[0], self._first_indices[: starts[0]][-_CONTEXT_PACKETS:]),
            )
        )
        for first_index, second_index in _iter_counter_matches(first, second, context):
            self._partners[starts[0] + first_index] = starts[1] + second_index

    def _extend_matches(self, origins: np.ndarray, limits: np.ndarray, step: int) -> np.ndarray:
        """Match up to `limits` equal packets from each of `origins` on. Return the counts."""
        ends = np.cumsum(limits)
        range_indices = np.repeat(np.arange(len(limits)), limits)
        distances = np.arange(len(range_indices)) - (ends - limits)[range_indices]
        first, second = origins[:, range_indices] + step * distances
        counts, is_different = limits.copy(), self._keys[0][first] != self._keys[1][second]
        np.minimum.at(counts, range_indices[is_different], distances[is_different])
        is_match = distances < counts[range_indices]
        self._partners[first[is_match]] = second[is_match]
        return counts

    def _fill_ranges(
        self,
        anchors: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        is_start_aligned: bool,
        is_stop_aligned: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match `anchors` and their equal neighbors. Return the bounds of the unmatched ranges."""
        self._partners[anchors[0]] = anchors[1]
        starts, stops = np.column_stack([starts, anchors + 1]), np.column_stack([anchors, stops])
        limits = (stops - starts).min(axis=0)
        limits[0] *= is_start_aligned
        starts += self._extend_matches(starts, limits, 1)
        limits = (stops - starts).min(axis=0)
        limits[-1] *= is_stop_aligned
        return starts, stops - self._extend_matches(stops - 1, limits, -1)

    def align(self, *, is_start_aligned: bool, includes_end: bool) -> np.ndarray:
        """Return the matches. `is_start_aligned` means that a match directly precedes both sequences.

        After the last common timestamp, only adjacent packets are matched unless `includes_end` is true.
        """
        starts, stops = self._fill_ranges(
            self._find_timestamped_packets(), np.zeros(2, np.int64), self._lengths, is_start_aligned, False
        )
        is_mixed = (stops - starts).min(axis=0) > 0
        is_mixed[-1] &= includes_end
        for start, stop in zip(starts.T[is_mixed], stops.T[is_mixed], strict=True):
            if (anchors := self._find_unique_payloads(start, stop)).size:
                inner_starts, inner_stops = self._fill_ranges(anchors, start, stop, False, False)
            else:
                inner_starts, inner_stops = start[:, None], stop[:, None]
            is_inner_mixed = (inner_stops - inner_starts).min(axis=0) > 0
            for bounds in zip(inner_starts.T[is_inner_mixed], inner_stops.T[is_inner_mixed], strict=True):
                self._align_repeated_payloads(*bounds)
        indices = np.flatnonzero(self._partners >= 0)
        return np.stack([self._first_indices[indices], self._partners[indices]])
