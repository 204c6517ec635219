"""The core of pass-through, in simulated time."""

import math
import time
from functools import cache

import numpy as np
import pytest

import streamconceal
from streamconceal.files.tasks import WorkerContext
from streamconceal.files.window.messages import Patch, RepairWindowTask, TimedPackets
from streamconceal.runtime.progress import ignore_progress
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.settings import Settings
from streamconceal.sidecar.pass_through.delay_buffer import DelayBuffer, join_packets
from streamconceal.sidecar.pass_through.delay_line import DelayLine
from streamconceal.transport.model import PTS_PERIOD
from streamconceal.transport.ts.packetizer import (
    NULL_PID,
    PID_COUNT,
    build_null_packets,
    build_pcr_packet,
    read_pcrs,
)
from streamconceal.transport.ts.packets import read_pids
from tests.support.pass_through_simulation import (
    FRAME_COUNT,
    build_multiplex,
    build_two_programmes,
    count_stream_errors,
    schedule_packets,
    select_burst,
    simulate,
)
from tests.support.sidecar_harness import read_timestamps
from tests.support.streams import (
    AUDIO_PID,
    VIDEO_PID,
    collect_decoder_errors,
    compare_frames,
    compute_psnr,
    decode_frames,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    remux_stream,
    split_ts_packets,
)

GOP_SECONDS, MUX_RATE = 24 / 25, 640_000


def list_changed_frames(data, clean):
    pairs = zip(decode_frames(data), decode_frames(clean), strict=True)
    return [index for index, (frame, expected) in enumerate(pairs) if not compare_frames([frame], [expected])]


def assert_valid_repair(data, clean):
    assert collect_decoder_errors(data) == []
    assert not count_stream_errors(data) - count_stream_errors(clean)
    for stream in ("video", "audio"):
        assert sorted(read_timestamps(data, **{stream: 0})) == sorted(read_timestamps(clean, **{stream: 0}))


@pytest.mark.parametrize("delay", [None, 2.0])
def test_clean_stream_keeps_its_bytes_and_its_pacing(delay):
    stream = schedule_packets(clean := build_multiplex("h264"))
    simulation = simulate(stream, delay)
    assert (simulation.data, simulation.request_count) == (clean, 0)
    assert simulation.delay_line.delay == pytest.approx(delay or 4 * GOP_SECONDS + 4)
    assert simulation.output.times - stream.times == pytest.approx(simulation.delay_line.delay)


def test_repair_equals_file_repair(tmp_path):
    clean = build_multiplex("h264")
    lost_indices = select_burst(clean, 58)
    (tmp_path / "in.ts").write_bytes(drop_packets(clean, lost_indices))
    report = streamconceal.repair(tmp_path / "in.ts", tmp_path / "out.ts")
    simulation = simulate(schedule_packets(clean, lost_indices), settings=Settings())
    assert simulation.outcomes == {"repaired": 1}
    assert compare_frames(decode_frames(simulation.data), decode_frames((tmp_path / "out.ts").read_bytes()))
    (span,) = report.spans
    assert list_changed_frames(simulation.data, clean) == list(range(span.first_frame, span.last_frame + 1))


@pytest.mark.parametrize(
    ("profile", "mux_rate"), [("h264", 0), ("h264-mbaff", MUX_RATE), ("hevc", 0), ("mpeg2", 2 * MUX_RATE)]
)
def test_bursts_in_adjacent_gops_are_repaired_at_a_constant_delay(profile, mux_rate):
    clean = build_multiplex(profile, mux_rate)
    stream = schedule_packets(clean, [*select_burst(clean, 34), *select_burst(clean, 62)])
    simulation = simulate(stream)
    assert simulation.outcomes == {"repaired": 2}
    assert_valid_repair(simulation.data, clean)
    assert set(list_changed_frames(simulation.data, clean)) <= set(range(24, 72))
    indices, pcrs = read_pcrs(simulation.output.packets)
    assert np.ptp(simulation.output.times[indices] - pcrs / 27e6) < 0.02
    assert not mux_rate or len(simulation.data) == len(clean)


def test_span_that_exceeds_a_constant_rate_uses_later_null_packets(monkeypatch):
    backlog_counts, apply_patch = [], DelayBuffer.apply_patch

    def record_patch(buffer, indices, patch):
        backlog_counts.append(len(patch.backlog))
        return apply_patch(buffer, indices, patch)

    monkeypatch.setattr(DelayBuffer, "apply_patch", record_patch)
    clean = build_multiplex("h264-mbaff", 615_000)
    simulation = simulate(schedule_packets(clean, select_burst(clean, 34)))
    assert backlog_counts[0] > 0 and len(simulation.data) == len(clean)
    assert_valid_repair(simulation.data, clean)


def test_every_programme_is_repaired():
    clean = build_two_programmes()
    middle = len(clean) // 188 // 3
    simulation = simulate(schedule_packets(clean, range(middle, middle + 42)))
    assert simulation.outcomes == {"repaired": 1}
    assert collect_decoder_errors(simulation.data) == []
    assert not count_stream_errors(simulation.data) - count_stream_errors(clean)
    for index in range(2):
        assert sorted(read_timestamps(simulation.data, video=index)) == sorted(
            read_timestamps(clean, video=index)
        )


def test_audio_loss_leaves_the_video_packets_unchanged():
    clean = build_multiplex("h264")
    simulation = simulate(schedule_packets(clean, find_packet_indices(clean, AUDIO_PID)[200:203]))
    assert simulation.outcomes == {"repaired": 1}
    assert_valid_repair(simulation.data, clean)
    video_packets = [split_ts_packets(data)[find_packet_indices(data)] for data in (simulation.data, clean)]
    assert np.array_equal(*video_packets)


def test_loss_of_sixteen_packets_is_found_from_the_constant_rate():
    options = {"pcr_period": "20", "muxrate": str(2 * MUX_RATE)}
    clean = remux_stream(encode_stream("mpeg2", 72, (176, 144)), "mpegts", options)
    packets = split_ts_packets(clean)
    is_video = (read_pids(packets) == VIDEO_PID) & (packets[:, 3] & 0x10 != 0)
    video_indices = np.flatnonzero(is_video)
    ranges = (range(*pair) for pair in zip(video_indices[100:], video_indices[116:], strict=False))
    lost_indices = next(item for item in ranges if set(read_pids(packets[item])) <= {VIDEO_PID, NULL_PID})
    stream = schedule_packets(clean, lost_indices)
    assert not count_stream_errors(stream.packets.tobytes())["Continuity_count_error"]
    simulation = simulate(stream)
    assert simulation.outcomes == {"repaired": 1}
    assert collect_decoder_errors(simulation.data) == [] and len(decode_frames(simulation.data)) == 72


def test_late_repair_outputs_the_original_packets():
    clean = build_multiplex("h264")
    stream = schedule_packets(clean, select_burst(clean, 34))
    simulation = simulate(stream, delay=3, repair_seconds=5)
    assert (simulation.data, simulation.outcomes) == (stream.packets.tobytes(), {"late": 1})


@cache
def create_request():
    clean, line = build_multiplex("h264-mbaff"), DelayLine(10)
    line.push(schedule_packets(clean, select_burst(clean, 34)))
    return line.pop_request(0)


@pytest.mark.parametrize(
    ("seconds", "options", "late_count", "reduced_count"),
    [(-1, {}, 1, 0), (600, {"is_pool_busy": True}, 0, 1), (600, {"cost_factor": 1e9}, 0, 1), (600, {}, 0, 0)],
)
def test_effort_follows_the_remaining_time(seconds, options, late_count, reduced_count):
    request = create_request()
    deadline_offset = time.time() + seconds - (request.deadline - 10)
    task = RepairWindowTask(request.window, Settings(), deadline_offset, **options)
    result = WorkerContext().run_task(task, ignore_progress, ignore_warning)
    assert (len(result.late_ranges), result.reduced_span_count) == (late_count, reduced_count)


def test_failed_repair_outputs_the_original_packets():
    clean, line = build_multiplex("h264"), DelayLine(10)
    line.push(stream := schedule_packets(clean, select_burst(clean, 34)))
    assert line.pop_request(0) and not line.finish_request(None, 0)
    assert line.pop_outcomes() == ["failed"]
    assert np.array_equal(line.pop_output(math.inf).packets, stream.packets)


def test_intra_refresh_has_no_splice_point():
    clean = build_multiplex("h264-refresh")
    stream = schedule_packets(clean, get_packets_by_picture(clean)[60][-1:])
    simulation = simulate(stream)
    assert simulation.delay_line.tracker.videos[VIDEO_PID].has_no_splice_point
    assert (simulation.data, simulation.outcomes) == (stream.packets.tobytes(), {"no_splice_point": 1})


def test_sender_restart_passes_through_and_later_loss_is_repaired():
    clean = build_multiplex("h264")
    first = schedule_packets(clean).select_range(0, len(clean) // 188 // 2)
    second = schedule_packets(clean, select_burst(clean, 34), first.times[-1] + 0.7)
    simulation = simulate(join_packets([first, second]))
    assert simulation.outcomes == {"repaired": 1}
    assert simulation.data.startswith(first.packets.tobytes())
    assert_valid_repair(simulation.data[first.packets.size :], clean)


@pytest.mark.parametrize(("delay", "outcome"), [(6, "repaired"), (1, "late")])
def test_outage_is_filled_if_it_fits_in_the_delay(delay, outcome):
    clean = build_multiplex("h264")
    times = schedule_packets(clean).times
    stream = schedule_packets(clean, np.flatnonzero(abs(times - times[0] - 2.2) < 0.75))
    simulation = simulate(stream, delay)
    assert simulation.outcomes == {outcome: 1}
    if outcome == "late":
        assert simulation.data == stream.packets.tobytes()
    else:
        assert_valid_repair(simulation.data, clean)
        assert np.diff(simulation.output.times).max() < 0.05


def test_span_across_a_timestamp_wrap_is_repaired():
    clean = build_multiplex("h264", start_ticks=PTS_PERIOD - 75 * 3600)
    assert (np.diff(read_pcrs(split_ts_packets(clean))[1]) < 0).sum() == 1
    simulation = simulate(schedule_packets(clean, select_burst(clean, 50)))
    assert simulation.outcomes == {"repaired": 1}
    assert_valid_repair(simulation.data, clean)
    frames = decode_frames(simulation.data)
    assert len(frames) == FRAME_COUNT and compute_psnr(frames, decode_frames(clean)) > 30


def test_backlog_takes_the_next_null_packets_and_corrects_its_pcrs():
    def build_packets(*pids_and_pcrs):
        return np.concatenate(
            [build_pcr_packet(*pair) if pair else build_null_packets(1) for pair in pids_and_pcrs]
        )

    buffer, window = DelayBuffer(), TimedPackets(build_packets((VIDEO_PID, 0)), np.zeros(1))
    buffer.append(window)
    backlog = build_packets((VIDEO_PID, 100), (VIDEO_PID, 200))
    assert buffer.apply_patch(range(1), Patch(0, window, np.zeros(PID_COUNT, np.uint8), backlog, 100))
    buffer.append(TimedPackets(build_packets((AUDIO_PID, 100), (), (VIDEO_PID, 300)), np.arange(1.0, 4)))
    buffer.append(TimedPackets(build_packets((), (), (VIDEO_PID, 600)), np.arange(4.0, 7)))
    packets = buffer.pop_until(math.inf).packets
    expected_pids = [VIDEO_PID, AUDIO_PID, VIDEO_PID, VIDEO_PID, VIDEO_PID, NULL_PID, VIDEO_PID]
    assert read_pids(packets).tolist() == expected_pids
    indices, pcrs = read_pcrs(packets)
    assert (pcrs == 100 * indices).all()
