"""Tests of the SRT, HTTP and RTP endpoints, without a channel behind them."""

import base64
import hashlib
import logging
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote
from urllib.request import parse_http_list, parse_keqv_list

import pytest

from streamconceal.errors import InputError
from streamconceal.sidecar import backoff, srt
from streamconceal.sidecar.input_factory import open_input
from streamconceal.sidecar.metrics import ChannelMetrics
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.outputs.datagram_sender import open_datagram_sender
from streamconceal.transport.rtp.packets import parse_rtp
from tests.support.remote_harness import TIMEOUT_SECONDS, wait_until
from tests.support.sidecar_harness import (
    DATAGRAM_SIZE,
    DatagramCapture,
    SidecarHarness,
    find_free_port,
    skip_unless_installed,
    split_datagrams,
)

PASSPHRASE = "hunter2+hunter2"
PASSWORD = "hunter2 /@"


def build_numbered_packets(start, count):
    return b"".join(
        bytes([0x47, 1, 0, 0x10 | index % 16]) + index.to_bytes(4) * 46
        for index in range(start, start + count)
    )


@pytest.fixture
def stack(monkeypatch, caplog):
    monkeypatch.setattr(backoff, "_MIN_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(srt, "_CONNECT_TIMEOUT_MS", 500)
    caplog.set_level(logging.INFO, "streamconceal")
    with ExitStack() as stack:
        yield stack
    assert "hunter2" not in "".join(record.getMessage() for record in caplog.get_records("call"))


def start_input(stack, url):
    """Return a buffer to which a thread appends the data from `url` until `stack` closes."""
    source, stop, received = open_input(stack, SidecarOptions(url, "-")), threading.Event(), bytearray()

    def receive_data():
        for datagrams in source.receive(stop):
            received.extend(b"".join(datagram.data for datagram in datagrams))

    thread = threading.Thread(target=receive_data, daemon=True)
    thread.start()
    stack.callback(thread.join, TIMEOUT_SECONDS)
    stack.callback(stop.set)
    return received


def read_first_event(stack, url):
    return next(open_input(stack, SidecarOptions(url, "-")).receive(threading.Event()))


def open_connected_output(stack, url):
    metrics = ChannelMetrics()
    sender = open_datagram_sender(stack, url, metrics)
    wait_until(lambda: metrics.registry.get_sample_value("streamconceal_sidecar_output_connected"))
    return sender


def assert_exact_transfer(send, get_received):
    """Send until the connection carries data, and then check that a block arrives unchanged."""
    start_size = len(get_received())
    wait_until(lambda: (send(build_numbered_packets(0, 7)), len(get_received()) > start_size)[1])
    expected = build_numbered_packets(start_size + 7, 140)
    for datagram in split_datagrams(expected):
        send(datagram)
        time.sleep(0.002)
    wait_until(lambda: expected in get_received())


def build_srt_urls(mode):
    """Return the sidecar's URL and that of its peer."""
    url = f"srt://127.0.0.1:{find_free_port()}?passphrase={PASSPHRASE}&pbkeylen=32&latency=200&mode="
    return url + mode, url + ("caller" if mode == "listener" else "listener&adapter=127.0.0.1")


def start_srt_peer(stack, tmp_path, source, target):
    harness = stack.enter_context(SidecarHarness(tmp_path))
    return harness.start_program("srt-live-transmit", "-q", source, target)


@skip_unless_installed("srt-live-transmit")
@pytest.mark.parametrize("mode", ["caller", "listener"])
def test_srt_input_is_exact_before_and_after_a_sender_restart(stack, tmp_path, mode):
    url, peer_url = build_srt_urls(mode)
    received, sock = start_input(stack, url), stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    address = "127.0.0.1", find_free_port()
    for _ in range(2):
        with ExitStack() as peer_stack:
            start_srt_peer(peer_stack, tmp_path, "udp://{}:{}".format(*address), peer_url)
            assert_exact_transfer(lambda data: sock.sendto(data, address), lambda: received)


@skip_unless_installed("srt-live-transmit")
@pytest.mark.parametrize("mode", ["caller", "listener"])
def test_srt_output_is_exact_before_and_after_a_receiver_restart(stack, tmp_path, mode):
    url, peer_url = build_srt_urls(mode)
    sender = open_datagram_sender(stack, url, ChannelMetrics())
    for _ in range(2):
        with DatagramCapture() as capture, ExitStack() as peer_stack:
            start_srt_peer(peer_stack, tmp_path, peer_url, capture.url)
            assert_exact_transfer(sender.send, lambda capture=capture: capture.data)


def test_srt_output_delivers_all_synchronized_packets_before_it_closes(stack):
    url, peer_url = build_srt_urls("caller")
    received, data = start_input(stack, peer_url), bytearray(build_numbered_packets(0, 24))
    data[10 * 188] = 0
    with ExitStack() as output_stack:
        sender = open_connected_output(output_stack, url)
        for datagram in split_datagrams(bytes(data)):
            sender.send(datagram)
    wait_until(lambda: received == data[: 10 * 188] + data[11 * 188 :])


def test_new_srt_caller_replaces_a_silent_one(stack):
    url, peer_url = build_srt_urls("listener")
    received = start_input(stack, url)
    for _ in range(2):
        assert_exact_transfer(open_connected_output(stack, peer_url).send, lambda: received)


@pytest.mark.parametrize("query", ["", "?passphrase=hunter2-hunter3"])
def test_srt_caller_with_a_wrong_passphrase_gets_the_cause(stack, query):
    url, _ = build_srt_urls("listener")
    open_datagram_sender(stack, url, ChannelMetrics())
    with pytest.raises(InputError, match="another passphrase"):
        read_first_event(stack, url.partition("?")[0] + query)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("?passphrase=hunter2", "10 to 79"),
        ("?passphrase=0123456789&hunter2", "option 2"),
        ("?mode=caller?passphrase=hunter2 hunter2", "caller or listener"),
        ("&passphrase=hunter2 hunter2", "invalid address"),
        ("?latency=120000&passphrase=hunter2hunter2", "milliseconds"),
        ("?pbkeylen=16", "requires passphrase"),
    ],
)
def test_invalid_srt_url_is_rejected_without_its_passphrase(stack, suffix, message):
    url = f"srt://127.0.0.1:{find_free_port()}{suffix}"
    with pytest.raises(InputError, match=message) as caught:
        read_first_event(stack, url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_srt_without_the_extra_names_it():
    code = "import sys; sys.modules['tstrans'] = None; import streamconceal.sidecar.srt"
    assert (
        "streamconceal[srt]"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_rtp_output_has_consecutive_packets_of_one_source(stack):
    datagrams = split_datagrams(build_numbered_packets(0, 30))
    with DatagramCapture() as capture:
        sender = open_datagram_sender(stack, capture.url.replace("udp", "rtp"), ChannelMetrics())
        for datagram in datagrams:
            sender.send(datagram)
            time.sleep(0.01)
    packets = list(map(parse_rtp, capture.datagrams))
    assert [packet.payload for packet in packets] == datagrams
    assert {(packet.payload_type, packet.ssrc) for packet in packets} == {(33, packets[0].ssrc)}
    assert [(packet.sequence - packets[0].sequence) % 2**16 for packet in packets] == list(range(5))
    assert (packets[-1].timestamp - packets[0].timestamp) % 2**32 >= 0.04 * 90_000


def start_http_server(stack, get_response):
    """Serve `get_response(request)`, which returns the status, the headers and the body.

    A body of None keeps the connection open without data.
    """

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = get_response(self)
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(OSError):
                self.rfile.read() if body is None else self.wfile.write(body)

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    stack.callback(server.shutdown)
    return f"127.0.0.1:{server.server_port}"


def test_http_input_reconnects_and_drops_only_incomplete_packets(stack):
    first, second = build_numbered_packets(0, 500), build_numbered_packets(600, 70)
    chunks = b"".join(b"%x\r\n%b\r\n" % (DATAGRAM_SIZE, chunk) for chunk in split_datagrams(second))
    responses = [
        (503, {}, b""),
        (200, {}, first + second[:100]),
        (200, {"Transfer-Encoding": "chunked"}, chunks),
        (401, {}, b""),
        (401, {}, b""),
        (200, {}, None),
    ]
    address = start_http_server(stack, lambda _: responses.pop(0))
    with ExitStack() as input_stack:
        received = start_input(input_stack, f"http://{address}/stream?ticket=hunter2")
        wait_until(lambda: not responses)
    assert received == first + second


def is_authorized(request):
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme != "Digest":
        return base64.b64decode(value).decode() == f"user:{PASSWORD}"

    def compute_md5(text):
        return hashlib.md5(text.encode()).hexdigest()

    fields = parse_keqv_list(parse_http_list(value))
    ha1, ha2 = compute_md5(f"user:tv:{PASSWORD}"), compute_md5(f"GET:{request.path}")
    return fields["response"] == compute_md5(f"{ha1}:n:{fields['nc']}:{fields['cnonce']}:auth:{ha2}")


@pytest.mark.parametrize("challenge", ['Basic realm="tv"', 'Digest realm="tv", qop=auth, nonce="n"'])
def test_http_input_authenticates_only_to_the_original_server(stack, challenge):
    data = build_numbered_packets(0, 7)
    tuner = start_http_server(
        stack, lambda request: (403 if "Authorization" in request.headers else 200, {}, data)
    )
    headers = {"Location": f"http://{tuner}/v5", "WWW-Authenticate": challenge}
    address = start_http_server(stack, lambda request: (302 if is_authorized(request) else 401, headers, b""))
    (datagram,) = read_first_event(stack, f"http://user:{quote(PASSWORD, '')}@{address}/a b?profile=pass")
    assert datagram.data == data
    with pytest.raises(InputError, match="rejected the user name and password"):
        read_first_event(stack, f"http://user:hunter2@{address}/")


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (200, {"Content-Type": "application/x-mpegURL"}, "playlist"),
        (200, {"Content-Length": "1880"}, "file of 1880 bytes"),
        (302, {"Location": "/"}, "redirected"),
    ],
)
def test_http_response_without_a_live_stream_is_rejected(stack, status, headers, message):
    address = start_http_server(stack, lambda _: (status, headers, b""))
    with pytest.raises(InputError, match=message):
        read_first_event(stack, f"http://{address}/")
