"""Tests of failovers, pauses and outages, in simulated time."""

import io
import re

import av
import numpy as np
import pytest

from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import EncoderOptions
from streamconceal.sidecar.outputs.transport_stream import TsFileOutput
from tests.support.live_simulation import (
    FRAME_SECONDS,
    RecordingOutput,
    build_live_chunks,
    encode_live_stream,
    schedule_chunks,
    simulate_sidecar,
)
from tests.support.sidecar_harness import assert_valid_multiplex, find_tone_onsets, read_timestamps
from tests.support.streams import (
    AUDIO_PID,
    TICKS_PER_FRAME,
    VIDEO_PID,
    compare_frames,
    decode_frames,
    drop_packets,
    find_packet_indices,
)

TELETEXT_PID = VIDEO_PID + 2
AUDIO_FRAME_TICKS = 2160
FRAME_COUNT = 200


def get_input_indices(output, data):
    """Return the index in `data` of each output frame, or None if it equals no input frame."""
    indices = {planes[0].tobytes(): index for index, planes in enumerate(decode_frames(data))}
    return [indices.get(frame.planes[0].tobytes()) for frame in output.frames]


def measure_added_delay(output, data):
    """Return the frame periods by which the last frame is delayed, relative to the first."""
    output_periods = (output.frames[-1].pts - output.frames[0].pts) / TICKS_PER_FRAME
    return output_periods - get_input_indices(output, data)[-1]


@pytest.mark.parametrize(
    ("backup_start", "backup_number", "backup_profile", "is_one_chunk"),
    [
        (9000, 1, "h264", False),
        (800_000, 1, "mpeg2", True),
        (10**9, 2, "h264", False),
        (9000, 2, "h264", True),
    ],
)
def test_failover_continues_video_and_audio_on_the_same_pids(
    monkeypatch, backup_start, backup_number, backup_profile, is_one_chunk
):
    chunks = build_live_chunks(encode_live_stream("h264", 25)) + build_live_chunks(
        encode_live_stream(backup_profile, 50), start=backup_start, video_pid=0x200, number=backup_number
    )
    file = io.BytesIO()
    output = TsFileOutput(file, EncoderOptions(preset="ultrafast"), SidecarMetrics())
    arrivals = schedule_chunks([b"".join(chunks)] if is_one_chunk else chunks)
    simulate_sidecar(monkeypatch, arrivals, output, is_live=False)
    data = file.getvalue()
    assert_valid_multiplex(data)
    assert np.diff(sorted(read_timestamps(data, video=0))).tolist() == [TICKS_PER_FRAME] * 74
    assert find_tone_onsets(data) == pytest.approx([0, 1, 2], abs=0.02)
    with av.open(io.BytesIO(data)) as container:
        assert [stream.id for stream in container.streams] == [VIDEO_PID, AUDIO_PID, TELETEXT_PID]


@pytest.mark.parametrize(
    ("profile", "is_live", "is_paced", "has_continuity_gap"),
    [
        ("h264", True, True, True),
        ("h264", True, False, False),
        ("h264-p", True, True, True),
        ("h264-p", False, True, False),
        ("h264", False, False, True),
    ],
)
def test_video_outage_passes_audio_and_teletext_and_adds_no_delay(
    monkeypatch, profile, is_live, is_paced, has_continuity_gap
):
    data, outage = encode_live_stream(profile, FRAME_COUNT), range(57, 144)
    chunks = build_live_chunks(data, omitted_frames=() if has_continuity_gap else outage)
    for index in outage:
        chunks[index] = drop_packets(chunks[index], find_packet_indices(chunks[index]))
    output = simulate_sidecar(
        monkeypatch, schedule_chunks(chunks), RecordingOutput(is_paced), is_live=is_live
    )
    audio_steps = np.diff(output.get_unit_timestamps(AUDIO_PID))
    assert set(audio_steps) == {AUDIO_FRAME_TICKS} and len(audio_steps) >= 333
    assert np.diff(output.get_unit_timestamps(TELETEXT_PID)).tolist() == [TICKS_PER_FRAME] * (FRAME_COUNT - 1)
    assert np.diff([frame.pts for frame in output.frames]).tolist() == [TICKS_PER_FRAME] * (FRAME_COUNT - 1)
    assert get_input_indices(output, data)[144:] == list(range(144, FRAME_COUNT))


@pytest.mark.parametrize("is_paced", [False, True])
def test_video_outage_in_a_file_on_stdin_keeps_all_audio(monkeypatch, is_paced):
    data = encode_live_stream("h264-p", FRAME_COUNT)
    arrivals = [(0, chunk) for chunk in build_live_chunks(data, omitted_frames=range(48, 144))]
    output = simulate_sidecar(monkeypatch, arrivals, RecordingOutput(is_paced), is_live=False)
    assert set(np.diff(output.get_unit_timestamps(AUDIO_PID))) == {AUDIO_FRAME_TICKS}
    assert get_input_indices(output, data) == [*range(48), *[47] * 96, *range(144, FRAME_COUNT)]


def remove_recovery_points(data):
    """Convert each recovery point SEI to a filler data NAL unit."""
    edited, count = re.subn(b"\0\0\1\x06\x06", b"\0\0\1\x0c\x06", data)
    assert count
    return edited


@pytest.mark.parametrize("is_paced", [False, True])
def test_intra_refresh_without_recovery_points_resumes_after_each_pause(monkeypatch, is_paced):
    data = remove_recovery_points(encode_live_stream("h264-refresh", 75))
    chunks = build_live_chunks(data)
    arrivals = (
        schedule_chunks(chunks[:20]) + schedule_chunks(chunks[20:50], 2.3) + schedule_chunks(chunks[50:], 9)
    )
    output = simulate_sidecar(monkeypatch, arrivals, RecordingOutput(is_paced), is_live=True)
    assert list(dict.fromkeys(get_input_indices(output, data))) == list(range(75))


def test_intra_refresh_without_recovery_points_recovers_from_an_outage(monkeypatch):
    data = remove_recovery_points(encode_live_stream("h264-refresh", 125))
    arrivals = schedule_chunks(build_live_chunks(data))
    output = simulate_sidecar(monkeypatch, arrivals[:20] + arrivals[70:], RecordingOutput(True), is_live=True)
    assert compare_frames([frame.planes for frame in output.frames[100:]], decode_frames(data)[100:])


def test_stream_with_periodic_key_frames_is_frozen_after_an_outage_until_the_next_one(monkeypatch):
    data = encode_live_stream("h264-p", FRAME_COUNT)
    arrivals = schedule_chunks(build_live_chunks(data))
    output = simulate_sidecar(
        monkeypatch, arrivals[:60] + arrivals[130:], RecordingOutput(True), is_live=True
    )
    indices = get_input_indices(output, data)
    assert set(indices[60:144]) <= {58, 59} and indices[144:] == list(range(144, FRAME_COUNT))


@pytest.mark.parametrize("profile", ["h264", "h264-p"])
def test_stdin_stall_with_a_backlog_adds_no_lasting_delay(monkeypatch, profile):
    data = encode_live_stream(profile, FRAME_COUNT)
    arrivals = [
        (3.5 if 1 < time < 3.5 else time, chunk) for time, chunk in schedule_chunks(build_live_chunks(data))
    ]
    output = simulate_sidecar(monkeypatch, arrivals, RecordingOutput(True), is_live=False)
    assert abs(measure_added_delay(output, data)) <= 1
    assert set(np.diff([frame.pts for frame in output.frames])) == {TICKS_PER_FRAME}


def test_stdin_pause_without_a_backlog_loses_no_frame(monkeypatch):
    data = encode_live_stream("h264-p", FRAME_COUNT)
    chunks = build_live_chunks(data)
    arrivals = schedule_chunks(chunks[:25]) + schedule_chunks(chunks[25:], 25 * FRAME_SECONDS + 2.5)
    output = simulate_sidecar(monkeypatch, arrivals, RecordingOutput(True), is_live=False)
    assert list(dict.fromkeys(get_input_indices(output, data))) == list(range(FRAME_COUNT))
