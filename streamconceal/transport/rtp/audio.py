"""Convert RTP audio to ADTS frames for a transport stream. AAC is copied, and other codecs are transcoded."""

from collections.abc import Iterator
from fractions import Fraction
from typing import cast

import av
import numpy as np

from streamconceal.libav.packets import create_padded_packet
from streamconceal.transport.adts import ADTS_HEADER_SIZE, build_adts_frame, build_adts_template
from streamconceal.transport.audio_parser import AAC_SAMPLE_RATES
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.rtp.sdp import MediaDescription
from streamconceal.waveform.budget import InterpolationBudget
from streamconceal.waveform.gap import SampleGap
from streamconceal.waveform.interpolation import SAMPLE_RATE_RANGE, interpolate_gap
from streamconceal.waveform.spectral import CONTEXT_SECONDS

_AAC_FRAME_SAMPLES = 1024
_AAC_LC, _SBR_OBJECT_TYPES = 2, (5, 29)
_ADTS_FRAME_LENGTH_LIMIT = 1 << 13
_OUTPUT_SAMPLE_RATE, _BIT_RATE_PER_CHANNEL = 48_000, 64_000
_OPUS_SAMPLE_RATE = 48_000
_ADTS_SYNC_WORD = 0xFFF
_TOLERANCE_TICKS = TICKS_PER_SECOND // 50
_MAX_GAP_TICKS = TICKS_PER_SECOND
_OPUS_OVERLAP_SAMPLES = 120
"""This many samples of an Opus packet depend on the previous one."""


class AacDepacketizer:
    """A depacketizer for AAC-hbr (RFC 3640). A configuration that ADTS cannot express raises ValueError."""

    def __init__(self, media: MediaDescription) -> None:
        config = int.from_bytes(bytes.fromhex(media.parameters.get("config", ""))[:2])
        object_type = config >> 11
        frequency_index = config >> 7 & 0x0F
        channel_configuration = config >> 3 & 0x0F
        object_type = _AAC_LC if object_type in _SBR_OBJECT_TYPES else object_type
        if (
            not 1 <= object_type <= 4
            or frequency_index >= len(AAC_SAMPLE_RATES)
            or not 1 <= channel_configuration <= 7
        ):
            raise ValueError(f"AAC config {config:04x} cannot be expressed in an ADTS header")
        self._adts_template = build_adts_template(object_type, frequency_index, channel_configuration)
        self._sample_rate = AAC_SAMPLE_RATES[frequency_index]
        self._partial_frame: tuple[int, bytes] | None = None

    def read_frames(self, payload: bytes, pts: int) -> Iterator[tuple[bytes, int]]:
        data_offset = 2 + int.from_bytes(payload[:2]) // 8
        sizes = [
            int.from_bytes(payload[index : index + 2]) >> 3
            for index in range(2, min(data_offset, len(payload)), 2)
        ]
        data, partial_frame, self._partial_frame = payload[data_offset:], self._partial_frame, None
        if len(sizes) == 1 and len(data) < sizes[0]:
            data = (partial_frame[1] if partial_frame and partial_frame[0] == pts else b"") + data
            self._partial_frame = (pts, data) if len(data) < sizes[0] else None
        for index, size in enumerate(sizes):
            frame, data = data[:size], data[size:]
            if 0 < len(frame) == size < _ADTS_FRAME_LENGTH_LIMIT - ADTS_HEADER_SIZE:
                pts_offset = index * _AAC_FRAME_SAMPLES * TICKS_PER_SECOND // self._sample_rate
                # Some cameras send ADTS. No raw frame starts with its sync word, which would be ID_END.
                is_adts = size > ADTS_HEADER_SIZE and int.from_bytes(frame[:2]) >> 4 == _ADTS_SYNC_WORD
                yield frame if is_adts else build_adts_frame(self._adts_template, frame), pts + pts_offset


class RtpAudioTranscoder:
    """A transcoder from G.711, L16 or Opus to AAC."""

    def __init__(self, media: MediaDescription) -> None:
        self._media = media
        self._decoder = cast(av.AudioCodecContext, av.CodecContext.create(media.codec or "", "r"))
        # An Opus stream may switch between mono and stereo, so it is always decoded as stereo (RFC 7587).
        channel_count = 2 if media.codec == "opus" else media.channel_count
        self._sample_rate = _OPUS_SAMPLE_RATE if media.codec == "opus" else media.clock_rate
        self._decoder.sample_rate, self._decoder.layout = self._sample_rate, f"{channel_count}c"
        self._output_layout = "mono" if channel_count == 1 else "stereo"
        self._converter = av.AudioResampler("fltp", self._output_layout)
        self._budget = InterpolationBudget()
        self._restart_encoder(0)

    def _restart_encoder(self, pts: int) -> None:
        self._encoder = encoder = cast(av.AudioCodecContext, av.CodecContext.create("aac", "w"))
        encoder.sample_rate = _OUTPUT_SAMPLE_RATE
        encoder.format = "fltp"
        encoder.time_base = Fraction(1, _OUTPUT_SAMPLE_RATE)
        encoder.layout = self._output_layout
        encoder.bit_rate = _BIT_RATE_PER_CHANNEL * encoder.layout.nb_channels
        encoder.options = {"aac_coder": "fast"}
        frequency_index = AAC_SAMPLE_RATES.index(_OUTPUT_SAMPLE_RATE)
        self._adts_template = build_adts_template(_AAC_LC, frequency_index, encoder.layout.nb_channels)
        self._origin_pts, self._sample_count = pts, 0
        self._history = np.zeros((encoder.layout.nb_channels, 0), np.float32)

    def _decode_payload(self, payload: bytes) -> list[np.ndarray]:
        """Return arrays with one row per channel. An invalid payload has no samples, like a lost one."""
        try:
            frames = self._decoder.decode(create_padded_packet(payload)) if payload else []
        except av.FFmpegError:
            return []
        return [converted.to_ndarray() for frame in frames for converted in self._converter.resample(frame)]

    def _prepend_concealment(self, samples: np.ndarray, lost_count: int) -> np.ndarray:
        """Return `samples` after `lost_count` estimated ones. Waiting for more context would add latency."""
        padded, start = np.pad(samples, ((0, 0), (lost_count, 0))), self._history.shape[1]
        if self._sample_rate not in SAMPLE_RATE_RANGE or not self._budget.try_acquire(len(samples)):
            return padded
        overlap = min(_OPUS_OVERLAP_SAMPLES, samples.shape[1]) if self._media.codec == "opus" else 0
        gap = SampleGap(start, start + lost_count + overlap)
        return interpolate_gap(np.hstack([self._history, padded]), gap, self._sample_rate)[0][:, start:]

    def read_frames(self, payload: bytes, pts: int) -> Iterator[tuple[bytes, int]]:
        """Yield ADTS frames with their PTS. Lost samples are concealed, which preserves the timing."""
        if not (arrays := self._decode_payload(payload)):
            return
        samples = np.concatenate(arrays, axis=1)
        gap_ticks = pts - self._origin_pts - self._sample_count * TICKS_PER_SECOND // self._sample_rate
        gap_sample_count = abs(gap_ticks) * self._sample_rate // TICKS_PER_SECOND
        if not self._sample_count or abs(gap_ticks) > _MAX_GAP_TICKS:
            self._restart_encoder(pts)
        # A lost packet can be shorter than the tolerance for jitter.
        elif gap_ticks >= _TOLERANCE_TICKS or (gap_ticks > 0 and gap_sample_count == samples.shape[1]):
            samples = self._prepend_concealment(samples, gap_sample_count)
        elif gap_ticks <= -_TOLERANCE_TICKS:
            samples = samples[:, gap_sample_count:]
        if not samples.size:
            return
        self._history = np.hstack([self._history, samples])[:, -round(CONTEXT_SECONDS * self._sample_rate) :]
        self._budget.add_time(samples.shape[1] / self._sample_rate)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self._output_layout)
        frame.sample_rate, frame.time_base = self._sample_rate, Fraction(1, self._sample_rate)
        frame.pts = self._sample_count
        self._sample_count += frame.samples
        for packet in self._encoder.encode(frame):
            adts_frame = build_adts_frame(self._adts_template, bytes(packet))
            yield adts_frame, self._origin_pts + (packet.pts or 0) * TICKS_PER_SECOND // _OUTPUT_SAMPLE_RATE
