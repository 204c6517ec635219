"""The spatial concealer, which uses only the received pixels of the same picture."""

import sys
import time
from typing import TYPE_CHECKING

import cv2
import numpy as np

from streamconceal.concealment.deadlines import Stopwatch, is_expired
from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult
from streamconceal.concealment.smooth_fill import fill_smoothly
from streamconceal.concealment.spatial import method_selector, numpy_predictor
from streamconceal.concealment.spatial.method_selector import MethodConfig, WorkloadSize
from streamconceal.concealment.spatial.normalized_planes import NormalizedPlanes
from streamconceal.concealment.spatial.rha.impulse_detector import is_fine_detail
from streamconceal.options import Method, Mode

if TYPE_CHECKING:
    from streamconceal.concealment.spatial.networks import SpatialNetworks

IMPORT_SECONDS, LOAD_SECONDS = 4.0, 0.25
"""Minimum remaining time for importing torch and for loading the networks. Neither is interruptible."""
MIN_TRAINING_SECONDS = 1.0
MEDIAN_THRESHOLD = 0.08
MAX_NUMPY_SAMPLES = 100_000
"""The limit, summed over all views, for a fill without torch. NumPy is slower, but saves its import."""


class SpatialConcealer:
    """Runs the best spatial method that fits the available time.

    `deadline` is a `time.monotonic()` value. Without a deadline or a budget, the output does not depend on
    timing.
    """

    def __init__(
        self,
        method: Method,
        mode: Mode,
        *,
        denoise: bool = False,
        deadline: float | None = None,
        device: str = "auto",
    ) -> None:
        self._mode, self._denoise, self._deadline, self._device = mode, denoise, deadline, device
        self._configs = method_selector.list_method_configs(method, mode)
        self._selector = method_selector.MethodSelector()
        self._networks: SpatialNetworks | None = None
        if device not in ("auto", "cpu"):
            # Report an unusable device now, and not at the first picture that needs a network.
            self._load_networks()

    def __call__(self, job: ConcealmentJob, *, budget: float | None = None) -> ConcealmentResult:
        """Conceal `job`. `budget` is the time limit for this picture, in seconds."""
        if job.lost.all():
            return ConcealmentResult(
                [np.full_like(plane, 1 << job.bit_depth - 1) for plane in job.planes], "grey"
            )
        if not self._denoise and not job.lost.any():
            return ConcealmentResult(job.planes, "none")
        limits = (self._deadline, None if budget is None else time.monotonic() + budget)
        deadline = min((limit for limit in limits if limit is not None), default=None)
        normalized = NormalizedPlanes(job)
        method = self._conceal_planes(normalized, deadline)
        return ConcealmentResult(normalized.to_integer_planes(keep_received=not self._denoise), method)

    def prepare(self) -> None:
        """Load the networks and measure their speed in advance. A small per-picture budget prevents this."""
        networks = self._load_networks()
        plane = np.random.default_rng(0).random((128, 128), np.float32)
        lost = np.tile(np.arange(128) % 32 < 16, (128, 1))
        probe_config = MethodConfig("probe")
        for _ in range(2):  # The first run initializes the kernels.
            start_time = time.monotonic()
            networks.fill_planes(probe_config, [plane], [lost], 1, None)
        self._selector.record_duration(
            probe_config, WorkloadSize(plane.size, 0, 0, 0), time.monotonic() - start_time
        )

    def _load_networks(self) -> "SpatialNetworks":
        if self._networks is None:
            from streamconceal.concealment.spatial.networks import SpatialNetworks

            self._networks = SpatialNetworks(self._device)
        return self._networks

    def _conceal_planes(self, normalized: NormalizedPlanes, deadline: float | None) -> str:
        if deadline is None:
            return self._conceal_without_deadline(normalized)
        if not self._try_prepare(deadline):
            return self._conceal_without_networks(normalized)
        workload = normalized.measure_workload(self._denoise)
        config = self._selector.select_config(self._configs, workload, deadline - time.monotonic())
        if config is None:
            return self._conceal_without_networks(normalized)
        start_time = time.monotonic()
        method, training_seconds = self._run_config(
            config, normalized, deadline, deadline - 2 * self._selector.estimate_seconds(config, workload)
        )
        self._selector.record_duration(config, workload, time.monotonic() - start_time - training_seconds)
        return method

    def _conceal_without_deadline(self, normalized: NormalizedPlanes) -> str:
        config = self._configs[0]
        needs_torch = self._denoise or config.aep or self._can_train(None)
        if not needs_torch and self._device in ("auto", "cpu"):
            view_count = config.get_view_count(normalized.window_sample_count)
            # The choice depends only on the job, so that earlier jobs cannot change the rounding of this one.
            if view_count * normalized.window_sample_count <= MAX_NUMPY_SAMPLES:
                normalized.planes = numpy_predictor.predict_planes(
                    normalized.planes, normalized.masks, view_count
                )
                return config.name
        return self._run_config(config, normalized, None, None)[0]

    def _try_prepare(self, deadline: float) -> bool:
        # Loading benefits all later pictures, so it counts against the job's deadline if there is one.
        startup_seconds = LOAD_SECONDS if "torch" in sys.modules else IMPORT_SECONDS
        if self._networks is None and not is_expired((self._deadline or deadline) - startup_seconds):
            self.prepare()
        return self._networks is not None and not is_expired(deadline)

    def _run_config(
        self,
        config: MethodConfig,
        normalized: NormalizedPlanes,
        deadline: float | None,
        training_deadline: float | None,
    ) -> tuple[str, float]:
        """Apply `config` to `normalized`. Return the method name and the training time in seconds."""
        networks, training_timer = self._load_networks(), Stopwatch()
        names = []
        if self._denoise:
            denoiser = networks.denoiser
            if self._can_train(training_deadline):
                with training_timer:
                    denoiser.adapt(*normalized.luma, training_deadline)
            normalized.planes = [
                denoiser(plane, lost, config.denoising_passes).plane for plane, lost in normalized
            ]
            names.append("rha-adapted" if denoiser.is_adapted else "rha")
        if normalized.has_loss:
            networks.reset_adaptation()
            if should_adapt := self._can_train(training_deadline):
                with training_timer:
                    networks.adapt(config, *normalized.luma, training_deadline)
            view_count = config.get_view_count(normalized.window_sample_count)
            normalized.planes = networks.fill_planes(
                config, normalized.planes, normalized.masks, view_count, deadline
            )
            is_partial = config.aep is not None and is_expired(deadline)
            suffix = ("-adapted" if should_adapt else "") + ("-partial" if is_partial else "")
            names.append(config.name + suffix)
        return "+".join(dict.fromkeys(names)), training_timer.seconds

    def _can_train(self, deadline: float | None) -> bool:
        return self._mode == Mode.OFFLINE and (
            deadline is None or not is_expired(deadline - MIN_TRAINING_SECONDS)
        )

    def _conceal_without_networks(self, normalized: NormalizedPlanes) -> str:
        names = []
        if self._denoise:
            normalized.planes = [_apply_switching_median(plane, lost) for plane, lost in normalized]
            names.append("median")
        if normalized.has_loss:
            normalized.planes = [fill_smoothly(plane, lost) for plane, lost in normalized]
            names.append("smooth")
        return "+".join(names)


def _apply_switching_median(plane: np.ndarray, lost: np.ndarray) -> np.ndarray:
    if is_fine_detail(plane, lost):
        return plane
    median = cv2.medianBlur(fill_smoothly(plane, lost) if lost.any() else plane, 3)
    return np.where(np.abs(plane - median) > MEDIAN_THRESHOLD, median, plane)
