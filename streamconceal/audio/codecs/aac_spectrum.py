"""Quantize MDCT coefficients, and write them as AAC channel streams (ISO/IEC 14496-3, 4.4.2.7)."""

from bisect import bisect_left
from collections.abc import Sequence
from enum import IntEnum
from itertools import groupby

import numpy as np

from streamconceal.audio.codecs.aac_tables import (
    CODEBOOK_7,
    CODEBOOK_11,
    MAX_SCALEFACTOR_DELTA,
    SCALEFACTOR_CODEWORDS,
    get_band_offsets,
)
from streamconceal.bitstream.bits import u

SHORT_WINDOW_COUNT = 8
_ESCAPE, _MAX_MAGNITUDE = 16, 8191
_SCALEFACTOR_OFFSET, _MAX_SCALEFACTOR = 100, 255
_ROUNDING_OFFSET = 0.4054
_NOISE_SHAPING = 0.4
"""The exponent with which the quantizer's step follows the level of a band."""
_CHANNEL_HEADER_BITS = 32


class WindowSequence(IntEnum):
    ONLY_LONG = 0
    LONG_START = 1
    EIGHT_SHORT = 2
    LONG_STOP = 3


def _encode_escape(magnitude: int) -> str:
    bit_count = magnitude.bit_length() - 1
    return "1" * (bit_count - 4) + "0" + u(bit_count, magnitude - (1 << bit_count))


_CODEWORD_LENGTHS_7 = np.array(list(map(len, CODEBOOK_7))).reshape(8, 8)
_CODEWORD_LENGTHS_11 = np.array(list(map(len, CODEBOOK_11))).reshape(_ESCAPE + 1, _ESCAPE + 1)
_SCALEFACTOR_LENGTHS = np.array(list(map(len, SCALEFACTOR_CODEWORDS)))


class ChannelSpectrum:
    """One channel of a frame. `coefficients` has one row per window, in the scale of 16-bit samples."""

    def __init__(
        self, coefficients: np.ndarray, sequence: WindowSequence, shape: int, sample_rate: int
    ) -> None:
        self._sequence, self._shape, self._is_short = sequence, shape, sequence == WindowSequence.EIGHT_SHORT
        offsets = get_band_offsets(sample_rate, is_short=self._is_short)
        if self._is_short:
            # The windows form one group, whose coefficients are interleaved by band.
            coefficients = np.concatenate([band.ravel() for band in np.split(coefficients, offsets[1:-1], 1)])
            offsets = offsets * SHORT_WINDOW_COUNT
        self._coefficients, self._offsets, self._widths = coefficients.ravel(), offsets, np.diff(offsets)
        self._compressed = np.abs(self._coefficients) ** 0.75
        log_powers = np.log2(np.add.reduceat(self._coefficients**2, offsets[:-1]) / self._widths + 1e-9)
        shaping = np.rint(2 * _NOISE_SHAPING * (log_powers - log_powers.max())).clip(
            min=-MAX_SCALEFACTOR_DELTA
        )
        # The coefficients of a short window have a smaller scale, by a factor of sqrt(8).
        self._scalefactor_offsets = shaping.astype(int) - 6 * self._is_short

    def _quantize(self, global_gain: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the magnitudes, and each band's scalefactor and codebook, up to the last nonzero band."""
        scalefactors = (global_gain + self._scalefactor_offsets).clip(0, _MAX_SCALEFACTOR)
        gains = 2 ** (-3 / 16 * (scalefactors - _SCALEFACTOR_OFFSET))
        magnitudes = (self._compressed * gains.repeat(self._widths) + _ROUNDING_OFFSET).astype(int)
        maxima = np.maximum.reduceat(magnitudes, self._offsets[:-1])
        band_count = int(np.flatnonzero(maxima).max(initial=-1)) + 1
        codebooks = np.where(maxima > 7, 11, 7 * (maxima > 0))[:band_count]
        return magnitudes[: self._offsets[band_count]], scalefactors[:band_count], codebooks

    def count_bits(self, global_gain: int) -> float:
        """Return an upper bound of the size of `encode`, or infinity if a value is out of range."""
        magnitudes, scalefactors, codebooks = self._quantize(global_gain)
        if magnitudes.max(initial=0) > _MAX_MAGNITUDE:
            return np.inf
        pairs, pair_codebooks = (
            magnitudes.reshape(-1, 2),
            codebooks.repeat(self._widths[: len(codebooks)] // 2),
        )
        codeword_bits = _CODEWORD_LENGTHS_7[*pairs[pair_codebooks == 7].T].sum()
        codeword_bits += _CODEWORD_LENGTHS_11[*np.minimum(pairs[pair_codebooks == 11], _ESCAPE).T].sum()
        escape_bits = (2 * np.frexp(magnitudes[magnitudes >= _ESCAPE])[1] - 5).sum()
        section_bits = 9 * (2 + np.count_nonzero(np.diff(codebooks)))
        scalefactor_bits = _SCALEFACTOR_LENGTHS[
            np.diff(scalefactors[codebooks > 0]) + MAX_SCALEFACTOR_DELTA
        ].sum()
        side_bits = _CHANNEL_HEADER_BITS + section_bits + scalefactor_bits
        return float(side_bits + codeword_bits + escape_bits + np.count_nonzero(magnitudes))

    def _encode_side_information(self, scalefactors: np.ndarray, codebooks: np.ndarray) -> str:
        coded_scalefactors = scalefactors[codebooks > 0]
        first_scalefactor = int(coded_scalefactors[0]) if len(coded_scalefactors) else _SCALEFACTOR_OFFSET
        bits = u(8, first_scalefactor) + "0" + u(2, self._sequence) + u(1, self._shape)
        bits += u(4, len(codebooks)) + "1" * 7 if self._is_short else u(6, len(codebooks)) + "0"
        length_bits = 3 if self._is_short else 5
        for codebook, bands in groupby(codebooks.tolist()):
            escape_count, length = divmod(len(list(bands)), (1 << length_bits) - 1)
            bits += u(4, codebook) + "1" * length_bits * escape_count + u(length_bits, length)
        deltas = np.diff(coded_scalefactors, prepend=first_scalefactor) + MAX_SCALEFACTOR_DELTA
        return bits + "".join(SCALEFACTOR_CODEWORDS[delta] for delta in deltas) + "000"

    def encode(self, global_gain: int) -> str:
        magnitudes, scalefactors, codebooks = self._quantize(global_gain)
        parts = [self._encode_side_information(scalefactors, codebooks)]
        pair_codebooks = codebooks.repeat(self._widths[: len(codebooks)] // 2).tolist()
        signs = np.where(magnitudes, np.where(self._coefficients[: len(magnitudes)] < 0, "1", "0"), "")
        for codebook, (first, second), pair_signs in zip(
            pair_codebooks, magnitudes.reshape(-1, 2).tolist(), signs.reshape(-1, 2).tolist(), strict=True
        ):
            if codebook == 7:
                parts += CODEBOOK_7[8 * first + second], *pair_signs
            elif codebook:
                parts += CODEBOOK_11[(_ESCAPE + 1) * min(first, _ESCAPE) + min(second, _ESCAPE)], *pair_signs
                parts += (_encode_escape(magnitude) for magnitude in (first, second) if magnitude >= _ESCAPE)
        return "".join(parts)


def encode_channels(spectra: Sequence[ChannelSpectrum], max_bit_count: int) -> list[str]:
    """Return the channel streams with the finest common quantizer that fits in `max_bit_count`."""
    global_gain = bisect_left(
        range(_MAX_SCALEFACTOR),
        True,
        key=lambda gain: sum(spectrum.count_bits(gain) for spectrum in spectra) <= max_bit_count,
    )
    return [spectrum.encode(global_gain) for spectrum in spectra]
