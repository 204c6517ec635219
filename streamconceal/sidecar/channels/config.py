"""The supervisor's configuration, and the checks of the channels' inputs and outputs."""

import ipaddress
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from streamconceal.errors import InputError, StreamconcealError
from streamconceal.options import LogLevel
from streamconceal.remote.sockets import parse_broker_address
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.sidecar.input_factory import check_input
from streamconceal.sidecar.options import PIPE, SidecarOptions
from streamconceal.sidecar.outputs.datagram_sender import parse_output_url
from streamconceal.sidecar.udp import UdpAddress


@dataclass(frozen=True)
class ChannelConfig:
    options: SidecarOptions
    resources: Mapping[str, str]
    """The ports, destinations and files that no other channel may use, with the key that names each."""

    @classmethod
    def from_options(cls, name: str, options: SidecarOptions) -> "ChannelConfig":
        """Validate the input and the output without opening them."""
        resources: dict[str, str] = {}
        for key, location in (("input", options.source), ("also", options.also), ("output", options.target)):
            if location is None:
                continue
            with name_errors(f"channels.{name}.{key}"):
                if location == PIPE:
                    raise InputError("a channel cannot use - (stdin or stdout)")
                if key == "output":
                    new_resources = _list_output_resources(options)
                else:
                    new_resources = _list_ports(check_input(options, location))
                _add_resources(resources, dict.fromkeys(new_resources, f"channels.{name}.{key}"))
        if options.settings.broker is not None:
            with name_errors(f"channels.{name}.broker"):
                parse_broker_address(options.settings.broker, options.settings.keys)
        return cls(options, resources)


@dataclass(frozen=True)
class SupervisorConfig:
    channels: Mapping[str, ChannelConfig]
    metrics_address: str | None
    worker_count: int | None
    log_level: LogLevel

    def __post_init__(self) -> None:
        resources: dict[str, str] = {}
        for channel in self.channels.values():
            for resource, key in channel.resources.items():
                with name_errors(key):
                    _add_resources(resources, {resource: key})
        if self.metrics_address is not None:
            with name_errors("metrics"):
                Endpoint.parse(self.metrics_address, "http")


@contextmanager
def name_errors(key: str) -> Iterator[None]:
    try:
        yield
    except StreamconcealError as error:
        raise InputError(f"{key}: {error}") from None


def _add_resources(resources: dict[str, str], new_resources: Mapping[str, str]) -> None:
    for resource, key in new_resources.items():
        if resources.setdefault(resource, key) != key:
            raise InputError(f"{resources[resource]} already uses {resource}")


def _list_ports(endpoints: list[Endpoint]) -> list[str]:
    """Any number of sockets can receive a multicast group, and port 0 selects a free port."""
    return [f"the local port {item}" for item in endpoints if item.port and not _is_multicast(item.host)]


def _is_multicast(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_multicast
    return False


def _list_output_resources(options: SidecarOptions) -> list[str]:
    if not options.is_pass_through:
        options.select_output_format()
    if "://" not in options.target:
        return [f"the file {Path(options.target).resolve()}"]
    address = parse_output_url(options.target)
    if isinstance(address, UdpAddress):
        return [
            f"the destination {address.endpoint}" + (f" on {address.interface}" if address.interface else "")
        ]
    return _list_ports(address.local_endpoints)
