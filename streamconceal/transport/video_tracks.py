"""Follow each video of a transport stream across changes of its codec and its PID."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE, Fragment
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.timestamps import compute_pts_delta
from streamconceal.transport.tracks import MultiPidTrack, Track, TsTrack, iter_fragments
from streamconceal.transport.ts.demuxer import ValidPackets
from streamconceal.transport.ts.index import TimestampSeries, TsIndex, scan_packets
from streamconceal.transport.ts.programme_selector import VideoSelection

# At a PID change, both PIDs can have packets for the duration of this many PES packets.
_MAX_OVERLAP_PES_COUNT = 8
_MAX_CONTINUATION_TICKS = TICKS_PER_SECOND // 2


class _Section(NamedTuple):
    """A byte range of one video PID, with the offsets of its PES packets."""

    pid: int
    codec: str
    programme: int | None
    start: int
    end: int | None
    offsets: np.ndarray


def _list_sections(index: TsIndex, selection: VideoSelection, programme: int | None) -> list[_Section]:
    """Return the video ranges of `programme` or, if it is None, of all. Those of `selection` are first."""
    numbers_by_pid = {
        pid: version.number
        for version in reversed(index.programmes)
        if programme in (None, version.number)
        for pid in version.stream_types
    }
    sections: list[_Section] = []
    selected_number = selection.programme.number if selection.programme else None
    for pid, number in {selection.pid: selected_number, **numbers_by_pid}.items():
        unit_starts = index.unit_starts[pid]
        sections += [
            _Section(pid, codec, number, start, end, unit_starts.select_range(start, end).offsets)
            for _, start, end, _, codec in index.pid_ranges.get(pid, ())
            if codec and (pid == selection.pid or index.is_clear(pid))
        ]
        sections = sections or [_Section(pid, selection.codec, number, 0, None, unit_starts.offsets)]
    pid_order = [selection.pid, *index.pid_ranges]
    return sorted(sections, key=lambda section: pid_order.index(section.pid))


def _is_same_video(index: TsIndex, video: Sequence[_Section], section: _Section) -> bool:
    """Return whether `section` alternates with the sections of `video`, instead of accompanying them."""
    numbers = {video[-1].programme, section.programme}
    if any(other.pid == section.pid for other in video):
        return True
    if len(numbers) > 1 and not numbers & index.removed_programmes:
        return False
    offsets = np.sort(np.concatenate([other.offsets for other in video]))
    switch_count = len(np.unique(np.searchsorted(offsets, section.offsets)))
    return 4 * switch_count <= min(len(offsets), len(section.offsets))


def _find_pid_end(recording: RandomAccessInput, index: TsIndex, pid: int, start: int, limit: int) -> int:
    """Return the end offset of the last packet of `pid` from `start`, which is one of them, to `limit`."""
    events = scan_packets(recording, index.stride, start, limit)
    return index.stride + max(
        (
            int(event.offsets[event.pids == pid].max(initial=start))
            for event in events
            if isinstance(event, ValidPackets)
        ),
        default=start,
    )


def _split_at_pauses(
    recording: RandomAccessInput, index: TsIndex, section: _Section, other_offsets: np.ndarray
) -> Iterator[_Section]:
    """Split `section` where it pauses while other PIDs, with PES packets at `other_offsets`, continue."""
    positions = np.searchsorted(other_offsets, [*section.offsets, section.end or np.inf])
    start, first = section.start, 0
    for last in np.flatnonzero(np.diff(positions) > _MAX_OVERLAP_PES_COUNT).tolist():
        limit = int(other_offsets[positions[last] + _MAX_OVERLAP_PES_COUNT])
        end = _find_pid_end(recording, index, section.pid, int(section.offsets[last]), limit)
        yield section._replace(start=start, end=end, offsets=section.offsets[first : last + 1])
        start, first = end, last + 1
    if first < len(section.offsets) or not first:
        yield section._replace(start=start, offsets=section.offsets[first:])


def _create_tracks(recording: RandomAccessInput, index: TsIndex, video: list[_Section]) -> list[TsTrack]:
    """Return the tracks of `video` in input order, with timestamps on one timeline."""
    other_offsets = {
        pid: np.sort(np.concatenate([np.zeros(0, int), *(part.offsets for part in video if part.pid != pid)]))
        for pid in {section.pid for section in video}
    }
    sections = sorted(
        (
            part
            for section in video
            for part in _split_at_pauses(recording, index, section, other_offsets[section.pid])
        ),
        key=lambda section: section.offsets[:1].sum(),
    )
    tracks = [
        TsTrack(recording, index, pid, codec, programme, start=start, end=end)
        for pid, codec, programme, start, end, _ in sections
    ]
    return _join_tracks(tracks) if len(other_offsets) > 1 else tracks


def _is_continuation(previous_track: TsTrack, track: TsTrack) -> bool:
    """Return whether `track` continues the bitstream of `previous_track`, without a key frame."""
    previous_starts, starts = previous_track.unit_starts, track.unit_starts
    if not (track.codec == previous_track.codec and len(previous_starts) and len(starts)):
        return False
    first_packet = track.recording.read(int(starts.offsets[0]), TS_PACKET_SIZE)
    return bool(
        previous_track.end == track.start
        and abs(compute_pts_delta(int(starts.timestamps[0]), int(previous_starts.timestamps[-1])))
        < _MAX_CONTINUATION_TICKS
        and not SYNTAXES[track.codec]().key_frame_pattern.search(first_packet)
    )


def _join_tracks(tracks: list[TsTrack]) -> list[TsTrack]:
    """Map `tracks` to one timeline, and join those that have one bitstream."""
    runs = [[tracks[0]]]
    for previous_track, track in pairwise(tracks):
        first_offsets = track.unit_starts.offsets[:1].tolist()
        track.start = max(track.start, min([previous_track.end or 0, *first_offsets]))
        if _is_continuation(previous_track, track):
            runs[-1].append(track)
        else:
            runs.append([track])
    timeline, stop = TimestampSeries.from_series([track.unit_starts for track in tracks]), 0
    joined_tracks = []
    for run in runs:
        first = stop
        for track in run:
            start, stop = stop, stop + len(track.unit_starts)
            track.unit_starts = timeline.select_indices(slice(start, stop))
        joined_tracks.append(
            MultiPidTrack(run, timeline.select_indices(slice(first, stop))) if run[1:] else run[0]
        )
    return joined_tracks


def list_videos(
    recording: RandomAccessInput, index: TsIndex, selection: VideoSelection, programme: int | None
) -> list[list[TsTrack]]:
    """Return the consecutive tracks of each video of `programme` or, if it is None, of all programmes.

    The first video contains `selection`.
    """
    videos: list[list[_Section]] = []
    for section in _list_sections(index, selection, programme):
        video = next((video for video in videos if _is_same_video(index, video, section)), None)
        if video is None:
            videos.append([section])
        else:
            video.append(section)
    return [_create_tracks(recording, index, video) for video in videos]


def find_track_index(tracks: Sequence[Track], offset: int) -> int:
    """Return the index of the last of the consecutive `tracks` that starts at or before `offset`."""
    return sum(
        isinstance(track, TsTrack) and bool((track.unit_starts.offsets[:1] <= offset).all())
        for track in tracks[1:]
    )


def iter_video_fragments(tracks: Sequence[Track]) -> Iterator[Fragment]:
    """Yield the fragments of consecutive `tracks`."""
    for track, next_track in zip(tracks, [*tracks[1:], None], strict=True):
        # With one codec, one decoder reads both tracks, so the end of the first is not marked as a gap.
        is_continued = next_track is not None and next_track.codec == track.codec
        yield from iter_fragments(track, 0, track.recording.size if is_continued else None)
