"""Conceals lost regions with the motion network. Several jobs run concurrently on a GPU."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from streamconceal.concealment import weights
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, Reference
from streamconceal.concealment.temporal.neural.executor import NetworkExecutor
from streamconceal.concealment.temporal.neural.inputs import DeviceJob, upload_job
from streamconceal.concealment.temporal.neural.network import MotionNetwork
from streamconceal.concealment.temporal.neural.pictures import (
    PLANE_GROUPS,
    PictureCache,
    get_peak_value,
    merge_fields,
    split_fields,
    start_download,
)
from streamconceal.concealment.temporal.neural.rendering import WorkingPicture, render_rows
from streamconceal.concealment.temporal.prediction import is_scene_change, shows_other_scene
from streamconceal.concealment.temporal.reference_selection import (
    MAX_REFERENCE_DISTANCE,
    can_interpolate,
    sort_directions,
)
from streamconceal.concealment.temporal.scale import WorkingScale, find_lost_rows, select_working_scale

NETWORK_NAME = "motion"
_EXECUTOR_COUNT = 8

ReferenceSets = list[list[Reference]]
"""The sets of references to try, in order. The first reference of a set is the nearest."""


class _PendingResult(NamedTuple):
    """Arrays that are complete once the executor's stream has finished."""

    device_job: DeviceJob
    """Retained until then, so that the allocator cannot reuse its memory on another stream."""
    groups: list[np.ndarray]
    lumas: np.ndarray
    """At the working size: the received mask, the damaged picture, and each warped reference."""


def list_reference_sets(references: Sequence[Reference]) -> ReferenceSets:
    directions = sort_directions(references)
    reference_sets = [
        direction if abs(direction[0].time) <= MAX_REFERENCE_DISTANCE else direction[:1]
        for direction in directions
    ]
    if can_interpolate(directions):
        reference_sets.insert(0, [directions[0][0], directions[1][0], *directions[0][1:2]])
    return reference_sets


def _is_interpolation(references: Sequence[Reference]) -> bool:
    return len({reference.time > 0 for reference in references}) == 2


def _list_remaining_sets(reference_sets: ReferenceSets, lumas: np.ndarray) -> ReferenceSets | None:
    """Return the sets to try next, or None if all pictures of the first set show one scene."""
    references, *remaining_sets = reference_sets
    valid, target, nearest, *others = lumas
    if shows_other_scene(target, nearest, valid > 0):
        return [candidates for candidates in remaining_sets if candidates[0] is not references[0]]
    for index, other in enumerate(others[: len(references) - 1], 1):
        if is_scene_change(nearest, other):
            # Either side of a scene cut may be the right one, so both remain to be tried.
            if index == 1 and _is_interpolation(references):
                return remaining_sets
            return [references[:index], *remaining_sets]
    return None


def _render_groups(
    device_job: DeviceJob, picture: WorkingPicture, scale: WorkingScale, rows: range
) -> list[np.ndarray]:
    """Fill the lost pixels, which lie in the luma `rows`, and start to download the planes."""
    groups, peak_value = [], get_peak_value(scale)
    # An interlaced 4:2:0 chroma row depends on luma rows in its group of four.
    rows = range(rows.start // 4 * 4, -(-rows.stop // 4) * 4)
    for index, (planes, lost) in enumerate(zip(device_job.groups, device_job.lost_masks, strict=True)):
        height = planes.shape[1]
        field_count = 2 if scale.by_field and height % 2 == 0 else 1
        subsampling = -(-scale.full_shape[0] // height) * field_count
        field_rows = slice(rows.start // subsampling, -(-rows.stop // subsampling))
        frame_rows = slice(field_rows.start * field_count, field_rows.stop * field_count)
        references = torch.stack([reference.groups[index].float() for reference in device_job.references])
        rendered = render_rows(
            picture, PLANE_GROUPS[index], split_fields(references[None], field_count), field_rows, peak_value
        )
        rendered = merge_fields(rendered[0], field_count).round().clamp(0, peak_value)
        planes[:, frame_rows] = torch.where(lost[:, frame_rows], rendered, planes[:, frame_rows].float())
        groups.append(start_download(planes))
    return groups


def _build_result(
    job: ConcealmentJob, references: Sequence[Reference], pending: _PendingResult
) -> ConcealmentResult:
    planes = [plane for group in pending.groups for plane in group]
    # Without any evidence of motion the network blurs, which would accumulate during an outage.
    if len(references) == 1 and job.lost.all():
        planes = [plane.copy() for plane in references[0].image]
    method = "interpolated" if _is_interpolation(references) else "extrapolated"
    return ConcealmentResult(planes, method, is_temporal=True)


@cache
def _load_network(device: torch.device) -> MotionNetwork:
    network = weights.load_weights(MotionNetwork(), NETWORK_NAME).requires_grad_(False)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class NeuralConcealer:
    """Not thread-safe."""

    def __init__(self, device: torch.device) -> None:
        network = _load_network(device)
        self._executors = [NetworkExecutor(network, device) for _ in range(_EXECUTOR_COUNT)]
        self._picture_cache = PictureCache(device)

    @torch.inference_mode()
    def conceal_batch(self, jobs: Sequence[ConcealmentJob]) -> list[ConcealmentResult | None]:
        """Return the result of each job, or None if no reference shows its scene."""
        results: list[ConcealmentResult | None] = [None] * len(jobs)
        queue = [
            (index, list_reference_sets(job.references)) for index, job in enumerate(jobs) if job.references
        ]
        while queue:
            running = [
                (executor, index, reference_sets, self._start_job(executor, jobs[index], reference_sets[0]))
                for executor, (index, reference_sets) in zip(self._executors, queue, strict=False)
            ]
            del queue[: len(running)]
            for executor, index, reference_sets, pending in running:
                executor.wait_for_stream()
                remaining_sets = _list_remaining_sets(reference_sets, pending.lumas)
                if remaining_sets is None:
                    results[index] = _build_result(jobs[index], reference_sets[0], pending)
                elif remaining_sets:
                    queue.append((index, remaining_sets))
        return results

    def _start_job(
        self, executor: NetworkExecutor, job: ConcealmentJob, references: Sequence[Reference]
    ) -> _PendingResult:
        scale = select_working_scale(job)
        # Uploads share the current stream, because executors share the cached references.
        device_job = upload_job(job, references, scale, self._picture_cache)
        inputs = device_job.inputs
        with executor.select_stream():
            picture = executor.run_network(inputs)
            lumas = torch.cat([inputs.valid[0], inputs.target[0, :1], picture.warped[0, :-1, 0]])
            return _PendingResult(
                device_job,
                _render_groups(device_job, picture, scale, find_lost_rows(job.lost)),
                start_download((lumas * 255).round().clamp(0, 255).byte()),
            )
