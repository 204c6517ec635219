"""Detect lost and duplicate packets from continuity counters (ISO/IEC 13818-1, 2.4.3.3)."""

from typing import NamedTuple

import numpy as np

from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.packets import read_payload_offsets

# Networks duplicate whole datagrams, and the copy follows within a few datagrams.
_HISTORY_PACKETS = 28


class ContinuityResult(NamedTuple):
    missing_counts: np.ndarray
    """The number of packets lost before each packet, modulo 16."""
    is_duplicate: np.ndarray
    previous_offsets: np.ndarray


def has_discontinuity_indicator(packets: np.ndarray) -> np.ndarray:
    return (packets[:, 3] & 0x20 != 0) & (packets[:, 4] > 0) & (packets[:, 5] & 0x80 != 0)


def _is_duplicate(packet: np.ndarray, earlier_packets: np.ndarray) -> bool:
    """Return whether an earlier packet has the same counter and payload. The PCR may differ."""
    start = read_payload_offsets(packet[None])[0]
    return bool(
        (
            (earlier_packets[:, 3] == packet[3]) & (earlier_packets[:, start:] == packet[start:]).all(axis=1)
        ).any()
    )


class ContinuityChecker:
    """The continuity counter state of one PID."""

    def __init__(self) -> None:
        self._recent_packets = np.empty((0, TS_PACKET_SIZE), np.uint8)
        self._recent_offsets = np.empty(0, np.int64)
        """The last _HISTORY_PACKETS packets, for duplicate detection."""
        self._last_counter: int | None = None

    def check(
        self, packets: np.ndarray, indices: np.ndarray, headers: np.ndarray, offsets: np.ndarray
    ) -> ContinuityResult:
        """Check the PID's packets that have a payload or a discontinuity indicator.

        `indices` selects them from `packets`. `headers` and `offsets` have one entry per index.
        """
        counters, is_discontinuity = headers[:, 3].astype(np.int64), has_discontinuity_indicator(headers)
        last_counter = counters[0] - 1 if self._last_counter is None else self._last_counter
        missing_counts = np.where(is_discontinuity, 0, (np.diff(counters, prepend=last_counter) - 1) & 0x0F)
        is_duplicate = np.zeros(len(indices), bool)
        all_offsets = np.concatenate([self._recent_offsets, offsets])
        for gap_index in np.flatnonzero(missing_counts).tolist():
            if is_duplicate[gap_index] or (gap_index and is_duplicate[gap_index - 1]):
                continue
            index = gap_index
            while index < len(indices) and (
                step := (counters[index] - (counters[gap_index - 1] if gap_index else last_counter) - 1)
                & 0x0F
            ):
                history_index = len(self._recent_offsets) + index
                window_start = min(
                    int(np.searchsorted(all_offsets, offsets[index] - _HISTORY_PACKETS * TS_PACKET_SIZE)),
                    history_index - 1,
                )
                earlier_packets = np.concatenate(
                    [
                        self._recent_packets[window_start:],
                        packets[indices[max(window_start - len(self._recent_packets), 0) : index]],
                    ]
                )
                if not _is_duplicate(packets[indices[index]], earlier_packets):
                    break
                is_duplicate[index], missing_counts[index], index = True, 0, index + 1
            if index < len(indices):
                missing_counts[index] = 0 if is_discontinuity[index] else step
        if not is_duplicate.all():
            self._last_counter = int(counters[~is_duplicate][-1])
        previous_offsets = np.concatenate(
            [self._recent_offsets[-1:] if len(self._recent_offsets) else offsets[:1], offsets[:-1]]
        )
        self._recent_packets = np.concatenate([self._recent_packets, packets[indices[-_HISTORY_PACKETS:]]])[
            -_HISTORY_PACKETS:
        ]
        self._recent_offsets = all_offsets[-_HISTORY_PACKETS:]
        return ContinuityResult(missing_counts, is_duplicate, previous_offsets)
