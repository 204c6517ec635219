"""Encodes streams with noise-like audio, in which every frame is distinct, and reads their audio."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np

from tests.support.streams import AUDIO_PID, encode_stream, find_packet_indices, split_ts_packets

SAMPLE_RATE = 48000


@cache
def encode_audio_stream(
    codec, muxer="mpegts", seconds=2, layout="stereo", bit_rate=128_000, start_seconds=0, **muxer_options
):
    """Return a file with 64x96 video and one Finnish audio track."""
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(encode_stream("h264-p", 25 * seconds, (64, 96)))) as source,
        av.open(file, "w", muxer, muxer_options) as sink,
    ):
        video = sink.add_stream_from_template(source.streams.video[0])
        audio = sink.add_stream(codec, SAMPLE_RATE, {"strict": "experimental"})
        audio.codec_context.layout, audio.codec_context.bit_rate = layout, bit_rate
        audio.metadata["language"] = "fin"
        shape = audio.codec_context.layout.nb_channels, SAMPLE_RATE * seconds
        noise = np.random.default_rng(0).uniform(-0.2, 0.2, shape).astype(np.float32)
        packets = []
        for start in range(0, SAMPLE_RATE * seconds, 960):
            frame = av.AudioFrame.from_ndarray(noise[:, start : start + 960].copy(), "fltp", layout)
            frame.sample_rate, frame.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
            frame.pts = start_seconds * SAMPLE_RATE + start
            packets += audio.encode(frame)
        packets += audio.encode(None)
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream, packet.pts, packet.dts = video, *[packet.pts + start_seconds * 90000] * 2
            packets.append(packet)
        sink.mux(sorted(packets, key=lambda packet: packet.dts * float(packet.time_base)))
    return file.getvalue()


def read_audio_packets(data):
    with av.open(io.BytesIO(data)) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


def measure_audio_seconds(data):
    """Return the decoded duration, without regard to timestamps."""
    with av.open(io.BytesIO(data)) as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))


def find_changed_frames(data, clean):
    """Return the indices of the audio frames that differ from `clean`, which must have as many frames."""
    pairs = zip(read_audio_packets(data), read_audio_packets(clean), strict=True)
    return [index for index, (frame, expected_frame) in enumerate(pairs) if frame != expected_frame]


def get_audio_pes_packets(data, pid=AUDIO_PID):
    """Return the TS packet indices of each audio PES packet."""
    indices = find_packet_indices(data, pid)
    return np.split(indices, np.flatnonzero(split_ts_packets(data)[indices, 1] & 0x40)[1:])


def generate_tones(layout, sample_count):
    """Return two tones per channel, which differ between the channels. An LFE channel gets low ones."""
    frequencies = [
        0.004 if channel.name == "LFE" else 0.05 + 0.013 * index
        for index, channel in enumerate(layout.channels)
    ]
    phases = np.outer(frequencies, np.arange(sample_count))
    return (0.3 * np.sin(phases) + 0.1 * np.sin(2.3 * phases)).astype(np.float32)


def compute_snr(signal, error):
    return 10 * np.log10(np.sum(signal**2) / (np.sum(error**2) + 1e-20))
