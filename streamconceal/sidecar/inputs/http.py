"""MPEG-TS from an HTTP response of unlimited length, as Tvheadend, HDHomeRun and udpxy send it."""

import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from string import punctuation
from typing import NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.logs import log_event
from streamconceal.sidecar.backoff import RetryBackoff
from streamconceal.sidecar.inputs.authentication import Credentials
from streamconceal.sidecar.inputs.sources import POLL_SECONDS, SourceEvent
from streamconceal.transport.model import LIVE_CHUNK_SIZE, TS_PACKET_SIZE, Datagram

_CONNECT_TIMEOUT_SECONDS = 5.0
# A server responds only after its tuner has locked.
_RESPONSE_TIMEOUT_SECONDS = 20.0
_MIN_READ_TIMEOUT_SECONDS = 5.0
_BATCH_DELAY_SECONDS = 0.01
_MAX_REQUESTS = 8
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
# Some live servers declare a length of at least this value, for clients that require one.
_MIN_LIVE_CONTENT_LENGTH = 2**31 - 1
_DEFAULT_PORTS = {"http": 80, "https": 443}


class HttpAddress(NamedTuple):
    scheme: str
    server: Endpoint
    target: str
    """The path and the query."""

    @classmethod
    def parse(cls, url: str) -> "HttpAddress":
        with suppress(ValueError, KeyError):
            parts = urlsplit(url)
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            if parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.hostname.encode("idna"):
                target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
                return cls(parts.scheme, Endpoint(parts.hostname, port), quote(target, punctuation))
        raise InputError(
            "invalid HTTP URL: expected [USER:PASSWORD@]HOST[:PORT]/PATH after the scheme http or https,"
            " with %2F for a slash in PASSWORD"
        )

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.server}"


class HttpSource:
    is_live = True

    def __init__(self, url: str, input_timeout: float) -> None:
        self._address, parts = HttpAddress.parse(url), urlsplit(url)
        self._user_and_password = unquote(parts.username or ""), unquote(parts.password or "")
        self._read_timeout = max(input_timeout, _MIN_READ_TIMEOUT_SECONDS)

    def receive(self, stop: threading.Event) -> Iterator[SourceEvent]:
        backoff = RetryBackoff("http_retrying", url=self._address.origin)
        while not stop.is_set():
            try:
                with ExitStack() as stack:
                    sock, response = self._open_stream(stack, stop)
                    log_event("http_connected", url=self._address.origin)
                    sock.settimeout(self._read_timeout)
                    for data in _read_packets(sock, response):
                        backoff.record_success()
                        yield [Datagram(0, data, time.monotonic())]
            except HTTPException as error:
                # The message can contain the request target, which may have a token.
                backoff.wait_for_retry(stop, f"invalid HTTP response ({type(error).__name__})")
            except (OSError, InputError) as error:
                # A wrong password or content type is fatal before the first data, and transient after it.
                if isinstance(error, InputError) and not backoff.has_succeeded:
                    raise
                backoff.wait_for_retry(stop, error)

    def _open_stream(self, stack: ExitStack, stop: threading.Event) -> tuple[socket.socket, HTTPResponse]:
        address, credentials = self._address, Credentials(*self._user_and_password)
        has_sent_credentials = False
        for _ in range(_MAX_REQUESTS):
            # A redirection to another server must not receive the password.
            is_original_server = address.origin == self._address.origin
            authorization = is_original_server and credentials.build_authorization("GET", address.target)
            stack.close()
            sock, response = _send_request(stack, stop, address, authorization or None)
            if response.status in _REDIRECT_STATUSES and (location := response.headers.get("Location")):
                address = HttpAddress.parse(urljoin(address.origin + address.target, location))
            elif response.status == HTTPStatus.UNAUTHORIZED and not has_sent_credentials:
                credentials.set_challenges(response.headers.get_all("WWW-Authenticate", []))
                has_sent_credentials = True
            else:
                _check_response(response, address.origin)
                return sock, response
        raise InputError(f"{self._address.origin} redirected the request {_MAX_REQUESTS} times")


def _send_request(
    stack: ExitStack, stop: threading.Event, address: HttpAddress, authorization: str | None
) -> tuple[socket.socket, HTTPResponse]:
    connection_type = HTTPSConnection if address.scheme == "https" else HTTPConnection
    connection = stack.enter_context(
        closing(connection_type(*address.server, timeout=_CONNECT_TIMEOUT_SECONDS))
    )
    connection.connect()
    sock = connection.sock
    sock.settimeout(_RESPONSE_TIMEOUT_SECONDS)
    _interrupt_on_stop(stack, stop, sock)
    headers = {"User-Agent": "streamconceal"} | ({"Authorization": authorization} if authorization else {})
    connection.request("GET", address.target, headers=headers)
    return sock, stack.enter_context(connection.getresponse())


def _interrupt_on_stop(stack: ExitStack, stop: threading.Event, sock: socket.socket) -> None:
    """Until `stack` closes, end any blocking read on `sock` when `stop` is set."""
    is_closed, duplicate = threading.Event(), socket.fromfd(sock.fileno(), sock.family, sock.type)
    stack.callback(is_closed.set)

    def wait_for_stop() -> None:
        with duplicate, suppress(OSError):
            while not stop.is_set() and not is_closed.wait(POLL_SECONDS):
                pass
            duplicate.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=wait_for_stop, daemon=True).start()


def _check_response(response: HTTPResponse, origin: str) -> None:
    if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise InputError(f"{origin} rejected the user name and password, with status {response.status}")
    if response.status != HTTPStatus.OK:
        raise ConnectionError(f"the server responded with status {response.status}")
    content_type = response.headers.get("Content-Type", "").lower()
    if "mpegurl" in content_type or "html" in content_type:
        raise InputError(f"{origin} sent a playlist or a web page ({content_type}), expected MPEG-TS")
    if response.length and response.length < _MIN_LIVE_CONTENT_LENGTH:
        raise InputError(
            f"{origin} sent a file of {response.length} bytes, expected a live stream;"
            " download it and use `streamconceal repair`"
        )


def _read_packets(sock: socket.socket, response: HTTPResponse) -> Iterator[bytes]:
    """Yield complete packets, so that a disconnection is a gap and no sync loss. Raise when it occurs."""
    buffer, poller = bytearray(), select.poll()
    poller.register(sock, select.POLLIN)
    try:
        while chunk := response.read1(LIVE_CHUNK_SIZE):
            buffer += chunk
            if (is_drained := not poller.poll(0)) or len(buffer) >= LIVE_CHUNK_SIZE:
                yield from _pop_packets(buffer)
            if is_drained:
                time.sleep(_BATCH_DELAY_SECONDS)
        raise ConnectionError("the server closed the connection")
    except (OSError, HTTPException):
        yield from _pop_packets(buffer)
        raise


def _pop_packets(buffer: bytearray) -> Iterator[bytes]:
    if size := len(buffer) - len(buffer) % TS_PACKET_SIZE:
        yield bytes(buffer[:size])
        del buffer[:size]
