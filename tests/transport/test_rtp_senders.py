"""Tests for RTP senders that deviate from the usual packetization, in captures and in live input."""

import io
from itertools import chain, zip_longest

import av
import numpy as np
import pytest

from streamconceal.transport.model import Datagram, Loss
from streamconceal.transport.rtp.audio import AacDepacketizer, RtpAudioTranscoder
from streamconceal.transport.rtp.packets import parse_rtp
from streamconceal.transport.rtp.reader import RtpReader
from streamconceal.transport.rtp.sdp import SessionDescription, parse_sdp
from streamconceal.transport.ts.payload_unit import PayloadUnit
from tests.support.captures import build_capture
from tests.support.sidecar_harness import build_rtp_packet, convert_to_rtp, split_datagrams
from tests.support.streams import compare_frames, decode_frames, encode_stream
from tests.transport.test_rtp import FRAME_SIZE, get_planes, receive_fragments, run_pipeline

FRAME_COUNT, FRAME_PERIOD = 24, 3600
VIDEO_SDP = "v=0\nm=video 5004 RTP/AVP 96\na=rtpmap:96 H264/90000\n"


def get_packets(profile):
    data = encode_stream(profile, FRAME_COUNT, FRAME_SIZE)
    return data, [parse_rtp(item) for item in chain(*convert_to_rtp(data, timestamp=90_000, size=100))]


def serialize_packets(packets):
    return [
        build_rtp_packet(
            index, item.timestamp, item.payload, marker=item.marker, payload_type=item.payload_type
        )
        for index, item in enumerate(packets)
    ]


def advance_on_marker(packets):
    timestamp = packets[0].timestamp - FRAME_PERIOD
    for packet in packets:
        timestamp = packet.timestamp if packet.marker else timestamp
        yield packet._replace(timestamp=timestamp)


def advance_per_nal_unit(packets):
    timestamp = 0
    for packet in packets:
        is_continuation = packet.payload[0] & 0x1F == 28 and not packet.payload[1] & 0x80
        timestamp += 0 if is_continuation else FRAME_PERIOD
        yield packet._replace(timestamp=timestamp)


def advance_per_packet(packets):
    return (packet._replace(timestamp=index * FRAME_PERIOD) for index, packet in enumerate(packets))


def add_send_delay(packets):
    delay = 0
    for packet in packets:
        yield packet._replace(timestamp=packet.timestamp + delay, marker=False)
        delay = 0 if packet.marker else delay + 7


def remove_timestamps(packets):
    return (packet._replace(timestamp=0) for packet in packets)


def insert_second_payload_type(packets):
    for packet in packets:
        yield packet._replace(payload_type=112, payload=b"\x01metadata", marker=True)
        yield packet


def pad_aggregation_packets(packets):
    for index, packet in enumerate(packets):
        payload = b"\x18" + len(packet.payload).to_bytes(2) + packet.payload + bytes(index % 4)
        yield packet if packet.payload[0] & 0x1F == 28 else packet._replace(payload=payload)


@pytest.mark.parametrize(
    ("profile", "transform"),
    [
        ("h264", advance_on_marker),
        ("hevc", advance_on_marker),
        ("h264-sliced", advance_on_marker),
        ("h264-p", advance_per_nal_unit),
        ("h264-p", advance_per_packet),
        ("h264-sliced", advance_per_nal_unit),
        ("h264", advance_per_packet),
        ("hevc", advance_per_packet),
        ("h264-p", add_send_delay),
        ("h264-p", remove_timestamps),
        ("h264", insert_second_payload_type),
        ("h264", pad_aggregation_packets),
    ],
)
def test_stream_without_loss_is_exact_in_capture_and_live_input(repair, profile, transform):
    data, packets = get_packets(profile)
    datagrams = serialize_packets(transform(packets))
    frames = run_pipeline(receive_fragments(datagrams))
    assert compare_frames(get_planes(frames), decode_frames(data))
    assert np.diff([frame.pts for frame in frames]) == pytest.approx(FRAME_PERIOD, abs=100)
    report, output = repair(build_capture(datagrams), ".ts")
    assert not report.is_damaged
    assert compare_frames(decode_frames(output), decode_frames(data))


@pytest.mark.parametrize("transform", [advance_on_marker, advance_per_nal_unit, advance_per_packet])
@pytest.mark.parametrize("position", [-1, 0, 1], ids=["middle", "last", "first"])
def test_lost_packet_damages_one_picture_despite_irregular_timestamps(transform, position):
    _, packets = get_packets("h264-p")
    datagrams = serialize_packets(transform(packets))
    del datagrams[[index for index, packet in enumerate(packets) if packet.marker][12] + position]
    frames = run_pipeline(receive_fragments(datagrams))
    assert len(frames) == FRAME_COUNT
    assert [frame.index for frame in frames if frame.lost_share] == [13 if position == 1 else 12]


def read_events(session, datagrams):
    reader = RtpReader(session, None, 0.03)
    return [*reader.feed(datagrams, datagrams[-1].arrival_time), *reader.finish(10.0)]


@pytest.mark.parametrize("second_ssrc", [7, 8])
def test_live_input_follows_first_of_two_senders(second_ssrc):
    first, second = (
        [
            Datagram(0, item, 0.0, profile)
            for item in chain(*convert_to_rtp(encode_stream(profile, FRAME_COUNT, FRAME_SIZE), ssrc=ssrc))
        ]
        for profile, ssrc in [("h264", 7), ("h264-p", second_ssrc)]
    )
    bursts = zip_longest(
        *([items[index : index + 3] for index in range(0, len(items), 3)] for items in (first, second))
    )
    interleaved = [datagram for pair in bursts for burst in pair for datagram in burst or ()]
    assert read_events(SessionDescription([]), interleaved) == read_events(SessionDescription([]), first)


@pytest.mark.parametrize("packet_count", [1, 2])
def test_short_run_of_ts_packets_between_rtp_gaps_is_retained(packet_count):
    data = encode_stream("h264-intra", 8)
    payloads = split_datagrams(data)
    payloads[13] = payloads[13][: 188 * packet_count]
    datagrams = [build_rtp_packet(index, 0, item, payload_type=33) for index, item in enumerate(payloads)]
    del datagrams[14], datagrams[12]
    video = b"".join(fragment.data for fragment in receive_fragments(datagrams))
    assert payloads[13][-100:] in video


def test_first_supported_payload_type_of_indented_sdp_is_selected():
    lines = ["v=0", "m=video 5004 RTP/AVP 98 96", "a=rtpmap:98 VP8/90000", "a=rtpmap:96 H264/90000"]
    video, audio = parse_sdp("\r\n \t".join([*lines, "m=audio 5006 RTP/AVP 9 0 8"])).media
    assert (video.payload_type, video.codec) == (96, "h264")
    assert [item.codec for item in (audio, *audio.alternatives)] == ["pcm_mulaw", "pcm_alaw"]


@pytest.mark.parametrize(("payload_type", "is_supported"), [(0, True), (8, True), (9, False)])
def test_sender_may_use_any_supported_audio_payload_type(payload_type, is_supported):
    datagrams = [Datagram(0, item, 0.0) for item in serialize_packets(get_packets("h264-p")[1])]
    datagrams += [
        Datagram(2, build_rtp_packet(index, 160 * index, bytes(160), payload_type=payload_type), index / 50)
        for index in range(10)
    ]
    events = read_events(parse_sdp(VIDEO_SDP + "m=audio 5006 RTP/AVP 9 0 8"), datagrams)
    assert any(isinstance(event, PayloadUnit) for event in events) == is_supported
    assert not any(isinstance(event, Loss) for event in events)


def parse_audio_sdp(encoding, parameters=""):
    return parse_sdp(
        f"{VIDEO_SDP}m=audio 5006 RTP/AVP 97\na=rtpmap:97 {encoding}\na=fmtp:97 {parameters}"
    ).media[1]


def test_aac_in_adts_gets_no_second_header():
    depacketizer = AacDepacketizer(parse_audio_sdp("MPEG4-GENERIC/48000/2", "mode=AAC-hbr;config=1190"))
    ((adts_frame, _),) = depacketizer.read_frames(b"\0\x10\0\x18raw", 0)
    payload = b"\0\x10" + (len(adts_frame) << 3).to_bytes(2) + adts_frame
    assert list(depacketizer.read_frames(payload, 5)) == [(adts_frame, 5)]


@pytest.mark.parametrize(
    ("encoding", "encoder_name", "sample_rate", "layout"),
    [("opus/48000/2", "libopus", 48_000, "mono"), ("L16/16000/2", "pcm_s16be", 16_000, "stereo")],
)
def test_opus_and_l16_are_transcoded_and_long_loss_fades_to_silence(
    encoding, encoder_name, sample_rate, layout
):
    encoder = av.CodecContext.create(encoder_name, "w")
    encoder.sample_rate, encoder.layout, encoder.format = sample_rate, layout, "s16"
    tone = (16_000 * np.sin(2 * np.pi * 500 * np.arange(sample_rate // 50) / sample_rate)).astype(np.int16)
    transcoder, adts = RtpAudioTranscoder(parse_audio_sdp(encoding)), b""
    for index in range(50):
        frame = av.AudioFrame.from_ndarray(tone.repeat(encoder.layout.nb_channels)[None], "s16", layout)
        frame.sample_rate, frame.pts = sample_rate, index * len(tone)
        for packet in encoder.encode(frame):
            if not 6 <= index < 24:
                adts += b"".join(data for data, _ in transcoder.read_frames(bytes(packet), 1800 * index))
    with av.open(io.BytesIO(adts)) as container:
        wave = np.concatenate([frame.to_ndarray()[0] for frame in container.decode()])
    assert len(wave) / 48_000 == pytest.approx(1, abs=0.05)
    assert np.abs(np.fft.rfft(wave[-24_000:])).argmax() == 250
    assert np.abs(wave[13_000:18_000]).max() < 0.01
