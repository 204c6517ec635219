"""Decode a few frames of a track, independently of the decoder that scans it."""

from collections.abc import Iterable

import av
import numpy as np

from streamconceal.transport.audio_headers import select_framing
from streamconceal.transport.audio_parser import AudioFrame, create_strict_decoder, try_decode
from streamconceal.transport.model import TICKS_PER_SECOND

_OPUS_OUTPUT_GAIN = slice(16, 18)


def has_opus_control_header(frame: AudioFrame) -> bool:
    """Opus has this header in a transport stream, where it has no extradata."""
    return frame.codec == "opus" and not frame.configuration


def remove_opus_control_header(data: bytes) -> bytes:
    header = select_framing("opus").parse_header(data)
    return data[header.payload_offset :] if header else data


def get_sample_range(dtype: np.dtype) -> tuple[float, float]:
    """Return the value of silence, and its distance from full scale."""
    if np.issubdtype(dtype, np.floating):
        return 0, 1
    amplitude = 2 ** (8 * dtype.itemsize - 1)
    return amplitude if np.issubdtype(dtype, np.unsignedinteger) else 0, amplitude


def _to_samples(frame: av.AudioFrame) -> np.ndarray:
    array = frame.to_ndarray()
    offset, amplitude = get_sample_range(array.dtype)
    rows = array if frame.format.is_planar else array.reshape(frame.samples, -1).T
    # Corrupt floating-point PCM can have any value.
    return np.nan_to_num((rows.astype(np.float32) - offset) / amplitude).clip(-4, 4)


class FrameDecoder:
    """A new decoder for frames in the format of `template`."""

    def __init__(self, template: AudioFrame) -> None:
        codec, configuration, decoded = template.codec, template.configuration, template.decoded[0]
        # FFmpeg's own Opus decoder delays SILK frames.
        self._decoder = decoder = create_strict_decoder("libopus" if codec == "opus" else codec)
        decoder.options = {**decoder.options, "flags2": "+skip_manual"}
        decoder.sample_rate, decoder.layout = decoded.sample_rate, decoded.layout
        self._format = decoded.sample_rate, decoded.layout.nb_channels
        self._has_control_header = has_opus_control_header(template)
        if codec == "aac_latm":
            try_decode(decoder, configuration)
        elif configuration:
            extradata = bytearray(configuration)
            if codec == "opus":
                # The player's decoder applies the output gain to the replacement frames too.
                extradata[_OPUS_OUTPUT_GAIN] = bytes(2)
            decoder.extradata = bytes(extradata)

    def _decode_packet(self, data: bytes) -> list[av.AudioFrame]:
        return try_decode(
            self._decoder, remove_opus_control_header(data) if self._has_control_header else data
        )

    def measure_duration(self, frames: Iterable[bytes]) -> float:
        """Return the duration of the last of `frames` in ticks, or 0 if it is corrupt."""
        *_, decoded = map(self._decode_packet, frames)
        return sum(frame.samples * TICKS_PER_SECOND / frame.sample_rate for frame in decoded)

    def _decode_frame(self, data: bytes) -> np.ndarray | None:
        frames = self._decode_packet(data)
        if not frames or any(
            (frame.sample_rate, frame.layout.nb_channels) != self._format for frame in frames
        ):
            return None
        return np.concatenate(list(map(_to_samples, frames)), axis=1)

    def decode_frames(self, frames: Iterable[bytes]) -> list[np.ndarray | None]:
        """Return each frame's samples, with one row per channel, or None if its format differs."""
        return list(map(self._decode_frame, frames))
