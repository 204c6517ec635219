"""Test MP4 and Matroska inputs with audio that needs transcoding, or with corrupt headers or indexes."""

import io
import shutil
import subprocess
from collections import Counter
from fractions import Fraction

import av
import numpy as np
import pytest

import streamconceal
from tests.support.streams import compare_frames, decode_frames, encode_stream, remux_stream

FRAME_SIZE, FRAME_COUNT = (64, 96), 25
AAC_CONFIG_PREFIX, SAMPLE_RATE_PREFIX = b"\x63\xa2\x82\x11", b"\xb5\x88\x40"
"""The first bytes of the CodecPrivate and SamplingFrequency elements of an AAC track in Matroska."""


def generate_tone(layout, rate, format, start=0, seconds=1):
    frame = av.AudioFrame(format, layout, round(rate * seconds))
    for plane in frame.planes:
        dtype = np.dtype(np.int16 if format == "s16" else np.float32)
        wave = np.sin(np.arange(plane.buffer_size // dtype.itemsize) / 50) / 4
        plane.update((wave * (32767 if format == "s16" else 1)).astype(dtype))
    frame.sample_rate, frame.pts, frame.time_base = rate, round(start * rate), Fraction(1, rate)
    return frame


def build_matroska_with_audio(codec, tones):
    """Return a Matroska file with one second of video, and `tones` encoded with `codec`."""
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(encode_stream("h264-p", FRAME_COUNT, FRAME_SIZE))) as source,
        av.open(file, "w", "matroska") as sink,
    ):
        video = sink.add_stream_from_template(source.streams.video[0])
        audio = sink.add_stream(codec, tones[0].sample_rate, layout=tones[0].layout)
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream = video
            sink.mux(packet)
        for frame in tones:
            encoder = av.CodecContext.create(codec, "w")
            encoder.sample_rate, encoder.layout, encoder.format = (
                frame.sample_rate,
                frame.layout,
                frame.format,
            )
            for packet in (*encoder.encode(frame), *encoder.encode(None)):
                packet.stream = audio
                sink.mux(packet)
    return file.getvalue()


def measure_audio(data):
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    samples = np.hstack([frame.to_ndarray() for frame in frames])
    return len(samples), samples.shape[1] / frames[0].sample_rate, float(np.abs(samples).max())


@pytest.mark.parametrize(
    ("layout", "rate", "channels"),
    [("stereo", 48000, 2), ("stereo", 192000, 2), ("6.1", 44100, 8), ("hexadecagonal", 48000, 8)],
)
def test_pcm_is_transcoded_to_aac(repair, layout, rate, channels):
    """Matroska stores only the channel count of PCM, not its layout."""
    count, seconds, peak = measure_audio(
        repair(build_matroska_with_audio("pcm_s16le", [generate_tone(layout, rate, "s16")]), ".ts")[1]
    )
    assert (count, seconds) == (channels, pytest.approx(1, abs=0.06)) and peak > 0.1


def test_audio_with_layout_change_is_transcoded_completely(repair, monkeypatch):
    monkeypatch.setattr("streamconceal.mux.container.stream_selection._TS_CODECS", {"h264"})
    tones = [
        generate_tone("stereo", 48000, "fltp", 0.1, 0.5),
        generate_tone("5.1(side)", 48000, "fltp", 0.62, 0.5),
    ]
    report, data = repair(build_matroska_with_audio("ac3", tones), ".ts")
    assert "transcoding it to AAC" in report.notes[0]
    assert measure_audio(data)[1] == pytest.approx(1.05, abs=0.08)


def encode_with_ffmpeg(directory, name, options):
    inputs = "-f lavfi -i testsrc2=96x64:d=3 -f lavfi -i sine=d=3:r=48000 -f lavfi -i color=s=16x16:d=0.04"
    command = f"ffmpeg -v error {inputs} -map 0 -map 1 -c:v libx264 -g 25 -ac 2 -strict -2 {options}"
    subprocess.run([*command.split(), directory / name], check=True, timeout=60)
    return (directory / name).read_bytes()


def count_packets(data):
    with av.open(io.BytesIO(data)) as container:
        return Counter(packet.stream.codec_context.name for packet in container.demux() if packet.size)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not on the PATH")
@pytest.mark.parametrize(
    ("name", "options", "suffix"),
    [
        ("a.ts", "-c:a truehd", ".mkv"),
        ("a.mkv", "-c:a truehd", ".ts"),
        ("a.ts", "-c:a aac -mpegts_flags latm", ".ts"),
        ("a.ts", "-c:a libmp3lame -ar 44100 -t 2.98", ".ts"),
        ("a.ts", "-c:a libmp3lame -ar 44100", ".ts"),
        ("a.ts", "-c:a dca", ".ts"),
        ("a.mp4", "-c:a aac -map 2 -c:v:1 png -disposition:v:1 attached_pic", ".mp4"),
    ],
)
def test_video_repair_preserves_packet_counts_of_all_streams(repair, tmp_path, name, options, suffix):
    clean = encode_with_ffmpeg(tmp_path, name, options)
    with av.open(io.BytesIO(clean)) as container:
        offset = [packet.pos for packet in container.demux(video=0)][33] + 80
    report, output = repair(clean[:offset] + bytes(30) + clean[offset + 30 :], suffix)
    assert report.spans and count_packets(output) == count_packets(clean)


@pytest.mark.parametrize(("layout", "expected_codec"), [("mono", "aac"), ("stereo", "mp3")])
def test_mp2_with_forbidden_bit_rate_is_transcoded_for_mp4(repair, layout, expected_codec):
    """The encoder's default of 384 kbit/s is valid only in stereo. FFmpeg names all MPEG audio in MP4 mp3."""
    output = repair(build_matroska_with_audio("mp2", [generate_tone(layout, 48000, "s16", 0.1)]), ".mp4")[1]
    with av.open(io.BytesIO(output)) as container:
        assert container.streams.audio[0].codec_context.codec.canonical_name == expected_codec
    assert measure_audio(output)[1] == pytest.approx(1, abs=0.06)


def test_transcoded_audio_with_overlapping_timestamps_is_complete(repair):
    tones = [generate_tone("mono", 48000, "s16", start, 0.48) for start in (0.1, 0.557)]
    output = repair(build_matroska_with_audio("mp2", tones), ".mp4")[1]
    assert measure_audio(output)[1] == pytest.approx(0.96, abs=0.06)


def test_pcm_without_layout_is_written_to_mp4(repair):
    data = repair(build_matroska_with_audio("pcm_s16le", [generate_tone("stereo", 48000, "s16")]), ".mp4")[1]
    assert measure_audio(data)[:2] == (2, pytest.approx(1, abs=0.06))


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".ts"])
@pytest.mark.parametrize(
    ("profile", "offset"), [("h264", 6), ("h264", 0), ("hevc-closed", 26), ("hevc-closed", 0)]
)
def test_corrupt_configuration_record_is_rebuilt(repair, profile, offset, suffix):
    clean = encode_stream(profile, FRAME_COUNT, FRAME_SIZE)
    data = bytearray(remux_stream(clean, "matroska"))
    with av.open(io.BytesIO(data)) as container:
        data[data.index(container.streams.video[0].codec_context.extradata) + offset] ^= 0x20
    assert compare_frames(decode_frames(repair(data, suffix)[1]), decode_frames(clean))


@pytest.mark.parametrize(
    "flips", [[(AAC_CONFIG_PREFIX, 3, 0x10)], [(AAC_CONFIG_PREFIX, 3, 0x06), (SAMPLE_RATE_PREFIX, 2, 0x80)]]
)
def test_audio_with_corrupt_configuration_is_omitted_and_reported(repair, flips):
    clean = encode_stream("h264", FRAME_COUNT, FRAME_SIZE, audio="aac")
    data = bytearray(remux_stream(clean, "matroska"))
    for marker, offset, bits in flips:
        data[data.index(marker) + offset] ^= bits
    report, output = repair(data, ".ts")
    assert any("aac audio stream" in note and "omitting" in note.lower() for note in report.notes)
    assert compare_frames(decode_frames(output), decode_frames(clean))


def build_mp4_with_sample_size(size):
    data = bytearray(remux_stream(encode_stream("h264-p", FRAME_COUNT, FRAME_SIZE), "mp4"))
    offset = data.index(b"stsz") + 16 + 4 * 3
    data[offset : offset + 4] = size(len(data)).to_bytes(4)
    return data


def test_sample_larger_than_file_is_rejected(repair):
    with pytest.raises(streamconceal.InputError, match="index is damaged"):
        repair(build_mp4_with_sample_size(lambda _: 1 << 29), ".mkv")


def test_sample_overlapping_later_samples_requires_reencode(repair):
    data = build_mp4_with_sample_size(lambda file_size: file_size)
    with pytest.raises(streamconceal.InputError, match="--reencode"):
        repair(data, ".mkv")
    assert len(decode_frames(repair(data, ".mkv", reencode=True)[1])) == FRAME_COUNT
