"""Make the timestamps of a stream acceptable to a muxer."""

import math
from fractions import Fraction

import av
from av.stream import Stream

from streamconceal.encode.encoder import TIME_BASE
from streamconceal.libav.rationals import to_fraction
from streamconceal.mux.container.stream_selection import get_codec_name

_MAX_DELAY_SECONDS, _MAX_DURATION_SECONDS = 60, 6 * 3600
_MAX_FRAME_RATE = 1000
# A smaller step may round to zero in the container's time base.
MIN_DTS_STEP = Fraction(1, 1000)
_TS_START_OFFSET, _DEFAULT_FRAME_PERIOD = Fraction(1), Fraction(1, 25)


def get_frame_rate(stream: av.VideoStream) -> Fraction:
    """Return the first plausible frame rate. FFmpeg derives some of its estimates from a few timestamps."""
    rates = filter(None, map(to_fraction, (stream.average_rate, stream.codec_rate, stream.guessed_rate)))
    return next((rate for rate in rates if rate <= _MAX_FRAME_RATE), 1 / _DEFAULT_FRAME_PERIOD)


def _rescale_timestamps(packet: av.Packet) -> None:
    scale = (to_fraction(packet.time_base) or TIME_BASE) / TIME_BASE
    timestamps = (packet.pts, packet.dts, packet.duration)
    packet.pts, packet.dts, packet.duration = (
        timestamp and round(timestamp * scale) for timestamp in timestamps
    )
    packet.time_base = TIME_BASE


class TimestampRepairer:
    def __init__(self, stream: Stream, muxer: str) -> None:
        self._stream = stream
        self._last_dts: Fraction | None = None
        # In a transport stream, the first DTS and PCR precede the first PTS.
        self._start_offset = _TS_START_OFFSET if muxer == "mpegts" else Fraction(0)

    def repair_packet(self, packet: av.Packet) -> bool:
        """Give `packet` a PTS and an increasing DTS, as muxers require. Return False to drop it."""
        source, min_step = self._stream, MIN_DTS_STEP
        if source.disposition & av.stream.Disposition.attached_pic:
            packet.pts = packet.dts = 0
        if get_codec_name(source) == "truehd":
            # TrueHD frames are shorter than Matroska's 1 ms resolution, so some have equal timestamps.
            min_step = MIN_DTS_STEP / 8
            _rescale_timestamps(packet)
        time_base, last_dts = to_fraction(packet.time_base) or TIME_BASE, self._last_dts
        # A corrupt frame rate can give a duration of years, which MP4 cannot store.
        if not 0 <= (packet.duration or 0) * time_base < _MAX_DURATION_SECONDS:
            packet.duration = round(_DEFAULT_FRAME_PERIOD / time_base)
        if not packet.duration and isinstance(source, av.VideoStream):
            # MP4 does not present a last frame that has no duration.
            packet.duration = round(1 / (get_frame_rate(source) * time_base))
        shift = round(self._start_offset / time_base)
        pts, dts = (
            None if timestamp is None else timestamp + shift for timestamp in (packet.pts, packet.dts)
        )
        if dts is None and last_dts is None:
            if pts is None:
                return False
            reorder_depth = getattr(source.codec_context, "reorder_depth", 0)
            dts = pts - reorder_depth * (packet.duration or round(_DEFAULT_FRAME_PERIOD / time_base))
        min_dts = None if last_dts is None else math.ceil((last_dts + min_step) / time_base)
        if dts is None:
            dts = round((last_dts or 0) / time_base) + (packet.duration or 0)
            dts = dts if pts is None else min(dts, pts)
        if min_dts is not None and dts < min_dts:
            dts = min_dts
        is_plausible = pts is not None and 0 <= (pts - dts) * time_base < _MAX_DELAY_SECONDS
        packet.pts, packet.dts = pts if is_plausible else dts, dts
        self._last_dts = dts * time_base
        return True
