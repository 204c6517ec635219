"""A blind-spot autoencoder: its kernel excludes the predicted pixel, so it cannot learn the noise."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from streamconceal.concealment.devices import enable_mixed_precision, get_batch_pixels, select_compute_dtype
from streamconceal.concealment.spatial.rha import outliers
from streamconceal.concealment.spatial.rha.objective import apply_l1_shrinkage, compute_hadamard_loss
from streamconceal.concealment.spatial.unet import compute_local_mean

KERNEL_SIZE = 7
MIN_SCALE = 0.6 * outliers.QUANTIZATION_STEP
MAX_SCALE = 0.2
"""A larger scale would classify salt-and-pepper noise as clipped inliers."""
PATCH_MULTIPLE = 512
PIXELS_PER_PATCH = 16
"""A patch and its features need about as much memory as this many pixels of a batch."""


def select_pixels(pictures: Tensor, indices: Tensor | None) -> Tensor:
    """Return the pixels at the flat `indices` as a one-row picture, or `pictures` if `indices` is None."""
    return pictures if indices is None else pictures.flatten()[indices].view(1, 1, 1, -1)


class BlindSpotNetwork(nn.Module):
    """Predicts each pixel from its confidence-weighted neighbors, and the scale of the prediction error."""

    ring: Tensor

    def __init__(self, channels: int = 1, width: int = 64) -> None:
        super().__init__()
        self.gather = nn.Conv2d(2 * channels, 2 * width, KERNEL_SIZE)
        self.layers = nn.ModuleList(
            nn.Conv2d(input_width, width, 1) for input_width in (2 * width, width, width)
        )
        self.head = nn.Conv2d(width, 2 * channels, 1)
        nn.init.zeros_(self.head.weight)
        self.register_buffer("ring", torch.ones(KERNEL_SIZE, KERNEL_SIZE), persistent=False)
        self.ring[KERNEL_SIZE // 2, KERNEL_SIZE // 2] = 0

    def forward(
        self, pictures: Tensor, confidence: Tensor, indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the prediction and its error scale, in the layout of `select_pixels`.

        If `indices` is not None, `pictures` must contain a single picture.
        """
        # One pixel contributes too little to a mean over 24x24 pixels to leak its value.
        weight = compute_local_mean(confidence, 3) + 1e-4
        brightness = compute_local_mean(pictures * confidence, 3) / weight
        detail = pictures - brightness
        contrast = (compute_local_mean(detail.square() * confidence, 3) / weight + 1e-4).sqrt()
        batch_size, channels, rows, columns = pictures.shape
        radius, dtype = KERNEL_SIZE // 2, select_compute_dtype(pictures.device)
        inputs = pictures.new_zeros(
            (batch_size, rows + 2 * radius, columns + 2 * radius, 2 * channels), dtype=dtype
        )
        inputs[..., channels:] = -1
        inner = inputs[:, radius:-radius, radius:-radius].movedim(-1, 1)
        inner[:, :channels], inner[:, channels:] = detail * confidence / contrast, confidence - 1
        with enable_mixed_precision(pictures.device):
            outputs = (
                self._evaluate_dense(inputs)
                if indices is None
                else self._evaluate_at_indices(inputs, indices)
            )
        offset, log_scale = outputs.float().movedim(-1, 1).chunk(2, 1)
        brightness, contrast = select_pixels(brightness, indices), select_pixels(contrast, indices)
        scale = MIN_SCALE + contrast * (log_scale - 1).clamp_max(3).exp()
        return brightness + contrast * offset, scale.clamp_max(MAX_SCALE)

    def _evaluate_dense(self, inputs: Tensor) -> Tensor:
        features = functional.conv2d(inputs.movedim(-1, 1), self.gather.weight * self.ring, self.gather.bias)
        return self._apply_pointwise_layers(features.movedim(1, -1))

    def _evaluate_at_indices(self, inputs: Tensor, indices: Tensor) -> Tensor:
        _, rows, columns, channels = inputs.shape
        corners = indices + indices // (columns - KERNEL_SIZE + 1) * (KERNEL_SIZE - 1)
        # The backend builds and caches a kernel for each batch size, so padding limits the number of sizes.
        corners = functional.pad(corners, (0, -len(indices) % PATCH_MULTIPLE))
        patches = inputs.as_strided(
            ((rows - KERNEL_SIZE + 1) * columns - KERNEL_SIZE + 1, KERNEL_SIZE, KERNEL_SIZE * channels),
            (channels, columns * channels, 1),
        )
        kernel = (self.gather.weight * self.ring).movedim(1, -1).flatten(1)
        outputs = []
        for batch in corners.split(get_batch_pixels(self) // PIXELS_PER_PATCH):
            features = functional.linear(patches.index_select(0, batch).flatten(1), kernel, self.gather.bias)
            outputs.append(self._apply_pointwise_layers(features))
        return torch.cat(outputs)[None, None, : len(indices)]

    def _apply_pointwise_layers(self, features: Tensor) -> Tensor:
        """Apply the 1x1 convolutions to `features`, whose last axis is the channel."""
        for layer in (*self.layers, self.head):
            features = functional.linear(features.relu_(), layer.weight.flatten(1), layer.bias)
        return features


def compute_confidence(known: Tensor, outlier_probability: Tensor) -> Tensor:
    """Suppress only near-certain outliers. Suppressing adjacent inliers would deprive the next pass of
    context.
    """
    return known * (1 - outlier_probability.square().square())


@torch.no_grad()
def detect_outliers(network: BlindSpotNetwork, corrupt: Tensor, known: Tensor, pass_count: int) -> Tensor:
    """Return each pixel's outlier probability. Each pass ignores the outliers of the previous pass."""
    outlier_probability = torch.zeros_like(corrupt)
    for _ in range(pass_count):
        outlier_probability = classify_pixels(
            corrupt, known, *network(corrupt, compute_confidence(known, outlier_probability))
        )
    return outlier_probability


@torch.no_grad()
def classify_pixels(corrupt: Tensor, known: Tensor, prediction: Tensor, scale: Tensor) -> Tensor:
    inlier_likelihood = outliers.compute_inlier_likelihood(corrupt, prediction, scale)
    return known * outliers.compute_outlier_probability(
        corrupt, inlier_likelihood, outliers.fit_rates(corrupt, inlier_likelihood, known)
    )


def extract_sparse_component(residual: Tensor, outlier_probability: Tensor) -> Tensor:
    """Return S by the l1 proximal operator, with lambda falling to 0 as `outlier_probability` nears 1."""
    return apply_l1_shrinkage(residual, (1 - outlier_probability) * residual.abs())


def compute_training_loss(
    network: BlindSpotNetwork, corrupt: Tensor, known: Tensor, prior_probability: Tensor
) -> Tensor:
    """Return the Hadamard loss of the prediction plus the negative log-likelihood that trains the scale."""
    prediction, scale = network(corrupt, compute_confidence(known, prior_probability))
    outlier_probability = classify_pixels(corrupt, known, prediction, scale)
    residual = (corrupt - prediction).detach()
    reconstruction_loss = compute_hadamard_loss(
        corrupt,
        extract_sparse_component(residual, outlier_probability),
        prediction,
        known / (scale.detach() + 0.01),
    )
    negative_log_likelihood = -outliers.compute_inlier_likelihood(corrupt, prediction.detach(), scale).log()
    return (
        10 * reconstruction_loss + 0.3 * (negative_log_likelihood * known * (1 - outlier_probability)).mean()
    )
