"""Smooth fill by push-pull interpolation: the fallback that needs no network and no reference."""

import cv2
import numpy as np


def downscale_loss_mask(lost: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Downscale the luma mask `lost` to `shape`. A sample is lost if any co-located luma pixel is lost."""
    height, width = shape[:2]
    if lost.shape == (height, width):
        return lost
    subsampling_y, subsampling_x = -(-lost.shape[0] // height), -(-lost.shape[1] // width)
    mask = np.zeros((height, width), bool)
    for row in range(subsampling_y):
        for column in range(subsampling_x):
            phase_mask = lost[row::subsampling_y, column::subsampling_x]
            mask[: phase_mask.shape[0], : phase_mask.shape[1]] |= phase_mask
    return mask


def multiply_channels(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Multiply each channel of `values` by `weight`. Broadcasting over few channels is 4 times slower."""
    return values * (weight if values.ndim == 2 else cv2.merge([weight] * values.shape[2]))


def interpolate_push_pull(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Blend `values` with their neighborhoods where `weight` is below 1. Values of weight 1 are unchanged."""
    # OpenCV drops the axis of a single channel.
    channels = values[..., 0] if values.shape[2:] == (1,) else values
    return _interpolate_pyramid_level(multiply_channels(channels, weight), weight).reshape(values.shape)


def _interpolate_pyramid_level(weighted: np.ndarray, weight: np.ndarray) -> np.ndarray:
    if max(weight.shape) == 1:
        return weighted / np.maximum(weight, 1e-12)
    coarse_weight = cv2.pyrDown(weight)
    # A coarse cell has full weight if at least a quarter of it is known.
    gain = 1 / np.maximum(coarse_weight, 0.25)
    coarse = _interpolate_pyramid_level(multiply_channels(cv2.pyrDown(weighted), gain), coarse_weight * gain)
    return weighted + multiply_channels(cv2.pyrUp(coarse, dstsize=weight.shape[::-1]), 1 - weight)


def fill_smoothly(plane: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Return `plane` as float32 with the `lost` samples interpolated, or zeros if all are lost."""
    return interpolate_push_pull(np.where(lost, 0, plane).astype(np.float32), (~lost).astype(np.float32))
