"""Input above a limit of docs/robustness.md is rejected with its cause, within memory and CPU time limits."""

import json
import os
import resource
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest

import streamconceal
from streamconceal import InputError
from streamconceal.bitstream.bits import START_CODE, BitReader, escape, pack_bits, ue, unescape
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_pes_packet,
    build_section,
    packetize_pes,
    packetize_section,
)
from tests.support.captures import build_capture
from tests.support.streams import (
    TS_PACKET_SIZE,
    VIDEO_PID,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
)

FRAME_SIZE = (96, 96)
MIB = 1 << 20
MEMORY_BYTES, CPU_SECONDS = 768 * MIB, 15


def _set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


@pytest.fixture
def run_with_limits(tmp_path):
    """Return a function that runs a command with `data` as both the file `in` and standard input."""

    def run(data, *arguments):
        (tmp_path / "in").write_bytes(data)
        command = [sys.executable, "-m", "streamconceal", *(arguments or ("repair", "in", "out.mkv"))]
        # Thread stacks and buffers count against RLIMIT_DATA, and the default thread count depends on the
        # machine.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
        with (tmp_path / "in").open("rb") as stdin:
            return subprocess.run(
                command,
                stdin=stdin,
                capture_output=True,
                text=True,
                cwd=tmp_path,
                preexec_fn=_set_resource_limits,
                env=environment,
                timeout=120,
            )

    return run


@pytest.fixture
def assert_rejected(run_with_limits, tmp_path):
    def check(data, cause, *arguments):
        before = {"in", *(path.name for path in tmp_path.iterdir())}
        result = run_with_limits(data, *arguments)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
        assert cause in result.stderr
        assert {path.name for path in tmp_path.iterdir()} == before

    return check


def _resize_sequence_header(nal_unit, codec, side):
    if codec == "mpeg2":
        return nal_unit[:1] + b"\xff\xff\xff" + nal_unit[4:] if nal_unit[:1] == b"\xb3" else nal_unit
    nal_header = {"h264": b"\x67", "hevc": b"\x42\x01"}[codec]
    if not nal_unit.startswith(nal_header):
        return nal_unit
    bits = BitReader(unescape(nal_unit[len(nal_header) :])).bits
    old, new = (ue(size // 16 - 1 if codec == "h264" else size) * 2 for size in (FRAME_SIZE[0], side))
    assert bits.count(old) == 1
    return nal_header + escape(pack_bits(bits.replace(old, new).rstrip("0"))) + b"\0"


def make_oversized_stream(codec, headers=slice(None), side=16000):
    """Return a raw stream of at least three GOPs, whose selected `headers` declare an oversized picture."""
    nal_units = encode_stream(codec, 72, FRAME_SIZE, raw=True).split(START_CODE)
    for index in [
        index
        for index, nal_unit in enumerate(nal_units)
        if _resize_sequence_header(nal_unit, codec, side) != nal_unit
    ][headers]:
        nal_units[index] = _resize_sequence_header(nal_units[index], codec, side)
    return START_CODE.join(nal_units)


def wrap_in_transport_stream(video):
    tables = encode_stream("h264", 72, FRAME_SIZE)[: 3 * TS_PACKET_SIZE]
    return (
        tables
        + ContinuityCounterWriter()
        .write_counters(packetize_pes(VIDEO_PID, build_pes_packet(0xE0, video, 0)))
        .tobytes()
    )


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2"])
def test_oversized_picture_is_rejected(assert_rejected, codec):
    assert_rejected(make_oversized_stream(codec), "is above the limit of")


def test_excessive_width_is_rejected(tmp_path):
    nal_units = encode_stream("h264", 72, FRAME_SIZE, raw=True).split(START_CODE)
    wide = ue(16400 // 16 - 1) + ue(FRAME_SIZE[1] // 16 - 1)
    for index in (index for index, nal_unit in enumerate(nal_units) if nal_unit[:1] == b"\x67"):
        bits = BitReader(unescape(nal_units[index][1:])).bits.replace(ue(FRAME_SIZE[0] // 16 - 1) * 2, wide)
        nal_units[index] = b"\x67" + escape(pack_bits(bits.rstrip("0")))
    (tmp_path / "in").write_bytes(START_CODE.join(nal_units))
    with pytest.raises(InputError, match="16400x96 is above the limit"):
        streamconceal.inspect(tmp_path / "in")


def test_sidecar_rejects_oversized_picture(run_with_limits):
    result = run_with_limits(
        wrap_in_transport_stream(make_oversized_stream("h264")),
        "sidecar",
        "-",
        "out.ts",
        "--policy",
        "freeze",
    )
    assert result.returncode == 1
    assert "16000x16000 is above the limit" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("muxer", ["mpegts", "mp4"])
def test_oversized_picture_is_rejected_before_ffmpeg_decodes_it(assert_rejected, muxer):
    video = wrap_in_transport_stream(make_oversized_stream("h264"))
    if muxer == "mp4":
        good = remux_stream(encode_stream("h264", 72, FRAME_SIZE), "mp4")
        index = good.index(b"avcC") + 12
        size = int.from_bytes(good[index - 2 : index])
        header = _resize_sequence_header(good[index : index + size], "h264", 16000)[:size]
        video = good.replace(good[index : index + size], header)
    assert_rejected(video, "16000x16000 is above the limit")


def test_change_to_oversized_resolution_is_rejected(tmp_path):
    (tmp_path / "in").write_bytes(
        encode_stream("h264", 72, FRAME_SIZE, raw=True) + make_oversized_stream("h264")
    )
    with pytest.raises(InputError, match="16000x16000 is above the limit"):
        streamconceal.inspect(tmp_path / "in")


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2"])
def test_single_oversized_header_is_tolerated(tmp_path, codec):
    (tmp_path / "in").write_bytes(make_oversized_stream(codec, slice(1, 2)))
    assert streamconceal.inspect(tmp_path / "in").pictures >= 70


def test_oversized_single_slice_picture_is_rejected(assert_rejected):
    assert_rejected(
        encode_stream("h264", 1, FRAME_SIZE, raw=True) + b"\x55\xaa" * (40 * MIB), "above the limit of 64 MiB"
    )


def test_oversized_multi_slice_picture_is_rejected(assert_rejected):
    video = encode_stream("mpeg2", 1, FRAME_SIZE, raw=True)
    assert_rejected(video + (START_CODE + b"\6" + b"\x55" * MIB) * 65, "above the limit of 64 MiB")


def test_excessive_slice_count_is_rejected(assert_rejected):
    video = encode_stream("mpeg2", 1, FRAME_SIZE, raw=True)
    assert_rejected(video + (START_CODE + b"\6\x55") * (1 << 18), "limit of 262,144 slices")


@pytest.mark.parametrize(("junk", "status"), [(31, 0), (32, 1)])
def test_video_must_start_within_the_probe_limit(run_with_limits, junk, status):
    result = run_with_limits(
        b"\x55" * junk * MIB + encode_stream("h264", 72, FRAME_SIZE, raw=True), "inspect", "in"
    )
    assert (result.returncode, "neither MPEG-TS nor" in result.stderr) == (status, bool(status))


@pytest.mark.parametrize("blank", [b"\0", b"\xff"])
def test_trailing_padding_is_not_a_picture(run_with_limits, blank):
    result = run_with_limits(
        encode_stream("h264", 72, FRAME_SIZE, raw=True) + blank * (80 * MIB), "inspect", "in", "--json"
    )
    assert json.loads(result.stdout)["pictures"] == 72


def _build_psi_packets(pid, table_id, number, body):
    return packetize_section(pid, build_section(table_id, number, 0, body)).tobytes()


def test_excessive_ts_stream_count_is_rejected(assert_rejected):
    def build_pmt(number):
        pids = range(0x200 + 30 * number, 0x200 + 30 * (number + 1))
        streams = b"".join(b"\x1b" + (0xE000 | pid).to_bytes(2) + b"\xf0\0" for pid in pids)
        return _build_psi_packets(0x1000, 2, 2 + number, b"\xe1\0\xf0\0" + streams)

    assert_rejected(
        encode_stream("h264", 72, FRAME_SIZE) + b"".join(map(build_pmt, range(18))), "limit of 512 streams"
    )


def test_excessive_programme_count_is_rejected(assert_rejected):
    empty = b"".join(_build_psi_packets(0x1000, 2, number, b"\xe1\0\xf0\0") for number in range(2, 20_000))
    assert_rejected(encode_stream("h264", 72, FRAME_SIZE) + empty, "limit of 256 programmes")


@pytest.mark.parametrize("count", [513, 5000])
def test_excessive_container_stream_count_is_rejected(assert_rejected, count):
    video = remux_stream(encode_stream("h264", 1, FRAME_SIZE), "mp4")
    movie, track = video.index(b"moov") - 4, video.index(b"trak") - 4
    tracks = video[track:][: int.from_bytes(video[track : track + 4])] * (count - 1)
    size = (len(video) - movie + len(tracks)).to_bytes(4)
    assert_rejected(video[:movie] + size + video[movie + 4 :] + tracks, "limit of 512 streams")


@pytest.mark.parametrize(("lost", "written"), [(216, 336), (264, 72)])
@pytest.mark.parametrize("profile", ["h264-p", "hevc-closed", "mpeg2-intra"])
def test_outage_is_filled_up_to_ten_seconds(tmp_path, profile, lost, written):
    clean = encode_stream(profile, 336, FRAME_SIZE)
    packets = np.concatenate(get_packets_by_picture(clean)[48 : 48 + lost])
    assert len(packets) % 16
    (tmp_path / "in").write_bytes(drop_packets(clean, packets))
    # After an unfilled gap, MPEG-2 gets one placeholder frame for the last anchor.
    extra_frame_count = profile == "mpeg2-intra" and lost > 250
    assert sum(1 for _ in streamconceal.frames(tmp_path / "in")) == written + extra_frame_count


def test_outage_of_hours_is_not_filled(run_with_limits, tmp_path):
    clean = encode_stream("h264-p", 96, FRAME_SIZE, times=(*range(48), *range(10**6, 10**6 + 48)))
    result = run_with_limits(
        drop_packets(clean, get_packets_by_picture(clean)[47]), "repair", "in", "out.ts", "--mode", "live"
    )
    assert result.returncode == 0, result.stderr
    assert 95 <= len(decode_frames((tmp_path / "out.ts").read_bytes())) <= 96


def test_mp4_sample_count_beyond_file_size_is_rejected(assert_rejected):
    video = bytearray(remux_stream(encode_stream("h264", 72, FRAME_SIZE), "mp4"))
    index = video.index(b"stsz") + 8
    video[index : index + 8] = struct.pack(">II", 1, 80_000_000)
    index = video.index(b"stsc") + 16
    video[index : index + 4] = struct.pack(">I", 80_000_000)
    index = video.index(b"stts") + 12
    video[index : index + 4] = struct.pack(">I", 80_000_000)
    assert_rejected(bytes(video), "80,000,000 samples")


def test_pcap_record_beyond_file_size_is_rejected(assert_rejected):
    header = build_capture([b"x"])[:32]
    assert_rejected(header + b"\xff" * 8 + bytes(60), "the capture holds no")


def test_oversized_loss_map_is_rejected(assert_rejected, tmp_path):
    (tmp_path / "map").write_bytes(b" " * (65 * MIB))
    assert_rejected(
        encode_stream("h264", 72, FRAME_SIZE), "limit of 64 MiB", "inspect", "in", "--loss-map", "map"
    )


def test_oversized_sdp_file_is_rejected(assert_rejected, tmp_path):
    (tmp_path / "in.sdp").write_text("v=0\n" + "a=x\n" * (1 << 14))
    assert_rejected(b"", "longer than 65536 bytes", "sidecar", "in.sdp", "out.ts")


def test_oversized_image_file_is_rejected(assert_rejected, tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(1024 * MIB + 1)
    assert_rejected(b"", "limit of 1 GiB", "image", "huge.png", "out.png", "--denoise")


def test_excessive_image_dimensions_are_rejected(assert_rejected):
    png = bytearray(cv2.imencode(".png", np.zeros((8, 8, 4), np.uint16))[1])
    png[16:24] = struct.pack(">II", 20_000, 20_000)
    png[29:33] = zlib.crc32(png[12:29]).to_bytes(4)
    assert_rejected(bytes(png), "the limit is 67,108,864 pixels", "image", "in", "out.png", "--mask", "in")
