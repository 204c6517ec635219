"""UDP addresses and sockets, unicast and multicast. The socket options are specific to Linux."""

import errno
import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.logs import log_warning

_RECEIVE_BUFFER_BYTES = 16 << 20
_MIN_RECEIVE_BUFFER_BYTES = 2 << 20
# Constants from <linux/in.h>, <linux/udp.h> and <linux/sockios.h> that the socket module does not define.
_MCAST_JOIN_GROUP, _MCAST_JOIN_SOURCE_GROUP, _IP_MULTICAST_ALL = 42, 46, 49
_SIOCGIFADDR = 0x8915
_UDP_SEGMENT, _MAX_SEGMENT_COUNT = 103, 32
_FFMPEG_OPTION_NAMES = {"localaddr": "interface", "sources": "source"}
# The parameters of FFmpeg's udp and rtp protocols, and the sidecar's. Any other name is probably misspelled.
_KNOWN_OPTIONS = {
    *("bitrate", "block", "broadcast", "buffer_size", "burst_bits", "connect", "dscp", "fec", "fifo_size"),
    *("interface", "local_port", "local_rtcpport", "local_rtpport", "localport", "localrtcpport"),
    *("localrtpport", "overrun_nonfatal", "pkt_size", "reuse", "reuse_socket", "rtcp_port", "rtcpport"),
    *("also", "rtx", "rw_timeout", "source", "timeout", "ttl", "udplite_coverage", "write_to_source"),
}


def parse_url_options(query: str, *allowed_options: str) -> dict[str, str]:
    options = {_FFMPEG_OPTION_NAMES.get(name, name): value for name, value in parse_qsl(query, True)}
    if unknown := options.keys() - _KNOWN_OPTIONS:
        raise InputError(
            f"unknown option {min(unknown)!r} in the URL: expected {' or '.join(allowed_options)}"
        )
    for name in sorted(options.keys() - set(allowed_options)):
        log_warning("url_parameter_unused", name=name)
    return {name: value for name, value in options.items() if name in allowed_options}


@dataclass(frozen=True)
class UdpAddress:
    endpoint: Endpoint
    interface: str | None = None
    source: str | None = None
    ttl: str = "1"

    @classmethod
    def parse(cls, url: str, *allowed_options: str) -> "UdpAddress":
        address, _, query = url.replace("://@", "://").partition("?")
        return cls(
            Endpoint.parse(address.rstrip("/"), url.partition(":")[0]),
            **parse_url_options(query, *allowed_options),
        )

    def check_destination(self) -> None:
        if not self.endpoint.port or not self.ttl.isdecimal() or int(self.ttl) > 255:
            raise InputError(
                "UDP output needs a nonzero port and a ttl from 0 to 255, "
                f"got {self.endpoint} with ttl={self.ttl}"
            )


def resolve_address(host: str, port: int = 0, family: int = 0) -> tuple[int, Any]:
    try:
        address_info = socket.getaddrinfo(host, port, family, socket.SOCK_DGRAM)[0]
    except (OSError, UnicodeError, OverflowError) as error:
        raise InputError(f"cannot resolve the host {host}: {error}") from error
    return address_info[0], address_info[4]


def _is_multicast(host: str) -> bool:
    return ipaddress.ip_address(host).is_multicast


def _find_interface_index(interface: str | None) -> int:
    """Return the index of `interface`, a name or an IPv4 address. For None, return 0 to use the routing
    table.
    """
    if interface is None:
        return 0
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for index, name in socket.if_nameindex():
            address = None
            with suppress(OSError):
                address = socket.inet_ntoa(
                    fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]
                )
            if interface in (name, address):
                return index
    raise InputError(f"no network interface has the name or IPv4 address {interface!r}")


def _pack_sockaddr(family: int, host: str) -> bytes:
    """Return the leading bytes of a struct sockaddr_storage for `host`."""
    padding_size = 2 if family == socket.AF_INET else 6
    return struct.pack(f"H{padding_size}x", family) + socket.inet_pton(family, host)


def _join_multicast_group(sock: socket.socket, group: str, interface_index: int, source: str) -> None:
    addresses = [_pack_sockaddr(sock.family, host) for host in (group, source) if host]
    request = struct.pack("I0P" + "128s" * len(addresses), interface_index, *addresses)
    level = socket.IPPROTO_IP if sock.family == socket.AF_INET else socket.IPPROTO_IPV6
    sock.setsockopt(level, _MCAST_JOIN_SOURCE_GROUP if source else _MCAST_JOIN_GROUP, request)
    # By default, a socket also receives the group on interfaces where other sockets have joined it.
    sock.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)


class UdpReceiver:
    def __init__(self, address: UdpAddress) -> None:
        family, local = resolve_address(*address.endpoint)
        self._sources = [
            resolve_address(host, family=family)[1][0]
            for host in (address.source or "").replace(",", " ").split()
        ]
        index = _find_interface_index(address.interface)
        self._socket = sock = socket.socket(family, socket.SOCK_DGRAM)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
            if _is_multicast(local[0]):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                for source in self._sources or [""]:
                    _join_multicast_group(sock, local[0], index, source)
            sock.bind(local if family == socket.AF_INET else (*local[:3], index))
        except OSError as error:
            sock.close()
            raise InputError(f"cannot listen on {address.endpoint}: {error.strerror}") from error
        sock.setblocking(False)
        self.endpoint = Endpoint(*sock.getsockname()[:2])

    def check_buffer_size(self) -> None:
        if (size := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)) < _MIN_RECEIVE_BUFFER_BYTES:
            log_warning(
                "small_receive_buffer", bytes=size, remedy=f"sysctl net.core.rmem_max={_RECEIVE_BUFFER_BYTES}"
            )

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self, max_count: int = 1024) -> list[tuple[bytes, Endpoint]]:
        """Return up to `max_count` pending datagrams with their senders, without blocking."""
        datagrams, last_sender, endpoint = [], None, self.endpoint
        with suppress(BlockingIOError):
            for _ in range(max_count):
                data, sender = self._socket.recvfrom(1 << 16)
                if sender != last_sender:
                    last_sender, endpoint = sender, Endpoint(*sender[:2])
                if not self._sources or sender[0] in self._sources:
                    datagrams.append((data, endpoint))
        return datagrams

    def send(self, datagram: bytes, peer: Endpoint) -> None:
        self._socket.sendto(datagram, peer)

    def close(self) -> None:
        self._socket.close()


class UdpSender:
    def __init__(self, address: UdpAddress) -> None:
        family, self._peer = resolve_address(*address.endpoint)
        index, ttl = _find_interface_index(address.interface), int(address.ttl)
        self._socket = sock = socket.socket(family, socket.SOCK_DGRAM)
        try:
            # A kernel without segmentation would ignore the request, and send one large datagram.
            self._can_segment = sock.getsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT) == 0
        except OSError:
            self._can_segment = False
        if family == socket.AF_INET:
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, struct.pack("8xi", index))
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, ttl)
        else:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, index)
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, ttl)

    def send(self, datagram: bytes) -> None:
        self._socket.sendto(datagram, self._peer)

    def send_segments(self, data: bytes, datagram_size: int) -> None:
        """Send `data` as datagrams of `datagram_size`. If possible, the kernel splits it, which is faster."""
        offset, option = 0, (socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", datagram_size))
        while self._can_segment and offset < len(data):
            try:
                chunk = data[offset : offset + _MAX_SEGMENT_COUNT * datagram_size]
                offset += self._socket.sendmsg([chunk], [option], 0, self._peer)
            except OSError as error:
                # Segmentation needs checksum offload, and datagrams that fit the MTU.
                if error.errno not in (errno.EIO, errno.EINVAL, errno.EMSGSIZE, errno.ENOPROTOOPT):
                    raise
                self._can_segment = False
        for start in range(offset, len(data), datagram_size):
            self._socket.sendto(data[start : start + datagram_size], self._peer)

    def close(self) -> None:
        self._socket.close()
