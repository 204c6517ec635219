"""Applies AE-P to an entire plane."""

import copy

import numpy as np

from streamconceal.concealment.deadlines import is_expired
from streamconceal.concealment.spatial.aep.estimator import PixelEstimator, prepare_network_input
from streamconceal.concealment.spatial.aep.network import BATCH_SIZE, AepNetwork, train_network
from streamconceal.concealment.spatial.aep.scan import PixelScan
from streamconceal.concealment.spatial.aep.settings import AepSettings
from streamconceal.concealment.spatial.aep.templates import PaddedPlane
from streamconceal.concealment.spatial.tiles import find_boundary_pixels, iter_tiles

TILE_SIZE, TILE_MARGIN = 512, 96
"""The search for similar samples covers the tile and its margin."""
FINE_TUNING_LEARNING_RATE = 2e-4


def adapt_network(
    network: AepNetwork,
    plane: np.ndarray,
    lost: np.ndarray,
    settings: AepSettings,
    deadline: float | None = None,
) -> AepNetwork:
    """Return a copy of `network`, trained on the received pixels of `plane`."""
    adapted_network = copy.deepcopy(network)
    raw_samples = PaddedPlane(plane, lost).draw_samples(settings.sample_count, np.random.default_rng(0))
    if len(raw_samples) < BATCH_SIZE:
        return adapted_network
    samples = prepare_network_input(raw_samples, adapted_network, settings)[0]
    if settings.pretrained:
        train_network(
            adapted_network,
            samples,
            settings.training_steps,
            learning_rate=FINE_TUNING_LEARNING_RATE,
            freeze_encoder=False,
            deadline=deadline,
        )
    else:
        train_network(adapted_network, samples, settings.training_steps, deadline=deadline)
    return adapted_network


def fill_plane(
    network: AepNetwork,
    guide: np.ndarray,
    lost: np.ndarray,
    settings: AepSettings,
    deadline: float | None = None,
) -> np.ndarray:
    """Reconstruct the `lost` pixels of `guide`, a plane from 0 to 1 that contains an initial estimate of
    them.
    """
    filled = guide.copy()
    boundary_mask = find_boundary_pixels(lost, settings.max_distance)
    for tile in iter_tiles(boundary_mask, TILE_SIZE, TILE_MARGIN):
        if is_expired(deadline):
            break
        padded_plane = PaddedPlane(guide[tile.window], lost[tile.window])
        fill_mask = np.zeros(padded_plane.plane.shape, bool)
        fill_mask[tile.inner] = boundary_mask[tile.core]
        estimator = PixelEstimator(
            network, padded_plane.draw_samples(settings.sample_count, np.random.default_rng(0)), settings
        )
        scan = PixelScan(padded_plane, fill_mask, estimator, settings)
        while not is_expired(deadline) and len(scan.fill_round()):
            pass
        filled[tile.core] = padded_plane.plane[tile.inner]
    return filled
