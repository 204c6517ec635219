"""The U-Net that predicts lost pixels from their neighborhood."""

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDE = 8
"""The total downsampling factor. Picture dimensions must be multiples of it."""


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.second.weight.data *= 0.3

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features).relu_())


def _build_stage(width: int, block_count: int) -> nn.Sequential:
    return nn.Sequential(*(ResidualBlock(width) for _ in range(block_count)))


def _build_upsampler(input_channels: int, output_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(input_channels, 4 * output_channels, 1), nn.PixelShuffle(2))


def _upscale_to_match(coarse: Tensor, template: Tensor) -> Tensor:
    return functional.interpolate(coarse, template.shape[-2:], mode="bilinear")


def fill_push_pull(picture: Tensor, known: Tensor) -> Tensor:
    """Fill a batch by push-pull interpolation where `known` is 0, on the device of `picture`."""
    if max(picture.shape[-2:]) == 1:
        return torch.where(known > 0, picture, 0.5)
    weight = functional.avg_pool2d(known, 3, 2, 1)
    coarse = functional.avg_pool2d(picture * known, 3, 2, 1) / weight.clamp_min(1e-6)
    upscaled = _upscale_to_match(fill_push_pull(coarse, (2 * weight).clamp_max(1)), picture)
    return torch.lerp(upscaled, picture, known)


def compute_local_mean(picture: Tensor, filter_size: int) -> Tensor:
    coarse = functional.avg_pool2d(picture, STRIDE, ceil_mode=True)
    return _upscale_to_match(
        functional.avg_pool2d(coarse, filter_size, 1, filter_size // 2, count_include_pad=False), picture
    )


class UNet(nn.Module):
    """Refines a smooth fill. Pictures are (batch, channels, height, width), from 0 to 1."""

    def __init__(self, channels: int = 1, widths: tuple[int, int, int] = (32, 64, 96)) -> None:
        super().__init__()
        half, quarter, eighth = widths
        self.to_half = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(4 * channels + 4, half, 3, padding=1))
        self.encode_half = _build_stage(half, 1)
        self.encode_quarter = nn.Sequential(nn.Conv2d(half, quarter, 2, 2), _build_stage(quarter, 2))
        self.middle = nn.Sequential(
            nn.Conv2d(quarter, eighth, 2, 2), _build_stage(eighth, 4), _build_upsampler(eighth, quarter)
        )
        self.decode_quarter = nn.Sequential(_build_stage(quarter, 2), _build_upsampler(quarter, half))
        self.decode_half = _build_stage(half, 1)
        self.to_pixels = nn.Conv2d(half, 4 * channels, 3, padding=1)
        nn.init.zeros_(self.to_pixels.weight)

    def forward(self, picture: Tensor, known: Tensor) -> Tensor:
        smooth = fill_push_pull(picture, known)
        # Normalizing local brightness and contrast lets the same filters work in dark and bright regions.
        detail = smooth - compute_local_mean(smooth, 3)
        contrast = (compute_local_mean(detail.square().mean(1, keepdim=True), 5) + 1e-4).sqrt()
        inputs = torch.cat([detail / contrast, 1 - known], 1).contiguous(memory_format=torch.channels_last)
        half = self.encode_half(self.to_half(inputs))
        quarter = self.encode_quarter(half)
        half = self.decode_half(half + self.decode_quarter(quarter + self.middle(quarter)))
        return smooth + contrast * functional.pixel_shuffle(self.to_pixels(half), 2)
