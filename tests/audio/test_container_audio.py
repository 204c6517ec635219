"""Test the detection and replacement of damaged audio in MP4 and Matroska files."""

import io
import random

import av
import pytest

import streamconceal
from streamconceal.audio.concealment import conceal_frames
from streamconceal.transport.audio_parser import AudioFrame
from tests.support.audio_streams import (
    encode_audio_stream,
    find_changed_frames,
    measure_audio_seconds,
    read_audio_packets,
)
from tests.support.streams import collect_decoder_errors

MUXERS = {".mp4": "mp4", ".mkv": "matroska"}


def overwrite_frames(data, indices, generate_bytes=bytes):
    frames = read_audio_packets(data)
    for index in indices:
        data = data.replace(frames[index], generate_bytes(len(frames[index])))
    return data


def retime_audio(data, get_pts):
    """Remux to Matroska. `get_pts` maps an audio packet's index and all timestamps to a PTS, or None."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "matroska") as sink:
        streams = [sink.add_stream_from_template(stream) for stream in source.streams]
        packets = [packet for packet in source.demux() if packet.size]
        audio_packets = [packet for packet in packets if packet.stream.type == "audio"]
        timestamps = [packet.pts for packet in audio_packets]
        for index, packet in enumerate(audio_packets):
            packet.pts = packet.dts = get_pts(index, timestamps)
        for packet in (packet for packet in packets if packet.pts is not None):
            packet.stream = streams[packet.stream.index]
            sink.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [("aac", ".mp4"), ("aac", ".mkv"), ("ac3", ".mp4"), ("mp2", ".mkv"), ("flac", ".mkv")],
)
def test_zeroed_frames_are_replaced_and_others_are_copied(tmp_path, repair, codec, suffix):
    clean = encode_audio_stream(codec, MUXERS[suffix])
    assert repair(clean, suffix)[1] == clean
    report, output = repair(overwrite_frames(clean, [5, 6, 12]), suffix)
    assert find_changed_frames(output, clean) == [5, 6, 12]
    assert [(loss.pid, loss.language) for loss in report.audio_losses] == [(1, "fin")] * 2
    assert len(report.silences) == 2
    assert collect_decoder_errors(output) == []
    assert streamconceal.inspect(tmp_path / "in").is_damaged


def test_random_aac_frames_do_not_invalidate_later_frames(repair):
    clean, indices = encode_audio_stream("aac", "mp4"), range(2, 90, 2)
    output = repair(overwrite_frames(clean, indices, random.Random(0).randbytes), ".mp4")[1]
    assert find_changed_frames(output, clean) == list(indices)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_aac_frame_with_corrupt_tail_is_replaced(repair, suffix):
    clean = encode_audio_stream("aac", MUXERS[suffix])
    frames = read_audio_packets(clean)
    index = next(index for index in range(5, 80) if len(frames[index]) > len(frames[index + 1]) + 8)
    # The decoder returns the shorter frame, and then fails on the remaining bytes.
    corrupt_frame = frames[index + 1].ljust(len(frames[index]), b"\x21")
    report, output = repair(clean.replace(frames[index], corrupt_frame), suffix)
    assert find_changed_frames(output, clean) == [index]
    assert len(report.silences) == 1
    assert collect_decoder_errors(output) == []


@pytest.mark.parametrize("codec", ["ac3", "mp2"])
def test_truncated_frame_is_replaced(repair, codec):
    clean, file = encode_audio_stream(codec, "matroska"), io.BytesIO()
    frame = read_audio_packets(clean)[20]
    with av.open(io.BytesIO(clean)) as source, av.open(file, "w", "matroska") as sink:
        streams = [sink.add_stream_from_template(stream) for stream in source.streams]
        for packet in (packet for packet in source.demux() if packet.size):
            copy = av.Packet(frame[:120]) if bytes(packet) == frame else packet
            copy.pts, copy.dts, copy.time_base = packet.pts, packet.dts, packet.time_base
            copy.stream = streams[packet.stream.index]
            sink.mux(copy)
    report, output = repair(file.getvalue(), ".ts")
    assert find_changed_frames(output, clean) == [20]
    assert len(report.silences) == 1
    assert collect_decoder_errors(output) == []


def test_mostly_undecodable_track_in_intact_container_is_copied(repair):
    data = overwrite_frames(encode_audio_stream("aac", "mp4"), range(30, 90), random.Random(0).randbytes)
    report, output = repair(data, ".mp4")
    assert output == data
    assert any("was not checked" in note for note in report.notes)


def test_aac_without_audio_specific_config_is_concealed():
    with av.open(io.BytesIO(encode_audio_stream("aac", "mp4"))) as container:
        packet = list(container.demux(audio=0))[5]
        frame = AudioFrame(bytes(packet), packet.decode(), "aac")
        decoder = container.streams.audio[0].codec_context
        decoded = [
            decoder.decode(av.Packet(data))[0] for data in conceal_frames(frame, [frame.data], 2, []).frames
        ]
    assert [frame.samples for frame in decoded] == [1024, 1024]
    assert 0 < decoded[1].to_ndarray().std() < frame.decoded[0].to_ndarray().std()


def test_zeroed_first_and_last_frames_are_replaced(repair):
    clean = encode_audio_stream("ac3", "matroska")
    last_index = len(read_audio_packets(clean)) - 1
    output = repair(overwrite_frames(clean, [0, last_index]), ".mkv")[1]
    assert find_changed_frames(output, clean) == [0, last_index]


@pytest.mark.parametrize("codec", ["aac", "pcm_s16le"])
def test_missing_packets_are_filled(repair, codec):
    clean = encode_audio_stream(codec, "matroska")
    damaged = retime_audio(clean, lambda index, timestamps: None if 30 <= index < 37 else timestamps[index])
    output = repair(damaged, ".mkv")[1]
    assert find_changed_frames(output, clean) == list(range(30, 37))
    assert measure_audio_seconds(output) == pytest.approx(measure_audio_seconds(clean), abs=0.025)


def test_frames_with_repeated_timestamps_are_kept(repair):
    clean = encode_audio_stream("aac", "matroska")
    data = retime_audio(clean, lambda index, timestamps: timestamps[index - (index in (20, 40, 60))])
    report, output = repair(data, ".mp4")
    assert not report.is_damaged
    assert find_changed_frames(output, clean) == []


def test_timestamp_jitter_is_not_damage(repair):
    rng = random.Random(0)
    data = retime_audio(
        encode_audio_stream("aac", "matroska"),
        lambda index, timestamps: timestamps[index] + 22 * (index > 50) + rng.randrange(15),
    )
    assert not repair(data, ".mkv")[0].is_damaged
