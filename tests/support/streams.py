"""Encodes, damages and decodes streams for the tests."""

import io
import random
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

TS_PACKET_SIZE = 188
VIDEO_PID, AUDIO_PID = 0x100, 0x101
TICKS_PER_FRAME = 3600
SAMPLE_PATH = Path(__file__).parents[2] / "samples" / "bunny-damaged.ts"
REAL_CAPTURES_DIRECTORY = Path(__file__).parents[3] / "shared" / "data" / "wild"
needs_real_captures = pytest.mark.skipif(
    not REAL_CAPTURES_DIRECTORY.is_dir(), reason="the broadcast captures are not here"
)


def _make_x264_profile(params, pix_fmt="yuv420p"):
    return (
        "libx264",
        pix_fmt,
        {"preset": "faster", "crf": "21", "x264-params": f"{params}:scenecut=0:cpu-independent=1"},
    )


def _make_x265_profile(params, pix_fmt="yuv420p"):
    params += ":scenecut=0:repeat-headers=1:frame-threads=1:pools=2:log-level=none"
    return "libx265", pix_fmt, {"preset": "veryfast", "crf": "21", "x265-params": params}


def _make_mpeg2_profile(pix_fmt="yuv420p", **options):
    return "mpeg2video", pix_fmt, {"g": "12", "bf": "2", "qmin": "4", "qmax": "4", **options}


PROFILES = {
    "h264": _make_x264_profile("keyint=24:bframes=3:b-adapt=0"),
    "h264-p": _make_x264_profile("keyint=24:bframes=0:ref=1"),
    "h264-cavlc": _make_x264_profile("keyint=24:bframes=0:cabac=0"),
    "h264-sliced": _make_x264_profile("keyint=24:bframes=2:b-adapt=0:slices=4"),
    "h264-mbaff": _make_x264_profile("keyint=24:bframes=3:b-adapt=0:open-gop=1:tff=1"),
    "h264-open-cavlc": _make_x264_profile("keyint=24:bframes=2:b-adapt=0:open-gop=1:cabac=0:cqm=jvt"),
    "h264-bff": _make_x264_profile("keyint=24:bframes=0:bff=1"),
    "h264-422-10": _make_x264_profile("keyint=24:bframes=2", "yuv422p10le"),
    "h264-refresh": _make_x264_profile("keyint=12:bframes=0:ref=1:intra-refresh=1"),
    "h264-intra": _make_x264_profile("keyint=1"),
    "hevc": _make_x265_profile("keyint=24"),
    "hevc-closed": _make_x265_profile("keyint=24:open-gop=0:bframes=0"),
    "hevc-sliced": _make_x265_profile("keyint=24:slices=3:ctu=32"),
    "hevc-422-10": _make_x265_profile("keyint=24", "yuv422p10le"),
    "mpeg2": _make_mpeg2_profile(),
    "mpeg2-intra": _make_mpeg2_profile(g="1", bf="0"),
    "mpeg2-422i": _make_mpeg2_profile("yuv422p", flags="+ildct+ilme"),
}
RAW_MUXERS = {"h264": "h264", "hevc": "hevc", "mpeg2": "mpeg2video"}


@cache
def _generate_background(seed):
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(rng.random((side, side, 3), np.float32), (1024, 1024), interpolation=cv2.INTER_CUBIC)
        for side in (8, 40, 256)
    ]
    return np.clip(150 * layers[0] + 70 * layers[1] + 35 * layers[2] - 50 * (seed % 2), 0, 255).astype(
        np.uint8
    )


def render_scene(time, width=352, height=288, seed=0):
    """Return an RGB image of a panning background, with a patch that moves in the opposite direction."""
    shift = np.float32([[1, 0, -100 - 2.3 * time], [0, 1, -100 - 0.7 * time]])
    picture = cv2.warpAffine(
        _generate_background(seed), shift, (width, height), borderMode=cv2.BORDER_REFLECT
    )
    x, y = int(20 + 3 * time) % (width - 48), height // 2
    picture[y : y + 48, x : x + 48] = 255 - _generate_background(seed)[:48, :48]
    return picture


def _render_frame(index, size, scene_cut_index, motion_jump_index, interlaced):
    seed = int(scene_cut_index is not None and index >= scene_cut_index)
    index += 1.5 * (motion_jump_index is not None and index >= motion_jump_index)
    picture = render_scene(index, *size, seed)
    if interlaced:
        picture[1::2] = render_scene(index + 0.5, *size, seed)[1::2]
    return picture


def _add_tone(container, stream, seconds, noise_level=0):
    """Encode a 0.1 s tone at the start of each second. Noise makes every audio frame unique."""
    time = np.arange(int(48000 * seconds)) / 48000
    wave = (0.5 * np.sin(2000 * np.pi * time) * (time % 1 < 0.1)).astype(np.float32)
    wave += np.random.default_rng(0).normal(0, noise_level, len(wave)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(np.stack([wave, wave]), "fltp", "stereo")
    frame.sample_rate, frame.pts, frame.time_base = 48000, 0, Fraction(1, 48000)
    container.mux([*stream.encode(frame), *stream.encode(None)])


@cache
def encode_stream(
    profile,
    frame_count=48,
    size=(352, 288),
    *,
    raw=False,
    audio=None,
    times=None,
    scene_cut_index=None,
    motion_jump_index=None,
    noise_level=0,
):
    encoder, pix_fmt, options = PROFILES[profile]
    file = io.BytesIO()
    with av.open(
        file, "w", RAW_MUXERS[profile.split("-")[0]] if raw else "mpegts", {"max_interleave_delta": "0"}
    ) as container:
        video = container.add_stream(encoder, 25, dict(options))
        (video.cctx.width, video.cctx.height), video.cctx.pix_fmt = size, pix_fmt
        video.codec_context.thread_count = 1
        if audio:
            audio_stream = container.add_stream(audio, 48000)
            audio_stream.metadata["language"] = "fin"
            _add_tone(container, audio_stream, frame_count / 25, noise_level)
        for index in range(frame_count):
            picture = _render_frame(
                index, size, scene_cut_index, motion_jump_index, profile in ("h264-mbaff", "mpeg2-422i")
            )
            frame = av.VideoFrame.from_ndarray(picture).reformat(format=pix_fmt)
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 25)
            if index == scene_cut_index:
                frame.pict_type = av.video.frame.PictureType.I
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    return file.getvalue()


def copy_planes(frame):
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width].copy()
        for plane in frame.planes
    ]


def iter_ffmpeg_frames(data, **options):
    """Yield the frames of a single-threaded FFmpeg decode, skipping packets that fail."""
    with av.open(io.BytesIO(data)) as container:
        context = container.streams.video[0].codec_context
        context.thread_count, context.options = 1, options
        for packet in container.demux(video=0):
            try:
                yield from packet.decode()
            except av.FFmpegError:
                continue


def decode_frames(data, **options):
    return [copy_planes(frame) for frame in iter_ffmpeg_frames(data, **options)]


def decode_with_ffmpeg(data, clean):
    """Return FFmpeg's output for each frame of `clean`, repeating the previous frame for a missing one."""
    planes_by_pts, output_frames = {frame.pts: copy_planes(frame) for frame in iter_ffmpeg_frames(data)}, []
    for frame in iter_ffmpeg_frames(clean):
        output_frames.append(planes_by_pts.get(frame.pts) or output_frames[-1])
    return output_frames


def compute_psnr(frames, expected_frames, plane=0):
    peak = 255 if expected_frames[0][0].dtype == np.uint8 else 1023
    errors = [
        np.mean((frame[plane].astype(float) - expected_frame[plane]) ** 2)
        for frame, expected_frame in zip(frames, expected_frames, strict=True)
    ]
    return 10 * np.log10(peak**2 / max(np.mean(errors), 1e-9))


def compare_frames(frames, expected_frames):
    pairs = zip(frames, expected_frames, strict=False)
    return len(frames) == len(expected_frames) and all(
        np.array_equal(plane, expected_plane)
        for frame, expected_frame in pairs
        for plane, expected_plane in zip(frame, expected_frame, strict=True)
    )


def split_ts_packets(data):
    return np.frombuffer(data, np.uint8).reshape(-1, TS_PACKET_SIZE).copy()


def find_packet_indices(data, pid=VIDEO_PID):
    packets = split_ts_packets(data)
    return np.flatnonzero(((packets[:, 1].astype(int) & 0x1F) << 8 | packets[:, 2]) == pid)


def get_packets_by_picture(data):
    """Return the TS packet indices of each picture, in display order."""
    video_indices = find_packet_indices(data)
    groups = np.split(video_indices, np.flatnonzero(split_ts_packets(data)[video_indices, 1] & 0x40)[1:])
    with av.open(io.BytesIO(data)) as container:
        timestamps = [packet.pts for packet in container.demux(video=0) if packet.size]
    return [group for _, group in sorted(zip(timestamps, groups, strict=True), key=lambda pair: pair[0])]


def drop_packets(data, packet_indices):
    return np.delete(split_ts_packets(data), np.asarray(packet_indices, int), axis=0).tobytes()


def drop_bursts(data, seed, burst_count=3):
    """Drop `burst_count` runs of datagrams, except in the first picture and the last eight."""
    rng, groups = random.Random(seed), get_packets_by_picture(data)
    first, last = groups[0][-1] + 1, min(group[0] for group in groups[-8:])
    starts = [rng.randrange(first, last) for _ in range(burst_count)]
    return drop_packets(
        data, [index for start in starts for index in range(start, min(start + 7 * rng.randint(1, 3), last))]
    )


def remux_stream(data, muxer, options=None, prepare=lambda stream: None):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", muxer, options) as sink:
        streams = [sink.add_stream_from_template(stream) for stream in source.streams]
        prepare(streams[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = streams[packet.stream.index]
                sink.mux(packet)
    return file.getvalue()


def collect_decoder_errors(data):
    """Return the errors that FFmpeg logs or raises while decoding every audio and video stream."""
    av.logging.set_level(av.logging.ERROR)
    try:
        with (
            av.logging.Capture() as logged,
            av.open(io.BytesIO(data)) as container,
        ):
            streams = [
                stream
                for stream in (*container.streams.video, *container.streams.audio)
                if stream.codec_context
            ]
            for stream in streams:
                stream.codec_context.thread_count = 1
            logged.clear()
            for packet in container.demux(streams):
                try:
                    packet.decode()
                except av.FFmpegError as error:
                    logged.append((0, "", str(error)))
    finally:
        av.logging.set_level(None)
    return [message for _, _, message in logged]


def decode_audio(data, **options):
    """Return the samples of the first channel, concatenated without regard to timestamps."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.audio[0].codec_context.options = options
        parts = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
    return np.concatenate(parts) / (32768 if parts[0].dtype == np.int16 else 1)
