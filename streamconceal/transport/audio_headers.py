"""Parse the frame headers of the audio codecs that a transport stream carries.

FFmpeg's parsers attach corrupt bytes to the adjacent frames, so they cannot isolate a damaged frame.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

MAX_HEADER_SIZE = 12
MPEG_AUDIO_CODECS = ("mp1", "mp2", "mp3")
# ISO/IEC 11172-3 and 13818-3, in kbit/s, by (is MPEG-1, layer).
_MPEG_BIT_RATES = {
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_MPEG_SAMPLE_RATES = (44100, 48000, 32000)
# ATSC A/52, table 5.18.
_AC3_BIT_RATES = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 576, 640)
_AC3_SAMPLE_RATES = (48000, 44100, 32000)
_SYNC_PATTERN = re.compile(rb"\xff(?=[\xe2-\xfe]|\xff[^\xff])|\x56(?=[\xe0-\xff])|\x0b\x77|\x7f\xfe")
_OPUS_HEADER = re.compile(rb"\x7f[\xe0-\xff](\xff*[^\xff])")


class FrameHeader(NamedTuple):
    codec: str
    size: int
    """The size of the frame in bytes, including the header."""
    format_bits: int = 0
    """The header fields that are equal in all frames of a stream."""
    is_extension: bool = False
    """Whether this is a substream that belongs to the preceding frame."""
    payload_offset: int = 0
    """The number of leading bytes that the decoder must not receive."""

    def has_same_format(self, other: "FrameHeader | None") -> bool:
        return other is not None and (self.codec, self.format_bits) == (other.codec, other.format_bits)


class AudioFraming(NamedTuple):
    parse_header: Callable[[bytes], FrameHeader | None]
    """The argument is the first MAX_HEADER_SIZE bytes of a frame."""
    sync_pattern: re.Pattern[bytes] | None
    """None if frames have no sync word, and start only at the start of a PES packet."""


def _parse_adts_or_mpeg_header(data: bytes) -> FrameHeader | None:
    if data[1] & 0xF6 == 0xF0:
        size = int.from_bytes(data[3:6]) >> 5 & 0x1FFF
        return FrameHeader("aac", size, int.from_bytes(data[2:4]) & 0xFDC0) if size > 7 else None
    version, layer = data[1] >> 3 & 3, 4 - (data[1] >> 1 & 3)
    bit_rate_index, sample_rate_index = data[2] >> 4, data[2] >> 2 & 3
    if data[1] < 0xE0 or version == 1 or layer == 4 or bit_rate_index in (0, 15) or sample_rate_index == 3:
        return None
    sample_rate = _MPEG_SAMPLE_RATES[sample_rate_index] >> (2, 0, 1, 0)[version]
    bit_rate = 1000 * _MPEG_BIT_RATES[version == 3, layer][bit_rate_index - 1]
    slots_per_bit, slot_size = {1: (12, 4), 2: (144, 1), 3: (144 if version == 3 else 72, 1)}[layer]
    size = (slots_per_bit * bit_rate // sample_rate + (data[2] >> 1 & 1)) * slot_size
    return FrameHeader(MPEG_AUDIO_CODECS[layer - 1], size, sample_rate)


def _parse_loas_header(data: bytes) -> FrameHeader | None:
    size = int.from_bytes(data[1:3]) & 0x1FFF
    return FrameHeader("aac_latm", 3 + size) if data[1] >= 0xE0 and size else None


def _parse_ac3_header(data: bytes) -> FrameHeader | None:
    bitstream_id, sample_rate_code, size_code = data[5] >> 3, data[4] >> 6, data[4] & 0x3F
    if data[1] != 0x77 or bitstream_id > 16:
        return None
    if bitstream_id > 10:
        size = 2 * ((int.from_bytes(data[2:4]) & 0x7FF) + 1)
        is_extension = data[2] >> 6 == 1 or data[2] & 0x38 != 0
        return FrameHeader("eac3", size, sample_rate_code, is_extension) if size > 6 else None
    if sample_rate_code == 3 or size_code >= 2 * len(_AC3_BIT_RATES):
        return None
    word_count = _AC3_BIT_RATES[size_code >> 1] * 96000 // _AC3_SAMPLE_RATES[sample_rate_code]
    return FrameHeader("ac3", 2 * (word_count + (size_code & 1) * (sample_rate_code == 1)), sample_rate_code)


def _parse_dts_header(data: bytes) -> FrameHeader | None:
    """Parse a core or an extension substream header (ETSI TS 102 114, 5.3 and 7.5)."""
    fields = int.from_bytes(data[4:MAX_HEADER_SIZE].ljust(8, b"\0"))
    if data.startswith(b"\x7f\xfe\x80\x01"):
        size = (fields >> 36 & 0x3FFF) + 1
    elif data.startswith(b"\x64\x58\x20\x25"):
        size = (fields >> 21 & 0xFFFFF if fields >> 53 & 1 else fields >> 29 & 0xFFFF) + 1
    else:
        return None
    return FrameHeader("dca", size, is_extension=data[0] == 0x64) if size > MAX_HEADER_SIZE else None


_PARSERS_BY_FIRST_BYTE = {
    0xFF: _parse_adts_or_mpeg_header,
    0x56: _parse_loas_header,
    0x0B: _parse_ac3_header,
    0x7F: _parse_dts_header,
    0x64: _parse_dts_header,
}


def parse_sync_header(data: bytes) -> FrameHeader | None:
    """Parse the header of any codec that its sync word identifies."""
    parse = _PARSERS_BY_FIRST_BYTE.get(data[0]) if len(data) >= 6 else None
    return parse(data) if parse else None


def _parse_opus_header(data: bytes) -> FrameHeader | None:
    """Parse an opus_control_header. Each of its two trim flags adds a two-byte field."""
    if not (match := _OPUS_HEADER.match(data)):
        return None
    payload_offset = match.end() + 2 * (data[1] & 0x18).bit_count()
    return FrameHeader("opus", payload_offset + sum(match[1]), payload_offset=payload_offset)


def select_framing(codec: str) -> AudioFraming:
    """Return the framing for `codec`. Codecs with sync words share one, so that a stream can change codec."""
    if codec == "opus":
        return AudioFraming(_parse_opus_header, _OPUS_HEADER)
    if codec in ("s302m", "pcm_bluray"):
        return AudioFraming(
            lambda data: FrameHeader(codec, 4 + int.from_bytes(data[:2])) if len(data) > 4 else None, None
        )
    return AudioFraming(parse_sync_header, _SYNC_PATTERN)


def find_complete_frames(data: bytes) -> range:
    """Return the byte range of the consecutive complete frames at the start or the end of `data`."""
    for match in _SYNC_PATTERN.finditer(data):
        start = end = match.start()
        while (header := parse_sync_header(data[end : end + MAX_HEADER_SIZE])) and end + header.size <= len(
            data
        ):
            end += header.size
        if end > start and (start == 0 or end == len(data)):
            return range(start, end)
    return range(0)


def has_stream_mux_config(loas_frame: bytes) -> bool:
    return len(loas_frame) > 3 and loas_frame[3] < 0x80
