"""Fuzz target for merging two transport streams."""

import io
import random
from collections.abc import Callable, Iterator

from fuzz.targets import SEPARATOR, ts
from streamconceal.transport.merge.correspondence import RecordingSummary, find_correspondence
from streamconceal.transport.merge.merger import RecordingMerger
from streamconceal.transport.model import TS_PACKET_SIZE
from tests.support.recorder_files import open_recording

MAX_LENGTH = 2 * ts.MAX_LENGTH + len(SEPARATOR)


def generate_seeds() -> Iterator[bytes]:
    for seed in ts.generate_seeds():
        yield seed[: 8 * TS_PACKET_SIZE] + seed[11 * TS_PACKET_SIZE :] + SEPARATOR + seed


def mutate(data: bytes, rng: random.Random, mutate_bytes: Callable[[bytes], bytes]) -> bytes:
    parts = data.split(SEPARATOR, 1)
    index = rng.randrange(len(parts))
    parts[index] = ts.mutate(parts[index], rng, mutate_bytes)
    return SEPARATOR.join(parts)


def check(data: bytes) -> None:
    first, _, second = data.partition(SEPARATOR)
    with open_recording(first) as first_input, open_recording(second) as second_input:
        summaries = (
            RecordingSummary(first_input, TS_PACKET_SIZE),
            RecordingSummary(second_input, TS_PACKET_SIZE),
        )
        if not (correspondence := find_correspondence(*summaries)):
            return
        output = io.BytesIO()
        result = RecordingMerger(*summaries, correspondence, output).merge(lambda completed: None)
    assert output.tell() <= len(first) + TS_PACKET_SIZE * result.recovered_count
    assert all(conflict.offsets.max() < output.tell() for conflict in result.conflicts)
