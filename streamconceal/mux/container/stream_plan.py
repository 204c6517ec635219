"""Plan how each stream of an input gets into the output, and report what does not."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from av.container import InputContainer
from av.stream import Stream

from streamconceal.mux.container.dropped_metadata import iter_dropped_boxes, iter_dropped_side_data
from streamconceal.mux.container.mp4_source import Mp4Source
from streamconceal.mux.container.stream_selection import (
    CONTAINER_NAMES,
    MP4_MUXERS,
    classify_streams,
    get_codec_name,
    is_supported_video,
)
from streamconceal.transport.random_access import RandomAccessInput


class StreamPlan(NamedTuple):
    copied: list[Stream]
    transcoded: list[Stream]
    recoded: list[Stream]
    """The streams of `copied` whose replacement video has another codec."""
    mp4_source: Mp4Source | None
    """The boxes of the input, if both it and the output are MP4."""
    verbatim_ids: list[int]
    """The tracks of `mp4_source` that bypass FFmpeg's muxer."""


def _needs_muxer(stream: Stream) -> bool:
    """Return whether `stream` can be repaired, and so cannot be copied verbatim. Cover art has ID 0."""
    return bool(stream.id and stream.codec_context) and (stream.type == "audio" or is_supported_video(stream))


def plan_streams(
    recording: RandomAccessInput,
    source: InputContainer,
    streams: list[Stream],
    muxer: str,
    on_warning: Callable[[str], None],
    templates: Mapping[int, Stream] = {},
) -> StreamPlan:
    """`templates` has the codec parameters of replaced video, by stream index."""
    mp4_source = Mp4Source(recording) if "mp4" in source.format.name else None
    if mp4_source and not mp4_source.is_consistent(source):
        on_warning("The input's moov box is corrupt, so its edit lists and extra boxes may be lost.")
        mp4_source = None
    is_merged = mp4_source is not None and muxer in MP4_MUXERS
    verbatim_ids = [stream.id for stream in streams if is_merged and not _needs_muxer(stream)]
    replaced = [stream for stream in streams if stream.index in templates]
    copied, transcoded = classify_streams(
        (
            stream
            for stream in streams
            if stream not in replaced
            and stream.id not in verbatim_ids
            and not (mp4_source and stream.type == "data")
        ),
        muxer,
        on_warning,
    )
    recoded = [
        stream for stream in replaced if get_codec_name(stream) != get_codec_name(templates[stream.index])
    ]
    dropped_items = [
        f"{name} of stream {stream.id or stream.index}"
        for stream in copied + replaced
        for name in iter_dropped_side_data(
            stream, muxer, changes_codec=stream in recoded, is_merged=is_merged
        )
    ]
    dropped_items += iter_dropped_boxes(mp4_source, source, muxer) if mp4_source and not is_merged else ()
    dropped_items += ["the chapters"] if muxer == "mpegts" and source.chapters() else []
    for item in dropped_items:
        on_warning(f"The {CONTAINER_NAMES[muxer]} output omits {item}.")
    return StreamPlan(copied + replaced, transcoded, recoded, mp4_source if is_merged else None, verbatim_ids)
