"""Encodes a training clip with random parameters, and drops datagrams from the stream."""

import io
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np

_FRAME_RATE = 25
CODEC_PROBABILITIES = {"h264": 0.62, "hevc": 0.26, "mpeg2": 0.12}
"""The default probability of each codec."""


def _choose_encoder(codec: str, rng: np.random.Generator) -> tuple[str, dict[str, str]]:
    gop_size = rng.choice([16, 25, 32, 48, 60])
    if codec == "mpeg2":
        quantizer = str(rng.integers(3, 8))
        return "mpeg2video", {"g": str(rng.choice([12, 15])), "bf": "2", "qmin": quantizer, "qmax": quantizer}
    if codec == "hevc":
        params = f"keyint={gop_size}:repeat-headers=1:frame-threads=1:pools=1:log-level=none"
        params += ":bframes=0" * (rng.random() < 0.15)
        return "libx265", {"preset": "veryfast", "crf": str(rng.integers(21, 31)), "x265-params": params}
    params = f"keyint={gop_size}:bframes={rng.choice([0, 0, 2, 3, 3])}"
    params += f":slices={rng.choice([1, 1, 1, 4])}:cpu-independent=1"
    optional_params = {
        "open-gop=1": 0.35,
        "tff=1": 0.25,
        "ref=1": 0.3,
        "direct=temporal": 0.12,
        "intra-refresh=1": 0.05,
    }
    params += "".join(
        f":{param}" for param, probability in optional_params.items() if rng.random() < probability
    )
    return "libx264", {"preset": "faster", "crf": str(rng.integers(19, 29)), "x264-params": params}


def encode_stream(frames: list[np.ndarray], codec: str, rng: np.random.Generator) -> bytes:
    (name, options), data = _choose_encoder(codec, rng), io.BytesIO()
    if "tff" in options.get("x264-params", "") and rng.random() < 0.5:
        for frame, next_frame in pairwise(frames):
            frame[1::2] = next_frame[1::2]
    with av.open(data, "w", "mpegts") as sink:
        stream = sink.add_stream(name, rate=_FRAME_RATE, options=options)
        (stream.cctx.height, stream.cctx.width), stream.codec_context.thread_count = frames[0].shape[:2], 1
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            frame.pts, frame.time_base = index, Fraction(1, _FRAME_RATE)
            sink.mux(stream.encode(frame))
        sink.mux(stream.encode(None))
    return data.getvalue()


def decode_luma_planes(stream: bytes) -> list[np.ndarray]:
    with av.open(io.BytesIO(stream)) as source:
        return [frame.to_ndarray()[: frame.height].copy() for frame in source.decode(video=0)]


def drop_datagrams(stream: bytes, rng: np.random.Generator) -> bytes:
    """Drop random bursts, except in the first and last pictures, so that no frame changes its index."""
    datagram_size = 188 * int(rng.choice([3, 5, 7]))
    with av.open(io.BytesIO(stream)) as source:
        picture_starts = [packet.pos // datagram_size for packet in source.demux(video=0) if packet.size]
    lost_indices = set()
    for burst_start in rng.integers(
        picture_starts[1] + 1,
        max(picture_starts[-5], picture_starts[1] + 2),
        rng.choice([1, 2, 2, 3, 3, 4, 5, 8]),
    ):
        lost_indices.update(range(burst_start, min(burst_start + rng.geometric(0.5), picture_starts[-5])))
    retained_offsets = (
        offset
        for offset in range(0, len(stream), datagram_size)
        if offset // datagram_size not in lost_indices
    )
    return b"".join(stream[offset : offset + datagram_size] for offset in retained_offsets)
