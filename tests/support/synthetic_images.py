"""Synthetic test images, loss masks and noise."""

import cv2
import numpy as np


def make_scene(height=96, width=96, seed=0):
    """Return slanted bars and a disc on a gradient, whose edges a smooth fill cannot reconstruct."""
    rng = np.random.default_rng(seed)
    canvas = np.tile(np.linspace(70, 150, 4 * width).astype(np.uint8), (4 * height, 1))
    for _ in range(5):
        left, right = rng.integers(-height, 5 * height, 2).tolist()
        cv2.line(canvas, (0, left), (4 * width, right), int(rng.integers(20, 235)), int(rng.integers(20, 70)))
    cv2.circle(canvas, (2 * width, 2 * height), min(height, width), 215, -1)
    return cv2.resize(canvas, (width, height), interpolation=cv2.INTER_AREA)


def make_block_mask(height=96, width=96):
    rows, columns = np.indices((height, width)) // 16
    return (rows % 3 == 1) & (columns % 2 == 1)


def add_impulses(image, rate, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(image.shape) < rate, rng.integers(256, size=image.shape), image).astype(
        np.uint8
    )


def compute_psnr(result, truth, peak=255):
    error = np.mean((np.asarray(result, float) - truth) ** 2)
    return 10 * np.log10(peak**2 / max(error, 1e-12))
