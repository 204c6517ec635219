"""Lossless reading and writing of still image files. OpenCV handles the formats other than PNG and TIFF."""

import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from tifffile import TiffFileError

from streamconceal.errors import InputError
from streamconceal.images import png_file, tiff_file
from streamconceal.images.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from streamconceal.images.page import ImagePage, apply_orientation

JPEG_SOI_MARKER = b"\xff\xd8"
# tifffile and imagecodecs raise built-in exceptions of many types for corrupt data.
_CODEC_ERRORS = (
    cv2.error,
    struct.error,
    TiffFileError,
    zlib.error,
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def read_image(path: Path) -> list[ImagePage]:
    """Return the pages of the image file at `path`."""
    try:
        if not path.is_file():
            raise InputError(
                f"cannot read {path}: {'not a regular file' if path.exists() else 'no such file'}"
            )
        if (file_size := path.stat().st_size) > MAX_IMAGE_BYTES:
            raise InputError(f"{path} has {file_size:,} bytes, which is above the limit of 1 GiB")
        return _decode_pages(path.read_bytes())
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except NotImplementedError as error:
        raise InputError(f"cannot read {path}: {error} is not supported") from error
    except _CODEC_ERRORS as error:
        if isinstance(error, OverflowError) or "CV_IO_MAX_IMAGE" in str(error):
            raise InputError(f"{path} is too large; the limit is {MAX_IMAGE_PIXELS:,} pixels") from error
        raise InputError(f"cannot read {path}: not an image file, or corrupt") from error


def encode_image(pages: Sequence[ImagePage], target: Path) -> bytes:
    """Encode `pages` in the format of the suffix of `target`. Raise InputError if that would lose data."""
    suffix = target.suffix.lower()
    try:
        with _discard_stderr():
            if suffix in (".tif", ".tiff"):
                return tiff_file.encode_tiff(pages)
            data = (
                png_file.encode_png(pages[0]) if suffix == ".png" else _encode_with_opencv(pages[0], suffix)
            )
        if len(pages) == 1 and _is_same_image(_decode_pages(data)[0], pages[0]):
            return data
    except _CODEC_ERRORS:
        pass
    formats = ".tiff" if len(pages) > 1 or pages[0].pixels.dtype.kind == "f" else ".png or .tiff"
    raise InputError(f"the format of {target.name} cannot store this image losslessly: use {formats}")


def _is_same_image(first: ImagePage, second: ImagePage) -> bool:
    first_pixels, second_pixels = (
        apply_orientation(page.pixels, page.orientation) for page in (first, second)
    )
    return (
        first.icc_profile == second.icc_profile
        and first_pixels.dtype == second_pixels.dtype
        and np.array_equal(first_pixels, second_pixels, equal_nan=True)
    )


def _decode_pages(data: bytes) -> list[ImagePage]:
    with _discard_stderr():
        if data.startswith(png_file.SIGNATURE):
            pages = [png_file.decode_png(data)]
        elif data.startswith(tiff_file.SIGNATURES):
            pages = tiff_file.decode_tiff(data)
        else:
            pages = _decode_with_opencv(data)
    if not pages:
        raise ValueError("the file has no pages")
    return pages


def _decode_with_opencv(data: bytes) -> list[ImagePage]:
    buffer, is_jpeg = np.frombuffer(data, np.uint8), data.startswith(JPEG_SOI_MARKER)
    # Only IMREAD_UNCHANGED preserves alpha, and only the other flags apply the EXIF orientation.
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH if is_jpeg else cv2.IMREAD_UNCHANGED
    if not is_jpeg and len(cv2.imdecodemulti(buffer, flags, range=(0, 2))[1]) > 1:
        raise NotImplementedError("an animated image")
    pixels, metadata_types, metadata = cv2.imdecodeWithMetadata(buffer, flags=flags)
    if pixels is None:
        return []
    profile = dict(zip(np.ravel(metadata_types), metadata, strict=True)).get(cv2.IMAGE_METADATA_ICCP)
    return [ImagePage(pixels, b"" if profile is None else profile.tobytes())]


def _encode_with_opencv(page: ImagePage, suffix: str) -> bytes:
    pixels = apply_orientation(page.pixels, page.orientation)
    if not page.icc_profile:
        return cv2.imencode(suffix, pixels)[1].tobytes()
    profile = np.frombuffer(page.icc_profile, np.uint8)
    return cv2.imencodeWithMetadata(suffix, pixels, [cv2.IMAGE_METADATA_ICCP], [profile])[1].tobytes()


@contextmanager
def _discard_stderr() -> Iterator[None]:
    """Discard what libpng and other codecs write to file descriptor 2. Callers report the failures."""
    stderr_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(stderr_descriptor, 2)
        os.close(stderr_descriptor)
