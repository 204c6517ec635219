"""Parse programme-specific information: the PAT and the PMTs (ISO/IEC 13818-1, 2.4.4)."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from streamconceal.errors import InputError

PAT_PID = 0
PAT_TABLE_ID, PMT_TABLE_ID = 0x00, 0x02
_MAX_HISTORY = 256
MAX_STREAMS = 512
TOO_MANY_STREAMS = f"the input has more than the limit of {MAX_STREAMS} streams"
_MAX_PROGRAMMES = 256

VIDEO_CODECS = {0x02: "mpeg2video", 0x1B: "h264", 0x24: "hevc"}
STREAM_TYPES = {codec: stream_type for stream_type, codec in VIDEO_CODECS.items()}
UNSUPPORTED_VIDEO_TYPES = {
    0x01: "MPEG-1",
    0x10: "MPEG-4 Part 2",
    0x21: "JPEG 2000",
    0x32: "JPEG XS",
    0x33: "VVC",
    0x42: "AVS",
    0xD1: "Dirac",
    0xD2: "AVS2",
    0xD4: "AVS3",
    0xEA: "VC-1",
}
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass(frozen=True)
class Programme:
    number: int
    stream_types: dict[int, int]
    """The stream type of each PID, in PMT order."""
    descriptors: dict[int | None, bytes] = field(default_factory=dict, compare=False)
    """The descriptor loop of each PID. The key None holds the programme-level descriptors."""
    pmt_pid: int | None = field(default=None, compare=False)
    transport_stream_id: int = field(default=1, compare=False)

    @property
    def video(self) -> tuple[int, str] | None:
        """The PID and the codec of the first supported video stream."""
        stream_types = self.stream_types.items()
        return next(
            (
                (pid, VIDEO_CODECS[stream_type])
                for pid, stream_type in stream_types
                if stream_type in VIDEO_CODECS
            ),
            None,
        )


def compute_crc32(data: bytes) -> int:
    """Return the MPEG-2 CRC-32, which is zlib's with reversed bit order and no final inversion."""
    mirrored = zlib.crc32(data.translate(_REVERSED_BITS)) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_REVERSED_BITS))


def is_intact_section(section: bytes) -> bool:
    return len(section) >= 12 and compute_crc32(section) == 0


def _read_field(data: bytes, offset: int, bit_count: int) -> int:
    return int.from_bytes(data[offset : offset + 2]) & ((1 << bit_count) - 1)


class SectionAssembler:
    """An assembler of sections from the payloads of each PID. It drops sections with an invalid CRC."""

    def __init__(self) -> None:
        self._partial_sections: dict[int, bytes] = {}

    def feed(self, pid: int, payload: bytes, payload_unit_start: bool) -> Iterator[bytes]:
        return filter(is_intact_section, self.feed_unchecked(pid, payload, payload_unit_start))

    def feed_unchecked(self, pid: int, payload: bytes, payload_unit_start: bool) -> Iterator[bytes]:
        """Also yield the sections whose CRC is invalid or absent."""
        if payload_unit_start and payload:
            pointer = 1 + payload[0]
            yield from self._collect_sections(pid, payload[1:pointer])
            self._partial_sections[pid] = b""
            payload = payload[pointer:]
        yield from self._collect_sections(pid, payload)

    def _collect_sections(self, pid: int, payload: bytes) -> Iterator[bytes]:
        if pid not in self._partial_sections:
            return
        data = self._partial_sections.pop(pid) + payload
        while data and data[0] != 0xFF:
            size = 3 + _read_field(data, 1, 12)
            if len(data) < max(size, 3):
                self._partial_sections[pid] = data
                return
            yield data[:size]
            data = data[size:]


class PsiParser:
    def __init__(self) -> None:
        self.pids = {PAT_PID}
        self.programmes: dict[int, Programme] = {}
        """The current programmes by number, in the arrival order of their first PMTs."""
        self.history: list[Programme] = []
        """The distinct versions of all programmes, up to _MAX_HISTORY."""
        self._elementary_pids: set[int] = set()
        self._section_assembler = SectionAssembler()
        self._latest_sections: dict[int, bytes] = {}
        self._transport_stream_id = 1
        self._pat_sections: dict[int, dict[int, int]] = {}
        self.pmt_pids: dict[int, int] = {}
        """The PMT's PID for each programme number in the latest PAT."""

    def is_in_pat(self, programme_number: int) -> bool:
        """Return whether the latest PAT lists the programme. `programmes` also retains the removed ones."""
        return programme_number in self.pmt_pids

    def feed(self, pid: int, payload: bytes, payload_unit_start: bool) -> bool:
        """Return whether `payload` completes a section that differs from the previous one on `pid`."""
        is_changed = False
        for section in self._section_assembler.feed(pid, payload, payload_unit_start):
            is_changed |= self.add_section(pid, section)
        return is_changed

    def add_section(self, pid: int, section: bytes) -> bool:
        """Return whether the intact `section` differs from the previous one on `pid`."""
        # Sections repeat many times per second and rarely change.
        if section == self._latest_sections.get(pid):
            return False
        self._latest_sections[pid] = section
        self._parse_section(pid, section)
        return True

    def _parse_pat(self, section: bytes) -> None:
        entries = [
            (number, _read_field(section, offset + 2, 13))
            for offset in range(8, len(section) - 7, 4)
            if (number := _read_field(section, offset, 16))
        ]
        self.pids |= {pid for _, pid in entries}
        section_number, last_section_number = section[6:8]
        self._pat_sections = {
            index: pids for index, pids in self._pat_sections.items() if index <= last_section_number
        } | {section_number: dict(entries)}
        self.pmt_pids = {number: pid for pids in self._pat_sections.values() for number, pid in pids.items()}
        if (transport_stream_id := _read_field(section, 3, 16)) != self._transport_stream_id:
            self._transport_stream_id = transport_stream_id
            for number, programme in self.programmes.items():
                self.programmes[number] = replace(programme, transport_stream_id=transport_stream_id)

    def _parse_section(self, pid: int, section: bytes) -> None:
        if not section[5] & 1:
            return
        body = section[8:-4]
        if pid == PAT_PID and section[0] == PAT_TABLE_ID:
            self._parse_pat(section)
        elif section[0] == PMT_TABLE_ID:
            number = _read_field(section, 3, 16)
            streams = list(_iter_pmt_streams(body))
            descriptors = {None: body[4 : 4 + _read_field(body, 2, 12)]} | {
                pid: es_info for pid, _, es_info in streams
            }
            stream_types = {pid: stream_type for pid, stream_type, _ in streams}
            programme = Programme(number, stream_types, descriptors, pid, self._transport_stream_id)
            self.programmes[number] = programme
            if programme not in self.history and len(self.history) < _MAX_HISTORY:
                self.history.append(programme)
            self._elementary_pids |= stream_types.keys()
        if len(self._elementary_pids) > MAX_STREAMS:
            raise InputError(TOO_MANY_STREAMS)
        if max(len(self.pids) - 1, len(self.programmes)) > _MAX_PROGRAMMES:
            raise InputError(f"the input has more than the limit of {_MAX_PROGRAMMES} programmes")


def _iter_pmt_streams(body: bytes) -> Iterator[tuple[int, int, bytes]]:
    offset = 4 + _read_field(body, 2, 12)
    while offset + 5 <= len(body):
        end = offset + 5 + _read_field(body, offset + 3, 12)
        yield _read_field(body, offset + 1, 13), body[offset], body[offset + 5 : end]
        offset = end


def replace_pmt_entries(payload: bytes, entries: Mapping[tuple[int, int], tuple[int, int]]) -> bytes:
    """Map (PID, stream type) pairs through `entries`, in the PMT that starts in `payload`."""
    start = 1 + payload[0]
    section = bytearray(payload[start : start + 3 + _read_field(payload, start + 1, 12)])
    if section[:1] != bytes([PMT_TABLE_ID]):
        return payload
    if not is_intact_section(bytes(section)):
        raise InputError("cannot change the codec in TS output: the PMT spans several packets")
    offset = 12 + _read_field(bytes(section), 10, 12)
    for pid, stream_type, descriptors in _iter_pmt_streams(bytes(section[8:-4])):
        if entry := entries.get((pid, stream_type)):
            section[offset : offset + 3] = bytes([entry[1]]) + (0xE000 | entry[0]).to_bytes(2)
        offset += 5 + len(descriptors)
    section[-4:] = compute_crc32(bytes(section[:-4])).to_bytes(4)
    return payload[:start] + section + payload[start + len(section) :]
