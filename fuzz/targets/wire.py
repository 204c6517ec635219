"""Fuzz target for the wire format: messages to the broker, also parsed as by a worker or client."""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgpack

from fuzz.targets import SEPARATOR
from fuzz.targets.values import mutate_value
from streamconceal.concealment.job import ConcealmentResult
from streamconceal.concealment.temporal.lookahead_channels import LOOKAHEAD_CHANNEL_COUNT
from streamconceal.errors import InputError
from streamconceal.remote.broker_metrics import BrokerMetrics
from streamconceal.remote.broker_protocol import BrokerProtocol
from streamconceal.remote.headers import JobLayout, parse_job
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.serialization import CacheMissError, pack_result, unpack_job, unpack_result
from streamconceal.remote.status import StatusMessage
from streamconceal.remote.wire import Message, MessageType, ProtocolError, decode_message, to_exception

MAX_LENGTH = 5000
_PART_SEPARATOR = b"<+>"
_LIMITS = BrokerLimits(
    max_bytes=1 << 16, queue_bytes=1 << 17, queue_jobs=4, client_credit=2, max_peers=3, peer_timeout=1
)
_LAYOUT = JobLayout(((2, 4),), 8, (), interlaced=False, all_lost=False)
_METRICS = BrokerMetrics()


def _encode_message(peer: int, message_type: MessageType, *message_parts: bytes, **fields: Any) -> bytes:
    return bytes([peer]) + _PART_SEPARATOR.join(Message(message_type, fields, message_parts).encode())


def generate_seeds() -> Iterator[bytes]:
    gray_job = {"id": 1, "planes": [[2, 4]], "bit_depth": 8, "deadline_ms": 900.0, "budget_ms": 50}
    color_job = {"id": 2, "planes": [[2, 2], [1, 1], [1, 1]], "bit_depth": 10, "references": [-1.5]}
    options = {"all_lost": True, "interlaced": False, "method": "aep", "mode": "offline", "denoise": True}
    cache_fields = {"references": [-1], "picture_keys": [None, 1], "cached_keys": [1], "result_key": 2}
    row_ranges = {"mask_rows": [1, 2], "omitted_rows": [1, 2]}
    handshake = [
        _encode_message(0, MessageType.HELLO, role="client"),
        _encode_message(1, MessageType.HELLO, role="worker", features=["batch", "cache"], batch_size=2),
        _encode_message(1, MessageType.READY, lane="live"),
        _encode_message(1, MessageType.READY, lane="bulk"),
        _encode_message(1, MessageType.READY, lane="live"),
        _encode_message(1, MessageType.READY, lane="bulk"),
    ]
    for job in (
        _encode_message(0, MessageType.JOB, b"\x0f", bytes(8), **gray_job),
        _encode_message(
            0,
            MessageType.JOB,
            b"\0",
            bytes(8),
            bytes(4 * LOOKAHEAD_CHANNEL_COUNT),
            bytes(8),
            **gray_job,
            hindsight=[1, 1, 1],
        ),
        _encode_message(0, MessageType.JOB, b"\x0f", bytes(4), **gray_job, **cache_fields, **row_ranges),
        _encode_message(2, MessageType.JOB, bytes(8), bytes(2), bytes(2), **color_job, **options),
    ):
        for response in (
            _encode_message(1, MessageType.RESULT, bytes(4), id=0, method="copy", rows=[[1, 2]]),
            _encode_message(1, MessageType.ERROR, id=0, code="input", message="no"),
            _encode_message(1, MessageType.ALIVE),
            _encode_message(1, MessageType.STATUS, workers=1, credit=8, max_bytes=99, patience_ms=9),
        ):
            yield SEPARATOR.join([*handshake, job, response])


def mutate(data: bytes, rng: random.Random, mutate_bytes: Callable[[bytes], bytes]) -> bytes:
    parts = data.split(SEPARATOR)
    index = rng.randrange(len(parts))
    header, *message_parts = parts[index][1:].split(_PART_SEPARATOR)
    if rng.random() < 0.5:
        with suppress(ValueError, TypeError, OverflowError, RecursionError):
            header = msgpack.packb(mutate_value(msgpack.unpackb(header), rng))
            parts[index] = parts[index][:1] + _PART_SEPARATOR.join([header, *message_parts])
            return SEPARATOR.join(parts)
    return mutate_bytes(data)


def _parse_as_peer(message: Message) -> None:
    if message.message_type == MessageType.JOB:
        header = parse_job(message, _LIMITS.max_bytes)
        job = unpack_job(message, header.layout)
        result = pack_result(header, job, ConcealmentResult(job.planes, "copy"))
        try:
            planes = unpack_result(decode_message(result.encode()), header.layout).apply_to(job).planes
        except ProtocolError as error:
            raise AssertionError("unpack_result rejected the output of pack_result") from error
        assert tuple(plane.shape for plane in planes) == header.layout.plane_shapes
    elif message.message_type == MessageType.RESULT:
        unpack_result(message, _LAYOUT)
    elif message.message_type == MessageType.ERROR:
        to_exception(message)
    elif message.message_type == MessageType.STATUS:
        StatusMessage.parse(message)


def _check_outgoing_message(_peer: bytes, message: Message) -> bool:
    try:
        decode_message(message.encode())
    except ProtocolError as error:
        raise AssertionError("the broker sent a message that decode rejects") from error
    return True


def check(data: bytes) -> None:
    protocol, now = BrokerProtocol(_LIMITS, _check_outgoing_message, lambda _: True, _METRICS), 0.0
    for part in filter(None, data.split(SEPARATOR)):
        # The first byte encodes the sender and the time since the previous message.
        peer, message_parts, now = (
            bytes([part[0] % 4]),
            part[1:].split(_PART_SEPARATOR),
            now + part[0] // 4 / 20,
        )
        protocol.receive(peer, message_parts, now)
        assert protocol.advance(now) >= now
        with suppress(ProtocolError, InputError, CacheMissError):
            _parse_as_peer(decode_message(message_parts))
