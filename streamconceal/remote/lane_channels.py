"""One connection per lane for a client, so that a large bulk transfer does not delay live jobs."""

import threading
from pathlib import Path

from streamconceal.remote.channel import ClientChannel
from streamconceal.remote.wire import Lane


class LaneChannels:
    """A thread-safe pair of channels. The second one connects only when the client uses both lanes."""

    def __init__(self, address: str, keys: Path | None, timeout: float) -> None:
        self._arguments = address, keys, timeout
        self.first_channel = ClientChannel(*self._arguments)
        self._channels: dict[Lane, ClientChannel] = {}
        # The lock is reentrant, because a finalizer may call `close` at any time.
        self._lock = threading.RLock()

    def get_channel(self, lane: Lane) -> ClientChannel:
        with self._lock:
            if lane not in self._channels:
                should_connect = self._channels and self.first_channel.is_open
                self._channels[lane] = (
                    ClientChannel(*self._arguments) if should_connect else self.first_channel
                )
            return self._channels[lane]

    def close(self) -> None:
        self.first_channel.close()
        with self._lock:
            channels = list(self._channels.values())
        for channel in channels:
            channel.close()
