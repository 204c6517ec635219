"""Runs the integrity check on the tracks of a recording, before or during their repair."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any

from streamconceal.bitstream.model import CodedFrame
from streamconceal.decode.check.corrupt_slices import CorruptSlices
from streamconceal.decode.check.runner import CheckResult, check_video, iter_checked_offsets
from streamconceal.decode.crash_guard import CrashGuard, FrameSource
from streamconceal.decode.frame import Frame
from streamconceal.decode.pipeline import Pipeline
from streamconceal.decode.sequencer import CodedFrameCallback, CodedFrameStage
from streamconceal.runtime.progress import ProgressCallback, Stage
from streamconceal.settings import Settings
from streamconceal.transport.model import Fragment
from streamconceal.transport.tracks import Track, TsTrack, iter_fragments
from streamconceal.transport.ts.pcr_gaps import mark_short_pcr_intervals


def _read_track(track: Track) -> Iterable[Fragment]:
    fragments = iter_fragments(track, 0, None)
    return mark_short_pcr_intervals(fragments, track.index) if isinstance(track, TsTrack) else fragments


def check_track(track: Track, guard: CrashGuard, progress: Callable[[int], None]) -> CheckResult:
    return check_video(_read_track(track), track.pid, guard, progress)


def add_integrity_check(
    pipeline: Pipeline,
    tracks: Sequence[Track],
    settings: Settings,
    guard: CrashGuard,
    progress: ProgressCallback,
) -> FrameSource[Frame]:
    """Check `tracks` for a repair that has no scan, and return `pipeline` with the corrupt slices marked."""
    corrupt_slices, size = CorruptSlices(), tracks[0].recording.size
    for track in () if settings.quick else tracks:
        check_result = check_track(track, guard, lambda offset: progress(Stage.EXAMINING, offset, size))
        corrupt_slices.extend(check_result.corrupt_slices)
    return corrupt_slices.wrap_source(pipeline.iter_frames)


def add_incremental_check(pipeline: Pipeline, tracks: Sequence[Track]) -> FrameSource[Frame]:
    """Like `add_integrity_check`, but the check stays only a few chunks before the frame being repaired.

    The two decoders have no common stream position, so a crash cannot be attributed to a picture.
    """

    def iter_frames(
        fragments: Iterable[Fragment], on_coded_frame: CodedFrameCallback, stage: CodedFrameStage
    ) -> Generator[Frame, None, None]:
        result, checked_offset = CheckResult(), -math.inf

        def check_tracks() -> Generator[int, None, None]:
            for track in tracks:
                yield from iter_checked_offsets(_read_track(track), track.pid, CrashGuard(), result)

        def wait_until_checked(coded_frame: CodedFrame[Any]) -> None:
            nonlocal checked_offset
            while checked_offset <= coded_frame.pictures[0].offset:
                checked_offset = next(checked_offsets, math.inf)
            on_coded_frame(coded_frame)

        frame_source = result.corrupt_slices.wrap_source(pipeline.iter_frames)
        with closing(check_tracks()) as checked_offsets:
            yield from frame_source(fragments, wait_until_checked, stage)

    return iter_frames
