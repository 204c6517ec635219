"""The motion network: pyramidal Lucas-Kanade flow estimation, whose updates are gated by a CNN."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from streamconceal.concealment.devices import has_bfloat16
from streamconceal.concealment.temporal.lookahead_channels import (
    CORRECTED_PICTURE_COUNT,
    LOOKAHEAD_CHANNEL_COUNT,
    VELOCITY_CHANNELS,
    LookaheadChannel,
)
from streamconceal.concealment.temporal.neural.operators import (
    blur_box,
    compress_range,
    compute_moments,
    resize_maps,
    solve_lucas_kanade,
    warp_images,
)

REFERENCE_COUNT = 3
SHAPE_MULTIPLE = 32
BLEND_CHANNEL_COUNTS = (6, 2, 3, 2)
"""The network's blend maps: candidate logits, band gains, a YCbCr offset, and the spread of the flow."""
_FEATURE_COUNT = 48
_INITIAL_GATES = (0.6, 0.0, 0.6, 0.0, 0.0, 0.0, 0.7, 0.7)
_LOOKAHEAD_UPDATE_COUNT = len(VELOCITY_CHANNELS) + CORRECTED_PICTURE_COUNT
_LOOKAHEAD_WIDTH = 32
# The range of the training examples. With a larger ratio, each stage amplifies the noise of the previous one.
_MAX_RATIO, _MAX_DISTANCE = 2, 8


class StageLayout(NamedTuple):
    factor: int
    """The downscaling factor of the images."""
    cell_size: int
    """The side of a cell of the flow, in pixels of the downscaled images."""
    width: int
    extrapolation_gate: float
    """The untrained value of the gate of `_extrapolate_flow`."""


STAGE_LAYOUTS = (
    StageLayout(16, 2, 96, 0.5),
    StageLayout(8, 2, 96, 0.8),
    StageLayout(8, 2, 96, 0.9),
    StageLayout(4, 2, 64, 0.9),
    StageLayout(4, 2, 64, 0.9),
    StageLayout(2, 2, 48, 0.8),
    StageLayout(1, 4, 48, 0.2),
)


class NetworkInput(NamedTuple):
    """A batch of YCbCr 4:4:4 pictures at the working size, whose sides are multiples of `SHAPE_MULTIPLE`."""

    target: Tensor
    valid: Tensor
    """1 where `target` was received."""
    references: Tensor
    """(batch, `REFERENCE_COUNT`, 3, height, width), nearest first. An absent one repeats the first."""
    times: Tensor
    present: Tensor
    """1 for each reference that is not absent."""
    lookahead_maps: Tensor | None = None
    """The channels of `LookaheadChannel`, with velocities in working pixels, and then a channel that is 1 if
    `corrected_lumas` are present.
    """
    corrected_lumas: Tensor | None = None


class NetworkOutput(NamedTuple):
    stage_flows: list[Tensor]
    """Per stage, the flow to each reference: (batch, `REFERENCE_COUNT` * 2, rows, columns)."""
    blend_maps: Tensor
    """The maps of `BLEND_CHANNEL_COUNTS`, at half the working size."""


class _Measurements(NamedTuple):
    """The comparisons of the target with reference 0, and of reference 0 with references 1 and 2."""

    features: Tensor
    local_updates: Tensor
    global_updates: Tensor


@torch.no_grad()
def _compare_images(
    target: Tensor, valid: Tensor, references: Tensor, warped: Tensor, cell_size: int
) -> _Measurements:
    weight = functional.pad(valid, (0, 0, 0, 0, 0, 2), value=1)
    difference = (torch.stack([target, warped[:, 0], warped[:, 0]], 1) - warped) * weight[:, :, None]
    luma_difference = difference[:, :, 0]
    moments = compute_moments(warped[:, :, 0], luma_difference, weight, cell_size)
    local_updates = solve_lucas_kanade(moments)
    global_updates = solve_lucas_kanade(moments.mean((3, 4), keepdim=True), 1e-6).expand_as(local_updates)
    static_difference = torch.cat(
        [(target[:, :1] - references[:, 0, :1]) * valid, references[:, 0, :1] - references[:, 1, :1]], 1
    )
    differences = torch.cat([difference.flatten(1, 2), luma_difference.abs(), static_difference.abs()], 1)
    detail = warped[:, 0, :1] - blur_box(warped[:, 0, :1], 3)
    features = [
        local_updates.flatten(1, 2),
        global_updates.flatten(1, 2),
        compress_range(moments[:, :2, :3].flatten(1, 2), 3e3),
        compress_range(functional.avg_pool2d(differences, cell_size), 100),
        functional.avg_pool2d(torch.cat([warped[:, 0] * 4 - 2, valid], 1), cell_size),
        compress_range(
            functional.pixel_unshuffle(torch.cat([detail, luma_difference[:, :2]], 1), cell_size), 60
        ),
    ]
    return _Measurements(torch.cat(features, 1), local_updates, global_updates)


@torch.no_grad()
def _compare_lookahead(
    inputs: NetworkInput, warped_luma: Tensor, flow: Tensor, layout: StageLayout
) -> tuple[Tensor, Tensor]:
    """Return the features of the lookahead data, and the updates of `flow` that each part of it suggests."""
    assert inputs.lookahead_maps is not None and inputs.corrected_lumas is not None
    maps = resize_maps(inputs.lookahead_maps, flow.shape[-2:], "area" if layout.factor > 2 else "bilinear")
    velocities = maps[:, : LookaheadChannel.LOST].unflatten(1, (-1, 3))
    confidences = velocities[:, :, 2:]
    suggested_flows = velocities[:, :, :2] * inputs.times[:, :1, None, None, None]
    velocity_updates = (suggested_flows - flow[:, None]) * (confidences > 0) / layout.factor
    difference = functional.avg_pool2d(inputs.corrected_lumas, layout.factor) - warped_luma
    difference = difference * maps[:, -1:, :1, :1]
    picture_updates = solve_lucas_kanade(compute_moments(warped_luma, difference, 1.0, layout.cell_size))
    updates = torch.cat([velocity_updates, picture_updates], 1)
    features = [
        compress_range(updates.square().sum(2).sqrt(), 4),
        compress_range((updates * updates.roll(1, 1)).sum(2), 4),
        compress_range(functional.avg_pool2d(difference.abs(), layout.cell_size), 100),
        confidences[:, :, 0],
        maps[:, LookaheadChannel.LOST :],
    ]
    return torch.cat(features, 1), updates


def _to_channels_last(values: Tensor) -> Tensor:
    return values.contiguous(memory_format=torch.channels_last)


class _Stage(nn.Module):
    def __init__(self, layout: StageLayout, previous_width: int) -> None:
        super().__init__()
        width = layout.width
        self.entry = nn.Conv2d(_FEATURE_COUNT + 3 * layout.cell_size**2 + previous_width, width, 1)
        self.context = nn.Linear(width, width)
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, 3, 1, step, step) for step in (1, 2, 3, 1))
        self.head = nn.Conv2d(width, 2 * REFERENCE_COUNT + len(_INITIAL_GATES), 1)
        nn.init.zeros_(self.head.weight)
        self.head.bias = nn.Parameter(torch.tensor([0.0] * 2 * REFERENCE_COUNT + list(_INITIAL_GATES)))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.entry(_to_channels_last(features))
        hidden = hidden + self.context(hidden.relu().mean((2, 3)))[..., None, None]
        for index in (0, 2):
            hidden = hidden + self.convolutions[index + 1](self.convolutions[index](hidden.relu()).relu())
        assert self.head.bias is not None
        # The bias is added in float32, because half precision would quantize the gates.
        return hidden, functional.conv2d(hidden, self.head.weight * 0.1).float() + self.head.bias[
            :, None, None
        ]


class _LookaheadStage(nn.Module):
    """Gates the updates that the lookahead data suggests. It has no effect until it is trained."""

    def __init__(self, width: int) -> None:
        super().__init__()
        feature_count = (
            2 * _LOOKAHEAD_UPDATE_COUNT
            + CORRECTED_PICTURE_COUNT
            + len(VELOCITY_CHANNELS)
            + LOOKAHEAD_CHANNEL_COUNT
            + 1
            - LookaheadChannel.LOST
        )
        self.entry = nn.Conv2d(feature_count + width, _LOOKAHEAD_WIDTH, 1)
        self.convolution = nn.Conv2d(_LOOKAHEAD_WIDTH, _LOOKAHEAD_WIDTH, 3, 1, 1)
        self.head = nn.Conv2d(_LOOKAHEAD_WIDTH, _LOOKAHEAD_UPDATE_COUNT + width, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        values = self.entry(_to_channels_last(torch.cat([features, hidden], 1))).relu()
        output = self.head(self.convolution(values).relu())
        return hidden + output[:, _LOOKAHEAD_UPDATE_COUNT:], output[:, :_LOOKAHEAD_UPDATE_COUNT].float()


def _compute_updates(output: Tensor, measurements: _Measurements, ratios: Tensor, flow: Tensor) -> Tensor:
    """Return the update of each reference's flow. `flow` is the current flow to reference 0."""
    offsets = output[:, : 2 * REFERENCE_COUNT].unflatten(1, (-1, 2))
    gates = output[:, 2 * REFERENCE_COUNT :, None]
    _, local_updates, global_updates = measurements
    extrapolated = local_updates[:, 1:] * ratios
    suggestions = [
        extrapolated,
        local_updates[:, :1],
        global_updates[:, :1],
        global_updates[:, 1:2] * ratios[:, :1],
        flow[:, None],
    ]
    common = offsets[:, :1] + (gates[:, :-2] * torch.cat(suggestions, 1)).sum(1, keepdim=True)
    return torch.cat([common, common + offsets[:, 1:] + gates[:, -2:] * local_updates[:, 1:]], 1)


def _extrapolate_flow(flows: Tensor, valid: Tensor, ratios: Tensor) -> Tensor:
    """Return the update that gives the lost region a constant speed, corrected as in the received region.

    Convolutions alone learn this slowly: the correction, such as camera shake, spans the picture.
    """
    flow, short_ratio, long_ratio = flows[:, :2], *ratios.unbind(1)
    short_term, long_term = ((flows[:, 2:].unflatten(1, (-1, 2)) - flow[:, None]) * ratios).unbind(1)
    is_extrapolation = short_ratio > 0
    extrapolated = torch.lerp(short_term, long_term, 0.3 * (is_extrapolation & (long_ratio != 0)))
    extrapolated = blur_box(extrapolated, 3) * (1 - 0.05 * is_extrapolation)
    deviation = (flow - extrapolated) * valid
    shift = deviation.mean((2, 3), keepdim=True) / (valid.mean((2, 3), keepdim=True) + 0.02)
    window_size = max(3, flow.shape[-2] // 8 | 1)
    sums = blur_box(blur_box(torch.cat([deviation - shift * valid, valid], 1), window_size), window_size)
    corrected = extrapolated + shift + sums[:, :2] / (sums[:, 2:] + 0.1)
    return (corrected - flow) * (1 - valid) * (short_ratio != 0)


class MotionNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [layout.width for layout in STAGE_LAYOUTS]
        self.stages = nn.ModuleList(map(_Stage, STAGE_LAYOUTS, [0, *widths]))
        self.lookahead_stages = nn.ModuleList(map(_LookaheadStage, widths))
        self.extrapolation_gates = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in widths)
        for parameter in self.extrapolation_gates.parameters():
            nn.init.zeros_(parameter)
        self.blend = nn.Conv2d(widths[-1], 4 * sum(BLEND_CHANNEL_COUNTS), 3, 1, 1)
        self.blend.weight.data *= 0.1

    def forward(self, inputs: NetworkInput) -> NetworkOutput:
        target, valid, references, times, present = inputs[:5]
        shape = target.shape[-2:]
        intervals = times[:, 1:] - times[:, :1] + (1 - present[:, 1:]) * 1e3
        # At constant speed, the flow to reference 0 is this multiple of the flow from it to another.
        ratios = (present[:, 1:] * times[:, :1] / intervals).clamp(-_MAX_RATIO, _MAX_RATIO)
        distance = times[:, :1].abs().clamp(max=_MAX_DISTANCE)
        scalars = torch.cat([distance.log1p(), ratios * 0.5, present[:, 1:], present[:, :1]], 1)
        ratios = ratios[..., None, None, None]
        images = torch.cat([target * valid, valid, references.flatten(1, 2)], 1)
        pyramid = {1: images}
        while (factor := max(pyramid)) < STAGE_LAYOUTS[0].factor:
            pyramid[2 * factor] = functional.avg_pool2d(pyramid[factor], 2)
        flows, hidden, stage_flows = target.new_zeros(len(target), 2 * REFERENCE_COUNT, 1, 1), None, []
        for index, layout in enumerate(STAGE_LAYOUTS):
            factor, level = layout.factor, pyramid[layout.factor]
            grid_shape = [side // layout.cell_size for side in level.shape[-2:]]
            level_references, flows = level[:, 4:].unflatten(1, (-1, 3)), resize_maps(flows, grid_shape)
            warped = warp_images(level_references, flows.detach(), shape)
            measurements = _compare_images(
                level[:, :3], (level[:, 3:4] > 0.99).float(), level_references, warped, layout.cell_size
            )
            flow, other_flows = flows[:, :2], flows[:, 2:].unflatten(1, (-1, 2))
            acceleration = ((other_flows - flow[:, None]) * ratios - flow[:, None]).flatten(1, 2)
            features = [
                measurements.features,
                compress_range(torch.cat([flow, acceleration], 1).detach(), 2 / factor),
                scalars[..., None, None].expand(-1, -1, *grid_shape),
            ]
            with _enable_half_precision(target):
                features += [] if hidden is None else [resize_maps(hidden, grid_shape)]
                hidden, output = self.stages[index](torch.cat(features, 1))
            updates = _compute_updates(output, measurements, ratios, flow / factor)
            if inputs.lookahead_maps is not None:
                lookahead_features, suggestions = _compare_lookahead(inputs, warped[:, 0, :1], flow, layout)
                with _enable_half_precision(target):
                    hidden, gates = self.lookahead_stages[index](lookahead_features, hidden)
                updates = updates + (gates[:, :, None] * suggestions).sum(1, keepdim=True)
            flows = flows + factor * updates.flatten(1, 2)
            valid_cells = (functional.avg_pool2d(level[:, 3:4], layout.cell_size) > 0.99).float()
            gate = layout.extrapolation_gate + self.extrapolation_gates[index](hidden.float())
            flows = flows + (gate * _extrapolate_flow(flows, valid_cells, ratios)).repeat(
                1, REFERENCE_COUNT, 1, 1
            )
            stage_flows.append(flows)
        assert hidden is not None
        return NetworkOutput(stage_flows, functional.pixel_shuffle(self.blend(hidden.float()), 2))


def _enable_half_precision(values: Tensor) -> torch.autocast:
    # Autocast's cache of converted weights must not outlive a CUDA graph's capture.
    is_supported = values.is_cuda and has_bfloat16(values.device)
    return torch.autocast(values.device.type, torch.bfloat16, enabled=is_supported, cache_enabled=False)
