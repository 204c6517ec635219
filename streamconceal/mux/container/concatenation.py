"""Join parts that each have their own container header into one file with one timeline."""

from collections.abc import Callable, Iterator
from contextlib import closing
from fractions import Fraction
from typing import BinaryIO, cast

import av
from av.container import InputContainer

from streamconceal.errors import InputError
from streamconceal.libav.rationals import to_fraction
from streamconceal.mux.container.stream_selection import classify_streams, get_codec_name
from streamconceal.mux.container.timestamps import get_frame_rate
from streamconceal.mux.container.writer import ContainerWriter
from streamconceal.transport.containers import iter_packets, select_video_stream
from streamconceal.transport.model import MAX_PART_GAP_SECONDS

_MIN_GAP_SECONDS = Fraction(1, 4)
"""A smaller gap can result from a variable frame rate."""


def _describe_streams(container: InputContainer) -> list[tuple[object, ...]]:
    """Return the parameters that must be equal in all parts."""
    return [
        (
            get_codec_name(stream),
            *(
                getattr(stream.codec_context, name, None)
                for name in ("width", "height", "sample_rate", "extradata")
            ),
        )
        for stream in container.streams
    ]


class PartTimeline:
    """Shifts the timestamps of each part that restarts them, so that its video follows the previous part."""

    def __init__(self, first_part: InputContainer) -> None:
        self._parameters = _describe_streams(first_part)
        self._shift = Fraction(0)
        self._end_times: dict[int, Fraction] = {}
        """The latest presentation end time, by stream index."""
        self._video_packet_count = 0
        self.gap_indices: set[int] = set()
        """The indices of the video packets that follow a missing part."""

    def _start_part(self, video: av.VideoStream) -> None:
        if video.index not in self._end_times:
            return
        start_time = (video.start_time or 0) * (to_fraction(video.time_base) or 0)
        gap, frame_period = start_time + self._shift - self._end_times[video.index], 1 / get_frame_rate(video)
        if not -frame_period < gap <= MAX_PART_GAP_SECONDS:
            self._shift -= gap
        elif gap > _MIN_GAP_SECONDS + frame_period:
            self.gap_indices.add(self._video_packet_count)

    def iter_packets(self, part: InputContainer) -> Iterator[tuple[int, av.Packet]]:
        if _describe_streams(part) != self._parameters:
            raise InputError("its streams or their codec parameters differ from those of the first part")
        video, previous_end_times = select_video_stream(part), dict(self._end_times)
        self._start_part(video)
        for packet in iter_packets(part):
            index, time_base = packet.stream_index, to_fraction(packet.time_base) or Fraction(1)
            shift = round(self._shift / time_base)
            packet.pts, packet.dts = (
                None if value is None else value + shift for value in (packet.pts, packet.dts)
            )
            self._video_packet_count += index == video.index
            if packet.pts is not None:
                duration = (packet.duration or 0) * time_base or 1 / get_frame_rate(video)
                end_time = packet.pts * time_base + duration
                self._end_times[index] = max(end_time, self._end_times.get(index, end_time))
                is_overlap = (
                    index in previous_end_times and end_time - duration / 2 < previous_end_times[index]
                )
                # An audio encoder's priming frames are hidden, and overlap the end of the previous part.
                if packet.is_discard and is_overlap and index != video.index:
                    continue
            yield index, packet


def write_parts(
    first_part: InputContainer,
    packets: Iterator[tuple[int, av.Packet]],
    file: BinaryIO,
    muxer: str,
    on_warning: Callable[[str], None],
) -> None:
    """Write `packets` with the streams and the metadata of `first_part`."""
    copied, transcoded = classify_streams(first_part.streams, muxer, on_warning)
    with closing(ContainerWriter(file, muxer, {"strict": "unofficial"})) as writer:
        writer.container.metadata.update(first_part.metadata)
        for stream in first_part.streams:
            if stream in transcoded:
                writer.add_transcoded_stream(cast(av.AudioStream, stream))
            elif stream in copied:
                writer.add_copied_stream(stream)
        writer.write_packets(packets)
