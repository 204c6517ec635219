"""Size limits for still images. The CLI reads them before it imports OpenCV."""

MAX_IMAGE_PIXELS = 1 << 26
"""The limit for one array, and for all pages of a file together."""
MAX_IMAGE_BYTES = 1 << 30


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise OverflowError(f"{width * height:,} pixels")
