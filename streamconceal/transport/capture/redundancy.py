"""Collect evidence that a flow of a capture duplicates, retransmits or protects an RTP source."""

from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.transport.capture.datagrams import Address, UdpDatagram
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.rtp.fec import FEC_PORT_OFFSETS, FecPacket, parse_fec
from streamconceal.transport.rtp.packets import SEQUENCE_PERIOD, TIMESTAMP_PERIOD, RtpPacket, parse_rtp
from streamconceal.transport.rtp.retransmission import unwrap_retransmission

_MAX_FINGERPRINTS, _MAX_SOURCES = 1 << 16, 512
_MIN_DUPLICATE_COUNT = 16
_MAX_TESTED_PACKETS, _MIN_MATCH_FRACTION = 32, 0.25
_SEQUENCES_PER_BLOCK = 64
_FIRST_UNASSIGNED_PAYLOAD_TYPE = 35

Flow = tuple[Address, Address]
"""A sender and a destination."""


class SourceKey(NamedTuple):
    sender: Address
    destination: Address
    ssrc: int | None
    """None for plain MPEG-TS."""


@dataclass
class _SourceHistory:
    last_packet: RtpPacket
    packet_count: int = 0
    timestamps: dict[int, int] = field(default_factory=dict)
    """The latest timestamp in each block of sequence numbers."""
    duplicate_counts: Counter[SourceKey] = field(default_factory=Counter)
    """The number of packets that each source had delivered before this one did."""
    retransmitted_sequences: defaultdict[SourceKey, set[int]] = field(
        default_factory=lambda: defaultdict(set)
    )

    def is_near(self, packet: RtpPacket) -> bool:
        """Return whether this source had about the timestamp of `packet` at about its sequence number."""
        return any(
            abs(wrap_difference(packet.timestamp - self.timestamps[block], TIMESTAMP_PERIOD))
            <= 2 * TICKS_PER_SECOND
            for shift in (0, -_SEQUENCES_PER_BLOCK, _SEQUENCES_PER_BLOCK)
            if (block := (packet.sequence + shift) % SEQUENCE_PERIOD // _SEQUENCES_PER_BLOCK)
            in self.timestamps
        )


@dataclass
class _FecHistory:
    packet_count: int = 0
    match_counts: Counter[SourceKey] = field(default_factory=Counter)


class RedundancyProbe:
    def __init__(self) -> None:
        self._sources: dict[SourceKey, _SourceHistory] = {}
        self._sources_by_fingerprint = OrderedDict[int, SourceKey]()
        self._fec_flows = defaultdict[Flow, _FecHistory](_FecHistory)

    def add_datagram(self, datagram: UdpDatagram) -> None:
        if fec_packet := parse_fec(datagram.payload):
            self._add_fec_packet(datagram, fec_packet)
        elif packet := parse_rtp(datagram.payload):
            self._add_rtp_packet(SourceKey(datagram.sender, datagram.destination, packet.ssrc), packet)

    def _add_fec_packet(self, datagram: UdpDatagram, packet: FecPacket) -> None:
        history = self._fec_flows[datagram.sender, datagram.destination]
        history.packet_count += 1
        if history.packet_count <= _MAX_TESTED_PACKETS:
            for key, source in self._sources.items():
                lag = wrap_difference(source.last_packet.sequence - packet.base_sequence, SEQUENCE_PERIOD)
                if key.sender[0] == datagram.sender[0] and abs(lag) <= packet.span + _SEQUENCES_PER_BLOCK:
                    history.match_counts[key] += 1

    def _add_rtp_packet(self, key: SourceKey, packet: RtpPacket) -> None:
        if (history := self._sources.get(key)) is None:
            if len(self._sources) == _MAX_SOURCES:
                # A quarter of all random data parses as RTP, each datagram with another SSRC.
                for evicted_key in sorted(self._sources, key=self._get_eviction_rank)[: _MAX_SOURCES // 2]:
                    del self._sources[evicted_key]
            history = self._sources[key] = _SourceHistory(packet)
        history.last_packet, history.packet_count = packet, history.packet_count + 1
        history.timestamps[packet.sequence // _SEQUENCES_PER_BLOCK] = packet.timestamp
        fingerprint = hash((packet.sequence, packet.timestamp, packet.payload))
        if first_source := self._sources_by_fingerprint.get(fingerprint):
            history.duplicate_counts[first_source] += 1
        else:
            self._sources_by_fingerprint[fingerprint] = key
            if len(self._sources_by_fingerprint) > _MAX_FINGERPRINTS:
                self._sources_by_fingerprint.popitem(last=False)
        if (
            history.packet_count <= _MAX_TESTED_PACKETS
            and packet.payload_type >= _FIRST_UNASSIGNED_PAYLOAD_TYPE
        ):
            self._match_retransmission(key, history, packet)

    def _get_eviction_rank(self, key: SourceKey) -> tuple[bool, int]:
        return bool(self._sources[key].retransmitted_sequences), self._sources[key].packet_count

    def _match_retransmission(self, key: SourceKey, history: _SourceHistory, packet: RtpPacket) -> None:
        if original := unwrap_retransmission(packet, packet.payload_type):
            for other_key, other in self._sources.items():
                if (
                    other.packet_count > 1
                    and other_key != key
                    and other.last_packet.payload_type != packet.payload_type
                    and other.is_near(original)
                ):
                    history.retransmitted_sequences[other_key].add(original.sequence)

    def is_fec_flow(self, flow: Flow, datagram_count: int) -> bool:
        return flow in self._fec_flows and 2 * self._fec_flows[flow].packet_count > datagram_count

    def is_duplicate(self, key: SourceKey, other_key: SourceKey) -> bool:
        """Return whether two sources have equal packets or, for equal keys, whether one repeats them."""
        if key not in self._sources or other_key not in self._sources:
            return False
        source, other = self._sources[key], self._sources[other_key]
        count = source.duplicate_counts[other_key] + other.duplicate_counts[key]
        return count >= min(_MIN_DUPLICATE_COUNT, source.packet_count / 2, other.packet_count / 2)

    def find_retransmissions(self, original_key: SourceKey) -> dict[SourceKey, int]:
        """Return the payload type of each source that retransmits packets of `original_key`."""
        return {
            key: source.last_packet.payload_type
            for key, source in self._sources.items()
            if len(source.retransmitted_sequences.get(original_key, ()))
            >= _MIN_MATCH_FRACTION * min(source.packet_count, _MAX_TESTED_PACKETS)
        }

    def find_protected_sources(self, flow: Flow, candidates: list[SourceKey]) -> list[SourceKey]:
        """Return the sources that the FEC `flow` protects, by its port or else by its sequence numbers."""
        history, (host, port) = self._fec_flows[flow], flow[1]
        min_count = _MIN_MATCH_FRACTION * min(history.packet_count, _MAX_TESTED_PACKETS)
        for offset in FEC_PORT_OFFSETS:
            if keys := [key for key in candidates if key.destination == (host, port - offset)]:
                return keys
        matches = [key for key in candidates if history.match_counts[key] >= min_count]
        return [key for key in matches if key.destination[0] == host] or matches
