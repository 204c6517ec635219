"""Selects the reference pictures that temporal concealment uses."""

from collections.abc import Sequence
from dataclasses import replace

from streamconceal.concealment.job import ConcealmentJob, Reference
from streamconceal.concealment.temporal.flash_filter import remove_flash_references

# Motion is not extrapolated over more than this many frames.
MAX_REFERENCE_DISTANCE = 12
# Concealment estimates motion from this many frames before a loss.
MOTION_HISTORY_FRAMES = 8


def _select_baselines(times: Sequence[float]) -> list[int]:
    """Select from `times` (one direction, nearest first) the nearest, a short and a long baseline."""
    selected_indices, target_distance = [0], 0.6 * abs(times[0])
    while len(selected_indices) < 3 and selected_indices[-1] + 1 < len(times):
        remaining_indices = range(selected_indices[-1] + 1, len(times))
        selected_indices.append(
            min(remaining_indices, key=lambda index: abs(abs(times[index] - times[0]) - target_distance))
        )
        target_distance = 2 * abs(times[selected_indices[-1]] - times[0])
    return selected_indices


def select_references_by_direction(references: Sequence[Reference]) -> list[list[Reference]]:
    """Return the selected past and future references, each nearest first. An empty direction is omitted."""
    distinct = sorted(
        {reference.time: reference for reference in references}.values(),
        key=lambda reference: abs(reference.time),
    )
    directions = (
        [reference for reference in distinct if reference.time <= 0],
        [reference for reference in distinct if reference.time > 0],
    )
    return [
        [direction[index] for index in _select_baselines([reference.time for reference in direction])]
        for direction in directions
        if direction
    ]


def sort_directions(references: Sequence[Reference]) -> list[list[Reference]]:
    """Return the selected references of each direction, the direction with the nearest reference first."""
    return sorted(select_references_by_direction(references), key=lambda direction: abs(direction[0].time))


def can_interpolate(directions: Sequence[Sequence[Reference]]) -> bool:
    return (
        len(directions) == 2
        and abs(directions[1][0].time - directions[0][0].time) <= 2 * MAX_REFERENCE_DISTANCE
    )


def drop_unused_references(job: ConcealmentJob) -> ConcealmentJob:
    """Return `job` with only the references that concealment uses, so that no others are sent to a worker."""
    return replace(
        job,
        references=[
            reference
            for direction in select_references_by_direction(remove_flash_references(job))
            for reference in direction
        ],
    )
