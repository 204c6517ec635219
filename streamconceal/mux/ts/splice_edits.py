"""Convert the splices of a video track to edits. A splice can start or end inside a PES packet."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from streamconceal.mux.ts.edits import PacketEdit, PesPayload, build_replacement_edit
from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.splice.segment_scan import ScannedSegment
from streamconceal.splice.spool import Splice
from streamconceal.transport.tracks import TsTrack, iter_fragments


def _iter_copied_payload(
    track: TsTrack, start: int, end: int | None, timestamps: tuple[int | None, int | None]
) -> Iterator[PesPayload]:
    """Yield the part of one PES packet from `start` to `end`, unless it is empty or only zero bytes."""
    data = b"".join(fragment.data for fragment in iter_fragments(track, start, end))
    if data.strip(b"\0"):
        # A picture's offset is that of its start code prefix, which lacks the zero_byte.
        yield PesPayload(partial(bytes, b"\0" * data.startswith(b"\0\0\1") + data), *timestamps)


def _iter_payloads(
    track: TsTrack, splices: Sequence[Splice], start: int, end: int | None
) -> Iterator[PesPayload]:
    """Yield the frames of `splices`, and the other data from `start` to `end`."""
    if start < splices[0].start:
        first = next(iter_fragments(track, start, splices[0].start), None)
        # The PTS belongs to the first picture that starts in the PES packet, which may be a replaced one.
        later_pts_values = {splices[0].next_timestamps[0], *(frame.pts for frame in splices[0].coded_frames)}
        if first and first.pts not in later_pts_values:
            yield from _iter_copied_payload(track, start, splices[0].start, (first.pts, first.dts))
        else:
            yield from _iter_copied_payload(track, start, splices[0].start, (None, None))
    for splice, next_start in zip(splices, [*(splice.start for splice in splices[1:]), end], strict=True):
        for frame in splice.coded_frames:
            yield PesPayload(frame.read, frame.pts, frame.dts, frame.is_key_frame)
        if splice.end is not None and splice.end != next_start:
            yield from _iter_copied_payload(track, splice.end, next_start, splice.next_timestamps)


def generate_pes_splits(track: TsTrack, segments: Iterable[ScannedSegment]) -> Iterator[Splice]:
    """Yield an empty splice for each picture inside a PES packet, which gives it a packet with timestamps."""
    for segment in segments:
        for info in segment.coded_frames:
            is_inside_packet = (
                info.is_aligned and track.extend_to_pes_packets(info.offset, None)[0] < info.offset
            )
            if is_inside_packet and info.display_index is not None:
                yield Splice(info.offset, info.offset, [], segment.get_timestamps(info))


def merge_pes_splits(splices: Sequence[Splice], pes_splits: Iterable[Splice]) -> list[Splice]:
    """Return `splices` and the `pes_splits` outside them, in input order."""
    starts, merged = [splice.start for splice in splices], list(splices)
    for split in pes_splits:
        count = bisect_right(starts, split.start)
        if not count or split.start > (splices[count - 1].end or math.inf):
            merged.append(split)
    return sorted(merged, key=lambda splice: splice.start)


def generate_splice_edits(
    track: TsTrack, schedule: PacketSchedule, splices: Sequence[Splice]
) -> Iterator[PacketEdit]:
    """Yield one edit for each run of `splices` that share PES packets."""
    run: list[Splice] = []
    for splice, next_splice in zip(splices, [*splices[1:], None], strict=False):
        run.append(splice)
        start, end = track.extend_to_pes_packets(run[0].start, splice.end)
        if next_splice is None or (end is not None and end <= next_splice.start):
            yield build_replacement_edit(track, schedule, start, end, _iter_payloads(track, run, start, end))
            for part in track.parts[1:]:
                part_start, part_end = part.clamp_range(start, end)
                yield PacketEdit(part.pid, part_start, part_end or track.recording.size, iter(()))
            run = []
