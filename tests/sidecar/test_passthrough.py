"""Checks that audio, captions, subtitles and SCTE 35 cues stay synchronized with the video."""

import io

import av
import numpy as np
import pytest

from streamconceal.encode.metadata import insert_captions
from streamconceal.sidecar.options import OutputCodec
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_pes_packet,
    packetize_pes,
    packetize_section,
)
from streamconceal.transport.ts.psi import compute_crc32
from tests.support.audio_streams import find_changed_frames
from tests.support.sidecar_harness import (
    FAST_START_OPTIONS,
    SidecarHarness,
    assert_valid_multiplex,
    find_tone_onsets,
    read_timestamps,
)
from tests.support.streams import (
    AUDIO_PID,
    REAL_CAPTURES_DIRECTORY,
    TICKS_PER_FRAME,
    VIDEO_PID,
    drop_packets,
    encode_stream,
    find_packet_indices,
    needs_real_captures,
    split_ts_packets,
)

SUBTITLE_PID, CUE_PID, PMT_PID = 0x120, 0x121, 0x40
PTS_PERIOD = 1 << 33
SUBTITLE = b"\x20\x00\x0f\x80\x00\x01\x00\x00\xff"


@pytest.fixture
def harness(tmp_path):
    with SidecarHarness(tmp_path) as harness:
        yield harness


def build_section(table, body):
    return bytes([table]) + (0xB000 | len(body) + 4).to_bytes(2) + body


def build_psi_packets():
    def build_entry(stream_type, pid, descriptors=b""):
        return bytes([stream_type, *(0xE000 | pid).to_bytes(2), 0xF0, len(descriptors)]) + descriptors

    header = b"\x00\x07\xc1\0\0"
    streams = (
        build_entry(0x1B, VIDEO_PID)
        + build_entry(0x03, AUDIO_PID, b"\x0a\x04fin\0")
        + build_entry(0x06, SUBTITLE_PID, b"\x59\x08swe\x10\0\1\0\1")
        + build_entry(0x86, CUE_PID)
    )
    pmt = build_section(2, header + b"\xe1\x00\xf0\x06\x05\x04CUEI" + streams)
    return [
        packetize_section(0, build_section(0, header + b"\x00\x07\xe0\x40")),
        packetize_section(PMT_PID, pmt),
    ]


def build_time_signal(pts):
    """Return a splice_info_section with a time_signal command (SCTE 35, 9.7.4)."""
    command = (0xFE << 32 | pts % PTS_PERIOD).to_bytes(5)
    return build_section(0xFC, bytes(7) + b"\xff\xf0\x05\x06" + command + b"\0\0")


def build_caption(index):
    return bytes([0xFC, 0x20 + index, 0x80])


def build_broadcast(start):
    """Return 2 s of TS packets from PTS `start`, with a subtitle at frame 30 and a cue for frame 40."""
    parts = build_psi_packets()
    with av.open(io.BytesIO(encode_stream("h264", 50, (176, 144), audio="mp2"))) as container:
        origin = container.streams.video[0].start_time
        for packet in sorted(
            (packet for packet in container.demux() if packet.size), key=lambda packet: packet.dts
        ):
            pts, dts = packet.pts - origin + start, packet.dts - origin + start
            if packet.stream.type == "audio":
                parts.append(packetize_pes(AUDIO_PID, build_pes_packet(0xC0, bytes(packet), pts)))
                continue
            index = (pts - start) // TICKS_PER_FRAME
            data = insert_captions(bytes(packet), build_caption(index), OutputCodec.H264)
            parts.append(packetize_pes(VIDEO_PID, build_pes_packet(0xE0, data, pts, dts)))
            if index == 20:
                parts.append(
                    packetize_pes(
                        SUBTITLE_PID, build_pes_packet(0xBD, SUBTITLE, start + 30 * TICKS_PER_FRAME)
                    )
                )
                parts.append(packetize_section(CUE_PID, build_time_signal(start + 40 * TICKS_PER_FRAME)))
    return np.concatenate(parts)


def read_captions(data):
    with av.open(io.BytesIO(data)) as container:
        return [bytes(frame.side_data.get("A53_CC") or b"") for frame in container.decode(video=0)]


def read_splice_times(data):
    sections = [
        packet[5 : 8 + packet[7]].tobytes()
        for packet in split_ts_packets(data)[find_packet_indices(data, CUE_PID)]
    ]
    assert all(compute_crc32(section) == 0 for section in sections)
    return [
        (int.from_bytes(section[4:9]) + int.from_bytes(section[14:19])) % PTS_PERIOD for section in sections
    ]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_all_streams_stay_in_sync_across_pts_wrap_and_discontinuity(harness, codec):
    data = (
        ContinuityCounterWriter()
        .write_counters(
            np.concatenate([build_broadcast(PTS_PERIOD - 25 * TICKS_PER_FRAME), build_broadcast(10**9)])
        )
        .tobytes()
    )
    output = harness.run_on_stdin(data, "--codec", codec, "--programme", 7, *FAST_START_OPTIONS)
    video_pts = sorted(pts % PTS_PERIOD for pts in read_timestamps(output, video=0))
    video_pts = video_pts[-25:] + video_pts[:-25]
    assert len(video_pts) == 100 and set(np.diff(video_pts) % PTS_PERIOD) == {TICKS_PER_FRAME}
    assert read_captions(output) == [build_caption(index) for index in range(50)] * 2
    assert read_splice_times(output) == [video_pts[40], video_pts[90]]
    assert [pts % PTS_PERIOD for pts in read_timestamps(output, subtitles=0)] == [
        video_pts[30],
        video_pts[80],
    ]
    assert find_tone_onsets(output) == pytest.approx([0, 1, 2, 3], abs=0.02)
    with av.open(io.BytesIO(output)) as container:
        stream_languages = [(stream.id, stream.language) for stream in container.streams]
        assert container.streams.video[0].codec_context.name == codec
    assert stream_languages == [(VIDEO_PID, None), (AUDIO_PID, "fin"), (SUBTITLE_PID, "swe"), (CUE_PID, None)]


def test_damaged_audio_frame_is_replaced_and_other_audio_is_unchanged(harness):
    clean = ContinuityCounterWriter().write_counters(build_broadcast(10**6)).tobytes()
    audio_indices = find_packet_indices(clean, AUDIO_PID)
    pes_start_indices = audio_indices[split_ts_packets(clean)[audio_indices, 1] & 0x40 != 0]
    output = harness.run_on_stdin(drop_packets(clean, [pes_start_indices[3] + 1]), *FAST_START_OPTIONS)
    assert find_changed_frames(output, clean) == [3]
    assert_valid_multiplex(output)


@needs_real_captures
def test_real_capture_retains_captions(harness):
    data = (REAL_CAPTURES_DIRECTORY / "h264_cea608.ts").read_bytes()
    output = harness.run_on_stdin(data, "--preset", "ultrafast", *FAST_START_OPTIONS)
    assert b"".join(read_captions(output)) == b"".join(read_captions(data)) != b""
