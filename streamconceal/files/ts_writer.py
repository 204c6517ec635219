"""Output of a repaired transport stream, in which only the damaged ranges of each PID are replaced."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

from streamconceal.audio.gaps import AudioScan
from streamconceal.audio.ts_scan import PayloadRange, create_audio_track
from streamconceal.files.indexed_input import IndexedInput
from streamconceal.mux.ts.audio_repair import build_audio_edit, generate_gap_edits
from streamconceal.mux.ts.audio_transcoding import ADTS_STREAM_TYPE, transcode_to_adts
from streamconceal.mux.ts.edits import (
    PacketEdit,
    drop_orphaned_packets,
    restore_lost_pcrs,
    restore_lost_tables,
)
from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.mux.ts.pid_rewriter import PidRewriter, select_output_pid
from streamconceal.mux.ts.remuxer import TsRemuxer
from streamconceal.mux.ts.splice_edits import generate_splice_edits
from streamconceal.report.audio_summary import describe_audio_track
from streamconceal.report.model import Report
from streamconceal.runtime.progress import ProgressCallback, Stage
from streamconceal.splice.spool import Splice
from streamconceal.transport.model import (
    MAX_OUTAGE_SECONDS,
    TICKS_PER_SECOND,
    TS_PACKET_SIZE,
    Loss,
    LossCause,
)
from streamconceal.transport.tracks import Track, TsTrack
from streamconceal.transport.ts.index import NO_TIMESTAMP, TsIndex
from streamconceal.transport.ts.psi import STREAM_TYPES, UNSUPPORTED_VIDEO_TYPES


def _generate_audio_edits(
    track: TsTrack,
    schedule: PacketSchedule,
    scan: AudioScan[PayloadRange],
    report: Report,
    *,
    transcode: bool,
) -> Iterator[PacketEdit]:
    if transcode:
        name = describe_audio_track(report, scan.pid, scan.language)
        report.add_note(f"Audio {name} changes its codec ({', '.join(scan.codecs)}); transcoding it to AAC.")
        yield build_audio_edit(track, schedule, 0, None, transcode_to_adts(track, scan))
    else:
        yield from generate_gap_edits(track, schedule, scan.gaps)


class TrackOutput(NamedTuple):
    """The changes to a video track that was scanned or re-encoded."""

    splices: list[Splice]
    codec: str


def _select_unrepaired_losses(
    index: TsIndex, repaired_tracks: Iterable[TsTrack]
) -> tuple[list[Loss], list[Loss]]:
    """Return the continuity gaps outside `repaired_tracks`: of elementary streams, and of repeated tables."""
    ranges_by_pid = defaultdict(list)
    for track in repaired_tracks:
        ranges_by_pid[track.pid].append((track.start, track.end or track.recording.size))
    stream_pids = {
        pid
        for pid in index.packet_counts
        if pid in index.pid_ranges
        or not index.is_clear(pid)
        or (index.unit_starts[pid].timestamps != NO_TIMESTAMP).any()
    }
    losses = [
        loss
        for loss in index.losses
        if loss.cause == LossCause.CONTINUITY
        and not any(start <= loss.offset <= end for start, end in ranges_by_pid[loss.pid or 0])
    ]
    return (
        [loss for loss in losses if loss.pid in stream_pids],
        [loss for loss in losses if loss.pid not in stream_pids],
    )


def _select_unfilled_losses(index: TsIndex, scan: AudioScan[PayloadRange]) -> list[Loss]:
    """Return the continuity gaps at which no audio could be synthesized in the track's format."""
    locations = [
        gap.location
        for gap in scan.gaps
        if 0 < gap.duration <= MAX_OUTAGE_SECONDS * TICKS_PER_SECOND and not gap.replacement_frames
    ]
    starts = [location.previous_pes_offset for location in locations]
    return [
        loss
        for loss in index.losses
        if (loss.pid, loss.cause) == (scan.pid, LossCause.CONTINUITY)
        and (count := bisect_left(starts, loss.offset))
        and loss.offset <= locations[count - 1].read_offset
    ]


def _can_drop_orphans(index: TsIndex, pid: int) -> bool:
    """Return False for scrambled PIDs and video, whose decoder can resume inside a PES packet."""
    return index.is_clear(pid) and not any(
        pid_range.video_codec or pid_range.stream_type in UNSUPPORTED_VIDEO_TYPES
        for pid_range in index.pid_ranges.get(pid, ())
    )


def _generate_video_edits(
    video: list[TsTrack],
    outputs: Mapping[Track, TrackOutput],
    schedule: PacketSchedule,
    pid_rewriter: PidRewriter,
    *,
    is_for_container: bool,
) -> Iterator[PacketEdit]:
    # A container track is demultiplexed from a single PID.
    output_pid = select_output_pid(video) if is_for_container else None
    for track in video:
        splices, codec = outputs.get(track) or TrackOutput([], track.codec)
        if codec != track.codec or (output_pid and len(video) + len(track.parts) > 2):
            for part in track.parts:
                pid_rewriter.add_track(part, STREAM_TYPES[codec], output_pid)
        yield from generate_splice_edits(track, schedule, splices)


class TsEditPlan(NamedTuple):
    """The arguments of a `TsRemuxer`, after its file and its schedule."""

    edits: list[PacketEdit]
    unrepaired_losses: list[Loss]
    reencoded_pids: set[int]
    pid_rewriter: PidRewriter


def plan_ts_edits(
    indexed_input: IndexedInput,
    schedule: PacketSchedule,
    outputs: Mapping[Track, TrackOutput],
    report: Report,
    *,
    is_for_container: bool = False,
) -> TsEditPlan:
    recording, index, pid_rewriter = indexed_input.recording, schedule.index, PidRewriter(schedule)
    edits = [*restore_lost_pcrs(schedule), *restore_lost_tables(recording, schedule)]
    for video in indexed_input.ts_videos:
        edits += _generate_video_edits(
            video, outputs, schedule, pid_rewriter, is_for_container=is_for_container
        )
    repaired_tracks = [part for track in outputs if isinstance(track, TsTrack) for part in track.parts]
    unfilled_losses: list[Loss] = []
    for scan in indexed_input.audio_scans:
        if scan.codecs and (audio_track := create_audio_track(recording, index, scan.pid)):
            if transcode := is_for_container and len(scan.codecs) > 1:
                pid_rewriter.add_track(audio_track, ADTS_STREAM_TYPE)
            edits += _generate_audio_edits(audio_track, schedule, scan, report, transcode=transcode)
            repaired_tracks.append(audio_track)
            unfilled_losses += [] if transcode else _select_unfilled_losses(index, scan)
    stream_losses, table_losses = _select_unrepaired_losses(index, repaired_tracks)
    edits += [
        drop_orphaned_packets(recording, schedule, loss.pid, loss.offset)
        for loss in (*stream_losses, *table_losses)
        if loss.pid is not None and _can_drop_orphans(index, loss.pid)
    ]
    stream_losses += unfilled_losses
    if stream_losses:
        pid_list = ", ".join(map(str, sorted({loss.pid or 0 for loss in stream_losses})))
        report.add_note(f"These PIDs lost packets and could not be repaired: {pid_list}.")
    reencoded_pids = {
        part.pid
        for track, output in outputs.items()
        if output.splices and isinstance(track, TsTrack)
        for part in track.parts
    }
    if schedule.packet_ticks and reencoded_pids:
        report.add_note("The multiplex has a constant rate, which limited the bit rate of re-encoded video.")
    if index.stride != TS_PACKET_SIZE:
        report.add_note(
            f"The input has {index.stride}-byte packets; the output has {TS_PACKET_SIZE}-byte packets."
        )
    return TsEditPlan(edits, stream_losses, reencoded_pids, pid_rewriter)


def write_transport_stream(
    indexed_input: IndexedInput,
    schedule: PacketSchedule,
    outputs: Mapping[Track, TrackOutput],
    report: Report,
    progress: ProgressCallback,
    file: BinaryIO,
    *,
    is_for_container: bool = False,
) -> None:
    """Write the repaired multiplex to `file`."""
    recording = indexed_input.recording
    plan = plan_ts_edits(indexed_input, schedule, outputs, report, is_for_container=is_for_container)
    remuxer = TsRemuxer(file, schedule, *plan)
    remuxer.remux(recording, lambda completed: progress(Stage.WRITING, completed, recording.size))
