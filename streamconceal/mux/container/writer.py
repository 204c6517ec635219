"""Write copied and transcoded streams to a container."""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from typing import BinaryIO

import av
from av.stream import Stream

from streamconceal.encode.encoder import TIME_BASE
from streamconceal.libav.rationals import to_fraction
from streamconceal.mux.container.audio import AudioTranscoder, AudioValidator
from streamconceal.mux.container.stream_selection import get_codec_name, get_side_data
from streamconceal.mux.container.timestamps import TimestampRepairer, get_frame_rate


def _copy_display_properties(stream: av.VideoStream, output_stream: av.VideoStream) -> None:
    output_stream.codec_context.framerate = get_frame_rate(stream)
    if stream.sample_aspect_ratio:
        # The container's value takes precedence over the bitstream's.
        output_stream.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio
    if matrix := stream.codec_context.coded_side_data.get("display_matrix"):
        output_stream.set_display_matrix(array("i", matrix))


class ContainerWriter:
    def __init__(self, file: BinaryIO, muxer: str, options: dict[str, str]) -> None:
        self.container, self._muxer = av.open(file, "w", muxer, container_options=options), muxer
        self.first_dts: dict[int, Fraction] = {}
        """The first DTS in seconds of each stream that has packets, by input stream index."""
        self._output_streams: dict[int, Stream] = {}
        self._timestamp_repairers: dict[int, TimestampRepairer] = {}
        self._transcoders: dict[int, AudioTranscoder] = {}
        self._validators: dict[int, AudioValidator] = {}

    def _add_replaced_video(self, stream: Stream, template: av.VideoStream) -> av.VideoStream:
        has_records = get_codec_name(template) == get_codec_name(stream) and get_side_data(stream)
        if not (has_records and isinstance(stream, av.VideoStream)):
            return self.container.add_stream_from_template(template, opaque=True)
        # HDR and Dolby Vision records can be copied only together with the other codec parameters.
        output_stream = self.container.add_stream_from_template(stream, opaque=True)
        for name in ("extradata", "width", "height"):
            setattr(output_stream.codec_context, name, getattr(template.codec_context, name))
        return output_stream

    def add_copied_stream(self, stream: Stream, template: av.VideoStream | None = None) -> None:
        """Add `stream`. `template` has the codec parameters if those of `stream` do not apply."""
        output_stream = (
            self._add_replaced_video(stream, template)
            if template
            else self.container.add_stream_from_template(stream, opaque=True)
        )
        if isinstance(stream, av.VideoStream) and isinstance(output_stream, av.VideoStream):
            _copy_display_properties(stream, output_stream)
        elif isinstance(stream, av.AudioStream):
            self._validators[stream.index] = AudioValidator(stream, self._muxer)
        output_stream.time_base = stream.time_base if template is None else TIME_BASE
        self._register_stream(stream, output_stream)

    def add_transcoded_stream(self, stream: av.AudioStream) -> None:
        self._transcoders[stream.index] = transcoder = AudioTranscoder(self.container, stream)
        self._register_stream(stream, transcoder.output_stream)

    def add_subpicture_stream(self, stream: Stream) -> None:
        """Add the data `stream` of a transport stream as DVD subtitles."""
        self._register_stream(stream, self.container.add_mux_stream("dvd_subtitle"))

    def _register_stream(self, stream: Stream, output_stream: Stream) -> None:
        output_stream.metadata.update(stream.metadata)
        output_stream.disposition = stream.disposition
        self._output_streams[stream.index] = output_stream
        self._timestamp_repairers[stream.index] = TimestampRepairer(stream, self._muxer)

    def write_packets(self, packets: Iterable[tuple[int, av.Packet]]) -> None:
        for stream_index, packet in packets:
            if (
                stream_index in self._output_streams
                and (stream_index not in self._validators or self._validators[stream_index].is_valid(packet))
                and self._timestamp_repairers[stream_index].repair_packet(packet)
            ):
                transcoder = self._transcoders.get(stream_index)
                self._mux_packets(stream_index, transcoder.transcode(packet) if transcoder else [packet])
        for stream_index, transcoder in self._transcoders.items():
            self._mux_packets(stream_index, transcoder.flush())
        self.container.close()

    def _mux_packets(self, stream_index: int, packets: list[av.Packet]) -> None:
        for packet in packets:
            if stream_index not in self.first_dts:
                self.first_dts[stream_index] = (packet.dts or 0) * (
                    to_fraction(packet.time_base) or TIME_BASE
                )
            packet.stream = self._output_streams[stream_index]
            self.container.mux(packet)

    def close(self) -> None:
        with suppress(av.FFmpegError, OSError):
            self.container.close()
