"""An RTSP client (RFC 2326) that yields raw RTP packets, which FFmpeg's client does not expose."""

import re
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import unquote

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.logs import log_event
from streamconceal.runtime.redaction import redact
from streamconceal.sidecar.backoff import RetryBackoff
from streamconceal.sidecar.inputs.authentication import Credentials
from streamconceal.sidecar.inputs.rtsp_messages import (
    InterleavedFrame,
    RtspError,
    RtspMessageParser,
    RtspResponse,
)
from streamconceal.sidecar.inputs.sources import POLL_SECONDS, Route, SourceEvent, poll_receivers
from streamconceal.sidecar.options import RtspTransport
from streamconceal.sidecar.udp import UdpAddress, UdpReceiver
from streamconceal.transport.model import LIVE_CHUNK_SIZE, Datagram
from streamconceal.transport.rtp.sdp import SessionDescription, parse_sdp

_TIMEOUT_SECONDS = 5.0
_DEFAULT_SESSION_TIMEOUT_SECONDS = 60
_MAX_BIND_ATTEMPTS = 64
# An empty RTP packet and an empty RTCP receiver report, which create the NAT mappings of the two ports.
_NAT_PACKETS = (b"\x80" + bytes(11), b"\x80\xc9\x00\x01" + bytes(4))
# The authority ends at the first slash. A password may contain an @, and so may the path and the query.
_URL_PATTERN = re.compile(
    r"rtsp://(?:(?P<user>[^:/]*)(?::(?P<password>[^/]*))?@)??"
    r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?P<port>:\d{1,5})?(?P<path>[/?][!-~]*)?",
    re.ASCII,
)


class RtspSource:
    is_live = True

    def __init__(self, url: str, transport: RtspTransport, input_timeout: float) -> None:
        if not (match := _URL_PATTERN.fullmatch(url)):
            raise InputError(
                "invalid RTSP URL: expected [USER:PASSWORD@]HOST[:PORT]/PATH after rtsp://,"
                " with %2F for a slash in PASSWORD"
            )
        self._server = Endpoint.parse(match["host"] + (match["port"] or ":554"), "rtsp")
        self._url = f"rtsp://{match['host']}{match['port'] or ''}{match['path'] or '/'}"
        self._user_and_password = unquote(match["user"] or ""), unquote(match["password"] or "")
        self._transport, self._input_timeout = transport, max(input_timeout, _TIMEOUT_SECONDS)

    def receive(self, stop: threading.Event) -> Iterator[SourceEvent]:
        backoff = RetryBackoff("rtsp_retrying", url=self._url)
        while not stop.is_set():
            try:
                with ExitStack() as stack:
                    connection = _RtspConnection(
                        stack, self._server, self._url, Credentials(*self._user_and_password)
                    )
                    yield connection.start_playback(self._transport)
                    log_event("rtsp_playing", url=self._url, transport=self._transport)
                    for datagrams in connection.receive_datagrams(stop, self._input_timeout):
                        backoff.record_success()
                        yield datagrams
            except (OSError, InputError) as error:
                # An authentication or codec error is fatal before the first playback, and transient after it.
                if isinstance(error, InputError) and not backoff.has_succeeded:
                    raise
                backoff.wait_for_retry(stop, error)


def _join_control_url(base: str, control: str) -> str:
    """Append `control` to `base` as cameras expect. Unlike RFC 3986, retain its last segment and query."""
    if control in ("", "*"):
        return base
    return control if "://" in control else f"{base.rstrip('/')}/{control.lstrip('/')}"


class _RtspConnection:
    def __init__(self, stack: ExitStack, server: Endpoint, url: str, credentials: Credentials) -> None:
        self._socket = stack.enter_context(socket.create_connection(server, _TIMEOUT_SECONDS))
        self._stack, self._url, self._credentials = stack, url, credentials
        self._session_id: str | None = None
        self._keep_alive_method = "OPTIONS"
        self._session_timeout = _DEFAULT_SESSION_TIMEOUT_SECONDS
        self._receivers: dict[int, UdpReceiver] = {}
        self._channel_map: dict[int, int] = {}
        """Maps the server's interleaved channel numbers to `Datagram.channel` values."""
        self._parser, self._cseq = RtspMessageParser(self._channel_map), 0
        self._interleaved_datagrams: list[Datagram] = []
        self._server_ports: dict[int, int] = {}
        """The server's UDP port, by `Datagram.channel` value."""

    def start_playback(self, transport: RtspTransport) -> SessionDescription:
        # Some servers do not implement OPTIONS, so its status is ignored.
        if "GET_PARAMETER" in self._request_with_retry("OPTIONS", self._url).headers.get("Public", ""):
            self._keep_alive_method = "GET_PARAMETER"
        response = self._request_with_auth("DESCRIBE", self._url, Accept="application/sdp")
        base = response.headers.get("Content-Base") or response.headers.get("Content-Location") or self._url
        session = parse_sdp(response.body)
        for index, media in enumerate(session.media):
            self._set_up_stream(2 * index, _join_control_url(base, media.control), transport)
        self._url = _join_control_url(base, session.control)
        self._stack.callback(self._send_teardown)
        self._send_nat_packets()
        self._request_with_auth("PLAY", self._url, Range="npt=0.000-")
        # Redundant flows are not set up, so nothing would arrive within a recovery delay.
        return replace(session, protection=None)

    def receive_datagrams(self, stop: threading.Event, timeout: float) -> Iterator[list[Datagram]]:
        last_video_time = last_keep_alive_time = time.monotonic()
        receivers = [(Route(channel), receiver) for channel, receiver in self._receivers.items()]
        while not stop.is_set():
            datagrams = poll_receivers(receivers, POLL_SECONDS) if receivers else []
            if select.select([self._socket], [], [], 0 if self._receivers else POLL_SECONDS)[0]:
                for response in self._read_responses():
                    # A nonce can expire. The next keep-alive uses the new one, before the session timeout.
                    self._accept_challenge(response)
            datagrams, self._interleaved_datagrams = datagrams + self._interleaved_datagrams, []
            now = time.monotonic()
            if any(datagram.channel == 0 for datagram in datagrams):
                last_video_time = now
            if datagrams:
                yield datagrams
            if now - last_video_time > timeout:
                raise RtspError(f"no video received for {timeout:g} s")
            if now - last_keep_alive_time > self._session_timeout / 3:
                self._send_request(self._keep_alive_method, self._url)
                self._send_nat_packets()
                last_keep_alive_time = now

    def _set_up_stream(self, channel: int, url: str, transport: RtspTransport) -> None:
        if transport == RtspTransport.UDP:
            self._receivers[channel], self._receivers[channel + 1] = self._bind_port_pair()
            port = self._receivers[channel].endpoint.port
            transport_header = f"RTP/AVP;unicast;client_port={port}-{port + 1}"
        else:
            transport_header = f"RTP/AVP/TCP;unicast;interleaved={channel}-{channel + 1}"
        headers = self._request_with_auth("SETUP", url, Transport=transport_header).headers
        self._session_id, _, session_parameters = headers.get("Session", "").partition(";")
        if timeout := re.search(r"timeout=([1-9]\d{0,4})", session_parameters):
            self._session_timeout = int(timeout[1])
        match = re.search(r"interleaved=(\d{1,3})", headers.get("Transport", ""))
        server_channel = int(match[1]) if match else channel
        self._channel_map |= {server_channel: channel, server_channel + 1: channel + 1}
        ports = re.search(r"server_port=(\d{1,5})(?:-(\d{1,5}))?", headers.get("Transport", ""))
        if ports and transport == RtspTransport.UDP:
            self._server_ports |= {channel: int(ports[1]), channel + 1: int(ports[2] or int(ports[1]) + 1)}

    def _send_nat_packets(self) -> None:
        """Send a packet from each UDP port, so that a NAT or a firewall admits the server's packets."""
        for channel, port in self._server_ports.items():
            # The stream may still arrive if a packet cannot be sent.
            with suppress(OSError, OverflowError):
                peer = Endpoint(self._socket.getpeername()[0], port)
                self._receivers[channel].send(_NAT_PACKETS[channel % 2], peer)

    def _bind_port_pair(self) -> tuple[UdpReceiver, UdpReceiver]:
        """Bind an even port for RTP and the next port for RTCP."""

        def bind_receiver(port: int) -> UdpReceiver:
            local, server = self._socket.getsockname()[0], self._socket.getpeername()[0]
            return UdpReceiver(UdpAddress(Endpoint(local, port), source=server))

        for _ in range(_MAX_BIND_ATTEMPTS):
            with suppress(InputError), ExitStack() as stack:
                first = stack.enter_context(closing(bind_receiver(0)))
                second = stack.enter_context(closing(bind_receiver(first.endpoint.port ^ 1)))
                self._stack.enter_context(stack.pop_all())
                return (second, first) if first.endpoint.port & 1 else (first, second)
        raise RtspError(f"found no free UDP port pair in {_MAX_BIND_ATTEMPTS} attempts")

    def _send_teardown(self) -> None:
        with suppress(OSError):
            self._send_request("TEARDOWN", self._url)

    def _request_with_retry(self, method: str, url: str, **headers: str) -> RtspResponse:
        """Send a request, and repeat it with credentials if the response is a challenge."""
        response = self._request(method, url, **headers)
        return self._request(method, url, **headers) if self._accept_challenge(response) else response

    def _request_with_auth(self, method: str, url: str, **headers: str) -> RtspResponse:
        response = self._request_with_retry(method, url, **headers)
        if response.status == HTTPStatus.UNAUTHORIZED and not self._credentials.has_supported_challenge:
            raise InputError(
                f"{redact(self._url)} offers neither Basic nor MD5 or SHA-256 Digest authentication"
            )
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise InputError(f"{redact(self._url)} rejected the user name and password")
        if response.status != HTTPStatus.OK:
            raise RtspError(f"{method} failed with status {response.status} {response.reason}")
        return response

    def _accept_challenge(self, response: RtspResponse) -> bool:
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._credentials.set_challenges(response.headers.get_all("WWW-Authenticate", []))
        return response.status == HTTPStatus.UNAUTHORIZED

    def _request(self, method: str, url: str, **headers: str) -> RtspResponse:
        self._send_request(method, url, **headers)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if responses := self._read_responses():
                return responses[-1]
        raise RtspError(f"no response to {method} within {_TIMEOUT_SECONDS:g} s")

    def _send_request(self, method: str, url: str, **headers: str) -> None:
        self._cseq += 1
        fields = {
            "CSeq": self._cseq,
            "User-Agent": "streamconceal",
            "Authorization": self._credentials.build_authorization(method, url),
            "Session": self._session_id,
            **headers,
        }
        lines = [f"{method} {url} RTSP/1.0", *(f"{name}: {value}" for name, value in fields.items() if value)]
        self._socket.sendall("\r\n".join([*lines, "", ""]).encode())

    def _read_responses(self) -> list[RtspResponse]:
        if not (chunk := self._socket.recv(LIVE_CHUNK_SIZE)):
            raise RtspError("the server closed the connection")
        messages, now = list(self._parser.feed(chunk)), time.monotonic()
        self._interleaved_datagrams += [
            Datagram(self._channel_map[message.channel], message.data, now)
            for message in messages
            if isinstance(message, InterleavedFrame)
        ]
        return [message for message in messages if isinstance(message, RtspResponse)]
