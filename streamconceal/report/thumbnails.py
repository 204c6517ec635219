"""Thumbnails for the HTML report: the worst frame of each damage event, repaired and unrepaired."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, cast

import av
import cv2
import numpy as np

from streamconceal.bitstream.model import CodedFrame, to_annex_b
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.frame import Frame
from streamconceal.libav.packets import parse_packets
from streamconceal.runtime.tasks import StreamRange
from streamconceal.runtime.watchdog import watch_decoder_call
from streamconceal.transport.tracks import Track, iter_fragments
from streamconceal.transport.video_tracks import find_track_index

MAX_THUMBNAILS = 200
_THUMBNAIL_WIDTH = 480
_EVENT_GAP_FRAMES = 4
_RED_BGR = np.array([40, 40, 230])


def _downscale(frame: av.VideoFrame, sample_aspect_ratio: float) -> np.ndarray:
    height = max(round(_THUMBNAIL_WIDTH * frame.height / (frame.width * sample_aspect_ratio)), 2)
    return frame.reformat(
        _THUMBNAIL_WIDTH, min(height, 4 * _THUMBNAIL_WIDTH), "bgr24", interpolation="AREA"
    ).to_ndarray()


def _encode_jpeg(picture: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 82])[1].tobytes()


@dataclass
class Thumbnail:
    offset: int
    lost_fraction: float
    repaired_jpeg: bytes
    loss_map_jpeg: bytes
    sample_aspect_ratio: float
    random_access_point: tuple[int, tuple[bytes, ...]]
    """The byte offset at which the baseline decoder starts, and the parameter sets that it needs."""
    displayed_offset: int
    """The byte offset of the frame that a player would display: the last one not completely lost."""


class ThumbnailCollector:
    def __init__(self) -> None:
        self.thumbnails: list[Thumbnail] = []
        self._random_access_points: deque[tuple[int, tuple[bytes, ...]]] = deque(maxlen=32)
        self._intact_frame_count = self._last_received_offset = 0

    def on_coded_frame(self, coded_frame: CodedFrame[Any]) -> None:
        picture = coded_frame.pictures[0]
        if coded_frame.reference_state.decode_index == 1:
            self._random_access_points.clear()
        if coded_frame.header.recovery_frame_count is not None or not self._random_access_points:
            self._random_access_points.append((picture.offset, picture.parameter_sets))

    def on_frame(self, frame: Frame) -> None:
        offset = frame.offset or 0
        is_same_event = self._intact_frame_count < _EVENT_GAP_FRAMES and bool(self.thumbnails)
        self._intact_frame_count = 0 if frame.is_damaged else self._intact_frame_count + 1
        self._last_received_offset = offset if frame.lost_share < 1 else self._last_received_offset
        # Modulo 1 ranks a completely lost frame lowest, since a partly lost frame shows the repair better.
        if not frame.lost_share or (
            is_same_event and frame.lost_share % 1 <= self.thumbnails[-1].lost_fraction % 1
        ):
            return
        if is_same_event:
            self.thumbnails.pop()
        if len(self.thumbnails) < MAX_THUMBNAILS:
            earlier_points = [
                point
                for point in self._random_access_points
                if point[0] < min(offset, self._last_received_offset)
            ]
            self.thumbnails.append(
                self._create_thumbnail(frame, (earlier_points[-2:] or self._random_access_points)[0])
            )

    def _create_thumbnail(
        self, frame: Frame, random_access_point: tuple[int, tuple[bytes, ...]]
    ) -> Thumbnail:
        sample_aspect_ratio = float(frame.properties.sample_aspect_ratio or 1)
        repaired = _downscale(frame.to_av(copy=False), sample_aspect_ratio)
        lost = cv2.resize(frame.lost.astype(np.float32), repaired.shape[1::-1], interpolation=cv2.INTER_AREA)
        tinted = repaired + 0.6 * lost[..., None] * (_RED_BGR - repaired)
        return Thumbnail(
            frame.offset or 0,
            frame.lost_share,
            _encode_jpeg(repaired),
            _encode_jpeg(tinted.astype(np.uint8)),
            sample_aspect_ratio,
            random_access_point,
            self._last_received_offset,
        )


def merge_thumbnails(collectors: Iterable[ThumbnailCollector]) -> list[Thumbnail]:
    return list(
        islice((thumbnail for collector in collectors for thumbnail in collector.thumbnails), MAX_THUMBNAILS)
    )


def _decode_with_ffmpeg(track: Track, thumbnail: Thumbnail) -> Iterator[av.VideoFrame]:
    """Decode with FFmpeg's parser and error concealment. Each frame's PTS is set to its byte offset."""
    context = cast(av.VideoCodecContext, av.CodecContext.create(track.codec, "r"))
    context.thread_count, context.options = 1, {"flags": "+output_corrupt"}
    fragment_positions: deque[tuple[int, int, bool]] = deque()
    fed_bytes = parsed_bytes = 0
    start_offset, parameter_sets = thumbnail.random_access_point
    for fragment in chain(iter_fragments(track, start_offset, None, to_annex_b(parameter_sets)), [None]):
        if fragment is not None and not fragment.data:
            continue
        if fragment is not None:
            fragment_positions.append((fed_bytes, fragment.offset, fragment.is_raw))
            fed_bytes += len(fragment.data)
        packets = parse_packets(context, fragment.data if fragment else None)
        # At the end of the input, a None packet drains the decoder.
        for packet in [*packets, None] if fragment is None else [*packets]:
            if packet is not None:
                # The parser may assign the zero_byte of a start code to either packet.
                while len(fragment_positions) > 1 and fragment_positions[1][0] <= parsed_bytes + 1:
                    fragment_positions.popleft()
                stream_position, offset, is_raw = fragment_positions[0]
                packet.pts = offset + parsed_bytes - stream_position if is_raw else offset
                parsed_bytes += packet.size
            with suppress(av.FFmpegError):
                with watch_decoder_call():
                    frames = context.decode(packet)
                yield from frames


def render_baseline(video: Sequence[Track], crash_guard: CrashGuard, thumbnail: Thumbnail) -> bytes | None:
    """Return a JPEG of the frame that FFmpeg displays at the time of `thumbnail`, or None."""
    track = video[find_track_index(video, thumbnail.offset)]
    if crash_guard.should_skip(track.pid, thumbnail.offset, is_baseline_decoder=True):
        return None
    displayed_frame, later_frame_count = None, 0
    stream_range = StreamRange(track.pid, thumbnail.offset, thumbnail.offset, is_baseline_decoder=True)
    with crash_guard.report_position(stream_range):
        for frame in _decode_with_ffmpeg(track, thumbnail):
            distance = (frame.pts or 0) - thumbnail.displayed_offset
            if distance <= 1:
                displayed_frame = frame
            else:
                later_frame_count += 1
            if abs(distance) <= 1 or later_frame_count > 16:
                break
    if displayed_frame is None:
        return None
    return _encode_jpeg(_downscale(displayed_frame, thumbnail.sample_aspect_ratio))
