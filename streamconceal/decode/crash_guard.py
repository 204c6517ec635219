"""Reports the decoder's stream position for crash recovery, and skips pictures that caused a crash."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from streamconceal.bitstream.model import CodedFrame, CodedPicture, Syntax
from streamconceal.decode.frame import FrameInfo
from streamconceal.decode.sequencer import CodedFrameCallback, CodedFrameStage
from streamconceal.runtime.tasks import StreamRange
from streamconceal.transport.model import Fragment

PositionCallback = Callable[[StreamRange | None], None]
FrameT = TypeVar("FrameT", bound=FrameInfo)
FrameSource = Callable[
    [Iterable[Fragment], CodedFrameCallback, CodedFrameStage], Generator[FrameT, None, None]
]
"""`Pipeline.iter_frames` or `scan_frames`."""


class _InFlightFrame(NamedTuple):
    decode_index: int
    offset: int


def _replace_with_placeholder(syntax: Syntax[Any], picture: CodedPicture[Any]) -> CodedPicture[Any]:
    """Return a placeholder that keeps the position of `picture` and decodes as completely lost."""
    placeholder = syntax.make_placeholder(picture)
    return replace(
        picture, header=placeholder.header, slices=placeholder.slices, is_placeholder=True, orphan_slices=[]
    )


class CrashGuard:
    def __init__(
        self,
        skipped_ranges: Sequence[StreamRange] = (),
        on_position: PositionCallback = lambda stream_range: None,
    ) -> None:
        self.skipped_ranges, self._on_position = tuple(skipped_ranges), on_position

    def should_skip(self, pid: int, offset: int | None, *, is_baseline_decoder: bool = False) -> bool:
        return offset is not None and any(
            skipped_range.has_overlap(StreamRange(pid, offset, offset, is_baseline_decoder))
            for skipped_range in self.skipped_ranges
        )

    def set_position(self, stream_range: StreamRange) -> None:
        """Update the position inside a `report_position` block."""
        self._on_position(stream_range)

    @contextmanager
    def report_position(self, stream_range: StreamRange | None) -> Iterator[None]:
        self._on_position(stream_range)
        try:
            yield
        finally:
            self._on_position(None)

    def iter_frames(
        self,
        frame_source: FrameSource[FrameT],
        pid: int,
        fragments: Iterable[Fragment],
        on_coded_frame: CodedFrameCallback = lambda coded_frame: None,
    ) -> Generator[FrameT, None, None]:
        """Yield the frames of `frame_source`. `on_coded_frame` observes the coded frames as received."""
        # Any frame submitted after the last output frame can be the cause of a crash.
        in_flight_frames: deque[_InFlightFrame] = deque()
        stage = partial(self._filter_coded_frames, pid, in_flight_frames)
        with (
            self.report_position(None),
            closing(frame_source(fragments, on_coded_frame, stage)) as frames,
        ):
            for frame in frames:
                while in_flight_frames and in_flight_frames[0].decode_index <= frame.decode_index:
                    in_flight_frames.popleft()
                yield frame

    def _filter_coded_frames(
        self,
        pid: int,
        in_flight_frames: deque[_InFlightFrame],
        syntax: Syntax[Any],
        coded_frames: Iterable[CodedFrame[Any]],
    ) -> Iterator[CodedFrame[Any]]:
        """Report the position of each coded frame, and yield it or, if it is skipped, a placeholder copy."""
        for coded_frame in coded_frames:
            decode_index, offset = coded_frame.reference_state.decode_index, coded_frame.pictures[0].offset
            if in_flight_frames and decode_index < in_flight_frames[-1].decode_index:
                in_flight_frames.clear()
            in_flight_frames.append(_InFlightFrame(decode_index, offset))
            self._on_position(StreamRange(pid, min(in_flight_frames[0].offset, offset), offset))
            if self.should_skip(pid, offset):
                yield replace(
                    coded_frame,
                    pictures=[_replace_with_placeholder(syntax, picture) for picture in coded_frame.pictures],
                )
            else:
                yield coded_frame
