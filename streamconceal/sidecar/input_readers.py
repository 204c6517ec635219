"""The readers of the sidecar's inputs: IN, and the second path or backup that `--also` gives."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from streamconceal.errors import InputError
from streamconceal.runtime.logs import RateLimitedWarning, log_warning
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.transport.backup import BACKUP, PRIMARY, BackupSwitch
from streamconceal.transport.model import Datagram
from streamconceal.transport.rtp.protection import BACKUP_PATH
from streamconceal.transport.rtp.reader import RtpReader
from streamconceal.transport.rtp.sdp import SessionDescription
from streamconceal.transport.takeover import TakeoverTimer
from streamconceal.transport.ts.packets import PacketBatch
from streamconceal.transport.ts.reader import BatchObserver, ReaderEvent, SenderChange
from streamconceal.transport.ts.senders import SingleSenderReader

# At startup, the primary input may be later than the backup by a path skew, and may need a probe.
_STARTUP_SKEW_SECONDS, _MAX_STARTUP_SECONDS = 0.5, 8.0


class InputReader:
    """The reader of a single input. Each method that takes batches takes one per input."""

    active_index = PRIMARY

    def __init__(self, options: SidecarOptions, on_batch: BatchObserver | None = None) -> None:
        self._options, self._on_batch = options, on_batch
        self._session: SessionDescription | None = None
        self.reset()

    @property
    def max_delay(self) -> float:
        """The seconds for which received data may be buffered."""
        return self.rtp_reader.max_delay if self.rtp_reader else 0

    def reset(self) -> None:
        options, programme = self._options, self._options.settings.programme
        self.rtp_reader: RtpReader | None = None
        if self._session:
            self.rtp_reader = RtpReader(
                self._session, programme, options.reorder_timeout, options.recovery_delay, self._on_batch
            )
        timer = TakeoverTimer(max_timeout=options.input_timeout / 2)
        self._reader = self.rtp_reader or SingleSenderReader(programme, timer, self._on_batch)

    def set_session(self, _input_index: int, session: SessionDescription) -> None:
        self._session = session
        self.reset()

    def feed(self, batches: Sequence[Sequence[Datagram]], now: float) -> Iterator[ReaderEvent]:
        return self._reader.feed(batches[0], now)

    def finish(self, now: float) -> Iterator[ReaderEvent]:
        return self._reader.finish(now)

    def pop_requests(self, now: float) -> list[Iterable[Datagram]]:
        """Return the retransmission requests of each input."""
        return [self.rtp_reader.pop_requests(now) if self.rtp_reader else ()]


class RedundantInputReader:
    """The reader of two inputs. It merges them while their RTP packets are equal, and otherwise switches.

    `reset` and `finish` apply to the active input, so that the other remains ready.
    """

    def __init__(
        self, options: SidecarOptions, metrics: SidecarMetrics, on_batch: BatchObserver | None = None
    ) -> None:
        """`on_batch` receives the packets of the active input."""

        def observe_batch(index: int, batch: PacketBatch) -> None:
            if on_batch and index == self.active_index:
                on_batch(batch)

        self._readers = [InputReader(options, partial(observe_batch, index)) for index in (PRIMARY, BACKUP)]
        self._metrics = metrics
        self._switch = BackupSwitch(options.input_timeout / 2)
        self._start_time = math.inf
        self._is_merged, self._is_backup_read = False, True
        self._unusable_indices: set[int] = set()
        self._warn_invalid_input = RateLimitedWarning("input_unusable", 10)

    @property
    def active_index(self) -> int:
        return self._switch.active_index

    @property
    def max_delay(self) -> float:
        return max(reader.max_delay for reader in self._readers)

    def reset(self) -> None:
        self._reset_input(self.active_index)

    def _reset_input(self, index: int) -> None:
        self._readers[index].reset()
        self._switch.clear_input(index)

    def set_session(self, input_index: int, session: SessionDescription) -> None:
        self._readers[input_index].set_session(input_index, session)
        self._switch.clear_input(input_index)

    def feed(self, batches: Sequence[Sequence[Datagram]], now: float) -> Iterator[ReaderEvent]:
        previous_index = self.active_index
        if any(batches) and not self._switch.has_primary_started:
            self._extend_startup(bool(batches[PRIMARY]), now)
        yield from self._feed_input(PRIMARY, self._merge_batches(*batches), now)
        rtp_reader = self._readers[PRIMARY].rtp_reader
        self._is_merged = rtp_reader is not None and rtp_reader.is_backup_merged
        was_backup_read, self._is_backup_read = (
            self._is_backup_read,
            not self._is_merged or self.active_index == BACKUP,
        )
        if self._is_backup_read:
            yield from self._feed_input(BACKUP, batches[BACKUP], now)
        elif was_backup_read:
            self._reset_input(BACKUP)
        if self._switch.should_fail_over(now):
            yield from self._guard_input(self.active_index, self.finish(now))
            self.reset()
            yield from self._switch.switch_input()
        if self.active_index != previous_index:
            log_warning("input_switched", input="backup" if self.active_index else "primary")
            self._metrics.backup_active.set(self.active_index)

    def _extend_startup(self, has_primary_data: bool, now: float) -> None:
        is_first_data, self._start_time = self._start_time == math.inf, min(self._start_time, now)
        if is_first_data or (has_primary_data and now - self._start_time < _MAX_STARTUP_SECONDS):
            delay = self._readers[PRIMARY].max_delay if has_primary_data else 0
            self._switch.wait_for_primary(now + _STARTUP_SKEW_SECONDS + delay)

    def _merge_batches(self, primary: Sequence[Datagram], backup: Sequence[Datagram]) -> Sequence[Datagram]:
        """Offer the backup's RTP packets to the primary receiver, which uses them if they are copies."""
        rtp_reader = self._readers[PRIMARY].rtp_reader
        if not rtp_reader or not rtp_reader.max_delay or not self._readers[BACKUP].rtp_reader:
            return primary
        copies = (
            datagram._replace(path=BACKUP_PATH + datagram.path)
            for datagram in backup
            if datagram.channel < rtp_reader.channel_count
        )
        return sorted([*primary, *copies], key=attrgetter("arrival_time"))

    def _feed_input(self, index: int, datagrams: Sequence[Datagram], now: float) -> Iterator[ReaderEvent]:
        events = self._guard_input(index, self._readers[index].feed([datagrams], now))
        return self._switch.select_events(index, events, now, is_duplicate=self._is_merged)

    def _guard_input(self, index: int, events: Iterator[ReaderEvent]) -> Iterator[ReaderEvent]:
        """Yield `events`. An unusable input is an error only if the other input is unusable too."""
        try:
            for event in events:
                self._unusable_indices.discard(index)
                yield event
        except InputError as error:
            self._unusable_indices.add(index)
            self._readers[index].reset()
            yield SenderChange.NEW_SENDER
            if len(self._unusable_indices) == len(self._readers):
                raise
            self._warn_invalid_input(cause=error, input="backup" if index else "primary")

    def finish(self, now: float) -> Iterator[ReaderEvent]:
        return self._readers[self.active_index].finish(now)

    def pop_requests(self, now: float) -> list[Iterable[Datagram]]:
        return [requests for reader in self._readers for requests in reader.pop_requests(now)]
