"""Passes the corrupt slices that the integrity check found to the later passes over the stream."""

import zlib
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from streamconceal.bitstream.model import CodedFrame, Slice, Syntax
from streamconceal.decode.crash_guard import FrameSource, FrameT
from streamconceal.decode.sequencer import CodedFrameCallback, CodedFrameStage
from streamconceal.transport.model import Fragment


def _compute_checksum(coded_slice: Slice[Any]) -> int:
    return zlib.crc32(coded_slice.data.rstrip(b"\0"))


@dataclass
class CorruptSlices:
    checksums: dict[int, set[int]] = field(default_factory=dict)
    """The CRCs of the corrupt slices by frame offset. Several frames can have the same offset."""
    invalid_offsets: set[int] = field(default_factory=set)
    """The offsets of the frames that cause a decoder error, although no block may be lost."""

    def add(self, offset: int, coded_slice: Slice[Any]) -> None:
        self.checksums.setdefault(offset, set()).add(_compute_checksum(coded_slice))

    def extend(self, other: "CorruptSlices") -> None:
        self.checksums |= other.checksums
        self.invalid_offsets |= other.invalid_offsets

    def select_offsets(self, offsets: Collection[int]) -> "CorruptSlices":
        return CorruptSlices(
            {offset: self.checksums[offset] for offset in offsets if offset in self.checksums},
            self.invalid_offsets.intersection(offsets),
        )

    def wrap_source(self, frame_source: FrameSource[FrameT]) -> FrameSource[FrameT]:
        """Return `frame_source` with a first stage that sets `is_corrupt` on these slices."""

        def iter_frames(
            fragments: Iterable[Fragment], on_coded_frame: CodedFrameCallback, stage: CodedFrameStage
        ) -> Generator[FrameT, None, None]:
            def run_stages(
                syntax: Syntax[Any], frames: Iterator[CodedFrame[Any]]
            ) -> Iterator[CodedFrame[Any]]:
                return stage(syntax, map(self._mark_slices, frames))

            return frame_source(fragments, on_coded_frame, run_stages)

        return iter_frames

    def _mark_slices(self, coded_frame: CodedFrame[Any]) -> CodedFrame[Any]:
        coded_frame.pictures[0].has_invalid_units |= coded_frame.pictures[0].offset in self.invalid_offsets
        if checksums := self.checksums.get(coded_frame.pictures[0].offset):
            for picture in coded_frame.pictures:
                # The damage is inside the frame, so it must not count as a truncation of the input.
                picture.is_last = False
                for coded_slice in picture.slices:
                    coded_slice.is_corrupt = _compute_checksum(coded_slice) in checksums
                    if coded_slice.is_corrupt and coded_slice.has_zero_tail:
                        # The zero bytes give the position of the loss, so all earlier blocks are intact.
                        coded_slice.data, coded_slice.is_truncated = coded_slice.data.rstrip(b"\0"), True
        return coded_frame
