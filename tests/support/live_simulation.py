"""Builds live transport streams, and runs the sidecar's stages on them in simulated time."""

import io
import socket
import threading
from collections import deque
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from types import SimpleNamespace

import av
import numpy as np

from streamconceal.runtime.child_process import PickleChannel
from streamconceal.sidecar import decoder_process, ingest, input_session, playout
from streamconceal.sidecar.decoder_supervisor import DecoderSupervisor
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions, SidecarPolicy
from streamconceal.sidecar.outputs.base import Output
from streamconceal.sidecar.playout_clock import PlayoutClock
from streamconceal.transport.model import Datagram
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_pes_packet,
    build_psi_packets,
    packetize_pes,
)
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme
from tests.support.streams import TICKS_PER_FRAME, VIDEO_PID, encode_stream

SIZE = (96, 96)
FRAME_SECONDS = 0.04
POLL_SECONDS = 0.02
TELETEXT_DESCRIPTOR = b"\x56\x05fin\x09\x00"


def encode_live_stream(profile, frame_count):
    return encode_stream(profile, frame_count, SIZE, audio="mp2")


def build_live_chunks(data, *, start=900_000, video_pid=VIDEO_PID, number=1, omitted_frames=()):
    """Remultiplex `data` into one chunk of TS packets per frame period, with the tables in every fifth.

    Audio and teletext are on the two PIDs after `video_pid`. The video of the chunks in `omitted_frames` is
    omitted without a continuity gap.
    """
    with av.open(io.BytesIO(data)) as container:
        stream_type = STREAM_TYPES[container.streams.video[0].codec_context.name]
        packets = [packet for packet in container.demux() if packet.size]
        pictures = [packet for packet in packets if packet.stream.type == "video"]
        audio_frames = deque(packet for packet in packets if packet.stream.type == "audio")
    audio_pid, teletext_pid, offset = video_pid + 1, video_pid + 2, start - pictures[0].pts
    stream_types = {video_pid: stream_type, audio_pid: 0x03, teletext_pid: 0x06}
    tables = build_psi_packets(
        Programme(number, stream_types, {teletext_pid: TELETEXT_DESCRIPTOR}), video_pid
    )
    counter_writer, chunks = ContinuityCounterWriter(), []
    for index, picture in enumerate(pictures):
        parts, pts = [] if index % 5 else [tables], start + index * TICKS_PER_FRAME
        if index not in omitted_frames:
            pes = build_pes_packet(0xE0, bytes(picture), picture.pts + offset, picture.dts + offset)
            parts.append(packetize_pes(video_pid, pes))
        while audio_frames and audio_frames[0].pts + offset < pts + TICKS_PER_FRAME:
            frame = audio_frames.popleft()
            parts.append(packetize_pes(audio_pid, build_pes_packet(0xC0, bytes(frame), frame.pts + offset)))
        parts.append(packetize_pes(teletext_pid, build_pes_packet(0xBD, bytes([0x10, index % 256]), pts)))
        chunks.append(counter_writer.write_counters(np.concatenate(parts)).tobytes())
    return chunks


def schedule_chunks(chunks, start_time=0.0):
    """Return the (arrival time, chunk) pairs of a real-time sender."""
    return [(start_time + index * FRAME_SECONDS, chunk) for index, chunk in enumerate(chunks)]


class RecordingOutput(Output):
    def __init__(self, is_paced):
        self.is_paced, self.frames, self.units = is_paced, [], []

    def write_payload_unit(self, unit):
        self.units.append(unit)

    def write(self, frame, side_data):
        self.frames.append(frame)

    def get_unit_timestamps(self, pid):
        return [unit.pts for unit in self.units if unit.pid == pid]


class _SynchronousDecoder(DecoderSupervisor):
    """Decodes each batch during `feed`, with the code of the decoder process on a thread."""

    def __init__(self, channel, metrics):
        super().__init__(SidecarOptions("-", "-"), metrics, is_live=True)
        self._channel, self.frame_queue = channel, SimpleQueue()

    def feed(self, input_session, fragments):
        super().feed(input_session, fragments)
        self._decode_batch(self._channel, self._pop_batch())


def _serve_decoder(channel):
    with suppress(EOFError, ConnectionError):
        # This policy conceals by copying, and loads no neural network.
        decoder_process._serve_requests(channel, SidecarOptions("-", "-", policy=SidecarPolicy.FREEZE))


class _Simulation:
    """The clock and the frame queue of playout. Input is read only while playout waits for a frame."""

    def __init__(self, arrivals, is_live, channel):
        self._arrivals, self._is_live, self._now = deque(arrivals), is_live, 0.0
        self.metrics, self._is_finished = SidecarMetrics(), False
        self._decoder = _SynchronousDecoder(channel, self.metrics)
        self._ingest = None

    def get_time(self):
        return self._now

    def advance_time(self, seconds):
        self._now += seconds

    def run(self, output):
        options = SidecarOptions("-", "-")
        source = SimpleNamespace(is_live=self._is_live)
        self._ingest = ingest.Ingest(source, options, self._decoder, self.metrics)
        decoder = SimpleNamespace(frame_queue=self, has_work=False)
        playout.Playout(decoder, output, PlayoutClock(), options, self.metrics, self._is_live).run()

    def get(self, timeout):
        deadline = self._now + timeout
        while self._decoder.frame_queue.empty():
            if self._is_finished:
                return None
            if not self._arrivals:
                self._ingest._finish_input_session(is_last=True)
                self._is_finished = True
            elif self._arrivals[0][0] <= self._now + 1e-6:
                self._ingest.process_datagrams([Datagram(0, self._arrivals.popleft()[1], self._now)])
            elif self._now >= deadline:
                raise Empty
            else:
                self._now = min(self._now + POLL_SECONDS, self._arrivals[0][0])
                self._ingest.process_datagrams([])
        return self._decoder.frame_queue.get()


def simulate_sidecar(monkeypatch, arrivals, output, *, is_live):
    """Pass the (arrival time, data) pairs through ingest, decoding and playout, and return `output`."""
    monkeypatch.setattr(decoder_process.gc, "freeze", lambda: None)
    parent_socket, child_socket = socket.socketpair()
    channel, child_channel = PickleChannel(parent_socket), PickleChannel(child_socket)
    thread = threading.Thread(target=_serve_decoder, args=(child_channel,), daemon=True)
    thread.start()
    with closing(child_channel), closing(channel):
        channel.receive()
        simulation = _Simulation(arrivals, is_live, channel)
        clock = SimpleNamespace(monotonic=simulation.get_time, sleep=simulation.advance_time)
        for module in (ingest, input_session, playout):
            monkeypatch.setattr(module, "time", clock)
        try:
            simulation.run(output)
        finally:
            parent_socket.shutdown(socket.SHUT_RDWR)
            thread.join()
    return output
