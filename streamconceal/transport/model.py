"""Types and constants shared by all transports: datagrams, elementary stream fragments and losses."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from streamconceal.bitstream.fragment import Fragment as Fragment

TS_PACKET_SIZE = 188
NULL_PACKET = b"\x47\x1f\xff\x10".ljust(TS_PACKET_SIZE, b"\xff")
LIVE_CHUNK_SIZE = 1 << 16
MAX_PROBE_BYTES = 32 << 20
"""The maximum number of input bytes that are searched for video."""
TICKS_PER_SECOND = 90_000
PTS_PERIOD = 1 << 33
MAX_PART_GAP_SECONDS = 60
"""The longest gap between two parts of one recording."""
MAX_OUTAGE_SECONDS = 10
"""The longest outage that is filled with repeated frames and silence. A longer one stays a timestamp gap."""


class Datagram(NamedTuple):
    channel: int
    """For RTP, twice the stream index, plus 1 for the stream's RTCP."""
    data: bytes
    arrival_time: float
    sender: Hashable = None
    """The source address, if datagrams can come from several senders."""
    path: int = 0
    """The index of the network path, if a stream is sent more than once."""
    is_fec: bool = False


class LossCause(StrEnum):
    CONTINUITY = "continuity gap"
    ERROR_BIT = "transport error bit"
    LOST_SYNC = "lost sync"
    ZERO_FILL = "zero-filled run"
    SCRAMBLED = "scrambled packets"
    LISTED = "listed in the loss map"
    RTP_SEQUENCE = "RTP sequence gap"
    DISORDER = "packets put back in order"
    TIMESTAMP = "corrupt audio timestamp"
    REPLAY = "replayed section removed"
    CONTAINER_STRUCTURE = "invalid container data"
    CONTAINER_INDEX = "damaged container index"
    MISPLACED_DATA = "removed or inserted bytes"
    CHECKSUM = "checksum mismatch"
    TRUNCATED = "truncated file"


class RecoverySource(StrEnum):
    """The origin of an exact copy of a lost packet. The values are report keys and metric labels."""

    FEC = "fec"
    SECOND_PATH = "second_path"
    RETRANSMISSION = "retransmission"
    OTHER_RECORDING = "other_recording"


@dataclass(frozen=True, slots=True)
class Loss:
    cause: LossCause
    offset: int
    """The input offset of the first missing or unusable byte."""
    size: int = 0
    """The number of unusable bytes that are present in the input."""
    pid: int | None = None
    packets: int | None = None
    """The number of missing RTP packets or, for a continuity gap, of TS packets modulo 16."""
