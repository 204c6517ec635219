"""Recognition of the video frames that were copied from the input, in any container format."""

import zlib

from streamconceal.bitstream.bits import START_CODE

_TAIL_BYTES = 256
_INDEX_BITS = 26


def compute_frame_checksum(data: memoryview, length_size: int) -> int:
    """Return a checksum of the end of the frame's last NAL unit, which remuxing does not change."""
    start = offset = 0
    while length_size and offset < len(data):
        start = offset + length_size
        size = int.from_bytes(data[offset:start])
        offset = start + size if size else len(data)
    # Annex B adds zero bytes between NAL units, so the tail is cut to its size after they are removed.
    tail = bytes(data[max(start, len(data) - 2 * _TAIL_BYTES) :]).rstrip(b"\0")
    return zlib.crc32(tail.rpartition(START_CODE)[2][-_TAIL_BYTES:])


class ChecksumSet:
    """A bit array of 8 MiB. It reports an absent checksum with a probability of count / 2**26."""

    def __init__(self) -> None:
        self._bits = bytearray(1 << _INDEX_BITS - 3)

    def add(self, checksum: int) -> None:
        index = checksum >> 32 - _INDEX_BITS
        self._bits[index >> 3] |= 1 << (index & 7)

    def __contains__(self, checksum: int) -> bool:
        index = checksum >> 32 - _INDEX_BITS
        return bool(self._bits[index >> 3] >> (index & 7) & 1)
