"""Identify non-video streams from the stream types and descriptors of a PMT."""

from streamconceal.transport.ts.psi import Programme

PRIVATE_DATA = 0x06
SUBPICTURE_DESCRIPTOR = b"\x05\x04DVDS"
"""The registration descriptor that marks DVD subpictures, for which no stream type is standardized."""
_AUDIO_BY_TYPE = {
    0x03: "mp3",
    0x04: "mp3",
    0x0F: "aac",
    0x11: "aac_latm",
    0x81: "ac3",
    0x82: "dca",
    0x84: "eac3",
    0x87: "eac3",
}
# Blu-ray assigns these types, which have other meanings elsewhere.
_AUDIO_BY_HDMV_TYPE = {0x80: "pcm_bluray", 0x85: "dca", 0x86: "dca", 0xA1: "eac3"}
_AUDIO_BY_DESCRIPTOR = {0x6A: "ac3", 0x7A: "eac3", 0x7B: "dca"}
_AUDIO_BY_REGISTRATION = {b"AC-3": "ac3", b"EAC3": "eac3", b"BSSD": "s302m", b"Opus": "opus"}
_REGISTRATION, _LANGUAGE, _TELETEXT = 0x05, 0x0A, 0x56


def parse_descriptors(data: bytes) -> list[tuple[int, bytes]]:
    descriptors, offset = [], 0
    while offset + 2 <= len(data):
        descriptors.append((data[offset], data[offset + 2 : offset + 2 + data[offset + 1]]))
        offset += 2 + data[offset + 1]
    return descriptors


def _get_descriptors_by_tag(programme: Programme, pid: int | None) -> dict[int, bytes]:
    return dict(parse_descriptors(programme.descriptors.get(pid, b"")))


def get_audio_codec(programme: Programme, pid: int) -> str | None:
    """Return the FFmpeg decoder name for `pid`, or None if it is not a known audio stream."""
    stream_type = programme.stream_types[pid]
    if stream_type in _AUDIO_BY_HDMV_TYPE:
        registration = _get_descriptors_by_tag(programme, None).get(_REGISTRATION, b"")
        return _AUDIO_BY_HDMV_TYPE[stream_type] if registration[:4] in (b"HDMV", b"HDPR") else None
    if stream_type != PRIVATE_DATA:
        return _AUDIO_BY_TYPE.get(stream_type)
    tags = _get_descriptors_by_tag(programme, pid)
    registered_codec = _AUDIO_BY_REGISTRATION.get(tags.get(_REGISTRATION, b"")[:4])
    return next((codec for tag, codec in _AUDIO_BY_DESCRIPTOR.items() if tag in tags), registered_codec)


def get_language(programme: Programme, pid: int) -> str:
    return _get_descriptors_by_tag(programme, pid).get(_LANGUAGE, b"")[:3].decode("latin-1")


def is_teletext(programme: Programme, pid: int) -> bool:
    return _TELETEXT in _get_descriptors_by_tag(programme, pid)
