"""Dense optical flow: estimation, composition, inversion and warping.

A flow is an array of (x, y) displacements from each pixel of one picture to its position in another.
"""

import cv2
import numpy as np

from streamconceal.concealment.smooth_fill import multiply_channels

# Flow is estimated on about this many pixels, so that its cost is independent of the picture size.
_WORKING_PIXELS = 112_000
_COARSE_PIXELS, HD_PIXELS = 32_000, 1440 * 1080
_MIN_SIDE = 32
# In smaller pictures, half the size loses too much detail for the patch search.
_MIN_PIXELS_FOR_HALF_SIZE_SEARCH = 64_000
_SMOOTHING_SIGMA, _BRIGHTNESS_FILTER_SIZE = 0.8, 9
_WINDOW_SIGMA, _UPDATE_DAMPING = 1.3, 1
RELATIVE_LINEAR = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
RELATIVE_CUBIC = cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP


def compute_working_shape(
    shape: tuple[int, ...], *, merge_fields: bool, coarse: bool = False
) -> tuple[int, int]:
    """Return the (rows, columns) at which to estimate motion in a picture of `shape`.

    `merge_fields` forces a downscaling factor of at least 2. `coarse` trades accuracy for speed in HD.
    """
    pixels = shape[0] * shape[1]
    target_pixels = _COARSE_PIXELS if coarse and pixels >= HD_PIXELS else _WORKING_PIXELS
    factor = max(1 + merge_fields, round((pixels / target_pixels) ** 0.5))
    return max(shape[0] // factor, _MIN_SIDE), max(shape[1] // factor, _MIN_SIDE)


def compute_half_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return max(shape[0] // 2, _MIN_SIDE), max(shape[1] // 2, _MIN_SIDE)


def compute_flow_scale(shape: tuple[int, ...], base: tuple[int, ...]) -> np.ndarray:
    """Return the (x, y) factors that convert a flow at shape `base` to a flow at `shape`."""
    return np.array([shape[1] / base[1], shape[0] / base[0]], np.float32)


def estimate_flow(
    picture: np.ndarray, other: np.ndarray, initial_flow: np.ndarray | None = None
) -> np.ndarray:
    """Return the flow from `picture` to `other`, which are 8-bit.

    The patch search at the finest scale takes three quarters of DIS's time. One dense Lucas-Kanade step is
    about as accurate there, at a fraction of the cost.
    """
    searches_at_half_size = picture.size >= _MIN_PIXELS_FOR_HALF_SIZE_SEARCH
    estimator = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_FAST)
    estimator.setFinestScale(int(searches_at_half_size))
    estimator.setVariationalRefinementIterations(0)
    flow = np.zeros((*picture.shape, 2), np.float32) if initial_flow is None else initial_flow.copy()
    flow = estimator.calc(picture, other, flow)
    if searches_at_half_size:
        flow += _compute_flow_update(picture, other, flow)
    return flow


def _compute_flow_update(picture: np.ndarray, other: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return the Lucas-Kanade step that refines `flow`, limited to one pixel per axis."""
    # Without smoothing and bicubic interpolation, fine texture biases the step.
    picture, other = (
        cv2.GaussianBlur(image.astype(np.float32), (3, 3), _SMOOTHING_SIGMA) for image in (picture, other)
    )
    aligned = cv2.remap(other, flow, None, RELATIVE_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    total, difference = picture + aligned, picture - aligned
    difference -= cv2.blur(difference, (_BRIGHTNESS_FILTER_SIZE, _BRIGHTNESS_FILTER_SIZE))
    dx, dy = (cv2.Sobel(total, cv2.CV_32F, 1 - axis, axis, ksize=1, scale=0.25) for axis in (0, 1))
    rows, columns = picture.shape
    xx, xy, yy, xt, yt = (
        blur_gaussian(cv2.resize(first * second, (columns // 2, rows // 2)), _WINDOW_SIGMA)
        for first, second in ((dx, dx), (dx, dy), (dy, dy), (dx, difference), (dy, difference))
    )
    xx += _UPDATE_DAMPING
    yy += _UPDATE_DAMPING
    determinant = xx * yy - xy * xy
    update = cv2.merge([(yy * xt - xy * yt) / determinant, (xx * yt - xy * xt) / determinant])
    return cv2.resize(update.clip(-1, 1), (columns, rows))


def warp(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    return cv2.remap(image, flow, None, RELATIVE_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def warp_with_zero_border(maps: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Warp `maps`, which may have any number of channels. Samples from outside the picture are 0."""
    return np.dstack([cv2.remap(channel, flow, None, RELATIVE_LINEAR) for channel in cv2.split(maps)])


def combine_flows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the composition of two flows: `first`, followed by `second`."""
    return first + warp(second, first)


def invert_flow(flow: np.ndarray) -> np.ndarray:
    """Return the approximate inverse of `flow`, by fixed-point iteration."""
    inverse = -flow
    for _ in range(2):
        inverse = -warp(flow, inverse)
    return inverse


def compute_magnitude(flow: np.ndarray) -> np.ndarray:
    # The least significant bit of cv2.magnitude is nondeterministic.
    dx, dy = cv2.split(flow)
    return np.sqrt(dx * dx + dy * dy)


def blur_gaussian(values: np.ndarray, sigma: float) -> np.ndarray:
    kernel_size = 2 * int(2.5 * sigma + 0.5) + 1
    return cv2.GaussianBlur(values, (kernel_size, kernel_size), sigma) if kernel_size > 1 else values


def compute_local_mad(picture: np.ndarray, other: np.ndarray, filter_size: int) -> np.ndarray:
    """Return the mean absolute difference (MAD) in a box of side `filter_size` around each pixel."""
    return cv2.boxFilter(cv2.absdiff(picture, other), cv2.CV_32F, (filter_size, filter_size))


def measure_texture(picture: np.ndarray, filter_size: int) -> np.ndarray:
    return compute_local_mad(picture, cv2.blur(picture, (filter_size, filter_size)), filter_size)


def estimate_gated_flow(
    picture: np.ndarray, other: np.ndarray, filter_size: int, initial_flow: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flow, zeroed where it does not reduce the error, and `other` warped by the ungated flow.

    Gating is needed because flow spreads from moving objects into static ones, such as logos.
    """
    flow = estimate_flow(picture, other, initial_flow)
    aligned = warp(other, flow)
    warped_error, static_error = (
        compute_local_mad(picture, image, filter_size) for image in (aligned, other)
    )
    gate = np.clip((1.05 * static_error - warped_error) / (0.15 * static_error + 0.05), 0, 1)
    return multiply_channels(flow, gate), aligned
