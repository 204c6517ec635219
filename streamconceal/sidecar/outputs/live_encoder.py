"""Encodes live video with a capped bitrate and a fixed GOP size, and reinserts captions and metadata."""

from dataclasses import replace
from fractions import Fraction

from streamconceal.decode.frame import Frame, VideoProperties
from streamconceal.encode.encoder import ElementaryStreamEncoder, EncodedPacket
from streamconceal.encode.metadata import insert_captions, insert_sei_messages
from streamconceal.encode.presets import build_live_config
from streamconceal.sidecar.options import EncoderOptions
from streamconceal.sidecar.side_data import SideData

_BITS_PER_PIXEL, _MIN_DEFAULT_BITRATE = 0.15, 1_000_000
_MAX_MUX_RATE_FRACTION = 0.7
_GOP_SECONDS = 2


def _select_bitrate(first_frame: Frame, encoder_options: EncoderOptions) -> int:
    default_bitrate = max(
        _BITS_PER_PIXEL * first_frame.planes[0].size * first_frame.properties.frame_rate, _MIN_DEFAULT_BITRATE
    )
    return encoder_options.bitrate or round(
        min(default_bitrate, _MAX_MUX_RATE_FRACTION * encoder_options.mux_rate)
        if encoder_options.mux_rate
        else default_bitrate
    )


class LiveEncoder:
    """An encoder that starts a new coded video sequence when the aspect ratio, scan type or color changes."""

    def __init__(self, first_frame: Frame, encoder_options: EncoderOptions) -> None:
        self.bitrate = _select_bitrate(first_frame, encoder_options)
        self.buffer_seconds = 0.25 if encoder_options.zero_latency else 0.45
        self._codec = encoder_options.codec
        self._gop_size = encoder_options.gop or max(
            round(_GOP_SECONDS * first_frame.properties.frame_rate), 1
        )
        self._config = build_live_config(
            encoder_options.codec,
            encoder_options.preset,
            bit_rate=self.bitrate,
            buffer_seconds=self.buffer_seconds,
            gop_size=self._gop_size,
            zero_latency=encoder_options.zero_latency,
        )
        self._encoder = ElementaryStreamEncoder[SideData](first_frame, self._config)
        self._sequence_properties = self._get_sequence_properties(first_frame)
        self._frame_count, self._last_dts = 0, -1

    def encode(self, frame: Frame, side_data: SideData) -> list[EncodedPacket[SideData]]:
        packets = []
        if (properties := self._get_sequence_properties(frame)) != self._sequence_properties:
            packets = self._encoder.flush()
            self._encoder = ElementaryStreamEncoder[SideData](frame, self._config)
            self._sequence_properties = properties
        # A new sequence must not shift the periodic key frames, at which packagers cut segments.
        picture_type = "NONE" if self._frame_count % self._gop_size else "I"
        self._frame_count += 1
        packets += self._encoder.encode(frame, side_data, picture_type)
        return [self._finish_packet(packet) for packet in packets]

    def flush(self) -> list[EncodedPacket[SideData]]:
        return [self._finish_packet(packet) for packet in self._encoder.flush()]

    def _get_sequence_properties(self, frame: Frame) -> VideoProperties:
        """Return the properties of `frame`, with constants for those that need no new sequence."""
        properties = frame.properties
        interlaced = properties.interlaced and self._config.has_interlaced_coding
        return replace(
            properties,
            frame_rate=Fraction(0),
            sample_aspect_ratio=properties.sample_aspect_ratio or Fraction(1),
            interlaced=interlaced,
            top_field_first=interlaced and properties.top_field_first,
        )

    def _finish_packet(self, packet: EncodedPacket[SideData]) -> EncodedPacket[SideData]:
        data = insert_sei_messages(packet.data, packet.side_data.sei_messages, self._codec)
        # The decoding delay of a new sequence can overlap the previous one.
        self._last_dts = max(packet.dts, self._last_dts + 1)
        return replace(
            packet, data=insert_captions(data, packet.side_data.captions, self._codec), dts=self._last_dts
        )
