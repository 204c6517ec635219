"""Builds MP4 and Matroska files, damages them, and reads their packets through the corrected view."""

import io
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from streamconceal.runtime.tasks import ignore_warning
from streamconceal.transport.containers import iter_packets, open_container
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.inputs import open_input
from tests.support.streams import encode_stream

FRAME_COUNT, FRAME_SIZE = 72, (128, 96)
LAYOUTS = {
    "mp4": ("mp4", {}),
    "mp4-faststart": ("mp4", {"movflags": "faststart"}),
    "mp4-fragments": ("mp4", {"movflags": "frag_keyframe+empty_moov+delay_moov"}),
    "mp4-cmaf": ("mp4", {"movflags": "frag_keyframe+empty_moov+default_base_moof+global_sidx"}),
    "mkv": ("matroska", {}),
    "mkv-live": ("matroska", {"live": "1", "write_crc32": "0"}),
}


class Sample(NamedTuple):
    stream_index: int
    pts: int
    data: bytes
    offset: int


@cache
def build_container(
    layout, profile="h264", audio="aac", video_count=1, *, frame_count=FRAME_COUNT, size=FRAME_SIZE
):
    """Return a file with `video_count` equal video tracks and, unless `audio` is None, noise as audio."""
    muxer, options = LAYOUTS[layout]
    with tempfile.TemporaryDirectory() as directory:
        # The faststart and global_sidx flags reopen the output by name.
        path = Path(directory, "container")
        with (
            av.open(io.BytesIO(encode_stream(profile, frame_count, size))) as source,
            av.open(path, "w", muxer, {"fflags": "+bitexact", **options}) as sink,
        ):
            videos = [sink.add_stream_from_template(source.streams.video[0]) for _ in range(video_count)]
            if audio:
                stream = sink.add_stream(audio, 48000, layout="mono", bit_rate=32000)
                noise = np.random.default_rng(0).uniform(-0.2, 0.2, (1, 1920 * frame_count))
                frame = av.AudioFrame.from_ndarray(noise.astype(np.float32), "fltp", "mono")
                frame.sample_rate, frame.pts, frame.time_base = 48000, 0, Fraction(1, 48000)
                sink.mux([*stream.encode(frame), *stream.encode(None)])
            start = source.streams.video[0].start_time
            for packet in iter_packets(source):
                for video in videos:
                    copy = av.Packet(bytes(packet))
                    copy.pts, copy.dts, copy.duration = (
                        packet.pts - start,
                        packet.dts - start,
                        packet.duration,
                    )
                    copy.time_base, copy.is_keyframe, copy.stream = (
                        packet.time_base,
                        packet.is_keyframe,
                        video,
                    )
                    sink.mux(copy)
        return path.read_bytes()


def zero_bytes(data, offset, size):
    return data[:offset] + bytes(len(data[offset : offset + size])) + data[offset + size :]


def remove_bytes(data, offset, size):
    return data[:offset] + data[offset + size :]


def repeat_bytes(data, offset, size):
    return data[: offset + size] + data[offset:]


def truncate_bytes(data, offset, size):
    return data[:offset]


def read_samples(data):
    """Return the samples that the corrected view of `data` has, and the damage of the container."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        # FFmpeg's audio parsers would join a damaged sample to the next one.
        options = {"fflags": "+noparse+nofillin"}
        with (
            open_input(file.name, None, DeclaredLosses(), ignore_warning) as source,
            open_container(source.recording, source.reader.demuxer, **options) as container,
        ):
            samples = [
                Sample(packet.stream.index, packet.pts, bytes(packet), packet.pos)
                for packet in iter_packets(container)
            ]
            return samples, source.recording.view.losses if source.recording.view else []
