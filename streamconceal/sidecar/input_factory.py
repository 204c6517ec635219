"""Opens the inputs that `SidecarOptions` specifies. This module imports no codec."""

from contextlib import ExitStack

from streamconceal.errors import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.redaction import redact_argument
from streamconceal.sidecar.inputs.http import HttpSource
from streamconceal.sidecar.inputs.rtp_ports import open_rtp_source, open_sdp_source
from streamconceal.sidecar.inputs.rtsp import RtspSource
from streamconceal.sidecar.inputs.sources import LiveSource, Route, StdinSource, UdpSource
from streamconceal.sidecar.options import PIPE, SidecarOptions
from streamconceal.sidecar.udp import UdpAddress


def open_input(stack: ExitStack, options: SidecarOptions) -> LiveSource:
    has_other_input = _is_rtp(options.also or "")
    return _open_source(
        stack, options, options.source, has_other_input=has_other_input, listening_event="listening"
    )


def open_backup_input(stack: ExitStack, options: SidecarOptions) -> LiveSource | None:
    if options.also is None:
        return None
    if PIPE in (options.source, options.also):
        raise InputError("--also needs two network inputs, but one of them is - (stdin)")
    return _open_source(stack, options, options.also, has_other_input=False, listening_event="also_listening")


def _is_sdp_file(location: str) -> bool:
    return "://" not in location and location.partition("?")[0].lower().endswith(".sdp")


def _is_rtp(location: str) -> bool:
    return location.startswith("rtp://") or _is_sdp_file(location)


def check_input(options: SidecarOptions, location: str) -> list[Endpoint]:
    """Validate `location` without opening it, and return the UDP endpoints on which it would listen."""
    if location.startswith("srt://"):
        from streamconceal.sidecar.srt import SrtAddress

        return SrtAddress.parse(location).local_endpoints
    source = _create_source(None, options, location, has_other_input=False)
    return source.local_endpoints if isinstance(source, UdpSource) else []


def _open_source(
    stack: ExitStack, options: SidecarOptions, location: str, *, has_other_input: bool, listening_event: str
) -> LiveSource:
    if location.startswith("srt://"):
        from streamconceal.sidecar.srt import SrtAddress

        address = SrtAddress.parse(location)
        from streamconceal.sidecar.inputs.srt import SrtSource

        return SrtSource(stack, address, listening_event)
    source = _create_source(stack, options, location, has_other_input=has_other_input)
    if isinstance(source, UdpSource):
        source.listening_event = listening_event
    return source


def _create_source(
    stack: ExitStack | None, options: SidecarOptions, location: str, *, has_other_input: bool
) -> LiveSource:
    if location == PIPE:
        return StdinSource()
    if location.startswith("rtsp://"):
        return RtspSource(location, options.rtsp_transport, options.input_timeout)
    if location.startswith(("http://", "https://")):
        return HttpSource(location, options.input_timeout)
    if location.startswith("udp://"):
        source = UdpSource(stack, None)
        source.listen(Route(), UdpAddress.parse(location, "interface", "source"))
        return source
    if _is_rtp(location):
        open_ports = open_sdp_source if _is_sdp_file(location) else open_rtp_source
        return open_ports(stack, location, has_other_input=has_other_input)
    raise InputError(
        f"unsupported input {redact_argument(location)}:"
        " IN must be udp://, rtp://, rtsp://, srt://, http://, https://, an .sdp file or -"
    )
