"""Turn the datagrams of the inputs into TS packets with arrival times. All times are arguments."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamconceal.errors import InputError
from streamconceal.files.window.messages import TimedPackets
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.pass_through.delay_buffer import NO_PACKETS
from streamconceal.sidecar.pass_through.stream_tracker import TimedLoss
from streamconceal.transport.model import TS_PACKET_SIZE, Datagram, Loss, LossCause, RecoverySource
from streamconceal.transport.rtp.protection import RecoveryDelay
from streamconceal.transport.rtp.receiver import RtpReceiver, StreamPacket
from streamconceal.transport.rtp.sdp import SessionDescription
from streamconceal.transport.rtp.video import MPEG_TS, probe_encoding
from streamconceal.transport.takeover import TakeoverTimer
from streamconceal.transport.ts.packets import SYNC_BYTE, PacketBatch, PacketFramer, detect_stride
from streamconceal.transport.ts.sender_selector import SenderRun, SenderSelector

REENCODING_REMEDY = "omit --codec copy to use the re-encoding mode"
# A read returns what has arrived since the previous one. TCP delivers larger bursts than UDP.
_DATAGRAM_SPREAD_SECONDS, _STREAM_SPREAD_SECONDS = 0.1, 0.5
_MIN_SYNC_FRACTION = 0.9
_MIN_PROBE_BYTES, _MAX_UNSYNCED_BYTES = 2048, 1 << 20


class InputBatch(NamedTuple):
    content: TimedPackets
    losses: list[TimedLoss]
    """The losses that the packets do not show."""
    recoveries: list[RecoverySource]


class _PacketAligner:
    """Splits data into 188-byte packets. Aligned data keeps its packets with an invalid sync byte."""

    def __init__(self) -> None:
        self._framer: PacketFramer | None = None
        self._probe_data, self._stride, self._unsynced_size = b"", TS_PACKET_SIZE, 0
        self._has_packets = False

    def feed(self, data: bytes) -> tuple[np.ndarray, list[Loss]]:
        sync_bytes = data[::TS_PACKET_SIZE]
        is_aligned = (
            not len(data) % TS_PACKET_SIZE
            and sync_bytes.count(SYNC_BYTE) >= _MIN_SYNC_FRACTION * len(sync_bytes)
            and (len(data) >= _MIN_PROBE_BYTES or not (self._framer or self._probe_data))
        )
        if not is_aligned:
            return self._collect(self._acquire_sync(data))
        packets, losses = self.finish()
        self._has_packets = True
        aligned_packets = np.frombuffer(data, np.uint8).reshape(-1, TS_PACKET_SIZE)
        return np.concatenate([packets, aligned_packets]) if len(packets) else aligned_packets, losses

    def finish(self) -> tuple[np.ndarray, list[Loss]]:
        events = [*self._framer.finish()] if self._framer else []
        self._framer, self._probe_data = None, b""
        return self._collect(events) if events else (NO_PACKETS.packets, [])

    def _acquire_sync(self, data: bytes) -> Iterable[PacketBatch | Loss]:
        self._unsynced_size += len(data)
        if self._framer and self._unsynced_size - len(data) < _MAX_UNSYNCED_BYTES:
            return self._framer.feed(data)
        data, self._framer = self._probe_data + data, None
        stride = detect_stride(data) if len(data) >= _MIN_PROBE_BYTES else None
        if stride is None and not self._has_packets:
            if self._unsynced_size > _MAX_UNSYNCED_BYTES:
                raise InputError("the input is not MPEG-TS")
            self._probe_data = data[-_MIN_PROBE_BYTES:]
            return ()
        self._probe_data, self._stride, self._unsynced_size = b"", stride or self._stride, 0
        self._framer = PacketFramer(self._stride)
        return self._framer.feed(data)

    def _collect(self, events: Iterable[PacketBatch | Loss]) -> tuple[np.ndarray, list[Loss]]:
        events = list(events)
        batches = [event.packets for event in events if isinstance(event, PacketBatch)]
        if batches:
            self._has_packets, self._unsynced_size = True, 0
        return np.concatenate([NO_PACKETS.packets, *batches]), [
            item for item in events if isinstance(item, Loss)
        ]


class PacketReader:
    """The reader of one input: plain MPEG-TS, or RTP after `set_session`."""

    def __init__(self, options: SidecarOptions) -> None:
        self._options, self._aligner = options, _PacketAligner()
        self._selector = SenderSelector(TakeoverTimer(max_timeout=options.input_timeout / 2))
        self.receiver: RtpReceiver | None = None
        self.is_protected, self._has_rtp_packets = False, False
        self._payloads: list[bytes] = []
        self._byte_count, self.last_time = 0, -math.inf
        self._time_points: list[tuple[int, float]] = []
        """The byte counts of `_payloads` at which the arrival time is known."""
        self._losses: list[TimedLoss] = []
        self._recoveries: list[RecoverySource] = []

    def set_session(self, session: SessionDescription) -> None:
        if session.media and session.media[0].codec != MPEG_TS:
            raise _build_payload_error(session.media[0].encoding)
        recovery = None
        if protection := session.protection:
            recovery = protection, RecoveryDelay.from_live_option(self._options.recovery_delay, protection)
        self.is_protected = recovery is not None
        self.receiver = RtpReceiver(
            self._options.reorder_timeout,
            stream_count=len(session.media) or 1,
            is_usable=lambda stream_index, packet: (
                not stream_index and self._is_transport_stream(packet.payload)
            ),
            recovery=recovery,
        )

    def _is_transport_stream(self, payload: bytes) -> bool:
        encoding = probe_encoding(payload)
        if encoding not in (None, MPEG_TS) and not self._has_rtp_packets:
            raise _build_payload_error(encoding)
        self._has_rtp_packets |= encoding == MPEG_TS
        return encoding == MPEG_TS

    def feed(self, datagrams: Sequence[Datagram], now: float) -> None:
        """Add the datagrams of one read. Call this periodically, even without datagrams."""
        if self.receiver:
            self._add_rtp_packets([*self.receiver.push_batch(datagrams), *self.receiver.expire(now)], now)
        else:
            self._add_runs(self._selector.feed(_join_datagrams(datagrams), now))

    def flush(self, now: float) -> None:
        if self.receiver:
            self._add_rtp_packets(self.receiver.flush(), now)
        else:
            self._add_runs(self._selector.finish())

    def _add_runs(self, runs: Iterable[SenderRun]) -> None:
        # After a takeover, the datagrams have waited for the timeout, and keep their earlier arrival times.
        for datagrams, _ in runs:
            start = 0
            for stop, datagram in enumerate(datagrams, 1):
                if stop == len(datagrams) or datagrams[stop].arrival_time != datagram.arrival_time:
                    spread = _DATAGRAM_SPREAD_SECONDS if datagram.sender else _STREAM_SPREAD_SECONDS
                    payload = b"".join([item.data for item in datagrams[start:stop]])
                    self._add_payload(payload, datagram.arrival_time, spread)
                    start = stop

    def _add_rtp_packets(self, stream_packets: Iterable[StreamPacket], now: float) -> None:
        payloads = []
        for _, (packet, missing_count, _, recovery_source) in stream_packets:
            if missing_count:
                loss = Loss(LossCause.RTP_SEQUENCE, 0, packets=missing_count)
                self._losses.append(TimedLoss(self.last_time, now, loss))
            if recovery_source:
                self._recoveries.append(recovery_source)
            payloads.append(packet.payload)
        self._add_payload(b"".join(payloads), now, _DATAGRAM_SPREAD_SECONDS)

    def _add_payload(self, payload: bytes, time: float, max_spread: float) -> None:
        if payload:
            start_point = self._byte_count, max(self.last_time, time - max_spread)
            self._byte_count, self.last_time = self._byte_count + len(payload), max(self.last_time, time)
            self._time_points += start_point, (self._byte_count, self.last_time)
            self._payloads.append(payload)

    def pop_batch(self, *, is_last: bool = False) -> InputBatch:
        packets, sync_losses = self._aligner.feed(b"".join(self._payloads)) if self._payloads else (None, [])
        packets = NO_PACKETS.packets if packets is None else packets
        if is_last:
            packets = np.concatenate([packets, self._aligner.finish()[0]])
        byte_counts, times = np.array(self._time_points or [(0, self.last_time)]).T
        positions = (np.arange(len(packets)) + 0.5) * (self._byte_count / max(len(packets), 1))
        losses = self._losses + [TimedLoss(times[0], times[-1], loss) for loss in sync_losses]
        batch = InputBatch(
            TimedPackets(packets, np.interp(positions, byte_counts, times)), losses, self._recoveries
        )
        self._payloads, self._time_points, self._losses, self._recoveries = [], [], [], []
        self._byte_count = 0
        return batch


def _join_datagrams(datagrams: Sequence[Datagram]) -> Sequence[Datagram]:
    """Join the datagrams of one read if they have one sender, so that they are processed once."""
    if len(datagrams) < 2 or len({datagram.sender for datagram in datagrams}) > 1:
        return datagrams
    return [datagrams[-1]._replace(data=b"".join([datagram.data for datagram in datagrams]))]


def _build_payload_error(encoding: str | None) -> InputError:
    return InputError(f"--codec copy needs MPEG-TS, but the RTP payload is {encoding}; {REENCODING_REMEDY}")
