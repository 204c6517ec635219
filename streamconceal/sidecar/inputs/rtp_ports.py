"""Open the UDP ports of an RTP input, as its URL or its SDP file describes them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.sidecar.inputs.sources import EMPTY_SESSION_DESCRIPTION, Route, UdpSource
from streamconceal.sidecar.udp import UdpAddress, parse_url_options
from streamconceal.transport.rtp.fec import FEC_PORT_OFFSETS
from streamconceal.transport.rtp.protection import Protection
from streamconceal.transport.rtp.sdp import MAX_SDP_SIZE, MediaDescription, SessionDescription, parse_sdp

_SOCKET_OPTIONS, _RECOVERY_OPTIONS = ("interface", "source"), ("fec", "rtcpport")


def open_rtp_source(stack: ExitStack | None, url: str, *, has_other_input: bool) -> UdpSource:
    """Open an rtp:// URL. With `has_other_input`, the receiver is prepared to merge that input's packets."""
    location, _, query = url.partition("?")
    options = parse_url_options(query, *_SOCKET_OPTIONS, *_RECOVERY_OPTIONS, "rtx", "also")
    address = replace(
        UdpAddress.parse(location), interface=options.get("interface"), source=options.get("source")
    )
    addresses = [(Route(), address)]
    if "also" in options:
        addresses.append(
            (Route(path=1), UdpAddress(Endpoint.parse(options["also"], "rtp"), address.interface))
        )
    protection = Protection() if len(addresses) > 1 or has_other_input else None
    if "rtx" in options:
        protection = Protection(retransmission_types={(0, _parse_number(options, "rtx", 35, 127)): None})
    return _open_ports(stack, addresses, replace(EMPTY_SESSION_DESCRIPTION, protection=protection), options)


def open_sdp_source(stack: ExitStack | None, location: str, *, has_other_input: bool) -> UdpSource:
    """Open the streams of the SDP file at `location`, which may end with the query of a UDP URL."""
    path, _, query = location.partition("?")
    options = parse_url_options(query, *_SOCKET_OPTIONS, *_RECOVERY_OPTIONS)
    try:
        with Path(path).open(errors="replace") as file:
            session = parse_sdp(file.read(MAX_SDP_SIZE + 1))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error

    def get_address(media: MediaDescription, port_offset: int = 0) -> UdpAddress:
        if not media.address or not 0 < media.port < 65535:
            raise InputError(
                f"{path} must specify an address and a port from 1 to 65534 for its {media.media_type}"
            )
        endpoint = Endpoint(media.address, media.port + port_offset)
        return UdpAddress(endpoint, options.get("interface"), options.get("source", media.source))

    addresses = [
        (Route(2 * index + port_offset), get_address(media, port_offset))
        for index, media in enumerate(session.media)
        # RTCP is needed only to synchronize audio with video.
        for port_offset in (0, 1)[: len(session.media)]
    ]
    addresses += [
        (Route(2 * flow.stream_index, flow.path, flow.is_fec), get_address(flow.media))
        for flow in session.redundant_flows
    ]
    if has_other_input:
        session = replace(session, protection=session.protection or Protection())
    return _open_ports(stack, addresses, session, options)


def _parse_number(options: Mapping[str, str], name: str, minimum: int, maximum: int) -> int:
    text = options[name]
    if not re.fullmatch("[0-9]{1,5}", text) or not minimum <= int(text) <= maximum:
        raise InputError(f"the URL option {name} must be from {minimum} to {maximum}, got {text!r}")
    return int(text)


def _list_fec_ports(value: str, media_port: int) -> list[int]:
    """Parse the `fec` option. FFmpeg's value `prompeg=l=5:d=5` is accepted, so both ends can use one URL."""
    if value in ("0", "false", "off"):
        return []
    ports = [media_port + offset for offset in FEC_PORT_OFFSETS]
    if value not in ("", "1", "true", "on") and not value.startswith("prompeg"):
        if not re.fullmatch("[0-9]{2,5}(,[0-9]{2,5})?", value):
            raise InputError(f"the URL option fec must be 1, 0, PORT or PORT,PORT, got {value!r}")
        ports = list(map(int, value.split(",")))
    if max(ports) > 65535:
        raise InputError(f"an FEC port must be at most 65535, got {max(ports)}")
    return ports


def _open_ports(
    stack: ExitStack | None,
    addresses: Sequence[tuple[Route, UdpAddress]],
    session: SessionDescription,
    options: Mapping[str, str],
) -> UdpSource:
    rtcp_port = _parse_number(options, "rtcpport", 1, 65535) if "rtcpport" in options else None
    source = UdpSource(stack, session, rtcp_port)
    has_fec_ports = any(route.is_fec for route, _ in addresses)
    for route, address in addresses:
        port = source.listen(route, address).port
        if route.channel == 0 and not has_fec_ports:
            for fec_port in _list_fec_ports(options.get("fec", "0"), port):
                fec_address = replace(address, endpoint=address.endpoint._replace(port=fec_port))
                source.listen(route._replace(is_fec=True), fec_address)
                protection = replace(session.protection or Protection(), has_fec=True)
                source.session = replace(session, protection=protection)
    return source
