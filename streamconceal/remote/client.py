"""The public client, which runs `streamconceal.conceal` on a remote worker."""

import asyncio
import math
import os
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict, Unpack

import numpy as np

from streamconceal.concealment.job import Reference
from streamconceal.errors import InputError, StreamconcealError
from streamconceal.images.api import ImageJob, to_monotonic_deadline
from streamconceal.options import Method, Mode, parse_choice
from streamconceal.remote.channel import DEFAULT_TIMEOUT_SECONDS, ClientChannel, compute_deadline
from streamconceal.remote.headers import JobOptions, select_lane
from streamconceal.remote.lane_channels import LaneChannels
from streamconceal.remote.limits import DEFAULT_ADDRESS, BrokerLimits
from streamconceal.remote.serialization import ResultRows
from streamconceal.runtime.interruptible_wait import wait_for_result

ConcealItem = tuple[np.ndarray, np.ndarray] | tuple[np.ndarray, np.ndarray, Sequence[Reference]]
"""A tuple of an image, its loss mask and, optionally, its references."""
_WINDOW_DEADLINE_FRACTION = 0.75
_WINDOW_HISTORY_LENGTH = 4


class FrameOptions(TypedDict, total=False):
    method: str
    mode: str
    denoise: bool
    deadline: float | None
    deadline_ms: float | None


class _PendingCall(NamedTuple):
    future: Future[ResultRows]
    image_job: ImageJob
    denoise: bool

    def wait_for_result(self) -> np.ndarray:
        try:
            result_rows = wait_for_result(self.future)
            return self.image_job.apply_result(
                result_rows.bands, denoise=self.denoise, row_offsets=result_rows.top_rows
            )
        finally:
            self.future.cancel()  # Skip an unsent job after a KeyboardInterrupt.

    async def wait_for_result_async(self) -> np.ndarray:
        await asyncio.wrap_future(self.future)
        return await asyncio.to_thread(self.wait_for_result)


class Client:
    """A connection to a broker, shared by any number of threads and tasks. It reconnects automatically.

    `keys` is the client's key directory. A request raises `UnavailableError` after `timeout` seconds without
    a broker, without a worker, or with a full queue.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        keys: str | os.PathLike[str] | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._channels = LaneChannels(address, None if keys is None else Path(keys), timeout)
        self._finalizer = weakref.finalize(self, self._channels.close)

    def conceal(
        self,
        image: np.ndarray,
        lost: np.ndarray,
        *,
        references: Sequence[Reference] = (),
        **options: Unpack[FrameOptions],
    ) -> np.ndarray:
        """Run `streamconceal.conceal` on a worker, with the same `method`, `mode`, `denoise` and `deadline`.

        `deadline_ms` sets the job's queue priority. The call raises `DeadlineError` when it expires.
        """
        return self._submit(image, lost, references, **options).wait_for_result()

    async def conceal_async(
        self,
        image: np.ndarray,
        lost: np.ndarray,
        *,
        references: Sequence[Reference] = (),
        **options: Unpack[FrameOptions],
    ) -> np.ndarray:
        """Run `conceal` without blocking the event loop."""
        call = await asyncio.to_thread(self._submit, image, lost, references, **options)
        return await call.wait_for_result_async()

    def conceal_many(
        self,
        items: Iterable[ConcealItem],
        *,
        window: int = BrokerLimits.client_credit,
        return_exceptions: bool = False,
        **options: Unpack[FrameOptions],
    ) -> Generator[Any, None, None]:
        """Yield the result of `conceal` for each `(image, lost)` or `(image, lost, references)`, in order.

        Up to `window` items are in flight; with `deadline_ms`, no more than the workers can finish in time.
        An item's exception is raised at its position in the sequence, or yielded if `return_exceptions` is
        true.
        """
        with self._create_window(window, return_exceptions, options) as request_window:
            for item in items:
                request_window.add_call(self._try_submit(item, options))
                while request_window.should_yield():
                    yield request_window.pop_result()
            while request_window.calls:
                yield request_window.pop_result()

    async def conceal_many_async(
        self,
        items: Iterable[ConcealItem] | AsyncIterable[ConcealItem],
        *,
        window: int = BrokerLimits.client_credit,
        return_exceptions: bool = False,
        **options: Unpack[FrameOptions],
    ) -> AsyncGenerator[Any, None]:
        """Run `conceal_many` without blocking the event loop."""
        with self._create_window(window, return_exceptions, options) as request_window:
            async for item in _iter_async(items):
                request_window.add_call(await asyncio.to_thread(self._try_submit, item, options))
                while request_window.should_yield():
                    yield await request_window.pop_result_async()
            while request_window.calls:
                yield await request_window.pop_result_async()

    def close(self) -> None:
        """Close the connection. Outstanding requests fail with `RemoteError`."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _create_window(self, size: int, return_exceptions: bool, options: FrameOptions) -> "_RequestWindow":
        return _RequestWindow(
            size, return_exceptions, options.get("deadline_ms"), self._channels.first_channel
        )

    def _submit(
        self,
        image: np.ndarray,
        lost: np.ndarray,
        references: Sequence[Reference] = (),
        *,
        method: str = "auto",
        mode: str = "standard",
        denoise: bool = False,
        deadline: float | None = None,
        deadline_ms: float | None = None,
    ) -> _PendingCall:
        options = JobOptions(parse_choice(Method, method), parse_choice(Mode, mode), bool(denoise))
        budget_end_time, response_deadline = to_monotonic_deadline(deadline), compute_deadline(deadline_ms)
        image_job = ImageJob(image, lost, references)
        lane = select_lane(options.mode, None if deadline_ms is None else deadline_ms / 1000)
        return _PendingCall(
            self._channels.get_channel(lane).submit(
                image_job.job, options, deadline=response_deadline, budget_end_time=budget_end_time
            ),
            image_job,
            denoise,
        )

    def _try_submit(self, item: ConcealItem, options: FrameOptions) -> _PendingCall | StreamconcealError:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            return InputError("each item must be (image, lost) or (image, lost, references)")
        image, lost, *references = item
        try:
            # ImageJob copies the images. Copy the mask too, so that the caller can reuse its buffers.
            return self._submit(image, np.array(lost), *references, **options)
        except StreamconcealError as error:
            return error


class _RequestWindow:
    """The calls in flight, oldest first. A call that could not be submitted is stored as its exception."""

    def __init__(
        self, size: int, return_exceptions: bool, deadline_ms: float | None, channel: ClientChannel
    ) -> None:
        if size < 1:
            raise InputError(f"window must be at least 1, got {size}")
        self._size, self._return_exceptions = size, return_exceptions
        self.calls: deque[_PendingCall | StreamconcealError] = deque()
        self._deadline_ms, self._channel = deadline_ms, channel
        self._job_seconds: tuple[float, ...] = ()
        """The latency of recent calls, each divided by the number of calls per worker that were in flight."""

    def add_call(self, call: _PendingCall | StreamconcealError) -> None:
        self.calls.append(call)
        if not isinstance(call, _PendingCall) or self._deadline_ms is None:
            return
        start_time, depth = time.monotonic(), math.ceil(len(self.calls) / max(self._channel.worker_count, 1))

        def record_latency(future: Future[ResultRows]) -> None:
            has_result = not future.cancelled() and future.exception() is None
            seconds = (time.monotonic() - start_time) / depth if has_result else math.inf
            self._job_seconds = (*self._job_seconds, seconds)[-_WINDOW_HISTORY_LENGTH:]

        call.future.add_done_callback(record_latency)

    def _compute_size(self) -> float:
        """A deadline starts when its item is read, so items must not be read only to wait in the queue."""
        if self._deadline_ms is None:
            return self._size
        job_ms = 1000 * max(self._job_seconds, default=math.inf)
        depth = _WINDOW_DEADLINE_FRACTION * self._deadline_ms // max(job_ms, 1)
        return min(self._size, max(self._channel.worker_count, 1) * max(depth, 1))

    def should_yield(self) -> bool:
        if not self.calls:
            return False
        oldest = self.calls[0]
        return (
            len(self.calls) >= self._compute_size()
            or not isinstance(oldest, _PendingCall)
            or oldest.future.done()
        )

    def pop_result(self) -> np.ndarray | StreamconcealError:
        call = self.calls.popleft()
        try:
            return call.wait_for_result() if isinstance(call, _PendingCall) else self._handle_error(call)
        except StreamconcealError as error:
            return self._handle_error(error)

    async def pop_result_async(self) -> np.ndarray | StreamconcealError:
        call = self.calls.popleft()
        try:
            return (
                await call.wait_for_result_async()
                if isinstance(call, _PendingCall)
                else self._handle_error(call)
            )
        except StreamconcealError as error:
            return self._handle_error(error)

    def _handle_error(self, error: StreamconcealError) -> StreamconcealError:
        if not self._return_exceptions:
            raise error
        return error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for call in self.calls:
            if isinstance(call, _PendingCall):
                call.future.cancel()


async def _iter_async(
    items: Iterable[ConcealItem] | AsyncIterable[ConcealItem],
) -> AsyncIterator[ConcealItem]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
