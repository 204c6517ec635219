"""Estimates a pixel from one support area: the network's prediction, corrected by its errors on similar
samples.
"""

import numpy as np
import torch
from torch import Tensor

from streamconceal.concealment.devices import get_batch_pixels, get_device
from streamconceal.concealment.spatial.aep.network import AepNetwork, normalize_samples
from streamconceal.concealment.spatial.aep.search import LEAF_SIZE, SampleIndex
from streamconceal.concealment.spatial.aep.settings import AepSettings

_PIXELS_PER_QUERY = 64
"""The search for one support area needs about as much memory as a convolution over this many pixels."""


class PixelEstimator:
    def __init__(self, network: AepNetwork, samples: np.ndarray, settings: AepSettings) -> None:
        self._network, self._settings = network, settings
        self._index = None
        if len(samples) >= LEAF_SIZE:
            pixels = prepare_network_input(samples, network, settings)[0]
            with torch.inference_mode():
                features, predictions = network(pixels)
                self._targets = pixels[:, -1].contiguous()
                self._errors = predictions - self._targets
                self._index = SampleIndex(features, pixels)

    @torch.inference_mode()
    def __call__(self, supports: np.ndarray, adjacent_known: np.ndarray) -> np.ndarray:
        """Return (supports, 3): the estimate, and the mean and variance of the nearest samples' target
        pixels.
        """
        pixels, brightness, contrast = prepare_network_input(supports, self._network, self._settings)
        adjacent_mask = torch.from_numpy(adjacent_known).to(pixels)
        chunk_size = get_batch_pixels(self._network) // _PIXELS_PER_QUERY
        chunks = map(self._estimate, pixels.split(chunk_size), adjacent_mask.split(chunk_size))
        value, mean, deviation = torch.cat(list(chunks), 1) * contrast
        return torch.stack([value + brightness, mean + brightness, deviation.square()], 1).cpu().numpy()

    def _estimate(self, pixels: Tensor, adjacent_known: Tensor) -> Tensor:
        features, value = self._network(pixels)
        if self._index is None:
            return torch.stack([value, value, torch.zeros_like(value)])
        nearest = self._index.find_nearest(features, pixels, adjacent_known, self._settings.candidate_count)
        if self._settings.correction:
            inverse_distance = 1 / nearest.distance
            weighted_errors = inverse_distance * self._errors.take(nearest.indices)
            value = value - weighted_errors.sum(1) / inverse_distance.sum(1)
        targets = self._targets.take(nearest.indices)
        mean = targets.mean(1)
        return torch.stack([value, mean, (targets - mean[:, None]).square().mean(1).sqrt()])


def prepare_network_input(
    samples: np.ndarray, network: AepNetwork, settings: AepSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `samples` as network input, and the brightness and contrast that invert the normalization."""
    pixels = torch.from_numpy(samples).to(get_device(network))
    if settings.pretrained:
        return normalize_samples(pixels)
    return pixels, pixels.new_zeros(1), pixels.new_ones(1)
