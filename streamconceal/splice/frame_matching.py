"""Match the frames of the repair pass to those of the scan, which decodes from a different start."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from streamconceal.decode.frame import Frame, FrameInfo
from streamconceal.errors import DecoderError


class FrameKey(NamedTuple):
    """Identifies a frame across decoding passes, whose decode indices and unwrapped timestamps differ."""

    offset: int | None
    poc_lsb: int

    @classmethod
    def from_frame(cls, frame: FrameInfo) -> Self:
        return cls(frame.offset, frame.poc_lsb)


class FrameMatch(NamedTuple):
    frame: Frame
    """The frame to encode, with the PTS from the scan."""
    is_substitute: bool
    """The repair pass ended early, and `frame` is a copy of another frame."""


def match_span_frames(
    decoded_frames: Iterable[Frame],
    pts_values: Sequence[int],
    previous_key: FrameKey | None,
    key_offset: int | None,
    *,
    is_skipped: Callable[[int | None], bool],
    on_preceding_frame: Callable[[Frame], object],
) -> Iterator[FrameMatch]:
    """Yield one of `decoded_frames` for each of `pts_values`, the timestamps that the scan found in a span.

    The span starts after the frame with `previous_key`, or at the first frame if that is None. It ends
    at the latest before the intact frame at `key_offset`. `on_preceding_frame` receives the frames
    before the span. `is_skipped` returns whether the frame at an offset is skipped after a decoder crash.
    """
    frames, latest = iter(decoded_frames), None
    if previous_key is not None:
        for latest in frames:
            on_preceding_frame(latest)
            # A synthesized frame can have the same key as a received frame.
            is_received = latest.loss_map is None or is_skipped(latest.offset)
            if is_received and FrameKey.from_frame(latest) == previous_key:
                break
    has_ended = False
    for pts in pts_values:
        frame = None if has_ended else next(frames, None)
        has_ended = frame is None or (frame.offset == key_offset and frame.loss_map is None)
        if not has_ended:
            latest = frame
        elif substitute := latest or frame:
            latest = replace(substitute, av_frame=None, header_nal_units=())
        if latest is None:
            raise DecoderError(f"the decoder returned no frame for a span of {len(pts_values)} frames")
        yield FrameMatch(replace(latest, pts=pts), is_substitute=has_ended)
    # Decode the frames after the span too, because the splice needs their headers.
    for _ in frames:
        pass
