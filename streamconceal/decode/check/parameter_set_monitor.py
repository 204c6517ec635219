"""Finds the corrupt copies of parameter sets that a stream repeats at each key frame.

Some encoders always write parameter sets for which FFmpeg logs an error. A version therefore counts as
corrupt only if it is in force for one key frame, and causes an error that an adjacent version does not cause.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, cast

import av

from streamconceal.bitstream.geometry import MAX_PIXELS
from streamconceal.bitstream.model import CodedFrame, to_annex_b
from streamconceal.libav.logs import CAPTURE_OPTIONS, ERROR_LEVEL, capture_log
from streamconceal.libav.packets import create_padded_packet
from streamconceal.runtime.watchdog import watch_decoder_call

_MAX_GOP_FRAMES = 1024


@lru_cache(maxsize=16)
def _collect_errors(codec: str, parameter_sets: tuple[bytes, ...]) -> frozenset[str]:
    """Return the error messages of a new decoder for a packet that has only `parameter_sets`."""
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(2 * MAX_PIXELS), **CAPTURE_OPTIONS}
    with capture_log() as records, suppress(av.FFmpegError), watch_decoder_call():
        decoder.decode(create_padded_packet(to_annex_b(parameter_sets)))
    return frozenset(text for level, _, text in records if level <= ERROR_LEVEL)


@dataclass
class _Version:
    """Consecutive frames that have the same parameter sets."""

    parameter_sets: tuple[bytes, ...]
    offsets: list[int] = field(default_factory=list)
    key_frame_count: int = 0

    @property
    def is_transient(self) -> bool:
        return self.key_frame_count <= 1 and len(self.offsets) < _MAX_GOP_FRAMES


class ParameterSetMonitor:
    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._previous: _Version | None = None
        self._current: _Version | None = None
        self._invalid_offsets: list[int] = []

    def add_frame(self, frame: CodedFrame[Any]) -> CodedFrame[Any]:
        picture = frame.pictures[0]
        if self._current is None or self._current.parameter_sets != picture.parameter_sets:
            self._start_version(_Version(picture.parameter_sets))
        if self._current and self._current.is_transient:
            self._current.offsets.append(picture.offset)
            self._current.key_frame_count += frame.header.recovery_frame_count is not None
        return frame

    def finish(self) -> list[int]:
        """Return the offsets of the frames that have corrupt parameter sets."""
        self._start_version(None)
        return self._invalid_offsets

    def _start_version(self, next_version: _Version | None) -> None:
        current, neighbors = self._current, filter(None, (self._previous, next_version))
        if current and any(self._is_corrupt_copy(current, neighbor) for neighbor in neighbors):
            self._invalid_offsets += current.offsets
        self._previous, self._current = current, next_version

    def _is_corrupt_copy(self, version: _Version, other: _Version) -> bool:
        # Some streams change a PPS for each picture, and a recording can start with only some of the sets.
        if not (version.is_transient and version.key_frame_count) or len(version.parameter_sets) != len(
            other.parameter_sets
        ):
            return False
        errors = _collect_errors(self._codec, version.parameter_sets)
        return bool(errors and errors - _collect_errors(self._codec, other.parameter_sets))
