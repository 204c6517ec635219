"""Re-encoded transport stream outputs: unpaced to a file, or paced to UDP."""

import threading
import time
from collections.abc import Iterable
from typing import BinaryIO

from streamconceal.decode.frame import Frame
from streamconceal.encode.encoder import EncodedPacket
from streamconceal.mux.ts.muxer import DATAGRAM_SIZE, TsMuxer
from streamconceal.runtime.logs import RateLimitedWarning, log_event
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import EncoderOptions
from streamconceal.sidecar.outputs.base import Output
from streamconceal.sidecar.outputs.datagram_sender import DatagramSender
from streamconceal.sidecar.outputs.live_encoder import LiveEncoder
from streamconceal.sidecar.playout_clock import PlayoutClock
from streamconceal.sidecar.side_data import SideData
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.ts.payload_unit import PayloadUnit
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme

_NON_VIDEO_BITRATE = 4_000_000
_FILE_MUX_DELAY_TICKS, _AUDIO_MARGIN_TICKS = 0.7 * TICKS_PER_SECOND, 0.3 * TICKS_PER_SECOND
_SEND_INTERVAL_SECONDS = 0.002


class _TsOutput(Output):
    def __init__(self, encoder_options: EncoderOptions, metrics: SidecarMetrics) -> None:
        self._encoder_options, self._metrics = encoder_options, metrics
        self._lock = threading.Lock()
        self._encoder: LiveEncoder | None = None
        self._muxer: TsMuxer | None = None
        self._programme: Programme | None = None
        self._audio_lag = 0
        self._pending_units: list[PayloadUnit] = []
        self._encoder_delay: int | None = None
        """The PTS of the encoder's input frame minus the DTS of the packet that it outputs, in ticks."""
        self._warn_overflow = RateLimitedWarning("mux_rate_too_low")

    def set_programme(self, programme: Programme, audio_lag: int) -> None:
        if self._muxer and programme is not self._programme:
            with self._lock:
                self._muxer.set_programme(programme)
        self._programme, self._audio_lag = programme, audio_lag

    def write_payload_unit(self, unit: PayloadUnit) -> None:
        if self._muxer is None:
            self._pending_units.append(unit)
            return
        with self._lock:
            self._muxer.add_payload_unit(unit)

    def write(self, frame: Frame, side_data: SideData) -> None:
        self._encoder = self._encoder or self._open_encoder(frame)
        self._mux_video(self._encoder.encode(frame, side_data), frame.pts)

    def advance(self, pts: int) -> None:
        self._pending_units.clear()

    def _open_encoder(self, first_frame: Frame) -> LiveEncoder:
        assert self._programme
        encoder = LiveEncoder(first_frame, self._encoder_options)
        is_cbr = self._encoder_options.mux_rate is not None
        # A key frame is several times the average size, and needs a higher peak rate to arrive on time.
        peak_factor = 4 if self._encoder_options.zero_latency else 2
        mux_rate = self._encoder_options.mux_rate or peak_factor * encoder.bitrate + _NON_VIDEO_BITRATE
        self._muxer = TsMuxer(
            STREAM_TYPES[self._encoder_options.codec],
            mux_rate,
            is_constant_rate=is_cbr,
            pad_datagrams=self.is_paced,
        )
        self._muxer.set_programme(self._programme)
        for unit in self._pending_units:
            self._muxer.add_payload_unit(unit)
        log_event(
            "encoding",
            codec=self._encoder_options.codec,
            bitrate=encoder.bitrate,
            mux_rate=mux_rate,
            constant=is_cbr,
        )
        return encoder

    def _mux_video(self, packets: Iterable[EncodedPacket[SideData]], input_pts: int | None) -> None:
        assert self._muxer
        with self._lock:
            for packet in packets:
                self._muxer.add_video(packet.data, packet.pts, packet.dts, is_key_frame=packet.is_key_frame)
                if self._encoder_delay is None:
                    self._encoder_delay = (input_pts or packet.pts) - packet.dts
            self._metrics.queue_depth.labels("output").set(self._muxer.queued_packet_count)
            if self._muxer.drop_backlog():
                self._metrics.overflows.labels("output").inc()
                self._warn_overflow()


class TsFileOutput(_TsOutput):
    """A transport stream file. Frame timestamps drive the multiplexer clock."""

    def __init__(self, file: BinaryIO, encoder_options: EncoderOptions, metrics: SidecarMetrics) -> None:
        super().__init__(encoder_options, metrics)
        self._file = file

    def advance(self, pts: int) -> None:
        super().advance(pts)
        if self._muxer and self._encoder_delay is not None:
            self._write_until(pts - self._encoder_delay)

    def _write_until(self, dts: int) -> None:
        assert self._muxer
        self._file.writelines(
            self._muxer.advance(dts - max(_FILE_MUX_DELAY_TICKS, self._audio_lag + _AUDIO_MARGIN_TICKS))
        )
        self._file.flush()

    def finish(self) -> None:
        if not self._encoder or not self._muxer:
            return
        for packet in self._encoder.flush():
            self._mux_video([packet], None)
            self._write_until(packet.dts)
        while self._muxer.queued_packet_count:
            self._file.write(self._muxer.emit_next_slot())
        self._file.flush()


class TsUdpOutput(_TsOutput):
    """Paced UDP output. A separate thread sends the packets, so that encoder stalls cause no PCR jitter."""

    is_paced = True

    def __init__(
        self,
        sender: DatagramSender,
        playout_clock: PlayoutClock,
        encoder_options: EncoderOptions,
        metrics: SidecarMetrics,
    ) -> None:
        super().__init__(encoder_options, metrics)
        self._sender, self._playout_clock = sender, playout_clock
        self._is_closed = False
        self._warn_send_failed = RateLimitedWarning("send_failed")

    def run_send_loop(self) -> None:
        while not self._is_closed:
            time.sleep(_SEND_INTERVAL_SECONDS)
            if self._muxer and self._encoder and self._encoder_delay is not None:
                lag = self._encoder_delay + self._encoder.buffer_seconds * TICKS_PER_SECOND
                with self._lock:
                    if self._is_closed:
                        return
                    for data in self._muxer.advance(self._playout_clock.get_position(time.monotonic()) - lag):
                        self._send_datagrams(data)

    def _send_datagrams(self, data: bytes) -> None:
        try:
            for offset in range(0, len(data), DATAGRAM_SIZE):
                self._sender.send(data[offset : offset + DATAGRAM_SIZE])
        except OSError as error:
            self._warn_send_failed(cause=error)

    def finish(self) -> None:
        if not self._encoder or not self._muxer:
            return
        self._mux_video(self._encoder.flush(), None)
        while True:
            with self._lock:
                if not self._muxer.queued_packet_count:
                    return
            time.sleep(10 * _SEND_INTERVAL_SECONDS)

    def close(self) -> None:
        # The socket is closed next, so wait for a send in progress.
        with self._lock:
            self._is_closed = True
