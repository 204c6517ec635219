"""Tests for RTP, SDP and RTSP parsing, without sockets."""

import base64
import io
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamconceal import InputError
from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.decode.pipeline import Pipeline
from streamconceal.sidecar.inputs import authentication
from streamconceal.sidecar.inputs.rtsp_messages import InterleavedFrame, RtspMessageParser
from streamconceal.sidecar.inputs.sources import EMPTY_SESSION_DESCRIPTION
from streamconceal.transport.model import Datagram, Fragment
from streamconceal.transport.rtp.audio import AacDepacketizer, RtpAudioTranscoder
from streamconceal.transport.rtp.lip_sync import LipSync, TimestampPair
from streamconceal.transport.rtp.packets import JitterBuffer, OrderedPacket, RtpPacket, parse_rtp
from streamconceal.transport.rtp.reader import RtpReader
from streamconceal.transport.rtp.sdp import MediaDescription, parse_sdp
from streamconceal.transport.rtp.video import VideoDepacketizer, probe_encoding
from tests.support.sidecar_harness import build_rtp_packet, convert_to_rtp, split_datagrams
from tests.support.streams import (
    compare_frames,
    compute_psnr,
    decode_frames,
    encode_stream,
    find_packet_indices,
    split_ts_packets,
)

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=200)
FRAME_SIZE = (176, 144)
SDP = """v=0\r
c=IN IP4 239.1.1.1/16\r
a=source-filter: incl IN IP4 239.1.1.1 192.0.2.7\r
a=control:*\r
m=audio 5006 RTP/AVP 8\r
a=control:sound\r
m=application 5008 RTP/AVP 107\r
a=rtpmap:107 vnd.onvif.metadata/90000\r
m=video 5004 RTP/AVP 96\r
a=rtpmap:96 H264/90000\r
a=fmtp:96 packetization-mode=1; Sprop-Parameter-Sets=Z0IAHg==,aM4\r
"""


def build_packet(sequence, ssrc=1):
    return RtpPacket(96, sequence % 2**16, 0, ssrc, False, b"")


def receive_fragments(packets, session=EMPTY_SESSION_DESCRIPTION):
    reader = RtpReader(session, None, 0.03)
    for data in packets:
        yield from (
            event for event in reader.feed([Datagram(0, data, 0.0)], 0.0) if isinstance(event, Fragment)
        )
    yield from (event for event in reader.finish(0.0) if isinstance(event, Fragment))


def run_pipeline(source, transform=lambda frame: frame):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(
            lambda: [transform(frame) for frame in Pipeline(copy_nearest_reference).iter_frames(source)]
        ).result()


def get_planes(frames):
    return [frame.planes for frame in frames]


def flatten(pictures):
    return [item for picture in pictures for item in picture]


def test_payload_excludes_csrc_extension_and_padding():
    data = (
        b"\xb1\xe0" + build_rtp_packet(9, 8, b"")[2:] + b"csrc" + b"\xbe\xde\0\1word" + b"video" + b"\0\0\3"
    )
    assert parse_rtp(data) == RtpPacket(96, 9, 8, 7, True, b"video")
    assert parse_rtp(data[:20]) is None
    assert parse_rtp(b"\x80\xc8" + bytes(26)) is None


@deterministic
@given(st.integers(0, 2**16), st.integers())
def test_jitter_buffer_reorders_deduplicates_and_counts_losses(first, seed):
    rng = random.Random(seed)
    received = [0, *(number for number in range(1, 200) if rng.random() > 0.1)]
    sent = [
        0,
        *sorted(received[1:] + rng.sample(received, 20), key=lambda number: number + rng.uniform(0, 8)),
    ]
    jitter_buffer = JitterBuffer(timeout=30)
    output = [
        item
        for now, number in enumerate(sent)
        for item in jitter_buffer.push(build_packet(first + number), now)
    ]
    output += jitter_buffer.flush()
    assert [item.packet for item in output] == [build_packet(first + number) for number in received]
    assert [item.missing_count for item in output[1:]] == list(np.diff(received) - 1)


def test_sender_restart_requires_two_consecutive_packets():
    jitter_buffer = JitterBuffer()
    sent = [
        build_packet(1),
        build_packet(9000),
        build_packet(2),
        build_packet(30_000),
        build_packet(30_001),
    ]
    assert [item for rtp_packet in sent for item in jitter_buffer.push(rtp_packet, 0)] == [
        OrderedPacket(build_packet(1)),
        OrderedPacket(build_packet(2)),
        OrderedPacket(build_packet(30_000), is_restart=True),
        OrderedPacket(build_packet(30_001)),
    ]


@deterministic
@given(st.sampled_from(["h264", "hevc"]), st.sampled_from(b"\x18\x1c\x60\x62\x65"), st.binary(max_size=40))
def test_arbitrary_payload_is_parsed_or_marked_as_gap(codec, first, remainder):
    depacketizer, payload = VideoDepacketizer(codec), bytes([first]) + remainder
    assert probe_encoding(payload) in (None, "h264", "hevc")
    assert (parsed := parse_rtp(remainder)) is None or parsed.payload in remainder
    output = list(depacketizer.feed(OrderedPacket(build_packet(0)._replace(payload=payload))))
    output += depacketizer.feed(OrderedPacket(build_packet(1)._replace(payload=b"\x02\x01\xaa")))
    output += depacketizer.flush()
    # The delimiter and the second payload account for two fragments.
    assert len(output) > 2 or any(item.follows_gap for item in output) or not any(payload[2:])


@pytest.mark.parametrize("profile", ["h264", "h264-sliced", "hevc"])
def test_clean_video_is_exact_and_keeps_its_rate(profile):
    data = encode_stream(profile, 48, FRAME_SIZE)
    frames = run_pipeline(receive_fragments(flatten(convert_to_rtp(data))))
    assert compare_frames(get_planes(frames), decode_frames(data))
    assert not any(frame.lost_share for frame in frames)
    assert set(np.diff([frame.pts for frame in frames])) == {3600}
    assert frames[0].properties.frame_rate == 25


@pytest.mark.parametrize("profile", ["h264-p", "h264", "h264-sliced", "hevc"])
@pytest.mark.parametrize("seed", range(4))
def test_lost_packets_are_concealed_and_every_frame_is_output(profile, seed):
    data = encode_stream(profile, 48, FRAME_SIZE)
    groups, rng = convert_to_rtp(data, size=100), random.Random(seed)
    packets = flatten(groups)
    position = rng.randrange(len(flatten(groups[:10])), len(flatten(groups[:40])))
    del packets[position : position + rng.randint(1, 4)]
    frames = run_pipeline(receive_fragments(packets))
    assert len(frames) == 48
    assert compute_psnr(get_planes(frames), decode_frames(data)) > 20
    for frame, expected in zip(frames, decode_frames(data), strict=True):
        assert frame.lost_share or frame.inherited or compare_frames([frame.planes], [expected])


def test_marker_bit_outputs_picture_before_next_picture_arrives():
    groups, sent = convert_to_rtp(encode_stream("h264-p", 30, FRAME_SIZE)), []

    def iter_packets():
        for group in groups:
            sent.append(group)
            yield from group

    assert (
        run_pipeline(receive_fragments(iter_packets()), lambda frame: len(sent) - frame.index)[12:22]
        == [1] * 10
    )


def test_marker_bit_on_every_nal_unit_does_not_split_pictures():
    data = encode_stream("h264-sliced", 24, FRAME_SIZE)
    packets = [item[:1] + b"\xe0" + item[2:] for item in flatten(convert_to_rtp(data, size=60_000))]
    assert compare_frames(get_planes(run_pipeline(receive_fragments(packets))), decode_frames(data))


def test_parameter_sets_only_in_sdp_are_used():
    data = encode_stream("h264-p", 30, FRAME_SIZE)
    packets = [parse_rtp(item) for item in flatten(convert_to_rtp(data))]
    parameter_sets = b",".join(base64.b64encode(item.payload) for item in packets[:2]).decode()
    remainder = [item for item in packets if item.payload[0] & 0x1F not in (7, 8)]
    sent = [
        build_rtp_packet(n, item.timestamp, item.payload, marker=item.marker)
        for n, item in enumerate(remainder)
    ]
    session = parse_sdp(re.sub("Z0I.*", parameter_sets, SDP))
    assert compare_frames(get_planes(run_pipeline(receive_fragments(sent, session))), decode_frames(data))


def test_sequence_gap_reports_loss_when_continuity_counter_wraps():
    data = encode_stream("h264-intra", 8)
    video = split_ts_packets(data)[find_packet_indices(data)].tobytes()
    packets = [
        build_rtp_packet(n, 0, item, payload_type=33)
        for n, item in enumerate(split_datagrams(data[:564] + video))
    ]
    del packets[12:28]
    assert sum(item.follows_gap for item in receive_fragments(packets)) == 1


def test_sdp_lists_video_first_and_reports_ignored_encodings():
    session = parse_sdp(SDP)
    video, audio = session.media
    assert (video.codec, video.address, video.port, video.source) == ("h264", "239.1.1.1", 5004, "192.0.2.7")
    assert video.parameter_sets == [b"\x67\x42\x00\x1e", b"\x68\xce"]
    assert (audio.codec, audio.clock_rate, audio.control) == ("pcm_alaw", 8000, "sound")
    assert session.ignored_encodings == ["VND.ONVIF.METADATA"]
    with pytest.raises(InputError, match="non-interleaved"):
        parse_sdp(SDP.replace("mode=1", "mode=2"))


@deterministic
@given(st.integers(0, len(SDP)), st.integers(0, 9), st.text(max_size=6))
def test_mutated_sdp_is_parsed_or_rejected(position, deleted_count, text):
    with suppress(InputError):
        video = parse_sdp(SDP[:position] + text + SDP[position + deleted_count :]).media[0]
        assert video.codec and all(video.parameter_sets)


MESSAGES = [
    b"RTSP/1.0 200 OK\r\nContent-Length: 3\r\n\r\nsdp",
    b"$\1\0\2\x80i",
    b"OPTIONS * RTSP/1.0\r\n\r\n",
    b"$\0\0\2\x80$",
]


@deterministic
@given(st.integers(1, 80), st.lists(st.sampled_from([b"$", b"\r\n", b"RTSP/", b"\xff", b"x", b"\0\0\0\0\0"])))
def test_rtsp_parser_skips_junk_bytes_at_any_chunk_size(size, junk):
    parser, stream = RtspMessageParser([0, 1]), b"".join(junk).join([b"", *MESSAGES])
    reply, *remainder = [
        item
        for position in range(0, len(stream), size)
        for item in parser.feed(stream[position : position + size])
    ]
    assert (reply.status, reply.body) == (200, "sdp")
    assert remainder == [InterleavedFrame(1, b"\x80i"), InterleavedFrame(0, b"\x80$")]


def test_oversized_rtsp_header_is_rejected():
    with pytest.raises(ConnectionError, match="header exceeds"):
        list(RtspMessageParser([]).feed(b"RTSP/1.0 200 OK" + b"y" * 70_000))


@pytest.mark.parametrize(
    ("algorithm", "response"),
    [
        ("MD5", "8ca523f5e9506fed4657c9700eebdbec"),
        ("SHA-256", "753927fa0e85d155564e2e272a28d1802ca10daf4496794697cf8db5856cb6c1"),
    ],
)
def test_digest_response_matches_rfc_7616(monkeypatch, algorithm, response):
    monkeypatch.setattr(
        authentication.secrets, "token_hex", lambda _: "f2/wE4q74E6zIJEtWaHKaf5wv/H5QzzpXusqGemxURZJ"
    )
    credentials = authentication.Credentials("Mufasa", "Circle of Life")
    nonce = "7ypf/xlj9XXwfDPEoM4URrv/xwf94BcCAzFZH4GiTo0v"
    digest = (
        f'Digest realm="http-auth@example.org", qop="auth, auth-int", algorithm={algorithm}, nonce="{nonce}"'
    )
    credentials.set_challenges(['Basic realm="x"', digest])
    assert f'response="{response}"' in credentials.build_authorization("GET", "/dir/index.html")


def test_sender_reports_correct_audio_timestamps():
    sync, video = LipSync(8000), TimestampPair(90_000, 10.0)
    assert sync.map_to_video_clock(TimestampPair(2**32 - 80, 10.3), video, (None, None)) == 117_000
    assert sync.map_to_video_clock(TimestampPair(80, 10.5), video, (None, None)) == 118_800
    assert (
        sync.map_to_video_clock(
            TimestampPair(240, 10.5), video, (TimestampPair(240, 500.0), TimestampPair(0, 499.0))
        )
        == 90_000
    )


def test_long_g711_loss_fades_to_silence_and_timing_is_preserved():
    depacketizer = RtpAudioTranscoder(MediaDescription("audio", 0, 0, "PCMU", 8000))
    tone = (b"\x90" * 4 + b"\x10" * 4) * 20
    frames = [
        item
        for n in range(50)
        if not 10 <= n < 20
        for item in depacketizer.read_frames(tone, 9000 + 1800 * n)
    ]
    assert set(np.diff([pts for _, pts in frames])) == {1920}
    with av.open(io.BytesIO(b"".join(data for data, _ in frames))) as container:
        wave = np.concatenate([frame.to_ndarray()[0] for frame in container.decode()])
    loud = (frames[0][1] - 9000) / 90_000 + np.flatnonzero(np.abs(wave) > 0.2) / 48_000
    gap = np.diff(loud).argmax()
    assert list(loud[[0, gap, gap + 1]]) == pytest.approx([0, 0.24, 0.36], abs=0.025)
    assert loud[-1] == pytest.approx(frames[-1][1] / 90_000 - 0.1 + 1024 / 48_000, abs=0.003)


def test_aggregated_and_fragmented_aac_frames_are_depacketized():
    depacketizer = AacDepacketizer(
        MediaDescription("audio", 0, 97, "MPEG4-GENERIC", 48000, 2, {"config": "1190"})
    )
    aggregated = list(depacketizer.read_frames(b"\0\x20\0\x10\0\x18aabbb", 0))
    assert [(data[7:], pts) for data, pts in aggregated] == [(b"aa", 0), (b"bbb", 1920)]
    assert not list(depacketizer.read_frames(b"\0\x10\0\x20cc", 9))
    assert [data[7:] for data, _ in depacketizer.read_frames(b"\0\x10\0\x20dd", 9)] == [b"ccdd"]
