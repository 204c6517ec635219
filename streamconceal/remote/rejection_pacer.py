"""Pacing of rejections. Clients that resubmit in a tight loop would otherwise saturate the broker."""

import heapq
import math
from collections.abc import Iterator
from itertools import count

from streamconceal.remote.scheduler import PeerId, QueuedJob
from streamconceal.remote.wire import Message

_RESUBMISSION_SECONDS = 0.1
"""A job that arrives within this time of its client's last rejection counts as a resubmission."""
_INTERVAL_SECONDS = 0.005
_MAX_DELAY_SECONDS = 1.0


class RejectionPacer:
    """A queue that spaces the rejections of resubmitted jobs. Other rejections are not delayed."""

    def __init__(self) -> None:
        self._rejections: list[tuple[float, int, PeerId, Message]] = []
        self._sequence_numbers = count()
        self._last_send_times: dict[PeerId, float] = {}
        self._last_slot_time = -math.inf

    @property
    def next_send_time(self) -> float:
        return self._rejections[0][0] if self._rejections else math.inf

    def add_rejection(self, queued_job: QueuedJob, error: Message, now: float) -> None:
        send_time = now
        last_send_time = self._last_send_times.get(queued_job.client, -math.inf)
        if queued_job.arrival_time - last_send_time < _RESUBMISSION_SECONDS:
            max_delay = min((queued_job.deadline - now) / 2, _MAX_DELAY_SECONDS)
            send_time = min(max(now, self._last_slot_time + _INTERVAL_SECONDS), now + max_delay)
            self._last_slot_time = max(self._last_slot_time, send_time)
        heapq.heappush(self._rejections, (send_time, next(self._sequence_numbers), queued_job.client, error))

    def pop_rejections(self, now: float) -> Iterator[tuple[PeerId, Message]]:
        """Yield the client and the error message of each rejection whose send time has come."""
        while self.next_send_time <= now:
            _, _, client, error = heapq.heappop(self._rejections)
            self._last_send_times = {
                peer: time for peer, time in self._last_send_times.items() if now - time < _MAX_DELAY_SECONDS
            } | {client: now}
            yield client, error
