"""Re-encode video tracks completely, because an option or the output container requires it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from streamconceal.decode.frame import Frame
from streamconceal.encode.metadata import MetadataCopier
from streamconceal.encode.presets import EncoderConfig
from streamconceal.report.model import Report
from streamconceal.runtime.compressed_list import CompressedList
from streamconceal.settings import Settings
from streamconceal.splice.reencode import encode_frames
from streamconceal.splice.spool import Splice, Spool
from streamconceal.transport.tracks import Track, TsTrack
from streamconceal.transport.video_tracks import find_track_index


class FullReencode(NamedTuple):
    """The result for consecutive tracks of one video."""

    splices: list[Splice]
    """One splice per track."""
    report: Report


def _select_main_codec(video: Sequence[Track]) -> str:
    """Return the codec of most pictures of `video`."""
    counts: Counter[str] = Counter()
    for track in video:
        counts[track.codec] += len(track.unit_starts) if isinstance(track, TsTrack) else 1
    return counts.most_common(1)[0][0]


def select_reencoded_tracks(
    videos: Sequence[Sequence[Track]], settings: Settings, *, allows_codec_changes: bool
) -> Iterator[tuple[list[Track], str]]:
    """Yield each run of consecutive tracks that must be re-encoded completely, with its output codec."""
    for video in videos:
        codec = _select_main_codec(video)
        if video is videos[0] and settings.needs_full_reencode:
            yield list(video), settings.codec or codec
        elif not allows_codec_changes:
            runs = groupby(video, lambda track: track.codec)
            yield from ((list(tracks), codec) for input_codec, tracks in runs if input_codec != codec)


def encode_tracks(
    tracks: Sequence[Track],
    frames: Iterable[Frame],
    get_config: Callable[[Track], EncoderConfig],
    spool: Spool,
) -> list[Splice]:
    """Encode the `frames` of consecutive `tracks`, and return a splice that replaces each track."""
    splices, max_offset = [Splice(0, None, []) for _ in tracks], 0

    def select_track(frame: Frame) -> int:
        nonlocal max_offset
        max_offset = max(max_offset, frame.offset or 0)
        return find_track_index(tracks, max_offset)

    for index, track_frames in groupby(frames, select_track):
        config = get_config(tracks[index])
        metadata_copier = MetadataCopier(tracks[index].codec, config.codec)
        splices[index].coded_frames = CompressedList(
            encode_frames(track_frames, config, metadata_copier, spool)
        )
    return splices
