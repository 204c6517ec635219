"""One page of an image file: its pixels, and the metadata that the output must retain."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

EXIF_ORIENTATION_TAG = 274


@dataclass(frozen=True)
class ImagePage:
    pixels: np.ndarray
    """Gray or BGR samples, with alpha as a second or fourth channel."""
    icc_profile: bytes = b""
    orientation: int = 1
    """The EXIF orientation, 1 to 8, that a viewer still has to apply to `pixels`."""
    png_chunks: list[bytes] = field(default_factory=list)
    """The ancillary chunks of a PNG input, for a PNG output."""
    tiff_options: dict[str, Any] = field(default_factory=dict)
    """The tags of a TIFF input as arguments of `TiffWriter.write`, for a TIFF output."""


def swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        return pixels
    return pixels[..., [2, 1, 0, *range(3, pixels.shape[2])]]


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return `pixels` as a viewer displays them under the EXIF `orientation`."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_step, ::column_step])
