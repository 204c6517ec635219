"""Recover the intact frames of damaged audio PES packets in a live stream."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from streamconceal.transport.audio_parser import AudioFrame, AudioParser
from streamconceal.transport.model import Fragment
from streamconceal.transport.ts.packetizer import build_pes_packet
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType

# These values of `Fragment.offset` show from which PES packets the bytes of a parsed frame come.
_PRECEDING, _DAMAGED, _FOLLOWING = range(3)
# LATM frames need a StreamMuxConfig, which only some PES packets contain.
_LATM_HISTORY_SIZE = 48


class AudioRecovery:
    """The state of one PID. Audio is parsed only from a damaged PES packet until the next intact one."""

    def __init__(self, pid: int, codec: str) -> None:
        self._pid, self.codec = pid, codec
        self._history: deque[PayloadUnit] = deque(maxlen=_LATM_HISTORY_SIZE if codec == "aac_latm" else 1)
        self._parser: AudioParser | None = None
        self._stream_id: int | None = None

    def add_intact(self, unit: PayloadUnit, *, follows_gap: bool) -> Iterator[PayloadUnit]:
        """Yield the recovered frames that needed the PTS of `unit`, and then `unit`."""
        yield from self._feed_parser(unit.payload, _FOLLOWING, unit.pts, follows_gap=follows_gap)
        yield from self.finish()
        self._history.append(unit)
        self._stream_id = unit.data[3]
        yield unit

    def add_damaged(
        self, head: PayloadUnit | None, later_runs: Sequence[bytes], *, follows_gap: bool
    ) -> Iterator[PayloadUnit]:
        """Yield one unit per intact frame of a PES packet.

        `head` is its part before the first gap, or None if its header was lost. A gap precedes each of
        `later_runs`.
        """
        if self._parser is None:
            self._parser = AudioParser(self.codec)
            for unit in self._history:
                yield from self._feed_parser(unit.payload, _PRECEDING, unit.pts, follows_gap=False)
        if head:
            self._stream_id = head.data[3]
            yield from self._feed_parser(head.payload, _DAMAGED, head.pts, follows_gap=follows_gap)
        for run in later_runs:
            yield from self._feed_parser(run, _DAMAGED, None, follows_gap=True)

    def finish(self) -> Iterator[PayloadUnit]:
        parser, self._parser = self._parser, None
        return self._build_units(parser.finish() if parser else ())

    def _feed_parser(
        self, data: bytes, origin: int, pts: int | None, *, follows_gap: bool
    ) -> Iterator[PayloadUnit]:
        fragment = Fragment(
            self._pid, self.codec, data, origin, pts, payload_unit_start=True, follows_gap=follows_gap
        )
        return self._build_units(self._parser.feed(fragment) if self._parser else ())

    def _build_units(self, frames: Iterable[AudioFrame]) -> Iterator[PayloadUnit]:
        for frame in frames:
            origins, pts = (frame.start.pes_offset, frame.end.pes_offset), round(frame.pts)
            # The intact PES packets are forwarded unchanged, including their parts of a frame.
            if origins == (_PRECEDING, _DAMAGED):
                yield from self._build_unit(frame.data[-frame.end.byte_index :], None)
            elif origins == (_DAMAGED, _FOLLOWING):
                yield from self._build_unit(frame.data[: -frame.end.byte_index], pts)
            elif origins == (_DAMAGED, _DAMAGED):
                yield from self._build_unit(frame.data, pts)

    def _build_unit(self, payload: bytes, pts: int | None) -> Iterator[PayloadUnit]:
        if self._stream_id is not None:
            pes = build_pes_packet(self._stream_id, payload, pts)
            yield PayloadUnit(self._pid, PayloadUnitType.AUDIO, pes, pts)
