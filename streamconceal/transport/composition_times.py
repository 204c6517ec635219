"""Derive presentation times for an MP4 video track that has B pictures but no composition offset table."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import av

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.bitstream.model import PictureHeader

_MAX_REORDER_DEPTH = 16
_MIN_DECODING_DELAY = 2
"""The reorder depth of a B pyramid, which FFmpeg may not have seen when it probed the stream."""


@dataclass(eq=False)
class _PendingPacket:
    packet: av.Packet
    order: tuple[int, int] | None
    """The number of POC resets and the POC, or None if the picture header is lost."""


class CompositionTimeDeriver:
    """Assign the decoding times of a track, in increasing order, to its pictures in display order."""

    def __init__(self, parse_header: Callable[[av.Packet], PictureHeader | None], reorder_depth: int) -> None:
        self._parse_header, self._delay = parse_header, max(reorder_depth, _MIN_DECODING_DELAY)
        self._queue: deque[_PendingPacket] = deque()
        self._untimed: list[_PendingPacket] = []
        self._times: deque[int] = deque()
        self._assigned_times: dict[_PendingPacket, int] = {}
        self._delayed_dts: deque[int] = deque()
        self._base_order = self._last_order = (0, 0)
        self._has_offsets = False

    def _compute_order(self, packet: av.Packet) -> tuple[int, int] | None:
        if (header := self._parse_header(packet)) is None:
            return None
        reset_count, base_poc = self._base_order
        order = reset_count, base_poc + wrap_difference(header.poc_lsb - base_poc, header.max_poc_lsb)
        if header.resets_poc:
            order = reset_count + 1, header.poc_lsb
        if header.is_poc_base or header.resets_poc:
            self._base_order = order
        return order

    def _assign_next_time(self) -> None:
        orders = sorted(pending.order for pending in self._untimed if pending.order)
        step = min(
            filter(None, (abs(later[1] - earlier[1]) for earlier, later in pairwise(orders))), default=1
        )
        next_order = self._last_order[0], self._last_order[1] + step
        candidates = self._untimed
        if orders:
            # A picture without a header fills the first gap in the POCs that it can have caused.
            index = next(index for index, pending in enumerate(candidates) if pending.order == orders[0])
            nearby = candidates[: index + self._delay + 1] if orders[0] > next_order else []
            candidates = [*(pending for pending in nearby if pending.order is None), candidates[index]]
        selected = candidates[0]
        self._last_order = selected.order or next_order
        self._untimed.remove(selected)
        self._assigned_times[selected] = self._times.popleft()

    def _pop_timed_packets(self) -> Iterator[av.Packet]:
        while self._queue and self._queue[0] in self._assigned_times:
            pending = self._queue.popleft()
            packet, dts = pending.packet, pending.packet.dts or 0
            if not self._delayed_dts:
                self._delayed_dts += (
                    dts - count * (packet.duration or 1) for count in range(self._delay, 0, -1)
                )
            self._delayed_dts.append(dts)
            packet.pts, packet.dts = self._assigned_times.pop(pending), self._delayed_dts.popleft()
            yield packet

    def feed(self, packet: av.Packet) -> Iterator[av.Packet]:
        self._has_offsets |= packet.pts != packet.dts or packet.dts is None
        if self._has_offsets:
            yield from (pending.packet for pending in self._queue)
            self._queue.clear()
            self._untimed.clear()
            yield packet
            return
        self._queue.append(pending := _PendingPacket(packet, self._compute_order(packet)))
        self._untimed.append(pending)
        self._times.append(packet.dts or 0)
        if len(self._untimed) > _MAX_REORDER_DEPTH:
            self._assign_next_time()
        yield from self._pop_timed_packets()

    def flush(self) -> Iterator[av.Packet]:
        while self._untimed:
            self._assign_next_time()
        yield from self._pop_timed_packets()
