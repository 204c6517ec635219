"""RHA for frames of any size: a blind-spot network finds the outliers, and the U-Net fills lost regions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from streamconceal.concealment.deadlines import is_expired
from streamconceal.concealment.devices import get_batch_pixels
from streamconceal.concealment.spatial.rha import blind_spot, outliers
from streamconceal.concealment.spatial.rha.blind_spot import BlindSpotNetwork, select_pixels
from streamconceal.concealment.spatial.rha.objective import Decomposition

DAMPING = 0.7
SCALE_FACTOR = 0.85
"""The maximum-likelihood scale accepts more outliers than is optimal for the squared error."""
NATURAL_IMPULSE_RATE = 0.002
"""Highlights and small details make about this fraction of a clean picture resemble impulses."""


class PixelSample(NamedTuple):
    """A weighted subset of the pixels of one picture."""

    indices: Tensor
    """Indices into the flattened picture."""
    weight: Tensor
    """The number of pixels that each pixel represents. Only a pixel of weight 1 can be an outlier."""


@dataclass
class ConvolutionalRha:
    """The denoising stage. It implements `objective.Autoencoder` for `objective.train_alternating`."""

    network: BlindSpotNetwork
    pass_count: int = 2
    learning_rate: float = 2e-4
    batch_size: int = 8

    def __post_init__(self) -> None:
        self._optimizer: torch.optim.Optimizer | None = None
        self._generator = torch.Generator().manual_seed(0)

    def decompose(self, corrupt: Tensor, known: Tensor) -> Decomposition:
        """Decompose a batch of small pictures."""
        chunk_size = max(1, get_batch_pixels(self.network) // corrupt[0, 0].numel())
        decompositions = map(self.decompose_sample, corrupt.split(chunk_size), known.split(chunk_size))
        return Decomposition(*map(torch.cat, zip(*decompositions, strict=True)))

    @torch.no_grad()
    def decompose_sample(
        self, corrupt: Tensor, known: Tensor, sample: PixelSample | None = None
    ) -> Decomposition:
        """Decompose the pixels of `sample`, or all pixels if it is None, in the layout of `select_pixels`."""
        indices = sample and sample.indices
        values, received = select_pixels(corrupt, indices), select_pixels(known, indices)
        weight = received * sample.weight if sample else received
        outlier_probability = prediction = scale = torch.zeros_like(values)
        for pass_index in range(self.pass_count):
            confidence = blind_spot.compute_confidence(received, outlier_probability)
            new_prediction, new_scale = self.network(
                corrupt, confidence if indices is None else known.put(indices, confidence), indices
            )
            # Without damping, the classification of adjacent pixels oscillates between passes.
            step = DAMPING if pass_index else 1
            prediction, scale = prediction.lerp(new_prediction, step), scale.lerp(new_scale, step)
            if not pass_index:
                candidate_mask = (weight == 1) * _has_impulses(values, weight, prediction, scale)
            if not candidate_mask.any():
                break
            inlier_likelihood = outliers.compute_inlier_likelihood(values, prediction, SCALE_FACTOR * scale)
            rates = outliers.fit_rates(values, inlier_likelihood, weight)
            outlier_probability = candidate_mask * outliers.compute_outlier_probability(
                values, inlier_likelihood, rates
            )
        return Decomposition(
            prediction,
            blind_spot.extract_sparse_component(values - prediction, outlier_probability),
            outlier_probability,
        )

    @torch.no_grad()
    def has_impulses(self, corrupt: Tensor, known: Tensor, sample: PixelSample) -> bool:
        values = select_pixels(corrupt, sample.indices)
        weight = select_pixels(known, sample.indices) * sample.weight
        return bool(_has_impulses(values, weight, *self.network(corrupt, known, sample.indices)))

    @torch.no_grad()
    def predict_low_rank(self, corrupt: Tensor, known: Tensor, outlier_probability: Tensor) -> Tensor:
        """Return L for an entire picture of any size, given each pixel's `outlier_probability`."""
        all_indices = torch.arange(corrupt.numel(), device=corrupt.device)
        confidence = blind_spot.compute_confidence(known, outlier_probability)
        return self.network(corrupt, confidence, all_indices)[0].view_as(corrupt)

    def train_round(
        self, corrupt: Tensor, known: Tensor, decomposition: Decomposition, deadline: float | None
    ) -> None:
        self._optimizer = self._optimizer or torch.optim.Adam(self.network.parameters(), fused=True)
        self._optimizer.param_groups[0]["lr"] = self.learning_rate
        for batch in torch.randperm(len(corrupt), generator=self._generator).split(self.batch_size):
            if is_expired(deadline):
                return
            prior_probability = decomposition.outlier_probability[batch]
            # The first inference pass has no outlier estimate, so a third of the batch trains without one.
            prior_probability[::3] = 0
            self._optimizer.zero_grad()
            blind_spot.compute_training_loss(
                self.network, corrupt[batch], known[batch], prior_probability
            ).backward()
            self._optimizer.step()


def _has_impulses(corrupt: Tensor, weight: Tensor, prediction: Tensor, scale: Tensor) -> Tensor:
    """Detect impulse noise in flat regions, which exclude text and fine texture."""
    widened_scale = (2 * scale).clamp_max(blind_spot.MAX_SCALE)
    total, count = (tensor.sum((1, 2, 3), keepdim=True) for tensor in (scale * weight, weight))
    flat_weight = weight * (scale <= total / count)
    rates = outliers.fit_rates(
        corrupt, outliers.compute_inlier_likelihood(corrupt, prediction, widened_scale), flat_weight
    )
    return rates.random + rates.extreme > NATURAL_IMPULSE_RATE
