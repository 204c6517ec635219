"""The mutations and the invariants that the MP4 and Matroska targets share."""

import random
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fuzz.targets import write_temporary_file
from streamconceal.errors import InputError
from streamconceal.transport.container_tracks import open_container_tracks
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import Loss
from streamconceal.transport.random_access import RandomAccessInput

_HEADER_SIZE, _MAX_RANGE_SIZE = 48, 1500


def mutate_container(
    data: bytes, rng: random.Random, mutate_bytes: Callable[[bytes], bytes], header_pattern: re.Pattern[bytes]
) -> bytes:
    """Change a header that `header_pattern` finds, or remove, zero or repeat a range."""
    header_offsets = [max(match.start() - 4, 0) for match in header_pattern.finditer(data)]
    choice = rng.random()
    if choice < 0.1 or not header_offsets:
        return mutate_bytes(data)
    if choice < 0.6:
        start = rng.choice(header_offsets)
        header = data[start : start + _HEADER_SIZE]
        mutated = mutate_bytes(header)[: len(header)]
        return data[:start] + mutated + data[start + len(mutated) :]
    start = rng.choice([rng.randrange(len(data)), rng.choice(header_offsets) + rng.randrange(16)])
    part = data[start : start + rng.randint(1, rng.choice([16, _MAX_RANGE_SIZE]))]
    return data[:start] + rng.choice([b"", bytes(len(part)), 2 * part]) + data[start + len(part) :]


def _check_view(view: ContainerView, recording: RandomAccessInput) -> None:
    assert view.losses, "a file without losses has a view"
    assert all(0 <= loss.offset <= recording.size and loss.size >= 0 for loss in view.losses), view.losses
    for offset in (0, view.size // 2, view.size - 1):
        assert len(recording.read_corrected(offset, 64)) == min(64, view.size - offset)
        assert 0 <= view.to_file_offset(offset) <= recording.size


def check_container(data: bytes, demuxer: str) -> None:
    with write_temporary_file(data) as path, Path(path).open("rb") as file, suppress(InputError):
        recording = RandomAccessInput(file, DeclaredLosses())
        tracks = open_container_tracks(recording, demuxer)
        if recording.view:
            _check_view(recording.view, recording)
        for event in tracks[0].iter_events():
            assert isinstance(event, Loss) or 0 <= event.offset <= recording.corrected_size
