"""Validate copied audio frames, and transcode the audio that a container does not support."""

import math
from contextlib import suppress
from typing import cast

import av
from av.container import OutputContainer

from streamconceal.mux.container.stream_selection import MP4_MUXERS, get_codec_name
from streamconceal.mux.container.timestamps import MIN_DTS_STEP
from streamconceal.transport.audio_decoding import decode_intact_packet
from streamconceal.transport.audio_parser import (
    AAC_BITS_PER_CHANNEL,
    AAC_LAYOUTS,
    AAC_SAMPLE_RATES,
    Resampler,
    create_strict_decoder,
)

_MUXER_PARSED_CODECS = {**dict.fromkeys(MP4_MUXERS, ("aac", "ac3", "eac3")), "matroska": ("aac",)}
_DEFAULT_SAMPLE_RATE = 48_000
_MAX_AAC_BYTES = 16376
"""FFmpeg's maximum ADTS payload size, which is enough for 21 channels at the maximum bit rate."""
_AC3_SYNC, _ADTS_SYNC = b"\x0b\x77", 0xFFF
_MAX_ADTS_LAYOUT_CHANNELS = 6
"""An ADTS header cannot signal 6.1 or 7.1, so these layouts need a program config element."""


def _select_aac_layout(layout: av.AudioLayout, sample_rate: int) -> str:
    """Return the name of `layout` if the AAC encoder accepts it, or else a standard layout for its channel
    count.

    PCM streams often specify only a channel count.
    """
    encoder = cast(av.AudioCodecContext, av.CodecContext.create("aac", "w"))
    encoder.sample_rate, encoder.layout, encoder.format = sample_rate, layout, "fltp"
    try:
        encoder.open()
    except av.FFmpegError:
        return AAC_LAYOUTS[min((count for count in AAC_LAYOUTS if count >= layout.nb_channels), default=8)]
    return layout.name


class AudioTranscoder:
    """Transcode `stream` into a new AAC stream of `container`."""

    def __init__(self, container: OutputContainer, stream: av.AudioStream) -> None:
        self._decoder = decoder = stream.codec_context
        sample_rate = decoder.sample_rate if decoder.sample_rate in AAC_SAMPLE_RATES else _DEFAULT_SAMPLE_RATE
        self.output_stream = container.add_stream("aac", sample_rate)
        encoder = self.output_stream.codec_context
        encoder.layout = _select_aac_layout(decoder.layout, sample_rate)
        encoder.bit_rate = AAC_BITS_PER_CHANNEL * encoder.layout.nb_channels
        if container.format.name == "mpegts" and encoder.layout.nb_channels > _MAX_ADTS_LAYOUT_CHANNELS:
            encoder.options = {"aac_pce": "1"}
        self._resampler = Resampler("fltp", encoder.layout, sample_rate)
        self._min_pts, self._min_step = -(1 << 62), math.ceil(MIN_DTS_STEP * sample_rate)

    def _encode(self, frame: av.AudioFrame | None) -> list[av.Packet]:
        packets = self.output_stream.encode(frame)
        for packet in packets:
            # Where input frames overlap, the encoder's timestamps step back, which muxers reject.
            packet.pts = packet.dts = max(packet.pts or 0, self._min_pts)
            self._min_pts = packet.pts + self._min_step
        return packets

    def transcode(self, packet: av.Packet) -> list[av.Packet]:
        frames = []
        with suppress(av.FFmpegError):
            frames = [
                resampled for frame in self._decoder.decode(packet) for resampled in self._resampler(frame)
            ]
        return [encoded for frame in frames for encoded in self._encode(frame)]

    def flush(self) -> list[av.Packet]:
        return self._encode(None)


class AudioValidator:
    """Detect corrupt frames of a copied `stream`, which would abort the output if `muxer` parsed them."""

    def __init__(self, stream: av.AudioStream, muxer: str) -> None:
        self._codec, self._decoder = get_codec_name(stream), None
        # The Matroska muxer parses AAC only to remove the ADTS headers of a transport stream.
        muxer_parses_audio = muxer in MP4_MUXERS or stream.container.format.name == "mpegts"
        if muxer_parses_audio and self._codec in _MUXER_PARSED_CODECS.get(muxer, ()):
            self._decoder = create_strict_decoder(self._codec)
            self._decoder.extradata = stream.codec_context.extradata

    def is_valid(self, packet: av.Packet) -> bool:
        if packet.size > _MAX_AAC_BYTES and self._codec == "aac":
            return False
        if self._decoder is None:
            return True
        if (frames := decode_intact_packet(self._decoder, packet)) is None:
            return False
        data = bytes(packet)
        if self._codec != "aac":
            return len(frames) == 1 and data.startswith(_AC3_SYNC)
        # The decoder accepts a frame without an ADTS header, but the muxers reject it.
        return bool(self._decoder.extradata) or int.from_bytes(data[:2]) >> 4 == _ADTS_SYNC
