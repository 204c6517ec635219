"""Builds FLV files, program streams and QuickTime files, in which every audio and video frame is distinct."""

import io
import tempfile
from contextlib import contextmanager
from fractions import Fraction
from functools import cache

import av
import numpy as np

from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.random_access import RandomAccessInput
from tests.support.streams import encode_stream

FRAME_COUNT, FRAME_SIZE, SAMPLE_RATE = 48, (128, 96), 48000
SUBPICTURE = (3000).to_bytes(2) + bytes(range(1, 251)) * 11 + bytes(248)


@cache
def build_file(muxer, profile, audio, *, has_subpicture=False, frame_count=FRAME_COUNT):
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(encode_stream(profile, frame_count, FRAME_SIZE))) as source,
        av.open(file, "w", muxer) as sink,
    ):
        video = sink.add_stream_from_template(source.streams.video[0])
        stream = sink.add_stream(audio, SAMPLE_RATE, layout="stereo", bit_rate=128_000)
        noise = np.random.default_rng(0).uniform(-0.2, 0.2, (2, SAMPLE_RATE * frame_count // 25))
        packets = []
        for start in range(0, noise.shape[1], 960):
            frame = av.AudioFrame.from_ndarray(
                noise[:, start : start + 960].astype(np.float32), "fltp", "stereo"
            )
            frame.sample_rate, frame.pts, frame.time_base = SAMPLE_RATE, start, Fraction(1, SAMPLE_RATE)
            packets += stream.encode(frame)
        packets += stream.encode(None)
        start = source.streams.video[0].start_time
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream, packet.pts, packet.dts = video, packet.pts - start, packet.dts - start
            packets.append(packet)
        if has_subpicture:
            packet = av.Packet(SUBPICTURE)
            packet.stream, packet.time_base = sink.add_mux_stream("dvd_subtitle"), Fraction(1, 1000)
            packet.pts = packet.dts = 400
            packets.append(packet)
        sink.mux(sorted(packets, key=lambda packet: packet.dts * float(packet.time_base)))
    return file.getvalue()


@contextmanager
def open_recording(data):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        yield RandomAccessInput(file, DeclaredLosses())
