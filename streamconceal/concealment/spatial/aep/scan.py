"""The AE-P scan order: by support credibility, with ties broken by reconstruction credibility.

The paper fills one pixel at a time. Here each round fills every pixel that is a local maximum, so that the
network and the search process batches.
"""

from collections.abc import Callable

import cv2
import numpy as np

from streamconceal.concealment.spatial.aep.settings import AepSettings
from streamconceal.concealment.spatial.aep.templates import PaddedPlane, get_support_credibility

EstimateCallback = Callable[[np.ndarray, np.ndarray], np.ndarray]


class PixelScan:
    """Fills the `fill_mask` pixels of `padded_plane`. Pixels that match no template keep the guide value."""

    def __init__(
        self,
        padded_plane: PaddedPlane,
        fill_mask: np.ndarray,
        estimate: EstimateCallback,
        settings: AepSettings,
    ) -> None:
        self._padded_plane, self._estimate, self._settings = padded_plane, estimate, settings
        self._flat_indices = padded_plane.get_flat_indices(fill_mask)
        self._pending = np.arange(len(self._flat_indices))
        # A complete support area never changes, so its estimate is cached.
        self._estimates = np.zeros((len(self._flat_indices), 8, 3), np.float32)
        self._is_estimated = np.zeros((len(self._flat_indices), 8), bool)

    def fill_round(self) -> np.ndarray:
        """Fill the next pixels and return their flat indices. The result is empty when the scan ends."""
        pixels, matched = self._find_fill_front()
        if not len(pixels):
            return pixels
        if self._settings.ordered_scan:
            is_maximum = self._find_local_maxima(pixels, get_support_credibility(matched))
            pixels, matched = pixels[is_maximum], matched[is_maximum]
        values, credibility = self._estimate_pixels(pixels, matched)
        if self._settings.ordered_scan:
            is_maximum = self._find_local_maxima(pixels, credibility)
            pixels, values = pixels[is_maximum], values[is_maximum]
        flat_indices = self._flat_indices[pixels]
        self._padded_plane.write_pixels(flat_indices, values)
        return flat_indices

    def _find_fill_front(self) -> tuple[np.ndarray, np.ndarray]:
        available = self._padded_plane.available
        self._pending = self._pending[available.take(self._flat_indices[self._pending]) == 0]
        dilated_mask = cv2.dilate(available, np.ones((3, 3), np.uint8))
        pixels = self._pending[dilated_mask.take(self._flat_indices[self._pending]) > 0]
        matched = self._padded_plane.match_templates(self._flat_indices[pixels])
        supported = get_support_credibility(matched) > 0
        return pixels[supported], matched[supported]

    def _find_local_maxima(self, pixels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        flat_indices, filter_size = self._flat_indices[pixels], 2 * self._settings.spacing + 1
        score_map = np.zeros(self._padded_plane.values.shape, scores.dtype)
        score_map.put(flat_indices, scores)
        local_maxima = cv2.dilate(score_map, np.ones((filter_size, filter_size), np.uint8))
        return scores >= local_maxima.take(flat_indices)

    def _estimate_pixels(self, pixels: np.ndarray, matched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the average over support areas (the paper's formula 4), and its credibility (formula 15)."""
        pixel_indices, templates = np.nonzero(matched & ~self._is_estimated[pixels])
        if len(pixel_indices):
            new_entries = pixels[pixel_indices], templates
            self._estimates[new_entries] = self._estimate(
                *self._padded_plane.read_templates(self._flat_indices[new_entries[0]], templates)
            )
            self._is_estimated[new_entries] = True
        value, mean, variance = self._estimates[pixels].transpose(2, 0, 1)
        template_weights = matched / matched.sum(1, keepdims=True, dtype=np.float32)
        average = (template_weights * value).sum(1)
        deviation = (template_weights * np.sqrt((average[:, None] - mean) ** 2 + variance)).sum(1)
        guide = self._padded_plane.values.take(self._flat_indices[pixels])
        blended = average + self._settings.guide_weight * (guide - average)
        return blended.clip(0, 1), 1 / (deviation + 1e-6)
