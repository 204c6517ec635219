"""Merge the paths of one RTP stream (SMPTE 2022-7), and route its FEC packets and retransmissions.

A path gets a new window whenever its sender restarts. Windows with equal packets are merged, so packets of
different sequences are never mixed, even if the paths restart at different times.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.transport.rtp.fec import FecPacket
from streamconceal.transport.rtp.packets import (
    MAX_DROPOUT,
    MAX_MISORDER,
    SEQUENCE_PERIOD,
    OrderedPacket,
    RtpPacket,
)
from streamconceal.transport.rtp.protection import RecoveryDelay
from streamconceal.transport.rtp.window import PacketWindow

_MAX_WINDOWS, _MAX_UNASSIGNED_FEC_PACKETS = 8, 1024
_MERGE_INTERVAL_SECONDS = 0.02


@dataclass
class _Path:
    window: PacketWindow | None = None
    last_sequence: int = 0
    probation_packet: RtpPacket | None = None
    unassigned_fec_packets: deque[FecPacket] = field(
        default_factory=lambda: deque(maxlen=_MAX_UNASSIGNED_FEC_PACKETS)
    )
    """The packets that may protect a source that has not taken over yet."""


class RecoveryBuffer:
    """A buffer that outputs each packet once, `delay` after its first copy was due."""

    def __init__(self, delay: RecoveryDelay, *, is_video: bool) -> None:
        self._delay, self._is_video = delay, is_video
        self._paths = defaultdict[int, _Path](_Path)
        self._windows: list[PacketWindow] = []
        self._active_window: PacketWindow | None = None
        self._is_restart = False
        self._last_merge_time = -math.inf

    def add_packet(self, path_index: int, packet: RtpPacket, now: float) -> None:
        path = self._paths[path_index]
        if path.window and path.window.append_packet(packet, path_index, now):
            path.last_sequence, path.probation_packet = packet.sequence, None
            return
        distance = wrap_difference(packet.sequence - path.last_sequence, SEQUENCE_PERIOD)
        is_in_range = -MAX_MISORDER <= distance <= MAX_DROPOUT
        if path.window is None:
            path.window = self._create_window(path, packet)
        elif not path.window.is_continued_by(packet, path_index, is_in_range=is_in_range):
            # Two consecutive packets of another sequence are a restart (RFC 3550, A.1).
            previous, path.probation_packet = path.probation_packet, packet
            if not previous or (packet.sequence - previous.sequence) % SEQUENCE_PERIOD != 1:
                return
            path.window = self._create_window(path, previous)
            path.window.add_packet(previous, path_index, now)
        path.last_sequence, path.probation_packet = packet.sequence, None
        path.window.add_packet(packet, path_index, now)
        for index in path.window.remove_diverged_paths():
            self.restart_path(index)

    def restart_path(self, path_index: int) -> None:
        self._paths[path_index].window = None

    def _create_window(self, path: _Path, packet: RtpPacket) -> PacketWindow:
        self._windows.append(window := PacketWindow(packet))
        while path.unassigned_fec_packets:
            window.add_fec_packet(path.unassigned_fec_packets.popleft())
        return window

    def add_fec_packet(self, path_index: int, packet: FecPacket) -> None:
        path = self._paths[path_index]
        if not path.window or not path.window.add_fec_packet(packet):
            path.unassigned_fec_packets.append(packet)

    def add_retransmission(self, path_index: int, packet: RtpPacket, now: float) -> None:
        if window := self._paths[path_index].window:
            window.add_retransmission(packet, now)

    def is_missing(self, sequence: int) -> bool:
        """Return whether the first path's packet `sequence` is lost, and can still be used."""
        window = self._paths[0].window
        return window is not None and window.is_missing(sequence)

    def is_verified_path(self, path_index: int) -> bool:
        window = self._paths[path_index].window
        return window is not None and window.is_verified

    def expire(self, now: float) -> Iterator[OrderedPacket]:
        """Yield the packets that are due at `now`, which is infinite at the end of the input."""
        if len(self._windows) > 1 and abs(now - self._last_merge_time) >= _MERGE_INTERVAL_SECONDS:
            self._last_merge_time = now
            self._merge_windows(is_final=now == math.inf)
        if not self._delay.is_final and self._is_video:
            self._measure_delay(now)
        due_time = now - self._delay.seconds
        while True:
            successor = self._find_successor(due_time)
            if active := self._active_window:
                # A sender that has ended sends no more parity packets.
                has_ended = successor or now == math.inf
                min_waiting_time = math.inf if has_ended else due_time - self._delay.fec_wait_seconds
                yield from self._mark_restart(active.pop_packets(due_time, min_waiting_time))
            if not successor or (
                active and active.oldest_arrival_time < math.inf and not self._is_overloaded
            ):
                break
            if self._merge_windows(is_final=True):
                continue
            if active:
                yield from self._mark_restart(active.flush())
            self._active_window, self._is_restart = successor, active is not None
            self._remove_unused_windows()
        if len(self._windows) > 1 or not self._active_window:
            # A successor may have to wait for the last packets of a slower path.
            self._discard_inactive_packets(due_time - self._delay.seconds)

    def flush(self) -> Iterator[OrderedPacket]:
        yield from self.expire(math.inf)
        if self._active_window:
            yield from self._mark_restart(self._active_window.flush())

    @property
    def _is_overloaded(self) -> bool:
        """Whether packets would be discarded although no path delivers the active sequence any more."""
        return not self._is_attached(self._active_window) and (
            len(self._windows) > _MAX_WINDOWS or any(window.is_full for window in self._windows)
        )

    def _is_attached(self, window: PacketWindow | None) -> bool:
        return any(path.window is window for path in self._paths.values())

    def _find_successor(self, due_time: float) -> PacketWindow | None:
        for window in self._windows:
            if window is self._active_window or not window.is_verified:
                continue
            is_forced = window.is_full or len(self._windows) > _MAX_WINDOWS
            if window.oldest_arrival_time < math.inf and (
                is_forced or window.oldest_arrival_time <= due_time
            ):
                return window
        return None

    def _measure_delay(self, now: float) -> None:
        window = next((window for window in self._windows if window.is_verified), None)
        if window:
            elapsed_seconds = now - window.oldest_arrival_time
            if not window.is_fec_pending or elapsed_seconds >= self._delay.seconds:
                self._delay.fit_to_matrix(elapsed_seconds)

    def _mark_restart(self, packets: Iterator[OrderedPacket]) -> Iterator[OrderedPacket]:
        for ordered_packet in packets:
            is_restart, self._is_restart = self._is_restart, False
            yield ordered_packet._replace(missing_count=0, is_restart=True) if is_restart else ordered_packet

    def _merge_windows(self, *, is_final: bool) -> bool:
        """Merge the windows that hold one sequence, and return whether there were any."""
        distinct_windows: list[PacketWindow] = []
        for window in sorted(self._windows, key=lambda window: window is not self._active_window):
            for target in distinct_windows:
                if target.is_same_sequence(window, is_final=is_final):
                    target.merge(window)
                    for path in self._paths.values():
                        path.window = target if path.window is window else path.window
                    break
            else:
                distinct_windows.append(window)
        has_merged, self._windows = len(distinct_windows) < len(self._windows), distinct_windows
        return has_merged

    def _discard_inactive_packets(self, max_arrival_time: float) -> None:
        for index, window in enumerate(reversed(self._windows)):
            if window is not self._active_window:
                is_excess = index > _MAX_WINDOWS
                deque(window.pop_packets(math.inf if is_excess else max_arrival_time, math.inf), maxlen=0)
        self._remove_unused_windows()

    def _remove_unused_windows(self) -> None:
        self._windows = [
            window
            for window in self._windows
            if window is self._active_window
            or window.oldest_arrival_time < math.inf
            or self._is_attached(window)
        ]
