"""Tests of the sidecar's output files, logs, metrics and shutdown."""

import logging
from types import SimpleNamespace

import pytest

from streamconceal.runtime.logs import log_fatal_errors
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import EncoderOptions
from streamconceal.sidecar.outputs import transport_stream
from streamconceal.sidecar.outputs.file import open_output_file
from streamconceal.sidecar.playout_clock import PlayoutClock
from streamconceal.sidecar.side_data import SideData
from streamconceal.sidecar.synthesis_log import SynthesisLog
from streamconceal.sidecar.udp import UdpAddress, UdpSender
from streamconceal.transport.ts.psi import Programme
from tests.support.live_simulation import RecordingOutput, encode_live_stream, simulate_sidecar
from tests.support.sidecar_harness import DatagramCapture


@pytest.mark.parametrize("previous_content", [None, b"", b"previous content"])
@pytest.mark.parametrize("data", [b"", b"new"])
def test_output_file_changes_only_when_data_is_written(tmp_path, previous_content, data):
    path = tmp_path / "out.ts"
    if previous_content is not None:
        path.write_bytes(previous_content)
    with open_output_file(path, overwrite=True) as file:
        file.write(data)
        file.flush()
    assert (path.read_bytes() if path.exists() else None) == (data or previous_content)


def test_every_counter_is_zero_at_start():
    samples_by_family = {
        family.name: [sample.value for sample in family.samples if sample.name.endswith("_total")]
        for family in SidecarMetrics().registry.collect()
        if family.type == "counter" and family.name.startswith("streamconceal")
    }
    assert "streamconceal_sidecar_losses" in samples_by_family
    assert all(set(values) == {0} for values in samples_by_family.values())


@pytest.mark.parametrize(
    ("merges_repeats", "expected_runs"),
    [
        (True, [(1, 1), (2, 1), (3, 3), (7, 1), (8, 2)]),
        (False, [(index, 1) for index in (1, 2, 3, 4, 5, 7, 8, 9)]),
    ],
)
def test_log_has_one_entry_per_run_of_repeated_frames(caplog, merges_repeats, expected_runs):
    caplog.set_level(logging.INFO, "streamconceal")
    methods = [None, "temporal", "temporal", *["repeated"] * 3, None, "repeated", "frozen", "frozen"]
    synthesis_log = SynthesisLog(merges_repeats=merges_repeats)
    for index, method in enumerate(methods):
        synthesis_log.record_frame(index, 3600 * index, float(bool(method)), method)
    synthesis_log.flush()
    assert [(record.fields["frame"], record.fields["frames"]) for record in caplog.records] == expected_runs


def test_shutdown_while_the_send_loop_sleeps_logs_no_send_failure(monkeypatch, caplog):
    arrivals = [(0, encode_live_stream("h264-p", 25))]
    frame = simulate_sidecar(monkeypatch, arrivals, RecordingOutput(False), is_live=False).frames[0]
    times, clock = iter([0.0, 0.1, 0.2]), PlayoutClock()
    clock.set_position(frame.pts, 0)
    with DatagramCapture() as capture:
        sender = UdpSender(UdpAddress.parse(capture.url))
        output = transport_stream.TsUdpOutput(
            sender, clock, EncoderOptions(zero_latency=True), SidecarMetrics()
        )
        output.set_programme(Programme(1, {0x100: 0x1B}), 0)
        output.write(frame, SideData())
        fake_time = SimpleNamespace()

        def advance_time(_):
            now = next(times)
            fake_time.monotonic = lambda: now
            if now == 0.2:
                output.close()
                sender.close()

        fake_time.sleep = advance_time
        monkeypatch.setattr(transport_stream, "time", fake_time)
        output.run_send_loop()
    assert capture.datagrams
    assert "send_failed" not in [record.event for record in caplog.records]


def test_unexpected_exception_is_logged_with_its_traceback(caplog):
    with pytest.raises(SystemExit, match="1"), log_fatal_errors():
        raise KeyError("missing")
    (record,) = caplog.records
    assert (record.event, record.fields["cause"]) == ("fatal_error", "KeyError('missing')")
    assert record.fields["traceback"].startswith("Traceback")
