"""Select the programme and its video PID from the start of a transport stream."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamconceal.bitstream.bits import START_CODE
from streamconceal.errors import InputError
from streamconceal.transport.format_probe import probe_elementary_codec
from streamconceal.transport.model import Loss
from streamconceal.transport.ts.demuxer import parse_psi_packets
from streamconceal.transport.ts.packets import (
    PacketBatch,
    PacketFramer,
    detect_stride,
    read_payload_offsets,
    read_pids,
)
from streamconceal.transport.ts.pid_ranges import AMBIGUOUS_VIDEO_TYPES
from streamconceal.transport.ts.psi import STREAM_TYPES, UNSUPPORTED_VIDEO_TYPES, Programme, PsiParser

_MIN_STRIDE_PROBE_BYTES = 2048


class VideoSelection(NamedTuple):
    programme: Programme | None
    pid: int
    codec: str


class ProgrammeSelector:
    """A push-style selector for files and live input. It does no I/O and does not read the clock.

    Probing ends after `max_bytes` bytes, or `timeout` seconds after the first chunk. A `programme_number` of
    None accepts any programme, and a `stride` of None is detected from the data.
    """

    def __init__(
        self,
        programme_number: int | None,
        *,
        max_bytes: int,
        timeout: float = math.inf,
        stride: int | None = None,
    ) -> None:
        self._programme_number, self._max_bytes, self._timeout = programme_number, max_bytes, timeout
        self.stride = stride
        self.buffer = bytearray()
        """All bytes fed so far, which the caller demultiplexes after the selection."""
        self._first_arrival_time: float | None = None
        self._framer = PacketFramer(stride) if stride else None
        self._psi_parser = PsiParser()
        self._clear_counts: Counter[int] = Counter()
        self._scrambled_counts: Counter[int] = Counter()
        self._video_starts: defaultdict[int, bytes] = defaultdict(bytes)

    def feed(self, chunk: bytes, arrival_time: float = 0.0) -> VideoSelection | None:
        """Return the selection, or None if more data is needed. At a limit, behave like `finish`."""
        if self._first_arrival_time is None:
            self._first_arrival_time = arrival_time
        self.buffer += chunk
        if self._framer:
            self._parse_batches(self._framer.feed(chunk))
        elif len(self.buffer) >= _MIN_STRIDE_PROBE_BYTES:
            self.stride = detect_stride(bytes(self.buffer[-len(chunk) - _MIN_STRIDE_PROBE_BYTES :]))
            if self.stride:
                self._framer = PacketFramer(self.stride)
                self._parse_batches(self._framer.feed(bytes(self.buffer)))
        if selection := self._select_video():
            return selection
        has_timed_out = arrival_time - self._first_arrival_time > self._timeout
        return self.finish() if has_timed_out or len(self.buffer) >= self._max_bytes else None

    def finish(self) -> VideoSelection:
        """Parse the last buffered packet, and return the selection or raise InputError."""
        if self._framer:
            self._parse_batches(self._framer.finish())
        return self._select_video() or self.select_fallback()

    def _parse_batches(self, events: Iterable[PacketBatch | Loss]) -> None:
        for batch in events:
            if isinstance(batch, PacketBatch):
                list(parse_psi_packets(self._psi_parser, batch))
                packets = batch.packets
                self._count_packets(packets[(packets[:, 1] < 0x80) & (packets[:, 3] & 0x10 != 0)])

    def _count_packets(self, packets: np.ndarray) -> None:
        is_scrambled = packets[:, 3] >= 0x80
        self._scrambled_counts.update(read_pids(packets[is_scrambled]).tolist())
        self._clear_counts.update(read_pids(packets[~is_scrambled]).tolist())
        start_packets = packets[~is_scrambled & (packets[:, 1] & 0x40 != 0)]
        for packet, pid, start in zip(
            start_packets, read_pids(start_packets), read_payload_offsets(start_packets), strict=True
        ):
            payload = packet[start:].tobytes()
            if payload.startswith(START_CODE) and payload[3:4] >= b"\xe0":
                self._video_starts[int(pid)] += payload

    def _list_candidates(self) -> list[Programme]:
        """Return the current PMT of each programme, and then the earlier versions."""
        return [
            programme
            for programme in (*self._psi_parser.programmes.values(), *self._psi_parser.history)
            if self._programme_number in (None, programme.number)
        ]

    def _correct_stream_type(self, programme: Programme) -> Programme:
        """If `programme` lists no supported video, take an ambiguous stream type from the bitstream."""
        for pid, stream_type in () if programme.video else programme.stream_types.items():
            payloads = self._video_starts.get(pid, b"") if stream_type in AMBIGUOUS_VIDEO_TYPES else b""
            if codec := probe_elementary_codec(payloads):
                return replace(programme, stream_types=programme.stream_types | {pid: STREAM_TYPES[codec]})
        return programme

    def _select_video(self) -> VideoSelection | None:
        """Return the first programme whose video has a supported codec and is mostly unscrambled."""
        for programme in map(self._correct_stream_type, self._list_candidates()):
            if (
                programme.video
                and self._clear_counts[programme.video[0]] > self._scrambled_counts[programme.video[0]]
            ):
                return VideoSelection(programme, *programme.video)
        return None

    def select_fallback(self) -> VideoSelection:
        """Select a video PID in a stream without a PMT. Otherwise raise InputError with the cause."""
        if self.stride is None:
            raise InputError("the input is not MPEG-TS")
        programmes = self._list_candidates()
        if self._programme_number is not None and not programmes:
            numbers = ", ".join(map(str, sorted(self._psi_parser.programmes))) or "none"
            raise InputError(f"there is no programme {self._programme_number}; the stream has: {numbers}")
        for pid, payloads in self._video_starts.items() if not programmes else ():
            if codec := probe_elementary_codec(payloads):
                return VideoSelection(None, pid, codec)
        video_pids = [programme.video[0] for programme in programmes if programme.video]
        if any(
            self._scrambled_counts[pid]
            for pid in video_pids or (() if programmes else self._scrambled_counts)
        ):
            raise InputError("the video is scrambled")
        for stream_type in (
            stream_type for programme in programmes for stream_type in programme.stream_types.values()
        ):
            if stream_type in UNSUPPORTED_VIDEO_TYPES:
                name = UNSUPPORTED_VIDEO_TYPES[stream_type]
                raise InputError(f"{name} video is not supported; H.264, HEVC and MPEG-2 are")
        if video_pids:
            raise InputError("the transport stream lists a video stream but carries none of its packets")
        raise InputError("the transport stream contains no H.264, HEVC or MPEG-2 video")
