"""Repair of every page of an image file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from streamconceal.errors import InputError
from streamconceal.images.file_io import encode_image, read_image
from streamconceal.images.masks import check_mask_polarity, to_loss_mask
from streamconceal.images.page import ImagePage

_FORMAT_PROBE_SIZE = 256


class PageConcealer(Protocol):
    def __call__(
        self, image: np.ndarray, lost: np.ndarray, *, deadline: float | None
    ) -> tuple[np.ndarray, str]: ...


def repair_image_file(
    source: Path,
    mask: Path | None,
    target: Path,
    conceal: PageConcealer,
    deadline: float | None,
    on_warning: Callable[[str], None],
) -> tuple[bytes, list[str]]:
    """Return `source`, repaired and encoded in the format of `target`, and the names of the methods used."""
    pages = read_image(source)
    loss_masks = _read_loss_masks(mask, pages)
    warnings = (check_mask_polarity(lost, page.pixels) for page, lost in zip(pages, loss_masks, strict=True))
    if warning := next(filter(None, warnings), None):
        on_warning(warning)
    # Reject a lossy output format before the repair starts.
    encode_image(
        [replace(page, pixels=page.pixels[:_FORMAT_PROBE_SIZE, :_FORMAT_PROBE_SIZE]) for page in pages],
        target,
    )
    repaired_pages = []
    method_names: list[str] = []
    for page, lost in zip(pages, loss_masks, strict=True):
        pixels, method_name = conceal(page.pixels, lost, deadline=deadline and deadline / len(pages))
        repaired_pages.append(replace(page, pixels=pixels))
        if method_name not in ("none", *method_names):
            method_names.append(method_name)
    return encode_image(repaired_pages, target), method_names


def _read_loss_masks(mask: Path | None, pages: list[ImagePage]) -> list[np.ndarray]:
    """Return one mask per page. A mask file with a single page applies to every page of its size."""
    if mask is None:
        return [np.zeros(page.pixels.shape[:2], bool) for page in pages]
    masks = [page.pixels for page in read_image(mask)]
    if len(masks) == 1:
        # Pages of other sizes, such as thumbnails, are copied.
        masks += [
            masks[0] if page.pixels.shape[:2] == masks[0].shape[:2] else np.zeros(page.pixels.shape[:2], bool)
            for page in pages[1:]
        ]
    if len(masks) != len(pages):
        raise InputError(f"{mask} has {len(masks)} pages: expected 1, or the image's {len(pages)}")
    return [to_loss_mask(pixels, page.pixels.shape) for pixels, page in zip(masks, pages, strict=True)]
