"""Decode an audio packet, and detect the corruption for which a decoder still returns a frame."""

import re

import av

from streamconceal.libav.logs import CAPTURE_OPTIONS, ERROR_LEVEL, capture_log
from streamconceal.transport.audio_headers import MAX_HEADER_SIZE, MPEG_AUDIO_CODECS, parse_sync_header

STRICT_DECODER_OPTIONS = {"err_detect": "crccheck+explode", **CAPTURE_OPTIONS}
SYNC_FRAME_CODECS = ("ac3", "eac3", *MPEG_AUDIO_CODECS)
"""The packets of these codecs start with a header that states the frame size, in every container."""
_AAC_SYNTAX_ERROR = re.compile(
    "Input buffer exhausted|is not allocated|Reserved bit|is reserved|invalid band type|exceeds limit"
    "|not allowed|Pulse data corrupt|TNS filter order|Scalefactor .* out of range|Invalid Predictor"
)
"""This excludes the SBR and parametric stereo errors, which intact frames cause after a gap."""


def _is_truncated(packet: av.Packet) -> bool:
    header = parse_sync_header(bytes(memoryview(packet)[:MAX_HEADER_SIZE]))
    return header is not None and header.size > packet.size


def decode_intact_packet(decoder: av.AudioCodecContext, packet: av.Packet) -> list[av.AudioFrame] | None:
    """Return the frames of `packet`, or None if it is corrupt. `decoder` needs STRICT_DECODER_OPTIONS."""
    codec = decoder.codec.canonical_name
    if codec in SYNC_FRAME_CODECS and _is_truncated(packet):
        return None
    try:
        with capture_log() as records:
            frames = decoder.decode(packet)
    # PyAV raises ValueError if the decoder cannot be opened.
    except (av.FFmpegError, ValueError):
        return None
    # PyAV does not raise an error that follows a decoded frame of the same packet.
    has_error = codec in ("aac", "aac_latm") and any(
        level <= ERROR_LEVEL and _AAC_SYNTAX_ERROR.search(text) for level, _, text in records
    )
    return None if has_error else frames
