"""Applies the convolutional RHA to single float32 planes from 0 to 1."""

import math
from typing import NamedTuple

import numpy as np
import torch

from streamconceal.concealment.devices import enable_training, get_device, to_batch
from streamconceal.concealment.spatial.rha.blind_spot import BlindSpotNetwork
from streamconceal.concealment.spatial.rha.convolutional import (
    NATURAL_IMPULSE_RATE,
    ConvolutionalRha,
    PixelSample,
)
from streamconceal.concealment.spatial.rha.grain import estimate_noise_variance, remove_grain
from streamconceal.concealment.spatial.rha.impulse_detector import (
    find_impulse_candidates,
    is_fine_detail,
    measure_impulse_rate,
)
from streamconceal.concealment.spatial.rha.objective import train_alternating

CROP_SIZE = 48
INITIAL_ROUND_COUNT, INITIAL_CROP_COUNT = 4, 320
UPDATE_CROP_COUNT = 32
PROBE_GRID, PROBE_SAMPLES = 5, 6000
INLIER_SAMPLES = 2048
"""Approximate number of non-candidate pixels that are sampled to represent all the others."""
MIN_IMPULSE_RATE = NATURAL_IMPULSE_RATE / 4
"""This is well below the network's detection threshold, so that the prefilter does not override the network.
"""


class DenoiseResult(NamedTuple):
    plane: np.ndarray
    outliers: np.ndarray
    """The sparse component S: the value that impulse noise added to each pixel."""


class Denoiser:
    def __init__(self, network: BlindSpotNetwork) -> None:
        self._rha = ConvolutionalRha(network)
        self._rng = np.random.default_rng(0)
        self.is_adapted = False

    def __call__(self, plane: np.ndarray, lost: np.ndarray, pass_count: int) -> DenoiseResult:
        sparse = outlier_probability = np.zeros_like(plane)
        if not self._is_impulse_free(plane, lost):
            sparse, outlier_probability = self._estimate_impulses(plane, lost, pass_count)
        cleaned = plane - sparse
        if noise_variance := estimate_noise_variance(cleaned, lost):
            prediction = self._rha.predict_low_rank(*self._to_tensors(plane, ~lost, outlier_probability))
            cleaned = remove_grain(cleaned, prediction[0, 0].cpu().numpy(), lost, noise_variance)
        return DenoiseResult(cleaned, sparse)

    def _is_impulse_free(self, plane: np.ndarray, lost: np.ndarray) -> bool:
        """Test for the common case cheaply: with a median filter, then with the network on a sample."""
        if measure_impulse_rate(plane, lost) < MIN_IMPULSE_RATE or is_fine_detail(plane, lost):
            return True
        if plane.size > 4 * (PROBE_GRID * CROP_SIZE) ** 2:
            plane, lost = _build_mosaic(plane), _build_mosaic(lost)
        candidate_mask = find_impulse_candidates(plane, lost)
        sample = self._select_sample(
            candidate_mask, max(int(np.count_nonzero(candidate_mask)) // PROBE_SAMPLES, 1)
        )
        corrupt, known = self._to_tensors(plane, ~lost)
        return not self._rha.has_impulses(corrupt, known, sample)

    def _estimate_impulses(self, plane: np.ndarray, lost: np.ndarray, pass_count: int) -> np.ndarray:
        """Return two planes: the sparse component and the outlier probability."""
        sample = self._select_sample(find_impulse_candidates(plane, lost), 1)
        self._rha.pass_count = pass_count
        corrupt, known = self._to_tensors(plane, ~lost)
        decomposition = self._rha.decompose_sample(corrupt, known, sample)
        result = sample.weight.new_zeros((2, plane.size))
        result[:, sample.indices] = torch.cat(
            [decomposition.sparse, decomposition.outlier_probability]
        ).flatten(1)
        return result.view(2, *plane.shape).cpu().numpy()

    def _select_sample(self, candidate_mask: np.ndarray, step: int) -> PixelSample:
        """Select every `step`-th pixel of `candidate_mask`, and about `INLIER_SAMPLES` other pixels."""
        inlier_step = max(candidate_mask.size // INLIER_SAMPLES, 2)
        # A step that is not coprime with the width would sample only some of the columns.
        while math.gcd(inlier_step, candidate_mask.shape[1]) != 1:
            inlier_step += 1
        index_groups = (
            np.flatnonzero(candidate_mask)[::step],
            np.flatnonzero(~candidate_mask.ravel()[::inlier_step]) * inlier_step,
        )
        weight = np.repeat(np.array([step, inlier_step], np.float32), [len(group) for group in index_groups])
        device = get_device(self._rha.network)
        return PixelSample(
            *(torch.from_numpy(array).to(device) for array in (np.concatenate(index_groups), weight))
        )

    def _to_tensors(self, *planes: np.ndarray) -> list[torch.Tensor]:
        return [to_batch([plane], self._rha.network) for plane in planes]

    @enable_training()
    def adapt(self, plane: np.ndarray, lost: np.ndarray, deadline: float | None) -> None:
        """Run Algorithm 1 on crops of `plane`: several rounds on the first call, one short round on later
        calls.
        """
        if min(plane.shape) < CROP_SIZE:
            return
        round_count, crop_count = (
            (1, UPDATE_CROP_COUNT) if self.is_adapted else (INITIAL_ROUND_COUNT, INITIAL_CROP_COUNT)
        )
        plane_and_mask = torch.cat(self._to_tensors(plane, ~lost), 1)
        corners = self._rng.integers(np.subtract(plane.shape, CROP_SIZE - 1), size=(crop_count, 2))
        crops = [
            plane_and_mask[..., y : y + CROP_SIZE, x : x + CROP_SIZE].rot90(rotation, (2, 3))
            for rotation, (y, x) in enumerate(corners)
        ]
        corrupt, known = torch.cat(crops).chunk(2, 1)
        self._rha.pass_count = 2
        train_alternating(
            self._rha,
            corrupt,
            known,
            round_count=round_count,
            initial=self._rha.decompose(corrupt, known),
            deadline=deadline,
        )
        self.is_adapted = True


def _build_mosaic(plane: np.ndarray) -> np.ndarray:
    starts = (np.linspace(0, max(0, side - CROP_SIZE), PROBE_GRID, dtype=int) for side in plane.shape)
    return plane[
        np.ix_(
            *(np.add.outer(offsets, np.arange(min(CROP_SIZE, *plane.shape))).ravel() for offsets in starts)
        )
    ]
