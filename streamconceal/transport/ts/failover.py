"""Detect the packet at which another sender's transport stream replaces the selected programme."""

from streamconceal.transport.ts.demuxer import parse_psi_packets
from streamconceal.transport.ts.packets import PacketBatch, PacketFramer
from streamconceal.transport.ts.psi import Programme, PsiParser


class FailoverDetector:
    """Reports a PMT that replaces the video PID, and a PAT that no longer lists the programme.

    The new stream shares no timestamps, continuity counters or reference pictures with the previous one.
    """

    def __init__(self, stride: int, programme_number: int) -> None:
        self._framer, self._psi_parser = PacketFramer(stride), PsiParser()
        self._programme_number = programme_number
        self.programme: Programme | None = None
        """The last version of the programme that has video and precedes a failover."""

    def find_failover(self, chunk: bytes) -> int | None:
        """Return the offset in `chunk` from which the data belongs to the new stream, or None."""
        chunk_offset = self._framer.end_offset
        for batch in self._framer.feed(chunk):
            if not isinstance(batch, PacketBatch):
                continue
            for index in parse_psi_packets(self._psi_parser, batch):
                if self._is_replaced():
                    return max(int(batch.offsets[index]) - chunk_offset, 0)
                if (programme := self._psi_parser.programmes.get(self._programme_number)) and programme.video:
                    self.programme = programme
            if self._is_replaced():
                return max(int(batch.offsets[-1]) - chunk_offset, 0)
        return None

    def _is_replaced(self) -> bool:
        if not self.programme or not self.programme.video:
            return False
        latest = self._psi_parser.programmes[self._programme_number]
        return not self._psi_parser.is_in_pat(latest.number) or (
            latest.video is not None and self.programme.video[0] not in latest.stream_types
        )
