"""Join the segments or numbered parts of one recording, and reject those that do not belong together."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av

from streamconceal.errors import InputError
from streamconceal.files.input_set import NamedPath, wrap_input_errors
from streamconceal.mux.container.concatenation import PartTimeline, write_parts
from streamconceal.runtime.tasks import WarningCallback
from streamconceal.transport.container_tracks import correct_container
from streamconceal.transport.containers import open_container
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.format_probe import (
    DEMUXERS,
    MATROSKA,
    MP4,
    PROGRAM_STREAM,
    has_pack_headers,
    probe_container,
    probe_elementary_codec,
)
from streamconceal.transport.merge.correspondence import RecordingSummary, find_correspondence
from streamconceal.transport.model import MAX_PART_GAP_SECONDS, TICKS_PER_SECOND
from streamconceal.transport.mp4_boxes import ByteSource, is_quicktime, iter_boxes
from streamconceal.transport.mp4_tree import get_timescale, read_movie_box
from streamconceal.transport.part_edges import (
    GAP_STEPS,
    PartEdges,
    probe_video_format,
    read_edges,
    read_fragment_times,
)
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.sequential_reader import open_file
from streamconceal.transport.timestamps import compute_pts_delta
from streamconceal.transport.ts.packets import detect_stride
from streamconceal.transport.ts.part_counters import PartBoundary, renumber_counters

_PROBE_SIZE = 1 << 20
_MAX_REORDER_TICKS = TICKS_PER_SECOND // 4
_FRAGMENT, _TRANSPORT_STREAM, _RAW = "a fragmented MP4 segment", "a transport stream", "a raw stream"


class JoinResult(NamedTuple):
    sha256: str
    """The hash of the concatenation of the parts."""
    part_offsets: list[int]
    """The offset of each part, if they were concatenated."""
    gap_indices: set[int]
    """The indices of the video packets that follow a missing part, if the parts were remuxed."""


class _PartFormat(NamedTuple):
    name: str
    stride: int | None = None
    codec: str | None = None

    def describe(self) -> str:
        return self.name + (
            f" with {self.stride}-byte packets" if self.stride else f" of {self.codec}" if self.codec else ""
        )


@contextmanager
def _open_part(part: NamedPath) -> Iterator[RandomAccessInput]:
    with wrap_input_errors(part.name), open_file(part.path) as file:
        yield RandomAccessInput(file, DeclaredLosses())


def _probe_format(recording: RandomAccessInput) -> _PartFormat:
    data = recording.read_corrected(0, _PROBE_SIZE)
    container = probe_container(data)
    box_types = (
        {box.type for box in iter_boxes(recording, 0, recording.size)} if container in (MP4, None) else set()
    )
    if b"moof" in box_types and b"moov" not in box_types:
        return _PartFormat(_FRAGMENT)
    if container:
        return _PartFormat(container)
    if stride := detect_stride(data):
        return _PartFormat(_TRANSPORT_STREAM, stride)
    if has_pack_headers(data):
        return _PartFormat(PROGRAM_STREAM)
    if codec := probe_elementary_codec(data):
        return _PartFormat(_RAW, codec=codec)
    raise InputError("it is not in a supported video format")


def _check_formats(parts: Sequence[NamedPath]) -> _PartFormat:
    """Return the format of all parts but an MP4 initialization segment."""
    formats: list[_PartFormat] = []
    for part in parts:
        with _open_part(part) as recording:
            formats.append(_probe_format(recording))
            name = formats[0].name
            if name == _FRAGMENT:
                raise InputError("the initialization segment must be the first part")
            if name not in (_TRANSPORT_STREAM, PROGRAM_STREAM, _RAW, *DEMUXERS):
                raise InputError(f"it is {name}, which --join does not support")
            is_first_segment = (len(formats), name, formats[-1].name) == (2, MP4, _FRAGMENT)
            if len(formats) > 1 and formats[-1] != formats[-2] and not is_first_segment:
                raise InputError(
                    f"it is {formats[-1].describe()}, but the previous part is {formats[-2].describe()}"
                )
    return formats[-1]


def _create_order_error(previous: NamedPath, seconds: float) -> InputError:
    relation = "after" if seconds > 0 else "before"
    return InputError(
        f"it starts {abs(seconds):.1f} s {relation} the end of {previous.name};"
        f" the parts must be those of one recording, in order, and at most {MAX_PART_GAP_SECONDS} s apart"
    )


def _check_boundary(
    previous: NamedPath,
    previous_edges: PartEdges,
    recording: RandomAccessInput,
    edges: PartEdges,
    stride: int | None,
) -> int | None:
    """Raise InputError unless `recording` continues `previous`. Return the video's ID at a gap."""
    stream_id = next((key for key in edges.first if key in previous_edges.last), next(iter(edges.first)))
    earlier = sorted(
        compute_pts_delta(dts, edges.first[stream_id][0])
        for dts in previous_edges.last.get(stream_id) or next(iter(previous_edges.last.values()))
    )
    later = sorted(compute_pts_delta(dts, edges.first[stream_id][0]) for dts in edges.first[stream_id])
    step = later[0] - earlier[-1]
    # Without DTS fields, the pictures on both sides can interleave in display order.
    is_continuous = -_MAX_REORDER_TICKS <= step <= TICKS_PER_SECOND and set(earlier).isdisjoint(later)
    if not is_continuous:
        with open_file(previous.path) as file:
            previous_recording = RandomAccessInput(file, DeclaredLosses())
            if abs(step) > MAX_PART_GAP_SECONDS * TICKS_PER_SECOND:
                raise _create_order_error(previous, step / TICKS_PER_SECOND)
            if step > 0:
                demuxer = "mpegts" if stride else "mpeg"
                if (
                    len(
                        {probe_video_format(item, demuxer) for item in (previous_recording, recording)}
                        - {None}
                    )
                    > 1
                ):
                    raise InputError(f"its video format differs from that of {previous.name}")
            elif not (
                stride
                and compute_pts_delta(
                    edges.last.get(stream_id, edges.first[stream_id])[-1], edges.first[stream_id][0]
                )
                > earlier[-1]
                and find_correspondence(
                    RecordingSummary(previous_recording, stride), RecordingSummary(recording, stride)
                )
            ):
                # An overlap with equal packets is accepted, and is later removed as a replay.
                raise _create_order_error(previous, step / TICKS_PER_SECOND)
    max_step = max(
        (second - first for times in (earlier, later) for first, second in pairwise(times)), default=step
    )
    return stream_id if step > GAP_STEPS * max_step else None


def _list_boundaries(parts: Sequence[NamedPath], stride: int | None) -> list[int | None]:
    """Check each part of a transport or program stream. Return the result of `_check_boundary` for each."""
    interrupted_ids: list[int | None] = []
    previous: tuple[NamedPath, PartEdges] | None = None
    for part in parts:
        with _open_part(part) as recording:
            edges = read_edges(recording, stride)
            interrupted_ids.append(
                _check_boundary(*previous, recording, edges, stride) if previous and edges.first else None
            )
            previous = (part, edges) if edges.last else previous
    return interrupted_ids


def _check_fragments(parts: Sequence[NamedPath]) -> None:
    with _open_part(parts[0]) as recording:
        movie = read_movie_box(ByteSource(recording.read_corrected, recording.size))
        timescale = get_timescale(movie.find(b"trak", b"mdia", b"mdhd")) or 1
    previous_times: list[int] = []
    for previous, part in zip([parts[0], *parts], parts, strict=False):
        with _open_part(part) as recording:
            times = read_fragment_times(recording)
            # The previous fragment's duration is unknown, and is allowed to be as long as a gap.
            if (
                times
                and previous_times
                and not 0
                < (seconds := (times[0] - previous_times[-1]) / timescale)
                <= 2 * MAX_PART_GAP_SECONDS
            ):
                raise _create_order_error(previous, seconds)
            previous_times = times


def _remux_parts(
    parts: Sequence[NamedPath], container: str, file: BinaryIO, on_warning: WarningCallback
) -> set[int]:
    """Return the indices of the video packets that follow a missing part."""
    demuxer = DEMUXERS[container]

    def iter_packets(timeline: PartTimeline) -> Iterator[tuple[int, av.Packet]]:
        for part in parts:
            with _open_part(part) as recording:
                correct_container(recording, demuxer)
                if recording.view and recording.view.losses:
                    on_warning(f"The container of {Path(part.name).name} is damaged.")
                with open_container(recording, demuxer) as source:
                    yield from timeline.iter_packets(source)

    with open_file(parts[0].path) as first_file:
        first_recording = RandomAccessInput(first_file, DeclaredLosses())
        with wrap_input_errors(parts[0].name):
            correct_container(first_recording, demuxer)
        muxer = "matroska" if container == MATROSKA else "mov" if is_quicktime(first_recording) else "mp4"
        with open_container(first_recording, demuxer) as first_part:
            timeline = PartTimeline(first_part)
            try:
                write_parts(first_part, iter_packets(timeline), file, muxer, on_warning)
            except av.FFmpegError as error:
                raise InputError(f"cannot join the parts: {error.strerror}") from error
    return timeline.gap_indices


def _iter_nonempty_parts(parts: Sequence[NamedPath], on_warning: WarningCallback) -> Iterator[NamedPath]:
    for part in parts:
        with _open_part(part) as recording:
            if recording.size:
                yield part
            else:
                on_warning(f"The part {Path(part.name).name} is empty.")


def join_parts(parts: Sequence[NamedPath], target: Path, on_warning: WarningCallback) -> JoinResult:
    """Write one recording to `target`."""
    if not (parts := list(_iter_nonempty_parts(parts, on_warning))):
        raise InputError("all parts are empty")
    container, stride, _ = _check_formats(parts)
    interrupted_ids = (
        _list_boundaries(parts, stride) if container in (_TRANSPORT_STREAM, PROGRAM_STREAM) else []
    )
    if container == _FRAGMENT:
        _check_fragments(parts)
    checksum, offsets, gap_indices = hashlib.sha256(), list[int](), set[int]()
    with target.open("w+b") as file:
        for part in parts:
            offsets.append(file.tell())
            with _open_part(part) as recording:
                for chunk in recording.iter_chunks():
                    checksum.update(chunk)
                    file.write(b"" if container in DEMUXERS else chunk)
        file.flush()
        if container in DEMUXERS:
            offsets, gap_indices = [], _remux_parts(parts, container, file, on_warning)
        elif stride:
            renumber_counters(file, stride, list(map(PartBoundary, offsets, interrupted_ids))[1:])
    on_warning("Byte offsets refer to the joined parts.")
    return JoinResult(checksum.hexdigest(), offsets, gap_indices)
