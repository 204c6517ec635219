"""Read a video track of an MP4, Matroska or FLV file as fragments, with the gaps that its framing shows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import cast

import av
from av.container import InputContainer

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.fragment import FragmentEnd
from streamconceal.bitstream.nal_splitter import MAX_PICTURE_BYTES, PICTURE_TOO_LARGE_MESSAGE, ZERO_RUN
from streamconceal.errors import InputError
from streamconceal.libav.rationals import to_fraction
from streamconceal.transport.containers import (
    DecoderConfiguration,
    convert_to_annex_b,
    iter_packets,
    list_video_streams,
    open_container,
    parse_decoder_configuration,
    select_video_stream,
    update_decoder_configuration,
)
from streamconceal.transport.model import TICKS_PER_SECOND, Fragment, Loss
from streamconceal.transport.nal_lengths import find_valid_suffix
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.flv import build_flv_view
from streamconceal.transport.resync.matroska import build_matroska_view
from streamconceal.transport.resync.mp4 import build_mp4_view
from streamconceal.transport.ts.psi import MAX_STREAMS, TOO_MANY_STREAMS


def split_sample(sample: bytes, length_size: int) -> tuple[list[bytes], bool]:
    """Return the runs of Annex B data between the gaps in `sample`, and whether its end was received."""
    if not length_size:
        # Zero bytes may precede a start code.
        start = sample.find(START_CODE)
        is_intact = start >= 0 and not any(sample[:start])
        return [sample] if is_intact else [b"", sample], True
    data, is_complete = convert_to_annex_b(sample, length_size)
    if is_complete or (suffix := find_valid_suffix(sample, length_size)) == len(sample):
        return [data], is_complete
    return [convert_to_annex_b(part, length_size)[0] for part in (sample[:suffix], sample[suffix:])], True


class ContainerTrack:
    programme = None

    def __init__(self, recording: RandomAccessInput, demuxer: str, video: av.VideoStream) -> None:
        self.recording, self.demuxer = recording, demuxer
        self.pid, self.codec = video.index, video.codec_context.name
        self.has_corrupt_header = parse_decoder_configuration(video).is_corrupt
        self._key_frames: dict[int, tuple[int, DecoderConfiguration]] = {}
        """The PTS and the configuration of each key frame read so far, by byte offset, for seeking."""

    def iter_events(self, start: int = 0, end: int | None = None) -> Iterator[Fragment | Loss]:
        declared_losses, view = self.recording.declared_losses, self.recording.view
        fragments = self._iter_fragments(start, end)
        if view is None:
            yield from declared_losses.split_fragments(fragments)
            return
        yield from () if start else view.losses
        ranges = [replace(loss, offset=view.to_view_offset(loss.offset)) for loss in declared_losses.ranges]
        ranges.sort(key=lambda loss: loss.offset)
        for event in replace(declared_losses, ranges=ranges).split_fragments(fragments):
            yield (
                replace(event, offset=view.to_file_offset(event.offset)) if isinstance(event, Loss) else event
            )

    def _seek(self, container: InputContainer, video: av.VideoStream, start: int) -> DecoderConfiguration:
        """Seek to the key frame at the offset `start` if it is known, and return the configuration there."""
        if start not in self._key_frames:
            return parse_decoder_configuration(video)
        pts, configuration = self._key_frames[start]
        # If the index is corrupt, read from the start of the file instead.
        with suppress(av.FFmpegError):
            if self.demuxer == "flv":
                # FLV has no index, so a search by time would read the file from its start.
                container.seek(start, unsupported_byte_offset=True)
            else:
                container.seek(pts, stream=video)
        return configuration

    def _iter_fragments(self, start: int, end: int | None) -> Iterator[Fragment]:
        with open_container(self.recording, self.demuxer) as container:
            video = cast(av.VideoStream, container.streams[self.pid])
            for other_stream in (candidate for candidate in container.streams if candidate is not video):
                other_stream.discard = av.stream.Discard.all
            configuration, sent_configuration = self._seek(container, video, start), None
            ticks_per_unit = (to_fraction(video.time_base) or Fraction(1, 1000)) * TICKS_PER_SECOND
            # Matroska stores no DTS, and FFmpeg derives none for the first few pictures.
            reorder_depth = video.codec_context.reorder_depth
            frame_period = TICKS_PER_SECOND / (to_fraction(video.guessed_rate) or 25)
            is_complete, first_pts, packet_index, previous_offset = True, None, 0, start
            for packet in iter_packets(container, video):
                configuration, offset = update_decoder_configuration(configuration, packet), packet.pos or 0
                if offset < start:
                    continue
                if end is not None and offset >= end:
                    return
                if configuration is not sent_configuration:
                    sent_configuration = configuration
                    yield Fragment(
                        self.pid,
                        self.codec,
                        configuration.parameter_sets,
                        offset if packet_index else start,
                        end=FragmentEnd.COMPLETE,
                    )
                follows_gap = not is_complete or (
                    self.recording.has_gap(previous_offset, offset) and packet_index > 0
                )
                fragment = Fragment(
                    self.pid, self.codec, b"", offset, payload_unit_start=True, follows_gap=follows_gap
                )
                if packet.pts is not None:
                    if packet.is_keyframe:
                        self._key_frames[offset] = packet.pts, configuration
                    fragment.pts = round(packet.pts * ticks_per_unit)
                    first_pts = fragment.pts if first_pts is None else first_pts
                    estimated_dts = first_pts + (packet_index - reorder_depth) * frame_period
                    fragment.dts = round(estimated_dts if packet.dts is None else packet.dts * ticks_per_unit)
                fragments, is_complete = self._split_packet(packet, configuration.length_size, fragment)
                yield from fragments
                packet_index, previous_offset = packet_index + 1, offset

    def _split_packet(
        self, packet: av.Packet, length_size: int, template: Fragment
    ) -> tuple[list[Fragment], bool]:
        """Return the fragments of `packet`, and whether its end was received."""
        if packet.size > MAX_PICTURE_BYTES:
            raise InputError(PICTURE_TOO_LARGE_MESSAGE)
        runs, is_complete = split_sample(bytes(packet), length_size)
        view, fragments = self.recording.view, list[Fragment]()
        for data in runs:
            end = FragmentEnd.COMPLETE
            if view and not fragments and view.is_shortened(template.offset, packet.size):
                data, end = data.rstrip(b"\0"), FragmentEnd.SHORTENED
            elif data.endswith(ZERO_RUN):
                # No NAL unit ends with a zero byte, but an MPEG-2 slice can, and zero stuffing can follow it.
                data = data.rstrip(b"\0") + bytes(0 if length_size else 1)
                end = FragmentEnd.TRUNCATED
            elif view and view.is_truncated(template.offset, packet.size):
                end = FragmentEnd.OPEN
            fragments.append(
                replace(template, data=data, end=end, follows_gap=template.follows_gap or bool(fragments))
            )
        return fragments, is_complete


def correct_container(recording: RandomAccessInput, demuxer: str) -> None:
    """Set `recording.view` if the container is damaged."""
    builders = {"mp4": build_mp4_view, "matroska": build_matroska_view, "flv": build_flv_view}
    recording.view = builders[demuxer](recording)


def open_container_tracks(recording: RandomAccessInput, demuxer: str) -> list[ContainerTrack]:
    """Return the supported video tracks."""
    with open_container(recording, demuxer) as container:
        if len(container.streams) > MAX_STREAMS:
            raise InputError(TOO_MANY_STREAMS)
        videos = list_video_streams(container) or [select_video_stream(container)]
        return [ContainerTrack(recording, demuxer, video) for video in videos]
