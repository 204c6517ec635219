"""Demultiplex a transport stream into the fragments of one PID and the losses of all PIDs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import TS_PACKET_SIZE, Fragment, Loss, LossCause
from streamconceal.transport.timestamps import TimestampUnwrapper
from streamconceal.transport.ts.continuity import ContinuityChecker, has_discontinuity_indicator
from streamconceal.transport.ts.packetizer import NULL_PID
from streamconceal.transport.ts.packets import PacketBatch, PacketFramer, read_payload_offsets, read_pids
from streamconceal.transport.ts.pes import PesReader
from streamconceal.transport.ts.psi import PsiParser
from streamconceal.transport.ts.replay_filter import drop_replayed_packets

_COUNTER_PERIOD = 16
_COLUMNS = np.arange(TS_PACKET_SIZE)


def drop_declared_packets(
    declared_losses: DeclaredLosses, events: Iterable[PacketBatch | Loss], stride: int
) -> Iterator[PacketBatch | Loss]:
    """Drop the packets of each declared byte range and each replay, and yield a loss for them."""
    events = _drop_listed_ranges(declared_losses, events, stride)
    return drop_replayed_packets(declared_losses, events) if declared_losses.replays else events


def _drop_listed_ranges(
    declared_losses: DeclaredLosses, events: Iterable[PacketBatch | Loss], stride: int
) -> Iterator[PacketBatch | Loss]:
    for event in events:
        if isinstance(event, Loss):
            yield event
            continue
        packets, offsets, zero_fill_offset = event
        start, next_index = int(offsets[0]), 0
        for loss in declared_losses.find_overlapping(start, int(offsets[-1]) + stride):
            first = max(int(np.searchsorted(offsets + TS_PACKET_SIZE, loss.offset, side="right")), next_index)
            yield PacketBatch(packets[next_index:first], offsets[next_index:first])
            if loss.offset >= start:
                yield loss
            next_index = max(first, int(np.searchsorted(offsets, loss.offset + loss.size)))
        yield PacketBatch(packets[next_index:], offsets[next_index:], zero_fill_offset)


class ValidPackets(NamedTuple):
    """Complete packets without the transport error indicator."""

    packets: np.ndarray
    offsets: np.ndarray
    pids: np.ndarray
    headers: np.ndarray
    """A contiguous copy of the first 8 bytes of each packet, which is much faster to scan."""
    is_duplicate: np.ndarray


def _copy_headers(packets: np.ndarray) -> np.ndarray:
    return packets[:, :8].view(np.uint64).copy().view(np.uint8)


def _detect_changed_packets(packets: np.ndarray, pids: np.ndarray) -> np.ndarray:
    """Return a mask that is False for each PSI packet that repeats the previous packet of its PID.

    Nearly all PSI packets are such repetitions.
    """
    order = np.argsort(pids, kind="stable")
    by_pid = packets[order]
    by_pid[:, 3] &= 0xF0
    is_changed = np.ones(len(packets), bool)
    is_changed[order[1:]] = (by_pid[1:] != by_pid[:-1]).any(axis=1) | (by_pid[1:, 1] & 0x40 == 0)
    return is_changed


def parse_psi_packets(psi_parser: PsiParser, batch: PacketBatch) -> Iterator[int]:
    """Feed `psi_parser`, and yield the index of each packet that changes the PAT or a PMT."""
    packets, headers, next_index = batch.packets, _copy_headers(batch.packets), 0
    pids = np.where(headers[:, 1] & 0x80, -1, read_pids(headers))
    while True:
        pid_count = len(psi_parser.pids)
        indices = np.flatnonzero(np.isin(pids[next_index:], list(psi_parser.pids))) + next_index
        indices = indices[_detect_changed_packets(packets[indices], pids[indices])]
        for index, start in zip(
            indices.tolist(), read_payload_offsets(headers[indices]).tolist(), strict=True
        ):
            packet = packets[index].tobytes()
            if psi_parser.feed(int(pids[index]), packet[start:], bool(packet[1] & 0x40)):
                yield index
            if len(psi_parser.pids) > pid_count:
                next_index = index + 1
                break
        else:
            return


class Demuxer:
    """A push-style demultiplexer. `offset` is the input offset of the first chunk.

    `on_batch` receives each packet batch after its PSI is parsed, so that other PIDs need no second parser.
    """

    def __init__(
        self,
        stride: int,
        programme_number: int | None,
        video: tuple[int, str] | None,
        *,
        declared_losses: DeclaredLosses | None = None,
        offset: int = 0,
        starts_at_packet: bool = False,
        unwrapper: TimestampUnwrapper | None = None,
        on_batch: Callable[[PacketBatch], None] | None = None,
    ) -> None:
        self._stride = stride
        self._programme_number = programme_number
        self._declared_losses = declared_losses or DeclaredLosses()
        self._framer = PacketFramer(stride, offset, starts_at_packet=starts_at_packet)
        self.psi_parser = PsiParser()
        self.unwrapper = unwrapper or TimestampUnwrapper()
        self._on_batch = on_batch
        self._pes_reader = PesReader(*video or (-1, ""), self.unwrapper)
        self._continuity_checkers: defaultdict[int, ContinuityChecker] = defaultdict(ContinuityChecker)
        self._packet_count = self._video_packet_count = 0
        self._pending_loss: Loss | None = None

    def feed(self, chunk: bytes, end: int | None = None) -> Iterator[Fragment | Loss]:
        """Yield the events in `chunk`, ignoring packets at or after the input offset `end`."""
        return (
            event
            for event in self._process_batches(self._framer.feed(chunk), end)
            if not isinstance(event, ValidPackets)
        )

    def finish(self, end: int | None = None) -> Iterator[Fragment | Loss]:
        yield from (
            event
            for event in self._process_batches(self._framer.finish(), end)
            if not isinstance(event, ValidPackets)
        )
        yield from self._flush_pending_loss()

    def scan(self, chunk: bytes | None) -> Iterator[ValidPackets | Loss]:
        """Yield packets and losses instead of fragments. A `chunk` of None marks the end of the input."""
        events = self._process_batches(
            self._framer.finish() if chunk is None else self._framer.feed(chunk), None
        )
        yield from (event for event in events if not isinstance(event, Fragment))
        yield from self._flush_pending_loss() if chunk is None else ()

    def report_gap(self, missing_count: int, payload_size: int) -> Iterator[Fragment | Loss]:
        """Report that `missing_count` RTP packets of `payload_size` bytes are lost at the current offset."""
        yield from self.finish()
        self._framer = PacketFramer(self._stride, self._framer.end_offset)
        yield Loss(LossCause.RTP_SEQUENCE, self._framer.end_offset, packets=missing_count)
        self._check_counter_wrap(missing_count * payload_size)

    def _process_batches(
        self, events: Iterable[PacketBatch | Loss], end: int | None
    ) -> Iterator[Fragment | Loss | ValidPackets]:
        for event in drop_declared_packets(self._declared_losses, events, self._stride):
            if isinstance(event, Loss):
                yield from self._flush_pending_loss()
                yield from self._report_loss(event)
                continue
            if end is not None and (count := np.searchsorted(event.offsets, end)) < len(event.packets):
                event = PacketBatch(event.packets[:count], event.offsets[:count])
            next_index = 0
            for index in parse_psi_packets(self.psi_parser, event):
                programme = self.psi_parser.programmes.get(self._programme_number or -1)
                if programme and programme.video not in (
                    None,
                    (self._pes_reader.pid, self._pes_reader.codec),
                ):
                    assert programme.video is not None
                    yield from self._read_batch(
                        PacketBatch(event.packets[next_index:index], event.offsets[next_index:index])
                    )
                    self._pes_reader, next_index = PesReader(*programme.video, self.unwrapper), index
            yield from self._read_batch(
                PacketBatch(event.packets[next_index:], event.offsets[next_index:], event.zero_fill_offset)
            )
            if self._on_batch:
                self._on_batch(event)

    def _report_loss(self, loss: Loss) -> Iterator[Loss]:
        yield loss
        if loss.cause == LossCause.REPLAY:
            replays = self._declared_losses.find_replays(loss.offset, loss.offset)
            verbatim_pids = next(replay.verbatim_pids for replay in replays if replay.start == loss.offset)
            for pid in self._continuity_checkers.keys() - verbatim_pids:
                del self._continuity_checkers[pid]
            return
        if not loss.size:
            if loss.cause in (LossCause.LISTED, LossCause.RTP_SEQUENCE) or loss.pid == self._pes_reader.pid:
                self._pes_reader.mark_gap()
            else:
                self._pes_reader.mark_suspected_gap(loss.offset)
        self._check_counter_wrap(loss.size)

    def _check_counter_wrap(self, size: int) -> None:
        """Mark a video gap if a loss of `size` bytes may have wrapped the video's continuity counter."""
        video_fraction = self._video_packet_count / max(self._packet_count, 1)
        packet_count = -(-size // self._stride)
        if packet_count >= _COUNTER_PERIOD and packet_count * video_fraction >= _COUNTER_PERIOD / 2:
            self._pes_reader.mark_gap()

    def _flush_pending_loss(self) -> Iterator[Loss]:
        if self._pending_loss:
            loss, self._pending_loss = self._pending_loss, None
            yield from self._report_loss(loss)

    def _read_batch(self, batch: PacketBatch) -> Iterator[Fragment | Loss | ValidPackets]:
        """Split `batch` into runs of valid packets, packets with the error indicator, and scrambled video."""
        packets, offsets, zero_fill_offset = batch
        if not len(packets):
            return
        headers = _copy_headers(packets)
        is_scrambled = (headers[:, 3] >= 0x80) & (read_pids(headers) == self._pes_reader.pid)
        state = np.where(headers[:, 1] & 0x80, 1, 2 * is_scrambled)
        for start, end in pairwise([0, *np.flatnonzero(np.diff(state)) + 1, len(packets)]):
            cause = (None, LossCause.ERROR_BIT, LossCause.SCRAMBLED)[state[start]]
            if self._pending_loss and self._pending_loss.cause != cause:
                yield from self._flush_pending_loss()
            if cause is None:
                run_zero_fill_offset = zero_fill_offset if end == len(packets) else TS_PACKET_SIZE
                yield from self._read_valid_packets(
                    PacketBatch(packets[start:end], offsets[start:end], run_zero_fill_offset)
                )
            else:
                run = self._pending_loss or Loss(cause, int(offsets[start]))
                self._pending_loss = Loss(cause, run.offset, run.size + int(end - start) * self._stride)

    def _read_valid_packets(self, batch: PacketBatch) -> Iterator[Fragment | Loss | ValidPackets]:
        packets, offsets, zero_fill_offset = batch
        if zero_fill_offset < 4:
            return
        headers = _copy_headers(packets)
        pids, is_duplicate = read_pids(headers), np.zeros(len(packets), bool)
        self._packet_count += len(packets)
        self._video_packet_count += int(np.count_nonzero(pids == self._pes_reader.pid))
        is_counted = ((headers[:, 3] & 0x10 != 0) | has_discontinuity_indicator(headers)) & (pids != NULL_PID)
        # Each step is (offset, priority, loss or payload). Sorting restores the input order.
        steps: list[tuple[int, int, Loss | tuple[bytes, bool]]] = []
        suspected_gap_offsets: dict[int, int] = {}
        for pid in np.flatnonzero(np.bincount(pids[is_counted])).tolist():
            indices = np.flatnonzero(is_counted & (pids == pid))
            pid_offsets = offsets[indices]
            continuity = self._continuity_checkers[pid].check(packets, indices, headers[indices], pid_offsets)
            is_duplicate[indices] = continuity.is_duplicate
            for index in np.flatnonzero(continuity.missing_counts):
                loss = Loss(
                    LossCause.CONTINUITY,
                    int(pid_offsets[index]),
                    0,
                    pid,
                    int(continuity.missing_counts[index]),
                )
                steps.append((loss.offset, 0, loss))
                suspected_gap_offsets[loss.offset] = int(continuity.previous_offsets[index])
            if pid == self._pes_reader.pid:
                runs = _iter_payload_runs(
                    packets[indices], continuity.missing_counts, continuity.is_duplicate, zero_fill_offset
                )
                steps += [(int(pid_offsets[index]), 1, run) for index, run in runs]
        for offset, _, step in sorted(steps, key=lambda step: step[:2]):
            if not isinstance(step, Loss):
                yield from self._pes_reader.add_payload(step[0], offset, payload_unit_start=step[1])
                continue
            yield step
            if step.pid == self._pes_reader.pid:
                self._pes_reader.mark_gap()
            else:
                self._pes_reader.mark_suspected_gap(suspected_gap_offsets[offset])
        if zero_fill_offset == TS_PACKET_SIZE:
            yield ValidPackets(packets, offsets, pids, headers, is_duplicate)
        elif pids[-1] == self._pes_reader.pid:
            self._pes_reader.mark_gap()


def _iter_payload_runs(
    packets: np.ndarray, missing_counts: np.ndarray, is_duplicate: np.ndarray, end: int
) -> Iterator[tuple[int, tuple[bytes, bool]]]:
    """Join one PID's payloads into runs that start at a PES header or a gap.

    Yield the index of each run's first packet, with the run's bytes and whether it starts a PES packet.
    """
    is_empty = is_duplicate | (packets[:, 3] & 0x10 == 0)
    payload_offsets = np.where(is_empty, end, np.minimum(read_payload_offsets(packets), end))
    payload = packets[:, :end][_COLUMNS[:end] >= payload_offsets[:, None]].tobytes()
    positions = np.concatenate([[0], np.cumsum(end - payload_offsets)])
    begins_pes = (packets[:, 1] & 0x40 != 0) & ~is_empty
    for first, last in pairwise(
        [0, *np.flatnonzero((begins_pes | (missing_counts > 0))[1:]) + 1, len(packets)]
    ):
        yield first, (payload[positions[first] : positions[last]], bool(begins_pes[first]))
