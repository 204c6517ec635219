"""Check the audio PIDs of a transport stream by decoding them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from streamconceal.audio.concealment import CONTEXT_TICKS
from streamconceal.audio.gaps import AudioScan, GapDetector
from streamconceal.transport.audio_parser import AudioFrame, AudioParser, PayloadPosition
from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.tracks import TsTrack
from streamconceal.transport.ts.descriptors import PRIVATE_DATA, get_audio_codec, get_language, is_teletext
from streamconceal.transport.ts.index import TsIndex

_MARGIN_PES_COUNT = 2
_LATM_HISTORY_PES_COUNT = 48
"""This many PES packets last at least one second, and so contain a StreamMuxConfig."""
_MAX_UNFILLED_SKIP_SIZE = 1 << 16
"""More unparsed data that is not replaced may be another format, so it stays in the stream."""


class PayloadRange(NamedTuple):
    """The unusable payload between two intact frames."""

    start: PayloadPosition | None
    """The end of the previous frame, or None at the start of the stream."""
    previous_pes_offset: int
    """The input offset of the PES packet in which the previous frame starts."""
    end: PayloadPosition | None
    """The start of the next frame, or None at the end of the stream."""
    next_pts: int
    read_offset: int
    """An input offset of this PID at or after `end`."""
    is_removable: bool


def create_audio_track(recording: RandomAccessInput, index: TsIndex, pid: int) -> TsTrack | None:
    """Return the track of `pid` if it may contain only audio. Private data often lacks its descriptor."""
    programmes = [programme for programme in index.programmes if pid in programme.stream_types]
    codecs = [get_audio_codec(programme, pid) for programme in programmes]
    may_be_audio = all(
        codec or (programme.stream_types[pid] == PRIVATE_DATA and not is_teletext(programme, pid))
        for codec, programme in zip(codecs, programmes, strict=True)
    )
    is_video = any(pid_range.video_codec for pid_range in index.pid_ranges.get(pid, ()))
    if is_video or not (may_be_audio and index.is_clear(pid)):
        return None
    return TsTrack(recording, index, pid, next(filter(None, codecs), ""), None)


def _find_suspect_ranges(track: TsTrack) -> Iterator[tuple[int, int | None]]:
    """Yield the (start, end) byte ranges around each loss on any PID, and around each timestamp gap.

    An audio PES packet often has exactly 16 TS packets, whose loss the continuity counter cannot show.
    """
    offsets, pes_count = track.unit_starts.offsets, len(track.unit_starts)
    loss_indices = np.searchsorted(offsets, [loss.offset for loss in track.index.losses])
    time_steps = np.diff(track.unit_starts.unwrapped)
    median_step = np.median(time_steps) if len(time_steps) else 0
    gap_indices = np.flatnonzero(time_steps > 1.4 * median_step) + 1
    margin_count = max(_MARGIN_PES_COUNT, int(CONTEXT_TICKS / median_step) + 1 if median_step > 0 else 0)
    history_count = max(margin_count, _LATM_HISTORY_PES_COUNT if track.codec == "aac_latm" else 0)
    index_ranges = [[0, _MARGIN_PES_COUNT]]
    for index in np.union1d(loss_indices, gap_indices).astype(int).tolist():
        if index - history_count <= index_ranges[-1][1]:
            index_ranges[-1][1] = index + margin_count
        else:
            index_ranges.append([index - history_count, index + margin_count])
    for first, stop in index_ranges:
        yield int(offsets[first]) if first else 0, int(offsets[stop]) if stop < pes_count else None


class _TsAudioScanner:
    def __init__(self, track: TsTrack, progress: Callable[[int], None], *, conceal: bool) -> None:
        self._track, self._progress = track, progress
        self._loss_offsets = np.sort([loss.offset for loss in track.index.losses])
        self.detector = GapDetector[PayloadRange](conceal=conceal)
        self.corrupt_frame_count = 0
        self._read_offset = 0
        self._first_pts: int | None = None

    def scan_range(self, start: int, end: int | None) -> None:
        parser, is_after_scrambling = AudioParser(self._track.codec), False
        self.detector.restart()
        self._first_pts = None
        for event in self._track.iter_events(start, end):
            if isinstance(event, Loss):
                # A run of scrambled packets can wrap the continuity counter.
                is_after_scrambling |= event.cause == LossCause.SCRAMBLED
                continue
            event.follows_gap |= is_after_scrambling
            self._read_offset, is_after_scrambling = event.offset, False
            if self._first_pts is None and not start:
                self._first_pts = event.pts
            for frame in parser.feed(event):
                self._check_frame(frame)
            self._progress(event.offset)
        for frame in parser.finish():
            self._check_frame(frame)
        self.corrupt_frame_count += parser.corrupt_frame_count
        previous, skipped = self.detector.previous, parser.skipped
        if end is None and previous and skipped:
            # A recording's partial last frame is not a loss.
            frame_count = skipped.estimate_frame_count(len(previous.data)) if skipped.is_damage else 0
            self.detector.add_gap(self._locate_gap(None, skipped.size), None, frame_count)

    def _locate_gap(self, frame: AudioFrame | None, skipped_size: int) -> PayloadRange:
        previous = self.detector.previous
        return PayloadRange(
            previous.end if previous else None,
            previous.start.pes_offset if previous else -1,
            frame.start if frame else None,
            round(frame.pts) if frame else 0,
            self._read_offset,
            skipped_size <= _MAX_UNFILLED_SKIP_SIZE,
        )

    def _check_frame(self, frame: AudioFrame) -> None:
        detector, previous, skipped = self.detector, self.detector.previous, frame.skipped
        location = self._locate_gap(frame, skipped.size if skipped else 0)
        if previous:
            has_loss = skipped is not None or (
                frame.pts - previous.pts > 1.5 * previous.duration
                and self._has_transport_loss(previous, frame)
            )
            corrupt_frame_count = skipped.corrupt_frame_count if skipped else 0
            is_missing = detector.check_step(location, frame, corrupt_frame_count, has_loss=has_loss)
            if not is_missing and skipped and skipped.is_damage and skipped.size:
                detector.add_gap(location, frame, 0)
        elif self._first_pts is not None and skipped:
            frame_count = max(
                round((frame.pts - self._first_pts) / frame.duration), skipped.corrupt_frame_count
            )
            detector.add_gap(location, frame, frame_count if skipped.is_damage else 0)
        detector.add_frame(frame)

    def _has_transport_loss(self, previous: AudioFrame, frame: AudioFrame) -> bool:
        """Return whether any PID lost packets between the PES packets of two frames, or in the second."""
        end_offset = max(self._read_offset, frame.end.pes_offset)
        first, stop = np.searchsorted(self._loss_offsets, [previous.start.pes_offset, end_offset + 1])
        return bool(stop > first)


def scan_ts_audio(
    recording: RandomAccessInput,
    index: TsIndex,
    progress: Callable[[int], None],
    *,
    quick: bool,
    conceal: bool,
) -> Iterator[AudioScan[PayloadRange]]:
    """Yield a result for each audio PID. If `quick`, decode only around losses and timestamp gaps."""
    programmes = {pid: programme for programme in index.programmes for pid in programme.stream_types}
    for pid, programme in programmes.items():
        track = create_audio_track(recording, index, pid)
        if track is None or not len(track.unit_starts):
            continue
        scanner = _TsAudioScanner(track, progress, conceal=conceal)
        # A codec change is found by decoding, so a PID that changes its stream type is read completely.
        stream_codecs = {
            get_audio_codec(other, pid) for other in index.programmes if pid in other.stream_types
        }
        for start, end in _find_suspect_ranges(track) if quick and len(stream_codecs) == 1 else [(0, None)]:
            scanner.scan_range(start, end)
        scan = scanner.detector.build_scan(
            pid, get_language(programme, pid), scanner.corrupt_frame_count, has_loss=bool(index.losses)
        )
        scan.programme, scan.first_pts = programme.number, int(track.unit_starts.unwrapped[0])
        if scan.codecs or (track.codec and scanner.corrupt_frame_count):
            yield scan
