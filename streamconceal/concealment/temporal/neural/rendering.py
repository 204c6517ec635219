"""Renders the output of the motion network: at the working size, and then the full-size detail."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from streamconceal.concealment.temporal.neural.network import (
    BLEND_CHANNEL_COUNTS,
    NetworkInput,
    NetworkOutput,
)
from streamconceal.concealment.temporal.neural.operators import (
    ALL_ROWS,
    blur_box,
    fill_spatially,
    resize_maps,
    warp_images,
)

# Misalignment decorrelates detail above the working resolution sooner than the detail that the network saw.
_DETAIL_GAIN_EXPONENT = 2


class WorkingPicture(NamedTuple):
    """The concealed picture at the working size, and the maps that produced it."""

    result: Tensor
    mixed: Tensor
    """The weighted sum of the references, before the spatial fill is added and uncertain bands attenuated."""
    flows: Tensor
    weights: Tensor
    fine_gain: Tensor
    warped: Tensor


def _mix_references(
    references: Tensor, flows: Tensor, weights: Tensor, working_shape: Sequence[int], rows: slice = ALL_ROWS
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of five candidates, and the warped ones among them.

    The candidates are the three warped references, the first warped by a second flow, and the first unwarped.
    """
    sources = torch.cat([references, references[:, :1]], 1)
    warped = warp_images(sources, flows, working_shape, "bicubic", rows)
    weights = resize_maps(weights, references.shape[-2:])[:, :, None, rows]
    return (weights[:, :-1] * warped).sum(1) + weights[:, -1] * references[:, 0, :, rows], warped


def render_working_picture(inputs: NetworkInput, output: NetworkOutput) -> WorkingPicture:
    shape, flows = inputs.target.shape[-2:], output.stage_flows[-1]
    logits, gains, offset, spread = output.blend_maps.split(list(BLEND_CHANNEL_COUNTS), 1)
    flows = torch.cat([flows, 0.9 * flows[:, :2] - functional.avg_pool2d(spread, 2)], 1)
    weights = torch.cat([logits[:, :1] + 3, logits[:, 1:]], 1).softmax(1)
    mixed, warped = _mix_references(inputs.references, flows, weights[:, :-1], shape)
    blended = mixed + resize_maps(weights[:, -1:], shape) * fill_spatially(inputs.target, inputs.valid)
    middle = blur_box(functional.avg_pool2d(blended, 2), 3)
    coarse = blur_box(blur_box(middle, 5), 5)
    fine_gain, middle_gain = (1.1 * (gains + 2.3).sigmoid()).split(1, 1)
    low_bands = coarse + middle_gain * (middle - coarse) + 0.02 * offset
    fine_band = blended - resize_maps(middle, shape)
    result = resize_maps(low_bands, shape) + resize_maps(fine_gain, shape) * fine_band
    return WorkingPicture(result, mixed, flows, weights[:, :-1], fine_gain, warped)


def render_rows(
    picture: WorkingPicture, channels: slice, references: Tensor, rows: slice, peak_value: int
) -> Tensor:
    """Return `rows` of the planes `channels`, at the size of `references`.

    `references` is (batch, 3, planes * fields, height, width). Each field is warped separately. Its values
    and those of the result range up to `peak_value`.
    """
    shape = references.shape[-2:]
    mixed, _ = _mix_references(references, picture.flows, picture.weights, picture.result.shape[-2:], rows)
    result, coarse_mixed, gain = (
        resize_maps(values, shape)[:, :, None, rows]
        for values in (
            picture.result[:, channels] * peak_value,
            picture.mixed[:, channels] * peak_value,
            picture.fine_gain.clamp(max=1) ** _DETAIL_GAIN_EXPONENT,
        )
    )
    return (result + gain * (mixed.unflatten(1, (result.shape[1], -1)) - coarse_mixed)).flatten(1, 2)
