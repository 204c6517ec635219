"""Combine IN with the second path or the backup that `--also` gives. All times are arguments."""

import math
from collections.abc import Sequence

from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.pass_through.packet_input import InputBatch, PacketReader
from streamconceal.transport.model import Datagram
from streamconceal.transport.rtp.protection import BACKUP_PATH
from streamconceal.transport.takeover import BACKUP, PRIMARY, RETURN_SECONDS


class RedundantInput:
    """Merges equal RTP packets. Otherwise it switches inputs, which the output shows as a sender restart."""

    def __init__(self, options: SidecarOptions) -> None:
        self.readers = [PacketReader(options) for _ in range(1 if options.also is None else 2)]
        self.active_index, self._timeout = PRIMARY, options.input_timeout / 2
        self._last_primary_time = self._last_output_time = -math.inf
        self._primary_resume_time = math.inf

    def feed(self, input_index: int, datagrams: Sequence[Datagram], now: float) -> None:
        primary = self.readers[PRIMARY]
        if datagrams and (input_index == PRIMARY or self._last_primary_time == -math.inf):
            self._last_primary_time = now
        if (
            input_index == BACKUP
            and primary.receiver
            and primary.is_protected
            and self.readers[BACKUP].receiver
        ):
            copies = [item._replace(path=BACKUP_PATH + item.path) for item in datagrams if item.channel < 2]
            primary.feed(copies, now)
            if primary.receiver.is_backup_merged and self.active_index == PRIMARY:
                return
        self.readers[input_index].feed(datagrams, now)

    def pop_batch(self, now: float, *, is_last: bool = False) -> InputBatch:
        for reader in self.readers:
            reader.flush(now) if is_last else reader.feed([], now)
        batches = [reader.pop_batch(is_last=is_last) for reader in self.readers]
        if len(batches) == 1:
            return batches[0]
        self._select_input(now)
        batch = batches[self.active_index]
        times = batch.content.times.clip(self._last_output_time)
        self._last_output_time = times.max(initial=self._last_output_time)
        return batch._replace(content=batch.content._replace(times=times))

    def _select_input(self, now: float) -> None:
        primary, backup = self.readers
        is_backup_active = now - backup.last_time < self._timeout
        if now - max(primary.last_time, self._last_primary_time) >= self._timeout:
            self._primary_resume_time = math.inf
            self.active_index = BACKUP if is_backup_active else self.active_index
            return
        self._primary_resume_time = min(self._primary_resume_time, now)
        if not is_backup_active or now - self._primary_resume_time >= RETURN_SECONDS:
            self.active_index = PRIMARY
