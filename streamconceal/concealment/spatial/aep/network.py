"""The AE-P network of the paper's Table 1, and its two training stages."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from streamconceal.concealment.deadlines import iter_steps_until
from streamconceal.concealment.spatial.aep.templates import SUPPORT_SIZE

BATCH_SIZE = 600


def _build_layers(*sizes: int, output_activation: type[nn.Module]) -> nn.Sequential:
    layers = [layer for size in pairwise(sizes) for layer in (nn.Linear(*size), nn.ELU())]
    for linear in layers[::2]:
        nn.init.xavier_uniform_(linear.get_parameter("weight"))
        nn.init.zeros_(linear.get_parameter("bias"))
    return nn.Sequential(*layers[:-1], output_activation())


class AepNetwork(nn.Module):
    """A shared encoder, a decoder that reconstructs the support area, and a predictor of the lost pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = _build_layers(SUPPORT_SIZE, 45, 40, 35, 30, 25, output_activation=nn.ELU)
        self.decoder = _build_layers(25, 30, 35, 40, 45, SUPPORT_SIZE, output_activation=nn.Tanh)
        self.predictor = _build_layers(25, 20, 15, 10, 5, 1, output_activation=nn.Tanh)

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of each sample, and the prediction of its last pixel."""
        features = self.encoder(samples[:, :SUPPORT_SIZE])
        return features, self.predictor(features)[:, 0]


def normalize_samples(samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize `samples` by their support areas. Return the result, the brightness and the contrast."""
    support = samples[:, :SUPPORT_SIZE]
    brightness = support.mean(1, keepdim=True)
    contrast = 0.08 + 0.5 * torch.linalg.vector_norm(support - brightness, dim=1, keepdim=True)
    return (samples - brightness) / contrast, brightness[:, 0], contrast[:, 0]


def train_network(
    network: AepNetwork,
    samples: Tensor,
    step_count: int,
    *,
    learning_rate: float = 1e-3,
    freeze_encoder: bool = True,
    deadline: float | None = None,
) -> None:
    """Train the autoencoder and then the prediction branch, for `step_count` batches per stage."""
    generator = torch.Generator().manual_seed(0)

    def run_stage(compute_loss: Callable[[Tensor], Tensor], trained_module: nn.Module) -> None:
        optimizer = torch.optim.Adam(trained_module.parameters(), fused=True)
        for step in iter_steps_until(step_count, deadline):
            optimizer.param_groups[0]["lr"] = learning_rate * min(
                1, (step + 1) / 20, 2 * (1 - step / step_count)
            )
            network.zero_grad()
            compute_loss(samples[torch.randint(len(samples), (BATCH_SIZE,), generator=generator)]).backward()
            optimizer.step()

    def compute_reconstruction_loss(batch: Tensor) -> Tensor:
        support = batch[:, :SUPPORT_SIZE]
        return functional.mse_loss(network.decoder(network.encoder(support)), support)

    def compute_prediction_loss(batch: Tensor) -> Tensor:
        return functional.mse_loss(network(batch)[1], batch[:, -1])

    run_stage(compute_reconstruction_loss, network)
    run_stage(compute_prediction_loss, network.predictor if freeze_encoder else network)
