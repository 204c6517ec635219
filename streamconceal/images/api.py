"""The Python API for concealing and denoising still images in arrays."""

import math
import time
from collections.abc import Sequence

import cv2
import numpy as np

from streamconceal.concealment.device_fallback import run_with_fallback
from streamconceal.concealment.job import ConcealmentJob, Planes, Reference
from streamconceal.concealment.local import LocalConcealer
from streamconceal.concealment.spatial.normalized_planes import NormalizedPlanes
from streamconceal.errors import InputError
from streamconceal.images.limits import MAX_IMAGE_PIXELS
from streamconceal.images.masks import to_loss_mask
from streamconceal.options import Method, Mode, parse_choice

FLOAT_LEVELS = 65535


def conceal(
    image: np.ndarray,
    lost: np.ndarray,
    *,
    references: Sequence[Reference] = (),
    method: str = "auto",
    mode: str = "standard",
    denoise: bool = False,
    deadline: float | None = None,
    device: str = "auto",
) -> np.ndarray:
    """Return a copy of `image` with the pixels concealed where `lost` is true.

    `image` is (height, width) or (height, width, channels), with uint8, uint16, or floats from 0 to 1. A
    second or fourth channel is alpha and is returned unchanged. Received pixels change only with `denoise`.
    `references` are neighboring frames with their times. `deadline` is a time limit in seconds.
    """
    return conceal_with_method_name(
        image,
        lost,
        references=references,
        method=method,
        mode=mode,
        denoise=denoise,
        deadline=deadline,
        device=device,
    )[0]


def conceal_with_method_name(
    image: np.ndarray,
    lost: np.ndarray,
    *,
    references: Sequence[Reference] = (),
    method: str,
    mode: str,
    denoise: bool,
    deadline: float | None,
    device: str,
) -> tuple[np.ndarray, str]:
    """Return the result of `conceal`, and the name of the method that produced it."""
    concealer = LocalConcealer(
        parse_choice(Method, method),
        parse_choice(Mode, mode),
        denoise=denoise,
        deadline=to_monotonic_deadline(deadline),
        device=device,
    )
    image_job = ImageJob(image, lost, references)
    planes, method_name, _ = concealer(image_job.job)
    return image_job.apply_result(planes, denoise=denoise), method_name


class ImageJob:
    """Validates and copies a caller's image, converts it to a `job`, and applies the job's result to the
    copy.
    """

    def __init__(self, image: np.ndarray, lost: np.ndarray, references: Sequence[Reference]) -> None:
        self._image = _validate_image(image, "the image").copy()
        self.job = _build_job(
            self._image, to_loss_mask(np.asarray(lost), self._image.shape), references, can_modify=True
        )

    def apply_result(
        self, planes: Planes, *, denoise: bool, row_offsets: Sequence[int] = (0, 0, 0)
    ) -> np.ndarray:
        """Write `planes` to the image and return it. `planes` may be row ranges starting at `row_offsets`."""
        for plane_index, (channel, concealed) in enumerate(
            zip(_get_color_channels(self._image), planes, strict=True)
        ):
            rows = slice(row_offsets[plane_index], row_offsets[plane_index] + len(concealed))
            lost, original = self.job.lost[rows], self.job.planes[plane_index][rows]
            values = concealed / FLOAT_LEVELS if self._image.dtype.kind == "f" else concealed
            np.copyto(channel[rows], values, where=lost | (original != concealed) if denoise else lost)
        return self._image


def find_outliers(image: np.ndarray, lost: np.ndarray | None = None, *, device: str = "auto") -> np.ndarray:
    """Return the value that impulse noise added to each pixel (RHA's sparse component).

    The result is float32, on the scale of `image`.
    """
    from streamconceal.concealment.spatial.networks import SpatialNetworks

    image = _validate_image(image, "the image")
    mask = np.zeros(image.shape[:2], bool) if lost is None else to_loss_mask(np.asarray(lost), image.shape)
    job = _build_job(image, mask, ())
    peak = 1 if image.dtype.kind == "f" else (1 << job.bit_depth) - 1
    sparse = np.zeros(image.shape, np.float32)

    def fill_outliers(selected_device: str) -> None:
        denoiser = SpatialNetworks(selected_device).denoiser
        for channel, (plane, plane_mask) in zip(
            _get_color_channels(sparse), NormalizedPlanes(job), strict=True
        ):
            channel[...] = peak * denoiser(plane, plane_mask, pass_count=3).outliers

    run_with_fallback(device, fill_outliers)
    return sparse


def to_monotonic_deadline(deadline: float | None) -> float | None:
    if deadline is not None and not deadline > 0:
        raise InputError(f"deadline must be a positive number of seconds, got {deadline}")
    return None if deadline is None else time.monotonic() + deadline


def _validate_image(image: object, description: str) -> np.ndarray:
    try:
        array = np.asarray(image)
    except ValueError:
        raise InputError(
            f"{description} is a {type(image).__name__} of items with different shapes: expected one array;"
            " conceal subsampled planes separately"
        ) from None
    if array.dtype not in (np.uint8, np.uint16) and array.dtype.kind != "f":
        raise InputError(
            f"{description} has the unsupported dtype {array.dtype}: expected uint8, uint16 or float"
        )
    if array.ndim not in (2, 3) or not array.size or np.atleast_3d(array).shape[2] > 4:
        raise InputError(
            f"{description} has the shape {array.shape}: expected (height, width) or (height, width, 1 to 4)"
        )
    if array.shape[0] * array.shape[1] > MAX_IMAGE_PIXELS:
        raise InputError(
            f"{description} is {array.shape[1]}x{array.shape[0]}; the limit is {MAX_IMAGE_PIXELS:,} pixels"
        )
    return array


def _get_color_channels(image: np.ndarray) -> list[np.ndarray]:
    """Return views of the channels of `image`, excluding alpha."""
    channels = np.atleast_3d(image)
    return [channels[..., plane_index] for plane_index in range(1 if channels.shape[2] < 3 else 3)]


def _build_job(
    image: np.ndarray, lost: np.ndarray, references: Sequence[Reference], *, can_modify: bool = False
) -> ConcealmentJob:
    planes = _extract_planes(image, lost, "the image", can_modify=can_modify)
    converted_references = [_convert_reference(reference, template=image) for reference in references]
    bit_depth = 8 * planes[0].itemsize
    if image.dtype == np.uint16:
        # 10-bit and 12-bit pictures use uint16 arrays, and would be almost black if normalized as 16-bit.
        max_value = max(
            int(plane.max())
            for group in (planes, *(reference.image for reference in converted_references))
            for plane in group
        )
        bit_depth = max(10, max_value.bit_length() + max_value.bit_length() % 2)
    return ConcealmentJob(planes, lost, converted_references, bit_depth)


def _convert_reference(reference: Reference, *, template: np.ndarray) -> Reference:
    if not isinstance(reference, tuple | list) or len(reference) != 2:
        raise InputError(
            f"each item of references must be a Reference(image, time), got {type(reference).__name__}"
        )
    array, reference_time = _validate_image(reference[0], "a reference"), reference[1]
    if (array.shape, array.dtype) != (template.shape, template.dtype):
        raise InputError(
            f"a reference is {array.dtype} {array.shape} but the image is {template.dtype} {template.shape}"
        )
    if not math.isfinite(reference_time) or reference_time == 0:
        raise InputError(
            f"a reference's time must be a finite, nonzero number of frames, got {reference_time}"
        )
    return Reference(_extract_planes(array, False, "a reference"), reference_time)


def _extract_planes(
    image: np.ndarray, lost: np.ndarray | bool, description: str, *, can_modify: bool = False
) -> list[np.ndarray]:
    """Return contiguous integer planes of `image`, with the `lost` pixels set to 0.

    `can_modify` allows modifying `image`, which avoids a copy of a grayscale image.
    """
    planes = _get_color_channels(image)
    if image.ndim == 3 and image.dtype.kind != "f":
        # This is faster than NumPy's strided copies. The allocator reuses a single block, which reduces page
        # faults.
        block = np.empty((len(planes), *image.shape[:2]), image.dtype)
        planes = [cv2.extractChannel(image, plane_index, plane) for plane_index, plane in enumerate(block)]
    else:
        planes = [np.ascontiguousarray(plane) if can_modify else plane.copy() for plane in planes]
    for plane in planes:
        np.copyto(plane, 0, where=lost)
    if image.dtype.kind != "f":
        return planes
    if not all(np.isfinite(plane).all() for plane in planes):
        raise InputError(f"{description} contains NaN or infinity in pixels that are not marked as lost")
    if any(plane.min() < 0 or plane.max() > 1 for plane in planes):
        raise InputError(f"{description} contains floats outside 0 to 1: scale it, or use uint8 or uint16")
    return [np.rint(plane.astype(np.float32) * FLOAT_LEVELS).astype(np.uint16) for plane in planes]
