"""Build the edits that fill the gaps of an audio PID, to keep A/V sync in players that count samples."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from streamconceal.audio.gaps import AudioGap
from streamconceal.audio.ts_scan import PayloadRange
from streamconceal.mux.ts.edits import PacketEdit, PesPayload, ScheduledPackets, build_replacement_edit
from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.transport.tracks import TsTrack, iter_fragments

_BATCH_PAYLOAD_COUNT = 512

TimedData = tuple[bytes, int | None]
"""The payload and the PTS of a PES packet. The PTS is None if no frame starts in the payload."""


def build_audio_edit(
    track: TsTrack, schedule: PacketSchedule, start: int, end: int | None, payloads: Iterator[TimedData]
) -> PacketEdit:
    """Replace a byte range with `payloads`, which are read in batches while the output is written."""
    stop, unit_starts = track.recording.size if end is None else end, track.unit_starts

    def generate_packets() -> Iterator[ScheduledPackets]:
        batch_start, batch = start, list(islice(payloads, _BATCH_PAYLOAD_COUNT))
        while batch:
            next_batch = list(islice(payloads, _BATCH_PAYLOAD_COUNT))
            next_pts = next((pts for _, pts in next_batch if pts is not None), None)
            batch_end = stop
            if next_pts is None:
                batch, next_batch = batch + next_batch, []
            elif (index := np.searchsorted(unit_starts.unwrapped, next_pts)) < len(unit_starts):
                batch_end = min(max(int(unit_starts.offsets[index]), batch_start), stop)
            yield from build_replacement_edit(
                track, schedule, batch_start, batch_end, _to_payloads(batch)
            ).packets
            batch_start, batch = batch_end, next_batch

    return PacketEdit(track.pid, start, stop, generate_packets())


def _to_payloads(batch: Iterable[TimedData]) -> list[PesPayload]:
    """Give each payload without a PTS the preceding time as its DTS, which only schedules its packets."""
    payloads, dts = [], next((pts for _, pts in batch if pts is not None), 0)
    for data, pts in batch:
        dts = dts if pts is None else pts
        payloads.append(PesPayload(partial(bytes, data), pts, dts))
    return payloads


def _iter_pes_packets(track: TsTrack, start: int, end: int | None) -> Iterator[tuple[int, bytes, int | None]]:
    """Yield the offset, the received payload and the PTS of each PES packet."""
    offset, parts, pts = start, list[bytes](), None
    for fragment in iter_fragments(track, start, end):
        if fragment.payload_unit_start or not parts:
            yield from [(offset, b"".join(parts), pts)] if parts else ()
            offset, parts, pts = fragment.offset, [], fragment.pts
        parts.append(fragment.data)
    yield offset, b"".join(parts), pts


def _iter_replacement_frames(gap: AudioGap[PayloadRange]) -> Iterator[TimedData]:
    for index, data in enumerate(gap.replacement_frames):
        yield data, round(gap.pts + index * gap.frame_duration)


def iter_repaired_payloads(
    track: TsTrack, start: int, end: int | None, gaps: Iterable[AudioGap[PayloadRange]]
) -> Iterator[TimedData]:
    """Yield the PES payloads of a byte range, with the unusable part of each gap replaced."""
    pending_gaps, is_inside_gap = deque(gaps), False
    for offset, data, pts in _iter_pes_packets(track, start, end):
        byte_index = 0
        while pending_gaps:
            location = pending_gaps[0].location
            if not is_inside_gap:
                if location.start and location.start.pes_offset > offset:
                    break
                if location.start and byte_index < location.start.byte_index:
                    has_frame_start = location.previous_pes_offset == offset
                    yield data[byte_index : location.start.byte_index], pts if has_frame_start else None
                yield from _iter_replacement_frames(pending_gaps[0])
                is_inside_gap = True
            if location.end is None or location.end.pes_offset > offset:
                break
            byte_index, pts, is_inside_gap = location.end.byte_index, location.next_pts, False
            pending_gaps.popleft()
        if not is_inside_gap and byte_index < len(data):
            yield data[byte_index:], pts


def generate_gap_edits(
    track: TsTrack, schedule: PacketSchedule, gaps: Sequence[AudioGap[PayloadRange]]
) -> Iterator[PacketEdit]:
    """Yield an edit for each run of PES packets that contain gaps."""
    offsets = np.append(track.unit_starts.offsets, track.recording.size)
    runs: list[tuple[int, int, list[AudioGap[PayloadRange]]]] = []
    for gap in (gap for gap in gaps if gap.replacement_frames or gap.location.is_removable):
        start = gap.location.start.pes_offset if gap.location.start else 0
        end_index = np.searchsorted(offsets, gap.location.read_offset, "right") if gap.location.end else -1
        run_gaps: list[AudioGap[PayloadRange]] = []
        if runs and start < runs[-1][1]:
            start, _, run_gaps = runs.pop()
        run_gaps.append(gap)
        runs.append((start, int(offsets[end_index]), run_gaps))
    for start, end, run_gaps in runs:
        yield build_audio_edit(
            track, schedule, start, end, iter_repaired_payloads(track, start, end, run_gaps)
        )
