"""Uncompressed outputs: YUV4MPEG2 with video only, and NUT with video and PCM audio."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import BinaryIO, cast

import av
import numpy as np

from streamconceal.decode.frame import Frame
from streamconceal.encode.encoder import VideoEncoder
from streamconceal.encode.presets import RAW_VIDEO_CONFIG
from streamconceal.encode.y4m import Y4mWriter
from streamconceal.libav.packets import create_padded_packet
from streamconceal.runtime.logs import log_warning
from streamconceal.sidecar.outputs.base import Output
from streamconceal.sidecar.side_data import SideData
from streamconceal.transport.audio_parser import AudioFrame, AudioParser, Resampler
from streamconceal.transport.model import TICKS_PER_SECOND, Fragment
from streamconceal.transport.ts.descriptors import get_audio_codec, get_language
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType
from streamconceal.transport.ts.psi import Programme

# The maximum wait for the format of each audio stream, and for late audio before silence is inserted.
_AUDIO_TIMEOUT_TICKS = 3 * TICKS_PER_SECOND // 2
_MAX_PENDING_BYTES = 512 << 20
_TOLERANCE_SECONDS = 0.015


class Y4mOutput(Output):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._writer = file, Y4mWriter(file)

    def write(self, frame: Frame, side_data: SideData) -> None:
        self._writer.write(frame)
        self._file.flush()


class _PcmTrack:
    """A gapless track in the format of its first frame, whose sample count determines the timestamps."""

    def __init__(
        self, container: av.container.OutputContainer, first_frame: av.AudioFrame, language: str
    ) -> None:
        self._sample_rate, self._layout = first_frame.sample_rate, first_frame.layout
        self._stream = cast(
            av.AudioStream, container.add_stream("pcm_f32le", self._sample_rate, layout=first_frame.layout)
        )
        if language:
            self._stream.metadata["language"] = language
        self._sample_count = 0
        self._resampler = Resampler("flt", self._layout, self._sample_rate)

    def add_frame(self, frame: AudioFrame, origin: int) -> Iterator[av.Packet]:
        start_sample = round((frame.pts - origin) * self._sample_rate / TICKS_PER_SECOND)
        gap_samples = (
            start_sample - self._sample_count
            if abs(start_sample - self._sample_count) > _TOLERANCE_SECONDS * self._sample_rate
            else 0
        )
        yield from self._generate_silence(gap_samples)
        samples = [
            resampled.to_ndarray().ravel()
            for decoded_frame in frame.decoded
            for resampled in self._resample(decoded_frame)
        ]
        if samples:
            yield from self._build_packets(
                np.concatenate(samples)[max(-gap_samples, 0) * self._layout.nb_channels :]
            )

    def fill_to(self, ticks: int) -> Iterator[av.Packet]:
        return self._generate_silence(ticks * self._sample_rate // TICKS_PER_SECOND - self._sample_count)

    def _resample(self, frame: av.AudioFrame) -> list[av.AudioFrame]:
        frame.pts = None
        return self._resampler(frame)

    def _generate_silence(self, sample_count: int) -> Iterator[av.Packet]:
        return self._build_packets(np.zeros(max(sample_count, 0) * self._layout.nb_channels, np.float32))

    def _build_packets(self, samples: np.ndarray) -> Iterator[av.Packet]:
        if sample_count := len(samples) // self._layout.nb_channels:
            packet = create_padded_packet(samples.tobytes())
            packet.stream = self._stream
            packet.time_base = Fraction(1, self._sample_rate)
            packet.is_keyframe = True
            packet.pts = packet.dts = self._sample_count
            packet.duration = sample_count
            self._sample_count += sample_count
            yield packet


class NutOutput(Output):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        # Raw frames are too large to buffer for interleaving with late audio.
        options = {"max_interleave_delta": "1", "flush_packets": "1", "write_index": "0"}
        self._container = av.open(file, "w", "nut", options)
        self._video_encoder: VideoEncoder | None = None
        self._programme: Programme | None = None
        self._audio_parsers: list[tuple[tuple[int, str], AudioParser]] = []
        """The (PID, codec) and parser of each track. A new sender's audio streams are assigned in PMT order.
        """
        self._tracks: dict[int, _PcmTrack] = {}
        self._pending_frames: list[Frame] = []
        self._pending_audio: list[tuple[int, AudioFrame]] = []
        self._origin_pts = 0

    def set_programme(self, programme: Programme, audio_lag: int) -> None:
        if programme is not self._programme:
            audio_streams = [
                (pid, codec) for pid in programme.stream_types if (codec := get_audio_codec(programme, pid))
            ]
            existing_parsers = dict(self._audio_parsers)
            self._audio_parsers = [
                (stream, existing_parsers.get(stream) or AudioParser(stream[1])) for stream in audio_streams
            ]
        self._programme = programme

    def write_payload_unit(self, unit: PayloadUnit) -> None:
        for track, ((pid, codec), parser) in enumerate(self._audio_parsers):
            if unit.pid == pid and unit.unit_type == PayloadUnitType.AUDIO:
                for frame in parser.feed(
                    Fragment(pid, codec, unit.payload, 0, unit.pts, payload_unit_start=True)
                ):
                    self._add_audio(track, frame)

    def _add_audio(self, track: int, frame: AudioFrame) -> None:
        if self._video_encoder is None:
            self._pending_audio.append((track, frame))
        elif track in self._tracks:
            self._container.mux(list(self._tracks[track].add_frame(frame, self._origin_pts)))

    def write(self, frame: Frame, side_data: SideData) -> None:
        if self._video_encoder is None:
            self._pending_frames.append(frame)
        else:
            self._container.mux(self._video_encoder.encode(frame, frame.pts - self._origin_pts))

    def advance(self, pts: int) -> None:
        if self._video_encoder is None and not self._pending_frames:
            self._pending_audio.clear()
        elif self._video_encoder is None and self._can_write_header(pts):
            self._create_streams()
        for track in self._tracks.values():
            self._container.mux(list(track.fill_to(pts - self._origin_pts - _AUDIO_TIMEOUT_TICKS)))
        self._file.flush()

    def _can_write_header(self, pts: int) -> bool:
        first_frame, tracks_with_audio = self._pending_frames[0], {track for track, _ in self._pending_audio}
        pending_bytes = len(self._pending_frames) * sum(plane.nbytes for plane in first_frame.planes)
        return (
            len(tracks_with_audio) >= len(self._audio_parsers)
            or pts - first_frame.pts > _AUDIO_TIMEOUT_TICKS
            or pending_bytes > _MAX_PENDING_BYTES
        )

    def _create_streams(self) -> None:
        assert self._programme
        self._origin_pts = self._pending_frames[0].pts
        self._video_encoder = VideoEncoder(self._container, self._pending_frames[0], RAW_VIDEO_CONFIG)
        for track, ((pid, _), _) in enumerate(self._audio_parsers):
            if first_frame := next(
                (frame for frame_track, frame in self._pending_audio if frame_track == track), None
            ):
                self._tracks[track] = _PcmTrack(
                    self._container, first_frame.decoded[0], get_language(self._programme, pid)
                )
            else:
                log_warning("stream_left_out", pid=pid, cause="no decodable audio frame at the start")
        included_pids = {pid for (pid, _), _ in self._audio_parsers} | {(self._programme.video or (None,))[0]}
        for pid in sorted(self._programme.stream_types.keys() - included_pids):
            log_warning("stream_left_out", pid=pid, cause="not a supported audio stream")
        for track, audio in self._pending_audio:
            self._add_audio(track, audio)
        for frame in self._pending_frames:
            self.write(frame, SideData())
        self._pending_frames, self._pending_audio = [], []

    def finish(self) -> None:
        if self._pending_frames:
            self._create_streams()
        if self._video_encoder:
            # With frame threading, the rawvideo encoder also buffers frames.
            self._container.mux(self._video_encoder.flush())
        for track, (_, parser) in enumerate(self._audio_parsers):
            for frame in parser.finish():
                self._add_audio(track, frame)
        self._container.close()
        self._file.flush()

    def close(self) -> None:
        with suppress(av.FFmpegError, OSError):
            self._container.close()
