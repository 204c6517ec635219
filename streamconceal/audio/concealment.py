"""Build the coded frames that replace lost audio frames: decode around the gap, interpolate and encode."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import cast

import av
import numpy as np

from streamconceal.audio.codecs.aac import AacEncoder
from streamconceal.audio.codecs.base import ReplacementEncoder, UnsupportedFormatError
from streamconceal.audio.codecs.decoding import FrameDecoder
from streamconceal.audio.codecs.ffmpeg_encoders import Ac3Encoder, Mp2Encoder, OpusEncoder, PcmEncoder
from streamconceal.audio.codecs.silence import build_silent_frame
from streamconceal.audio.codecs.ts_pcm import BluRayPcmEncoder, S302mEncoder
from streamconceal.transport.audio_parser import AudioFrame
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.waveform.interpolation import (
    FADE_SECONDS,
    SAMPLE_RATE_RANGE,
    ConcealmentMethod,
    interpolate_gap,
    measure_peak_level,
)

CONTEXT_TICKS = TICKS_PER_SECOND // 6
"""The duration of the audio on each side of a gap that concealment uses, including the codec's delay."""
_ENCODERS: dict[str, type[ReplacementEncoder]] = {
    "aac": AacEncoder,
    "aac_latm": AacEncoder,
    "ac3": Ac3Encoder,
    "eac3": Ac3Encoder,
    "mp2": Mp2Encoder,
    "opus": OpusEncoder,
    "s302m": S302mEncoder,
    "pcm_bluray": BluRayPcmEncoder,
    "flac": PcmEncoder,
    "alac": PcmEncoder,
}
_MIN_SILENT_FRAME_COUNT = 4
"""This many frames between two fades leave one that contains neither, even with the codec's delay."""
_GAINS = (1, 0.85, 0.6, 0.3)
_MAX_LEVEL_RATIO, _MAX_CROSSTALK_RATIO, _MIN_AUDIBLE_LEVEL = 1.03, 0.02, 1e-4
_MAX_SETTLING_RATIO = 1.4
"""Frames that are predicted from a placeholder can be this much quieter than they should be."""


@dataclass(slots=True)
class Replacement:
    frames: list[bytes] = field(default_factory=list)
    """Empty if the format has no encoder."""
    method: ConcealmentMethod | None = None


def _truncate_blocks(blocks: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Return the blocks before the first None."""
    return cast(list[np.ndarray], list(takewhile(lambda block: block is not None, blocks)))


def _decode_with_context(
    template: AudioFrame, preceding: Sequence[bytes], frames: Sequence[bytes], subsequent: Sequence[bytes]
) -> tuple[np.ndarray, int, int]:
    """Return the samples, and the range that `frames` yielded. A change of format ends the context."""
    decoder = FrameDecoder(template)
    before = _truncate_blocks(decoder.decode_frames(preceding)[::-1])[::-1]
    blocks, after = (_truncate_blocks(decoder.decode_frames(items)) for items in (frames, subsequent))
    if [block.shape[1] for block in blocks] != [template.sample_count] * len(frames):
        raise UnsupportedFormatError(f"the {template.codec} encoder cannot reproduce the frame format")
    # Without audio on one side, the gap leads from or to silence.
    silence_size = CONTEXT_TICKS * template.decoded[0].sample_rate // TICKS_PER_SECOND
    silence = [np.zeros((len(blocks[0]), max(silence_size, template.sample_count)), np.float32)]
    before, after = before or silence, after or silence
    start = sum(block.shape[1] for block in before)
    return (
        np.concatenate([*before, *blocks, *after], axis=1),
        start,
        start + len(frames) * template.sample_count,
    )


def _compute_max_level(context: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return each channel's level, plus a tolerance for quantization noise."""
    levels = measure_peak_level(context, sample_rate)
    return _MAX_LEVEL_RATIO * levels + _MAX_CROSSTALK_RATIO * levels.max() + _MIN_AUDIBLE_LEVEL


def _interpolate_frames(
    encoder: ReplacementEncoder,
    template: AudioFrame,
    preceding: Sequence[bytes],
    frame_count: int,
    subsequent: Sequence[bytes],
) -> Replacement | None:
    """Return frames that are no louder than their context after decoding, or None if there are none."""
    sample_rate = template.decoded[0].sample_rate
    samples, start, stop = _decode_with_context(
        template, preceding, [encoder.placeholder] * frame_count, subsequent
    )
    max_level = max_gap_level = _compute_max_level(samples, sample_rate)
    if encoder.settling_size:
        reliable_samples = np.delete(samples, slice(start, stop + encoder.settling_size), axis=1)
        max_level, max_gap_level = (
            _MAX_SETTLING_RATIO * max_level,
            _compute_max_level(reliable_samples, sample_rate),
        )
    signal, gap = encoder.locate_gap(samples, start, stop)
    signal, method = interpolate_gap(signal, gap, encoder.sample_rate)
    max_frame_size = max(map(len, (*preceding, *subsequent)))
    for gain in _GAINS:
        frames = encoder.encode_gap(gap.attenuate(signal, gain), gap, max_frame_size)
        if len(frames) != frame_count:
            return None
        decoded, _, _ = _decode_with_context(template, preceding, frames, subsequent)
        level, gap_level = (measure_peak_level(item, sample_rate) for item in (decoded, decoded[:, :stop]))
        if (level <= max_level).all() and (gap_level <= max_gap_level).all():
            return Replacement(frames, method)
    return None


def conceal_frames(
    template: AudioFrame,
    preceding: Sequence[bytes],
    frame_count: int,
    subsequent: Sequence[bytes],
    *,
    interpolate: bool = True,
) -> Replacement:
    """Return `frame_count` frames to insert between the frames `preceding` and `subsequent`.

    The result has the format and the frame duration of `template`, which is adjacent to the gap. It is silent
    if the format has no encoder for other signals, or if `interpolate` is false.
    """
    if not (silent_frame := build_silent_frame(template)):
        return Replacement()
    encoder_type = _ENCODERS.get(template.codec, PcmEncoder if template.codec.startswith("pcm_") else None)
    fade_frame_count = math.ceil(2 * FADE_SECONDS * TICKS_PER_SECOND / template.duration)
    encoded_count = min(frame_count, fade_frame_count + _MIN_SILENT_FRAME_COUNT)
    # PyAV raises ValueError for a format that an encoder lacks.
    with suppress(av.FFmpegError, ValueError):
        if encoder_type and interpolate and template.decoded[0].sample_rate in SAMPLE_RATE_RANGE:
            encoder = encoder_type(template, silent_frame)
            if replacement := _interpolate_frames(encoder, template, preceding, encoded_count, subsequent):
                index = encoded_count // 2
                replacement.frames[index:index] = [replacement.frames[index]] * (frame_count - encoded_count)
                return replacement
    return Replacement([silent_frame] * frame_count, ConcealmentMethod.SILENCE)


@dataclass
class _PendingGap:
    template: AudioFrame
    frame_count: int
    interpolate: bool
    replacement: Replacement = field(default_factory=Replacement)
    subsequent_frames: list[AudioFrame] = field(default_factory=list)


class TrackConcealer:
    """Receives the frames and gaps of one track in order, and retains the context that concealment needs.

    A gap is concealed once `lookahead_ticks` of audio follow it, or at the next gap, or by `flush`.
    """

    def __init__(self, lookahead_ticks: float = CONTEXT_TICKS) -> None:
        self._lookahead_ticks = lookahead_ticks
        self._history: deque[tuple[bytes, float]] = deque()
        """The data and the duration of the frames before the pending gap, including replacements."""
        self._history_ticks = 0.0
        self._pending_gap: _PendingGap | None = None

    @property
    def has_pending_gap(self) -> bool:
        return self._pending_gap is not None

    def _append_history(self, data: bytes, duration: float) -> None:
        self._history.append((data, duration))
        self._history_ticks += duration
        while self._history_ticks - self._history[0][1] >= CONTEXT_TICKS:
            self._history_ticks -= self._history.popleft()[1]

    def add_frame(self, frame: AudioFrame) -> None:
        if (gap := self._pending_gap) is None:
            self._append_history(frame.data, frame.duration)
            return
        gap.subsequent_frames.append(frame)
        if sum(item.duration for item in gap.subsequent_frames) >= self._lookahead_ticks:
            self.flush()

    def add_gap(self, template: AudioFrame, frame_count: int, *, interpolate: bool = True) -> Replacement:
        """Return the replacement, which is empty until the gap is concealed."""
        self.flush()
        self._pending_gap = _PendingGap(template, frame_count, interpolate)
        return self._pending_gap.replacement

    def flush(self) -> None:
        gap, self._pending_gap = self._pending_gap, None
        if gap is None:
            return
        preceding, subsequent = (
            [data for data, _ in self._history],
            [item.data for item in gap.subsequent_frames],
        )
        result = conceal_frames(
            gap.template, preceding, gap.frame_count, subsequent, interpolate=gap.interpolate
        )
        gap.replacement.frames, gap.replacement.method = result.frames, result.method
        for data in result.frames:
            self._append_history(data, gap.template.duration)
        for frame in gap.subsequent_frames:
            self.add_frame(frame)

    def reset(self) -> None:
        """Flush, and discard the context, because the next frame does not continue it."""
        self.flush()
        self._history.clear()
        self._history_ticks = 0
