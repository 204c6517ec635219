"""The substitution rules, on synthetic frames with given estimates."""

import random
from dataclasses import replace
from fractions import Fraction
from itertools import groupby, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from streamconceal.decode.frame import Frame, VideoProperties
from streamconceal.decode.policy import substitution
from streamconceal.decode.policy.candidate import Candidate
from streamconceal.decode.policy.error_estimator import ErrorEstimate
from streamconceal.decode.policy.substitution import PolicyConfig, apply_policy
from streamconceal.options import Policy

INTACT, GOOD, SEVERE = 0, 0.01, 0.5
both_modes = pytest.mark.parametrize("can_delay", [False, True])


def make_candidate(index, fraction, level=100, squared_error=400, shape=(8, 8)):
    frame = Frame(
        index=index,
        pts=3600 * index,
        shape=shape,
        properties=VideoProperties(Fraction(25)),
        geometry=None,
        inherited=fraction != INTACT,
        planes=(np.resize(np.uint8(level), shape),),
        format="gray",
    )
    return Candidate(frame, ErrorEstimate(fraction, squared_error))


def get_source_indices(candidates, can_delay, policy=Policy.CONCEAL):
    frames = list(apply_policy(candidates, PolicyConfig(policy, can_delay)))
    assert [frame.pts for frame in frames] == [candidate.frame.pts for candidate in candidates]
    indices = [frame.index + frame.substitute_distance for frame in frames]
    assert all(
        frame.planes is candidates[index].frame.planes for frame, index in zip(frames, indices, strict=True)
    )
    return indices


def make_candidates(fractions, levels=None, **options):
    pairs = zip(fractions, levels or [100] * len(fractions), strict=True)
    return [make_candidate(index, *pair, **options) for index, pair in enumerate(pairs)]


@both_modes
def test_severe_run_is_replaced_by_the_last_usable_frame(can_delay):
    candidates = make_candidates([INTACT, GOOD, SEVERE, SEVERE, INTACT], [100, 100, 100, 100, 105])
    assert get_source_indices(candidates, can_delay) == [0, 1, 1, 1, 4]


def test_delayed_run_switches_to_the_next_usable_frame_where_that_is_nearer():
    candidates = make_candidates([INTACT, *[SEVERE] * 4, INTACT], [100, 101, 102, 108, 109, 110])
    assert get_source_indices(candidates, True) == [0, 0, 0, 5, 5, 5]


@both_modes
def test_freeze_that_is_far_from_the_repair_is_rejected_unless_the_scene_changes(can_delay):
    fractions = [INTACT, INTACT, 0.25, 0.25]
    flash, scene_cut = ([[20, 80], [20, 80], pattern, pattern] for pattern in ([90, 150], [150, 90]))
    assert get_source_indices(make_candidates(fractions, flash), can_delay) == [0, 1, 2, 3]
    assert get_source_indices(make_candidates(fractions, scene_cut), can_delay) == [0, 1, 1, 1]


@both_modes
@pytest.mark.parametrize("seed", range(10))
def test_noisy_estimates_cause_no_flicker_and_time_does_not_reverse(can_delay, seed):
    rng = random.Random(seed)
    candidates = make_candidates([INTACT, *rng.choices([GOOD, 0.15, SEVERE], [6, 1, 2], k=80), INTACT])
    indices = get_source_indices(candidates, can_delay)
    assert all(first <= second for first, second in pairwise(indices))
    runs = [
        (is_repair, len(list(run)))
        for is_repair, run in groupby(source == index for index, source in enumerate(indices))
    ]
    assert len(runs) > 2
    assert min((length for is_repair, length in runs[1:-1] if is_repair), default=6) >= 6


@both_modes
def test_freeze_ends_after_the_time_limit(can_delay):
    indices = get_source_indices(make_candidates([INTACT, *[SEVERE] * 300]), can_delay)
    frozen_count = indices.count(0) - 1
    assert 4 * 25 <= frozen_count <= 5 * 25
    assert indices[frozen_count + 1 :] == list(range(frozen_count + 1, 301))


@pytest.mark.parametrize(("can_delay", "max_delay"), [(False, 0), (True, 9)])
def test_delay_is_bounded(monkeypatch, can_delay, max_delay):
    monkeypatch.setattr(substitution, "MAX_DELAY_BYTES", 10 * 2 * 64)
    remaining_candidates = make_candidates([INTACT, *[SEVERE] * 50])
    candidates = (remaining_candidates.pop(0) for _ in range(51))
    frames = apply_policy(candidates, PolicyConfig(Policy.CONCEAL, can_delay))
    assert max(50 - len(remaining_candidates) - frame.index for frame in frames) == max_delay


@both_modes
@pytest.mark.parametrize("policy", [Policy.CONCEAL, Policy.FREEZE])
def test_frame_of_another_size_is_no_substitute(can_delay, policy):
    candidates = [
        make_candidate(0, INTACT),
        make_candidate(1, SEVERE, shape=(16, 16)),
        make_candidate(2, INTACT),
    ]
    assert get_source_indices(candidates, can_delay, policy) == [0, 1, 2]


@pytest.mark.parametrize(("is_completely_lost", "frozen_count"), [(False, 6), (True, 10)])
def test_growing_distance_ends_a_freeze_unless_a_scene_cut_may_have_been_lost(
    is_completely_lost, frozen_count
):
    candidates = make_candidates([INTACT, GOOD, *[SEVERE] * 10], [100] * 3 + [200] * 9)
    loss_map = SimpleNamespace(lost_fraction=1.0 if is_completely_lost else 0.5)
    candidates[1].frame = replace(candidates[1].frame, loss_map=loss_map)
    assert get_source_indices(candidates, False).count(1) - 1 == frozen_count
