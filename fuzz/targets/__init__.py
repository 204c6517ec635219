"""One module per parser. `generate_seeds()` yields valid inputs, and `check(data)` raises on a fault.

The optional `mutate(data, rng, mutate_bytes)` preserves enough structure to pass a checksum or a grammar.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

TARGET_NAMES = (
    "ts",
    "rtp",
    "rtp_recovery",
    "mp4",
    "matroska",
    "bitstream",
    "wire",
    "loss_map",
    "containers",
    "merge",
)
FRAME_SIZE = (64, 96)
SEPARATOR = b"<|>"
"""The delimiter between the parts of one input. Unlike a length field, it stays valid after an insertion."""


@contextmanager
def write_temporary_file(data: bytes) -> Iterator[str]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield file.name
