"""Simulate datagram loss on a network."""

import random
from collections.abc import Iterator

from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.sequential_reader import SequentialReader
from streamconceal.transport.ts.packets import PACKETS_PER_DATAGRAM


def iter_datagrams(reader: SequentialReader) -> Iterator[bytes]:
    datagram_size, buffer = PACKETS_PER_DATAGRAM * (reader.stride or TS_PACKET_SIZE), b""
    for chunk in reader.iter_chunks():
        buffer += chunk
        aligned_size = len(buffer) - len(buffer) % datagram_size
        yield from (
            buffer[offset : offset + datagram_size] for offset in range(0, aligned_size, datagram_size)
        )
        buffer = buffer[aligned_size:]
    if buffer:
        yield buffer


def generate_loss_pattern(seed: int, loss_rate: float, mean_burst_length: float) -> Iterator[bool]:
    """Yield whether each datagram is lost, with the mean rate `loss_rate` and geometric burst lengths."""
    rng, is_lost = random.Random(seed), False
    burst_probability = min(loss_rate / (mean_burst_length * (1 - loss_rate)), 1)
    while True:
        # The first datagram is never lost, because it contains the PAT and the PMT.
        yield is_lost
        is_lost = rng.random() < (1 - 1 / mean_burst_length if is_lost else burst_probability)
