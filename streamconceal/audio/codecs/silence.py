"""Build a silent frame in the format of an intact frame."""

from contextlib import suppress

import av
import numpy as np

from streamconceal.audio.codecs.aac_framing import AacFraming
from streamconceal.audio.codecs.decoding import FrameDecoder
from streamconceal.audio.codecs.dts_silence import build_silent_dts_frame
from streamconceal.audio.codecs.ffmpeg_encoding import encode_samples
from streamconceal.transport.audio_headers import MPEG_AUDIO_CODECS
from streamconceal.transport.audio_parser import AudioFrame

_DELAY_FRAME_COUNT = 2
"""The first frames of an encoder or a decoder can be shortened by its delay."""


def _encode_silence(template: AudioFrame) -> bytes:
    if template.codec in ("aac", "aac_latm"):
        return AacFraming(template).build_silent_frame()
    if template.codec == "dca":
        return build_silent_dts_frame(template.data)
    shape = template.decoded[0].layout.nb_channels, (_DELAY_FRAME_COUNT + 2) * template.sample_count
    return encode_samples(template, np.zeros(shape, np.float32), {})[_DELAY_FRAME_COUNT]


def build_silent_frame(template: AudioFrame) -> bytes | None:
    """Return a frame with the duration of `template`, or None if its format has no encoder."""
    data = template.data
    if template.codec in MPEG_AUDIO_CODECS:
        # A frame without a CRC and without allocated bits is silent in every layer.
        return bytes([data[0], data[1] | 1, data[2], data[3]]).ljust(len(data), b"\0")
    if template.codec in ("s302m", "pcm_bluray"):
        return data[:4].ljust(len(data), b"\0")
    with suppress(av.FFmpegError, ValueError, LookupError):
        silent_frame = _encode_silence(template)
        duration = FrameDecoder(template).measure_duration([silent_frame] * _DELAY_FRAME_COUNT)
        return silent_frame if abs(duration - template.duration) < 0.5 else None
    return None
