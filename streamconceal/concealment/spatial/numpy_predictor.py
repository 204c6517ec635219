"""Inference of the pretrained `UNet` in NumPy, for fills that take less time than importing torch.

That import also costs 200 MB per process. Pictures are (batch, rows, columns), and features have a last axis
of channels.
"""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from streamconceal.concealment import weights
from streamconceal.concealment.matmul import compute_matmul, gather_windows, to_kernel_matrices
from streamconceal.concealment.spatial.ensemble import predict_views
from streamconceal.concealment.spatial.tiles import ALIGNMENT, fill_tiles

_BATCH_PIXELS = 1 << 14


@cache
def _load_parameters() -> dict[str, np.ndarray]:
    return to_kernel_matrices(weights.read_weights("predictor"))


def _convolve(name: str, features: np.ndarray) -> np.ndarray:
    parameters = _load_parameters()
    kernel = parameters[f"{name}.weight"]
    if len(kernel) > features.shape[-1]:
        features = gather_windows(features, 3)
    return compute_matmul(features, kernel) + parameters[f"{name}.bias"]


def _apply_stage(name: str, features: np.ndarray) -> np.ndarray:
    index = 0
    while f"{name}.{index}.first.weight" in _load_parameters():
        hidden = np.maximum(_convolve(f"{name}.{index}.first", features), 0)
        features, index = features + _convolve(f"{name}.{index}.second", hidden), index + 1
    return features


def _gather_blocks(features: np.ndarray, *, channels_first: bool) -> np.ndarray:
    """Return each 2x2 block as channels: for a strided convolution, or in the order of `PixelUnshuffle`."""
    batch_size, rows, columns, channels = features.shape
    blocks = features.reshape(batch_size, rows // 2, 2, columns // 2, 2, channels)
    axes = (5, 2, 4) if channels_first else (2, 4, 5)
    return blocks.transpose(0, 1, 3, *axes).reshape(batch_size, rows // 2, columns // 2, -1)


def _upsample(name: str, features: np.ndarray) -> np.ndarray:
    """Apply the layer `name`, and then `PixelShuffle`."""
    batch_size, rows, columns, _ = features.shape
    blocks = _convolve(name, features).reshape(batch_size, rows, columns, -1, 2, 2)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(batch_size, 2 * rows, 2 * columns, -1)


def _blur_with_zero_border(picture: np.ndarray, filter_size: int) -> np.ndarray:
    return cv2.blur(picture, (filter_size, filter_size), borderType=cv2.BORDER_CONSTANT)


def _fill_push_pull(picture: np.ndarray, known: np.ndarray) -> np.ndarray:
    if max(picture.shape) == 1:
        return np.where(known > 0, picture, np.float32(0.5))
    weight, total = (_blur_with_zero_border(values, 3)[::2, ::2] for values in (known, picture * known))
    coarse = _fill_push_pull(total / np.maximum(weight, 1e-6), np.minimum(2 * weight, 1))
    upscaled = cv2.resize(coarse, picture.shape[::-1])
    return upscaled + known * (picture - upscaled)


def _compute_local_mean(picture: np.ndarray, filter_size: int) -> np.ndarray:
    coarse = cv2.resize(picture, None, fx=1 / ALIGNMENT, fy=1 / ALIGNMENT, interpolation=cv2.INTER_AREA)
    total, weight = (_blur_with_zero_border(values, filter_size) for values in (coarse, np.ones_like(coarse)))
    return cv2.resize(total / weight, picture.shape[::-1])


def _run_network(pictures: np.ndarray, known: np.ndarray) -> np.ndarray:
    smooth = np.stack(list(map(_fill_push_pull, pictures, known)))
    detail = smooth - np.stack([_compute_local_mean(picture, 3) for picture in smooth])
    contrast = np.sqrt(np.stack([_compute_local_mean(picture, 5) for picture in detail**2]) + 1e-4)
    inputs = _gather_blocks(np.stack([detail / contrast, 1 - known], -1), channels_first=True)
    half = _apply_stage("encode_half", _convolve("to_half.1", inputs))
    quarter = _apply_stage(
        "encode_quarter.1", _convolve("encode_quarter.0", _gather_blocks(half, channels_first=False))
    )
    eighth = _apply_stage("middle.1", _convolve("middle.0", _gather_blocks(quarter, channels_first=False)))
    quarter = _apply_stage("decode_quarter.0", quarter + _upsample("middle.2.0", eighth))
    half = _apply_stage("decode_half", half + _upsample("decode_quarter.1.0", quarter))
    return smooth + contrast * _upsample("to_pixels", half)[..., 0]


def predict_planes(
    planes: Sequence[np.ndarray], masks: Sequence[np.ndarray], view_count: int
) -> list[np.ndarray]:
    """Return the result of `predictor.predict_planes` for the pretrained network."""

    def predict_batch(windows: Sequence[np.ndarray], window_masks: Sequence[np.ndarray]) -> np.ndarray:
        rows, columns = windows[0].shape
        padding = (0, 0), (0, -rows % ALIGNMENT), (0, -columns % ALIGNMENT)
        known = np.pad((~np.stack(window_masks)).astype(np.float32), padding)
        pictures = np.pad(np.stack(windows), padding) * known
        return predict_views(np, _run_network, pictures, known, view_count, _BATCH_PIXELS)[:, :rows, :columns]

    return fill_tiles(planes, masks, predict_batch, _BATCH_PIXELS)
