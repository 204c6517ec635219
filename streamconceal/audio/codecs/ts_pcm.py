"""Replacement encoders for the PCM formats of transport streams, whose frames have a four-byte header."""

import numpy as np

from streamconceal.audio.codecs.base import UnsupportedFormatError
from streamconceal.audio.codecs.ffmpeg_encoders import PcmEncoder
from streamconceal.audio.codecs.ffmpeg_encoding import convert_samples

_HEADER_SIZE = 4
_AES3_AUXILIARY_BITS = 4
_DATA_BURST_PREAMBLES = {16: (0xF872, 0x4E1F), 20: (0x6F872, 0x54E1F), 24: (0x96F872, 0xA54E1F)}
"""The sync words of compressed audio, such as Dolby E, by word size (SMPTE 337)."""
_BLU_RAY_CHANNEL_ORDERS = {9: [0, 1, 2, 4, 5, 3], 10: [0, 1, 2, 5, 3, 4, 6], 11: [0, 1, 2, 6, 4, 5, 7, 3]}
"""FFmpeg's index of each coded channel, for the channel assignments in which the orders differ."""


def _to_words(samples: np.ndarray) -> np.ndarray:
    """Return the interleaved samples as rows of four big-endian bytes."""
    return convert_samples(samples.T.ravel(), np.dtype(">i4")).view(np.uint8).reshape(-1, 4)


class S302mEncoder(PcmEncoder):
    """Encodes SMPTE 302M, in which a sample starts with its least significant bit."""

    def _reject_data_bursts(self) -> None:
        decoded = self._template.decoded[0].to_ndarray().ravel()
        for bit_count, (first, second) in _DATA_BURST_PREAMBLES.items():
            words = (
                decoded.astype(np.int64) << 32 - 8 * decoded.itemsize >> 32 - bit_count & (1 << bit_count) - 1
            )
            if ((words[:-1] == first) & (words[1:] == second)).any():
                raise UnsupportedFormatError("the SMPTE 302M track contains compressed audio")

    def _encode_samples(self, samples: np.ndarray, max_frame_size: int) -> list[bytes]:
        self._reject_data_bursts()
        header, payload = self._template.data[:_HEADER_SIZE], self._template.data[_HEADER_SIZE:]
        bit_count, frames = 16 + 4 * (header[3] >> 4 & 3), []
        bits = np.unpackbits(np.frombuffer(payload, np.uint8)).reshape(-1, bit_count + _AES3_AUXILIARY_BITS)
        for block in np.split(samples, samples.shape[1] // self._template.sample_count, axis=1):
            bits[:, :bit_count] = np.unpackbits(_to_words(block), axis=1)[:, :bit_count][:, ::-1]
            frames.append(header + np.packbits(bits).tobytes())
        return frames


class BluRayPcmEncoder(PcmEncoder):
    """FFmpeg's encoder for this format has a fixed frame size."""

    def _encode_samples(self, samples: np.ndarray, max_frame_size: int) -> list[bytes]:
        header = self._template.data[:_HEADER_SIZE]
        channels = samples[_BLU_RAY_CHANNEL_ORDERS.get(header[2] >> 4, slice(None))]
        padded = np.pad(channels, ((0, len(channels) % 2), (0, 0)))
        words = _to_words(padded)[:, : 2 if header[3] >> 6 == 1 else 3]
        return [
            header + block.tobytes()
            for block in np.split(words, samples.shape[1] // self._template.sample_count)
        ]
