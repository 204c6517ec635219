"""Change the stream types and the PIDs of a transport stream's elementary streams."""

from collections.abc import Sequence

import numpy as np

from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.transport.tracks import TsTrack
from streamconceal.transport.ts.packetizer import NULL_PID
from streamconceal.transport.ts.packets import read_payload_offsets, read_pids
from streamconceal.transport.ts.psi import VIDEO_CODECS, replace_pmt_entries

# The packets of an edit can precede the position of its first input packet by a quarter of a packet.
_POSITION_MARGIN = 0.3


def select_output_pid(video: Sequence[TsTrack]) -> int | None:
    """Return the PID on which the tracks of `video` can be joined, or None if they overlap."""
    tracks = [part for track in video for part in track.parts]
    if (np.diff(np.concatenate([track.unit_starts.offsets for track in tracks])) < 0).any():
        return None
    index = tracks[0].index
    for track in tracks:
        unit_count = sum(len(other.unit_starts) for other in tracks if other.pid == track.pid)
        if unit_count == len(index.unit_starts[track.pid]):
            return track.pid
    # Other streams use all these PIDs at other times.
    return next((pid for pid in range(tracks[0].pid, NULL_PID) if not index.packet_counts[pid]), None)


class PidRewriter:
    def __init__(self, schedule: PacketSchedule) -> None:
        self._schedule = schedule
        self._pmt_entries: dict[tuple[int, int], tuple[int, int]] = {}
        self._moves: list[tuple[int, float, float, int]] = []
        """The input PID, the first and last position, and the output PID of each moved track."""

    def add_track(self, track: TsTrack, stream_type: int, output_pid: int | None = None) -> None:
        """List `track` with `stream_type` in the PMT, and move it to `output_pid` unless that is None."""
        pid, end = output_pid or track.pid, track.end or track.recording.size
        ranges = [part for part in track.index.pid_ranges.get(track.pid, ()) if part.start <= track.start]
        is_video = bool(ranges and ranges[-1].video_codec)
        for _, _, programme in track.index.listings.get(track.pid, ()):
            # Another PMT version can assign the PID to a stream of another media type.
            if programme:
                input_type = programme.stream_types[track.pid]
                is_same_media = (
                    input_type in VIDEO_CODECS or input_type == ranges[-1].stream_type
                    if is_video
                    else input_type not in VIDEO_CODECS
                )
                if is_same_media and (track.pid, input_type) != (pid, stream_type):
                    self._pmt_entries[track.pid, input_type] = pid, stream_type
        if pid != track.pid:
            first, last = self._schedule.to_positions(np.array([track.start, end])) - _POSITION_MARGIN
            self._moves.append((track.pid, first, last, pid))

    def __call__(self, packets: np.ndarray, positions: np.ndarray) -> None:
        if not self._pmt_entries and not self._moves:
            return
        pids = read_pids(packets)
        is_table_start = np.isin(pids, list(self._schedule.index.psi_pids)) & (packets[:, 1] & 0x40 != 0)
        for index in np.flatnonzero(is_table_start):
            start = read_payload_offsets(packets[index : index + 1])[0]
            payload = replace_pmt_entries(packets[index, start:].tobytes(), self._pmt_entries)
            packets[index, start:] = np.frombuffer(payload, np.uint8)
        for pid, first, last, output_pid in self._moves:
            is_moved = (pids == pid) & (positions >= first) & (positions < last)
            packets[is_moved, 1] = packets[is_moved, 1] & 0xE0 | output_pid >> 8
            packets[is_moved, 2] = output_pid & 0xFF
