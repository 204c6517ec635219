"""TS packets with the hashes and the header fields by which recordings are compared."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.packetizer import NULL_PID, read_pcrs
from streamconceal.transport.ts.packets import read_pids
from streamconceal.transport.ts.pes import NO_TIMESTAMP, has_video_stream_id, read_dts_values

COUNTER_PERIOD = 16
PID_COUNT = NULL_PID + 1
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PCR_FIELD = slice(6, 12)
_WORD_WEIGHTS = (
    np.random.default_rng(0).integers(1 << 63, size=TS_PACKET_SIZE // 4 - 1, dtype=np.uint64) * 2 + 1
)


def _compute_hashes(packets: np.ndarray) -> np.ndarray:
    return np.einsum("ij,j->i", packets[:, 4:].view(np.uint32), _WORD_WEIGHTS)


def _compute_payload_hashes(packets: np.ndarray, has_payload: np.ndarray) -> np.ndarray:
    """Hash the bytes after each header. A PCR beside a payload is excluded, because receivers restamp it."""
    hashes = _compute_hashes(packets)
    indices = np.flatnonzero(has_payload & (packets[:, 3] & 0x20 != 0))
    indices = indices[read_pcrs(packets[indices])[0]]
    masked_packets = packets[indices]
    masked_packets[:, _PCR_FIELD] = 0
    hashes[indices] = _compute_hashes(masked_packets)
    return hashes


@dataclass(frozen=True)
class PacketTable:
    """Arrays with one entry per packet."""

    packets: np.ndarray
    offsets: np.ndarray
    pids: np.ndarray
    counters: np.ndarray
    """The continuity counter, or -1 for a packet that does not advance it."""
    dts_values: np.ndarray
    payload_hashes: np.ndarray
    keys: np.ndarray
    """A hash of the header and the payload. All null packets have the same key."""

    @classmethod
    def from_packets(cls, packets: np.ndarray, offsets: np.ndarray) -> Self:
        headers = packets[:, :4].copy()
        pids = read_pids(headers)
        has_payload = (headers[:, 3] & 0x10 != 0) & (pids != NULL_PID)
        start_indices = np.flatnonzero(has_payload & (headers[:, 1] & 0x40 != 0))
        dts_values = np.full(len(packets), NO_TIMESTAMP)
        dts_values[start_indices] = read_dts_values(packets[start_indices])
        hashes = _compute_payload_hashes(packets, has_payload)
        keys = hashes + headers.view(np.uint32)[:, 0] * HASH_MULTIPLIER
        hashes[pids == NULL_PID] = keys[pids == NULL_PID] = 0
        counters = np.where(has_payload, (headers[:, 3] & 0x0F).astype(np.int8), -1)
        return cls(packets, offsets, pids, counters, dts_values, hashes, keys)

    @classmethod
    def from_tables(cls, tables: list[Self]) -> Self:
        tables = tables or [cls.from_packets(np.empty((0, TS_PACKET_SIZE), np.uint8), np.empty(0, np.int64))]
        return cls(*(np.concatenate([getattr(table, item.name) for table in tables]) for item in fields(cls)))

    @property
    def starts_picture(self) -> np.ndarray:
        """A mask of the video packets that have a timestamp."""
        mask = self.dts_values != NO_TIMESTAMP
        mask[mask] = has_video_stream_id(self.packets[mask])
        return mask

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        return type(self)(*(getattr(self, item.name)[selection] for item in fields(self)))
