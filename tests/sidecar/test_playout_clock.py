"""Tests of the clock recovery in PlayoutClock."""

import numpy as np

from streamconceal.sidecar.playout_clock import PlayoutClock


def test_playout_clock_tracks_50_ppm_sender_drift_for_one_day():
    clock, rng, errors = PlayoutClock(), np.random.default_rng(0), []
    clock.set_position(0, now=0)
    for now in range(86_400):
        errors.append(now * 90_000 * (1 + 50e-6) - clock.get_position(now))
        clock.adjust_rate(errors[-1] - rng.exponential(2000), now)
    assert np.abs(errors).max() < 0.07 * 90_000
