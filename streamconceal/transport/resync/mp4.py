"""Build the view of a damaged MP4 file, in which each sample is at the offset that the index lists."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from copy import copy
from itertools import pairwise

from streamconceal.errors import InputError
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.containers import list_video_streams, open_container
from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.mp4_boxes import BOX_HEADER_SIZE, check_sample_tables
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.mp4_alignment import AlignedRange, SampleAligner
from streamconceal.transport.resync.mp4_index import MovieFragment, check_movie_box, parse_movie_fragment
from streamconceal.transport.resync.mp4_layout import Mp4Layout, TopLevelBox, parse_top_level
from streamconceal.transport.resync.mp4_orphans import FragmentRebuilder, RebuiltFragment
from streamconceal.transport.resync.mp4_samples import Mp4SampleIndex
from streamconceal.transport.ts.psi import MAX_STREAMS

# The offsets in these boxes are wrong in the view. Without them, FFmpeg reads every fragment.
_SEGMENT_INDEX_TYPES = (b"sidx", b"mfra")
_MAX_OFFSET = 1 << 62


def _build_box_header(box_type: bytes, size: int, header_size: int = BOX_HEADER_SIZE) -> bytes:
    if header_size == BOX_HEADER_SIZE and size >> 32 == 0:
        return size.to_bytes(4) + box_type
    return (1).to_bytes(4) + box_type + size.to_bytes(8)


class _ViewBuilder:
    """Appends the top-level boxes to a view. With `samples`, it also aligns the data of each mdat box."""

    def __init__(
        self,
        recording: RandomAccessInput,
        layout: Mp4Layout,
        fragments: dict[int, MovieFragment],
        rebuilt: dict[int, RebuiltFragment],
    ) -> None:
        self._rebuilt_fragments = rebuilt
        self._recording, self._layout, self._fragments = recording, layout, fragments
        self.view = ContainerView()
        self._fragment_data_end: int | None = None
        """The view offset at which the samples of the last moof box end, until its mdat box is appended."""
        self._sequence_number: int | None = None
        """The sequence number of the last moof box."""

    def build(self, samples: Mp4SampleIndex | None) -> ContainerView:
        boxes = self._layout.boxes
        last_data = next((entry for entry in reversed(boxes) if entry.box.type == b"mdat"), None)
        for entry in boxes:
            box, start = entry.box, self.view.size
            if box.type == b"mdat":
                self._append_media_data(entry, samples, is_last=entry is last_data)
            elif box.type == b"moof":
                self._append_fragment(entry, self._fragments[box.start])
            else:
                box_type = b"free" if box.type in _SEGMENT_INDEX_TYPES else box.type
                self.view.append_bytes(_build_box_header(box_type, box.end - box.start, box.body - box.start))
                self.view.append_range(box.body, min(box.end, entry.file_end))
                self.view.pad_to(start + min(box.end - box.start, self._recording.size))
        self._append_rebuilt_fragment(self._recording.size)
        return self.view

    def _append_rebuilt_fragment(self, next_offset: int) -> None:
        if rebuilt := self._rebuilt_fragments.get(next_offset):
            self.view.append_bytes(rebuilt.header)
            self.view.append_range(rebuilt.data_range.start, rebuilt.data_range.stop)

    def _append_track_defaults(self) -> None:
        """Append a trex box for each track. FFmpeg needs one, and uses the first if moov has one too."""
        track_ids = {
            track.track_id for fragment in self._fragments.values() for track in fragment.track_fragments
        }
        for track_id in sorted(track_ids)[:MAX_STREAMS]:
            # The fields are the version, track_ID, the sample description index and three defaults.
            body = struct.pack(">6I", 0, track_id, 1, 0, 0, 0)
            self.view.append_bytes(_build_box_header(b"trex", BOX_HEADER_SIZE + len(body)) + body)

    def _append_fragment(self, entry: TopLevelBox, fragment: MovieFragment) -> None:
        """Append a moof box of the original size, with only its intact traf boxes."""
        view, box = self.view, entry.box
        if self._sequence_number is None:
            self._append_track_defaults()
        if self._fragment_data_end:
            # The mdat box of the previous fragment is missing, and its samples must not overlap this one.
            self._append_free_box(max(self._fragment_data_end - view.size, BOX_HEADER_SIZE))
        self._append_rebuilt_fragment(box.start)
        start, size = view.size, min(box.end - box.start, self._recording.size)
        self._sequence_number, self._fragment_data_end = fragment.sequence_number, None
        if not fragment.is_intact:
            view.mark_gap()
        if not fragment.track_fragments:
            return
        # An absolute base_data_offset must follow the box. The samples start after the next box header.
        absolute_starts = [
            track.data_range.start
            for track in fragment.track_fragments
            if track.base_offset_field and track.data_range
        ]
        shift = 0
        if absolute_starts:
            field = next(
                track.base_offset_field for track in fragment.track_fragments if track.base_offset_field
            )
            base = int.from_bytes(self._recording.read(field, 8))
            is_box_offset = min(absolute_starts) - base >= size
            shift = start - (base if is_box_offset else min(absolute_starts) - BOX_HEADER_SIZE - size)
        view.append_bytes(_build_box_header(b"moof", size, box.body - box.start))
        offset, data_end = box.body, start + size
        for track in fragment.track_fragments:
            self._append_free_box(track.box.start - offset)
            offset = track.box.start
            if field := track.base_offset_field or 0:
                view.append_range(offset, field)
                view.append_bytes(
                    ((int.from_bytes(self._recording.read(field, 8)) + shift) % _MAX_OFFSET).to_bytes(8)
                )
                offset = field + 8
            view.append_range(offset, track.box.end)
            offset = track.box.end
            if track.data_range:
                data_end = max(data_end, track.data_range.stop + (shift if field else start))
        self._append_free_box(start + size - view.size)
        self._fragment_data_end = data_end

    def _append_free_box(self, size: int) -> None:
        end = self.view.size + size
        if size >= BOX_HEADER_SIZE:
            self.view.append_bytes(_build_box_header(b"free", size))
        self.view.pad_to(end)

    def _includes_next_fragment(self, entry: TopLevelBox) -> bool:
        """Return whether the data of the mdat box `entry` continues with that of a lost moof box."""
        if entry.file_end == entry.box.end or self._sequence_number is None:
            return False
        if next_fragment := self._fragments.get(entry.file_end):
            return next_fragment.sequence_number > self._sequence_number + 1
        return entry.file_end > entry.box.end and not any(self._recording.read(entry.box.end + 4, 4))

    def _append_media_data(
        self, entry: TopLevelBox, samples: Mp4SampleIndex | None, *, is_last: bool
    ) -> None:
        view, box, start = self.view, entry.box, self.view.size
        if self._sequence_number is not None and self._fragment_data_end is None and not entry.has_header:
            view.mark_gap()
            return
        size = max(box.end - box.start, BOX_HEADER_SIZE)
        if not entry.has_header and self._fragment_data_end:
            size = max(size, self._fragment_data_end - start)
        size = min(size, _MAX_OFFSET // len(self._layout.boxes))
        header_size = len(_build_box_header(b"mdat", size, max(box.body - box.start, BOX_HEADER_SIZE)))
        view.append_bytes(bytes(header_size))
        file_range = range(box.start + header_size, entry.file_end)
        ranges = [AlignedRange(view.size, view.size + len(file_range), start - box.start)]
        is_truncated = entry.file_end == self._recording.size and ranges[0].end < start + size
        if samples:
            is_unbounded = is_last and not self._layout.is_fragmented
            aligner = SampleAligner(
                samples,
                range(view.size, _MAX_OFFSET if is_unbounded else start + size),
                file_range,
                has_known_end=not self._includes_next_fragment(entry),
            )
            aligner.align()
            ranges = aligner.ranges
            view.losses += aligner.losses
            is_truncated = entry.file_end == self._recording.size and ranges[-1].end < aligner.end
            if is_truncated:
                view.losses.append(Loss(LossCause.TRUNCATED, entry.file_end))
            if is_unbounded and (header_size > BOX_HEADER_SIZE or (aligner.end - start) >> 32 == 0):
                size = max(size, aligner.end - start)
        for aligned in ranges:
            view.pad_to(min(aligned.start, start + size))
            view.append_range(aligned.start - aligned.shift, min(aligned.end, start + size) - aligned.shift)
            if aligned.is_shortened:
                view.mark_shortened()
        if not is_truncated:
            view.pad_to(start + size)
        else:
            view.truncation_offset = view.size
        if entry.file_end != box.end or not entry.has_header:
            view.mark_gap()
        view.replace_bytes(start, _build_box_header(b"mdat", size, header_size))
        self._fragment_data_end = None


def _merge_losses(box_losses: list[Loss], sample_losses: list[Loss], layout: Mp4Layout) -> list[Loss]:
    """Return the losses in order, without a wrong mdat size whose cause is listed."""
    causes = {LossCause.MISPLACED_DATA, LossCause.TRUNCATED}
    offsets = sorted(loss.offset for loss in sample_losses if loss.cause in causes)
    explained_offsets = {
        min(entry.box.end, entry.file_end)
        for entry in layout.boxes
        if entry.box.type == b"mdat"
        and entry.has_header
        and bisect_right(offsets, entry.box.start) < bisect_right(offsets, entry.file_end)
    }
    losses = sample_losses + [loss for loss in box_losses if loss.offset not in explained_offsets]
    return sorted(losses, key=lambda loss: loss.offset)


def _iter_removed_fragments(layout: Mp4Layout, fragments: dict[int, MovieFragment]) -> Iterator[Loss]:
    """Yield a loss where complete fragments were removed, which invalidates later absolute data offsets."""
    boxes = [entry.box for entry in layout.boxes if entry.box.type == b"moof"]
    for previous_box, box in pairwise(boxes):
        fragment = fragments[box.start]
        data_starts = [
            track.data_range.start
            for track in fragment.track_fragments
            if track.base_offset_field and track.data_range
        ]
        is_displaced = min(data_starts, default=0) > box.end + 2 * BOX_HEADER_SIZE
        if is_displaced and fragment.sequence_number > fragments[previous_box.start].sequence_number + 1:
            yield Loss(LossCause.MISPLACED_DATA, box.start)


def build_mp4_view(recording: RandomAccessInput) -> ContainerView | None:
    """Return None if the structure of the file is intact."""
    layout = parse_top_level(recording)
    movie = next((entry for entry in layout.boxes if entry.box.type == b"moov"), None)
    if movie is None:
        raise InputError(
            "the MP4 file has no index (moov box): the recording was not finalized, or the index is lost"
        )
    fragments = {
        entry.box.start: parse_movie_fragment(recording, entry.box, entry.file_end)
        for entry in layout.boxes
        if entry.box.type == b"moof"
    }
    losses = layout.losses + check_movie_box(
        recording, movie.box, movie.file_end, is_fragmented=layout.is_fragmented
    )
    check_sample_tables(
        recording,
        [
            *(entry.box for entry in layout.boxes if entry.box.type == b"moov"),
            *(track.box for fragment in fragments.values() for track in fragment.track_fragments),
        ],
    )
    losses += (
        Loss(LossCause.CONTAINER_INDEX, offset)
        for offset, fragment in fragments.items()
        if not fragment.is_intact
    )
    # FFmpeg reads the sample tables from a view whose boxes are valid, but whose samples are not aligned.
    unaligned, rebuilt = copy(recording), {}
    unaligned.view = _ViewBuilder(recording, layout, fragments, {}).build(None)
    if losses and fragments:
        with open_container(unaligned, "mp4", ignore_editlist="1") as container:
            # The data of several video tracks cannot be told apart.
            if len(videos := list_video_streams(container)) == 1:
                rebuilt = FragmentRebuilder(recording, videos[0]).rebuild_fragments(layout, fragments)
        unaligned.view = _ViewBuilder(recording, layout, fragments, rebuilt).build(None)
    with open_container(unaligned, "mp4", ignore_editlist="1") as container:
        samples = Mp4SampleIndex(recording, container)
    view = _ViewBuilder(recording, layout, fragments, rebuilt).build(samples)
    view.losses = _merge_losses(losses, view.losses, layout)
    for loss in () if view.losses else _iter_removed_fragments(layout, fragments):
        view.losses.append(loss)
        view.insert_gap(view.to_view_offset(loss.offset))
    return view if view.losses else None
