"""Tests of the input's metrics, and of the degraded status."""

import json

import numpy as np
import pytest

from streamconceal.sidecar.input_monitor import InputMonitor
from streamconceal.sidecar.metrics import ChannelMetrics
from streamconceal.transport.ts.packets import read_pids
from tests.support.multiplex import AUDIO_PID, PACKET_RATE, build_multiplex
from tests.support.remote_harness import wait_until
from tests.support.sidecar_harness import (
    FAST_START_OPTIONS,
    LONG_TIMEOUT_OPTIONS,
    SidecarHarness,
    split_datagrams,
)
from tests.support.streams import drop_packets, encode_stream, find_packet_indices

NO_PACKETS = np.empty((0, 188), np.uint8)


def test_sustained_damage_degrades_the_channel_for_a_minute():
    metrics = ChannelMetrics()
    monitor, degraded_seconds = InputMonitor(metrics), []
    for second in range(120):
        metrics.losses.labels("continuity").inc(100 * (second in (0, 10, 20, 30, 40)))
        monitor.feed(NO_PACKETS, second)
        degraded_seconds += [second] * bool(monitor.check_degradation())
    assert degraded_seconds == list(range(40, 61))


@pytest.mark.parametrize(
    ("gauge", "value", "cause"), [("output_connected", 0, "no peer"), ("backup_active", 1, "backup")]
)
def test_state_of_an_endpoint_degrades_the_channel(gauge, value, cause):
    metrics = ChannelMetrics()
    getattr(metrics, gauge).set(value)
    assert cause in InputMonitor(metrics).check_degradation()


def test_missing_audio_degrades_the_channel_until_it_returns():
    metrics, states = ChannelMetrics(), []
    monitor = InputMonitor(metrics)
    for second, packets in enumerate(build_multiplex(16).reshape(-1, PACKET_RATE, 188)):
        monitor.feed(packets[(read_pids(packets) != AUDIO_PID) | (second not in range(2, 12))], second)
        missing_count = metrics.registry.get_sample_value(
            "streamconceal_sidecar_missing_pids", {"type": "audio"}
        )
        states.append((monitor.check_degradation(), missing_count))
    assert [states[4], states[11], states[15]] == [(None, 0), ("audio PID 257 has no packets", 1), (None, 0)]


def test_reencoding_sidecar_reports_loss_per_pid(tmp_path):
    data = encode_stream("h264-p", 48, size=(176, 144), audio="mp2")
    data = drop_packets(data, find_packet_indices(data, AUDIO_PID)[20:23])
    with SidecarHarness(tmp_path) as harness:
        options = *LONG_TIMEOUT_OPTIONS, *FAST_START_OPTIONS, "--log-level", "debug"
        sidecar = harness.start_sidecar("udp://127.0.0.1:0", tmp_path / "out.y4m", *options)
        sidecar.send_datagrams(split_datagrams(data))
        assert wait_until(lambda: sidecar.get_counter("pid_lost_packets", pid="257", type="audio")) == 3
        assert sidecar.get_counter("tr101290_errors") == 1
        assert sidecar.get_counter("tr101290_errors", priority="1", indicator="Continuity_count_error") == 1
        assert sidecar.wait_for_event("input_analyzed")["level"] == "debug"
        wait_until(lambda: json.loads(sidecar.fetch("/health")[1])["status"] == "healthy")
        assert sidecar.get_metric("sidecar_health", status="healthy") == 1
