"""Parser for `[HOST:]PORT` addresses. The default host is loopback."""

import ipaddress
import re
from typing import NamedTuple

from streamconceal.errors import InputError
from streamconceal.runtime.redaction import redact_argument

LOOPBACK = "127.0.0.1"
_ADDRESS_PATTERN = re.compile(
    r"(?:(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]*|\*)):)?(?P<port>\d{1,5})", re.ASCII
)
_HOST_ALIASES = {"": LOOPBACK, "localhost": LOOPBACK, "*": "0.0.0.0"}


class Endpoint(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, scheme: str) -> "Endpoint":
        match = _ADDRESS_PATTERN.fullmatch(text.removeprefix(f"{scheme}://"))
        if not match or int(match["port"]) > 65535:
            redacted_address = redact_argument(text if "://" in text else f"{scheme}://{text}")
            raise InputError(
                f"invalid address {redacted_address!r}: expected {scheme}://HOST:PORT or PORT,"
                " with a port from 0 to 65535"
            )
        host = match["v6"] or match["host"] or ""
        return cls(_HOST_ALIASES.get(host, host), int(match["port"]))

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_loopback(self) -> bool:
        """Whether `host` is a loopback IP address. A host name is not, because DNS records can change."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"
