"""A worker's cache of the pictures that its clients have sent or received."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from streamconceal.concealment.job import Planes
from streamconceal.remote.limits import MAX_STREAM_CACHE_BYTES, MAX_STREAM_CACHE_PICTURES

_MIN_ENTRY_BYTES = 1 << 15
"""A small plane keeps ZeroMQ's 8 KiB receive buffer alive."""
_IDLE_SECONDS, _EXPIRY_SECONDS = 5.0, 60.0


def _get_entry_size(planes: Planes) -> int:
    return max(sum(plane.nbytes for plane in planes), _MIN_ENTRY_BYTES)


@dataclass
class _StreamEntries:
    pictures: OrderedDict[int, Planes] = field(default_factory=OrderedDict)
    """The pictures by key, least recently used first."""
    byte_count: int = 0
    last_use_time: float = 0.0


class StreamCache:
    """A thread-safe cache with a separate key space per stream. The broker assigns a stream to each client.

    A full cache evicts from idle streams, and then from the largest one. An active stream therefore keeps at
    least `capacity_bytes` divided by the number of active streams, whatever the others send.
    """

    def __init__(self, capacity_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity_bytes, self._clock = capacity_bytes, clock
        self._streams: dict[str, _StreamEntries] = {}
        self._lock = threading.Lock()
        self.byte_count = 0

    def get_picture(self, stream_id: str, key: int) -> Planes | None:
        """Return the stored arrays themselves, by whose identity a device finds its uploaded copy."""
        with self._lock:
            stream = self._streams.get(stream_id)
            if stream is None or key not in stream.pictures:
                return None
            stream.pictures.move_to_end(key)
            stream.last_use_time = self._clock()
            return stream.pictures[key]

    def store_picture(self, stream_id: str, key: int, planes: Planes) -> None:
        if (size := _get_entry_size(planes)) > min(self._capacity_bytes, MAX_STREAM_CACHE_BYTES):
            return
        # A device retains only read-only pictures.
        for plane in planes:
            plane.flags.writeable = False
        with self._lock:
            if stream_id in self._streams and key in self._streams[stream_id].pictures:
                self._evict_picture(stream_id, key)
            stream = self._streams.setdefault(stream_id, _StreamEntries())
            stream.pictures[key], stream.last_use_time = planes, self._clock()
            stream.byte_count += size
            self.byte_count += size
            while (
                len(stream.pictures) > MAX_STREAM_CACHE_PICTURES or stream.byte_count > MAX_STREAM_CACHE_BYTES
            ):
                self._evict_picture(stream_id)
            while self.byte_count > self._capacity_bytes:
                self._evict_picture(self._select_stream_to_evict())

    def list_keys(self, stream_id: str) -> list[int]:
        with self._lock:
            return list(self._streams[stream_id].pictures) if stream_id in self._streams else []

    def expire_streams(self) -> None:
        """Release unused streams. A worker is not told that a client has disconnected."""
        with self._lock:
            for stream_id, stream in list(self._streams.items()):
                if self._clock() - stream.last_use_time > _EXPIRY_SECONDS:
                    self.byte_count -= self._streams.pop(stream_id).byte_count

    def _select_stream_to_evict(self) -> str:
        idle_time = self._clock() - _IDLE_SECONDS
        return max(
            self._streams.items(), key=lambda item: (item[1].last_use_time < idle_time, item[1].byte_count)
        )[0]

    def _evict_picture(self, stream_id: str, key: int | None = None) -> None:
        """Remove the picture `key`, by default the least recently used one."""
        stream = self._streams[stream_id]
        size = _get_entry_size(stream.pictures.pop(next(iter(stream.pictures)) if key is None else key))
        stream.byte_count -= size
        self.byte_count -= size
        if not stream.pictures:
            del self._streams[stream_id]
