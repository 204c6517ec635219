"""Build the view of a damaged Matroska file: its metadata, new cues, and its blocks in new clusters."""

from streamconceal.bitstream.nal_splitter import MAX_PICTURE_BYTES
from streamconceal.errors import InputError
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync import ebml
from streamconceal.transport.resync.ebml import build_element, build_header
from streamconceal.transport.resync.matroska_parser import KEY_FRAME_FLAG, DamagedBlock, SegmentParser
from streamconceal.transport.resync.matroska_timing import estimate_cluster_times, find_missing_frames

_CUE_POINT, _CUE_TIME, _CUE_TRACK_POSITIONS, _CUE_TRACK, _CUE_CLUSTER_POSITION = 0xBB, 0xB3, 0xB7, 0xF7, 0xF1
_DOC_TYPE = 0x4282
_MAX_TIME = (1 << 63) - 1
_LOST_SAMPLE = bytes(8)


def _build_cluster_header(time: int) -> bytes:
    return build_header(ebml.CLUSTER, None) + build_element(ebml.TIMESTAMP, min(max(time, 0), _MAX_TIME))


def _build_cues(cue_points: list[tuple[int, int, int]]) -> bytes:
    """Return a Cues element whose size depends only on the number of (time, track, position) points."""
    return build_element(
        ebml.CUES,
        b"".join(
            build_element(
                _CUE_POINT,
                build_element(_CUE_TIME, min(max(time, 0), _MAX_TIME))
                + build_element(
                    _CUE_TRACK_POSITIONS,
                    build_element(_CUE_TRACK, track_number) + build_element(_CUE_CLUSTER_POSITION, position),
                ),
            )
            for time, track_number, position in cue_points
        ),
    )


def _append_lost_frame(view: ContainerView, track_number: int, time: int) -> None:
    """Append a zero-filled sample. FFmpeg derives each DTS from the PTS values, so it needs all of them."""
    block = (1 << 56 | track_number).to_bytes(8) + bytes(3) + _LOST_SAMPLE
    view.append_bytes(_build_cluster_header(time) + build_element(ebml.SIMPLE_BLOCK, block))


def _append_damaged_block(view: ContainerView, damaged: DamagedBlock, *, is_at_file_end: bool) -> None:
    """Append the block as a SimpleBlock, since the rest of a BlockGroup may be invalid."""
    (element, header, is_key_frame), end, is_shortened = damaged
    # The lace sizes refer to the declared size. Any other block ends with its last byte in the file.
    is_laced = bool(header.flags & 6)
    if end - element.body > MAX_PICTURE_BYTES:
        return
    size = min(element.end - element.body, MAX_PICTURE_BYTES) if is_laced else end - element.body
    view.append_bytes(build_header(ebml.SIMPLE_BLOCK, size))
    block_end = view.size + size
    view.append_range(element.body, header.payload - 1)
    view.append_bytes(bytes([header.flags | KEY_FRAME_FLAG * is_key_frame]))
    if is_shortened:
        view.mark_shortened()
    elif is_at_file_end:
        view.truncation_offset = view.size
    view.append_range(header.payload, end)
    view.pad_to(block_end)


def _find_segment(recording: RandomAccessInput) -> ebml.Element:
    """Return the Segment. If its header is damaged, return one that starts there and has an unknown size."""
    header = ebml.read_element(recording, 0)
    offset = header.end if header and header.id == ebml.EBML_HEADER and header.end < recording.size else 0
    segment = ebml.read_element(recording, offset)
    while segment and segment.id == ebml.VOID:
        segment = ebml.read_element(recording, segment.end)
    if segment and segment.id == ebml.SEGMENT:
        return segment
    return ebml.Element(ebml.SEGMENT, offset, offset, offset, has_unknown_size=True)


def build_matroska_view(recording: RandomAccessInput) -> ContainerView | None:
    """Return None if the structure of the file is intact."""
    parser = SegmentParser(recording, _find_segment(recording))
    parser.parse()
    if not parser.is_video_by_track:
        raise InputError(
            "the Matroska header is damaged or incomplete: it has no Tracks element with a track"
        )
    if not parser.losses:
        return None
    view = ContainerView()
    view.losses = parser.losses
    view.append_bytes(build_element(ebml.EBML_HEADER, build_element(_DOC_TYPE, b"matroska")))
    view.append_bytes(build_header(ebml.SEGMENT, None))
    segment_body = view.size
    for element in parser.metadata.values():
        view.append_range(element.start, min(element.end, recording.size))
    video_tracks = {number for number, is_video in parser.is_video_by_track.items() if is_video}
    cue_count = sum(len(video_tracks & sequence.key_frame_times.keys()) for sequence in parser.sequences)
    cues_offset, cue_points = view.size, list[tuple[int, int, int]]()
    view.append_bytes(_build_cues([(0, 0, 0)] * cue_count))
    cluster_times = estimate_cluster_times(parser)
    missing_frames = find_missing_frames(parser, cluster_times)
    for index, (sequence, cluster_time) in enumerate(zip(parser.sequences, cluster_times, strict=True)):
        if sequence.follows_gap:
            view.mark_gap()
        for track_number, time in missing_frames.get(index, ()):
            _append_lost_frame(view, track_number, time)
        cue_points += (
            (cluster_time + time, track_number, view.size - segment_body)
            for track_number, time in sequence.key_frame_times.items()
            if track_number in video_tracks
        )
        view.append_bytes(_build_cluster_header(cluster_time))
        view.append_range(sequence.start, sequence.end)
        if damaged := sequence.damaged_block:
            is_at_file_end = damaged.end == recording.size < damaged.block.element.end
            if damaged.block.header.track_number in video_tracks or not is_at_file_end:
                _append_damaged_block(view, damaged, is_at_file_end=is_at_file_end)
    view.replace_bytes(cues_offset, _build_cues(cue_points))
    return view
