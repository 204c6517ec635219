"""Build the edits that replace, insert or drop packets in a transport stream."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TS_PACKET_SIZE
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.tracks import TsTrack
from streamconceal.transport.ts.index import NO_TIMESTAMP, unwrap_pcrs
from streamconceal.transport.ts.packetizer import (
    PCR_PER_TICK,
    SYSTEM_CLOCK_RATE,
    VIDEO_STREAM_ID,
    build_pcr_packet,
    build_pes_packet,
    packetize_pes,
)
from streamconceal.transport.ts.packets import read_payload_offsets
from streamconceal.transport.ts.tr101290 import TABLE_INTERVAL

_PCR_INTERVAL = SYSTEM_CLOCK_RATE // 25
_STREAM_ID_EXTENSION = re.compile(rb"[\x01\x0f]\x81([\x00-\x7f])")
"""A PES extension whose only field is a stream_id_extension."""


class ScheduledPackets(NamedTuple):
    """TS packets and their output positions, as defined by PacketSchedule."""

    packets: np.ndarray
    positions: np.ndarray


class PesPayload(NamedTuple):
    """The payload and the timestamps of one PES packet."""

    read: Callable[[], bytes]
    pts: int | None
    dts: int | None
    is_key_frame: bool = False


@dataclass
class PacketEdit:
    """Replace the packets of `pid` in the byte range [`start`, `end`) with `packets`.

    The continuity counters of `packets` must be 0.
    """

    pid: int
    start: int
    end: int
    packets: Iterator[ScheduledPackets]


def _read_stream_id(track: TsTrack) -> tuple[int, int | None]:
    """Return the stream_id and the stream_id_extension of the first PES packet that has a timestamp."""
    has_timestamp = track.unit_starts.timestamps != NO_TIMESTAMP
    if not has_timestamp.any():
        return VIDEO_STREAM_ID, None
    packet = track.recording.read(int(track.unit_starts.offsets[has_timestamp.argmax()]), TS_PACKET_SIZE)
    pes = packet[read_payload_offsets(np.frombuffer(packet, np.uint8)[None])[0] :]
    extension = _STREAM_ID_EXTENSION.match(pes, 19 if pes[7] & 0x40 else 14) if pes[7] & 0x3F == 1 else None
    return pes[3], extension[1][0] if extension else None


def _compute_payload_boundaries(
    track: TsTrack, schedule: PacketSchedule, start: int, end: int, times: np.ndarray
) -> np.ndarray:
    """Return the output positions that delimit the payloads with the DTS values `times`.

    Each payload precedes its DTS by the lead time that the input has at that point.
    """
    starts = track.unit_starts
    first, last = np.searchsorted(starts.offsets, [start, end])
    timestamped_indices = np.flatnonzero(starts.timestamps[first : last + 1] != NO_TIMESTAMP) + first
    min_position, max_position = schedule.to_positions(np.array([start, end])) - (0.25, 0.5)
    if not len(timestamped_indices):
        return np.linspace(min_position, max_position, len(times) + 1)
    decode_times = np.maximum.accumulate(starts.unwrapped[timestamped_indices])
    lead_times = decode_times - schedule.get_times_at(
        schedule.to_positions(starts.offsets[timestamped_indices])
    )
    positions = schedule.get_positions_at(times - np.interp(times, decode_times, lead_times))
    return np.maximum.accumulate(np.append(positions, max_position).clip(min_position, max_position))


def build_replacement_edit(
    track: TsTrack, schedule: PacketSchedule, start: int, end: int | None, payloads: Iterable[PesPayload]
) -> PacketEdit:
    """Return an edit that consumes `payloads` only when its packets are written.

    It drops the packets of the track's first PID only.
    """
    start, end = track.clamp_range(start, end)
    stop = track.recording.size if end is None else end
    stream_id, stream_id_extension = _read_stream_id(track)

    def generate_packets() -> Iterator[ScheduledPackets]:
        payload_list = list(payloads)
        known_dts = [payload.dts for payload in payload_list if payload.dts is not None]
        times = np.array(
            [known_dts[0] - 1 if payload.dts is None else payload.dts for payload in payload_list], float
        )
        part_ends = schedule.to_positions(np.array([part.start for part in track.parts[1:]])) - 0.5
        for payload, (first, last) in zip(
            payload_list,
            pairwise(_compute_payload_boundaries(track, schedule, start, stop, times)),
            strict=True,
        ):
            pts, dts = (
                None if timestamp is None else track.to_stream_timestamp(timestamp, payload.dts or 0)
                for timestamp in (payload.pts, payload.dts)
            )
            part_index = int(np.searchsorted(part_ends, first))
            end_position = min([last, *part_ends[part_index : part_index + 1]])
            payload_packets = packetize_pes(
                track.parts[part_index].pid,
                build_pes_packet(stream_id, payload.read(), pts, dts, stream_id_extension),
                random_access=payload.is_key_frame,
            )
            yield ScheduledPackets(
                payload_packets, np.linspace(first, end_position, len(payload_packets), endpoint=False)
            )

    return PacketEdit(track.pid, start, min(stop, track.parts[0].end or stop), generate_packets())


def _build_insertion_edit(
    pid: int, start: int, schedule: PacketSchedule, end: int, packets: Sequence[np.ndarray]
) -> PacketEdit:
    """Return an edit that inserts `packets` at equal time intervals between the offsets `start` and `end`."""
    start_time, end_time = schedule.get_times_at(schedule.to_positions(np.array([start, end])))
    times = np.linspace(start_time, end_time, len(packets) + 2)[1:-1]
    return PacketEdit(
        pid, start, start, iter([ScheduledPackets(np.concatenate(packets), schedule.get_positions_at(times))])
    )


def restore_lost_pcrs(schedule: PacketSchedule) -> Iterator[PacketEdit]:
    """Yield edits that insert interpolated PCRs where a loss or an outage made the PCR interval too long."""
    # At a constant bit rate, a PCR is rounded to a slot, which another PCR may already occupy.
    max_interval = max(_PCR_INTERVAL - round(3 * (schedule.packet_ticks or 0)), _PCR_INTERVAL // 2)
    for pid, pcrs in schedule.index.pcrs.items():
        intervals = np.diff(unwrap_pcrs(pcrs))
        has_loss = schedule.has_loss_between(pcrs.offsets[:-1] - 1, pcrs.offsets[1:])
        if schedule.packet_ticks:
            # Lost null packets and PCR-only packets leave no continuity gap.
            received_counts = np.diff(schedule.index.remove_replays(pcrs.offsets)) / schedule.index.stride
            has_loss |= intervals / schedule.packet_ticks - received_counts > 0.5
        typical_interval = np.median(intervals) if len(intervals) else 0
        limit = _PCR_INTERVAL if typical_interval <= _PCR_INTERVAL else 1.01 * typical_interval
        is_late = (intervals > limit) & (intervals <= MAX_OUTAGE_SECONDS * SYSTEM_CLOCK_RATE)
        for index in np.flatnonzero(is_late & (has_loss | (intervals > 100 * PCR_PER_TICK * 90))).tolist():
            interval_count = -(-int(intervals[index]) // max_interval)
            packets = [
                build_pcr_packet(pid, int(pcrs.timestamps[index] + intervals[index] * step // interval_count))
                for step in range(1, interval_count)
            ]
            yield _build_insertion_edit(
                pid, int(pcrs.offsets[index]), schedule, int(pcrs.offsets[index + 1]), packets
            )


def restore_lost_tables(recording: RandomAccessInput, schedule: PacketSchedule) -> Iterator[PacketEdit]:
    """Yield edits that repeat a single-packet PSI table where a loss made its interval too long."""
    for pid in schedule.index.psi_pids:
        offsets = schedule.index.unit_starts[pid].offsets
        seconds = schedule.index.interpolate_seconds(offsets)
        if seconds is None or len(offsets) != schedule.index.packet_counts[pid]:
            continue
        intervals = np.diff(seconds)
        is_late = (intervals > 0.8 * TABLE_INTERVAL) & (intervals <= MAX_OUTAGE_SECONDS)
        # Times are interpolated between PCRs, so the duration of a gap can be attributed to an adjacent
        # interval.
        padded_offsets = np.concatenate([offsets[:1], offsets, offsets[-1:]])
        for index in np.flatnonzero(
            is_late & schedule.has_loss_between(padded_offsets[:-3], padded_offsets[3:])
        ).tolist():
            packet = np.frombuffer(recording.read(int(offsets[index]), TS_PACKET_SIZE), np.uint8)[None].copy()
            packet[0, 3] &= 0xF0
            yield _build_insertion_edit(
                pid,
                int(offsets[index]),
                schedule,
                int(offsets[index + 1]),
                [packet] * int(intervals[index] / 0.2),
            )


def drop_orphaned_packets(
    recording: RandomAccessInput, schedule: PacketSchedule, pid: int, offset: int
) -> PacketEdit:
    """Return an edit that drops the packets of `pid` from the gap at `offset` to the next payload unit."""
    offsets = schedule.index.unit_starts[pid].offsets
    index = np.searchsorted(offsets, offset)
    return PacketEdit(pid, offset, int(offsets[index]) if index < len(offsets) else recording.size, iter(()))
