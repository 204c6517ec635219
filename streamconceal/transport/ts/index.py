"""Index the offsets of PES packets, PCRs and losses in a transport stream, from its headers only."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from streamconceal.transport.declared_loss import Replay
from streamconceal.transport.model import TS_PACKET_SIZE, Loss, LossCause
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.timestamps import find_outliers, unwrap_timestamps
from streamconceal.transport.ts.demuxer import Demuxer, ValidPackets
from streamconceal.transport.ts.descriptors import get_audio_codec
from streamconceal.transport.ts.packetizer import PCR_PER_TICK, read_pcrs
from streamconceal.transport.ts.packets import PacketBatch
from streamconceal.transport.ts.pes import NO_TIMESTAMP, read_dts_values, remove_timestamps
from streamconceal.transport.ts.pid_ranges import PidRange, PsiTimeline, build_pid_ranges, probe_video_types
from streamconceal.transport.ts.psi import Programme
from streamconceal.transport.ts.reordering import restore_packet_order
from streamconceal.transport.ts.replay import TimedUnits, find_replays
from streamconceal.transport.ts.scrambling import ScrambledRuns

_SCAN_CHUNK_SIZE = 4 << 20


def scan_packets(
    recording: RandomAccessInput, stride: int, start: int = 0, end: int | None = None
) -> Iterator[ValidPackets | Loss]:
    demuxer = Demuxer(stride, None, None, declared_losses=recording.declared_losses, offset=start)
    for chunk in recording.iter_chunks(start, end, _SCAN_CHUNK_SIZE):
        yield from demuxer.scan(chunk)
    yield from demuxer.scan(None)


class TimestampSeries:
    """Raw stream timestamps with their byte offsets."""

    def __init__(self, parts: list[np.ndarray]) -> None:
        self.offsets, self.timestamps = np.concatenate([np.empty((2, 0), np.int64), *parts], axis=1)

    @classmethod
    def from_series(cls, parts: Sequence["TimestampSeries"]) -> "TimestampSeries":
        """Concatenate `parts`. The result is unwrapped as one series."""
        return cls([np.stack([part.offsets, part.timestamps]) for part in parts])

    def __len__(self) -> int:
        return len(self.offsets)

    def select_indices(self, indices: slice) -> "TimestampSeries":
        """Return the entries at `indices`, which keep their unwrapped timestamps."""
        series = TimestampSeries([np.stack([self.offsets[indices], self.timestamps[indices]])])
        series.unwrapped = self.unwrapped[indices]
        return series

    def select_range(self, start: int, end: int | None) -> "TimestampSeries":
        first, stop = np.searchsorted(self.offsets, [start, np.inf if end is None else end]).tolist()
        return self if stop - first == len(self) else self.select_indices(slice(first, stop))

    @cached_property
    def unwrapped(self) -> np.ndarray:
        """The timestamps without wraparounds and discontinuities. A missing one repeats its predecessor."""
        has_timestamp = self.timestamps != NO_TIMESTAMP
        unwrapped = (
            unwrap_timestamps(self.timestamps[has_timestamp])
            if has_timestamp.any()
            else np.zeros(1, np.int64)
        )
        return unwrapped[np.maximum(np.cumsum(has_timestamp) - 1, 0)]


class TsIndex:
    losses: list[Loss]

    def __init__(self, recording: RandomAccessInput, stride: int, progress: Callable[[int], None]) -> None:
        """Build the index. All later reads of `recording` skip replays, restore the packet order and
        omit corrupt audio timestamps.
        """
        self.stride = stride
        self._build(recording, progress)
        self.continuity_error_count = sum(loss.cause == LossCause.CONTINUITY for loss in self.losses)
        """The number of continuity errors before replays are removed and packets are reordered."""
        self.replays = self._find_replays(recording)
        if self.replays:
            recording.declared_losses = replace(recording.declared_losses, replays=self.replays)
            self._build(recording, progress)
        gaps = [loss.offset for loss in self.losses if loss.cause == LossCause.CONTINUITY]
        if reordering_losses := restore_packet_order(recording, stride, gaps):
            self._build(recording, progress)
            self.losses = sorted([*self.losses, *reordering_losses], key=lambda loss: loss.offset)
        self.patches = self._remove_corrupt_timestamps(recording)
        """The corrected packets, by offset."""
        recording.add_patches(self.patches)

    def _remove_corrupt_timestamps(self, recording: RandomAccessInput) -> dict[int, bytes]:
        """Return packets without the timestamps that readers would take for two discontinuities."""
        patches = {}
        for pid, ranges in self.pid_ranges.items():
            if not all(get_audio_codec(part.programme, pid) for part in ranges):
                continue
            series = self.unit_starts[pid]
            indices = np.flatnonzero(series.timestamps != NO_TIMESTAMP)
            outlier_indices = indices[find_outliers(series.timestamps[indices])]
            series.timestamps[outlier_indices] = NO_TIMESTAMP
            for offset in series.offsets[outlier_indices].tolist():
                patches[offset] = remove_timestamps(recording.read(offset, TS_PACKET_SIZE))
                self.losses.append(Loss(LossCause.TIMESTAMP, offset, pid=pid))
        self.losses.sort(key=lambda loss: loss.offset)
        return patches

    def _build(self, recording: RandomAccessInput, progress: Callable[[int], None]) -> None:
        self.losses = []
        self.packet_counts: Counter[int] = Counter()
        self.scrambled_counts: Counter[int] = Counter()
        self._duplicate_counts: Counter[int] = Counter()
        unit_starts: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        pcrs: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        probed_types: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        timeline, scrambled_runs = PsiTimeline(), ScrambledRuns(self.stride)
        for event in scan_packets(recording, self.stride):
            if isinstance(event, Loss):
                self.losses.append(event)
            else:
                self._add_packets(event, unit_starts, pcrs, probed_types)
                timeline.feed(PacketBatch(event.packets, event.offsets))
                scrambled_runs.add_packets(event)
                progress(int(event.offsets[-1]))
        # A mostly scrambled PID is encrypted. In another PID, the receiver failed to descramble some packets.
        self.losses += [
            loss for pid, runs in scrambled_runs.losses.items() if self.is_clear(pid) for loss in runs
        ]
        self.losses.sort(key=lambda loss: loss.offset)
        self.unit_starts = defaultdict(
            partial(TimestampSeries, []), {pid: TimestampSeries(parts) for pid, parts in unit_starts.items()}
        )
        """The start offset and the DTS of each PES packet or section, by PID."""
        self.pcrs = {pid: TimestampSeries(parts) for pid, parts in pcrs.items()}
        """The PCRs in 27 MHz ticks, by PID."""
        self.programmes: list[Programme] = timeline.parser.history
        self.psi_pids, self.removed_programmes = timeline.parser.pids, timeline.removed_programmes
        self.listings = dict(timeline.listings)
        self.pid_ranges: dict[int, list[PidRange]] = {}
        """The ranges of each PID that a PMT lists, in the order of the first listings."""
        for pid, listings in self.listings.items():
            if versions := {listing.start: listing.programme for listing in listings if listing.programme}:
                types = np.concatenate([np.zeros(0, np.int64), *probed_types[pid]])
                self.pid_ranges[pid] = build_pid_ranges(pid, versions, self.unit_starts[pid].offsets, types)

    def _find_replays(self, recording: RandomAccessInput) -> list[Replay]:
        units_by_pid = {}
        for pid, series in self.unit_starts.items():
            has_timestamp = series.timestamps != NO_TIMESTAMP
            units_by_pid[pid] = TimedUnits(series.offsets[has_timestamp], series.timestamps[has_timestamp])
        video_pids = [
            pid for pid, ranges in self.pid_ranges.items() if any(part.video_codec for part in ranges)
        ]
        # Without a PMT, any PID can be the video.
        return find_replays(recording, self.stride, units_by_pid, video_pids or list(units_by_pid))

    def _add_packets(
        self,
        valid_packets: ValidPackets,
        unit_starts: dict[int, list[np.ndarray]],
        pcrs: dict[int, list[np.ndarray]],
        probed_types: dict[int, list[np.ndarray]],
    ) -> None:
        packets, offsets, pids, headers, is_duplicate = valid_packets
        for counter, counted_pids in (
            (self.packet_counts, pids),
            (self.scrambled_counts, pids[headers[:, 3] >= 0x80]),
            (self._duplicate_counts, pids[is_duplicate]),
        ):
            counts = np.bincount(counted_pids)
            counter.update({int(pid): int(counts[pid]) for pid in np.flatnonzero(counts)})
        start_indices = np.flatnonzero(
            (headers[:, 1] & 0x40 != 0) & (headers[:, 3] & 0x10 != 0) & ~is_duplicate
        )
        video_types = probe_video_types(packets[start_indices])
        for pid in np.unique(pids[start_indices]).tolist():
            probed_types[pid].append(video_types[pids[start_indices] == pid])
        adaptation_indices = np.flatnonzero(headers[:, 3] & 0x20)
        with_pcr, values = read_pcrs(packets[adaptation_indices])
        for parts_by_pid, indices, timestamps in (
            (unit_starts, start_indices, read_dts_values(packets[start_indices])),
            (pcrs, adaptation_indices[with_pcr], values),
        ):
            pairs = np.stack([offsets[indices], timestamps])
            for pid in np.unique(pids[indices]).tolist():
                parts_by_pid[pid].append(pairs[:, pids[indices] == pid])

    @property
    def duplicate_count(self) -> int:
        """The number of duplicate packets in elementary streams. A table may never advance its counter."""
        return sum(self._duplicate_counts[pid] for pid in self.pid_ranges)

    def is_clear(self, pid: int) -> bool:
        return self.packet_counts[pid] > 2 * self.scrambled_counts[pid]

    @cached_property
    def clock(self) -> TimestampSeries | None:
        """The longest PCR series, joined with those of the PIDs that precede or follow it, if any."""
        parts: list[TimestampSeries] = []
        for series in sorted(self.pcrs.values(), key=len, reverse=True):
            first, last = series.offsets[[0, -1]]
            if len(series) > 1 and all(last < part.offsets[0] or first > part.offsets[-1] for part in parts):
                parts.append(series)
        return TimestampSeries.from_series(sorted(parts, key=lambda part: part.offsets[0])) if parts else None

    def remove_replays(self, offsets: np.ndarray) -> np.ndarray:
        """Return the offsets that `offsets` would have in an input without the replays."""
        if not self.replays:
            return offsets
        bounds = np.array([(replay.start, replay.end) for replay in self.replays])
        removed_sizes = np.repeat(np.cumsum([0, *np.diff(bounds).ravel()]), 2)[1:-1]
        return offsets - np.interp(offsets, bounds.ravel(), removed_sizes)

    @cached_property
    def _clock_seconds(self) -> tuple[np.ndarray, np.ndarray] | None:
        clock = self.clock
        return None if clock is None else (self.remove_replays(clock.offsets), unwrap_pcrs(clock) / 27e6)

    def interpolate_seconds(self, offsets: np.ndarray) -> np.ndarray | None:
        """Return the time at each of `offsets` on `clock`, or None if the stream has no clock."""
        points = self._clock_seconds
        return None if points is None else np.interp(self.remove_replays(offsets), *points)


def unwrap_pcrs(pcrs: TimestampSeries) -> np.ndarray:
    """Return `pcrs` without wraparounds and discontinuities."""
    ticks = TimestampSeries([np.stack([pcrs.offsets, pcrs.timestamps // PCR_PER_TICK])]).unwrapped
    return np.maximum.accumulate(ticks * PCR_PER_TICK + pcrs.timestamps % PCR_PER_TICK)
