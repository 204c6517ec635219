"""An editable tree of the boxes of an MP4 file (ISO/IEC 14496-12), in memory."""

from dataclasses import dataclass, field

import numpy as np

from streamconceal.transport.mp4_boxes import ByteSource, iter_boxes

_CHILD_TYPES = {
    b"moov": (b"trak",),
    b"trak": (b"mdia", b"edts"),
    b"mdia": (b"minf",),
    b"minf": (b"stbl",),
    b"stbl": (b"stsd",),
}
"""The children of each box type that are parsed in turn."""
_STSD_HEADER_SIZE = 8


@dataclass
class BoxNode:
    type: bytes
    data: bytes = b""
    """The part of the body that precedes `children`."""
    children: list["BoxNode"] = field(default_factory=list)

    def parse_children(self, offset: int = 0) -> "BoxNode":
        """Return a copy in which the data from `offset` on is parsed into children."""
        body, children = self.data, []
        source = ByteSource(lambda start, size: body[start : start + size], len(body))
        for location in iter_boxes(source, offset, len(body)):
            child = BoxNode(location.type, body[location.body : location.end])
            if child.type in _CHILD_TYPES.get(self.type, ()):
                child = child.parse_children(_STSD_HEADER_SIZE if child.type == b"stsd" else 0)
            children.append(child)
        return BoxNode(self.type, body[:offset], children)

    def find_all(self, box_type: bytes) -> list["BoxNode"]:
        return [child for child in self.children if child.type == box_type]

    def find(self, *path: bytes) -> "BoxNode":
        """Return the first descendant at `path`. If there is none, return an empty box of that type."""
        box = self
        for box_type in path:
            box = next(iter(box.find_all(box_type)), BoxNode(box_type))
        return box

    def __bool__(self) -> bool:
        return bool(self.data or self.children)

    def remove_children(self, *box_types: bytes) -> None:
        self.children = [child for child in self.children if child.type not in box_types]

    def set_child(self, child: "BoxNode", new_index: int | None = None) -> None:
        """Replace the child that has the type of `child`, or else insert it at `new_index` or the end."""
        index = next((index for index, old in enumerate(self.children) if old.type == child.type), None)
        if index is None:
            self.children.insert(len(self.children) if new_index is None else new_index, child)
        else:
            self.children[index] = child

    def read_table(self, dtype: str) -> np.ndarray:
        """Return the entries of a box that has a version, flags, an entry count and entries of `dtype`."""
        entries, entry_size = self.data[8:], np.dtype(dtype).itemsize
        return np.frombuffer(entries, dtype, min(int.from_bytes(self.data[4:8]), len(entries) // entry_size))

    def serialize(self) -> bytes:
        body = self.data + b"".join(child.serialize() for child in self.children)
        return (8 + len(body)).to_bytes(4) + self.type + body


def read_movie_box(source: ByteSource) -> BoxNode:
    """Return the moov box of `source`, which is empty if the file has none."""
    for location in iter_boxes(source, 0, source.size):
        if location.type == b"moov":
            body = source.read(location.body, min(location.end, source.size) - location.body)
            return BoxNode(b"moov", body).parse_children()
    return BoxNode(b"moov")


def _get_time_size(header: BoxNode) -> int:
    return 8 if header.data[:1] == b"\1" else 4


def get_timescale(header: BoxNode) -> int:
    """Return the timescale of the mvhd or mdhd box `header`."""
    offset = 4 + 2 * _get_time_size(header)
    return int.from_bytes(header.data[offset : offset + 4])


def get_track_id(track: BoxNode) -> int:
    # In tkhd, track_ID has the offset that the timescale has in mdhd.
    return get_timescale(track.find(b"tkhd"))


def _locate_duration(header: BoxNode) -> slice:
    size = _get_time_size(header)
    offset = 4 + 2 * size + (8 if header.type == b"tkhd" else 4)
    return slice(offset, offset + size)


def get_duration(header: BoxNode) -> int:
    """Return the duration in the mvhd, tkhd or mdhd box `header`."""
    return int.from_bytes(header.data[_locate_duration(header)])


def set_duration(header: BoxNode, duration: int) -> None:
    data, size = bytearray(header.data), _get_time_size(header)
    # All ones means that the duration is unknown.
    data[_locate_duration(header)] = min(duration, (1 << 8 * size) - 1).to_bytes(size)
    header.data = bytes(data)


def get_sample_table(track: BoxNode) -> BoxNode:
    return track.find(b"mdia", b"minf", b"stbl")


def get_handler_type(track: BoxNode) -> bytes:
    return track.find(b"mdia", b"hdlr").data[8:12]
