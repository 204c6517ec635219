"""The inputs, the options and the processes of `sidecar --codec copy`."""

import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from streamconceal.concealment.local import LocalConcealer
from streamconceal.errors import InputError
from streamconceal.options import Method, Mode
from streamconceal.settings import Settings
from streamconceal.sidecar.inputs.sources import EMPTY_SESSION_DESCRIPTION
from streamconceal.sidecar.options import EncoderOptions, OutputCodec, SidecarOptions, SidecarPolicy
from streamconceal.sidecar.pass_through import channel as channel_module
from streamconceal.sidecar.pass_through.channel import PassThroughChannel
from streamconceal.sidecar.pass_through.packet_input import PacketReader
from streamconceal.sidecar.pass_through.redundant_input import RedundantInput
from streamconceal.sidecar.pass_through.repair_pool import RepairPool
from streamconceal.transport.model import Datagram, LossCause
from streamconceal.transport.rtp.protection import Protection
from tests.support.pass_through_simulation import build_multiplex, count_stream_errors, select_burst
from tests.support.remote_harness import wait_until
from tests.support.sidecar_harness import (
    DATAGRAM_SIZE,
    LONG_TIMEOUT_OPTIONS,
    DatagramCapture,
    SidecarHarness,
    build_rtp_packet,
    convert_to_rtp,
    split_datagrams,
)
from tests.support.streams import collect_decoder_errors, drop_packets, split_ts_packets
from tests.support.threaded_deployment import ThreadedDeployment

OPTIONS = SidecarOptions("-", "-", encoder=EncoderOptions(OutputCodec.COPY))


class PipeSource:
    is_live = False

    def __init__(self, data):
        self._data = data

    def receive(self, stop):
        for offset in range(0, len(self._data), 5000):
            yield [Datagram(0, self._data[offset : offset + 5000], 0)]


@pytest.fixture
def run_pipe(monkeypatch, tmp_path):
    """Return a function that runs a channel in this process, and returns it with its output file."""

    def run_channel(data, **options):
        monkeypatch.setattr(channel_module, "open_input", lambda *_: PipeSource(data))
        path = tmp_path / "out.ts"
        with closing(RepairPool(0)) as pool:
            channel = PassThroughChannel(replace(OPTIONS, **{"target": str(path)} | options), pool)
            channel.run(threading.Event())
        return channel, path

    return run_channel


def count_repairs(channel, result):
    return channel.metrics.registry.get_sample_value(
        "streamconceal_sidecar_repairs_total", {"result": result}
    )


@pytest.mark.parametrize("trailer_size", [0, 16])
def test_pipe_is_copied_without_packet_trailers(run_pipe, trailer_size):
    clean = build_multiplex("h264")
    _, path = run_pipe(np.pad(split_ts_packets(clean), [(0, 0), (0, trailer_size)]).tobytes())
    assert path.read_bytes() == clean


def test_loss_in_the_last_gop_of_a_pipe_is_repaired(run_pipe):
    clean = build_multiplex("h264")
    channel, path = run_pipe(drop_packets(clean, select_burst(clean, 102)))
    assert count_repairs(channel, "repaired") == 1
    assert collect_decoder_errors(path.read_bytes()) == []


def test_pipe_is_sent_in_full_datagrams(run_pipe):
    data = build_multiplex("h264")[: 20 * DATAGRAM_SIZE]
    with DatagramCapture() as capture:
        run_pipe(data, target=capture.url, delay=0.5)
    assert capture.datagrams == split_datagrams(data)


def test_stream_without_splice_point_names_the_reencoding_mode(run_pipe, caplog):
    with caplog.at_level(logging.WARNING):
        channel, path = run_pipe(clean := build_multiplex("h264-refresh"))
    assert path.read_bytes() == clean
    (record,) = (record for record in caplog.records if record.event == "no_splice_point")
    assert "omit --codec copy to use the re-encoding mode" in record.fields["cause"]
    assert channel.check_degradation() == record.fields["cause"]


def test_unusable_input_is_an_error_and_leaves_no_file(run_pipe, tmp_path):
    with pytest.raises(InputError, match="the input is not MPEG-TS"):
        run_pipe(b"text" * 300_000)
    with pytest.raises(InputError, match="there is no programme 7; the stream has: 1"):
        run_pipe(build_multiplex("h264"), settings=Settings(programme=7))
    assert not (tmp_path / "out.ts").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delay": 0.1}, "--delay must be from 0.5 to 60 seconds, got 0.1"),
        ({"delay": 5, "encoder": EncoderOptions()}, "--delay requires --codec copy"),
        ({"encoder": EncoderOptions(OutputCodec.COPY, gop=5)}, "cannot be combined with --gop"),
        ({"policy": SidecarPolicy.DROP}, "cannot be combined with --policy drop"),
        ({"target": "out.y4m"}, "cannot be combined with y4m or nut output"),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        replace(OPTIONS, **options)


def build_rtp_datagrams(payloads, interval=0.01):
    return [
        Datagram(0, build_rtp_packet(index, index, payload, payload_type=33), index * interval, "sender")
        for index, payload in enumerate(payloads)
    ]


def test_rtp_is_reordered_and_its_gaps_are_reported():
    payloads, reader = split_datagrams(build_multiplex("h264"))[:40], PacketReader(OPTIONS)
    datagrams = build_rtp_datagrams(payloads)
    reader.set_session(EMPTY_SESSION_DESCRIPTION)
    for index in [*range(10), 11, 10, *range(12, 20), *range(22, 40)]:
        reader.feed([datagrams[index]], datagrams[index].arrival_time)
    batch = reader.pop_batch()
    assert batch.content.packets.tobytes() == b"".join(payloads[:20] + payloads[22:])
    assert [(item.loss.cause, item.loss.packets) for item in batch.losses] == [(LossCause.RTP_SEQUENCE, 2)]


def test_rtp_without_a_transport_stream_names_the_reencoding_mode():
    reader = PacketReader(OPTIONS)
    reader.set_session(EMPTY_SESSION_DESCRIPTION)
    with pytest.raises(InputError, match="the RTP payload is h264; omit --codec copy"):
        reader.feed(
            [Datagram(0, data, 0, "sender") for data in convert_to_rtp(build_multiplex("h264"))[0]], 0
        )


def test_second_rtp_path_restores_lost_packets():
    payloads, source = (
        split_datagrams(build_multiplex("h264")),
        RedundantInput(replace(OPTIONS, also="rtp://:2")),
    )
    source.readers[0].set_session(replace(EMPTY_SESSION_DESCRIPTION, protection=Protection()))
    source.readers[1].set_session(EMPTY_SESSION_DESCRIPTION)
    batches = []
    for index, datagram in enumerate(build_rtp_datagrams(payloads)):
        for input_index in (1,) if 100 <= index < 200 else (0, 1):
            source.feed(input_index, [datagram], datagram.arrival_time)
        batches.append(source.pop_batch(datagram.arrival_time, is_last=index == len(payloads) - 1))
    assert b"".join(batch.content.packets.tobytes() for batch in batches) == b"".join(payloads)
    assert sum(len(batch.recoveries) for batch in batches) == 100


def test_backup_replaces_a_silent_input_until_that_is_stable():
    source, active_indices = RedundantInput(replace(OPTIONS, also="udp://:2")), []
    payloads = split_datagrams(build_multiplex("h264"))[:2]
    for step in range(100):
        for index in (1,) if 10 <= step < 30 else (0, 1):
            source.feed(index, [Datagram(0, payloads[index], step / 10, index + 1)], step / 10)
        data = source.pop_batch(step / 10).content.packets.tobytes()
        active_indices.append(payloads.index(data) if data else None)
    assert [active_indices[step] for step in (5, 12, 16, 75, 85)] == [0, None, 1, 1, 0]


def test_service_imports_no_codec():
    module = "streamconceal.sidecar.pass_through.service"
    code = f"import sys, {module}; print(sys.modules.keys() & ['av', 'cv2', 'torch'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_repair_is_repeated_after_its_process_is_killed(tmp_path):
    clean = build_multiplex("h264")
    damaged = drop_packets(clean, select_burst(clean, 34))
    with SidecarHarness(tmp_path) as harness:
        arguments = "-", "-", "--codec", "copy", *LONG_TIMEOUT_OPTIONS
        options = {"stdin": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path / "temp")}}
        (tmp_path / "temp").mkdir()
        with (tmp_path / "out.ts").open("wb") as file:
            sidecar = harness.start_sidecar(*arguments, stdout=file, **options)
        pid = sidecar.wait_for_event("decoder_ready")["pid"]
        # The stopped process keeps the repair in progress until it is killed.
        os.kill(pid, signal.SIGSTOP)
        writer = threading.Thread(target=sidecar.popen.communicate, args=(damaged,), daemon=True)
        writer.start()
        wait_until(lambda: any(Path(tmp_path, "temp").glob("streamconceal-*")))
        os.kill(pid, signal.SIGKILL)
        sidecar.wait_for_event("stopped")
        writer.join()
    assert sidecar.popen.returncode == 0 and len(sidecar.get_events("repair_applied")) == 1
    data = (tmp_path / "out.ts").read_bytes()
    assert collect_decoder_errors(data) == [] and not count_stream_errors(data) - count_stream_errors(clean)
    assert not any(Path(tmp_path, "temp").glob("streamconceal-*"))


def test_pictures_are_concealed_on_a_worker(run_pipe, caplog):
    caplog.set_level(logging.INFO, "streamconceal")
    clean, concealer = build_multiplex("h264"), LocalConcealer(Method.AUTO, Mode.LIVE)
    with ThreadedDeployment() as deployment:
        deployment.start_worker(lambda jobs, _options, budget: concealer.conceal_batch(jobs))
        wait_until(lambda: "broker_connected" in caplog.text)
        settings = Settings(Mode.LIVE, broker=deployment.address, wait_ms=60_000)
        channel, path = run_pipe(drop_packets(clean, select_burst(clean, 34)), settings=settings)
    assert channel.metrics.registry.get_sample_value("streamconceal_sidecar_remote_jobs_total") > 0
    assert count_repairs(channel, "repaired") == 1 and collect_decoder_errors(path.read_bytes()) == []
