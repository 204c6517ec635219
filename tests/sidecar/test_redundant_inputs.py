"""Tests for the sidecar's redundant flows, backup input and sender selection."""

import socket
import threading
from contextlib import ExitStack
from functools import cache
from itertools import chain, groupby

import pytest

from streamconceal import InputError
from streamconceal.sidecar.input_factory import open_backup_input, open_input
from streamconceal.sidecar.input_readers import InputReader, RedundantInputReader
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.transport.model import Datagram, Fragment, Loss
from streamconceal.transport.rtp.protection import Protection
from streamconceal.transport.rtp.sdp import SessionDescription
from streamconceal.transport.ts.reader import SenderChange
from tests.support.live_simulation import FRAME_SECONDS, build_live_chunks, encode_live_stream
from tests.support.remote_harness import TIMEOUT_SECONDS, wait_until
from tests.support.rtp_recovery import (
    MEDIA_PORT,
    add_fec_packets,
    build_retransmission,
    wrap_ts_payloads,
)
from tests.support.sidecar_harness import (
    FAST_START_OPTIONS,
    LONG_TIMEOUT_OPTIONS,
    SidecarHarness,
    find_free_port,
    split_datagrams,
)
from tests.support.streams import compare_frames, decode_frames, encode_stream

OPTIONS = SidecarOptions("-", "-")
FRAME_COUNT = 240


def schedule_stream(profile, *, is_rtp=False, sender="a", start=0.0, outages=(), frame_count=FRAME_COUNT):
    """Return one datagram per frame period, except in the (start, end) times of `outages`."""
    chunks = build_live_chunks(encode_live_stream(profile, FRAME_COUNT))[:frame_count]
    return [
        Datagram(0, data, start + index * FRAME_SECONDS, sender)
        for index, data in enumerate(wrap_ts_payloads(chunks) if is_rtp else chunks)
        if not any(first <= index * FRAME_SECONDS < last for first, last in outages)
    ]


def read_sessions(reader, *inputs):
    """Poll `reader` every 20 ms, and return the fragments and losses of each input session."""
    events, end_time = [], max(datagram.arrival_time for datagram in chain(*inputs))
    steps = [{} for _ in inputs]
    for datagrams_by_step, datagrams in zip(steps, inputs, strict=True):
        for datagram in datagrams:
            datagrams_by_step.setdefault(round(50 * datagram.arrival_time), []).append(datagram)
    for step in range(round(50 * end_time) + 40):
        events += reader.feed([datagrams_by_step.get(step, []) for datagrams_by_step in steps], step / 50)
    events += reader.finish(end_time + 1)
    sessions = [
        [event for event in group if isinstance(event, Fragment | Loss)]
        for _, group in groupby(events, lambda event: event is SenderChange.NEW_SENDER)
    ]
    return list(filter(None, sessions))


def read_redundant_sessions(primary, backup, *, is_rtp):
    reader = RedundantInputReader(OPTIONS, SidecarMetrics())
    if is_rtp:
        reader.set_session(0, SessionDescription([], protection=Protection()))
        reader.set_session(1, SessionDescription([]))
    return read_sessions(reader, primary, backup)


@cache
def get_pictures(profile):
    return split_pictures(read_sessions(InputReader(OPTIONS), schedule_stream(profile))[0])


def split_pictures(fragments):
    pictures = []
    for fragment in fragments:
        pictures += [b""] * fragment.payload_unit_start
        pictures[-1] += fragment.data
    return pictures


def assert_exact_frames(fragments, profile, start, end):
    """Assert that `fragments` are the coded frames from the key frame `start` to `end`."""
    assert not any(isinstance(event, Loss) for event in fragments)
    assert start % 24 == 0 and split_pictures(fragments) == get_pictures(profile)[start:end]


def join_video(events):
    return b"".join(event.data for event in events)


@pytest.mark.parametrize("is_rtp", [False, True])
def test_backup_replaces_silent_input_at_key_frame_until_input_is_stable(is_rtp):
    primary = schedule_stream("h264-p", is_rtp=is_rtp, outages=[(0.99, 2.5)])
    first, second, third = read_redundant_sessions(
        primary, schedule_stream("h264", is_rtp=is_rtp), is_rtp=is_rtp
    )
    assert_exact_frames(first, "h264-p", 0, 25)
    # The recovery delay of RTP makes the outage begin after the backup's key frame 24.
    start, end = (48, 205) if is_rtp else (24, 193)
    frame_count = sum(fragment.payload_unit_start for fragment in second)
    assert end <= start + frame_count <= end + 5
    assert_exact_frames(second, "h264", start, start + frame_count)
    assert_exact_frames(third, "h264-p", 192, FRAME_COUNT)


@pytest.mark.parametrize("is_rtp", [False, True])
def test_backup_is_unused_while_input_has_video(is_rtp):
    primary = schedule_stream("h264-p", is_rtp=is_rtp, start=0.4, frame_count=72)
    backup = schedule_stream("h264", is_rtp=is_rtp, frame_count=72)
    (session,) = read_redundant_sessions(primary, backup, is_rtp=is_rtp)
    assert_exact_frames(session, "h264-p", 0, 72)


@pytest.mark.parametrize(
    ("is_rtp", "primary", "frame_count"),
    [(True, [], 72), (False, [Datagram(0, b"text" * 300, index / 10) for index in range(100)], FRAME_COUNT)],
)
def test_backup_is_used_if_input_never_has_video(is_rtp, primary, frame_count):
    backup = schedule_stream("h264", is_rtp=is_rtp, frame_count=frame_count)
    (session,) = read_redundant_sessions(primary, backup, is_rtp=is_rtp)
    start = frame_count - sum(fragment.payload_unit_start for fragment in session)
    assert start <= (216 if primary else 24)
    assert_exact_frames(session, "h264", start, frame_count)


@pytest.mark.parametrize("skew", [-0.44, 0.44])
def test_equal_rtp_input_is_merged_instead_of_switched(skew):
    primary = schedule_stream("h264", is_rtp=True, start=0.5, outages=[(0.5, 1.4)], frame_count=72)
    backup = schedule_stream("h264", is_rtp=True, start=0.5 + skew, outages=[(1.6, 2.5)], frame_count=72)
    (session,) = read_redundant_sessions(primary, backup, is_rtp=True)
    assert_exact_frames(session, "h264", 0, 72)


@pytest.mark.parametrize("second_frame_count", [48, 120])
def test_second_udp_sender_is_ignored_until_first_stops(second_frame_count):
    first = schedule_stream("h264-p", frame_count=48)
    second = schedule_stream("h264", sender="b", start=0.02, frame_count=second_frame_count)
    sessions = read_sessions(InputReader(OPTIONS), first + second)
    assert_exact_frames(sessions[0], "h264-p", 0, 48)
    assert len(sessions) == 1 + (second_frame_count > 48)
    for session in sessions[1:]:
        assert split_pictures(session) == get_pictures("h264")[47:120]


@pytest.mark.parametrize("datagrams_per_socket", [1, 30])
def test_udp_sender_that_changes_its_port_loses_no_data(datagrams_per_socket):
    datagrams = schedule_stream("h264", frame_count=72)
    renamed = [item._replace(sender=index // datagrams_per_socket) for index, item in enumerate(datagrams)]
    (session,), (expected,) = (read_sessions(InputReader(OPTIONS), items) for items in (renamed, datagrams))
    assert join_video(session) == join_video(expected)


@pytest.mark.parametrize(
    ("source", "also", "message"),
    [
        ("rtp://127.0.0.1:0?fec=yes", None, "fec must be 1, 0, PORT or PORT,PORT, got 'yes'"),
        ("rtp://127.0.0.1:0?fec=70000", None, "at most 65535"),
        ("rtp://127.0.0.1:0?rtx=128", None, "rtx must be from 35 to 127"),
        ("rtp://127.0.0.1:0?also=x", None, "invalid address"),
        ("-", "udp://127.0.0.1:0", "two network inputs"),
    ],
)
def test_invalid_redundancy_option_is_rejected(source, also, message):
    options = SidecarOptions(source, "-", also=also)
    with ExitStack() as stack, pytest.raises(InputError, match=message):
        open_input(stack, options)
        open_backup_input(stack, options)


@pytest.mark.parametrize("is_sdp", [False, True])
def test_url_and_sdp_open_fec_ports_and_second_path(tmp_path, is_sdp):
    port, sdp_path = find_free_port(count=8), tmp_path / "in.sdp"
    sdp_path.write_text(
        f"v=0\nc=IN IP4 127.0.0.1\na=group:DUP a b\nm=video {port} RTP/AVP 33\na=mid:a\n"
        f"m=video {port + 1} RTP/AVP 33\na=mid:b\n"
        f"m=application {port + 2} RTP/AVP 96\na=rtpmap:96 1d-interleaved-parityfec/90000\n"
    )
    url = f"rtp://127.0.0.1:{port}?fec=prompeg=l=5:d=5&also=127.0.0.1:{port + 1}"
    expected = {(0, 0, False), (1, 1, False), (2, 0, True)}
    expected |= set() if is_sdp else {(4, 0, True), (3, 1, True), (5, 1, True)}
    with ExitStack() as stack, socket.socket(type=socket.SOCK_DGRAM) as sock:
        events = open_input(stack, SidecarOptions(str(sdp_path) if is_sdp else url, "-")).receive(
            threading.Event()
        )
        assert next(events).protection.has_fec
        for offset, _, _ in expected:
            sock.sendto(bytes([offset]), ("127.0.0.1", port + offset))
        assert {(item.data[0], item.path, item.is_fec) for item in next(events)} == expected


def test_sidecar_recovers_from_fec_second_path_and_requested_retransmission(tmp_path):
    data, port = encode_stream("mpeg2-intra", 48, (176, 144)), find_free_port(count=8)
    packets = wrap_ts_payloads(split_datagrams(data))
    lost_packets = [packets[index] for index in (25, 26, 30, 31, 50, 51, 55, 56)]
    with SidecarHarness(tmp_path) as harness, socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.settimeout(TIMEOUT_SECONDS)
        sidecar = harness.start_sidecar(
            f"rtp://127.0.0.1:{port}?fec=1&rtx=97&rtcpport={sock.getsockname()[1]}",
            tmp_path / "out.y4m",
            *("--also", f"rtp://127.0.0.1:{port + 6}", "--recovery-ms", 4000),
            *FAST_START_OPTIONS,
            *LONG_TIMEOUT_OPTIONS,
        )
        assert sidecar.port == port
        for item_port, datagram in add_fec_packets(packets, 5, 5):
            if datagram not in lost_packets:
                sock.sendto(datagram, ("127.0.0.1", port + item_port - MEDIA_PORT))
            if item_port == MEDIA_PORT and datagram not in lost_packets[1:]:
                sock.sendto(datagram, ("127.0.0.1", port + 6))
        assert sock.recv(1500)[32:34] == b"\x81\xcd"
        sock.sendto(build_retransmission(packets[50]), ("127.0.0.1", port))
        wait_until(lambda: sidecar.get_counter("recovered_packets", source="fec") == 6)
        for source in ("second_path", "retransmission"):
            assert sidecar.get_counter("recovered_packets", source=source) == 1
        assert sidecar.get_counter("lost_packets", cause="rtp_sequence") == 0
        sidecar.stop_gracefully()
    assert compare_frames(decode_frames((tmp_path / "out.y4m").read_bytes()), decode_frames(data))
