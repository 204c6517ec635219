"""Converts the planes of a job to tensors on a device, and back."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streamconceal.concealment.job import Planes
from streamconceal.concealment.temporal.neural.network import SHAPE_MULTIPLE
from streamconceal.concealment.temporal.neural.operators import resize_maps
from streamconceal.concealment.temporal.scale import WorkingScale

PLANE_GROUPS = (slice(0, 1), slice(1, 3))
"""The planes that have equal shapes, and are processed together: luma, and chroma."""


def get_network_shape(scale: WorkingScale) -> tuple[int, int]:
    """Return the nearest shape that the network accepts. There are few, so their CUDA graphs are reused."""
    rows, columns = (max(round(side / SHAPE_MULTIPLE), 1) * SHAPE_MULTIPLE for side in scale.working_shape)
    return rows, columns


def upload_arrays(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack `arrays` on `device`. The transfer is asynchronous, from pinned memory."""
    dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
    staging = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=staging.numpy())
    return staging.to(device, non_blocking=True)


def start_download(values: Tensor) -> np.ndarray:
    """Return an array that contains `values` once the current CUDA stream has finished."""
    host_values = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
    return host_values.copy_(values, non_blocking=True).numpy()


def downscale_planes(planes: Tensor, scale: WorkingScale) -> Tensor:
    """Resize (batch, channels, height, width) to the network's shape: by an integer factor, then the rest."""
    factors = [
        max(side // working_side, 1)
        for side, working_side in zip(planes.shape[-2:], scale.working_shape, strict=True)
    ]
    return resize_maps(functional.avg_pool2d(planes, factors), get_network_shape(scale), "bicubic")


def split_fields(planes: Tensor, field_count: int) -> Tensor:
    """Rearrange (..., planes, height, width) so that each field is a plane of its own."""
    return planes.unflatten(-2, (-1, field_count)).transpose(-2, -3).flatten(-4, -3)


def merge_fields(planes: Tensor, field_count: int) -> Tensor:
    return planes.unflatten(-3, (-1, field_count)).transpose(-2, -3).flatten(-3, -2)


def get_peak_value(scale: WorkingScale) -> int:
    return (1 << scale.bit_depth) - 1


def complete_channels(groups: Sequence[Tensor]) -> Tensor:
    """Concatenate the downscaled plane groups. A gray picture gets neutral chroma."""
    planes = torch.cat(list(groups), 1)
    return functional.pad(planes, (0, 0, 0, 0, 0, 3 - planes.shape[1]), value=0.5)


class DevicePicture(NamedTuple):
    groups: list[Tensor]
    """One (planes, height, width) integer tensor per plane group."""
    downscaled: Tensor


class PictureCache:
    """Uploads reference pictures. One that is read-only stays on the device until its luma array is freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pictures: dict[tuple[WorkingScale, tuple[int, ...]], DevicePicture] = {}

    def upload_groups(self, planes: Planes) -> list[Tensor]:
        return [upload_arrays(planes[group], self._device) for group in PLANE_GROUPS if len(planes[group])]

    def upload_reference(self, planes: Planes, scale: WorkingScale) -> DevicePicture:
        key = scale, tuple(map(id, planes))
        if picture := self._pictures.get(key):
            return picture
        groups = self.upload_groups(planes)
        downscaled = complete_channels(
            [downscale_planes(group[None].float(), scale) / get_peak_value(scale) for group in groups]
        )
        picture = DevicePicture(groups, downscaled)
        # The decoder reuses its buffers, which are writeable.
        if not any(plane.flags.writeable for plane in planes):
            self._pictures[key] = picture
            for plane in planes:
                weakref.finalize(plane, self._pictures.pop, key, None)
        return picture
