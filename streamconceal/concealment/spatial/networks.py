"""Applies the spatial networks to float32 planes from 0 to 1. This module imports torch."""

import copy
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from streamconceal.concealment import weights
from streamconceal.concealment.devices import enable_training, find_device
from streamconceal.concealment.spatial import predictor
from streamconceal.concealment.spatial.aep import fill as aep
from streamconceal.concealment.spatial.aep.network import AepNetwork
from streamconceal.concealment.spatial.method_selector import MethodConfig
from streamconceal.concealment.spatial.rha.blind_spot import BlindSpotNetwork
from streamconceal.concealment.spatial.rha.denoiser import Denoiser
from streamconceal.concealment.spatial.unet import UNet

ADAPTATION_STEPS = 100


class SpatialNetworks:
    def __init__(self, device: str) -> None:
        self._device = find_device(device)
        self._predictor = self._pretrained_predictor = _load_pretrained(UNet, "predictor", self._device)
        self._adapted_aep: AepNetwork | None = None

    @cached_property
    @enable_training()
    def denoiser(self) -> Denoiser:
        return Denoiser(copy.deepcopy(_load_pretrained(BlindSpotNetwork, "rha", self._device)))

    @cached_property
    def _pretrained_aep(self) -> AepNetwork:
        return _load_pretrained(AepNetwork, "aep", self._device)

    @enable_training()
    def adapt(
        self, config: MethodConfig, plane: np.ndarray, lost: np.ndarray, deadline: float | None
    ) -> None:
        """Fine-tune the networks of `config` on `plane`. They are used until `reset_adaptation` is called."""
        if config.aep and config.aep.training_steps:
            self._adapted_aep = aep.adapt_network(self._pretrained_aep, plane, lost, config.aep, deadline)
        self._predictor = predictor.adapt_network(
            self._pretrained_predictor, plane, lost, ADAPTATION_STEPS, deadline
        )

    def reset_adaptation(self) -> None:
        self._predictor, self._adapted_aep = self._pretrained_predictor, None

    def fill_planes(
        self,
        config: MethodConfig,
        planes: Sequence[np.ndarray],
        masks: Sequence[np.ndarray],
        view_count: int,
        deadline: float | None,
    ) -> list[np.ndarray]:
        predictions = predictor.predict_planes(self._predictor, planes, masks, view_count)
        if config.aep is None:
            return predictions
        network = self._adapted_aep or self._pretrained_aep
        return [
            aep.fill_plane(network, prediction, lost, config.aep, deadline)
            for prediction, lost in zip(predictions, masks, strict=True)
        ]


@cache
@enable_training()
def _load_pretrained(network_class: Any, name: str, device: torch.device) -> Any:
    """Return a network that is cached for the process. Callers must copy it before training it."""
    # Weight initialization consumes random numbers, which must not change the caller's RNG state.
    with torch.random.fork_rng(devices=[]):
        return weights.load_weights(network_class(), name).to(device, memory_format=torch.channels_last)
