"""Train the convolutional predictor to inpaint randomly masked regions of photos."""

import numpy as np
import torch
import training_setup

from streamconceal.concealment.devices import enable_mixed_precision
from streamconceal.concealment.spatial.training_masks import generate_training_mask
from streamconceal.concealment.spatial.unet import UNet

BATCH_SIZE, CROP_SIZE = 12, 96


def main() -> None:
    args, crop_sampler = training_setup.initialize_training(__doc__, default_step_count=22000)
    network = training_setup.prepare_network(UNet(), args)

    def compute_loss() -> torch.Tensor:
        target = torch.from_numpy(crop_sampler.generate_crops(BATCH_SIZE, CROP_SIZE))[:, None].to(args.device)
        loss_masks = np.stack(
            [generate_training_mask(CROP_SIZE, crop_sampler.rng) for _ in range(BATCH_SIZE)]
        )
        lost = torch.from_numpy(loss_masks)[:, None].to(target)
        with enable_mixed_precision(args.device):
            prediction = network(target, 1 - lost)
        # The square root prevents a few highly textured crops from dominating the loss.
        return (((prediction - target) * lost).square().mean((1, 2, 3)) + 1e-5).sqrt().mean()

    training_setup.train_network(network, compute_loss, 1e-3 if args.resume else 2e-3, args)


if __name__ == "__main__":
    main()
