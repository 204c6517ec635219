"""The heartbeat that the broker sends to each registered peer. The field names are wire keys."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from streamconceal.remote.capabilities import Feature, WorkerCapabilities, read_features
from streamconceal.remote.limits import MAX_PAYLOAD_BYTES
from streamconceal.remote.wire import MAX_ID, Message, MessageType

_MAX_WORKER_GROUPS = 16


def group_workers(capabilities: Iterable[WorkerCapabilities]) -> list[dict[str, Any]]:
    """Return the most common `capabilities`, each with its number of workers."""
    groups = Counter(capabilities).most_common(_MAX_WORKER_GROUPS)
    return [group._asdict() | {"count": worker_count} for group, worker_count in groups]


@dataclass(frozen=True)
class StatusMessage:
    workers: int
    credit: int
    """The maximum number of outstanding jobs per client and lane."""
    max_bytes: int
    patience_ms: int
    """The peer timeout in milliseconds."""
    features: tuple[Feature, ...] = ()
    """The features of the broker."""
    worker_groups: list[dict[str, Any]] = field(default_factory=list)

    def to_message(self) -> Message:
        return Message(MessageType.STATUS, asdict(self))

    @classmethod
    def parse(cls, message: Message) -> "StatusMessage":
        return cls(
            message.get_integer("workers", 0, MAX_ID),
            message.get_integer("credit", 1, MAX_ID),
            message.get_integer("max_bytes", 1, MAX_PAYLOAD_BYTES),
            message.get_integer("patience_ms", 1, MAX_ID),
            read_features(message),
            message.get_array("worker_groups", 0, _MAX_WORKER_GROUPS),
        )
