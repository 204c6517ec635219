"""Buffer one RTP sequence, and fill its gaps from other paths, retransmissions and FEC."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.transport.model import TICKS_PER_SECOND, RecoverySource
from streamconceal.transport.rtp.fec import MAX_MATRIX_SIZE, FecDecoder, FecPacket
from streamconceal.transport.rtp.packets import (
    MAX_DROPOUT,
    SEQUENCE_PERIOD,
    TIMESTAMP_PERIOD,
    OrderedPacket,
    RtpPacket,
)
from streamconceal.transport.rtp.protection import BACKUP_PATH
from streamconceal.transport.ts.packets import is_ts_payload

# A copy with a lower rank replaces one with a higher rank. The rank of a received packet is its path.
_RETRANSMISSION_RANK, _FEC_RANK = 1000, 1001
_RECOVERY_SOURCES = {
    0: None,
    _RETRANSMISSION_RANK: RecoverySource.RETRANSMISSION,
    _FEC_RANK: RecoverySource.FEC,
}
# A quarter of the sequence period, so that a sequence number is unambiguous.
_CAPACITY = 1 << 14
_MAX_TIMESTAMP_DISTANCE = 30 * TICKS_PER_SECOND
_MIN_COMPARED_PACKETS, _MAX_COMPARED_PACKETS, _MIN_EQUAL_FRACTION = 4, 32, 0.75
_MAX_ADJACENT_DISTANCE, _MAX_CONFLICTS = 32, 8


class _Entry(NamedTuple):
    packet: RtpPacket
    rank: int
    arrival_time: float


def _is_equal(packet: RtpPacket, other: RtpPacket) -> bool:
    """Compare the content. The SSRCs of two paths may differ (RFC 7198)."""
    return packet.timestamp == other.timestamp and packet.payload == other.payload


class PacketWindow:
    """The recent packets of one sequence, by extended sequence number."""

    def __init__(self, first_packet: RtpPacket) -> None:
        self._entries: dict[int, _Entry] = {}
        self._next_sequence, self._highest_sequence = first_packet.sequence, first_packet.sequence - 1
        self._newest_packet = self._reference_packet = first_packet
        self._arrivals: list[tuple[float, int]] = []
        """A heap of arrival times and sequence numbers, which determine the output times."""
        self._skews: dict[int, float] = {}
        """The seconds by which each path trails the fastest one."""
        self._is_ts_by_payload_type: dict[int, bool] = {}
        self._fec_decoder = FecDecoder(first_packet.ssrc, self._get_packet, self._is_plausible)
        self._unrecoverable_sequences: set[int] = set()
        self._has_started = False
        self._missing_count = 0
        self._conflict_times = defaultdict[int, list[float]](list)
        """By path, the arrival times of the consecutive packets that differed from those of a lower path."""
        self.is_verified = False
        """Whether a path below `BACKUP_PATH` carries this sequence."""

    @property
    def oldest_arrival_time(self) -> float:
        """The time from which the delay of the next packet counts, or infinity if there is none."""
        return self._arrivals[0][0] if self._arrivals else math.inf

    @property
    def is_fec_pending(self) -> bool:
        """Whether the sender may still send parity packets that protect the next packet."""
        return self._highest_sequence <= self._next_sequence + self._fec_decoder.span

    @property
    def is_full(self) -> bool:
        return self._highest_sequence - self._next_sequence >= _CAPACITY

    def _unwrap_sequence(self, sequence: int) -> int:
        return self._highest_sequence + wrap_difference(sequence - self._highest_sequence, SEQUENCE_PERIOD)

    def append_packet(self, packet: RtpPacket, path: int, now: float) -> bool:
        """Add `packet` and return True if it directly follows the highest one. This is the fast path."""
        sequence = self._highest_sequence + 1
        if (
            packet.sequence != sequence % SEQUENCE_PERIOD
            or packet.payload_type not in self._is_ts_by_payload_type
        ):
            return False
        self._entries[sequence] = _Entry(packet, path, now)
        self._highest_sequence, self._newest_packet = sequence, packet
        heapq.heappush(self._arrivals, (now - self._skews.get(path, 0), sequence))
        self._unrecoverable_sequences.clear()
        return True

    def _get_packet(self, sequence: int) -> RtpPacket | None:
        return entry.packet if (entry := self._entries.get(sequence)) else None

    def _is_plausible(self, packet: RtpPacket) -> bool:
        is_ts = self._is_ts_by_payload_type.get(packet.payload_type)
        distance = min(
            abs(wrap_difference(packet.timestamp - other.timestamp, TIMESTAMP_PERIOD))
            for other in (self._reference_packet, self._newest_packet)
        )
        return (
            is_ts is not None
            and distance <= _MAX_TIMESTAMP_DISTANCE
            and (not is_ts or not packet.payload or is_ts_payload(packet.payload))
        )

    def is_missing(self, sequence: int) -> bool:
        """Return whether the packet with the 16-bit `sequence` would fill a gap that is not output yet."""
        sequence = self._unwrap_sequence(sequence)
        return self._next_sequence <= sequence <= self._highest_sequence and sequence not in self._entries

    def is_continued_by(self, packet: RtpPacket, path: int, *, is_in_range: bool) -> bool:
        """Return whether `packet` is of this sequence. `is_in_range` compares it with its predecessor."""
        entry = self._entries.get(self._unwrap_sequence(packet.sequence))
        if entry and (entry.rank == path or not is_in_range):
            return _is_equal(entry.packet, packet)
        return is_in_range or (self.is_missing(packet.sequence) and self._is_plausible(packet))

    def add_packet(self, packet: RtpPacket, path: int, now: float) -> None:
        self.is_verified |= path < BACKUP_PATH
        if packet.payload and packet.payload_type not in self._is_ts_by_payload_type:
            self._is_ts_by_payload_type[packet.payload_type] = is_ts_payload(packet.payload)
        self._add_entry(_Entry(packet, path, now))

    def add_retransmission(self, packet: RtpPacket, now: float) -> None:
        sequence = self._unwrap_sequence(packet.sequence)
        min_sequence = self._next_sequence - _MAX_ADJACENT_DISTANCE
        if min_sequence <= sequence <= self._highest_sequence + _MAX_ADJACENT_DISTANCE and (
            self._is_plausible(packet)
        ):
            self._add_entry(_Entry(packet, _RETRANSMISSION_RANK, now))

    def add_fec_packet(self, packet: FecPacket) -> bool:
        """Add `packet` if it protects packets of this window, and return whether it does."""
        base = self._unwrap_sequence(packet.base_sequence)
        if not self._next_sequence - MAX_MATRIX_SIZE < base <= self._highest_sequence + MAX_DROPOUT:
            return False
        self._fec_decoder.add_packet(base, packet)
        self._unrecoverable_sequences.clear()
        return True

    def _add_entry(self, entry: _Entry) -> None:
        packet, rank, now = entry
        sequence = self._unwrap_sequence(packet.sequence)
        previous = self._entries.get(sequence)
        if previous and rank != previous.rank and max(rank, previous.rank) < _RETRANSMISSION_RANK:
            self._compare_copies(previous, entry)
        if (previous and previous.rank <= rank) or (self._has_started and sequence < self._next_sequence):
            return
        self._entries[sequence] = entry
        self._unrecoverable_sequences.clear()
        if sequence > self._highest_sequence or (not previous and rank in self._skews):
            # Subtracting the skew keeps the output timing when the faster path fails.
            heapq.heappush(self._arrivals, (now - self._skews.get(rank, 0), sequence))
        if sequence > self._highest_sequence:
            self._highest_sequence, self._newest_packet = sequence, packet
        elif sequence < self._next_sequence:
            self._next_sequence = sequence

    def _compare_copies(self, first: _Entry, second: _Entry) -> None:
        copy = first if first.rank > second.rank else second
        if _is_equal(first.packet, second.packet):
            if copy.arrival_time >= self._conflict_times.get(copy.rank, [math.inf])[0]:
                del self._conflict_times[copy.rank]
            skew = second.arrival_time - first.arrival_time
            self._skews[first.rank], self._skews[second.rank] = max(-skew, 0), max(skew, 0)
        else:
            self._conflict_times[copy.rank].append(copy.arrival_time)

    def remove_diverged_paths(self) -> list[int]:
        """Return the paths that carry another sequence now, and remove their packets since it started."""
        paths = [path for path, times in self._conflict_times.items() if len(times) >= _MAX_CONFLICTS]
        for path in paths:
            start_time = self._conflict_times.pop(path)[0]
            self._entries = {
                sequence: entry
                for sequence, entry in self._entries.items()
                if entry.rank != path or entry.arrival_time < start_time
            }
        return paths

    def is_same_sequence(self, other: "PacketWindow", *, is_final: bool) -> bool:
        """Return whether `other` has copies of these packets. With `is_final`, less evidence suffices."""
        shift = self._unwrap_sequence(other._highest_sequence) - other._highest_sequence
        highest_common = min(self._highest_sequence, other._highest_sequence + shift)
        results = []
        for sequence in range(highest_common, highest_common - MAX_MATRIX_SIZE // 4, -1):
            if (packet := self._get_packet(sequence)) and (copy := other._get_packet(sequence - shift)):
                results.append(_is_equal(packet, copy))
                if len(results) == _MAX_COMPARED_PACKETS:
                    break
        if len(results) >= (1 if is_final else _MIN_COMPARED_PACKETS):
            return sum(results) >= _MIN_EQUAL_FRACTION * len(results)
        lowest_common = max(self._next_sequence, other._next_sequence + shift)
        return (
            is_final
            and self._newest_packet.ssrc == other._newest_packet.ssrc
            and lowest_common - highest_common <= _MAX_ADJACENT_DISTANCE
            and self._is_plausible(other._reference_packet)
        )

    def merge(self, other: "PacketWindow") -> None:
        shift = self._unwrap_sequence(other._highest_sequence) - other._highest_sequence
        arrivals = [*self._arrivals, *((time, sequence + shift) for time, sequence in other._arrivals)]
        for entry in other._entries.values():
            self._add_entry(entry)
        for packet in other._fec_decoder.iter_packets():
            self.add_fec_packet(packet)
        self._arrivals = sorted(arrivals)
        self._is_ts_by_payload_type = other._is_ts_by_payload_type | self._is_ts_by_payload_type
        self.is_verified |= other.is_verified

    def pop_packets(self, max_arrival_time: float, min_waiting_time: float) -> Iterator[OrderedPacket]:
        """Yield the packets that arrived by `max_arrival_time`, and those that precede them.

        A gap before a packet that arrived after `min_waiting_time` waits for parity packets that are pending.
        """
        while self._arrivals:
            arrival_time, last_sequence = self._arrivals[0]
            if arrival_time > max_arrival_time and not self.is_full:
                return
            can_wait = arrival_time > min_waiting_time
            if not self._has_started:
                if can_wait and self.is_fec_pending:
                    return
                self._recover_first_packets()
            while self._next_sequence <= last_sequence:
                if not self._ensure_packet(self._next_sequence) and can_wait and self.is_fec_pending:
                    return
                if ordered_packet := self._advance():
                    yield ordered_packet
            heapq.heappop(self._arrivals)

    def flush(self) -> Iterator[OrderedPacket]:
        """Yield all packets at the end of the sequence, including lost last ones that FEC restores."""
        yield from self.pop_packets(math.inf, math.inf)
        while self._ensure_packet(self._next_sequence) and (ordered_packet := self._advance()):
            self._highest_sequence = self._next_sequence - 1
            yield ordered_packet

    def _recover_first_packets(self) -> None:
        """Extend the start without a gap, because the packets before a receiver joins are not lost."""
        while True:
            self._next_sequence -= 1
            if not self._ensure_packet(self._next_sequence):
                break
        self._next_sequence += 1
        self._has_started = True

    def _ensure_packet(self, sequence: int) -> bool:
        """Return whether the packet `sequence` is present, after trying to recover it by FEC."""
        if sequence not in self._entries and sequence not in self._unrecoverable_sequences:
            for missing_sequence, packet in self._fec_decoder.recover_packets(sequence).items():
                if packet is None:
                    self._unrecoverable_sequences.add(missing_sequence)
                elif missing_sequence >= self._next_sequence:
                    self._entries[missing_sequence] = _Entry(packet, _FEC_RANK, 0)
        return sequence in self._entries

    def _advance(self) -> OrderedPacket | None:
        entry = self._entries.get(self._next_sequence)
        self._next_sequence += 1
        self._entries.pop(self._next_sequence - MAX_MATRIX_SIZE, None)
        self._fec_decoder.discard_packets(self._next_sequence - MAX_MATRIX_SIZE)
        if entry is None:
            self._missing_count += 1
            return None
        missing_count, self._missing_count, self._reference_packet = self._missing_count, 0, entry.packet
        source = _RECOVERY_SOURCES.get(entry.rank, RecoverySource.SECOND_PATH)
        return OrderedPacket(entry.packet, missing_count, False, source)
