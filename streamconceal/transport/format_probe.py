"""Detect the format of a stream from its first bytes, regardless of the file name."""

import re
from collections import Counter

# Each pattern matches the fixed bits of a sequence-level header, which are unlikely in random data.
_SEQUENCE_HEADERS = {
    "h264": rb"[\x27\x47\x67][\x2c\x42\x4d\x53\x56\x58\x64\x6e\x76\x7a\x80\x90\xf4]",
    "hevc": rb"\x40\x01.{2}\xff\xff",
    "mpeg2video": rb"\xb3.{8,137}?\x00\x00\x01\xb5[\x10-\x1f]",
}
_SEQUENCE_HEADER = re.compile(
    rb"\x00\x00\x01(?:%b)" % b"|".join(b"(?P<%b>%b)" % (n.encode(), p) for n, p in _SEQUENCE_HEADERS.items()),
    re.DOTALL,
)
MP4, MATROSKA, CAPTURE = "an MP4 or QuickTime file", "a Matroska or WebM file", "a packet capture"
FLV, PROGRAM_STREAM = "an FLV file", "an MPEG program stream"
DEMUXERS = {MP4: "mp4", MATROSKA: "matroska", FLV: "flv"}
SEEKABLE_FORMATS = (CAPTURE, PROGRAM_STREAM, *DEMUXERS)
"""The formats that cannot be read in one pass."""
_CONTAINER_SIGNATURES = {
    MP4: rb".{4}(ftyp|moov|mdat|styp|moof|wide|free)",
    MATROSKA: rb"\x1a\x45\xdf\xa3",
    "an AVI or WAV file": rb"RIFF",
    FLV: rb"FLV\x01",
    PROGRAM_STREAM: rb"\x00\x00\x01\xba",
    "an MXF file": rb"\x06\x0e\x2b\x34",
    "an ASF file": rb"\x30\x26\xb2\x75",
    "a WTV file": rb"\xb7\xd8\x00\x20\x37\x49\xda\x11",
    "a NUT file": rb"nut/multimedia",
    "an Ogg file": rb"OggS",
    "a RealMedia file": rb"\.RMF",
    "an IVF file": rb"DKIF",
    "a DHAV (Dahua) file": rb"DHAV|DAHUA",
    "a Hikvision recording": rb"IMKH",
    "a GXF file": rb"\x00{4}\x01\xbc",
    "a ZIP archive": rb"PK\x03\x04",
    CAPTURE: rb"\xd4\xc3\xb2\xa1|\xa1\xb2\xc3\xd4|\x4d\x3c\xb2\xa1|\xa1\xb2\x3c\x4d|\x0a\x0d\x0d\x0a",
    "uncompressed video": rb"YUV4MPEG2",
    "a playlist": rb"(\xef\xbb\xbf)?(#EXTM3U|ffconcat )",
    "a session description": rb"v=0\r?\n",
}
# Emulation prevention excludes these sequences from a stream, but binary container headers are full of them.
# A longer run of zeros is zero fill. The system start codes of ISO/IEC 13818-1 belong to PES packets.
_CONTAINER_DATA = re.compile(rb"[^\x00]\x00{3,15}[^\x00\x01]|\x00\x00\x01[\xb9-\xff]")
_MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
_MATROSKA_TRACKS = re.compile(rb"\x16\x54\xae\x6b.{1,14}\xae.{1,8}\xd7\x81", re.DOTALL)
_PACK_HEADER = re.compile(
    rb"\x00\x00\x01\xba(?:[\x21-\x2f].{7}|[\x44-\x7f].{9}\xff{0,7})\x00\x00\x01[\xbb-\xfd]", re.DOTALL
)
_MAX_STRUCTURE_ERRORS, _MAX_ERRORS_PER_START_CODE = 8, 0.05


def has_elementary_structure(probe_data: bytes) -> bool:
    """Return whether only video lies between the start codes of `probe_data`, apart from some damage."""
    max_error_count = _MAX_STRUCTURE_ERRORS + _MAX_ERRORS_PER_START_CODE * probe_data.count(b"\0\0\1")
    has_clusters = probe_data.count(_MATROSKA_CLUSTER_ID) > 1
    return not has_clusters and len(_CONTAINER_DATA.findall(probe_data)) <= max_error_count


def has_matroska_tracks(probe_data: bytes) -> bool:
    """Return whether `probe_data` has a Tracks element, which identifies Matroska without its signature."""
    return bool(_MATROSKA_TRACKS.search(probe_data))


def has_pack_headers(probe_data: bytes) -> bool:
    """Return whether `probe_data` is from a program stream, which need not start with a pack."""
    return len(_PACK_HEADER.findall(probe_data)) > 1


def probe_elementary_codec(probe_data: bytes) -> str | None:
    match_counts = Counter(match.lastgroup for match in _SEQUENCE_HEADER.finditer(probe_data))
    return match_counts.most_common(1)[0][0] if match_counts else None


def probe_container(probe_data: bytes) -> str | None:
    return next(
        (name for name, magic in _CONTAINER_SIGNATURES.items() if re.match(magic, probe_data, re.DOTALL)),
        None,
    )
