"""Convert the payloads of one PID to fragments without PES headers (ISO/IEC 13818-1, 2.4.3.6)."""

from collections.abc import Iterator

import numpy as np

from streamconceal.bitstream.bits import START_CODE
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE, Fragment
from streamconceal.transport.timestamps import TimestampUnwrapper, compute_pts_delta
from streamconceal.transport.ts.packets import read_payload_offsets

NO_TIMESTAMP = -1
_FIXED_HEADER_SIZE = 9
_HEADER_SIZE_WITH_DTS = 19
_LENGTH_FIELD_END = 6
# A loss that the continuity counter misses has 16 packets, some of which may contain mostly stuffing.
_MIN_UNCOUNTED_LOSS = 8 * TS_PACKET_SIZE


def read_timestamp(field: bytes) -> int | None:
    if len(field) < 5 or not field[0] & field[2] & field[4] & 1:
        return None
    bits = int.from_bytes(field)
    return (bits >> 33 & 7) << 30 | (bits >> 17 & 0x7FFF) << 15 | bits >> 1 & 0x7FFF


def _read_timestamps(fields: np.ndarray) -> np.ndarray:
    byte0, byte1, byte2, byte3, byte4 = fields.astype(np.int64).T
    return (byte0 >> 1 & 7) << 30 | byte1 << 22 | (byte2 >> 1) << 15 | byte3 << 7 | byte4 >> 1


def read_dts_values(packets: np.ndarray) -> np.ndarray:
    """Return the DTS, or else the PTS or NO_TIMESTAMP, of the PES packet that starts in each of `packets`."""
    payload_offsets = read_payload_offsets(packets)
    headers = np.take_along_axis(
        packets,
        np.minimum(payload_offsets[:, None] + np.arange(_HEADER_SIZE_WITH_DTS), TS_PACKET_SIZE - 1),
        axis=1,
    )
    is_pes = (headers[:, :3] == (0, 0, 1)).all(axis=1) & (headers[:, 6] >> 6 == 2) & (packets[:, 3] < 0x80)
    has_timestamp = (
        is_pes & (payload_offsets + _HEADER_SIZE_WITH_DTS <= TS_PACKET_SIZE) & (headers[:, 7] & 0x80 != 0)
    )
    return np.where(
        has_timestamp,
        np.where(
            headers[:, 7] & 0x40, _read_timestamps(headers[:, 14:19]), _read_timestamps(headers[:, 9:14])
        ),
        NO_TIMESTAMP,
    )


def remove_timestamps(packet: bytes) -> bytes:
    """Return `packet`, which starts a PES packet, with stuffing in place of the optional fields."""
    start = int(read_payload_offsets(np.frombuffer(packet, np.uint8)[None])[0]) + _FIXED_HEADER_SIZE
    end = min(start + packet[start - 1], TS_PACKET_SIZE)
    return packet[: start - 2] + bytes([0, packet[start - 1]]) + b"\xff" * (end - start) + packet[end:]


def has_video_stream_id(packets: np.ndarray) -> np.ndarray:
    """Return a mask of the `packets`, each of which starts a PES packet, that belong to a video stream."""
    columns = np.minimum(read_payload_offsets(packets) + len(START_CODE), TS_PACKET_SIZE - 1)
    return packets[np.arange(len(packets)), columns] >> 4 == 0xE


class PesReader:
    """A reader that outputs payloads without buffering. Input chunking affects only fragment boundaries."""

    def __init__(self, pid: int, codec: str, unwrapper: TimestampUnwrapper) -> None:
        self.pid, self.codec = pid, codec
        self._unwrapper = unwrapper
        self._header: bytearray | None = None
        """The bytes of an incomplete PES header."""
        self._offset: int | None = None
        self._is_after_gap = False
        self._suspected_gap_offset: int | None = None
        self._remaining_size = 0
        """The number of bytes that PES_packet_length promises but that were not yet received."""

    def add_payload(self, payload: bytes, offset: int, *, payload_unit_start: bool) -> Iterator[Fragment]:
        if payload_unit_start and self._header is not None:
            self.mark_gap()
        if payload_unit_start and self._offset is not None and self._remaining_size >= _MIN_UNCOUNTED_LOSS:
            self.mark_suspected_gap(self._offset)
        self._remaining_size = 0 if payload_unit_start else self._remaining_size - len(payload)
        if payload_unit_start or self._offset is None:
            self._offset = offset
        fragment = Fragment(self.pid, self.codec, payload, self._offset)
        if payload_unit_start:
            self._header = bytearray()
        if self._header is not None:
            self._header += payload
            if (
                len(self._header) < _FIXED_HEADER_SIZE
                or len(self._header) < _FIXED_HEADER_SIZE + self._header[8]
            ):
                return
            data, self._header = self._header, None
            start = self._read_header(data, fragment)
            # After a corrupt header, keep the payload: parsing resumes at its next start code.
            self._is_after_gap |= start is None
            fragment.data = bytes(data[start or _FIXED_HEADER_SIZE :])
            fragment.payload_unit_start, fragment.has_corrupt_header = start is not None, start is None
        fragment.follows_gap, self._is_after_gap = self._is_after_gap, False
        fragment.suspected_gap_offset, self._suspected_gap_offset = self._suspected_gap_offset, None
        yield fragment

    def mark_gap(self) -> None:
        self._header, self._offset, self._is_after_gap, self._remaining_size = None, None, True, 0

    def mark_suspected_gap(self, offset: int) -> None:
        self._suspected_gap_offset = (
            offset if self._suspected_gap_offset is None else min(offset, self._suspected_gap_offset)
        )

    def _read_header(self, data: bytearray, fragment: Fragment) -> int | None:
        if not data.startswith(START_CODE) or data[6] >> 6 != 2:
            return None
        self._remaining_size = _LENGTH_FIELD_END + int.from_bytes(data[4:_LENGTH_FIELD_END]) - len(data)
        end = _FIXED_HEADER_SIZE + data[8]
        fields = bytes(data[_FIXED_HEADER_SIZE:end])
        pts = read_timestamp(fields[:5]) if data[7] & 0x80 else None
        if pts is not None:
            dts = read_timestamp(fields[5:10]) if data[7] & 0x40 else None
            delay = 0 if dts is None else compute_pts_delta(pts, dts)
            if not 0 <= delay <= 60 * TICKS_PER_SECOND:
                delay = 0
            fragment.dts = self._unwrapper.unwrap(self.pid, pts - delay)
            fragment.pts = fragment.dts + delay
        return end
