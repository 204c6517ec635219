"""Reframe the DVD streams that a transport stream cannot carry as they are."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import cast

import av

from streamconceal.errors import InputError
from streamconceal.libav.packets import create_padded_packet
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.program_stream.parser import PesPacket
from streamconceal.transport.timestamps import compute_pts_delta

_LPCM_POINTER_END, _LPCM_FORMAT_OFFSET, _LPCM_HEADER_SIZE = 4, 5, 7
_LPCM_SAMPLE_RATES = (48_000, 96_000, 44_100, 32_000)
_MAX_SUBPICTURE_SIZE = 53_220


class PayloadConverter:
    """The base class, which changes nothing."""

    def convert(self, packet: PesPacket) -> Iterator[PesPacket]:
        yield packet

    def flush(self) -> Iterator[PesPacket]:
        yield from ()


class SubpictureAssembler(PayloadConverter):
    """Joins the fragments of each subpicture unit, which starts with its size, into one packet."""

    def __init__(self) -> None:
        self._unit: PesPacket | None = None

    def convert(self, packet: PesPacket) -> Iterator[PesPacket]:
        if self._unit is not None and packet.pts in (None, self._unit.pts):
            packet = self._unit._replace(payload=self._unit.payload + packet.payload)
        size = int.from_bytes(packet.payload[:2])
        is_valid = packet.pts is not None and 0 < size <= _MAX_SUBPICTURE_SIZE
        self._unit = packet if is_valid and len(packet.payload) < size else None
        if is_valid and self._unit is None:
            yield packet._replace(payload=packet.payload[:size])


def _create_lpcm_encoder(template: av.AudioFrame) -> av.AudioCodecContext:
    encoder = cast(av.AudioCodecContext, av.CodecContext.create("pcm_bluray", "w"))
    encoder.sample_rate, encoder.layout, encoder.format = (
        template.sample_rate,
        template.layout,
        template.format,
    )
    encoder.time_base = Fraction(1, template.sample_rate)
    try:
        encoder.open()
    except av.FFmpegError:
        description = f"{template.layout.name} at {template.sample_rate} Hz"
        raise InputError(f"LPCM audio in {description} is not supported") from None
    return encoder


class _LpcmRun:
    """Converts consecutive samples with one format."""

    def __init__(self, packet: PesPacket, start_pts: int) -> None:
        self._stream_id, self._start_pts = packet.stream_id, start_pts
        self.format_byte = packet.payload[_LPCM_FORMAT_OFFSET]
        self._sample_rate = _LPCM_SAMPLE_RATES[self.format_byte >> 4 & 3]
        bits_per_sample = (16 + 4 * (self.format_byte >> 6)) * ((self.format_byte & 7) + 1)
        self._bytes_per_tick = self._sample_rate * bits_per_sample / (8 * TICKS_PER_SECOND)
        self._decoder = cast(av.AudioCodecContext, av.CodecContext.create("pcm_dvd", "r"))
        self._encoder: av.AudioCodecContext | None = None
        self._byte_count = self._sample_count = 0

    def count_missing_bytes(self, pts: int) -> float:
        return compute_pts_delta(pts, self._start_pts) * self._bytes_per_tick - self._byte_count

    def encode(self, frame: av.AudioFrame | None) -> Iterator[PesPacket]:
        if frame is not None:
            self._encoder = self._encoder or _create_lpcm_encoder(frame)
            frame.pts, frame.time_base = self._sample_count, Fraction(1, self._sample_rate)
            self._sample_count += frame.samples
        for packet in self._encoder.encode(frame) if self._encoder else ():
            pts = self._start_pts + (packet.pts or 0) * TICKS_PER_SECOND // self._sample_rate
            yield PesPacket(self._stream_id, pts, None, bytes(packet))

    def convert(self, header: bytes, samples: bytes) -> Iterator[PesPacket]:
        self._byte_count, frames = self._byte_count + len(samples), []
        with suppress(av.FFmpegError):
            frames = self._decoder.decode(create_padded_packet(header[_LPCM_POINTER_END:] + samples))
        for frame in frames:
            yield from self.encode(frame)


class LpcmConverter(PayloadConverter):
    """Converts DVD LPCM losslessly to Blu-ray LPCM."""

    def __init__(self) -> None:
        self._run: _LpcmRun | None = None
        self._max_size, self._has_exact_timestamps = 0, False

    def flush(self) -> Iterator[PesPacket]:
        run, self._run = self._run, None
        yield from run.encode(None) if run else ()

    def convert(self, packet: PesPacket) -> Iterator[PesPacket]:
        header, samples = packet.payload[:_LPCM_HEADER_SIZE], packet.payload[_LPCM_HEADER_SIZE:]
        if not samples:
            return
        # The PTS is that of the frame to which the header points. FFmpeg's muxer always writes a pointer to
        # the first sample, so its timestamps are up to one packet late.
        skipped_size = max(int.from_bytes(header[2:_LPCM_POINTER_END]) - _LPCM_POINTER_END, 0)
        self._max_size = max(self._max_size, len(packet.payload))
        self._has_exact_timestamps |= skipped_size > 0
        tolerance = self._max_size / (2 if self._has_exact_timestamps else 1)
        if self._run and (
            packet.is_truncated
            or header[_LPCM_FORMAT_OFFSET] != self._run.format_byte
            or (
                packet.pts is not None
                and abs(self._run.count_missing_bytes(packet.pts) - skipped_size) > tolerance
            )
        ):
            yield from self.flush()
        if self._run is None and packet.pts is not None and not packet.is_truncated:
            self._run, samples = _LpcmRun(packet, packet.pts), samples[skipped_size:]
        if self._run and samples:
            yield from self._run.convert(header, samples)
