"""Find TS packets in a byte stream (ISO/IEC 13818-1, 2.4.3), and resynchronize after damage."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamconceal.transport.model import TS_PACKET_SIZE, Loss, LossCause

SYNC_BYTE = 0x47
PACKETS_PER_DATAGRAM = 7
# Blu-ray and AVCHD add a four-byte arrival time; DVB and ISDB may keep 16 bytes of parity.
STRIDES = (188, 192, 204)
_SYNCS_TO_DETECT = 8
_SYNCS_TO_LOCK = 3
_MAX_BATCH_PACKETS = 1 << 14
_HEADER_SIZE = 4


class PacketBatch(NamedTuple):
    packets: np.ndarray
    """An array with one packet per row."""
    offsets: np.ndarray
    zero_fill_offset: int = TS_PACKET_SIZE
    """The offset in the last packet at which a zero-filled run starts."""


def _find_sync_run(data: np.ndarray, stride: int, sync_count: int) -> int | None:
    """Return the offset of the first run of `sync_count` sync bytes that are `stride` bytes apart."""
    is_sync = data == SYNC_BYTE
    candidate_count = len(data) - stride * (sync_count - 1)
    if candidate_count <= 0:
        return None
    run = is_sync[:candidate_count].copy()
    for index in range(1, sync_count):
        run &= is_sync[index * stride : index * stride + candidate_count]
    # With 192-byte packets, a high byte of the preceding arrival time can stay equal to the sync byte.
    for shift in range(1, 5 if stride == 192 else 0):
        run[:-shift] &= ~(run[shift:] & (shift > 2))
    return int(run.argmax()) if run.any() else None


def detect_stride(probe_data: bytes) -> int | None:
    data = np.frombuffer(probe_data, np.uint8)
    sync_count = min(_SYNCS_TO_DETECT, max(_SYNCS_TO_LOCK, len(probe_data) // max(STRIDES) - 1))
    starts = {}
    for stride in STRIDES:
        start = _find_sync_run(data, stride, sync_count)
        # Reject text that repeats the letter G, which equals the sync byte.
        if start is not None and (data[start : start + stride] != SYNC_BYTE).any():
            starts[stride] = start
    return min(starts, key=starts.__getitem__, default=None)


def is_ts_payload(payload: bytes, strides: Iterable[int] = STRIDES) -> bool:
    """Return whether the datagram `payload` consists of complete TS packets with one of `strides`."""
    return any(not len(payload) % stride and set(payload[::stride]) == {SYNC_BYTE} for stride in strides)


def _is_continuous(packet: np.ndarray, next_header: np.ndarray) -> bool:
    same_pid = (packet[1] ^ next_header[1]) & 0x1F == 0 and packet[2] == next_header[2]
    return bool(same_pid and (int(next_header[3]) - int(packet[3])) & 0x0F == 1)


class PacketFramer:
    """A framer that outputs a packet once the next sync byte confirms its end."""

    def __init__(self, stride: int, offset: int = 0, *, starts_at_packet: bool = False) -> None:
        """Without `starts_at_packet`, the packets before the first run of sync bytes are skipped."""
        self._stride = stride
        self._buffer = np.empty(0, np.uint8)
        self._offset = offset
        self._is_locked = starts_at_packet
        self._unconfirmed_packet: PacketBatch | None = None
        """The last packet before a sync loss."""
        self._is_zero_filled = False

    def feed(self, chunk: bytes) -> Iterator[PacketBatch | Loss]:
        self._buffer = np.concatenate([self._buffer, np.frombuffer(chunk, np.uint8)])
        while True:
            if not self._is_locked:
                yield from self._acquire_sync(_SYNCS_TO_LOCK)
            if not self._is_locked:
                return
            yield from self._read_packets()
            if self._is_locked:
                return

    def finish(self) -> Iterator[PacketBatch | Loss]:
        if self._is_locked and len(self._buffer) >= TS_PACKET_SIZE:
            yield self._peek_packets(1)
        elif self._unconfirmed_packet is not None:
            yield from self._report_sync_loss(self._offset + len(self._buffer), None)
        elif is_ts_payload(self._buffer.tobytes(), [self._stride]):
            # A run between two RTP gaps can be too short to acquire sync.
            yield self._peek_packets(len(self._buffer) // self._stride)

    @property
    def end_offset(self) -> int:
        """The input offset of the next byte to be fed."""
        return self._offset + len(self._buffer)

    def _peek_packets(self, count: int) -> PacketBatch:
        packets = np.lib.stride_tricks.sliding_window_view(self._buffer, TS_PACKET_SIZE)[:: self._stride][
            :count
        ]
        return PacketBatch(packets, self._offset + np.arange(count) * self._stride)

    def _skip_bytes(self, count: int) -> None:
        self._buffer = self._buffer[count:]
        self._offset += count

    def _read_packets(self) -> Iterator[PacketBatch]:
        # The bounded scan keeps the run time linear for a stream that loses sync repeatedly.
        while (header_limit := len(self._buffer) - _HEADER_SIZE + 1) > self._stride:
            scan_limit = min(header_limit, _MAX_BATCH_PACKETS * self._stride)
            in_sync = self._buffer[self._stride : scan_limit : self._stride] == SYNC_BYTE
            count = len(in_sync) if in_sync.all() else int(in_sync.argmin())
            if count:
                yield self._peek_packets(count)
                self._skip_bytes(count * self._stride)
            if count < len(in_sync):
                self._unconfirmed_packet = self._peek_packets(1)
                self._is_zero_filled = not self._buffer[self._stride : self._stride + _HEADER_SIZE].any()
                self._is_locked = False
                self._skip_bytes(1)
                return

    def _acquire_sync(self, sync_count: int) -> Iterator[PacketBatch | Loss]:
        window = 64 * self._stride
        overlap = (sync_count - 1) * self._stride + 4
        while (start := _find_sync_run(self._buffer[:window], self._stride, sync_count)) is None:
            if len(self._buffer) <= overlap:
                return
            self._skip_bytes(min(window, len(self._buffer)) - overlap)
        self._skip_bytes(start)
        self._is_locked = True
        if self._unconfirmed_packet is not None:
            yield from self._report_sync_loss(self._offset, self._buffer[:4])

    def _report_sync_loss(
        self, resume_offset: int, next_header: np.ndarray | None
    ) -> Iterator[PacketBatch | Loss]:
        """Yield the intact part of the packet before a sync loss, and then the loss."""
        assert self._unconfirmed_packet is not None
        last, self._unconfirmed_packet = self._unconfirmed_packet, None
        start = int(last.offsets[0])
        distance = resume_offset - start
        if self._is_zero_filled and distance > self._stride:
            intact_size = len(last.packets[0].tobytes().rstrip(b"\0"))
            yield last._replace(zero_fill_offset=intact_size)
            yield Loss(LossCause.ZERO_FILL, start + intact_size, distance - intact_size)
            return
        is_insertion = distance > self._stride and (
            next_header is None or _is_continuous(last.packets[0], next_header)
        )
        if is_insertion or distance % self._stride == 0:
            yield last
            start += self._stride
        yield Loss(LossCause.LOST_SYNC, start, resume_offset - start)


def iter_batches(chunks: Iterable[bytes], stride: int) -> Iterator[PacketBatch]:
    """Yield the packets in `chunks`, without checking or reporting anything else."""
    framer = PacketFramer(stride)
    for chunk in chain(chunks, [None]):
        events = framer.finish() if chunk is None else framer.feed(chunk)
        yield from (event for event in events if isinstance(event, PacketBatch))


def read_pids(packets: np.ndarray) -> np.ndarray:
    return (packets[:, 1].astype(np.int32) & 0x1F) << 8 | packets[:, 2]


def read_payload_offsets(packets: np.ndarray) -> np.ndarray:
    has_adaptation = packets[:, 3] & 0x20 != 0
    return np.minimum(np.where(has_adaptation, packets[:, 4].astype(np.int32) + 5, 4), TS_PACKET_SIZE)
