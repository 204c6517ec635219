"""Prefetching of a generator's items on a background thread."""

import threading
from collections.abc import Generator
from contextlib import closing, suppress
from queue import Empty, Queue
from typing import TypeVar

from streamconceal.runtime.interruptible_wait import wait_for_item

T = TypeVar("T")
_JOIN_TIMEOUT_SECONDS = 5


def prefetch(items: Generator[T, None, None], queue_size: int) -> Generator[T, None, None]:
    """Yield `items`, which a background thread produces up to `queue_size` items in advance."""
    queue: Queue[tuple[T] | BaseException | None] = Queue(queue_size)
    consumer_closed = threading.Event()

    def fill_queue() -> None:
        final_error = None
        try:
            with closing(items):
                for item in items:
                    queue.put((item,))
                    if consumer_closed.is_set():
                        return
        except BaseException as error:
            final_error = error
        queue.put(final_error)

    # The thread is a daemon because it can block indefinitely on a pipe.
    thread = threading.Thread(target=fill_queue, name="decode", daemon=True)
    thread.start()
    try:
        while (entry := wait_for_item(queue)) is not None:
            if isinstance(entry, BaseException):
                raise entry
            yield entry[0]
    finally:
        consumer_closed.set()
        with suppress(Empty):
            while True:
                queue.get_nowait()
        thread.join(_JOIN_TIMEOUT_SECONDS)
