"""Estimates how wrong each repaired frame is, without the original.

The network uses only operations common to NumPy and torch, so it is trained with torch and runs without it.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from streamconceal.concealment import weights
from streamconceal.concealment.matmul import compute_matmul
from streamconceal.concealment.temporal.fusion import Array, LayerCallback, compute_sigmoid
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.policy.error_features import ErrorFeatureExtractor

NETWORK_NAME = "error"
_MAX_LOG_SQUARED_ERROR = 11


class ErrorEstimate(NamedTuple):
    visible_fraction: float = 0.0
    """The expected fraction of the picture that is visibly wrong."""
    squared_error: float = 0.0
    """The expected mean squared error of the luma plane, at 8 bits."""


def forward(apply_layer: LayerCallback, features: Array) -> tuple[Array, Array]:
    """Return each cell's logit of a visible error, and its log error. Cells are the second-last axis."""
    values = apply_layer("in", features).clip(0)
    context = apply_layer("context", values.mean(-2))[..., None, :]
    scores = apply_layer("out", (apply_layer("hidden", values) + context).clip(0))
    return scores[..., 0], 2 * scores[..., 1]


@cache
def load_parameters() -> dict[str, np.ndarray]:
    return {name: np.ascontiguousarray(array.T) for name, array in weights.read_weights(NETWORK_NAME).items()}


def _apply_layer(parameters: Mapping[str, np.ndarray], name: str, values: np.ndarray) -> np.ndarray:
    return compute_matmul(values, parameters[f"{name}.weight"]) + parameters[f"{name}.bias"]


def compute_estimate(features: np.ndarray, parameters: Mapping[str, np.ndarray]) -> ErrorEstimate:
    logits, log_errors = forward(partial(_apply_layer, parameters), features.reshape(-1, features.shape[-1]))
    squared_errors = np.exp(log_errors.clip(0, _MAX_LOG_SQUARED_ERROR))
    return ErrorEstimate(float(compute_sigmoid(logits).mean()), float(squared_errors.mean()))


class ErrorEstimator:
    def __init__(self) -> None:
        self._extractor = ErrorFeatureExtractor()

    def estimate_error(self, frame: DecodedFrame) -> ErrorEstimate:
        """Call this for each output frame, in display order."""
        features = self._extractor.add_frame(frame)
        return ErrorEstimate() if features is None else compute_estimate(features, load_parameters())
