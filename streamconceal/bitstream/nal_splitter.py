"""Splitting of fragments into NAL units at start codes.

A gap truncates the current NAL unit, and the bytes from the gap to the next start code are dropped.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.fragment import Fragment, FragmentEnd
from streamconceal.errors import InputError

MAX_PICTURE_BYTES = 64 << 20
PICTURE_TOO_LARGE_MESSAGE = f"a coded picture is above the limit of {MAX_PICTURE_BYTES >> 20} MiB"
ZERO_RUN = b"\0\0\0"
"""No supported codec allows this sequence inside a slice, so it marks a zero-filled gap."""
_NO_PES_START = 1 << 62


@dataclass(slots=True)
class NalUnit:
    """An H.264 or HEVC NAL unit, or an MPEG-2 start code unit, without the start code prefix."""

    data: bytes
    offset: int
    timestamps: tuple[int, int] | None = None
    """The PTS and DTS of the PES packet, if this is the first NAL unit that starts in that packet."""
    is_aligned: bool = False
    """Whether the input can be split at `offset`."""
    is_addressable: bool = False
    """Whether the unit is inside a PES packet, and `offset` identifies its position there."""
    follows_gap: bool = False
    follows_corrupt_header: bool = False
    """Whether this is the first NAL unit after an invalid PES header."""
    is_truncated: bool = False
    """Whether a gap follows, so that the end of `data` may be missing."""
    suspected_gap_offset: int | None = None
    end: FragmentEnd = FragmentEnd.OPEN


def _trim_unwritten_tail(nal_data: bytes) -> bytes:
    """Remove the unwritten 0x00 or 0xFF bytes that can end an interrupted recording, which count as loss."""
    nal_data = nal_data.partition(ZERO_RUN)[0].rstrip(b"\xff")
    if len(nal_data) > MAX_PICTURE_BYTES:
        raise InputError(PICTURE_TOO_LARGE_MESSAGE)
    return nal_data


class _NalSplitter:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._current_unit: NalUnit | None = None
        self._next_unit = NalUnit(b"", 0)
        self._pes_byte_count = _NO_PES_START
        """The number of bytes since the start of the PES packet."""

    def feed(self, fragment: Fragment) -> Iterator[NalUnit]:
        if is_oversized := len(self._buffer) > MAX_PICTURE_BYTES:
            self._buffer = bytearray(_trim_unwritten_tail(bytes(self._buffer)))
        if fragment.follows_gap or is_oversized:
            yield from self.flush(is_truncated=True)
            self._next_unit.timestamps, self._pes_byte_count = None, _NO_PES_START
        self._next_unit.follows_corrupt_header |= fragment.has_corrupt_header
        if fragment.payload_unit_start:
            self._pes_byte_count = 0
        previous_timestamps = self._next_unit.timestamps
        if fragment.pts is not None and fragment.dts is not None:
            self._next_unit.timestamps = fragment.pts, fragment.dts
        if self._next_unit.suspected_gap_offset is None:
            self._next_unit.suspected_gap_offset = fragment.suspected_gap_offset
        data, buffered_size = self._buffer, len(self._buffer)
        data += fragment.data
        start, start_code_offset = 0, data.find(START_CODE, max(buffered_size - 2, 0))
        while start_code_offset >= 0:
            yield from self._emit_unit(bytes(data[start:start_code_offset]), is_truncated=False)
            self._current_unit, self._next_unit = self._next_unit, NalUnit(b"", 0)
            if start_code_offset < buffered_size and fragment.pts is not None:
                # The start code began in the previous PES packet.
                self._next_unit.timestamps, self._current_unit.timestamps = (
                    self._current_unit.timestamps,
                    previous_timestamps,
                )
            self._current_unit.offset = (
                fragment.offset + (start_code_offset - buffered_size) * fragment.is_raw
            )
            self._current_unit.is_aligned = (
                fragment.is_raw or 0 <= self._pes_byte_count + start_code_offset - buffered_size <= 1
            )
            if fragment.data_offset is not None and not self._current_unit.is_aligned:
                offset = fragment.data_offset + start_code_offset - buffered_size
                self._current_unit.offset = max(offset, fragment.offset)
                self._current_unit.is_addressable = offset >= fragment.offset
            start = start_code_offset + len(START_CODE)
            start_code_offset = data.find(START_CODE, start)
        self._pes_byte_count += len(fragment.data)
        del data[: start if self._current_unit else max(len(data) - 2, 0)]
        if fragment.end is not FragmentEnd.OPEN and self._current_unit:
            self._current_unit.end = fragment.end
            yield from self._emit_unit(bytes(data), is_truncated=fragment.end is FragmentEnd.TRUNCATED)
            data.clear()

    def flush(self, *, is_truncated: bool) -> Iterator[NalUnit]:
        yield from self._emit_unit(bytes(self._buffer), is_truncated=is_truncated)
        self._buffer.clear()
        self._next_unit.follows_gap |= is_truncated

    def _emit_unit(self, data: bytes, *, is_truncated: bool) -> Iterator[NalUnit]:
        nal_unit, self._current_unit = self._current_unit, None
        if nal_unit is not None and data:
            nal_unit.data, nal_unit.is_truncated = data, is_truncated
            yield nal_unit


def split_nal_units(fragments: Iterable[Fragment]) -> Iterator[NalUnit]:
    splitter = _NalSplitter()
    for fragment in fragments:
        yield from splitter.feed(fragment)
    yield from splitter.flush(is_truncated=False)
