"""Tests that the output follows the input's aspect ratio, scan type and metadata."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from streamconceal.bitstream import sei
from streamconceal.bitstream.bits import START_CODE
from streamconceal.decode.frame import VideoProperties
from streamconceal.encode.metadata import insert_sei_messages
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import EncoderOptions, OutputCodec
from streamconceal.sidecar.outputs.raw import NutOutput
from streamconceal.sidecar.outputs.transport_stream import TsFileOutput
from streamconceal.sidecar.scan_tracker import ScanTracker
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_pes_packet,
    build_psi_packets,
    packetize_pes,
)
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme
from tests.support.live_simulation import SIZE, simulate_sidecar
from tests.support.sidecar_harness import assert_valid_multiplex
from tests.support.streams import TICKS_PER_FRAME, VIDEO_PID, iter_ffmpeg_frames, render_scene

SEGMENT_FRAMES = 15
NARROW, WIDE = Fraction(12, 11), Fraction(16, 11)
AFD_MESSAGE = sei.REGISTERED_USER_DATA, sei.ATSC_PREFIX + b"DTG1\x41\xfa"
MASTERING_DISPLAY_MESSAGE = 137, bytes.fromhex("33c286c41d4c0bb884d03e803d1340420098968000000032")
CONTENT_LIGHT_MESSAGE = 144, b"\x03\xe8\x01\x90"


def encode_segment(codec, sample_aspect_ratio=NARROW, *, size=SIZE, interlaced=False, messages=()):
    """Return the (data, PTS, DTS) of one GOP, in frame periods. Only the first picture has `messages`."""
    context = av.CodecContext.create({"h264": "libx264"}.get(codec, codec), "w")
    (context.width, context.height), context.pix_fmt = size, "yuv420p"
    context.time_base, context.sample_aspect_ratio = Fraction(1, 25), sample_aspect_ratio
    context.options = {"bf": "2", "g": "99", "threads": "1"} | (
        {"x264-params": "bff=1"} if interlaced else {}
    )
    packets = []
    for index in range(SEGMENT_FRAMES):
        frame = av.VideoFrame.from_ndarray(render_scene(index, *size)).reformat(format="yuv420p")
        frame.pts = index
        packets += context.encode(frame)
    return [
        (insert_sei_messages(bytes(packet), () if packet.pts else messages, codec), packet.pts, packet.dts)
        for packet in packets + context.encode(None)
    ]


def run_segments(monkeypatch, codec, segments, create_output):
    parts = [build_psi_packets(Programme(1, {VIDEO_PID: STREAM_TYPES[codec]}), VIDEO_PID)]
    for index, segment in enumerate(segments, 1):
        for data, *timestamps in segment:
            pts, dts = ((index * SEGMENT_FRAMES + value) * TICKS_PER_FRAME for value in timestamps)
            parts.append(packetize_pes(VIDEO_PID, build_pes_packet(0xE0, data, pts, dts)))
    data, file = ContinuityCounterWriter().write_counters(np.concatenate(parts)).tobytes(), io.BytesIO()
    simulate_sidecar(monkeypatch, [(0, data)], create_output(file), is_live=False)
    return file.getvalue()


def transcode_segments(monkeypatch, codec, segments, output_codec=OutputCodec.H264):
    options = EncoderOptions(output_codec, gop=10)
    data = run_segments(
        monkeypatch, codec, segments, lambda file: TsFileOutput(file, options, SidecarMetrics())
    )
    assert_valid_multiplex(data)
    return data


def read_aspect_ratios(data):
    """Return the sample aspect ratio of each picture, in decoding order."""
    ratios = []
    with av.open(io.BytesIO(data)) as container:
        context = container.streams.video[0].codec_context
        context.thread_count = 1
        for packet in filter(lambda packet: packet.size, container.demux(video=0)):
            packet.decode()
            ratios.append(Fraction(context.sample_aspect_ratio.num, context.sample_aspect_ratio.den))
    return ratios


@pytest.mark.parametrize(
    ("codec", "output_codec"), [("mpeg2video", OutputCodec.H264), ("h264", OutputCodec.HEVC)]
)
def test_aspect_ratio_changes_at_the_same_frame_as_in_the_input(monkeypatch, codec, output_codec):
    # The picture is square, and MPEG-2 can signal only these display aspect ratios.
    ratios = [Fraction(4, 3), Fraction(16, 9), Fraction(4, 3)]
    data = transcode_segments(
        monkeypatch, codec, [encode_segment(codec, ratio) for ratio in ratios], output_codec
    )
    assert read_aspect_ratios(data) == [ratio for ratio in ratios for _ in range(SEGMENT_FRAMES)]
    key_indices = [index for index, frame in enumerate(iter_ffmpeg_frames(data)) if frame.key_frame]
    assert key_indices == [0, 10, 15, 20, 30, 40]


def test_scaled_frames_keep_their_display_aspect_ratio(monkeypatch):
    segments = [encode_segment("h264"), encode_segment("h264", size=(2 * SIZE[0], SIZE[1]))]
    ratios = read_aspect_ratios(transcode_segments(monkeypatch, "h264", segments))
    assert ratios == [NARROW] * SEGMENT_FRAMES + [2 * NARROW] * SEGMENT_FRAMES


def test_interlacing_changes_at_the_same_frame_as_in_the_input(monkeypatch):
    flags = [False, True, False]
    data = transcode_segments(
        monkeypatch, "h264", [encode_segment("h264", interlaced=flag) for flag in flags]
    )
    output_flags = [frame.interlaced_frame for frame in iter_ffmpeg_frames(data)]
    assert output_flags == [flag for flag in flags for _ in range(SEGMENT_FRAMES)]


def test_alternating_scan_flags_give_one_field_order():
    tracker = ScanTracker()
    inputs = [VideoProperties(Fraction(30), None, index % 3 != 2, index % 2 == 0) for index in range(60)]
    outputs = [tracker.update(properties) for properties in inputs]
    assert {(properties.interlaced, properties.top_field_first) for properties in outputs} == {(True, True)}


@pytest.mark.parametrize("output_codec", [OutputCodec.H264, OutputCodec.HEVC])
def test_hdr_metadata_is_at_every_key_frame(monkeypatch, output_codec):
    messages = [MASTERING_DISPLAY_MESSAGE, CONTENT_LIGHT_MESSAGE]
    data = transcode_segments(monkeypatch, "h264", [encode_segment("h264", messages=messages)], output_codec)
    header = sei.NAL_HEADERS[output_codec]
    with av.open(io.BytesIO(data)) as container:
        key_pictures = [bytes(packet) for packet in container.demux(video=0) if packet.is_keyframe]
    assert len(key_pictures) == 2
    for picture in key_pictures:
        sei_units = [unit for unit in picture.split(START_CODE) if unit.startswith(header)]
        assert set(messages) <= {
            message for unit in sei_units for message in sei.parse_messages(unit[len(header) :])
        }


def test_afd_persists_until_the_next_input_sequence(monkeypatch):
    segments = [encode_segment("mpeg2video", messages=[AFD_MESSAGE]), encode_segment("mpeg2video")]
    frames = iter_ffmpeg_frames(transcode_segments(monkeypatch, "mpeg2video", segments))
    values = [bytes(frame.side_data.get("AFD") or b"") for frame in frames]
    assert values == [b"\x0a"] * SEGMENT_FRAMES + [b""] * SEGMENT_FRAMES


def test_nut_output_keeps_the_aspect_ratio_and_logs_the_field_order(monkeypatch, caplog):
    caplog.set_level("INFO", "streamconceal")
    data = run_segments(monkeypatch, "h264", [encode_segment("h264", WIDE, interlaced=True)], NutOutput)
    with av.open(io.BytesIO(data)) as container:
        ratio = container.streams.video[0].sample_aspect_ratio
    assert Fraction(ratio.num, ratio.den) == WIDE
    entries = [record.fields for record in caplog.records if record.event == "video_format"]
    assert entries == [{"sample_aspect_ratio": "16/11", "field_order": "bff"}]
