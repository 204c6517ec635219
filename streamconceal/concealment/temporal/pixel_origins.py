"""Measures from which position of a reference picture each pixel of a later picture was predicted.

A decoder is nearly linear in its references. If a sinusoid replaces the reference, the phase that arrives at
a pixel gives the pixel's origin, after any number of pictures and in any codec. Decoding several phase shifts
separates the sinusoids from the residuals. Luma carries a short period, and chroma two longer ones that
unwrap it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from streamconceal.concealment.job import Planes
from streamconceal.concealment.temporal.scale import resize_array

_PHASE_COUNT = 5
"""The fewest shifts that separate a horizontal sinusoid, a vertical sinusoid and the residuals."""
_AMPLITUDE = 28
"""In 8-bit levels. It leaves a margin for the residuals, because clipping is not linear."""
_LUMA_PERIOD = 32
_MIN_RELIABLE_GAIN = 0.2
_MIN_WEIGHT = 0.01


@dataclass(frozen=True)
class PixelOrigins:
    positions: np.ndarray
    """The (x, y) origin of each pixel."""
    weights: np.ndarray
    """Near 1 for a pixel with a single origin, and near 0 for one that mixes many or has none."""

    def resize(self, shape: tuple[int, ...]) -> "PixelOrigins":
        """Return the origins for a subsampled plane of `shape`."""
        step_y, step_x = len(self.weights) // shape[0], self.weights.shape[1] // shape[1]
        return PixelOrigins(
            self.positions[::step_y, ::step_x] / np.array([step_x, step_y], np.float32),
            resize_array(self.weights, shape),
        )

    def accumulate(self, values: np.ndarray | float) -> np.ndarray:
        """Return the weighted sum of `values` at their origins: the transpose of the prediction."""
        height, width = self.weights.shape
        x, y = self.positions[..., 0].clip(0, width - 1.01), self.positions[..., 1].clip(0, height - 1.01)
        left, top = np.floor(x), np.floor(y)
        indices, weighted = (
            (top.astype(np.intp) * width + left.astype(np.intp)).ravel(),
            values * self.weights,
        )
        total = np.zeros(height * width, np.float32)
        for row_offset, row_values in ((0, weighted * (top + 1 - y)), (width, weighted * (y - top))):
            for offset, fraction in ((row_offset, left + 1 - x), (row_offset + 1, x - left)):
                total[offset:] += np.bincount(indices, (row_values * fraction).ravel(), total.size - offset)
        return total.reshape(height, width)


def _get_luma_coordinates(shape: tuple[int, ...], luma_shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return the x and the y coordinates of a plane's samples, in luma pixels, for broadcasting."""
    y, x = (
        (np.arange(size, dtype=np.float32) + 0.5) * (luma_size / size) - 0.5
        for size, luma_size in zip(shape, luma_shape, strict=True)
    )
    return [x[None], y[:, None]]


def measure_origins(decode: Callable[[Planes], Planes], template: Planes, bit_depth: int) -> PixelOrigins:
    """`decode` maps a reference, with three planes like `template`, to the later picture."""
    luma_shape, level = template[0].shape, 2.0 ** (bit_depth - 8)
    longest_period = 2 * max(luma_shape)
    periods = _LUMA_PERIOD, (_LUMA_PERIOD * longest_period) ** 0.5, longest_period
    # Per plane and axis, the cosine and sine coefficients of the response.
    responses = [np.zeros((2, 2, *plane.shape), np.float32) for plane in template]
    for phase_index in range(_PHASE_COUNT):
        shifts = [2 * np.pi * phase_index * harmonic / _PHASE_COUNT for harmonic in (1, 2)]
        patterns = []
        for plane, period in zip(template, periods, strict=True):
            horizontal, vertical = (
                _AMPLITUDE * level * np.cos(2 * np.pi / period * coordinates - shift)
                for coordinates, shift in zip(
                    _get_luma_coordinates(plane.shape, luma_shape), shifts, strict=True
                )
            )
            patterns.append((horizontal + (vertical + 128 * level + 0.5)).astype(plane.dtype))
        for response, plane in zip(responses, decode(patterns), strict=True):
            values = plane * np.float32(2 / (_PHASE_COUNT * _AMPLITUDE * level))
            for axis_response, shift in zip(response, shifts, strict=True):
                for coefficient, factor in zip(axis_response, (np.cos(shift), np.sin(shift)), strict=True):
                    cv2.scaleAdd(values, factor, coefficient, coefficient)
    positions, luma_gains = [], []
    for axis, position in enumerate(_get_luma_coordinates(luma_shape, luma_shape)):
        for response, period in zip(responses[::-1], periods[::-1], strict=True):
            cosine, sine = (resize_array(coefficient, luma_shape) for coefficient in response[axis])
            gain = np.sqrt(cosine * cosine + sine * sine)
            cycles = np.arctan2(sine, cosine) / (2 * np.pi) - position / period
            position = position + (cycles - np.rint(cycles)) * period * np.minimum(
                gain / _MIN_RELIABLE_GAIN, 1
            )
        positions.append(position)
        luma_gains.append(gain)
    return PixelOrigins(np.dstack(positions), np.minimum(np.minimum(*luma_gains), 1) ** 2 + _MIN_WEIGHT)
