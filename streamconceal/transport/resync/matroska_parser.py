"""Find the intact elements of a Matroska segment. After invalid data, parsing resumes at the next block."""

import re
import struct
from array import array
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync import ebml
from streamconceal.transport.resync.ebml import BlockHeader, Element
from streamconceal.transport.resync.search import iter_matches

_METADATA_IDS = {ebml.INFO, ebml.TRACKS, ebml.TAGS, ebml.CHAPTERS, ebml.ATTACHMENTS}
_TOP_LEVEL_IDS = {*_METADATA_IDS, ebml.SEEK_HEAD, ebml.CUES}
_BLOCK_IDS = {ebml.SIMPLE_BLOCK, ebml.BLOCK_GROUP}
# Void and CRC-32, and a cluster's Position, PrevSize, SilentTracks and EncryptedBlock.
_IGNORED_IDS = {ebml.VOID, ebml.CRC_32, 0xA7, 0xAB, 0x5854, 0xAF}
_RESYNC_PATTERN = re.compile(
    b"[\xa0\xa3]|" + b"|".join(re.escape(value.to_bytes(4)) for value in (ebml.CLUSTER, *_TOP_LEVEL_IDS))
)
_TRACK_ENTRY, _TRACK_NUMBER, _TRACK_TYPE, _VIDEO_TRACK_TYPE = 0xAE, 0xD7, 0x83, 1
_DURATION = 0x4489
_RESERVED_FLAGS = 0x70
KEY_FRAME_FLAG = 0x80
_MAX_CLUSTER_HEADER_CHILDREN = 4
_MAX_UNLISTED_TRACK_NUMBER = 127
_MIN_REPEAT_SIZE, _MAX_REPEAT_SIZE = 12, 1 << 16
_ZERO_FILL = bytes(4)


class Block(NamedTuple):
    element: Element
    """The SimpleBlock, or the Block in a BlockGroup."""
    header: BlockHeader
    is_key_frame: bool


class DamagedBlock(NamedTuple):
    """A block that invalid data follows, so that its end may be damaged too."""

    block: Block
    end: int
    """The end of its bytes in the file."""
    is_shortened: bool


@dataclass
class BlockSequence:
    """Consecutive elements of one cluster."""

    start: int
    end: int
    cluster_time: int | None
    """The Timestamp of the cluster, or None if the sequence follows invalid data."""
    follows_gap: bool
    is_in_previous_cluster: bool = False
    """Whether the sequence ends exactly where the last intact cluster header says."""
    times: dict[int, "array[int]"] = field(default_factory=dict)
    """The relative timestamps of the blocks, by track number."""
    key_frame_times: dict[int, int] = field(default_factory=dict)
    """The relative timestamp of the first key frame, by track number."""
    damaged_block: DamagedBlock | None = None
    """A last block, which starts at `end`."""


class _ParsedElement(NamedTuple):
    element: Element
    next_offset: int
    block: Block | None = None
    cluster_time: int | None = None
    is_intact: bool = True


class SegmentParser:
    def __init__(self, recording: RandomAccessInput, segment: Element) -> None:
        self._recording, self._segment = recording, segment
        self.metadata: dict[int, Element] = {}
        self.sequences: list[BlockSequence] = []
        self.losses: list[Loss] = []
        self.is_video_by_track: dict[int, bool] = {}
        self.duration: float | None = None
        self._cluster: Element | None = None
        self._cluster_time: int | None = None
        """The Timestamp of `_cluster`, until invalid data may have hidden the start of another."""
        self._follows_gap = False

    def parse(self) -> None:
        offset, size, previous = self._segment.body, self._recording.size, None
        while True:
            if previous and not previous.is_intact:
                current = None
            elif self._is_segment_end(offset):
                break
            else:
                current = self._parse_element(offset) or self._parse_unknown_element(offset)
            if current:
                self._add_element(current)
                offset = current.next_offset
            else:
                offset = self._resynchronize(previous, offset)
                if offset >= size:
                    return
            previous = current
        declared_end = max(self._segment.end, self._cluster.end if self._cluster else 0)
        if offset == size < declared_end and not self.losses:
            self.losses.append(Loss(LossCause.TRUNCATED, size))

    def _is_segment_end(self, offset: int) -> bool:
        if offset == self._recording.size:
            return True
        if offset == self._segment.end and not self._segment.has_unknown_size:
            return not self._parse_element(offset)
        return False

    def _parse_element(self, offset: int) -> _ParsedElement | None:
        element = ebml.read_element(self._recording, offset)
        if element is None:
            return None
        if element.id == ebml.CLUSTER:
            return self._parse_cluster_header(element)
        if element.id == ebml.SEGMENT:
            # Concatenated files have several segments, which FFmpeg reads as one.
            return _ParsedElement(element, element.body)
        if element.has_unknown_size:
            return None
        if element.id in _BLOCK_IDS:
            return self._parse_block(element)
        if element.id in _TOP_LEVEL_IDS:
            is_intact = ebml.has_valid_children(self._recording, element)
            return _ParsedElement(element, element.end, is_intact=is_intact)
        is_ignored = element.id in _IGNORED_IDS or element.id == ebml.EBML_HEADER
        return _ParsedElement(element, element.end) if is_ignored and self._fits_file(element) else None

    def _fits_file(self, element: Element) -> bool:
        return element.end <= self._recording.size

    def _parse_unknown_element(self, offset: int) -> _ParsedElement | None:
        """Accept an element of a later Matroska version between clusters."""
        element = ebml.read_element(self._recording, offset)
        if not element or element.id >> 28 != 1 or (self._cluster and offset < self._cluster.end):
            return None
        is_valid = self._is_segment_end(element.end) or self._parse_element(element.end)
        return _ParsedElement(element, element.end) if is_valid and element.id != ebml.CLUSTER else None

    def _parse_cluster_header(self, cluster: Element) -> _ParsedElement | None:
        children = ebml.iter_children(self._recording, cluster._replace(end=self._recording.size))
        for child in islice(children, _MAX_CLUSTER_HEADER_CHILDREN):
            if child.id == ebml.TIMESTAMP:
                time = int.from_bytes(ebml.read_value(self._recording, child))
                # Zero fill that follows a Timestamp may have started in it.
                is_zeroed = self._recording.read(child.end - 1, len(_ZERO_FILL)) == _ZERO_FILL
                return None if is_zeroed else _ParsedElement(cluster, child.end, cluster_time=time)
            if child.id not in _IGNORED_IDS:
                break
        is_empty = cluster.body == cluster.end and not cluster.has_unknown_size
        return _ParsedElement(cluster, cluster.end, cluster_time=0) if is_empty else None

    def _parse_block(self, element: Element) -> _ParsedElement | None:
        recording, is_intact, is_key_frame = self._recording, self._fits_file(element), False
        block: Element | None = element
        if element.id == ebml.BLOCK_GROUP:
            children = list(islice(ebml.iter_children(recording, element), 64))
            first_child = ebml.read_element(recording, element.body)
            block = next(
                (child for child in (*children, first_child) if child and child.id == ebml.BLOCK), None
            )
            is_intact = bool(children) and children[-1].end == element.end
            is_key_frame = is_intact and all(child.id != ebml.REFERENCE_BLOCK for child in children)
        if not block or block.end > element.end or not (header := ebml.read_block_header(recording, block)):
            return None
        if header.track_number not in self.is_video_by_track:
            # The number, or the track's entry in the header, is corrupt. The block's size may be valid.
            is_plausible = is_intact and 0 < header.track_number < _MAX_UNLISTED_TRACK_NUMBER
            return _ParsedElement(element, element.end) if is_plausible else None
        if not ebml.has_valid_lacing(recording, block, header):
            return None
        is_key_frame |= bool(header.flags & KEY_FRAME_FLAG)
        return _ParsedElement(element, element.end, Block(block, header, is_key_frame), is_intact=is_intact)

    def _add_element(self, parsed: _ParsedElement) -> None:
        element = parsed.element
        if element.id == ebml.CLUSTER:
            self._check_cluster_end(element.start)
            self._cluster, self._cluster_time = element, parsed.cluster_time
            self._start_sequence(parsed.next_offset)
        elif parsed.block:
            self._check_block_position(element)
            if self._follows_gap:
                self._start_sequence(element.start)
            sequence, header = self.sequences[-1], parsed.block.header
            sequence.end = element.end
            sequence.is_in_previous_cluster = bool(self._cluster and element.end == self._cluster.end)
            sequence.times.setdefault(header.track_number, array("h")).append(header.relative_time)
            if parsed.block.is_key_frame:
                sequence.key_frame_times.setdefault(header.track_number, header.relative_time)
            if sequence.is_in_previous_cluster and not sequence.follows_gap and self._cluster:
                self._verify_checksum(self._cluster)
        elif element.id in _BLOCK_IDS:
            self.losses.append(
                Loss(LossCause.CONTAINER_STRUCTURE, element.start, element.end - element.start)
            )
            self._follows_gap = True
        elif element.id in _TOP_LEVEL_IDS:
            is_intact = parsed.is_intact and self._verify_checksum(element)
            # Without Info and Tracks nothing can be read, so FFmpeg gets them even if they are damaged.
            is_required = element.id in (ebml.INFO, ebml.TRACKS)
            if element.id in _METADATA_IDS and element.id not in self.metadata and (is_intact or is_required):
                self.metadata[element.id] = element
            if is_required:
                self._read_header_fields(element)

    def _check_cluster_end(self, offset: int) -> None:
        """Report a cluster that is shorter than declared, although all of its elements are valid."""
        if self._cluster and self._cluster_time is not None and not self._follows_gap:
            self._follows_gap = offset < self._cluster.end
            if self._follows_gap:
                self.losses.append(Loss(LossCause.MISPLACED_DATA, offset))

    def _check_block_position(self, block: Element) -> None:
        """Report a block outside the current cluster, although no invalid data precedes it."""
        cluster = self._cluster
        is_outside = cluster is None or (not cluster.has_unknown_size and block.start >= cluster.end)
        if is_outside and (self._cluster_time is not None or not self.sequences):
            self.losses += [] if self._follows_gap else [Loss(LossCause.MISPLACED_DATA, block.start)]
            self._cluster_time, self._follows_gap = None, True

    def _start_sequence(self, offset: int) -> None:
        self.sequences.append(BlockSequence(offset, offset, self._cluster_time, self._follows_gap))
        self._follows_gap = False

    def _verify_checksum(self, element: Element) -> bool:
        if has_error := ebml.has_checksum_error(self._recording, element):
            self.losses.append(Loss(LossCause.CHECKSUM, element.start))
        return not has_error

    def _read_header_fields(self, parent: Element) -> None:
        recording = self._recording
        for child in ebml.iter_children(recording, parent):
            if child.id == _DURATION and len(value := ebml.read_value(recording, child)) in (4, 8):
                (self.duration,) = struct.unpack(">f" if len(value) == 4 else ">d", value)
            elif child.id == _TRACK_ENTRY:
                values = {
                    element.id: int.from_bytes(ebml.read_value(recording, element))
                    for element in ebml.iter_children(recording, child)
                }
                if _TRACK_NUMBER in values:
                    is_video = values.get(_TRACK_TYPE) == _VIDEO_TRACK_TYPE
                    self.is_video_by_track[values[_TRACK_NUMBER]] = is_video

    def _is_resync_point(self, offset: int, invalid_offset: int) -> bool:
        """Random data resembles one block about once per megabyte, so the next element must be valid too."""
        parsed = self._parse_element(offset)
        if not parsed:
            return False
        if not parsed.block:
            return parsed.element.id not in _BLOCK_IDS and (
                parsed.is_intact or parsed.element.id == ebml.TRACKS
            )
        if parsed.block.header.flags & _RESERVED_FLAGS or not parsed.is_intact:
            return False
        if parsed.next_offset == self._recording.size:
            return True
        if successor := self._parse_element(parsed.next_offset):
            return successor.element.id not in _IGNORED_IDS
        return offset > invalid_offset and self._is_zero_fill(parsed.next_offset)

    def _is_zero_fill(self, offset: int) -> bool:
        return self._recording.read(offset, len(_ZERO_FILL)) == _ZERO_FILL

    def _resynchronize(self, previous: _ParsedElement | None, invalid_offset: int) -> int:
        """Report the invalid data in or after `previous`, and return the offset of the next valid element."""
        size = self._recording.size
        # If bytes were removed from the previous element, the next one starts before its declared end.
        start = previous.element.body if previous else invalid_offset + 1
        matches = iter_matches(self._recording, _RESYNC_PATTERN, start, size)
        offset = next((match for match in matches if self._is_resync_point(match, invalid_offset)), size)
        if previous and previous.block and (repeat_size := self._measure_repeat(previous.element, offset)):
            self.losses.append(Loss(LossCause.MISPLACED_DATA, previous.element.start, repeat_size))
            self._remove_last_block(previous.element, previous.block)
            if self._cluster and not self._cluster.has_unknown_size:
                self._cluster = self._cluster._replace(end=self._cluster.end + repeat_size)
            self._follows_gap = True
            return previous.element.start + repeat_size
        if offset == size and size - invalid_offset < ebml.MAX_HEADER_SIZE:
            self.losses.append(Loss(LossCause.TRUNCATED, size))
        elif offset < invalid_offset:
            self.losses.append(Loss(LossCause.MISPLACED_DATA, offset))
        else:
            self.losses.append(Loss(LossCause.CONTAINER_STRUCTURE, invalid_offset, offset - invalid_offset))
        if previous and previous.block:
            self._detach_block(previous.element, previous.block, offset)
        elif previous and previous.element.id == ebml.CLUSTER and not self._is_zero_fill(invalid_offset):
            # The invalid data may have started in the Timestamp.
            self._cluster = self.sequences[-1].cluster_time = None
        self._cluster_time, self._follows_gap = None, True
        return offset

    def _measure_repeat(self, element: Element, offset: int) -> int:
        """Return the distance to a copy of `element`, if the data at `offset` repeats what precedes it."""
        start = max(element.start - _MAX_REPEAT_SIZE, 0)
        earlier = self._recording.read(start, element.start + _MIN_REPEAT_SIZE - start)
        data = self._recording.read(offset, len(earlier))
        position = earlier.rfind(data[:_MIN_REPEAT_SIZE])
        is_repeat = (
            len(data) >= _MIN_REPEAT_SIZE
            and position >= 0
            and data.startswith(earlier[position : element.body - start])
        )
        return offset - start - position if is_repeat else 0

    def _remove_last_block(self, element: Element, block: Block) -> None:
        self.sequences[-1].end = element.start
        self.sequences[-1].times[block.header.track_number].pop()

    def _detach_block(self, element: Element, block: Block, resync_offset: int) -> None:
        sequence, header = self.sequences[-1], block.header
        # Zero fill that includes the flags may also include the timestamp.
        if resync_offset <= header.payload or self._recording.read(header.payload - 1, 8) == bytes(8):
            self._remove_last_block(element, block)
            return
        sequence.end = element.start
        is_shortened = resync_offset < min(block.element.end, self._recording.size)
        sequence.damaged_block = DamagedBlock(block, min(block.element.end, resync_offset), is_shortened)
