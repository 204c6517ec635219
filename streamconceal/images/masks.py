"""Converts masks in common image representations to boolean loss masks."""

import numpy as np

from streamconceal.errors import InputError

_HINT = "make lost pixels white and the rest black"


def to_loss_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `mask` as booleans for an image of `shape`. Bright pixels, of any scale and color, are lost."""
    if mask.dtype.kind not in "buif":
        raise InputError(f"the mask has the unsupported dtype {mask.dtype}: expected bool, integer or float")
    if mask.ndim not in (2, 3) or (mask.ndim == 3 and not 1 <= mask.shape[2] <= 4):
        raise InputError(
            f"the mask has the shape {mask.shape}: expected (height, width) or (height, width, 1 to 4)"
        )
    if mask.shape[:2] != shape[:2]:
        raise InputError(
            f"the mask is {mask.shape[1]}x{mask.shape[0]} but the image is {shape[1]}x{shape[0]}"
        )
    if mask.dtype == bool and mask.ndim == 2:
        return mask
    if not np.isfinite(mask).all() or mask.min() < 0:
        raise InputError(f"the mask contains NaN, infinity or negative values: {_HINT}")
    channels = np.atleast_3d(mask)
    if channels.shape[2] in (1, 3):
        return _find_bright_pixels(channels)
    lost, alpha = _find_bright_pixels(channels[..., :-1]), channels[..., -1:]
    if not _is_uniform(alpha) and (lost != _find_bright_pixels(alpha)).any():
        raise InputError(
            f"the mask is ambiguous: either its transparent or its opaque pixels could mark the loss; {_HINT}"
        )
    return lost


def check_mask_polarity(lost: np.ndarray, image: np.ndarray) -> str | None:
    """Return a warning if `lost` is probably inverted. Raise InputError if a repair would erase `image`."""
    lost_fraction = lost.mean()
    if not 0.5 < lost_fraction < 1:
        return None
    message = f"the mask marks {lost_fraction:.0%} of the image as lost, so it is probably inverted"
    pixels = np.atleast_3d(image)
    if _is_uniform(pixels[None, ~lost]) and not _is_uniform(pixels[None, lost]):
        raise InputError(f"{message}, and all other pixels have one color; {_HINT}")
    # A decoder or an editor usually leaves lost pixels in one color, which confirms the mask.
    return None if _is_uniform(pixels[None, lost]) else f"{message}; {_HINT}"


def _is_uniform(channels: np.ndarray) -> bool:
    return bool((channels == channels[0, 0]).all())


def _find_bright_pixels(channels: np.ndarray) -> np.ndarray:
    level = channels.max(2)
    if _is_uniform(channels):
        return level > 0
    max_level = float(level.max())
    dark, bright = level < max_level / 4, level > max_level * 3 / 4
    # Antialiasing and JPEG ringing produce few intermediate values; a photo or a label map has many.
    if not dark.any() or np.count_nonzero(~dark & ~bright) > 0.75 * np.count_nonzero(bright):
        raise InputError(f"the mask is ambiguous: it is not a single color on black; {_HINT}")
    return level > max_level / 2
