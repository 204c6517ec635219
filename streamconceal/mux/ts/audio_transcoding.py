"""Transcode an audio PID that changes its codec, for a container that allows only one codec per track."""

from collections.abc import Iterator
from fractions import Fraction
from typing import cast

import av
import numpy as np

from streamconceal.audio.gaps import AudioScan
from streamconceal.audio.ts_scan import PayloadRange
from streamconceal.mux.ts.audio_repair import TimedData, iter_repaired_payloads
from streamconceal.transport.adts import build_adts_frame, build_adts_template
from streamconceal.transport.audio_parser import (
    AAC_BITS_PER_CHANNEL,
    AAC_LAYOUTS,
    AAC_SAMPLE_RATES,
    AudioFrame,
    AudioParser,
    Resampler,
)
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TICKS_PER_SECOND, Fragment
from streamconceal.transport.tracks import TsTrack

ADTS_STREAM_TYPE = 0x0F
_SAMPLE_RATE = 48_000
_AAC_LC = 2
_MAX_CHANNELS = 6
"""An ADTS header cannot signal 7.1."""
_TOLERANCE_SAMPLES = _SAMPLE_RATE // 100


def _iter_repaired_frames(track: TsTrack, scan: AudioScan[PayloadRange]) -> Iterator[AudioFrame]:
    parser = AudioParser(track.codec)
    for data, pts in iter_repaired_payloads(track, 0, None, scan.gaps):
        yield from parser.feed(Fragment(track.pid, track.codec, data, 0, pts, payload_unit_start=True))
    yield from parser.finish()


class _AdtsEncoder:
    """Encodes gapless audio that starts at `start_pts`."""

    def __init__(self, channel_count: int, start_pts: float) -> None:
        self._encoder = encoder = cast(av.AudioCodecContext, av.CodecContext.create("aac", "w"))
        encoder.sample_rate, encoder.layout, encoder.format = _SAMPLE_RATE, AAC_LAYOUTS[channel_count], "fltp"
        encoder.bit_rate, encoder.time_base = AAC_BITS_PER_CHANNEL * channel_count, Fraction(1, _SAMPLE_RATE)
        self._template = build_adts_template(_AAC_LC, AAC_SAMPLE_RATES.index(_SAMPLE_RATE), channel_count)
        self._resampler = Resampler("fltp", encoder.layout, _SAMPLE_RATE)
        self._start_pts, self._sample_count = start_pts, 0

    def count_missing_samples(self, pts: float) -> int:
        return round((pts - self._start_pts) * _SAMPLE_RATE / TICKS_PER_SECOND) - self._sample_count

    def encode_frame(self, frame: AudioFrame) -> Iterator[TimedData]:
        """Encode `frame`, after silence for the time that is missing before it."""
        if (missing_count := self.count_missing_samples(frame.pts)) > _TOLERANCE_SAMPLES:
            samples = np.zeros((self._encoder.layout.nb_channels, missing_count), np.float32)
            yield from self.encode_samples(
                av.AudioFrame.from_ndarray(samples, "fltp", self._encoder.layout.name)
            )
        for decoded in frame.decoded:
            for resampled in self._resampler(decoded):
                yield from self.encode_samples(resampled)

    def encode_samples(self, frame: av.AudioFrame | None) -> Iterator[TimedData]:
        """Encode `frame`, or flush the encoder if it is None."""
        if frame is not None:
            frame.sample_rate, frame.time_base = _SAMPLE_RATE, Fraction(1, _SAMPLE_RATE)
            frame.pts, self._sample_count = self._sample_count, self._sample_count + frame.samples
        for packet in self._encoder.encode(frame):
            pts = self._start_pts + (packet.pts or 0) * TICKS_PER_SECOND / _SAMPLE_RATE
            yield build_adts_frame(self._template, bytes(packet)), round(pts)


def transcode_to_adts(track: TsTrack, scan: AudioScan[PayloadRange]) -> Iterator[TimedData]:
    """Yield the audio of `track` as AAC frames, with its gaps concealed."""
    encoder = None
    for frame in _iter_repaired_frames(track, scan):
        if encoder and encoder.count_missing_samples(frame.pts) > MAX_OUTAGE_SECONDS * _SAMPLE_RATE:
            yield from encoder.encode_samples(None)
            encoder = None
        encoder = encoder or _AdtsEncoder(min(scan.max_channel_count, _MAX_CHANNELS), frame.pts)
        yield from encoder.encode_frame(frame)
    yield from encoder.encode_samples(None) if encoder else ()
