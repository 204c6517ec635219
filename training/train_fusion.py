"""Train a fusion network on recorded examples. With --steps 0, write the initial weights."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from make_fusion_examples import POINTS_PER_PATCH
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from training_setup import prepare_network, train_network

from streamconceal.concealment.devices import enable_mixed_precision, find_device
from streamconceal.concealment.temporal import concealer as temporal_concealer
from streamconceal.concealment.temporal import drift, fusion
from streamconceal.concealment.weights import save_weights

Batch = dict[str, Tensor]
CELLS_PER_BATCH = 12 * 36 * 44
_SCORE_PENALTY_WEIGHT = 3e-4
_VISIBLE_ERROR_WEIGHT = 2.0
_SHIFT_TOLERANCE = 0.5
"""The invisible fraction of an error that does not change the contrast, such as a small displacement."""
_MASKING_GAINS, _VISIBLE_ENERGIES = (0.3, 0.3, 0.0), (12.0, 24.0, 900.0)
"""Per band: the fraction of the texture energy that is masked, and the threshold on a flat background."""


class FusionNetwork(nn.Module):
    def __init__(self, feature_count: int, width: int, initial_scores: list[float]) -> None:
        super().__init__()
        self.flip_axes: list[int] = []
        """The axes to flip for augmentation, which is valid because no feature is directional."""
        self.score_penalty = torch.zeros(())
        """The mean square of the latest scores. Without this penalty they saturate, and learning stops."""
        for name, kernel_size in fusion.get_kernel_sizes().items():
            input_count = feature_count if name == "in" else width
            output_count = len(initial_scores) if name == "out" else width
            std = 0 if name == "out" else (1 / input_count) ** 0.5 / kernel_size
            self.register_parameter(
                f"{name}_kernel",
                nn.Parameter(std * torch.randn(output_count, input_count, kernel_size, kernel_size)),
            )
            bias = torch.tensor(initial_scores) if name == "out" else torch.zeros(output_count)
            self.register_parameter(f"{name}_bias", nn.Parameter(bias))

    def convolve(self, name: str, values: Tensor) -> Tensor:
        kernel, bias = (self.get_parameter(f"{name}_{part}") for part in ("kernel", "bias"))
        return functional.conv2d(
            values.permute(0, 3, 1, 2), kernel, bias, padding=kernel.shape[-1] // 2
        ).permute(0, 2, 3, 1)

    def forward(self, features: Tensor) -> Tensor:
        with enable_mixed_precision(features.device):
            scores = fusion.forward(self.convolve, features.flip(self.flip_axes)).float().flip(self.flip_axes)
        self.score_penalty = scores.square().mean()
        return scores


def create_network(name: str) -> FusionNetwork:
    """Return an untrained network whose biases favor the first candidate."""
    if name == temporal_concealer.NETWORK_NAME:
        bands = [2.5, 2.5, 0, -1] * fusion.BAND_COUNT
        return FusionNetwork(
            temporal_concealer.FEATURE_COUNT,
            32,
            [*bands, 2, 2.5, 2, -1, *[0] * (temporal_concealer.FLOW_COUNT - 2), -2],
        )
    return FusionNetwork(
        drift.FEATURE_COUNT, 48, [*[2.5, 1, 1, -1, -2, -2, 0, 0] * fusion.BAND_COUNT, 2.9, 2.9]
    )


def _interpolate_at_points(maps: Tensor, positions: Tensor, size: Tensor, mode: str = "bilinear") -> Tensor:
    """Interpolate (batch, rows, columns, channels) `maps` at `positions` in a picture of `size`.

    The result has the shape (batch, points, channels).
    """
    grid = ((positions + 0.5) / size[:, None] * 2 - 1)[:, None]
    values = functional.grid_sample(maps.permute(0, 3, 1, 2), grid, mode, "border", align_corners=False)
    return values[:, :, 0].transpose(1, 2)


def split_bands(blurs: Tensor) -> Tensor:
    """Convert the unblurred and the two blurred values on axis 2 to the fine, middle and coarse bands."""
    return torch.cat([-blurs.diff(dim=2), blurs[:, :, 2:]], 2)


def _blend_candidates(scores: Tensor, batch: Batch, bands: Tensor, fine_band_mask: Tensor) -> Tensor:
    """Approximate each band of `blending.Blender` at the points, assuming locally constant weights."""
    candidate_mask = batch["candidate_mask"][:, None, None]
    weights = fusion.compute_blend_weights(scores, candidate_mask, candidate_mask * fine_band_mask)
    cells = torch.cat(
        [weights.fine * weights.gains[..., :1], weights.middle * weights.gains[..., 1:], weights.coarse], -1
    )
    point_weights = _interpolate_at_points(cells, batch["points"], batch["full_size"])
    return (point_weights.unflatten(-1, (fusion.BAND_COUNT, -1)) * split_bands(bands)).sum(-1)


def compute_mse(prediction: Tensor, batch: Batch) -> Tensor:
    """Return the estimated mean squared error of each complete picture."""
    return ((prediction.sum(-1) - batch["truth"][..., 0]).square() * batch["area"]).mean(1)


def compute_visible_fraction(prediction: Tensor, batch: Batch) -> Tensor:
    """Return the estimated fraction of each picture with a visible error.

    Texture masks an error in its own band. The measure saturates, so that the network does not blur a patch
    that is almost correct in order to reduce a large error elsewhere.
    """
    area = batch["area"].unflatten(1, (-1, POINTS_PER_PATCH))
    truth = split_bands(batch["truth"])
    error_energy, energy, truth_energy = (
        (values.square().unflatten(1, area.shape[1:]) * area[..., None]).sum(2)
        / (area.sum(2, keepdim=True) + 1e-9)
        + 1e-3
        for values in (prediction - truth, prediction, truth)
    )
    blur_energy = (truth_energy.sqrt() - energy.sqrt()).square()
    thresholds = (energy + truth_energy) * truth.new_tensor(_MASKING_GAINS) + truth.new_tensor(
        _VISIBLE_ENERGIES
    )
    visibility = (torch.lerp(error_energy, blur_energy, _SHIFT_TOLERANCE) / thresholds).sum(-1).square()
    return (visibility / (1 + visibility) * area.mean(2)).mean(1)


def compute_relative_loss(prediction: Tensor, batch: Batch) -> Tensor:
    """Return, per picture, the change in squared error and in visible error from the first candidate."""
    baseline = split_bands(batch["bands"][..., 0])
    baseline_error, baseline_fraction = (
        compute_mse(baseline, batch),
        compute_visible_fraction(baseline, batch),
    )
    # Streams are scored by PSNR, so each error is normalized by the error of its stream.
    normalizer = batch["stream_error"][:, 0] + 0.3 * baseline_error + 0.2
    return (compute_mse(prediction, batch) - baseline_error) / normalizer + _VISIBLE_ERROR_WEIGHT * (
        compute_visible_fraction(prediction, batch) - baseline_fraction
    ) / (baseline_fraction + 0.03)


def predict_correction(network: FusionNetwork, batch: Batch) -> Tensor:
    return _blend_candidates(network(batch["features"]), batch, batch["bands"], torch.tensor(1))


def predict_concealment(network: FusionNetwork, batch: Batch) -> Tensor:
    scores, size = network(batch["features"]), batch["full_size"]
    change, brightness_offset = temporal_concealer.compute_adjustments(
        scores, batch["flow_deltas"], batch["flow_mask"][:, None, None], batch["brightness_trend"]
    )
    adjustment = _interpolate_at_points(
        torch.cat([change, brightness_offset[..., None]], -1), batch["points"], size
    )
    shift = adjustment[..., :2] * (size / size.new_tensor(batch["blurs"].shape[:1:-1]))[:, None]
    sharp_positions = batch["sharp_positions"] + shift * batch["shift_scale"][:, None]
    sharp = _interpolate_at_points(batch["source"][..., None], sharp_positions, size, "bicubic")
    blurs = _interpolate_at_points(batch["blurs"].permute(0, 2, 3, 1), batch["positions"] + shift, size)
    primary_bands = (
        torch.cat([sharp, blurs], -1) + adjustment[..., 2:] + batch["brightness_offset"][..., None]
    )
    bands = torch.cat([primary_bands[..., None], batch["bands"][..., 1:]], -1)
    return _blend_candidates(scores, batch, bands, scores.new_tensor(temporal_concealer.FINE_BAND_MASK))


class ExampleDataset:
    def __init__(self, paths: list[Path], rng: np.random.Generator) -> None:
        groups = defaultdict(list)
        for example in map(load_file, map(str, paths)):
            groups[tuple(example[name].shape for name in sorted(example))].append(example)
        self._groups, self._rng = list(groups.values()), rng

    def draw_batch(self, device: torch.device) -> Batch:
        """Return a random batch of examples that have the same picture size."""
        sizes = np.array([len(group) for group in self._groups])
        group = self._groups[self._rng.choice(len(sizes), p=sizes / sizes.sum())]
        batch_size = min(CELLS_PER_BATCH // group[0]["features"][..., 0].numel(), len(group))
        selected_examples = [
            group[index] for index in self._rng.choice(len(group), batch_size, replace=False)
        ]
        return {
            name: torch.stack([example[name] for example in selected_examples]).to(device, torch.float32)
            for name in selected_examples[0]
        }


def _drop_lookahead_features(batch: Batch, rng: np.random.Generator) -> Batch:
    """Zero the lookahead features of a random 45% of the pictures, as in `live` mode."""
    is_live = torch.from_numpy(rng.random(len(batch["features"])) < 0.45)
    batch["features"][is_live, ..., -temporal_concealer.LOOKAHEAD_FEATURE_COUNT :] = 0
    batch["flow_mask"][is_live, temporal_concealer.CAUSAL_FLOW_COUNT :] = 0
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=(temporal_concealer.NETWORK_NAME, drift.NETWORK_NAME))
    parser.add_argument("directories", nargs="*", type=Path, help="directories of examples")
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    parser.add_argument("--resume", type=Path, help="safetensors file with the initial weights")
    parser.add_argument("--steps", type=int, default=0, help="number of optimizer steps")
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="peak learning rate")
    parser.add_argument(
        "--average",
        action="store_true",
        help="average the result with the initial weights, against overfitting",
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--device", type=find_device, default="auto")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    rng, network = np.random.default_rng(args.seed), prepare_network(create_network(args.network), args)
    examples = ExampleDataset(
        [path for directory in args.directories for path in sorted(directory.glob(f"{args.network}-*"))], rng
    )

    def compute_loss() -> Tensor:
        batch = examples.draw_batch(args.device)
        network.flip_axes = [axis for axis in (1, 2) if rng.random() < 0.5]
        if args.network == temporal_concealer.NETWORK_NAME:
            prediction = predict_concealment(network, _drop_lookahead_features(batch, rng))
        else:
            prediction = predict_correction(network, batch)
        return compute_relative_loss(prediction, batch).mean() + _SCORE_PENALTY_WEIGHT * network.score_penalty

    initial_parameters = [tensor.detach().clone() for tensor in network.parameters()]
    train_network(network, compute_loss, args.learning_rate, args)
    if args.average:
        for tensor, initial in zip(network.parameters(), initial_parameters, strict=True):
            tensor.data.lerp_(initial, 0.5)
        save_weights(network, args.out)


if __name__ == "__main__":
    main()
