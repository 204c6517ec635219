"""Train the AE-P network on templates from photos, in its two stages."""

import numpy as np
import torch
import training_setup

from streamconceal.concealment import weights
from streamconceal.concealment.spatial.aep.network import AepNetwork, normalize_samples, train_network
from streamconceal.concealment.spatial.aep.templates import PaddedPlane

CROP_COUNT, CROP_SIZE, SAMPLES_PER_CROP = 8000, 48, 200


def main() -> None:
    args, crop_sampler = training_setup.initialize_training(__doc__, default_step_count=25000)
    intact = np.zeros((CROP_SIZE, CROP_SIZE), bool)
    crop_samples = [
        PaddedPlane(crop, intact).draw_samples(SAMPLES_PER_CROP, crop_sampler.rng)
        for crop in crop_sampler.generate_crops(CROP_COUNT, CROP_SIZE)
    ]
    samples = normalize_samples(torch.from_numpy(np.concatenate(crop_samples)))[0].to(args.device)
    network = training_setup.prepare_network(AepNetwork(), args)
    train_network(network, samples, args.steps, learning_rate=2e-3, freeze_encoder=False)
    weights.save_weights(network, args.out)


if __name__ == "__main__":
    main()
