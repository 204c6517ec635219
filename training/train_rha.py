"""Train RHA's blind-spot network on noisy, masked photos, without clean targets."""

import numpy as np
import torch
import training_setup

from streamconceal.concealment.spatial.rha import blind_spot
from streamconceal.concealment.spatial.training_masks import generate_training_mask

BATCH_SIZE, CROP_SIZE = 16, 48


def add_noise(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.3:
        crop = crop + rng.normal(0, rng.uniform(0, 0.1), crop.shape)
    impulses = rng.random(crop.shape)
    if rng.random() < 0.3:
        impulses = impulses.round()
    rate = max(0, rng.uniform(-0.07, 0.4))
    noisy = np.where(rng.random(crop.shape) < rate, impulses, crop)
    return (noisy.clip(0, 1) * 255).round().astype(np.float32) / 255


def main() -> None:
    args, crop_sampler = training_setup.initialize_training(__doc__, default_step_count=10000)
    network = training_setup.prepare_network(blind_spot.BlindSpotNetwork(), args)
    rng = crop_sampler.rng

    def compute_loss() -> torch.Tensor:
        noisy = np.stack(
            [add_noise(crop, rng) for crop in crop_sampler.generate_crops(BATCH_SIZE, CROP_SIZE)]
        )
        loss_masks = np.stack(
            [generate_training_mask(CROP_SIZE, rng) & (rng.random() < 0.3) for _ in range(BATCH_SIZE)]
        )
        known = torch.from_numpy(~loss_masks)[:, None].float().to(args.device)
        corrupt = torch.from_numpy(noisy)[:, None].to(args.device) * known
        suspected = blind_spot.detect_outliers(network, corrupt, known, rng.choice(3, p=[0.4, 0.4, 0.2]))
        return blind_spot.compute_training_loss(network, corrupt, known, suspected)

    training_setup.train_network(network, compute_loss, 3e-3, args)


if __name__ == "__main__":
    main()
