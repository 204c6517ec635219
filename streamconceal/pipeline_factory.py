"""Creates pipelines from `Settings`, with local concealers or with remote ones that fall back to local."""

import time
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Self

from streamconceal.concealment.job import Concealer, ConcealmentJob
from streamconceal.concealment.local import LocalConcealer, create_temporal_cache
from streamconceal.concealment.time_budget import TimeBudget
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.passes import LookaheadConfig
from streamconceal.decode.pipeline import Observer, Pipeline
from streamconceal.decode.policy import error_estimator
from streamconceal.decode.policy.substitution import PolicyConfig
from streamconceal.options import Method, Mode, Policy
from streamconceal.settings import Settings

if TYPE_CHECKING:
    from streamconceal.remote.concealer import RemoteConcealer

_LOOKAHEAD_PASS_COUNTS = {Mode.STANDARD: 1, Mode.OFFLINE: 2}


class PipelineFactory:
    def __init__(self, settings: Settings, budget: TimeBudget, *, coarse: bool = False) -> None:
        """`coarse` is passed to the local concealers. It does not affect workers or lookahead passes."""
        self._settings, self._budget, self._coarse = settings, budget, coarse
        self._temporal_cache = create_temporal_cache(coarse=coarse)
        self._exit_stack = ExitStack()
        self._concealers: tuple[Concealer, Concealer | None] | None = None
        self._local_concealers: list[LocalConcealer] = []
        self._remote_concealers: list[RemoteConcealer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def create_pipeline(
        self, declared_blocks: DeclaredBlocks | None = None, observer: Observer | None = None
    ) -> Pipeline:
        """Return a pipeline for one pass over a stream. All pipelines of a factory share their concealers."""
        concealer, denoiser = self._get_concealers()
        policy_config = PolicyConfig(self._settings.policy, can_delay=self._settings.mode != Mode.LIVE)
        return Pipeline(concealer, denoiser, declared_blocks, observer, self._lookahead_config, policy_config)

    def warm_up(self, job: ConcealmentJob) -> None:
        """Create the concealers and run `job` locally, so that the first loss loads no modules or weights."""
        self._get_concealers()
        error_estimator.load_parameters()
        for concealer in self._local_concealers:
            concealer.prepare()
            concealer(job)

    def _get_concealers(self) -> tuple[Concealer, Concealer | None]:
        """Return the concealer and the optional denoiser, which are created on first use."""
        if self._concealers is None:
            concealer = self._create_concealer(denoise=False)
            denoiser = self._create_concealer(denoise=True) if self._settings.denoise else None
            self._concealers = concealer, denoiser
        return self._concealers

    @cached_property
    def _lookahead_config(self) -> LookaheadConfig | None:
        settings = self._settings
        # Lookahead would replace the output of a forced method, and a freeze would discard its result.
        if settings.mode == Mode.LIVE or settings.method != Method.AUTO or settings.policy == Policy.FREEZE:
            return None
        deadline = self._budget.deadline
        concealer: Concealer = LocalConcealer(
            Method.AUTO,
            Mode.LIVE,
            deadline=deadline,
            device=self._settings.device,
            temporal_cache=None if self._coarse else self._temporal_cache,
        )
        if self._remote_concealers:
            concealer = self._remote_concealers[0].create_variant(
                concealer,
                mode=Mode.LIVE,
                denoise=False,
                budget=None if deadline is None else lambda: max(deadline - time.monotonic(), 0),
            )
        return LookaheadConfig(concealer, _LOOKAHEAD_PASS_COUNTS[self._settings.mode], self._budget.has_slack)

    def _create_concealer(self, *, denoise: bool) -> Concealer:
        settings, budget = self._settings, self._budget
        local = LocalConcealer(
            settings.method,
            settings.mode,
            denoise=denoise,
            deadline=budget.deadline,
            device=settings.device,
            budget=budget,
            temporal_cache=self._temporal_cache,
        )
        self._local_concealers.append(local)
        if settings.broker is None:
            return local
        from streamconceal.remote.concealer import RemoteConcealer

        remote_budget = None if budget.deadline is None else budget
        if self._remote_concealers:
            remote = self._remote_concealers[0].create_variant(
                local, mode=settings.mode, denoise=denoise, budget=remote_budget
            )
        else:
            remote = RemoteConcealer(
                settings.broker,
                local,
                method=settings.method,
                mode=settings.mode,
                denoise=denoise,
                deadline_ms=settings.wait_ms,
                keys=settings.keys,
                budget=remote_budget,
            )
            self._exit_stack.enter_context(remote)
        self._remote_concealers.append(remote)
        return remote

    def get_worker_problem(self) -> str | None:
        """Return the reason why the broker has no worker for this factory, or None."""
        return self._remote_concealers[0].get_problem() if self._remote_concealers else None

    @property
    def remote_job_counts(self) -> tuple[int, int]:
        """The number of output pictures concealed by workers, and the number concealed by the fallback."""
        remote_count = sum(concealer.remote_jobs for concealer in self._remote_concealers)
        fallback_count = sum(concealer.deadline_misses for concealer in self._remote_concealers)
        return remote_count, fallback_count
