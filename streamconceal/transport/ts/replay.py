"""Detect the sections of a transport stream that a sender transmitted again after it reconnected.

A section is a replay only if its video repeats the timestamps and the bytes that precede it, and the stream
then continues where it was interrupted. A loop does not continue, and a splice has other bytes.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from streamconceal.transport.declared_loss import Replay
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE, Fragment
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.timestamps import compute_pts_delta
from streamconceal.transport.ts.demuxer import Demuxer

_MAX_REPLAY_TICKS = 60 * TICKS_PER_SECOND
_MAX_RESUME_TICKS = TICKS_PER_SECOND
# A sender can reconnect again during a replay, which then has more PES packets than the original.
_MAX_REPETITIONS = 4
_PREFIX_SIZE = 64


class TimedUnits(NamedTuple):
    """The offsets and the raw timestamps of the PES packets of one PID that have a timestamp."""

    offsets: np.ndarray
    timestamps: np.ndarray


@dataclass
class _Payload:
    """The data from one timestamp to the next, up to the first gap."""

    offset: int
    timestamp: int
    prefix: bytes = b""
    size: int = 0
    has_gap: bool = False
    checksum: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def add_fragment(self, fragment: Fragment) -> None:
        if not self.has_gap:
            self.prefix += fragment.data[: _PREFIX_SIZE - len(self.prefix)]
            self.size += len(fragment.data)
            self.checksum.update(fragment.data)


def _iter_repetitions(timestamps: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the indices at which an original starts, its repetition starts, and new timestamps resume."""
    order = np.argsort(timestamps, kind="stable")
    is_repeated = np.diff(timestamps[order]) == 0
    distances = np.zeros(len(timestamps), np.int64)
    distances[order[1:][is_repeated]] = np.diff(order)[is_repeated]
    resume = 0
    for index in np.flatnonzero((distances > 0) & (np.diff(distances, prepend=0) != 0)).tolist():
        first = index - int(distances[index])
        duration = abs(compute_pts_delta(timestamps[index - 1], timestamps[index]))
        if index < resume or duration > _MAX_REPLAY_TICKS:
            continue
        times = compute_pts_delta(
            timestamps[first : index + _MAX_REPETITIONS * (index - first + 1)], timestamps[first]
        )
        steps = times[index - first :] - times[: index - first].max()
        count = int((steps > 0).argmax())
        if count and steps[count] <= _MAX_RESUME_TICKS:
            resume = index + count
            yield min(first, int((np.arange(index, resume) - distances[index:resume]).min())), index, resume


def _read_payloads(
    recording: RandomAccessInput, stride: int, pid: int, units: TimedUnits, indices: range
) -> list[_Payload]:
    payloads = [_Payload(int(units.offsets[index]), int(units.timestamps[index])) for index in indices]
    start, end = payloads[0].offset, int(units.offsets[indices.stop])
    demuxer = Demuxer(stride, None, (pid, ""), declared_losses=recording.declared_losses, offset=start)
    # The packet at `end` reveals a gap in the last payload, and the framer needs the packets after it.
    for chunk in recording.iter_chunks(start, end + 4 * stride):
        for fragment in demuxer.feed(chunk, end + 1):
            if isinstance(fragment, Fragment):
                previous, current = np.searchsorted(units.offsets, [fragment.offset, fragment.offset + 1])
                if fragment.follows_gap and previous > indices.start:
                    payloads[previous - 1 - indices.start].has_gap = True
                if current <= indices.stop:
                    payloads[current - 1 - indices.start].add_fragment(fragment)
    return payloads


def _is_replay(original: list[_Payload], repetition: list[_Payload]) -> bool:
    originals = {payload.timestamp: payload for payload in original}
    # The reconnect truncates the last payload of the original, or appends unrelated bytes to it.
    *complete_payloads, last = original
    has_loss, match_count = any(payload.has_gap for payload in complete_payloads), 0
    for payload in repetition:
        counterpart = originals.get(payload.timestamp)
        if counterpart is None:
            if not has_loss:
                return False
        elif counterpart is last:
            is_longer = last.has_gap and not payload.has_gap and payload.size >= last.size
            match_count += is_longer and payload.prefix.startswith(last.prefix)
        elif not (payload.has_gap or counterpart.has_gap):
            if payload.checksum.digest() != counterpart.checksum.digest():
                return False
            match_count += 1
    return match_count > 0


def _select_bounds(original: list[_Payload], repetition: list[_Payload]) -> tuple[int, int] | None:
    """Return the offsets of one payload in both copies, such that removing the bytes between them retains
    every timestamp of `original` and the smallest number of gaps.
    """
    indices = {payload.timestamp: index for index, payload in enumerate(repetition)}
    original_gaps, repeated_gaps = (
        [0, *accumulate(payload.has_gap for payload in payloads)] for payloads in (original, repetition)
    )
    candidates, next_index = [], len(repetition)
    for original_index in reversed(range(len(original))):
        index = indices.get(original[original_index].timestamp, next_index)
        if index >= next_index:
            break
        gap_count, next_index = original_gaps[original_index] - repeated_gaps[index], index
        candidates.append((gap_count, original[original_index].offset, repetition[index].offset))
    return min(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _build_replay(
    recording: RandomAccessInput, units_by_pid: Mapping[int, TimedUnits], start: int, end: int, margin: int
) -> Replay | None:
    """Return the replay from `start` to `end`, or None if another PID has new content there.

    Both copies lie within `margin` bytes of that range.
    """
    bounds_by_pid = {}
    for pid, (offsets, timestamps) in units_by_pid.items():
        low, first, stop, high = np.searchsorted(offsets, [start - margin, start, end, end + margin])
        retained = np.concatenate([timestamps[low:first], timestamps[stop:high]])
        if np.count_nonzero(~np.isin(timestamps[first:stop], retained)) > (stop - first) / 2 + 1:
            return None
        if first > low and len(matches := np.flatnonzero(timestamps[first:high] == timestamps[first - 1])):
            bounds_by_pid[pid] = int(offsets[first - 1]), int(offsets[first + matches[-1]])
    # A sender that multiplexes the replay again has other counters, and interleaves the PIDs differently.
    verbatim_pids = {
        pid
        for pid, (first, stop) in bounds_by_pid.items()
        if stop - first == end - start
        and recording.read(first, TS_PACKET_SIZE) == recording.read(stop, TS_PACKET_SIZE)
    }
    bounds_by_pid = {
        pid: bounds for pid, bounds in bounds_by_pid.items() if bounds[1] - bounds[0] != end - start
    }
    return Replay(start, end, verbatim_pids, bounds_by_pid)


def find_replays(
    recording: RandomAccessInput,
    stride: int,
    units_by_pid: Mapping[int, TimedUnits],
    video_pids: Iterable[int],
) -> list[Replay]:
    """Return the replays in input order. They do not overlap."""
    candidates = []
    for pid in video_pids:
        units = units_by_pid[pid]
        for first, reconnect, resume in _iter_repetitions(units.timestamps):
            payloads = _read_payloads(recording, stride, pid, units, range(first, resume))
            copies = payloads[: reconnect - first], payloads[reconnect - first :]
            if _is_replay(*copies) and (bounds := _select_bounds(*copies)):
                margin = int(units.offsets[resume] - units.offsets[first])
                if replay := _build_replay(recording, units_by_pid, *bounds, margin):
                    candidates.append(replay)
    replays: list[Replay] = []
    for replay in sorted(candidates, key=lambda candidate: candidate.start):
        if not replays or replay.start >= replays[-1].end:
            replays.append(replay)
    return replays
