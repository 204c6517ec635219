"""The objective ||(X - S - D(E(X))) * known||^2 + lambda ||S||, and Algorithm 1, which minimizes it."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

from streamconceal.concealment.deadlines import is_expired

StopReason = Literal["constraint met", "fixed point", "out of rounds", "out of time"]


class Decomposition(NamedTuple):
    """The decomposition of corrupt pictures X into L and S."""

    low_rank: Tensor
    """L, the autoencoder's reconstruction."""
    sparse: Tensor
    """S, the values that outliers added to the pixels."""
    outlier_probability: Tensor


class Autoencoder(Protocol):
    def train_round(
        self, corrupt: Tensor, known: Tensor, decomposition: Decomposition, deadline: float | None
    ) -> None: ...

    def decompose(self, corrupt: Tensor, known: Tensor) -> Decomposition: ...


def apply_l1_shrinkage(residual: Tensor, threshold: Tensor | float) -> Tensor:
    """Apply the proximal operator of the l1 norm, which suits single-pixel outliers."""
    return residual.sign() * (residual.abs() - threshold).clamp_min(0)


def apply_l21_shrinkage(residual: Tensor, threshold: Tensor | float) -> Tensor:
    """Apply the proximal operator of the l2,1 norm. A group is one pixel position across all pictures."""
    norm = vector_norm(residual, dim=0, keepdim=True)
    return residual * (1 - threshold / norm.clamp_min(1e-12)).clamp_min(0)


def compute_hadamard_loss(
    corrupt: Tensor, sparse: Tensor | float, low_rank: Tensor, weight: Tensor
) -> Tensor:
    """Return the term of the objective that depends on the network. `weight` is 0 where a pixel is lost."""
    return ((corrupt - sparse - low_rank).square() * weight).mean()


def train_alternating(
    autoencoder: Autoencoder,
    corrupt: Tensor,
    known: Tensor,
    *,
    round_count: int,
    tolerance: float = 1e-4,
    initial: Decomposition | None = None,
    deadline: float | None = None,
) -> tuple[Decomposition, StopReason]:
    """Run Algorithm 1: train with S fixed, then update S with the network fixed, until a stopping criterion
    is met.
    """
    zeros = torch.zeros_like(corrupt)
    decomposition = initial or Decomposition(zeros, zeros, zeros)
    threshold = tolerance * vector_norm(corrupt * known)
    previous = corrupt
    for _ in range(round_count):
        autoencoder.train_round(corrupt, known, decomposition, deadline)
        if is_expired(deadline):
            return decomposition, "out of time"
        decomposition = autoencoder.decompose(corrupt, known)
        reconstruction = decomposition.low_rank + decomposition.sparse
        if vector_norm((corrupt - reconstruction) * known) < threshold:
            return decomposition, "constraint met"
        if vector_norm((previous - reconstruction) * known) < threshold:
            return decomposition, "fixed point"
        previous = reconstruction
    return decomposition, "out of rounds"
