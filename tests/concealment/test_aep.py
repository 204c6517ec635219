import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from streamconceal.concealment import weights
from streamconceal.concealment.smooth_fill import fill_smoothly
from streamconceal.concealment.spatial.aep import fill, network, search, templates
from streamconceal.concealment.spatial.aep.scan import PixelScan
from streamconceal.concealment.spatial.aep.settings import PAPER_SETTINGS, AepSettings
from streamconceal.concealment.spatial.aep.templates import PaddedPlane
from tests.support.synthetic_images import compute_psnr, make_block_mask, make_scene

PLANE, LOST = make_scene() / np.float32(255), make_block_mask()
UNGUIDED_SETTINGS = AepSettings(guide_weight=0)


@pytest.fixture(scope="module")
def pretrained_network():
    return weights.load_weights(network.AepNetwork(), "aep")


def test_rotating_picture_permutes_templates():
    def read_all_templates(plane):
        center = np.zeros(plane.shape, bool)
        center[8, 8] = True
        padded_plane = PaddedPlane(plane, center)
        return {
            tuple(row)
            for row in padded_plane.read_templates(
                padded_plane.get_flat_indices(center).repeat(8), np.arange(8)
            )[0]
        }

    plane = np.arange(17.0 * 17).reshape(17, 17)
    assert len(read_all_templates(plane)) == 8
    assert read_all_templates(plane) == read_all_templates(np.rot90(plane)) == read_all_templates(plane.T)


def test_samples_contain_only_received_pixels():
    samples = PaddedPlane(np.where(LOST, np.nan, PLANE + 1), LOST).draw_samples(
        10**6, np.random.default_rng(0)
    )
    assert len(samples) > 10_000
    assert (samples >= 1).all()


def test_layer_sizes_match_table_1():
    def get_layer_sizes(*parts):
        return [layer.out_features for part in parts for layer in part if isinstance(layer, torch.nn.Linear)]

    aep_network = network.AepNetwork()
    assert get_layer_sizes(aep_network.encoder, aep_network.decoder) == [
        45,
        40,
        35,
        30,
        25,
        30,
        35,
        40,
        45,
        49,
    ]
    assert get_layer_sizes(aep_network.predictor) == [20, 15, 10, 5, 1]


def test_exhaustive_search_matches_two_step_search_of_paper():
    generator = torch.Generator().manual_seed(0)
    features, samples = (torch.rand(2048 + 5, size, generator=generator) for size in (25, 56))
    adjacent_known = (torch.rand(5, 6, generator=generator) < 0.5).float()
    index = search.SampleIndex(features[5:], samples[5:])
    nearest = index.find_nearest(features[:5], samples[:5], adjacent_known, candidate_count=2048)
    for query in range(5):
        feature_distances = (features[5:] - features[query]).norm(dim=1)
        shortlist = feature_distances.argsort()[:500]
        compared = torch.cat([torch.ones(49), adjacent_known[query], torch.zeros(1)])
        pixel_distances = ((samples[5:][shortlist] - samples[query]) * compared).norm(dim=1)
        assert set(nearest.indices[query].tolist()) == set(shortlist[pixel_distances.argsort()[:50]].tolist())
        assert torch.allclose(nearest.distance[query], feature_distances[nearest.indices[query]], atol=1e-4)


def test_scan_starts_at_most_credible_corner():
    lost = np.zeros((30, 30), bool)
    lost[12:18, 12:18] = True
    plane = np.zeros((30, 30))
    plane[18:, :12] = 1

    def estimate(supports, _):
        """Return the lowest variance next to the bright quadrant."""
        variance = 1.01 - supports[:, : templates.SUPPORT_SIZE].mean(1)
        return np.stack([0 * variance, 0 * variance, variance], 1)

    def fill_first_round(settings):
        padded_plane = PaddedPlane(plane, lost)
        flat_indices = PixelScan(padded_plane, lost, estimate, settings).fill_round()
        return (
            np.transpose(np.unravel_index(flat_indices, padded_plane.values.shape)) - templates.PADDING
        ).tolist()

    assert fill_first_round(PAPER_SETTINGS) == [[17, 12]]
    assert len(fill_first_round(replace(PAPER_SETTINGS, ordered_scan=False))) == 20


def test_correction_restores_periodic_texture(pretrained_network):
    texture = np.tile(np.random.default_rng(0).random((5, 5), np.float32), (20, 20))[:96, :96]
    on, off = (
        compute_psnr(
            fill.fill_plane(
                pretrained_network, texture * ~LOST, LOST, replace(UNGUIDED_SETTINGS, correction=flag)
            ),
            texture,
            1,
        )
        for flag in (True, False)
    )
    assert on > off + 10


def test_unguided_scan_outperforms_smooth_fill_on_edges(pretrained_network):
    smooth = fill_smoothly(PLANE, LOST)
    assert (
        compute_psnr(fill.fill_plane(pretrained_network, smooth, LOST, UNGUIDED_SETTINGS), PLANE, 1)
        > compute_psnr(smooth, PLANE, 1) + 1
    )


def test_training_from_scratch_learns_from_input_picture():
    torch.manual_seed(0)
    untrained = network.AepNetwork()
    before = copy.deepcopy(untrained.state_dict())
    trained = fill.adapt_network(untrained, PLANE * ~LOST, LOST, replace(PAPER_SETTINGS, training_steps=400))
    samples = torch.from_numpy(
        PaddedPlane(PLANE, ~np.ones_like(LOST)).draw_samples(2000, np.random.default_rng(1))
    )
    assert (trained(samples)[1] - samples[:, -1]).square().mean() < samples[:, -1].var() / 3
    assert all((tensor == before[name]).all() for name, tensor in untrained.state_dict().items())
