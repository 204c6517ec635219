"""Convert the datagrams of an RTP session to ordered packets, for both captures and live input."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.transport.model import Datagram
from streamconceal.transport.rtp.fec import parse_fec
from streamconceal.transport.rtp.lip_sync import TimestampPair, parse_sender_report
from streamconceal.transport.rtp.packets import (
    SEQUENCE_PERIOD,
    JitterBuffer,
    OrderedPacket,
    RtpPacket,
    parse_rtp,
)
from streamconceal.transport.rtp.protection import BACKUP_PATH, Protection, RecoveryDelay
from streamconceal.transport.rtp.recovery import RecoveryBuffer
from streamconceal.transport.rtp.retransmission import NackScheduler, unwrap_retransmission
from streamconceal.transport.rtp.sources import SourceSelector, TimedPacket
from streamconceal.transport.takeover import TAKEOVER_TIMEOUT_SECONDS

StreamPacket = tuple[int, OrderedPacket]
"""A stream index and a packet of that stream."""
_OPTIONAL_FIELD_FLAGS = 0x3F


class RtpReceiver:
    """A receiver that follows one source per stream. All times are arguments, in seconds on any clock.

    A jitter buffer drops packets that precede the first one it receives, which can lose the parameter sets.
    To prevent that at the cost of latency, the first `initial_sort_count` packets of each source are sorted.

    `is_usable` receives a stream index and a packet, and returns whether that packet's source is eligible.

    With `recovery`, lost packets are restored from FEC, other paths and retransmissions. Its delay
    applies to every packet, and replaces `reorder_timeout` and `initial_sort_count`.
    """

    def __init__(
        self,
        reorder_timeout: float,
        *,
        stream_count: int = 1,
        initial_sort_count: int = 0,
        takeover_timeout: float = TAKEOVER_TIMEOUT_SECONDS,
        is_usable: Callable[[int, RtpPacket], bool] = lambda _stream_index, _packet: True,
        recovery: tuple[Protection, RecoveryDelay] | None = None,
    ) -> None:
        self.sender_reports: dict[int, TimestampPair] = {}
        """The latest RTCP sender report, by stream index."""
        self._streams: list[_StreamReceiver | _ProtectedStreamReceiver] = []
        for index in range(stream_count):
            create_selector = partial(SourceSelector, takeover_timeout, partial(is_usable, index))
            self._streams.append(
                _ProtectedStreamReceiver(index, *recovery, create_selector)
                if recovery
                else _StreamReceiver(reorder_timeout, initial_sort_count, create_selector())
            )

    def push(self, datagram: Datagram) -> Iterator[StreamPacket]:
        """Add an RTP, RTCP or FEC `datagram`, and yield the packets of its stream that are ready."""
        yield from self.push_batch([datagram])
        stream_index = datagram.channel // 2
        if isinstance(stream := self._streams[stream_index], _ProtectedStreamReceiver):
            for ordered_packet in stream.buffer.expire(datagram.arrival_time):
                yield stream_index, ordered_packet

    def push_batch(self, datagrams: Iterable[Datagram]) -> Iterator[StreamPacket]:
        """Like `push`, but packets with a recovery delay are output only by `expire`, which is faster."""
        for datagram in datagrams:
            stream_index, is_rtcp_channel = divmod(datagram.channel, 2)
            stream = self._streams[stream_index]
            if datagram.is_fec:
                if isinstance(stream, _ProtectedStreamReceiver):
                    stream.add_fec_datagram(datagram)
            elif (packet := parse_rtp(datagram.data)) is None:
                if datagram.path < BACKUP_PATH and (report := parse_sender_report(datagram.data)):
                    self.sender_reports[stream_index] = report
            elif is_rtcp_channel:
                continue
            elif isinstance(stream, _ProtectedStreamReceiver):
                stream.add_packet(datagram, packet)
            else:
                for ordered_packet in stream.push(datagram, packet):
                    yield stream_index, ordered_packet

    def pop_requests(self, now: float) -> Iterator[Datagram]:
        """Yield the retransmission requests that are due. `sender` is the source that each one addresses."""
        for stream in self._streams:
            if isinstance(stream, _ProtectedStreamReceiver) and (request := stream.pop_request(now)):
                yield request

    @property
    def is_backup_merged(self) -> bool:
        """Whether `BACKUP_PATH` carries the same video packets as a lower path."""
        video = self._streams[0]
        return isinstance(video, _ProtectedStreamReceiver) and video.buffer.is_verified_path(BACKUP_PATH)

    def expire(self, now: float) -> Iterator[StreamPacket]:
        """Yield the packets whose reorder timeout or takeover timeout has elapsed at `now`."""
        for stream_index, stream in enumerate(self._streams):
            for ordered_packet in stream.expire(now):
                yield stream_index, ordered_packet

    def flush(self) -> Iterator[StreamPacket]:
        """Yield all buffered packets at the end of the input."""
        for stream_index, stream in enumerate(self._streams):
            for ordered_packet in stream.flush():
                yield stream_index, ordered_packet


class _StreamReceiver:
    def __init__(self, reorder_timeout: float, initial_sort_count: int, selector: SourceSelector) -> None:
        self._reorder_timeout, self._initial_sort_count = reorder_timeout, initial_sort_count
        self._selector = selector
        self._jitter_buffer = JitterBuffer(reorder_timeout)
        self._initial_packets: list[TimedPacket] | None = []
        """The first packets of the source, or None after they have been sorted."""

    def push(self, datagram: Datagram, packet: RtpPacket) -> Iterator[OrderedPacket]:
        now = datagram.arrival_time
        if self._selector.accept_packet(datagram.sender, packet, now):
            yield from self._add_packets([(packet, now)])
        else:
            yield from self._switch_source(now)

    def expire(self, now: float) -> Iterator[OrderedPacket]:
        yield from self._switch_source(now)
        yield from self._jitter_buffer.expire(now)

    def flush(self) -> Iterator[OrderedPacket]:
        yield from self._switch_source(None)
        yield from self._flush_source()

    def _flush_source(self) -> Iterator[OrderedPacket]:
        yield from self._release_initial_packets()
        yield from self._jitter_buffer.flush()

    def _switch_source(self, now: float | None) -> Iterator[OrderedPacket]:
        if timed_packets := self._selector.select_next_source(now):
            yield from self._flush_source()
            self._jitter_buffer = JitterBuffer(self._reorder_timeout, is_restart=True)
            self._initial_packets = []
            yield from self._add_packets(timed_packets)

    def _add_packets(self, timed_packets: Iterable[TimedPacket]) -> Iterator[OrderedPacket]:
        for packet, arrival_time in timed_packets:
            if self._initial_packets is None:
                yield from self._jitter_buffer.push(packet, arrival_time)
                continue
            self._initial_packets.append((packet, arrival_time))
            if len(self._initial_packets) >= self._initial_sort_count:
                yield from self._release_initial_packets()

    def _release_initial_packets(self) -> Iterator[OrderedPacket]:
        entries, self._initial_packets = self._initial_packets or [], None
        yield from self._add_packets(
            sorted(
                entries,
                key=lambda entry: wrap_difference(
                    entry[0].sequence - entries[0][0].sequence, SEQUENCE_PERIOD
                ),
            )
        )


class _ProtectedStreamReceiver:
    def __init__(
        self,
        stream_index: int,
        protection: Protection,
        delay: RecoveryDelay,
        create_selector: Callable[[], SourceSelector],
    ) -> None:
        self._stream_index, self._duplicate_ssrcs = stream_index, protection.duplicate_ssrcs
        self._original_types = {
            payload_type: original_type
            for (index, payload_type), original_type in protection.retransmission_types.items()
            if index == stream_index
        }
        self._selectors = defaultdict[int, SourceSelector](create_selector)
        self.buffer = RecoveryBuffer(delay, is_video=stream_index == 0)
        self._nack_scheduler = NackScheduler()
        self._sender: Hashable = None
        self._payload_type, self._has_optional_fields = 0, False

    def add_fec_datagram(self, datagram: Datagram) -> None:
        # SMPTE 2022-1 excludes padding, extensions and CSRCs, and senders differ in protecting them.
        if not self._has_optional_fields and (packet := parse_fec(datagram.data)):
            self.buffer.add_fec_packet(datagram.path, packet)

    def add_packet(self, datagram: Datagram, packet: RtpPacket) -> None:
        now, path = datagram.arrival_time, datagram.path + (packet.ssrc in self._duplicate_ssrcs)
        if path < BACKUP_PATH and packet.payload_type in self._original_types:
            original_type = self._original_types[packet.payload_type]
            if original := unwrap_retransmission(
                packet, self._payload_type if original_type is None else original_type
            ):
                self.buffer.add_retransmission(path, original, now)
        elif self._selectors[path].accept_packet(datagram.sender, packet, now):
            self.buffer.add_packet(path, packet, now)
            if path == 0:
                self._sender, self._payload_type = datagram.sender, packet.payload_type
                self._has_optional_fields = bool(datagram.data[0] & _OPTIONAL_FIELD_FLAGS)
                if self._original_types:
                    self._nack_scheduler.record_packet(packet, now)
        else:
            self._switch_sources(now)

    def pop_request(self, now: float) -> Datagram | None:
        request = self._nack_scheduler.pop_request(now, self.buffer.is_missing)
        return Datagram(2 * self._stream_index + 1, request, now, self._sender) if request else None

    def expire(self, now: float) -> Iterator[OrderedPacket]:
        self._switch_sources(now)
        return self.buffer.expire(now)

    def flush(self) -> Iterator[OrderedPacket]:
        self._switch_sources(None)
        return self.buffer.flush()

    def _switch_sources(self, now: float | None) -> None:
        takeovers = {path: selector.select_next_source(now) for path, selector in self._selectors.items()}
        if not any(takeovers.values()):
            return
        for path, selector in self._selectors.items():
            # A slower path must follow at once, or its first packets would miss the delay.
            if timed_packets := takeovers[path] or selector.select_next_source(None):
                self.buffer.restart_path(path)
                for packet, arrival_time in timed_packets:
                    self.buffer.add_packet(path, packet, arrival_time)
