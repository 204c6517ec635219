"""Tests of audio concealment in the sidecar, in simulated time."""

import io

import av
import numpy as np
import pytest

from streamconceal.mux.ts.muxer import TsMuxer
from streamconceal.sidecar.audio_concealment import LiveAudioConcealer
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.rtp.audio import RtpAudioTranscoder
from streamconceal.transport.rtp.sdp import MediaDescription
from streamconceal.transport.ts.packetizer import build_pes_packet
from streamconceal.transport.ts.payload_unit import PayloadUnit, PayloadUnitType
from streamconceal.transport.ts.psi import Programme
from tests.support.audio_streams import (
    compute_snr,
    encode_audio_stream,
    get_audio_pes_packets,
    read_audio_packets,
)
from tests.support.live_simulation import RecordingOutput, schedule_chunks, simulate_sidecar
from tests.support.streams import AUDIO_PID, VIDEO_PID, drop_packets

PROGRAMME = Programme(1, {VIDEO_PID: 0x1B, AUDIO_PID: 0x03})
FRAME_TICKS = 2160


def build_units(timestamps):
    frames = read_audio_packets(encode_audio_stream("mp2"))
    return [
        PayloadUnit(AUDIO_PID, PayloadUnitType.AUDIO, build_pes_packet(0xC0, data, pts), pts)
        for data, pts in zip(frames, timestamps, strict=False)
    ]


def feed_units(concealer, units):
    return [result for unit in units for result in concealer.add_unit(unit, PROGRAMME, 0)]


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("mp2", {"max_delay": "700000", "pes_payload_size": "3100"}),
        ("aac", {"mpegts_flags": "latm"}),
        ("libopus", {}),
    ],
)
def test_only_the_frames_that_lost_bytes_are_replaced(monkeypatch, codec, options):
    clean = encode_audio_stream(codec, **options)
    pes_packets = get_audio_pes_packets(clean)
    damaged = drop_packets(clean, [pes_packets[len(pes_packets) // 2][1]])
    size = len(damaged) // 188 // 50 * 188
    arrivals = schedule_chunks([damaged[start : start + size] for start in range(0, len(damaged), size)])
    expected, output = (
        simulate_sidecar(monkeypatch, items, RecordingOutput(False), is_live=False).units
        for items in ([(0, clean)], arrivals)
    )
    [replacement] = [unit for unit in output if unit.is_replacement]
    index = output.index(replacement)
    before, after, stream = (
        b"".join(unit.payload for unit in units if unit.pid == AUDIO_PID)
        for units in (output[:index], output[index + 1 :], expected)
    )
    assert stream.startswith(before)
    assert stream.endswith(after)
    assert 0.5 < len(replacement.payload) / (len(stream) - len(before) - len(after)) < 1.5
    assert len(set(replacement.payload)) > 100


def test_audio_after_a_gap_waits_no_longer_than_the_lookahead():
    metrics, units = SidecarMetrics(), build_units(range(0, 12 * FRAME_TICKS, FRAME_TICKS))
    concealer = LiveAudioConcealer(1, metrics)
    assert feed_units(concealer, units[:8] + units[10:]) == units[:8]
    assert concealer.expire(0.07) == []
    released = concealer.expire(0.09)
    assert [unit.pts for unit in released] == [unit.pts for unit in units[8:]]
    assert released[2:] == units[10:]
    assert metrics.concealed_audio.labels("interpolation")._value.get() == pytest.approx(0.048)


@pytest.mark.parametrize("step", [FRAME_TICKS + 500, 60 * FRAME_TICKS, -3 * FRAME_TICKS])
def test_jitter_and_timestamp_jumps_are_not_filled(step):
    units = build_units([9000 + index * FRAME_TICKS + step * (index > 8) for index in range(20)])
    assert feed_units(LiveAudioConcealer(1, SidecarMetrics()), units) == units


def test_continuous_loss_exhausts_the_budget_but_keeps_the_timeline():
    metrics, units = SidecarMetrics(), build_units(range(0, 80 * FRAME_TICKS, FRAME_TICKS))
    concealer = LiveAudioConcealer(1, metrics)
    output = feed_units(concealer, units[:4] + units[5::2]) + concealer.finish()
    assert [unit.pts for unit in output] == [unit.pts for unit in units]
    assert 0 < metrics.concealed_audio.labels("silence")._value.get() < 0.4


@pytest.mark.parametrize(("lead_ticks", "is_sent"), [(-100, False), (9000, True)])
def test_muxer_drops_a_replacement_that_is_too_late(lead_ticks, is_sent):
    muxer = TsMuxer(0x1B, 1_000_000, is_constant_rate=False, pad_datagrams=False)
    muxer.set_programme(PROGRAMME)
    list(muxer.advance(TICKS_PER_SECOND))
    muxer.add_payload_unit(build_units([TICKS_PER_SECOND + lead_ticks])[0]._replace(is_replacement=True))
    assert bool(muxer.queued_packet_count) == is_sent


@pytest.mark.parametrize("packet_size", [80, 160])
def test_lost_g711_packet_is_interpolated(packet_size):
    tone = (b"\x90" * 7 + b"\x10" * 7) * 300

    def transcode(lost_start):
        transcoder = RtpAudioTranscoder(MediaDescription("audio", 0, 0, "PCMU", 8000))
        adts = b"".join(
            data
            for start in range(0, 4000, packet_size)
            if start != lost_start
            for data, _ in transcoder.read_frames(tone[start : start + packet_size], start * 90 // 8)
        )
        with av.open(io.BytesIO(adts), format="aac") as container:
            return np.hstack([frame.to_ndarray()[0] for frame in container.decode()])[10624:][:1920]

    clean = transcode(None)
    assert compute_snr(clean, clean - transcode(1600)) > 15
