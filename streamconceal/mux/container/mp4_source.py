"""Carry over the tracks and boxes of an MP4 input that FFmpeg's muxer would drop or change."""

from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from typing import BinaryIO, NamedTuple

from av.container import InputContainer
from av.index import IndexEntry

from streamconceal.mux.container.mp4_tracks import merge_muxed_track, relocate_samples, set_edit_list
from streamconceal.transport import mp4_boxes
from streamconceal.transport.containers import iter_packets, open_container
from streamconceal.transport.mp4_edits import has_cuts, read_edit_list
from streamconceal.transport.mp4_tree import (
    BoxNode,
    get_duration,
    get_handler_type,
    get_sample_table,
    get_timescale,
    get_track_id,
    read_movie_box,
    set_duration,
)
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.mp4_layout import parse_top_level

_STRUCTURAL_BOXES = {b"ftyp", b"moov", b"mdat", b"moof", b"mfra", b"styp", b"sidx", b"ssix", b"prft", b"pdin"}
_PADDING_BOXES = {b"free", b"skip", b"wide"}
_LARGE_HEADER_SIZE = 16
_MIN_HEADER_SIZE = 84
"""The size of the body of a tkhd box; that of mvhd is larger."""


class MuxedTrack(NamedTuple):
    box: BoxNode
    first_dts: Fraction
    """The DTS of the first sample in seconds, on the timeline of the input's packets."""
    keeps_codec: bool


class Mp4Source:
    def __init__(self, recording: RandomAccessInput) -> None:
        self._recording = recording
        self._size = recording.corrected_size
        self.movie = read_movie_box(mp4_boxes.ByteSource(recording.read_corrected, self._size))
        self.tracks = {get_track_id(track): track for track in self.movie.find_all(b"trak")}
        self.timescale = get_timescale(self.movie.find(b"mvhd"))
        self.has_cuts = has_cuts(self.movie)

    def is_consistent(self, container: InputContainer) -> bool:
        """Return whether the boxes are intact enough to be reused: each is complete and matches a stream."""
        headers = [self.movie.find(b"mvhd"), *(track.find(b"tkhd") for track in self.tracks.values())]
        return (
            0 < self.timescale < 1 << 31
            and all(len(header.data) >= _MIN_HEADER_SIZE for header in headers)
            and all(get_timescale(track.find(b"mdia", b"mdhd")) for track in self.tracks.values())
            # Cover art is a stream with ID 0.
            and sorted(self.tracks) == sorted(stream.id for stream in container.streams if stream.id)
        )

    def get_entry_type(self, track_id: int) -> bytes:
        """Return the type of the first sample entry of a track, which is its codec tag."""
        entries = get_sample_table(self.tracks[track_id]).find(b"stsd").children
        return entries[0].type if entries else b""

    def iter_extra_boxes(self) -> Iterator[mp4_boxes.Box]:
        """Yield the complete top-level boxes that are neither part of the movie nor empty padding."""
        for box, file_end, _ in parse_top_level(self._recording).boxes:
            chunks = self._recording.iter_chunks(box.body, box.end)
            is_padding = box.type in _PADDING_BOXES and not any(chunk.strip(b"\0") for chunk in chunks)
            if box.type not in _STRUCTURAL_BOXES and box.end == file_end and not is_padding:
                yield box

    def _read_samples(self, track_ids: Collection[int]) -> dict[int, list[IndexEntry]]:
        with open_container(self._recording, "mp4", ignore_editlist="1") as container:
            # FFmpeg may index a fragment only when it reads that fragment.
            for _ in iter_packets(container) if self.movie.find(b"mvex") else ():
                pass
            return {
                stream.id: [
                    entry for entry in stream.index_entries if 0 <= entry.pos <= self._size - entry.size
                ]
                for stream in container.streams
                if stream.id in track_ids
            }

    def _copy_track(self, file: BinaryIO, track: BoxNode, samples: list[IndexEntry]) -> None:
        size = _LARGE_HEADER_SIZE + sum(sample.size for sample in samples)
        file.write((1).to_bytes(4) + b"mdat" + size.to_bytes(8))
        if relocate_samples(track, samples, file.tell()):
            first_dts = Fraction(samples[0].timestamp, get_timescale(track.find(b"mdia", b"mdhd")))
            set_edit_list(track, read_edit_list(self.movie, track), first_dts, self.timescale)
        file.writelines(self._recording.read_corrected(sample.pos, sample.size) for sample in samples)

    def merge_tracks(
        self, file: BinaryIO, muxed_tracks: Mapping[int, MuxedTrack], copied_ids: Collection[int]
    ) -> None:
        """Append the samples of the tracks `copied_ids` to `file`, and make `movie` describe that file."""
        samples = self._read_samples(copied_ids) if copied_ids else {}
        for track_id, track in self.tracks.items():
            if muxed := muxed_tracks.get(track_id):
                edits, is_video = read_edit_list(self.movie, track), get_handler_type(muxed.box) == b"vide"
                merge_muxed_track(track, muxed.box, is_video=is_video, keeps_codec=muxed.keeps_codec)
                if self.has_cuts:
                    set_edit_list(track, edits, muxed.first_dts, self.timescale)
            elif samples.get(track_id):
                self._copy_track(file, track, samples[track_id])
            else:
                self.movie.children.remove(track)
        self.movie.remove_children(b"mvex")
        durations = (get_duration(track.find(b"tkhd")) for track in self.movie.find_all(b"trak"))
        set_duration(self.movie.find(b"mvhd"), max(durations))

    def copy_extra_boxes(self, file: BinaryIO) -> None:
        for box in self.iter_extra_boxes():
            file.writelines(self._recording.iter_chunks(box.start, box.end))
