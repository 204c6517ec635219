"""Prepare the packets of a transport stream for a container."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

import av
from av.stream import Stream

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.model import PictureHeader
from streamconceal.bitstream.picture_headers import PictureHeaderParser
from streamconceal.mux.container.packets import create_packet_from_template
from streamconceal.mux.container.stream_selection import get_codec_name, is_supported_video
from streamconceal.mux.container.timestamps import get_frame_rate
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.timestamps import TimestampUnwrapper

_MAX_UNTIMED_FRAMES, _START_SAMPLE_COUNT = 64, 256


class _VideoFramer:
    """Turn video packets into samples, from the first picture at which decoding can start.

    FFmpeg's H.264 parser splits a field pair into two packets, but containers store it as one sample.
    """

    def __init__(self, stream: av.VideoStream) -> None:
        self._stream = stream
        self._parser = PictureHeaderParser(get_codec_name(stream)) if is_supported_video(stream) else None
        self._previous_header: PictureHeader | None = None
        self._has_timestamp = False
        self._frames: list[av.Packet] = []
        """The last frame. At the start of the stream, also the frames that await a timestamp."""

    def _is_second_field(self, header: PictureHeader | None) -> bool:
        previous, self._previous_header = self._previous_header, header
        if (
            previous
            and header
            and {previous.parity, header.parity} == {0, 1}
            and previous.frame_key == header.frame_key
        ):
            self._previous_header = None
            return True
        return False

    def _set_initial_timestamps(self, next_dts: int) -> None:
        frame_period = round(TICKS_PER_SECOND / get_frame_rate(self._stream))
        for index, frame in enumerate(self._frames, -len(self._frames)):
            frame.dts = next_dts + index * frame_period
            frame.pts = frame.dts + self._stream.codec_context.reorder_depth * frame_period

    def feed(self, packet: av.Packet) -> list[av.Packet]:
        header = None
        if self._parser and (self._parser.syntax.has_field_packets or not self._frames):
            header = self._parser.parse(bytes(packet))
        if not self._frames:
            # FFmpeg flags no I picture that lacks a recovery point SEI message.
            packet.is_keyframe |= bool(
                header and (header.slice_type == "I" or header.recovery_frame_count is not None)
            )
            if not packet.is_keyframe:
                return []
        if self._is_second_field(header) and self._frames:
            first_field = self._frames[-1]
            self._frames[-1] = create_packet_from_template(bytes(first_field) + bytes(packet), first_field)
            self._frames[-1].duration = (first_field.duration or 0) + (packet.duration or 0)
            return []
        if self._frames and not self._has_timestamp:
            if packet.dts is None and len(self._frames) < _MAX_UNTIMED_FRAMES:
                self._frames.append(packet)
                return []
            self._set_initial_timestamps(packet.dts or 0)
        self._has_timestamp |= bool(self._frames) or packet.pts is not None
        frames, self._frames = self._frames, [packet]
        return frames

    def flush(self) -> list[av.Packet]:
        if self._parser and len(self._frames) == 1 and self._has_timestamp:
            # A recording can end between the headers of a picture and its first slice.
            nal_units = filter(None, bytes(self._frames[0]).split(START_CODE)[1:])
            if not any(map(self._parser.syntax.is_slice, nal_units)):
                return []
        if not self._has_timestamp:
            self._set_initial_timestamps(0)
        return self._frames


def _shift_timestamps(packet: av.Packet, shift: int) -> None:
    packet.pts, packet.dts = (None if value is None else value + shift for value in (packet.pts, packet.dts))


def _iter_samples(
    packets: Iterable[av.Packet], streams: Sequence[Stream], programmes: Mapping[int, int]
) -> Iterator[tuple[int, av.Packet]]:
    unwrappers: defaultdict[int | None, TimestampUnwrapper] = defaultdict(TimestampUnwrapper)
    start_times: dict[int | None, int] = {}
    for stream in streams:
        if stream.type in ("audio", "video") and stream.start_time is not None:
            programme = programmes.get(stream.id)
            start_times[programme] = min(start_times.get(programme, stream.start_time), stream.start_time)
    framers = {stream.index: _VideoFramer(stream) for stream in streams if isinstance(stream, av.VideoStream)}
    for packet in packets:
        index = packet.stream_index
        if packet.stream and (timestamp := packet.pts if packet.dts is None else packet.dts) is not None:
            programme = programmes.get(packet.stream.id)
            shift = unwrappers[programme].unwrap(index, timestamp) - timestamp - start_times.get(programme, 0)
            _shift_timestamps(packet, shift)
        yield from (
            (index, sample) for sample in (framers[index].feed(packet) if index in framers else [packet])
        )
    yield from ((index, sample) for index, framer in framers.items() for sample in framer.flush())


def normalize_ts_packets(
    packets: Iterable[av.Packet], streams: Sequence[Stream], programmes: Mapping[int, int]
) -> Iterator[tuple[int, av.Packet]]:
    """Yield (stream index, packet) pairs with field pairs merged and timestamp wraps and discontinuities
    removed.

    `programmes` maps each PID to its programme number. Each programme has an independent clock, which is
    shifted to start at zero.
    """
    samples = _iter_samples(packets, streams, programmes)
    first_samples = list(islice(samples, _START_SAMPLE_COUNT))
    # FFmpeg's start time is that of the first packet with a PTS, and MP4 would hide frames that precede it.
    indices = {stream.index for stream in streams if stream.type == "video"}
    shift = -min((0, *(packet.pts or 0 for index, packet in first_samples if index in indices)))
    for index, packet in chain(first_samples, samples):
        _shift_timestamps(packet, shift)
        yield index, packet
