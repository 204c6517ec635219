"""Parse and decode row and column parity packets (SMPTE 2022-1, RFC 6015)."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from streamconceal.transport.rtp.packets import RTP_VERSION, SEQUENCE_PERIOD, RtpPacket

# The RTP header's first two bytes, and the FEC header. The RTP flags are parity bits, and imply no fields.
_HEADERS = struct.Struct("!BB10xHHB3sIBBBx")
# The marker and payload type, the timestamp and the payload length, as the prefix of a packet's bit string.
_PROTECTED_FIELDS = struct.Struct("!BIH")
_EXTENSION_FLAG, _DIRECTION_FLAG, _MARKER_FLAG = 0x80, 0x40, 0x80
MAX_MATRIX_SIZE = 1024
FEC_PORT_OFFSETS = (2, 4)
"""The ports of the column and the row packets, relative to the media port."""
# SMPTE 2022-1 allows 100 packets per matrix, in up to 20 columns.
_DEFAULT_SPAN = 2 * 100 + 20
_MAX_VERSIONS = 4
_MAX_EQUATIONS, _MAX_RETRIED_EQUATIONS = 96, 25


class FecPacket(NamedTuple):
    """The XOR of `packet_count` packets, whose sequence numbers rise from `base_sequence` by `step`."""

    base_sequence: int
    step: int
    packet_count: int
    bit_string: bytes

    @property
    def is_row(self) -> bool:
        return self.step == 1

    @property
    def span(self) -> int:
        """The maximum number of packets from the start of the matrix until this packet is sent."""
        return (2 * self.packet_count + 1) * self.step


def parse_fec(datagram: bytes) -> FecPacket | None:
    """Return the XOR parity packet in `datagram`, or None if it has none."""
    if len(datagram) <= _HEADERS.size:
        return None
    flags, marker, base, length, payload_type, mask, timestamp, fec_type, step, count = _HEADERS.unpack_from(
        datagram
    )
    if (
        flags >> 6 != RTP_VERSION
        or not payload_type & _EXTENSION_FLAG
        or any(mask)
        or fec_type & ~_DIRECTION_FLAG
        or not 0 < step * count <= MAX_MATRIX_SIZE
    ):
        return None
    fields = _PROTECTED_FIELDS.pack(marker & _MARKER_FLAG | payload_type & 0x7F, timestamp, length)
    return FecPacket(base, step, count, fields + datagram[_HEADERS.size :])


def _pack_bits(packet: RtpPacket) -> int:
    """Return the bit string of `packet`. As a little-endian integer, it needs no padding."""
    fields = _PROTECTED_FIELDS.pack(
        packet.marker << 7 | packet.payload_type, packet.timestamp, len(packet.payload)
    )
    return int.from_bytes(fields + packet.payload, "little")


class _Equation(NamedTuple):
    unknowns: int
    """A bit mask of missing packets."""
    bits: int
    """The XOR of their bit strings."""


def _solve_equations(equations: Sequence[_Equation]) -> dict[int, int] | None:
    """Return the bits of each determined unknown by its mask, or None if `equations` are inconsistent.

    Gauss-Jordan elimination finds every packet that alternating row and column passes find, and also a packet
    that links two loss patterns at which they stop.
    """
    rows: dict[int, _Equation] = {}
    for unknowns, bits in equations:
        for pivot, row in rows.items():
            if unknowns & pivot:
                unknowns, bits = unknowns ^ row.unknowns, bits ^ row.bits
        if not unknowns:
            if bits:
                return None
            continue
        new_pivot = unknowns & -unknowns
        for pivot, row in rows.items():
            if row.unknowns & new_pivot:
                rows[pivot] = _Equation(row.unknowns ^ unknowns, row.bits ^ bits)
        rows[new_pivot] = _Equation(unknowns, bits)
    return {pivot: row.bits for pivot, row in rows.items() if row.unknowns == pivot}


class FecDecoder:
    """A decoder that does no arithmetic until a packet is missing. All sequence numbers are extended.

    `get_packet` returns a received packet, and `is_plausible` validates a recovered one.
    """

    def __init__(
        self,
        ssrc: int,
        get_packet: Callable[[int], RtpPacket | None],
        is_plausible: Callable[[RtpPacket], bool],
    ) -> None:
        self._ssrc, self._get_packet, self._is_plausible = ssrc, get_packet, is_plausible
        self._packets_by_base: dict[int, list[FecPacket]] = {}
        self._templates: dict[bool, FecPacket] = {}
        """By `is_row`, a packet with the current dimensions. One corrupt header does not change them."""
        self._last_dimensions: dict[bool, tuple[int, int]] = {}

    @property
    def span(self) -> int:
        """The number of later packets after which all parity packets for a packet have been sent."""
        return self._templates[False].span if False in self._templates else _DEFAULT_SPAN

    def add_packet(self, base_sequence: int, packet: FecPacket) -> None:
        dimensions = packet.step, packet.packet_count
        if self._last_dimensions.get(packet.is_row, dimensions) == dimensions:
            self._templates[packet.is_row] = packet
        self._last_dimensions[packet.is_row] = dimensions
        versions = self._packets_by_base.setdefault(base_sequence, [])
        if len(versions) < _MAX_VERSIONS and packet not in versions:
            versions.append(packet)

    def discard_packets(self, base_sequence: int) -> None:
        self._packets_by_base.pop(base_sequence, None)

    def iter_packets(self) -> Iterator[FecPacket]:
        return (packet for versions in self._packets_by_base.values() for packet in versions)

    def recover_packets(self, sequence: int) -> dict[int, RtpPacket | None]:
        """Return the missing packet `sequence` and those in its equations; None if undetermined."""
        missing_sequences, equations = self._build_equations(sequence)
        solution = self._find_solution(missing_sequences, equations)
        if solution is None:
            # A parity packet is corrupt. A packet is certain if all valid solutions without one agree on it.
            solutions = [
                self._find_solution(missing_sequences, [*equations[:index], *equations[index + 1 :]])
                for index in range(len(equations) if len(equations) <= _MAX_RETRIED_EQUATIONS else 0)
            ]
            item_sets = [set(solution.items()) for solution in solutions if solution is not None]
            solution = dict(set.intersection(*item_sets)) if item_sets else {}
        return {missing: solution.get(missing) for missing in missing_sequences}

    def _iter_groups(self, sequence: int) -> Iterator[tuple[range, FecPacket]]:
        for _, step, count, _ in self._templates.values():
            for base in range(sequence, sequence - step * count, -step):
                for packet in self._packets_by_base.get(base, ()):
                    if (packet.step, packet.packet_count) == (step, count):
                        yield range(base, base + step * count, step), packet

    def _build_equations(self, first_sequence: int) -> tuple[list[int], list[_Equation]]:
        """Search breadth-first from `first_sequence`. Bit N of a mask stands for the Nth missing packet."""
        missing_sequences, masks = [first_sequence], {first_sequence: 1}
        equations: dict[FecPacket, _Equation] = {}
        for missing_sequence in missing_sequences:
            for group, fec_packet in self._iter_groups(missing_sequence):
                if fec_packet in equations or len(equations) == _MAX_EQUATIONS:
                    continue
                unknowns, bits = 0, int.from_bytes(fec_packet.bit_string, "little")
                for sequence in group:
                    if packet := self._get_packet(sequence):
                        bits ^= _pack_bits(packet)
                        continue
                    if sequence not in masks:
                        masks[sequence] = 1 << len(masks)
                        missing_sequences.append(sequence)
                    unknowns |= masks[sequence]
                equations[fec_packet] = _Equation(unknowns, bits)
        return missing_sequences, list(equations.values())

    def _find_solution(
        self, missing_sequences: Sequence[int], equations: Sequence[_Equation]
    ) -> dict[int, RtpPacket] | None:
        """Return the determined packets, or None if `equations` are inconsistent or give invalid ones."""
        if (bits_by_mask := _solve_equations(equations)) is None:
            return None
        packets = {}
        for mask, bits in bits_by_mask.items():
            sequence = missing_sequences[mask.bit_length() - 1]
            data = bits.to_bytes(max(-(-bits.bit_length() // 8), _PROTECTED_FIELDS.size), "little")
            marker_and_type, timestamp, length = _PROTECTED_FIELDS.unpack_from(data)
            packet = RtpPacket(
                marker_and_type & 0x7F,
                sequence % SEQUENCE_PERIOD,
                timestamp,
                self._ssrc,
                bool(marker_and_type & _MARKER_FLAG),
                data[_PROTECTED_FIELDS.size :].ljust(length, b"\0"),
            )
            max_size = max(len(template.bit_string) for _, template in self._iter_groups(sequence))
            is_length_valid = len(packet.payload) == length <= max_size - _PROTECTED_FIELDS.size
            if not is_length_valid or not self._is_plausible(packet):
                return None
            packets[sequence] = packet
        return packets
