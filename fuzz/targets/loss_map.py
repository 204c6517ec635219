"""Fuzz target for parsing a loss map and removing its byte ranges from a stream."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from fuzz.targets import write_temporary_file
from fuzz.targets.values import mutate_value
from streamconceal.errors import InputError
from streamconceal.transport.declared_loss import DeclaredLosses, read_loss_map
from streamconceal.transport.model import TS_PACKET_SIZE, Fragment
from streamconceal.transport.ts.demuxer import drop_declared_packets
from streamconceal.transport.ts.packets import SYNC_BYTE, PacketBatch, PacketFramer

MAX_LENGTH = 2000
_PACKET_COUNT = 8
_STREAM = (bytes([SYNC_BYTE]) + bytes(range(1, TS_PACKET_SIZE))).replace(b"FG", b"FF") * _PACKET_COUNT


def generate_seeds() -> Iterator[bytes]:
    ranges = [{"offset": 376, "length": 0}, {"offset": 900, "length": 200}, {"offset": 10, "length": 5}]
    blocks = [{"pts": 982800, "first": 1200, "count": 240}, {"picture": 31, "first": 0, "count": 120}]
    text = json.dumps({"version": 1, "byte_ranges": ranges, "macroblocks": blocks})
    yield from (text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16"))
    yield b'{"version": 1}'


def mutate(data: bytes, rng: random.Random, mutate_bytes: Callable[[bytes], bytes]) -> bytes:
    if rng.random() < 0.4:
        with suppress(ValueError, RecursionError):
            return json.dumps(mutate_value(json.loads(data), rng)).encode()
    return mutate_bytes(data)


def _check_removed_bytes(declared_losses: DeclaredLosses) -> None:
    """Assert that exactly the declared bytes, or the TS packets that contain them, are removed."""
    loss_mask = bytearray(len(_STREAM))
    for loss in declared_losses.ranges:
        byte_range = slice(loss.offset, loss.offset + loss.size)
        loss_mask[byte_range] = b"\1" * len(loss_mask[byte_range])
    fragments = [
        Fragment(0, "", _STREAM[position : position + 500], position, is_raw=True)
        for position in range(0, len(_STREAM), 500)
    ]
    retained_bytes = b"".join(
        event.data for event in declared_losses.split_fragments(fragments) if isinstance(event, Fragment)
    )
    assert retained_bytes == bytes(
        byte for byte, is_lost in zip(_STREAM, loss_mask, strict=True) if not is_lost
    )
    framer = PacketFramer(TS_PACKET_SIZE)
    events = drop_declared_packets(declared_losses, [*framer.feed(_STREAM), *framer.finish()], TS_PACKET_SIZE)
    offsets = {
        offset for event in events if isinstance(event, PacketBatch) for offset in event.offsets.tolist()
    }
    split_packet_offsets = {
        loss.offset - loss.offset % TS_PACKET_SIZE
        for loss in declared_losses.ranges
        if loss.offset % TS_PACKET_SIZE
    }
    assert (
        offsets
        == {
            position
            for position in range(0, len(_STREAM), TS_PACKET_SIZE)
            if 1 not in loss_mask[position : position + TS_PACKET_SIZE]
        }
        - split_packet_offsets
    )


def check(data: bytes) -> None:
    with write_temporary_file(data) as path:
        try:
            declared_losses = read_loss_map(Path(path))
        except InputError as error:
            assert str(error).isprintable()
            return
    assert all(
        loss.offset + loss.size < next_loss.offset for loss, next_loss in pairwise(declared_losses.ranges)
    )
    _check_removed_bytes(declared_losses)
