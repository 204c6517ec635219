"""Blocking waits that a signal can interrupt.

The kernel can deliver a signal to any thread, but Python runs its handler only when the main thread wakes, so
these functions poll.
"""

import select
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, Queue
from typing import TypeVar

T = TypeVar("T")
_POLL_INTERVAL_SECONDS = 0.1


def wait_for_item(queue: Queue[T]) -> T:
    while True:
        with suppress(Empty):
            return queue.get(timeout=_POLL_INTERVAL_SECONDS)


def iter_completed(futures: Collection[Future[T]]) -> Iterator[Future[T]]:
    completed: Queue[Future[T]] = Queue()
    for future in futures:
        future.add_done_callback(completed.put)
    return (wait_for_item(completed) for _ in range(len(futures)))


def wait_for_result(future: Future[T]) -> T:
    return next(iter_completed([future])).result()


def wait_until_readable(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while not poller.poll(1000 * _POLL_INTERVAL_SECONDS):
        pass
