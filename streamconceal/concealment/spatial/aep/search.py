"""Nearest-neighbor search for a support area: first in feature space, then in pixel space."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from streamconceal.concealment.spatial.aep.templates import SUPPORT_SIZE

NEAREST_BY_FEATURES = 500
NEAREST_BY_PIXELS = 50
LEAF_SIZE = 64


class NearestSamples(NamedTuple):
    indices: Tensor
    """Sample indices, of shape (queries, 50)."""
    distance: Tensor
    """Distances in feature space."""


class SampleIndex:
    """Partitions samples by feature into equal-sized leaves, so a query reads only the nearest leaves."""

    def __init__(self, features: Tensor, samples: Tensor) -> None:
        # Distances are differences of squares, which lose precision far from the origin.
        self._origin = features.mean(0)
        features = features - self._origin
        self._leaves = _split_into_leaves(features)
        self._centroids = features[self._leaves].mean(1)
        self._feature_table = self._build_table(features, features.square().sum(1, keepdim=True))
        support, adjacent = samples[:, :SUPPORT_SIZE], samples[:, SUPPORT_SIZE:-1]
        self._pixel_table = self._build_table(
            support, adjacent, support.square().sum(1, keepdim=True), adjacent.square()
        )

    def find_nearest(
        self, features: Tensor, samples: Tensor, adjacent_known: Tensor, candidate_count: int
    ) -> NearestSamples:
        features = features - self._origin
        centroid_distances = torch.addmm(
            self._centroids.square().sum(1), features, self._centroids.T, alpha=-2
        )
        leaves = _find_smallest(centroid_distances, candidate_count // LEAF_SIZE)
        ones = torch.ones_like(features[:, :1])
        feature_distances = _compute_dot_products(
            self._feature_table, leaves, torch.cat([-2 * features, ones], 1)
        )
        masked_pixels = torch.cat(
            [samples[:, :SUPPORT_SIZE], samples[:, SUPPORT_SIZE:-1] * adjacent_known], 1
        )
        pixel_distances = _compute_dot_products(
            self._pixel_table, leaves, torch.cat([-2 * masked_pixels, ones, adjacent_known], 1)
        )
        if feature_distances.shape[1] > NEAREST_BY_FEATURES:
            shortlist = _find_smallest(feature_distances, NEAREST_BY_FEATURES)
            selected_indices = shortlist.gather(
                1, _find_smallest(pixel_distances.gather(1, shortlist), NEAREST_BY_PIXELS)
            )
        else:
            selected_indices = _find_smallest(pixel_distances, NEAREST_BY_PIXELS)
        query_norms = features.square().sum(1, keepdim=True)
        squared_distances = feature_distances.gather(1, selected_indices) + query_norms
        return NearestSamples(
            self._leaves[leaves].flatten(1).gather(1, selected_indices),
            squared_distances.clamp_min(1e-8).sqrt(),
        )

    def _build_table(self, *columns: Tensor) -> Tensor:
        return torch.cat(columns, 1)[self._leaves].mT.contiguous()


def _find_smallest(values: Tensor, count: int) -> Tensor:
    return values.topk(min(count, values.shape[1]), largest=False, sorted=False).indices


def _compute_dot_products(table: Tensor, leaves: Tensor, queries: Tensor) -> Tensor:
    """Return each query's dot product with every sample of its `leaves`. An embedding bag avoids a copy."""
    dimension = table.shape[1]
    offsets = torch.arange(dimension, device=table.device, dtype=torch.int32)
    rows = leaves.int()[..., None] * dimension + offsets
    weights = queries[:, None].expand(rows.shape).reshape(-1, dimension)
    sums = functional.embedding_bag(
        rows.view(-1, dimension), table.view(-1, LEAF_SIZE), mode="sum", per_sample_weights=weights
    )
    return sums.view(len(queries), -1)


def _split_into_leaves(features: Tensor) -> Tensor:
    """Return (leaves, LEAF_SIZE) sample indices, by median splits along principal axes.

    Samples beyond the largest power-of-two number of leaves are omitted.
    """
    depth = (len(features) // LEAF_SIZE).bit_length() - 1
    groups = torch.arange(LEAF_SIZE << depth, device=features.device)[None]
    for _ in range(depth):
        members = features[groups]
        members -= members.mean(1, keepdim=True)
        covariance = members.mT @ members
        axis = members[:, :1].mT
        for _ in range(4):
            axis = functional.normalize(covariance @ axis, dim=1)
        groups = groups.gather(1, (members @ axis)[..., 0].argsort(1)).view(2 * len(groups), -1)
    return groups
