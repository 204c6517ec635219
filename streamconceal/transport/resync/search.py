"""Search a file for a byte pattern."""

import re
from collections.abc import Iterator

from streamconceal.transport.random_access import RandomAccessInput

WINDOW_SIZE = 1 << 16
_MAX_MATCH_SIZE = 32


def iter_matches(
    recording: RandomAccessInput, pattern: re.Pattern[bytes], start: int, end: int
) -> Iterator[int]:
    """Yield the offset of each match of `pattern` from `start` to `end`."""
    for offset in range(start, end, WINDOW_SIZE):
        window = recording.read(offset, min(WINDOW_SIZE + _MAX_MATCH_SIZE, end - offset))
        yield from (
            offset + match.start() for match in pattern.finditer(window) if match.start() < WINDOW_SIZE
        )
