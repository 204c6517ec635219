"""Runs the recipes of docs/recipes.md with the third-party programs."""

import io
import socket
import subprocess

import av
import pytest

from tests.support.remote_harness import TIMEOUT_SECONDS, wait_until
from tests.support.sidecar_harness import (
    FAST_START_OPTIONS,
    LONG_TIMEOUT_OPTIONS,
    SidecarHarness,
    find_free_port,
    find_tone_onsets,
    skip_unless_installed,
)
from tests.support.streams import compare_frames, compute_psnr, decode_frames, encode_stream

SIZE = (176, 144)
FFMPEG = ("ffmpeg", "-nostdin", "-v", "error")
LOOPED_SOURCE = ("-re", "-stream_loop", -1, "-i", "in.ts", "-c", "copy", "-f", "mpegts")
PASSWORD = "s3cr3t@1"
MEDIAMTX_CONFIG = """
rtspAddress: 127.0.0.1:{port}
rtpAddress: 127.0.0.1:{rtp}
rtcpAddress: 127.0.0.1:{rtcp}
rtspTransports: [udp, tcp]
rtspAuthMethods: [{scheme}]
rtmp: no
hls: no
webrtc: no
srt: no
authInternalUsers:
- {{user: viewer, pass: "{password}", permissions: [{{action: read}}, {{action: publish}}]}}
paths:
  camera:
"""


@pytest.fixture
def harness(tmp_path):
    with SidecarHarness(tmp_path) as harness:
        yield harness


def write_clip(directory, profile, frames=48, audio="aac"):
    data = encode_stream(profile, frames, SIZE, audio=audio)
    (directory / "in.ts").write_bytes(data)
    return decode_frames(data)


def wait_for_success(program):
    assert program.popen.wait(TIMEOUT_SECONDS) == 0, program.log_path.read_text()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@skip_unless_installed("ffmpeg")
def test_ffmpeg_upstream_and_downstream_preserves_frames_and_sync(harness, tmp_path):
    reference_frames = write_clip(tmp_path, "h264")
    sidecar = harness.start_sidecar(
        "udp://127.0.0.1:0",
        "-",
        "--format",
        "nut",
        *LONG_TIMEOUT_OPTIONS,
        *FAST_START_OPTIONS,
        stdout=subprocess.PIPE,
    )
    with sidecar.popen.stdout as pipe:
        downstream = harness.start_program(
            *FFMPEG, "-f", "nut", "-i", "-", "-c:v", "ffv1", "-c:a", "pcm_s16le", "out.nut", stdin=pipe
        )
    url = f"udp://127.0.0.1:{sidecar.port}?pkt_size=1316"
    wait_for_success(harness.start_program(*FFMPEG, "-re", "-i", "in.ts", "-c", "copy", "-f", "mpegts", url))
    sidecar.stop_gracefully()
    wait_for_success(downstream)
    output = (tmp_path / "out.nut").read_bytes()
    assert compare_frames(decode_frames(output), reference_frames)
    assert find_tone_onsets(output) == pytest.approx([0, 1], abs=0.005)


@skip_unless_installed("ffmpeg")
def test_ffmpeg_rtp_with_sdp_is_received_in_sync(harness, tmp_path):
    reference_frames, port = write_clip(tmp_path, "hevc", 72), find_free_port()
    streams = ["-map", "0:v", "-c", "copy", "-f", "rtp", f"rtp://127.0.0.1:{port}"]
    streams += [
        "-map",
        "0:a",
        "-c",
        "aac",
        "-flags",
        "+global_header",
        "-f",
        "rtp",
        f"rtp://127.0.0.1:{port + 2}",
    ]
    wait_for_success(
        harness.start_program(*FFMPEG, "-t", "0.1", "-i", "in.ts", "-sdp_file", "in.sdp", *streams)
    )
    sidecar = harness.start_sidecar(
        tmp_path / "in.sdp", tmp_path / "out.ts", *LONG_TIMEOUT_OPTIONS, *FAST_START_OPTIONS
    )
    assert sidecar.port == port
    wait_for_success(harness.start_program(*FFMPEG, "-re", "-i", "in.ts", *streams))
    sidecar.stop_gracefully()
    output = (tmp_path / "out.ts").read_bytes()
    assert compute_psnr(decode_frames(output), reference_frames) > 35
    assert find_tone_onsets(output)[-2:] == pytest.approx([1, 2], abs=0.05)


@skip_unless_installed("gst-launch-1.0")
@pytest.mark.parametrize(
    ("profile", "payloader"),
    [
        ("h264", "tsdemux ! h264parse ! rtph264pay config-interval=-1 aggregate-mode=zero-latency"),
        ("hevc", "tsdemux ! h265parse ! rtph265pay config-interval=-1 aggregate-mode=zero-latency"),
        ("h264", "tsparse set-timestamps=true ! rtpmp2tpay"),
    ],
    ids=["h264", "hevc", "ts"],
)
def test_gstreamer_rtp_is_decoded_exactly(harness, tmp_path, profile, payloader):
    reference_frames = write_clip(tmp_path, profile, 30)
    sidecar = harness.start_sidecar(
        "rtp://127.0.0.1:0", tmp_path / "out.y4m", *LONG_TIMEOUT_OPTIONS, *FAST_START_OPTIONS
    )
    pipeline = f"filesrc location=in.ts ! {payloader} ! udpsink host=127.0.0.1 port={sidecar.port}"
    wait_for_success(harness.start_program("gst-launch-1.0", "-q", *pipeline.split()))
    sidecar.stop_gracefully()
    assert compare_frames(decode_frames((tmp_path / "out.y4m").read_bytes())[:24], reference_frames[:24])


@skip_unless_installed("ffmpeg", "mediamtx")
@pytest.mark.parametrize(
    ("transport", "scheme", "audio"), [("tcp", "digest", "mulaw"), ("udp", "basic", "alaw")]
)
def test_rtsp_source_reconnects_after_mediamtx_restart(harness, tmp_path, transport, scheme, audio):
    reference_frames = write_clip(tmp_path, "h264-p", 24)
    port = find_free_port(socket.SOCK_STREAM)
    rtp = find_free_port()
    settings = MEDIAMTX_CONFIG.format(port=port, rtp=rtp, rtcp=rtp + 1, scheme=scheme, password=PASSWORD)
    (tmp_path / "mediamtx.yml").write_text(settings)
    url = f"rtsp://viewer:{PASSWORD.replace('@', '%40')}@127.0.0.1:{port}/camera"

    def start_camera():
        server = harness.start_program("mediamtx")
        wait_until(lambda: is_listening(port) or server.popen.poll() is not None)
        assert server.popen.poll() is None, server.log_path.read_text()
        source = (
            "-re",
            "-stream_loop",
            -1,
            "-i",
            "in.ts",
            "-c:v",
            "copy",
            "-c:a",
            f"pcm_{audio}",
            "-ar",
            8000,
        )
        harness.start_program(*FFMPEG, *source, "-ac", 1, "-f", "rtsp", "-rtsp_transport", "tcp", url)
        return server

    server = start_camera()
    sidecar = harness.start_sidecar(
        url, tmp_path / "out.ts", "--rtsp-transport", transport, *FAST_START_OPTIONS
    )
    wait_until(lambda: sidecar.get_counter("frames", kind="picture") >= 30)
    unauthorized_sidecar = harness.start_sidecar(
        url.replace("s3", "xx"), tmp_path / "no.ts", *FAST_START_OPTIONS
    )
    server.stop()
    initial_frame_count = sidecar.get_counter("frames", kind="picture")
    start_camera()
    sidecar.wait_for_event("rtsp_playing", 2)
    wait_until(lambda: sidecar.get_counter("frames", kind="picture") >= initial_frame_count + 30)
    metrics_text = sidecar.fetch("/metrics")[1]
    sidecar.stop_gracefully()
    assert (
        unauthorized_sidecar.popen.wait(TIMEOUT_SECONDS) == 1
        and "rejected the user name" in unauthorized_sidecar.log_path.read_text()
    )
    assert (
        "cr3t" not in metrics_text + sidecar.log_path.read_text() + unauthorized_sidecar.log_path.read_text()
    )
    output = (tmp_path / "out.ts").read_bytes()
    assert compute_psnr(decode_frames(output)[:24], reference_frames) > 35
    assert len(find_tone_onsets(output)) >= 2
    with av.open(io.BytesIO(output)) as container:
        assert container.streams.audio[0].codec_context.name == "aac"


@skip_unless_installed("ffmpeg")
def test_encrypted_srt_from_ffmpeg_is_decoded_exactly(harness, tmp_path):
    reference_frames = write_clip(tmp_path, "h264-p", 24, audio=None)
    query = "passphrase=replace-this-passphrase"
    sidecar = harness.start_sidecar(
        f"srt://:0?{query}", tmp_path / "out.y4m", *LONG_TIMEOUT_OPTIONS, *FAST_START_OPTIONS
    )
    harness.start_program(*FFMPEG, *LOOPED_SOURCE, f"srt://127.0.0.1:{sidecar.port}?{query}")
    wait_until(lambda: sidecar.get_counter("frames") >= 24)
    sidecar.stop_gracefully()
    assert compare_frames(decode_frames((tmp_path / "out.y4m").read_bytes())[:24], reference_frames)


@skip_unless_installed("ffmpeg")
def test_http_from_ffmpeg_is_forwarded_to_ffmpeg_over_rtp(harness, tmp_path):
    reference_frames = write_clip(tmp_path, "h264-p", 24, audio=None)
    source = f"http://127.0.0.1:{find_free_port(socket.SOCK_STREAM)}/stream"
    target = f"rtp://127.0.0.1:{find_free_port()}"
    receiver = harness.start_program(
        *FFMPEG, "-analyzeduration", 200_000, "-i", target, "-c", "copy", "-frames:v", 12, "out.ts"
    )
    harness.start_program(*FFMPEG, *LOOPED_SOURCE, "-listen", 1, source)
    harness.start_sidecar(
        source, target, "--zero-latency", "--gop", 12, *LONG_TIMEOUT_OPTIONS, *FAST_START_OPTIONS
    )
    assert receiver.popen.wait(TIMEOUT_SECONDS) == 0
    frames = decode_frames((tmp_path / "out.ts").read_bytes())
    assert len(frames) == 12
    assert max(compute_psnr(frames[-1:], [frame]) for frame in reference_frames) > 30
