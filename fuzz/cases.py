"""The campaign's test cases. A seed determines the stream, container, impairments and repair options."""

import io
import random
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

import av
import dpkt

from streamconceal.transport.containers import iter_packets
from tests.support.captures import build_capture
from tests.support.sidecar_harness import build_rtp_packet, convert_to_rtp, split_datagrams
from tests.support.streams import (
    AUDIO_PID,
    PROFILES,
    RAW_MUXERS,
    VIDEO_PID,
    drop_packets,
    encode_stream,
    find_packet_indices,
    remux_stream,
)

FRAME_COUNT = 40
_CONTAINER_WEIGHTS = {"ts": 9, "raw": 3, "mp4": 2, "mkv": 2, "udp.pcap": 1, "rtp.pcap": 1, "video.pcapng": 2}
_OUTPUT_WEIGHTS = {"ts": 2, "mp4": 1, "mkv": 1, "y4m": 1}
_MODE_WEIGHTS = {"standard": 8, "live": 2}
_IMPAIRMENT_WEIGHTS = {
    "burst": 4,
    "loss": 3,
    "repeat": 2,
    "reorder": 2,
    "flip": 3,
    "truncate": 1,
    "zeros": 1,
    "cut": 1,
}
_HEADER_ERROR_PROBABILITY, _MATROSKA_HEADER_BYTES = 0.3, 800
_BYTE_IMPAIRMENTS = {"flip", "truncate", "zeros", "cut"}
MUXERS = {"ts": "mpegts", "mp4": "mp4", "fragmented.mp4": "mp4", "mkv": "matroska", "y4m": "yuv4mpegpipe"}


@dataclass
class CampaignCase:
    profile: str
    container: str
    impairments: list[str]
    output_format: str
    mode: str
    data: bytes = field(repr=False)
    must_succeed: bool
    """Whether the first half of `data` is intact and can be decoded without the second half."""
    is_undamaged: bool = False

    @property
    def demuxer(self) -> str:
        """FFmpeg's demuxer for `data` or, for a capture, for the transport stream in it."""
        if self.container == "raw":
            return RAW_MUXERS[self.profile.split("-")[0]].replace("mpeg2video", "mpegvideo")
        return MUXERS.get(self.container, "mpegts")

    def __str__(self) -> str:
        impairments = "+".join(self.impairments)
        return f"{self.profile} in {self.container}, {impairments}, {self.mode} to .{self.output_format}"


def encode_clean_stream(profile: str, container: str) -> bytes:
    """Return the loss-free raw stream or transport stream from which `container` is made."""
    # x265 is not deterministic for a picture that is one CTU wide, and writes invalid slices for two.
    size = (80 if profile.startswith("hevc") else 64, 96)
    if container == "raw":
        return encode_stream(profile, FRAME_COUNT, size, raw=True)
    audio = ("aac", "ac3", "mp2", None)[list(PROFILES).index(profile) % 4]
    return encode_stream(profile, FRAME_COUNT, size, audio=audio, noise_level=0.01)


@cache
def _make_clean_chunks(profile: str, container: str) -> list[bytes]:
    """Return the intact stream, split into datagrams or storage blocks."""
    stream = encode_clean_stream(profile, container)
    if container == "raw":
        return [stream[offset : offset + 400] for offset in range(0, len(stream), 400)]
    if container == "video.pcapng":
        return list(chain.from_iterable(convert_to_rtp(stream, size=200)))
    if container in ("mp4", "mkv"):
        stream = remux_stream(stream, MUXERS[container], {"fflags": "+bitexact"})
    if container == "fragmented.mp4":
        options = {"movflags": "delay_moov+default_base_moof", "frag_duration": "400000"}
        stream = remux_stream(remux_stream(stream, "mp4"), "mp4", options | {"fflags": "+bitexact"})
    if container == "rtp.pcap":
        return [
            build_rtp_packet(sequence_number, 900 * sequence_number, chunk, payload_type=33)
            for sequence_number, chunk in enumerate(split_datagrams(stream))
        ]
    return split_datagrams(stream)


def _apply_chunk_impairment(chunks: list[bytes], impairment: str, rng: random.Random) -> None:
    if impairment == "loss":
        loss_rate = rng.uniform(0.02, 0.3)
        chunks[:] = [chunk for chunk in chunks if rng.random() > loss_rate]
        return
    for _ in range(rng.randint(1, 4)):
        index = rng.randint(0, len(chunks))
        run = chunks[index : index + (rng.randint(1, 4) if impairment == "burst" else 1)]
        if impairment != "repeat":
            del chunks[index : index + len(run)]
        if impairment != "burst":
            destination = index + rng.choice([1, 1, 2, 3, 5, 9])
            chunks[destination:destination] = run


def _apply_byte_impairment(data: bytearray, impairment: str, rng: random.Random) -> None:
    if impairment == "truncate":
        del data[len(data) - rng.randint(0, len(data) // 2) :]
        del data[: rng.randint(0, len(data) // 2) * rng.randint(0, 1)]
    for _ in range(rng.choice([3, 30, 200]) if impairment == "flip" and data else 0):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    for _ in range(rng.randint(1, 3) if impairment in ("zeros", "cut") else 0):
        offset = rng.randint(0, len(data))
        byte_range = slice(offset, offset + rng.randint(1, 2000))
        data[byte_range] = bytes(len(data[byte_range]) * (impairment == "zeros"))


def _flip_header_bits(data: bytearray, rng: random.Random) -> None:
    """Flip bits in the container header, which is too small for uniformly distributed errors to hit."""
    start = max(data.rfind(b"moov"), 0)
    stop = len(data) if start else min(_MATROSKA_HEADER_BYTES, len(data))
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(start, stop)] ^= 1 << rng.randrange(8)


def _choose_weighted(weights: dict[str, int], rng: random.Random) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]


def _join_chunks(chunks: list[bytes], container: str) -> bytes:
    if "pcap" not in container:
        return b"".join(chunks)
    return build_capture(chunks, dpkt.pcapng.Writer if container.endswith("ng") else dpkt.pcap.Writer)


def _choose_container(profile: str, rng: random.Random) -> str:
    container = _choose_weighted(_CONTAINER_WEIGHTS, rng)
    return "rtp.pcap" if profile.startswith("mpeg2") and container == "video.pcapng" else container


def _keep_intact(profile: str, rng: random.Random) -> tuple[str, bytes]:
    container = _choose_container(profile, rng)
    return container, _join_chunks(_make_clean_chunks(profile, container), container)


def _drop_multiple_of_16(profile: str, rng: random.Random) -> tuple[str, bytes]:
    """Drop packets of one PID such that its 4-bit continuity counter has no gap."""
    clean = encode_clean_stream(profile, "ts")
    indices = find_packet_indices(clean, rng.choice([VIDEO_PID, VIDEO_PID, VIDEO_PID, AUDIO_PID]))
    indices = indices if len(indices) else find_packet_indices(clean)
    packet_count = rng.choice([16, 16, 32])
    start = rng.randrange(1, len(indices) - packet_count)
    return "ts", drop_packets(clean, indices[start : start + packet_count])


def _remux_after_loss(profile: str, rng: random.Random) -> tuple[str, bytes]:
    """Drop bursts from a transport stream, and remux it with FFmpeg, which removes the evidence."""
    chunks, container = _make_clean_chunks(profile, "ts"), rng.choice(["ts", "ts", "mp4", "mkv"])
    # The muxers need the first parameter sets.
    head, tail, file = chunks[: len(chunks) // 4], chunks[len(chunks) // 4 :], io.BytesIO()
    _apply_chunk_impairment(tail, "burst", rng)
    with (
        suppress(av.FFmpegError),
        av.open(io.BytesIO(b"".join(head + tail)), "r", "mpegts") as source,
        av.open(file, "w", MUXERS[container], {"fflags": "+bitexact"}) as sink,
    ):
        streams = [sink.add_stream_from_template(stream) for stream in source.streams]
        for packet in iter_packets(source):
            packet.stream = streams[packet.stream.index]
            with suppress(av.FFmpegError):
                sink.mux(packet)
    return container, file.getvalue()


def _damage_media_data(profile: str, rng: random.Random) -> tuple[str, bytes]:
    """Remove or zero bytes between the header of a container and its index, whose offsets do not change."""
    container = rng.choice(["mp4", "fragmented.mp4", "mkv"])
    clean = b"".join(_make_clean_chunks(profile, container))
    start = clean.index(b"\x1f\x43\xb6\x75" if container == "mkv" else b"mdat") + 4
    stop = clean.rindex(b"moov") - 4 if container == "mp4" else len(clean)
    media_data = bytearray(clean[start:stop])
    _apply_byte_impairment(media_data, rng.choice(["cut", "zeros"]), rng)
    return container, clean[:start] + media_data + clean[stop:]


# The key is the last digit of the seed. The other seeds combine random impairments.
_SCENARIOS = {
    0: ("no damage", _keep_intact),
    1: ("multiple of 16 packets", _drop_multiple_of_16),
    2: ("remuxed after loss", _remux_after_loss),
    4: ("removed or zeroed bytes", _damage_media_data),
}


def make_case(seed: int) -> CampaignCase:
    rng = random.Random(seed)
    codec = rng.choice(["h264", "hevc", "mpeg2"])
    profile = rng.choice([name for name in PROFILES if name.startswith(codec)])
    if seed % 10 not in _SCENARIOS:
        return _make_impaired_case(profile, rng)
    name, create_data = _SCENARIOS[seed % 10]
    container, data = create_data(profile, rng)
    output_format, mode = _choose_weighted(_OUTPUT_WEIGHTS, rng), _choose_weighted(_MODE_WEIGHTS, rng)
    is_undamaged = create_data is _keep_intact
    return CampaignCase(profile, container, [name], output_format, mode, data, is_undamaged, is_undamaged)


def _make_impaired_case(profile: str, rng: random.Random) -> CampaignCase:
    container = _choose_container(profile, rng)
    impairments = [_choose_weighted(_IMPAIRMENT_WEIGHTS, rng) for _ in range(rng.choice([1, 1, 2, 3]))]
    chunks = list(_make_clean_chunks(profile, container))
    clean = _join_chunks(chunks, container)
    # An MP4 file without its index tests nothing else, so most cases retain the moov box at its offset.
    moov_offset = clean.rindex(b"moov") - 4 if container == "mp4" and rng.random() < 0.8 else None
    if moov_offset:
        chunks = split_datagrams(clean[:moov_offset])
    for impairment in (name for name in impairments if name not in _BYTE_IMPAIRMENTS):
        _apply_chunk_impairment(chunks, impairment, rng)
    data = bytearray(_join_chunks(chunks, container))
    for impairment in (name for name in impairments if name in _BYTE_IMPAIRMENTS):
        _apply_byte_impairment(data, impairment, rng)
    if moov_offset:
        data = bytearray(
            clean[:48] + data[48:moov_offset].ljust(moov_offset - 48, b"\0") + clean[moov_offset:]
        )
    is_first_half_intact = container != "mp4" and data.startswith(clean[: len(clean) // 2])
    output_format, mode = _choose_weighted(_OUTPUT_WEIGHTS, rng), _choose_weighted(_MODE_WEIGHTS, rng)
    if container in ("mp4", "mkv") and data and rng.random() < _HEADER_ERROR_PROBABILITY:
        _flip_header_bits(data, rng)
        impairments, is_first_half_intact = [*impairments, "header"], False
    return CampaignCase(
        profile, container, impairments, output_format, mode, bytes(data), is_first_half_intact, data == clean
    )
