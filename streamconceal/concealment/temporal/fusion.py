"""The fusion network, which weights candidate pictures per cell and per frequency band.

It uses only operations common to NumPy and torch, so it is trained with torch and runs without it: importing
torch takes longer than repairing a short file. Arrays are (batch, rows, columns, channels).
"""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from streamconceal.concealment import weights
from streamconceal.concealment.matmul import compute_matmul, gather_windows, to_kernel_matrices

Array = Any
LayerCallback = Callable[[str, Array], Array]
"""A function that applies the named layer to an array."""

LEVEL_COUNT = 3
BAND_COUNT = 3


class BlendWeights(NamedTuple):
    """Candidate weights per band. The weights of a band sum to 1, which bounds the output for any input."""

    fine: Array
    middle: Array
    coarse: Array
    gains: Array
    """Gains of the fine and middle bands. Blur causes less error than misaligned detail."""


def forward(convolve: LayerCallback, features: Array) -> Array:
    def apply_layer(name: str, values: Array) -> Array:
        return convolve(name, values).clip(0)

    levels = [apply_layer("local", apply_layer("in", features))]
    for level in range(LEVEL_COUNT):
        levels.append(
            apply_layer(
                f"down{level}",
                levels[-1][:, ::2, ::2] + _compute_global_context(apply_layer, level, levels[-1]),
            )
        )
    values = levels.pop()
    for level in reversed(range(LEVEL_COUNT)):
        rows, columns = (np.arange(size) // 2 for size in levels[level].shape[1:3])
        values = levels[level] + apply_layer(f"up{level}", levels[level] + values[:, rows][:, :, columns])
    return convolve("out", apply_layer("last", values))


def _compute_global_context(apply_layer: LayerCallback, level: int, values: Array) -> Array:
    return apply_layer(f"overall{level}", values.mean((1, 2))[:, None, None])


def get_kernel_sizes() -> dict[str, int]:
    sizes_by_prefix = {"down": 3, "up": 3, "overall": 1}
    pyramid_layers = {
        f"{prefix}{level}": size for prefix, size in sizes_by_prefix.items() for level in range(LEVEL_COUNT)
    }
    return {"in": 1, "local": 3, **pyramid_layers, "last": 1, "out": 1}


def compute_masked_softmax(scores: Array, candidate_mask: Array) -> Array:
    exponentials = math.e ** scores.clip(-15, 15) * candidate_mask
    return exponentials / exponentials.sum(-1)[..., None]


def compute_sigmoid(scores: Array) -> Array:
    return 1 / (1 + math.e ** -scores.clip(-15, 15))


def count_scores(candidate_count: int) -> int:
    return BAND_COUNT * candidate_count + 2


def compute_blend_weights(scores: Array, candidate_mask: Array, fine_band_mask: Array) -> BlendWeights:
    """Convert `scores` to blend weights.

    `candidate_mask` is 1 for each available candidate, and `fine_band_mask` for each that has a fine band.
    """
    candidate_count = candidate_mask.shape[-1]
    fine, middle, coarse = (
        compute_masked_softmax(
            scores[..., band * candidate_count : (band + 1) * candidate_count],
            candidate_mask if band else fine_band_mask,
        )
        for band in range(BAND_COUNT)
    )
    # The gain must be able to reach 1, so that intact pixels can remain unchanged.
    gains = (
        1.05 * compute_sigmoid(scores[..., BAND_COUNT * candidate_count : count_scores(candidate_count)])
    ).clip(0, 1)
    return BlendWeights(fine, middle, coarse, gains)


def _convolve(parameters: Mapping[str, np.ndarray], name: str, values: np.ndarray) -> np.ndarray:
    kernel = parameters[f"{name}_kernel"]
    if len(kernel) > values.shape[-1]:
        values = gather_windows(values, 3)
    return compute_matmul(values, kernel) + parameters[f"{name}_bias"]


@cache
def _load_parameters(network_name: str) -> dict[str, np.ndarray]:
    return to_kernel_matrices(weights.read_weights(network_name))


def compute_scores(network_name: str, features: np.ndarray) -> np.ndarray:
    """Return the per-cell scores of the pretrained network `network_name` for one picture."""
    return forward(partial(_convolve, _load_parameters(network_name)), features[None])[0]
