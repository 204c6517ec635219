"""Image operators of the motion network. They have no parameters.

Images are (batch, channels, height, width) in [0, 1]. A flow gives, for each pixel of the damaged picture,
its (x, y) offset in a reference, in working pixels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

ALL_ROWS = slice(None)


def resize_maps(values: Tensor, shape: Sequence[int], mode: str = "bilinear") -> Tensor:
    if values.shape[-2:] == tuple(shape):
        return values
    return functional.interpolate(values, tuple(shape), mode=mode)


def blur_box(values: Tensor, size: int) -> Tensor:
    return functional.avg_pool2d(values, size, 1, size // 2, count_include_pad=False)


def compress_range(values: Tensor, gain: float) -> Tensor:
    return torch.asinh(values * gain) * 0.5


def warp_images(
    images: Tensor,
    flows: Tensor,
    working_shape: Sequence[int],
    mode: str = "bilinear",
    rows: slice = ALL_ROWS,
) -> Tensor:
    """Return `rows` of the warped `images`, (batch, count, channels, height, width). Each has one flow."""
    height, width = images.shape[-2:]
    flows = resize_maps(flows, (height, width)).reshape(-1, 2, height, width)[:, :, rows]
    x, y = (
        torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device) for size in (width, height)
    )
    grid = torch.stack(
        [x + flows[:, 0] * (2 / working_shape[1]), y[rows, None] + flows[:, 1] * (2 / working_shape[0])], -1
    )
    warped = functional.grid_sample(images.flatten(0, 1), grid, mode, "border", align_corners=False)
    return warped.unflatten(0, images.shape[:2])


def compute_moments(luma: Tensor, difference: Tensor, weight: Tensor | float, cell_size: int) -> Tensor:
    """Return five Lucas-Kanade sums per cell and channel. `difference` is the target minus `luma`."""
    padded = functional.pad(luma + 0.5 * difference, (1, 1, 1, 1), "replicate")
    dx = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) * 0.5 * weight
    dy = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) * 0.5 * weight
    products = torch.stack([dx * dx, dy * dy, dx * dy, dx * difference, dy * difference], 2).flatten(1, 2)
    return functional.avg_pool2d(functional.avg_pool2d(products, cell_size), 3, 1, 1).unflatten(1, (-1, 5))


def solve_lucas_kanade(moments: Tensor, regularization: float = 1e-5) -> Tensor:
    """Return the flow update that minimizes the linearized error, limited to two pixels."""
    xx, yy, xy, xd, yd = moments.unbind(2)
    xx, yy = xx + regularization, yy + regularization
    update = torch.stack([yy * xd - xy * yd, xx * yd - xy * xd], 2) / (xx * yy - xy * xy)[:, :, None]
    return update.clamp(-2, 2)


def fill_spatially(image: Tensor, valid: Tensor) -> Tensor:
    """Return the push-pull interpolation of the `valid` pixels of `image`."""
    levels = [torch.cat([image * valid, valid], 1)]
    for _ in range(5):
        levels.append(functional.avg_pool2d(levels[-1], 2, ceil_mode=True))
    means = levels[-1].mean((2, 3), keepdim=True)
    result = (means[:, :-1] + 5e-5) / (means[:, -1:] + 1e-4)
    for level in reversed(levels):
        result = level[:, :-1] + (1 - level[:, -1:]) * resize_maps(result, level.shape[-2:])
    return result
