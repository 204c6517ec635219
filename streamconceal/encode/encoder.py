"""Encode repaired frames with their original bit depth, interlacing, aspect ratio and color properties."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar, cast

import av
import av.filter
from av.codec.context import Flags
from av.container import OutputContainer
from av.video.frame import PictureType

from streamconceal.decode.frame import COLOR_ATTRIBUTES, Frame
from streamconceal.encode.presets import EncoderConfig
from streamconceal.errors import InputError
from streamconceal.libav.rationals import to_fraction
from streamconceal.transport.model import TICKS_PER_SECOND

TIME_BASE = Fraction(1, TICKS_PER_SECOND)
_SideData = TypeVar("_SideData")


class _InputAdapter:
    """Configure an encoder context from `first_frame`, and convert frames to its input format."""

    def __init__(self, context: av.VideoCodecContext, first_frame: Frame, config: EncoderConfig) -> None:
        properties = first_frame.properties
        # The color range is a frame property; only some encoders accept the deprecated yuvj formats.
        self._pixel_format = first_frame.format.replace("yuvj", "yuv")
        supported_formats = [supported.name for supported in context.codec.video_formats or ()]
        if supported_formats and self._pixel_format not in supported_formats:
            raise InputError(f"{config.encoder} cannot encode pixel format {self._pixel_format}")
        context.height, context.width = first_frame.planes[0].shape
        # The MPEG-2 encoder supports only fixed frame rates, so select the nearest one.
        frame_rate = min(
            filter(None, map(to_fraction, context.codec.frame_rates or ())),
            key=lambda supported: abs(supported - properties.frame_rate),
            default=properties.frame_rate,
        )
        context.pix_fmt, context.thread_type, context.framerate = self._pixel_format, "AUTO", frame_rate
        self._time_base = 1 / frame_rate if config.has_frame_time_base else TIME_BASE
        context.time_base = self._time_base
        if properties.sample_aspect_ratio:
            context.sample_aspect_ratio = properties.sample_aspect_ratio
        for name in COLOR_ATTRIBUTES:
            setattr(context, name, getattr(properties, name))
        self._field_order_filter = None
        interlaced = properties.interlaced if config.interlaced is None else config.interlaced
        if interlaced and config.has_interlaced_coding:
            context.flags |= Flags.interlaced_dct | Flags.interlaced_me
            self._field_order_filter = _build_field_order_filter(first_frame)
        self._last_pts = -(1 << 62)

    def prepare_frame(self, frame: Frame, pts: int, picture_type: str = "NONE") -> av.VideoFrame:
        """Return `frame` as encoder input, with `pts` converted to the encoder's time base."""
        av_frame = frame.to_av(copy=False)
        if self._field_order_filter:
            self._field_order_filter.push(av_frame)
            av_frame = cast(av.VideoFrame, self._field_order_filter.pull())
        self._last_pts = max(round(pts * TIME_BASE / self._time_base), self._last_pts + 1)
        av_frame.pts, av_frame.time_base, av_frame.pict_type = (
            self._last_pts,
            self._time_base,
            PictureType[picture_type],
        )
        av_frame.duration = round(1 / (frame.properties.frame_rate * self._time_base))
        return av_frame

    def to_ticks(self, duration: int) -> int:
        """Convert `duration` from the encoder's time base to 90 kHz ticks."""
        return round(duration * self._time_base / TIME_BASE)


@dataclass(frozen=True)
class EncodedPacket(Generic[_SideData]):
    """One coded frame, with timestamps in 90 kHz ticks."""

    data: bytes
    pts: int
    """The PTS of the input frame, rounded to the encoder's time base."""
    dts: int
    is_key_frame: bool
    side_data: _SideData


class ElementaryStreamEncoder(Generic[_SideData]):
    """Encode frames without a container. Each packet has the `side_data` that was passed with its frame."""

    def __init__(self, first_frame: Frame, config: EncoderConfig) -> None:
        self._context = context = cast(av.VideoCodecContext, av.CodecContext.create(config.encoder, "w"))
        context.options = dict(config.options)
        self._adapter = _InputAdapter(context, first_frame, config)
        self._side_data_by_pts: dict[int | None, _SideData] = {}
        try:
            context.open()
        except av.FFmpegError as error:
            description = f"{context.width}x{context.height} {first_frame.format}"
            raise InputError(
                f"{config.encoder} cannot encode this {description} video: {error.strerror}"
            ) from error

    def encode(
        self, frame: Frame, side_data: _SideData, picture_type: str = "NONE"
    ) -> list[EncodedPacket[_SideData]]:
        """Submit `frame`, and return the packets that are ready, in decoding order."""
        av_frame = self._adapter.prepare_frame(frame, frame.pts, picture_type)
        self._side_data_by_pts[av_frame.pts] = side_data
        return [self._convert_packet(packet) for packet in self._context.encode(av_frame)]

    def flush(self) -> list[EncodedPacket[_SideData]]:
        return [self._convert_packet(packet) for packet in self._context.encode(None)]

    def _convert_packet(self, packet: av.Packet) -> EncodedPacket[_SideData]:
        assert packet.pts is not None and packet.dts is not None
        pts = self._adapter.to_ticks(packet.pts)
        dts = pts - self._adapter.to_ticks(packet.pts - packet.dts)
        side_data = self._side_data_by_pts.pop(packet.pts)
        return EncodedPacket(bytes(packet), pts, dts, packet.is_keyframe, side_data)


class VideoEncoder:
    """Encode frames into a new video stream of `container`."""

    def __init__(self, container: OutputContainer, first_frame: Frame, config: EncoderConfig) -> None:
        stream = container.add_stream(config.encoder, first_frame.properties.frame_rate, dict(config.options))
        self.stream = cast(av.VideoStream, stream)
        self._adapter = _InputAdapter(self.stream.codec_context, first_frame, config)
        self.stream.time_base = TIME_BASE

    def encode(self, frame: Frame, pts: int) -> list[av.Packet]:
        return self.stream.encode(self._adapter.prepare_frame(frame, pts))

    def flush(self) -> list[av.Packet]:
        return self.stream.encode(None)


def _build_field_order_filter(first_frame: Frame) -> av.filter.Graph:
    """Return a setfield filter graph, because PyAV cannot set the field order of a frame directly."""
    graph, (height, width) = av.filter.Graph(), first_frame.planes[0].shape
    source = graph.add_buffer(
        width=width, height=height, format=av.VideoFormat(first_frame.format), time_base=TIME_BASE
    )
    graph.link_nodes(
        source,
        graph.add("setfield", "tff" if first_frame.properties.top_field_first else "bff"),
        graph.add("buffersink"),
    )
    graph.configure()
    return graph
