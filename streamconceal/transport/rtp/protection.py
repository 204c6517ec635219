"""The redundancy that protects an RTP session, and the delay in which it must arrive."""

from collections.abc import Mapping
from dataclasses import dataclass, field

BACKUP_PATH = 8
"""From this `Datagram.path` on, packets are used only after they prove to be copies of a lower path's."""
# SMPTE 2022-7 allows 450 ms of skew between the paths of a class C receiver.
_DEFAULT_DELAY_SECONDS = 0.5
MAX_AUTOMATIC_DELAY_SECONDS = 4.0
_FEC_WAIT_SECONDS = 0.5
_BITRATE_MARGIN = 1.5


@dataclass(frozen=True)
class Protection:
    has_fec: bool = False
    retransmission_types: Mapping[tuple[int, int], int | None] = field(default_factory=dict)
    """The original payload type, by stream index and retransmission payload type; None if unknown."""
    duplicate_ssrcs: frozenset[int] = frozenset()
    """The sources that are a second path although they share the port of the first."""


class RecoveryDelay:
    """The constant time for which all streams of a session are buffered, so that output timing is smooth.

    A gap whose parity packets are not sent yet waits for `fec_wait_seconds` more. If `max_seconds` is given,
    the delay has that value until `fit_to_matrix` reduces it.
    """

    def __init__(self, seconds: float, fec_wait_seconds: float = 0, max_seconds: float | None = None) -> None:
        self._min_seconds, self.fec_wait_seconds = seconds, fec_wait_seconds
        self.seconds, self.is_final = max_seconds or seconds, max_seconds is None

    @classmethod
    def from_live_option(cls, seconds: float | None, protection: Protection) -> "RecoveryDelay":
        """Return a fixed delay of `seconds` or, for None, the automatic delay."""
        if seconds is not None:
            return cls(seconds)
        if protection.has_fec:
            return cls(_DEFAULT_DELAY_SECONDS, _FEC_WAIT_SECONDS, MAX_AUTOMATIC_DELAY_SECONDS)
        return cls(_DEFAULT_DELAY_SECONDS)

    def fit_to_matrix(self, span_seconds: float) -> None:
        """Set the delay from the time that the first FEC matrix and its parity packets took to arrive."""
        self.seconds = min(max(self._min_seconds, _BITRATE_MARGIN * span_seconds), self.seconds)
        self.is_final = True
