"""SRT addresses and connections, on the optional `tstrans` package.

No message contains text from the query of a URL, because a misplaced delimiter can move the passphrase there.
"""

import re
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import unquote

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.logs import log_event, log_warning
from streamconceal.sidecar.udp import resolve_address

try:
    from tstrans.exceptions import SrtError, SrtErrorKind
    from tstrans.srt import Builder
except ImportError:
    raise InputError("srt:// requires the srt extra: pip install 'streamconceal[srt]'") from None

if TYPE_CHECKING:
    from tstrans.srt import Listener, Socket

# The pattern of each option's value, and its description.
_OPTION_FORMATS = {
    "mode": ("caller|listener", "caller or listener"),
    "passphrase": ("[ -~]{10,79}", "10 to 79 printable ASCII characters, with %26 for & and %25 for %"),
    "pbkeylen": ("16|24|32", "16, 24 or 32"),
    "latency": ("[0-9]{1,4}|[1-5][0-9]{4}|60000", "from 0 to 60000 milliseconds"),
    "streamid": ("[ -~]{1,512}", "1 to 512 printable ASCII characters"),
    "adapter": (r"[0-9A-Fa-f:.]+", "an IP address"),
}
_UNUSED_OPTIONS = {"pkt_size", "payload_size", "payloadsize", "transtype"}
_CONNECT_TIMEOUT_MS, _RECEIVE_TIMEOUT_MS = 3000, 10


@dataclass(frozen=True)
class SrtAddress:
    endpoint: Endpoint
    is_listener: bool
    latency_ms: int
    key_size: int | None
    passphrase: str | None = field(repr=False)
    stream_id: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "SrtAddress":
        location, _, query = url.partition("?")
        endpoint, options = Endpoint.parse(location.rstrip("/"), "srt"), _parse_options(query)
        has_host = not re.fullmatch(r"srt://:?\d+/*", location)
        is_listener = options.get("mode", "caller" if has_host else "listener") == "listener"
        if "adapter" in options:
            if not is_listener:
                raise InputError("the SRT option adapter requires mode=listener")
            endpoint = endpoint._replace(host=options["adapter"])
        if not is_listener and not endpoint.port:
            raise InputError(f"an SRT caller needs a nonzero port, got {endpoint}")
        if "pbkeylen" in options and "passphrase" not in options:
            raise InputError("the SRT option pbkeylen requires passphrase")
        key_size = int(options["pbkeylen"]) if "pbkeylen" in options else None
        latency_ms = int(options.get("latency", 120))
        return cls(
            endpoint, is_listener, latency_ms, key_size, options.get("passphrase"), options.get("streamid")
        )

    @property
    def local_endpoints(self) -> list[Endpoint]:
        return [self.endpoint] if self.is_listener else []


def _parse_options(query: str) -> dict[str, str]:
    options = {}
    for position, item in enumerate(filter(None, query.split("&")), 1):
        name, _, value = item.partition("=")
        if name in _UNUSED_OPTIONS:
            log_warning("url_parameter_unused", name=name)
            continue
        if name not in _OPTION_FORMATS:
            raise InputError(f"option {position} of the SRT URL must be one of {', '.join(_OPTION_FORMATS)}")
        # Unlike in a form, a plus sign is literal.
        options[name], (pattern, description) = unquote(value), _OPTION_FORMATS[name]
        if not re.fullmatch(pattern, options[name]):
            raise InputError(f"the SRT option {name} must be {description}")
    return options


def is_timeout(error: SrtError) -> bool:
    return error.kind in (SrtErrorKind.TIMEOUT, SrtErrorKind.BACKPRESSURE)


class SrtConnector:
    """Calls a listener, or accepts callers. A send on its sockets never blocks."""

    def __init__(self, stack: ExitStack, address: SrtAddress) -> None:
        self._address, self.endpoint = address, address.endpoint
        self._listener: Listener | None = None
        if address.is_listener:
            try:
                self._listener = stack.enter_context(closing(self._create_builder().listener().listen()))
            except SrtError as error:
                raise InputError(f"cannot listen on {address.endpoint}: {error}") from None
            self.endpoint = Endpoint(*self._listener.local_addr())

    def _create_builder(self) -> Builder:
        address = self._address
        endpoint = Endpoint(*resolve_address(*address.endpoint)[1][:2])
        query = f"mode={'listener' if address.is_listener else 'caller'}"
        query += f"&pbkeylen={address.key_size}" if address.key_size else ""
        return Builder(
            f"srt://{endpoint}?{query}",
            latency_ms=address.latency_ms,
            passphrase=address.passphrase,
            stream_id=address.stream_id,
            connect_timeout_ms=_CONNECT_TIMEOUT_MS,
            recv_timeout_ms=_RECEIVE_TIMEOUT_MS,
            send_timeout_ms=0,
        )

    def try_connect(self, accept_timeout: float) -> "Socket | None":
        """Return a connection, or None if no caller arrives within `accept_timeout` seconds.

        Raise PermissionError if the passphrases differ, and ConnectionError for any other failure.
        """
        try:
            if self._listener:
                socket = self._listener.accept(max(round(1000 * accept_timeout), 1))
            else:
                socket = self._create_builder().connect()
        except SrtError as error:
            if self._listener and is_timeout(error):
                return None
            if re.search("BadSecret|Unsecure", str(error)):
                raise PermissionError(
                    "the SRT listener has another passphrase, or only one side has one"
                ) from None
            raise ConnectionError(str(error)) from None
        except InputError as error:
            raise ConnectionError(str(error)) from None
        # The peer may have disconnected already. The first use of the socket reports that.
        with suppress(SrtError):
            log_event("srt_connected", peer=str(Endpoint(*socket.peer_addr())))
        return socket
