import cv2
import numpy as np
import pytest
import torch

from streamconceal import conceal
from streamconceal.concealment import weights
from streamconceal.concealment.spatial.rha import objective
from streamconceal.concealment.spatial.rha.blind_spot import BlindSpotNetwork
from streamconceal.concealment.spatial.rha.denoiser import MIN_IMPULSE_RATE
from streamconceal.concealment.spatial.rha.dense import DenseRha
from streamconceal.concealment.spatial.rha.impulse_detector import (
    find_impulse_candidates,
    measure_impulse_rate,
)
from streamconceal.images.api import find_outliers
from tests.support.synthetic_images import add_impulses, compute_psnr, make_block_mask, make_scene

IMAGE, LOST = make_scene(), make_block_mask()
NO_LOSS = np.zeros_like(LOST)


def test_proximal_operators_shrink_entries_and_groups():
    residual = torch.tensor([[3.0, -0.3], [-4.0, 0.4]])
    assert torch.allclose(objective.apply_l1_shrinkage(residual, 1), torch.tensor([[2.0, 0], [-3, 0]]))
    assert torch.allclose(objective.apply_l21_shrinkage(residual, 1), torch.tensor([[2.4, 0], [-3.2, 0]]))


class StubAutoencoder:
    """An autoencoder whose reconstruction in each round is the input times the next item of `levels`."""

    def __init__(self, levels):
        self.levels = iter(levels)

    def train_round(self, *_):
        self.level = next(self.levels)

    def decompose(self, corrupt, known):
        return objective.Decomposition(corrupt * self.level, corrupt * 0, corrupt * 0)


@pytest.mark.parametrize(
    ("levels", "deadline", "expected_reason"),
    [
        ([0.5, 1], None, "constraint met"),
        ([0.5, 0.5], None, "fixed point"),
        ([0.1, 0.2, 0.3], None, "out of rounds"),
        ([0.1], -1.0, "out of time"),
    ],
)
def test_algorithm_1_returns_stop_reason(levels, deadline, expected_reason):
    ones = torch.ones(2, 1, 4, 4)
    assert (
        objective.train_alternating(StubAutoencoder(levels), ones, ones, round_count=3, deadline=deadline)[1]
        == expected_reason
    )


def make_ramps(count):
    level, slope = torch.rand(2, count, 1, 1, 1)
    return 0.3 + 0.4 * level + (slope - 0.5) * torch.linspace(-0.3, 0.3, 8).expand(8, 8)


def test_dense_network_trained_on_corrupt_data_denoises_unseen_data():
    torch.manual_seed(0)
    clean = make_ramps(900)
    impulses, known = torch.rand(clean.shape) < 0.05, (torch.rand(clean.shape) > 0.3).float()
    corrupt = torch.where(impulses, (clean < 0.5).float(), clean) * known
    rha = DenseRha(64, learning_rate=3e-3)
    objective.train_alternating(rha, corrupt[:800], known[:800], round_count=40)
    decomposition = rha.decompose(corrupt[800:], known[800:])
    assert (decomposition.low_rank - clean[800:]).square().mean().sqrt() < 0.06
    assert (decomposition.outlier_probability == impulses[800:] * known[800:]).float().mean() > 0.99


def test_l21_shrinkage_detects_pixel_defective_in_all_pictures():
    torch.manual_seed(0)
    corrupt = make_ramps(400)
    corrupt[..., 2, 5] = torch.rand(400, 1).round()
    rha = DenseRha(64, threshold=5, shrink=objective.apply_l21_shrinkage)
    decomposition, _ = objective.train_alternating(rha, corrupt, torch.ones_like(corrupt), round_count=10)
    assert decomposition.outlier_probability.amax((0, 1)).nonzero().tolist() == [[2, 5]]


def test_blind_spot_prediction_ignores_center_pixel():
    network = weights.load_weights(BlindSpotNetwork(), "rha")
    picture = (torch.from_numpy(IMAGE)[None, None] / 255).requires_grad_()
    network(picture, torch.ones_like(picture))[0][0, 0, 40, 40].backward()
    influence = picture.grad[0, 0].abs()
    assert influence[40, 40] < 0.01 < influence[39:42, 39:42].max()


def test_indexed_evaluation_matches_dense_evaluation():
    network, picture = (
        weights.load_weights(BlindSpotNetwork(), "rha"),
        torch.from_numpy(IMAGE[:, :77])[None, None] / 255,
    )
    confidence, indices = torch.from_numpy(~LOST[:, :77])[None, None].float(), torch.arange(picture.numel())
    indices = indices[(indices % 3 == 0) | (indices == indices[-1])]
    for sparse_output, dense_output in zip(
        network(picture, confidence, indices), network(picture, confidence), strict=True
    ):
        torch.testing.assert_close(
            sparse_output.flatten(), dense_output.flatten()[indices], atol=3e-3, rtol=0
        )


@pytest.mark.parametrize("rate", [0.02, 0.5])
def test_impulse_candidates_include_large_impulses(rate):
    noisy = add_impulses(IMAGE, rate)
    candidates = find_impulse_candidates(noisy / np.float32(255), NO_LOSS)
    assert candidates[cv2.absdiff(noisy, IMAGE) > 32].mean() > 0.99
    assert candidates[noisy == IMAGE].mean() < 0.2 + rate


@pytest.mark.parametrize("mode", ["live", "standard"])
def test_rha_removes_impulses_and_fills_lost_regions(mode):
    noisy = add_impulses(IMAGE, 0.2)
    result = conceal(noisy * ~LOST, LOST, method="rha", mode=mode, denoise=True)
    assert (
        compute_psnr(result[~LOST], IMAGE[~LOST])
        > compute_psnr(cv2.medianBlur(noisy, 3)[~LOST], IMAGE[~LOST]) + 3
    )
    assert compute_psnr(result, IMAGE) > 28


def test_denoising_reduces_gaussian_noise():
    noisy = (IMAGE + np.random.default_rng(0).normal(0, 12, IMAGE.shape)).clip(0, 255).astype(np.uint8)
    assert compute_psnr(conceal(noisy, NO_LOSS, denoise=True), IMAGE) > compute_psnr(noisy, IMAGE) + 4


def test_denoising_preserves_clean_image():
    assert compute_psnr(conceal(IMAGE, NO_LOSS, denoise=True), IMAGE) > 50


def test_denoising_preserves_text():
    page = np.full((96, 256), 255, np.uint8)
    for line in range(4):
        cv2.putText(page, "Dots, i.e. 1.5; and thin lines", (3, 18 + 20 * line), 0, 0.45, 0, 1, cv2.LINE_AA)
    assert compute_psnr(conceal(page, np.zeros(page.shape, bool), denoise=True), page) > 50


@pytest.mark.parametrize("rate", [0, 0.02])
def test_sampled_detection_denoises_large_frame(rate):
    frame = np.tile(IMAGE, (5, 6))
    result = conceal(add_impulses(frame, rate), np.zeros(frame.shape, bool), mode="live", denoise=True)
    assert compute_psnr(result, frame) > 40


@pytest.mark.parametrize(("rate", "run_length"), [(0.004, 1), (0.01, 2), (0.9, 1)])
def test_prefilter_rejects_clean_plane_and_accepts_noisy_plane(rate, run_length):
    frame, rng = np.tile(IMAGE, (2, 2)) / np.float32(255), np.random.default_rng(0)
    hit, values = (rng.random((192, 192 // run_length), np.float32).repeat(run_length, 1) for _ in range(2))
    noisy, intact = np.where(hit < rate, values.round(), frame), np.zeros(frame.shape, bool)
    assert measure_impulse_rate(frame, intact) < MIN_IMPULSE_RATE < measure_impulse_rate(noisy, intact) / 2
    assert find_outliers(noisy).any()


def test_outlier_map_matches_added_impulses():
    noisy = add_impulses(IMAGE, 0.1)
    added = noisy.astype(float) - IMAGE
    outliers = find_outliers(noisy, LOST)
    assert not outliers[LOST].any()
    assert np.abs(outliers - added)[~LOST].mean() < np.abs(added).mean() / 10
