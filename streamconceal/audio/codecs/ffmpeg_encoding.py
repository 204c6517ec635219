"""Encode samples with FFmpeg, in the format of an intact frame."""

from collections.abc import Mapping
from typing import cast

import av
import numpy as np
from av.audio.frame import format_dtypes

from streamconceal.audio.codecs.aac_framing import encode_lacing_size
from streamconceal.audio.codecs.decoding import get_sample_range, has_opus_control_header
from streamconceal.transport.audio_parser import AudioFrame
from streamconceal.transport.model import TICKS_PER_SECOND

_CONSTANT_RATE_CODECS = ("ac3", "eac3", "mp2")
_OPUS_CONTROL_PREFIX = b"\x7f\xe0"


def compute_bit_rate(frame_size: int, duration: float) -> int:
    """Return the rate of frames that last `duration` ticks, rounded to 8 kbit/s."""
    return round(frame_size * TICKS_PER_SECOND / duration / 1000) * 8000


def convert_samples(samples: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if np.issubdtype(dtype, np.floating):
        return samples.astype(dtype)
    offset, amplitude = get_sample_range(dtype)
    return (np.rint(samples.astype(float) * amplitude).clip(-amplitude, amplitude - 1) + offset).astype(dtype)


def encode_samples(template: AudioFrame, samples: np.ndarray, options: Mapping[str, str]) -> list[bytes]:
    """Return the frames of a new encoder for `samples`, whose length is a multiple of the frame size."""
    codec, decoded, frame_size = template.codec, template.decoded[0], template.sample_count
    encoder = cast(av.AudioCodecContext, av.CodecContext.create("libopus" if codec == "opus" else codec, "w"))
    formats = [audio_format.name for audio_format in encoder.codec.audio_formats or ()]
    encoder.format = sample_format = decoded.format.name if decoded.format.name in formats else formats[0]
    encoder.sample_rate, encoder.layout = decoded.sample_rate, decoded.layout
    encoder.bit_rate = compute_bit_rate(len(template.data), template.duration) * (
        codec in _CONSTANT_RATE_CODECS
    )
    encoder.options = {"frame_size": str(frame_size), **options}
    if codec == "opus":
        encoder.options = {"frame_duration": str(1000 * frame_size / decoded.sample_rate), **options}
    values, packets = convert_samples(samples, np.dtype(format_dtypes[sample_format])), []
    for start in range(0, samples.shape[1], frame_size):
        block = values[:, start : start + frame_size]
        array = np.ascontiguousarray(
            block if av.AudioFormat(sample_format).is_planar else block.T.reshape(1, -1)
        )
        frame = av.AudioFrame.from_ndarray(array, sample_format, decoded.layout)
        frame.sample_rate, frame.pts = decoded.sample_rate, start
        packets += encoder.encode(frame)
    frames = [bytes(packet) for packet in (*packets, *encoder.encode(None)) if packet.size]
    if has_opus_control_header(template):
        return [_OPUS_CONTROL_PREFIX + encode_lacing_size(len(data)) + data for data in frames]
    return frames
