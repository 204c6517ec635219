"""Lets a caller continue while a remote concealer runs its jobs."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Protocol, TypeVar, runtime_checkable

from streamconceal.concealment.job import Concealer, ConcealmentJob, ConcealmentResult

T = TypeVar("T")
PendingResult = Callable[[], ConcealmentResult]
"""A function that waits for the result of a job. Call it once."""
PIPELINE_DEPTH = 4


@runtime_checkable
class PipelinedConcealer(Protocol):
    def try_submit(self, job: ConcealmentJob) -> PendingResult | None:
        """Start `job`, or return None. Its arrays must not change until the result has been read."""


def try_submit_job(concealer: Concealer, job: ConcealmentJob) -> PendingResult | None:
    """Start `job` in the background, or return None if `concealer` can only be called."""
    return concealer.try_submit(job) if isinstance(concealer, PipelinedConcealer) else None


def delay_pending_items(items: Iterable[T], is_pending: Callable[[T], bool]) -> Generator[T, None, None]:
    """Yield `items` in order, reading up to `PIPELINE_DEPTH` further ones while the oldest is pending."""
    window: deque[T] = deque()
    try:
        for item in items:
            window.append(item)
            while window and (len(window) > PIPELINE_DEPTH or not is_pending(window[0])):
                yield window.popleft()
    except Exception:
        # The items before an error are valid, and would have been yielded without the delay.
        yield from window
        raise
    yield from window
