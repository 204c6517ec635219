"""Samples grayscale training crops from photos at many scales and angles, and from collages of them."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

VIEWS_PER_PHOTO = 20
COLLAGE_FRACTION = 0.15
MAX_SIDE_PIXELS = 1600


class CropSampler:
    def __init__(self, directories: Iterable[Path], rng: np.random.Generator) -> None:
        self.rng = rng
        paths = [path for directory in directories for path in sorted(directory.iterdir())]
        self.views = [
            self._generate_view(photo) for photo in map(_read_photo, paths) for _ in range(VIEWS_PER_PHOTO)
        ]
        self.views += [self._generate_collage() for _ in range(int(COLLAGE_FRACTION * len(self.views)))]

    def generate_crops(self, crop_count: int, size: int) -> np.ndarray:
        """Return a float32 array of shape (crop_count, size, size), with values from 0 to 1."""
        return np.stack([self._generate_textured_crop(size) for _ in range(crop_count)])

    def _generate_textured_crop(self, size: int) -> np.ndarray:
        # Reject most low-contrast crops, such as sky or blur, which contribute little to training.
        while (crop := self._generate_crop(size)).std() < self.rng.uniform(0, 0.1):
            pass
        crop = crop ** self.rng.uniform(0.7, 1.4)
        return 1 - crop if self.rng.random() < 0.3 else crop

    def _generate_crop(self, size: int) -> np.ndarray:
        view = self.views[self.rng.integers(len(self.views))]
        top, left = (self.rng.integers(side - size + 1) for side in view.shape)
        crop = np.rot90(view[top : top + size, left : left + size], self.rng.integers(4))
        return crop[:: self.rng.choice([1, -1])] / np.float32(255)

    def _generate_view(self, photo: np.ndarray) -> np.ndarray:
        gray = cv2.transform(photo, self.rng.dirichlet([1, 2, 1.5])[None])
        height, width = gray.shape
        if self.rng.random() < 0.35:
            rotation = cv2.getRotationMatrix2D((width / 2, height / 2), self.rng.normal(0, 15), 1)
            gray = cv2.warpAffine(gray, rotation, (width, height), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
        min_side = min(height, width)
        scale = np.exp(self.rng.uniform(np.log(176), np.log(min(min_side, 560)))) / min_side
        aspect_ratio = self.rng.uniform(0.85, 1.18)
        return cv2.resize(
            gray, None, fx=scale * aspect_ratio, fy=scale / aspect_ratio, interpolation=cv2.INTER_AREA
        )

    def _generate_collage(self, size: int = 640) -> np.ndarray:
        """Return overlapping textured shapes, with more long edges, corners and thin lines than photos."""
        canvas = np.full((size, size), 128, np.uint8)
        for radius in np.sort(np.exp(self.rng.uniform(np.log(20), np.log(400), 70)))[::-1]:
            texture = cv2.resize(self._generate_crop(128), (size, size))
            gain, level = self.rng.uniform(20, 160), self.rng.uniform(10, 245)
            fill = cv2.convertScaleAbs(texture, alpha=gain, beta=level - gain * cv2.mean(texture)[0])
            cv2.copyTo(fill, self._generate_shape_mask(size, radius), canvas)
        return cv2.resize(cv2.GaussianBlur(canvas, (0, 0), 0.7), None, fx=0.5, fy=0.5)

    def _generate_shape_mask(self, size: int, radius: float) -> np.ndarray:
        mask = np.zeros((size, size), np.uint8)
        center = self.rng.uniform(0, size, 2).tolist()
        angle = self.rng.uniform(0, 180) if self.rng.random() < 0.7 else 90 * self.rng.integers(2)
        box = (center, (2 * radius, max(2, radius * self.rng.uniform(0, 1.2) ** 2)), float(angle))
        if self.rng.random() < 0.5:
            return cv2.ellipse(mask, box, 1, int(self.rng.choice([-1, -1, 3, 8])))
        return cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), 1)


def _read_photo(path: Path) -> np.ndarray:
    photo = cv2.imread(str(path))
    if photo is None:
        raise SystemExit(f"{path} is not an image")
    scale = min(1, MAX_SIDE_PIXELS / max(photo.shape))
    return cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
