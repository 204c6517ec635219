"""The unit of coded video that every transport passes to the bitstream layer."""

from dataclasses import dataclass
from enum import Enum, auto


class FragmentEnd(Enum):
    """What a container's framing shows about the last NAL unit of a fragment."""

    OPEN = auto()
    """The unit may continue in the next fragment."""
    COMPLETE = auto()
    TRUNCATED = auto()
    """The remainder of the unit is lost."""
    SHORTENED = auto()
    """The unit lacks bytes at an unknown position."""


@dataclass(slots=True)
class Fragment:
    """A contiguous byte range of one elementary stream."""

    pid: int
    codec: str
    data: bytes
    offset: int
    """The input offset at which the PES packet starts, or resumes after a gap."""
    pts: int | None = None
    dts: int | None = None
    payload_unit_start: bool = False
    """Whether a PES packet starts with this fragment."""
    follows_gap: bool = False
    has_corrupt_header: bool = False
    """Whether the fragment starts a PES packet whose header is invalid. Other demuxers drop that packet."""
    suspected_gap_offset: int | None = None
    """The input offset after which other PIDs lost packets, so this PID may have an undetected gap."""
    is_raw: bool = False
    """Whether `data` is stored unchanged in the input, starting at `offset`."""
    end: FragmentEnd = FragmentEnd.OPEN
    data_offset: int | None = None
    """`offset` plus the payload size before `data`, if the track can be read from any such offset."""
