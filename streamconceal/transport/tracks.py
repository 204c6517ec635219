"""Random access to one elementary stream of an input file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Protocol

import numpy as np

from streamconceal.transport.model import Fragment, Loss
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.timestamps import TimestampUnwrapper
from streamconceal.transport.ts.demuxer import Demuxer
from streamconceal.transport.ts.index import NO_TIMESTAMP, TimestampSeries, TsIndex


class Track(Protocol):
    recording: RandomAccessInput
    codec: str

    @property
    def pid(self) -> int: ...

    @property
    def programme(self) -> int | None: ...

    def iter_events(self, start: int = 0, end: int | None = None) -> Iterator[Fragment | Loss]:
        """Yield the events in the byte range [`start`, `end`), whose bounds are picture offsets.

        Timestamps do not depend on `start`.
        """


def iter_fragments(
    track: Track, start: int, end: int | None, parameter_sets: bytes = b""
) -> Iterator[Fragment]:
    """Yield `parameter_sets`, which the stream may not repeat, then the fragments from `start` to `end`."""
    if parameter_sets:
        yield Fragment(track.pid, track.codec, parameter_sets, start)
    yield from (event for event in track.iter_events(start, end) if isinstance(event, Fragment))


class RawTrack:
    pid, programme = 0, None

    def __init__(self, recording: RandomAccessInput, codec: str) -> None:
        self.recording, self.codec = recording, codec

    def iter_events(self, start: int = 0, end: int | None = None) -> Iterator[Fragment | Loss]:
        size = 1 << 20
        chunks = zip(self.recording.iter_chunks(start, end, size), count(start, size), strict=False)
        fragments = (Fragment(self.pid, self.codec, chunk, offset, is_raw=True) for chunk, offset in chunks)
        return self.recording.declared_losses.split_fragments(fragments)


def _trim_events(events: Iterable[Fragment | Loss], start: int, end: int) -> Iterator[Fragment | Loss]:
    """Set the `data_offset` of each fragment, and remove the data outside [`start`, `end`)."""
    origin, next_offset, is_first = -1, 0, True
    for event in events:
        if isinstance(event, Loss):
            yield from [event] if start <= event.offset < end else ()
            continue
        offset = next_offset if event.offset == origin else event.offset
        origin, next_offset = event.offset, offset + len(event.data)
        if offset >= end:
            return
        if offset < start and next_offset <= start:
            continue
        event.data_offset = max(offset, start)
        if offset < start or next_offset > end:
            event.data = event.data[event.data_offset - offset : end - offset]
        if is_first and origin < start:
            event.pts, event.dts, event.payload_unit_start = None, None, True
        event.offset, event.follows_gap = (
            max(origin, start),
            event.follows_gap and not (is_first and origin <= start),
        )
        is_first = False
        yield event


class TsTrack:
    """One video or audio PID of a transport stream, in the byte range [`start`, `end`)."""

    def __init__(
        self,
        recording: RandomAccessInput,
        index: TsIndex,
        pid: int,
        codec: str,
        programme: int | None,
        *,
        start: int = 0,
        end: int | None = None,
    ) -> None:
        self.recording, self.index = recording, index
        self.pid, self.codec, self.programme = pid, codec, programme
        self.start, self.end = start, end
        self.unit_starts = index.unit_starts[pid].select_range(start, end)

    @property
    def parts(self) -> Sequence["TsTrack"]:
        """The consecutive single-PID tracks that this track consists of."""
        return [self]

    def clamp_range(self, start: int, end: int | None) -> tuple[int, int | None]:
        """Return the part of the byte range [`start`, `end`) that belongs to the track."""
        return max(start, self.start), self.end if end is None else min(end, self.end or end)

    def extend_to_pes_packets(self, start: int, end: int | None) -> tuple[int, int | None]:
        """Return the smallest range of complete PES packets that contains the range [`start`, `end`)."""
        offsets = self.unit_starts.offsets
        first = int(np.searchsorted(offsets, start, side="right")) - 1
        stop = len(offsets) if end is None else int(np.searchsorted(offsets, end))
        return (
            int(offsets[first]) if first >= 0 else self.start,
            int(offsets[stop]) if stop < len(offsets) else self.end,
        )

    def iter_events(self, start: int = 0, end: int | None = None) -> Iterator[Fragment | Loss]:
        """Yield the events from `start` to `end`.

        A position inside a PES packet is the offset of the packet, or of the end of a gap in it, plus the
        size of the payload before that position.
        """
        start, stop = self.clamp_range(start, end)
        events = self._demux_range(*self.extend_to_pes_packets(start, stop))
        yield from _trim_events(events, start, self.recording.size if stop is None else stop)
        if end is None and self.end is not None:
            # The input continues, so an incomplete last picture is a loss and not the end of the recording.
            yield Fragment(self.pid, self.codec, b"", self.end, follows_gap=True)

    def _demux_range(self, start: int, end: int | None) -> Iterator[Fragment | Loss]:
        first = int(np.searchsorted(self.unit_starts.offsets, start))
        timed_indices = (
            np.flatnonzero(self.unit_starts.timestamps[first : first + 1024] != NO_TIMESTAMP) + first
        )
        demuxer = Demuxer(
            self.index.stride,
            None,
            (self.pid, self.codec),
            declared_losses=self.recording.declared_losses,
            offset=start,
            starts_at_packet=start in self.unit_starts.offsets[first : first + 1],
            unwrapper=TimestampUnwrapper(
                int(self.unit_starts.unwrapped[timed_indices[0]]) if len(timed_indices) else None
            ),
        )
        # Read 4 more packets, because the framer needs consecutive sync bytes.
        for chunk in self.recording.iter_chunks(start, None if end is None else end + 4 * self.index.stride):
            yield from demuxer.feed(chunk, end)
        yield from demuxer.finish(end)

    def to_stream_timestamp(self, time: int, reference_dts: int) -> int:
        """Convert the unwrapped `time` to a stream timestamp, with the offset that applies at
        `reference_dts`.
        """
        unit_starts = self.unit_starts
        index = max(int(np.searchsorted(unit_starts.unwrapped, reference_dts, side="right")) - 1, 0)
        timed_indices = np.flatnonzero(
            unit_starts.timestamps[max(index - 64, 0) : index + 1] != NO_TIMESTAMP
        ) + max(index - 64, 0)
        return (
            time + int(unit_starts.timestamps[timed_indices[-1]] - unit_starts.unwrapped[timed_indices[-1]])
            if len(timed_indices)
            else time
        )


class MultiPidTrack(TsTrack):
    """A bitstream that continues on other PIDs. `pid` is the first one."""

    def __init__(self, parts: Sequence[TsTrack], unit_starts: TimestampSeries) -> None:
        first = parts[0]
        super().__init__(
            first.recording,
            first.index,
            first.pid,
            first.codec,
            first.programme,
            start=first.start,
            end=parts[-1].end,
        )
        self._parts, self.unit_starts = parts, unit_starts

    @property
    def parts(self) -> Sequence[TsTrack]:
        return self._parts

    def _demux_range(self, start: int, end: int | None) -> Iterator[Fragment | Loss]:
        for part in self._parts:
            part_start, part_end = part.clamp_range(start, end)
            if part_end is None or part_start < part_end:
                yield from part._demux_range(part_start, part_end)
