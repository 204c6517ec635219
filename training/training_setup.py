"""Provides the arguments, seeding and optimizer that the training scripts share."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from photos import CropSampler
from safetensors.torch import load_file
from torch import Tensor, nn

from streamconceal.concealment import weights
from streamconceal.concealment.devices import find_device


def initialize_training(
    description: str | None, default_step_count: int
) -> tuple[argparse.Namespace, CropSampler]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directories", nargs="+", type=Path, help="directories of photos")
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    parser.add_argument("--resume", type=Path, help="safetensors file with the initial weights")
    parser.add_argument("--steps", type=int, default=default_step_count, help="number of optimizer steps")
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--device", type=find_device, default="auto")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    return args, CropSampler(args.directories, np.random.default_rng(args.seed))


def prepare_network(network: weights.NetworkT, args: argparse.Namespace) -> weights.NetworkT:
    if args.resume:
        network.load_state_dict(load_file(args.resume))
    return network.to(args.device, memory_format=torch.channels_last)


def _to_matrix(tensor: Tensor) -> Tensor:
    """Return a view with one row per output channel. Convolution kernels must be channels-last."""
    return tensor.permute(0, 2, 3, 1).view(len(tensor), -1) if tensor.ndim == 4 else tensor


def train_network(
    network: nn.Module, compute_loss: Callable[[], Tensor], learning_rate: float, args: argparse.Namespace
) -> None:
    """Train the hidden layers with Muon (torch 2.9 or later) and the other parameters with AdamW.

    The learning rate has a linear warm-up, a constant phase and a linear decay.
    """
    step_count, output_path = args.steps, args.out
    parameters = [tensor for tensor in network.parameters() if tensor.requires_grad]
    hidden_matrices = {
        tensor: _to_matrix(tensor.data)
        for tensor in parameters
        if tensor.ndim > 1 and min(tensor.shape[:2]) >= 16
    }
    optimizers = [
        torch.optim.Muon(
            hidden_matrices.values(), learning_rate, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(
            [tensor for tensor in parameters if tensor not in hidden_matrices],
            learning_rate / 2,
            weight_decay=0,
            fused=True,
        ),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 100, 1, 1.4 * (1 - step / step_count))
        )
        for optimizer in optimizers
    ]
    start_time, loss_sum = time.monotonic(), 0.0
    for step in range(1, step_count + 1):
        network.zero_grad()
        (loss := compute_loss()).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        for tensor, matrix in hidden_matrices.items():
            matrix.grad = _to_matrix(tensor.grad)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        loss_sum += loss.item()
        if step % 250 == 0:
            print(
                f"step {step}: loss {loss_sum / 250:.5f}, {time.monotonic() - start_time:.0f} s", flush=True
            )
            loss_sum = 0.0
            weights.save_weights(network, output_path)
    weights.save_weights(network, output_path)
