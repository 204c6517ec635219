"""An output that lacks frames or has a corrupt splice is never committed. The tests break the writers."""

from pathlib import Path

import pytest

import streamconceal
from streamconceal.encode.y4m import Y4mWriter
from streamconceal.files import tasks
from streamconceal.files.smart_render import SmartRenderer
from streamconceal.mux.container.writer import ContainerWriter
from streamconceal.splice.spool import SpooledFrame
from tests.support.streams import (
    AUDIO_PID,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    remux_stream,
    split_ts_packets,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_damaged_stream(profile="h264", audio="aac"):
    clean = encode_stream(profile, 36, (96, 96), audio=audio, noise_level=0.01)
    return drop_packets(clean, get_packets_by_picture(clean)[20])


def assert_rejected(data, target, cause):
    Path("in").write_bytes(data)
    with pytest.raises(streamconceal.OutputError, match=f"^the output failed verification.*{cause}.*$"):
        streamconceal.repair("in", target, mode="live", report="report.json")
    assert list(Path().iterdir()) == [Path("in")]


def modify_written_file(monkeypatch, modify):
    write = SmartRenderer.write

    def write_and_modify(self, plan, spans, target):
        report = write(self, plan, spans, target)
        target.write_bytes(modify(target.read_bytes()))
        return report

    monkeypatch.setattr(SmartRenderer, "write", write_and_modify)


@pytest.mark.parametrize(
    ("muxer", "target", "audio", "stream_index", "cause"),
    [
        (None, "out.mp4", "aac", 0, "35 of 36 video frames"),
        ("mp4", "out.mkv", "aac", 0, "35 of 36 video frames"),
        (None, "out.mkv", "mp2", 1, "s of audio"),
        ("matroska", "out.mp4", "aac", 1, "s of audio"),
    ],
)
def test_packet_dropped_by_the_container_writer_is_an_error(
    monkeypatch, muxer, target, audio, stream_index, cause
):
    write_packets = ContainerWriter.write_packets

    def write_all_but_one(self, packets):
        pairs = list(packets)
        del pairs[[index for index, pair in enumerate(pairs) if pair[0] == stream_index][7]]
        write_packets(self, pairs)

    monkeypatch.setattr(ContainerWriter, "write_packets", write_all_but_one)
    data = make_damaged_stream(audio=audio)
    assert_rejected(remux_stream(data, muxer) if muxer else data, target, cause)


def find_second_audio_pes(data):
    indices = find_packet_indices(data, AUDIO_PID)
    start, stop = indices[split_ts_packets(data)[indices, 1] & 0x40 != 0][1:3]
    return indices[(indices >= start) & (indices < stop)]


@pytest.mark.parametrize(
    ("find_packets", "cause"),
    [(lambda data: get_packets_by_picture(data)[5], "35 of 36 video"), (find_second_audio_pes, "s of audio")],
)
def test_pes_packet_missing_from_a_transport_stream_is_an_error(monkeypatch, find_packets, cause):
    modify_written_file(monkeypatch, lambda data: drop_packets(data, find_packets(data)))
    assert_rejected(make_damaged_stream(), "out.ts", cause)


def test_incomplete_copy_of_an_undamaged_input_is_an_error(monkeypatch):
    modify_written_file(monkeypatch, lambda data: data[: len(data) // 2])
    assert_rejected(encode_stream("h264", 12, (96, 96)), "out.ts", "of 12 video frames")


def test_frame_missing_from_a_y4m_file_is_an_error(monkeypatch):
    write = Y4mWriter.write
    monkeypatch.setattr(Y4mWriter, "write", lambda self, frame: frame.index == 7 or write(self, frame))
    assert_rejected(make_damaged_stream(), "out.y4m", "35 of 36 video frames")


@pytest.mark.parametrize("is_span_end", [False, True])
@pytest.mark.parametrize(
    ("profile", "target"),
    [("h264", "out.mp4"), ("h264-open-cavlc", "out.ts"), ("hevc", "out.mkv"), ("mpeg2", "out.ts")],
)
def test_corrupt_frame_at_a_splice_point_is_an_error(monkeypatch, profile, target, is_span_end):
    reencode_span = tasks.reencode_span

    def reencode_and_corrupt(*arguments):
        splice, frames = reencode_span(*arguments)
        corrupted_frames.append(list(splice.coded_frames)[len(frames) if is_span_end else 0])
        return splice, frames

    def read_with_corruption(frame):
        data = read(frame)
        header_end = data.rindex(b"\0\0\1") + 5
        return data[:header_end] + b"\0\0\3" * 20 + b"\x80" if frame in corrupted_frames else data

    read, corrupted_frames = SpooledFrame.read, []
    monkeypatch.setattr(tasks, "reencode_span", reencode_and_corrupt)
    monkeypatch.setattr(SpooledFrame, "read", read_with_corruption)
    assert_rejected(make_damaged_stream(profile, None), target, "after a splice point, does not decode")
