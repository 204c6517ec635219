"""PES packets and sections of non-video streams: audio, subtitles, teletext and SCTE 35 cues."""

from enum import Enum, auto
from typing import NamedTuple

from streamconceal.transport.model import PTS_PERIOD
from streamconceal.transport.ts.descriptors import get_audio_codec, is_teletext
from streamconceal.transport.ts.packetizer import encode_timestamp
from streamconceal.transport.ts.pes import read_timestamp
from streamconceal.transport.ts.psi import Programme, compute_crc32

_SPLICE_INFO_TABLE_ID = 0xFC
_PTS_OFFSET, _DTS_OFFSET = 9, 14
# These streams have no optional PES header, and so no timestamps (ISO/IEC 13818-1, table 2-21).
_HEADERLESS_STREAM_IDS = {0xBC, 0xBE, 0xBF, 0xF0, 0xF1, 0xF2, 0xF8, 0xFF}


class PayloadUnitType(Enum):
    AUDIO = auto()
    TELETEXT = auto()
    OTHER = auto()
    SECTION = auto()


def classify_pid(programme: Programme, pid: int) -> PayloadUnitType:
    """Return the unit type of `pid`, which must carry PES packets."""
    if get_audio_codec(programme, pid):
        return PayloadUnitType.AUDIO
    return PayloadUnitType.TELETEXT if is_teletext(programme, pid) else PayloadUnitType.OTHER


def read_pts(pes: bytes) -> int | None:
    if len(pes) < _DTS_OFFSET or pes[3] in _HEADERLESS_STREAM_IDS or not pes[7] & 0x80:
        return None
    return read_timestamp(pes[_PTS_OFFSET:_DTS_OFFSET])


class PayloadUnit(NamedTuple):
    pid: int
    unit_type: PayloadUnitType
    data: bytes
    """A complete PES packet, or a section including its CRC."""
    pts: int | None = None
    """The PTS on the video's timeline. A unit without a PTS is forwarded immediately."""
    timestamp_offset: int = 0
    """The number of ticks to add to the timestamps in `data` to map them to the video's timeline."""
    is_replacement: bool = False
    """The unit conceals lost audio."""

    @property
    def payload(self) -> bytes:
        return self.data[_PTS_OFFSET + sum(self.data[_PTS_OFFSET - 1 : _PTS_OFFSET]) :]

    def shift_timestamps(self, ticks: int) -> "PayloadUnit":
        """Return a copy that is delayed by `ticks`, with the timestamps in `data` rewritten."""
        rewrite = _shift_section if self.unit_type == PayloadUnitType.SECTION else _shift_pes
        pts = None if self.pts is None else self.pts + ticks
        return self._replace(
            data=rewrite(self.data, self.timestamp_offset + ticks), pts=pts, timestamp_offset=0
        )


def _shift_pes(pes: bytes, ticks: int) -> bytes:
    if read_pts(pes) is None:
        return pes
    for offset in (_PTS_OFFSET, _DTS_OFFSET) if pes[7] & 0x40 else (_PTS_OFFSET,):
        if (timestamp := read_timestamp(pes[offset : offset + 5])) is not None:
            pes = pes[:offset] + encode_timestamp(pes[offset] >> 4, timestamp + ticks) + pes[offset + 5 :]
    return pes


def _shift_section(section: bytes, ticks: int) -> bytes:
    """Add `ticks` to pts_adjustment of an SCTE 35 section. That field is never encrypted."""
    if section[0] != _SPLICE_INFO_TABLE_ID or len(section) < 13:
        return section
    flags, adjustment = divmod(int.from_bytes(section[4:9]), PTS_PERIOD)
    body = section[:4] + (flags * PTS_PERIOD + (adjustment + ticks) % PTS_PERIOD).to_bytes(5) + section[9:-4]
    return body + compute_crc32(body).to_bytes(4)
