"""Measures mean PSNR and median time for the AE-P paper's loss patterns on 256x256 grayscale images.

The "fsr" variants need opencv-contrib-python-headless in place of opencv-python-headless.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from degradations import BLOCK_SIZE, PATTERNS, make_loss_pattern

from streamconceal import conceal
from streamconceal.concealment import weights
from streamconceal.concealment.smooth_fill import fill_smoothly
from streamconceal.concealment.spatial.aep import fill
from streamconceal.concealment.spatial.aep.network import AepNetwork
from streamconceal.concealment.spatial.aep.settings import PAPER_SETTINGS, AepSettings


def conceal_bilinear(damaged: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Interpolate from the four block edges, weighted by distance, as the H.264 reference decoder does."""
    result, pending = damaged.astype(float), lost.copy()
    offsets = np.indices((BLOCK_SIZE, BLOCK_SIZE)).transpose(1, 2, 0)
    for corner in np.argwhere(lost[::BLOCK_SIZE, ::BLOCK_SIZE]) * BLOCK_SIZE:
        edges = []
        for axis, position in ((0, -1), (0, BLOCK_SIZE), (1, -1), (1, BLOCK_SIZE)):
            if 0 <= corner[axis] + position < lost.shape[axis]:
                source = corner + np.where(np.arange(2) == axis, position, offsets)
                edges.append(
                    ((source[..., 0], source[..., 1]), BLOCK_SIZE + 1 - abs(offsets[..., axis] - position))
                )
        valid_edges = [edge for edge in edges if not lost[edge[0]].any()]
        if len(valid_edges) < 2:
            valid_edges = [edge for edge in edges if not pending[edge[0]].any()]
        block = np.s_[corner[0] : corner[0] + BLOCK_SIZE, corner[1] : corner[1] + BLOCK_SIZE]
        values = [result[indices] for indices, _ in valid_edges]
        edge_weights = [weight for _, weight in valid_edges]
        result[block], pending[block] = np.average(values, 0, edge_weights) if valid_edges else 128, False
    return result.round().astype(np.uint8)


def conceal_fsr(damaged: np.ndarray, lost: np.ndarray, level: str) -> np.ndarray:
    result = np.empty_like(damaged)
    cv2.xphoto.inpaint(damaged, np.uint8(~lost), result, getattr(cv2.xphoto, f"INPAINT_FSR_{level}"))
    return np.where(lost, result, damaged)


def conceal_unguided_aep(damaged: np.ndarray, lost: np.ndarray, settings: AepSettings) -> np.ndarray:
    """Run AE-P without the convolutional predictor. Pixels outside all templates use the smooth fill."""
    torch.manual_seed(0)
    plane = fill_smoothly(damaged, lost) / 255
    if settings.pretrained:
        network = weights.load_weights(AepNetwork(), "aep")
    else:
        network = fill.adapt_network(AepNetwork(), plane, lost, settings)
    return np.rint(255 * fill.fill_plane(network, plane, lost, settings)).astype(np.uint8)


UNGUIDED = AepSettings(guide_weight=0)
AEP_VARIANTS = {
    "paper": PAPER_SETTINGS,
    "paper-no-correction": replace(PAPER_SETTINGS, correction=False),
    "paper-no-order": replace(PAPER_SETTINGS, ordered_scan=False),
    "unguided": UNGUIDED,
    "unguided-no-correction": replace(UNGUIDED, correction=False),
    "unguided-no-order": replace(UNGUIDED, ordered_scan=False),
}
VARIANTS = {
    "bilinear": conceal_bilinear,
    "fsr-fast": partial(conceal_fsr, level="FAST"),
    "fsr-best": partial(conceal_fsr, level="BEST"),
    **{name: partial(conceal_unguided_aep, settings=settings) for name, settings in AEP_VARIANTS.items()},
    **{
        f"{method}-{mode}": partial(conceal, method=method, mode=mode)
        for method in ("auto", "aep")
        for mode in ("live", "standard", "offline")
    },
}


def measure_variant(variant: str, image: np.ndarray, pattern: str) -> tuple[float, float]:
    lost = make_loss_pattern(pattern, image.shape)
    start = time.perf_counter()
    result = VARIANTS[variant](image * ~lost, lost)
    return cv2.PSNR(result, image), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--patterns", nargs="+", choices=PATTERNS, default=PATTERNS)
    args = parser.parse_args()
    images = [
        cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)[:256, :256] for path in sorted(args.directory.iterdir())
    ]
    print("variant", "pattern", "dB", "seconds", sep="\t")
    for variant in args.variants:
        for pattern in args.patterns:
            scores, seconds = zip(
                *(measure_variant(variant, image, pattern) for image in images), strict=True
            )
            print(
                variant, pattern, f"{np.mean(scores):.2f}", f"{np.median(seconds):.3f}", sep="\t", flush=True
            )


if __name__ == "__main__":
    main()
