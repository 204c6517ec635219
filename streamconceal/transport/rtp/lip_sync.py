"""Map the RTP timestamps of an audio stream to the video clock."""

import struct
from typing import NamedTuple

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.rtp.packets import TIMESTAMP_PERIOD

_SENDER_REPORT_TYPE = 200
_SENDER_REPORT_STRUCT = struct.Struct("!xB6xQI")
# Sender reports that differ from the arrival times by more than this indicate a faulty sender clock.
_MAX_CORRECTION_TICKS = 2 * TICKS_PER_SECOND


class TimestampPair(NamedTuple):
    timestamp: int
    seconds: float


def parse_sender_report(rtcp: bytes) -> TimestampPair | None:
    """Parse the sender report at the start of a compound RTCP packet (RFC 3550, 6.4.1), or return None."""
    if len(rtcp) < _SENDER_REPORT_STRUCT.size:
        return None
    packet_type, ntp_timestamp, timestamp = _SENDER_REPORT_STRUCT.unpack_from(rtcp)
    return (
        TimestampPair(timestamp, ntp_timestamp / (1 << 32))
        if packet_type == _SENDER_REPORT_TYPE and ntp_timestamp
        else None
    )


class LipSync:
    """Audio synchronization by sender reports or, until both streams have one, by initial arrival times."""

    def __init__(self, clock_rate: int) -> None:
        self._clock_rate = clock_rate
        self._last_timestamp: int | None = None
        self._sample_count = 0
        self._origin_ticks = 0.0

    def map_to_video_clock(
        self,
        audio: TimestampPair,
        video: TimestampPair,
        reports: tuple[TimestampPair | None, TimestampPair | None],
    ) -> int:
        """Return the time of `audio` in 90 kHz ticks of the video clock.

        `audio` and `video` pair the timestamp of each stream's latest packet with its arrival time. `reports`
        contains the latest sender reports of the audio and the video.
        """
        self._sample_count += (
            0
            if self._last_timestamp is None
            else wrap_difference(audio.timestamp - self._last_timestamp, TIMESTAMP_PERIOD)
        )
        elapsed_ticks = self._sample_count * TICKS_PER_SECOND / self._clock_rate
        arrival_estimate = video.timestamp + (audio.seconds - video.seconds) * TICKS_PER_SECOND
        if (
            self._last_timestamp is None
            or abs(self._origin_ticks + elapsed_ticks - arrival_estimate) > _MAX_CORRECTION_TICKS
        ):
            self._origin_ticks = arrival_estimate - elapsed_ticks
        self._last_timestamp = audio.timestamp
        if reports[0] and reports[1]:
            offset_seconds = _compute_ntp_seconds(audio, reports[0], self._clock_rate) - _compute_ntp_seconds(
                video, reports[1], TICKS_PER_SECOND
            )
            report_estimate = video.timestamp + offset_seconds * TICKS_PER_SECOND
            # Ignore the jitter of the reports, because every correction causes an audible click.
            exceeds_jitter = abs(report_estimate - self._origin_ticks - elapsed_ticks) > TICKS_PER_SECOND / 50
            if exceeds_jitter and abs(report_estimate - arrival_estimate) < _MAX_CORRECTION_TICKS:
                self._origin_ticks = report_estimate - elapsed_ticks
        return round(self._origin_ticks + elapsed_ticks)


def _compute_ntp_seconds(packet: TimestampPair, report: TimestampPair, clock_rate: int) -> float:
    return (
        report.seconds + wrap_difference(packet.timestamp - report.timestamp, TIMESTAMP_PERIOD) / clock_rate
    )
