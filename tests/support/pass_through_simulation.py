"""Runs the core of pass-through in simulated time, with repairs in this process."""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from streamconceal.files.tasks import WorkerContext
from streamconceal.files.window.messages import RepairWindowTask, TimedPackets
from streamconceal.options import Mode
from streamconceal.runtime.progress import ignore_progress
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.settings import Settings
from streamconceal.sidecar.pass_through.delay_buffer import join_packets
from streamconceal.sidecar.pass_through.delay_line import DelayLine
from streamconceal.sidecar.pass_through.pcr_clock import PcrClock
from streamconceal.transport.ts.analysis.analyzer import TsAnalyzer
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_section,
    encode_pid,
    packetize_section,
)
from streamconceal.transport.ts.packets import read_pids
from streamconceal.transport.ts.psi import PAT_PID
from tests.support.streams import encode_stream, get_packets_by_picture, remux_stream, split_ts_packets

STEP_SECONDS, FRAME_COUNT = 0.2, 120
LIVE_SETTINGS = Settings(Mode.LIVE)


class Simulation(NamedTuple):
    output: TimedPackets
    outcomes: Counter
    delay_line: DelayLine
    request_count: int

    @property
    def data(self):
        return self.output.packets.tobytes()


@cache
def build_multiplex(profile, mux_rate=0, start_ticks=0):
    """Return video and MP2 audio. With `mux_rate`, null packets pad the multiplex."""
    data = encode_stream(profile, FRAME_COUNT, (128, 96), audio="mp2", noise_level=0.01)
    options = {"pcr_period": "20", "max_delay": "500000", "output_ts_offset": f"{start_ticks / 90_000:.2f}"}
    return remux_stream(data, "mpegts", options | ({"muxrate": str(mux_rate)} if mux_rate else {}))


def build_two_programmes():
    """Interleave an H.264 programme and an MPEG-2 programme, which have different GOP durations."""
    streams, pat_body = [], b""
    for number, profile in enumerate(("h264", "mpeg2"), 1):
        pmt_pid = 0x1000 + number
        options = {
            "mpegts_service_id": number,
            "mpegts_pmt_start_pid": pmt_pid,
            "mpegts_start_pid": 0x100 * number,
        }
        options = {name: str(value) for name, value in options.items()} | {"pcr_period": "20"}
        streams.append(schedule_packets(remux_stream(build_multiplex(profile), "mpegts", options)))
        pat_body += number.to_bytes(2) + encode_pid(pmt_pid)
    packets, times = join_packets(streams)
    packets = packets[np.argsort(times, kind="stable")]
    packets[read_pids(packets) == PAT_PID] = packetize_section(PAT_PID, build_section(0, 1, 0, pat_body))
    return ContinuityCounterWriter().write_counters(packets).tobytes()


def select_burst(data, display_index):
    """Return the indices of 14 packets from the start of a picture."""
    start = get_packets_by_picture(data)[display_index][0]
    return range(start, start + 14)


def count_stream_errors(data):
    return TsAnalyzer().analyze(*schedule_packets(data)).errors


def schedule_packets(data, lost_indices=(), start_time=100.0):
    """Return the packets of `data` at the times of their PCRs, without those at `lost_indices`."""
    packets, times = PcrClock().feed(split_ts_packets(data), is_last=True)
    lost_indices = np.asarray(lost_indices, int)
    return TimedPackets(np.delete(packets, lost_indices, axis=0), np.delete(times, lost_indices) + start_time)


def simulate(stream, delay=None, repair_seconds=0.3, settings=LIVE_SETTINGS):
    """Feed `stream`, and deliver the result of each repair `repair_seconds` after its request."""
    line, worker, blocks, outcomes = DelayLine(delay, settings.programme), WorkerContext(), [], Counter()
    now, index, request_count = stream.times[0], 0, 0
    while index < len(stream.times) or not line.is_drained:
        now += STEP_SECONDS
        stop = int(np.searchsorted(stream.times, now))
        if stop == len(stream.times):
            line.finish()
        line.push(stream.select_range(index, stop))
        index = stop
        if line.request and now >= line.request.request_time + repair_seconds:
            task = RepairWindowTask(line.request.window, settings, math.inf)
            line.finish_request(worker.run_task(task, ignore_progress, ignore_warning), now)
        request_count += line.pop_request(now) is not None
        blocks.append(line.pop_output(now))
        outcomes.update(line.pop_outcomes())
    return Simulation(join_packets(blocks), outcomes, line, request_count)
