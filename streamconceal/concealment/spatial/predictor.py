"""Inpainting with the U-Net predictor, and fine-tuning of the predictor on the input picture."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streamconceal.concealment.deadlines import iter_steps_until
from streamconceal.concealment.devices import enable_mixed_precision, get_batch_pixels, to_batch
from streamconceal.concealment.spatial.ensemble import apply_view_transform, predict_views
from streamconceal.concealment.spatial.rha.objective import compute_hadamard_loss
from streamconceal.concealment.spatial.tiles import fill_tiles, find_boundary_pixels
from streamconceal.concealment.spatial.training_masks import generate_training_mask
from streamconceal.concealment.spatial.unet import STRIDE, UNet

CROP_SIZE, BATCH_SIZE = 96, 4
ADAPTATION_LEARNING_RATE = 1e-4


def predict_planes(
    network: UNet, planes: Sequence[np.ndarray], masks: Sequence[np.ndarray], view_count: int = 1
) -> list[np.ndarray]:
    """Return `planes` (float32, 0 to 1) with the pixels of `masks` filled.

    The prediction is the mean of `view_count` (1 to 8) rotated and flipped views.
    """

    def predict_batch(windows: Sequence[np.ndarray], window_masks: Sequence[np.ndarray]) -> np.ndarray:
        pictures, lost = to_batch(windows, network), to_batch(window_masks, network)
        return fill_batch(network, pictures, 1 - lost, view_count)[:, 0].cpu().numpy()

    return fill_tiles(planes, masks, predict_batch, get_batch_pixels(network))


def pad_to_stride(pictures: Tensor) -> Tensor:
    height, width = pictures.shape[-2:]
    return functional.pad(pictures, (0, -width % STRIDE, 0, -height % STRIDE))


@torch.no_grad()
def fill_batch(network: UNet, pictures: Tensor, known: Tensor, view_count: int) -> Tensor:
    height, width = pictures.shape[-2:]
    pictures, known = pad_to_stride(pictures * known), pad_to_stride(known)
    with enable_mixed_precision(pictures.device):
        prediction = predict_views(torch, network, pictures, known, view_count, get_batch_pixels(network))
    return prediction[..., :height, :width]


def compute_masked_loss(network: UNet, pictures: Tensor, input_mask: Tensor, target_mask: Tensor) -> Tensor:
    """Return the Hadamard loss on `target_mask`: received pixels that `input_mask` hides from `network`."""
    with enable_mixed_precision(pictures.device):
        prediction = network(pictures, input_mask)
    return compute_hadamard_loss(pictures, 0, prediction, target_mask)


def adapt_network(
    network: UNet, plane: np.ndarray, lost: np.ndarray, step_count: int, deadline: float | None
) -> UNet:
    """Return a copy of `network`, fine-tuned on the received pixels around the lost regions."""
    adapted_network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(adapted_network.parameters(), ADAPTATION_LEARNING_RATE, fused=True)
    rng = np.random.default_rng(0)
    centers = np.argwhere(find_boundary_pixels(~lost, CROP_SIZE // 2))
    # Filling the lost regions first gives the network as much context in training as in inference.
    filled = predict_planes(network, [plane], [lost])
    plane_and_mask = pad_to_crop(torch.cat([to_batch(filled, network), to_batch([~lost], network)], 1))
    for step in iter_steps_until(step_count if len(centers) else 0, deadline):
        optimizer.param_groups[0]["lr"] = ADAPTATION_LEARNING_RATE * min(
            (step + 1) / 10, 1 - step / step_count
        )
        crops = [
            apply_view_transform(torch, crop_around(plane_and_mask, center), int(rng.integers(8)))
            for center in rng.choice(centers, BATCH_SIZE)
        ]
        pictures, known = torch.cat(crops).chunk(2, 1)
        training_mask = to_batch([generate_training_mask(CROP_SIZE, rng) for _ in range(BATCH_SIZE)], network)
        optimizer.zero_grad()
        compute_masked_loss(adapted_network, pictures, 1 - training_mask, known * training_mask).backward()
        optimizer.step()
    return adapted_network


def pad_to_crop(pictures: Tensor) -> Tensor:
    height, width = pictures.shape[-2:]
    return functional.pad(pictures, (0, max(0, CROP_SIZE - width), 0, max(0, CROP_SIZE - height)))


def crop_around(pictures: Tensor, center: np.ndarray) -> Tensor:
    top, left = np.clip(center - CROP_SIZE // 2, 0, np.subtract(pictures.shape[-2:], CROP_SIZE))
    return pictures[..., top : top + CROP_SIZE, left : left + CROP_SIZE]
