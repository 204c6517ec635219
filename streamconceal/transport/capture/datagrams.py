"""Extract UDP datagrams from captured frames, through link-layer headers, tunnels and IP fragmentation.

dpkt's packet classes cannot be used here: they discard the raw bytes of an IP packet's first fragment.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from streamconceal.transport.capture.reassembly import IpReassembler
from streamconceal.transport.capture.records import Record

# EtherType values. `_IP` selects the IP version from the packet.
_IP, _IPV6, _ETHERNET, _PPP, _PPPOE, _MPLS = 0x0800, 0x86DD, 0x6558, 0x880B, 0x8864, 0x8847
_VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
_ERSPAN_HEADER_SIZES = {0x88BE: 8, 0x22EB: 12}
_PPP_IP_PROTOCOLS = (b"\x21", b"\x57")
# IP protocol numbers.
_TCP, _UDP, _IPV6_FRAGMENT, _GRE = 6, 17, 44, 47
_IP_TUNNEL_PROTOCOLS, _IPV6_OPTION_HEADERS = (4, 41), (0, 43, 60)
_VXLAN_PORTS = (4789, 8472)
_MAX_LAYERS = 32
_MAX_RECENT_DATAGRAMS = 256


class _LinkLayer(NamedTuple):
    header_size: int
    type_offset: int | None = None
    """The offset of the EtherType field. If there is none, the payload has the type `ether_type`."""
    ether_type: int = _IP


_LINK_LAYERS = {
    **dict.fromkeys((0, 108), _LinkLayer(4)),
    1: _LinkLayer(14, 12),
    **dict.fromkeys((9, 50), _LinkLayer(0, ether_type=_PPP)),
    51: _LinkLayer(0, ether_type=_PPPOE),
    **dict.fromkeys((12, 14, 101, 228, 229), _LinkLayer(0)),
    113: _LinkLayer(16, 14),
    276: _LinkLayer(20, 0),
}

Address = tuple[bytes, int]
"""An IP address and a UDP port."""


class UdpDatagram(NamedTuple):
    sender: Address
    destination: Address
    payload: bytes
    arrival_time: float


class _IpPacket(NamedTuple):
    source: bytes
    destination: bytes
    protocol: int
    payload: bytes


class DatagramExtractor:
    def __init__(self) -> None:
        self.unsupported_link_types: set[int] = set()
        self.has_tcp = False
        self.snapshot_length: int | None = None
        """The size of the largest frame that the capture truncated."""
        self._reassembler = IpReassembler()
        self._recent_datagrams: dict[tuple[Address, Address, bytes], tuple[int, bytes]] = {}
        """The interface and the link-layer header with which each datagram was captured."""

    def iter_datagrams(self, records: Iterable[Record]) -> Iterator[UdpDatagram]:
        """Yield the complete datagrams. A truncated datagram counts as lost."""
        for record in records:
            if (link_layer := _LINK_LAYERS.get(record.link_type)) is None:
                self.unsupported_link_types.add(record.link_type)
                continue
            header_size, type_offset, ether_type = link_layer
            header = record.frame[:header_size]
            if type_offset is not None:
                ether_type = _read_uint16(header, type_offset)
            datagram = self._parse_layers(ether_type, record.frame[header_size:], record)
            if datagram and not self._is_second_capture(datagram, (record.interface_index, header)):
                yield datagram

    def _is_second_capture(self, datagram: UdpDatagram, capture_point: tuple[int, bytes]) -> bool:
        """Return whether `datagram` was captured before on another interface, as on a bridge or a router."""
        first_capture_point = self._recent_datagrams.setdefault(datagram[:3], capture_point)
        if len(self._recent_datagrams) > _MAX_RECENT_DATAGRAMS:
            del self._recent_datagrams[next(iter(self._recent_datagrams))]
        return first_capture_point != capture_point

    def _parse_layers(self, ether_type: int, data: bytes, record: Record) -> UdpDatagram | None:
        for _ in range(_MAX_LAYERS):
            if not data:
                break
            if ether_type not in (_IP, _IPV6):
                ether_type, data = _remove_link_header(ether_type, data)
                continue
            source, destination, protocol, data = self._parse_ip(data, record)
            self.has_tcp |= protocol == _TCP
            if protocol == _GRE:
                ether_type, data = _remove_gre_header(data)
            elif protocol == _UDP and 8 <= (length := _read_uint16(data, 4)) <= len(data):
                port, payload = _read_uint16(data, 2), data[8:length]
                if port not in _VXLAN_PORTS or not _is_vxlan(payload):
                    return UdpDatagram(
                        (source, _read_uint16(data, 0)), (destination, port), payload, record.time
                    )
                ether_type, data = _ETHERNET, payload[8:]
            elif protocol not in _IP_TUNNEL_PROTOCOLS:
                break
        return None

    def _parse_ip(self, data: bytes, record: Record) -> _IpPacket:
        """Return the packet in `data`. Its payload is empty if it is truncated or fragments are missing."""
        version = data[0] >> 4
        # With segmentation offload, the IPv4 total length is 0.
        length = 40 + _read_uint16(data, 4) if version == 6 else _read_uint16(data, 2) or len(data)
        if version not in (4, 6) or length < 20:
            return _IpPacket(b"", b"", -1, b"")
        if length > len(data):
            self.snapshot_length = max(self.snapshot_length or 0, len(record.frame))
            return _IpPacket(b"", b"", -1, b"")
        if version == 4:
            packet = _IpPacket(data[12:16], data[16:20], data[9], data[4 * (data[0] & 0x0F) : length])
            identification, flags = data[4:6], _read_uint16(data, 6)
            offset, is_last = 8 * (flags & 0x1FFF), not flags & 0x2000
        else:
            protocol, payload = _remove_ipv6_options(data[6], data[40:length])
            if protocol != _IPV6_FRAGMENT or not payload:
                return _IpPacket(data[8:24], data[24:40], protocol, payload)
            packet = _IpPacket(data[8:24], data[24:40], payload[0], payload[8:])
            identification, flags = payload[4:8], _read_uint16(payload, 2)
            offset, is_last = flags & 0xFFF8, not flags & 1
        if not offset and is_last:
            return packet
        key = (record.interface_index, *packet[:3], identification)
        return packet._replace(
            payload=self._reassembler.add_fragment(key, offset, packet.payload, record.time, is_last=is_last)
        )


def _read_uint16(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 2])


def _is_vxlan(payload: bytes) -> bool:
    """Return whether the flags have a valid network identifier, and the last reserved byte is 0."""
    return len(payload) > 8 and payload[0] & 0x7F == 0x08 and payload[7] == 0


def _remove_ipv6_options(protocol: int, payload: bytes) -> tuple[int, bytes]:
    while protocol in _IPV6_OPTION_HEADERS and len(payload) >= 8:
        protocol, payload = payload[0], payload[8 * (payload[1] + 1) :]
    return protocol, payload


def _remove_link_header(ether_type: int, data: bytes) -> tuple[int, bytes]:
    """Return the type and the bytes of the payload of `data`. An unsupported layer has no payload."""
    if ether_type == _ETHERNET:
        return _read_uint16(data, 12), data[14:]
    if ether_type in _VLAN_TYPES:
        return _read_uint16(data, 2), data[4:]
    if ether_type == _PPPOE:
        return _PPP, data[6:]
    if ether_type == _MPLS:
        is_bottom_of_stack = _read_uint16(data, 2) & 0x100
        return _IP if is_bottom_of_stack else _MPLS, data[4:]
    if ether_type == _PPP:
        # The address and control bytes are optional, and so is a leading zero in the protocol field.
        data = data.removeprefix(b"\xff\x03").removeprefix(b"\0")
        return _IP, data[1:] if data.startswith(_PPP_IP_PROTOCOLS) else b""
    return ether_type, b""


def _remove_gre_header(data: bytes) -> tuple[int, bytes]:
    """Return the type and the bytes of the payload of a GRE packet (RFC 2890), also for port mirroring."""
    flags, ether_type = _read_uint16(data, 0), _read_uint16(data, 2)
    # The checksum, key, sequence number and acknowledgment number are optional.
    payload = data[4 + 4 * (flags & 0xB080).bit_count() :]
    if ether_type in _ERSPAN_HEADER_SIZES:
        # ERSPAN type I has neither a sequence number nor a header.
        has_header = flags & 0x1000 or ether_type != 0x88BE
        return _ETHERNET, payload[_ERSPAN_HEADER_SIZES[ether_type] if has_header else 0 :]
    return ether_type, payload
