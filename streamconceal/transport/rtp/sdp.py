"""Parse session descriptions (RFC 8866) for the encoding and the address of each RTP stream."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from streamconceal.errors import InputError
from streamconceal.transport.rtp.protection import BACKUP_PATH, Protection
from streamconceal.transport.rtp.video import MPEG_TS

MAX_SDP_SIZE = 1 << 16
_VIDEO_CODECS = {"H264": "h264", "H265": "hevc", "MP2T": MPEG_TS}
_AUDIO_CODECS = {
    "PCMU": "pcm_mulaw",
    "PCMA": "pcm_alaw",
    "L16": "pcm_s16be",
    "OPUS": "opus",
    "MPEG4-GENERIC": "aac",
}
_STATIC_PAYLOAD_TYPES = {
    "0": "PCMU/8000",
    "8": "PCMA/8000",
    "9": "G722/8000",
    "10": "L16/44100/2",
    "11": "L16/44100",
    "14": "MPA/90000",
    "26": "JPEG/90000",
    "33": "MP2T/90000",
}
_FEC_ENCODINGS = ("1D-INTERLEAVED-PARITYFEC", "VND.DVB.IPTV.ALFEC-BASE", "PARITYFEC")
_SPROP_PARAMETERS = ("sprop-parameter-sets", "sprop-vps", "sprop-sps", "sprop-pps")
_MEDIA_LINE = re.compile(r"m=(\w+) +(\d{1,5})\S* +RTP/AVPF?(?:/\w+)?((?: +\d{1,3}\b){1,128})", re.ASCII)
_ENCODING = re.compile(r"([\w.-]+)/([1-9]\d{0,5})(?:/([1-8]))?", re.ASCII)


@dataclass(frozen=True)
class MediaDescription:
    media_type: str
    port: int
    payload_type: int
    encoding: str
    clock_rate: int = 90_000
    channel_count: int = 1
    parameters: dict[str, str] = field(default_factory=dict)
    address: str | None = None
    source: str | None = None
    """The sender addresses of the source filter (RFC 4570)."""
    control: str = ""
    alternatives: tuple["MediaDescription", ...] = ()
    """The other supported payload types of the same `m=` line, any of which the sender may use."""
    media_id: str | None = None
    retransmission_types: dict[int, int] = field(default_factory=dict)
    """The original payload type of each retransmission payload type (RFC 4588)."""
    duplicate_ssrcs: frozenset[int] = frozenset()
    has_rtcp_mux: bool = False

    def find_format(self, payload_type: int) -> "MediaDescription | None":
        return next((item for item in (self, *self.alternatives) if item.payload_type == payload_type), None)

    @property
    def codec(self) -> str | None:
        """The FFmpeg codec name, or None if the encoding or its mode is not supported."""
        get_parameter = self.parameters.get
        if get_parameter("packetization-mode") == "2" or get_parameter("sprop-max-don-diff", "0") != "0":
            return None
        if self.encoding == "MPEG4-GENERIC" and get_parameter("mode", "").lower() != "aac-hbr":
            return None
        return (_VIDEO_CODECS | _AUDIO_CODECS).get(self.encoding)

    @property
    def parameter_sets(self) -> list[bytes]:
        parameter_sets = []
        for text in ",".join(self.parameters.get(name, "") for name in _SPROP_PARAMETERS).split(","):
            with suppress(ValueError):
                parameter_sets.append(base64.b64decode(text + "==").lstrip(b"\0").removeprefix(b"\1"))
        return [parameter_set for parameter_set in parameter_sets if parameter_set]


class RedundantFlow(NamedTuple):
    """An `m=` line with a copy of a stream, with its retransmissions or with its FEC packets."""

    media: MediaDescription
    stream_index: int
    path: int = 0
    is_fec: bool = False


@dataclass(frozen=True)
class SessionDescription:
    media: list[MediaDescription]
    """The video stream, followed by the audio streams."""
    ignored_encodings: list[str] = field(default_factory=list)
    """The encodings of the streams that are not in `media`."""
    control: str = ""
    redundant_flows: list[RedundantFlow] = field(default_factory=list)
    protection: Protection | None = None


def parse_sdp(text: str) -> SessionDescription:
    if len(text) > MAX_SDP_SIZE:
        raise InputError(f"the session description is longer than {MAX_SDP_SIZE} bytes")
    text = "\n".join(line.strip().replace("\t", " ") for line in text.splitlines())
    session_section, *sections = re.split(r"^(?=m=)", text, flags=re.MULTILINE)
    offered = [media for section in sections if (media := _parse_media(section, session_section))]
    duplicate_groups = _find_groups("DUP", session_section)
    duplicate_ids = {media_id for group in duplicate_groups for media_id in group[1:]}
    originals = [description for description in offered if description.media_id not in duplicate_ids]
    video = next(
        (description for description in originals if description.codec in _VIDEO_CODECS.values()), None
    )
    if video is None:
        names = ", ".join(description.encoding for description in offered) or "nothing"
        raise InputError(f"the session offers {names}, but no MPEG-TS or non-interleaved H.264 or HEVC")
    audio = [
        description
        for description in originals
        if description.codec in _AUDIO_CODECS.values() and video.codec != MPEG_TS
    ]
    selected = [video, *audio]
    flows = _find_redundant_flows(
        offered, selected, duplicate_groups, _find_groups("FEC(?:-FR)?|FID", session_section)
    )
    used = [*selected, *(flow.media for flow in flows)]
    return SessionDescription(
        selected,
        [description.encoding for description in offered if description not in used],
        _find_value("a=control:", session_section) or "",
        flows,
        _build_protection(selected, flows),
    )


def _find_groups(semantics: str, session_section: str) -> list[list[str]]:
    """Return the media IDs of each group (RFC 5888) that matches the pattern `semantics`."""
    return [
        line.split() for line in re.findall(rf"^a=group:(?:{semantics}) (.*)", session_section, re.MULTILINE)
    ]


def _find_redundant_flows(
    offered: list[MediaDescription],
    selected: list[MediaDescription],
    duplicate_groups: list[list[str]],
    repair_groups: list[list[str]],
) -> list[RedundantFlow]:
    media_by_id = {media.media_id: media for media in offered}
    flows = [
        RedundantFlow(media_by_id[media_id], index, path)
        for index, media in enumerate(selected)
        for group in duplicate_groups
        if group[0] == media.media_id
        for path, media_id in enumerate(group[1 : BACKUP_PATH - 1], 1)
        if media_id in media_by_id
    ]
    sources = [RedundantFlow(media, index) for index, media in enumerate(selected)] + flows
    for media in offered:
        is_fec = media.encoding in _FEC_ENCODINGS
        if not is_fec and media.encoding != "RTX":
            continue
        group_ids = {media_id for group in repair_groups if media.media_id in group for media_id in group}
        for source in sources:
            has_format = is_fec or any(map(source.media.find_format, media.retransmission_types.values()))
            if has_format and (not group_ids or source.media.media_id in group_ids):
                flows.append(source._replace(media=media, is_fec=is_fec))
                break
    return flows


def _build_protection(selected: list[MediaDescription], flows: list[RedundantFlow]) -> Protection | None:
    indexed_media = [*enumerate(selected), *((flow.stream_index, flow.media) for flow in flows)]
    protection = Protection(
        any(flow.is_fec for flow in flows),
        {
            (index, payload_type): original_type
            for index, media in indexed_media
            for payload_type, original_type in media.retransmission_types.items()
        },
        frozenset[int]().union(*(media.duplicate_ssrcs for media in selected)),
    )
    return protection if flows or protection != Protection() else None


def _find_value(prefix: str, *sections: str) -> str | None:
    matches = (re.search(rf"^{prefix}(.*)", section, re.MULTILINE) for section in sections)
    return next((match[1].strip() for match in matches if match), None)


def _parse_media(section: str, session_section: str) -> MediaDescription | None:
    if not (line := _MEDIA_LINE.match(section)):
        return None
    media_type, port, payload_types = line.groups()
    formats = [
        _parse_format(media_type, port, payload_type, section, session_section)
        for payload_type in payload_types.split()
    ]
    first = next((description for description in formats if description.codec), formats[0])
    codecs = (_VIDEO_CODECS if first.encoding in _VIDEO_CODECS else _AUDIO_CODECS).values()
    duplicate_ssrcs = re.findall(r"^a=ssrc-group:DUP +\d+ +(\d{1,10})\b", section, re.MULTILINE | re.ASCII)
    return replace(
        first,
        alternatives=tuple(item for item in formats if item is not first and item.codec in codecs),
        media_id=_find_value("a=mid:", section),
        retransmission_types={
            item.payload_type: int(item.parameters["apt"])
            for item in formats
            if item.encoding == "RTX" and re.fullmatch("[0-9]{1,3}", item.parameters.get("apt", ""))
        },
        duplicate_ssrcs=frozenset(map(int, duplicate_ssrcs)),
        has_rtcp_mux=_find_value("a=rtcp-mux", section) is not None,
    )


def _parse_format(
    media_type: str, port: str, payload_type: str, section: str, session_section: str
) -> MediaDescription:
    mapping = _ENCODING.match(
        _find_value(f"a=rtpmap:{payload_type} ", section) or _STATIC_PAYLOAD_TYPES.get(payload_type, "")
    )
    if not mapping:
        return MediaDescription(media_type, int(port), int(payload_type), f"payload type {payload_type}")
    pairs = (
        parameter.partition("=")
        for parameter in (_find_value(f"a=fmtp:{payload_type} ", section) or "").split(";")
    )
    address = _find_value("c=IN IP[46] ", section, session_section)
    return MediaDescription(
        media_type,
        int(port),
        int(payload_type),
        mapping[1].upper(),
        int(mapping[2]),
        int(mapping[3] or 1),
        {name.strip().lower(): value.strip() for name, _, value in pairs},
        address and address.partition("/")[0],
        _find_value(r"a=source-filter: *incl IN \S+ \S+ ", section, session_section),
        _find_value("a=control:", section) or "",
    )
