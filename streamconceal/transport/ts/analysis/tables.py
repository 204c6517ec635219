"""Checks the PSI and SI sections, and derives the PIDs that the stream must carry."""

from collections import Counter, defaultdict
from enum import StrEnum

import numpy as np

from streamconceal.errors import InputError
from streamconceal.transport.ts.analysis.indicators import Indicator
from streamconceal.transport.ts.descriptors import get_audio_codec
from streamconceal.transport.ts.packetizer import NULL_PID
from streamconceal.transport.ts.packets import read_payload_offsets
from streamconceal.transport.ts.psi import (
    PAT_PID,
    PAT_TABLE_ID,
    PMT_TABLE_ID,
    UNSUPPORTED_VIDEO_TYPES,
    VIDEO_CODECS,
    Programme,
    PsiParser,
    SectionAssembler,
    is_intact_section,
)

_CAT_PID, _CAT_TABLE_ID, _TOT_TABLE_ID = 0x01, 0x01, 0x73
# The NIT; the SDT and BAT; the EIT; the TDT and TOT.
_SI_PIDS = (0x10, 0x11, 0x12, 0x14)


class PidType(StrEnum):
    VIDEO = "video"
    AUDIO = "audio"
    TABLE = "table"
    DATA = "data"


def _classify_stream(programme: Programme, pid: int) -> PidType:
    if programme.stream_types[pid] in VIDEO_CODECS | UNSUPPORTED_VIDEO_TYPES:
        return PidType.VIDEO
    return PidType.AUDIO if get_audio_codec(programme, pid) else PidType.DATA


class TableChecker:
    def __init__(self) -> None:
        self._parser, self._assemblers = PsiParser(), defaultdict[int, SectionAssembler](SectionAssembler)
        self._pcr_pids_by_programme: dict[int, int] = {}
        self.has_cat = False
        self._update_pids()

    def _update_pids(self) -> None:
        programmes = [
            item for item in self._parser.programmes.values() if self._parser.is_in_pat(item.number)
        ]
        self.pmt_pids = set(self._parser.pmt_pids.values())
        self.pcr_pids = {self._pcr_pids_by_programme[item.number] for item in programmes} - {NULL_PID}
        self.pid_types = dict.fromkeys([PAT_PID, _CAT_PID, *_SI_PIDS, *self.pmt_pids], PidType.TABLE) | {
            pid: _classify_stream(programme, pid)
            for programme in programmes
            for pid in programme.stream_types
        }

    def check_sections(
        self, pid: int, packets: np.ndarray, follows_gap: np.ndarray, errors: Counter[Indicator]
    ) -> list[int]:
        """Add to `errors`, and return the indices of the `packets` that complete an intact PAT or PMT."""
        indices = []
        payload_offsets, is_unit_start = (
            read_payload_offsets(packets).tolist(),
            (packets[:, 1] & 0x40).tolist(),
        )
        for index, packet in enumerate(packets):
            if follows_gap[index]:
                # A section that lost a packet is a continuity error, and no CRC error.
                self._assemblers.pop(pid, None)
            payload = packet[payload_offsets[index] :].tobytes()
            for section in self._assemblers[pid].feed_unchecked(pid, payload, bool(is_unit_start[index])):
                if self._check_section(pid, section, errors):
                    indices.append(index)
        return indices

    def _check_section(self, pid: int, section: bytes, errors: Counter[Indicator]) -> bool:
        table_id = section[0]
        is_psi = (
            (table_id == PAT_TABLE_ID)
            if pid == PAT_PID
            else (table_id == PMT_TABLE_ID and pid in self.pmt_pids)
        )
        if (is_psi or section[1] & 0x80 or table_id == _TOT_TABLE_ID) and not is_intact_section(section):
            errors[Indicator.CRC] += 1
            return False
        if is_psi:
            self._parse_section(pid, section)
        elif pid == _CAT_PID and table_id == _CAT_TABLE_ID:
            self.has_cat = True
        elif pid in (PAT_PID, _CAT_PID):
            errors[Indicator.PAT if pid == PAT_PID else Indicator.CAT] += 1
        return is_psi

    def _parse_section(self, pid: int, section: bytes) -> None:
        if pid != PAT_PID and section[5] & 1:
            self._pcr_pids_by_programme[int.from_bytes(section[3:5])] = (
                int.from_bytes(section[8:10]) & NULL_PID
            )
        try:
            if not self._parser.add_section(pid, section):
                return
        except InputError:
            # The parser's limits count all streams since its start, and a live input never ends.
            self._parser, self._pcr_pids_by_programme = PsiParser(), {}
            self._assemblers.clear()
        self._update_pids()
