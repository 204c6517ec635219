"""Comparison of a finished output with its input and its report."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.container import InputContainer

from streamconceal.errors import InputError, OutputError
from streamconceal.files.accounting.audio_duration import measure_input_audio, measure_output_audio
from streamconceal.files.accounting.checksums import ChecksumSet, compute_frame_checksum
from streamconceal.files.accounting.splice_points import SplicePointChecker
from streamconceal.files.indexed_input import IndexedInput
from streamconceal.files.output_paths import Y4M_MUXER
from streamconceal.files.smart_render import get_demuxer_name
from streamconceal.files.task_specs import FileTaskSpec
from streamconceal.mux.container.stream_selection import MP4_MUXERS, get_codec_name
from streamconceal.report.model import Report
from streamconceal.transport.containers import (
    has_edit_list_cuts,
    iter_packets,
    list_video_streams,
    open_container,
    parse_decoder_configuration,
)
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.index import TsIndex

_AUDIO_ROUNDING_SECONDS = 0.005
_AUDIO_SECONDS_PER_LOSS = 0.07
"""FFmpeg's demuxer joins the bytes around a gap, which can yield two frames that decode but are corrupt."""


def _create_mismatch_error(cause: str) -> OutputError:
    return OutputError(f"the output failed verification and was not written: {cause}")


@dataclass
class _PacketCounts:
    video: int = 0
    audio_by_codec: Counter[str] = field(default_factory=Counter)


def _check_frame_count(frame_count: int, expected_count: int) -> None:
    if frame_count < expected_count:
        raise _create_mismatch_error(f"it has {frame_count:,} of {expected_count:,} video frames")


def _iter_checksums(
    container: InputContainer,
    videos: list[av.VideoStream],
    audios: list[av.AudioStream],
    counts: _PacketCounts,
) -> Iterator[tuple[av.Packet, int]]:
    """Yield each packet of `videos` with its checksum, and add the packets of `audios` to `counts`."""
    length_sizes = {video.index: parse_decoder_configuration(video).length_size for video in videos}
    audio_codecs = {audio.index: get_codec_name(audio) for audio in audios}
    for packet in iter_packets(container, *videos, *audios) if videos or audios else ():
        index = packet.stream_index
        if index in length_sizes:
            yield packet, compute_frame_checksum(memoryview(packet), length_sizes[index])
        else:
            counts.audio_by_codec[audio_codecs[index]] += 1


class _Verifier:
    def __init__(
        self, indexed_input: IndexedInput, output: RandomAccessInput, spec: FileTaskSpec, report: Report
    ) -> None:
        self._input, self._output, self._spec, self._report = indexed_input, output, spec, report
        self._demuxer, self._videos = get_demuxer_name(indexed_input.tracks[0]), (report, *report.others)
        self._keeps_pids = self._demuxer == spec.muxer == "mpegts"
        self._input_checksums = ChecksumSet()
        self._ts_parts = [
            part for video in indexed_input.ts_videos for track in video for part in track.parts
        ]
        self._video_pids = {part.pid for part in self._ts_parts}

    def _open_input(self) -> InputContainer:
        return open_container(self._input.recording, self._demuxer)

    def _open_output(self) -> InputContainer:
        options = {"ignore_editlist": "1"} if self._spec.muxer in MP4_MUXERS else {}
        try:
            return open_container(self._output, self._spec.muxer, **options)
        except InputError as error:
            raise _create_mismatch_error(str(error)) from error

    def _is_expected_audio(self, stream: av.AudioStream) -> bool:
        """Return False if `stream` belongs to another programme, or the report says that it is omitted."""
        index, number = self._input.index, self._spec.job.settings.programme
        if (index and number is not None and not self._keeps_pids) and not any(
            programme.number == number and stream.id in programme.stream_types
            for programme in index.programmes
        ):
            return False
        name = re.compile(rf"audio stream {stream.id or stream.index}\b")
        is_omitted = any(name.search(note) and "omit" in note.lower() for note in self._report.notes)
        return bool(stream.codec_context) and not is_omitted

    def _list_input_audio(self, container: InputContainer) -> list[av.AudioStream]:
        return list(filter(self._is_expected_audio, container.streams.audio))

    def _read_input(self) -> tuple[Counter[str], int]:
        """Collect the checksums. Return the audio packet counts, and the number of hidden video frames."""
        counts, hidden_count = _PacketCounts(), 0
        with self._open_input() as container:
            streams = list_video_streams(container), self._list_input_audio(container)
            for packet, checksum in _iter_checksums(container, *streams, counts):
                self._input_checksums.add(checksum)
                hidden_count += packet.is_discard
        return counts.audio_by_codec, hidden_count

    def _list_output_video(self, container: InputContainer) -> list[av.VideoStream]:
        videos = list_video_streams(container)
        return [video for video in videos if video.id in self._video_pids or not self._keeps_pids]

    def _can_check_splice_points(self, video: av.VideoStream) -> bool:
        # FFmpeg's demuxer cannot split the frames of a PID whose codec changes.
        codecs = {part.codec for part in self._ts_parts if part.pid == video.id}
        return any(report.spans for report in self._videos) and not (self._keeps_pids and len(codecs) > 1)

    def _read_output(self) -> _PacketCounts:
        """Return the packet counts, and check the splice points."""
        counts = _PacketCounts()
        with self._open_output() as container:
            videos = self._list_output_video(container)
            checkers = {
                video.index: SplicePointChecker(video)
                for video in filter(self._can_check_splice_points, videos)
            }
            for packet, checksum in _iter_checksums(container, videos, list(container.streams.audio), counts):
                counts.video += 1
                if checker := checkers.get(packet.stream_index):
                    checker.feed(packet, is_copied=checksum in self._input_checksums)
        for checker in checkers.values():
            checker.finish()
            if checker.failed_numbers:
                raise _create_mismatch_error(
                    f"video packet {min(checker.failed_numbers):,}, after a splice point, does not decode;"
                    " use --reencode"
                )
        return counts

    def _count_video_pes_packets(self) -> int:
        index = TsIndex(self._output, TS_PACKET_SIZE, lambda completed: None)
        return sum(len(index.unit_starts[pid]) for pid in self._video_pids)

    def _check_audio_duration(self) -> None:
        report = self._report
        with self._open_input() as container:
            input_seconds = measure_input_audio(container, self._list_input_audio(container))
        with self._open_output() as container:
            output_seconds = measure_output_audio(container)
        dropped_seconds = sum(loss.duration for loss in report.audio_losses) - sum(
            silence.duration for silence in report.silences
        )
        tolerance = _AUDIO_ROUNDING_SECONDS + _AUDIO_SECONDS_PER_LOSS * len(report.audio_losses)
        if output_seconds < input_seconds - dropped_seconds - tolerance:
            raise _create_mismatch_error(f"it has {output_seconds:.3f} of {input_seconds:.3f} s of audio")

    def verify(self) -> None:
        input_audio_counts, hidden_count = self._read_input()
        counts = self._read_output()
        if (
            self._demuxer == "mp4"
            and self._spec.muxer not in MP4_MUXERS
            and has_edit_list_cuts(self._input.recording)
        ):
            # The report says that only the presented frames are kept, but does not count them.
            _check_frame_count(counts.video, 1)
            return
        expected_count = sum(video.pictures for video in self._videos) - hidden_count
        if counts.video < expected_count and self._keeps_pids:
            # FFmpeg misses a PID that starts late, and joins a frame with a corrupt header to its neighbor.
            counts.video = max(counts.video, self._count_video_pes_packets())
        _check_frame_count(counts.video, expected_count)
        # Audio is decoded only if it was transcoded or has fewer packets.
        if not input_audio_counts <= counts.audio_by_codec:
            self._check_audio_duration()


def _has_same_bytes(first: RandomAccessInput, second: RandomAccessInput) -> bool:
    pairs = zip(first.iter_chunks(), second.iter_chunks(), strict=True)
    return first.size == second.size and all(chunk == other_chunk for chunk, other_chunk in pairs)


def verify_output(indexed_input: IndexedInput, spec: FileTaskSpec, report: Report, path: Path) -> None:
    """Raise OutputError if the file at `path` lacks video or audio that `report` does not name as dropped,
    or does not decode at a splice point.
    """
    with path.open("rb") as file:
        output = RandomAccessInput(file, DeclaredLosses())
        if not _has_same_bytes(indexed_input.recording, output):
            _Verifier(indexed_input, output, spec, report).verify()


def verify_y4m_output(report: Report, path: Path) -> None:
    """Raise OutputError if the file at `path` has fewer frames than `report`."""
    with path.open("rb") as file:
        header_size, frame_header_size = len(file.readline()), len(file.readline())
        output = RandomAccessInput(file, DeclaredLosses())
        with open_container(output, Y4M_MUXER) as container:
            frame_sizes = (frame_header_size + packet.size for packet in iter_packets(container))
            frame_count = (output.size - header_size) // next(frame_sizes, output.size)
    _check_frame_count(frame_count, report.pictures)
