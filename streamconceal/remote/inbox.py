"""The broker's received messages, with priority for those of workers.

ZeroMQ reads its peers in turn. Under overload, each result and each `ready` would wait for one message of
every client, while the worker is idle.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from streamconceal.remote.limits import MIB
from streamconceal.remote.scheduler import PeerId
from streamconceal.remote.wire import MessagePart

_MAX_MESSAGES, _MAX_BYTES = 256, 64 * MIB


class ReceivedMessage(NamedTuple):
    peer: PeerId
    parts: Sequence[MessagePart]
    arrival_time: float

    @property
    def size(self) -> int:
        return sum(memoryview(part).nbytes for part in self.parts)


class Inbox:
    def __init__(self, is_worker: Callable[[PeerId], bool]) -> None:
        self._is_worker = is_worker
        self._worker_messages: deque[ReceivedMessage] = deque()
        self._other_messages: deque[ReceivedMessage] = deque()
        self._byte_count = 0

    def __len__(self) -> int:
        return len(self._worker_messages) + len(self._other_messages)

    @property
    def has_capacity(self) -> bool:
        return len(self) < _MAX_MESSAGES and self._byte_count < _MAX_BYTES

    def add_message(self, message: ReceivedMessage) -> None:
        (self._worker_messages if self._is_worker(message.peer) else self._other_messages).append(message)
        self._byte_count += message.size

    def pop_message(self) -> ReceivedMessage:
        message = (self._worker_messages or self._other_messages).popleft()
        self._byte_count -= message.size
        return message
