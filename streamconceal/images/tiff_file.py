"""Reading and writing of TIFF files with all their pages, alpha channels and descriptive tags."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from streamconceal.images.limits import check_pixel_count
from streamconceal.images.page import EXIF_ORIENTATION_TAG, ImagePage, apply_orientation, swap_red_and_blue

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# These tags describe the pixel layout, are file offsets, or are written from other arguments.
_UNCOPIED_TAGS = {
    EXIF_ORIENTATION_TAG,
    270,
    280,
    281,
    282,
    283,
    292,
    293,
    296,
    305,
    320,
    347,
    529,
    530,
    531,
    532,
    34675,
}


def decode_tiff(data: bytes) -> list[ImagePage]:
    with tifffile.TiffFile(BytesIO(data)) as file:
        pages = [page.aspage() for page in file.pages]
        check_pixel_count(sum(page.imagewidth * page.imagelength for page in pages), 1)
        return [_decode_page(page) for page in pages]


def _decode_page(page: tifffile.TiffPage) -> ImagePage:
    is_jpeg_color = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    # The first four are min-is-white, min-is-black, RGB and palette.
    if page.photometric > PHOTOMETRIC.PALETTE and not is_jpeg_color:
        color_space = PHOTOMETRIC(page.photometric).name.replace("SEPARATED", "CMYK")
        raise NotImplementedError(f"TIFF in the color space {color_space}")
    pixels = page.asarray()
    if page.axes.startswith("S"):
        pixels = np.moveaxis(pixels, 0, -1)
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        pixels = page.colormap.T[pixels.astype(np.intp)]
    elif page.bitspersample < 8:
        pixels = pixels.astype(np.uint8) * (255 // ((1 << page.bitspersample) - 1))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        gray = np.atleast_3d(pixels)[..., 0]
        gray[...] = 1 - gray if gray.dtype.kind == "f" else ~gray
    orientation = page.tags.valueof(EXIF_ORIENTATION_TAG, 1)
    return ImagePage(
        apply_orientation(swap_red_and_blue(pixels), orientation),
        page.iccprofile or b"",
        tiff_options=_collect_write_options(page, is_transposed=orientation > 4),
    )


def _collect_write_options(page: tifffile.TiffPage, *, is_transposed: bool) -> dict[str, Any]:
    options: dict[str, Any] = {
        "description": page.description.encode() or None,
        "software": page.software.encode() or False,
        "extrasamples": page.extrasamples or None,
        "extratags": [
            tag.astuple()
            for tag in page.tags.values()
            if tag.code not in _UNCOPIED_TAGS and tag.code not in tifffile.TIFF.TAG_FILTERED
        ],
    }
    resolution = [page.tags.valueof(name) for name in ("XResolution", "YResolution")]
    if all(value and all(value) for value in resolution):
        options["resolution"] = resolution[::-1] if is_transposed else resolution
        options["resolutionunit"] = page.resolutionunit
    return options


def encode_tiff(pages: Sequence[ImagePage]) -> bytes:
    with BytesIO() as buffer:
        with tifffile.TiffWriter(buffer) as writer:
            for page in pages:
                channel_count = np.atleast_3d(page.pixels).shape[2]
                alpha_options: dict[str, Any] = (
                    {"extrasamples": ["unassalpha"]} if channel_count in (2, 4) else {}
                )
                writer.write(
                    swap_red_and_blue(apply_orientation(page.pixels, page.orientation)),
                    photometric="rgb" if channel_count >= 3 else "minisblack",
                    planarconfig="contig" if channel_count > 1 else None,
                    compression="lzw",
                    iccprofile=page.icc_profile or None,
                    metadata=None,
                    **(alpha_options | page.tiff_options),
                )
        return buffer.getvalue()
