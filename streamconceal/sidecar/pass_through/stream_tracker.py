"""Follow the losses, the videos and the clock of a multiplex, from its headers only."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from streamconceal.errors import InputError
from streamconceal.files.window.messages import TimedPackets
from streamconceal.sidecar.pass_through.key_frames import KeyFrameTracker
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TS_PACKET_SIZE, Loss, LossCause
from streamconceal.transport.ts.demuxer import Demuxer, ValidPackets
from streamconceal.transport.ts.packetizer import NULL_PID, SYSTEM_CLOCK_RATE, compute_pcr_delta, read_pcrs
from streamconceal.transport.ts.packets import read_pids
from streamconceal.transport.ts.pcr_gaps import detect_short_intervals
from streamconceal.transport.ts.psi import VIDEO_CODECS

# Reordered datagrams step back by less than this, and a PCR that is ahead of its arrival by more is a jump.
_MAX_STEP_BACK_SECONDS, _MAX_CLOCK_LEAD_SECONDS = 0.3, 1.0
_CLOCK_TIMEOUT_SECONDS = 0.5
_PCR_HISTORY_COUNT = 32
# A multiplex without null packets for this long has a variable rate.
_MAX_NULL_INTERVAL_SECONDS = 10.0
_RECENT_TIME_COUNT = 1 << 12


class TimedLoss(NamedTuple):
    start_time: float
    end_time: float
    """The arrival times of the packets before and after the loss."""
    loss: Loss | None
    """None if only the packet count of a PCR interval shows it."""


class _Pcr(NamedTuple):
    packet_index: int
    time: float
    value: int


class StreamTracker:
    def __init__(self, programme_number: int | None) -> None:
        self._programme_number = programme_number
        self.videos: dict[int, KeyFrameTracker] = {}
        """The unscrambled videos to repair, by PID."""
        self.restart_times = deque[float](maxlen=64)
        """The times of the discontinuities, which no window includes."""
        self._clock_pid: int | None = None
        self._pcrs: list[_Pcr] = []
        self._packet_count, self._times = 0, np.zeros(0)
        """The number of packets so far, and the arrival times of the most recent ones."""
        self._demuxer = self._create_demuxer()
        self._codecs: dict[int, str] = {}
        self._last_null_time = -math.inf

    def _create_demuxer(self) -> Demuxer:
        return Demuxer(TS_PACKET_SIZE, None, None, offset=self._packet_count * TS_PACKET_SIZE)

    @property
    def programme_numbers(self) -> list[int]:
        return sorted(self._demuxer.psi_parser.pmt_pids)

    def feed(self, block: TimedPackets) -> list[TimedLoss]:
        """Return the losses that `block` reveals. The counters after a discontinuity are not losses."""
        losses, start, first_index, interval_count = [], 0, self._packet_count, 0
        for pcr in self._read_clock(block):
            if self._pcrs and _is_discontinuity(self._pcrs[-1], pcr):
                stop = pcr.packet_index - first_index
                losses += self._scan(block.select_range(start, stop))
                # The new sender's tables precede its first PCR.
                new_losses = [loss for loss in losses if loss.end_time > self._pcrs[-1].time]
                self.restart_times.append(min([pcr.time, *(loss.end_time for loss in new_losses)]))
                self._demuxer, start = self._create_demuxer(), stop
                self._pcrs.clear()
            self._pcrs.append(pcr)
            interval_count += 1
        losses += self._scan(block.select_range(start))
        losses += self._find_short_intervals(interval_count)
        del self._pcrs[:-_PCR_HISTORY_COUNT]
        return losses

    def _read_clock(self, block: TimedPackets) -> list[_Pcr]:
        indices, values = read_pcrs(block.packets)
        headers = block.packets[indices, :4]
        pids = np.where(headers[:, 1] & 0x80, -1, read_pids(headers)).tolist()
        valid_pids = [pid for pid in pids if pid >= 0]
        is_clock_stopped = not self._pcrs or block.times[-1] - self._pcrs[-1].time > _CLOCK_TIMEOUT_SECONDS
        if is_clock_stopped and valid_pids and self._clock_pid not in valid_pids:
            self._clock_pid = valid_pids[0]
            self._pcrs.clear()
        return [
            _Pcr(self._packet_count + index, float(block.times[index]), value)
            for index, value, pid in zip(indices.tolist(), values.tolist(), pids, strict=True)
            if pid == self._clock_pid
        ]

    def _find_short_intervals(self, new_count: int) -> list[TimedLoss]:
        """Find the losses of a multiple of 16 packets in the last `new_count` PCR intervals."""
        if not new_count or self._last_null_time < self._pcrs[0].time - _MAX_NULL_INTERVAL_SECONDS:
            return []
        indices, times, values = np.array(self._pcrs).T
        intervals = detect_short_intervals(np.diff(indices), compute_pcr_delta(values[1:], values[:-1]))
        return [
            TimedLoss(times[interval], times[interval + 1], None)
            for interval in intervals.tolist()
            if interval >= len(times) - 1 - new_count
        ]

    def _get_times(self, offsets: np.ndarray) -> np.ndarray:
        return self._times.take(
            offsets // TS_PACKET_SIZE - self._packet_count + len(self._times), mode="clip"
        )

    def _scan(self, block: TimedPackets) -> list[TimedLoss]:
        if not len(block.times):
            return []
        self._times = np.concatenate([self._times[-_RECENT_TIME_COUNT:], block.times])
        self._packet_count += len(block.times)
        try:
            events = list(self._demuxer.scan(block.packets.tobytes()))
        except InputError:
            # The limit of streams also counts those of earlier PMT versions.
            self._demuxer = self._create_demuxer()
            return []
        self._update_codecs()
        losses, gap_times = [], defaultdict[int | None, list[float]](list)
        for event in events:
            if isinstance(event, ValidPackets):
                self._add_video_packets(event, gap_times)
                if (event.pids == NULL_PID).any():
                    self._last_null_time = float(block.times[-1])
                continue
            start_time, end_time = self._get_times(np.array([event.offset - 1, event.offset + event.size]))
            losses.append(TimedLoss(float(start_time), float(end_time), event))
            if event.cause == LossCause.CONTINUITY:
                gap_times[event.pid].append(float(end_time))
        return losses

    def _update_codecs(self) -> None:
        parser = self._demuxer.psi_parser
        if not parser.programmes:
            return
        self._codecs = {
            pid: VIDEO_CODECS[stream_type]
            for number, programme in parser.programmes.items()
            if self._programme_number in (None, number) and parser.is_in_pat(number)
            for pid, stream_type in programme.stream_types.items()
            if stream_type in VIDEO_CODECS
        }
        self.videos = {
            pid: video for pid, video in self.videos.items() if self._codecs.get(pid) == video.codec
        }

    def _add_video_packets(self, event: ValidPackets, gap_times: dict[int | None, list[float]]) -> None:
        is_readable = (event.headers[:, 3] & 0x90 == 0x10) & ~event.is_duplicate
        for pid, codec in self._codecs.items():
            indices = np.flatnonzero(is_readable & (event.pids == pid))
            if len(indices):
                times = self._get_times(event.offsets[indices])
                if pid not in self.videos:
                    self.videos[pid] = KeyFrameTracker(codec)
                self.videos[pid].add_packets(event.packets[indices], times, gap_times.pop(pid, []))

    def find_session(self, time: float) -> tuple[float, float]:
        """Return the times of the discontinuities before and after `time`."""
        return (
            max((restart for restart in self.restart_times if restart <= time), default=-math.inf),
            min((restart for restart in self.restart_times if restart > time), default=math.inf),
        )


def _is_discontinuity(previous: _Pcr, pcr: _Pcr) -> bool:
    seconds = compute_pcr_delta(pcr.value, previous.value) / SYSTEM_CLOCK_RATE
    max_seconds = min(MAX_OUTAGE_SECONDS, pcr.time - previous.time + _MAX_CLOCK_LEAD_SECONDS)
    return not -_MAX_STEP_BACK_SECONDS <= seconds <= max_seconds
