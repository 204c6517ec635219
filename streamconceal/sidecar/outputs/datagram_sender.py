"""Opens a network output. This module imports no codec."""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Protocol

from streamconceal.errors import OutputError
from streamconceal.runtime.redaction import redact_argument
from streamconceal.sidecar.metrics import ChannelMetrics
from streamconceal.sidecar.outputs.rtp import RtpSender
from streamconceal.sidecar.udp import UdpAddress, UdpSender

if TYPE_CHECKING:
    from streamconceal.sidecar.srt import SrtAddress


class DatagramSender(Protocol):
    def send(self, datagram: bytes) -> None:
        """Send up to seven TS packets without blocking."""

    def close(self) -> None: ...


def parse_output_url(target: str) -> "UdpAddress | SrtAddress":
    if target.startswith(("udp://", "rtp://")):
        address = UdpAddress.parse(target, "interface", "ttl")
        address.check_destination()
        return address
    if target.startswith("srt://"):
        from streamconceal.sidecar.srt import SrtAddress

        return SrtAddress.parse(target)
    raise OutputError(
        f"unsupported output {redact_argument(target)}:"
        " network output must be MPEG-TS over udp://, rtp:// or srt://"
    )


def open_datagram_sender(stack: ExitStack, target: str, metrics: ChannelMetrics) -> DatagramSender:
    address = parse_output_url(target)
    sender: DatagramSender
    if isinstance(address, UdpAddress):
        sender = RtpSender(address) if target.startswith("rtp://") else UdpSender(address)
    else:
        from streamconceal.sidecar.outputs.srt import SrtSender

        sender = SrtSender(stack, address, metrics.output_connected.set)
    return stack.enter_context(closing(sender))
