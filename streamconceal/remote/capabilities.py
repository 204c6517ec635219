"""The capabilities that a worker announces in its `hello`. The field names are wire keys."""

from enum import StrEnum
from typing import Any, NamedTuple, Self

from streamconceal.remote.limits import MAX_WORKER_CREDIT
from streamconceal.remote.wire import Message

# These values become metric labels, so a value from a later release is replaced by UNKNOWN.
UNKNOWN = "unknown"
_DEVICE_TYPES, _BACKENDS = ("cpu", "cuda"), ("opencv", "torch")
_MAX_FEATURES = 64


class Feature(StrEnum):
    """An optional part of the protocol."""

    BATCH = "batch"
    CACHE = "cache"


def read_features(message: Message) -> tuple[Feature, ...]:
    names = message.get_array("features", 0, _MAX_FEATURES)
    return tuple(feature for feature in Feature if feature in names)


class WorkerCapabilities(NamedTuple):
    device: str = UNKNOWN
    backend: str = UNKNOWN
    """The implementation of temporal concealment."""
    batch_size: int = 1
    """The maximum number of jobs that the worker accepts at a time in one lane."""
    features: tuple[Feature, ...] = ()

    @classmethod
    def parse(cls, message: Message) -> Self:
        fields, features = message.fields, read_features(message)
        return cls(
            fields["device"] if fields.get("device") in _DEVICE_TYPES else UNKNOWN,
            fields["backend"] if fields.get("backend") in _BACKENDS else UNKNOWN,
            message.get_integer("batch_size", 1, MAX_WORKER_CREDIT) if Feature.BATCH in features else 1,
            features,
        )

    def to_labels(self) -> dict[str, Any]:
        return self._asdict() | {"features": ",".join(self.features)}
