"""Train the error estimator, and print its calibration on folds that were excluded from training."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import Tensor, nn
from torch.nn import functional

from streamconceal.concealment import weights
from streamconceal.decode.policy import error_estimator

_WIDTH = 32
_FRAMES_PER_BATCH = _CELLS_PER_FRAME = 48
_FEATURE_NOISE = 0.3
"""The standard deviation of a random offset per frame and feature, which limits overfitting to a clip."""
_CALIBRATION_EDGES = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 1)
_SEVERE_FRACTION = 0.2


class RepairExamples(NamedTuple):
    """The damaged frames of one repair. The arrays are (frames, cells, ...)."""

    fold: str
    mode: str
    features: np.ndarray
    visibility: np.ndarray
    squared_errors: np.ndarray


def _load_examples(path: Path) -> RepairExamples:
    return RepairExamples(path.name.split("-")[0], path.suffixes[-2][1:], **load_file(path))


def _compute_loss(network: nn.ModuleDict, features: Tensor, visibility: Tensor, errors: Tensor) -> Tensor:
    """Return the loss of each frame."""
    logits, log_errors = error_estimator.forward(lambda name, values: network[name](values), features)
    targets = torch.sigmoid(12 * (visibility - 1))
    cell_losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    cell_losses += 0.03 * (log_errors - errors.log1p()).square()
    log_mean_errors = log_errors.logsumexp(1) - np.log(errors.shape[1])
    return cell_losses.mean(1) + 0.01 * (log_mean_errors - errors.mean(1).log1p()).square()


def _sample_cells(repair: RepairExamples, rng: np.random.Generator) -> list[np.ndarray]:
    frame_count, cell_count = repair.visibility.shape
    indices = rng.integers(frame_count), rng.integers(cell_count, size=_CELLS_PER_FRAME)
    return [array[indices] for array in (repair.features, repair.visibility, repair.squared_errors)]


def train_estimator(repairs: list[RepairExamples], step_count: int) -> nn.ModuleDict:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    samples = np.concatenate(
        [repair.features[::5, ::7].reshape(-1, repair.features.shape[2]) for repair in repairs]
    )
    mean, deviation = (
        torch.from_numpy(values)
        for values in (samples.mean(0, np.float32), samples.std(0, np.float32) + 0.05)
    )
    sizes = {
        "in": (len(mean), _WIDTH),
        "hidden": (_WIDTH, _WIDTH),
        "context": (_WIDTH, _WIDTH),
        "out": (_WIDTH, 2),
    }
    network = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    # Repairs with visible errors are rare, so they are oversampled and given less weight.
    frame_counts = np.array([len(repair.features) for repair in repairs])
    probabilities = frame_counts**0.5 * [0.25 + (repair.visibility > 1).mean() ** 0.5 for repair in repairs]
    probabilities /= probabilities.sum()
    loss_weights = torch.from_numpy(np.sqrt(frame_counts / frame_counts.sum() / probabilities))
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, step_count, pct_start=0.1)
    for _ in range(step_count):
        indices = rng.choice(len(repairs), _FRAMES_PER_BATCH, p=probabilities)
        batch = zip(*(_sample_cells(repairs[index], rng) for index in indices), strict=True)
        features, visibility, errors = (torch.from_numpy(np.stack(arrays)).float() for arrays in batch)
        features = (features - mean) / deviation + _FEATURE_NOISE * torch.randn(len(features), 1, len(mean))
        optimizer.zero_grad()
        (_compute_loss(network, features, visibility, errors) * loss_weights[indices]).mean().backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        network["in"].weight /= deviation
        network["in"].bias -= network["in"].weight @ mean
    return network


def compute_estimates(network: nn.ModuleDict, features: np.ndarray) -> list[error_estimator.ErrorEstimate]:
    parameters = {name: tensor.numpy().T.copy() for name, tensor in network.state_dict().items()}
    return [error_estimator.compute_estimate(frame.astype(np.float32), parameters) for frame in features]


def _print_calibration(mode: str, estimates: np.ndarray, fractions: np.ndarray) -> None:
    correlation, error = np.corrcoef(estimates, fractions)[0, 1], np.abs(estimates - fractions).mean()
    print(f"{mode}: {len(estimates)} frames, correlation {correlation:.2f}, mean absolute error {error:.3f}")
    bin_indices = np.digitize(estimates, _CALIBRATION_EDGES)
    for index in np.unique(bin_indices):
        mask = bin_indices == index
        print(
            f"  from {_CALIBRATION_EDGES[index - 1]:4.0%}: {mask.sum():5} frames,"
            f" estimated {estimates[mask].mean():.1%}, measured {fractions[mask].mean():.1%},"
            f" severe {(fractions[mask] >= _SEVERE_FRACTION).mean():.0%}"
        )


def _cross_validate(repairs: list[RepairExamples], step_count: int) -> None:
    pairs_by_mode: dict[str, list[tuple[float, float]]] = {}
    for fold in sorted({repair.fold for repair in repairs}):
        network = train_estimator([repair for repair in repairs if repair.fold != fold], step_count)
        for repair in (repair for repair in repairs if repair.fold == fold):
            estimates = [
                estimate.visible_fraction for estimate in compute_estimates(network, repair.features)
            ]
            pairs_by_mode.setdefault(repair.mode, []).extend(
                zip(estimates, (repair.visibility > 1).mean(1), strict=True)
            )
    for mode, pairs in pairs_by_mode.items():
        _print_calibration(mode, *np.array(pairs).T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="output directory of make_error_examples.py")
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    parser.add_argument("--steps", type=int, default=800, help="number of optimizer steps")
    args = parser.parse_args()
    repairs = [_load_examples(path) for path in sorted(args.examples.glob("*.safetensors"))]
    weights.save_weights(train_estimator(repairs, args.steps), args.out)
    _cross_validate(repairs, args.steps)


if __name__ == "__main__":
    main()
