"""An AAC-LC encoder for replacement frames.

FFmpeg's encoder selects its own windows. Aliasing cancels only if they match those of the intact neighbors.
"""

from itertools import pairwise

import numpy as np

from streamconceal.audio.codecs.aac_framing import EMPTY_CHANNEL_STREAM, AacElementType, AacFraming
from streamconceal.audio.codecs.aac_spectrum import (
    SHORT_WINDOW_COUNT,
    ChannelSpectrum,
    WindowSequence,
    encode_channels,
)
from streamconceal.audio.codecs.base import ReplacementEncoder, UnsupportedFormatError, build_kbd_slope
from streamconceal.audio.codecs.decoding import FrameDecoder
from streamconceal.transport.audio_parser import AudioFrame
from streamconceal.waveform.gap import SampleGap, build_ramp, fold_boundary

_FRAME_SIZE, _SHORT_SIZE = 1024, 128
_LONG_KBD, _LONG_SINE, _SHORT_SINE, _SHORT_KBD = range(4)
_SHORT_SLOPES = {_SHORT_SINE: build_ramp(_SHORT_SIZE), _SHORT_KBD: build_kbd_slope(_SHORT_SIZE, 6)}
_SLOPES = np.array(
    [
        build_kbd_slope(_FRAME_SIZE, 4),
        build_ramp(_FRAME_SIZE),
        *(
            np.pad(slope, (_FRAME_SIZE - _SHORT_SIZE) // 2, constant_values=(0, 1))
            for slope in _SHORT_SLOPES.values()
        ),
    ]
)
_SEQUENCES = {
    (False, False): WindowSequence.ONLY_LONG,
    (False, True): WindowSequence.LONG_START,
    (True, True): WindowSequence.EIGHT_SHORT,
    (True, False): WindowSequence.LONG_STOP,
}
"""The window sequences by whether the first and the second slope are short."""
_LFE_COEFFICIENT_COUNT = 12
_SBR_DELAY = 962
"""The delay of the SBR filter banks, in output samples."""
_FRAMING_BYTES = 8
_MIN_BYTES_PER_CHANNEL, _MAX_BYTES_PER_CHANNEL = 24, 768
_PROBE_LEVEL, _PROBE_BIT_COUNT = 1e6, 256


def _transform_blocks(blocks: np.ndarray) -> np.ndarray:
    """Return the MDCT of each row of folded samples, in the scale of 16-bit samples."""
    size = blocks.shape[1]
    angles = -0.5j * np.pi / size * np.arange(size)
    spectra = np.fft.fft(blocks[:, ::-1] * np.exp(angles), 2 * size)[:, :size]
    return -2 * 32768 * (spectra * np.exp(angles - 0.25j * np.pi / size)).real


def _detect_slopes(signal: np.ndarray, index: int, candidates: list[int], *, is_start: bool) -> np.ndarray:
    """Return each channel's slope at a boundary: the one that leaves no signal on the placeholder's side."""
    half_size = _FRAME_SIZE // 2
    folded = signal[:, None, index - half_size : index + half_size].repeat(len(candidates), axis=1)
    fold_boundary(folded, half_size, _SLOPES[candidates])
    residuals = folded[..., half_size:] if is_start else folded[..., :half_size]
    return np.array(candidates)[(residuals**2).sum(2).argmin(1)]


def _extract_core_signal(samples: np.ndarray) -> np.ndarray:
    """Return the lower half of the spectrum of HE-AAC, without the delay of SBR, at half the sample rate."""
    size = (samples.shape[1] - _SBR_DELAY) // 2
    spectrum = np.fft.rfft(samples[:, _SBR_DELAY:], 4 * size)
    return np.fft.irfft(spectrum[:, : size + 1])[:, :size] / 2


class AacEncoder(ReplacementEncoder):
    """Encodes AAC-LC, or the core of HE-AAC without its SBR and parametric stereo data."""

    def __init__(self, template: AudioFrame, silent_frame: bytes) -> None:
        super().__init__(template, silent_frame)
        sample_count = template.decoded[0].samples
        if sample_count not in (_FRAME_SIZE, 2 * _FRAME_SIZE):
            raise UnsupportedFormatError(f"an AAC frame must have 1024 or 2048 samples, got {sample_count}")
        self._framing, self._has_sbr = AacFraming(template), sample_count > _FRAME_SIZE
        self.sample_rate //= sample_count // _FRAME_SIZE
        self._is_lfe = np.array(self._framing.channel_types) == AacElementType.LFE
        self._start_slopes = self._stop_slopes = np.full(len(self._is_lfe), _LONG_SINE)

    def _select_coded_channels(self, samples: np.ndarray) -> np.ndarray:
        """Return the rows of `samples` in the order of the bitstream."""
        channel_count = len(self._is_lfe)
        if channel_count <= 2:
            return samples if len(samples) == channel_count else samples.mean(0, keepdims=True)
        # The decoder's order depends on the layout. A frame with a different level in each channel shows it.
        streams = []
        for index in range(channel_count):
            coefficients = np.eye(1, _FRAME_SIZE) * _PROBE_LEVEL * (index + 1)
            spectrum = ChannelSpectrum(coefficients, WindowSequence.ONLY_LONG, 0, self.sample_rate)
            streams += encode_channels([spectrum], len(EMPTY_CHANNEL_STREAM) + _PROBE_BIT_COUNT)
        frames = [self._template.data, self.placeholder, self.placeholder, self._framing.build_frame(streams)]
        probe = FrameDecoder(self._template).decode_frames(frames)[-1]
        if probe is None or len(probe) != channel_count:
            raise UnsupportedFormatError(f"the AAC configuration does not decode to {channel_count} channels")
        return samples[np.abs(probe).max(1).argsort()]

    def locate_gap(self, samples: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, SampleGap]:
        signal = self._select_coded_channels(samples)
        if self._has_sbr:
            signal, start, stop = _extract_core_signal(signal), start // 2, stop // 2
        signal = np.pad(signal, ((0, 0), (0, max(stop + _FRAME_SIZE - signal.shape[1], 0))))
        start, stop = start + _FRAME_SIZE // 2, stop + _FRAME_SIZE // 2
        start_slopes = _detect_slopes(signal, start, list(range(len(_SLOPES))), is_start=True)
        decoded_slopes = _detect_slopes(signal, stop, [_LONG_SINE, _SHORT_SINE], is_start=False)
        # The shape of the last slope was in the lost frame. Encoders rarely change that of long windows, and
        # use a sine for short ones.
        long_slopes = np.where(start_slopes == _LONG_SINE, _LONG_SINE, _LONG_KBD)
        stop_slopes = np.where(decoded_slopes == _SHORT_SINE, _SHORT_SINE, long_slopes)
        self._start_slopes = np.where(self._is_lfe, _LONG_SINE, start_slopes)
        self._stop_slopes = np.where(self._is_lfe, _LONG_SINE, stop_slopes)
        fold_boundary(signal, stop, _SLOPES[decoded_slopes])
        fold_boundary(signal, stop, _SLOPES[self._stop_slopes], -1)
        return signal, SampleGap(start, stop, _SLOPES[self._start_slopes], _SLOPES[self._stop_slopes])

    def _transform_channel(
        self, block: np.ndarray, slopes: tuple[int, int], *, is_lfe: bool
    ) -> ChannelSpectrum:
        sequence = _SEQUENCES[slopes[0] in _SHORT_SLOPES, slopes[1] in _SHORT_SLOPES]
        if is_short := sequence == WindowSequence.EIGHT_SHORT:
            for index in range(_SHORT_SIZE, _FRAME_SIZE, _SHORT_SIZE):
                fold_boundary(block, index, _SHORT_SLOPES[slopes[1]])
        coefficients = _transform_blocks(block.reshape(SHORT_WINDOW_COUNT if is_short else 1, -1))
        if is_lfe:
            coefficients[:, _LFE_COEFFICIENT_COUNT:] = 0
        return ChannelSpectrum(coefficients, sequence, slopes[1] in (_LONG_KBD, _SHORT_KBD), self.sample_rate)

    def encode_gap(self, signal: np.ndarray, gap: SampleGap, max_frame_size: int) -> list[bytes]:
        folded, channel_count = gap.fold(signal), len(signal)
        starts, inner_slopes = (
            range(gap.start, gap.stop, _FRAME_SIZE),
            np.where(self._is_lfe, _LONG_SINE, _LONG_KBD),
        )
        for start in starts[1:]:
            fold_boundary(folded, start, _SLOPES[inner_slopes])
        slopes = [self._start_slopes, *[inner_slopes] * (len(starts) - 1), self._stop_slopes]
        size_range = channel_count * _MIN_BYTES_PER_CHANNEL, channel_count * _MAX_BYTES_PER_CHANNEL
        max_bit_count, frames = 8 * int(np.clip(max_frame_size, *size_range) - _FRAMING_BYTES), []
        for start, (first_slopes, second_slopes) in zip(starts, pairwise(slopes), strict=True):
            spectra = [
                self._transform_channel(block, (first, second), is_lfe=is_lfe)
                for block, first, second, is_lfe in zip(
                    folded[:, start : start + _FRAME_SIZE],
                    first_slopes,
                    second_slopes,
                    self._is_lfe,
                    strict=True,
                )
            ]
            frames.append(self._framing.build_frame(encode_channels(spectra, max_bit_count)))
        return frames
