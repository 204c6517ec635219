"""The network of the paper: dense layers of 200 and 50 sigmoid units, for small pictures of a fixed size."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from streamconceal.concealment.deadlines import is_expired
from streamconceal.concealment.spatial.rha.objective import (
    Decomposition,
    apply_l1_shrinkage,
    compute_hadamard_loss,
)

BATCH_SIZE = 40
MISSING_PIXEL_VALUE = 0.5


class DenseRha:
    """An autoencoder for `objective.train_alternating`. `threshold` is the paper's lambda."""

    def __init__(
        self,
        input_size: int,
        threshold: float = 0.2,
        *,
        shrink: Callable[[Tensor, float], Tensor] = apply_l1_shrinkage,
        learning_rate: float = 1e-3,
        device: torch.device | str = "cpu",
    ) -> None:
        sizes = pairwise((input_size, 200, 50, 200, input_size))
        layers = (layer for size in sizes for layer in (nn.Linear(*size), nn.Sigmoid()))
        self.network = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), learning_rate, fused=True)
        self.threshold, self.shrink = threshold, shrink

    def train_round(
        self, corrupt: Tensor, known: Tensor, decomposition: Decomposition, deadline: float | None
    ) -> None:
        for batch in torch.randperm(len(corrupt)).split(BATCH_SIZE):
            if is_expired(deadline):
                return
            low_rank = self._predict_low_rank(corrupt[batch], known[batch])
            self.optimizer.zero_grad()
            compute_hadamard_loss(
                corrupt[batch], decomposition.sparse[batch], low_rank, known[batch]
            ).backward()
            self.optimizer.step()

    @torch.no_grad()
    def decompose(self, corrupt: Tensor, known: Tensor) -> Decomposition:
        low_rank = self._predict_low_rank(corrupt, known)
        sparse = self.shrink((corrupt - low_rank) * known, self.threshold)
        return Decomposition(low_rank, sparse, (sparse != 0).to(sparse))

    def _predict_low_rank(self, corrupt: Tensor, known: Tensor) -> Tensor:
        inputs = torch.where(known > 0, corrupt, MISSING_PIXEL_VALUE).flatten(1)
        return self.network(inputs).view(corrupt.shape)
