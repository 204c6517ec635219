"""Stores the motion network's inputs as examples, and samples augmented batches from them."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from streamconceal.concealment.temporal.lookahead_channels import VELOCITY_CHANNELS
from streamconceal.concealment.temporal.neural.network import NetworkInput
from streamconceal.concealment.temporal.scale import CELL_SIZE

CROP_SHAPE = (192, 256)
_IMAGE_FIELDS = ("target", "valid", "references", "corrected_lumas")


def save_example(inputs: NetworkInput, path: Path, rng: np.random.Generator) -> None:
    """Save a crop of `inputs` around a random lost pixel. A picture smaller than the crop is skipped."""
    margins = np.subtract(inputs.valid.shape[-2:], CROP_SHAPE)
    lost_positions = np.argwhere(inputs.valid[0, 0].numpy() == 0)
    if margins.min() < 0 or not len(lost_positions):
        return
    corner = (rng.choice(lost_positions) - rng.uniform(0.2, 0.8, 2) * CROP_SHAPE).clip(0, margins)
    corner = corner.astype(int) // CELL_SIZE * CELL_SIZE
    tensors = {}
    for name, values in inputs._asdict().items():
        if values is None:
            continue
        if values.ndim > 2:
            step = 1 if name in _IMAGE_FIELDS else CELL_SIZE
            (top, left), (bottom, right) = corner // step, (corner + CROP_SHAPE) // step
            values = values[..., top:bottom, left:right]
        stored = (values * 255).round().clamp(0, 255).byte() if name in _IMAGE_FIELDS else values.half()
        tensors[name] = stored.contiguous()
    save_file(tensors, path)


class RecordedExamples:
    """Samples either the examples in `directory` that have lookahead data, or all without that data."""

    def __init__(
        self, directory: Path, batch_size: int, device: torch.device, *, uses_lookahead: bool
    ) -> None:
        examples = [load_file(path) for path in sorted(directory.iterdir())]
        examples = [example for example in examples if "lookahead_maps" in example or not uses_lookahead]
        self._tensors = {
            name: torch.cat([example[name] for example in examples]).to(device)
            for name in NetworkInput._fields
            if uses_lookahead or name not in NetworkInput._field_defaults
        }
        self._batch_size, self._device = batch_size, device

    def generate_batch(self) -> NetworkInput:
        indices = torch.randint(len(self._tensors["times"]), (self._batch_size,), device=self._device)
        batch = {
            name: values[indices].float() / (255 if name in _IMAGE_FIELDS else 1)
            for name, values in self._tensors.items()
        }
        for axis in (0, 1):
            is_flipped = torch.rand(self._batch_size, device=self._device) < 0.5
            batch = {
                name: torch.where(
                    is_flipped.view(-1, *[1] * (values.ndim - 1)), _flip(name, values, axis), values
                )
                for name, values in batch.items()
            }
        return NetworkInput(**batch)


def _flip(name: str, values: Tensor, axis: int) -> Tensor:
    """Mirror the field `name` of a batch along `axis`, which is 0 for x and 1 for y."""
    flipped = values.flip(-1 - axis) if values.ndim > 2 else values
    if name == "lookahead_maps":
        for channel in VELOCITY_CHANNELS:
            flipped[:, channel + axis] *= -1
    return flipped
