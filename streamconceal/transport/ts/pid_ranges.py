"""Follow the PAT and PMT versions of a transport stream, and split each PID where its codec changes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.demuxer import parse_psi_packets
from streamconceal.transport.ts.descriptors import get_audio_codec
from streamconceal.transport.ts.packets import PacketBatch, read_payload_offsets
from streamconceal.transport.ts.psi import STREAM_TYPES, VIDEO_CODECS, Programme, PsiParser

AMBIGUOUS_VIDEO_TYPES = {0x01, 0x06, 0x80}
"""MPEG-1 video, private data and DigiCipher II video. Multiplexers also use them for the supported codecs."""
# The first unit of an access unit. The patterns are long enough that a bit error cannot change the codec.
_ACCESS_UNIT_START = re.compile(
    rb"\0{2,}\x01(?:"
    rb"(?P<h264>\x09[\x10\x30\x50\x70\x90\xb0\xd0\xf0]\0\0|[\x27\x47\x67][\x42\x4d\x58\x64\x6e\x7a\xf4].[\x09-\x3e])"
    rb"|(?P<hevc>\x46\x01[\x10\x30\x50]\0\0|\x40\x01..\xff\xff)"
    rb"|(?P<mpeg2video>\0.{4,5}\0{2,}\x01\xb5[\x80-\x8f]|\xb3.{8,136}?\0{2,}\x01\xb5[\x10-\x1f]))",
    re.DOTALL,
)
_PES_HEADER_SIZE = 9


class Listing(NamedTuple):
    """The byte range in which the PSI lists a PID. An `end` of None is the end of the input."""

    start: int
    end: int | None
    programme: Programme | None
    """The PMT version that lists the PID, or None for a PMT's PID, which the PAT lists."""


class PidRange(NamedTuple):
    """A byte range in which a PID has one codec. An `end` of None is the end of the input."""

    pid: int
    start: int
    end: int | None
    programme: Programme
    video_codec: str | None

    @property
    def stream_type(self) -> int:
        return self.programme.stream_types[self.pid]


def _identify_codec(programme: Programme | None, pid: int) -> tuple[int, str | None] | None:
    return (programme.stream_types[pid], get_audio_codec(programme, pid)) if programme else None


class PsiTimeline:
    def __init__(self) -> None:
        self.parser = PsiParser()
        self.listings: defaultdict[int, list[Listing]] = defaultdict(list)
        self.removed_programmes: set[int] = set()
        """The numbers of the programmes that a PAT listed and a later PAT did not."""
        self._pat_numbers: set[int] = set()
        self._listed_pids: dict[int, Programme | None] = {}

    def feed(self, batch: PacketBatch) -> None:
        for index in parse_psi_packets(self.parser, batch):
            self._update_listings(int(batch.offsets[index]))

    def _update_listings(self, offset: int) -> None:
        pmt_pids, previous_pids = self.parser.pmt_pids, self._listed_pids
        self._pat_numbers |= pmt_pids.keys()
        removed_numbers = self._pat_numbers - pmt_pids.keys()
        self.removed_programmes |= removed_numbers
        self._listed_pids = dict.fromkeys(pmt_pids.values())
        for programme in reversed(self.parser.programmes.values()):
            if programme.number not in removed_numbers:
                self._listed_pids |= dict.fromkeys(programme.stream_types, programme)
        unchanged_pids = {
            pid
            for pid, programme in self._listed_pids.items()
            if pid in previous_pids
            and _identify_codec(previous_pids[pid], pid) == _identify_codec(programme, pid)
        }
        for pid in previous_pids.keys() - unchanged_pids:
            self.listings[pid][-1] = self.listings[pid][-1]._replace(end=offset)
        for pid, listing_programme in self._listed_pids.items():
            if pid not in unchanged_pids:
                self.listings[pid].append(Listing(offset, None, listing_programme))


def probe_video_types(packets: np.ndarray) -> np.ndarray:
    """Return the stream type of the video access unit that starts in each of `packets`, or 0 if unknown.

    Each packet must have the payload unit start indicator.
    """
    payload_offsets = read_payload_offsets(packets)
    columns = np.minimum(payload_offsets[:, None] + np.arange(_PES_HEADER_SIZE), TS_PACKET_SIZE - 1)
    headers = np.take_along_axis(packets, columns, axis=1)
    has_video_pts = (
        (headers[:, :3] == (0, 0, 1)).all(axis=1) & (headers[:, 3] >> 4 == 0xE) & (headers[:, 7] >= 0x80)
    )
    data_offsets = (payload_offsets + _PES_HEADER_SIZE + headers[:, 8]).tolist()
    data, stream_types = packets.tobytes(), np.zeros(len(packets), np.int64)
    for index in np.flatnonzero(has_video_pts).tolist():
        start = index * TS_PACKET_SIZE
        if match := _ACCESS_UNIT_START.match(data, start + data_offsets[index], start + TS_PACKET_SIZE):
            stream_types[index] = STREAM_TYPES[str(match.lastgroup)]
    return stream_types


def _iter_video_codecs(declared_type: int, probed_types: np.ndarray) -> Iterator[tuple[int, str | None]]:
    """Yield the index of the first PES packet and of each one at which the codec changes, with the codec.

    The bitstream takes precedence, because a PMT is not synchronized with the change that it announces.
    """
    can_be_video = declared_type in VIDEO_CODECS or declared_type in AMBIGUOUS_VIDEO_TYPES
    indices = np.flatnonzero(probed_types if can_be_video else [])
    stream_types = probed_types[indices]
    is_declared = not len(indices) or (indices[0] > 0 and declared_type in stream_types)
    first_type = declared_type if is_declared else int(stream_types[0])
    yield 0, VIDEO_CODECS.get(first_type)
    for index in indices[np.diff(stream_types, prepend=first_type) != 0].tolist():
        yield index, VIDEO_CODECS[int(probed_types[index])]


def build_pid_ranges(
    pid: int, listings: Mapping[int, Programme], unit_offsets: np.ndarray, probed_types: np.ndarray
) -> list[PidRange]:
    """Return the ranges of `pid`, which cover the entire input. Each but the first starts at a payload unit.

    `listings` maps the offset of each PMT version to its programme. `probed_types` has the result of
    `probe_video_types` for each of `unit_offsets`.
    """
    bounds = [0, *np.searchsorted(unit_offsets, list(listings)[1:]).tolist(), len(unit_offsets)]
    ranges: list[PidRange] = []
    previous_codec: object = None
    for programme, (first, stop) in zip(listings.values(), pairwise(bounds), strict=True):
        if first == stop and (ranges or len(unit_offsets)):
            continue
        for index, video_codec in _iter_video_codecs(programme.stream_types[pid], probed_types[first:stop]):
            if (codec := video_codec or _identify_codec(programme, pid)) != previous_codec:
                start = int(unit_offsets[first + index]) if ranges else 0
                ranges[-1:] = [pid_range._replace(end=start) for pid_range in ranges[-1:]]
                ranges.append(PidRange(pid, start, None, programme, video_codec))
                previous_codec = codec
    return ranges
