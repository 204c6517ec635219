"""Find the PIDs and the positions at which two recordings have the same content, from bounded samples."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from streamconceal.transport.merge.packet_table import COUNTER_PERIOD, HASH_MULTIPLIER, PID_COUNT, PacketTable
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.packets import PacketBatch, iter_batches, read_pids
from streamconceal.transport.ts.pes import NO_TIMESTAMP

_MAX_SAMPLES_PER_PID = 1 << 15
_CHUNK_SIZE = 2 << 20
# Two audio tracks agree while both are silent, so equal content on different PIDs needs a clear majority.
_RENUMBERED_AGREEMENT_RATIO = 10
_SAMPLE_DTYPE = np.dtype(
    [("rank", "u8"), ("hash", "u8"), ("offset", "i8"), ("dts", "i8"), ("counter", "i1"), ("is_video", "?")]
)


class RecordingSummary:
    """The packet counts of a recording, and a sample of the packets that start a payload unit.

    The sample has the lowest ranks. A rank depends only on the packet, so recordings sample the same packets.
    """

    def __init__(self, recording: RandomAccessInput, stride: int) -> None:
        self.recording, self.stride = recording, stride
        self.packet_counts, self._scrambled_counts = np.zeros((2, PID_COUNT), np.int64)
        self.samples: defaultdict[int, np.ndarray] = defaultdict(lambda: np.empty(0, _SAMPLE_DTYPE))
        for batch in iter_batches(recording.iter_chunks(size=_CHUNK_SIZE), stride):
            self._add_batch(batch)
        for pid in self.samples:
            self._limit_samples(pid)

    @property
    def is_clear(self) -> np.ndarray:
        """A mask of the PIDs that are mostly unscrambled."""
        return self.packet_counts > 2 * self._scrambled_counts

    def _limit_samples(self, pid: int) -> None:
        samples = self.samples[pid]
        self.samples[pid] = samples[np.unique(samples["rank"], return_index=True)[1][:_MAX_SAMPLES_PER_PID]]

    def _add_batch(self, batch: PacketBatch) -> None:
        headers = batch.packets[:, :4].view(np.uint32).copy().view(np.uint8)
        pids, is_valid = read_pids(headers), headers[:, 1] < 0x80
        self.packet_counts += np.bincount(pids[is_valid], minlength=PID_COUNT)
        self._scrambled_counts += np.bincount(pids[is_valid & (headers[:, 3] >= 0x80)], minlength=PID_COUNT)
        is_start = is_valid & (headers[:, 1] & 0x40 != 0)
        table = PacketTable.from_packets(batch.packets[is_start], batch.offsets[is_start])
        has_dts, samples = table.dts_values != NO_TIMESTAMP, np.zeros(len(table), _SAMPLE_DTYPE)
        samples["rank"] = np.where(
            has_dts, table.dts_values.astype(np.uint64) * HASH_MULTIPLIER, table.payload_hashes
        )
        samples["hash"], samples["offset"] = table.payload_hashes, table.offsets
        samples["dts"], samples["counter"] = table.dts_values, table.counters
        samples["is_video"] = table.starts_picture
        for pid in np.unique(table.pids).tolist():
            self.samples[pid] = np.concatenate([self.samples[pid], samples[table.pids == pid]])
            if len(self.samples[pid]) > 2 * _MAX_SAMPLES_PER_PID:
                self._limit_samples(pid)


class Correspondence(NamedTuple):
    pid_map: np.ndarray
    """For each PID of the second recording, the first recording's PID with the same content, or -1."""
    counter_shifts: np.ndarray
    """For each PID of the second recording, the value to add to its continuity counters."""
    sync_points: np.ndarray
    """One row per SyncPoint, in the order of the first recording."""


class _Comparison(NamedTuple):
    """The samples of two PIDs that are equal, and the number that have equal timestamps but other bytes."""

    first: np.ndarray
    second: np.ndarray
    mismatch_count: int


def _compare_samples(first: np.ndarray, second: np.ndarray) -> _Comparison:
    _, first_indices, second_indices = np.intersect1d(first["rank"], second["rank"], True, True)
    first, second = first[first_indices], second[second_indices]
    is_equal = first["hash"] == second["hash"]
    return _Comparison(first[is_equal], second[is_equal], int(np.count_nonzero(~is_equal)))


def _has_timestamps(samples: np.ndarray) -> bool:
    return bool((samples["dts"] != NO_TIMESTAMP).any())


def _map_equal_pids(first: RecordingSummary, second: RecordingSummary) -> dict[int, tuple[int, _Comparison]]:
    matches = {}
    for pid in np.flatnonzero((first.packet_counts > 0) & (second.packet_counts > 0)).tolist():
        samples = first.samples[pid], second.samples[pid]
        comparison = _compare_samples(*samples)
        # A recorder may rewrite tables, so they need a match. Sparse subtitles may have no common packet.
        is_table = all(map(len, samples)) and not any(map(_has_timestamps, samples))
        if len(comparison.first) >= comparison.mismatch_count + is_table:
            matches[pid] = pid, comparison
    return matches


def _map_renumbered_pids(
    first: RecordingSummary, second: RecordingSummary
) -> dict[int, tuple[int, _Comparison]]:
    matches = {}
    candidates = {pid: samples for pid, samples in first.samples.items() if _has_timestamps(samples)}
    for second_pid, second_samples in sorted(second.samples.items()):
        for first_pid in sorted(candidates) if _has_timestamps(second_samples) else ():
            comparison = _compare_samples(candidates[first_pid], second_samples)
            if len(comparison.first) > _RENUMBERED_AGREEMENT_RATIO * comparison.mismatch_count:
                matches[second_pid] = first_pid, comparison
                del candidates[first_pid]
                break
    return matches


def find_correspondence(first: RecordingSummary, second: RecordingSummary) -> Correspondence | None:
    """Return None if the recordings have no video in common."""
    for map_pids in (_map_equal_pids, _map_renumbered_pids):
        pid_map, counter_shifts = np.full(PID_COUNT, -1), np.zeros(PID_COUNT, np.uint8)
        sync_points = np.empty((0, 4), np.int64)
        for second_pid, (first_pid, (samples, second_samples, _)) in map_pids(first, second).items():
            pid_map[second_pid] = first_pid
            # The repetitions of a table are equal, so only a packet with a timestamp shows a shift.
            shifts = (samples["counter"] - second_samples["counter"]) % COUNTER_PERIOD
            counter_shifts[second_pid] = shift = np.bincount(
                shifts[samples["dts"] != NO_TIMESTAMP], minlength=1
            ).argmax()
            columns = (
                samples["offset"],
                second_samples["offset"],
                np.full(len(samples), first_pid),
                samples["dts"],
            )
            rows = np.stack(columns, axis=1)[samples["is_video"] & (shifts == shift)]
            sync_points = np.concatenate([sync_points, rows])
        if len(sync_points):
            return Correspondence(pid_map, counter_shifts, sync_points[sync_points[:, 0].argsort()])
    return None
