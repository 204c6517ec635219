"""Tests for MP4, Matroska, raw stream and packet capture inputs, and for loss maps."""

import io
import json
import struct

import av
import dpkt
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamconceal
from streamconceal import InputError
from streamconceal.transport.declared_loss import parse_loss_map
from tests.support.captures import build_capture
from tests.support.streams import (
    TS_PACKET_SIZE,
    collect_decoder_errors,
    compare_frames,
    compute_psnr,
    decode_audio,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
    split_ts_packets,
)

FRAME_SIZE = (176, 144)
MUXERS = {".mp4": "mp4", ".mkv": "matroska"}


def assert_repaired(report, output, clean, frames):
    expected, result = decode_frames(clean), decode_frames(output)
    assert [damage.frame for damage in report.damage] == frames
    (span,) = report.spans
    assert compare_frames(result[: span.first_frame], expected[: span.first_frame])
    assert compare_frames(result[span.last_frame + 1 :], expected[span.last_frame + 1 :])
    assert compute_psnr(result, expected) > 30
    assert collect_decoder_errors(output) == []


@pytest.mark.parametrize("suffix", MUXERS)
def test_clean_container_is_copied_byte_for_byte(repair, suffix):
    clean = remux_stream(encode_stream("h264", 72, FRAME_SIZE, audio="aac"), MUXERS[suffix])
    assert repair(clean, suffix)[1] == clean
    assert compare_frames(decode_frames(repair(clean, ".y4m")[1]), decode_frames(clean))


@pytest.mark.parametrize(
    ("source", "target"), [(".mp4", ".mp4"), (".mkv", ".mkv"), (".mp4", ".ts"), (".mkv", ".mp4")]
)
@pytest.mark.parametrize("profile", ["h264", "h264-mbaff", "hevc", "mpeg2"])
def test_container_remuxed_from_damaged_stream_is_repaired(repair, profile, source, target):
    clean = encode_stream(profile, 96, FRAME_SIZE, audio="aac")
    damaged = remux_stream(drop_packets(clean, get_packets_by_picture(clean)[48][4:]), MUXERS[source])
    report, output = repair(damaged, target)
    assert_repaired(report, output, clean, [48])
    # FFmpeg's MP4 demuxer trims the last audio frame of a track that starts with an empty edit.
    actual, expected = (decode_audio(data, flags2="+skip_manual") for data in (output, damaged))
    assert len(actual) == len(expected)


@pytest.mark.parametrize("options", [{}, {"codec": "hevc"}])
def test_rotation_is_preserved(repair, options):
    clean = encode_stream("h264", 72, FRAME_SIZE)
    damaged = remux_stream(
        drop_packets(clean, get_packets_by_picture(clean)[24][4:]),
        "mp4",
        prepare=lambda video: video.set_display_rotation(90),
    )
    with av.open(io.BytesIO(repair(damaged, ".mp4", **options)[1])) as container:
        assert next(container.decode(video=0)).rotation == 90


def test_unfinalized_mp4_is_rejected(repair):
    with pytest.raises(InputError, match="not finalized"):
        repair(remux_stream(encode_stream("h264", 72, FRAME_SIZE), "mp4")[:-2000], ".mp4")


def test_container_with_unsupported_codec_is_rejected(repair):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        video = container.add_stream("mpeg4", 25)
        container.mux([*video.encode(av.VideoFrame(640, 480)), *video.encode(None)])
    with pytest.raises(InputError, match="mpeg4 video is not supported"):
        repair(file.getvalue(), ".mp4")


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
@pytest.mark.parametrize("profile", ["h264", "h264-mbaff", "hevc", "mpeg2"])
def test_declared_range_in_raw_stream_is_repaired(repair, profile, suffix):
    clean = encode_stream(profile, 96, FRAME_SIZE, raw=True)
    damage_offset = clean.index(clean[:6], len(clean) * 2 // 5) + (3500 if profile == "hevc" else 1000)
    damaged = clean[:damage_offset] + b"\x55" * 100 + clean[damage_offset + 100 :]
    report, output = repair(damaged, suffix, {"byte_ranges": [{"offset": damage_offset, "length": 100}]})
    assert_repaired(report, output, clean, [48])


def test_declared_gap_of_sixteen_packets_is_detected(tmp_path, repair):
    clean = encode_stream("h264-p")
    packet_index = int(get_packets_by_picture(clean)[24][20])
    listing = {"byte_ranges": [{"offset": packet_index * TS_PACKET_SIZE, "length": 0}]}
    report, _ = repair(drop_packets(clean, range(packet_index, packet_index + 16)), ".ts", listing)
    assert (
        report.damage[0].share
        == repair(drop_packets(clean, range(packet_index, packet_index + 17)), ".ts")[0].damage[0].share
    )
    assert report.transport_losses[0].cause == "listed in the loss map"


@pytest.mark.parametrize("name", ["pts", "picture"])
def test_declared_macroblocks_are_concealed(tmp_path, repair, name):
    clean = encode_stream("h264-p", 72, FRAME_SIZE)
    entry = {name: 30 * 3600 if name == "pts" else 30, "first": 12, "count": 3}
    report, output = repair(clean, ".ts", {"macroblocks": [entry]})
    assert_repaired(report, output, clean, [30])
    lost = list(streamconceal.frames(tmp_path / "in", loss_map=tmp_path / "map"))[30].lost
    assert np.argwhere(lost)[[0, -1]].tolist() == [[16, 16], [31, 63]]


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ({"version": 2}, "version must be 1, got 2"),
        ({"byte_range": []}, "unknown key 'byte_range'"),
        ({"byte_ranges": [{"offset": "5", "length": 1}]}, r'byte_ranges\[0\] needs "offset"'),
        ({"byte_ranges": [{"offset": 5.5, "length": 1}]}, r'byte_ranges\[0\] needs "offset"'),
        ({"byte_ranges": [{"offset": 10**9, "length": 1}]}, "beyond the end"),
        ({"macroblocks": [{"first": 0, "count": 1}]}, 'either "pts" or "picture"'),
        ({"macroblocks": [{"picture": 0, "first": 98, "count": 2}]}, "a picture has 99"),
        ({"macroblocks": [{"picture": 999, "first": 0, "count": 1}]}, "not in the video"),
    ],
)
def test_invalid_loss_map_is_rejected(repair, listing, cause):
    with pytest.raises(InputError, match=cause):
        repair(encode_stream("h264-p", 72, FRAME_SIZE), ".ts", listing)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_loss_map_with_bom_and_crlf_is_parsed(encoding):
    text = '{\r\n "version": 1,\r\n "byte_ranges": [{"offset": 9, "length": 4},'
    text += ' {"offset": 2.0, "length": 8}]\r\n}\r\n'
    assert [(loss.offset, loss.size) for loss in parse_loss_map(text.encode(encoding)).ranges] == [(2, 11)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 20)), max_size=8))
def test_merged_ranges_cover_exactly_the_declared_bytes(ranges):
    text = json.dumps(
        {"version": 1, "byte_ranges": [{"offset": offset, "length": size} for offset, size in ranges]}
    )
    parsed = parse_loss_map(text.encode()).ranges
    covered = [offset for loss in parsed for offset in range(loss.offset, loss.offset + loss.size)]
    assert covered == sorted({offset for start, size in ranges for offset in range(start, start + size)})


def build_rtp_packet(payload_type, index, timestamp, payload, marker=False):
    return (
        struct.pack("!BBHII", 0x80, payload_type | marker << 7, (65500 + index) % 65536, timestamp, 1)
        + payload
    )


@pytest.mark.parametrize("writer", [dpkt.pcap.Writer, dpkt.pcapng.Writer])
@pytest.mark.parametrize("wrapped", [False, True])
def test_capture_of_transport_stream_is_repaired(repair, writer, wrapped):
    clean = encode_stream("h264-p", 72)
    datagrams = [
        part.tobytes()
        for part in np.split(split_ts_packets(clean), range(7, len(split_ts_packets(clean)), 7))
    ]
    if wrapped:
        datagrams = [build_rtp_packet(33, index, 0, payload) for index, payload in enumerate(datagrams)]
        datagrams[5], datagrams[6] = datagrams[6], datagrams[5]
    assert repair(build_capture(datagrams, writer), ".ts")[1] == clean
    del datagrams[get_packets_by_picture(clean)[24][30] // 7]
    assert_repaired(*repair(build_capture(datagrams, writer), ".ts"), clean, [24])


def test_capture_of_rtp_video_is_repaired(repair):
    clean, payloads = encode_stream("h264-p", 72), []
    with av.open(io.BytesIO(clean)) as container:
        for packet in (item for item in container.demux() if item.size):
            for nal_unit in (item.rstrip(b"\0") for item in bytes(packet).split(b"\0\0\1")[2:]):
                fragments = [nal_unit[offset : offset + 1200] for offset in range(1, len(nal_unit), 1200)]
                for index, fragment in enumerate(fragments):
                    flags = (index == 0) << 7 | (index == len(fragments) - 1) << 6 | nal_unit[0] & 0x1F
                    payloads.append(
                        (
                            packet.pts,
                            nal_unit
                            if len(fragments) == 1
                            else bytes([nal_unit[0] & 0xE0 | 28, flags]) + fragment,
                        )
                    )
    datagrams = [build_rtp_packet(96, index, *item) for index, item in enumerate(payloads)]
    assert compare_frames(decode_frames(repair(build_capture(datagrams), ".mp4")[1]), decode_frames(clean))
    del datagrams[[timestamp for timestamp, _ in payloads].index(24 * 3600) + 6]
    assert_repaired(*repair(build_capture(datagrams), ".mp4"), clean, [24])


def test_capture_without_video_is_rejected(repair):
    with pytest.raises(InputError, match="capture holds no"):
        repair(build_capture([b"hello"] * 9), ".ts")
