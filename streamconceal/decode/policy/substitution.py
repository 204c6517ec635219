"""Applies a `Policy`: selects the frames that show another frame's pixels instead of their repair.

Substitution changes only the output. The decoder continues to predict from the repaired pictures.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np

from streamconceal.decode.frame import Frame
from streamconceal.decode.policy.candidate import Candidate, mark_scene_cuts
from streamconceal.options import Policy

# Thresholds on the estimated fraction of the picture that is visibly wrong. Their gap is the hysteresis.
_MAX_USABLE_FRACTION, _SEVERE_FRACTION = 0.1, 0.18
# At `_SEVERE_FRACTION`, the largest squared distance of a substitute per unit of estimated squared error. An
# immediate decision is stricter, because the distance grows during a freeze whose length it does not know.
_IMMEDIATE_DISTANCE_RATIO, _DELAYED_DISTANCE_RATIO = 0.8, 2.0
_SCENE_CUT_DISTANCE_RATIO = 16.0
_CONTINUATION_FACTOR = 2.0
_MIN_FRAMES_BETWEEN_SWITCHES = 6
_MAX_FREEZE_SECONDS = 5
_MAX_DELAY_SECONDS, MAX_DELAY_BYTES = 4, 256_000_000


class PolicyConfig(NamedTuple):
    policy: Policy
    can_delay: bool
    """Whether frames may be delayed until a later frame is available as a substitute."""


def apply_policy(candidates: Iterable[Candidate], config: PolicyConfig | None) -> Iterator[Frame]:
    """Yield one frame for each of `candidates`, which must be in display order."""
    if config is None or config.policy == Policy.ESTIMATE:
        yield from (candidate.frame for candidate in candidates)
        return
    substitute = _substitute_with_delay if config.can_delay else _substitute_immediately
    for _, sequence in groupby(candidates, lambda candidate: (candidate.frame.shape, candidate.frame.format)):
        if config.policy == Policy.FREEZE:
            yield from _freeze_damaged_frames(sequence)
        else:
            yield from substitute(mark_scene_cuts(sequence))


def _freeze_damaged_frames(candidates: Iterable[Candidate]) -> Iterator[Frame]:
    source = None
    for candidate in candidates:
        if not candidate.frame.is_damaged:
            source = candidate
        yield candidate.substitute_pixels(source) if source and source is not candidate else candidate.frame


def _is_usable(candidate: Candidate) -> bool:
    return candidate.estimate.visible_fraction < _MAX_USABLE_FRACTION


def _is_within_freeze_limit(candidate: Candidate, source: Candidate) -> bool:
    return abs(candidate.frame.time - source.frame.time) <= _MAX_FREEZE_SECONDS


def _should_substitute(
    run: Sequence[Candidate],
    distance: float,
    distance_ratio: float,
    *,
    has_scene_cut: bool,
    is_continuation: bool,
) -> bool:
    """Return whether to replace `run` with frames at the mean squared `distance` from it.

    Within a scene, a freeze is further from the original than most repairs. The more of the picture is wrong,
    the larger the distance that is accepted. A moved scene cut is less visible than its distance suggests.
    """
    fraction = fmean(candidate.estimate.visible_fraction for candidate in run if not _is_usable(candidate))
    squared_error = fmean(candidate.estimate.squared_error for candidate in run)
    if has_scene_cut:
        distance_ratio = _SCENE_CUT_DISTANCE_RATIO
    max_distance = distance_ratio * max(fraction / _SEVERE_FRACTION, 1) * squared_error
    if is_continuation:
        return has_scene_cut or distance <= _CONTINUATION_FACTOR * max_distance
    return fraction >= _SEVERE_FRACTION and distance <= max_distance


def _substitute_immediately(candidates: Iterable[Candidate]) -> Iterator[Frame]:
    """Repeat the last output frame while the repair is severely wrong. No frame is delayed."""
    source: Candidate | None = None
    recent_candidates: deque[Candidate] = deque(maxlen=_MIN_FRAMES_BETWEEN_SWITCHES + 1)
    is_frozen = has_scene_cut = False
    next_switch_index = 0
    for candidate in candidates:
        recent_candidates.append(candidate)
        index = candidate.frame.index
        has_scene_cut = candidate.is_scene_cut or (has_scene_cut and is_frozen)
        if not candidate.frame.is_damaged:
            is_frozen, next_switch_index = False, 0
        elif index >= next_switch_index:
            should_freeze = False
            if source and not _is_usable(candidate) and _is_within_freeze_limit(candidate, source):
                distance = candidate.measure_distance(source)
                if not (is_frozen or has_scene_cut):
                    # The recent motion predicts the distance at the end of the shortest freeze.
                    distance = max(distance, candidate.measure_distance(recent_candidates[0]))
                should_freeze = _should_substitute(
                    [candidate],
                    distance,
                    _IMMEDIATE_DISTANCE_RATIO,
                    has_scene_cut=has_scene_cut,
                    is_continuation=is_frozen,
                )
            if should_freeze != is_frozen:
                is_frozen, next_switch_index = should_freeze, index + _MIN_FRAMES_BETWEEN_SWITCHES
                # A completely lost picture may have started a scene that only its successors reveal.
                has_scene_cut |= source is not None and source.frame.lost_share == 1
        if is_frozen and source:
            yield candidate.substitute_pixels(source)
        else:
            source = candidate if candidate.estimate.visible_fraction < _SEVERE_FRACTION else None
            yield candidate.frame


def _split_runs(candidates: Iterable[Candidate]) -> Iterator[tuple[list[Candidate], list[Candidate]]]:
    """Yield each run of frames that are not usable, and the usable frames after it. Either can be empty.

    A run includes usable repairs that are too few to switch to. It is split at the limits of the delay.
    """
    run: list[Candidate] = []
    usable_candidates: list[Candidate] = []
    for candidate in candidates:
        usable_candidates.append(candidate)
        if not _is_usable(candidate):
            run, usable_candidates = run + usable_candidates, []
        # A corrected frame also retains the decoder's picture.
        frame_size = 2 * sum(plane.nbytes for plane in candidate.frame.planes)
        if (
            not run
            or not candidate.frame.is_damaged
            or len(usable_candidates) >= _MIN_FRAMES_BETWEEN_SWITCHES
            or (len(run) + len(usable_candidates)) * frame_size >= MAX_DELAY_BYTES
            or candidate.frame.time - run[0].frame.time >= _MAX_DELAY_SECONDS
        ):
            yield run, usable_candidates
            run, usable_candidates = [], []
    yield run, usable_candidates


def _select_sources(
    run: Sequence[Candidate], earlier: Candidate | None, later: Candidate | None
) -> tuple[list[Candidate], float]:
    """Return a source for each frame of `run`, and their mean distance from it.

    The sources switch at most once from `earlier` to `later`, where that minimizes the distance.
    """
    if earlier and later:
        gains = [candidate.measure_distance(later) - candidate.measure_distance(earlier) for candidate in run]
        earlier_count = int(np.argmax(np.cumsum([0, *gains])))
        sources = [earlier] * earlier_count + [later] * (len(run) - earlier_count)
    else:
        only_source = earlier or later
        assert only_source
        sources = [only_source] * len(run)
    return sources, fmean(map(Candidate.measure_distance, run, sources))


def _substitute_with_delay(candidates: Iterable[Candidate]) -> Iterator[Frame]:
    """Replace each severely wrong run as a whole, with the usable frames before and after it."""
    earlier: Candidate | None = None
    is_frozen = has_scene_cut = False
    for run, usable_candidates in _split_runs(candidates):
        later = usable_candidates[0] if usable_candidates else None
        if run:
            has_scene_cut = (has_scene_cut and is_frozen) or any(candidate.is_scene_cut for candidate in run)
            if earlier and not _is_within_freeze_limit(run[-1], earlier):
                earlier = None
            sources, distance = _select_sources(run, earlier, later) if earlier or later else ([], 0)
            is_frozen = bool(sources) and _should_substitute(
                run, distance, _DELAYED_DISTANCE_RATIO, has_scene_cut=has_scene_cut, is_continuation=is_frozen
            )
            if is_frozen:
                yield from map(Candidate.substitute_pixels, run, sources)
            else:
                earlier = None
                yield from (candidate.frame for candidate in run)
        for candidate in usable_candidates:
            earlier, is_frozen = candidate, False
            yield candidate.frame
