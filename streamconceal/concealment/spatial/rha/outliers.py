"""A mixture model that separates outliers from detail, and so sets lambda per pixel without tuning.

A pixel is an inlier (Student's t around the prediction), a random value, or salt-and-pepper noise. The
mixture weights are fitted to each picture by expectation-maximization.
"""

from typing import NamedTuple

import torch
from torch import Tensor

QUANTIZATION_STEP = 1 / 255
CLIPPING_MARGIN = 3 * QUANTIZATION_STEP
"""Without this margin, a prediction of exactly 0 would classify half of the black pixels as pepper noise."""
EM_STEPS = 8
SAMPLE_COUNT = 1 << 16
"""Approximate number of pixels to which the mixture weights are fitted."""


class OutlierRates(NamedTuple):
    """The fraction of each picture's pixels that are random-valued impulses and salt-and-pepper impulses."""

    random: Tensor
    extreme: Tensor


def compute_inlier_likelihood(pictures: Tensor, prediction: Tensor, scale: Tensor) -> Tensor:
    """Return the likelihood of each pixel value as an inlier. Black and white include the clipped tails."""
    z = (pictures - prediction) / scale
    root = (1 + z.square() / 4).rsqrt()
    unclipped = 0.375 * QUANTIZATION_STEP * root.square().square() * root / scale
    depth = (CLIPPING_MARGIN + (prediction - pictures) * (pictures - 0.5).sign()) / scale
    u = depth * (1 + depth.square() / 4).rsqrt()
    clipped = (0.5 + 0.375 * u * (1 - u.square() / 12)).clamp_min(0)
    return unclipped + clipped * _find_extreme_pixels(pictures) + 1e-9


def fit_rates(pictures: Tensor, inlier_likelihood: Tensor, known: Tensor) -> OutlierRates:
    def compute_rate(probability: Tensor) -> Tensor:
        return (probability * known).mean((1, 2, 3), keepdim=True) / received_fraction

    broadcast = torch.broadcast_tensors(pictures, inlier_likelihood, known)
    step = max(1, pictures[0].numel() // SAMPLE_COUNT) | 1
    pictures, inlier_likelihood, known = (tensor.flatten(1)[:, None, None, ::step] for tensor in broadcast)
    received_fraction = known.mean((1, 2, 3), keepdim=True).clamp_min(1e-9)
    extreme = _find_extreme_pixels(pictures)
    rates = OutlierRates(*torch.full_like(received_fraction, 0.03).expand(2, *received_fraction.shape))
    for _ in range(EM_STEPS):
        # Above a rate of 0.5, the model would swap noise and signal.
        rates = OutlierRates(
            *(
                compute_rate(probability).clamp_max(0.48)
                for probability in _compute_posterior(extreme, inlier_likelihood, rates)
            )
        )
    return rates


def compute_outlier_probability(pictures: Tensor, inlier_likelihood: Tensor, rates: OutlierRates) -> Tensor:
    random, extreme = _compute_posterior(_find_extreme_pixels(pictures), inlier_likelihood, rates)
    return random + extreme


def _compute_posterior(
    extreme: Tensor, inlier_likelihood: Tensor, rates: OutlierRates
) -> tuple[Tensor, Tensor]:
    random_likelihood, extreme_likelihood = rates.random * QUANTIZATION_STEP, rates.extreme / 2 * extreme
    total = (1 - rates.random - rates.extreme) * inlier_likelihood + random_likelihood + extreme_likelihood
    return random_likelihood / total, extreme_likelihood / total


def _find_extreme_pixels(pictures: Tensor) -> Tensor:
    return ((pictures - 0.5).abs() > 0.5 - QUANTIZATION_STEP / 2).to(pictures.dtype)
