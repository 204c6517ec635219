"""Table-driven tests of PlayoutScheduler. Times and timestamps are in frame periods at 25 frames/s."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from streamconceal.sidecar.playout_clock import PlayoutClock
from streamconceal.sidecar.playout_scheduler import (
    FrameTiming,
    PlayoutScheduler,
    PresentFrame,
    RebaseTimeline,
    RepeatFrame,
    SkipFrame,
    WaitUntil,
)

FRAME_RATE, PERIOD = 25, 3600
START_PTS = 900_000
DELAY = 10
MODES = {
    "live-paced": {"is_live": True, "is_paced": True},
    "live-unpaced": {"is_live": True, "is_paced": False},
    "pipe-paced": {"is_live": False, "is_paced": True},
    "pipe-unpaced": {"is_live": False, "is_paced": False},
}
LIVE, PIPE = ("live-paced", "live-unpaced"), ("pipe-paced", "pipe-unpaced")
PACED, UNPACED = ("live-paced", "pipe-paced"), ("live-unpaced", "pipe-unpaced")
POLL = None
"""An event in which no frame arrives before the poll timeout."""


def to_pts(index):
    return START_PTS + round(index * PERIOD)


def make_frame(index, latest_index=None, **fields):
    latest_dts = to_pts(index if latest_index is None else latest_index)
    return replace(FrameTiming(to_pts(index), PERIOD, latest_dts), **fields)


def make_present(index, offset=0):
    return PresentFrame(to_pts(index), offset * PERIOD)


def make_repeats(start, stop, offset=0):
    return [RepeatFrame(to_pts(index), offset * PERIOD) for index in range(start, stop)]


def make_rebase(index):
    return RebaseTimeline(to_pts(index))


def create_scheduler(mode, clock=None):
    return PlayoutScheduler(clock or PlayoutClock(), DELAY * PERIOD, **MODES[mode])


def start_scheduler(mode, clock=None):
    """Return a scheduler that presented frame 0 at time 0, so that frame n has the deadline n + DELAY."""
    scheduler = create_scheduler(mode, clock)
    run_events(scheduler, [(0, make_frame(0, is_new_session=True))])
    return scheduler


def run_events(scheduler, events):
    """Apply the (time, frame) events, and return the actions of the last one."""
    for time, frame in events:
        now = time / FRAME_RATE
        actions = scheduler.schedule_repeats(now) if frame is POLL else scheduler.schedule_frame(frame, now)
        if actions and isinstance(actions[-1], PresentFrame):
            scheduler.record_presentation(actions[-1].pts, now)
    return actions


# Each case has the modes, the events after frame 0, and the expected actions of the last event.
CASES = {
    "on-time frame is presented": (MODES, [(1, make_frame(1))], [make_present(1)]),
    "jitter under half the delay is absorbed": (MODES, [(5.5, make_frame(1))], [make_present(1)]),
    "unknown latest DTS is not a late input": (
        MODES,
        [(9, make_frame(1, latest_dts=None))],
        [make_present(1)],
    ),
    "poll before the deadline repeats nothing": (MODES, [(10.9, POLL)], []),
    "poll after the deadline repeats one frame": (MODES, [(11.1, POLL)], make_repeats(1, 2)),
    "delayed poll repeats all overdue frames": (MODES, [(14.1, POLL)], make_repeats(1, 5)),
    "second poll continues the repeats": (MODES, [(12.1, POLL), (14.1, POLL)], make_repeats(3, 5)),
    "timestamp gap is preserved": (MODES, [(4, make_frame(4))], [make_present(4)]),
    "gap after decoder restart is filled": (
        MODES,
        [(4, make_frame(4, is_decoder_start=True))],
        [*make_repeats(1, 4), make_present(4)],
    ),
    "gap after repeats is filled": (
        MODES,
        [(11.1, POLL), (11.2, make_frame(5, 11))],
        [*make_repeats(2, 5), make_present(5)],
    ),
    "superseded live frame is skipped": (
        LIVE,
        [(12.1, POLL), (12.2, make_frame(1, 12))],
        [SkipFrame("late")],
    ),
    "skipping a late frame continues the repeats": (
        LIVE,
        [(12.1, POLL), (13.1, make_frame(1, 13))],
        [SkipFrame("late"), *make_repeats(3, 4)],
    ),
    "decoder that catches up needs no rebase": (
        LIVE,
        [(12.1, POLL), (12.2, make_frame(2, 12)), (12.3, make_frame(3, 12))],
        [make_present(3)],
    ),
    "superseded pipe frame is rebased": (
        PIPE,
        [(12.1, POLL), (13, make_frame(1, 12))],
        [*make_repeats(3, 13), make_rebase(13), make_present(13, offset=12)],
    ),
    "superseded completely lost pipe frame is skipped": (
        PIPE,
        [(12.1, POLL), (12.2, make_frame(1, 12, is_completely_lost=True))],
        [SkipFrame("late")],
    ),
    "sender pause restores the delay": (
        MODES,
        [(20.1, POLL), (21, make_frame(1))],
        [*make_repeats(11, 21), make_rebase(21), make_present(21, offset=20)],
    ),
    "late input rebases a paced output": (
        PACED,
        [(7, make_frame(1))],
        [*make_repeats(1, 7), make_rebase(7), make_present(7, offset=6)],
    ),
    "late input does not rebase an unpaced output": (UNPACED, [(7, make_frame(1))], [make_present(1)]),
    "backward jump is rebased": (MODES, [(1, make_frame(-50))], [make_rebase(1), make_present(1, offset=51)]),
    "forward jump over 1.5 s is rebased": (
        MODES,
        [(1, make_frame(39))],
        [make_rebase(1), make_present(1, offset=-38)],
    ),
    "forward jump under 1.5 s is preserved": (
        (*LIVE, "pipe-unpaced"),
        [(1, make_frame(38))],
        [make_present(38)],
    ),
    "offset persists after a rebase": (
        MODES,
        [(1, make_frame(100)), (2, make_frame(101))],
        [make_present(2, offset=-99)],
    ),
    "repeats before a new session use the previous offset": (
        (*LIVE, "pipe-paced"),
        [(1, make_frame(100)), (4, make_frame(500, is_new_session=True))],
        [*make_repeats(2, 4, offset=-99), make_rebase(4), make_present(4, offset=-496)],
    ),
    "new session in an unpaced pipe is independent of time": (
        ["pipe-unpaced"],
        [(4, make_frame(500, is_new_session=True))],
        [make_rebase(1), make_present(1, offset=-499)],
    ),
    "early pipe frame blocks a paced output": (
        ["pipe-paced"],
        [(0, make_frame(5))],
        [WaitUntil(5 / FRAME_RATE), make_present(5)],
    ),
    "live frame over 1.5 s early is skipped": (
        ["live-paced"],
        [(0, make_frame(37)), (0, make_frame(38))],
        [SkipFrame("early")],
    ),
    "frame after an early skip uses the skipped timestamp": (
        ["live-paced"],
        [(0, make_frame(37)), (0, make_frame(38)), (1, make_frame(39))],
        [make_present(38, offset=-1)],
    ),
    "unpaced output accepts early frames": (
        UNPACED,
        [(0, make_frame(37)), (0, make_frame(38))],
        [make_present(38)],
    ),
    "unpaced timeout starts at the last frame": (UNPACED, [(9, make_frame(1)), (19.9, POLL)], []),
    "paced deadline is independent of arrival time": (
        PACED,
        [(5, make_frame(1)), (12.1, POLL)],
        make_repeats(2, 3),
    ),
    "repeats use the last frame period": (
        MODES,
        [(1, make_frame(1, frame_period=2 * PERIOD)), (15.1, POLL)],
        [*make_repeats(3, 4), *make_repeats(5, 6)],
    ),
    "fractional frame period accumulates no rounding error": (
        MODES,
        [(1, make_frame(1, frame_period=3753.75)), (15.5, POLL)],
        [RepeatFrame(to_pts(1) + ticks, 0) for ticks in (3754, 7508, 11261, 15015)],
    ),
}


@pytest.mark.parametrize(("case", "mode"), [(case, mode) for case in CASES for mode in CASES[case][0]])
def test_events_produce_expected_actions(case, mode):
    _, events, expected_actions = CASES[case]
    assert run_events(start_scheduler(mode), events) == expected_actions


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("input_pts", "output_pts"), [(0, 270_000), (270_000, 270_000), (10**9, 10**9)])
def test_first_frame_retains_its_pts_with_a_minimum_of_3_seconds(mode, input_pts, output_pts):
    frame = FrameTiming(input_pts, PERIOD, input_pts, is_new_session=True, is_decoder_start=True)
    rebase, present = create_scheduler(mode).schedule_frame(frame, 50)
    assert present == PresentFrame(output_pts, output_pts - input_pts)
    assert (rebase.start_pts, rebase.min_unit_pts) == (output_pts, output_pts - 27_000)


@pytest.mark.parametrize(
    ("mode", "latest_index", "audio_lag", "expected_delay"),
    [
        pytest.param("live-paced", 0, 0, 10, id="minimum delay"),
        pytest.param("live-paced", 3, 0, 7, id="queued input counts toward the delay"),
        pytest.param("live-paced", 8, 0, 5, id="at least half of the delay remains"),
        pytest.param("live-paced", -2, 0, 10, id="DTS before PTS adds no delay"),
        pytest.param("pipe-paced", 8, 0, 10, id="queued pipe input does not count"),
        pytest.param("live-paced", 0, 5, 10, id="small audio lag is covered"),
        pytest.param("live-paced", 0, 20, 22.5, id="large audio lag increases the delay"),
    ],
)
def test_first_frame_sets_the_clock_to_the_expected_delay(mode, latest_index, audio_lag, expected_delay):
    clock, frame = (
        PlayoutClock(),
        make_frame(0, latest_index, audio_lag=audio_lag * PERIOD, is_new_session=True),
    )
    create_scheduler(mode, clock).schedule_frame(frame, 50)
    assert clock.get_position(50) == to_pts(-expected_delay)


def test_poll_before_first_frame_repeats_nothing():
    scheduler = create_scheduler("live-paced")
    assert scheduler.schedule_repeats(1000) == []
    assert scheduler.get_poll_timeout(1000) == 0.5


@pytest.mark.parametrize(("now", "expected_timeout"), [(-1, 0.5), (0, 0.44), (0.4, 0.04), (1, 0.005)])
def test_poll_timeout_is_the_clamped_time_to_the_next_deadline(now, expected_timeout):
    assert start_scheduler("live-paced").get_poll_timeout(now) == pytest.approx(expected_timeout)


def test_data_expires_150_ms_after_its_deadline():
    assert start_scheduler("live-paced").get_expiry_pts(DELAY / FRAME_RATE + 0.15) == pytest.approx(START_PTS)


def test_is_repeating_is_true_from_first_repeat_until_next_frame():
    scheduler, states = start_scheduler("live-paced"), []
    for event in [(5, POLL), (11.1, POLL), (11.2, make_frame(1, 11)), (11.3, make_frame(2, 11))]:
        run_events(scheduler, [event])
        states.append(scheduler.is_repeating)
    assert states == [False, True, True, False]


@pytest.mark.parametrize(
    ("excess_frames", "expected_ppm"), [(0, 0), (1, 40), (-1, -40), (4, 100), (-4, -100)]
)
def test_input_lead_adjusts_the_clock_rate_by_at_most_100_ppm(excess_frames, expected_ppm):
    clock = PlayoutClock()
    scheduler = start_scheduler("live-paced", clock)
    run_events(scheduler, [(index, make_frame(index, index + excess_frames)) for index in range(1, 501)])
    rate = (clock.get_position(120) - clock.get_position(20)) / (100 * FRAME_RATE * PERIOD)
    assert (rate - 1) * 1e6 == pytest.approx(expected_ppm, abs=1)


@pytest.mark.parametrize("mode", MODES)
def test_output_is_continuous_across_random_pauses_and_sender_restarts(mode):
    rng, scheduler = np.random.default_rng(0), start_scheduler(mode)
    time, index, output_pts = 0, 0, [START_PTS]
    for _ in range(2000):
        time += rng.uniform(0, 60) if rng.random() < 0.03 else rng.uniform(0, 2)
        is_new_session = rng.random() < 0.02
        index = int(rng.integers(10**6)) if is_new_session else index + 1
        for frame in (POLL, make_frame(index, is_new_session=is_new_session)):
            actions = run_events(scheduler, [(time, frame)])
            output_pts += [action.pts for action in actions if isinstance(action, PresentFrame | RepeatFrame)]
    assert {current - previous for previous, current in pairwise(output_pts)} == {PERIOD}


def test_delay_recovery_stops_for_a_pipe_that_always_receives_bursts():
    scheduler, now, skip_times = start_scheduler("pipe-paced"), 0.0, []
    burst_size = 6 * FRAME_RATE
    for index in range(1, 30 * burst_size):
        arrival_time = (index // burst_size + 1) * burst_size / FRAME_RATE
        follows_stall, now = arrival_time > now + 0.2, max(now, arrival_time)
        scheduler.schedule_repeats(now)
        for action in scheduler.schedule_frame(make_frame(index, follows_stall=follows_stall), now):
            now = action.deadline if isinstance(action, WaitUntil) else now
            skip_times += [now] if isinstance(action, SkipFrame) else []
    assert skip_times and max(skip_times) < 40
