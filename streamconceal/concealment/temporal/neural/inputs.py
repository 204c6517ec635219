"""Builds the motion network's input from a job."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamconceal.concealment.job import ConcealmentJob, LookaheadData, Reference
from streamconceal.concealment.temporal.lookahead_channels import CORRECTED_PICTURE_COUNT, VELOCITY_CHANNELS
from streamconceal.concealment.temporal.neural.network import REFERENCE_COUNT, NetworkInput
from streamconceal.concealment.temporal.neural.operators import resize_maps
from streamconceal.concealment.temporal.neural.pictures import (
    PLANE_GROUPS,
    DevicePicture,
    PictureCache,
    complete_channels,
    downscale_planes,
    get_network_shape,
    get_peak_value,
    upload_arrays,
)
from streamconceal.concealment.temporal.scale import CELL_SIZE, WorkingScale, have_different_field_losses


class DeviceJob(NamedTuple):
    inputs: NetworkInput
    groups: list[Tensor]
    lost_masks: list[Tensor]
    """The damaged picture's plane groups, and the mask of each."""
    references: list[DevicePicture]


def upload_job(
    job: ConcealmentJob, references: Sequence[Reference], scale: WorkingScale, cache: PictureCache
) -> DeviceJob:
    groups = cache.upload_groups(job.planes)
    device = groups[0].device
    lost_masks = [
        upload_arrays([job.get_plane_mask(group.start)], device) for group in PLANE_GROUPS[: len(groups)]
    ]
    min_fraction = 0.45 if have_different_field_losses(job) else 0.99
    downscaled, valid_masks = [], []
    for planes, lost in zip(groups, lost_masks, strict=True):
        received = (~lost).float()
        sums = downscale_planes(torch.cat([planes.float() * received, received])[None], scale)
        downscaled.append(sums[:, :-1] / (sums[:, -1:].clamp(min=0.1) * get_peak_value(scale)))
        valid_masks.append(sums[:, -1:] > min_fraction)
    absent_count = REFERENCE_COUNT - len(references)
    pictures = [cache.upload_reference(list(reference.image), scale) for reference in references]
    pictures += pictures[:1] * absent_count
    times = [reference.time for reference in references] + [references[0].time] * absent_count
    scalars = upload_arrays(
        [np.array([times, np.arange(REFERENCE_COUNT) < len(references)], np.float32)], device
    )
    inputs = NetworkInput(
        complete_channels(downscaled),
        (valid_masks[0] & valid_masks[-1]).float(),
        torch.stack([picture.downscaled for picture in pictures], 1),
        scalars[:, 0],
        scalars[:, 1],
        *(_upload_lookahead(job.lookahead_data, scale, device) if job.lookahead_data else ()),
    )
    return DeviceJob(inputs, groups, lost_masks, pictures)


def _upload_lookahead(
    data: LookaheadData, scale: WorkingScale, device: torch.device
) -> tuple[Tensor, Tensor]:
    shape = get_network_shape(scale)
    has_pictures = len(data.pictures) >= CORRECTED_PICTURE_COUNT
    maps = np.dstack([data.maps, np.full(data.maps.shape[:2], has_pictures, np.float32)])
    for channel in VELOCITY_CHANNELS:
        maps[..., channel : channel + 2] *= np.divide(shape, scale.full_shape)[::-1]
    grid_shape = [side // CELL_SIZE for side in shape]
    device_maps = resize_maps(upload_arrays([maps.transpose(2, 0, 1)], device), grid_shape)
    if not has_pictures:
        return device_maps, torch.zeros(1, CORRECTED_PICTURE_COUNT, *shape, device=device)
    lumas = upload_arrays([picture[0] for picture in data.pictures[:CORRECTED_PICTURE_COUNT]], device)
    return device_maps, downscale_planes(lumas[None].float(), scale) / get_peak_value(scale)
