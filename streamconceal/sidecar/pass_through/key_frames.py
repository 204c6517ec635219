"""Find the key frames of one video PID from its headers, and select the window for a loss."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import numpy as np

from streamconceal.bitstream.picture_headers import PictureHeaderParser
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.timestamps import compute_pts_delta
from streamconceal.transport.ts.packets import read_payload_offsets
from streamconceal.transport.ts.pes import NO_TIMESTAMP, read_dts_values

# The limit is a little above 10 s, which is the default of x264 at 25 frames/s.
MAX_GOP_SECONDS = 12.0
_MAX_PICTURE_SECONDS = 2.0
# The first slice header follows the parameter sets and the SEI within this many packets.
_HEADER_PACKET_COUNT = 24
_PES_HEADER_SIZE = 9
# These pictures cover the motion history before a loss, and the leading pictures after a key frame.
_MARGIN_PICTURE_COUNT = 16
_MIN_GRADUAL_REFRESH_COUNT = 2


@dataclass
class _KeyFrame:
    start_time: float
    end_time: float
    is_intact: bool


class KeyFrameTracker:
    """A picture is a PES packet. Times are arrival times, but durations come from the timestamps."""

    def __init__(self, codec: str) -> None:
        self.codec, self._parser = codec, PictureHeaderParser(codec)
        self._picture_times: list[float] = []
        self._key_frames: list[_KeyFrame] = []
        self._seconds_since_key_frame = self._max_key_interval = 0.0
        self._last_dts: int | None = None
        self._last_picture_time = self._last_gap_time = -math.inf
        self._gradual_refresh_count = 0
        self._header_packets: list[np.ndarray] = []
        """The first packets of the current picture, if it may be a key frame."""

    @property
    def has_no_splice_point(self) -> bool:
        return (
            self._gradual_refresh_count >= _MIN_GRADUAL_REFRESH_COUNT
            or self._seconds_since_key_frame > MAX_GOP_SECONDS
        )

    @property
    def gop_seconds(self) -> float:
        """The longest key frame interval so far, including the current one."""
        if self.has_no_splice_point:
            return 0
        return max(self._max_key_interval, self._seconds_since_key_frame)

    def is_active_at(self, time: float) -> bool:
        return self._last_picture_time > time - _MAX_PICTURE_SECONDS

    def add_packets(self, packets: np.ndarray, times: np.ndarray, gap_times: list[float]) -> None:
        """Add packets of this PID. `gap_times` has the time of each one that follows a loss."""
        starts = np.flatnonzero(packets[:, 1] & 0x40).tolist()
        dts_values = iter(read_dts_values(packets[starts]).tolist())
        for start, stop in zip([0, *starts], [*starts, len(packets)], strict=True):
            if start == stop:
                continue
            self._last_gap_time = max(
                [self._last_gap_time, *(time for time in gap_times if time <= times[start])]
            )
            is_candidate = bool(self._header_packets)
            if packets[start, 1] & 0x40:
                self._start_picture(float(times[start]), next(dts_values))
                packet = packets[start].tobytes()
                has_random_access_indicator = packet[3] & 0x20 and packet[4] and packet[5] & 0x40
                is_candidate = bool(
                    has_random_access_indicator or self._parser.syntax.key_frame_pattern.search(packet)
                )
            if is_candidate:
                self._header_packets += list(
                    packets[start:stop][: _HEADER_PACKET_COUNT - len(self._header_packets)]
                )
        self._last_gap_time = max([self._last_gap_time, *gap_times])

    def _start_picture(self, time: float, dts: int) -> None:
        if self._header_packets:
            self._classify_picture(np.array(self._header_packets), time)
            self._header_packets = []
        if dts != NO_TIMESTAMP:
            seconds = (
                0 if self._last_dts is None else compute_pts_delta(dts, self._last_dts) / TICKS_PER_SECOND
            )
            self._last_dts = dts
        else:
            seconds = time - self._last_picture_time if self._last_dts is None else 0
        # An outage or a discontinuity is not part of a GOP.
        self._seconds_since_key_frame += seconds if abs(seconds) <= _MAX_PICTURE_SECONDS else 0
        self._picture_times.append(time)
        self._last_picture_time = time

    def _classify_picture(self, packets: np.ndarray, end_time: float) -> None:
        pes = b"".join(
            packet[offset:].tobytes()
            for packet, offset in zip(packets, read_payload_offsets(packets), strict=True)
        )
        header = self._parser.parse(pes[_PES_HEADER_SIZE + sum(pes[8:9]) :])
        if header is None or header.recovery_frame_count is None:
            return
        if header.recovery_frame_count or header.slice_type != "I":
            self._gradual_refresh_count += 1
            return
        time = self._last_picture_time
        self._key_frames.append(_KeyFrame(time, end_time, self._last_gap_time <= time))
        self._max_key_interval = max(
            self._max_key_interval, min(self._seconds_since_key_frame, MAX_GOP_SECONDS)
        )
        self._seconds_since_key_frame, self._gradual_refresh_count = 0, 0

    def find_window_start(self, loss_time: float) -> float | None:
        """Return the time of the key frame from which to decode a loss, or None if none precedes it."""
        index = bisect_left(self._picture_times, loss_time) - _MARGIN_PICTURE_COUNT
        max_time = self._picture_times[index] if index >= 0 else -math.inf
        preceding = [key for key in self._key_frames if key.start_time <= loss_time]
        candidates = [key for key in preceding if key.is_intact and key.start_time <= max_time]
        return next((key.start_time for key in (*candidates[-1:], *preceding[:1])), None)

    def find_window_end(self, loss_time: float) -> float:
        """Return a time after the intact key frame that follows a loss, or infinity until it arrives."""
        key = next((key for key in self._key_frames if key.is_intact and key.end_time > loss_time), None)
        if key is None:
            return math.inf
        index = bisect_right(self._picture_times, key.start_time) + _MARGIN_PICTURE_COUNT
        return self._picture_times[index] if index < len(self._picture_times) else math.inf

    def trim(self, time: float) -> None:
        del self._picture_times[: bisect_left(self._picture_times, time)]
        self._key_frames = [key for key in self._key_frames if key.start_time >= time]
