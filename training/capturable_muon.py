"""The Muon optimizer for convolution kernels, with a step that a CUDA graph can capture."""

from collections import defaultdict
from typing import cast

import torch
from torch import Tensor


class CapturableMuon:
    """Orthogonalizes the momentum by Newton-Schulz iterations, in one batch per kernel shape."""

    def __init__(self, parameters: list[Tensor], learning_rate: Tensor) -> None:
        groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            groups[parameter.shape].append(parameter)
        self.groups, self.learning_rate = list(groups.values()), learning_rate
        self.momenta = [torch.zeros_like(torch.stack(group)).flatten(2) for group in self.groups]

    @torch.no_grad()
    def step(self) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([cast(Tensor, parameter.grad) for parameter in group]).flatten(2)
            update = gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95)
            update = update / (update.norm(dim=(1, 2), keepdim=True) + 1e-12)
            for _ in range(5):
                gram = update @ update.mT
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            update = update * (0.2 * update.shape[2] ** 0.5)
            for parameter, change in zip(group, update, strict=True):
                parameter -= self.learning_rate * (change.view(parameter.shape) + 0.05 * parameter)
