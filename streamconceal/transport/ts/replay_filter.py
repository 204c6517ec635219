"""Remove the packets of the replays that the TS index found."""

from collections.abc import Iterable, Iterator

import numpy as np

from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import TS_PACKET_SIZE, Loss, LossCause
from streamconceal.transport.ts.packets import PacketBatch, read_pids


def _filter_batch(declared_losses: DeclaredLosses, batch: PacketBatch) -> Iterator[PacketBatch | Loss]:
    packets, offsets, zero_fill_offset = batch
    replays = declared_losses.find_replays(int(offsets[0]), int(offsets[-1]))
    pids, is_retained = read_pids(packets), np.ones(len(packets), bool)
    for replay in replays:
        is_replayed = (offsets >= replay.start) & (offsets < replay.end)
        for pid, (start, end) in replay.bounds_by_pid.items():
            is_replayed = np.where(pids == pid, (offsets >= start) & (offsets < end), is_replayed)
        is_retained &= ~is_replayed
    for replay in replays:
        if offsets[0] <= replay.start <= offsets[-1]:
            is_earlier = is_retained & (offsets < replay.start)
            yield PacketBatch(packets[is_earlier], offsets[is_earlier])
            yield Loss(LossCause.REPLAY, replay.start, replay.end - replay.start)
            is_retained &= ~is_earlier
    yield PacketBatch(
        packets[is_retained], offsets[is_retained], zero_fill_offset if is_retained[-1] else TS_PACKET_SIZE
    )


def drop_replayed_packets(
    declared_losses: DeclaredLosses, events: Iterable[PacketBatch | Loss]
) -> Iterator[PacketBatch | Loss]:
    """Replace the packets and the losses inside each replay with one loss."""
    for event in events:
        if isinstance(event, Loss):
            replays = declared_losses.find_replays(event.offset, event.offset)
            if not any(replay.start < event.offset < replay.end for replay in replays):
                yield event
        elif len(event.packets):
            yield from _filter_batch(declared_losses, event)
