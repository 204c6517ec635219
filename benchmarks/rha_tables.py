"""Rerun Tables I and II of the RHA paper, in true RMSE on unseen images.

The exit status is 1 unless convolutional RHA has the lowest error in every row.
All networks are trained from scratch on corrupted images only. Each DATASET is an .npz file with
uint8 arrays "train" and "test", of shape (images, height, width) or (images, height, width, 3).
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from streamconceal.concealment.spatial import predictor
from streamconceal.concealment.spatial.rha.blind_spot import BlindSpotNetwork
from streamconceal.concealment.spatial.rha.convolutional import ConvolutionalRha
from streamconceal.concealment.spatial.rha.dense import DenseRha
from streamconceal.concealment.spatial.rha.objective import train_alternating
from streamconceal.concealment.spatial.unet import UNet

ROWS = ((10, 10), (70, 10), (350, 10), (70, 5), (70, 20))
"""(salt-and-pepper pixels, side of the missing block)"""
TRAINING_IMAGES, DENSE_EPOCHS = 3000, 50
BATCH_SIZE, DENOISER_STEPS, INPAINTER_STEPS = 32, 900, 900


class CorruptedImages(NamedTuple):
    pictures: Tensor
    known: Tensor


def corrupt_images(clean: Tensor, impulses: int, block: int, rng: np.random.Generator) -> CorruptedImages:
    pictures, known = clean.clone(), torch.ones_like(clean[:, :1])
    height, width = clean.shape[-2:]
    for picture, mask in zip(pictures, known, strict=True):
        rows, columns = np.divmod(rng.choice(height * width, impulses, replace=False), width)
        picture[:, rows, columns] = torch.from_numpy(rng.integers(2, size=impulses)).float()
        top, left = rng.integers(height - block + 1), rng.integers(width - block + 1)
        mask[:, top : top + block, left : left + block] = 0
    return CorruptedImages(torch.where(known > 0, pictures, 0.5), known)


def run_baseline_autoencoder(train: CorruptedImages, test: CorruptedImages) -> Tensor:
    """Run the dense network without the mask and without the sparse term."""
    unmasked = CorruptedImages(train.pictures, torch.ones_like(train.known))
    return run_dense_rha(unmasked, test, threshold=np.inf)


def run_dense_rha(train: CorruptedImages, test: CorruptedImages, **options: float) -> Tensor:
    rha = DenseRha(train.pictures[0].numel(), **options)
    train_alternating(rha, *train, round_count=DENSE_EPOCHS)
    return rha.decompose(*test).low_rank


def run_dense_rha_with_paper_rate(train: CorruptedImages, test: CorruptedImages) -> Tensor:
    return run_dense_rha(train, test, learning_rate=0.01)


def run_median_and_inpainting(_: CorruptedImages, test: CorruptedImages) -> Tensor:
    images = (test.pictures * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    lost_masks = (1 - test.known[:, 0]).byte().numpy()
    results = [
        np.atleast_3d(cv2.inpaint(cv2.medianBlur(image, 3), lost, 3, cv2.INPAINT_TELEA))
        for image, lost in zip(images, lost_masks, strict=True)
    ]
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2) / 255


def run_convolutional_rha(train: CorruptedImages, test: CorruptedImages) -> Tensor:
    network = BlindSpotNetwork(train.pictures.shape[1], width=32).to(memory_format=torch.channels_last)
    denoiser = ConvolutionalRha(network, learning_rate=3e-3, batch_size=BATCH_SIZE)
    split, _ = train_alternating(
        denoiser, *train, round_count=round(DENOISER_STEPS * BATCH_SIZE / len(train.pictures))
    )
    inpainter = train_inpainter(CorruptedImages(train.pictures - split.sparse, train.known))
    cleaned = test.pictures - denoiser.decompose(*test).sparse
    return torch.where(
        test.known > 0, cleaned, predictor.fill_batch(inpainter, cleaned, test.known, view_count=1)
    )


def train_inpainter(train: CorruptedImages) -> UNet:
    """Train an inpainting network by hiding known pixels of each image with the loss mask of another."""
    network = UNet(train.pictures.shape[1], (24, 32, 48)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, INPAINTER_STEPS, pct_start=0.1)
    pictures, known, lost_masks = map(predictor.pad_to_stride, (*train, 1 - train.known))
    for _ in range(INPAINTER_STEPS):
        batch, mask_indices = torch.randint(len(pictures), (2, BATCH_SIZE))
        optimizer.zero_grad()
        target_mask = known[batch] * lost_masks[mask_indices]
        predictor.compute_masked_loss(
            network, pictures[batch], known[batch] - target_mask, target_mask
        ).backward()
        optimizer.step()
        schedule.step()
    return network


METHODS = {
    "plain": run_baseline_autoencoder,
    "median": run_median_and_inpainting,
    "dense-0.01": run_dense_rha_with_paper_rate,
    "dense": run_dense_rha,
    "convolutional": run_convolutional_rha,
}
DEFAULT_METHODS = ("plain", "median", "dense", "convolutional")


def load_dataset(path: Path) -> list[Tensor]:
    with np.load(path) as arrays:
        parts = [torch.from_numpy(arrays[part][:TRAINING_IMAGES]) / 255 for part in ("train", "test")]
    return [part[:, None] if part.ndim == 3 else part.permute(0, 3, 1, 2).contiguous() for part in parts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path, metavar="DATASET")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=DEFAULT_METHODS)
    parser.add_argument("--row", nargs=2, type=int, metavar=("IMPULSES", "BLOCK"), help="run only this row")
    args = parser.parse_args()
    # Saturated sigmoids give denormal gradients, which slow a CPU many times over.
    torch.set_flush_denormal(True)
    print("data", "impulses", "block", *args.methods, sep="\t")
    best_methods = set()
    for path in args.datasets:
        clean = load_dataset(path)
        for impulses, block in [args.row] if args.row else ROWS:
            rng = np.random.default_rng(0)
            train, test = (corrupt_images(part, impulses, block, rng) for part in clean)
            errors = {}
            for name in args.methods:
                torch.manual_seed(0)
                errors[name] = (METHODS[name](train, test) - clean[1]).square().mean().sqrt().item()
            print(path.stem, impulses, block, *(f"{e:.4f}" for e in errors.values()), sep="\t", flush=True)
            best_methods.add(min(errors, key=errors.get))
    return int(best_methods != {"convolutional"})


if __name__ == "__main__":
    sys.exit(main())
