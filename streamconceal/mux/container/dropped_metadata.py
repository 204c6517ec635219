"""Name the metadata of an input that an output cannot store."""

from collections.abc import Iterator

import av
from av.container import InputContainer
from av.stream import Stream

from streamconceal.mux.container.mp4_source import Mp4Source
from streamconceal.mux.container.stream_selection import get_side_data

_SIDE_DATA_NAMES = {
    "display_matrix": "the display rotation",
    "frame_cropping": "the cropping rectangle",
    "stereo_3d": "the stereo 3D metadata",
    "spherical": "the spherical video metadata",
    "dovi_conf": "the Dolby Vision configuration record",
    "mastering_display_metadata": "the mastering display record",
    "content_light_level": "the content light level record",
    "ambient_viewing_environment": "the ambient viewing environment record",
    "icc_profile": "the ICC profile",
}
_UNSUPPORTED_SIDE_DATA = {
    "mp4": (),
    "mov": (),
    "matroska": ("ambient_viewing_environment", "icc_profile"),
    "mpegts": tuple(_SIDE_DATA_NAMES),
}
_TAG_BOXES = (b"meta", b"chpl", b"loci", b"name", b"titl", b"free")
"""The user data boxes that are padding, tags or chapters. So are those that start with 0xA9."""


def iter_dropped_side_data(
    stream: Stream, muxer: str, *, changes_codec: bool, is_merged: bool
) -> Iterator[str]:
    """`is_merged` means that the output gets the boxes of an MP4 input."""
    if changes_codec and is_merged:
        unsupported: tuple[str, ...] = ("dovi_conf",)
    elif changes_codec and muxer != "mpegts":
        # A stream in another codec gets only the rotation.
        unsupported = tuple(name for name in _SIDE_DATA_NAMES if name != "display_matrix")
    else:
        unsupported = _UNSUPPORTED_SIDE_DATA[muxer]
    return (_SIDE_DATA_NAMES[name] for name in get_side_data(stream) if name in unsupported)


def _quote_type(box_type: bytes) -> str:
    return repr(box_type.decode("latin-1"))


def iter_dropped_boxes(mp4_source: Mp4Source, container: InputContainer, muxer: str) -> Iterator[str]:
    """Yield the data tracks and the boxes of `mp4_source` that the output of `muxer` lacks."""
    references = b"".join(
        track.find(b"tref").parse_children().find(b"chap").data for track in mp4_source.tracks.values()
    )
    chapter_ids = {int.from_bytes(references[offset : offset + 4]) for offset in range(0, len(references), 4)}
    for data_stream in container.streams.data:
        entry_type = mp4_source.get_entry_type(data_stream.id)
        # Matroska stores the timecode as a tag.
        if data_stream.id not in chapter_ids and (entry_type, muxer) != (b"tmcd", "matroska"):
            yield f"the {_quote_type(entry_type)} data track {data_stream.id}"
    for stream in container.streams.video:
        if stream.disposition & av.stream.Disposition.multilayer:
            yield f"the configuration of the additional HEVC layers of track {stream.id}"
    for box in mp4_source.movie.find(b"udta").parse_children().children:
        if box.type not in _TAG_BOXES and not box.type.startswith(b"\xa9"):
            yield f"the {_quote_type(box.type)} user data box"
    yield from (f"the top-level {_quote_type(box.type)} box" for box in mp4_source.iter_extra_boxes())
