"""Deadlines as `time.monotonic()` values. None means no deadline, and the clock is then never read."""

import time
from collections.abc import Iterator


def is_expired(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


def iter_steps_until(step_count: int, deadline: float | None) -> Iterator[int]:
    for step in range(step_count):
        if is_expired(deadline):
            return
        yield step


class Stopwatch:
    """Accumulates the time spent inside its `with` blocks in `seconds`."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.monotonic()
