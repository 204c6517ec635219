"""Runs pass-through and re-encoding channels under one supervisor process."""

import json
import os
import signal
import socket
import threading
from contextlib import ExitStack

import psutil
import pytest

from tests.support.multiplex import build_multiplex
from tests.support.remote_harness import wait_until
from tests.support.sidecar_harness import (
    DatagramCapture,
    SidecarHarness,
    find_free_port,
    split_datagrams,
)
from tests.support.streams import decode_frames, encode_stream

PASSPHRASE = "hunter2 hunter2"


def write_config(path, **channels):
    lines = ["workers = 0", "[defaults]", "silence = 600"]
    for name, options in channels.items():
        lines += [f"[channels.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in options.items())]
    path.write_text("\n".join(lines))


def define_copy_channel(source, target, delay=0.5):
    return {"input": source, "output": target, "codec": "copy", "delay": delay}


def get_channel_events(supervisor, name, channel):
    return [event for event in supervisor.get_events(name) if event.get("channel") == channel]


def wait_for_channel_event(supervisor, name, channel, count=1):
    return wait_until(lambda: get_channel_events(supervisor, name, channel)[count - 1 :])[0]


def get_health(supervisor, path=""):
    status, body = supervisor.fetch(f"/health{path}")
    return status, json.loads(body)


def send_datagrams(sock, port, datagrams, stop):
    for datagram in datagrams:
        sock.sendto(datagram, ("127.0.0.1", port))
        stop.wait(0.014)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_reloads_and_a_failed_channel_do_not_interrupt_another_channel(stack, tmp_path):
    path, port, data = tmp_path / "channels.toml", find_free_port(), build_multiplex(30)[:7000].tobytes()
    capture, sock = (
        stack.enter_context(DatagramCapture()),
        stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)),
    )
    sock.bind(("127.0.0.1", port + 1))
    steady = define_copy_channel(f"udp://127.0.0.1:{port}", capture.url)
    blocked = define_copy_channel(f"udp://127.0.0.1:{port + 1}", str(tmp_path / "blocked.ts"))
    changed = define_copy_channel(f"udp://127.0.0.1:{port + 2}", str(tmp_path / "changed.ts"))
    write_config(path, steady=steady, blocked=blocked, changed=changed)
    supervisor = stack.enter_context(SidecarHarness(tmp_path)).start_sidecar("--config", path)
    for name in ("steady", "changed"):
        wait_for_channel_event(supervisor, "listening", name)
    assert get_health(supervisor)[0] == 503
    stop = threading.Event()
    datagrams, sent_datagrams = split_datagrams(data), []
    pending = (sent_datagrams.append(item) or item for item in datagrams if not stop.is_set())
    sender = threading.Thread(target=send_datagrams, args=(sock, port, pending, stop), daemon=True)
    sender.start()
    stack.callback(sender.join)
    stack.callback(stop.set)

    assert "in use" in wait_for_channel_event(supervisor, "channel_failed", "blocked")["cause"]
    wait_until(lambda: get_health(supervisor, "/steady")[0] == 200)
    status, body = get_health(supervisor)
    assert (status, body["status"], body["channels"]["blocked"]["status"]) == (200, "degraded", "unhealthy")
    assert supervisor.fetch("/health/other")[0] == 404
    assert supervisor.get_counter("channel_restarts", channel="blocked") >= 1

    write_config(path, changed=changed | {"delay": "long"})
    supervisor.popen.send_signal(signal.SIGHUP)
    assert "channels.changed.delay" in supervisor.wait_for_event("reload_rejected")["cause"]
    assert supervisor.get_metric("sidecar_config_valid") == 0
    assert not supervisor.get_events("channel_stopped")

    write_config(path, steady=steady, renamed=changed | {"delay": 1})
    supervisor.popen.send_signal(signal.SIGHUP)
    event = supervisor.wait_for_event("config_applied", 2)
    assert (event["started"], event["stopped"]) == (["renamed"], ["blocked", "changed"])
    wait_for_channel_event(supervisor, "listening", "renamed")
    assert not get_channel_events(supervisor, "channel_failed", "renamed")
    assert supervisor.get_metric("sidecar_config_valid") == 1
    assert "blocked" not in supervisor.fetch("/metrics")[1]

    wait_until(lambda: supervisor.get_counter("pid_packets", channel="steady", type="audio"))
    stop.set()
    sender.join()
    supervisor.stop_gracefully()
    wait_until(lambda: capture.data == b"".join(sent_datagrams))


def test_chain_of_both_channel_types_survives_a_crash_and_reveals_no_passphrase(stack, tmp_path):
    """The chain is UDP, copy, RTP, copy, SRT, re-encoding, SRT, copy, and a file."""
    path, port = tmp_path / "channels.toml", find_free_port()
    first_link, second_link = (f"srt://127.0.0.1:{port + index}?passphrase={PASSPHRASE}" for index in (2, 3))
    write_config(
        path,
        source=define_copy_channel(f"udp://127.0.0.1:{port}", f"rtp://127.0.0.1:{port + 1}"),
        relay=define_copy_channel(f"rtp://127.0.0.1:{port + 1}", f"{first_link}&mode=listener"),
        encoder={"input": first_link, "output": second_link, "policy": "freeze", "zero_latency": True},
        sink=define_copy_channel(f"{second_link}&mode=listener", str(tmp_path / "out.ts")),
    )
    supervisor = stack.enter_context(SidecarHarness(tmp_path)).start_sidecar("--config", path)
    os.kill(wait_for_channel_event(supervisor, "channel_process_started", "encoder")["pid"], signal.SIGKILL)
    assert "Killed" in wait_for_channel_event(supervisor, "channel_failed", "encoder")["cause"]
    wait_for_channel_event(supervisor, "decoder_ready", "encoder")
    wait_for_channel_event(supervisor, "srt_connected", "encoder", 2)
    datagrams = split_datagrams(encode_stream("h264-p", 48, size=(176, 144)))
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        send_datagrams(sock, port, datagrams, threading.Event())
    wait_until(lambda: supervisor.get_counter("pictures", channel="encoder", state="clean") >= 40)
    for name in ("source", "relay", "encoder", "sink"):
        wait_until(lambda name=name: supervisor.get_counter("pid_packets", channel=name, type="video"))
    assert supervisor.get_counter("channel_restarts") == 1
    children = psutil.Process(supervisor.popen.pid).children(recursive=True)
    texts = [supervisor.fetch("/metrics")[1], supervisor.fetch("/health")[1]]
    texts += [str((child.cmdline(), child.environ())) for child in children]
    supervisor.stop_gracefully()
    assert len(children) == 2 and "hunter2" not in "".join([*texts, supervisor.log_path.read_text()])
    assert decode_frames((tmp_path / "out.ts").read_bytes())[0][0].shape == (144, 176)
