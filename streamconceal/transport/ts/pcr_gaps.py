"""Detect lost packets in a constant-bit-rate multiplex from the byte counts between its PCRs."""

from collections.abc import Iterable, Iterator

import numpy as np

from streamconceal.transport.model import Fragment
from streamconceal.transport.ts.index import TsIndex, unwrap_pcrs

_MIN_INTERVAL_COUNT = 8
_MIN_REGULAR_FRACTION = 0.8
_TOLERANCE_PACKETS = 2
# The continuity counters reveal a loss of fewer than 16 packets.
_MIN_MISSING_PACKETS = 16 - _TOLERANCE_PACKETS


def detect_short_intervals(packet_counts: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """Return the indices of the PCR intervals that lack packets, or none if the bit rate is variable."""
    if len(durations) < _MIN_INTERVAL_COUNT:
        return np.zeros(0, int)
    durations = durations.clip(1)
    missing_counts = durations * np.median(packet_counts / durations) - packet_counts
    is_constant_rate = np.mean(abs(missing_counts) <= _TOLERANCE_PACKETS) >= _MIN_REGULAR_FRACTION
    return np.flatnonzero(is_constant_rate & (missing_counts >= _MIN_MISSING_PACKETS))


def find_short_pcr_intervals(index: TsIndex) -> list[tuple[int, int]]:
    """Return the byte ranges between PCRs that lack packets."""
    pcrs = max(index.pcrs.values(), key=len, default=None)
    if pcrs is None:
        return []
    intervals = detect_short_intervals(np.diff(pcrs.offsets) / index.stride, np.diff(unwrap_pcrs(pcrs)))
    offsets = pcrs.offsets.tolist()
    return [(offsets[interval], offsets[interval + 1]) for interval in intervals]


def mark_short_pcr_intervals(fragments: Iterable[Fragment], index: TsIndex) -> Iterator[Fragment]:
    """Yield `fragments`, with `suspected_gap_offset` set on the first one after each short interval."""
    intervals = find_short_pcr_intervals(index)[::-1]
    for fragment in fragments:
        while intervals and intervals[-1][1] <= fragment.offset:
            start, _ = intervals.pop()
            if fragment.suspected_gap_offset is None:
                fragment.suspected_gap_offset = start
        yield fragment
