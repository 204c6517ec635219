"""End-to-end tests of the sidecar process, with loopback sockets and pipes."""

import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import datetime

import av
import numpy as np
import psutil
import pytest

import streamconceal
from streamconceal.remote.keys import Principal, make_keys
from streamconceal.remote.wire import PeerRole
from streamconceal.runtime import child_process
from streamconceal.sidecar import decoder_supervisor
from streamconceal.sidecar.checkpoint import Checkpoint, ReplayBuffer
from streamconceal.sidecar.input_session import InputSession
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions, SidecarPolicy
from streamconceal.transport.model import Fragment
from streamconceal.transport.ts.packetizer import read_pcrs
from streamconceal.transport.ts.psi import Programme
from streamconceal.transport.ts.reader import TsReader
from tests.support.remote_harness import TIMEOUT_SECONDS, wait_until
from tests.support.sidecar_harness import (
    DATAGRAM_SIZE,
    FAST_START_OPTIONS,
    LONG_TIMEOUT_OPTIONS,
    DatagramCapture,
    SidecarHarness,
    assert_valid_multiplex,
    convert_to_rtp,
    find_tone_onsets,
    read_timestamps,
    split_datagrams,
)
from tests.support.streams import (
    TICKS_PER_FRAME,
    compare_frames,
    compute_psnr,
    decode_frames,
    drop_bursts,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    split_ts_packets,
)

SIZE = (176, 144)


@pytest.fixture
def harness(tmp_path):
    with SidecarHarness(tmp_path) as harness:
        yield harness


def repair_as_file(directory, data, **options):
    (directory / "damaged.ts").write_bytes(data)
    report = streamconceal.repair(
        directory / "damaged.ts", directory / "file.y4m", mode="live", overwrite=True, **options
    )
    return (directory / "file.y4m").read_bytes(), report


def test_raw_output_from_udp_input_equals_live_mode_file_repair(harness, tmp_path):
    data = drop_bursts(encode_stream("h264", audio="mp2"), seed=1)
    sidecar = harness.start_sidecar("udp://127.0.0.1:0", tmp_path / "out.y4m", *LONG_TIMEOUT_OPTIONS)
    expected, report = repair_as_file(tmp_path, data)
    assert sidecar.fetch("/health")[0] == 503
    start_time = time.time()
    sidecar.send_datagrams(split_datagrams(data))
    wait_until(lambda: sidecar.fetch("/health")[0] == 200)
    assert sidecar.get_counter("losses", cause="continuity") > 0
    sidecar.stop_gracefully(signal.SIGINT)
    assert (tmp_path / "out.y4m").read_bytes() == expected
    log_entries = sidecar.get_events("frame_synthesised")
    assert [entry["frame"] for entry in log_entries] == [entry.frame for entry in report.damage] != []
    assert all(
        start_time <= datetime.fromisoformat(entry["time"]).timestamp() <= time.time()
        for entry in log_entries
    )


def test_remote_concealment_equals_local_result_for_all_methods(harness, tmp_path):
    broker = harness.start_broker()
    worker = harness.start("worker", "--broker", broker.address, "--device", "cpu")
    clean = encode_stream("h264-sliced", 20, SIZE)
    data = drop_packets(clean, get_packets_by_picture(clean)[6][-1:])
    remote = ("--broker", broker.address, "--deadline-ms", 1000 * TIMEOUT_SECONDS, *LONG_TIMEOUT_OPTIONS)
    worker.wait_for_event("broker_connected")
    outputs = set()
    for method in ("auto", "aep", "rha"):
        sidecar = harness.start_sidecar(
            "udp://127.0.0.1:0", tmp_path / f"{method}.y4m", "--method", method, *remote
        )
        sidecar.send_datagrams(split_datagrams(data))
        wait_until(lambda sidecar=sidecar: sidecar.get_counter("remote_jobs"))
        assert sidecar.get_counter("deadline_misses") == 0
        sidecar.stop_gracefully()
        outputs.add(output := (tmp_path / f"{method}.y4m").read_bytes())
        assert output == repair_as_file(tmp_path, data, method=method)[0]
    assert len(outputs) == 3


def test_worker_exit_and_broker_restart_drop_no_frame(harness, tmp_path):
    broker = harness.start_broker()
    address, worker = broker.address, harness.start_fake_worker(broker)
    clean = encode_stream("h264-p", 72, SIZE)
    groups = get_packets_by_picture(clean)
    boundaries = [0, groups[22][0], groups[46][0], len(split_ts_packets(clean))]
    parts = [
        drop_packets(split_ts_packets(clean)[start:end].tobytes(), groups[lost] - start)
        for start, end, lost in zip(boundaries, boundaries[1:], (12, 34, 58), strict=False)
    ]
    sidecar = harness.start_sidecar(
        "udp://127.0.0.1:0",
        tmp_path / "out.y4m",
        "--broker",
        address,
        "--deadline-ms",
        3000,
        *LONG_TIMEOUT_OPTIONS,
    )
    sidecar.send_datagrams(split_datagrams(parts[0]))
    wait_until(lambda: sidecar.get_counter("remote_jobs") == 1)
    worker.popen.send_signal(signal.SIGSTOP)
    sidecar.send_datagrams(split_datagrams(parts[1]))
    wait_until(lambda: broker.get_metric("broker_running") or sidecar.get_counter("deadline_misses"))
    worker.stop()
    wait_until(lambda: sidecar.get_counter("deadline_misses") == 1)
    broker.stop()
    broker = harness.start_broker(bind=address)
    harness.start_fake_worker(broker)
    wait_until(lambda: broker.get_metric("broker_peers", role="client"))
    sidecar.send_datagrams([b"garbage" * 100, *split_datagrams(parts[2])])
    wait_until(lambda: sidecar.get_counter("remote_jobs") + sidecar.get_counter("deadline_misses") >= 3)
    sidecar.stop_gracefully()
    assert len(decode_frames((tmp_path / "out.y4m").read_bytes())) == 72


def test_unknown_key_is_rejected(harness, tmp_path):
    make_keys(tmp_path / "keys", [Principal("client", PeerRole.CLIENT)])
    (tmp_path / "keys/broker/allowed/client.json").unlink()
    broker = harness.start_broker("--keys", tmp_path / "keys/broker")
    remote = ("--broker", broker.address, "--keys", tmp_path / "keys/client")
    sidecar = harness.start_sidecar("udp://127.0.0.1:0", tmp_path / "out.ts", *remote)
    assert sidecar.popen.wait(TIMEOUT_SECONDS) == 1
    assert "allow-list" in sidecar.log_path.read_text().splitlines()[-1]
    assert not (tmp_path / "out.ts").exists()


@pytest.mark.parametrize("policy", ["freeze", "drop"])
def test_freeze_and_drop_policies_output_only_intact_frames(harness, policy):
    clean = encode_stream("h264-p", 48, SIZE)
    reference_frames = decode_frames(clean)
    output_frames = decode_frames(
        harness.run_on_stdin(
            drop_packets(clean, get_packets_by_picture(clean)[10]), "--policy", policy, "--format", "y4m"
        )
    )
    assert compare_frames(
        output_frames,
        reference_frames[:10]
        + [reference_frames[9]] * (14 if policy == "freeze" else 0)
        + reference_frames[24:],
    )


def test_nut_output_has_audio_in_sync(harness):
    data = encode_stream("h264", 72, SIZE, audio="aac")
    output = harness.run_on_stdin(data, "--format", "nut", *FAST_START_OPTIONS)
    assert compare_frames(decode_frames(output), decode_frames(data))
    assert find_tone_onsets(output) == pytest.approx([0, 1, 2], abs=0.005)
    with av.open(io.BytesIO(output)) as container:
        assert container.streams.audio[0].language == "fin"


def remove_repeated_parameter_sets(data):
    """Convert each SPS and PPS after the first picture to a filler data NAL unit."""
    first = get_packets_by_picture(data)[1][0] * 188
    return data[:first] + re.sub(rb"\0\0\x01[\x67\x68]", b"\0\0\x01\x0c", data[first:])


@pytest.mark.parametrize(
    ("profile", "policy", "edit"),
    [
        ("h264-p", "conceal", bytes),
        ("h264-p", "freeze", remove_repeated_parameter_sets),
        ("hevc-closed", "freeze", bytes),
    ],
)
def test_decoder_crash_loses_frames_only_until_next_key_frame(harness, tmp_path, profile, policy, edit):
    """The supervisor detects the crash only when it sends the batch that contains the next key frame."""
    clean = encode_stream(profile, 72, SIZE)
    reference_frames = decode_frames(clean)
    middle = get_packets_by_picture(clean)[23][0] * 188
    data = edit(clean)
    sidecar = harness.start_sidecar(
        "udp://127.0.0.1:0", tmp_path / "out.y4m", *LONG_TIMEOUT_OPTIONS, "--policy", policy
    )
    sidecar.send_datagrams(split_datagrams(data[:middle]))
    wait_until(lambda: sidecar.get_counter("frames") >= 22)
    os.kill(sidecar.wait_for_event("decoder_ready")["pid"], signal.SIGSEGV)
    sidecar.send_datagrams(split_datagrams(data[middle:]))
    sidecar.wait_for_event("decoder_ready", 2)
    assert sidecar.get_counter("decoder_restarts") == 1
    sidecar.stop_gracefully()
    assert compare_frames(
        decode_frames((tmp_path / "out.y4m").read_bytes()),
        reference_frames[:22] + [reference_frames[21]] * 2 + reference_frames[24:],
    )
    assert "Segmentation" in sidecar.wait_for_event("decoder_crashed")["cause"]


@pytest.mark.parametrize("is_live", [False, True])
def test_picture_that_always_crashes_decoder_is_skipped_until_next_key_frame(monkeypatch, is_live):
    crash_code = (
        "import os; from streamconceal.decode.repair_loop import RepairLoop as Loop;"
        "decode = Loop._decode_frame;"
        "Loop._decode_frame = lambda *args: os.abort() if args[1].pts == {} else decode(*args);"
    )
    data, reader = encode_stream("h264-p", 72, SIZE), TsReader(None)
    fragments = [
        fragment
        for fragment in (*reader.read_chunk(data, 0.0), *reader.finish(0.0))
        if isinstance(fragment, Fragment)
    ]
    input_pts = sorted({fragment.pts for fragment in fragments} - {None})
    bootstrap_code = crash_code.format(input_pts[30]) + child_process._BOOTSTRAP_CODE
    monkeypatch.setattr(child_process, "_BOOTSTRAP_CODE", bootstrap_code)
    supervisor = decoder_supervisor.DecoderSupervisor(
        SidecarOptions("-", "-", policy=SidecarPolicy.FREEZE), SidecarMetrics(), is_live=is_live
    )
    input_session = InputSession(Programme(1, {}))
    supervisor.feed(input_session, fragments)
    supervisor.feed(input_session, None)
    supervisor.close()
    threading.Thread(target=supervisor.run, daemon=True).start()
    output_pts = [
        picture.frame.pts
        for picture in iter(lambda: supervisor.frame_queue.get(timeout=TIMEOUT_SECONDS), None)
    ]
    assert output_pts == input_pts[:30] + input_pts[48:]


def test_replay_buffer_discards_input_after_crash_without_checkpoint():
    replay_buffer = ReplayBuffer()
    fragments = [Fragment(0, "h264", b"video", offset, payload_unit_start=True) for offset in range(3)]
    replay_buffer.prepare_fragments(fragments)
    replay_buffer.set_checkpoint(Checkpoint(0, b""))
    assert replay_buffer.prepare_fragments(replay_buffer.restart()) == fragments[1:]
    assert replay_buffer.restart() == []


def test_signal_delivered_to_non_main_thread_stops_sidecar(harness, tmp_path):
    sidecar = harness.start_sidecar("udp://127.0.0.1:0", tmp_path / "out.ts", *FAST_START_OPTIONS)
    sidecar.wait_for_event("decoder_ready")
    # Linux delivers the signal preferentially to the thread whose ID is passed to kill().
    os.kill(max(thread.id for thread in psutil.Process(sidecar.popen.pid).threads()), signal.SIGTERM)
    assert sidecar.popen.wait(TIMEOUT_SECONDS) == 0


def test_udp_output_continues_through_input_timeout_and_resolution_change(harness):
    first = encode_stream("h264", 50, SIZE, audio="mp2")
    second = encode_stream("mpeg2", 50, (320, 240), audio="mp2")
    with DatagramCapture() as capture:
        options = ("--mux-rate", "2M", "--bitrate", "1M", "--gop", 10, "--zero-latency", "--buffer", 1.5)
        sidecar = harness.start_sidecar("udp://127.0.0.1:0", capture.url, *options, *FAST_START_OPTIONS)
        sidecar.send_datagrams(split_datagrams(first), seconds=1.5)
        wait_until(lambda: sidecar.get_counter("frames", kind="repeated") > 10)
        assert sidecar.fetch("/health")[0] == 503 and sidecar.get_metric("sidecar_silent") == 1
        assert sidecar.wait_for_event("input_silent")["level"] == "error"
        sidecar.send_datagrams(split_datagrams(second), seconds=1.5)
        sidecar.wait_for_event("input_resumed")
        sidecar.stop_gracefully(signal.SIGHUP)
    assert max(entry["frames"] for entry in sidecar.get_events("frame_synthesised")) > 1
    assert {len(datagram) for datagram in capture.datagrams} == {DATAGRAM_SIZE}
    assert_valid_multiplex(capture.data)
    assert set(np.diff(sorted(read_timestamps(capture.data, video=0)))) == {TICKS_PER_FRAME}
    with av.open(io.BytesIO(capture.data)) as container:
        key_frame_flags = [packet.is_keyframe for packet in container.demux(video=0) if packet.size]
    # The second stream has another aspect ratio, and so starts a coded video sequence.
    frame_count = len(key_frame_flags)
    assert key_frame_flags == [index % 10 == 0 or index == frame_count - 50 for index in range(frame_count)]
    output_frames = decode_frames(capture.data)
    assert compute_psnr(output_frames[:50], decode_frames(first)) > 35
    assert {frame[0].shape for frame in output_frames} == {SIZE[::-1]}
    resume_time = (len(output_frames) - 50) / 25
    assert find_tone_onsets(capture.data) == pytest.approx([0, 1, resume_time, resume_time + 1], abs=0.02)
    pcr_indices, pcrs = read_pcrs(split_ts_packets(capture.data))
    expected_pcrs = pcrs[0] + (pcr_indices - pcr_indices[0]) * 188 * 8 * 27e6 / 2e6
    assert np.abs(pcrs - expected_pcrs).max() <= 13  # 500 ns
    assert np.median(np.abs(np.diff(np.array(capture.arrival_times)[pcr_indices // 7] - pcrs / 27e6))) < 0.01


def test_source_specific_multicast_is_filtered_and_forwarded(harness):
    data = encode_stream("h264-p", 24, SIZE)

    def open_sender_socket(source):
        sock = socket.socket(type=socket.SOCK_DGRAM)
        sock.bind((source, 0))
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton("127.0.0.1"))
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)
        return sock

    with DatagramCapture("239.255.77.2") as capture:
        source = "udp://239.255.77.1:0?interface=lo&source=127.0.0.2"
        target = f"{capture.url}?interface=127.0.0.1&ttl=0"
        sidecar = harness.start_sidecar(
            source, target, "--codec", "hevc", "--buffer", 2, *LONG_TIMEOUT_OPTIONS, *FAST_START_OPTIONS
        )
        with open_sender_socket("127.0.0.3") as other_sender:
            other_sender.sendto(data[:DATAGRAM_SIZE], ("239.255.77.1", sidecar.port))
        sidecar.send_datagrams(
            split_datagrams(data), host="239.255.77.1", sock=open_sender_socket("127.0.0.2")
        )
        assert sidecar.get_counter("input_bytes") == len(data)
        sidecar.stop_gracefully()
    assert_valid_multiplex(capture.data)
    assert compute_psnr(decode_frames(capture.data)[:20], decode_frames(data)[:20]) > 35


def test_rtp_input_is_reordered_and_concealed_across_ssrc_change(harness, tmp_path):
    first, second = encode_stream("h264-p", 48, SIZE), encode_stream("hevc", 24, SIZE)
    groups = convert_to_rtp(first)
    groups[5], groups[6] = groups[6], groups[5]
    lost = len(groups.pop(30))
    sidecar = harness.start_sidecar(
        "rtp://127.0.0.1:0", tmp_path / "out.y4m", "--reorder-ms", 1000, *LONG_TIMEOUT_OPTIONS
    )
    sidecar.send_datagrams(
        [packet for group in groups + convert_to_rtp(second, ssrc=8, timestamp=5) for packet in group]
    )
    wait_until(lambda: sidecar.get_counter("lost_packets", cause="rtp_sequence") == lost)
    sidecar.stop_gracefully()
    output_frames = decode_frames((tmp_path / "out.y4m").read_bytes())
    assert compare_frames(output_frames[:30], decode_frames(first)[:30])
    assert compare_frames(output_frames[-24:], decode_frames(second))
    assert compute_psnr(output_frames[30:48], decode_frames(first)[30:]) > 28


@pytest.mark.parametrize(
    ("arguments", "stdin_data", "cause"),
    [
        (["srt://user:secret@127.0.0.1:1", "-"], b"", "user:***@"),
        (["udp://127.0.0.1:0?intreface=lo", "-"], b"", "unknown option 'intreface'"),
        (["udp://239.255.77.1:0?interface=none", "-"], b"", "no network interface"),
        (["-", "existing.ts"], b"", "already exists"),
        (["-", "out.avi"], b"", "cannot infer the output format"),
        (["-", "out.y4m", "--bitrate", "1M"], b"", "not encoded"),
        (["-", "out.ts", "--bitrate", "fast"], b"", "bitrate"),
        (["-", "out.ts", *FAST_START_OPTIONS], b"text" * 9999, "not MPEG-TS"),
        (["-", "existing.ts", "--overwrite", *FAST_START_OPTIONS], b"", "contains no video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_argument_or_input_logs_json_error_and_changes_no_file(
    tmp_path, arguments, stdin_data, cause
):
    (tmp_path / "existing.ts").write_text("original content")
    command = [sys.executable, "-m", "streamconceal", "sidecar", *arguments]
    result = subprocess.run(
        command, input=stdin_data, capture_output=True, cwd=tmp_path, timeout=TIMEOUT_SECONDS
    )
    *_, last_entry = map(json.loads, result.stderr.splitlines())
    assert (result.returncode, last_entry["event"]) == (1, "fatal_error") and cause in last_entry["cause"]
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [
        ("existing.ts", "original content")
    ]


def test_immediate_sender_restart_loses_no_frame_and_stays_in_sync(harness):
    data = encode_stream("h264-p", 72, SIZE, audio="mp2")
    with DatagramCapture() as capture:
        sidecar = harness.start_sidecar(
            "udp://127.0.0.1:0", capture.url, "--buffer", 1.5, *LONG_TIMEOUT_OPTIONS, *FAST_START_OPTIONS
        )
        sidecar.send_datagrams(split_datagrams(data), seconds=2.5)
        wait_until(lambda: sidecar.get_counter("frames", kind="repeated") > 5)
        sidecar.send_datagrams(split_datagrams(data), seconds=2.5)
        sidecar.stop_gracefully()
    assert_valid_multiplex(capture.data)
    assert set(np.diff(sorted(read_timestamps(capture.data, video=0)))) == {TICKS_PER_FRAME}
    output_frames, reference_frames = decode_frames(capture.data), decode_frames(data)
    assert (
        compute_psnr(output_frames[:70], reference_frames[:70]) > 35
        and compute_psnr(output_frames[-72:], reference_frames) > 35
    )
    resume_time = (len(output_frames) - 72) / 25
    assert find_tone_onsets(capture.data)[-2:] == pytest.approx([resume_time + 1, resume_time + 2], abs=0.02)


def test_closed_output_pipe_logs_json_error(harness):
    sidecar = harness.start_sidecar(
        "udp://127.0.0.1:0", "-", "--format", "nut", *FAST_START_OPTIONS, stdout=subprocess.PIPE
    )
    sidecar.popen.stdout.close()
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for datagram in split_datagrams(encode_stream("h264-p", 24, SIZE)):
            sock.sendto(datagram, ("127.0.0.1", sidecar.port))
    assert sidecar.popen.wait(TIMEOUT_SECONDS) == 1
    entries = map(json.loads, sidecar.log_path.read_text().splitlines())
    causes = [entry["cause"] for entry in entries if entry["event"] == "fatal_error"]
    assert causes == ["cannot write the output: Broken pipe"]


def test_live_backlog_over_limit_is_discarded(monkeypatch):
    now, metrics = 0.0, SidecarMetrics()
    monkeypatch.setattr(decoder_supervisor.time, "monotonic", lambda: now)
    supervisor = decoder_supervisor.DecoderSupervisor(SidecarOptions("-", "-"), metrics, is_live=True)
    input_session = InputSession(Programme(1, {}))
    for second in range(100):
        now = float(second)
        supervisor.feed(input_session, [Fragment(0, "h264", b"video", 0)])
        assert (
            metrics.registry.get_sample_value("streamconceal_sidecar_queue_depth", {"queue": "decoder"}) <= 12
        )
    assert (
        metrics.registry.get_sample_value("streamconceal_sidecar_overflows_total", {"queue": "decoder"}) == 9
    )
