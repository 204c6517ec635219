"""Detection of a call into an FFmpeg decoder that does not return."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_POLL_COUNT = 20
_active_calls: set[object] = set()


@contextmanager
def watch_decoder_call() -> Iterator[None]:
    """Mark a block that decodes one packet. Unlike concealment, it never has a reason to run for long."""
    token = object()
    _active_calls.add(token)
    try:
        yield
    finally:
        _active_calls.remove(token)


def wait_for_hung_call(timeout: float) -> None:
    """Return when a watched call on any thread has run for `timeout` seconds."""
    # Counting polls, instead of reading a clock, excludes the time during which the process is suspended.
    poll_counts = Counter[object]()
    while max(poll_counts.values(), default=0) <= _POLL_COUNT:
        time.sleep(timeout / _POLL_COUNT)
        poll_counts = Counter({token: poll_counts[token] + 1 for token in _active_calls.copy()})
