"""Reading and writing of PNG files (ISO/IEC 15948) with their ancillary chunks."""

import struct
import zlib
from collections.abc import Iterator

import imagecodecs

from streamconceal.images.limits import check_pixel_count
from streamconceal.images.page import EXIF_ORIENTATION_TAG, ImagePage, swap_red_and_blue

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_END = len(SIGNATURE) + 25
_MAX_PROFILE_BYTES = 1 << 24
# These chunks are not marked safe to copy, but stay valid because the color space is unchanged.
_COLOR_CHUNK_TYPES = {b"cHRM", b"cICP", b"cLLI", b"gAMA", b"iCCP", b"mDCV", b"sRGB"}
_SAFE_TO_COPY_BIT = 0x20


def decode_png(data: bytes) -> ImagePage:
    check_pixel_count(*struct.unpack_from(">II", data, len(SIGNATURE) + 8))
    chunks = [
        chunk
        for chunk in _iter_chunks(data)
        if chunk[4:8] in {b"acTL", *_COLOR_CHUNK_TYPES} or chunk[7] & _SAFE_TO_COPY_BIT
    ]
    payloads = {chunk[4:8]: chunk[8:-4] for chunk in chunks}
    if b"acTL" in payloads:
        raise NotImplementedError("animated PNG")
    compressed_profile = payloads.get(b"iCCP", b"").partition(b"\0")[2][1:]
    return ImagePage(
        swap_red_and_blue(imagecodecs.png_decode(data)),
        zlib.decompressobj().decompress(compressed_profile, _MAX_PROFILE_BYTES),
        _read_orientation(payloads.get(b"eXIf", b"")),
        png_chunks=chunks,
    )


def encode_png(page: ImagePage) -> bytes:
    data = bytes(imagecodecs.png_encode(swap_red_and_blue(page.pixels).copy(order="C"), level=1))
    chunks = page.png_chunks
    if page.icc_profile and not chunks:
        chunks = [_build_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(page.icc_profile))]
    return b"".join([data[:_HEADER_END], *chunks, data[_HEADER_END:]])


def _iter_chunks(data: bytes) -> Iterator[bytes]:
    offset = len(SIGNATURE)
    while offset + 12 <= len(data) and data[offset + 4 : offset + 8] != b"IEND":
        end = offset + 12 + int.from_bytes(data[offset : offset + 4])
        yield data[offset:end]
        offset = end


def _build_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    return len(payload).to_bytes(4) + chunk_type + payload + zlib.crc32(chunk_type + payload).to_bytes(4)


def _read_orientation(exif: bytes) -> int:
    """Return the orientation in the first IFD of `exif`, or 1 if it is absent or unreadable."""
    byte_order = "<" if exif.startswith(b"II") else ">"
    try:
        (ifd_offset,) = struct.unpack_from(byte_order + "I", exif, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", exif, ifd_offset)
        entries = exif[ifd_offset + 2 : ifd_offset + 2 + 12 * entry_count]
        return dict(struct.iter_unpack(byte_order + "H6xH2x", entries)).get(EXIF_ORIENTATION_TAG, 1)
    except struct.error:
        return 1
