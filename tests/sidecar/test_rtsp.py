"""Tests for the RTSP client against a minimal server on loopback, and for URL parameters."""

import hashlib
import logging
import re
import socket
import threading
from contextlib import closing

import pytest

from streamconceal import InputError
from streamconceal.sidecar.inputs.rtsp import RtspSource
from streamconceal.sidecar.options import RtspTransport
from streamconceal.sidecar.udp import UdpAddress
from tests.support.remote_harness import TIMEOUT_SECONDS
from tests.support.sidecar_harness import build_rtp_packet

PASSWORD = "hunter2"
PACKETS = [build_rtp_packet(sequence, 0, b"video") for sequence in range(3)]
SDP = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"


def compute_md5(*parts):
    return hashlib.md5(":".join(parts).encode()).hexdigest()


class FakeCamera:
    """Serves one connection. It sends UDP only in response to a packet, like a server beyond a NAT."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(TIMEOUT_SECONDS)
        self.udp_socket = socket.socket(type=socket.SOCK_DGRAM)
        self.udp_socket.bind(("127.0.0.1", 0))
        self.udp_socket.settimeout(TIMEOUT_SECONDS)
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.challenge, self.accepted_requests = None, []
        self.thread = threading.Thread(target=self.serve_connection, daemon=True)
        self.thread.start()

    def is_authorized(self, method, header):
        fields = dict(re.findall(r'(\w+)="?([^",\r]*)', header.partition("Authorization:")[2]))
        if not self.challenge or not fields:
            return not self.challenge
        session_key = compute_md5(compute_md5("admin", "camera", PASSWORD), "n1", fields["cnonce"])
        nonces = [fields["nc"], fields["cnonce"], "auth"] if "qop" in self.challenge else []
        return fields["response"] == compute_md5(
            session_key, "n1", *nonces, compute_md5(method, fields["uri"])
        )

    def serve_connection(self):
        with self.listener.accept()[0] as connection, connection.makefile(newline="") as reader:
            is_udp, udp_port = False, self.udp_socket.getsockname()[1]
            while request_line := reader.readline():
                method, url, _ = request_line.split()
                header = "".join(iter(reader.readline, "\r\n"))
                if method == "TEARDOWN":
                    return
                if not self.is_authorized(method, header):
                    connection.sendall(
                        f"RTSP/1.0 401 No\r\nWWW-Authenticate: {self.challenge}\r\n\r\n".encode()
                    )
                    continue
                self.accepted_requests.append((method, url))
                is_udp |= "client_port" in header
                body = SDP if method == "DESCRIBE" else ""
                transport = f"Transport: RTP/AVP;server_port={udp_port}-{udp_port}"
                connection.sendall(
                    f"RTSP/1.0 200 OK\r\n{transport}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
                )
                if method == "PLAY" and is_udp:
                    peer = self.udp_socket.recvfrom(100)[1]
                    for packet in PACKETS:
                        self.udp_socket.sendto(packet, peer)
                elif method == "PLAY":
                    for packet in PACKETS:
                        connection.sendall(b"\r\n\0$stray$\0" + len(packet).to_bytes(2) + packet)


@pytest.fixture
def camera():
    camera = FakeCamera()
    with camera.listener, camera.udp_socket:
        yield camera
        camera.thread.join(TIMEOUT_SECONDS)


def receive_packets(url, transport=RtspTransport.TCP):
    packets, stop = [], threading.Event()
    timer = threading.Timer(TIMEOUT_SECONDS, stop.set)
    timer.start()
    try:
        with closing(RtspSource(url, transport, TIMEOUT_SECONDS).receive(stop)) as events:
            while len(packets) < len(PACKETS):
                if isinstance(event := next(events), list):
                    packets += [datagram.data for datagram in event]
    finally:
        timer.cancel()
    return packets


@pytest.mark.parametrize("transport", RtspTransport)
def test_packets_arrive_despite_nat_or_junk_bytes(camera, transport):
    assert receive_packets(f"rtsp://{camera.address}/live", transport) == PACKETS


@pytest.mark.parametrize("qop", ["", ', qop="auth"'])
def test_md5_sess_challenge_to_options_is_accepted(camera, qop):
    camera.challenge = f'Digest realm="camera", nonce="n1", algorithm=MD5-sess{qop}'
    assert receive_packets(f"rtsp://admin:{PASSWORD}@{camera.address}/live") == PACKETS
    assert [method for method, _ in camera.accepted_requests] == ["OPTIONS", "DESCRIBE", "SETUP", "PLAY"]


@pytest.mark.parametrize(
    "path",
    [
        f"/live?user=me@127.0.0.1/a&password={PASSWORD}",
        f"/user=admin_password={PASSWORD}_channel=1",
        f"/admin/{PASSWORD}/main",
    ],
)
def test_path_reaches_server_but_not_log(camera, caplog, path):
    caplog.set_level(logging.INFO, "streamconceal")
    assert receive_packets(f"rtsp://{camera.address}{path}") == PACKETS
    assert camera.accepted_requests[0] == ("OPTIONS", f"rtsp://{camera.address}{path}")
    assert "rtsp_playing" in caplog.text and PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("challenge", "cause"),
    [
        ('Digest realm="camera", nonce="n2", algorithm=MD5-sess', "rejected the user"),
        ("Bearer", "offers neither"),
    ],
)
def test_authentication_error_names_cause_without_password(camera, challenge, cause):
    camera.challenge = challenge
    with pytest.raises(InputError, match=cause) as caught:
        receive_packets(f"rtsp://admin:{PASSWORD}@{camera.address}/live?pw={PASSWORD}")
    assert PASSWORD not in str(caught.value)


def test_ffmpeg_url_parameters_are_applied_or_logged(caplog):
    url = "udp://127.0.0.1:5000?pkt_size=1316&fifo_size=&overrun_nonfatal=1&localaddr=127.0.0.1"
    assert UdpAddress.parse(url, "interface", "source").interface == "127.0.0.1"
    assert [record.fields["name"] for record in caplog.records] == [
        "fifo_size",
        "overrun_nonfatal",
        "pkt_size",
    ]
