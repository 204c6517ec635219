"""Measures PSNR before and after `denoise=True` on a directory of images.

The exit status is 1 unless all noisy images improve and all clean images stay above MIN_CLEAN_PSNR.
"""

import argparse
import sys
from pathlib import Path

import cv2
import numpy as np
from degradations import add_noise

import streamconceal

MIN_CLEAN_PSNR = 45
NOISES = {
    # Gaussian sigma in 8-bit levels, fraction of impulses, whether the impulses are salt and pepper
    "clean": (0, 0, False),
    "salt and pepper 1%": (0, 0.01, True),
    "salt and pepper 20%": (0, 0.2, True),
    "random impulses 20%": (0, 0.2, False),
    "Gaussian 15": (15, 0, False),
    "Gaussian 10, random impulses 10%": (10, 0.1, False),
    "Gaussian 25, salt and pepper 5%": (25, 0.05, True),
}


def compute_scores(image: np.ndarray, noisy: np.ndarray, mode: str) -> list[float]:
    denoised = streamconceal.conceal(
        noisy, np.zeros(image.shape, bool), method="rha", mode=mode, denoise=True
    )
    results = (noisy, cv2.medianBlur(noisy, 3), denoised)
    return [np.inf if (result == image).all() else cv2.PSNR(result, image) for result in results]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--mode", default="standard")
    args = parser.parse_args()
    images = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in sorted(args.directory.iterdir())]
    print("noise", "input", "3x3 median", "rha", "rha, worst image", sep="\t")
    passed = True
    for name, noise in NOISES.items():
        table = np.array([compute_scores(image, add_noise(image, *noise), args.mode) for image in images])
        print(name, *(f"{db:.2f}" for db in (*table.mean(0), table[:, 2].min())), sep="\t", flush=True)
        passed &= (table[:, 2] > (MIN_CLEAN_PSNR if name == "clean" else table[:, 0])).all()
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
