"""Turn a remultiplexed window into a patch that continues the original's counters and pacing."""

import numpy as np

from streamconceal.files.window.messages import Patch, TimedPackets
from streamconceal.transport.ts.packetizer import (
    NULL_PID,
    PID_COUNT,
    compute_pcr_delta,
    read_pcrs,
    shift_continuity_counters,
)
from streamconceal.transport.ts.packets import SYNC_BYTE, read_pids

_NO_COUNTER = -1


def _read_last_counters(packets: np.ndarray) -> np.ndarray:
    """Return the last continuity counter of each PID, or _NO_COUNTER."""
    pids = read_pids(packets)
    is_counted = (packets[:, 0] == SYNC_BYTE) & (packets[:, 1] < 0x80) & (pids != NULL_PID)
    counted_pids, indices = np.unique(pids[is_counted][::-1], return_index=True)
    counters = np.full(PID_COUNT, _NO_COUNTER)
    counters[counted_pids] = packets[is_counted, 3][::-1][indices] & 0x0F
    return counters


def _compute_counter_offsets(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where((first == _NO_COUNTER) | (second == _NO_COUNTER), 0, first - second).astype(np.uint8)


def _align_counters(output: np.ndarray, original: np.ndarray, start: int) -> np.ndarray:
    """Return `output`, whose counters start from 0, as the continuation of `original[:start]`."""
    previous_counters = _read_last_counters(original[:start])
    first_offsets = _compute_counter_offsets(
        _read_last_counters(original[::-1]), _read_last_counters(output[::-1])
    )
    offsets = np.where(previous_counters == _NO_COUNTER, first_offsets, previous_counters + 1)
    return shift_continuity_counters(output, offsets.astype(np.uint8))


def _count_equal_packets(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the common prefix. Null packets are equal regardless of their content."""
    count = min(len(first), len(second))
    first, second = first[:count], second[:count]
    are_null = (read_pids(first) == NULL_PID) & (read_pids(second) == NULL_PID)
    return int(np.append((first == second).all(axis=1) | are_null, False).argmin())


def _interpolate_times(packets: np.ndarray, original: TimedPackets) -> np.ndarray:
    """Give each PCR of `packets` the time that its value has in `original`, and space the others evenly."""
    anchor_indices, anchor_times = np.array([0, len(packets) - 1]), original.times[[0, -1]]
    original_indices, original_pcrs = read_pcrs(original.packets)
    if len(original_indices):
        pids = read_pids(original.packets[original_indices])
        clock_pid = np.bincount(pids).argmax()
        original_indices, original_pcrs = (
            original_indices[pids == clock_pid],
            original_pcrs[pids == clock_pid],
        )
        indices, pcrs = read_pcrs(packets)
        is_clock = read_pids(packets[indices]) == clock_pid
        original_ticks, ticks = (
            compute_pcr_delta(values, int(original_pcrs[0])) for values in (original_pcrs, pcrs[is_clock])
        )
        pcr_times = np.interp(ticks, np.maximum.accumulate(original_ticks), original.times[original_indices])
        anchor_indices = np.insert(anchor_indices, 1, indices[is_clock])
        anchor_times = np.insert(anchor_times, 1, pcr_times)
    return np.interp(np.arange(len(packets)), anchor_indices, np.maximum.accumulate(anchor_times))


def build_patch(
    original: TimedPackets, start: int, output: np.ndarray, backlog_count: int, packet_ticks: float
) -> Patch | None:
    """Return the patch for `output`, which replaces `original` from `start`, or None if they are equal.

    The packets before the first change and after the last one keep their content and their times.
    """
    packets = np.concatenate([original.packets[:start], _align_counters(output, original.packets, start)])
    counter_offsets = _compute_counter_offsets(
        _read_last_counters(packets), _read_last_counters(original.packets)
    )
    packets, backlog = np.split(packets, [len(packets) - backlog_count])
    prefix_count = _count_equal_packets(packets, original.packets)
    if prefix_count == len(packets) == len(original.packets) and not backlog_count:
        return None
    renumbered = shift_continuity_counters(original.packets[prefix_count:], counter_offsets)
    suffix_count = _count_equal_packets(packets[prefix_count:][::-1], renumbered[::-1])
    changed, suffix_start = (
        slice(prefix_count, len(packets) - suffix_count),
        len(original.times) - suffix_count,
    )
    time_limits = original.times.take([prefix_count - 1, suffix_start], mode="clip")
    content = TimedPackets(
        np.concatenate([packets[changed], renumbered[suffix_start - prefix_count :]]),
        np.concatenate(
            [_interpolate_times(packets, original)[changed].clip(*time_limits), original.times[suffix_start:]]
        ),
    )
    return Patch(prefix_count, content, counter_offsets, backlog, packet_ticks)
