"""Build TS packets (ISO/IEC 13818-1, 2.4.3), as arrays with one packet per row."""

from typing import TypeVar

import numpy as np

from streamconceal.bitstream.bits import START_CODE
from streamconceal.transport.model import NULL_PACKET, PTS_PERIOD, TICKS_PER_SECOND, TS_PACKET_SIZE
from streamconceal.transport.ts.packets import SYNC_BYTE, read_pids
from streamconceal.transport.ts.psi import PAT_PID, PAT_TABLE_ID, PMT_TABLE_ID, Programme, compute_crc32

NULL_PID, PID_COUNT = 0x1FFF, 0x2000
DEFAULT_PMT_PID = 0x1000
VIDEO_STREAM_ID = 0xE0
PCR_PER_TICK = 300
PCR_WRAP = PCR_PER_TICK * PTS_PERIOD
SYSTEM_CLOCK_RATE = TICKS_PER_SECOND * PCR_PER_TICK
_Pcrs = TypeVar("_Pcrs", int, np.ndarray)
_MAX_PAYLOAD_SIZE = TS_PACKET_SIZE - 4
_MARKER_BITS = 0x100010001
_RANDOM_ACCESS_INDICATOR, _PCR_FLAG = 0x40, 0x10


def encode_timestamp(prefix: int, ticks: int) -> bytes:
    parts = (ticks >> 30 & 7) << 33 | (ticks >> 15 & 0x7FFF) << 17 | (ticks & 0x7FFF) << 1
    return (prefix << 36 | parts | _MARKER_BITS).to_bytes(5)


def build_pes_packet(
    stream_id: int,
    payload: bytes,
    pts: int | None,
    dts: int | None = None,
    stream_id_extension: int | None = None,
) -> bytes:
    """Build a PES packet. `pts` and `dts` are in 90 kHz ticks, and are written modulo 2**33.

    Only a video `payload` may exceed 64 KB. Blu-ray audio has a `stream_id_extension`.
    """
    if pts is None:
        flags, fields = 0, b""
    elif dts is None or dts == pts:
        flags, fields = 0x80, encode_timestamp(2, pts)
    else:
        flags, fields = 0xC0, encode_timestamp(3, pts) + encode_timestamp(1, dts)
    if stream_id_extension is not None:
        flags, fields = flags | 1, fields + bytes([0x01, 0x81, stream_id_extension])
    length = 0 if stream_id & 0xF0 == VIDEO_STREAM_ID else 3 + len(fields) + len(payload)
    return START_CODE + bytes([stream_id, *length.to_bytes(2), 0x84, flags, len(fields)]) + fields + payload


def _build_header(pid: int, adaptation_field_control: int, *, payload_unit_start: bool = False) -> bytes:
    return bytes([SYNC_BYTE, payload_unit_start << 6 | pid >> 8, pid & 0xFF, adaptation_field_control << 4])


def _build_packet(pid: int, payload: bytes, fields: bytes, *, payload_unit_start: bool) -> bytes:
    adaptation_size = _MAX_PAYLOAD_SIZE - len(payload)
    if not adaptation_size:
        return _build_header(pid, 1, payload_unit_start=payload_unit_start) + payload
    adaptation = (
        bytes([adaptation_size - 1])
        + (fields or b"\0").ljust(adaptation_size - 1, b"\xff")[: adaptation_size - 1]
    )
    return (
        _build_header(pid, 3 if payload else 2, payload_unit_start=payload_unit_start) + adaptation + payload
    )


def _to_packet_array(data: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(data), np.uint8).reshape(-1, TS_PACKET_SIZE)


def packetize_pes(pid: int, data: bytes, *, random_access: bool = False) -> np.ndarray:
    """Split the PES packet `data` into TS packets whose continuity counters are 0."""
    fields = bytes([_RANDOM_ACCESS_INDICATOR]) * random_access
    first_payload_size = _MAX_PAYLOAD_SIZE - 2 * random_access
    full_packet_count, remainder = divmod(max(len(data) - first_payload_size, 0), _MAX_PAYLOAD_SIZE)
    middle = np.empty((full_packet_count, TS_PACKET_SIZE), np.uint8)
    middle[:, :4] = list(_build_header(pid, 1))
    middle[:, 4:] = np.frombuffer(
        data[first_payload_size : first_payload_size + full_packet_count * _MAX_PAYLOAD_SIZE], np.uint8
    ).reshape(full_packet_count, _MAX_PAYLOAD_SIZE)
    last = _build_packet(pid, data[-remainder:], b"", payload_unit_start=False) if remainder else b""
    return _to_packet_array(
        _build_packet(pid, data[:first_payload_size], fields, payload_unit_start=True)
        + middle.tobytes()
        + last
    )


def encode_pid(pid: int) -> bytes:
    return (0xE000 | pid).to_bytes(2)


def build_section(table_id: int, table_id_extension: int, version: int, body: bytes) -> bytes:
    fields = (0xB000 | len(body) + 9).to_bytes(2) + table_id_extension.to_bytes(2)
    return bytes([table_id]) + fields + bytes([0xC1 | version << 1, 0, 0]) + body


def packetize_section(pid: int, section: bytes) -> np.ndarray:
    """Append the CRC to `section`, whose length field already includes it, and split it into TS packets."""
    data = b"\0" + section + compute_crc32(section).to_bytes(4)
    return packetize_pes(pid, data.ljust(-(-len(data) // _MAX_PAYLOAD_SIZE) * _MAX_PAYLOAD_SIZE, b"\xff"))


def _encode_descriptor_loop(descriptors: bytes) -> bytes:
    return (0xF000 | len(descriptors)).to_bytes(2) + descriptors


def build_psi_packets(
    programme: Programme, pcr_pid: int, pmt_pid: int = DEFAULT_PMT_PID, version: int = 0
) -> np.ndarray:
    """Build the PAT and the PMT of a multiplex that contains only `programme`."""
    pat_body = programme.number.to_bytes(2) + encode_pid(pmt_pid)
    pat = build_section(PAT_TABLE_ID, programme.transport_stream_id, version, pat_body)
    pmt_body = encode_pid(pcr_pid) + _encode_descriptor_loop(programme.descriptors.get(None, b""))
    for pid, stream_type in programme.stream_types.items():
        pmt_body += bytes([stream_type]) + encode_pid(pid)
        pmt_body += _encode_descriptor_loop(programme.descriptors.get(pid, b""))
    pmt = build_section(PMT_TABLE_ID, programme.number, version, pmt_body)
    return np.concatenate([packetize_section(PAT_PID, pat), packetize_section(pmt_pid, pmt)])


def build_pcr_packet(pid: int, pcr: int) -> np.ndarray:
    """Build a packet without a payload that carries `pcr`, in 27 MHz ticks."""
    base, table_id_extension = divmod(pcr % PCR_WRAP, PCR_PER_TICK)
    fields = bytes([_PCR_FLAG]) + (base << 15 | 0x7E00 | table_id_extension).to_bytes(6)
    return _to_packet_array(_build_packet(pid, b"", fields, payload_unit_start=False))


def build_null_packets(count: int) -> np.ndarray:
    return _to_packet_array(NULL_PACKET * count)


def read_pcrs(packets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the packets that carry a PCR, and the PCRs in 27 MHz ticks."""
    indices = np.flatnonzero(
        (packets[:, 3] & 0x20 != 0) & (packets[:, 4] >= 7) & (packets[:, 5] & _PCR_FLAG != 0)
    )
    bits = packets[indices, 6:12].astype(np.int64) @ (1 << np.arange(40, -1, -8))
    return indices, (bits >> 15) * PCR_PER_TICK + (bits & 0x1FF)


def compute_pcr_delta(later: _Pcrs, earlier: _Pcrs | int) -> _Pcrs:
    return (later - earlier + PCR_WRAP // 2) % PCR_WRAP - PCR_WRAP // 2


def shift_continuity_counters(packets: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a copy of `packets` with `offsets`, a uint8 array indexed by PID, added to the counters."""
    packets, control = packets.copy(), packets[:, 3]
    packets[:, 3] = control & 0xF0 | (control + offsets[read_pids(packets)]) & 0x0F
    return packets


class ContinuityCounterWriter:
    def __init__(self) -> None:
        self._last_counters: dict[int, int] = {}

    def write_counters(self, packets: np.ndarray, skip_counts: np.ndarray | int = 0) -> np.ndarray:
        """Write the continuity counters of `packets` in place, continuing from the previous call.

        `skip_counts` is the number of counter values to skip before each packet.
        """
        pids, control = read_pids(packets), packets[:, 3].copy()
        steps = (control >> 4 & 1) + skip_counts
        for pid in set(np.flatnonzero(np.bincount(pids)).tolist()) - {NULL_PID}:
            indices = np.flatnonzero(pids == pid)
            counters = self._last_counters.get(pid, -1) + np.cumsum(steps[indices], dtype=np.int64)
            control[indices] = control[indices] & 0xF0 | (counters & 0x0F).astype(np.uint8)
            self._last_counters[pid] = int(counters[-1]) & 0x0F
        packets[:, 3] = control
        return packets
