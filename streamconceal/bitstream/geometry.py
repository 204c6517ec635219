"""The picture size, and the coding order of the picture's 16x16 blocks."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from streamconceal.bitstream.bits import BitstreamError, PictureTooLargeError

BLOCK_SIZE = 16
MAX_PIXELS = 8192 * 4352
MAX_DIMENSION = 16384


@dataclass(frozen=True, slots=True)
class Geometry:
    width: int
    height: int
    """The coded height in luma pixels, before cropping."""
    crop: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The left, right, top and bottom cropping, in luma pixels."""
    ctb_size: int = BLOCK_SIZE
    """The HEVC coding tree block (CTB) size. CTBs are coded in raster order, and their blocks in Z order."""
    tile_boundaries: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    """The CTB columns and CTB rows at which HEVC tiles start, except 0."""

    def __post_init__(self) -> None:
        left, right, top, bottom = self.crop
        if left + right >= self.width or top + bottom >= self.height:
            raise BitstreamError(
                f"the picture size {self.width}x{self.height} is empty after cropping by {self.crop}"
            )
        if self.width * self.height > MAX_PIXELS or max(self.width, self.height) > MAX_DIMENSION:
            raise PictureTooLargeError(
                f"the picture size {self.width}x{self.height} is above the limit of 8192x4352 in area"
                f" and {MAX_DIMENSION} per dimension"
            )

    @property
    def column_count(self) -> int:
        return -(-self.width // BLOCK_SIZE)

    @property
    def row_count(self) -> int:
        return -(-self.height // BLOCK_SIZE)


@lru_cache(maxsize=16)
def compute_coding_order(
    geometry: Geometry, *, is_field: bool = False, is_mbaff_frame: bool = False
) -> np.ndarray:
    """Return the coding order index of each block. Both macroblocks of an MBAFF pair have the same index."""
    row, column = np.indices((geometry.row_count // (1 + is_field), geometry.column_count))
    if is_mbaff_frame:
        return row // 2 * geometry.column_count + column
    blocks_per_ctb = geometry.ctb_size // BLOCK_SIZE
    ctb_row, ctb_column = np.indices(
        (-(-row.shape[0] // blocks_per_ctb), -(-geometry.column_count // blocks_per_ctb))
    )
    tile_column = np.searchsorted(geometry.tile_boundaries[0], ctb_column, side="right")
    tile_row = np.searchsorted(geometry.tile_boundaries[1], ctb_row, side="right")
    tile_scan = np.lexsort([key.ravel() for key in (ctb_column, ctb_row, tile_column, tile_row)])
    ctb_address = np.argsort(tile_scan).reshape(ctb_row.shape)[
        row // blocks_per_ctb, column // blocks_per_ctb
    ]
    x, y = column % blocks_per_ctb, row % blocks_per_ctb
    return ctb_address * blocks_per_ctb * blocks_per_ctb + (
        (x & 1) | (y & 1) << 1 | (x & 2) << 1 | (y & 2) << 2
    )
