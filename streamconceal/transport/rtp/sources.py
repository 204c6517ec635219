"""Select one source when several senders or SSRCs send RTP to the same port."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from streamconceal.transport.rtp.packets import SEQUENCE_PERIOD, RtpPacket
from streamconceal.transport.takeover import TakeoverTimer

_MAX_HANDOVER_STEP = 500
_MAX_CANDIDATES, _MAX_CANDIDATE_PACKETS = 8, 8192

TimedPacket = tuple[RtpPacket, float]
"""A packet and its arrival time."""


@dataclass
class _Candidate:
    packets: deque[TimedPacket] = field(default_factory=lambda: deque(maxlen=_MAX_CANDIDATE_PACKETS))
    """The packets since the last packet of the selected source."""
    is_concurrent: bool = False
    """Whether the selected source has sent a packet since this source started."""


class SourceSelector:
    """A selector that follows one source until it is silent for `takeover_timeout` seconds.

    A source is a sender address and an SSRC. It is eligible once `is_usable` accepts one of its packets.
    """

    def __init__(self, takeover_timeout: float, is_usable: Callable[[RtpPacket], bool]) -> None:
        self._timer, self._is_usable = TakeoverTimer(takeover_timeout), is_usable
        self._source: tuple[Hashable, int] | None = None
        self._last_sequence = 0
        self._candidates: dict[tuple[Hashable, int], _Candidate] = {}

    def accept_packet(self, sender: Hashable, packet: RtpPacket, now: float) -> bool:
        """Return whether `packet` is from the selected source. Otherwise, retain it for a takeover."""
        source = sender, packet.ssrc
        if source == self._source or self._should_adopt(source, packet):
            self._timer.record_activity(now)
            self._source, self._last_sequence = source, packet.sequence
            for candidate in self._candidates.values():
                candidate.packets.clear()
                candidate.is_concurrent = True
            return True
        if source not in self._candidates and self._source and self._is_usable(packet):
            if len(self._candidates) == _MAX_CANDIDATES:
                del self._candidates[next(iter(self._candidates))]
            self._candidates[source] = _Candidate()
        if source in self._candidates:
            self._candidates[source].packets.append((packet, now))
        return False

    def select_next_source(self, now: float | None) -> list[TimedPacket]:
        """Switch sources if a takeover is due, and return the packets of the new one.

        `now` is None at the end of the input.
        """
        for source, candidate in self._candidates.items():
            if len(candidate.packets) < 2:
                continue
            # The last packets of a concurrent source are not a takeover: that source must keep sending.
            end_time = candidate.packets[-1][1] if candidate.is_concurrent else now
            if end_time is None or self._timer.has_expired(end_time):
                last_packet, arrival_time = candidate.packets[-1]
                self._timer.restart(arrival_time)
                self._source, self._last_sequence = source, last_packet.sequence
                return list(self._candidates.pop(source).packets)
        return []

    def _should_adopt(self, source: tuple[Hashable, int], packet: RtpPacket) -> bool:
        """Return whether `source` is the first source, or the selected source at a new address."""
        if self._source is None:
            return self._is_usable(packet)
        return (
            source not in self._candidates
            and packet.ssrc == self._source[1]
            and 0 < (packet.sequence - self._last_sequence) % SEQUENCE_PERIOD <= _MAX_HANDOVER_STEP
        )
