"""Read the format and the first and last video timestamps of one part of a recording."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from streamconceal.errors import InputError
from streamconceal.transport.containers import iter_packets, open_container, select_video_stream
from streamconceal.transport.mp4_boxes import find_box, iter_boxes
from streamconceal.transport.program_stream.parser import VIDEO_STREAM_IDS, PesPacket, ProgramStreamParser
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.packets import iter_batches, read_pids
from streamconceal.transport.ts.pes import NO_TIMESTAMP, has_video_stream_id, read_dts_values

GAP_STEPS = 1.5
"""Pictures are missing at a boundary if its DTS step is this many times the largest other one."""
_EDGE_SIZE = 8 << 20
_EDGE_TIMESTAMP_COUNT = 64


class PartEdges(NamedTuple):
    """The DTS values near each end, by the PID or the stream ID of each video."""

    first: dict[int, list[int]]
    last: dict[int, list[int]]


def _iter_ts_timestamps(recording: RandomAccessInput, stride: int, start: int) -> Iterator[tuple[int, int]]:
    for packets, _, _ in iter_batches(recording.iter_chunks(start, start + _EDGE_SIZE), stride):
        packets = packets[packets[:, 1] & 0xC0 == 0x40]
        dts_values = read_dts_values(packets)
        is_video = (dts_values != NO_TIMESTAMP) & has_video_stream_id(packets)
        yield from zip(read_pids(packets[is_video]).tolist(), dts_values[is_video].tolist(), strict=True)


def _iter_program_stream_timestamps(recording: RandomAccessInput, start: int) -> Iterator[tuple[int, int]]:
    for event in ProgramStreamParser(recording).iter_events(start, start + _EDGE_SIZE):
        if isinstance(event, PesPacket) and event.stream_id in VIDEO_STREAM_IDS and event.pts is not None:
            yield event.stream_id, event.pts if event.dts is None else event.dts


def read_edges(recording: RandomAccessInput, stride: int | None) -> PartEdges:
    """Read a transport stream or, if `stride` is None, a program stream."""
    edges = PartEdges({}, {})
    for timestamps, start in zip(edges, (0, max(recording.size - _EDGE_SIZE, 0)), strict=True):
        pairs = (
            _iter_ts_timestamps(recording, stride, start)
            if stride
            else _iter_program_stream_timestamps(recording, start)
        )
        for stream_id, dts in pairs:
            timestamps.setdefault(stream_id, []).append(dts)
    return PartEdges(
        {stream_id: values[:_EDGE_TIMESTAMP_COUNT] for stream_id, values in edges.first.items()},
        {stream_id: values[-_EDGE_TIMESTAMP_COUNT:] for stream_id, values in edges.last.items()},
    )


def probe_video_format(recording: RandomAccessInput, demuxer: str) -> tuple[str, int, int] | None:
    """Return the codec and the picture size, or None if the part has no parameter sets."""
    with suppress(InputError), open_container(recording, demuxer) as container:
        context = select_video_stream(container).codec_context
        return (context.name, context.width, context.height) if context.width else None
    return None


def read_fragment_times(recording: RandomAccessInput) -> list[int]:
    """Return the decode time of the first track of each MP4 fragment, in that track's timescale."""
    times = []
    for box in iter_boxes(recording, 0, recording.size):
        if box.type == b"moof" and (time_box := find_box(recording, box, b"traf", b"tfdt")):
            body = recording.read(time_box.body, 12)
            times.append(int.from_bytes(body[4 : 12 if body[:1] == b"\1" else 8]))
    return times


def iter_gap_offsets(
    recording: RandomAccessInput, demuxer: str, part_offsets: Sequence[int], gap_indices: Collection[int]
) -> Iterator[int]:
    """Yield the offsets of the video packets in `gap_indices`, and of those that start a part after a gap."""
    with open_container(recording, demuxer) as container:
        part_index, previous_dts, max_step = 0, None, 0
        for index, packet in enumerate(iter_packets(container, select_video_stream(container))):
            previous_part_index, part_index = part_index, bisect_right(part_offsets, packet.pos or 0)
            step = 0 if previous_dts is None or packet.dts is None else packet.dts - previous_dts
            if index in gap_indices or (
                part_index != previous_part_index and step > GAP_STEPS * max_step > 0
            ):
                yield packet.pos or 0
            else:
                max_step = max(max_step, step)
            previous_dts = packet.dts
