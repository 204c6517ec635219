"""Assemble the PES packets and sections of a programme's non-video PIDs, and its service information.

Of a damaged audio PES packet, the intact frames are kept. Other incomplete units are dropped.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter

import numpy as np

from streamconceal.bitstream.bits import START_CODE
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE
from streamconceal.transport.timestamps import TimestampUnwrapper, compute_pts_delta
from streamconceal.transport.ts.audio_recovery import AudioRecovery
from streamconceal.transport.ts.continuity import ContinuityChecker
from streamconceal.transport.ts.descriptors import get_audio_codec
from streamconceal.transport.ts.packets import PacketBatch, read_payload_offsets, read_pids
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType, classify_pid, read_pts
from streamconceal.transport.ts.psi import Programme, SectionAssembler
from streamconceal.transport.ts.service_information import SERVICE_INFORMATION_PIDS, filter_section

_MAX_PES_BYTES = 4 << 20
_MAX_SKEW_TICKS = 10 * TICKS_PER_SECOND
_PES_LENGTH_END = 6


@dataclass
class _PartialPes:
    follows_gap: bool
    data: bytearray = field(default_factory=bytearray)
    gap_offsets: list[int] = field(default_factory=list)
    """The offsets in `data` at which packets are missing. The offset 0 means that the header was lost."""

    @property
    def declared_size(self) -> int | None:
        length = int.from_bytes(self.data[4:_PES_LENGTH_END])
        return _PES_LENGTH_END + length if length else None


class PayloadAssembler:
    def __init__(self, programme: Programme, unwrapper: TimestampUnwrapper) -> None:
        self.programme, self._unwrapper = programme, unwrapper
        self._section_assembler = SectionAssembler()
        # These differ from the demuxer's checkers: a scrambled packet counts as lost here.
        self._continuity_checkers: defaultdict[int, ContinuityChecker] = defaultdict(ContinuityChecker)
        self._partial_pes: dict[int, _PartialPes] = {}
        self._audio_recoveries: dict[int, AudioRecovery] = {}
        self._update_audio_recoveries()
        self.reference_pts = 0
        """The latest timestamp of the programme's video or audio."""

    def feed(
        self, batch: PacketBatch, programme: Programme | None
    ) -> Iterator[tuple[int, PayloadUnit | Programme]]:
        """Yield `programme`, the latest PMT at the end of `batch`, if it changed, and the completed units.

        Each has the input offset of the packet that completes it, in increasing order.
        """
        if programme and self._is_update(programme):
            self.programme = programme
            self._partial_pes = {
                pid: pes for pid, pes in self._partial_pes.items() if pid in programme.stream_types
            }
            self._update_audio_recoveries()
            yield 0, programme
        is_intact = batch.zero_fill_offset == TS_PACKET_SIZE
        yield from sorted(
            self._read_batch(batch if is_intact else _drop_last_packet(batch)), key=itemgetter(0)
        )

    def finish(self) -> Iterator[PayloadUnit]:
        """Yield the intact frames of the incomplete audio PES packets."""
        for pid, recovery in self._audio_recoveries.items():
            if pes := self._partial_pes.pop(pid, None):
                yield from self._finish_pes(pid, pes, is_intact=False)
            yield from recovery.finish()

    def _is_update(self, programme: Programme) -> bool:
        """Return whether `programme` has changed. One without the video PID belongs to another sender."""
        assert self.programme.video
        return (
            programme.video is not None
            and self.programme.video[0] in programme.stream_types
            and vars(programme) != vars(self.programme)
        )

    def _update_audio_recoveries(self) -> None:
        previous, self._audio_recoveries = self._audio_recoveries, {}
        for pid in self.programme.stream_types:
            if codec := get_audio_codec(self.programme, pid):
                is_unchanged = pid in previous and previous[pid].codec == codec
                self._audio_recoveries[pid] = previous[pid] if is_unchanged else AudioRecovery(pid, codec)

    def _read_batch(self, batch: PacketBatch) -> Iterator[tuple[int, PayloadUnit]]:
        assert self.programme.video
        packets = batch.packets
        # Select unscrambled packets that have a payload and no error indicator.
        pids = np.where((packets[:, 1] < 0x80) & (packets[:, 3] & 0xD0 == 0x10), read_pids(packets), -1)
        selected_pids = {*self.programme.stream_types, *SERVICE_INFORMATION_PIDS}
        for pid in selected_pids & set(pids.tolist()) - {self.programme.video[0], self.programme.pmt_pid}:
            indices = np.flatnonzero(pids == pid)
            pid_packets, offsets = packets[indices], batch.offsets[indices]
            continuity = self._continuity_checkers[pid].check(packets, indices, pid_packets, offsets)
            for index, start in enumerate(read_payload_offsets(pid_packets).tolist()):
                if continuity.is_duplicate[index]:
                    continue
                packet, follows_gap = pid_packets[index], bool(continuity.missing_counts[index])
                for unit in self._add_payload(
                    pid, packet[start:].tobytes(), bool(packet[1] & 0x40), follows_gap
                ):
                    yield int(offsets[index]), unit

    def _add_payload(
        self, pid: int, payload: bytes, payload_unit_start: bool, follows_gap: bool
    ) -> Iterator[PayloadUnit]:
        if payload_unit_start:
            if pes := self._partial_pes.pop(pid, None):
                is_intact = not (pes.declared_size or pes.gap_offsets or follows_gap)
                yield from self._finish_pes(pid, pes, is_intact=is_intact)
            if payload.startswith(START_CODE) and pid in self.programme.stream_types:
                self._partial_pes[pid] = _PartialPes(follows_gap)
        elif follows_gap and pid in self._audio_recoveries:
            pes = self._partial_pes.setdefault(pid, _PartialPes(follows_gap))
            pes.gap_offsets.append(len(pes.data))
        elif follows_gap:
            self._partial_pes.pop(pid, None)
        if not (pes := self._partial_pes.get(pid)):
            yield from self._add_section_payload(pid, payload, payload_unit_start)
            return
        pes.data += payload
        if not pes.gap_offsets and (size := pes.declared_size) and size <= len(pes.data):
            del self._partial_pes[pid], pes.data[size:]
            yield from self._finish_pes(pid, pes, is_intact=True)
        elif len(pes.data) + len(pes.gap_offsets) > _MAX_PES_BYTES:
            del self._partial_pes[pid]

    def _add_section_payload(
        self, pid: int, payload: bytes, payload_unit_start: bool
    ) -> Iterator[PayloadUnit]:
        for section in self._section_assembler.feed(pid, payload, payload_unit_start):
            is_stream = pid in self.programme.stream_types
            if data := section if is_stream else filter_section(pid, section, self.programme.number):
                yield PayloadUnit(pid, PayloadUnitType.SECTION, data, None, self._unwrapper.offset)

    def _finish_pes(self, pid: int, pes: _PartialPes, *, is_intact: bool) -> Iterator[PayloadUnit]:
        data, recovery = bytes(pes.data), self._audio_recoveries.get(pid)
        if recovery is None or len(data) < _PES_LENGTH_END:
            yield from [self._build_pes_unit(pid, data)] if is_intact else ()
        elif is_intact:
            yield from recovery.add_intact(self._build_pes_unit(pid, data), follows_gap=pes.follows_gap)
        else:
            head, *later_runs = (data[start:end] for start, end in pairwise([0, *pes.gap_offsets, len(data)]))
            head_unit = self._build_pes_unit(pid, head) if len(head) >= _PES_LENGTH_END else None
            yield from recovery.add_damaged(head_unit, later_runs, follows_gap=pes.follows_gap)

    def _build_pes_unit(self, pid: int, pes: bytes) -> PayloadUnit:
        unit_type, timestamp = classify_pid(self.programme, pid), read_pts(pes)
        if timestamp is None:
            return PayloadUnit(pid, unit_type, pes)
        if unit_type == PayloadUnitType.AUDIO:
            pts = self.reference_pts = self._unwrapper.unwrap(pid, timestamp)
            return PayloadUnit(pid, unit_type, pes, pts, pts - timestamp)
        # Teletext often uses an independent clock, which must not affect the programme's timeline.
        skew = compute_pts_delta(timestamp + self._unwrapper.offset, self.reference_pts)
        return PayloadUnit(
            pid,
            unit_type,
            pes,
            self.reference_pts + skew if abs(skew) < _MAX_SKEW_TICKS else None,
            self._unwrapper.offset,
        )


def _drop_last_packet(batch: PacketBatch) -> PacketBatch:
    return PacketBatch(batch.packets[:-1], batch.offsets[:-1])
