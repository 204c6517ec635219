"""The eight templates: rotations and flips of a 7x7 support area with the lost pixel next to a corner.

Every template lists its pixels in the canonical order, so reading a template normalizes the orientation.
"""

from itertools import product

import cv2
import numpy as np

SUPPORT_SIDE = 7
SUPPORT_SIZE = SUPPORT_SIDE * SUPPORT_SIDE
PADDING = SUPPORT_SIDE

_SQUARE = list(product(range(SUPPORT_SIDE), range(1, SUPPORT_SIDE + 1)))
_ADJACENT = [(-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0)]
_CANONICAL_OFFSETS = np.array([*_SQUARE, *_ADJACENT, (0, 0)])

OFFSETS = np.stack(
    [
        _CANONICAL_OFFSETS[:, ::axis_order] * signs
        for axis_order in (1, -1)
        for signs in product((1, -1), repeat=2)
    ]
)
"""Offsets by (template, pixel, row or column): the support area, the other adjacent pixels, the lost pixel.
"""


def _compute_union_size(template_bits: int) -> int:
    matched = [template for template in range(8) if template_bits >> template & 1]
    return len(np.unique(OFFSETS[matched, :SUPPORT_SIZE].reshape(-1, 2), axis=0))


_UNION_SIZES = np.array([_compute_union_size(template_bits) for template_bits in range(256)], np.uint8)


def get_support_credibility(matched: np.ndarray) -> np.ndarray:
    """Return the number of distinct pixels that the `matched` templates, of shape (pixels, 8), cover."""
    return _UNION_SIZES[np.packbits(matched, bitorder="little")]


class PaddedPlane:
    """A plane with padding that is never available. Flat indices refer to the padded array."""

    def __init__(self, plane: np.ndarray, lost: np.ndarray) -> None:
        self.values = np.pad(plane.astype(np.float32), PADDING)
        self.available = np.pad(~lost, PADDING).astype(np.uint8)
        self._flat_offsets = OFFSETS @ (self.values.shape[1], 1)

    @property
    def plane(self) -> np.ndarray:
        return self.values[PADDING:-PADDING, PADDING:-PADDING]

    def get_flat_indices(self, mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.pad(mask, PADDING))

    def match_templates(self, flat_indices: np.ndarray) -> np.ndarray:
        """Return (pixels, 8) booleans: whether each template's support area is completely available."""
        centers = flat_indices[:, None] + self._flat_offsets[:, SUPPORT_SIZE // 2]
        return self._find_complete_windows(SUPPORT_SIDE).take(centers) > 0

    def read_templates(
        self, flat_indices: np.ndarray, templates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel values under each template, and the availability of the adjacent pixels."""
        pixels = flat_indices[:, None] + self._flat_offsets[templates]
        return self.values.take(pixels), self.available.take(pixels[:, SUPPORT_SIZE:-1])

    def write_pixels(self, flat_indices: np.ndarray, values: np.ndarray) -> None:
        self.values.put(flat_indices, values)
        self.available.put(flat_indices, 1)

    def draw_samples(self, max_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return up to `max_count` completely available templates, in random order."""
        flat_indices = np.flatnonzero(self._find_complete_windows(3))
        matches = np.flatnonzero(self.match_templates(flat_indices))
        pixel_indices, templates = np.divmod(
            rng.choice(matches, min(max_count, len(matches)), replace=False), 8
        )
        return self.read_templates(flat_indices[pixel_indices], templates)[0]

    def _find_complete_windows(self, filter_size: int) -> np.ndarray:
        return cv2.erode(self.available, np.ones((filter_size, filter_size), np.uint8))
