"""Selects the best spatial method that fits the remaining time, from durations measured on this device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from streamconceal.concealment.spatial.aep import settings
from streamconceal.options import Method, Mode

SAFETY_FACTOR = 1.3
MAX_ENSEMBLE_PIXELS = 4_000_000
"""Limit on the pixels of one plane, summed over all views, that the predictor ensemble processes."""


class WorkloadSize(NamedTuple):
    """The workload of one picture, in samples of all planes."""

    window_samples: int
    """Samples in the input windows of the predictor."""
    boundary_samples: int
    """Lost samples that are adjacent to a received sample."""
    lost_samples: int
    noisy_samples: int


@dataclass(frozen=True)
class MethodConfig:
    name: str
    max_view_count: int = 1
    aep: settings.AepSettings | None = None
    denoising_passes: int = 1

    def get_view_count(self, pixel_count: int) -> int:
        return max(1, min(self.max_view_count, MAX_ENSEMBLE_PIXELS // max(pixel_count, 1)))

    def estimate_nominal_seconds(self, workload: WorkloadSize) -> float:
        """Estimate the duration on a fast core. Only ratios matter: `MethodSelector` measures the scale."""
        view_count = self.get_view_count(workload.window_samples)
        nominal_seconds = (0.002 + 3e-7 * workload.window_samples) * view_count
        if self.aep:
            scanned_samples = min(workload.lost_samples, workload.boundary_samples * self.aep.max_distance)
            seconds_per_sample = 1e-5 + 1e-7 * self.aep.candidate_count
            nominal_seconds += 4e-6 * self.aep.sample_count + scanned_samples * seconds_per_sample
        return nominal_seconds + 4e-7 * workload.noisy_samples * self.denoising_passes


def list_method_configs(method: Method, mode: Mode) -> list[MethodConfig]:
    """Return the configurations that `method` can use in `mode`, in descending order of quality."""
    single = MethodConfig("predictor")
    ensemble = MethodConfig("predictor-ensemble", max_view_count=8, denoising_passes=3)
    configs = [single] if mode == Mode.LIVE else [ensemble, single]
    if method == Method.RHA:
        return [replace(config, name="rha" if config is ensemble else "rha-quick") for config in configs]
    if method == Method.AEP:
        aep_configs = [
            replace(ensemble, name="aep-wide", aep=settings.SETTINGS_BY_MODE[Mode.OFFLINE]),
            replace(ensemble, name="aep", aep=settings.SETTINGS_BY_MODE[Mode.STANDARD]),
            replace(single, name="aep-quick", aep=settings.SETTINGS_BY_MODE[Mode.LIVE]),
        ]
        return [*aep_configs[[Mode.OFFLINE, Mode.STANDARD, Mode.LIVE].index(mode) :], single]
    return configs


class MethodSelector:
    def __init__(self) -> None:
        self._time_factors: dict[str, float] = {}
        self._latest_time_factor = 1.0

    def estimate_seconds(self, config: MethodConfig, workload: WorkloadSize) -> float:
        """Return the duration of `config`, with a safety margin.

        A configuration that has not run yet uses the most recently measured time factor.
        """
        return (
            SAFETY_FACTOR
            * config.estimate_nominal_seconds(workload)
            * self._time_factors.get(config.name, self._latest_time_factor)
        )

    def select_config(
        self, configs: Sequence[MethodConfig], workload: WorkloadSize, seconds: float
    ) -> MethodConfig | None:
        return next(
            (config for config in configs if self.estimate_seconds(config, workload) <= seconds), None
        )

    def record_duration(self, config: MethodConfig, workload: WorkloadSize, seconds: float) -> None:
        time_factor = seconds / config.estimate_nominal_seconds(workload)
        previous_factor = self._time_factors.get(config.name, time_factor)
        self._time_factors[config.name] = self._latest_time_factor = (time_factor + previous_factor) / 2
