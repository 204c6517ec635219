"""Encoder configurations that fit the capacity of the input's multiplex."""

from streamconceal.encode import presets
from streamconceal.encode.presets import EncoderConfig
from streamconceal.mux.ts.packet_schedule import PacketSchedule
from streamconceal.splice.span import Span
from streamconceal.transport.tracks import Track, TsTrack


class EncoderConfigurator:
    def __init__(self, schedule: PacketSchedule | None, video_count: int) -> None:
        """`schedule` is None unless the input is a transport stream."""
        self._schedule, self._video_count = schedule, video_count

    def build_span_config(self, track: Track, span: Span) -> EncoderConfig:
        header = span.segment.coded_frames[span.first_index].header
        config = presets.build_span_config(track.codec, header, len(span.display_range))
        start, end = span.get_offset(span.first_index) or 0, span.get_offset(span.resume_index)
        return self.limit_bit_rate(config, track, start, end)

    def limit_bit_rate(
        self, config: EncoderConfig, track: Track, start: int = 0, end: int | None = None
    ) -> EncoderConfig:
        if self._schedule is None:
            return config
        assert isinstance(track, TsTrack)
        return presets.limit_bit_rate(
            config,
            self._schedule.compute_available_bit_rate(
                {part.pid for part in track.parts}, *track.clamp_range(start, end), self._video_count
            ),
        )
